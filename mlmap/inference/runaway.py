"""Bring back a coordinate that ran on towards its limit until the function was mostly rounding.

A shape that grows without end is the usual case: the difference of two huge log-gammas is noise,
which any solver will climb. The edge is then placed where the gains are still real.
"""

from collections.abc import Callable

import numpy as np

from mlmap.inference.geometry import FADED
from mlmap.inference.pins import as_edge, with_pins
from mlmap.inference.problem import Problem
from mlmap.inference.record import length
from mlmap.inference.verdict import Outcome
from mlmap.objective.base import Array, unit_columns
from mlmap.solvers.local import EPS

_FAR = 5.0  # from its start, past which a coordinate is a suspect
_SUSPECTS, _STRIDES = 4, 32
_SPENT = 1.0  # nats gained by a stride


def short_of_rounding(
    problem: Problem, outcome: Outcome, solve: Callable[[Problem], Outcome]
) -> Outcome:
    """Return `outcome`, or if rounding decided it, an edge from which `solve` fitted the rest."""
    if not problem.likelihood.in_memory:
        return outcome
    x, origin, axes, cause = outcome.x.copy(), problem.layout.start, [], outcome.verdict.cause
    journey = np.fmax(abs(x - origin), 0.0)
    if journey.max(initial=0.0) > _FAR:
        journey *= _doubted(problem, outcome)
    if not journey.max(initial=0.0) > _FAR:
        return outcome
    order = np.lexsort((-journey, ~problem.layout.constrained))
    # Less than this does no harm to an edge, but may be what kept another verdict from being one.
    harmful = (1e-5 if cause == "edge" else 1e-8) + 1e3 * EPS * abs(outcome.value)
    margin = 50 if cause == "converged" else 5  # a false maximum is as deep as the last real gains
    suspects = order[journey[order] > _FAR][:_SUSPECTS]
    strides = unit_columns(len(x), suspects).T * (x - origin) / _STRIDES
    if len(suspects) > 2 and _noise(problem, x, strides.sum(0)) < harmful / 10:
        return outcome
    for i, stride in zip(suspects, strides):
        noise = _noise(problem, x, stride)
        back = _retreat(problem, x, stride, noise, margin) if noise > harmful else 0
        if cause == "exact" and back * abs(stride[i]) < _FAR:  # a true spike is noisy at its tip
            continue
        # Noise that is the same further back comes from another coordinate.
        if back and _noise(problem, x - (back + 6) * stride, stride) < noise / 8:
            x, axes = x - back * stride, [*axes, int(i)]
    if not axes:
        return outcome
    pinned = solve(with_pins(problem, x, axes))
    return outcome if pinned.verdict.failed else as_edge(problem, pinned, axes, "edge")


def is_held(problem: Problem, outcome: Outcome) -> bool:
    """Whether what seemed to run away is pulled back further out, as by a very weak prior."""
    verdict, x = outcome.verdict, outcome.x
    if verdict.loose is None or verdict.cause == "exact":
        return False
    gone = verdict.axes if len(verdict.axes) else np.flatnonzero(verdict.loose.any(1))

    def pulls_back(onward: Array) -> bool:
        if not onward[gone].any():
            return False
        beyond = problem.objective.slope(x + onward)
        pulls = (beyond.gradient * onward)[gone]
        if not (beyond.value < outcome.value + 0.01 and (pulls > 0).mean() > 0.75):
            return False
        # A parabola pulls half as much again at three times the distance, and rounding does not.
        further = (problem.objective.slope(x + 2 * onward).gradient * onward)[gone]
        return bool((abs(further - 1.5 * pulls) < 0.1 * pulls).mean() > 0.75)

    journey = x - problem.layout.start
    return pulls_back(np.bincount(gone, journey[gone], len(x))) or pulls_back(journey)


def _doubted(problem: Problem, outcome: Outcome) -> Array:
    """Return the coordinates along which rounding could have led to this verdict."""
    verdict, doubted = outcome.verdict, np.zeros(len(outcome.x), bool)
    free = np.arange(len(doubted)) if outcome.free is None else outcome.free
    if verdict.cause in ("exact", "converged") and problem.likelihood.keeps_digits:
        return doubted
    if verdict.cause == "exact":
        doubted[free[verdict.axes]] = True
    elif verdict.cause != "converged":
        doubted[:] = True
    elif verdict.root is not None:
        doubted[free] = is_shallow(verdict.root, problem.layout.constrained[free], outcome.peak)
    return doubted


def is_shallow(root: Array, constrained: Array, peak: Array | float = 0.0) -> Array:
    """Return in which coordinates a maximum is so slight that noise could have passed for it.

    A constrained coordinate has no units, and any other is judged beside the `peak` of its scale.
    """
    return FADED * length(root) * np.where(constrained, 1.0, peak) > 1


def _noise(problem: Problem, x: Array, stride: Array) -> float:
    """Return the size of the rounding near `x`: third differences leave little of anything else."""
    values = [problem.value(x + k / 32 * stride) for k in range(6)]
    return float(abs(np.diff(values, 3)).max()) / 4


def _retreat(problem: Problem, x: Array, stride: Array, worst: float, margin: float) -> int:
    """Return how many strides back the gains fade to `margin` times the noise, or 0 if never.

    The noise is at its `worst` at `x`.
    """
    value = problem.value(x - _STRIDES * stride)
    for back in range(_STRIDES - 1, -1, -1):
        here, before = x - back * stride, value
        gain = before - (value := problem.value(here))
        may_be_noise = abs(gain) < min(_SPENT, 4 * margin * worst)
        if may_be_noise and abs(gain) < margin * _noise(problem, here, stride):
            return back + 1
    return 0
