"""Ridge logistic regression on word-like counts."""

from sklearn.linear_model import LogisticRegression

import mlmap
from benchmarks.data import cross_entropy, documents, events, joined
from benchmarks.harness import Job, ladder


def jobs():
    X, signal = documents(200_000, 40_000, 50)
    y = events(signal)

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
