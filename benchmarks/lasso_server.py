"""Fit lassos with a peer that needs an older Python or NumPy, and so a process of its own.

The arguments are the peer and a file of ``X``, ``y`` and the strength. Each line in is a tolerance,
and each line out the coefficients.
"""

import json
import sys

import numpy as np


def by_adelie(X, y, alpha, tol):
    import adelie  # not for skglm's process: it pins the thread to one core

    settings = {"tol": tol**2, "irls_tol": tol**2, "n_threads": 2, "early_exit": False}
    state = adelie.grpnet(
        X, adelie.glm.binomial(y), lmda_path=np.array([alpha]), progress_bar=False, **settings
    )
    return np.append(state.intercepts[-1], state.betas[-1].toarray())


def by_skglm(X, y, alpha, tol):
    import skglm

    model = skglm.SparseLogisticRegression(alpha=alpha, tol=tol).fit(X, y)
    return np.append(model.intercept_, model.coef_)


if __name__ == "__main__":
    fit = {"adelie": by_adelie, "skglm": by_skglm}[sys.argv[1]]
    X, y, strength = np.load(sys.argv[2]).values()
    for line in sys.stdin:
        print(json.dumps(fit(X, y, strength / len(y), float(line)).tolist()), flush=True)
