"""Maximum-likelihood and MAP estimation for any likelihood, with a verdict on every fit."""

from mlmap import priors
from mlmap.errors import FitError, FitWarning
from mlmap.families.family import Family
from mlmap.families.registry import zero_inflated
from mlmap.fitting import fit
from mlmap.inference.comparison import compare, lr_test
from mlmap.inference.result import Fit
from mlmap.loading import load
from mlmap.objective.constraints import covariance, fixed, interval, ordered, positive, simplex
from mlmap.regression.curves import fit_curve
from mlmap.regression.interface import regress
from mlmap.regression.paths import Path, path
from mlmap.regression.result import RegressionFit
from mlmap.solvers.stochastic import sgd

__version__ = "0.1.0"

__all__ = [
    "Family",
    "Fit",
    "FitError",
    "FitWarning",
    "Path",
    "RegressionFit",
    "compare",
    "covariance",
    "fit",
    "fit_curve",
    "fixed",
    "interval",
    "load",
    "lr_test",
    "ordered",
    "path",
    "positive",
    "priors",
    "regress",
    "sgd",
    "simplex",
    "zero_inflated",
]
