"""The saved format: whole, data only, and safe against bad files and failed writes."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mlmap
from mlmap.inference import archive


@pytest.fixture
def saved(tmp_path, random):
    data = pd.DataFrame(
        {
            "x": random.uniform(1, 2, 80),
            "t": random.uniform(1, 2, 80),
            "y": random.poisson(3, 80),
            "secret": "hunter2",
        }
    )
    data["band"] = pd.cut(data.t, 3)
    fit = mlmap.regress(
        "y ~ poly(x, 2) + bs(t, df=4) + scale(log(x)):band", data, "poisson", exposure="t"
    )
    fit.save(tmp_path / "fit.mlmap")
    return data, fit, tmp_path / "fit.mlmap"


def rewritten(path, old, new):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    assert old in members["header.json"]
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            file.writestr(name, content.replace(old, new) if name == "header.json" else content)
    return path


def test_a_fit_opens_whole_and_holds_no_rows(saved):
    data, fit, path = saved
    for again in (mlmap.load(path), pickle.loads(pickle.dumps(fit))):
        assert again.summary() == fit.summary()
        assert again.cov().equals(fit.cov())
        assert again.predict(data, "confidence").equals(fit.predict(data, "confidence"))
        assert_allclose(again.marginal_effects(data), fit.marginal_effects())
        assert again.log_evidence == fit.log_evidence
    for content in (path.read_bytes(), pickle.dumps(fit)):
        assert b"hunter2" not in content
        assert data.x.to_numpy()[:2].tobytes() not in content
    mlmap.load(path).save(path.with_suffix(".again"))
    assert path.with_suffix(".again").read_bytes() == path.read_bytes()


def test_a_file_of_version_1_still_opens():
    fit = mlmap.load(Path(__file__).parent / "fixtures" / "version_1.mlmap")
    assert_allclose(
        fit.table().loc["center(x)"].iloc[:2], [0.466176, 0.170269], atol=1e-6
    )  # from R
    assert_allclose(fit.predict({"x": np.arange(6)}).sum(), 17)


@pytest.mark.parametrize(
    "damage", ["empty", "truncated", "flipped", "pickle", "npz", "wrong content"]
)
def test_a_bad_file_gets_a_clear_error(saved, damage):
    _, fit, path = saved
    content = path.read_bytes()
    if damage == "npz":
        with path.open("wb") as file:
            np.savez(file, a=np.ones(3))
    elif damage == "wrong content":
        archive.write(path, {"kind": "RegressionFit"})
    else:
        flipped = content.replace(fit.coef.to_numpy()[:1].tobytes(), b"\0" * 8)
        path.write_bytes(
            {
                "empty": b"",
                "truncated": content[:-40],
                "flipped": flipped,
                "pickle": pickle.dumps(fit),
            }[damage]
        )
    with pytest.raises(ValueError, match="not a saved mlmap fit"):
        mlmap.load(path)


def test_a_newer_file_asks_for_an_upgrade(saved):
    with pytest.raises(ValueError, match="Upgrade mlmap"):
        mlmap.load(rewritten(saved[2], b'"version": 1', b'"version": 2'))


def test_a_formula_in_a_file_cannot_run_code(saved, tmp_path):
    code = json.dumps(f"open({str(tmp_path / 'ran')!r}, 'w')").encode()
    with pytest.raises(ValueError, match="not supported"):
        mlmap.load(rewritten(saved[2], b'"poly(x, 2)"', code))
    assert not (tmp_path / "ran").exists()


def test_a_failed_write_leaves_the_old_file(saved, monkeypatch):
    _, fit, path = saved
    content = path.read_bytes()

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", full)
    with pytest.raises(OSError, match=r"fit\.mlmap"):
        fit.save(path)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]
