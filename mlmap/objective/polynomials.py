"""Objectives of the first or second degree, which need no differentiating."""

import numpy as np

from mlmap.objective.base import Array, Curvature, Objective, Point


class Line(Objective):
    """The linear function ``weights @ x + constant``."""

    def __init__(self, weights: Array, constant: float) -> None:
        self.weights, self.constant, self.size = weights, constant, len(weights)

    def slope(self, x: Array) -> Point:
        return Point(x, float(self.weights @ x + self.constant), self.weights)

    def expand(self, x: Array) -> Point:
        return self.slope(x)._replace(hessian=np.zeros((self.size, self.size)))

    def curvature(self, x: Array) -> Curvature:
        return Curvature.none(self.size)


class Quadratic(Objective):
    """The quadratic that has the value, the gradient and the Hessian of `point`."""

    def __init__(self, point: Point) -> None:
        self.point, self.size = point, len(point.x)

    def slope(self, x: Array) -> Point:
        centre, value, gradient, hessian = self.point
        change = hessian @ (x - centre)
        return Point(x, float(value + (gradient + change / 2) @ (x - centre)), gradient + change)

    def expand(self, x: Array) -> Point:
        return self.slope(x)._replace(hessian=self.point.hessian)

    def curvature(self, x: Array) -> Curvature:
        hessian = self.point.hessian
        return Curvature(hessian.dot, hessian.diagonal, lambda index: hessian[np.ix_(index, index)])


class Parabolas(Objective):
    """The sum ``Σ bends · (x - centre)² / 2 + least``."""

    def __init__(self, bends: Array, centre: Array, least: float = 0.0) -> None:
        self.bends, self.centre, self.least, self.size = bends, centre, least, len(bends)

    def slope(self, x: Array) -> Point:
        gradient = self.bends * (x - self.centre)
        return Point(x, float(gradient @ (x - self.centre)) / 2 + self.least, gradient)

    def expand(self, x: Array) -> Point:
        return self.slope(x)._replace(hessian=np.diag(self.bends))

    def curvature(self, x: Array) -> Curvature:
        bends = self.bends
        return Curvature(lambda v: bends[:, None] * v, bends.copy, lambda at: np.diag(bends[at]))
