"""Proximal Newton, for a smooth objective plus an L1 term. Its zeros are exact."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlmap.objective.base import Array, Objective, Point, Sum
from mlmap.objective.polynomials import Line, Quadratic
from mlmap.solvers.local import EPS, blur, whiten
from mlmap.solvers.orthants import sparse_step
from mlmap.solvers.progress import Progress
from mlmap.solvers.trust_region import CLOSE

_MAX_STEPS = 300
_SHALLOW, _DEEP = 16, 200  # rows a parameter behind the Hessian of a rough round, and of the last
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

    def among(self, index: Array) -> Lasso:
        return Lasso(self.strength[index], self.centre[index], self.constant)

    def free(self, x: Array) -> Array:
        """Return which coordinates are not held at zero."""
        return (x != self.centre) | (self.strength == 0)

    def tilt(self, x: Array) -> Array:
        """Return the term's slope, which is taken as 0 at a zero."""
        return self.strength * np.sign(x - self.centre)

    def pulls(self, point: Point) -> Array:
        """Return the slope of each zero, as a share of what would move it, and 0 for the rest."""
        return abs(point.gradient) / np.where(self.free(point.x), np.inf, self.strength)

    def holds_zeros(self, point: Point) -> bool:
        """Whether no zero is pulled away, by more than rounding can leave."""
        return bool(self.pulls(point).max() < 1 + 1e-6)

    def active(self, objective: Objective, x: Array) -> tuple[Array, Objective]:
        """Return the coordinates that are not zero at `x`, and the smooth problem in them."""
        free = np.flatnonzero(self.free(x))
        tilt = self.tilt(x)[free]
        return free, Sum(objective.restricted(x, free), Line(tilt, float(-tilt @ x[free])))


class Reached(NamedTuple):
    """Where `proximal_newton` stopped."""

    point: Point
    optimal: bool  # whether the steps ended, and each zero meets its optimality condition
    model: Array | None = None  # nearly the Hessian, in the coordinates that are not zero


def _is_many(objective: Objective) -> bool:
    """Whether a working set saves more than the further passes over the rows that it takes."""
    return objective.size > _FEW and not objective.bound_by_rows


def first_point(objective: Objective, x: Array) -> Point:
    """Evaluate a start as fully as `proximal_newton` will need it."""
    whole = not (_is_many(objective) or objective.costly_curvature)
    return objective.expand(x) if whole else objective.slope(x)


def head_start(objective: Objective, lasso: Lasso, x: Array, progress: Progress) -> Point:
    """Return `first_point`, or one a few steps on where a glimpse of the rows can show the way.

    The strongest pulls at all zeros are plain from a few rows, which saves one pass over them all.
    """
    free = lasso.free(x)
    wide = len(x) > 5 * _JOINING and not lasso.strength[free].any()
    glimpse = objective.glimpse() if wide and objective.costly_curvature else None
    if glimpse is not None:
        free[np.argsort(-lasso.pulls(glimpse.slope(x)))[:_JOINING]] = True
        working = np.flatnonzero(free)
        inner = objective.restricted(x, working)
        if (start := inner.slope(x[working])).finite:
            steps = _newton(inner, lasso.among(working), start, 1.0, progress, True)
            return _widened(objective, lasso, x, working, steps)
    return first_point(objective, x)


def proximal_newton(
    objective: Objective, lasso: Lasso, point: Point, unit: float, progress: Progress
) -> Reached:
    """Minimise from `point`.

    Newton's method runs on a working set, and all coordinates are looked at only to revise it.
    """
    model, value, count = None, np.inf, 0
    for _ in range(_MAX_STEPS):
        x, active, pull = point.x, lasso.free(point.x), lasso.pulls(point)
        entering = np.count_nonzero(pull > 1 + 1e-9)
        before, value = value, point.value + lasso.value(x)
        solved = model is not None  # on the last working set
        if solved and not (entering and value < before):
            return Reached(point, lasso.holds_zeros(point), model)
        # The strongest pulls join, with those about to, so that the set seldom needs revising.
        # The set grows faster while its newcomers stay, and pulls move little once it is solved.
        growth, count = active.sum() - count, active.sum()
        eager = np.count_nonzero(pull > (0.97 if solved else 0.85))
        joining = min(max(_JOINING, count, 3 * growth), eager) if _is_many(objective) else None
        active[np.argsort(-pull)[:joining]] = True
        working, is_part = np.flatnonzero(active), not active.all()
        rough = is_part and not solved and bool(entering > max(_FEW, count))
        inner, start, part = objective, point, lasso
        if is_part:
            inner, part = objective.restricted(x, working), lasso.among(working)
            start = Point(x[working], point.value, point.gradient[working])
        steps = _newton(inner, part, start, unit, progress, rough)
        free = part.free(steps.point.x)
        model = None if rough else steps.hessian[free][:, free]
        point = _widened(objective, lasso, x, working, steps) if is_part else steps.point
        if not steps.gain < (np.inf if rough else 1e-8 * unit):
            break
    return Reached(point, False)


