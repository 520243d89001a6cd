"""A streamed fit equals the fit in memory, errors included."""

import itertools
import threading

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlmap
from mlmap import FitWarning

INIT = {"a": 0.0, "b": 0.0, "s": mlmap.positive(1.0)}


def line(p, d):
    return norm.logpdf(d["y"], p["a"] + p["b"] * d["x"], p["s"])


def rows(n):
    """Rows sorted by level, with the first level last, so that no early chunk is typical."""
    random = np.random.default_rng(n)
    x, g = (
        random.normal(50, 2, n),
        np.sort(random.choice(list("abcd"), n, p=[0.05, 0.3, 0.3, 0.35]))[::-1],
    )
    data = pd.DataFrame(
        {"x": x, "g": g, "w": random.integers(0, 3, n), "firm": random.integers(20, size=n)}
    )
    return data.assign(
        y=random.poisson(np.exp(x / 10 - 4 + (g == "a"))),
        kind=np.where(g == "a", random.choice(list("uvw"), n), random.choice(list("vw"), n)),
    )


def chunked(data):
    edges = (len(data) * np.array([0, 0, 0.01, 0.3, 0.3, 0.9, 1])).astype(int)
    return mlmap.stream(lambda: (data[a:b] for a, b in itertools.pairwise(edges)))


def assert_same(streamed, plain, **keywords):
    assert streamed.names == plain.names
    assert_allclose(
        streamed.table(**keywords).iloc[:, :2], plain.table(**keywords).iloc[:, :2], rtol=1e-7
    )
    assert_allclose(
        [streamed.log_posterior, streamed.bic], [plain.log_posterior, plain.bic], rtol=1e-11
    )


@pytest.mark.parametrize("n", [400, 200_000])
def test_a_hand_written_likelihood(n):
    data, keywords = rows(n), {"weights": "w", "log_prior": lambda p: norm.logpdf(p["b"], 0, 0.01)}
    streamed, plain = (
        mlmap.fit(line, INIT, d, progress=False, **keywords) for d in (chunked(data), data)
    )
    for errors in ({}, {"kind": "HC1"}, {"cluster": "firm"}):
        assert_same(streamed, plain, **errors)
    assert "The stream was read" in streamed.summary()


@pytest.mark.parametrize(
    ("n", "formula", "keywords"),
    [
        (400, "y ~ x * g", {"family": "poisson", "weights": "w"}),
        (200_000, "y ~ x + g", {"family": "poisson", "prior": mlmap.priors.Normal(scale=0.1)}),
        (
            2000,
            "y ~ x + C(firm)",
            {"prior": mlmap.priors.Laplace(scale=0.1), "fixed": {"sigma": 2.0}},
        ),
        (2000, "y ~ x", {"censor": (0, 12)}),
        (2000, "kind ~ x", {"family": "multinomial"}),
        (2000, "I(g == 'a') ~ x", {"family": "bernoulli"}),
    ],
)
def test_regressions_with_levels_that_come_late(n, formula, keywords):
    data = rows(n)
    streamed, plain = (
        mlmap.regress(formula, d, progress=False, **keywords) for d in (chunked(data), data)
    )
    assert_same(streamed, plain)
    assert_same(streamed, plain, kind="HC3" if keywords.get("family") == "poisson" else "HC0")
    assert_allclose(streamed.predict(data.tail()), plain.predict(data.tail()), rtol=1e-6)


def test_parquet_with_gaps(tmp_path):
    data = rows(3000)
    data.loc[1000:1499, "x"] = np.nan  # all of one chunk
    pq.write_table(pa.Table.from_pandas(data), tmp_path / "rows.parquet")

    def chunks():
        with pq.ParquetFile(tmp_path / "rows.parquet") as file:
            yield from (pa.table(batch) for batch in file.iter_batches(500))

    with pytest.warns(FitWarning, match="Dropped 500 of 3,000") as caught:
        streamed = mlmap.regress("y ~ x + g", mlmap.stream(chunks))
    assert len(caught) == 1
    plain = mlmap.regress("y ~ x + g", data.dropna())
    assert_same(streamed, plain)
    assert_allclose(
        streamed.conf_int(method="profile", names="x"), plain.conf_int(names="x"), rtol=1e-6
    )


def test_pairs_of_arrays(random):
    X, y = random.normal(size=(900, 3)).astype(np.float32), random.poisson(2, 900)
    chunks = mlmap.stream(lambda: zip(np.split(X, 3), np.split(y, 3)))
    assert_same(
        mlmap.regress(chunks, family="poisson"), mlmap.regress(X.astype(float), y, "poisson")
    )


def test_a_stream_gets_the_same_verdict():
    data = rows(400)
    data.loc[data.g == "b", "y"] = 0
    with pytest.warns(FitWarning, match="Boundary"):
        assert mlmap.regress("y ~ g", chunked(data), "poisson").flagged == ["g[T.b]"]


@pytest.mark.parametrize(
    "fitter", [lambda s: mlmap.fit(line, INIT, s), lambda s: mlmap.regress("y ~ x", s)]
)
def test_a_stream_that_misbehaves_says_how(fitter):
    data, calls = rows(100), itertools.count()
    once = iter([data])

    def failing():
        yield data
        raise OSError("the disk is gone")

    with pytest.raises(ValueError, match="cannot restart"):
        fitter(mlmap.stream(lambda: once))
    with pytest.raises(ValueError, match=r"changed between passes.*99 rows"):
        fitter(mlmap.stream(lambda: [data[next(calls) :]]))
    with pytest.raises(ValueError, match=r"changed between passes.*other values"):
        fitter(mlmap.stream(lambda: [data.assign(x=data.x + 1e-9 * next(calls))]))
    with pytest.raises(OSError, match="failed at chunk 1"):
        fitter(mlmap.stream(failing))
    with pytest.raises(ValueError, match="no rows"):
        fitter(mlmap.stream(list))
    with pytest.raises(TypeError, match="fresh iterator"):
        mlmap.stream(once)


def test_what_a_stream_cannot_serve_raises():
    chunks = chunked(rows(400))
    for call, match in (
        (
            lambda: mlmap.fit(lambda b, d: -jnp.square(d["y"] - b * d["y"].mean()), 0.0, chunks),
            "row alone",
        ),
        (lambda: mlmap.regress("y ~ center(x)", chunks), "all the rows"),
        (lambda: mlmap.regress("y ~ x", chunks, weights=np.ones(400)), "column's name"),
        (lambda: mlmap.fit(line, INIT, chunks, solver=optax.adam(0.1)), "memory"),
        (lambda: mlmap.regress("y ~ x", chunks).conf_int(method="bootstrap"), "memory"),
        (lambda: mlmap.regress("y ~ x", chunks).predict(), "new_data"),
    ):
        with pytest.raises(ValueError, match=match):
            call()


def test_chunks_are_read_on_another_thread():
    threads = set()

    def chunks():
        threads.add(threading.get_ident())
        yield rows(100)

    mlmap.regress("y ~ x", mlmap.stream(chunks))
    assert threading.get_ident() not in threads
