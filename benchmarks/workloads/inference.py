"""What follows a fit, and the other ways to fit, small and large."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.optimize
import statsmodels.api as sm
import statsmodels.formula.api as smf
from glum import GeneralizedLinearRegressorCV
from iminuit import Minuit
from sklearn.linear_model import LassoCV

import mlmap
from benchmarks.data import columns, cross_entropy, events
from benchmarks.harness import Job


def decay(p, x, xp=jnp):
    return p[0] * xp.exp(-p[1] * x) + p[2]


def curve(n):
    x, start = np.linspace(0, 5, n), np.ones(3)
    y = decay([3, 1.5, 0.5], x, np) + np.random.default_rng(0).normal(0, 0.1, n)
    return Job(
        f"fit_curve, {n:,} points",
        lambda: mlmap.fit_curve(decay, start, x, y).params["coef"],
        {
            "SciPy curve_fit": lambda: scipy.optimize.curve_fit(
                lambda x, *p: decay(p, x, np), x, y, start
            )[0]
        },
        lambda p: ((y - decay(p, x, np)) ** 2).sum(),
    )


def after_a_fit(n):
    X, signal = columns(n, 8, scaled=False)
    y, firm, size = events(signal), np.arange(n) % 50, f"{n:,} × 8"
    data, A = (
        pd.DataFrame(X).add_prefix("x").assign(y=y, g=pd.Categorical(firm % 5)),
        sm.add_constant(X),
    )
    formula = "y ~ g + " + " + ".join(data.columns[:8])
    fit, peer = mlmap.regress(formula, data, "bernoulli"), smf.logit(formula, data).fit(disp=False)
    yield Job(
        f"predict, {size}", lambda: fit.predict(data), {"statsmodels": lambda: peer.predict(data)}
    )
    yield Job(
        f"predict with intervals, {size}",
        lambda: fit.predict(data, "confidence"),
        {"statsmodels": lambda: peer.get_prediction(data).summary_frame()},
    )
    yield Job(f"marginal effects, {size}", fit.marginal_effects, {"statsmodels": peer.get_margeff})
    # statsmodels chooses its covariance when it fits, so these rows include the fit.
    for name, ours, theirs in (
        ("expected", {"kind": "expected"}, {}),
        ("HC0", {"kind": "HC0"}, {"cov_type": "HC0"}),
        ("clustered", {"cluster": firm}, {"cov_type": "cluster", "cov_kwds": {"groups": firm}}),
    ):
        yield Job(
            f"logistic fit and {name} errors, {size}",
            lambda ours=ours: mlmap.regress(X, y, "bernoulli").stderr(**ours),
            {"statsmodels": lambda theirs=theirs: sm.Logit(y, A).fit(disp=False, **theirs).bse},
        )
    yield Job(
        f"linear fit and HC3 errors, {size}",
        lambda: mlmap.regress(X, signal + y).stderr("HC3"),
        {"statsmodels": lambda: sm.OLS(signal + y, A).fit(cov_type="HC3").bse},
    )
    fit, draws = mlmap.regress(X, y, "bernoulli"), 200 if n < 10_000 else 20
    minuit = Minuit(
        lambda w: 2 * cross_entropy(X, y, w),
        fit.coef.to_numpy(),
        grad=lambda w: 2 * (1 / (1 + np.exp(-A @ w)) - y) @ A,
    )
    minuit.migrad()
    yield Job(
        f"profile interval, {size}",
        lambda: fit.conf_int(method="profile", names="x0", progress=False),
        {"iminuit MINOS": lambda: minuit.minos("x1", cl=0.95)},
    )

    def resampled():
        rows = np.random.default_rng(0).integers(n, size=(draws, n))
        return [sm.Logit(y[r], A[r]).fit(fit.coef.to_numpy(), disp=False).params for r in rows]

    yield Job(
        f"bootstrap, {draws} draws, {size}",
        lambda: fit.conf_int(method="bootstrap", draws=draws, progress=False),
        {"statsmodels loop": resampled},
    )


def lasso_path(n, p):
    X, _ = columns(n, p, scaled=False)
    y = events(X[:, :5].sum(1) / 3)
    strengths = np.geomspace(1, 0.01, 20) * abs(X.T @ (y - y.mean())).max()
    peer = GeneralizedLinearRegressorCV(family="binomial", l1_ratio=1, alphas=strengths / n, cv=5)
    return Job(
        f"lasso path, 20 strengths, 5 folds, {n:,} × {p}",
        lambda: mlmap.path(X, y, "bernoulli", strengths=strengths, progress=False).best,
        {"glum": lambda: peer.fit(X, y)},
    )


def linear_path(n=20_000, p=50):
    X, signal = columns(n, p, scaled=False)
    y = signal + np.random.default_rng(3).normal(size=n)
    return Job(
        f"linear lasso path, 30 strengths, 5 folds, {n:,} × {p}",
        lambda: mlmap.path(X, y, progress=False).best,
        {"scikit-learn": lambda: LassoCV(alphas=30, eps=1e-4).fit(X, y)},
    )


def curve_bootstrap(n=100, draws=999):
    random, x = np.random.default_rng(3), np.linspace(0, 8, n)
    y = 3 * np.exp(-x / 2) + random.normal(0, 0.1, n)
    fit = mlmap.fit_curve(lambda p, x: p[0] * jnp.exp(-p[1] * x), np.ones(2), x, y)

    def refit(rows):
        return scipy.optimize.curve_fit(
            lambda x, a, b: a * np.exp(-b * x), x[rows], y[rows], (3, 0.5)
        )

    return Job(
        f"bootstrap of a curve, {draws} draws, {n} points",
        lambda: fit.conf_int(method="bootstrap", draws=draws, progress=False),
        {"SciPy curve_fit loop": lambda: list(map(refit, random.integers(n, size=(draws, n))))},
    )


def jobs():
    yield from (curve(100), curve(200_000), lasso_path(500, 20), lasso_path(20_000, 200))
    yield from (linear_path(), curve_bootstrap())
    yield from after_a_fit(1000)
    yield from after_a_fit(200_000)
