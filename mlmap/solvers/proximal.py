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
_STRIDE = 5  # of the rows whose Hessian serves for as long as it can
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

    def active(self, objective: Objective, x: Array) -> tuple[Array, Objective]:
        """Return the coordinates that are not zero at `x`, and the smooth problem in them."""
        free = np.flatnonzero((x != self.centre) | (self.strength == 0))
        tilt = (self.strength * np.sign(x - self.centre))[free]
        return free, Sum(objective.restricted(x, free), Line(tilt, -tilt @ x[free]))


def first_point(objective: Objective, x: Array) -> Point:
    """Evaluate a start as fully as `proximal_newton` will need it."""
    whole = objective.size <= _FEW and not objective.costly_curvature
    return objective.expand(x) if whole else objective.slope(x)


def proximal_newton(
    objective: Objective, lasso: Lasso, point: Point, unit: float, progress: Progress
) -> tuple[Point, bool]:
    """Minimise from `point`. Also returns whether each zero meets its optimality condition.

    Newton's method runs on a working set, and all coordinates are looked at only to revise it.
    """
    solved, value = False, np.inf
    for _ in range(_MAX_STEPS):
        active = (point.x != lasso.centre) | (lasso.strength == 0)
        pull = np.where(active, 0.0, abs(point.gradient) / np.where(active, 1.0, lasso.strength))
        entering = np.count_nonzero(pull > 1 + 1e-9)
        before, value = value, point.value + lasso.value(point.x)
        if solved and not (entering and value < before):
            return point, bool(pull.max() < 1 + 1e-6)  # which rounding can leave
        # The strongest pulls join, with those about to, so that the set seldom needs revising.
        joining = int(min(max(_JOINING, active.sum()), np.count_nonzero(pull > 0.85)))
        active[np.argsort(-pull)[: joining if len(pull) > _FEW else None]] = True
        working = np.flatnonzero(active)
        part, x = (
            Lasso(lasso.strength[working], lasso.centre[working], lasso.constant),
            point.x.copy(),
        )
        rough = entering > joining and len(working) < len(x) and not solved
        inner, start = objective, point
        if len(working) < len(x):
            inner = objective.restricted(x, working)
            start = Point(x[working], point.value, point.gradient[working])
        enough = 0.1 * unit if rough else CLOSE * unit
        found, gain = _newton(inner, part, start, enough, progress, _ROUGH * rough)
        x[working], solved = found.x, not rough
        point = objective.slope(x) if len(working) < len(x) else found
        if not gain < (np.inf if rough else 1e-8 * unit):
            break
    return point, False


def _newton(
    objective: Objective,
    lasso: Lasso,
    point: Point,
    enough: float,
    progress: Progress,
    share: float = 0.0,
) -> tuple[Point, float]:
    """Take steps until one gains less than `enough`, or than a `share` of the first.

    Returns the last point and the last gain.
    """
    costly, hessian = objective.costly_curvature, point.hessian
    gain = before = np.inf
    sample = objective.thinned(_STRIDE) if costly else None
    for _ in range(_MAX_STEPS):
        # While steps shrink fast, the last Hessian is still good and saves most of the work.
        far = hessian is None or (gain > 0.02 * abs(point.value) and not share)
        if point.hessian is not None:
            hessian = point.hessian
        elif far or gain > 0.1 * before:
            hessian = (
                sample.expand(point.x).hessian if sample and far and gain <= before / 2 else None
            )
            if hessian is None or whiten(hessian) is None:  # as when it has missed a rare level
                sample, hessian = None, objective.expand(point.x).hessian
        if not np.isfinite(hessian).all():
            break
        offset = point.x - lasso.centre
        step = _solve_model(hessian, point.gradient, offset, lasso.strength)
        change = lasso.strength @ (abs(offset + step) - abs(offset))
        gain, before = -float(point.gradient @ step + change), gain
        if gain < enough and before < np.inf and not share:
            return _finished(point, hessian, lasso.centre + (offset + step)), gain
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
    return point, gain


def _finished(point: Point, hessian: Array, x: Array) -> Point:
    """Return the model's forecast at `x`, unless that is a leap along a plateau."""
    if (abs(x - point.x) > 1e-3 * (1 + abs(x))).any():
        return point
    return Quadratic(point._replace(hessian=hessian)).slope(x)._replace(hessian=point.hessian)


def _updated(hessian: Array, move: Array, change: Array) -> Array:
    """Return the Hessian corrected by BFGS, so that it gives this change in the gradient."""
    expected = hessian @ move
    bend, forecast = change @ move, expected @ move
    if not 0 < forecast / 10 < bend < 10 * forecast:
        return hessian
    return hessian + np.outer(change, change / bend) - np.outer(expected, expected / forecast)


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
    hessian = _convex(hessian / scale / scale[:, None])
    gradient, strength, origin = gradient / scale, strength / scale, start * scale
    z, barred, tried = origin, np.zeros(len(start), bool), None
    for _ in range(100 + 10 * len(z)):
        sign = np.sign(np.where(z, z, -gradient * (abs(gradient) > strength) * ~barred))
        free = np.logical_or(sign, strength == 0).nonzero()[0]
        if not len(free):
            break
        move = np.zeros(len(z))
        pull = (gradient + strength * sign)[free]
        move[free] = -lapack.dposv(hessian.take(free, 0).take(free, 1), pull)[1]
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
    identity, damping = np.eye(len(hessian)), 1e-12
    while len(hessian) and lapack.dpotrf(hessian + damping * identity, clean=False)[1]:
        damping *= 4 if damping > 1e-4 else 16
    return hessian + 2 * damping * identity
