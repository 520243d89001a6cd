"""The chain rule from coefficients back to the free vector, of which they are any function.

A head gives the coefficients, in the order and with the signs that a `LinearLikelihood` takes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mlmap.objective.base import Array, Curvature, Guide, Objective, Point, unit_columns
from mlmap.objective.compiling import Recent
from mlmap.objective.data import Dataset
from mlmap.objective.derivatives import estimate_diagonal
from mlmap.objective.entrywise import Entrywise
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.graph import Graph
from mlmap.objective.program import Program

_checked = Recent()


class Scaled:
    """Coefficients that each follow one entry of the free vector, so that the rule is a scaling."""

    def __init__(self, values: Entrywise, order: Array, signs: Array, size: int) -> None:
        self.values, self.order, self.signs, self.places = (
            values,
            order,
            signs,
            values.places[order],
        )
        moves = self.places >= 0
        starts = np.cumulative_sum(moves, include_initial=True)
        self.pick = sparse.csr_array(
            (np.ones(moves.sum()), self.places[moves], starts), (len(order), size)
        )
        self.back = self.pick.T

    def _jets(self, x: Array) -> list[Array]:
        """Return the coefficients, and their two derivatives in the entries that they follow."""
        return [line[self.order] * self.signs for line in self.values.jets(x)]

    def point(self, x: Array, evaluate: Callable[[Array], Point]) -> Point:
        """Return what `evaluate` finds for the coefficients at `x`, as derivatives in `x`."""
        (coefficients, rates, bends), back = self._jets(x), self.back
        _, value, gradient, hessian = evaluate(coefficients)
        if hessian is not None:
            hessian = back @ (back @ (hessian * rates * rates[:, None])).T
            hessian[np.diag_indices(len(x))] += back @ (bends * gradient)
        return Point(x, value, back @ (rates * gradient), hessian)

    def curvature(self, x: Array, objective: Objective) -> Curvature:
        """Return the curvature in `x` of an objective of the coefficients."""
        coefficients, rates, bends = self._jets(x)
        pick, inner = self.pick.multiply(rates[:, None]).tocsr(), objective.curvature(coefficients)
        back, own = pick.T, np.zeros(len(x))
        if bends.any():
            own = self.back @ (bends * objective.slope(coefficients).gradient)

        def block(index: Array) -> Array:
            used = np.flatnonzero(np.isin(self.places, index))
            part = pick[used][:, index].T
            return part @ (part @ inner.block(used)).T + np.diag(own[index])

        return Curvature(
            lambda along: back @ inner.times(pick @ along) + own[:, None] * along,
            lambda: self.back @ (rates**2 * inner.diagonal()) + own,
            block,
            self._guide(inner.guide, rates),
        )

    def _guide(self, guide: Guide | None, rates: Array) -> Guide | None:
        """Return the coefficients' `guide` for the free vector, if the two match one to one."""
        places = self.places
        if guide is None or not np.array_equal(np.sort(places), np.arange(self.pick.shape[1])):
            return None

        def make(diagonal: Array, added: Array) -> Any:
            solve = guide.make(diagonal[places] / rates**2, added[places] / rates**2)
            return solve and (lambda vector: self.back @ (solve(vector[places] / rates) / rates))

        return guide._replace(make=make) if rates.all() else None

    def along(self, x: Array, basis: Array) -> tuple[Array, Array]:
        """Return the coefficients, and how they move along each column of `basis`."""
        coefficients, rates, _ = self._jets(x)
        return coefficients, rates[:, None] * (self.pick @ basis)


class Tangled:
    """Coefficients that mix entries of the free vector, as ``scale * z`` and ``w - w.mean()`` do.

    JAX differentiates their weighted sum, which reads no row. It has the methods of `Scaled`.
    """

    def __init__(self, graph: Graph, constants: list[Any], order: Array, signs: Array) -> None:
        unread, size = [None] * (len(graph.arguments) - 1), graph.shape(graph.arguments[0])[0]

        def weighted(x: Any, weights: Any) -> Any:
            tables = [table.ravel() for table in graph(constants, [x, *unread])]
            return jnp.concatenate(tables)[order] * signs * weights[0]

        # The weights are one row, or they would be taken for data that can be cut into blocks.
        program = Program(weighted, size, Dataset(np.ones((1, len(order)))), "log_likelihood")
        self.plain = FunctionLikelihood(program)

    def _weighted(self, weights: Array) -> Objective:
        return self.plain._with(arrays=[-weights[None]])

    def _moves(self, x: Array, directions: Array) -> Array:
        return self.plain.derivatives.scores(x, next(self.plain.blocks()), directions)

    def along(self, x: Array, basis: Array) -> tuple[Array, Array]:
        return self.plain.log_densities(x), self._moves(x, basis)

    def point(self, x: Array, evaluate: Callable[[Array], Point]) -> Point:
        _, value, gradient, hessian = evaluate(self.plain.log_densities(x))
        if hessian is None:
            return self._weighted(gradient).slope(x)._replace(value=value)
        own, jacobian = self._weighted(gradient).expand(x), self._moves(x, np.eye(len(x)))
        return Point(x, value, own.gradient, own.hessian + jacobian.T @ hessian @ jacobian)

    def curvature(self, x: Array, objective: Objective) -> Curvature:
        coefficients = self.plain.log_densities(x)
        inner = objective.curvature(coefficients)
        own = self._weighted(objective.slope(coefficients).gradient).curvature(x)

        def times(directions: Array) -> Array:
            changes = inner.times(self._moves(x, directions)).T
            pulled = [self._weighted(change).slope(x).gradient for change in changes]
            return own.times(directions) + np.reshape(pulled, directions.shape[::-1]).T

        return Curvature(
            times,
            lambda: estimate_diagonal(times, len(x)),
            lambda index: times(unit_columns(len(x), index))[index],
        )


Head = Scaled | Tangled


def head_of(
    graph: Graph, constants: list[Any], tables: list[int], order: Array, signs: Array
) -> Head | None:
    """Return the head that picks from `tables` laid end to end, if they have curvature."""
    graph = replace(graph, outputs=tables).pruned()
    size = graph.shape(graph.arguments[0])[0]
    if (values := Entrywise.of(graph, constants)) is not None:
        return Scaled(values, order, signs, size)
    head = Tangled(graph, constants, order, signs)

    def checked() -> Graph | None:
        head.plain.curvature(np.zeros(size)).times(np.ones((size, 2)))
        return None if head.plain.caveat else graph

    return _checked.get(graph.key, checked) and head
