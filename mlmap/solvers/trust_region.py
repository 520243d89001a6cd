"""Trust-region Newton on the exact, dense Hessian.

`descent`, `resized` and `first_radius` also serve a batch: in NumPy, with a last axis of members,
and on a device under ``vmap``.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mlmap.objective.base import Array, Objective, Point
from mlmap.objective.roots import whiten
from mlmap.solvers.local import (
    EPS,
    Manner,
    Solution,
    Spectrum,
    filled,
    is_crawl,
    live,
    scales,
    spectrum,
)
from mlmap.solvers.progress import Progress
from mlmap.solvers.tails import Tail, spent

MAX_STEPS = 1500
# A squared Newton decrement is twice the gain still to be had, in nats. Below CLOSE, one more
# Newton step reaches rounding level; below EXACT there is no need of it.
CLOSE, EXACT = 1e-12, 1e-19
_FADED = 1e-5
SLOW_EIGENBASIS = 100  # parameters
_UNSEEN = 1e-15  # below this, a step changes neither the value nor the Hessian enough to look again
# A value, a coordinate or its scale past this has run away, and soon its derivatives overflow.
DIVERGED = 1e50
LEAP = 5.0  # times its size: the most that a cautious step moves a coordinate


def descent(values: Any, slopes: Any, radius: Any, xp: Any = np) -> tuple[Any, Any]:
    """Minimise a quadratic, given in its eigenbasis, within `radius`.

    Returns the step and whether it is the plain Newton step.
    """
    alone = xp is np and values.ndim == 1
    if alone and values.min() > 1e-100 and (step := -slopes / values) @ step <= radius**2:
        return step, True
    lowest = xp.minimum(values.min(0), 0.0)
    shifted = values - lowest
    # A nudge along negative curvature, so that a saddle with no slope is left too.
    nudge = -1e-8 * lowest * radius * (shifted == 0)
    slopes = xp.where(abs(slopes) < nudge, nudge, slopes)
    shift = xp.maximum((abs(slopes) / radius - shifted).max(0), 0.0)
    for _ in range(8):  # Newton on the secular equation, which from below rises to the root
        bends = xp.maximum(shifted + shift, 1e-300)
        step = -slopes / bends
        length = xp.sqrt((step**2).sum(0))
        if xp is np and not (length > 1.01 * radius).any():
            break
        gain = (length / radius - 1) * length**2 / (step**2 / bends).sum(0)
        shift = xp.where(length > 1.01 * radius, shift + gain, shift)
    return step, (shift == 0) & (lowest == 0)


def resized(radius: Any, length: Any, ratio: Any, xp: Any = np) -> Any:
    """Return the next radius, after a step of `length` gained `ratio` of what was promised."""
    growth = xp.where(abs(ratio - 1) < 0.02, 4.0, xp.where(ratio > 0.75, 2.0, 1.0))
    return xp.where(ratio > 0.25, xp.maximum(radius, growth * length), length / 4)


def first_radius(x: Any, scale: Any, slopes: Any, bold: bool, xp: Any = np) -> Any:
    """Return a short first radius, or for a `bold` start one that admits the Newton step."""
    size = xp.maximum(xp.linalg.norm(scale * x, axis=0), 1.0)
    return 30 * xp.maximum(size, xp.linalg.norm(slopes, axis=0)) if bold else 0.1 * size


class Model(NamedTuple):
    """The quadratic model along uncoupled directions, each one long in the scaled coordinates."""

    values: Array
    directions: Array
    slopes: Array
    root: Array  # of the inverse Hessian, with its eigenvalues taken as positive
    is_bowl: bool = True

    @classmethod
    def at(cls, objective: Objective, point: Point, scale: Array) -> Model:
        """Return the model in the eigenbasis of the scaled Hessian, less its dead directions."""
        return cls.of(spectrum(objective, point, scale), point, scale)

    @classmethod
    def of(cls, whole: Spectrum, point: Point, scale: Array) -> Model:
        """Return the same from a `spectrum` that is at hand."""
        values, directions, slopes = live(whole, point, scale)
        root = directions / np.sqrt(np.maximum(abs(values), 1e-300))
        return cls(values, directions, slopes, root, bool((values > 0).all()))

    @classmethod
    def in_plane(cls, point: Point, scale: Array, plain: _Plain) -> Model:
        """Return the model in the plane of Newton's step and of steepest descent."""
        plane = np.linalg.qr(np.array([plain.step * scale, point.gradient / scale]).T)[0]
        plane /= scale[:, None]
        values, rotation = np.linalg.eigh(plane.T @ point.hessian @ plane)
        return cls(values, plane @ rotation, point.gradient @ plane @ rotation, plain.root)


