"""Choose the scale of a normal prior by maximising Laplace's evidence."""

from dataclasses import replace

import numpy as np

from mlmap.errors import warn
from mlmap.inference.problem import Options, Problem
from mlmap.inference.search import search
from mlmap.inference.solved import Solved
from mlmap.objective.base import require_dense
from mlmap.priors.terms import Assignment, with_priors
from mlmap.solvers.progress import Progress


def at_scale(assignment: Assignment, scale: float) -> Assignment:
    """Return the priors with every open scale set to `scale`."""
    return [(replace(p, scale=scale) if p.is_open else p, entries) for p, entries in assignment]


def best_scale(problem: Problem, assignment: Assignment, show: bool | None) -> float:
    """Return the one scale, shared by the open priors, at which the evidence is greatest."""
    from scipy.optimize import minimize_scalar

    require_dense(problem.layout.size)
    start = problem.start
    entries = np.concatenate([entries for prior, entries in assignment if prior.is_open])
    curvature = abs(problem.likelihood.curvature(start).diagonal())
    curvature = curvature[np.isin(problem.layout.owners, entries) & (curvature > 0)]
    if not len(curvature):
        raise ValueError('Normal(scale="evidence") applies to no coefficient that the data inform.')
    with Progress(show, "evidence") as progress:

        def loss(log_scale: float) -> float:
            nonlocal start
            posterior = with_priors(
                replace(problem, start=start), at_scale(assignment, np.exp(log_scale))
            )
            outcome = search(posterior, Options(), Progress(False))
            progress.step()
            if outcome.verdict.status != "converged":
                return np.inf
            start = outcome.x
            return float(np.nan_to_num(-Solved(posterior, outcome).log_evidence(), nan=np.inf))

        # From far below any standard error to far above what a single row can resolve.
        rows = problem.likelihood.total_weight or 1.0
        grid = list(
            np.arange(
                np.log(1e-3 / curvature.max() ** 0.5),
                np.log(10 * (rows / curvature.min()) ** 0.5),
                1.0,
            )
        )
        losses = [loss(value) for value in grid]
        while np.argmin(losses) == len(grid) - 1 and len(grid) < 200:
            grid.append(grid[-1] + 1)
            losses.append(loss(grid[-1]))
        k = int(np.argmin(losses))
        if losses[k] == np.inf:
            raise ValueError(
                'Normal(scale="evidence") needs a smooth, strict maximum, and no scale gave one.'
            )
        if k == 0:
            warn(
                "The evidence is greatest at a prior scale of zero: it favours leaving these terms "
                "out."
            )
            return float(np.exp(grid[0]))
        with np.errstate(invalid="ignore"):
            found = minimize_scalar(
                loss, bounds=(grid[k] - 1, grid[k] + 1), options={"xatol": 1e-6}
            )
    return float(np.exp(found.x))
