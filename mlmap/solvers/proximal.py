"""Proximal Newton, for a smooth objective plus an L1 term. Its zeros are exact."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mlmap.objective.base import Array, Held, Objective, Point
from mlmap.solvers.local import EPS, filled, scales
from mlmap.solvers.progress import Progress
from mlmap.solvers.trust_region import CLOSE

_MAX_STEPS = 300


class Lasso(NamedTuple):
    """The term ``Σ strength · |x - centre|``."""

    strength: Array
    centre: Array

    def value(self, x: Array) -> float:
        return float(self.strength @ abs(x - self.centre))

    def active(self, objective: Objective, x: Array) -> Held:
        """Return the smooth problem that remains once the zeros and the signs at `x` are known."""
        free = np.flatnonzero((x != self.centre) | (self.strength == 0))
        return Held(objective, x, free, (self.strength * np.sign(x - self.centre))[free])


def proximal_newton(
    objective: Objective, lasso: Lasso, point: Point, unit: float, progress: Progress
) -> tuple[Point, bool]:
    """Minimise from `point`. Also returns whether each zero meets its optimality condition."""
    strength, centre = lasso.strength, lasso.centre
    working, hessian, gain, before = np.zeros(0, int), np.zeros((0, 0)), np.inf, np.inf
    for _ in range(_MAX_STEPS):
        offset = point.x - centre
        active = (offset != 0) | (strength == 0)
        pull = np.where(active, 0.0, abs(point.gradient) / np.where(active, 1.0, strength))
        entering = np.flatnonzero(pull > 1 + 1e-9)
        if gain < CLOSE * unit * 1e-4 and not len(entering):
            return point, True
        wanted = active.copy()
        wanted[entering] = True
        # While steps shrink fast, the last Hessian is still good and saves most of the work.
        if gain > 0.02 * before or gain > 10 or np.setdiff1d(np.flatnonzero(wanted), working).size:
            # The strongest pulls join the working set, with those about to, so it seldom changes.
            near = np.argsort(-pull)[: min(max(200, active.sum()), (pull > 0.9).sum())]
            working = np.union1d(np.flatnonzero(active), near)
            hessian = objective.curvature(point.x).block(working)
        if not np.isfinite(hessian).all():
            break
        step = np.zeros_like(offset)
        step[working] = _solve_model(
            hessian, point.gradient[working], offset[working], strength[working]
        )
        change = strength @ (abs(offset + step) - abs(offset))
        gain, before = -float(point.gradient @ step + change), gain
        trial = _backtrack(objective, lasso, point, step, gain)
        if trial is None or (gain > before / 2 and gain < CLOSE * unit):  # rounding level
            return trial or point, bool(gain < 1e-8 * unit)
        point = trial
        progress.step(point.value + lasso.value(point.x))
    return point, False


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
