"""Many data sets, in any of the three forms that users give them, and their stacking."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from mlmap import batching
from mlmap.many import series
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
from mlmap.objective.program import Program, Traced

_FEW_LENGTHS = 3  # which are compiled each on its own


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

    @property
    def by_row(self) -> list[bool]:
        return [array.shape[:1] == (self.length,) for array in self.arrays]

    def padded(self, size: int) -> One:
        """Return the data set with rows added, up to `size` of them."""
        pairs = zip(self.arrays, self.by_row)
        arrays = [series.stacked_rows([a], size)[0] if by_row else a for a, by_row in pairs]
        return replace(self, arrays=arrays)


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
        pairs = zip(one.arrays, one.by_row)
        shapes = [(a.shape[1:] if by_row else (a.shape,), a.dtype.kind) for a, by_row in pairs]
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
    for places, traced, size, lag in _shapes(sets, program, trace, start):
        if traced is None or (sets[0].weights is not None and not program.n_values):
            continue  # they need single fits
        chosen = [sets[i] for i in places]
        weights = np.zeros((len(chosen), series.count_of(traced)))
        for row, one in zip(weights, chosen):
            count = len(row) if size is None else one.length - lag
            own = (
                1.0 if one.weights is None else batching.quietly(check_weights, one.weights, count)
            )
            row[:count] = 0.0 if isinstance(own, Exception) else own  # its single fit will say why
        arrays = [
            _stack([one.arrays[k] for one in chosen], size if by_row else None) if read else None
            for k, (read, by_row) in enumerate(zip(program.read, chosen[0].by_row))
        ]
        block, starts = Block(traced.constants, arrays, weights), np.tile(start, (len(chosen), 1))
        members = TracedMembers(traced.graph, block, program.read, starts)
        yield places, members, weights.sum(1) if program.n_values else np.nan


class _Shape(NamedTuple):
    """Data sets that share a trace, on which they have `lag` fewer terms than rows."""

    places: Array
    traced: Traced | None
    size: int | None = None  # to which they are padded
    lag: int = 0


def _shapes(
    sets: list[One], program: Program, trace: Callable[[One], Program | None], start: Array
) -> Iterator[_Shape]:
    lengths = np.array([one.length for one in sets])
    if len(set(lengths)) > 1 and program.length == lengths.max() and program.part(16) is not None:
        yield from (_Shape(at, program.part(size), size) for size, at in batching.buckets(lengths))
        return
    left = np.ones(len(sets), bool)
    for size, places in batching.buckets(lengths):
        if len(set(lengths[places])) > _FEW_LENGTHS:
            in_order = places[np.argsort(lengths[places], kind="stable")]
            if shape := _as_series(sets, in_order, size, trace, start):
                left[shape.places] = False
                yield shape
    for length in np.unique(lengths[left]):
        places = np.flatnonzero(lengths == length)
        own = program if length == lengths.max() else trace(sets[int(places[0])])
        yield _Shape(places, own.whole if own else None)


def _as_series(
    sets: list[One], places: Array, size: int, trace: Callable[[One], Program | None], start: Array
) -> _Shape | None:
    """Return data sets, given from short to long, padded to `size` rows if that changes no term."""
    if (padded := series.terms_of(trace(sets[places[-1]].padded(size)))) is None:
        return None
    lag = size - series.count_of(padded)
    places = places[[sets[i].length > lag + 1 for i in places]]  # jax.numpy treats one term apart
    if not len(places) or (own := series.terms_of(trace(short := sets[places[0]]))) is None:
        return None
    fits = series.can_pad(own, padded, short.padded(size).arrays, size - short.length, start)
    return _Shape(places, padded, size, lag) if fits else None


def _stack(arrays: list[Any], size: int | None) -> Array:
    return np.array(arrays) if size is None else series.stacked_rows(arrays, size)
