"""Proximal Newton, for a smooth objective plus an L1 term. Its zeros are exact."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from mlmap.objective.base import Array, Line, Objective, Point, Sum
from mlmap.solvers.local import EPS, filled, scales, whiten
from mlmap.solvers.progress import Progress
from mlmap.solvers.trust_region import CLOSE

_MAX_STEPS = 300
_STRIDE = 5  # of the rows whose Hessian serves for as long as it can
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


def proximal_newton(
    objective: Objective, lasso: Lasso, point: Point, unit: float, progress: Progress
) -> tuple[Point, bool]:
    """Minimise from `point`. Also returns whether each zero meets its optimality condition.

    Newton's method runs on a working set, and all coordinates are looked at only to revise it.
    """
    solved = False
    for _ in range(_MAX_STEPS):
        active = (point.x != lasso.centre) | (lasso.strength == 0)
        pull = np.where(active, 0.0, abs(point.gradient) / np.where(active, 1.0, lasso.strength))
        entering = np.count_nonzero(pull > 1 + 1e-9)
        if solved and not entering:
            return point, True
        # The strongest pulls join, with those about to, so that the set seldom needs revising.
        joining = int(min(max(_JOINING, active.sum()), np.count_nonzero(pull > 0.85)))
        working = np.union1d(np.flatnonzero(active), np.argsort(-pull)[:joining])
        part, x = (
            Lasso(lasso.strength[working], lasso.centre[working], lasso.constant),
            point.x.copy(),
        )
        rough = entering > joining // 2 and len(working) < len(x) and not solved
        inner = objective.restricted(x, working) if len(working) < len(x) else objective
        start = Point(x[working], point.value, point.gradient[working])
        found, gain = _newton(inner, part, start, 0.1 * unit if rough else CLOSE * unit, progress)
        x[working], solved = found.x, not rough
        point = objective.slope(x) if len(working) < len(x) else found
        if not gain < (np.inf if rough else 1e-8 * unit):
            break
    return point, False


def _newton(
    objective: Objective, lasso: Lasso, point: Point, enough: float, progress: Progress
) -> tuple[Point, float]:
    """Take steps until one gains less than `enough`. Returns the last point and the last gain."""
    hessian: Any = None
    gain, before = np.inf, np.inf
    sample = objective.thinned(_STRIDE) if objective.costly_curvature else None
    for _ in range(_MAX_STEPS):
        # While steps shrink fast, the last Hessian is still good and saves most of the work.
        far = hessian is None or gain > 0.02 * abs(point.value)
        if far or gain > 0.1 * before or not objective.costly_curvature:
            rough = (
                sample.expand(point.x).hessian if sample and far and gain <= before / 2 else None
            )
            if rough is None or whiten(rough) is None:  # as when it has missed a rare level
                sample, rough = None, objective.expand(point.x).hessian
            hessian = rough
        if not np.isfinite(hessian).all():
            break
        offset = point.x - lasso.centre
        step = _solve_model(hessian, point.gradient, offset, lasso.strength)
        change = lasso.strength @ (abs(offset + step) - abs(offset))
        gain, before = -float(point.gradient @ step + change), gain
        trial = _backtrack(objective, lasso, point, step, gain)
        if trial is None:
            break
        point = trial
        progress.step(point.value + lasso.value(point.x))
        if gain < enough or before / 2 < gain < 1e3 * enough:  # or rounding has taken over
            break
    return point, gain


def _backtrack(
    objective: Objective, lasso: Lasso, point: Point, step: Array, gain: float
) -> Point | None:
    value = point.value + lasso.value(point.x)
    for share in 0.5 ** np.arange(50):
        trial = objective.slope(lasso.centre + (point.x - lasso.centre + share * step))
        target = value - 1e-4 * share * gain + 1e3 * EPS * abs(value)
        if trial.finite and trial.value + lasso.value(trial.x) <= target:
            return trial
    return None


def _solve_model(hessian: Array, gradient: Array, start: Array, strength: Array) -> Array:
    """Return the step that minimises the quadratic model plus L1, by Newton steps on orthants."""
    scale = filled(scales(hessian), start)
    hessian = _convex(hessian / scale / scale[:, None])
    gradient, strength, origin = gradient / scale, strength / scale, start * scale
    penalised, z = strength > 0, origin
    for _ in range(100 + 2 * len(z)):
        sign = np.where(z != 0, np.sign(z), -np.sign(gradient) * (abs(gradient) > strength))
        free = np.flatnonzero((sign != 0) | ~penalised)
        if not len(free):
            break
        move = np.zeros_like(z)
        pull = (gradient + strength * sign)[free]
        move[free] = -lapack.dposv(hessian[np.ix_(free, free)], pull)[1]
        leaving = penalised & (move * sign < 0)
        zero_at = np.where(leaving, -z / np.where(leaving, move, 1.0), np.inf)
        first = zero_at[zero_at > 0].min(initial=np.inf)
        share = 1.0
        while True:  # take a long step, stopping at zero whatever would cross it, if that gains
            trial = np.where(zero_at <= share, 0.0, z + share * move)
            bent = hessian @ (trial - z)
            loss = (gradient + bent / 2) @ (trial - z) + strength @ (abs(trial) - abs(z))
            if loss < 0 or share < 1e-12:
                break
            share = max(share / 2, first) if share > first else share / 2
        if not loss < 0:
            break
        z, gradient = trial, gradient + bent
        settled = ((z != 0) | ~penalised | (abs(gradient) <= strength * (1 + 1e-10))).all()
        if share == 1 and settled and not (zero_at <= 1).any():
            break
    return np.where(z == 0, -start, (z - origin) / scale)


def _convex(hessian: Array) -> Array:
    """Return the scaled Hessian with enough added to its diagonal to be positive definite."""
    identity, damping = np.eye(len(hessian)), 1e-12
    while len(hessian) and lapack.dpotrf(hessian + damping * identity)[1]:
        damping = max(4 * damping, 1e-4)
    return hessian + 2 * damping * identity
