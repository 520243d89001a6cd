"""An L1 term, and the smooth problem that it leaves among the coordinates that are not zero."""

from typing import NamedTuple

import numpy as np

from mlmap.objective.base import Array, Objective, Point, Sum
from mlmap.objective.polynomials import Line


class Lasso(NamedTuple):
    """The term ``Σ strength · |x - centre| + constant``."""

    strength: Array
    centre: Array
    constant: float = 0.0

    def value(self, x: Array) -> float:
        return float(self.strength @ abs(x - self.centre)) + self.constant

    def among(self, index: Array) -> Lasso:
        return Lasso(self.strength[index], self.centre[index], self.constant)

    def free(self, x: Array) -> Array:
        """Return which coordinates are not held at zero."""
        return (x != self.centre) | (self.strength == 0)

    def tilt(self, x: Array) -> Array:
        """Return the term's slope, which is taken as 0 at a zero."""
        return self.strength * np.sign(x - self.centre)

    def pulls(self, point: Point) -> Array:
        """Return the slope of each zero, as a share of what would move it, and 0 for the rest."""
        return abs(point.gradient) / np.where(self.free(point.x), np.inf, self.strength)

    def least_slope(self, x: Array, gradient: Array) -> Array:
        """Return the least subgradient of the whole objective, given that of its smooth part."""
        held = self.strength * (x == self.centre)
        return gradient + self.tilt(x) - np.clip(gradient, -held, held)

    def holds_zeros(self, point: Point) -> bool:
        """Whether no zero is pulled away, by more than rounding can leave."""
        return bool(self.pulls(point).max() < 1 + 1e-6)

    def active(self, objective: Objective, x: Array) -> tuple[Array, Objective]:
        """Return the coordinates that are not zero at `x`, and the smooth problem in them."""
        free = np.flatnonzero(self.free(x))
        tilt = self.tilt(x)[free]
        return free, Sum(objective.restricted(x, free), Line(tilt, float(-tilt @ x[free])))
