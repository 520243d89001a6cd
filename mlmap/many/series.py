"""Pad data sets whose rows depend on earlier ones, as those of a time series do.

That is right if no term sees a later row or the number of rows, which is put to the test.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlmap.objective.base import Array
from mlmap.objective.derivatives import Block, Derivatives
from mlmap.objective.program import Program, Traced
from mlmap.solvers.local import signs


def terms_of(program: Program | None) -> Traced | None:
    """Return the trace of a function's terms: its values, or those that it adds up."""
    if program is None or program.n_values:
        return program.whole if program else None
    graph = program.whole.graph
    last = graph.makers.get(graph.outputs[0])
    if last is None or last.name != "reduce_sum" or len(graph.shape(last.inputs[0])) != 1:
        return None
    return Traced(replace(graph, outputs=list(last.inputs)).pruned(), program.whole.constants)


def count_of(terms: Traced) -> int:
    """Return how many terms there are. A total is one."""
    return math.prod(terms.graph.shape(terms.graph.outputs[0]))


def stacked_rows(arrays: Sequence[Any], size: int) -> Array:
    """Return the arrays as one, each filled up to `size` rows with its first."""
    dtype = np.result_type(*{array.dtype for array in arrays})
    stack = np.empty((len(arrays), size, *arrays[0].shape[1:]), dtype)
    for padded, array in zip(stack, arrays):
        padded[: len(array)], padded[len(array) :] = array, array[0]
    return stack


def _spoilt(array: Array, padded: Array) -> Array:
    """Return `padded` with every cell that was added to `array` changed, to NaN if it can be."""
    added, kind = padded[len(array) :], array.dtype.kind
    other = np.nan if kind == "f" else ~added if kind == "b" else array.max() + 1
    return np.concatenate([array, np.full_like(added, other)])


def ignores_padding(
    own: Traced, arrays: Sequence[Any], longer: Traced, padded: Sequence[Any], start: Array
) -> bool:
    """Whether the terms of one data set stay the same when it is `padded`, in whatever way."""
    x = start + signs(len(start)) * (1 + abs(start)) / 20  # as a zero would hide a lag

    def values(terms: Traced, arrays: Sequence[Any]) -> Array:
        given = [array if read else None for array, read in zip(arrays, terms.graph.read[1:])]
        return Derivatives(terms.graph, len(x)).values(x, Block(terms.constants, given, None))

    spoilt = [a if a is b else _spoilt(a, b) for a, b in zip(arrays, padded)]
    wanted, usual = values(own, arrays), values(longer, padded)
    return bool(np.isfinite(usual).all()) and all(
        np.allclose(found[: len(wanted)], wanted, 1e-12, 0.0)
        for found in (usual, values(longer, spoilt))
    )
