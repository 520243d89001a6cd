"""Starts and first steps: they may change how long a search is, and never where it ends."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlmap
from mlmap import FitWarning, positive
from mlmap.priors import Normal
from mlmap.solvers import batched


def gamma_score(X, y, fit):
    A = np.column_stack([np.ones(len(y)), X])
    return A.T @ (y / np.exp(A @ fit.coef) - 1) / np.linalg.norm(A, axis=0)


def test_a_lognormal_regression_starts_at_its_closed_form(random):
    X = random.normal(size=(300, 3))
    y = np.exp(5 + X @ [2, -1, 0] + random.normal(size=300))
    fit = mlmap.regress(X, y, "lognormal")
    assert_allclose(fit.coef, np.linalg.lstsq(np.column_stack([np.ones(300), X]), np.log(y))[0])
    assert len(fit.history) <= 1


@pytest.mark.parametrize("shape", [0.1, 3, 1e4])
def test_a_gamma_regression_takes_few_steps(random, shape):
    X = random.normal(size=(1000, 3))
    y = random.gamma(shape, np.exp(3 + X @ [2, -1, 0]))
    fit = mlmap.regress(X, y, "gamma")
    assert_allclose(gamma_score(X, y, fit), 0, atol=1e-6)
    assert len(fit.history) <= 7


@pytest.mark.parametrize("n", [1001, 5001])
def test_one_far_row_does_not_overflow_the_start(random, n):
    x = random.normal(size=n)
    y = random.gamma(3, np.exp(x))
    x[1] = -1e5
    assert_allclose(gamma_score(x, y, mlmap.regress(x, y, "gamma")), 0, atol=1e-6)


def test_a_family_whose_first_parameter_is_a_rate(random):
    waits = mlmap.Family(
        lambda y, rate: jnp.log(rate) - rate * y, {"rate": "log"}, support="positive"
    )
    x = random.normal(size=500)
    y = random.exponential(np.exp(4 * x))
    assert_allclose(mlmap.regress(x, y, waits).coef, -mlmap.regress(x, y, "gamma").coef, rtol=1e-7)


@pytest.mark.parametrize("family", ["gamma", "lognormal"])
def test_an_exact_fit_on_the_scale_of_the_link(family):
    x = np.arange(20.0)
    with pytest.warns(FitWarning):
        fit = mlmap.regress(x, np.exp(1 + x / 4), family)
    assert fit.status == "boundary"
    assert_allclose(fit.coef, [1, 0.25], rtol=1e-7)


def test_a_batch_far_from_its_start_needs_no_single_fits(random, monkeypatch):
    Y = random.uniform(1e3, 1e4, (50, 1)) + 100 * random.normal(size=(50, 100))
    monkeypatch.setattr("mlmap.many.interface.fitted", None)
    batch = mlmap.fit_many(lambda p, y: norm.logpdf(y, *p), (0.0, positive(1.0)), Y)
    assert_allclose(batch.params, [Y.mean(1), Y.std(1)], rtol=1e-8)
    assert_allclose(batch.stderr()[0], Y.std(1) / 10, rtol=1e-6)


def test_a_subsample_is_no_start_if_a_row_that_it_missed_overflows(random):
    x = random.normal(size=12_000)
    y = random.poisson(np.exp(x))
    x[1], y[1] = 40.0, 3
    fit = mlmap.regress(x, y, "poisson")
    assert_allclose([fit.predict().sum(), fit.predict() @ x], [y.sum(), y @ x], rtol=1e-7)
    assert len(fit.history) < 15  # from the subsample's optimum, each step would gain a factor of e


def test_a_batch_far_from_its_start_still_sees_a_runaway(random):
    x = np.tile(np.repeat([0.0, 1.0], 20), (6, 1))
    y = random.poisson(1e4, x.shape) * (1 - x)

    def poisson(w, data):
        line = w[0] * (1 - data[0]) + w[1] * data[0]
        return data[1] * line - jnp.exp(line)

    with pytest.warns(FitWarning):
        batch = mlmap.fit_many(poisson, np.array([45.0, 0.0]), (x, y))
    assert (batch.status == "boundary").all()


def test_a_batch_soon_leaves_a_runaway_to_its_single_fit(random, monkeypatch):
    steps, advanced = [], batched.advanced
    monkeypatch.setattr(batched, "advanced", lambda *given: steps.append(1) or advanced(*given))
    Y = random.binomial(14, 0.5, (100, 6))
    with pytest.warns(FitWarning):
        batch = mlmap.regress(random.normal(size=100), Y, "negative_binomial")
    assert batch.flagged == [["theta"]] * 6
    assert len(steps) < 16


def test_a_narrow_prior_far_from_zero_keeps_its_digits():
    y, loc, scale = 1e8 + np.array([1.0, 3.0]), 1e8, 1e-3
    fit = mlmap.fit(lambda m, y: norm.logpdf(y, m), loc, y, log_prior=Normal(loc, scale))
    move = 4 / (2 + scale**-2)
    assert_allclose(fit.params - loc, move, atol=3e-8)
    log_prior = -((move / scale) ** 2) / 2 - np.log(scale * (2 * np.pi) ** 0.5)
    assert_allclose(fit.log_posterior - fit.log_likelihood, log_prior, atol=1e-6)
