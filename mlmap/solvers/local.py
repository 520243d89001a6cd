"""The quadratic model of an objective around one point, and whether to believe it.

Lengths here are in standard errors, so nothing depends on the units of a parameter.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from mlmap.objective.base import Array, Curvature, Objective, Point, placed
from mlmap.objective.roots import WEAK

EPS = float(np.finfo(float).eps)
# Scaled eigenvalues below DEAD are zero: measured again, a null one comes out near EPS squared.
DEAD = 1e-23
# A slope that misses the quadratic model's by this share shows that the model does not hold.
MISMATCH = 0.3
_SHORTEST, _LONGEST = 5e-6, 0.5  # probes of that model

type Spectrum = tuple[Array, Array]


class Manner(Enum):
    """How a search sets out. Where there are several optima, each may reach a different one."""

    CAUTIOUS = "short first steps, which follow negative curvature"
    WARY = "short first steps, which distrust negative curvature until the slope is gone"
    BOLD = "as wary, but the full Newton step first, which suits a nearly convex objective"


class Solution(NamedTuple):
    """Where a solver stopped."""

    point: Point
    peak: Array  # the largest `scales` met on the way
    # Set by a solver that has itself shown the point to be a strict minimum: the last point
    # that it evaluated in full.
    witness: Point | None = None
    collapsed: bool = False  # whether only the rounding of kinks keeps the value from falling on
    passed: Sequence[Point] = ()  # the last few points on the way
    preconditioner: Any = None  # of a matrix-free search, which the verdict can use again


def scales(hessian: Array) -> Array:
    """Return the reciprocal of each coordinate's standard error with the others held."""
    return np.sqrt(abs(hessian.diagonal()))


def blur(point: Point, scale: Array | None = None) -> float:
    """Return the spacing of floating-point numbers at the point, in standard errors.

    Those are the reciprocals of `scale`, by default the `scales` of the point's own Hessian.
    """
    scale = scales(point.hessian) if scale is None else scale
    return float(np.linalg.norm(scale * np.spacing(point.x)))


def is_crawl(last: Point, point: Point, scale: Array | None = None) -> bool:
    """Whether a step down a spike gained only rounding, as floating point cannot resolve it."""
    return last.value - point.value < 1e-3 * abs(point.value) and blur(point, scale) > 1


def filled(scale: Any, x: Any, xp: Any = np) -> Any:
    """Give a coordinate that shows no curvature the scale of its own value."""
    if xp is np and scale.min(initial=1.0) > 0:
        return scale
    return xp.where(scale > 0, scale, 1 / xp.maximum(abs(x), 1.0))


def spectrum(
    objective: Objective, point: Point, scale: Array, among: Array | None = None
) -> Spectrum:
    """Return the scaled Hessian's eigenvalues, and its eigenvectors as unscaled directions.

    `among` restricts the Hessian to some coordinates.
    """
    among = np.arange(len(scale)) if among is None else among
    values, vectors = np.linalg.eigh(scaled_hessian(point, scale, among))
    directions = placed(vectors, among, len(scale)) / scale[:, None]
    weak = np.flatnonzero(abs(values) < WEAK * abs(values).max(initial=0.0))
    if len(weak):
        measure(objective.curvature(point.x), (values, directions), weak)
    return values, directions


def scaled_hessian(point: Point, scale: Array, among: Array) -> Array:
    """Return the Hessian of the coordinates `among`, each measured in units of 1 / `scale`."""
    hessian = point.hessian if len(among) == len(scale) else point.hessian[np.ix_(among, among)]
    # The clip is for a diagonal that has all but underflowed beside entries that have not.
    return np.clip(hessian / scale[among] / scale[among, None], -1e100, 1e100)


def measure(curvature: Curvature, whole: Spectrum, weak: Array) -> None:
    """Measure the `weak` part of a spectrum again, in place.

    Forming a Hessian squares the condition of a problem. Differentiating again along the weak
    directions recovers what that lost, as QR does for least squares.
    """
    values, directions = whole
    while len(weak):
        basis = directions[:, weak]
        block = basis.T @ curvature.times(basis)
        if not np.isfinite(block).all():
            break
        values[weak], rotation = np.linalg.eigh((block + block.T) / 2)
        directions[:, weak] = basis @ rotation
        largest = abs(values[weak]).max()
        weak = weak[(abs(values[weak]) < WEAK * largest) & (largest > DEAD)]


def live(whole: Spectrum, point: Point, scale: Array) -> tuple[Array, Array, Array]:
    """Return the part of a spectrum that has curvature or slope beyond rounding, and its slopes."""
    (values, directions), slopes = whole, point.gradient @ whole[1]
    size = 1 + np.linalg.norm(slopes) + np.linalg.norm(scale * point.x)
    kept = ~((abs(values) < DEAD) & (abs(slopes) < 1e-11 * size))
    return values[kept], directions[:, kept], slopes[kept]


def signs(size: int) -> Array:
    """Return a fixed, irregular pattern of moves between a half and one in size."""
    phase = (np.arange(1, size + 1) * 0.6180339887498949) % 1
    return np.where(phase < 0.5, phase - 1, phase)


def probe_lengths(slope: float, unit: float) -> list[float]:
    """Return the distances at which to test the model, given the largest remaining slope.

    If the model holds ten times further out than its own minimum, a strict minimum lies there
    (Kantorovich). The short probe suits a sharply bent objective and the long ones a noisy one.
    """
    usual = (1e-3, _SHORTEST, 1e-1, _LONGEST)
    lengths = [max(d * u, 20 * slope) for u in (unit**0.5, 1.0) for d in usual]
    return list(dict.fromkeys(lengths))


def is_quadratic(
    objective: Objective, point: Point, basis: Array, lengths: list[float], model: Any = None
) -> bool:
    """Whether the slope changes along the columns of `basis` as the Hessian says it will.

    `model` is the Hessian in that basis, by default the identity. Along a direction in which
    the optimum runs away to infinity the curvature fades, and this fails at every length.
    """
    move = signs(basis.shape[1])
    expected = move if model is None else model @ move

    def holds(length: float) -> bool:
        probe = objective.slope(point.x + length * (basis @ move))
        return bool(agrees((probe.gradient - point.gradient) @ basis / length, expected, move))

    # Among several tries one can pass by chance, on the steep side of a plateau.
    once = not _is_spent(point)
    return (once and holds(lengths[0])) or any(holds(d) and holds(-d) for d in lengths[once:])


def _is_spent(point: Point) -> bool:
    """Whether a loss has run down to zero, so that on its far side it may well be flat."""
    return abs(point.value) < EPS


def is_witnessed(point: Point, root: Array, passed: Sequence[Point], slope: float) -> bool:
    """Whether a point that was `passed` on the way already shows what `is_quadratic` would."""
    for probe in () if _is_spent(point) else reversed(passed):
        move = (probe.x - point.x) @ point.hessian @ root
        if can_probe(move, slope):
            return bool(agrees((probe.gradient - point.gradient) @ root, move, move))
    return False


def can_probe(move: Any, slope: Any) -> Any:
    """Whether every entry of `move` is about as long as one of the `probe_lengths`."""
    sizes = abs(move)
    return ((sizes > _SHORTEST / 2) & (sizes > 10 * slope) & (sizes < _LONGEST)).all(0)


def matches(change: Any, expected: Any, move: Any) -> Any:
    """Return in which entries a `move` changed the slope much as `expected`."""
    return abs(change - expected) < MISMATCH * abs(move)


def agrees(change: Any, expected: Any, move: Any) -> Any:
    """Whether every entry `matches`."""
    return matches(change, expected, move).all(0)
