"""A regression's second maximum, near the likelihood's own, which a search from zero can miss.

Under a strong prior the signal may pass for noise, and a heavy-tailed prior has a peak of its own.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlmap.inference.problem import Problem
from mlmap.inference.verdict import Outcome
from mlmap.objective.base import Array
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.members import Members
from mlmap.objective.workers import row_slices
from mlmap.solvers.batched import Optima

_WIDEST = 200  # parameters, past which looking would cost as much as the fit
_HIGHER = 1e-3  # nats
_FLAT = 1e-6  # of an eigenvalue, on a unit diagonal
_CHANCE = 10.0  # a squared decrement that noise may leave, beyond one for each parameter


def _has_heavy_tails(problem: Problem) -> bool:
    return any(isinstance(prior, LinearLikelihood) for prior in problem.priors)  # so no parabola


def _may_have_two(problem: Problem) -> bool:
    is_regression = problem.nearly_convex and not problem.kinked
    bends = problem.layout.constrained.any() or _has_heavy_tails(problem)
    return bool(is_regression and problem.has_prior and bends and problem.layout.size <= _WIDEST)


def _is_held_back(problem: Problem, hessian: Array, gradient: Array, nobs: Any) -> Any:
    """Whether the likelihood, with these derivatives at a fit, gives cause to search again.

    Each may have a first axis of members. With few rows, the other maximum is an exact fit.
    """
    scale = np.sqrt(abs(hessian.diagonal(0, -1, -2))) + 1e-150
    values, vectors = np.linalg.eigh(
        np.nan_to_num(hessian / scale[..., None] / scale[..., None, :])
    )
    left = (np.vecmat(gradient / scale, vectors) ** 2 / np.maximum(values, _FLAT)).sum(-1)
    far = _has_heavy_tails(problem) & (left > _CHANCE + problem.layout.size)
    return (far | (values[..., 0] < -_FLAT)) & (nobs > 2 * problem.layout.size)


def higher_maximum(
    problem: Problem, outcome: Outcome, solve: Callable[[Problem], Outcome]
) -> Outcome:
    """Return `outcome`, or a higher maximum that lies nearer to the fit with no prior."""
    if not (outcome.verdict.cause == "converged" and _may_have_two(problem)):
        return outcome
    likelihood, x = problem.likelihood, outcome.x
    sample = likelihood.thinned(11)
    point = (sample or likelihood).expand(x)
    gradient = (likelihood.slope(x) if sample else point).gradient
    if not _is_held_back(problem, point.hessian, gradient, likelihood.total_weight or 0.0):
        return outcome
    free = solve(replace(problem, priors=[], lasso=None))
    if free.verdict.failed or free.verdict.cause == "exact":
        return outcome
    other = solve(replace(problem, start=free.restart(problem.layout.start), warm=True))
    return other if not other.verdict.failed and other.value < outcome.value - _HIGHER else outcome


def highest_of_many(
    problem: Problem, members: Members, solve: Callable[[Members, Sequence[Any]], Optima]
) -> Optima:
    """Return the same for each member of a batch, which `solve` fits under some priors."""
    found = solve(members, problem.priors)
    if not _may_have_two(problem) or not (held := _held_back(problem, members, found.x)).any():
        return found
    free, moved = solve(members, []), copy.copy(members)
    moved.start = np.where(free.clear[:, None] & ~np.isnan(members.start), free.x, members.start)
    other = solve(moved, problem.priors)
    clear = found.clear & (~held | (free.clear & other.clear))
    higher = held & (other.value < found.value - _HIGHER)
    for field, its in zip(found, other):
        field[higher] = its[higher]
    return found._replace(clear=clear)


def _held_back(problem: Problem, members: Members, x: Array) -> Array:
    expand, nobs = members.expander([], None), members.weights.sum(1)

    def among(part: slice) -> Array:
        found = expand(np.r_[part], x[part])
        return _is_held_back(problem, found[:, :-1, :-1], found[:, -1, :-1], nobs[part])

    return np.concatenate([among(part) for part in row_slices(len(x), members.n_seats)])