class _Plain(NamedTuple):
    """Newton's step where the Hessian is plainly positive definite, which needs no eigenbasis."""

    step: Array
    length: float
    root: Array

    @classmethod
    def at(cls, point: Point, scale: Array) -> _Plain | None:
        root = whiten(point.hessian)
        if root is None:
            return None
        step = root @ -(point.gradient @ root)
        return cls(step, math.hypot(*(scale * step).tolist()), root)

    def is_slight(self, x: Array, last: Array) -> bool:
        """Whether every move is tiny. Between two kinks, one that gains nothing may be long."""
        return bool((abs(self.step) <= np.minimum(1e-5 * abs(x), 1e-2 * abs(x - last))).all())

    def search(
        self, objective: Objective, point: Point, decrement: float, radius: float, unit: float
    ) -> tuple[Point | None, float, bool]:
        """Take the step if it gains much as promised, and otherwise search along it."""
        trial = objective.expand(point.x + self.step)
        gain, rounding = point.value - trial.value, 100 * EPS * abs(point.value)
        if (
            trial.finite
            and gain > decrement / 8 - rounding
            and _decrement(self, trial) < decrement / 2
        ):
            return trial, max(radius, 3 * self.length), True
        slopes, direction = np.array([-decrement / self.length]), self.step / self.length
        model = Model(-slopes / self.length, direction[:, None], slopes, self.root)
        return _search(objective, point, model, radius, unit, trial)


def _model(
    objective: Objective, point: Point, scale: Array, radius: float, bold: bool
) -> Model | _Plain:
    """Return the simplest model that gives a good step within `radius`."""
    # A cautious search with cheap Hessians keeps the eigenbasis, for `_corrected`.
    plain = _Plain.at(point, scale) if bold or objective.costly_curvature else None
    if plain and plain.length < radius:
        return plain
    if plain and objective.size > SLOW_EIGENBASIS and math.isfinite(plain.length):
        return Model.in_plane(point, scale, plain)
    return Model.at(objective, point, scale)


def _decrement(model: Model | _Plain, point: Point) -> float:
    """Return the squared Newton decrement that the point's gradient has under the model."""
    whitened = point.gradient @ model.root
    return float(whitened @ whitened)


def trust_region(
    objective: Objective,
    point: Point,
    unit: float,
    progress: Progress,
    manner: Manner,
    enough: float = EXACT,
    most: int = MAX_STEPS,
) -> Solution:
    """Minimise from `point` until the squared decrement is `enough`, or rounding stops progress.

    `unit` is a change in the objective that matters: one nat, unless the objective is smaller.
    """
    bold = manner is Manner.BOLD
    peak, radius, last, fading = scales(point.hessian), 0.0, point, np.inf
    before, may_leap = point, True
    nearly_spent = 0.1 * unit if objective.costly_curvature else 0.0  # cheap steps need no shortcut
    for _ in range(most):
        if 0 <= point.value < nearly_spent:
            if (far := spent(objective, point, unit, CLOSE)) is not None:
                return Solution(far, peak)
            nearly_spent = point.value / 100
        scale = filled(peak, point.x)
        reach = radius or first_radius(point.x, scale, point.gradient / scale, bold)
        if not bold:  # a coordinate that happens to have no effect here must not leap away
            scale = np.clip(reach / (LEAP * (1 + abs(point.x))), scale, 1e8 * scale)
        model = _model(objective, point, scale, reach, bold)
        decrement = _decrement(model, point)
        if decrement < enough * unit and (isinstance(model, _Plain) or model.is_bowl):
            break
        # Where gains fade away, rounding takes over. Its false gains must not draw the search on.
        if fading < _FADED * unit and not decrement < 0.7 * fading:
            return Solution(last, peak)
        if may_leap and (tail := Tail.of([before, last, point], scale, decrement, fading, unit)):
            may_leap = False
            if landing := tail.leap(objective, point, max(30 * CLOSE, enough) * unit):
                before, (last, point, fading) = landing[0], landing
                progress.step(point.value)
                continue
        radius = radius or (reach if bold else first_radius(point.x, scale, None, bold))
        if isinstance(model, Model):
            if manner is not Manner.CAUTIOUS and decrement > unit:
                model = model._replace(values=abs(model.values))
            trial, radius, newton = _search(objective, point, model, radius, unit)
        elif decrement < _UNSEEN * unit and model.is_slight(point.x, last.x):
            point = Point(point.x + model.step, point.value, 0 * point.x, point.hessian)
            break
        else:
            trial, radius, newton = model.search(objective, point, decrement, radius, unit)
        failing = radius < reach and decrement < 0.1 * unit
        if trial is None or (failing and _is_noise(objective, point, trial)):
            break
        before, last, fading = last, point, decrement if newton else np.inf
        point, peak = trial, np.maximum(peak, scales(trial.hessian))
        progress.step(point.value)
        largest = max(np.maximum(peak, abs(point.x)).max(), -point.value)
        if largest > DIVERGED or fading < CLOSE * unit:
            break
        if not newton and is_crawl(last, point):
            break
    return Solution(point, peak, passed=(before, last))


