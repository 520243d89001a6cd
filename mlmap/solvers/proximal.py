"""Proximal Newton, for a smooth objective plus an L1 term. Its zeros are exact."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlmap.objective.base import Array, Objective, Point
from mlmap.objective.polynomials import Quadratic
from mlmap.objective.roots import whiten
from mlmap.solvers.lasso import Lasso
from mlmap.solvers.limited_memory import limited_memory
from mlmap.solvers.local import EPS, blur, filled
from mlmap.solvers.orthants import sparse_step
from mlmap.solvers.progress import Progress
from mlmap.solvers.trust_region import CLOSE

_MAX_STEPS = 300
_SHALLOW, _DEEP = 16, 200  # rows a parameter behind the Hessian of a rough round, and of the last
_FEW = 30  # coordinates, up to which all are in the working set even where a Hessian is dear
_ROUGH = 0.05  # of the first step's gain, below which a set that will change again is left
_JOINING = 100  # coordinates, at least, that may join the working set at once
_ABSURD = 1e3  # times the whole objective: a gain that shows the model to be worthless
_BROAD = 800  # coordinates, past which factoring a Hessian costs many cheap gradients


class Reached(NamedTuple):
    """Where `proximal_newton` stopped."""

    point: Point
    optimal: bool  # whether the steps ended, and each zero meets its optimality condition
    model: Array | None = None  # nearly the Hessian, in the coordinates that are not zero


def _is_many(objective: Objective) -> bool:
    """Whether a working set saves more than the further passes over the rows that it takes."""
    few = _FEW if objective.costly_curvature else _JOINING
    return objective.size > few and not objective.bound_by_rows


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
    objective: Objective,
    lasso: Lasso,
    point: Point,
    unit: float,
    progress: Progress,
    dense: bool = False,
) -> Reached:
    """Minimise from `point`.

    Newton's method runs on a working set, and all coordinates are looked at only to revise it.
    A set whose Hessian is dear takes quasi-Newton steps instead, unless all are to be `dense`.
    """
    model, solved, value, count = None, False, np.inf, 0
    cheap = not (dense or objective.costly_curvature)
    for _ in range(_MAX_STEPS):
        x, active, pull = point.x, lasso.free(point.x), lasso.pulls(point)
        entering = np.count_nonzero(pull > 1 + 1e-9)
        before, value = value, point.value + lasso.value(x)
        if solved and not (entering and value < before):
            return Reached(point, lasso.holds_zeros(point), model)
        # The strongest pulls join, with those about to, so that the set seldom needs revising.
        # The set grows faster while its newcomers stay, and pulls move little once it is solved.
        growth, count = active.sum() - count, active.sum()
        spare = cheap and count > _BROAD  # then a revision costs far more than idle columns do
        eager = np.count_nonzero(pull > (0.0 if spare else 0.97 if solved else 0.85))
        joining = min(max(_JOINING, count, 3 * growth), eager) if _is_many(objective) else None
        active[np.argsort(-pull)[:joining]] = True
        working, is_part = np.flatnonzero(active), not active.all()
        rough = is_part and not solved and bool(entering > max(_FEW, count))
        inner, start, part = objective, point, lasso
        if is_part:
            inner, part = objective.restricted(x, working), lasso.among(working)
            start = Point(x[working], point.value, point.gradient[working])
        broad = cheap and inner.size > _BROAD and not inner.bound_by_rows
        broad |= not dense and inner.costly_curvature and inner.hessian_cost > _BROAD
        steps = (_without_hessian if broad else _newton)(inner, part, start, unit, progress, rough)
        free, solved = part.free(steps.point.x), not rough  # on this working set
        model = None if rough or steps.hessian is None else steps.hessian[free][:, free]
        point = _widened(objective, lasso, x, working, steps) if is_part else steps.point
        if not steps.gain < (np.inf if rough else 1e-8 * unit):
            break
    return Reached(point, False, model)


class _Steps(NamedTuple):
    """The end of a run of steps on one working set."""

    point: Point
    gain: float  # that may be left
    hessian: Array | None  # of the last step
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


def _without_hessian(
    objective: Objective, lasso: Lasso, point: Point, unit: float, progress: Progress, rough: bool
) -> _Steps:
    """Do as `_newton` by quasi-Newton steps, and hand over to it if those are slow."""
    scale = filled(np.sqrt(abs(objective.curvature(point.x).diagonal())), point.x)
    enough, most = (1.0 if rough else CLOSE) * unit, 20 if rough else objective.size // 2
    stop = limited_memory(
        objective, point.x, lambda _, v: v / scale**2, enough, progress, lasso=lasso, max_steps=most
    )
    point = objective.slope(stop.x)
    if rough or stop.stationary:
        return _Steps(point, enough, None)
    return _newton(objective, lasso, point, unit, progress, rough)


def _newton(
    objective: Objective, lasso: Lasso, point: Point, unit: float, progress: Progress, rough: bool
) -> _Steps:
    """Take steps to the optimum or, if `rough`, until one gains little beside the first."""
    costly, hessian = objective.costly_curvature, point.hessian
    gain = before = np.inf
    enough, sketching, whole = (0.1 if rough else CLOSE) * unit, costly and hessian is None, False
    for _ in range(_MAX_STEPS):
        # While steps shrink fast, the last Hessian is still good and saves most of the work.
        far = hessian is None or (gain > 0.02 * abs(point.value) and not (rough and sketching))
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
        before, (step, gain) = gain, _step(hessian, lasso, point, unit)
        x = lasso.centre + (point.x - lasso.centre + step)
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


def _step(hessian: Array, lasso: Lasso, point: Point, unit: float) -> tuple[Array, float]:
    """Return the step to the minimum of the model, and the gain that its slope promises."""
    offset, plausible = point.x - lasso.centre, abs(point.value) + unit

    def under(hessian: Array) -> tuple[Array, float]:
        step = sparse_step(hessian, point.gradient, offset, lasso.strength)
        change = lasso.strength @ (abs(offset + step) - abs(offset))
        return step, -float(point.gradient @ step + change)

    step, gain = under(hessian)
    if gain <= _ABSURD * plausible:
        return step, gain
    # Rows far on the wrong side have slope and no curvature. This bounds each coordinate's promise.
    slope = lasso.least_slope(point.x, point.gradient)
    return under(hessian + np.diag(10 * slope**2 / plausible))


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
