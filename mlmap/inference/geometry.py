"""Measure the shape of an objective around a stopping point, knowing nothing of the model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from mlmap.objective.base import Array, Objective, Point, placed, unit_columns
from mlmap.objective.roots import WEAK, pivoted_roots, whiten
from mlmap.randomness import generator
from mlmap.solvers.local import (
    DEAD,
    EPS,
    Spectrum,
    filled,
    is_quadratic,
    matches,
    measure,
    probe_lengths,
    scaled_hessian,
    scales,
    signs,
    spectrum,
)
from mlmap.solvers.strategy import WIDE
from mlmap.solvers.trust_region import Model

FADED = 0.03  # of its peak: a scale that has fallen this far is suspect
_FLAT = 1e-18  # scaled curvature that the rounding of a wide factor can leave where there is none
_SLIGHT = 1e-4  # scaled curvature that the last slope of a search can leave, at most


class Split(NamedTuple):
    """Directions, as columns, sorted by whether the objective is a bowl along them."""

    regular: Array  # one standard error long, and uncorrelated
    loose: Array  # the others, as long as their vanishing curvature makes them
    null: Array  # the combinations of those that have no curvature at all
    axes: Array  # the coordinates that are loose on their own
    travel: Array  # the part of the solver's journey that lay along the loose directions


def jitter(objective: Objective, point: Point) -> Array:
    """Return, one a row, a few changes in the gradient that have no more cause than rounding."""
    nudges = np.outer([3, -5, 8, -13], np.spacing(point.x) * signs(len(point.x)))
    return np.nan_to_num([objective.slope(point.x + n).gradient - point.gradient for n in nudges])


def own_spectrum(objective: Objective, point: Point, among: Array | None = None) -> Spectrum:
    """Return the `spectrum` of the Hessian on a unit diagonal, or for a wide one its like.

    There eigenvalues take thirty times as long as a pivoted factor. That gives the strong
    directions, which are then uncorrelated but not at right angles.
    """
    scale = filled(scales(point.hessian), point.x)
    among = np.arange(len(scale)) if among is None else among
    if len(among) <= WIDE:
        return spectrum(objective, point, scale, among)
    root, rest = pivoted_roots(scaled_hessian(point, scale, among), WEAK)
    lengths = np.linalg.norm(root, axis=0)
    values = np.concatenate([lengths**-2, np.zeros(rest.shape[1])])
    directions = np.hstack([root / lengths, rest / np.linalg.norm(rest, axis=0)])
    directions = placed(directions, among, len(scale)) / scale[:, None]
    strong, weak = np.hsplit(directions, [len(lengths)])
    curvature = objective.curvature(point.x)
    probe = weak @ generator(0).standard_normal((weak.shape[1], 1))
    if abs(np.vdot(probe, curvature.times(probe))) > _FLAT * weak.shape[1]:
        weak -= strong @ (strong.T @ curvature.times(weak) * lengths[:, None] ** 2)
        weak[:] = np.linalg.qr(weak * scale[:, None])[0] / scale[:, None]
        measure(curvature, (values, directions), np.arange(len(lengths), len(values)))
    return values, directions


def yardsticks(point: Point, own: Spectrum) -> Array:
    """Return one standard error along every direction that has any curvature or slope."""
    return Model.of(own, point, filled(scales(point.hessian), point.x)).root


def by_rank(objective: Objective, point: Point, level: bool = False) -> tuple[Array, Array]:
    """Return the directions with curvature, one standard error long, and those with none.

    Along a ridge that bends, any slope that is left shows as curvature. So on one that is known
    to be `level`, a weak direction counts only if it proves to be a bowl.
    """
    if not level and (root := whiten(point.hessian)) is not None:
        return root, root[:, :0]
    values, directions = own_spectrum(objective, point)
    curved = values > DEAD
    directions /= np.sqrt(np.where(curved, values, 1.0))
    doubted = np.flatnonzero(curved & (values < _SLIGHT) & level)
    failing = _failing(objective, point, directions, None, doubted, 1.0, [])
    directions[:, failing] *= np.sqrt(values[failing])
    curved[failing] = False
    return directions[:, curved], directions[:, ~curved] / EPS**0.5


def _failing(
    objective: Objective,
    point: Point,
    basis: Array,
    model: Array | None,
    among: Array,
    unit: float,
    noise: Array | Sequence[Array],
) -> list[int]:
    """Find by halving the columns along which `model`, the Hessian in that basis, fails."""

    def within(among: Array) -> list[int]:
        columns = basis[:, among]
        lengths = probe_lengths(abs(np.array([point.gradient, *noise]) @ columns).max(), unit)
        part = None if model is None else model[np.ix_(among, among)]
        if is_quadratic(objective, point, columns, lengths, part):
            return []
        halves = np.array_split(among, 2)
        return list(among) if len(among) == 1 else [i for half in halves for i in within(half)]

    return within(among) if len(among) else []


def split(
    objective: Objective,
    point: Point,
    own: Spectrum,
    origin: Array,
    peak: Array,
    unit: float,
    noise: Array,
) -> Split:
    """Sort the directions at a stationary point.

    Coordinates are tested first, because scaling hides one whose whole curvature has faded. A
    faded combination of the others then shows as a small eigenvalue.
    """
    size, current = objective.size, scales(point.hessian)
    scale = filled(current, point.x)
    failing = partial(_failing, objective, point, unit=unit, noise=noise)
    curved = np.flatnonzero(point.hessian.diagonal() > 0)
    left = np.setdiff1d(curved, _run_away(objective, point, peak, unit, noise))
    faded = failing(np.diag(1 / scale), point.hessian / scale / scale[:, None], left)
    rest = np.setdiff1d(left, faded)
    axes = np.setdiff1d(np.arange(size), rest)

    values, directions = own_spectrum(objective, point, rest) if len(axes) else own
    basis = directions / np.sqrt(np.maximum(abs(values), EPS))
    whitened = directions / np.sqrt(np.maximum(values, DEAD))
    regular = values > DEAD
    regular[failing(whitened, None, np.flatnonzero(regular))] = False
    # Between levels that run opposite ways, a ridge through both looks like a shallow bowl.
    faint = (abs(values) >= DEAD) & (~regular | (values < WEAK))
    gone = axes[current[axes] > 0]
    within, through = _null_with(gone, objective, point, directions[:, faint])
    regular &= ~faint | (not through.size)

    journey, weak = point.x - origin, directions[:, ~regular]
    travel = weak @ ((journey * scale**2) @ weak)
    travel[axes] = journey[axes]
    reach = np.where(current > 0, 1 / scale, EPS**-0.5 / filled(peak, point.x))
    loose = np.hstack([unit_columns(size, axes) * reach[:, None], basis[:, ~regular]])
    null = loose[:, np.concatenate([peak[axes] == 0, abs(values[~regular]) < DEAD])]
    return Split(whitened[:, regular], loose, np.hstack([null, within, through]), axes, travel)


def _null_with(
    gone: Array, objective: Objective, point: Point, faint: Array
) -> tuple[Array, Array]:
    """Return the ridges that need coordinates which are `gone`.

    Some lie within those, and some are `faint` directions that are flat once those follow.
    """
    size, within = len(point.x), faint[:, :0]
    if (root := whiten(point.hessian[np.ix_(gone, gone)])) is None:
        values, directions = own_spectrum(objective, point, gone)
        root = directions[gone][:, values > DEAD] / np.sqrt(values[values > DEAD])
        within = directions[:, abs(values) < DEAD] / EPS**0.5
    if not (len(gone) and faint.size):
        return within, faint[:, :0]
    whole = faint - placed(root @ (root.T @ (point.hessian[gone] @ faint)), gone, size)
    block = np.nan_to_num(whole.T @ objective.curvature(point.x).times(whole), nan=1.0)
    values, rotation = np.linalg.eigh(block)
    return within, whole @ rotation[:, abs(values) < DEAD] / EPS**0.5


def _run_away(objective: Objective, point: Point, peak: Array, unit: float, noise: Array) -> Array:
    """Return coordinates that have faded on the way, and whose quadratic model fails downhill.

    Those that are not coupled, as the empty levels of a factor are not, are probed all at once.
    """
    scale = scales(point.hessian)
    among = np.flatnonzero((point.hessian.diagonal() > 0) & (scale < FADED * peak))
    among = among[uncoupled(point.hessian[np.ix_(among, among)])]
    return fail_downhill(objective, point, scale, among, unit, noise, lambda move: move)


def uncoupled(hessian: Array) -> Array:
    """Return which coordinates have next to no curvature in common with the others."""
    scale = scales(hessian)
    return (abs(hessian) / scale / scale[:, None]).sum(1) < 1.1


def fail_downhill(
    objective: Objective,
    point: Point,
    scale: Array,
    among: Array,
    unit: float,
    noise: Array | Sequence[Array],
    forecast: Callable[[Array], Array],
) -> Array:
    """Move these coordinates at once, and return those whose slopes never change as `forecast`."""
    slopes = np.array([point.gradient, *noise])[:, among] / scale[among]
    move, fails = np.where(slopes[0] > 0, -0.7, 0.7), np.ones(len(among), bool)
    expected, size = forecast(move) if len(among) else move, abs(move)
    if (coupling := abs(expected) / size).max(initial=0.0) > 2:
        # Moves that add up in the rows would leave any quadratic model behind.
        move = move / np.maximum(coupling / 2, 1.0)
        expected = forecast(move)
    for length in probe_lengths(abs(slopes).max(initial=0.0), unit):
        if fails.any():
            x = point.x.copy()
            x[among] += length * move / scale[among]
            change = (objective.slope(x).gradient[among] / scale[among] - slopes[0]) / length
            # A NaN shows nothing, unless it cannot be another coordinate's doing.
            fails &= np.where(np.isnan(change), len(among) == 1, ~matches(change, expected, size))
    return among[fails]


Shape = Literal["level", "one_sided", "plateau", "flat_bottomed", "downhill"]


def explore(
    objective: Objective, point: Point, parts: Split, peak: Array, unit: float
) -> tuple[Shape, Array]:
    """Walk along the loose directions and report what the objective does, and where.

    The way back is tried first: further out a likelihood is often only rounding noise. A wall
    that the solver did not come down makes this a plateau, with perhaps a dip at the wall's foot.
    """
    scale = filled(peak, point.x)
    lengths = np.linalg.norm(parts.loose * scale[:, None], axis=0)
    anywhere = parts.loose @ (signs(len(lengths)) / lengths)
    for k, direction in enumerate((-parts.travel, anywhere, -anywhere)):
        if not direction.any():
            continue
        shape, where = _walk(objective, point, parts.regular, direction, unit)
        if shape != "level":
            return "plateau" if shape == "one_sided" and k else shape, where
    return "level", point.x


def _walk(
    objective: Objective, point: Point, regular: Array, direction: Array, unit: float
) -> tuple[Shape, Array]:
    noise = 1e-5 * unit + 1e3 * EPS * abs(point.value)
    wall = 100 * noise

    def rise(x: Array) -> float:
        value = objective.slope(x).value
        return value - point.value if np.isfinite(value) else np.inf

    low, high, step = 0.0, np.inf, 1.0
    for _ in range(100):  # stride out until there is a wall, then close in on its foot
        x = point.x + step * direction
        height = rise(x)
        if height < -noise:
            return "downhill", x
        if wall <= height <= 30 * wall:
            break
        low, high = (step, high) if height < wall else (low, step)
        if low > 500 and high == np.inf:
            return "level", x
        step = 30 * step if high == np.inf else (low + high) / 2
    else:
        return "one_sided", point.x + low * direction
    relaxed = x
    for _ in range(4):  # a ridge may bend away from a straight walk
        relaxed = relaxed - regular @ (objective.slope(relaxed).gradient @ regular)
    if rise(relaxed) < 0.2 * height:
        return ("downhill" if rise(relaxed) < -noise else "level"), relaxed
    if abs(rise(point.x - step * direction) - height) < 0.3 * height:
        return "flat_bottomed", x
    # A step that leapt onto a plateau may have cleared a dip, which is then at the wall's foot.
    falls = (
        point.gradient @ direction < 0
        and direction @ objective.curvature(point.x).times(direction[:, None])[:, 0] < 0
    )
    return "plateau" if falls else "one_sided", x


def spike_coordinates(objective: Objective, point: Point, origin: Array, unit: float) -> Array:
    """Return the coordinates that carried the objective down a spike.

    Put back at its start, such a coordinate costs in proportion to the distance, or less. One
    that is merely pinned tight by the spike costs the square or, at a kink, far more than all that
    the journey gained.
    """
    journey = point.x - origin
    moved = abs(journey) > np.maximum(1e-6 * (abs(point.x) + abs(origin)), 1e-9)

    def rise(i: Any, share: float) -> float:
        x = point.x.copy()
        x[i] = origin[i] + (1 - share) * journey[i]
        return objective.slope(x).value - point.value

    most = 1e3 * abs(objective.slope(origin).value - point.value)
    if len(journey) > WIDE:  # too many to try, so the curvature rules out those that are pinned
        moved &= ~(abs(objective.curvature(point.x).diagonal()) * journey**2 > 1e6 * most)

    def carried(i: Any) -> bool:
        return 5 * unit < (whole := rise(i, 1)) < most and whole < 3 * rise(i, 0.5)

    return np.array(list(filter(carried, np.flatnonzero(moved))), int)
