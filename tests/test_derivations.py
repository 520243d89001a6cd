"""Each familiar loss falls out of a likelihood and a prior. Expected values are plain NumPy."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize
from scipy.special import expit

import mlmap
from mlmap.priors import Laplace, Normal

RANDOM = np.random.default_rng(3)
X = RANDOM.normal(size=(80, 3)) + np.array([0.5, -1.0, 0.0])
A = np.column_stack([np.ones(80), X])
Y = A @ [4.0, 1.0, -2.0, 0.5] + RANDOM.normal(size=80)
B = (RANDOM.random(80) < expit(A @ [0.5, 1.0, 1.0, -0.5])).astype(float)
SPARE_INTERCEPT = np.diag([0.0, 1.0, 1.0, 1.0])


def penalised_cross_entropy(strength):
    def loss(w):
        p = expit(A @ w)
        value = -(B * np.log(p) + (1 - B) * np.log1p(-p)).sum() + strength * w[1:] @ w[1:]
        return value, A.T @ (p - B) + 2 * strength * SPARE_INTERCEPT @ w

    return minimize(loss, np.zeros(4), jac=True, method="BFGS", options={"gtol": 1e-10})


def test_gaussian_mle_solves_the_normal_equations():
    expected = np.linalg.solve(A.T @ A, A.T @ Y)
    fit = mlmap.regress(X, Y)
    assert_allclose(fit.coef, expected, rtol=1e-10)
    assert_allclose(fit.params["sigma"] ** 2, np.mean((Y - A @ expected) ** 2), rtol=1e-10)

    def log_likelihood(p, d):
        return norm.logpdf(d["y"], d["A"] @ p["w"], p["sigma"])

    init = {"w": np.zeros(4), "sigma": mlmap.positive(1.0)}
    assert_allclose(mlmap.fit(log_likelihood, init, {"A": A, "y": Y}).params["w"], expected, 1e-10)


def test_gradient_descent_takes_the_textbook_steps_to_least_squares():
    def descend(epochs):
        solver = mlmap.sgd(optax.sgd(0.3), epochs=epochs)
        return mlmap.fit(
            lambda w, d: norm.logpdf(d[1], d[0] @ w), np.zeros(4), (A, Y), solver=solver
        )

    w = np.zeros(4)
    for _ in range(5):
        w -= 0.3 * A.T @ (A @ w - Y) / len(Y)
    assert_allclose(descend(5).params, w, rtol=1e-12)
    assert_allclose(descend(400).params, np.linalg.lstsq(A, Y)[0], rtol=1e-8)


def test_bernoulli_mle_minimises_cross_entropy():
    fit, best = mlmap.regress(X, B, family="bernoulli"), penalised_cross_entropy(0.0)
    assert_allclose(fit.coef, best.x, rtol=1e-7)
    assert_allclose(-fit.log_likelihood, best.fun, rtol=1e-12)


@pytest.mark.parametrize("strength", [0.1, 30.0])
def test_normal_prior_is_ridge_with_the_intercept_spared(strength):
    linear = mlmap.regress(X, Y, fixed={"sigma": 1}, prior=Normal(scale=strength**-0.5))
    assert_allclose(
        linear.coef, np.linalg.solve(A.T @ A + strength * SPARE_INTERCEPT, A.T @ Y), 1e-10
    )
    logistic = mlmap.regress(X, B, family="bernoulli", prior=Normal(scale=(2 * strength) ** -0.5))
    assert_allclose(logistic.coef, penalised_cross_entropy(strength).x, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e8, np.inf])
def test_flat_prior_gives_the_mle(scale):
    fit = mlmap.regress(X, B, family="bernoulli", prior=Normal(scale=scale))
    assert_allclose(fit.coef, penalised_cross_entropy(0.0).x, rtol=1e-7)


def test_narrowing_prior_sends_the_weights_to_zero():
    fits = [mlmap.regress(X, Y, prior=Normal(scale=scale)) for scale in (1, 1e-1, 1e-2, 1e-4, 1e-7)]
    sizes = [np.linalg.norm(fit.coef.iloc[1:]) for fit in fits]
    assert (np.diff(sizes) < 0).all()
    assert sizes[-1] < 1e-10
    assert_allclose(fits[-1].coef["Intercept"], Y.mean(), rtol=1e-10)


def test_laplace_prior_soft_thresholds_an_orthonormal_design():
    Q = np.linalg.qr(X)[0]
    cut = np.sort(abs(Q.T @ Y))[:2].mean()
    fit = mlmap.regress(Q, Y, intercept=False, fixed={"sigma": 1}, prior=Laplace(scale=1 / cut))
    assert_allclose(fit.coef, np.sign(Q.T @ Y) * np.maximum(abs(Q.T @ Y) - cut, 0), rtol=1e-10)


def test_laplace_likelihood_is_least_absolute_deviation():
    identity = np.eye(80)
    bounds = [(None, None)] * 4 + [(0, None)] * 160
    best = linprog(
        [0] * 4 + [1] * 160, A_eq=np.hstack([A, identity, -identity]), b_eq=Y, bounds=bounds
    )
    fit = mlmap.regress(X, Y, family="laplace")
    assert_allclose(fit.coef, best.x[:4], rtol=1e-8)
    assert_allclose(fit.params["sigma"], best.fun / 80, rtol=1e-8)
    # The expected information of a Laplace location is XᵀX / sigma², which the scores estimate.
    expected = best.fun / 80 * np.sqrt(np.diag(np.linalg.inv(A.T @ A)))
    assert_allclose(fit.stderr("expected")["coef"], expected, rtol=1e-6)
    assert_allclose(fit.stderr()["coef"], expected, rtol=0.05)
    by_hand = mlmap.fit(lambda w, d: -jnp.abs(d[1] - d[0] @ w), np.zeros(4), (A, Y))
    assert_allclose(by_hand.params, best.x[:4], rtol=1e-8)
