"""Priors and paths, against closed forms and scikit-learn."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import nbinom, norm
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats
from scipy.optimize import linprog
from sklearn.linear_model import LassoCV, QuantileRegressor

import mlmap
from mlmap.priors import ElasticNet, Jeffreys, Laplace, Normal, StudentT

KNOWN = {"fixed": {"sigma": 1}}


@pytest.mark.parametrize(
    ("prior", "peer"),
    [
        (Normal(1, 2), stats.norm(1, 2)),
        (Laplace(1, 2), stats.laplace(1, 2)),
        (StudentT(df=3, scale=2), stats.t(3, 0, 2)),
        (ElasticNet(l1=2), stats.laplace(0, 0.5)),
    ],
)
def test_densities_match_scipy_and_enter_the_log_posterior(prior, peer, small):
    assert_allclose(prior.log_prob([-1.0, 4.0]), peer.logpdf([-1, 4]))
    fit = mlmap.regress("c ~ x", small, "poisson", prior=prior)
    assert_allclose(fit.log_posterior - fit.log_likelihood, peer.logpdf(fit.coef["x"]))


def test_elastic_net_is_normalised():
    grid = np.linspace(-20, 20, 200_001)
    assert_allclose(
        integrate.trapezoid(np.exp(ElasticNet(l1=0.7, l2=0.3).log_prob(grid)), grid), 1, rtol=1e-7
    )


@given(
    st.integers(0, 1000),
    st.sampled_from([(60, 8), (30, 90), (200, 700)]),
    st.floats(0.02, 1.2),
    st.sampled_from([0, 0.5]),
)
def test_l1_fits_meet_their_optimality_conditions(seed, shape, share, l2):
    random = np.random.default_rng(seed)
    X = (random.normal(size=shape) + random.normal(size=(shape[0], 1)) + 3) * 10 ** random.uniform(
        -1, 1, shape[1]
    )
    y = (X[:, 0] + X[:, 0].std() * random.normal(size=shape[0]) > X[:, 0].mean()) * 1.0
    l1 = share * abs(X.T @ (y - y.mean())).max()
    fit = mlmap.regress(X, y, "bernoulli", prior=ElasticNet(l1=l1, l2=l2))
    w, residual = fit.coef.to_numpy()[1:], y - fit.predict()
    pull = X.T @ residual - l2 * w
    assert_allclose([residual.sum(), *(pull / l1 - np.sign(w))[w != 0]], 0, atol=1e-7)
    assert (abs(pull[w == 0]) <= l1 * (1 + 1e-7)).all()
    assert fit.n_params == 1 + np.count_nonzero(w)


@pytest.mark.parametrize(
    "prior",
    [
        Normal(scale=0.3),
        Laplace(0.1, 0.2),
        ElasticNet(l1=4, l2=1),
        StudentT(df=3, scale=0.5),
        Jeffreys(),
    ],
)
def test_the_same_priors_work_in_fit(random, prior):
    X = random.normal(size=(80, 4))
    y = (random.random(80) < special.expit(X[:, 0])) * 1.0

    def log_likelihood(p, d):
        return jax.nn.log_sigmoid((2 * d[1] - 1) * (p["b"] + d[0] @ p["w"]))

    built_in = mlmap.regress(X, y, "bernoulli", prior=prior)
    ways = [prior] if isinstance(prior, Jeffreys) else [{"w": prior}, lambda p: prior(p["w"])]
    for way in ways:
        fit = mlmap.fit(log_likelihood, {"b": 0.0, "w": np.zeros(4)}, (X, y), log_prior=way)
        assert_allclose(
            [*fit.table().estimate, fit.log_posterior],
            [*built_in.coef, built_in.log_posterior],
            atol=1e-7,
        )


def test_a_prior_on_a_constrained_parameter_adds_no_jacobian():
    fit = mlmap.fit(lambda s: 2 * jnp.log(s) - s, mlmap.positive(1.0), log_prior=Laplace(scale=1))
    assert_allclose(fit.params, 1)


def test_priors_by_term_and_by_name(random):
    assert_allclose(
        mlmap.regress(
            "y ~ 1", {"y": [99, 100, 101]}, prior={"Intercept": Normal(scale=1)}, **KNOWN
        ).coef,
        75,
    )
    data = pd.DataFrame(
        {"g": list("abc") * 10, "x": random.normal(9, 1, 30), "y": random.normal(size=30)}
    )
    fit = mlmap.regress(
        "y ~ g + x", data, prior={"g[T.c]": Normal(1, 0.1), "g": Normal(scale=0.5)}, **KNOWN
    )
    A, precision = (
        np.column_stack([np.ones(30), data.g == "b", data.g == "c", data.x]),
        np.diag([0, 4, 100, 0]),
    )
    assert_allclose(fit.coef, np.linalg.solve(A.T @ A + precision, A.T @ data.y + [0, 0, 100, 0]))
    assert_allclose(fit.cov().iloc[:4, :4], np.linalg.inv(A.T @ A + precision))


def test_firth_adds_a_half_to_each_cell():
    fit = mlmap.regress([0, 0, 0, 1, 1], [0, 0, 1, 1, 1], "bernoulli", prior=Jeffreys())
    assert_allclose(fit.predict([0, 1]), [1.5 / 4, 2.5 / 3])
    variance = mlmap.fit(
        lambda s, y: norm.logpdf(y, 0, s),
        mlmap.positive(1.0),
        [1.0, 2.0, 2.0],
        log_prior=lambda s: -jnp.log(s),
    )
    assert_allclose(variance.params**2, 9 / 4)


def test_firth_counts_weights_and_exposures():
    x, y, exposure = [0, 0, 1], [1, 3, 0], [2.0, 1.0, 5.0]
    fit = mlmap.regress(x, y, "poisson", prior=Jeffreys(), exposure=exposure, weights=[2, 1, 3])
    assert_allclose(fit.predict([0, 1], exposure=1), [5.5 / 5, 0.5 / 15], rtol=1e-7)


@pytest.mark.parametrize("solver", [None, mlmap.sgd(optax.lbfgs(), batch_size=None, epochs=40)])
def test_firth_with_a_shared_parameter_is_the_posterior_written_out(solver, random):
    X, weights = np.c_[np.ones(60), random.normal(size=(60, 2))], random.integers(3, size=60)
    y = random.negative_binomial(2, 2 / (2 + np.exp(1 + X[:, 1])))

    def log_likelihood(p, y):
        return nbinom.logpmf(y, p["theta"], p["theta"] / (p["theta"] + jnp.exp(X @ p["coef"])))

    def log_prior(p):
        information = weights / (jnp.exp(-X @ p["coef"]) + 1 / p["theta"])
        return jnp.linalg.slogdet(X.T * information @ X)[1] / 2

    fit = mlmap.regress(
        X[:, 1:], y, "negative_binomial", prior=Jeffreys(), weights=weights, solver=solver
    )
    init = {"coef": np.zeros(3), "theta": mlmap.positive(1.0)}
    whole = mlmap.fit(log_likelihood, init, y, log_prior=log_prior, weights=weights)
    assert_allclose(fit.log_posterior, whole.log_posterior, rtol=1e-10)
    assert_allclose(fit.cov(), whole.cov(), rtol=1e-5)


def test_firth_on_many_rows_solves_its_score_equations(random):
    X = np.c_[np.ones(12_000), random.normal(size=(12_000, 10))]
    y = random.random(12_000) < special.expit(X[:, 1] - 5)
    mean = mlmap.regress(X[:, 1:], y, "bernoulli", prior=Jeffreys()).predict()
    leverages = np.sum(np.linalg.qr(X * np.sqrt(mean * (1 - mean))[:, None])[0] ** 2, 1)
    assert_allclose((y - mean + leverages * (0.5 - mean)) @ X, 0, atol=1e-4)


def test_evidence_picks_the_scale_of_the_exact_marginal_likelihood(random):
    X = random.normal(size=(40, 6))
    y = X @ random.normal(0, 0.5, 6) + random.normal(size=40)
    best = optimize.minimize_scalar(
        lambda s: -stats.multivariate_normal(cov=np.eye(40) + s**2 * X @ X.T).logpdf(y),
        bounds=(0.01, 5),
        options={"xatol": 1e-8},
    )
    fit = mlmap.regress(X, y, intercept=False, prior=Normal(scale="evidence"), **KNOWN)
    assert_allclose([fit.prior_scale, fit.log_evidence], [best.x, -best.fun], rtol=1e-5)
    assert_allclose(fit.coef, np.linalg.solve(X.T @ X + np.eye(6) / best.x**2, X.T @ y), rtol=1e-5)


def test_evidence_that_never_stops_rising_is_refused():
    x = np.array([-2.0, -1, 1, 2])
    with pytest.raises(ValueError, match="separate the outcomes"):
        mlmap.regress(x, x > 0, "bernoulli", prior=Normal(scale="evidence"))


@pytest.mark.parametrize("size", [6.0, 12.0])
def test_evidence_picks_the_higher_of_two_peaks(size):
    # Each row informs one coefficient. The last is large, and a scale that suits it costs the rest.
    x, y = np.array([1, 1, 1, 1, 1e-3]), np.array([3, -3, 3, -3, size])
    scales = np.geomspace(1e-2, 1e6, 200_001)
    evidence = stats.norm.logpdf(y, 0, np.hypot(1, np.outer(scales, x))).sum(1)
    assert np.count_nonzero(np.diff(np.sign(np.diff(evidence))) < 0) == 2
    fit = mlmap.regress(np.diag(x), y, intercept=False, prior=Normal(scale="evidence"), **KNOWN)
    assert_allclose(fit.prior_scale, scales[evidence.argmax()], rtol=1e-4)


def test_path_matches_scikit_learn(random):
    X = random.normal(size=(100, 12)) + 1
    y, folds = X[:, :3] @ [2, -1, 0.5] + random.normal(size=100), np.arange(100) % 4
    path = mlmap.path(X, y, strengths=15, cv=folds, **KNOWN)
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(4)]
    peer = LassoCV(alphas=path.strengths / 100, cv=splits, tol=1e-13, max_iter=100_000).fit(X, y)
    assert_allclose(
        path.table().cv_score, -peer.mse_path_.mean(1) / 2 - np.log(2 * np.pi) / 2, rtol=1e-7
    )
    assert_allclose(
        [path.best_strength, *path.best.coef],
        [100 * peer.alpha_, peer.intercept_, *peer.coef_],
        atol=1e-8,
    )
    assert path.table().nonzero.iloc[0] == 1 < path.table().nonzero.iloc[1]


@pytest.mark.parametrize("prior", [Laplace(scale=1), Normal(scale=1), ElasticNet(l1=1, l2=1)])
def test_each_step_of_a_path_is_the_single_fit(random, prior):
    X = random.normal(size=(60, 5))
    y = X[:, 0] + random.normal(size=60)
    path = mlmap.path(X, y, prior=prior, strengths=6, cv=None)
    assert_allclose(
        path[3].table(),
        mlmap.regress(X, y, prior=prior.times(path.strengths[3])).table(),
        rtol=1e-6,
        atol=1e-9,
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: Normal(scale=0),
        lambda: Normal(1.0),
        lambda: Laplace(scale="evidence"),
        lambda: ElasticNet(l1=-1),
        lambda: StudentT(df=0, scale=1),
    ],
)
def test_bad_priors_are_refused(make):
    with pytest.raises((ValueError, TypeError), match=r"scale|l1|df"):
        make()


@given(
    seed=st.integers(0, 1000),
    shape=st.sampled_from([(8, 28), (8, 100), (30, 150), (200, 45)]),
    form=st.sampled_from(["correlated", "scaled", "binary"]),
    share=st.sampled_from([0.1, 1e-3]),
)
def test_a_lasso_with_singular_curvature_is_solved(seed, shape, form, share):
    random = np.random.default_rng(seed)
    X = random.normal(size=shape) + 10 * random.normal(size=(shape[0], 1))
    X = {"correlated": X, "scaled": X * 10 ** random.uniform(-3, 3, shape[1]), "binary": X > 1.5}
    X, y = X[form].astype(float), np.arange(shape[0]) % 2
    strength = share * np.median(abs(X.T @ (y - y.mean()))) or share
    with warnings.catch_warnings(action="ignore", category=mlmap.FitWarning):  # of a tie
        fit = mlmap.regress(X, y, "bernoulli", prior=Laplace(scale=1 / strength))
    coef, residuals = (
        fit.coef.to_numpy()[1:],
        y - special.expit(fit.coef.iloc[0] + X @ fit.coef[1:]),
    )
    excess = abs(X.T @ residuals - strength * np.sign(coef)) - strength * (coef == 0)
    assert (excess <= 1e-6 * np.linalg.norm(X, axis=0)).all()


def test_a_lasso_on_the_laplace_family_equals_its_linear_programme(random):
    X = random.normal(size=(150, 60))
    y = X[:, 0] - X[:, 1] + random.laplace(size=150)
    fit = mlmap.regress(X, y, "laplace", prior=Laplace(scale=0.5), **KNOWN)
    peer = QuantileRegressor(alpha=1 / 150).fit(X, y)
    assert_allclose(fit.coef, [peer.intercept_, *peer.coef_], atol=1e-5)


@pytest.mark.filterwarnings("ignore::mlmap.FitWarning")
@pytest.mark.parametrize("prior", [Normal(scale=1.0), Laplace(scale=1.0)])
@pytest.mark.parametrize("seed", [0, 3])
def test_a_path_goes_on_past_a_boundary(prior, seed):
    """The counts are less spread than Poisson's, so theta is infinite and the fit is Poisson's."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(80, 4))
    y = random.binomial(8, special.expit(X[:, 0] / 3))
    settings = {"prior": prior, "strengths": np.geomspace(100, 0.01, 12), "cv": 3}
    path, limit = (mlmap.path(X, y, f, **settings) for f in ("negative_binomial", "poisson"))
    assert path.table().status.tolist() == ["boundary"] * 12
    assert_allclose(path.coef, limit.coef, atol=1e-6)
    assert_allclose(path.table().cv_score, limit.table().cv_score, rtol=1e-6)


