"""Find where a graph's parameters meet its rows: in ``X @ w``, or in ``effect[group]``."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherDimensionNumbers

from mlmap.objective.base import Array
from mlmap.objective.entrywise import rearranged
from mlmap.objective.graph import Graph, Op
from mlmap.objective.kernel import RowDensity
from mlmap.objective.special import LONG_RULES

_MAX_SLOTS = 8  # the Hessian takes one cross-product for each pair of them
_SHORT = 32  # entries of a table, which cost little whatever they depend on


class Product(NamedTuple):
    """One value of a graph that is a data matrix, or a group's dummies, times coefficients."""

    value: int
    coefficients: int  # the value that holds them
    order: Array  # of its entries, with one line for each predictor
    matrix: int | None  # its place among the data's arrays
    codes: int | None = None  # or else the value that holds each row's group


class Cut(NamedTuple):
    """A graph as its products, and the `rest`, which takes them as its first arguments."""

    products: list[Product]
    shared: list[Array]  # for each of the next arguments, its places in the free vector
    columns: list[int]  # for each of the next, its place among the data's arrays
    derived: list[int]  # the last: costly functions of a row's data, which are needed only once
    rest: Graph

    @classmethod
    def of(cls, graph: Graph, by_row: list[bool]) -> "Cut":
        x, *data = graph.arguments
        # Each matrix's place among the data's arrays, and the axis along which a row lies.
        matrices = {i: (k, 1) for k, i in enumerate(data) if by_row[k] and len(graph.shape(i)) == 2}
        moving, of_rows = graph.moving(), graph.following(i for i, own in zip(data, by_row) if own)
        places, products, derived, others = {x: np.arange(graph.shape(x)[0])}, [], [], []
        parameters, given = moving - of_rows, of_rows - graph.following([x])
        for op in graph.ops:
            if op.name == "transpose" and op.inputs[0] in matrices:
                k, axis = matrices[op.inputs[0]]
                matrices[op.outputs[0]] = k, op.params["permutation"].index(axis)
            if (moved := rearranged(op, places, graph)) is not None:
                places[op.outputs[0]] = moved
            elif product := (
                _product(op, parameters, matrices, graph)
                or _weighted_sum(op, parameters, matrices, graph)
                or _lookup(op, parameters, given, graph)
            ):
                products.append(product)
            elif _is_costly_column(op, given, graph):
                derived.append(op.outputs[0])
            else:
                others.append(op)
        if len(products) > 1:  # one that is written twice needs only one slot
            first, lifted = graph.first_twins(), {product.value for product in products}
            others = [
                op._replace(inputs=tuple(first[i] if i in lifted else i for i in op.inputs))
                for op in others
            ]
        rest = replace(graph, ops=others).pruned()
        read = {i for op in rest.ops for i in op.inputs}.union(graph.outputs)
        products = [product for product in products if product.value in read]
        shared, columns = [i for i in places if i in read], [i for i in data if i in read]
        derived = [i for i in derived if i in read]
        rest = replace(rest, arguments=[*(p.value for p in products), *shared, *columns, *derived])
        shared_places = [places[i] for i in shared]
        return cls(products, shared_places, list(map(data.index, columns)), derived, rest)

    @property
    def shared_places(self) -> Array:
        return np.unique(np.concatenate([np.zeros(0, int), *map(np.ravel, self.shared)]))

    @property
    def n_predictors(self) -> int:
        return sum(len(product.order) for product in self.products)

    @property
    def is_narrow(self) -> bool:
        """Whether it has products, and few enough slots for a `RowDensity`."""
        return bool(self.products) and self.n_predictors + len(self.shared_places) <= _MAX_SLOTS

    def pays(self, size: int, by_row: list[bool]) -> bool:
        """Whether a graph of one row and `size` parameters is quicker to differentiate as cut."""
        rest, n_products = self.rest, len(self.products)
        # The Hessian is formed in the entries of each table, however few of them are free.
        if any(product.order.shape[1] > 2 * size + _SHORT for product in self.products):
            return False
        # And a long function of shared values alone would be differentiated again for every row.
        moving = rest.following(rest.arguments[: n_products + len(self.shared)])
        cells = rest.arguments[n_products + len(self.shared) :]
        own = [i for i, k in zip(cells, self.columns) if by_row[k]]
        of_rows = rest.following([*rest.arguments[:n_products], *own, *self.derived])

        def longest(values: set[int]) -> int:
            return max([_SHORT, *(math.prod(rest.shape(i)) for i in values)])

        return longest(moving - of_rows) <= longest(moving & of_rows)

    def density(self, constants: list[Any], whole: dict[int, Any]) -> RowDensity | None:
        """Return the `rest` of a graph of one row, unless it has no second derivative.

        `whole` holds the data that is not by row.
        """
        rest, order = self.rest, self.shared_places

        def row(predictors: Any, shared: Any, columns: Any) -> Any:
            lines, cells = iter(predictors), iter(columns)
            values = [
                *([next(lines) for _ in product.order] for product in self.products),
                *([shared[k] for k in order.searchsorted(at.ravel())] for at in self.shared),
                *(whole[k].copy() if k in whole else next(cells) for k in self.columns),
                *cells,
            ]
            given = [
                jnp.asarray(value).astype(rest.avals[i].dtype).reshape(rest.shape(i))
                for value, i in zip(values, rest.arguments)
            ]
            return rest(constants, given, LONG_RULES)[0].reshape(())

        n_columns = len(self.columns) - len(whole) + len(self.derived)
        try:
            density = RowDensity(row, self.n_predictors, len(order), n_columns)
            density(2, [np.ones(1)] * (self.n_predictors + n_columns), np.ones(len(order)), 1)
        except (NotImplementedError, TypeError):
            return None
        return density


