"""Jobs with a poor start, a truncated or kinked likelihood, text columns, or no maximum."""

import jax.numpy as jnp
import numpy as np
import polars as pl
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from jax.scipy.stats import norm
from scipy.optimize import curve_fit
from sklearn.datasets import load_digits
from statsmodels.discrete.truncated_model import TruncatedLFPoisson

import mlmap
from benchmarks.data import columns, events
from benchmarks.harness import Job, ladder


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


def jobs():
    for job in (decays, doses, truncated, quantile, text_columns, firth):
        yield job(np.random.default_rng(6))
    X, y = load_digits(return_X_y=True)
    yield Job(
        "multinomial on the digits, which has no maximum",
        lambda: mlmap.regress(X, y, "multinomial", on_failure="return", progress=False),
    )
