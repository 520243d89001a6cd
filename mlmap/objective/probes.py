"""Run a traced function to find faults that its graph alone does not show."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from mlmap.objective.base import Array
from mlmap.objective.derivatives import Block, Derivatives, log_densities
from mlmap.objective.graph import Graph, Op
from mlmap.objective.program import Program
from mlmap.randomness import generator


def index_extremes(graph: Graph, x: Any, block: Block) -> Any:
    """Return, for each indexing, its least and greatest index and the length."""
    found = [jnp.array([0, 0, 1])]

    def gather(op: Op, operand: Any, indices: Any) -> Any:
        if op.params["mode"] == GatherScatterMode.PROMISE_IN_BOUNDS and indices.size:
            for k, axis in enumerate(op.params["dimension_numbers"].start_index_map):
                index = indices[..., k]
                found.append(jnp.stack([index.min(), index.max(), operand.shape[axis]]))
        return op.bind(operand, indices)

    log_densities(graph, x, block, {"gather": gather})
    return jnp.stack(found)


def index_out_of_range(compiled: Derivatives, x: Array, block: Block) -> tuple[int, int] | None:
    """Return an index that lies outside its array, with the array's length, if there is one.

    JAX would read the last element instead, so 1-based group codes would go unnoticed.
    """
    for low, high, length in compiled.call(index_extremes, x, block).tolist():
        if low < 0 or high >= length:
            return (low - length if low < 0 else high), length
    return None


def seems_independent(program: Program, whole: Callable[[Array], Array], x: Array) -> bool:
    """Compare a random half of the rows, on their own, with their values in the `whole`."""
    if program.n_values is None or not any(program.by_row):
        return False
    random = generator()
    rows = random.permutation(program.length)[: max(1, min(program.length // 2, 1024))]
    try:
        traced = program.resized(len(rows))
    except TypeError, ValueError, IndexError:
        return False
    block = Block(traced.constants, program.select(program.arrays, rows), np.ones(()))
    for spread in (1e-1, 1e-3, 1e-6):  # a parameter at zero can hide a lag
        moved = x + spread * random.standard_normal(len(x)) * (abs(x) + 0.1)
        together, alone = whole(moved)[rows], Derivatives(traced.graph, len(x)).values(moved, block)
        if np.isfinite(together).all():
            return alone.shape == together.shape and np.allclose(alone, together, 1e-10, 1e-12)
    return True
