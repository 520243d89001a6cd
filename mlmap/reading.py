"""Turn a user's function and data, whole or in chunks, into a checked likelihood."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from mlmap.errors import listing
from mlmap.inference.record import row_key
from mlmap.inference.solved import Rows
from mlmap.objective import devices
from mlmap.objective.base import Likelihood
from mlmap.objective.data import (
    Dataset,
    NoRows,
    as_column,
    check_weights,
    columns_of,
    require_same_index,
)
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.lifted import lifted
from mlmap.objective.parameters import Layout
from mlmap.objective.pooled import PooledLikelihood
from mlmap.objective.program import Program
from mlmap.objective.separated import separated
from mlmap.objective.streams import Passes, Stream, Subsample
from mlmap.objective.team import Team


class UserRows(NamedTuple):
    """Data in memory, with its likelihood."""

    likelihood: FunctionLikelihood
    data: Any

    @classmethod
    def of(
        cls, function: Any, layout: Layout, data: Any, weights: Any, device: Any, complete: bool
    ) -> UserRows:
        likelihood = on_device(likelihood_of(function, layout, data, weights, complete), device)
        return cls(separated(lifted(likelihood)) if complete else likelihood, data)

    def column(self, given: Any, argument: str) -> Any:
        """Return one value for each row of the likelihood, from a column's name or an array."""
        n_rows = self.likelihood.n_rows
        if n_rows is None:
            raise ValueError(
                f"{argument} needs one log-density a row, but log_likelihood returns a total."
            )
        if isinstance(given, str):
            columns = columns_of(self.data)
            if given not in columns:
                raise ValueError(
                    f"{argument} is {given!r}, but data has only {listing(columns, 20)}."
                )
            given = columns[given]
        require_same_index({argument: given}, self.likelihood.program.data.index)
        values = as_column(given)
        if values.shape != (n_rows,):
            raise ValueError(
                f"{argument} has shape {values.shape}, expected ({n_rows},): one for each value "
                "that log_likelihood returns."
            )
        return values

    def check(self, layout: Layout) -> None:
        """Look for the mistakes that JAX would let pass."""
        self.likelihood.program.warn_of_broadcasting()
        self.likelihood.check_indices(layout.start)

    def columns(self) -> list[Any]:
        """Return the arrays that are read and have one entry a row, then the weights."""
        likelihood = self.likelihood
        pairs = zip(likelihood.arrays, likelihood.program.by_row)
        weights = (
            np.broadcast_to(1.0, likelihood.length)
            if likelihood.weights is None
            else likelihood.weights
        )
        return [*(array for array, by_row in pairs if by_row and array is not None), weights]


def likelihood_of(
    function: Any, layout: Layout, data: Any, weights: Any, complete: bool = False
) -> FunctionLikelihood:
    """Trace and check a user's log-likelihood."""
    call, natural = with_data(function, data), layout.traced_once()
    program = Program(
        lambda x, data: call(natural(x), data),
        layout.size,
        Dataset(data),
        "log_likelihood",
        complete,
    )
    likelihood = FunctionLikelihood(program)
    if weights is None:
        return likelihood
    values = UserRows(likelihood, data).column(weights, "weights")
    return likelihood.reweighted(check_weights(values, len(values)))


def with_data(function: Any, data: Any) -> Callable[[Any, Any], Any]:
    """Return `function` as one of two arguments, if it takes only the first and has no data."""
    if not callable(function):
        raise TypeError(
            f"log_likelihood must be a function of (params, data), not {type(function).__name__}."
        )
    if data is not None:
        return function
    try:
        inspect.signature(function).bind(None)
    except TypeError, ValueError:
        return function
    return lambda params, _: function(params)


def on_device(likelihood: Any, device: Any) -> Any:
    """Return the likelihood where ``device`` asks for it, or by default where that is fastest."""
    placement = devices.chosen(device, likelihood.arrays)
    return likelihood if placement is None else likelihood.as_function().placed(placement)


def described(
    parts: Callable[[], Iterable[Any]],
    one: Likelihood | None,
    team: Team,
    passes: Passes | None,
    notes: Iterable[str] = (),
) -> Rows:
    """Return `Rows` that tell the summary where they were computed, and in how many passes."""
    device = str((one and one.placement) or "cpu") + f" in each of {team.size} processes" * (
        team.size > 1
    )
    return Rows(
        parts,
        team,
        device,
        lambda: [*notes, *([f"The stream was read {passes.count} times."] if passes else [])],
    )


def user_likelihood(
    read: Callable[[Any], UserRows], data: Any, layout: Layout, team: Team
) -> tuple[Likelihood, Rows, dict[str, Any]]:
    """Return the likelihood of all the data, its rows, and the key that identifies them."""
    if not isinstance(data, Stream) and team.size == 1:
        whole = read(data)
        whole.check(layout)
        arrays = [array for array in whole.likelihood.arrays if array is not None and array.ndim]
        key = row_key(arrays, None, whole.likelihood.weights)
        return whole.likelihood, described(lambda: [whole], whole.likelihood, team, None), key

    def chunk(data: Any) -> tuple[Any, int, list[Any]]:
        try:
            part = read(data)
        except NoRows:
            return None, 0, []
        return part, max(part.likelihood.length, 1), part.columns()

    passes = Passes(data) if isinstance(data, Stream) else None
    held = [] if passes else [part for part, length, _ in [chunk(data)] if length]

    def parts() -> Iterable[UserRows]:
        return passes(chunk) if passes else held

    # One pass checks the rows, counts them, and draws a subsample to start from.
    subsample, counts, longest = Subsample(), np.zeros(3), None
    for part in parts():
        likelihood = part.likelihood
        if longest is None or likelihood.length > 2 * longest.length:
            likelihood.require_independent(
                layout.start, "A stream" if passes else "A fit by several processes"
            )
            longest = likelihood
        part.check(layout)
        counts += likelihood.n_rows or 0, likelihood.total_weight or 0, part.columns()[-1].sum()
        subsample.add(part.columns(), likelihood.length)
    sample = _stand_in(longest, subsample, counts[2]) if longest and longest.independent else None
    counts = team.sum(counts)
    if not counts[2]:
        raise NoRows
    pooled = PooledLikelihood(
        likelihoods(parts), lambda _: sample, layout.size, (counts[0], counts[1]), team
    )
    return pooled, described(parts, longest, team, passes), row_key([], None, None)


def likelihoods(parts: Callable[[], Iterable[Any]]) -> Callable[[], Iterable[Likelihood]]:
    """Return the parts' likelihoods: a list if the parts are in memory, else one at a time."""

    def each() -> Iterable[Likelihood]:
        found = parts()
        return (
            [p.likelihood for p in found]
            if isinstance(found, list)
            else (p.likelihood for p in found)
        )

    return each


def _stand_in(
    like: FunctionLikelihood, subsample: Subsample, total_weight: float
) -> Likelihood | None:
    *columns, weights = subsample.columns()
    rows = iter(columns)
    arrays = [
        next(rows) if by_row and a is not None else a
        for a, by_row in zip(like.arrays, like.program.by_row)
    ]
    return (
        like.with_rows(arrays, len(weights), weights).standing_for(total_weight)
        if like.can_thin(len(weights))
        else None
    )
