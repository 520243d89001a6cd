"""Shortcuts along an exponential tail, where an objective levels off towards a limit at infinity.

There each of Newton's steps is like the last, and leaves the same share of the gain. That gain is
the squared decrement itself, so every value can be forecast, and one that is rounding can be told.
"""

import math
from typing import NamedTuple

import numpy as np

from mlmap.objective.base import Array, Objective, Point
from mlmap.objective.roots import whiten
from mlmap.solvers.local import EPS, filled, live, scales, spectrum

_BEGUN = 1e-2  # nats still to gain, at most
_SHORTEST = 4  # steps, which cost no more than a leap and its test


class Tail(NamedTuple):
    """Newton's step, the share of the squared decrement that it leaves, and that decrement now."""

    step: Array
    share: float
    decrement: float
    scale: Array

    @classmethod
    def of(
        cls, path: list[Point], scale: Array, decrement: float, before: float, unit: float
    ) -> Tail | None:
        """Return the tail that the last three points of a search are on, if they are on one."""
        if not (decrement < _BEGUN * unit and 0.3 < decrement / before < 0.45):
            return None
        first, second = np.diff([point.x for point in path], axis=0)
        alike = np.linalg.norm((second - first) * scale) < 0.02 * np.linalg.norm(second * scale)
        return cls(second, decrement / before, decrement, scale) if alike else None

    def leap(
        self, objective: Objective, point: Point, goal: float
    ) -> tuple[Point, Point, float] | None:
        """Go on from `point` until the squared decrement is `goal`, or less far if the tail ends.

        Returns the landing, the end of Newton's step from there, and that step's decrement.
        """
        steps = math.log(goal / self.decrement) / math.log(self.share)
        while steps > _SHORTEST:
            if landing := self._landing(objective, point, steps):
                return landing
            steps /= 2
        return None

    def _landing(
        self, objective: Objective, point: Point, steps: float
    ) -> tuple[Point, Point, float] | None:
        far = objective.expand(point.x + steps * self.step)
        if not (far.finite and far.value < point.value):
            return None
        step = _newton_step(objective, far)
        usual, off = abs(self.step * self.scale), abs((step - self.step) * self.scale)
        decrement, forecast = -float(far.gradient @ step), self.decrement * self.share**steps
        if not ((off < 0.2 * usual + 0.02 * usual.max()).all() and decrement < 100 * forecast):
            return None
        after = objective.expand(far.x + step)
        miss = abs(far.value - after.value - (1 - self.share) * decrement)
        sound = after.finite and miss < decrement / 4 + 100 * EPS * abs(far.value)
        return (far, after, decrement) if sound else None


def _newton_step(objective: Objective, point: Point) -> Array:
    if (root := whiten(point.hessian)) is not None:
        return root @ -(point.gradient @ root)
    scale = filled(scales(point.hessian), point.x)
    values, directions, slopes = live(spectrum(objective, point, scale), point, scale)
    return directions @ (-slopes / abs(values))


def spent(objective: Objective, point: Point, unit: float, goal: float) -> Point | None:
    """Return a multiple of the point at which its small loss is about `goal`, if there is one.

    Where every row is separated, each one's loss falls to the power of that multiple.
    """
    x = point.x * max(math.log(goal) / math.log(max(point.value / unit, goal)), 1.2)
    if not 0 <= objective.slope(x).value <= min(1e3 * goal * unit, point.value):
        return None
    far = objective.expand(x)
    return far if far.finite else None
