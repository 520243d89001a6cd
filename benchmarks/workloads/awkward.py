"""Jobs with a poor start, a truncated or kinked likelihood, text columns, or no maximum."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from jax.scipy.stats import norm
from scipy.optimize import curve_fit
from scipy.signal import lfilter
from scipy.special import expit
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from statsmodels.discrete.truncated_model import TruncatedLFPoisson
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tsa.ar_model import AutoReg

import mlmap
from benchmarks.data import columns, cross_entropy, events
from benchmarks.harness import TOLERANCES, Job, ladder


def curves(name, curve, start, x, Y):
    """Return the job of fitting ``curve(x, *coefficients, xp=)`` to each line of `Y`."""
    sets, init = [(x, y) for y in Y], (start, mlmap.positive(1.0))

    def log_likelihood(p, data):
        return norm.logpdf(data[1], curve(data[0], *p[0], xp=jnp), p[1])

    return Job(
        f"{len(Y):,} {name}, by fit_many",
        lambda: mlmap.fit_many(log_likelihood, init, sets, progress=False).params[0],
        {"SciPy curve_fit loop": lambda: np.array([curve_fit(curve, x, y, start)[0] for y in Y])},
        lambda found: ((Y - curve(x, *found.T[..., None])) ** 2).sum(),
    )


def decays(random, count=3000, n=80):
    def curve(x, top, rate, *, xp=np):
        return top * xp.exp(-rate * x)

    x, truth = np.linspace(0, 8, n), random.uniform([2, 0.2], [9, 1.5], (count, 2))
    Y = curve(x, *truth.T[..., None]) + 0.1 * random.normal(size=(count, n))
    return curves(f"decay curves of {n} points", curve, np.ones(2), x, Y)


def doses(random, count=2000):
    def curve(x, low, high, half, slope, *, xp=np):
        return low + (high - low) / (1 + (x / half) ** slope)

    x = np.repeat([0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100], 3)
    truth = random.uniform([0, 80, 0.5, 0.7], [10, 120, 3, 1.6], (count, 4))
    Y = curve(x, *truth.T[..., None]) + 3 * random.normal(size=(count, len(x)))
    start = np.array([0.0, 100, 1, 1])
    return curves("dose-response curves with a dose of zero", curve, start, x, Y)


def series(random, count=1000):
    walks = [
        lfilter([1], [1, -0.6], random.normal(size=n)) for n in random.integers(60, 250, count)
    ]

    def log_likelihood(p, y):
        return norm.logpdf(y[1:], p[0][0] + p[0][1] * y[:-1], p[1])

    init = (np.zeros(2), mlmap.positive(1.0))
    return Job(
        f"{count:,} autoregressions of 60 to 250 steps, by fit_many",
        lambda: mlmap.fit_many(log_likelihood, init, walks, progress=False).params[0],
        {"statsmodels loop": lambda: [AutoReg(y, 1).fit().params for y in walks]},
        lambda found: sum(((y[1:] - a - b * y[:-1]) ** 2).sum() for y, (a, b) in zip(walks, found)),
    )


def truncated(random, n=200_000):
    X, signal = columns(n, 8, seed=5, scaled=False)
    y = random.poisson(np.exp(signal / 2 + 0.5))
    X, y = X[y > 0], y[y > 0]

    def peer(tol):
        return TruncatedLFPoisson(y, sm.add_constant(X)).fit(gtol=tol, maxiter=500, disp=False).llf

    return Job(
        f"zero-truncated Poisson, {len(y):,} × 8",
        lambda: mlmap.regress(X, y, "poisson", truncate=(0, None)).log_likelihood,
        {"statsmodels": ladder(peer)},
        lambda value: -value,
    )


def quantile(random, n=200_000):
    X, signal = columns(n, 8, seed=5, scaled=False)
    data = sm.add_constant(X), 20 + signal + random.standard_t(4, n)

    def check(w, data, xp=jnp):
        residuals = data[1] - data[0] @ w
        return -xp.maximum(0.8 * residuals, -0.2 * residuals)

    def peer(tol):
        return sm.QuantReg(data[1], data[0]).fit(0.8, p_tol=tol, max_iter=5000).params

    return Job(
        f"hand-written quantile regression, {n:,} × 8",
        lambda: mlmap.fit(check, np.zeros(9), data, progress=False).params,
        {"statsmodels": ladder(peer)},
        lambda w: -check(w, data, np).sum(),
    )


def text_columns(random, n=400_000):
    X = pl.DataFrame({name: "level " + random.integers(40, size=n).astype(str) for name in "abc"})
    y = random.poisson(2, n)

    def peer():
        model = GeneralizedLinearRegressor(family="poisson", drop_first=True)
        return model.fit(X.cast(pl.Categorical), y)

    name = f"Poisson on three polars text columns, {n:,} rows"
    return Job(name, lambda: mlmap.regress(X, y, "poisson"), {"glum": peer})


def firth(random, n=20_000, groups=200):
    X, signal = columns(n, 3, seed=5, scaled=False)
    y, by, prior = events(signal - 2), random.integers(groups, size=n), mlmap.priors.Jeffreys()
    return Job(
        f"Firth's logistic in {groups} groups of different lengths",
        lambda: mlmap.regress(X, y, "bernoulli", prior=prior, by=by, progress=False),
    )


def long_firth(random, n=20_000, p=50):
    X, signal = columns(n, p, seed=5, scaled=False)
    y, A = events(signal - 2), sm.add_constant(X)

    def by_scoring(tol):
        w, step = np.zeros(p + 1), np.inf
        while np.max(abs(step)) > tol:
            mean = expit(A @ w)
            weighted = A * np.sqrt(mean * (1 - mean))[:, None]
            covariance = np.linalg.inv(weighted.T @ weighted)
            leverages = np.vecdot(weighted @ covariance, weighted)
            w += (step := covariance @ ((y - mean + leverages * (0.5 - mean)) @ A))
        return w

    def loss(w):
        mean = expit(A @ w)
        return cross_entropy(X, y, w) - np.linalg.slogdet(A.T * (mean * (1 - mean)) @ A)[1] / 2

    return Job(
        f"Firth's logistic, {n:,} × {p}",
        lambda: mlmap.regress(X, y, "bernoulli", prior=mlmap.priors.Jeffreys()).coef.to_numpy(),
        {"Fisher scoring in NumPy": ladder(by_scoring, (1e-1, 1e-2, *TOLERANCES))},
        loss,
    )


def lacking_levels(random, groups=1000, size=100):
    group, x = np.repeat(np.arange(groups), size), random.normal(size=groups * size)
    level = random.integers(4 - group % 2)
    data = {"group": group, "x": x, "level": level, "y": random.normal(x + level)}

    def peer():
        X = np.column_stack([x, np.eye(4)[level]]).reshape(groups, size, -1)
        pairs = zip(data["y"].reshape(groups, size), X)
        return [sm.OLS(y, Z[:, Z.any(0)]).fit(cov_type="HC1").bse for y, Z in pairs]

    return Job(
        f"linear in {groups:,} groups, half of which lack a level, with HC1 errors",
        lambda: mlmap.regress("y ~ x + C(level)", data, by="group", progress=False).stderr("HC1"),
        {"statsmodels loop": peer},
    )


def gaps(random, count=1000, n=200):
    X, signal = columns(n, 4, seed=5, scaled=False)
    Y = random.poisson(np.exp(signal / 2 + 1), (count, n)) * 1.0
    Y[random.random(Y.shape) < 0.02] = np.nan

    def peer():
        return [sm.Poisson(y, sm.add_constant(X), missing="drop").fit(disp=False).bse for y in Y]

    return Job(
        f"Poisson, {count:,} responses with missing values, {n} × 4",
        lambda: mlmap.regress(X, Y.T, "poisson", progress=False).stderr(),
        {"statsmodels loop": peer},
    )


def fixed_effects(random, n=100_000, levels=3000):
    firm, x = random.integers(levels, size=n), random.normal(size=n)
    X, y = pd.DataFrame({"firm": pd.Categorical(firm), "x": x}), random.poisson(np.exp(x / 4 + 1))

    def ours():
        return mlmap.regress(X, y, "poisson", progress=False).stderr(cluster=firm)

    def peer():
        model = GeneralizedLinearRegressor(family="poisson", drop_first=True).fit(X, y)
        return model.std_errors(X, y, clusters=firm)

    name = f"Poisson with {levels:,} fixed effects, clustered by them, {n:,} rows"
    return Job(name, ours, {"glum": peer})


def ratings(random, n=20_000, levels=20):
    X, signal = columns(n, 4, seed=5, scaled=False)
    y = pd.qcut(signal + random.logistic(size=n), levels, labels=False)

    def peer(tol):
        model = OrderedModel(y, X, distr="logit")
        return model.fit(method="bfgs", gtol=tol, maxiter=1000, disp=False, skip_hessian=True).llf

    return Job(
        f"ordinal with {levels} levels, {n:,} × 4",
        lambda: mlmap.regress(X, y, "ordinal", progress=False).log_likelihood,
        {"statsmodels bfgs": ladder(peer)},
        lambda value: -value,
    )


def interpolating(random, n=1000, p=3000):
    X, signal = columns(n, p, seed=5, scaled=False)
    y, keywords = events(signal), {"prior": mlmap.priors.Laplace(scale=10), "intercept": False}

    def peer(tol):
        model = LogisticRegression(
            C=10, l1_ratio=1, solver="liblinear", tol=tol, fit_intercept=False
        )
        return np.append(0, model.fit(X, y).coef_)

    return Job(
        f"lasso logistic that nearly interpolates, {n:,} × {p:,}",
        lambda: np.append(0, mlmap.regress(X, y, "bernoulli", progress=False, **keywords).coef),
        {"scikit-learn liblinear": ladder(peer)},
        lambda w: cross_entropy(X, y, w) + abs(w).sum() / 10,
    )


def jobs():
    many = (decays, doses, series, lacking_levels, gaps, fixed_effects)
    others = (truncated, ratings, quantile, text_columns, interpolating, long_firth, firth)
    for job in (*many, *others):
        yield job(np.random.default_rng(6))
    X, y = load_digits(return_X_y=True)
    yield Job(
        "multinomial on the digits, which has no maximum",
        lambda: mlmap.regress(X, y, "multinomial", on_failure="return", progress=False),
    )
