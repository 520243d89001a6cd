"""How often 95% intervals hold the truth, over simulated data sets of 200 rows."""

import jax.numpy as jnp
import numpy as np

import mlmap

RUNS, N, SLOPE, SHAPE = 1000, 200, 0.5, 3.0


def covers(limits, truth):
    return limits["lower"].iloc[0] <= truth <= limits["upper"].iloc[0]


def one(seed):
    random = np.random.default_rng(seed)
    x, firm = random.normal(size=N), np.arange(N) // 4
    fit = mlmap.regress(x, random.gamma(SHAPE, np.exp(SLOPE * x) / SHAPE), "gamma")
    uneven = mlmap.regress(x, SLOPE * x + x * random.normal(size=N))
    shared = mlmap.regress(
        x[firm], SLOPE * x[firm] + random.normal(size=N)[firm] + random.normal(size=N)
    )
    future = random.gamma(SHAPE, np.exp(SLOPE) / SHAPE)
    return {
        "Wald, a gamma slope": covers(fit.conf_int(names="x0"), SLOPE),
        "Wald, expected information": covers(fit.conf_int(names="x0", kind="expected"), SLOPE),
        "Wald, the gamma shape": covers(fit.conf_int(names="shape"), SHAPE),
        "profile, the gamma shape": covers(fit.conf_int(names="shape", method="profile"), SHAPE),
        "bootstrap, 199 draws, the slope": covers(
            fit.conf_int(names="x0", method="bootstrap", draws=199, seed=seed), SLOPE
        ),
        "delta method, exp(slope)": covers(
            fit.derive(lambda p: jnp.exp(p["coef"][1])), np.exp(SLOPE)
        ),
        "confidence band": covers(fit.predict([1.0], "confidence"), np.exp(SLOPE)),
        "prediction interval": covers(fit.predict([1.0], "prediction"), future),
        **{
            f"{kind}, unequal variances": covers(uneven.conf_int(names="x0", kind=kind), SLOPE)
            for kind in ("HC0", "HC1", "HC2", "HC3")
        },
        "50 clusters": covers(shared.conf_int(names="x0", cluster=firm), SLOPE),
    }


def report():
    runs = [one(seed) for seed in range(RUNS)]
    print(
        f"| interval | coverage in {RUNS:,} runs (±{1.96 * np.sqrt(0.95 * 0.05 / RUNS):.1%}) "
        "|\n|---|---|"
    )
    for method in runs[0]:
        print(f"| {method} | {np.mean([run[method] for run in runs]):.1%} |")
