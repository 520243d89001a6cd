"""Sums that go by a design's structure equal those of its dense matrix."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import mlmap
from mlmap.objective.base import Likelihood
from mlmap.objective.design import Design
from mlmap.objective.lifted import Lifted
from mlmap.objective.pieces import Codes, Dense, Ones, Sparse


@given(st.sampled_from([7, 3000]), st.sampled_from([1, 5, 60]), st.sampled_from("CF"))
def test_mixed_pieces_multiply_as_their_matrix(n, width, order):
    random = np.random.default_rng(n + width)
    pieces = [
        Ones(n),
        Dense(np.array(random.normal(size=(n, width)), order=order), random.normal(size=width)),
        Codes(random.integers(7, size=n), 6, random.normal(size=n)),
        Sparse(sparse.random_array((n, 4), density=0.1, rng=random)),
    ]
    design, weights = Design(pieces, n), random.normal(size=(3, n))
    matrix, chosen = design.toarray(), np.flatnonzero(random.random(design.width) < 0.6)
    assert_allclose(design.squares(weights), weights @ matrix**2, atol=1e-9)
    assert_allclose(design.cross(design, weights[0]), matrix.T * weights[0] @ matrix, atol=1e-9)
    assert_array_equal(design.select(chosen).toarray(), matrix[:, chosen])


@given(st.integers(0, 20))
def test_rows_of_two_designs_pair_as_their_matrices(seed):
    random, n = np.random.default_rng(seed), 30
    pieces = [
        Ones(n),
        Dense(random.normal(size=(n, 3)), random.normal(size=3)),
        Codes(random.integers(7, size=n), 6, random.normal(size=n)),
        Codes(random.integers(4, size=n), 3),
    ]
    a, b = (Design([pieces[k] for k in random.permutation(4)[:3]], n) for _ in range(2))
    matrix = random.normal(size=(a.width, b.width))
    assert_allclose(a.paired(b, matrix), np.diag(a.toarray() @ matrix @ b.toarray().T), atol=1e-12)


@pytest.mark.parametrize("gap", [1.0, 1e-5], ids=["apart", "nearly collinear"])
def test_intervals_and_leverages_on_many_levels_are_those_of_statsmodels(gap, random):
    data = pd.DataFrame({"g": np.arange(900) % 60, "x": random.normal(size=900)})
    data = data.assign(z=data.x + gap * random.normal(size=900), y=random.normal(data.x))
    fit = mlmap.regress("y ~ C(g) + x + z", data)
    peer = sm.OLS.from_formula(f"y ~ C(g) + x + I((z - x) / {gap})", data).fit()
    limits = fit.predict(data, "confidence")[["lower", "upper"]]
    assert_allclose(limits, peer.get_prediction().conf_int(), atol=1e-8)
    assert_allclose(fit.stderr("HC3")["coef"][:-2], peer.HC3_se[:-2], rtol=1e-7)


@pytest.fixture
def panel(random):
    n = 70_000  # more than one block
    data = pd.DataFrame({"g": random.integers(12, size=n), "x": random.normal(size=n)})
    return data.assign(
        y=random.negative_binomial(2, 2 / (2 + np.exp(data.x / 3 + data.g / 9))),
        firm=random.integers(5000, size=n),
    )


@pytest.mark.parametrize("gap", [1.0, 1e-4], ids=["apart", "nearly collinear"])
def test_robust_errors_with_a_factor_are_those_of_statsmodels(panel, gap, random):
    panel["z"] = panel.x + gap * random.normal(size=len(panel))
    fit = mlmap.regress("y ~ C(g) + x + z", panel, "poisson")
    # In these columns the peer loses no digits, and the last error is only scaled.
    peer = sm.Poisson.from_formula(f"y ~ C(g) + x + I((z - x) / {gap})", panel)
    clusters = {"cov_type": "cluster", "cov_kwds": {"groups": panel.firm, "use_correction": False}}
    for ours, theirs, factor in [
        ({"kind": "expected"}, {}, 1),
        ({"kind": "HC0"}, {"cov_type": "HC0"}, 1),
        ({"cluster": "firm"}, clusters, (5000 / 4999) ** 0.5),
    ]:
        errors, expected = fit.stderr(**ours)["coef"], peer.fit(disp=False, **theirs).bse * factor
        assert_allclose(errors[:-2], expected[:-2], rtol=1e-6)
        assert_allclose(errors[-1] * gap, expected.iloc[-1], rtol=1e-6)


@pytest.mark.parametrize("family", ["negative_binomial", "multinomial"])
def test_sums_of_scores_equal_those_taken_row_by_row(panel, family, random):
    panel["y"] = panel.y.clip(upper=2 if family == "multinomial" else None)
    solved = mlmap.regress("y ~ C(g) * x", panel, family)._solved
    weights = random.integers(3, size=len(panel)).astype(float)
    rows, at = solved.problem.likelihood.reweighted(weights), (solved.x, solved.observed)
    for name, last in [("score_products", weights), ("score_sums", panel.firm.to_numpy())]:
        expected = getattr(Likelihood, name)(rows, *at, last)
        assert_allclose(getattr(rows, name)(*at, last), expected, atol=1e-11)


@pytest.mark.parametrize("prior", [mlmap.priors.Normal, mlmap.priors.Laplace])
def test_a_sparse_matrix_in_no_order_is_left_as_it_is(prior, random):
    n, width = 3000, 700
    parts = random.random(10 * n), random.integers(width, size=10 * n), 10 * np.arange(n + 1)
    X, y = sparse.csr_array(parts, (n, width), copy=True), random.normal(size=n)
    fit, dense = (mlmap.regress(A, y, prior=prior(scale=0.3)) for A in (X, X.toarray()))
    assert_allclose(fit.coef, dense.coef, atol=1e-6)
    for now, before in zip((X.data, X.indices, X.indptr), parts):
        assert_array_equal(now, before)


@pytest.mark.parametrize("effect", [jnp.log, jnp.cumsum], ids=["scaled", "tangled"])
def test_hand_written_group_effects_get_the_robust_errors_of_a_formula(panel, effect, random):
    def log_likelihood(p, d):
        line = effect(p["level"])[d["g"]] + p["slope"] * d["x"]
        return d["y"] * line - jnp.exp(line)

    panel["w"] = random.integers(3, size=len(panel))
    init = {"level": mlmap.positive(np.ones(12)) if effect is jnp.log else np.zeros(12), "slope": 0}
    fit = mlmap.fit(log_likelihood, init, panel, weights="w")
    same = mlmap.regress("y ~ C(g) + x", panel, "poisson", weights="w")
    assert isinstance(fit._solved.problem.likelihood, Lifted)
    for kind in ({"kind": "HC0"}, {"cluster": "firm"}):
        assert_allclose(fit.stderr(**kind)["slope"], same.stderr(**kind)["coef"][-1], rtol=1e-6)


def test_clusters_too_many_to_hold_at_once_are_summed_in_shares(panel, random):
    panel["pair"] = random.permutation(len(panel)) // 2
    panel["g"] = random.integers(80, size=len(panel))
    fit = mlmap.regress("y ~ C(g) + x", panel, "poisson")
    X = np.c_[np.ones(len(panel)), np.eye(80)[panel.g, 1:], panel.x]
    scores = pd.DataFrame(X * (panel.y - fit.predict()).to_numpy()[:, None])
    moves = scores.groupby(panel.pair).sum().to_numpy() @ fit.cov().to_numpy()
    assert_allclose(fit.cov(cluster="pair"), moves.T @ moves * 35_000 / 34_999, atol=1e-12)


@pytest.mark.parametrize("cluster", [None, "firm", "year"])
def test_errors_with_many_fixed_effects_match_the_dense_formula(random, cluster):
    firm = np.concatenate([np.arange(450), random.integers(10, 450, 2000)])  # some are seen once
    data = pd.DataFrame({"firm": firm, "year": random.integers(12, size=len(firm))})
    data["x"] = random.normal(size=len(firm)) + firm / 200
    data["y"] = data["x"] * (1 + random.normal(size=len(firm)))
    fit = mlmap.regress("y ~ x + C(firm) + C(year)", data)
    dummies = [np.eye(n)[data[name], 1:] for name, n in (("firm", 450), ("year", 12))]
    X = np.column_stack([np.ones(len(firm)), data["x"], *dummies])
    bread = np.linalg.inv(X.T @ X)
    residuals = data["y"].to_numpy() - X @ (bread @ (X.T @ data["y"]))
    plain = bread * (residuals @ residuals) / (len(X) - len(bread))
    assert_allclose(fit.cov().iloc[:-1, :-1], plain, atol=1e-8)
    scores = X * residuals[:, None]
    if cluster:
        scores = pd.DataFrame(scores).groupby(data[cluster]).sum().to_numpy()
        scores = scores * np.sqrt(len(scores) / (len(scores) - 1))
    robust = bread @ scores.T @ scores @ bread
    assert_allclose(fit.cov("HC0", cluster=cluster).iloc[:-1, :-1], robust, atol=1e-8)


def test_a_fit_lets_go_of_its_rows_without_the_collector(random):
    X = random.normal(size=(20_000, 60))
    rows = weakref.ref(X)
    gc.disable()
    try:
        mlmap.regress(X, random.normal(size=len(X)))
        del X
        assert rows() is None
    finally:
        gc.enable()
