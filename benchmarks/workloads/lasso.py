"""Lasso logistic regression at one strength, on correlated columns and on independent ones."""

import os

import numpy as np
import skglm
from glum import GeneralizedLinearRegressor

import mlmap
from benchmarks.data import cross_entropy, events, joined, lasso_problem
from benchmarks.harness import Job, ladder


def jobs():
    yield job("lasso logistic, 20,000 × 1,500", *lasso_problem(), goal=5)
    # Coordinate descent is at its best here, and many columns enter.
    X = np.random.default_rng(0).normal(size=(1500, 20_000)).T
    y = events(X[:, :60] @ np.random.default_rng(1).normal(0, 0.3, 60))
    yield job("the same, with independent columns", X, y, abs((y - y.mean()) @ X).max() / 40)


def job(name, X, y, strength, goal=None):
    cores = os.sched_getaffinity(0)
    import adelie

    os.sched_setaffinity(0, cores)  # its OpenMP pins this thread, and so everyone else, to one core
    n = len(y)

    def by_glum(tol):
        model = GeneralizedLinearRegressor(
            family="binomial", alpha=strength / n, l1_ratio=1, gradient_tol=tol
        )
        return joined(model.fit(X, y))

    def by_skglm(tol):
        return joined(skglm.SparseLogisticRegression(alpha=strength / n, tol=tol).fit(X, y))

    def by_adelie(tol):
        settings = {"tol": tol**2, "irls_tol": tol**2, "n_threads": 2, "early_exit": False}
        state = adelie.grpnet(
            X,
            adelie.glm.binomial(y),
            lmda_path=np.array([strength / n]),
            progress_bar=False,
            **settings,
        )
        return np.append(state.intercepts[-1], state.betas[-1].toarray())

    by_skglm(0.1)  # so that Numba has compiled it
    prior = mlmap.priors.Laplace(scale=1 / strength)
    return Job(
        name,
        lambda: mlmap.regress(X, y, family="bernoulli", prior=prior).coef.to_numpy(),
        {"adelie": ladder(by_adelie), "skglm": ladder(by_skglm), "glum": ladder(by_glum)},
        lambda coef: cross_entropy(X, y, coef) + strength * abs(coef[1:]).sum(),
        goal,
    )
