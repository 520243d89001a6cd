"""What all ways of making many fits share: groups of rows, padding, and single fits."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from mlmap.errors import FitWarning, listing, warn
from mlmap.inference.batch import Batch, invalid
from mlmap.inference.problem import Options, Problem
from mlmap.inference.result import Fit
from mlmap.objective.base import Array
from mlmap.objective.data import as_column
from mlmap.objective.workers import serial_blas
from mlmap.solvers.progress import Progress

_LONG = 20_000  # rows, past which a member gains nothing from company
_CHEAP_PADDING = 200_000  # rows, which cost less than another compilation


def grouped(keys: dict[str, Any], n_rows: int) -> tuple[pd.Index, list[Array]]:
    """Return the sorted labels that `keys` make, and the rows of each."""
    columns = {name: as_column(key) for name, key in keys.items()}
    for name, column in columns.items():
        if column.shape != (n_rows,):
            raise ValueError(f"by has shape {column.shape}, expected ({n_rows},): one label a row.")
        if pd.isna(column).any():
            raise ValueError(
                f"by ({name}) is missing in row {pd.isna(column).argmax()}. Give every row a group."
            )
    combined = np.zeros(n_rows, int)
    for column in columns.values():
        codes, levels = pd.factorize(column, sort=True)
        combined = (
            pd.factorize(combined * len(levels) + codes, sort=True)[0] if combined.any() else codes
        )
    order, ends = np.argsort(combined, kind="stable"), np.cumsum(np.bincount(combined))
    labels = [
        pd.Index(np.asarray(column[order[ends - 1]]), name=name) for name, column in columns.items()
    ]
    index = labels[0] if len(labels) == 1 else pd.MultiIndex.from_arrays(labels)
    return index, [order[a:b] for a, b in zip([0, *ends], ends)]


def keys_of(by: Any, column: Callable[[str], Any]) -> dict[str, Any]:
    """Return the columns that a ``by`` argument stands for: a name, a few names, or labels."""
    names = [by] if isinstance(by, str) else by
    if (
        isinstance(names, list | tuple)
        and all(isinstance(name, str) for name in names)
        and len(set(names)) == len(names) <= 8
    ):
        return {name: column(name) for name in names}
    return {str(getattr(by, "name", None) or "group"): by}


def can_batch(problem: Problem, options: Options) -> bool:
    """Whether the batched solver gives what a single fit of this kind would."""
    return options.solver is None and options.starts == 1 and problem.can_batch


def buckets(lengths: Array, cheap: int = _CHEAP_PADDING) -> Iterator[tuple[int, Array]]:
    """Yield a few padded lengths, each with its members. To spare one, so many rows are `cheap`."""
    usable = (lengths > 0) & (lengths <= _LONG)
    padded = 2 ** np.ceil(np.log2(np.maximum(lengths, 16))).astype(int)
    if len(set(lengths[usable])) == 1:
        padded = lengths
    for size, larger in pairwise(np.unique(padded[usable])):
        if (members := usable & (padded == size)).sum() * (larger - size) <= cheap:
            padded[members] = larger
    for size in np.unique(padded[usable]):
        yield int(size), np.flatnonzero(usable & (padded == size))


def padded_rows(rows: Sequence[Array], size: int, weights: Array | None) -> tuple[Array, Array]:
    """Return each member's rows, filled up with its first, and weights that ignore the filling."""
    lengths = np.array([len(part) for part in rows])
    real = np.arange(size) < lengths[:, None]
    index = np.repeat([part[0] for part in rows], size).reshape(-1, size)
    index[real] = np.concatenate(rows)
    return index, real * (1.0 if weights is None else weights[index])


def quietly(function: Callable[..., Any], *args: Any) -> Any:
    """Return the function's result or its complaint about the data, with no warning."""
    with warnings.catch_warnings(action="ignore", category=FitWarning), serial_blas():
        try:
            return function(*args)
        except (ValueError, TypeError) as error:
            return error


def completed[B: Batch](batch: B, single: Callable[[int], Fit], progress: Progress) -> B:
    """Fit one by one the members that are still open, warn once, and return the batch."""
    stack, errors = batch._stack, []
    for member in np.flatnonzero(stack.status == "").tolist():
        fit = quietly(single, member)
        errors += [fit] * isinstance(fit, Exception)
        stack.enter(member, invalid(stack.layout, fit) if isinstance(fit, Exception) else fit)
        progress.step()
    if len(errors) == len(batch):  # then the fault lies in the call, not in a member
        raise errors[0]
    if stack.unlisted:
        names = listing(sorted(stack.unlisted))
        batch._notes.append(f"The table lacks {names}, which only some members' own fits have.")
    if batch._notes or not batch.converged.all():
        warn(" ".join(batch._notes + [batch.message] * (not batch.converged.all())))
    return batch
