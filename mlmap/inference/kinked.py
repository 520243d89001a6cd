"""Searches for an optimum that lies on kinks: the likelihood's own, or those of an L1 prior."""

import math
from collections.abc import Callable

import numpy as np

from mlmap.inference.problem import Problem
from mlmap.inference.verdict import Outcome, Verdict, judge, strict_root
from mlmap.objective.base import Array, Held, Objective, Point
from mlmap.solvers.lasso import Lasso
from mlmap.solvers.local import Manner, Solution, blur, filled, scales, signs
from mlmap.solvers.progress import Progress
from mlmap.solvers.proximal import Reached, first_point, head_start, proximal_newton
from mlmap.solvers.strategy import WIDE, NotFinite, minimise, started, unit_of

_DIGITS = range(1, 21)  # to which kinks are sharp in turn, for as long as that matters
_JUDGED = 4  # sharp enough to have the optimum's shape, round enough to probe


def by_rounding(problem: Problem, x: Array, peak: Array, progress: Progress) -> Outcome | None:
    """Follow the optimum of the objective with rounded kinks as they sharpen, if it has any."""
    away = x + signs(len(x)) * np.minimum(1 / filled(peak, x), 1 + abs(x)) * peak.any()
    rounded = problem.objective.smoothed([x, problem.start, away])
    if rounded is None:
        return None
    trend, values = np.zeros(len(x)), []
    for digits in _DIGITS:
        objective = rounded(10.0**-digits)
        # By then moves are tiny, and cross few kinks.
        near = objective.focused(x) if digits > _JUDGED and objective.size <= WIDE else objective
        # The optimum moves in proportion to the width, which gives an excellent start.
        guess = x + trend / 10
        guess = guess if near.slope(guess).value <= near.slope(x).value else x
        try:
            solution, unit = minimise(near, guess, progress, Manner.BOLD, warm=digits > 1)
            if near is not objective and not _agrees(objective, solution.point):
                solution, unit = minimise(objective, x, progress, Manner.BOLD, warm=True)
        except NotFinite:
            return None
        x, trend = solution.point.x, (solution.point.x - x) * (digits > 1)
        values.append(solution.point.value)
        if digits == _JUDGED:
            verdict = judge(problem, objective, solution, unit)
            if verdict.status == "not_converged":
                return None
        if _is_sharp(objective, solution.point, values, 11):
            break
    if collapsed := _keeps_falling(values):
        verdict = judge(problem, objective, solution._replace(collapsed=True), unit)
    point, on_kink = problem.objective.slope(x), not collapsed and _on_kink(problem, objective, x)
    return Outcome(x, point.value, verdict, point, solution.peak, kinked=on_kink)


def _is_sharp(objective: Objective, point: Point, values: list[float], digits: int) -> bool:
    """Whether, after these `values`, kinks are sharp to so many digits and more gain nothing.

    Widths are set at the start, which may be very far from a fit with small residuals.
    """
    if len(values) >= _JUDGED and _keeps_falling(values):  # go on until floating point gives out
        return blur(point, np.sqrt(abs(objective.curvature(point.x).diagonal()))) > 0.03
    return len(values) >= digits and math.isclose(*values[-2:], rel_tol=1e-10, abs_tol=1e-3)


def _on_kink(problem: Problem, rounded: Objective, x: Array) -> bool:
    """Whether rounding adds much curvature at `x`. If not, the problem's own stands."""
    own, added = (abs(o.curvature(x).diagonal()) for o in (problem.objective, rounded))
    return bool((added > 1e3 * own).any())


def _keeps_falling(values: list[float]) -> bool:
    """Whether sharper kinks gain as much as ever, as they do when a scale is running to zero."""
    before, last = -np.diff(values[-3:])
    return bool(last > max(1.0, before / 2))


def _agrees(objective: Objective, point: Point) -> bool:
    """Whether a stand-in's value at `point` is the objective's own."""
    return bool(np.isclose(objective.slope(point.x).value, point.value, 1e-13, 1e-8))


