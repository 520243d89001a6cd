"""The terms of data sets whose rows may depend on earlier ones, and their padding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlmap.objective.base import Array
from mlmap.objective.causality import only_grows
from mlmap.objective.derivatives import Block, Derivatives
from mlmap.objective.program import Program, Traced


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


def can_pad(own: Traced, longer: Traced, padded: Sequence[Any], added: int, start: Array) -> bool:
    """Whether `added` rows change no term of a data set, and give it only finite further ones."""
    same = count_of(longer) == count_of(own) + added
    if not (
        same and only_grows((own.graph, own.constants), (longer.graph, longer.constants), added)
    ):
        return False
    arrays = [array if read else None for array, read in zip(padded, longer.graph.read[1:])]
    block = Block(longer.constants, arrays, None)
    return bool(np.isfinite(Derivatives(longer.graph, len(start)).values(start, block)).all())