def test_a_folds_score_is_that_of_its_own_fit(random):
    X, folds = random.normal(size=(120, 40)), np.arange(120) % 2
    y = random.poisson(np.exp(X[:, 0] / 2))
    path = mlmap.path(X, y, "poisson", strengths=[40, 20, 10, 5], cv=folds)
    fits = [
        mlmap.regress(X[folds != k], y[folds != k], "poisson", prior=Laplace(scale=2 / 5))
        for k in (0, 1)
    ]
    scores = [stats.poisson.logpmf(y[folds == k], fits[k].predict(X[folds == k])) for k in (0, 1)]
    assert_allclose(path.table().cv_score.iloc[-1], np.mean(scores), rtol=1e-6)


def test_a_path_says_when_no_fold_can_be_scored(random):
    path = mlmap.path(random.normal(size=(40, 3)), np.eye(40)[0], "poisson", strengths=4)
    with pytest.raises(ValueError, match="every fold"):
        _ = path.best


@pytest.mark.parametrize(("seed", "n", "p"), [(3, 15, 45), (45, 30, 60), (122, 30, 60)])
def test_a_lasso_on_counts_with_no_overdispersion_is_the_poisson_one(seed, n, p):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, p))
    y, prior = random.poisson(np.exp(1 + X[:, 0] / 2)), Laplace(scale=10.0)
    with pytest.warns(mlmap.FitWarning, match="theta"):
        fit = mlmap.regress(X, y, "negative_binomial", prior=prior)
    assert_allclose(fit.coef, mlmap.regress(X, y, "poisson", prior=prior).coef, atol=1e-6)


