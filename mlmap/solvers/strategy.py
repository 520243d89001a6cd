"""Choose among the solvers from the shape of a problem."""

import numpy as np

from mlmap.objective.base import Array, Objective, Point
from mlmap.objective.roots import whiten
from mlmap.solvers.conjugate import newton_cg
from mlmap.solvers.local import Manner, Solution, blur, is_quadratic, scales
from mlmap.solvers.progress import Progress
from mlmap.solvers.quasi_newton import quasi_newton
from mlmap.solvers.secant import approach
from mlmap.solvers.trust_region import CLOSE, EXACT, SLOW_EIGENBASIS, trust_region

WIDE = 600  # past this many parameters, Newton steps are matrix-free
# Every so many rows make the subsample. Primes, so as not to fall in step with periodic data.
_STRIDES, _DEEPER = (11, 5), (41, 23, 11, 5)
_DENSE_STEPS = 4  # that show whether a search is bound for a bowl
_AFTER_HESSIAN = 5  # steps, that a search takes from a new and exact seed


class NotFinite(Exception):
    """The objective or its derivatives are not finite at the start."""


def unit_of(point: Point) -> float:
    """Return a change in the objective that matters: a nat, or less for a tiny objective."""
    return min(1.0, abs(point.value)) or 1.0


def started(point: Point) -> Point:
    """Return `point` if a solver can start from it."""
    if not point.finite:
        raise NotFinite
    return point


def minimise(
    objective: Objective,
    x: Array,
    progress: Progress,
    manner: Manner,
    unit: float | None = None,
    warm: bool = False,
    few_rows: bool = False,
) -> tuple[Solution, float]:
    """Minimise from `x`, and also return the `unit_of` the start.

    A `warm` start is already close, so no subsample is fitted. With `few_rows` beside the
    parameters, a product with the Hessian costs far less than its eigenvectors.
    """
    if objective.size > WIDE:
        point = started(objective.slope(x))
        unit = unit or unit_of(point)
        return newton_cg(objective, point, unit, progress, manner is Manner.BOLD), unit
    start = x
    x, solution = (x, None) if warm else _by_subsample(objective, x, progress, manner, 1.0)
    if solution is not None:
        return solution, 1.0
    point = objective.expand(x)
    if not point.finite and x is not start:
        point = objective.expand(start)
    point = started(point)
    unit = unit or unit_of(point)
    if few_rows and objective.size > SLOW_EIGENBASIS:
        return _past_eigenvectors(objective, point, unit, progress, manner), unit
    if not objective.costly_curvature:
        return trust_region(objective, point, unit, progress, manner), unit
    peak, whitener = scales(point.hessian), whiten(point.hessian)
    if whitener is None:
        point = approach(objective, point, unit, progress, manner, CLOSE / 100)
        whitener = whiten(point.hessian)
    # With rows enough for a subsample, one probe may confirm a seed in place of another Hessian.
    from_subsample = x is not start
    for probing in (from_subsample, False):  # each Hessian serves for many steps
        if whitener is None or np.sum((point.gradient @ whitener) ** 2) < CLOSE * unit:
            break
        enough = _nearly_exact(point) if probing else CLOSE * unit / 100
        last, minimum = quasi_newton(objective, point, whitener, enough, progress, 50)
        if probing and minimum and is_quadratic(objective, last, whitener, [1e-2]):
            return Solution(minimum, peak, last), unit
        point = objective.expand((minimum or last).x)
        whitener = whiten(point.hessian) if point.finite else None
    solution = trust_region(objective, point, unit, progress, manner, CLOSE)
    return solution._replace(peak=np.maximum(peak, solution.peak)), unit


