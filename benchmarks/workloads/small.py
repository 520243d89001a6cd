"""Small jobs, where overhead is everything."""

import compileall
import subprocess
import sys

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import mlmap
from benchmarks.data import events
from benchmarks.harness import Job

FORMULA = "y ~ x + z + g"
SCRIPT = """
import numpy as np, pandas as pd
random = np.random.default_rng(0)
data = pd.DataFrame({"x": random.normal(size=200), "g": random.choice(list("abc"), 200)})
data["y"] = (data.x > random.logistic(size=200)) * 1
"""


def table(n):
    random = np.random.default_rng(n)
    data = pd.DataFrame(
        {
            "x": random.normal(50, 10, n),
            "z": random.normal(size=n),
            "g": random.choice(list("abcd"), n),
        }
    )
    return data.assign(y=events((data.x - 50) / 20 + data.z / 2))


def script(ending):
    return lambda: subprocess.run(
        [sys.executable, "-c", SCRIPT + ending], check=True, capture_output=True
    )


def jobs():
    tables = [table(n) for n in np.linspace(300, 3000, 30).astype(int)]

    def ours():
        fits = [mlmap.regress(FORMULA, data, family="bernoulli") for data in tables]
        return [(fit.log_likelihood, fit.stderr()) for fit in fits]

    def theirs():
        fits = [smf.logit(FORMULA, data).fit(disp=False) for data in tables]
        return [(fit.llf, fit.bse) for fit in fits]

    name = "30 logistic fits by formula, with errors, 300 to 3,000 rows"
    yield Job(
        name, ours, {"statsmodels": theirs}, lambda fits: -sum(value for value, _ in fits), goal=2
    )
    compileall.compile_dir(mlmap.__path__[0], quiet=1)  # as pip has done for the peer
    yield Job(
        "a whole script in a new process, 200 rows",
        script("import mlmap; print(mlmap.regress('y ~ x + g', data, 'bernoulli').summary())"),
        {
            "statsmodels": script(
                "import statsmodels.formula.api as s; print(s.logit('y ~ x + g', "
                "data).fit().summary())"
            )
        },
        goal=0.67,
    )
