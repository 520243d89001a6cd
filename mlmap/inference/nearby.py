"""Optima of problems that lie so close to a solved one that they need no verdict of their own."""

import numpy as np

from mlmap.inference.problem import Problem
from mlmap.inference.verdict import Outcome
from mlmap.objective.base import Array, Point
from mlmap.objective.roots import WEAK, pivoted_roots, whiten
from mlmap.solvers.conjugate import newton_cg
from mlmap.solvers.local import filled, scales
from mlmap.solvers.progress import Progress
from mlmap.solvers.proximal import first_point, proximal_newton
from mlmap.solvers.quasi_newton import quasi_newton
from mlmap.solvers.strategy import WIDE, unit_of

_UNSEEN = 1e3  # a unit that leaves 1e-4 standard errors, which no held-out score can see
_FEW_STEPS = 20


def nearby_optimum(problem: Problem, near: Outcome) -> Point | None:
    """Return the optimum of a slight variation on a solved problem, if it is plainly regular.

    Beside a strict optimum, a search that converges at the usual pace needs no further verdict.
    """
    if not near.is_regular:
        return None
    with np.errstate(all="ignore"):
        point = problem.objective.expand(problem.start)
        whitener = whiten(point.hessian) if point.finite else None
        return None if whitener is None else _nearby(problem, point, whitener)[1]


def nearby_ridge(problem: Problem, near: Outcome) -> tuple[Array, Array, Array] | None:
    """Return the same for a regression that has lost the rows of some levels.

    That is an optimum, the directions that are still determined, and those that are now flat.
    """
    if not (near.is_regular and problem.nearly_convex):
        return None
    with np.errstate(all="ignore"):
        if not (point := problem.objective.expand(problem.start)).finite:
            return None
        scale = filled(scales(point.hessian), point.x)
        parts = pivoted_roots(point.hessian / scale / scale[:, None], WEAK)
        root, null = (part / scale[:, None] for part in parts)
        if not (root.size and null.size):
            return None
        last, found = _nearby(problem, point, root)
        flat = abs(np.array([point.gradient, last.gradient]) @ null).max() < WEAK
    return (found.x, root, null / WEAK) if found and flat else None


def _nearby(problem: Problem, point: Point, whitener: Array) -> tuple[Point, Point | None]:
    return quasi_newton(problem.objective, point, whitener, 1e-12, Progress(False), 12)


def next_on_path(problem: Problem, last: Outcome) -> Outcome | None:
    """Return the `last` outcome moved to the optimum under a weaker prior, if that is a few steps.

    Its verdict is not renewed, so with a lasso the optimum need not be the only one.
    """
    lasso, objective, steps = problem.lasso, problem.objective, Progress(False)
    if lasso is None and len(last.x) <= WIDE:
        found = nearby_optimum(problem, last)
        return found and last._replace(x=found.x, value=found.value)
    if last.kinked or last.verdict.status != "converged":
        return None
    with np.errstate(all="ignore"):
        unit = _UNSEEN * unit_of(last.witness)
        if lasso is None:
            point = newton_cg(objective, objective.slope(problem.start), unit, steps, True).point
            optimal, value = point.finite, point.value
        else:
            point = first_point(objective, last.x) if problem.priors else last.witness
            point, optimal, _ = proximal_newton(objective, lasso, point, unit, steps)
            value = point.value + lasso.value(point.x)
    moved = last._replace(x=point.x, value=value, witness=point)
    return moved if optimal and steps.count <= _FEW_STEPS else None
