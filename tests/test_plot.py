"""Each plot draws the numbers that the fit reports."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import mlmap
from mlmap import plot


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture
def fit(small):
    return mlmap.regress("c ~ x", small, "poisson")


def test_coefficients_and_band(ax, fit, small):
    assert plot.coefficients(fit, ax=ax, level=0.9) is ax
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], fit.conf_int(0.9).loc["x"])
    grid, mean = plot.band(fit, small, "x", "c", ax=Figure().subplots()).lines[0].get_data()
    assert_allclose(mean, fit.predict({"x": grid}))


def test_contours_lie_at_their_likelihood_level(ax, fit, small):
    a, b = plot.contour(fit, "Intercept", "x", levels=[0.9], ax=ax).lines[0].get_data()
    heights = stats.poisson.logpmf(
        small.c, np.exp(a[:, None] + b[:, None] * small.x.to_numpy())
    ).sum(1)
    assert_allclose(2 * (fit.log_likelihood - heights), stats.chi2.ppf(0.9, 2), rtol=1e-3)


def test_profile_residuals_and_convergence(ax, fit):
    assert_allclose(plot.profile(fit, "x", ax=ax).lines[0].get_ydata(), fit.profile("x").deviance)
    points = plot.residuals(fit, ax=Figure().subplots()).collections[0].get_offsets()
    assert_allclose(points.T, [fit.predict(), fit.residuals("quantile")])
    gaps = plot.convergence(fit, ax=Figure().subplots()).lines[0].get_ydata()
    assert (np.diff(gaps[np.isfinite(gaps)]) < 0).all()


def test_users_names_stay_text(small):
    names = {"x": r"$\broken{ and $", "b": "_hidden"}
    X = small[["x", "b"]].rename(columns=names)
    path = mlmap.path(X, small.c, "poisson", strengths=4, cv=2)
    for draw, result in ((plot.coefficients, path[-1]), (plot.path, path)):
        ax = draw(result, ax=Figure().subplots())
        ax.figure.draw_without_rendering()  # raises on bad mathematics
    assert len(ax.get_legend().get_texts()) == 2
