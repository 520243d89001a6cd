"""Regressions of other shapes: wide, collinear, with many responses, or with awkward factors."""

import warnings

import numpy as np
import pandas as pd
from glum import GeneralizedLinearRegressor
from scipy.special import log_softmax, xlogy
from sklearn import linear_model

import mlmap
from benchmarks.data import columns, cross_entropy, documents, events, joined
from benchmarks.harness import Job, ladder
from mlmap.priors import Laplace, Normal


def least_squares(name, n, p, ridge=0.0, collinear=False):
    X, signal = columns(n, p, seed=3, scaled=False)
    X[:, -1] = X[:, 0] - X[:, 1] if collinear else X[:, -1]
    y = signal + np.random.default_rng(4).normal(size=n)
    keywords = {"prior": Normal(scale=ridge**-0.5), "fixed": {"sigma": 1}} if ridge else {}
    peer = linear_model.LinearRegression() if collinear else linear_model.Ridge(ridge)
    return Job(
        f"{name}, {n:,} × {p:,}",
        lambda: mlmap.regress(X, y, **keywords).coef.to_numpy(),
        {"scikit-learn": lambda: joined(peer.fit(X, y))},
        lambda w: ((y - X @ w[1:] - w[0]) ** 2).sum() + ridge * w[1:] @ w[1:],
    )


def weighted_least_squares(n=300_000, p=100):
    X, signal = columns(n, p, seed=3, scaled=False)
    random = np.random.default_rng(4)
    weights = random.lognormal(0, 2, n)
    y = random.normal(signal, weights**-0.5)
    return Job(
        f"linear with uneven variance weights, {n:,} × {p}",
        lambda: mlmap.regress(X, y, var_weights=weights).coef.to_numpy(),
        {"scikit-learn": lambda: joined(linear_model.Ridge(0).fit(X, y, weights))},
        lambda w: weights @ (y - X @ w[1:] - w[0]) ** 2,
    )


def responses(n, p, count):
    X, signal = columns(n, p, seed=3, scaled=False)
    Y = signal[:, None] + np.random.default_rng(4).normal(size=(n, count))

    def by_sklearn():
        model = linear_model.Ridge(0).fit(X, Y)
        return np.column_stack([model.intercept_, model.coef_])

    return Job(
        f"linear, {count:,} responses, {n:,} × {p}",
        lambda: mlmap.regress(X, Y, progress=False).coef.to_numpy(),
        {"scikit-learn": by_sklearn},
        lambda W: ((Y - X @ W[:, 1:].T - W[:, 0]) ** 2).sum(),
    )


def spectra(n, p, classes):
    """Each column resembles its neighbours, as wavelengths and pixels do."""
    random = np.random.default_rng(3)
    X = random.normal(size=(n, p)).cumsum(1) / p**0.5
    y = (X @ random.normal(0, 0.1, (p, classes)) + random.gumbel(size=(n, classes))).argmax(1)
    # The peer penalises every class, and mlmap all but the first, so only two classes compare.
    loss = None
    if classes == 2:

        def loss(w):
            scores = np.column_stack([np.zeros(n), X @ w[1:] + w[0]])
            return -log_softmax(scores, 1)[np.arange(n), y].sum() + w[1:] @ w[1:] / 2

    def by_sklearn(solver):
        def fit(tol):
            model = linear_model.LogisticRegression(alpha=1, solver=solver, tol=tol)
            return joined(model.set_params(max_iter=2000).fit(X, y))

        return ladder(fit) if loss else lambda: fit(1e-6)

    family, solvers = ("bernoulli", ["newton-cholesky"]) if loss else ("multinomial", [])
    return Job(
        f"ridge on smooth columns, {classes} classes, {n:,} × {p}",
        lambda: mlmap.regress(X, y, family, prior=Normal(scale=1), progress=False).coef.to_numpy(),
        {f"scikit-learn {solver}": by_sklearn(solver) for solver in ["newton-cg", *solvers]},
        loss,
    )


def with_factors(n=250_000, levels=(250, 30)):
    random = np.random.default_rng(3)
    g, h = random.integers(np.array(levels)[:, None], size=(2, n))
    x = random.normal(size=n)
    signal = x / 4 + random.normal(0, 0.3, levels[0])[g] + h / 50
    X = pd.DataFrame({"g": pd.Categorical(g), "h": pd.Categorical(h), "x": x})
    counts, size = random.poisson(np.exp(signal)), f"{n:,} rows, {sum(levels)} levels"

    def line(w):
        first, second = np.split(w[1:-1], [levels[0] - 1])
        return w[0] + np.append(0, first)[g] + np.append(0, second)[h] + w[-1] * x

    def peer(family, y, l1=0.0, tol=1e-4):
        settings = {"alpha": l1 / n, "l1_ratio": 1, "drop_first": True, "gradient_tol": tol}
        return GeneralizedLinearRegressor(family=family, **settings).fit(X, y)

    def fitting(name, family, y, l1=0.0):
        data, prior = X.assign(y=y), Laplace(scale=1 / l1) if l1 else None

        def loss(w):
            t = line(w)
            misfit = (y - t) ** 2 if family == "gaussian" else np.exp(t) - y * t
            return misfit.sum() + l1 * abs(w[1:]).sum()

        return Job(
            f"{name}, {size}",
            lambda: mlmap.regress("y ~ g + h + x", data, family, prior=prior).coef.to_numpy(),
            {"glum": ladder(lambda tol: joined(peer(family, y, l1, tol)))},
            loss,
        )

    yield fitting("linear", "gaussian", signal + random.normal(size=n))
    yield fitting("lasso Poisson", "poisson", counts, 100.0)
    yield fitting("Poisson, 25 levels with no events", "poisson", counts * (g % 10 != 9))
    data = X.assign(y=counts)
    for name, ours, theirs in (
        ("robust", {"kind": "HC1"}, {"robust": True}),
        ("clustered", {"cluster": "g"}, {"clusters": g}),
    ):
        yield Job(
            f"Poisson fit and {name} errors, {size}",
            lambda ours=ours: mlmap.regress("y ~ g + h + x", data, "poisson").stderr(**ours),
            {"glum": lambda theirs=theirs: peer("poisson", counts).std_errors(X, counts, **theirs)},
        )


