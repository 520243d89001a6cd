"""Measure the shape of an objective that is too wide for its dense Hessian, by products alone."""

from collections.abc import Iterator

import numpy as np

from mlmap.inference.geometry import FADED, Split, fail_downhill, uncoupled
from mlmap.objective.base import Array, Curvature, Objective, Point, placed, unit_columns
from mlmap.objective.roots import whiten
from mlmap.randomness import generator
from mlmap.solvers.conjugate import Preconditioner, conjugate_gradients
from mlmap.solvers.local import Solution, filled, matches, probe_lengths, scales, signs


def split_wide(
    objective: Objective, solution: Solution, origin: Array, unit: float, tolerance: float
) -> Split | bool:
    """Test a wide problem without its dense Hessian: True for a strict minimum, False for none.

    In between, one loose direction stands for all the coordinates that have run away, and one
    for whatever is loose among the rest.
    """
    point, guide = solution.point, solution.preconditioner or Preconditioner()
    curvature = objective.curvature(point.x)
    current = np.sqrt(abs(curvature.diagonal()))
    scale = filled(current, point.x)
    slopes = point.gradient / scale
    newton = conjugate_gradients(
        curvature, scale, slopes, max(np.linalg.norm(slopes) / 10, 1e-9), 1e6, guide
    )
    if not 2 * newton.gain <= tolerance**2:
        return False
    faded = np.flatnonzero(current < FADED * solution.peak)

    def forecast(move: Array) -> Array:
        """Return the slopes' change. One with no curvature left is given a change that it lacks."""
        direction = np.bincount(faded, move, len(scale)) / scale
        return np.where(current > 0, curvature.times(direction[:, None])[:, 0] / scale, 1.0)[faded]

    axes = fail_downhill(objective, point, scale, faded, unit, [], forecast)
    gone = np.isin(np.arange(len(scale)), axes)
    other, null = _loose_among(~gone, objective, point, curvature, scale, unit, guide)
    loose = np.column_stack([gone, other]) / scale[:, None]
    if not (present := loose.any(0)).any():
        return True
    travel = np.where(gone | ((other != 0) & (not null)), point.x - origin, 0.0)
    return Split(loose[:, :0], loose[:, present], loose[:, present & [False, null]], axes, travel)


def split_apart(point: Point, peak: Array, rough: Split) -> Split | None:
    """Return a `split_wide` in full, with no eigenvalues, if its axes are all that is loose."""
    axes, size = rough.axes, len(point.x)
    rest = np.delete(np.arange(size), axes)
    doubted = rough.loose.any(1) | (scales(point.hessian) < FADED * peak)
    if doubted[rest].any() or not uncoupled(point.hessian[np.ix_(axes, axes)]).all():
        return None
    if (root := whiten(point.hessian[np.ix_(rest, rest)])) is None:
        return None
    loose = unit_columns(size, axes) * rough.loose[:, :1]
    return rough._replace(regular=placed(root, rest, size), loose=loose)


def flat_directions(
    objective: Objective, x: Array, among: Array, unit: float, level: bool = False
) -> Iterator[Array]:
    """Yield independent flat directions `among` some coordinates, without a dense Hessian.

    One coordinate of each is held in the search for the next. The first is a blend of them all.
    On a ridge that is known to be `level`, any direction that is no bowl counts as flat.
    """
    point, curvature = objective.slope(x), objective.curvature(x)
    scale, free = filled(np.sqrt(abs(curvature.diagonal())), x), np.isin(np.arange(len(x)), among)
    while True:
        loose, flat = _loose_among(free, objective, point, curvature, scale, unit, Preconditioner())
        if not (flat or (level and loose.any())):
            return
        yield loose / scale
        free[abs(loose).argmax()] = False


def _loose_among(
    free: Array,
    objective: Objective,
    point: Point,
    curvature: Curvature,
    scale: Array,
    unit: float,
    guide: Preconditioner,
) -> tuple[Array, bool]:
    """Return a scaled loose direction in the `free` coordinates, or zeros, and if it is flat.

    Conjugate gradients can match a random right-hand side only if no direction is flat or curves
    down, and the solution is ruled by the weakest directions, so it makes a good probe.
    """

    def times(along: Array) -> Array:
        inner = curvature.times(along * free[:, None])
        return np.where(free[:, None], inner, along * scale[:, None] ** 2)

    move = free * signs(len(free)) * generator(0).choice([-1.0, 1.0], len(free))
    held = curvature._replace(times=times)
    answer = conjugate_gradients(held, scale, -move, 0.01, np.inf, guide)
    loose, slopes = answer.residual * free, point.gradient / scale
    if answer.solved:
        for length in probe_lengths(abs(slopes * free).max(), unit):
            x = point.x + length * free * answer.move / scale
            change = (objective.slope(x).gradient / scale - slopes) / length
            if not (wrong := free & ~matches(change, move, move)).any():
                break
        loose = answer.move * wrong
    return np.where(abs(loose) > 1e-3 * abs(loose).max(), loose, 0.0), not answer.solved
