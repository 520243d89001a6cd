"""Matrix-free searches on dense columns are guided by an approximate inverse of the curvature."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import mlmap
from mlmap.objective.base import Curvature, Guide
from mlmap.priors import Normal
from mlmap.solvers.conjugate import Preconditioner, conjugate_gradients


def smooth_columns(random, n, width):
    """Columns that resemble their neighbours, as a spectrum's do."""
    return random.normal(size=(n, width)).cumsum(1) / width**0.5


@pytest.fixture
def made(monkeypatch):
    """The inverses that searches have made."""
    found, make = [], mlmap.objective.guides._made
    monkeypatch.setattr(
        mlmap.objective.guides, "_made", lambda *args: found.append(make(*args)) or found[-1]
    )
    return found


@given(st.sampled_from([5, 40, 9000]), st.sampled_from([2, 4]))
def test_a_guide_is_exact_where_all_rows_bend_alike(n, classes):
    random = np.random.default_rng(n)
    X, y = random.normal(size=(n, 12)), np.arange(n) % classes
    prior = Normal(scale=np.tile(random.uniform(1, 2, 12), classes - 1))
    objective = mlmap.regress(
        X, y, "multinomial", prior=prior, intercept=False
    )._solved.problem.objective
    x, vector = np.zeros(objective.size), random.normal(size=objective.size)
    curvature = objective.curvature(x)
    solve = curvature.guide.make(curvature.diagonal(), x)
    assert_allclose(objective.expand(x).hessian @ solve(vector), vector, atol=1e-10)


@pytest.mark.parametrize("n", [150, 1500])
def test_guided_ridge_is_its_closed_form(n, random, made):
    X, y = smooth_columns(random, n, 700), random.normal(size=n)
    fit = mlmap.regress(X, y, prior=Normal(scale=3.0), fixed={"sigma": 1})
    A = X - X.mean(0)
    assert any(made) and fit.converged
    assert_allclose(fit.coef[1:], np.linalg.solve(A.T @ A + np.eye(700) / 9, A.T @ y), atol=1e-6)


@pytest.mark.parametrize("n", [120, 3000])
def test_a_guided_multinomial_has_no_slope_left(n, random, made):
    X = smooth_columns(random, n, 250)
    y = (X[:, ::70] + random.gumbel(size=(n, 4))).argmax(1)
    fit = mlmap.regress(X, y, "multinomial", prior=Normal(scale=2.0), intercept=False)
    W = fit.coef.to_numpy().reshape(3, -1).T
    residuals = np.eye(4)[y] - softmax(np.c_[np.zeros(n), X @ W], 1)
    assert any(made) and fit.converged
    assert_allclose(X.T @ residuals[:, 1:], W / 4, atol=1e-5)


def test_a_guide_hides_no_ridge_and_no_separation(random):
    X = smooth_columns(random, 4000, 620)
    y = 1.0 * (random.random(4000) < expit(X[:, -1]))
    for extra, status in [(X[:, 5], "unidentified"), (y * (X[:, 0] > 0.08), "boundary")]:
        with pytest.warns(mlmap.FitWarning):
            fit = mlmap.regress(np.c_[X, extra], y, "bernoulli", progress=False)
        assert fit.status == status and "x620" in fit.flagged


@given(st.integers(0, 99), st.floats(0.1, 3))
def test_a_step_ends_on_the_radius_in_the_guides_norm(seed, radius):
    random = np.random.default_rng(seed)
    H, M = (A @ A.T + np.eye(8) for A in random.normal(size=(2, 8, 8)))
    guided, slopes = Preconditioner(), 3 * random.normal(size=8)
    guided.solve = np.linalg.inv(M).dot
    curvature = Curvature(H.dot, H.diagonal, None, Guide(np.inf, None))
    step = conjugate_gradients(curvature, np.ones(8), slopes, 1e-9, radius, guided)
    assert_allclose(step.length**2, step.move @ M @ step.move, rtol=1e-6)
    assert_allclose(step.gain, -step.move @ (slopes + H @ step.move / 2), rtol=1e-6)
    assert step.solved or step.length == pytest.approx(radius)


def test_a_hand_written_likelihood_is_guided_too(random, made):
    X, y = smooth_columns(random, 1500, 700), random.normal(size=1500)
    fit = mlmap.fit(
        lambda w, d: -((d[1] - d[0] @ w) ** 2) / 2, np.zeros(700), (X, y), log_prior=Normal(scale=3)
    )
    assert any(made) and fit.converged
    assert_allclose(fit.params, np.linalg.solve(X.T @ X + np.eye(700) / 9, X.T @ y), atol=1e-6)
