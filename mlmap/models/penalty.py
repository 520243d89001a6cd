"""One log-concave prior on many weights at once."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from mlmap.objective.base import Objective
from mlmap.objective.data import Dataset
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.program import Program
from mlmap.priors import ElasticNet, Laplace, Normal, Prior
from mlmap.solvers.lasso import Lasso

_KINDS = {kind.__name__: kind for kind in (Normal, Laplace, ElasticNet)}


def checked(prior: Any) -> Prior:
    """Return a proper prior with one setting for all weights: standard normal if None."""
    prior = Normal(scale=1.0) if prior is None else prior
    if type(prior) not in _KINDS.values():
        raise TypeError(
            f"prior is {prior!r}, expected Normal, Laplace or ElasticNet from mlmap.priors."
        )
    settings = as_data(prior)[1].values()
    if not all(isinstance(value, float) for value in settings) or prior._flat():
        raise ValueError(
            f"prior is {prior!r}, but needs one finite number for each setting, such as "
            "Normal(scale=1.0). With a flat prior, the weights of rare features run to infinity."
        )
    return prior


def as_data(prior: Prior) -> tuple[str, dict[str, Any]]:
    """Return a prior in a form that can be saved."""
    return type(prior).__name__, {field.name: getattr(prior, field.name) for field in fields(prior)}


def from_data(data: tuple[str, dict[str, Any]]) -> Prior:
    """Invert `as_data`."""
    return _KINDS[data[0]](**data[1])


def centred(prior: Any) -> tuple[Prior, float]:
    """Return the prior moved to zero, and where it was."""
    return (prior, 0.0) if isinstance(prior, ElasticNet) else (replace(prior, loc=0.0), prior.loc)


def precision(prior: Any) -> float:
    """Return roughly the reciprocal of the prior's variance."""
    return prior.l2 + prior.l1**2 if isinstance(prior, ElasticNet) else prior.scale**-2


def terms(prior: Prior, size: int) -> tuple[Objective, Lasso | None]:
    """Return the smooth part of the penalty on `size` weights, less its constant, and the rest."""
    settings, (strength, centre) = prior._settings(), prior._sharp()

    def smooth(x: Any, settings: Any) -> Any:
        return (prior._smooth(x, *settings) - prior._smooth(0.0, *settings)).sum()

    data = Dataset(tuple(np.array(setting) for setting in settings))
    lasso = Lasso(np.full(size, strength), np.full(size, centre)) if strength else None
    return FunctionLikelihood(Program(smooth, size, data, "prior")), lasso