def _is_noise(objective: Objective, point: Point, trial: Point) -> bool:
    """Whether a step's gain is no more than the value jumps over a tiny part of it."""
    gain, nudge = point.value - trial.value, 1e-4 * (trial.x - point.x)
    jump = objective.slope(trial.x - nudge).value - trial.value + trial.gradient @ nudge
    return bool(0 < gain < 4 * abs(jump))


def _search(
    objective: Objective,
    point: Point,
    model: Model,
    radius: float,
    unit: float,
    tried: Point | None = None,
) -> tuple[Point | None, float, bool]:
    """Shrink the radius until a step is good, and say if it was Newton's. There may be none.

    Newton's own step may have been `tried` already.
    """
    decrement, rounding = _decrement(model, point), 100 * EPS * abs(point.value)
    evaluate = objective.slope if objective.costly_curvature else objective.expand
    while True:
        step, newton = descent(model.values, model.slopes, radius)
        promised = -float(step @ (model.slopes + model.values * step / 2))
        x, length = point.x + model.directions @ step, math.sqrt(step @ step)
        if not promised > EXACT * unit / 4 or (x == point.x).all():
            return None, radius, False
        trial, tried = tried if tried and newton else evaluate(x), None
        finite = trial.finite
        ratio = (point.value - trial.value) / promised if finite else -np.inf
        # Near the optimum the value is all rounding, so the slope, with more digits, judges.
        near = max(decrement, trial.value - point.value) < max(0.1 * unit, 10 * rounding)
        erratic = newton and finite and decrement < 1e-6 * unit and abs(ratio - 1) > 0.9
        if newton and near and finite and _decrement(model, trial) < 0.5 * decrement:
            ratio, erratic = 1.0, False
        elif promised < rounding and (newton or decrement < _FADED * unit):
            return None, radius, False
        elif ratio < 0.75 and finite and len(step) > 1 and not objective.costly_curvature:
            trial = _corrected(objective, model, step, trial)
            ratio = (point.value - trial.value) / promised
        if erratic and not abs(ratio - 1) < 0.9:  # so it was noise, and no bend of a valley
            return None, radius, False
        if ratio > 1e-4 and trial.hessian is None:
            trial = objective.expand(x)
            finite = trial.finite
        radius = float(resized(radius, length, ratio if finite else 0.0))
        if ratio > 1e-4 and finite:
            if model.is_bowl:  # go on as far as the error, which grows as the square, stays at 2%
                radius = max(radius, length * (0.02 / (abs(ratio - 1) + 1e-5)) ** 0.5)
            return trial, radius, bool(newton)


def _corrected(objective: Objective, model: Model, step: Array, trial: Point) -> Point:
    """Pull a step back to the floor of a curved valley, which it left along the tangent."""
    forecast, reach = model.slopes + model.values * step, np.linalg.norm(step)
    shift = max(-(forecast @ step) / reach**2, 0.0)
    for _ in range(2):
        move = (forecast - trial.gradient @ model.directions) / (abs(model.values) + shift)
        move = np.where(abs(move) < reach / 2, move, 0.0)
        if not move.any():
            break
        other = objective.expand(trial.x + model.directions @ move)
        if not (other.finite and other.value < trial.value):
            break
        trial = other
    return trial
