"""NIST's reference problems, read for the tests."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd

NONLINEAR = """Bennett5 BoxBOD Chwirut1 Chwirut2 DanWood ENSO Eckerle4 Gauss1 Gauss2 Gauss3 Hahn1
Kirby2 Lanczos1 Lanczos2 Lanczos3 MGH09 MGH10 MGH17 Misra1a Misra1b Misra1c Misra1d Nelson Rat42
Rat43 Roszman1 Thurber""".split()  # noqa: SIM905
LINEAR = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius"] + [
    f"Wampler{k}" for k in range(1, 6)
]


def read(folder, name):
    """Return a problem, its columns and its response."""
    case = json.loads((folder / f"{name}.json").read_text())
    data = pd.read_csv(folder / case["data"])
    return case, data.drop(columns="y"), data.eval(case["response"]).to_numpy()


def mean_function(case, xp=jnp):
    names = {name: getattr(xp, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}
    code = compile(case["model"], case["name"], "eval")
    return lambda b, x: eval(code, names, {**x, **{f"b{i + 1}": b[i] for i in range(len(b))}})


def digits(case, found):
    """Return the fewest correct digits, up to the relabellings that give the same curve."""
    found = np.array(found)
    if case["name"].startswith("Lanczos"):
        found = found.reshape(3, 2)[np.argsort(found[1::2])].ravel()
    if case["name"] == "MGH17" and found[3] > found[4]:
        found = found[[0, 2, 1, 4, 3]]
    if case["name"] == "Eckerle4":
        found[:2] *= np.sign(found[1])
    return -np.log10(max(np.nan_to_num(abs(found / case["certified"] - 1), nan=1).max(), 1e-16))
