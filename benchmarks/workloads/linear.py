"""Least squares on tall, dense, badly scaled columns."""

import numpy as np
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import Ridge

import mlmap
from benchmarks.data import columns, joined
from benchmarks.harness import Job


def jobs():
    X, signal = columns(1_000_000, 100)
    y = signal + np.random.default_rng(1).normal(size=len(X))
    yield Job(
        "linear, dense, 1M × 100",
        lambda: mlmap.regress(X, y).coef.to_numpy(),
        {
            "scikit-learn": lambda: joined(Ridge(alpha=0, solver="cholesky").fit(X, y)),
            "glum": lambda: joined(GeneralizedLinearRegressor(alpha=0).fit(X, y)),
        },
        lambda coef: float(((y - X @ coef[1:] - coef[0]) ** 2).sum()),
        goal=2,
    )
