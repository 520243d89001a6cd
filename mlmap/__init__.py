"""Maximum-likelihood and MAP estimation for any likelihood, with a verdict on every fit."""

import importlib
from typing import Any

from mlmap import priors
from mlmap.errors import FitError, FitWarning
from mlmap.families.family import Family
from mlmap.families.registry import zero_inflated
from mlmap.fitting import fit
from mlmap.inference.batch import Batch
from mlmap.inference.comparison import compare, lr_test
from mlmap.inference.result import Fit
from mlmap.loading import load
from mlmap.many.interface import fit_many
from mlmap.objective.constraints import covariance, fixed, interval, ordered, positive, simplex
from mlmap.objective.streams import stream
from mlmap.regression.batches import RegressionBatch
from mlmap.regression.curves import fit_curve
from mlmap.regression.interface import regress
from mlmap.regression.paths import Path, path
from mlmap.regression.result import RegressionFit
from mlmap.solvers.stochastic import sgd

__version__ = "0.1.13"

__all__ = [
    "Batch",
    "Family",
    "Fit",
    "FitError",
    "FitWarning",
    "Path",
    "RegressionBatch",
    "RegressionFit",
    "compare",
    "covariance",
    "fit",
    "fit_curve",
    "fit_many",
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
    "stream",
    "zero_inflated",
]


def __getattr__(name: str) -> Any:
    # These are imported on first use: two of them need extras, and most programs need none.
    if name in ("models", "plot", "sklearn"):
        return importlib.import_module(f"mlmap.{name}")
    raise AttributeError(f"module 'mlmap' has no attribute {name!r}")