def _numbered(graph: Graph, value: int, axis: int) -> Array:
    """Return the numbers of a value's entries, in lines that run along `axis`."""
    shape = graph.shape(value)
    numbers = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axis, -1)
    return numbers.reshape(-1, shape[axis])


def _holds_floats(graph: Graph, *values: int) -> bool:
    return all(graph.avals[i].dtype == np.float64 and all(graph.shape(i)) for i in values)


def _product(
    op: Op, parameters: set[int], matrices: dict[int, tuple[int, int]], graph: Graph
) -> Product | None:
    if op.name != "dot_general":
        return None
    sums, batches = op.params["dimension_numbers"]
    for data, free in ((0, 1), (1, 0)):
        matrix, weights = matrices.get(op.inputs[data]), op.inputs[free]
        if not (matrix and weights in parameters and _holds_floats(graph, weights, *op.outputs)):
            continue
        if tuple(sums[data]) == matrix[1:] and not batches[0]:
            order = _numbered(graph, weights, sums[free][0])
            return Product(op.outputs[0], weights, order, matrix[0])
    return None


def _weighted_sum(
    op: Op, parameters: set[int], matrices: dict[int, tuple[int, int]], graph: Graph
) -> Product | None:
    """Return the product that is written ``(X * w).sum(1)``."""
    terms = graph.makers.get(op.inputs[0]) if op.name == "reduce_sum" else None
    if terms is None or terms.name != "mul":
        return None
    for data, weights in (terms.inputs, terms.inputs[::-1]):
        if (
            data in matrices
            and weights in parameters
            and _holds_floats(graph, weights, *op.outputs)
        ):
            k, axis = matrices[data]
            line = tuple(n if a == axis else 1 for a, n in enumerate(graph.shape(data)))
            if tuple(op.params["axes"]) == (axis,) and graph.shape(weights) == line:
                return Product(op.outputs[0], weights, _numbered(graph, weights, axis), k)
    return None


def _is_costly_column(op: Op, given: set[int], graph: Graph) -> bool:
    """Whether `op` is as the log-factorial of a count, which may cost more than all the rest."""
    return op.name == "lgamma" and op.inputs[0] in given and len(graph.shape(op.inputs[0])) == 1


def _lookup(op: Op, parameters: set[int], given: set[int], graph: Graph) -> Product | None:
    if op.name != "gather":
        return None
    (table, codes), shape = op.inputs, graph.shape(op.inputs[0])
    plain = GatherDimensionNumbers(tuple(range(1, len(shape))), (0,), (0,))
    if not (table in parameters and codes in given and op.params["dimension_numbers"] == plain):
        return None
    whole = tuple(op.params["slice_sizes"][1:]) == shape[1:] and graph.shape(codes)[1:] == (1,)
    if not (whole and _holds_floats(graph, table)):
        return None
    return Product(op.outputs[0], table, _numbered(graph, table, 0), None, codes)
