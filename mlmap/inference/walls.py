"""The search for an optimum against a wall: a limit on rows' means that their link does not keep.

A barrier holds the search off the walls, and the optimum is followed as that barrier fades.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from mlmap.inference.problem import Problem
from mlmap.inference.verdict import Outcome
from mlmap.objective.base import Array, Objective
from mlmap.objective.roots import square_root

# Of the barrier, in nats a row. The last of the first ones leaves the optimum's shape as it is, and
# room enough beside the walls for a verdict's probes.
_FIRM, _FAINT = (1e-1, 1e-2, 1e-4), (1e-6, 1e-8)
_LOOSE = 1e6  # makes a move off the wall long beside the standard error of anything that it shifts


def along_walls(
    problem: Problem, stalled: Outcome, solve: Callable[[Problem], Outcome]
) -> Outcome | None:
    """Return the optimum that a `stalled` search missed, if walls may be what stopped it."""
    barrier, weights = problem.likelihood.barrier(), problem.likelihood.weights
    if barrier is None or not barrier.slope(problem.start).finite:
        return None
    weights = np.ones(barrier.length) if weights is None else weights

    def followed(found: Outcome | None, strengths: Sequence[float]) -> Outcome:
        for strength in strengths:
            priors = [*problem.priors, barrier.reweighted(strength * weights)]
            found = solve(replace(problem, priors=priors, start=start_after(found), warm=True))
        return cast(Outcome, found)

    def start_after(found: Outcome | None) -> Array:
        if found is None:
            return problem.start
        # What has run away would run further in each search, until its numbers gave out.
        x = found.restart(problem.layout.start)
        return x if barrier.reweighted(weights).slope(x).finite else found.x

    judged = followed(None, _FIRM)
    if (root := judged.verdict.root) is None or judged.verdict.failed:
        return None
    if (last := followed(judged, _FAINT)).verdict.failed:
        return None
    x = last.x
    free = np.arange(len(x)) if judged.free is None else judged.free

    def bends(objective: Objective, basis: Array) -> Array:
        return basis.T @ objective.restricted(x, free).expand(x[free]).hessian @ basis

    # As it fades, the barrier stiffens against a wall that holds, and slackens beside any other.
    stiffness, turn = np.linalg.eigh(bends(barrier.reweighted(_FAINT[-1] * weights), root))
    if not (held := stiffness > 1).any():
        return solve(replace(problem, start=start_after(last), warm=True))
    along, across = root @ turn[:, ~held], root @ turn[:, held]
    along = along @ square_root(bends(problem.objective, along), inverse=True)
    verdict = judged.verdict.with_edge("wall", along, _LOOSE * across)
    peak = stalled.peak if judged.free is None else judged.peak
    return Outcome(x, problem.value(x), verdict, problem.objective.slope(x), peak, judged.free)
