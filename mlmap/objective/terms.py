"""Find the terms of a graph that are linear in its parameters, and the sums that they make.

A term is ``X @ w``, ``effect[group]``, ``w * x``, ``slope[group] * x`` or an intercept.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jax.lax import GatherDimensionNumbers

from mlmap.objective.base import Array
from mlmap.objective.graph import Graph, Op

SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}  # of each input, in what sums are made of


class Term(NamedTuple):
    """One value of a graph that is coefficients times a matrix, a group's dummies or a column."""

    value: int
    coefficients: int  # the value that holds them
    order: Array  # of its entries, with one line for each predictor
    matrix: int | None = None  # the value that holds it
    codes: int | None = None  # or else the one that holds each row's group
    factors: tuple[int, ...] = ()  # columns that multiply it
    sign: int = 1  # beside the first term of its sum

    @property
    def is_column(self) -> bool:
        return self.matrix is None and self.codes is None and bool(self.factors)

    @property
    def is_intercept(self) -> bool:
        return self.matrix is None and self.codes is None and not self.factors


class Finder:
    """Tells which of a graph's operations make terms, given them in order.

    `parameters` are the values that may be coefficients, and `given` those of the rows alone.
    """

    def __init__(
        self, graph: Graph, matrices: list[int], parameters: set[int], given: set[int]
    ) -> None:
        self.graph, self.parameters, self.given = graph, parameters, given
        self.matrices = {i: (i, 1) for i in matrices}  # each with the axis along which a row lies
        self.terms: dict[int, Term] = {}

    def see(self, op: Op) -> None:
        if op.name == "transpose" and op.inputs[0] in self.matrices:
            matrix, axis = self.matrices[op.inputs[0]]
            self.matrices[op.outputs[0]] = matrix, op.params["permutation"].index(axis)
        ways = {
            "dot_general": self._product,
            "reduce_sum": self._weighted_sum,
            "gather": self._lookup,
            "mul": self._scaled,
        }
        if op.name in ways and self._holds_floats(*op.outputs) and (term := ways[op.name](op)):
            self.terms[term.value] = term

    def add_intercepts(self, candidates: Iterable[int]) -> None:
        """Take these parameters for terms, should they prove to be added to others."""
        for value in filter(self._is_table, candidates):
            order = np.arange(math.prod(self.graph.shape(value)))[:, None]
            self.terms[value] = Term(value, value, order)

    def _holds_floats(self, value: int) -> bool:
        return self.graph.avals[value].dtype == np.float64 and all(self.graph.shape(value))

    def _is_table(self, value: int) -> bool:
        return value in self.parameters and self._holds_floats(value)

    def _numbered(self, value: int, axis: int) -> Array:
        """Return the numbers of a value's entries, in lines that run along `axis`."""
        shape = self.graph.shape(value)
        numbers = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axis, -1)
        return numbers.reshape(-1, shape[axis])

    def _product(self, op: Op) -> Term | None:
        sums, batches = op.params["dimension_numbers"]
        for data, free in ((0, 1), (1, 0)):
            matrix, weights = self.matrices.get(op.inputs[data]), op.inputs[free]
            along_rows = matrix and tuple(sums[data]) == matrix[1:] and not batches[0]
            if matrix and along_rows and self._is_table(weights):
                order = self._numbered(weights, sums[free][0])
                return Term(op.outputs[0], weights, order, matrix[0])
        return None

    def _weighted_sum(self, op: Op) -> Term | None:
        """Return the product that is written ``(X * w).sum(1)``."""
        graph = self.graph
        cells = graph.makers.get(op.inputs[0])
        if cells is None or cells.name != "mul":
            return None
        for data, weights in (cells.inputs, cells.inputs[::-1]):
            if data in self.matrices and self._is_table(weights):
                matrix, axis = self.matrices[data]
                line = tuple(n if a == axis else 1 for a, n in enumerate(graph.shape(data)))
                if tuple(op.params["axes"]) == (axis,) and graph.shape(weights) == line:
                    return Term(op.outputs[0], weights, self._numbered(weights, axis), matrix)
        return None

    def _lookup(self, op: Op) -> Term | None:
        (table, codes), shape = op.inputs, self.graph.shape(op.inputs[0])
        plain = GatherDimensionNumbers(tuple(range(1, len(shape))), (0,), (0,))
        if not (self._is_table(table) and codes in self.given):
            return None
        whole = tuple(op.params["slice_sizes"][1:]) == shape[1:]
        if (
            op.params["dimension_numbers"] == plain
            and whole
            and self.graph.shape(codes)[1:] == (1,)
        ):
            return Term(op.outputs[0], table, self._numbered(table, 0), codes=codes)
        return None

    def _scaled(self, op: Op) -> Term | None:
        """Return one coefficient, or a term with no matrix, times a column."""
        if len(self.graph.shape(op.outputs[0])) != 1:
            return None
        for column, other in (op.inputs, op.inputs[::-1]):
            if column not in self.given:
                continue
            if self._is_table(other) and self.graph.shape(other) in ((), (1,)):
                return Term(op.outputs[0], other, np.zeros((1, 1), int), factors=(column,))
            if (term := self.terms.get(other)) and term.matrix is None:
                return term._replace(value=op.outputs[0], factors=(*term.factors, column))
        return None


def sums_of(terms: dict[int, Term], rest: Graph) -> list[list[Term]]:
    """Return the terms that `rest` reads, grouped where it reads nothing of them but their sum."""
    uses: dict[int, list[tuple[Op | None, int]]] = defaultdict(list)
    uses[rest.outputs[0]].append((None, 0))
    for reader in rest.ops:
        for place, value in enumerate(reader.inputs):
            uses[value].append((reader, place))
    sums: dict[int, list[Term]] = defaultdict(list)
    for value, term in terms.items():
        sign = 1
        while len(uses[value]) == 1:
            op, place = uses[value][0]
            if op is None or op.name not in SIGNS:
                break
            spreads = term.is_intercept and value == term.value
            if rest.shape(op.outputs[0]) != rest.shape(value) and not spreads:
                break
            value, sign = op.outputs[0], sign * SIGNS[op.name][place]
        if uses[value]:
            sums[value].append(term._replace(sign=sign))
    return [[term._replace(sign=term.sign * one[0].sign) for term in one] for one in sums.values()]
