"""A large lasso glimpses and sketches its rows, which must change no answer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit

import mlmap
from mlmap import FitWarning
from mlmap.priors import ElasticNet, Laplace, Normal
from mlmap.solvers import proximal
from mlmap.solvers.interior import interior_point
from mlmap.solvers.limited_memory import limited_memory


def wide(random, n=10_000, p=520):
    X = random.normal(size=(n, p)) + 0.5 * random.normal(size=(n, 1))
    return X, 1.0 * (random.random(n) < expit(X[:, :20] @ np.tile([0.5, -0.4], 10)))


def assert_optimal(fit, X, y, strength, weights=1.0):
    coef = fit.coef.to_numpy()[1:]
    pull = (weights * (y - fit.predict(X))) @ X / strength
    assert_allclose(pull[coef != 0], np.sign(coef[coef != 0]), atol=1e-6)
    assert (abs(pull) <= 1 + 1e-6).all()


@pytest.mark.parametrize("rare", [False, True])
def test_a_long_lasso_meets_its_optimality_conditions(rare, random):
    X = random.normal(size=(25_000, 50))
    if rare:  # in too few rows for a sketch to see
        X[:, 0] = 100.0 * (np.arange(len(X)) % 1000 == 1)
    y = random.random(len(X)) < expit(X[:, :10].sum(1) / 50)
    fit = mlmap.regress(X, y, "bernoulli", prior=Laplace(scale=0.02))
    assert 10 < fit.n_params <= 50
    assert_optimal(fit, X, y, 50)


@pytest.mark.parametrize("form", ["rows", "columns", "sorted", "outliers", "unweighted start"])
def test_a_glimpse_that_misleads_changes_nothing(form, random):
    (X, y), weights = wide(random), np.ones(10_000)
    if form == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    if form == "outliers":
        X[random.integers(2000, len(X), 30), np.arange(30)] = 1e3
    if form == "unweighted start":
        weights[:3000] = 1e-9
    X = np.asfortranarray(X) if form == "columns" else X
    fit = mlmap.regress(X, y, "bernoulli", prior=Laplace(scale=0.01), weights=weights)
    assert fit.converged and fit.n_params > 15
    assert_optimal(fit, X, y, 100, weights)


def test_a_long_multinomial_lasso_meets_its_optimality_conditions(random):
    X = random.normal(size=(30_000, 16))
    y = (X[:, :4] / 2 + random.gumbel(size=(len(X), 4))).argmax(1)
    fit = mlmap.regress(X, y, "multinomial", prior=Laplace(scale=0.005))
    coef = fit.coef.to_numpy().reshape(3, -1)[:, 1:]
    pull = (np.eye(4)[y] - fit.predict().to_numpy()).T[1:] @ X / 200
    assert 0 < np.count_nonzero(coef) < coef.size / 2
    assert_allclose(pull[coef != 0], np.sign(coef[coef != 0]), atol=1e-6)
    assert (abs(pull) <= 1 + 1e-6).all()


def test_errors_that_waited_come_from_the_exact_hessian(random):
    X, y = wide(random, 20_000)
    fit = mlmap.regress(X, y, "bernoulli", prior=Laplace(scale=0.04))
    assert fit.converged and fit._record.errors is None
    assert_optimal(fit, X, y, 25)
    kept, mean = fit.coef.to_numpy() != 0, fit.predict()
    A = np.column_stack([np.ones(len(X)), X])[:, kept]
    exact = np.linalg.inv(A.T * (mean * (1 - mean)) @ A).diagonal() ** 0.5
    assert_allclose(fit.table().stderr[kept], exact, rtol=1e-8)


@pytest.mark.parametrize("fault", ["unidentified", "boundary"])
def test_the_solvers_own_hessian_hides_no_fault(fault, random):
    X, y = wide(random, 20_000, 400)
    X[:, -1] = X[:, -2] if fault == "unidentified" else (y == 0) & (random.random(len(y)) < 0.01)
    prior = {f"x{j}": Laplace(scale=0.1) for j in range(398)}
    with pytest.warns(FitWarning, match="x399"):
        fit = mlmap.regress(X, y, "bernoulli", prior=prior)
    assert fit.status == fault and fit.n_params > 250


@pytest.mark.parametrize("depth", [16, 200])
def test_a_sketch_is_near_the_hessian(depth, random):
    X, y = wide(random, 40_000, 40)
    solved = mlmap.regress(X, y, "bernoulli", weights=random.integers(1, 9, len(y)))._solved
    whitened = (
        solved.observed.T @ solved.problem.likelihood.sketch(solved.x, depth) @ solved.observed
    )
    assert_allclose(np.linalg.eigvalsh(whitened), 1, atol=2.5 / depth**0.5)
    assert_allclose(whitened.trace(), 41, rtol=0.05)


def test_priors_by_name_make_one_term_of_each_form(random):
    X, y = wide(random, 500, 30)
    l2 = np.linspace(1, 9, 30)
    by_name = {
        f"x{j}": Normal(scale=l2[j] ** -0.5) if j % 2 else ElasticNet(l1=2.0, l2=l2[j])
        for j in range(30)
    }
    fit = mlmap.regress(X, y, "bernoulli", prior=by_name)
    whole = mlmap.regress(X, y, "bernoulli", prior=ElasticNet(l1=np.tile([2.0, 0], 15), l2=l2))
    assert len(fit._solved.problem.priors) == 2
    assert_allclose(fit.coef, whole.coef, atol=1e-7)
    assert_allclose(fit.log_posterior, whole.log_posterior, rtol=1e-10)


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
@pytest.mark.parametrize("steps", [5000, 3], ids=["quasi-Newton", "handed over"])
def test_a_lasso_that_keeps_a_thousand_sparse_columns(random, monkeypatch, family, steps):
    searches = []

    def counted(*args, max_steps, **keywords):
        searches.append(max_steps)
        return limited_memory(*args, max_steps=min(max_steps, steps), **keywords)

    monkeypatch.setattr(proximal, "limited_memory", counted)
    X = sparse.random(4000, 1300, 0.01, "csr", rng=random)
    y = 1.0 * (X @ random.normal(size=1300) > random.logistic(size=4000))
    fixed = {"sigma": 1} if family == "gaussian" else {}
    fit = mlmap.regress(X, y, family, prior=Laplace(scale=5), fixed=fixed, progress=False)
    coef, pull = fit.coef.to_numpy()[1:], 5 * X.T @ (y - fit.predict())
    assert fit.converged and searches and 800 < np.count_nonzero(coef) < 1300
    assert_allclose(pull[coef != 0], np.sign(coef[coef != 0]), atol=1e-4)
    assert (abs(pull[coef == 0]) <= 1).all()


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
def test_a_lasso_that_all_but_interpolates_is_optimal(family, random):
    X, y = wide(random, 80, 400)
    known = {"sigma": 1} if family == "gaussian" else {}
    fit = mlmap.regress(X, y, family, prior=Laplace(scale=100), fixed=known)
    assert fit.converged and 20 < fit.n_params <= 80
    assert_optimal(fit, X, y, 0.01)


@given(st.integers(0, 100), st.sampled_from([5, 20, 60]), st.sampled_from([1e-3, 0.3]))
def test_an_interior_point_search_finds_the_zeros_of_a_singular_quadratic(seed, rows, size):
    random = np.random.default_rng(seed)
    A, y = random.normal(size=(rows, 40)) / rows**0.5, random.normal(size=rows)
    strength = size * random.uniform(0.5, 2, 40) * (np.arange(40) > 1)
    z = interior_point(A.T @ A, -A.T @ y, np.zeros(40), strength)
    pull = (y - A @ z) @ A
    assert np.count_nonzero(z) <= rows
    assert_allclose(pull[z != 0], (strength * np.sign(z))[z != 0], atol=1e-4)
    assert (abs(pull) < strength + 1e-4).all()
