"""Look in a traced function for shapes that broadcast by accident."""

from mlmap.objective.graph import Graph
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
