"""Data sets of different lengths whose rows depend on each other, in one batch."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlmap
from mlmap.many import datasets
from mlmap.objective.parameters import Layout
from mlmap.reading import likelihood_of

LENGTHS = (50, 61, 33, 47, 64)


def lagged(p, y):
    return norm.logpdf(y[1:], p[0] + p[1] * y[:-1])


@pytest.mark.parametrize("function", [lagged, lambda p, y: lagged(p, y).sum()])
def test_autoregressions_are_least_squares_on_their_own_rows(function, random):
    walks = [random.normal(size=n).cumsum() for n in LENGTHS]
    batch = mlmap.fit_many(function, np.zeros(2), walks)
    assert not batch._stack.fits
    for k, y in enumerate(walks):
        line, cov = np.polyfit(y[:-1], y[1:], 1, cov="unscaled")
        assert_allclose(batch.params[k], line[::-1], atol=1e-9)
        assert_allclose(batch.stderr()[k], cov.diagonal()[::-1] ** 0.5, rtol=1e-8)
        assert_allclose(batch.log_likelihood[k], lagged(line[::-1], y).sum(), rtol=1e-6)
    assert_allclose(batch.nobs, np.subtract(LENGTHS, 1) if function is lagged else np.nan)


@pytest.mark.parametrize(
    ("predictor", "dtype", "n_shapes"),
    [
        (jnp.cumsum, float, 1),
        (lambda y: np.arange(len(y)), int, 1),
        (lambda y: np.arange(len(y)) / len(y), float, 5),
        (lambda y: np.arange(len(y)) > len(y) // 2, float, 5),
        (lambda y: y - y.mean(), float, 5),
        (lambda y: jnp.roll(y, 1), int, 5),
        (lambda y: y[-1], bool, 5),
        (lambda y: y / y.max(), int, 5),
    ],
)
def test_only_what_sees_no_later_row_is_padded(predictor, dtype, n_shapes):
    sets = datasets.split([np.ones(n, dtype) for n in LENGTHS], None, None)[1]
    layout = Layout.of(0.0)

    def trace(one):
        return likelihood_of(lambda b, y: b * predictor(y) - y, layout, one.data, None).program

    assert len(list(datasets.stacked(sets, trace(sets[-1]), trace, layout.start))) == n_shapes
