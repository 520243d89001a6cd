"""Links that can carry a mean out of its range, where the maximum may lie at the end of it."""

import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import poisson
from numpy.testing import assert_allclose
from scipy.optimize import nnls
from scipy.special import expit

import mlmap
from mlmap import FitWarning
from mlmap.priors import Laplace, Normal

LEVELS = pd.DataFrame({"g": list("aaaabbbbccccdddd"), "y": [0, 1, 0, 0] + [1] * 7 + [0] * 5})


@pytest.mark.parametrize("prior", [None, Normal(scale=0.5), Laplace(scale=0.5)])
def test_a_log_binomial_meets_the_conditions_of_a_constrained_maximum(random, prior):
    X = random.normal(size=(300, 3))
    y, weights = random.random(300) < expit(X[:, 0] - 0.5), random.integers(1, 3, 300)
    with pytest.warns(FitWarning, match="end of its range"):
        fit = mlmap.regress(X, y, "bernoulli", link="log", prior=prior, weights=weights)
    A, chance, coef = np.c_[np.ones(300), X], fit.predict(), fit.coef.to_numpy()
    slope = (weights * np.where(y, 1, -chance / (1 - chance))) @ A
    slope[1:] -= {Normal: 4 * coef, Laplace: 2 * np.sign(coef)}.get(type(prior), 0 * coef)[1:]
    assert fit.status == "boundary" and chance.max() < 1 and np.isnan(fit.stderr()["coef"]).all()
    # The slope is a sum of the walls' normals, with no negative share, and less than a verdict
    # allows: 1e-4 standard errors, each of which is a slope of about 15.
    assert nnls(A[chance > 1 - 1e-7][:, coef != 0].T, slope[coef != 0])[1] < 1.5e-3


def test_a_level_of_all_events_leaves_the_others_their_errors():
    with pytest.warns(FitWarning):
        fit = mlmap.regress("y ~ g", LEVELS, "bernoulli", link="log")
    assert fit.flagged == ["g[T.b]", "g[T.d]"]
    assert_allclose(fit.coef[:3], np.log([1 / 4, 4, 3]), rtol=1e-6)
    assert_allclose(fit.stderr()["coef"][[0, 2]], np.sqrt([3 / 4, 3 / 4 + 1 / 12]), rtol=1e-6)
    # Below, the first level's chance is 5/8. Above, the second's stays at 1.
    low, high = fit.conf_int(method="profile", names=["g[T.b]"]).iloc[0]
    ends = [5 * np.log(5 / 8) + 3 * np.log(3 / 8) + 4 * low, 3 * np.log(-np.expm1(-high)) - high]
    assert_allclose(np.log(1 / 4) + 3 * np.log(3 / 4) - ends, 1.920729, atol=1e-3)


def test_a_rate_of_zero_on_the_identity_link():
    with pytest.warns(FitWarning):
        fit = mlmap.regress("y ~ 0 + g", LEVELS, "poisson", link="identity")
    assert (fit.status, fit.flagged) == ("boundary", ["g[d]"])
    assert_allclose(fit.coef, [0.25, 1, 0.75, 0], atol=1e-7)
    assert_allclose(fit.stderr()["coef"], np.sqrt([0.25, 1, 0.75, np.nan]) / 2, rtol=1e-6)


def test_a_shape_that_runs_away_beside_a_wall_has_the_poissons_limit(random):
    x = np.linspace(0, 1, 80)
    y = random.binomial(4, x**2)
    with pytest.warns(FitWarning):
        wide, plain = (
            mlmap.regress(x, y, family, link="identity")
            for family in ("negative_binomial", "poisson")
        )
    assert wide.status == "boundary" and "theta" in wide.flagged
    assert_allclose(wide.log_likelihood, plain.log_likelihood, atol=1e-5)


def test_a_density_that_is_finite_beyond_a_wall_stays_inside():
    family = mlmap.Family(lambda y, mu: poisson.logpmf(y, mu), {"mu": "log"}, support="count")
    x, y = np.arange(6.0), [0, 0, 1, 3, 4, 7]
    with pytest.warns(FitWarning, match="end of its range"):
        fit = mlmap.regress(x, y, family, link="identity")
    assert_allclose(fit.coef, [0, sum(y) / sum(x)], atol=1e-6)
