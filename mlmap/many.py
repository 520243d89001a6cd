"""Fit one likelihood to many data sets."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlmap import batching
from mlmap.fitting import assigned, fitted, with_log_prior
from mlmap.inference.batch import Batch, Stack
from mlmap.inference.problem import Options, Problem
from mlmap.inference.result import Fit
from mlmap.objective.base import Array
from mlmap.objective.data import (
    Dataset,
    as_column,
    check_weights,
    columns_of,
    is_frame,
    require_same_index,
)
from mlmap.objective.derivatives import Block
from mlmap.objective.devices import rows_of
from mlmap.objective.parameters import Layout
from mlmap.objective.program import Program
from mlmap.objective.team import Team
from mlmap.priors import Jeffreys
from mlmap.priors.terms import with_priors
from mlmap.reading import likelihood_of
from mlmap.solvers.batched import Members
from mlmap.solvers.progress import Progress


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
    sets = _DataSets(data, by, weights)
    stack, optima = Stack(layout, len(sets.groups)), np.tile(layout.start, (len(sets.groups), 1))

    def single(i: int, start: Array | None = None) -> Fit:
        quiet = replace(options, progress=False)
        return fitted(
            log_likelihood,
            layout,
            sets.data(i),
            log_prior,
            sets.weights(i),
            nobs,
            quiet,
            Team(),
            start,
        )

    def member(i: int) -> Fit:
        fit = batching.quietly(single, i, optima[i])
        if isinstance(fit, Exception) or not np.isclose(
            fit.log_posterior, stack.log_posterior[i], 1e-11, 1e-10
        ):
            raise ValueError("The data or the function has changed since this batch was fitted.")
        return fit

    assignment = assigned(log_prior, layout)
    own_prior = isinstance(log_prior, Jeffreys) or any(prior.is_open for prior, _ in assignment)
    with Progress(progress, total=stack.count) as bar:
        for k, places in enumerate(() if own_prior else sets.alike()):
            longest = places[np.argmax(sets.lengths[places])]
            likelihood = batching.quietly(
                likelihood_of, log_likelihood, layout, sets.data(longest), None
            )
            if isinstance(likelihood, Exception):
                continue
            if not k:
                likelihood.program.warn_of_broadcasting()
            problem = with_priors(
                with_log_prior(Problem(layout, likelihood, layout.start), log_prior), assignment
            )
            for chosen, members, counts in (
                sets.stacked(places, likelihood.program, log_likelihood, layout)
                if batching.can_batch(problem, options)
                else ()
            ):
                optima[chosen] = batching.run_batch(
                    stack, chosen, members, problem, options, bar, nobs or counts
                )
        return batching.completed(Batch(stack, sets.groups, member, []), single, bar)


class _DataSets:
    """The data sets in any of the three forms, each as the arrays of a `Dataset`."""

    def __init__(self, data: Any, by: Any, weights: Any) -> None:
        self.given, self.given_weights, self.rows = data, weights, None
        self.whole = None if isinstance(data, list) and by is None else Dataset(data)
        if self.whole is None:
            self.sets = [batching.quietly(Dataset, one) for one in data]
            self.groups = pd.RangeIndex(len(data), name="group")
        elif by is not None:
            n_rows = max((len(a) for a in self.whole.arrays if a.ndim), default=0)
            keys = batching.keys_of(by, self._column)
            require_same_index({"data": self.whole.index, **keys, "weights": weights})
            self.groups, self.rows = batching.grouped(keys, n_rows)
            self.own = [a.shape[:1] == (n_rows,) for a in self.whole.arrays]
        else:
            counts = {len(a) for a in self.whole.arrays if a.ndim}
            if is_frame(data) or len(counts) != 1:
                raise ValueError(
                    "data must be a list of data sets, a table with by=, or arrays whose first axes "
                    f"all count the data sets; those have lengths {sorted(counts)}."
                )
            self.groups, self.own = (
                pd.RangeIndex(counts.pop(), name="group"),
                [a.ndim > 0 for a in self.whole.arrays],
            )
        if not len(self.groups):
            raise ValueError("data holds no data sets.")
        if self.whole is not None and weights is not None:
            self.given_weights = as_column(
                self._column(weights) if isinstance(weights, str) else weights
            )
        expected = len(self.groups) if self.rows is None else sum(map(len, self.rows))
        if not (weights is None or isinstance(weights, str) or len(self.given_weights) == expected):
            raise ValueError(
                f"weights has length {len(self.given_weights)}, expected {expected}, laid out as data is."
            )
        self.arrays = [self._arrays(i) for i in range(len(self.groups))]
        self.lengths = np.array(
            [max((len(a) for a in arrays if a.ndim), default=0) for arrays in self.arrays]
        )

    def _column(self, name: str) -> Any:
        columns = columns_of(self.given)
        if name not in columns:
            raise ValueError(f"data has no column {name!r}.")
        return columns[name]

    def _arrays(self, i: int) -> list[Any]:
        if self.whole is None:
            return getattr(self.sets[i], "arrays", [])
        place = (i, ...) if self.rows is None else self.rows[i]
        return [rows_of(a, place) if own else a for a, own in zip(self.whole.arrays, self.own)]

    def data(self, i: int) -> Any:
        return self.given[i] if self.whole is None else self.whole.rebuilt(self.arrays[i])

    def weights(self, i: int) -> Any:
        weights = self.given_weights
        return (
            weights
            if weights is None or isinstance(weights, str)
            else weights[i if self.rows is None else self.rows[i]]
        )

    def alike(self) -> list[Array]:
        """Return the groups of data sets that differ only in their numbers of rows."""
        if self.whole is not None:
            return [np.arange(len(self.groups))]
        kinds: dict[Any, list[int]] = {}
        for i, (one, n) in enumerate(zip(self.sets, self.lengths)):
            if isinstance(one, Dataset):
                shapes = [
                    (a.shape[1:] if a.shape[:1] == (n,) else (a.shape,), a.dtype.kind)
                    for a in one.arrays
                ]
                kinds.setdefault((one.treedef, repr(one.leaves), *shapes), []).append(i)
        return [np.array(places) for places in kinds.values()]

    def stacked(
        self, places: Array, program: Program, function: Any, layout: Layout
    ) -> Iterator[tuple[Array, Members, Any]]:
        """Yield these data sets as members of a few shapes, with their places and their rows."""
        lengths = self.lengths[places]
        if len(set(lengths)) > 1 and program.part(16) is not None:
            shapes = [(program, size, places[chosen]) for size, chosen in batching.buckets(lengths)]
        else:  # rows that depend on each other cannot be padded
            shapes = [
                (program if n == lengths.max() else None, 0, places[lengths == n])
                for n in set(lengths)
            ]  # type: ignore[misc]
        for own, size, chosen in shapes:
            own = own or getattr(
                batching.quietly(likelihood_of, function, layout, self.data(chosen[0]), None),
                "program",
                None,
            )
            traced = own and (own.part(size) if size else own.whole)
            if not traced or (self.given_weights is not None and not own.n_values):
                continue
            counts = self.lengths[chosen] if size else np.full(len(chosen), own.n_values or 1)
            weights = np.zeros((len(chosen), size or counts[0]))
            for row, i, n in zip(weights, chosen, counts):
                given = (
                    1.0
                    if self.given_weights is None
                    else batching.quietly(self._checked_weights, i, n)
                )
                row[:n] = 0.0 if isinstance(given, Exception) else given
            arrays = [
                self._stack(k, chosen, size * by_row) if read else None
                for k, (read, by_row) in enumerate(zip(own.read, own.by_row))
            ]
            start = np.tile(layout.start, (len(chosen), 1))
            members = Members(
                traced.graph,
                Block(traced.constants, arrays, weights),
                [a is not None for a in arrays],
                start,
            )
            yield chosen, members, weights.sum(1) if own.n_values else np.nan

    def _checked_weights(self, i: int, n_rows: int) -> Array:
        weights = self.weights(i)
        return check_weights(
            columns_of(self.given[i]).get(weights) if isinstance(weights, str) else weights, n_rows
        )

    def _stack(self, k: int, chosen: Array, size: int) -> Any:
        """Return one array of each chosen data set, filled up to `size` rows with its first."""
        if self.whole is not None and self.rows is None and self.own[k]:
            return self.whole.arrays[k]
        arrays = [np.asarray(self.arrays[i][k]) for i in chosen]
        if not size:
            return np.array(arrays)
        stack = np.empty(
            (len(arrays), size, *arrays[0].shape[1:]), np.result_type(*{a.dtype for a in arrays})
        )
        for padded, array in zip(stack, arrays):
            padded[: len(array)], padded[len(array) :] = array, array[0]
        return stack
