"""Hold coordinates on their way to a limit while the rest are fitted, and report them as gone."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import null_space

from mlmap.inference.problem import Problem
from mlmap.inference.verdict import Outcome
from mlmap.objective.base import Array, unit_columns
from mlmap.objective.polynomials import Parabolas

_STIFFNESS = 1e18  # enough that a pinned coordinate keeps its last digit


def with_pins(problem: Problem, x: Array, axes: Any) -> Problem:
    """Return the problem from `x`, with the `axes` held in a way that any solver obeys."""
    pins = Parabolas(_STIFFNESS * np.isin(np.arange(len(x)), axes), x)
    return replace(problem, start=x, warm=True, priors=[*problem.priors, pins])


def as_edge(problem: Problem, pinned: Outcome, axes: Any, cause: str) -> Outcome:
    """Return the outcome of a pinned problem as the problem's own, with an edge at the `axes`."""
    free = np.arange(len(pinned.x)) if pinned.free is None else pinned.free
    inner, places = pinned.verdict, np.flatnonzero(np.isin(free, axes))
    root = None if inner.root is None else inner.root @ null_space(inner.root[places])
    verdict = inner.with_edge(cause, root, unit_columns(len(free), places), places)
    peak = np.where(np.isin(free, axes), 1.0, pinned.peak)
    return pinned._replace(verdict=verdict, witness=problem.objective.slope(pinned.x), peak=peak)
