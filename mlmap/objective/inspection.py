"""Look in a traced function for mistakes that JAX lets pass in silence."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from mlmap.objective.graph import Graph, Op, compiled
from mlmap.objective.independence import ELEMENTWISE

_RESHAPES = ("broadcast_in_dim", "reshape", "transpose")


def accidental_square(graph: Graph, lengths: set[int]) -> int | None:
    """Return n if a column of shape (n, 1) meets a vector of shape (n,), for n in `lengths`.

    A kernel matrix such as ``x[:, None] - x`` is deliberate: its column was made by hand.
    """
    reshaped: set[int] = set()
    from_vector: set[int] = set()
    for op in graph.ops:
        if op.name in _RESHAPES and len(graph.shape(op.inputs[0])) == 1:
            reshaped.update(op.outputs)
            from_vector.update(op.outputs)
        elif op.name in ELEMENTWISE:
            by_shape = {graph.shape(i): i for i in op.inputs}
            for n in lengths - {1}:
                column, row = by_shape.get((n, 1)), by_shape.get((1, n))
                if column is not None and column not in reshaped and row in from_vector:
                    return n
            if reshaped.intersection(op.inputs):
                reshaped.update(op.outputs)
    return None


def index_out_of_range(
    graph: Graph, constants: Sequence[Any], arguments: Sequence[Any]
) -> tuple[int, int] | None:
    """Return an index that lies outside its array, with the array's length, if there is one.

    JAX would read the last element instead, so 1-based group codes would go unnoticed.
    """

    def extremes(constants: Any, arguments: Any) -> Any:
        found = []

        def gather(op: Op, operand: Any, indices: Any) -> Any:
            if op.params["mode"] == GatherScatterMode.PROMISE_IN_BOUNDS and indices.size:
                for k, axis in enumerate(op.params["dimension_numbers"].start_index_map):
                    index = indices[..., k]
                    found.append(jnp.stack([index.min(), index.max(), operand.shape[axis]]))
            return op.bind(operand, indices)

        graph(constants, arguments, {"gather": gather})
        return found

    if not graph.uses("gather"):
        return None
    for row in compiled((graph.key, "indices"), extremes)(constants, arguments):
        low, high, length = np.asarray(row).tolist()
        if low < 0 or high >= length:
            return (low - length if low < 0 else high), length
    return None
