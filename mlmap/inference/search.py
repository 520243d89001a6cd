"""Solve a problem and judge the answer, trying again for as long as the verdict gives cause."""

from dataclasses import replace
from functools import partial

import numpy as np

from mlmap.inference.exact import likeliest_exact
from mlmap.inference.kinked import by_proximal, by_rounding
from mlmap.inference.modes import higher_maximum
from mlmap.inference.problem import Options, Problem
from mlmap.inference.runaway import is_held, short_of_rounding
from mlmap.inference.verdict import Outcome, Verdict, judge
from mlmap.inference.walls import along_walls
from mlmap.objective.base import Array, Objective, Point
from mlmap.objective.workers import serial_blas
from mlmap.randomness import generator
from mlmap.solvers.local import Manner, Solution, filled, scales
from mlmap.solvers.progress import Progress
from mlmap.solvers.stochastic import descend
from mlmap.solvers.strategy import WIDE, NotFinite, minimise, started, unit_of
from mlmap.solvers.trust_region import trust_region

_ESCAPES = 6
_STUCK = ("stalled", "ridge", "flat")  # what an optimum on a kink can look like
# How each further search sets out, and how far it moves the start, as a share of its size.
_RETRIES = (
    (Manner.WARY, 0.01),
    (Manner.CAUTIOUS, 0.03),
    (Manner.BOLD, 0.03),
    (Manner.WARY, 0.1),
    (Manner.CAUTIOUS, 0.1),
    (Manner.CAUTIOUS, 0.2),
    (Manner.WARY, 0.3),
)
_FINE = 1e-10  # nats: the unit of a search whose whole loss may be tiny
_LONG_PATH = 20  # steps
_LEVEL = 1e-5  # nats a row: well above what rounding hides of the way to an edge
_PATIENCE = 6000  # steps, after which there are no more retries


def search(problem: Problem, options: Options, progress: Progress) -> Outcome:
    """Return the best outcome of the starts. Raises ValueError if the first cannot be made."""
    with np.errstate(all="ignore"), serial_blas():
        try:
            best = _from_one_start(problem, options, progress)
        except NotFinite:
            raise problem.explain_start() from None
        if options.starts == 1:
            return best
        random, first = generator(options.seed), best
        for attempt in range(1, options.starts):
            best = _better(
                best, _from_elsewhere(problem, options, progress, first, random, attempt)
            )
        return best


def search_to_report(problem: Problem, options: Options, progress: Progress) -> Outcome:
    """Return the same, at the further cost of looking for a fit that the prior prefers."""
    best, solve = search(problem, options, progress), partial(_first_search, progress=progress)
    if options.solver is not None:
        return best
    with np.errstate(all="ignore"), serial_blas():
        return likeliest_exact(problem, higher_maximum(problem, best, solve), solve)


def _better(best: Outcome, other: Outcome | None) -> Outcome:
    """Prefer any maximum to a spike or a failure, and otherwise the clearly higher one."""
    if other is None or (other.verdict.failed and not best.verdict.failed):
        return best
    if best.verdict.failed and not other.verdict.failed:
        return other
    return other if other.value < best.value - 1e-9 * (1 + abs(best.value)) else best


def _from_elsewhere(
    problem: Problem,
    options: Options,
    progress: Progress,
    first: Outcome,
    random: np.random.Generator,
    attempt: int,
) -> Outcome | None:
    """Fit from a random start: in turn a few rows' worth of error away, and as far as its size."""
    start = problem.start
    spread = np.maximum(abs(start), 1.0)
    if attempt % 2 and not first.verdict.failed and first.free is None:
        one_row = np.sqrt(problem.likelihood.total_weight or 1.0) / filled(first.peak, first.x)
        spread = np.maximum(2 * one_row, abs(first.x - start))
    jump = spread * random.standard_normal(len(start))
    for share in 0.5 ** np.arange(8):
        try:
            return _from_one_start(replace(problem, start=start + share * jump), options, progress)
        except NotFinite:
            continue
    return None


