"""Fit any likelihood: check the input, build the objective, solve and judge."""

import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mlmap.errors import FitError, warn
from mlmap.inference.problem import Options, Problem
from mlmap.inference.result import Fit
from mlmap.inference.search import search_to_report
from mlmap.inference.solved import Solved
from mlmap.inference.verdict import FAILURES, Outcome
from mlmap.objective.base import Array, Likelihood
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.parameters import Layout
from mlmap.objective.streams import Stream
from mlmap.objective.team import Team
from mlmap.priors.evidence import at_scale, best_scale
from mlmap.priors.terms import Assignment, with_priors
from mlmap.priors.user import assigned, with_log_prior
from mlmap.reading import UserRows, user_likelihood
from mlmap.solvers.progress import Progress


def fit(
    log_likelihood: Callable[[Any, Any], Any],
    init: Any,
    data: Any = None,
    *,
    log_prior: Any = None,
    weights: Any = None,
    nobs: float | None = None,
    solver: Any = None,
    starts: int = 1,
    seed: int = 0,
    device: Any = None,
    on_failure: str = "raise",
    progress: bool | None = None,
) -> Fit:
    """Maximise a log-likelihood, plus a log-prior if there is one, and judge the answer.

    Parameters
    ----------
    log_likelihood : callable
        ``log_likelihood(params, data)``, written with ``jax.numpy``. It gets all the data and
        returns one log-density a row, or one total. Without `data` it may take ``params`` alone.
    init : pytree
        Starting values. A leaf may be wrapped in `positive`, `interval`, `simplex`, `ordered`,
        `covariance` or `fixed`.
    data : pytree of arrays or data frame, optional
        A frame arrives as a dict of its numeric columns.
    log_prior : callable, prior or dict of priors, optional
        ``log_prior(params)``, added once. A prior from `mlmap.priors` covers every parameter; a
        dict gives priors by name.
    weights : array_like or str, optional
        Frequency weights: how many times each row counts.
    nobs : float, optional
        The n of the BIC. By default the number of values returned, or the sum of the weights.
    solver : optional
        Normally left out. An optax optimiser, or `sgd` of one.
    starts : int, default 1
        How many starts to try: `init`, then random ones around it. The best maximum is kept.
    seed : int, default 0
        For random starts and minibatches.
    device : {"cpu", "gpu"}, JAX device or list of them, optional
        Where to compute. By default a GPU is used if there is one and the job is large.
    on_failure : {"raise", "return"}
        What to do with a fit that has no maximum.
    progress : bool, optional
        Whether to show a bar. By default one appears after two seconds.

    Returns
    -------
    Fit

    Raises
    ------
    FitError
        If there is no maximum, or none was found.

    Examples
    --------
    >>> import mlmap
    >>> from jax.scipy.stats import norm
    >>> def log_likelihood(params, y):
    ...     return norm.logpdf(y, params["mean"], params["sd"])
    >>> fit = mlmap.fit(log_likelihood, {"mean": 0.0, "sd": mlmap.positive(1.0)}, [1.0, 3.0, 8.0])
    >>> fit.status, round(float(fit.params["mean"]), 6)
    ('converged', 4.0)
    """
    options = Options(solver, starts, seed, device, on_failure, progress)
    team = Team.of(device)
    with team.together():
        result = fitted(
            log_likelihood, Layout.of(init), data, log_prior, weights, nobs, options, team
        )
    return delivered(result, options)


def fitted(
    function: Any,
    layout: Layout,
    data: Any,
    log_prior: Any,
    weights: Any,
    nobs: float | None,
    options: Options,
    team: Team,
    start: Array | None = None,
) -> Fit:
    """Return the result of `fit`, whatever its verdict. A `start` is one known to be close."""
    if nobs is not None and not (isinstance(nobs, numbers.Real) and 0 < nobs < np.inf):
        raise ValueError(f"nobs is {nobs!r}, expected a number above 0.")
    if isinstance(data, Stream) and not isinstance(weights, str | None):
        raise ValueError("With a stream, weights must be the name of a column.")
    complete = not isinstance(data, Stream) and team.size == 1
    read = partial(
        UserRows.of, function, layout, weights=weights, device=options.device, complete=complete
    )
    likelihood, rows, key = user_likelihood(read, data, layout, team)

    origin = layout.start if start is None else start
    in_memory = likelihood if isinstance(likelihood, FunctionLikelihood) else None
    kinked = in_memory is not None and in_memory.is_piecewise_linear(origin, ~layout.constrained)

    def problem_of(likelihood: Likelihood) -> Problem:
        problem = Problem(layout, likelihood, origin, kinked=kinked, warm=start is not None)
        return with_log_prior(problem, log_prior)

    def rebuild() -> Problem:
        again = read(data, weights=likelihood.weights).likelihood if in_memory else likelihood
        return with_priors(problem_of(again), assignment)

    problem = problem_of(likelihood)
    assignment, scale = settled(problem, assigned(log_prior, layout), options)
    problem = replace(with_priors(problem, assignment), rebuild=rebuild)
    outcome, history = solve(problem, options)
    solved = Solved(problem, outcome, rows)
    return Fit(
        solved.record(nobs or likelihood.total_weight, history, prior_scale=scale, rows=key), solved
    )


def settled(
    problem: Problem, assignment: Assignment, options: Options
) -> tuple[Assignment, float | None]:
    """Return the priors with any scale that was left to the evidence chosen, and that scale."""
    if not any(prior.is_open for prior, _ in assignment):
        return assignment, None
    scale = best_scale(problem, assignment, options.progress)
    return at_scale(assignment, scale), scale


def solve(problem: Problem, options: Options) -> tuple[Outcome, list[float]]:
    """Return the outcome of the search, and the objective after each of its steps."""
    total = options.solver.epochs * options.starts if options.solver else None
    with Progress(options.progress, total=total) as progress:
        return search_to_report(problem, options, progress), progress.history


def delivered[F: Fit](result: F, options: Options) -> F:
    """Return a fit, after raising or warning as its verdict calls for."""
    assert result._solved is not None
    if result.status in FAILURES:
        if options.on_failure == "raise" and result._solved.verdict.cause != "budget":
            raise FitError(result.message, result)
    elif not result.converged:
        warn(result.message)
    return result