def rare_and_curved(n=100_000, levels=2500):
    random, zipf = np.random.default_rng(5), 1 / np.arange(1, levels + 1)
    g, x = random.choice(levels, n, p=zipf / zipf.sum()), random.normal(size=n)
    y = random.poisson(np.exp(x / 4 + random.normal(0, 0.3, levels)[g] - 1))
    data = pd.DataFrame({"g": pd.Categorical(g), "h": pd.Categorical(g % 12), "x": x, "y": y})
    for name, formula in (
        (f"{levels:,} levels, many of them rare", "y ~ g + x"),
        ("a polynomial of degree 8 in each of 12 levels", "y ~ h * poly(x, 8)"),
    ):

        def by_glum(tol, formula=formula):
            settings = {"formula": formula, "drop_first": True, "gradient_tol": tol}
            return GeneralizedLinearRegressor(family="poisson", **settings).fit(data).predict(data)

        yield Job(
            f"Poisson, {name}, {n:,} rows",
            lambda formula=formula: mlmap.regress(
                formula, data, "poisson", progress=False
            ).predict(),
            {"glum": ladder(by_glum)},
            lambda mean: (mean - xlogy(y, mean)).sum(),
        )


def sparse_lassos(n=30_000, p=10_000):
    X, signal = documents(n, p, 30)
    y, b = signal + np.random.default_rng(4).normal(size=n), events(signal)
    size = f"sparse, {n:,} × {p:,}, thousands kept"

    def ours(response, family, strength, **keywords):
        keywords |= {"prior": Laplace(scale=1 / strength), "progress": False}
        return lambda: mlmap.regress(X, response, family, **keywords).coef.to_numpy()

    def lasso(tol):
        return joined(linear_model.Lasso(3 / n, tol=tol, max_iter=10_000).fit(X, y))

    def logistic(tol):
        settings = {"l1_ratio": 1, "solver": "liblinear", "tol": tol, "fit_intercept": False}
        return np.append(0, linear_model.LogisticRegression(**settings).fit(X, b).coef_)

    yield Job(
        f"lasso, {size}",
        ours(y, "gaussian", 3, fixed={"sigma": 1}),
        {"scikit-learn": ladder(lasso)},
        lambda w: ((y - w[0] - X @ w[1:]) ** 2).sum() / 2 + 3 * abs(w[1:]).sum(),
    )
    through_zero = ours(b, "bernoulli", 1, intercept=False)  # liblinear would penalise an intercept
    yield Job(
        f"lasso logistic, {size}",
        lambda: np.append(0, through_zero()),
        {"scikit-learn liblinear": ladder(logistic)},
        lambda w: cross_entropy(X, b, w) + abs(w).sum(),
    )


def choosing_a_ridge(n=4000, p=60):
    X, signal = columns(n, p, seed=3, scaled=False)
    y, b = signal + np.random.default_rng(4).normal(size=n), events(signal)
    yield Job(
        f"ridge by evidence, {n:,} × {p}",
        lambda: mlmap.regress(X, y, prior=Normal(scale="evidence")),
        {"scikit-learn": lambda: linear_model.BayesianRidge().fit(X, y)},
    )
    strengths = np.geomspace(1e4, 1e-2, 20)
    peer = linear_model.LogisticRegressionCV(
        alphas=strengths, solver="newton-cholesky", scoring="neg_log_loss"
    )
    yield Job(
        f"ridge logistic path, 20 strengths, 5 folds, {n:,} × {p}",
        lambda: mlmap.path(X, b, "bernoulli", prior=Normal(scale=1), strengths=strengths).best,
        {"scikit-learn": lambda: peer.fit(X, b)},
    )


def jobs():
    warnings.simplefilter("ignore", mlmap.FitWarning)
    yield least_squares("linear", 15_000, 40)
    yield least_squares("linear", 25_000, 900)
    yield least_squares("linear, collinear", 300_000, 30, collinear=True)
    yield weighted_least_squares()
    yield least_squares("ridge", 600, 4000, ridge=50.0)
    yield from (responses(400, 6, 1500), responses(80_000, 15, 12), responses(2000, 500, 100))
    yield from (spectra(15_000, 800, 2), spectra(8000, 400, 8))
    yield from with_factors()
    yield from rare_and_curved()
    yield from sparse_lassos()
    yield from choosing_a_ridge()
