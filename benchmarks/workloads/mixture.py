"""Mixtures of multivariate normals on 100,000 rows, beside scikit-learn's EM from one start."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture

from benchmarks.harness import Job, ladder
from mlmap.models import Mixture


def clusters(n, width, k, distance, seed=0):
    random = np.random.default_rng(seed)
    labels = random.choice(k, n, p=random.dirichlet(np.full(k, 5.0)))
    means = random.normal(size=(k, width)) * distance / np.sqrt(2 * width)
    factors = np.eye(width) + random.normal(size=(k, width, width)) * 0.4 / np.sqrt(width)
    return means[labels] + np.einsum("nij,nj->ni", factors[labels], random.normal(size=(n, width)))


def job(width, k, distance, label):
    X = clusters(100_000, width, k, distance)

    def ours():
        params = Mixture("gaussian", k, progress=False).fit(X).params
        return params["weights"], params["mean"], params["covariance"]

    def by_sklearn(tol):
        model = GaussianMixture(k, tol=tol, max_iter=1000, reg_covar=0, random_state=0).fit(X)
        return model.weights_, model.means_, model.covariances_

    def loss(answer):
        terms = [np.log(w) + multivariate_normal.logpdf(X, m, c) for w, m, c in zip(*answer)]
        return -float(logsumexp(terms, 0).sum())

    name = f"mixture of {k} normals, 100k × {width}, {label}"
    return Job(name, ours, {"scikit-learn": ladder(by_sklearn, (1e-6, 1e-8, 1e-9, 1e-10))}, loss, 2)


def jobs():
    yield job(2, 3, 5.0, "overlapping")
    yield job(5, 4, 4.0, "overlapping")
    yield job(10, 5, 5.0, "overlapping")
    yield job(10, 5, 20.0, "far apart")
