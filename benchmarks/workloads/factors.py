"""Claim counts on five factors, some of whose levels are rare."""

import numpy as np
import pandas as pd
from glum import GeneralizedLinearRegressor

import mlmap
from benchmarks.data import joined
from benchmarks.harness import Job, ladder

LEVELS = {"a": 150, "b": 80, "c": 45, "d": 20, "e": 5}


def jobs():
    random, n = np.random.default_rng(0), 700_000
    codes = {}
    for name, count in LEVELS.items():
        shares = 1 / np.arange(2, count + 2)
        codes[name] = random.choice(count, n, p=shares / shares.sum())
    signal = sum(random.normal(0, 0.3, LEVELS[name])[codes[name]] for name in LEVELS)
    y = random.poisson(np.exp(signal - 1))
    factors = pd.DataFrame({name: pd.Categorical(column) for name, column in codes.items()})
    data = factors.assign(y=y)

    def loss(coef):
        effects = np.split(coef[1:], np.cumsum([count - 1 for count in LEVELS.values()])[:-1])
        line = coef[0] + sum(np.append(0, e)[c] for e, c in zip(effects, codes.values()))
        return float((np.exp(line) - y * line).sum())

    def by_glum(tol):
        model = GeneralizedLinearRegressor(
            family="poisson", alpha=0, drop_first=True, gradient_tol=tol
        )
        return joined(model.fit(factors, y))

    yield Job(
        "Poisson from a formula, 700,000 rows, 300 levels",
        lambda: mlmap.regress("y ~ a + b + c + d + e", data, family="poisson").coef.to_numpy(),
        {"glum": ladder(by_glum)},
        loss,
        goal=2,
    )
