"""Which of many exact fits a prior prefers.

A search that follows the noise down to nothing loses the prior in rounding. So the noise is lowered
in stages, for as long as that moves the rest.
"""

from collections.abc import Callable

import numpy as np

from mlmap.inference.pins import as_edge, with_pins
from mlmap.inference.problem import Problem
from mlmap.inference.verdict import Outcome

_STAGE = 2.5  # in the logarithm of the noise
_FEWEST = 3  # stages, after which the noise is plainly on its way to zero


def likeliest_exact(
    problem: Problem, outcome: Outcome, solve: Callable[[Problem], Outcome]
) -> Outcome:
    """Return `outcome`, or if it is one of many exact fits, the one that the prior prefers."""
    verdict, x = outcome.verdict, problem.start.copy()
    many = verdict.has_ridge or problem.has_few_rows
    if not (verdict.cause == "exact" and problem.has_prior and many):
        return outcome
    axes = verdict.axes if outcome.free is None else outcome.free[verdict.axes]
    x[axes], journey = problem.layout.start[axes], (outcome.x - problem.layout.start)[axes]
    for stage in range(int(abs(journey).max() / _STAGE)):
        pinned = solve(with_pins(problem, x, axes))
        if pinned.verdict.cause not in ("converged", "edge"):  # the prior does not choose
            break
        move, rest = (abs(np.delete(part, axes)).max() for part in (pinned.x - x, pinned.x))
        if stage >= _FEWEST and move <= 1e-4 * rest:
            return as_edge(problem, pinned, axes, "exact")
        x = pinned.x.copy()
        x[axes] += _STAGE * journey / abs(journey).max()
    return outcome
