"""Many data sets, in any of the three forms that users give them, and their stacking."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from mlmap import batching
from mlmap.objective.base import Array
from mlmap.objective.data import (
    Dataset,
    as_column,
    check_weights,
    columns_of,
    is_frame,
    is_real,
    require_same_index,
)
from mlmap.objective.derivatives import Block
from mlmap.objective.members import TracedMembers
from mlmap.objective.program import Program


@dataclass
class One:
    """One data set: its arrays, and the structure that they go into."""

    structure: Dataset
    arrays: list[Any]
    weights: Any

    @property
    def data(self) -> Any:
        return self.structure.rebuilt(self.arrays)

    @cached_property
    def length(self) -> int:
        return max((len(array) for array in self.arrays if array.ndim), default=0)


def split(data: Any, by: Any, weights: Any) -> tuple[pd.Index, list[One]]:
    """Return the labels and the data sets of a list, of a table with `by`, or of stacked arrays."""
    if isinstance(data, list) and by is None:
        if not isinstance(weights, str | None):
            _require_length(weights, len(data))
        each = (
            [_column(one, weights) for one in data] if isinstance(weights, str | None) else weights
        )
        return pd.RangeIndex(len(data), name="group"), list(_listed(data, each))
    whole = Dataset(data)
    lengths = {len(array) for array in whole.arrays if array.ndim}
    places: Sequence[Any]
    if by is not None:
        keys = batching.keys_of(by, lambda name: _column(data, name))
        require_same_index({**keys, "weights": weights}, whole.index)
        groups, places = batching.grouped(keys, max(lengths, default=0))
    elif len(lengths) == 1 and not is_frame(data):
        groups = pd.RangeIndex(max(lengths), name="group")
        places = [(i, ...) for i in groups]
    else:
        raise ValueError(
            "data must be a list of data sets, a table with by=, or arrays whose first axes all "
            f"count the data sets; those have lengths {sorted(lengths)}."
        )
    if weights is not None:
        weights = as_column(_column(data, weights) if isinstance(weights, str) else weights)
        _require_length(weights, max(lengths))
    # One transfer for arrays on a device, not one for each data set.
    arrays, first_axis = [np.asarray(array) for array in whole.arrays], (max(lengths),)
    return groups, [
        One(
            whole,
            [a[place] if a.shape[:1] == first_axis else a for a in arrays],
            None if weights is None else weights[place],
        )
        for place in places
    ]


def _listed(data: list[Any], weights: Sequence[Any]) -> Iterator[One]:
    """Yield the data sets. Those that hold only plain arrays need no reading, beyond the first."""
    structures: dict[Any, Dataset] = {}
    for one, its_weights in zip(data, weights):
        arrays, treedef = jax.tree.flatten(one, lambda node: isinstance(node, list))
        if all(type(a) is np.ndarray and is_real(a.dtype) and a.dtype.isnative for a in arrays):
            structure = structures[treedef] = structures.get(treedef) or Dataset(one)
            yield One(structure, arrays, its_weights)
        else:
            yield One(structure := Dataset(one), structure.arrays, its_weights)


def _column(data: Any, name: str | None) -> Any:
    if name is not None and name not in columns_of(data):
        raise ValueError(f"data has no column {name!r}.")
    return None if name is None else columns_of(data)[name]


def _require_length(weights: Any, length: int) -> None:
    if len(weights) != length:
        raise ValueError(f"weights has length {len(weights)}, expected {length}, as data has.")


def alike(sets: Sequence[One]) -> list[Array]:
    """Return the places of the data sets, grouped so that they differ only in their rows."""
    kinds: dict[Any, list[int]] = {}
    for place, one in enumerate(sets):
        rows = (one.length,)
        shapes = [
            (a.shape[1:] if a.shape[:1] == rows else (a.shape,), a.dtype.kind) for a in one.arrays
        ]
        kinds.setdefault((one.structure.treedef, repr(one.structure.leaves), *shapes), []).append(
            place
        )
    return [np.array(places) for places in kinds.values()]


def stacked(
    sets: list[One], program: Program, trace: Callable[[One], Program | None], start: Array
) -> Iterator[tuple[Array, TracedMembers, Any]]:
    """Yield data sets that are `alike` as members of a few shapes, with their places and rows.

    `program` is the function traced on the longest, and `trace` traces it on another.
    """
    lengths = np.array([one.length for one in sets])
    if len(set(lengths)) > 1 and program.part(16) is not None:
        for size, places in batching.buckets(lengths):
            yield from _members([sets[i] for i in places], places, program, size, start)
        return
    for length in np.unique(lengths):  # rows that depend on each other cannot be padded
        places = np.flatnonzero(lengths == length)
        own = program if length == lengths.max() else trace(sets[int(places[0])])
        if own is not None:
            yield from _members([sets[i] for i in places], places, own, None, start)


def _members(
    sets: list[One], places: Array, program: Program, size: int | None, start: Array
) -> Iterator[tuple[Array, TracedMembers, Any]]:
    """Yield the data sets, padded to `size` rows or as they are, unless they need single fits."""
    traced = program.whole if size is None else program.part(size)
    if traced is None or (sets[0].weights is not None and not program.n_values):
        return
    weights = np.zeros((len(sets), size or program.n_values or 1))
    for row, one in zip(weights, sets):
        count = len(row) if size is None else one.length
        given = 1.0 if one.weights is None else batching.quietly(check_weights, one.weights, count)
        row[:count] = 0.0 if isinstance(given, Exception) else given  # its single fit will say why
    arrays = [
        _stack([one.arrays[k] for one in sets], size if by_row else None) if read else None
        for k, (read, by_row) in enumerate(zip(program.read, program.by_row))
    ]
    block, starts = Block(traced.constants, arrays, weights), np.tile(start, (len(sets), 1))
    yield (
        places,
        TracedMembers(traced.graph, block, program.read, starts),
        weights.sum(1) if program.n_values else np.nan,
    )


def _stack(arrays: list[Any], size: int | None) -> Array:
    """Return the arrays as one, each filled up to `size` rows with its first."""
    if size is None:
        return np.array(arrays)
    dtype = np.result_type(*{array.dtype for array in arrays})
    stack = np.empty((len(arrays), size, *arrays[0].shape[1:]), dtype)
    for padded, array in zip(stack, arrays):
        padded[: len(array)], padded[len(array) :] = array, array[0]
    return stack