def by_proximal(problem: Problem, progress: Progress) -> Outcome:
    """Minimise under the problem's L1 prior."""
    lasso, objective = problem.lasso, problem.objective
    assert lasso is not None
    start = problem.start
    point = started(
        first_point(objective, start)
        if problem.kinked
        else head_start(objective, lasso, start, progress)
    )
    unit, reached = unit_of(point), Reached(point, False)
    if not problem.kinked:
        reached = proximal_newton(objective, lasso, point, unit, progress)
    rounded = None if reached.optimal else objective.smoothed([reached.point.x, problem.start])
    if rounded is not None:
        return _sharpened(problem, lasso, rounded, reached.point, unit, progress)
    found = _judged(problem, lasso, objective, reached, unit)
    if found.verdict.cause == "stalled" and reached.model is None:  # its steps had no Hessian
        reached = proximal_newton(objective, lasso, reached.point, unit, progress, dense=True)
        found = _judged(problem, lasso, objective, reached, unit)
    if not (reached.optimal and found.verdict.cause == "stalled"):
        return found
    # Rounding in a parameter that has run away can damp every step. A trust region copes with it.
    x, (free, active) = found.x.copy(), lasso.active(objective, found.x)
    x[free] = minimise(active, x[free], progress, Manner.BOLD, unit, warm=True)[0].point.x
    point = objective.slope(x)
    crossed = lasso.tilt(found.x) * (x - lasso.centre) < 0
    optimal = not crossed.any() and lasso.holds_zeros(point)
    return _judged(problem, lasso, objective, Reached(point, True), unit) if optimal else found


def _sharpened(
    problem: Problem,
    lasso: Lasso,
    rounded: Callable[[float], Objective],
    point: Point,
    unit: float,
    progress: Progress,
) -> Outcome:
    """Follow the optimum under an L1 prior as the likelihood's own kinks sharpen."""
    values: list[float] = []
    for digits in _DIGITS:
        objective = rounded(10.0**-digits)
        point, optimal, _ = proximal_newton(
            objective, lasso, objective.slope(point.x), unit, progress, dense=True
        )
        values.append(point.value + lasso.value(point.x))
        if _is_sharp(objective, point, values, 8):
            break
    x, collapsed, own = point.x, _keeps_falling(values), problem.objective
    if not (collapsed or _on_kink(problem, objective, x)):
        smooth = proximal_newton(own, lasso, own.slope(x), unit, progress)
        if smooth.optimal:
            return _judged(problem, lasso, own, smooth, unit)
    found = _judged(problem, lasso, objective, Reached(point, optimal), unit, collapsed)
    if optimal and not collapsed and found.verdict.cause not in ("converged", "ridge"):
        # The kinks may only be too sharp to probe.
        free, active = lasso.active(rounded(10.0**-_JUDGED), x)
        solution = minimise(active, x[free], progress, Manner.BOLD, unit, warm=True)[0]
        verdict = judge(problem, active, solution, unit, Held(objective, x, free))
        found = found._replace(verdict=verdict)
    sharp = own.slope(x)
    return found._replace(value=sharp.value + lasso.value(x), witness=sharp, kinked=not collapsed)


def _judged(
    problem: Problem,
    lasso: Lasso,
    objective: Objective,
    reached: Reached,
    unit: float,
    collapsed: bool = False,
) -> Outcome:
    """Judge the coordinates that are not zero, given whether the zeros are optimal."""
    point, optimal, model = reached
    free, active = lasso.active(objective, point.x)
    x, value = point.x[free], point.value + lasso.value(point.x)
    # Where errors can wait, so can the exact Hessian: the solver's own may confirm a clear pass.
    if optimal and model is not None and problem.is_large(len(free)):
        modelled = Point(x, value, (point.gradient + lasso.tilt(point.x))[free], model)
        if strict_root(active, modelled, unit) is not None:
            return Outcome(point.x, value, Verdict("converged"), point, scales(model), free)
    inner = (active.expand if active.size <= WIDE else active.slope)(x)
    peak = np.zeros(active.size) if inner.hessian is None else scales(inner.hessian)
    solution = Solution(inner, peak, collapsed=collapsed)
    verdict = judge(problem, active, solution, unit, Held(objective, point.x, free))
    if not optimal and verdict.status == "converged":
        verdict = Verdict("stalled")
    return Outcome(point.x, value, verdict, point, peak, free)
