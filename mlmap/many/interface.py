"""`fit_many`: members that are alike are solved together, and the rest one by one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mlmap import batching
from mlmap.fitting import fitted
from mlmap.inference.batch import Batch, Stack
from mlmap.inference.problem import Options, Problem
from mlmap.inference.result import Fit
from mlmap.many.datasets import One, alike, split, stacked
from mlmap.objective import devices
from mlmap.objective.base import Array
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.members import TracedMembers
from mlmap.objective.parameters import Layout
from mlmap.objective.program import Program
from mlmap.objective.team import Team
from mlmap.priors.terms import depends_on_rows, with_priors
from mlmap.priors.user import assigned, with_log_prior
from mlmap.reading import likelihood_of
from mlmap.solvers.progress import Progress
from mlmap.together import Together


def fit_many(
    log_likelihood: Callable[[Any, Any], Any],
    init: Any,
    data: Any,
    *,
    by: Any = None,
    log_prior: Any = None,
    weights: Any = None,
    nobs: float | None = None,
    solver: Any = None,
    starts: int = 1,
    seed: int = 0,
    device: Any = None,
    on_failure: str = "return",
    progress: bool | None = None,
) -> Batch:
    """Fit one model to many data sets at once, each with its own verdict and errors.

    A member that fails, or has bad data, gets its own status and spoils no other. The batch then
    warns once, and never raises.

    Parameters
    ----------
    log_likelihood, init
        As in `fit`, for one data set.
    data : pytree, list or frame
        Arrays whose first axis counts the data sets; a list of data sets of any lengths; or, with
        `by`, one table of all the rows.
    by : str, list of str or array_like, optional
        The column or columns, or the labels, that say which data set each row belongs to.
    weights : str or array_like, optional
        Frequency weights: a column's name, or values laid out as the data is.
    log_prior, nobs, solver, starts, seed, device, on_failure, progress
        As in `fit`. With a solver, several starts or an L1 prior, members are fitted one by one.

    Returns
    -------
    Batch

    Examples
    --------
    >>> import jax.numpy as jnp, mlmap
    >>> waits = [[1.0, 3.0], [0.5, 0.25, 0.75]]
    >>> batch = mlmap.fit_many(lambda rate, y: jnp.log(rate) - rate * y, mlmap.positive(1.0), waits)
    >>> batch.params.round(6), batch.status.tolist()
    (array([0.5, 2. ]), ['converged', 'converged'])
    """
    options, layout = Options(solver, starts, seed, device, on_failure, progress), Layout.of(init)
    groups, sets = split(data, by, weights)
    if not sets:
        raise ValueError("data holds no data sets.")
    stack = Stack(layout, len(sets))
    quiet, assignment = replace(options, progress=False), assigned(log_prior, layout)

    def single(i: int, start: Array | None = None) -> Fit:
        one = sets[i]
        return fitted(
            log_likelihood, layout, one.data, log_prior, one.weights, nobs, quiet, Team(), start
        )

    def member(i: int) -> Fit:
        fit, expected = batching.quietly(single, i, together.optima[i]), stack.log_posterior[i]
        stale = ValueError("The data or the function has changed since this batch was fitted.")
        if isinstance(fit, Exception):
            raise stale from fit
        if not np.isclose(fit.log_posterior, expected, 1e-11, 1e-10):
            raise stale
        return fit

    def traced(one: One) -> Program | None:
        likelihood = batching.quietly(likelihood_of, log_likelihood, layout, one.data, None)
        return None if isinstance(likelihood, Exception) else likelihood.program

    def parts() -> Iterator[tuple[Array, TracedMembers, Problem, Any]]:
        """Yield the data sets that can be solved together, with their places and their rows."""
        for places in [] if depends_on_rows(log_prior, assignment) else alike(sets):
            similar = [sets[i] for i in places]
            if (program := traced(max(similar, key=lambda one: one.length))) is None:
                continue
            program.warn_of_broadcasting()
            problem = Problem(layout, FunctionLikelihood(program), layout.start)
            problem = with_priors(with_log_prior(problem, log_prior), assignment)
            if batching.can_batch(problem, options):
                for chosen, members, rows in stacked(similar, program, traced, layout.start):
                    yield places[chosen], members, problem, rows

    def with_scores() -> Iterator[tuple[Array, TracedMembers]]:
        return ((at, members) for at, members, problem, _ in parts() if problem.likelihood.n_rows)

    together = Together(stack, with_scores)
    with Progress(progress, total=len(sets)) as bar:
        for places, members, problem, rows in parts():
            placement = devices.chosen(device, members.block.arrays)
            together.solve(places, members, problem, placement, bar, nobs or rows)
        return batching.completed(Batch(stack, groups, member, together.robust, []), single, bar)
