"""Thousands of small negative binomial regressions, written by hand."""

import warnings
from dataclasses import replace

import numpy as np
import statsmodels.api as sm
from scipy import stats

import mlmap
from benchmarks.data import count_sets, negative_binomial, negative_binomial_init
from benchmarks.harness import Job


def job(name, data, goal=None):
    def ours():
        with warnings.catch_warnings(action="ignore", category=mlmap.FitWarning):
            init = negative_binomial_init(5)
            params = mlmap.fit_many(negative_binomial, init, data, progress=False).params
        return np.column_stack([params["w"], 1 / params["theta"]])

    def loop():
        return np.array(
            [sm.NegativeBinomial(y, X).fit(disp=False).params for X, y in zip(data["X"], data["y"])]
        )

    def loss(params):
        mean, theta = np.exp(np.einsum("bij,bj->bi", data["X"], params[:, :-1])), 1 / params[:, -1:]
        return -stats.nbinom.logpmf(data["y"], theta, theta / (theta + mean)).sum()

    return Job(name, ours, {"statsmodels loop": loop}, loss, goal)


def jobs():
    data = count_sets(3000, 160, 5)
    yield job("hand-written negative binomial, 3,000 × (160 × 5)", data, 20)
    data["y"][::30] = np.random.default_rng(1).binomial(14, 0.5, (100, 160))
    # The peer stops short of an infinite theta, so no loss is compared.
    yield replace(job("the same, with theta infinite in 100 of them", data), loss=None)
