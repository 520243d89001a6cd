"""Eight classes on correlated columns of one scale, which favours the peer's L-BFGS."""

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

import mlmap
from benchmarks.data import columns
from benchmarks.harness import Job, ladder


def jobs():
    random, (X, _) = np.random.default_rng(1), columns(150_000, 40, scaled=False)
    y = (X @ random.normal(0, 0.15, (40, 8)) + random.gumbel(size=(len(X), 8))).argmax(1)

    def ours():
        coef = mlmap.regress(X, y, family="multinomial").coef.to_numpy()
        return np.vstack([np.zeros(41), coef.reshape(7, 41)])

    def by_sklearn(solver):
        def fit(tol):
            model = LogisticRegression(alpha=0, solver=solver, tol=tol, max_iter=1000).fit(X, y)
            return np.column_stack([model.intercept_, model.coef_])

        return ladder(fit)

    yield Job(
        "multinomial, 8 classes, 150,000 × 40",
        ours,
        {f"scikit-learn {s}": by_sklearn(s) for s in ("lbfgs", "newton-cg", "newton-cholesky")},
        lambda coef: -log_softmax(X @ coef[:, 1:].T + coef[:, 0], 1)[np.arange(len(y)), y].sum(),
        goal=3,
    )
