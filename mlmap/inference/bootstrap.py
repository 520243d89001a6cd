"""Refit on rows, or clusters, drawn with replacement."""

from typing import Any

import numpy as np

from mlmap.errors import warn, whole
from mlmap.inference.nearby import nearby_optimum, nearby_ridge
from mlmap.inference.problem import Options, Problem
from mlmap.inference.record import inestimable
from mlmap.inference.sandwich import check_clusters, cluster_codes
from mlmap.inference.search import search
from mlmap.inference.solved import Solved
from mlmap.objective.base import Array
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.linear_members import LinearMembers
from mlmap.objective.members import Members, TracedMembers, is_small
from mlmap.objective.workers import row_slices, serial_blas
from mlmap.randomness import generator
from mlmap.solvers.batched import solve_many
from mlmap.solvers.progress import Progress

_WORTH_COMPILING = 500  # refits
_AT_ONCE = 2**21  # weights that are drawn


def bootstrap(
    solved: Solved, draws: int, seed: int, cluster: Any, show: bool | None
) -> tuple[Array, Array]:
    """Return the natural values of each refit, one a row, with NaN for what it left unknown.

    Also return the share of refits in which each value ran to an edge.
    """
    whole("draws", draws, 2)
    problem, layout = solved.problem, solved.layout
    likelihood, random = problem.likelihood, generator(seed)
    if likelihood.n_rows is None:
        raise ValueError(
            "The bootstrap needs one log-density a row, but the function returns a total."
        )
    likelihood.require_independent(solved.x, "The bootstrap")
    weights = np.ones(likelihood.n_rows) if likelihood.weights is None else likelihood.weights
    codes = None
    if cluster is not None:
        (part,) = solved.rows.parts()
        codes, ids = cluster_codes(part.column(cluster, "cluster"), weights)
        check_clusters(len(ids))
    # A frequency weight stands for that many rows, each of which is drawn on its own.
    units = weights if codes is None else (np.bincount(codes, weights) > 0).astype(float)
    if abs(units - units.round()).max() > 1e-9:
        raise ValueError("The bootstrap draws rows, so weights must be whole numbers of them.")
    start = solved.x if solved.verdict.status == "converged" else problem.start
    values = np.full((draws, len(layout.names)), np.nan)
    at_edge = np.zeros(len(layout.names))
    with Progress(show, "bootstrap", draws) as progress, serial_blas():
        for part in row_slices(draws, max(_AT_ONCE // len(weights), 1)):
            shares, block = units / units.sum(), values[part]
            counts = random.multinomial(round(units.sum()), shares, len(block)).astype(float)
            counts = counts if codes is None else counts[:, codes] * weights
            for k in _together(solved, counts, block, progress):
                block[k], ran_away = _estimates(problem.reweighted(counts[k], start), solved)
                at_edge += ran_away
                progress.step()
    return values, at_edge / draws


def _together(solved: Solved, weights: Array, values: Array, progress: Progress) -> Array:
    """Fill in the `values` of the refits that a batch can settle, and return the other ones."""
    problem = solved.problem
    smooth = solved.verdict.status == "converged" and not solved.outcome.kinked
    members = _members(problem, weights, solved.x) if smooth and problem.can_batch else None
    if members is None:
        return np.arange(len(weights))
    with np.errstate(all="ignore"):
        x, _, _, clear = solve_many(members, problem.priors, None, progress)
    values[clear] = solved.layout.values(x)[clear]
    return np.flatnonzero(~clear)


def _members(problem: Problem, weights: Array, x: Array) -> Members | None:
    """Return the likelihood under each line of `weights`, unless single fits would be quicker."""
    rows, start = problem.likelihood, np.tile(x, (len(weights), 1))
    many = len(weights) >= _WORTH_COMPILING
    if isinstance(rows, LinearLikelihood):
        return LinearMembers(rows, weights, start).in_best_form(problem.priors, False, many)
    if not (many and rows.placement is None and is_small(rows.length, rows.size)):
        return None
    graph, block = rows.as_function().whole()
    return TracedMembers(graph, block._replace(weights=weights), [False] * len(block.arrays), start)


def _estimates(problem: Problem, original: Solved) -> tuple[Any, Any]:
    layout, found = problem.layout, nearby_optimum(problem, original.outcome)
    if found is not None:
        return layout.values(found.x), False
    if ridge := nearby_ridge(problem, original.outcome):
        root, null = (layout.push(ridge[0], part) for part in ridge[1:])
        return np.where(inestimable(null, root), np.nan, layout.values(ridge[0])), False
    refit = Solved(problem, search(problem, Options(), Progress(False)))
    if refit.verdict.status == "not_converged":
        return np.nan, False
    # A runaway estimate is kept: it is an extreme draw, and dropping it would bias the rest.
    parts = refit.verdict.loose, refit.verdict.null, refit.verdict.root
    loose, null, root = (layout.push(refit.x, refit.embedded(part)) for part in parts)
    return np.where(inestimable(null, root), np.nan, refit.values), inestimable(loose, root)


def percentiles(draws: Array, level: float) -> tuple[Array, Array]:
    """Return the standard deviation of each column of `draws`, and its percentile limits."""
    usable = np.isfinite(draws).mean(0)
    if ((usable > 0) & (usable < 0.95)).any():
        warn(
            f"Up to {1 - usable[usable > 0].min():.0%} of the bootstrap refits gave no estimate "
            "and were left out, so these intervals may be too narrow. Try method='profile'."
        )
    errors, ends = np.full(len(usable), np.nan), np.full((2, len(usable)), np.nan)
    known = np.isfinite(draws).sum(0) > 1
    errors[known] = np.nanstd(draws[:, known], 0, ddof=1)
    tails = [(1 - level) / 2, (1 + level) / 2]
    ends[:, known] = np.nanquantile(draws[:, known], tails, 0, method="weibull")
    return errors, ends
