"""Models that users write themselves, from lazy starts, against other libraries' answers."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from iminuit import Minuit
from jax.scipy.special import logsumexp
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.linear_model import LogisticRegression, QuantileRegressor
from sklearn.mixture import GaussianMixture
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.tools.numdiff import approx_hess3

import mlmap
from mlmap import interval, positive
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.parameters import Layout
from mlmap.reading import likelihood_of


@pytest.fixture(autouse=True)
def peers_may_warn():
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", mlmap.FitWarning)
        yield


def assert_maximum_of(log_likelihood, fit, names=None):
    """Check estimates and errors by finite differences of an outside log-likelihood."""
    table = fit.table() if names is None else fit.table().loc[names]
    centre, error = table.estimate.to_numpy(), table.stderr.to_numpy()

    def scaled(z):
        return log_likelihood(centre + error * z)

    zero, steps = np.zeros(len(centre)), 1e-3 * np.eye(len(centre))
    covariance = np.linalg.inv(-approx_hess3(zero, scaled, 2e-3))
    slope = np.array([scaled(step) - scaled(-step) for step in steps]) / 2e-3
    assert_allclose(scaled(zero), fit.log_likelihood, rtol=1e-10)
    assert_allclose(covariance @ slope, 0, atol=1e-4)
    assert_allclose(np.diag(covariance), 1, rtol=1e-3)


def test_extreme_values_with_a_profiled_return_level():
    y = stats.genextreme(-0.15, 30, 6).rvs(80, random_state=1)

    def log_likelihood(p, y):
        log_t = -jnp.log1p(p["xi"] * (y - p["loc"]) / p["scale"]) / p["xi"]
        return (p["xi"] + 1) * log_t - jnp.exp(log_t) - jnp.log(p["scale"])

    def excess(xi):  # of the 100-year level over the location, in scales
        return ((-np.log(0.99)) ** -xi - 1) / xi

    fit = mlmap.fit(log_likelihood, {"loc": 0.0, "scale": positive(1.0), "xi": 0.1}, y)
    assert_maximum_of(lambda v: stats.genextreme.logpdf(y, -v[2], v[0], v[1]).sum(), fit)
    level = fit.derive(lambda p: p["loc"] + p["scale"] * excess(p["xi"]), "profile").iloc[0]
    for limit in (level.lower, level.upper):
        best = optimize.minimize(
            lambda v, limit=limit: (
                -stats.genextreme.logpdf(y, -v[1], limit - v[0] * excess(v[1]), v[0]).sum()
            ),
            [(limit - 30) / excess(0.15), 0.15],
            method="Nelder-Mead",
            options={"xatol": 1e-7, "fatol": 1e-10},
        )
        assert_allclose(2 * (fit.log_likelihood + best.fun), stats.chi2.ppf(0.95, 1), rtol=1e-5)


def test_exact_autoregression():
    y = sm.datasets.nile.load().data["volume"].to_numpy()

    def log_likelihood(p, y):
        first = norm.logpdf(y[:1], p["mean"], jnp.sqrt(p["var"] / (1 - p["rho"] ** 2)))
        return jnp.concatenate(
            [
                first,
                norm.logpdf(y[1:], p["mean"] + p["rho"] * (y[:-1] - p["mean"]), jnp.sqrt(p["var"])),
            ]
        )

    fit = mlmap.fit(
        log_likelihood, {"mean": 0.0, "rho": interval(0.0, -1, 1), "var": positive(1.0)}, y
    )
    assert_maximum_of(sm.tsa.ARIMA(y, order=(1, 0, 0)).loglike, fit)


def test_garch_by_scan(random):
    y, variance = np.zeros(1500), 1e-4
    for t in range(len(y)):
        y[t] = np.sqrt(variance) * random.normal()
        variance = 1e-5 + 0.15 * y[t] ** 2 + 0.75 * variance

    def log_likelihood(p, y):
        def step(h, value):
            return p["omega"] + p["alpha"] * value**2 + p["beta"] * h, norm.logpdf(
                value, 0, jnp.sqrt(h)
            )

        return jax.lax.scan(step, y.var(), y)[1]

    def by_loop(v):
        h = [y.var()]
        for value in y[:-1]:
            h.append(v[0] + v[1] * value**2 + v[2] * h[-1])
        return stats.norm.logpdf(y, 0, np.sqrt(h)).sum()

    fit = mlmap.fit(
        log_likelihood,
        {"omega": positive(1.0), "alpha": interval(0.5, 0, 1), "beta": interval(0.5, 0, 1)},
        y,
    )
    assert_maximum_of(by_loop, fit)
    assert_allclose(fit.table("HC0").stderr, fit.table().stderr, rtol=0.3)


def test_kalman_filter_on_the_nile():
    y = sm.datasets.nile.load().data["volume"].to_numpy()

    def log_likelihood(p, y):
        def step(state, value):
            level, spread = state
            total = spread + p["noise"]
            state = (
                level + spread / total * (value - level),
                spread * p["noise"] / total + p["drift"],
            )
            return state, norm.logpdf(value, level, jnp.sqrt(total))

        return jax.lax.scan(step, (y[0], p["noise"] + p["drift"]), y[1:])[1]

    fit = mlmap.fit(log_likelihood, {"noise": positive(1.0), "drift": positive(1.0)}, y)
    model = sm.tsa.UnobservedComponents(y, "local level", use_exact_diffuse=True)
    assert_maximum_of(lambda v: model.loglikeobs(v)[1:].sum(), fit)
    assert_allclose(
        fit.table().estimate, [15099, 1469.1], rtol=1e-4
    )  # Durbin and Koopman's figures


def test_cox_partial_likelihood(random):
    X = random.normal(size=(300, 2)) * [1, 20]
    time, event = random.exponential(np.exp(-X @ [0.5, -0.02])), random.random(300) < 0.7
    order = np.argsort(-time)

    def log_likelihood(w, d):
        risk = d["X"] @ w
        return d["event"] * (risk - jax.lax.cumlogsumexp(risk))

    fit, peer = (
        mlmap.fit(log_likelihood, np.zeros(2), {"X": X[order], "event": event[order]}),
        sm.PHReg(time, X, event).fit(),
    )
    assert_allclose([fit.params, fit.stderr()], [peer.params, peer.bse], rtol=1e-6)


def test_conditional_logit(random):
    X = random.normal(size=(200, 4, 2))
    chosen = (X @ [1.0, -0.5] + random.gumbel(size=(200, 4))).argmax(1)

    def log_likelihood(w, d):
        return jax.nn.log_softmax(d["X"] @ w)[jnp.arange(len(d["X"])), d["chosen"]]

    fit = mlmap.fit(log_likelihood, np.zeros(2), {"X": X, "chosen": chosen})
    peer = ConditionalLogit(
        np.eye(4)[chosen].ravel(), X.reshape(-1, 2), groups=np.repeat(np.arange(200), 4)
    )
    assert_maximum_of(peer.loglike, fit)


def test_two_normal_mixture(random):
    y = np.concatenate([random.normal(54, 6, 100), random.normal(80, 6, 170)])

    def log_likelihood(p, y):
        return logsumexp(jnp.log(p["w"]) + norm.logpdf(y[:, None], p["m"], p["s"]), axis=1)

    fit = mlmap.fit(
        log_likelihood,
        {
            "w": mlmap.simplex([0.5, 0.5]),
            "m": mlmap.ordered([y.min(), y.max()]),
            "s": positive([1.0, 1.0]),
        },
        y,
    )
    peer = GaussianMixture(2, tol=1e-14, reg_covar=0, max_iter=1000, random_state=0).fit(y[:, None])
    assert_allclose(fit.params["m"], np.sort(peer.means_.ravel()), rtol=1e-6)
    names = [name for name in fit.names if name != "w[1]"]
    assert_maximum_of(
        lambda v: np.log(stats.norm.pdf(y[:, None], v[1:3], v[3:]) @ [v[0], 1 - v[0]]).sum(),
        fit,
        names,
    )


def test_hidden_markov_model(random):
    y = 3 * (np.cumsum(random.random(400) < 0.1) % 2) + random.normal(size=400)

    def log_likelihood(p, y):
        def step(belief, value):
            joint = belief * norm.pdf(value, p["m"], jnp.sqrt(p["var"]))
            return joint / joint.sum() @ p["P"], jnp.log(joint.sum())

        steady = jnp.array([p["P"][1, 0], p["P"][0, 1]])
        return jax.lax.scan(step, steady / steady.sum(), y)[1]

    fit = mlmap.fit(
        log_likelihood,
        {"P": mlmap.simplex(np.full((2, 2), 0.5)), "m": np.array([0.0, 1.0]), "var": positive(1.0)},
        y,
    )
    assert_maximum_of(
        sm.tsa.MarkovRegression(y, 2).loglike, fit, ["P[0,0]", "P[1,0]", "m[0]", "m[1]", "var"]
    )


def test_multivariate_normal(random):
    Y = random.normal(size=(200, 3)) @ random.normal(size=(3, 3)) * [1, 100, 0.01] + [5, -300, 0]
    init = {"mean": np.zeros(3), "cov": mlmap.covariance(np.eye(3))}
    fit = mlmap.fit(lambda p, Y: multivariate_normal.logpdf(Y, p["mean"], p["cov"]), init, Y)
    S = np.cov(Y.T, ddof=0)
    assert_allclose([fit.params["mean"], *fit.params["cov"]], [Y.mean(0), *S], rtol=1e-7)
    assert_allclose(
        fit.stderr()["cov"] ** 2, (S**2 + np.outer(np.diag(S), np.diag(S))) / 200, rtol=1e-6
    )


def test_signal_and_background_beside_minos(random):
    mass = np.concatenate(
        [random.normal(5, 0.3, 60), stats.truncexpon(10 / 4, scale=4).rvs(400, random_state=2)]
    )

    def density(share, peak, width, slope, xp):
        signal = xp.exp(-0.5 * ((mass - peak) / width) ** 2) / width / np.sqrt(2 * np.pi)
        return xp.log(
            share * signal + (1 - share) * xp.exp(-mass / slope) / slope / -xp.expm1(-10 / slope)
        )

    init = {
        "share": interval(0.5, 0, 1),
        "peak": 4.5,
        "width": positive(1.0),
        "slope": positive(1.0),
    }
    fit = mlmap.fit(lambda p: density(**p, xp=jnp), init)
    peer = Minuit(lambda v: -2 * density(*v, np).sum(), [0.1, 5, 0.3, 4])
    peer.tol, peer.strategy = 1e-6, 2
    peer.migrad().hesse().minos()
    assert_allclose(fit.table().iloc[:, :2].T, [peer.values, peer.errors], rtol=1e-3)
    limits = fit.conf_int(stats.chi2.cdf(1, 1), "profile").sub(fit.table().estimate, axis=0)
    assert_allclose(
        limits, [(e.lower, e.upper) for e in peer.merrors.values()], rtol=1e-2
    )  # MINOS's own tolerance


def test_bradley_terry_with_and_without_a_prior(random):
    pairs = np.array([random.choice(5, 2, replace=False) for _ in range(150)])
    won = random.random(150) < 1 / (1 + np.exp((pairs[:, 1] - pairs[:, 0]) / 2))
    games, X = (
        {"i": pairs[:, 0], "j": pairs[:, 1], "won": won},
        np.eye(5)[pairs[:, 0]] - np.eye(5)[pairs[:, 1]],
    )

    def log_likelihood(skill, d):
        return jax.nn.log_sigmoid(jnp.where(d["won"], 1, -1) * (skill[d["i"]] - skill[d["j"]]))

    peer = sm.Logit(won, X[:, 1:]).fit(disp=False)
    with pytest.warns(mlmap.FitWarning, match="Unidentified"):
        free = mlmap.fit(log_likelihood, np.zeros(5), games)
    anchored = mlmap.fit(log_likelihood, mlmap.fixed(np.zeros(5), where=np.arange(5) == 0), games)
    for table in (free.derive(lambda s: s[1:] - s[0]), anchored.table()[1:]):
        assert_allclose([table.estimate, table.stderr], [peer.params, peer.bse], rtol=1e-7)
    shrunk = mlmap.fit(log_likelihood, np.zeros(5), games, log_prior=lambda s: norm.logpdf(s))
    ridge = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12).fit(X, won)
    variance = ridge.predict_proba(X).prod(1)
    assert_allclose(shrunk.params, ridge.coef_[0], rtol=1e-7)
    assert_allclose(shrunk.cov(), np.linalg.inv(X.T * variance @ X + np.eye(5)), rtol=1e-7)


def test_quantile_regression_equals_its_linear_programme(random):
    X = random.normal(size=(1000, 4))
    y = np.round(X.sum(1) + random.laplace(size=1000), 2)  # some rows start on their kink

    def log_likelihood(w, d):
        residual = d["y"] - w[0] - d["X"] @ w[1:]
        return -jnp.maximum(0.9 * residual, -0.1 * residual)

    fit = mlmap.fit(log_likelihood, np.zeros(5), {"X": X, "y": y})
    peer = QuantileRegressor(quantile=0.9, alpha=0).fit(X, y)
    assert_allclose(fit.params, [peer.intercept_, *peer.coef_], atol=1e-7)
    assert fit._solved.problem.kinked  # so no Newton search had to stall first


def huber(w, d):
    return -optax.huber_loss(d["y"] - w[0] - w[1] * d["x"], delta=1.345)


@pytest.mark.parametrize("shift", [1e2, 1e6, 1e9])
@pytest.mark.parametrize("prior", [None, mlmap.priors.Laplace(scale=[1e12, 1.0])])
def test_hubers_errors_do_not_depend_on_how_far_off_the_start_is(shift, prior, random):
    x = random.uniform(0, 10, 300)
    y = shift + 2 * x + random.normal(size=300)
    y[0] += 1e6
    fit = mlmap.fit(huber, np.zeros(2), {"x": x, "y": y}, log_prior=prior)
    X = np.column_stack([np.ones(300), x])
    inside = X[abs(y - X @ fit.params) < 1.345]
    assert_allclose(fit.cov(), np.linalg.inv(inside.T @ inside), rtol=1e-6)


def test_least_deviations_with_small_residuals_far_from_the_start(random):
    x = random.uniform(0, 10, 300)
    y = 2 * x + random.normal(0, 0.01, 300)

    def log_likelihood(p, d):
        return -abs(d["y"] - p["a"] - p["b"] * d["x"]) / p["s"] - jnp.log(2 * p["s"])

    init = {"a": 0.0, "b": 0.0, "s": mlmap.positive(1.0)}
    fit = mlmap.fit(log_likelihood, init, {"x": x, "y": 1.7e9 + y})  # Unix times
    peer = QuantileRegressor(alpha=0).fit(x[:, None], y)
    assert_allclose(fit.params["s"], abs(y - peer.predict(x[:, None])).mean(), rtol=1e-4)
    assert_allclose(fit.params["b"], peer.coef_[0], rtol=1e-6)


def test_a_capped_loss_ignores_how_wild_an_outlier_is(random):
    y = random.normal(size=101)

    def fitted(outlier):
        return mlmap.fit(lambda a, y: -jnp.minimum(abs(y - a), 3.0), 0.0, np.append(y, outlier))

    mild, wild = fitted(10.0), fitted(1e12)
    assert_allclose([wild.params, wild.stderr()], [mild.params, mild.stderr()], atol=1e-4)


@pytest.mark.parametrize("n_rows", [9_000, 60_000])
def test_a_large_model_that_starts_far_from_convex_takes_few_hessians(n_rows, random, monkeypatch):
    y = random.normal(size=(n_rows, 12)) * np.arange(1, 13) + 30 * np.arange(12)
    expand, calls = FunctionLikelihood.expand, []
    monkeypatch.setattr(FunctionLikelihood, "expand", lambda *a: calls.append(1) or expand(*a))
    init = {"mean": np.zeros(12), "sd": positive(np.ones(12))}
    fit = mlmap.fit(lambda p, y: norm.logpdf(y, p["mean"], p["sd"]).sum(1), init, y)
    assert len(calls) < 12
    assert_allclose(fit.params["mean"], y.mean(0), atol=1e-6)
    assert_allclose(fit.stderr()["sd"], y.std(0) / np.sqrt(2 * n_rows), rtol=1e-6)


def test_group_medians_are_found_quickly_though_one_group_starts_with_no_slope(random):
    group = np.append(np.arange(20 * 21) % 20, [20] * 2)
    y = np.append(10 + random.normal(size=20 * 21), [-1.0, 1.0])
    fit = mlmap.fit(lambda median, d: -abs(d[1] - median[d[0]]), np.zeros(21), (group, y))
    assert fit._solved.problem.kinked
    assert_allclose(fit.params[:20], np.median(y[:-2].reshape(21, 20), 0), atol=1e-7)


def test_work_that_reads_no_row_is_not_repeated_for_many_blocks(random):
    def log_likelihood(scale, d):
        kernel = jnp.linalg.cholesky(scale * np.eye(200) + 0.1)
        return -((d["y"] - kernel.sum(1)[d["group"]]) ** 2)

    data = {"y": random.normal(size=100_000), "group": random.integers(200, size=100_000)}
    assert len(list(likelihood_of(log_likelihood, Layout.of(1.0), data, None).blocks())) == 1


def test_a_gaussian_process_takes_few_hessians(random, monkeypatch):
    x = np.linspace(0, 10, 150)
    gaps, y = (x[:, None] - x) ** 2, np.sin(2 * x) + 0.3 * random.normal(size=150)

    def kernel(p, exp=jnp.exp):
        return p[0] * exp(-gaps / p[1]) + p[2] * np.eye(150)

    expand, calls = FunctionLikelihood.expand, []
    monkeypatch.setattr(FunctionLikelihood, "expand", lambda *a: calls.append(a) or expand(*a))
    fit = mlmap.fit(
        lambda p: multivariate_normal.logpdf(y, 0 * y, kernel(p)),
        mlmap.positive(np.ones(3)),
    )
    assert fit.converged and len(calls) <= 5
    # At the maximum, tr(K⁻¹ dK) = yᵀK⁻¹ dK K⁻¹y for the change dK along each parameter.
    inverse, shape = np.linalg.inv(kernel(fit.params, np.exp)), np.exp(-gaps / fit.params[1])
    for change in (shape, shape * gaps, np.eye(150)):
        assert_allclose(np.trace(inverse @ change), y @ inverse @ change @ inverse @ y, rtol=1e-6)


def test_a_gaussian_process_from_a_very_poor_start():
    random = np.random.default_rng(2)
    x = np.sort(random.uniform(0, 10, 150))
    y = np.sin(2 * x) + 0.2 * random.normal(size=150)

    def log_likelihood(p):
        shape = jnp.exp(-0.5 * ((x[:, None] - x) / p[1]) ** 2)
        return multivariate_normal.logpdf(y, 0 * y, p[0] ** 2 * shape + p[2] ** 2 * np.eye(150))

    poor, good = (
        mlmap.fit(log_likelihood, positive(np.array(start)), progress=False)
        for start in ([0.1, 100, 5], [1, 1, 0.2])
    )
    assert_allclose(poor.params, good.params, rtol=1e-6)
