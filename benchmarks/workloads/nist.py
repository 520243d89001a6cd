"""Correct digits on NIST's 54 nonlinear runs, each tool at its default settings."""

import warnings
from pathlib import Path

import numpy as np
from iminuit import Minuit
from scipy.optimize import curve_fit

import mlmap
from tests import nist

FOLDER = Path(__file__).parents[3] / "shared" / "reference" / "nist"


def by_mlmap(case, start, x, y):
    fit = mlmap.fit_curve(
        nist.mean_function(case), start, x, y, on_failure="return", progress=False
    )
    return fit.params["coef"], fit.converged


def by_scipy(case, start, x, y):
    mean = nist.mean_function(case, np)
    try:
        return curve_fit(lambda _, *b: mean(b, x), np.arange(len(y)), y, start)[0], True
    except RuntimeError:
        return start, False


def by_iminuit(case, start, x, y):
    mean = nist.mean_function(case, np)
    minuit = Minuit(lambda b: ((y - mean(b, x)) ** 2).sum(), start).migrad()
    return minuit.values, minuit.valid


def report():
    if not FOLDER.is_dir():
        return print("NIST's problems are not in ../shared/reference/nist.")
    print(
        "| tool | runs with 6 digits | success claimed with under 4 | fewest digits | median "
        "digits |\n|---|---|---|---|---|"
    )
    for tool, solve in (
        ("mlmap fit_curve", by_mlmap),
        ("SciPy curve_fit", by_scipy),
        ("iminuit", by_iminuit),
    ):
        results = []
        for name in nist.NONLINEAR:
            case, x, y = nist.read(FOLDER, name)
            for start in (case["start1"], case["start2"]):
                with warnings.catch_warnings(action="ignore"):
                    found, claimed = solve(
                        case, np.array(start, float), {k: v.to_numpy() for k, v in x.items()}, y
                    )
                results.append((max(nist.digits(case, found), 0), claimed))
        digits, claimed = np.array(results).T
        print(
            f"| {tool} | {(digits >= 6).sum()} of {len(digits)} | {claimed[digits < 4].sum():.0f} "
            f"| {digits.min():.1f} | {np.median(digits):.1f} |"
        )
