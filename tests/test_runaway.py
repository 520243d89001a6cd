"""A parameter that runs to infinity leaves the others the fit of the limiting model."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy.stats import poisson

import mlmap
from mlmap import positive

pytestmark = pytest.mark.filterwarnings("ignore::mlmap.FitWarning")


def negative_binomial(y, mean, theta):
    ways = gammaln(y + theta) - gammaln(theta) - gammaln(y + 1)
    return ways + theta * jnp.log(theta / (theta + mean)) + y * jnp.log(mean / (theta + mean))


def test_rounding_is_not_taken_for_a_gain():
    def zero_inflated(params, y):
        count, zero = negative_binomial(y, params["mean"], params["theta"]), params["zero"]
        either = jnp.log(zero + (1 - zero) * jnp.exp(count))
        return jnp.where(y == 0, either, jnp.log1p(-zero) + count)

    random = np.random.default_rng(0)
    for theta, mean in np.exp(random.normal(0, 1.5, (30, 2))):
        y = random.binomial(8, 0.25, 50).astype(float)  # less spread than any of the family
        init = {"theta": positive(theta), "mean": positive(mean), "zero": mlmap.interval(0.3, 0, 1)}
        fit = mlmap.fit(zero_inflated, init, y)
        limit = mlmap.regress("y ~ 1", {"y": y}, "zero_inflated_negative_binomial")
        assert fit.status == limit.status
        assert_allclose(fit.log_likelihood, limit.log_likelihood, atol=1e-3)


def test_rounding_is_not_taken_for_a_maximum():
    # With less spread than a Poisson's, the likelihood rises with theta for ever.
    counts = np.random.default_rng(0).poisson(4.5, (150, 20)).astype(float)
    counts = counts[counts.var(1) < 0.99 * counts.mean(1)]
    init = {"mean": positive(1.0), "theta": positive(1.0)}
    batch = mlmap.fit_many(lambda p, y: negative_binomial(y, **p), init, counts, progress=False)
    assert set(batch.status) == {"boundary"}
    assert_allclose(batch.params["mean"], counts.mean(1), rtol=1e-5)
    limit = poisson.logpmf(counts, counts.mean(1, keepdims=True)).sum(1)
    assert_allclose(batch.log_likelihood, limit, atol=1e-4)


@pytest.mark.parametrize("seed", [13, 17])
def test_rounding_is_not_taken_for_an_exact_fit(seed):
    y = np.random.default_rng(seed).poisson(1e6, 500).astype(float)
    init = {"mean": positive(1.0), "theta": positive(1.0)}
    family = mlmap.Family(negative_binomial, links={"mean": "log", "theta": "log"})
    for fit in (
        mlmap.fit(lambda p, y: negative_binomial(y, **p), init, y, progress=False),
        mlmap.regress("y ~ 1", {"y": y}, family, progress=False),
    ):
        assert (fit.status, fit.flagged) == ("boundary", ["theta"])
        assert_allclose(fit.log_likelihood, poisson.logpmf(y, y.mean()).sum(), atol=0.1)


def test_a_level_runs_away_under_rounding_that_does_not_grow(random):
    g = np.repeat(np.arange(3), 50)
    y = random.poisson(np.array([0, 1e9, 2e9])[g]).astype(float)

    def log_likelihood(a, y):
        return y * a[g] - jnp.exp(a[g]) - gammaln(y + 1)

    fit = mlmap.fit(log_likelihood, np.array([0.0, 20.0, 20.0]), y)
    assert (fit.status, fit.flagged) == ("boundary", ["params[0]"])
    assert_allclose(np.exp(fit.params[1:]), y.reshape(3, -1).mean(1)[1:], rtol=1e-9)


@pytest.mark.parametrize("prior", [None, mlmap.priors.Laplace(scale=1e3)], ids=["plain", "lasso"])
def test_the_other_parameters_are_those_of_the_limit(prior):
    def log_likelihood(params, data):
        mean = jnp.exp(data["X"] @ params["w"])
        return negative_binomial(data["y"], mean, jnp.exp(params["log_theta"]))

    random = np.random.default_rng(0)
    for start in random.normal(1, 1, 6):
        # The last coefficient is large and vague, so it too goes far from its start.
        X = np.c_[np.ones(3000), random.normal(size=(3000, 2)) * [1, 1e-4]]
        y = random.binomial(20, np.exp(1 + 0.1 * X[:, 1]) / 20).astype(float)
        init = {"w": np.zeros(3), "log_theta": start}
        fit = mlmap.fit(log_likelihood, init, {"X": X, "y": y}, log_prior=prior and {"w": prior})
        limit = mlmap.regress(X, y, "poisson", intercept=False, prior=prior)
        assert (fit.status, fit.flagged) == ("boundary", ["log_theta"])
        assert_allclose(fit.log_likelihood, limit.log_likelihood, atol=0.01)
        for kind in (None, "HC0"):
            errors = limit.stderr(kind)["coef"]
            assert_allclose(fit.stderr(kind)["w"], errors, rtol=1e-3)
        assert not (abs(fit.params["w"] - limit.params["coef"]) > 1e-3 * errors).any()


def test_a_limit_costs_one_search_whether_or_not_its_parameter_is_marked(random):
    y = random.binomial(8, 0.25, 50).astype(float)
    marked = mlmap.fit(lambda p, y: negative_binomial(y, *p), positive(np.ones(2)), y)
    logged = mlmap.fit(lambda p, y: negative_binomial(y, *jnp.exp(p)), np.zeros(2), y)
    for fit in (marked, logged):
        assert (fit.status, fit.flagged) == ("boundary", ["params[1]"])
        assert_allclose(fit.log_likelihood, poisson.logpmf(y, y.mean()).sum(), atol=1e-4)
    assert len(logged.history) < 2 * len(marked.history)


@given(st.integers(0, 99), st.integers(1, 25))
def test_any_number_of_empty_levels_leaves_the_others_their_means(seed, n_empty):
    random = np.random.default_rng(seed)
    g = np.repeat(np.arange(40), random.integers(1, 60, 40))
    empty = np.sort(random.choice(40, n_empty, replace=False))
    y = (1 + random.poisson(2, len(g))) * ~np.isin(g, empty)
    with pytest.warns(mlmap.FitWarning):
        fit = mlmap.regress("y ~ 0 + C(g)", {"g": g, "y": y}, "poisson")
    events, table = np.bincount(g, y), fit.table()
    assert fit.status == "boundary" and fit.flagged == list(table.index[empty])
    assert_allclose(np.exp(table.estimate), events / np.bincount(g), rtol=1e-7, atol=1e-10)
    assert_allclose(table.stderr[events > 0] ** -2, events[events > 0], rtol=1e-6)
    assert len(fit._record.history) < 25  # Newton's steps alone would take about thirty


@pytest.mark.parametrize("events", [1e-3, 1e-5, 1e-7])
def test_a_leap_along_a_tail_does_not_pass_a_distant_maximum(events):
    fit = mlmap.fit(lambda t: -100 + events * t - jnp.exp(t), 0.0)
    assert fit.converged
    assert_allclose(fit.params, np.log(events), rtol=1e-6)


def test_a_level_with_no_events_has_no_bootstrap_interval(random):
    data = {"g": np.repeat(["a", "b"], 30), "y": np.r_[random.poisson(3, 30), np.zeros(30)]}
    ends = mlmap.regress("y ~ g", data, "poisson").conf_int(method="bootstrap", draws=20)
    assert ends.isna().to_numpy().tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize("n_levels", [700, 3200])
@pytest.mark.parametrize("empty", [[], [0], [0, 7]])
def test_the_base_of_many_levels_may_have_no_events(random, n_levels, empty):
    g, h = np.repeat(np.arange(n_levels), 6), np.tile([0, 1], 3 * n_levels)
    y = (1 + random.poisson(2 + h)) * ~np.isin(g, empty)
    fit = mlmap.regress("y ~ C(g) + h", {"g": g, "h": h, "y": y}, "poisson")
    assert fit.status == ("boundary" if empty else "converged")
    assert fit.flagged == (list(fit.coef.index[:-1]) if empty else [])
    # In a balanced table, each mean is the product of its two margins over the total.
    expected = np.bincount(g, y)[g] * np.bincount(h, y)[h] / y.sum() / 3
    assert_allclose(fit.predict(), expected, rtol=1e-6, atol=1e-8)
