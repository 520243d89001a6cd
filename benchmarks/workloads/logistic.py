"""Logistic regression on tall, dense, badly scaled columns."""

from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LogisticRegression

import mlmap
from benchmarks.data import columns, cross_entropy, events, joined
from benchmarks.harness import Job, ladder


def jobs():
    X, signal = columns(1_000_000, 100)
    y = events(signal - 1)

    def by_glum(tol):
        model = GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=tol)
        return joined(model.fit(X, y))

    def by_sklearn(tol):
        return joined(LogisticRegression(alpha=0, solver="newton-cholesky", tol=tol).fit(X, y))

    yield Job(
        "logistic, dense, 1M × 100",
        lambda: mlmap.regress(X, y, family="bernoulli").coef.to_numpy(),
        {
            "glum": ladder(by_glum, (1e-1, 1e-2, 1e-3, 1e-4, 1e-6)),
            "scikit-learn": ladder(by_sklearn, (1e-1, 1e-2, 1e-3, 1e-4, 1e-6)),
        },
        lambda coef: cross_entropy(X, y, coef),
        goal=5,
    )