def test_a_lasso_on_every_coefficient_pulls_on_the_intercept_itself(random):
    X = random.normal(9.0, size=(30, 2))
    y, prior = X @ [1.0, -0.5] + random.normal(size=30), mlmap.priors.Laplace(scale=0.5)
    fit = mlmap.regress(X, y, prior={"coef": prior}, fixed={"sigma": 1})
    plain = mlmap.regress(
        np.c_[np.ones(30), X], y, intercept=False, prior=prior, fixed={"sigma": 1}
    )
    assert_allclose(fit.coef, plain.coef, atol=1e-9)


@pytest.mark.parametrize("width", [20, 150, 700])
def test_a_ridge_that_fits_exactly_takes_the_shortest_coefficients(random, width):
    X, y = random.normal(size=(10, width)), random.normal(size=10)
    with pytest.warns(mlmap.FitWarning, match="sigma runs to 0"):
        fit = mlmap.regress(X, y, prior=Normal(scale=2.0), progress=False)
    inverse = np.linalg.pinv(X - X.mean(0), rtol=1e-9)
    assert fit.flagged == ["sigma"]
    assert_allclose(fit.coef[1:], inverse @ y, atol=1e-6)
    # The prior alone says how far they may lie from the span of the rows.
    unseen = 1 - (inverse @ (X - X.mean(0))).diagonal()
    assert_allclose(fit.stderr()["coef"][1:], 2 * unseen**0.5, rtol=1e-4)


