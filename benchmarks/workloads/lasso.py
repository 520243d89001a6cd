"""Lasso logistic regression at one strength, on correlated columns and on independent ones."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from glum import GeneralizedLinearRegressor

import mlmap
from benchmarks.data import cross_entropy, events, joined, lasso_problem
from benchmarks.harness import Job, ladder


def jobs():
    yield from job("lasso logistic, 20,000 × 1,500", *lasso_problem(), goal=5)
    # Coordinate descent is at its best here, and many columns enter.
    X = np.random.default_rng(0).normal(size=(1500, 20_000)).T
    y = events(X[:, :60] @ np.random.default_rng(1).normal(0, 0.3, 60))
    yield from job("the same, with independent columns", X, y, abs((y - y.mean()) @ X).max() / 40)


@contextmanager
def served(peer, X, y, strength):
    """Yield a function of the tolerance that fits in the peer's process, which holds the data."""
    python = Path(sys.prefix, "older/bin/python")  # made by ./dev
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, X, y, strength)
        command, pipe = [python, "-m", "benchmarks.lasso_server", peer, file.name], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server:

            def fit(tol):
                print(tol, file=server.stdin, flush=True)
                return np.array(json.loads(server.stdout.readline()))

            fit(0.1)  # so that it has started, and Numba has compiled
            yield fit


def job(name, X, y, strength, goal=None):
    n = len(y)

    def by_glum(tol):
        model = GeneralizedLinearRegressor(
            family="binomial", alpha=strength / n, l1_ratio=1, gradient_tol=tol
        )
        return joined(model.fit(X, y))

    prior = mlmap.priors.Laplace(scale=1 / strength)
    with served("adelie", X, y, strength) as by_adelie, served("skglm", X, y, strength) as by_skglm:
        yield Job(
            name,
            lambda: mlmap.regress(X, y, family="bernoulli", prior=prior).coef.to_numpy(),
            {"adelie": ladder(by_adelie), "skglm": ladder(by_skglm), "glum": ladder(by_glum)},
            lambda coef: cross_entropy(X, y, coef) + strength * abs(coef[1:]).sum(),
            goal,
        )
