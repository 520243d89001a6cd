"""Choose the scale of a normal prior by maximising Laplace's evidence."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from mlmap.errors import warn
from mlmap.inference.problem import Options, Problem
from mlmap.inference.search import search
from mlmap.inference.solved import Solved
from mlmap.objective.base import Array, require_dense
from mlmap.objective.workers import serial_blas
from mlmap.priors.terms import Assignment, with_priors
from mlmap.solvers.progress import Progress

_SPACING, _LONGEST = 2.0, 100  # of the grid of log-scales
_SLIGHT = 1e-6  # nats


def at_scale(assignment: Assignment, scale: float) -> Assignment:
    """Return the priors with every open scale set to `scale`."""
    return [(replace(p, scale=scale) if p.is_open else p, entries) for p, entries in assignment]


def best_scale(problem: Problem, assignment: Assignment, show: bool | None) -> float:
    """Return the one scale, shared by the open priors, at which the evidence is greatest."""
    from scipy.optimize import minimize_scalar

    require_dense(problem.layout.size)
    grid = _grid(problem, assignment)
    with Progress(show, "evidence") as progress, serial_blas(), np.errstate(invalid="ignore"):
        loss = _minus_evidence(problem, assignment, progress)
        usual = len(grid)
        while min(grid, key=loss) == grid[-1] and len(grid) < _LONGEST:
            grid.append(grid[-1] + _SPACING)
        if len(grid) > usual and loss(grid[-1]) == np.inf:
            grid = _before_last_rise(grid[:-1], loss)
        lowest = min(grid, key=loss)
        # Columns of very different sizes can make several peaks.
        peaks = [
            minimize_scalar(loss, (low, middle, high), tol=1e-6 / (1 + abs(middle))).x
            for low, middle, high in zip(grid, grid[1:], grid[2:])
            if loss(middle) < min(loss(low), loss(high))
            and (middle == lowest or loss(low) + loss(high) < np.inf)
        ]
        best = min([*grid, *peaks], key=loss)
    if loss(best) == np.inf:
        raise ValueError(
            'Normal(scale="evidence") needs a smooth, strict maximum, and no scale gave one.'
        )
    if best == grid[0]:
        warn(
            "The evidence is greatest at a prior scale of zero: it favours leaving these terms out."
        )
    return float(np.exp(best))


def _before_last_rise(grid: list[float], loss: Callable[[float], float]) -> list[float]:
    """Return the grid without the end at which the evidence only rises, until no fit is left."""
    falls = [k for k in range(1, len(grid)) if loss(grid[k]) > loss(grid[k - 1]) + _SLIGHT]
    if not falls:
        raise ValueError(
            'Normal(scale="evidence") has no best scale: the evidence keeps rising with it, as it '
            "does when the predictors separate the outcomes perfectly. Give the scale as a number."
        )
    return grid[: falls[-1] + 1]


def _grid(problem: Problem, assignment: Assignment) -> list[float]:
    """Return log-scales from far below any standard error to far above what one row resolves."""
    entries = np.concatenate([entries for prior, entries in assignment if prior.is_open])
    curvature = abs(problem.likelihood.curvature(problem.start).diagonal())
    curvature = curvature[np.isin(problem.layout.owners, entries) & (curvature > 0)]
    if not len(curvature):
        raise ValueError('Normal(scale="evidence") applies to no coefficient that the data inform.')
    rows = problem.likelihood.total_weight or 1.0
    low, high = np.log([1e-3 / curvature.max() ** 0.5, 10 * (rows / curvature.min()) ** 0.5])
    return np.arange(low, high, _SPACING).tolist()


def _minus_evidence(
    problem: Problem, assignment: Assignment, progress: Progress
) -> Callable[[float], float]:
    """Return that as a function of the log-scale. Each fit starts from the nearest before it."""
    optima: dict[float, Array] = {}

    @cache
    def loss(log_scale: float) -> float:
        near = problem
        if optima:
            start = optima[min(optima, key=lambda other: abs(other - log_scale))]
            near = replace(problem, start=start, warm=True)
        posterior = with_priors(near, at_scale(assignment, np.exp(log_scale)))
        outcome = search(posterior, Options(), Progress(False))
        progress.step()
        if outcome.verdict.status != "converged":
            return np.inf
        optima[log_scale] = outcome.x
        return float(np.nan_to_num(-Solved(posterior, outcome).log_evidence(), nan=np.inf))

    return loss
