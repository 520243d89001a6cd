"""Write ``table[arange(n), k]`` as a pick within each row, which is plainly row by row."""

from dataclasses import replace
from typing import Any

import numpy as np
from jax.lax import GatherDimensionNumbers

from mlmap.objective.graph import Graph, Op

_BY_PAIRS = GatherDimensionNumbers((), (0, 1), (0, 1))
_BY_ROW = GatherDimensionNumbers((), (1,), (1,), (0,), (0,))


def picking_by_row(graph: Graph, constants: list[Any]) -> tuple[Graph, list[Any]]:
    """Return the graph with no row numbers in such picks, and the constants that it still reads."""
    if not graph.uses("gather"):
        return graph, constants
    makers, known = graph.makers, graph.literals | dict(zip(graph.captured, constants))

    def counts(value: int, n: int) -> bool:
        """Whether `value` holds 0 to n - 1 in order, perhaps after JAX's wrapping of negatives."""
        op, dtype = makers.get(value), graph.avals[value].dtype
        if graph.shape(value) not in ((n,), (n, 1)) or dtype not in (np.int32, np.int64):
            return False
        if op is None:
            return value in known and np.array_equal(np.ravel(known[value]), np.arange(n))
        if op.name == "select_n":
            return is_false(op.inputs[0], n) and counts(op.inputs[1], n)
        if op.name in ("broadcast_in_dim", "convert_element_type"):
            return counts(op.inputs[0], n)
        return op.name == "iota" and op.params["dimension"] == 0

    def is_false(value: int, n: int) -> bool:
        if (op := makers.get(value)) is None:
            return value in known and not np.any(known[value])
        return op.name == "lt" and counts(op.inputs[0], n) and is_false(op.inputs[1], n)

    def rewritten(op: Op) -> Op:
        if op.name != "gather" or op.params["dimension_numbers"] != _BY_PAIRS:
            return op
        table, pairs = op.inputs[0], makers.get(op.inputs[1])
        joined = pairs and pairs.name == "concatenate" and pairs.params["dimension"] == 1
        if not (pairs and joined and counts(pairs.inputs[0], graph.shape(table)[0])):
            return op
        params = {**op.params, "dimension_numbers": _BY_ROW}
        return op._replace(params=params, inputs=(table, pairs.inputs[-1]))

    graph = replace(graph, ops=list(map(rewritten, graph.ops))).pruned()
    captured = [i for i in graph.captured if i in graph.used]
    return replace(graph, captured=captured), [known[i] for i in captured]