def _from_one_start(problem: Problem, options: Options, progress: Progress) -> Outcome:
    if options.solver is not None:
        return _by_optimiser(problem, options, progress)
    solve = partial(_first_search, progress=progress)
    best = solve(problem)
    if best.verdict.cause == "stalled":
        best = along_walls(problem, best, solve) or best
    if problem.lasso is not None:
        return best
    if best.verdict.cause in _STUCK and not problem.kinked:
        rounded = _by_kinks(problem, best.x, best.peak, progress)
        best = (
            rounded
            if rounded and rounded.value < best.value + 1e-7 * (1 + abs(best.value))
            else best
        )
    return _second_opinions(problem, best, progress)


def _first_search(problem: Problem, progress: Progress) -> Outcome:
    if problem.lasso is not None:
        solve = partial(by_proximal, progress=progress)
        return short_of_rounding(problem, solve(problem), solve)
    start, manner = problem.start, Manner.BOLD if problem.nearly_convex else Manner.CAUTIOUS
    best = _by_kinks(problem, start, np.zeros(len(start)), progress) if problem.kinked else None
    return best or _by_newton(problem, progress, manner)


def _by_kinks(problem: Problem, x: Array, peak: Array, progress: Progress) -> Outcome | None:
    """Search with the kinks rounded. An optimum that is on none of them is judged as it is."""
    found = by_rounding(problem, x, peak, progress)
    if found is None or found.kinked or found.verdict.cause in ("exact", "spike"):
        return found
    return _by_newton(problem, progress, Manner.BOLD, found.x)


def _second_opinions(problem: Problem, best: Outcome, progress: Progress) -> Outcome:
    """Search again from nearby, where the first search may have taken a wrong turn.

    With several maxima, a plateau or a ridge is often just that, and so is the end of a long
    path. Then a small problem is tried until one answer has come up twice. One coordinate at its
    limit is no such sign, and stands if the two most distant searches make for it too.
    """
    start, bold, rows = problem.start, problem.nearly_convex, problem.likelihood.n_rows or 0
    large = problem.objective.costly_curvature and (len(start) > 16 or rows * len(start) > 2**21)
    thorough = not (bold or best.kinked or large or len(start) > WIDE)
    suspects = (*_STUCK, "edge") if thorough else ("stalled",)
    unconfirmed = thorough and len(progress.history) > _LONG_PATH and rows * len(start) < 1e5
    if best.verdict.cause not in suspects and not unconfirmed:
        return best
    random, scale = generator(), filled(best.peak, start)

    def moved(spread: float) -> Problem:
        # Exactly on a special value, such as zero, even the derivatives can mislead.
        nudge = np.minimum(1e-3 / scale, 1e-2 * (1 + abs(start))) + spread * abs(start)
        near = start + nudge * random.uniform(-1, 1, len(start))
        return replace(problem, start=near, patient=thorough)

    lone = (
        best.verdict.cause == "edge" and len(best.verdict.axes) == best.verdict.loose.shape[1] == 1
    )
    if lone and all(_heads_for(best, moved(spread), manner) for manner, spread in _RETRIES[-2:]):
        return best
    for manner, spread in _RETRIES if thorough else _RETRIES[:1]:
        doubtful = best.verdict.cause in suspects or (
            unconfirmed and best.verdict.cause == "converged"
        )
        if not doubtful or progress.count > _PATIENCE:
            break
        if _heads_for(best, nudged := moved(spread), manner):
            continue
        try:
            other = _by_newton(nudged, progress, manner)
        except NotFinite:
            continue
        gain = best.value - other.value
        if best.verdict.cause == "converged":  # only a clearly higher maximum displaces a maximum
            unconfirmed = abs(gain) > 0.1
            best = other if gain > 0.1 and other.verdict.cause == "converged" else best
        elif best.verdict.cause == "flat" and other.verdict.cause == "edge" and gain > -1e-4:
            best = other  # rounding had made a floor of the way to that edge
        elif (gain > 1e-4 and other.verdict.cause != "spike") or (
            best.verdict.failed and gain > -1e-6
        ):
            best = other  # even if it is no maximum: a lower one would mislead
    return best


