"""Trust-region Newton by conjugate gradients, for problems too wide for a dense Hessian."""

from typing import NamedTuple

import numpy as np

from mlmap.objective.base import Array, Curvature, Objective, Point
from mlmap.solvers.local import EPS, Solution, filled
from mlmap.solvers.progress import Progress
from mlmap.solvers.trust_region import resized

_MAX_STEPS = 500
_CLOSE = 1e-10


class Step(NamedTuple):
    """The outcome of conjugate gradients, in scaled coordinates."""

    move: Array
    residual: Array
    gain: float
    solved: bool


def conjugate_gradients(
    curvature: Curvature, scale: Array, slopes: Array, tolerance: float, radius: float = np.inf
) -> Step:
    """Minimise the scaled quadratic until the residual is `tolerance` or the step `radius`.

    Along negative curvature the step runs to the radius (Steihaug). With no radius, the
    direction of negative or no curvature is returned as the residual.
    """
    move, residual, gain = np.zeros_like(slopes), -slopes, 0.0
    direction, size = residual, residual @ residual
    for _ in range(max(200, min(5 * len(slopes), 5000))):
        if size <= tolerance**2:
            return Step(move, residual, gain, True)
        bent = curvature.times((direction / scale)[:, None])[:, 0] / scale
        bend, length = direction @ bent, direction @ direction
        flat = not bend > 100 * EPS * length
        if flat and radius == np.inf:
            return Step(move, direction, gain, False)
        along = move @ direction
        reach = (np.sqrt(along**2 + length * (radius**2 - move @ move)) - along) / length
        stride = reach if flat else min(size / bend, reach)
        move, residual = move + stride * direction, residual - stride * bent
        gain += stride * (size - stride * bend / 2)
        if stride == reach:
            break
        size, before = residual @ residual, size
        direction = residual + size / before * direction
    return Step(move, residual, gain, False)


def newton_cg(
    objective: Objective, point: Point, unit: float, progress: Progress, bold: bool = False
) -> Solution:
    """Minimise from `point`, with the Hessian's diagonal as the preconditioner."""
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
        tolerance = max(
            min(0.2, (size / (first or 1)) ** 0.5) * size, min(1e-7 * unit**0.5, size / 10)
        )
        while True:
            step = conjugate_gradients(curvature, scale, slopes, tolerance, radius)
            x = point.x + step.move / scale
            if not step.gain > 0 or np.array_equal(x, point.x):
                return Solution(point, peak)
            trial = objective.slope(x)
            ratio = (point.value - trial.value) / step.gain if trial.finite else -np.inf
            if step.gain < 1e3 * EPS * max(abs(point.value), unit):  # the value cannot judge this
                if not np.linalg.norm(trial.gradient / scale) < 0.9 * size:
                    return Solution(point, peak)
                ratio = 1.0
            radius = float(resized(radius, np.linalg.norm(step.move), ratio))
            if ratio > 1e-4:
                break
        point = trial
        progress.step(point.value)
        if (step.solved and 2 * step.gain < _CLOSE * unit) or point.value < -1e150:
            break
    return Solution(point, peak)
