"""PCA of complete data, beside scikit-learn's exact solvers."""

import numpy as np
from sklearn import decomposition

from benchmarks.data import columns
from benchmarks.harness import Job
from mlmap.models import PCA


def job(n, p, k):
    X = columns(n, p, scaled=False)[0] + 3.0
    centred = X - X.mean(0)

    def peer(solver):
        return lambda: decomposition.PCA(k, svd_solver=solver).fit(X).components_

    solvers = ["covariance_eigh", "full"] if n >= p else ["full", "arpack"]
    return Job(
        f"PCA, {n:,} × {p:,}, {k} components",
        lambda: PCA(k, progress=False).fit(X).components,
        {f"scikit-learn, {solver}": peer(solver) for solver in solvers},
        lambda axes: float(np.sum((centred - centred @ axes.T @ axes) ** 2)),
        goal=1,
    )


def jobs():
    for shape in [(100_000, 100, 10), (10_000, 1000, 10), (500, 10_000, 10), (2000, 64, 10)]:
        yield job(*shape)