def test_a_lasso_that_fits_exactly_takes_the_least_sum(random):
    X, y = random.normal(size=(20, 60)), random.normal(size=20)
    with pytest.warns(mlmap.FitWarning, match="sigma runs to 0"):
        fit = mlmap.regress(X, y, prior=Laplace(scale=3.0))
    gaps = X[1:] - X[0]
    parts = linprog(np.ones(120), A_eq=np.c_[gaps, -gaps], b_eq=y[1:] - y[0]).x
    assert_allclose(fit.coef[1:], parts[:60] - parts[60:], atol=1e-6)
    assert np.isnan(fit.stderr()["coef"]).all()


def test_a_prior_that_leaves_many_exact_fits_does_not_hide_them(random):
    X, y = random.normal(size=(10, 20)), random.normal(size=10)
    with pytest.warns(mlmap.FitWarning, match="fits every row exactly.*only combinations"):
        fit = mlmap.regress(X, y, prior={"x0": Normal(scale=1.0)})
    assert np.isnan(fit.stderr()["coef"][2:]).all()


def test_a_spike_under_heavy_tails_blames_only_the_scale(random):
    X, y = random.normal(size=(25, 60)), random.normal(size=25)
    fit = mlmap.regress(
        X, y, "student_t", prior=Normal(scale=1.0), fixed={"df": 4}, on_failure="return"
    )
    assert fit.status == "unbounded" and fit.flagged == ["sigma"]


def test_a_path_on_counts_scores_as_it_does_on_their_rows(random):
    level = random.integers(10, size=5000)
    rows = pd.DataFrame({"g": level, "y": random.random(5000) < (level + 1) / 12})
    counts = rows.value_counts().reset_index()
    long, short = (
        mlmap.path("y ~ C(g)", data, "bernoulli", weights=weights, strengths=4).table()
        for data, weights in [(rows, None), (counts, "count")]
    )
    assert_allclose(short.cv_score, long.cv_score, atol=long.cv_stderr.max())
