"""A Gaussian regression is fitted on a few rows that stand for all, which must change no answer."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, stats

import mlmap
from mlmap import FitWarning
from mlmap.fitting import solve
from mlmap.objective.condensed import Condensed
from mlmap.regression import responses

N = 12_000


@pytest.fixture
def rows(random):
    X = random.normal(size=(N, 3)) * [1e-3, 1, 50] + [0, 2015, 3]
    return X, X @ [200, 0.5, 0] + random.normal(size=N)


def is_condensed(fit):
    likelihood = fit._solved.problem.likelihood
    return isinstance(likelihood, Condensed) and likelihood.few.n_rows < 100


@pytest.mark.parametrize("noise", [1.0, 1e-6])
def test_condensed_rows_give_least_squares(rows, noise, random):
    X, offset = rows[0], random.normal(size=N)
    y = X @ [200, 0.5, 0.01] + noise * random.normal(size=N)
    fit = mlmap.regress(X, y + offset, offset=offset)
    peer = sm.OLS(y, sm.add_constant(X - X.mean(0))).fit(method="qr")
    assert is_condensed(fit)
    assert_allclose(fit.coef[1:], peer.params[1:], rtol=1e-10)
    assert_allclose(fit.stderr()["coef"][1:], peer.bse[1:], rtol=1e-7)
    assert_allclose(fit.stderr("HC3")["coef"][1:], peer.HC3_se[1:], rtol=1e-6)
    assert_allclose(fit.log_likelihood, peer.llf, rtol=1e-8)


def test_condensed_weights_are_repeated_rows(rows, random):
    data = pd.DataFrame({"x": rows[0][:, 1], "y": rows[1], "g": random.choice(list("abc"), N)})
    counts = random.integers(1, 4, N)
    weighted = mlmap.regress("y ~ x * g", data, weights=counts)
    peer = sm.OLS.from_formula("y ~ x * g", data.loc[data.index.repeat(counts)]).fit(method="qr")
    assert is_condensed(weighted)
    assert_allclose(weighted.coef[peer.params.index], peer.params, rtol=1e-6)
    assert_allclose(weighted.log_likelihood, peer.llf, rtol=1e-11)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_condensed_rows_give_ridge(form, random):
    X, y = random.normal(size=(N, 4)), random.normal(size=N)
    prior = mlmap.priors.Normal(scale=0.01)
    fit = mlmap.regress(form(X), y, prior=prior, fixed={"sigma": 2.0}, intercept=False)
    assert is_condensed(fit)
    assert_allclose(fit.coef, np.linalg.solve(X.T @ X + 4e4 * np.eye(4), X.T @ y), rtol=1e-10)


@pytest.mark.parametrize("spread", [0.3, 4.0])
def test_condensed_rows_of_unequal_variance_give_weighted_least_squares(rows, spread, random):
    (X, y), precisions, counts = rows, random.lognormal(3, spread, N), random.integers(1, 3, N)
    design = sm.add_constant(X - X.mean(0)).repeat(counts, 0)
    peer = sm.WLS(y.repeat(counts), design, precisions.repeat(counts)).fit(method="qr")
    fit = mlmap.regress(X, y, var_weights=precisions, weights=counts)
    both = mlmap.regress(X, np.c_[y, -y], var_weights=precisions, weights=counts)
    assert_allclose(fit.stderr()["coef"][1:], peer.bse[1:], rtol=1e-7)
    assert_allclose([fit.log_likelihood, *both.log_likelihood], peer.llf, rtol=1e-10)
    bars = mlmap.regress(X, y, fixed={"sigma": precisions**-0.5}, weights=counts)
    exact = stats.norm.logpdf(peer.resid, 0, precisions.repeat(counts) ** -0.5).sum()
    assert_allclose(bars.log_likelihood, exact, rtol=1e-10)
    assert is_condensed(fit) and is_condensed(bars)
    assert_allclose([fit.coef[1:], bars.coef[1:]], [peer.params[1:]] * 2, rtol=1e-7)


def test_condensed_rows_keep_their_verdict(rows):
    X, y = rows
    with pytest.warns(FitWarning):
        assert mlmap.regress(X[:, [0, 1, 1]], y).status == "unidentified"
    with pytest.warns(FitWarning):
        assert mlmap.regress(X, X @ [1.0, 2.0, 3.0]).status == "boundary"


def test_a_condensed_fit_sees_that_its_rows_have_changed(random):
    X, y = random.normal(size=(90_000, 100)), random.normal(size=90_000)
    fit = mlmap.regress(X, y)
    X[5, 5] += 1
    with pytest.raises(ValueError, match="changed"):
        fit.stderr("HC0")


@given(st.sampled_from([3000, 150_000]), st.integers(0, 9), st.booleans())
def test_any_noise_and_any_weights_give_least_squares(n, digits, weighted):
    random = np.random.default_rng(digits)
    X, weights = random.normal(size=(n, 4)), random.integers(1, 1 + 3**weighted, n)
    noise = 10.0**-digits * random.normal(size=n)
    fit = mlmap.regress(X, X @ [1, -2, 0, 3] + noise, weights=weights)
    peer = sm.OLS(noise.repeat(weights), sm.add_constant(X.repeat(weights, 0))).fit()
    assert is_condensed(fit) and fit.nobs == weights.sum()
    assert_allclose((fit.coef - [0, 1, -2, 0, 3] - peer.params) / peer.bse, 0, atol=1e-3)
    assert_allclose(fit.stderr()["coef"], peer.bse, rtol=1e-6)


def test_a_long_polynomial_keeps_the_digits_of_qr(random):
    x = random.uniform(0, 1, 500_000)
    y = np.sin(6 * x) + random.normal(size=len(x)) / 100
    fit = mlmap.regress(x[:, None] ** np.arange(1, 10), y)
    expected = np.polynomial.Legendre.fit(x, y, 9).convert(kind=np.polynomial.Polynomial)
    assert is_condensed(fit) and fit.converged
    assert_allclose(fit.coef, expected.coef, rtol=1e-7)


def test_what_collinear_columns_leave_estimable_is_right(rows):
    X, y = rows
    with pytest.warns(FitWarning):
        fit = mlmap.regress(np.c_[X, 3 * X[:, 2]], y)
    peer = sm.OLS(y, sm.add_constant(X - X.mean(0))).fit()
    assert is_condensed(fit) and fit.flagged == ["x2", "x3"]
    assert_allclose(fit.coef[1:3], peer.params[1:3], rtol=1e-9)
    assert_allclose(fit.stderr()["coef"][1:3], peer.bse[1:3], rtol=1e-7)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"fixed": {"sigma": 2.0, "x1": 0.5}},
        {"prior": mlmap.priors.Normal(scale=0.1)},
        {"prior": mlmap.priors.Laplace(scale=0.01), "fixed": {"sigma": 1.0}},
        {"weights": np.arange(200) % 4 / 3, "offset": np.arange(200) / 50, "intercept": False},
    ],
)
@pytest.mark.parametrize("count", [12, 40])
def test_many_responses_are_each_their_own_fit(keywords, count, random):
    X = random.normal(5, size=(200, 3))
    Y = X @ random.normal(size=(3, 40)) + random.normal(size=(200, 40)) * np.geomspace(1e-4, 9, 40)
    batch = mlmap.regress(X, Y[:, :count], **keywords)
    assert len(batch._stack.fits) < 10  # the rest were solved together
    for k in range(0, count, 3):
        single = mlmap.regress(X, Y[:, k], **keywords)
        assert_allclose(batch.coef.iloc[k], single.coef, rtol=1e-6)
        assert_allclose(batch.stderr()["coef"][k], single.stderr()["coef"], rtol=1e-5)
        assert_allclose(batch.log_likelihood[k], single.log_likelihood, rtol=1e-7)
        assert_allclose(batch.nobs[k], single.nobs, rtol=1e-15)
        assert_allclose(batch[k].residuals(), single.residuals(), atol=1e-9)


def test_exact_responses_among_many_are_at_their_boundary(random):
    X, Y = random.normal(size=(100, 2)), random.normal(size=(100, 40))
    Y[:, 0], Y[:, 7] = X @ [0.1, 0.3], 4.0
    with pytest.warns(FitWarning):
        batch = mlmap.regress(X, Y)
    assert np.flatnonzero(batch.status != "converged").tolist() == [0, 7]
    assert set(batch.status[[0, 7]]) == {"boundary"}


@pytest.mark.parametrize("n", [100, 3000, 40_000])
@pytest.mark.parametrize("slope", [0.0, 0.7])
def test_an_exact_fit_ends_soon_at_its_boundary(n, slope, random):
    X = random.normal(50, size=(n, 40))
    with pytest.warns(FitWarning):
        fit = mlmap.regress(X, 4.1 + slope * X[:, 0], progress=False)
    assert fit.status == "boundary" and fit.flagged == ["sigma"]
    assert_allclose(fit.coef, [4.1, slope, *[0] * 39], atol=1e-9)
    assert len(fit._record.history) < 200


def test_an_exact_fit_beside_a_large_offset_is_at_its_boundary(random):
    X, base = random.normal(size=(3000, 5)), random.uniform(1e5, 1e6, 3000)
    for columns, keywords in [(X, {"offset": base}), (np.c_[X, base], {"fixed": {"x5": 1.0}})]:
        with pytest.warns(FitWarning):
            fit = mlmap.regress(columns, X @ np.arange(5.0) + base, **keywords)
        assert fit.status == "boundary"


def test_rounding_in_condensed_rows_is_not_taken_for_a_change(random):
    X, noise = random.normal(size=(1500, 200)), 1e-5 * random.normal(size=1500)
    fit = mlmap.regress(X, 70 * X @ random.normal(size=200) + noise)
    expected = sm.OLS(noise, sm.add_constant(X)).fit().HC1_se
    assert_allclose(fit.stderr("HC1")["coef"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("keywords", "n_searches"),
    [
        ({}, 1),
        ({"prior": mlmap.priors.Normal(scale=0.1), "fixed": {"sigma": 2.0}}, 1),
        ({"prior": mlmap.priors.Normal(scale=3.0)}, 4),
    ],
)
def test_wide_responses_share_a_root_only_if_it_is_their_own(
    keywords, n_searches, random, monkeypatch
):
    X, Y = random.normal(size=(200, 80)), random.normal(size=(200, 4)) * [1, 1e-3, 0.5, 2]
    searches = []
    monkeypatch.setattr(responses, "solve", lambda *args: searches.append(1) or solve(*args))
    batch = mlmap.regress(X, Y, **keywords)
    assert len(searches) == n_searches
    for k, y in enumerate(Y.T):
        single = mlmap.regress(X, y, **keywords)
        assert_allclose(batch.table().loc[k], single.table(), rtol=1e-6, atol=1e-10)
        assert_allclose(batch.log_posterior[k], single.log_posterior, rtol=1e-10)
