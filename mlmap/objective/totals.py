"""Take a graph apart at its sums over rows: into those sums, and whatever it adds to them."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mlmap.objective.base import Array
from mlmap.objective.graph import Graph, Op
from mlmap.objective.resizing import resized


def summations(graph: Graph) -> list[Op]:
    """Return the sums and inner products that make one number, which the parameters move."""
    moving = graph.moving()
    ops = [op for op in graph.ops if op.name in ("reduce_sum", "dot_general")]
    return [op for op in ops if op.outputs[0] in moving and not graph.shape(op.outputs[0])]


class Totals(NamedTuple):
    """A graph of `n` rows, and the operations, if any, that add those up."""

    graph: Graph
    ops: list[Op]
    n: int

    def by_row(self, array: Array) -> Array:
        """Return `array` with its rows first. One number would be compiled in, so gets an axis."""
        if self.n not in array.shape:
            return np.atleast_1d(array)
        return np.moveaxis(array, array.shape.index(self.n), 0)

    def _restored(self, value: int, array: Any) -> Any:
        """Undo `by_row`, and any widening. JAX can trace this."""
        shape, n = self.graph.shape(value), self.n
        array = jnp.asarray(array).astype(self.graph.avals[value].dtype)
        return jnp.moveaxis(array, 0, shape.index(n)) if n in shape else array.reshape(shape)

    def _mixed(self) -> dict[int, bool]:
        """Return the values that add another term to a total, and whether the total comes first."""
        summed = self.graph.following(op.outputs[0] for op in self.ops)
        return {
            op.outputs[0]: op.inputs[0] in summed
            for op in self.graph.ops
            if op.name in ("add", "sub") and not self.graph.shape(op.outputs[0])
            if (op.inputs[0] in summed) != (op.inputs[1] in summed)
        }

    def of_rows(self, x: Any, arrays: list[Any]) -> Any:
        """Evaluate the graph on any number of rows, less the terms that it adds to its totals."""
        graph, ops, n = self
        given = graph.arguments[1:]
        length = next((len(a) for a, i in zip(arrays, given) if n in graph.shape(i)), n)
        rules, mixed = resized(graph, n, length), self._mixed()
        sums = {op.outputs[0] for op in ops}
        products = {op.outputs[0] for op in ops if [*map(graph.shape, op.inputs)] == [(n,), (n,)]}

        def alone(op: Op, a: Any, b: Any) -> Any:
            if op.outputs[0] not in mixed:
                return op.bind(a, b)
            return a if mixed[op.outputs[0]] else b if op.name == "add" else -b

        def total(op: Op, *terms: Any) -> Any:
            if op.outputs[0] not in sums:
                return op.bind(*terms)
            if length not in terms[0].shape:  # as when they are joined from pieces
                raise TypeError("A total is not over the rows.")
            return (terms[0] * terms[1]).sum() if op.outputs[0] in products else op.bind(*terms)

        own = {"add": alone, "sub": alone, "reduce_sum": total, "dot_general": total}
        return graph([], [x, *map(self._restored, given, arrays)], {**rules, **own})[0]

    def remainder(self) -> Graph | None:
        """Return what is left of the graph when its totals are zero, if anything is."""
        if not self._mixed():
            return None
        graph, sums = self.graph, [op.outputs[0] for op in self.ops]
        zeros = {i: np.zeros((), graph.avals[i].dtype)[()] for i in sums}
        ops = [op for op in graph.ops if op.outputs[0] not in zeros]
        return replace(graph, ops=ops, literals=graph.literals | zeros).pruned()
