"""A log-likelihood that returns one total, which is taken in blocks only if it is a plain sum."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlmap

INIT = {"mean": 0.0, "sd": mlmap.positive(1.0)}


def squares(p, y):
    return jnp.sum(((y - p["mean"]) / p["sd"]) ** 2) / 2


PLAIN = {
    "one sum": lambda p, y: norm.logpdf(y, p["mean"], p["sd"]).sum(),
    "two sums": lambda p, y: -squares(p, y) - jnp.ones_like(y).sum() * jnp.log(p["sd"]),
}
OTHERS = {
    "the length": lambda p, y: -squares(p, y) - len(y) * jnp.log(p["sd"]),
    "a rounded sum": lambda p, y: (
        -squares(p, y) - (jnp.full_like(y, 0.5).sum().astype(int) * 2) * jnp.log(p["sd"])
    ),
}


@pytest.mark.parametrize("name", PLAIN | OTHERS)
@pytest.mark.parametrize("n", [30, 40_002])
def test_a_total_gives_the_closed_form(name, n, random):
    y = random.normal(3, 2, n)
    fit = mlmap.fit((PLAIN | OTHERS)[name], INIT, y)
    assert_allclose([fit.params["mean"], fit.params["sd"]], [y.mean(), y.std()], rtol=1e-7)
    assert_allclose(fit.stderr()["mean"], y.std() / n**0.5, rtol=1e-6)
    assert fit.nobs is None


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_sum_can_be_streamed_and_padded(name, random):
    y = random.normal(3, 2, 900)
    parts = np.split(y, [100, 350])
    fit = mlmap.fit(PLAIN[name], INIT, mlmap.stream(lambda: iter(parts)))
    assert_allclose([fit.params["mean"], fit.params["sd"]], [y.mean(), y.std()], rtol=1e-7)
    assert fit.nobs is None
    batch = mlmap.fit_many(PLAIN[name], INIT, parts)
    assert_allclose(batch.params["sd"], [part.std() for part in parts], rtol=1e-7)
    assert_allclose(batch.stderr()["mean"], [p.std() / len(p) ** 0.5 for p in parts], rtol=1e-6)


@pytest.mark.parametrize("name", OTHERS)
def test_a_stream_refuses_any_other_total(name, random):
    parts = np.split(random.normal(size=90), 3)
    with pytest.raises(ValueError, match="not a plain sum"):
        mlmap.fit(OTHERS[name], INIT, mlmap.stream(lambda: iter(parts)))
