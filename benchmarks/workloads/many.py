"""Thousands of small negative binomial regressions, written by hand."""

import numpy as np
import statsmodels.api as sm
from scipy import stats

import mlmap
from benchmarks.data import count_sets, negative_binomial, negative_binomial_init
from benchmarks.harness import Job


def jobs():
    data = count_sets(3000, 160, 5)

    def ours():
        params = mlmap.fit_many(
            negative_binomial, negative_binomial_init(5), data, progress=False
        ).params
        return np.column_stack([params["w"], 1 / params["theta"]])

    def loop():
        return np.array(
            [sm.NegativeBinomial(y, X).fit(disp=False).params for X, y in zip(data["X"], data["y"])]
        )

    def loss(params):
        mean, theta = np.exp(np.einsum("bij,bj->bi", data["X"], params[:, :-1])), 1 / params[:, -1:]
        return -stats.nbinom.logpmf(data["y"], theta, theta / (theta + mean)).sum()

    yield Job(
        "hand-written negative binomial, 3,000 × (160 × 5)",
        ours,
        {"statsmodels loop": loop},
        loss,
        goal=20,
    )
