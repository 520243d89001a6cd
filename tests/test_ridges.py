"""What the data determine is right on a ridge, and the rest is NaN, however wide the fit is."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import mlmap
from mlmap.inference import verdict
from mlmap.objective.roots import pivoted_roots

pytestmark = pytest.mark.filterwarnings("ignore::mlmap.FitWarning")


@pytest.fixture(params=[3000, 600], ids=["dense", "matrix-free"])
def either_verdict(monkeypatch, request):
    monkeypatch.setattr(verdict, "_MAX_DIAGNOSIS", request.param)


@pytest.mark.usefixtures("either_verdict")
@pytest.mark.parametrize("fixed", [{}, {"sigma": 1}], ids=["estimated", "known"])
@pytest.mark.parametrize("width", [60, 620])
def test_more_columns_than_rows(random, width, fixed, tmp_path):
    X, y = random.normal(size=(30, width)), random.normal(size=30)
    fit = mlmap.regress(X, y, fixed=fixed, progress=False)
    assert fit.status == ("unidentified" if fixed else "boundary")
    assert fit.n_params == 30 + (not fixed)
    assert np.isnan(fit.stderr()["coef"]).all()
    fit.save(tmp_path / "fit")
    for one in (fit, mlmap.load(tmp_path / "fit")):
        with pytest.warns(mlmap.FitWarning, match="1 of 3 predictions are NaN"):
            found = one.predict([X[0], (X[1] + X[2]) / 2, X[0] + 1])
        assert_allclose(found, [y[0], (y[1] + y[2]) / 2, np.nan], atol=1e-6)


@pytest.mark.usefixtures("either_verdict")
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("first", ["predict", "aic", "HC1"])
def test_a_factor_that_another_contains_changes_nothing(random, family, first):
    firm, x = np.repeat(np.arange(620), 4), random.normal(size=2480)
    data = {"firm": firm, "trade": firm % 5, "x": x, "y": 1 + random.poisson(9, 2480)}
    plain, nested = (
        mlmap.regress(f"y ~ C(firm) + x{more}", data, family, progress=False)
        for more in ("", " + C(trade)")
    )
    assert nested.status == "unidentified"
    # Each of these must find the whole ridge for itself.
    if first == "predict":
        assert_allclose(nested.predict(data), plain.predict(), rtol=1e-6)
        assert np.isnan(nested.predict(data | {"trade": (firm + 1) % 5})).all()
    elif first == "aic":
        assert_allclose(nested.aic, plain.aic, rtol=1e-10)
    kind = first if first == "HC1" else None
    assert_allclose(nested.table(kind).loc["x"], plain.table(kind).loc["x"], rtol=1e-5)
    assert nested.table(kind).stderr.filter(like="trade").isna().all()
    assert_allclose(nested.table(kind).iloc[0], plain.table(kind).iloc[0], rtol=1e-5)


def test_past_the_dense_limit_a_ridge_predicts_only_on_request(random):
    X = sparse.random(40, 20_001, 0.01, "csr", rng=random)
    fit = mlmap.regress(X, y := random.normal(size=40), fixed={"sigma": 1})
    assert_allclose(fit.predict(), y, atol=1e-6)
    assert_allclose(fit.predict(X, determined=False), y, atol=1e-6)
    assert "AIC" not in fit.summary()
    with pytest.raises(ValueError, match="determined=False"):
        fit.predict(X)


def test_a_row_without_weight_determines_nothing():
    fit = mlmap.regress([[0, 0], [1, 1], [2, 2], [0, 1]], [1, 2, 4, 9], weights=[1, 1, 1, 0])
    assert_allclose(fit.predict(), [5 / 6, 14 / 6, 23 / 6, np.nan])


@given(st.integers(0, 99), st.integers(0, 12))
def test_pivoted_roots_whiten_the_range_and_span_the_rest(seed, rank):
    rows = np.random.default_rng(seed).normal(size=(rank, 12)) / 10
    root, rest = pivoted_roots(rows.T @ rows, 1e-12)
    assert_allclose((rows @ root).T @ rows @ root, np.eye(rank), atol=1e-7)
    assert_allclose(rows @ rest, 0, atol=1e-9)
    assert np.linalg.matrix_rank(np.hstack([root, rest])) == 12


def test_a_ridge_and_a_level_with_no_events_are_told_apart(random):
    g = np.repeat(np.arange(4), 50)
    data = {"g": g, "w": np.array([1.0, 3, 2, 7])[g], "y": random.poisson(3 * (g < 3))}
    plain, fit = (mlmap.regress(f"y ~ C(g){more}", data, "poisson") for more in ("", " + w"))
    assert "rising as C(g)[T.3] runs to -infinity, the edge" in fit.message
    assert "combinations of Intercept, C(g)[T.1], C(g)[T.2], w." in fit.message
    assert_allclose(fit.aic, plain.aic)
    assert_allclose(fit.predict(data), plain.predict(), atol=1e-9)
    assert np.isnan(fit.predict({"g": [0], "w": [2.0]}))


@pytest.mark.usefixtures("either_verdict")
def test_levels_that_run_away_leave_a_wide_fit_the_errors_of_the_rest(random):
    g, x = np.repeat(np.arange(620), 4), random.normal(size=2480)
    data = pd.DataFrame({"g": g, "x": x, "y": (1 + random.poisson(3, 2480)) * (g % 200 != 7)})
    fit, rest = (
        mlmap.regress("y ~ C(g) + x", rows, "poisson") for rows in (data, data[data.y > 0])
    )
    assert fit.flagged == [f"C(g)[T.{level}]" for level in (7, 207, 407, 607)]
    for kind in ("HC0", None):
        assert_allclose(fit.table(kind).drop(fit.flagged), rest.table(kind), rtol=1e-4, atol=1e-6)
    assert fit.derive(lambda p: p["coef"][7] - p["coef"][207]).stderr.isna().all()
    assert (fit.predict(data, "confidence").upper.isna() == (data.y == 0)).all()


@pytest.mark.parametrize("closed", [[7], list(range(30, 40))])
def test_a_column_that_marks_the_empty_levels_of_a_wide_fit_is_flagged(random, closed):
    g = np.repeat(np.arange(620), 4)
    data = {"g": g, "closed": 1.0 * np.isin(g, closed)}
    data["y"] = (1 + random.poisson(3, len(g))) * (1 - data["closed"])
    fit = mlmap.regress("y ~ closed + C(g)", data, "poisson")
    assert fit.flagged == ["closed", *(f"C(g)[T.{level}]" for level in closed)]


def test_a_ridge_of_few_directions_is_counted_at_any_width(random):
    firm = np.repeat(np.arange(21_000), 2)
    data = {"firm": firm, "trade": firm % 4, "y": random.normal(size=len(firm))}
    fit = mlmap.regress("y ~ C(firm) + C(trade)", data, progress=False)
    assert pickle.loads(pickle.dumps(fit)).n_params == fit.n_params == 21_000 + 1


def test_no_row_may_be_left_to_predict():
    fit = mlmap.regress([[0, 0], [1, 1], [2, 2]], [1, 2, 4])
    assert fit.predict([[np.nan, 1]], "confidence").isna().all(axis=None)


@pytest.mark.parametrize("term", ["z", "C(z)", "I(z + 1)"])
def test_a_ridge_may_join_levels_that_run_opposite_ways(term, random):
    g = np.repeat(np.arange(5), 30)
    data = {"g": g, "z": 1.0 * (g >= 3), "y": np.where(g < 3, random.random(150) < 0.5, g == 3)}
    plain, fit = (mlmap.regress(f"y ~ C(g) + {more}", data, "bernoulli") for more in ("1", term))
    shifted = int(term == "I(z + 1)")  # which takes the intercept along
    assert fit.flagged == ["Intercept"] * shifted + ["C(g)[T.3]", "C(g)[T.4]", fit.names[-1]]
    assert_allclose(fit.aic, plain.aic)
    assert_allclose(fit.table()[shifted:3], plain.table()[shifted:3], rtol=1e-6, atol=1e-9)


@pytest.mark.usefixtures("either_verdict")
def test_a_ridge_that_bends_has_its_rank(random):
    users, items, rank = 150, 60, 3
    u, i = random.integers(users, size=5000), random.integers(items, size=5000)
    y = (random.normal(size=(users, rank))[u] * random.normal(size=(items, rank))[i]).sum(1)
    init = {"U": random.normal(0, 0.1, (users, rank)), "V": random.normal(0, 0.1, (items, rank))}

    def log_likelihood(params, data):
        return -((data[2] - (params["U"][data[0]] * params["V"][data[1]]).sum(1)) ** 2) / 2

    data = (u, i, y + random.normal(size=5000))
    fit = mlmap.fit(log_likelihood, init, data, log_prior=mlmap.priors.Normal(scale=1.0))
    expected = (users + items) * rank - 3  # less the rotations
    assert fit.status == "unidentified" and fit.n_params == expected
    assert np.isnan(fit.table()["stderr"]).all() and fit.n_params == expected


@pytest.mark.usefixtures("either_verdict")
@pytest.mark.parametrize(
    ("shape", "scale"), [((30, 5), 1e7), ((60, 200), 1e5), ((30, 1500), 10.0), ((30, 700), 1e3)]
)
def test_a_weak_prior_holds_separable_rows(random, shape, scale):
    X = random.normal(size=shape)
    y = X[:, 0] > 0
    fit = mlmap.regress(X, y, "bernoulli", prior=mlmap.priors.Normal(scale=scale))
    assert fit.converged
    signs, coef = 2 * y - 1, fit.coef.to_numpy()
    residuals = signs / (1 + np.exp(signs * (coef[0] + X @ coef[1:])))
    assert_allclose(scale**2 * residuals @ X, coef[1:], atol=1e-3 * abs(coef).max())
