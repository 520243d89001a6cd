"""Trust-region Newton by conjugate gradients, for problems too wide for a dense Hessian."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlmap.objective.base import Array, Curvature, Objective, Point
from mlmap.solvers.local import EPS, Solution, filled, is_crawl
from mlmap.solvers.progress import Progress
from mlmap.solvers.trust_region import resized

_MAX_STEPS = 500
_CLOSE = 1e-10
_DOUBTS = 8  # steps too slight for the value to judge, which left the slope as steep
_TRIAL = 5  # products, at least, that show the pace
_DIGITS, _GUIDED = 8, 25  # that a whole fit gains, and the products that a guided one takes


class Step(NamedTuple):
    """The outcome of conjugate gradients, in scaled coordinates."""

    move: Array
    residual: Array
    gain: float
    solved: bool
    length: float  # in the norm of the preconditioner


class Preconditioner:
    """The diagonal at first, and a `Guide`'s inverse once that looks to be worth its cost."""

    def __init__(self) -> None:
        self.solve: Callable[[Array], Array] | None = None
        self.credit = 0.0  # products so far, less those that must follow the last inverse

    def renew(self, curvature: Curvature, scale: Array, products: int, shrunk: float) -> bool:
        """Make the inverse anew if so many `products` have `shrunk` a residual too slowly."""
        guide = curvature.guide
        if guide is None or products < _TRIAL + guide.cost / 5 or self.credit < 0:
            return False
        if _DIGITS * products < (guide.cost + _GUIDED) * -np.log10(shrunk):
            return False
        self.solve = guide.make(scale**2, np.zeros(len(scale)))
        self.credit = -4 * (guide.cost + _GUIDED) if self.solve else -np.inf
        return True

    def __call__(self, residual: Array, scale: Array) -> Array:
        return residual if self.solve is None else scale * self.solve(scale * residual)


def conjugate_gradients(
    curvature: Curvature,
    scale: Array,
    slopes: Array,
    tolerance: float,
    radius: float,
    guide: Preconditioner,
) -> Step:
    """Minimise the scaled quadratic until the residual is `tolerance` or the step `radius`.

    Along negative curvature the step runs to the radius (Steihaug). If that is infinite, the
    direction of negative or no curvature is returned as the residual.
    """
    move, residual, gain = np.zeros_like(slopes), -slopes, 0.0
    direction = guide(residual, scale)
    size = residual @ direction
    moved, along, length = 0.0, 0.0, size  # products of the move and the direction, in that norm
    first = least = residual @ residual
    for products in range(max(200, min(5 * len(slopes), 5000))):
        if (least := min(residual @ residual, least)) <= tolerance**2:
            return Step(move, residual, gain, True, moved**0.5)
        if guide.renew(curvature, scale, products, (least / first) ** 0.5):
            return conjugate_gradients(curvature, scale, slopes, tolerance, radius, guide)
        bent = curvature.times((direction / scale)[:, None])[:, 0] / scale
        bend, guide.credit = direction @ bent, guide.credit + 1
        flat = not bend > 100 * EPS * (direction @ direction)
        if flat and radius == np.inf:
            return Step(move, direction, gain, False, moved**0.5)
        reach = (np.sqrt(along**2 + length * (radius**2 - moved)) - along) / length
        stride = reach if flat else min(size / bend, reach)
        move, residual = move + stride * direction, residual - stride * bent
        gain += stride * (size - stride * bend / 2)
        moved += stride * (2 * along + stride * length)
        if stride == reach:
            break
        guided = guide(residual, scale)
        size, before = residual @ guided, size
        direction = guided + size / before * direction
        along = size / before * (along + stride * length)
        length = size + (size / before) ** 2 * length
    return Step(move, residual, gain, False, moved**0.5)


def newton_cg(
    objective: Objective, point: Point, unit: float, progress: Progress, bold: bool = False
) -> Solution:
    """Minimise from `point`."""
    preconditioner, surprise, doubts = Preconditioner(), np.inf, 0
    peak, radius, first = np.zeros(objective.size), 0.0, 0.0
    for _ in range(_MAX_STEPS):
        curvature = objective.curvature(point.x)
        current = np.sqrt(abs(curvature.diagonal()))
        peak = np.maximum(peak, current)
        scale = filled(np.maximum(current, 1e-3 * peak), point.x)
        slopes = point.gradient / scale
        size = float(np.linalg.norm(slopes))
        first = first or size
        radius = radius or (30 if bold else 1) * max(size, 1.0)
        # Solve loosely far from the optimum and tightly near it, but no further than needed.
        share = min(0.2, (size / (first or 1)) ** 0.5, surprise)
        tolerance = max(share * size, min(1e-7 * unit**0.5, size / 10))
        while True:
            step = conjugate_gradients(curvature, scale, slopes, tolerance, radius, preconditioner)
            x = point.x + step.move / scale
            if not step.gain > 0 or np.array_equal(x, point.x):
                return Solution(point, peak, preconditioner=preconditioner)
            trial = objective.slope(x)
            ratio = (point.value - trial.value) / step.gain if trial.finite else -np.inf
            if step.gain < 1e3 * EPS * max(abs(point.value), unit):  # the value cannot judge this
                if np.linalg.norm(trial.gradient / scale) < 0.9 * size:
                    ratio = 1.0
                elif (doubts := doubts + 1) <= _DOUBTS and trial.finite:
                    ratio = (point.gradient + trial.gradient) @ (point.x - x) / 2 / step.gain
                else:
                    return Solution(point, peak, preconditioner=preconditioner)
            radius = float(resized(radius, step.length, ratio))
            if ratio > 1e-4:
                break
        crawls = is_crawl(point, trial, current)
        # Where the model forecast the slope well, as for a quadratic, it is worth solving well.
        point, surprise = trial, np.linalg.norm(trial.gradient / scale + step.residual) / size
        progress.step(point.value)
        if (step.solved and 2 * step.gain < _CLOSE * unit) or crawls or point.value < -1e150:
            break
    return Solution(point, peak, preconditioner=preconditioner)
