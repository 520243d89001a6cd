"""Proximal Newton, for a smooth objective plus an L1 term. Its zeros are exact."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mlmap.objective.base import Array, Line, Objective, Point, Quadratic, Sum
from mlmap.solvers.local import EPS, blur, filled, scales, whiten
from mlmap.solvers.progress import Progress
from mlmap.solvers.trust_region import CLOSE

_MAX_STEPS = 300
_SHALLOW, _DEEP = 16, 200  # rows a parameter behind the Hessian of a rough round, and of the last
_DAMPING = 1e-12  # the least, on a unit diagonal
_FEW = 30  # coordinates, up to which all are in the working set
_ROUGH = 0.05  # of the first step's gain, below which a set that will change again is left
_JOINING = 100  # coordinates, at least, that may join the working set at once


class Lasso(NamedTuple):
    """The term ``Σ strength · |x - centre| + constant``."""

    strength: Array
    centre: Array
    constant: float = 0.0

    def value(self, x: Array) -> float:
        return float(self.strength @ abs(x - self.centre)) + self.constant

    def among(self, index: Array) -> "Lasso":
        return Lasso(self.strength[index], self.centre[index], self.constant)

    def free(self, x: Array) -> Array:
        """Return which coordinates are not held at zero."""
        return (x != self.centre) | (self.strength == 0)

    def pulls(self, point: Point) -> Array:
        """Return the slope of each zero, as a share of what would move it, and 0 for the rest."""
        return abs(point.gradient) / np.where(self.free(point.x), np.inf, self.strength)

    def active(self, objective: Objective, x: Array) -> tuple[Array, Objective]:
        """Return the coordinates that are not zero at `x`, and the smooth problem in them."""
        free = np.flatnonzero(self.free(x))
        tilt = (self.strength * np.sign(x - self.centre))[free]
        return free, Sum(objective.restricted(x, free), Line(tilt, -tilt @ x[free]))


class Reached(NamedTuple):
    """Where `proximal_newton` stopped."""

    point: Point
    optimal: bool  # whether each zero meets its optimality condition
    model: Array | None = None  # nearly the Hessian, in the coordinates that are not zero


def first_point(objective: Objective, x: Array) -> Point:
    """Evaluate a start as fully as `proximal_newton` will need it."""
    whole = objective.size <= _FEW and not objective.costly_curvature
    return objective.expand(x) if whole else objective.slope(x)


def head_start(objective: Objective, lasso: Lasso, x: Array, progress: Progress) -> Array:
    """Return a start after a few steps in the coordinates that a glimpse of the rows singles out.

    The strongest pulls at all zeros are plain from a few rows, which saves one pass over them all.
    """
    free = lasso.free(x)
    wide = len(x) > 5 * _JOINING and not lasso.strength[free].any()
    glimpse = objective.glimpse() if wide and objective.costly_curvature else None
    if glimpse is None:
        return x
    free[np.argsort(-lasso.pulls(glimpse.slope(x)))[:_JOINING]] = True
    working, x = np.flatnonzero(free), x.copy()
    inner = objective.restricted(x, working)
    if (point := inner.slope(x[working])).finite:
        x[working] = _newton(inner, lasso.among(working), point, 0.1, progress, _ROUGH)[0].x
    return x


def proximal_newton(
    objective: Objective, lasso: Lasso, point: Point, unit: float, progress: Progress
) -> Reached:
    """Minimise from `point`.

    Newton's method runs on a working set, and all coordinates are looked at only to revise it.
    """
    model, value, count = None, np.inf, 0
    for _ in range(_MAX_STEPS):
        active, pull = lasso.free(point.x), lasso.pulls(point)
        entering = np.count_nonzero(pull > 1 + 1e-9)
        before, value = value, point.value + lasso.value(point.x)
        if model is not None and not (entering and value < before):
            return Reached(point, bool(pull.max() < 1 + 1e-6), model)  # which rounding can leave
        # The strongest pulls join, with those about to, so that the set seldom needs revising.
        nearly = 0.85 if model is None else 0.97
        stayed, count = active.sum() - count, active.sum()
        joining = int(min(max(_JOINING, count, 3 * stayed), np.count_nonzero(pull > nearly)))
        active[np.argsort(-pull)[: joining if len(pull) > _FEW else None]] = True
        working, x = np.flatnonzero(active), point.x.copy()
        rough = entering > joining and len(working) < len(x) and model is None
        inner, start = objective, point
        if len(working) < len(x):
            inner = objective.restricted(x, working)
            start = Point(x[working], point.value, point.gradient[working])
        enough = 0.1 * unit if rough else CLOSE * unit
        part = lasso.among(working)
        found, gain, hessian = _newton(inner, part, start, enough, progress, _ROUGH * rough)
        x[working], free = found.x, part.free(found.x)
        model = None if rough else hessian[free][:, free]
        point = objective.slope(x) if len(working) < len(x) else found
        if not gain < (np.inf if rough else 1e-8 * unit):
            break
    return Reached(point, False)


def _newton(
    objective: Objective,
    lasso: Lasso,
    point: Point,
    enough: float,
    progress: Progress,
    share: float = 0.0,
) -> tuple[Point, float, Array]:
    """Take steps until one leaves less than `enough`, or gains less than a `share` of the first.

    Returns the last point, the gain that may be left, and the Hessian of the last step.
    """
    costly, hessian = objective.costly_curvature, point.hessian
    gain = before = np.inf
    sketching = costly
    for _ in range(_MAX_STEPS):
        # While steps shrink fast, the last Hessian is still good and saves most of the work.
        far = hessian is None or (gain > 0.02 * abs(point.value) and not share)
        if point.hessian is not None:
            hessian = point.hessian
        elif far or gain > 0.1 * before:
            sketching = sketching and (far or bool(share)) and gain <= before / 2
            hessian = objective.sketch(point.x, _SHALLOW if share else _DEEP) if sketching else None
            if hessian is None or whiten(hessian) is None:  # as when it has missed a rare level
                sketching, hessian = False, objective.expand(point.x).hessian
        if not np.isfinite(hessian).all():
            break
        offset = point.x - lasso.centre
        step = _solve_model(hessian, point.gradient, offset, lasso.strength)
        change = lasso.strength @ (abs(offset + step) - abs(offset))
        gain, before = -float(point.gradient @ step + change), gain
        x = lasso.centre + (offset + step)
        if before < np.inf and not share and (left := _left(gain, before, costly)) < enough:
            if (abs(x - point.x) <= 1e-3 * (1 + abs(x))).all():  # not a leap along a plateau
                forecast = Quadratic(point._replace(hessian=hessian)).slope(x)
                return forecast._replace(hessian=point.hessian), left, hessian
            if gain < enough:
                break
        evaluate = objective.slope if costly else objective.expand
        trial, whole = _backtrack(evaluate, lasso, point, step, gain)
        # Down a spike, the peak becomes narrower than floating point can resolve.
        if trial is None or (not whole and blur(point._replace(hessian=hessian)) > 1):
            break
        if costly:
            hessian = _updated(hessian, trial.x - point.x, trial.gradient - point.gradient)
        point, enough = trial, max(enough, share * gain)
        progress.step(point.value + lasso.value(point.x))
        if gain < enough or (not share and before / 2 < gain < 1e3 * enough):  # or it is rounding
            break
    return point, gain, hessian


def _left(gain: float, before: float, stale: bool) -> float:
    """Forecast what a step will leave to gain. Its pace rises, unless the Hessian is `stale`."""
    pace = min(max(2 * gain / before, 1e-3), 1.0) if before > 0 else 1.0
    return gain * (pace if stale else pace**2)


def _updated(hessian: Array, move: Array, change: Array) -> Array:
    """Return the Hessian corrected by BFGS, so that it gives this change in the gradient."""
    expected = hessian @ move
    bend, forecast = change @ move, expected @ move
    if not 0 < forecast / 10 < bend < 10 * forecast:
        return hessian
    both = np.array([change, expected])
    return hessian + both.T @ (both / [[bend], [-forecast]])


def _backtrack(
    evaluate: Callable[[Array], Point], lasso: Lasso, point: Point, step: Array, gain: float
) -> tuple[Point | None, bool]:
    """Return a point along `step` that gains, if there is one, and whether it is the whole step."""
    value = point.value + lasso.value(point.x)
    for halvings in range(50):
        share = 0.5**halvings
        trial = evaluate(lasso.centre + (point.x - lasso.centre + share * step))
        target = value - 1e-4 * share * gain + 1e3 * EPS * abs(value)
        if trial.finite and trial.value + lasso.value(trial.x) <= target:
            return trial, not halvings
    return None, False


def _solve_model(hessian: Array, gradient: Array, start: Array, strength: Array) -> Array:
    """Return the step that minimises the quadratic model plus L1, by Newton steps on orthants."""
    scale = filled(scales(hessian), start)
    hessian = hessian * np.outer(1 / scale, 1 / scale)
    hessian.flat[:: len(scale) + 1] += 2 * _DAMPING
    gradient, strength, origin = gradient / scale, strength / scale, start * scale
    first_gradient = gradient
    z, barred, tried = origin, np.zeros(len(start), bool), None
    for _ in range(100 + 10 * len(z)):
        sign = np.sign(np.where(z, z, -gradient * (abs(gradient) > strength) * ~barred))
        free = np.logical_or(sign, strength == 0).nonzero()[0]
        if not len(free):
            break
        move = np.zeros(len(z))
        pull = (gradient + strength * sign)[free]
        _, move[free], failed = lapack.dposv(hessian.take(free, 0).take(free, 1).T, -pull, 1, 1)
        if failed:
            hessian, z, gradient, barred = _convex(hessian), origin, first_gradient, barred & False
            continue
        zero_at = np.where(move * sign * strength < 0, -z / move, np.inf)
        first = zero_at.min()
        # A long step, with whatever would cross zero stopped there, may gain. One that ends at
        # the first zero must, unless that is a coordinate that would enter the wrong way.
        for share in [share for share in (1.0, 0.25) if share > first] + [min(first, 1.0)]:
            trial = np.where(zero_at <= share, 0.0, z + share * move)
            bent = hessian @ (trial - z)
            loss = (gradient + bent / 2) @ (trial - z) + strength @ (abs(trial) - abs(z))
            if loss < 0:
                break
        if loss < 0 or 0 < first < 1e-3:  # so short a step gains less than rounding
            z, gradient, barred = trial, gradient + bent, barred & (first <= 1)
        elif first == 0:
            barred = barred | (zero_at == 0)
        elif barred.any() and z is not tried:
            barred, tried = np.zeros(len(z), bool), z
        else:
            break
        if (
            first > 1
            and ((z != 0) | (abs(gradient) <= strength * (1 + 1e-10)) | (strength == 0)).all()
        ):
            break
    return np.where(z == 0, -start, (z - origin) / scale)


def _convex(hessian: Array) -> Array:
    """Return the scaled Hessian with enough added to its diagonal to be positive definite."""
    identity, damping = np.eye(len(hessian)), _DAMPING
    while len(hessian) and lapack.dpotrf(hessian + damping * identity, clean=False)[1]:
        damping *= 4 if damping > 1e-4 else 16
    return hessian + 2 * damping * identity