class _Steps(NamedTuple):
    """The end of a run of steps on one working set."""

    point: Point
    gain: float  # that may be left
    hessian: Array  # of the last step
    ahead: Array | None = None  # the end of a step that has yet to be tried


def _widened(objective: Objective, lasso: Lasso, x: Array, working: Array, steps: _Steps) -> Point:
    """Evaluate all coordinates where `steps` took the `working` ones, and try any step ahead."""
    reached, ahead = x.copy(), x.copy()
    reached[working] = steps.point.x
    if steps.ahead is not None:
        ahead[working] = steps.ahead
        trial = objective.slope(ahead)
        if trial.finite and trial.value + lasso.value(ahead) < steps.point.value + lasso.value(
            reached
        ):
            return trial
    return objective.slope(reached)


def _newton(
    objective: Objective, lasso: Lasso, point: Point, unit: float, progress: Progress, rough: bool
) -> _Steps:
    """Take steps to the optimum or, if `rough`, until one gains little beside the first."""
    costly, hessian = objective.costly_curvature, point.hessian
    gain = before = np.inf
    enough, sketching, whole = (0.1 if rough else CLOSE) * unit, costly and hessian is None, False
    for _ in range(_MAX_STEPS):
        # While steps shrink fast, the last Hessian is still good and saves most of the work.
        far = hessian is None or (gain > 0.02 * abs(point.value) and not rough)
        if point.hessian is not None:
            hessian = point.hessian
        elif far or gain > 0.1 * before:
            sketching = sketching and (far or rough) and gain <= before / 2
            hessian = objective.sketch(point.x, _SHALLOW if rough else _DEEP) if sketching else None
            if hessian is None or whiten(hessian) is None:  # as when it has missed a rare level
                sketching, hessian = False, objective.expand(point.x).hessian
        assert hessian is not None
        if not np.isfinite(hessian).all():
            break
        offset = point.x - lasso.centre
        step = sparse_step(hessian, point.gradient, offset, lasso.strength)
        change = lasso.strength @ (abs(offset + step) - abs(offset))
        gain, before = -float(point.gradient @ step + change), gain
        x = lasso.centre + (offset + step)
        if rough and whole and gain < enough:
            return _Steps(point, gain, hessian, x)
        # Where steps are dear, go by what this one will leave at the pace of the last.
        pace = min(max(2 * gain / before, 1e-3), 1.0) if costly and before > 0 else 1.0
        if gain * pace < enough and before < np.inf and not rough:
            if (abs(x - point.x) <= 1e-3 * (1 + abs(x))).all():  # not a leap along a plateau
                forecast = Quadratic(point._replace(hessian=hessian)).slope(x)
                return _Steps(forecast._replace(hessian=point.hessian), gain * pace, hessian)
            if gain < enough:
                break
        evaluate = objective.slope if costly else objective.expand
        trial, whole = _backtrack(evaluate, lasso, point, step, gain, 2 if sketching else 50)
        if trial is None and sketching:  # it has missed rows that matter, such as outliers
            sketching, hessian, gain = False, None, before
            continue
        # Down a spike, the peak becomes narrower than floating point can resolve.
        if trial is None or (not whole and blur(point._replace(hessian=hessian)) > 1):
            break
        if not whole and (abs(trial.x - point.x) <= 1e-6 * abs(step)).all():  # lost in rounding
            break
        if costly:
            hessian = _updated(hessian, trial.x - point.x, trial.gradient - point.gradient)
        point, enough = trial, max(enough, _ROUGH * gain) if rough and whole else enough
        progress.step(point.value + lasso.value(point.x))
        if gain < enough or (not rough and before / 2 < gain < 1e3 * enough):  # or it is rounding
            break
    assert hessian is not None
    return _Steps(point, gain, hessian)


def _updated(hessian: Array, move: Array, change: Array) -> Array:
    """Return the Hessian corrected by BFGS, so that it gives this change in the gradient."""
    expected = hessian @ move
    bend, forecast = change @ move, expected @ move
    if not 0 < forecast / 10 < bend < 10 * forecast:
        return hessian
    both = np.array([change, expected])
    return hessian + both.T @ (both / [[bend], [-forecast]])


def _backtrack(
    evaluate: Callable[[Array], Point],
    lasso: Lasso,
    point: Point,
    step: Array,
    gain: float,
    tries: int,
) -> tuple[Point | None, bool]:
    """Return a point along `step` that gains, if there is one, and whether it is the whole step."""
    value, share = point.value + lasso.value(point.x), 1.0
    for _ in range(tries):
        trial = evaluate(lasso.centre + (point.x - lasso.centre + share * step))
        rise = trial.value + lasso.value(trial.x) - value if trial.finite else np.inf
        if rise <= 1e3 * EPS * abs(value) - 1e-4 * share * gain:
            return trial, share == 1
        share *= 0.5 if rise < 3 * share * gain else 0.125  # as a parabola would have it
    return None, False
