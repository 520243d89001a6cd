"""Limited-memory BFGS, for problems whose gradients are cheap and whose curvature is dear."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import daxpy

from mlmap.objective.base import Array, Objective, Point
from mlmap.objective.workers import serial_blas
from mlmap.solvers.lasso import Lasso
from mlmap.solvers.local import EPS
from mlmap.solvers.progress import Progress

_MEMORY = 6
# Steps in a row that must promise little, or a tenth of the last, as one can do so by chance.
_CALM = 3

# A rough inverse Hessian at one point, as a function of a vector.
type Preconditioner = Callable[[Array], Array]


class Stop(NamedTuple):
    """Where the search ended. `value` includes any L1 term."""

    x: Array
    value: float
    stationary: bool


class _Pair(NamedTuple):
    move: Array
    change: Array  # of the gradient
    bend: float


def limited_memory(
    objective: Objective,
    x: Array,
    metric: Callable[[Array, Array], Array],
    enough: float,
    progress: Progress,
    *,
    lasso: Lasso | None = None,
    max_steps: int = 5000,
    until: Callable[[Array], bool] | None = None,
) -> Stop:
    """Minimise from `x` until the estimated squared Newton decrement is below `enough`.

    ``metric(x, v)`` multiplies a vector by a rough inverse of the Hessian at x. With a
    `lasso`, each step keeps to one orthant, so zeros are exact. A stationary point is a minimum
    if the objective is convex; otherwise only its curvature can show that. The search gives up
    at any point for which `until` is true.
    """
    with np.errstate(all="ignore"), serial_blas():
        point, calm, decrement = objective.slope(x), 0, 0.0
        value = point.value + (lasso.value(x) if lasso else 0.0)
        pairs: deque[_Pair] = deque(maxlen=_MEMORY)
        for _ in range(max_steps if point.finite else 0):
            precondition = partial(metric, point.x)
            if lasso is None:
                slope, step = point.gradient, _direction(point.gradient, pairs, precondition)
            else:
                slope, step = _orthant_direction(lasso, point, pairs, precondition)
            decrement, before = -float(slope @ step), decrement
            calm = calm + 1 if 0 <= decrement < max(enough, before / 10) else 0
            if 0 <= decrement < (enough if calm >= _CALM else 1e-4 * enough):
                if lasso is None and decrement < min(before / 10, 1e-8 * abs(value)):
                    return Stop(point.x + step, value - decrement / 2, True)  # sure without a look
                return Stop(point.x, value, True)
            found = _line_search(objective, lasso, point, value, step, decrement)
            if found is None:
                if not pairs:  # rounding in the value hides any gain this small
                    return Stop(point.x, value, 0 <= decrement < enough + 1e4 * EPS * abs(value))
                pairs.clear()
                continue
            move, change = found[0].x - point.x, found[0].gradient - point.gradient
            pairs.append(_Pair(move, change, move @ change))
            point, value = found
            progress.step(value)
            if until and until(point.x):
                break
    return Stop(point.x, value, False)


def _direction(slope: Array, pairs: Iterable[_Pair], precondition: Preconditioner) -> Array:
    """Return the quasi-Newton step, by the two-loop recursion."""
    curved, step, shares = [pair for pair in pairs if pair.bend > 0], -slope, []
    for move, change, bend in reversed(curved):
        shares.append(move @ step / bend)
        step = daxpy(change, step, a=-shares[-1])  # in place
    step = precondition(step)
    if curved:
        step *= curved[-1].bend / (curved[-1].change @ precondition(curved[-1].change))
    for (move, change, bend), share in zip(curved, reversed(shares)):
        step = daxpy(move, step, a=share - change @ step / bend)
    return step


def _orthant_direction(
    lasso: Lasso, point: Point, pairs: Iterable[_Pair], precondition: Preconditioner
) -> tuple[Array, Array]:
    """Return the least subgradient, and the step among the coordinates that are free to move."""
    free = np.flatnonzero((point.x != lasso.centre) | (abs(point.gradient) > lasso.strength))
    slope, step = np.zeros((2, len(point.x)))
    if not len(free):
        return slope, step
    x, part = point.x[free], lasso.among(free)
    slope[free] = part.least_slope(x, point.gradient[free])

    def restricted(vector: Array) -> Array:
        step[free] = vector
        return precondition(step)[free]

    parts = [(pair.move[free], pair.change[free]) for pair in pairs]
    inner = _direction(slope[free], [_Pair(s, y, float(s @ y)) for s, y in parts], restricted)
    step[free] = np.where((x == part.centre) & (inner * slope[free] > 0), 0.0, inner)
    return slope, step


def _line_search(
    objective: Objective,
    lasso: Lasso | None,
    point: Point,
    value: float,
    step: Array,
    decrement: float,
) -> tuple[Point, float] | None:
    """Return a point along `step` that is lower and, if the objective is smooth, less steep."""
    low, high, share, found = 0.0, np.inf, 1.0, None
    for _ in range(30 if decrement > 0 else 0):
        x = point.x + (step if share == 1 else share * step)
        if lasso is not None:
            crossed = np.flatnonzero((x - lasso.centre) * (point.x - lasso.centre) < 0)
            x[crossed] = np.where(lasso.strength[crossed] > 0, lasso.centre[crossed], x[crossed])
        trial = objective.slope(x)
        reached = trial.value + (lasso.value(x) if lasso else 0.0)
        if trial.finite and reached <= value - 1e-4 * share * decrement + 10 * EPS * abs(value):
            low, found = share, (trial, reached)
            if lasso is not None or high < np.inf or trial.gradient @ step > -0.9 * decrement:
                break
        else:
            high = share
        share = 3 * share if high == np.inf else low + (high - low) / 3
    return None if found is None or np.array_equal(found[0].x, point.x) else found
