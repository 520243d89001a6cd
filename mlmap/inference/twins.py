"""Problems whose Hessians differ only in the scale of each coordinate, and so share one root.

Least squares with several responses is the usual case.
"""

import numpy as np

from mlmap.inference.problem import Problem
from mlmap.inference.verdict import Outcome, Verdict
from mlmap.objective.base import Array
from mlmap.solvers.local import signs
from mlmap.solvers.strategy import unit_of
from mlmap.solvers.trust_region import CLOSE

_ALIKE = 1e-8  # how nearly a root must fit, and so how nearly right the errors are


def _scales(problem: Problem, x: Array) -> Array:
    return np.sqrt(abs(problem.objective.curvature(x).diagonal()))


def unit_root(problem: Problem, outcome: Outcome) -> Array | None:
    """Return the root of a strict optimum, for its Hessian on a unit diagonal."""
    if outcome.verdict.root is None or outcome.free is not None:
        return None
    return outcome.verdict.root * _scales(problem, outcome.x)[:, None]


def twin_optimum(problem: Problem, shared: Array) -> Outcome | None:
    """Return the optimum with no factoring, if it turns out to have the `shared` `unit_root`."""
    objective, x = problem.objective, problem.start
    with np.errstate(all="ignore"):
        scale, move = _scales(problem, x), signs(len(x))
        root = shared / scale[:, None]
        for _ in range(2):
            point = objective.slope(x)
            x = x - root @ (slopes := point.gradient @ root)
        change = objective.curvature(x).times(root @ move[:, None])[:, 0] @ root
        holds = slopes @ slopes < CLOSE * unit_of(point) and abs(change - move).max() < _ALIKE
    return Outcome(x, point.value, Verdict("converged", root), point, scale) if holds else None
