"""Ridge logistic regression on word-like counts."""

import numpy as np
import scipy.sparse
from sklearn.linear_model import LogisticRegression

import mlmap
from benchmarks.data import cross_entropy, events, joined
from benchmarks.harness import Job, ladder


def jobs():
    random, n, p, words = np.random.default_rng(0), 200_000, 40_000, 50
    zipf = 1 / np.arange(1, p + 1)
    places = np.repeat(np.arange(n), words), random.choice(p, n * words, p=zipf / zipf.sum())
    X = scipy.sparse.csr_matrix((np.ones(n * words), places), (n, p))
    signal = X @ random.normal(0, 0.25, p)
    y = events(signal - signal.mean())

    def by_sklearn(solver):
        def fit(tol):
            return joined(LogisticRegression(solver=solver, tol=tol, max_iter=2000).fit(X, y))

        return ladder(fit, (1e-5, 1e-6, 1e-7, 1e-8, 1e-10))

    prior = mlmap.priors.Normal(scale=1.0)
    yield Job(
        "ridge logistic, sparse, 200,000 × 40,000",
        lambda: mlmap.regress(
            X, y, family="bernoulli", prior=prior, progress=False
        ).coef.to_numpy(),
        {f"scikit-learn {solver}": by_sklearn(solver) for solver in ("newton-cg", "lbfgs")},
        lambda coef: cross_entropy(X, y, coef) + coef[1:] @ coef[1:] / 2,
        goal=3,
    )