def _heads_for(edge: Outcome, problem: Problem, manner: Manner) -> bool:
    """Whether a search levels off just short of that edge, which spares the way to its limit."""
    if edge.verdict.cause != "edge":
        return False
    point = problem.objective.expand(problem.start)
    if not point.finite:
        return False
    unit, level = unit_of(point), _LEVEL * np.clip(problem.likelihood.length, 100, 1e5)
    point = trust_region(problem.objective, point, unit, Progress(False), manner, level).point
    return bool(level / 10 < (point.value - edge.value) / unit < 3 * level)


def _by_newton(
    problem: Problem, progress: Progress, manner: Manner, near: Array | None = None
) -> Outcome:
    """Minimise from `near` or the start, but no further than the function keeps its digits."""
    found = _until_judged(problem, progress, manner, near)
    solve = partial(_until_judged, progress=progress, manner=Manner.BOLD)
    if is_held(problem, found):
        closer = solve(problem, near=found.x, unit=_FINE)
        found = closer if closer.verdict.cause == "converged" else found
    return short_of_rounding(problem, found, solve)


def _until_judged(
    problem: Problem,
    progress: Progress,
    manner: Manner,
    near: Array | None = None,
    unit: float | None = None,
) -> Outcome:
    """Minimise, and go on from any better place that the verdict finds."""
    objective, x, explored = problem.objective, problem.start if near is None else near, False
    warm = problem.warm or near is not None
    peak, value = np.zeros(len(x)), np.inf
    few_rows = problem.nearly_convex and problem.has_few_rows
    for attempt in range(_ESCAPES):
        before = progress.count
        try:
            solution, unit = minimise(
                objective, x, progress, manner, unit, warm or attempt > 0, few_rows
            )
        except NotFinite:
            if not attempt:
                raise
            break
        peak, point = np.maximum(peak, solution.peak), solution.point
        verdict = judge(problem, objective, solution._replace(peak=peak), unit)
        improved, value = point.value < value - 1e-6 * unit, point.value
        if verdict.better is not None and (improved or not explored):
            x, problem, explored = verdict.better, replace(problem, start=verdict.better), True
        elif verdict.cause == "stalled" and improved and progress.count - before < 1000:
            x = point.x  # a fresh scale frees a search that a steep region has left too cautious
        else:
            break
    return Outcome(point.x, point.value, verdict, solution.witness or point, peak)


def _by_optimiser(problem: Problem, options: Options, progress: Progress) -> Outcome:
    objective, start = problem.objective, problem.start
    unit = unit_of(started(objective.slope(start)))
    scale = np.ones(objective.size) if problem.scale is None else problem.scale
    x = descend(
        options.solver,
        problem.likelihood,
        problem.priors,
        problem.lasso,
        start,
        scale,
        options.seed,
        progress,
    )
    point, peak, verdict = objective.slope(x), np.zeros(len(x)), Verdict("budget")
    # Steps that ignore an L1 term's kink never reach its zeros, and so never its optimum.
    if not point.finite or (problem.lasso is None and _may_be_stationary(objective, point)):
        point = objective.expand(x) if point.finite and len(x) <= WIDE else point
        peak = peak if point.hessian is None else scales(point.hessian)
        verdict = judge(problem, objective, Solution(point, peak), unit)
    verdict = Verdict("budget") if verdict.cause == "stalled" else verdict
    return Outcome(
        x, point.value + (problem.lasso.value(x) if problem.lasso else 0.0), verdict, point, peak
    )


def _may_be_stationary(objective: Objective, point: Point) -> bool:
    """Rule out most unfinished runs by the gain along the gradient alone, at one product's cost."""
    gradient = point.gradient
    bend = gradient @ objective.curvature(point.x).times(gradient[:, None])[:, 0]
    return bool((gradient @ gradient) ** 2 <= 1e-4 * abs(bend))
