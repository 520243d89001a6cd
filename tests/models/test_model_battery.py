"""What every model promises."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mlmap.loading import load
from mlmap.models import CRF, PCA, RBM, Mixture
from mlmap.priors import Laplace

ROWS = np.random.default_rng(0).normal(size=(60, 2)) + np.repeat([[0.0], [6.0]], 30, 0)
CASES = {
    "CRF": (lambda **k: CRF(Laplace(scale=5.0), **k), [[[["a"], ["b"]]], [["A", "B"]]]),
    "PCA": (lambda **k: PCA(1, **k), [np.vstack([ROWS, [np.nan, 1.0]])]),
    "Mixture": (lambda **k: Mixture("gaussian", 2, starts=2, **k), [ROWS]),
    "RBM": (lambda **k: RBM(3, method="pcd", steps=50, **k), [ROWS > 1]),
}


@pytest.mark.parametrize(("make", "data"), CASES.values(), ids=CASES)
def test_seed_progress_saving_and_precision(make, data, tmp_path, capsys):
    with pytest.raises(ValueError, match="not fitted"):
        make().log_prob(*data)
    with pytest.raises(ValueError, match="seed"):
        make(seed=-1)
    model = make(seed=3, progress=False).fit(*data)
    expected = model.log_prob(*data)
    assert type(expected) is np.ndarray and expected.dtype == np.float64
    assert not jax.config.jax_enable_x64 and not capsys.readouterr().err
    again = make(seed=3, progress=True).fit(*data)
    assert "steps" in capsys.readouterr().err
    model.save(tmp_path / "model")
    for twin in (again, load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert type(twin) is type(model)
        assert (twin.status, twin.log_likelihood) == (model.status, model.log_likelihood)
        assert_array_equal(twin.log_prob(*data), expected)