def _past_eigenvectors(
    objective: Objective, point: Point, unit: float, progress: Progress, manner: Manner
) -> Solution:
    """Take a few dense steps. If they reach no bowl, go most of the way without a matrix."""
    first = trust_region(objective, point, unit, progress, manner, most=_DENSE_STEPS)
    point, peak = first.point, first.peak
    if whiten(point.hessian) is None:
        rough = newton_cg(objective, point._replace(hessian=None), unit, progress, True)
        if (nearer := objective.expand(rough.point.x)).finite:
            point, peak = nearer, np.maximum(peak, rough.peak)
    solution = trust_region(objective, point, unit, progress, manner)
    return solution._replace(peak=np.maximum(peak, solution.peak))


def _by_subsample(
    objective: Objective, x: Array, progress: Progress, manner: Manner, thinning: float
) -> tuple[Array, Solution | None]:
    """Fit a subsample, then all rows by BFGS from its Hessian: a few passes in all.

    Returns a better start, and a solution only if nothing raised a doubt. `thinning` is how many
    rows of the data each row of `objective` stands for.
    """
    stride, sample = next(
        (
            (k, sample)
            for k in (_STRIDES if thinning == 1 else _DEEPER)
            if (sample := objective.thinned(k)) is not None
        ),
        (1, None),
    )
    if sample is None:
        return x, None
    seed = _rough_fit(sample, x, manner, thinning * stride)
    if seed is None or blur(seed) > 1:  # as when it has fallen down a spike
        return x, None
    whitener = whiten(seed.hessian)
    sound = whitener is not None and (thinning > 1 or is_quadratic(sample, seed, whitener, [1.0]))
    if not sound and manner is not Manner.BOLD:
        return x, None
    point = objective.slope(seed.x)
    # A row that the subsample never saw may lie far out on an exponential.
    surprising = point.value - seed.value > abs(seed.value)
    if not point.finite or (surprising and point.value > objective.slope(x).value):
        return x, None
    exact_seed = thinning == 1 and not objective.costly_curvature
    if whitener is None or (exact_seed and not sound):
        return seed.x, None
    if exact_seed:
        # The exact Hessian costs little more than a pass, and is the better seed: the more so
        # after one step, which is all that the subsample's own is good for.
        nearer = objective.expand(point.x - whitener @ (point.gradient @ whitener))
        point = (
            nearer if nearer.finite and nearer.value <= point.value else objective.expand(seed.x)
        )
        if not point.finite:
            return x, None
        if (whitener := whiten(point.hessian)) is None:
            return point.x, None
    enough = _nearly_exact(point) if thinning == 1 else _sampling_noise(objective, thinning)
    patience = 10 if exact_seed else 25
    worth = objective.hessian_cost + _AFTER_HESSIAN
    witness, minimum = quasi_newton(objective, point, whitener, enough, progress, patience, worth)
    if minimum is None or not sound:
        return witness.x, None
    return minimum.x, Solution(minimum, scales(seed.hessian), witness)


def _rough_fit(sample: Objective, x: Array, manner: Manner, thinning: float) -> Point | None:
    """Fit a subsample only as closely as it resembles the whole, and expand there.

    Stopping early also keeps a level with no events in the subsample from running far away.
    """
    quiet = Progress(False)
    x, solution = _by_subsample(sample, x, quiet, manner, thinning)
    point = sample.expand(x)
    if not point.finite:
        return None
    if solution is not None:
        return point
    enough, unit = _sampling_noise(sample, thinning), unit_of(point)
    if sample.costly_curvature:
        if manner is not Manner.BOLD:  # short steps are many
            point = approach(sample, point, unit, quiet, manner, enough)
        enough *= 10  # each step costs a Hessian, and within the noise itself it buys nothing
    return trust_region(sample, point, unit, quiet, manner, enough).point


def _nearly_exact(point: Point) -> float:
    """Return a squared decrement that leaves each estimate within about 1e-5 standard errors."""
    return float(np.clip(1e-17 * len(point.x) ** 2 * abs(point.value), EXACT, 1e-7))


def _sampling_noise(sample: Objective, thinning: float) -> float:
    """Return a small share of the squared decrement that subsampling itself leaves."""
    return 0.1 * sample.size * thinning
