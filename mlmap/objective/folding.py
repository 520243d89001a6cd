"""Split a graph into the work that no parameter enters, which is needed once, and the rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.derivatives import Block, arguments
from mlmap.objective.graph import Graph, Op

_VIEWS = ("broadcast_in_dim", "transpose")  # cheaper to repeat than to store


class Folded(NamedTuple):
    """`before` gives the arguments that `after` takes besides the free vector."""

    before: Graph
    after: Graph

    @classmethod
    def of(cls, graph: Graph) -> Folded:
        moving, needed = graph.following(graph.arguments[:1]), set(graph.outputs)
        ops: list[Op] = []
        for op in reversed(graph.ops):
            is_view = op.name in _VIEWS and op.outputs[0] in needed
            if is_view or moving.intersection(op.inputs):
                needed = needed.difference(op.outputs).union(op.inputs)
                ops.append(op)
        given = sorted(needed - moving - graph.literals.keys())
        after = replace(graph, ops=ops[::-1], captured=[], arguments=[graph.arguments[0], *given])
        return cls(replace(graph, outputs=given), after.pruned())

    def values(self, constants: list[Any], arrays: list[Any]) -> list[Array]:
        """Return the outputs of `before`. Those that are its own inputs are not copied."""
        graph = self.before
        known = dict(zip(graph.captured + graph.arguments[1:], [*constants, *arrays]))
        if missing := [i for i in graph.outputs if i not in known]:
            read = [a if a is None else np.asarray(a).view() for a in arrays]
            known.update(zip(missing, of_data(graph, missing)(Block(constants, read, None))))
        return [np.asarray(known[i]) for i in graph.outputs]


def of_data(graph: Graph, values: list[int]) -> Callable[[Block], Any]:
    """Return the compiled function of a block that gives `values`, which no parameter enters."""
    graph = replace(graph, outputs=values, n_free=0).pruned()
    run = compiled(
        (graph.key, of_data), lambda block: graph(block.constants, arguments(graph, None, block))
    )

    def call(block: Block) -> Any:
        read = [array if own else None for array, own in zip(block.arrays, graph.read[1:])]
        return run(block._replace(arrays=read))

    return call
