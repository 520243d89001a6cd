"""Approach an optimum with few exact Hessians, by updating each from the slopes that follow it."""

import numpy as np

from mlmap.objective.base import Array, Curvature, Objective, Point
from mlmap.objective.roots import scaled_cholesky
from mlmap.solvers.local import Manner, filled, scales
from mlmap.solvers.progress import Progress
from mlmap.solvers.trust_region import trust_region


def approach(
    objective: Objective,
    point: Point,
    unit: float,
    progress: Progress,
    manner: Manner,
    enough: float,
) -> Point:
    """Return a point that looks to be within `enough` of a minimum, with its exact Hessian.

    The trust region keeps steps as short as the `manner` asks, so the start need not be convex.
    """
    updated = _Updated(objective, point)
    found = trust_region(updated, point, unit, progress, manner, enough).point
    exact = found if found is updated.exact else objective.expand(found.x)
    return exact if exact.finite else point


class _Updated(Objective):
    """An objective whose Hessian at each new point is the last one's BFGS update."""

    costly_curvature = True  # so a step is judged by its slope, and expanded only once it is taken

    def __init__(self, objective: Objective, point: Point) -> None:
        self.objective, self.size = objective, objective.size
        self.exact = self.last = self.tried = point
        self.age = 0

    def slope(self, x: Array) -> Point:
        self.tried = self.objective.slope(x)
        return self.tried

    def curvature(self, x: Array) -> Curvature:
        return self.objective.curvature(x)

    def expand(self, x: Array) -> Point:
        point = self.tried if self.tried.x is x else self.slope(x)
        step, change = x - self.last.x, point.gradient - self.last.gradient
        if not point.finite:
            return point
        found, expected = change @ step, step @ self.last.hessian @ step
        # An update of a model that is far off leads to a poorer optimum more often. And once the
        # slopes have cost as much as an exact Hessian, that is the better buy.
        if 0 < expected / 4 < found < 4 * expected and self.age < 0.6 * self.size:
            hessian = self.last.hessian if self.age else _positive(self.last)
            bent = hessian @ step
            hessian = hessian - np.outer(bent, bent / (bent @ step))
            point = point._replace(hessian=hessian + np.outer(change, change / found))
            if point.finite:
                self.last, self.age = point, self.age + 1
                return point
        self.exact = self.objective.expand(x)
        if self.exact.finite:
            self.last, self.age = self.exact, 0
        return self.exact


def _positive(point: Point) -> Array:
    """Return the point's Hessian with its negative curvatures made positive."""
    if scaled_cholesky(point.hessian, 0.0):
        return point.hessian
    scale = filled(scales(point.hessian), point.x)
    values, vectors = np.linalg.eigh(point.hessian / scale / scale[:, None])
    vectors *= scale[:, None]
    return vectors * abs(values) @ vectors.T
