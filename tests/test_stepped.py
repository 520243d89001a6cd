"""An ordinal row reads two cutpoints, which must change no sum over the rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import mlmap
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.stepped import Stepped


def test_derivatives_are_those_of_the_whole(random):
    X, y, weights = random.normal(size=(50, 2)), np.arange(50) % 4, random.integers(3, size=50)
    fitted = mlmap.regress(X, y, "ordinal")._solved.problem.likelihood
    stepped = fitted.reweighted(1.0 * weights).take(np.arange(5, 45))
    whole = LinearLikelihood(stepped.density, stepped.predictors, stepped.columns, stepped.weights)
    x, basis, codes = random.normal(size=5), random.normal(size=(5, 3)), np.arange(40) % 7
    assert isinstance(stepped, Stepped)
    found, wanted = (
        [
            *one.expand(x),
            one.log_densities(x),
            next(one.scores(x, basis))[1],
            one.score_products(x, basis, one.weights),
            one.score_sums(x, basis, codes),
        ]
        for one in (stepped, whole)
    )
    for pair in zip(found, wanted):
        assert_allclose(*pair, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("n_levels", [2, 100])
def test_cutpoints_alone_are_the_logits_of_the_shares(random, n_levels):
    y = random.integers(n_levels, size=3000)
    fit = mlmap.regress("y ~ 1", {"y": y}, "ordinal")
    shares = np.bincount(y).cumsum()[:-1] / 3000
    assert_allclose(fit.params["cutpoints"], logit(shares), atol=1e-9)
    assert_allclose(fit.stderr()["cutpoints"], (3000 * shares * (1 - shares)) ** -0.5, rtol=1e-7)
