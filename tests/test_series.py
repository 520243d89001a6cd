"""Data sets of different lengths whose rows depend on each other, in one batch."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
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


def running(y, reverse=False):
    return lax.scan(lambda level, v: (level / 2 + v, level), y[:3].mean(), y, reverse=reverse)


BACKWARDS = [
    jnp.cumsum,
    lambda y: np.arange(len(y)) + jnp.arange(len(y)),
    lambda y: jnp.append(0, y[:-1]) + jnp.pad(y, (1, 0))[:-1],
    lambda y: jnp.logaddexp(y, y[0]) + jnp.eye(2)[y.astype(int), 0],
    lambda y: running(y)[1],
]
OTHERS = [
    lambda y: np.arange(len(y)) / len(y),
    lambda y: 0 * jnp.arange(len(y)) / len(y),
    lambda y: np.arange(len(y)) > len(y) // 2,
    lambda y: y - y.mean(),
    lambda y: jnp.roll(y, 1),
    lambda y: y[-1] == 5,
    lambda y: y[::-1],
    lambda y: jnp.append(y[1:], 0),
    lambda y: jnp.pad(y, (0, 1))[1:],
    lambda y: lax.cumsum(y, reverse=True),
    lambda y: jnp.sort(y),
    lambda y: running(y)[0],
    lambda y: running(y, reverse=True)[1],
    lambda y: lax.scan(lambda _, v: (None, v / len(y)), None, y)[1],
]


@pytest.mark.parametrize("predictor", BACKWARDS + OTHERS)
def test_only_what_sees_no_later_row_is_padded(predictor):
    sets = datasets.split([np.ones(n) for n in LENGTHS], None, None)[1]
    layout = Layout.of(0.0)

    def trace(one):
        return likelihood_of(lambda b, y: b * predictor(y) - y, layout, one.data, None).program

    shapes = list(datasets.stacked(sets, trace(sets[-1]), trace, layout.start))
    assert len(shapes) == (1 if predictor in BACKWARDS else len(LENGTHS))


def test_tables_of_different_lengths_are_not_taken_for_rows(random):
    sets = [(random.normal(size=5), np.arange(n)) for n in (8, 9)]
    batch = mlmap.fit_many(lambda m, d: norm.logpdf(d[0], m + d[1].mean()), 0.0, sets)
    assert_allclose(batch.params, [y.mean() - table.mean() for y, table in sets])
