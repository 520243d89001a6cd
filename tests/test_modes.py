"""Regressions whose posterior has one maximum near zero, and a higher one near the data's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import mlmap
from mlmap.priors import Laplace, Normal, StudentT

CASES = [
    (Laplace(scale=0.02), stats.laplace(scale=0.02), 1, {}),
    (Normal(scale=0.13), stats.norm(scale=0.13), 1, {}),
    (StudentT(df=3, scale=2.5), stats.t(3, scale=2.5), 1000, {}),
    (StudentT(df=3, scale=2.5), stats.t(3, scale=2.5), 10_000, {"sigma": 5000.0}),
]


@pytest.mark.parametrize(("prior", "density", "unit", "fixed"), CASES)
def test_the_highest_maximum_is_found_alone_and_in_a_batch(random, prior, density, unit, fixed):
    x = stats.zscore(random.normal(size=100))
    y = unit * (2 * x + random.normal(0, 0.5, 100))

    def loss(slope):
        residuals = y - y.mean() - slope * x
        sigma = fixed.get("sigma", residuals.std())
        return -stats.norm.logpdf(residuals, 0, sigma).sum() - density.logpdf(slope)

    slope, least = optimize.brute(loss, [(0, 3 * unit)], Ns=100, full_output=True)[:2]
    assert slope > unit
    fit = mlmap.regress(x, y, prior=prior, fixed=fixed)
    assert_allclose(fit.log_posterior, -least, atol=1e-4)
    batch = mlmap.regress(x, np.tile(y, (4, 1)).T, prior=prior, fixed=fixed)
    assert_allclose(batch.log_posterior, fit.log_posterior, rtol=1e-10)
