"""Lift the linear predictors out of a user's function, and hand them to BLAS and `bincount`.

Many likelihoods reach most of their parameters only through ``X @ w`` or ``effect[group]``. What
is left is a density of a few predictors and shared values, which a `LinearLikelihood` is quick at.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from mlmap.objective.base import Array, Curvature, Point
from mlmap.objective.chain import Predictor
from mlmap.objective.compiling import Recent
from mlmap.objective.cutting import Cut
from mlmap.objective.design import Design
from mlmap.objective.entrywise import Entrywise
from mlmap.objective.folding import of_data
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.graph import frozen
from mlmap.objective.kernel import RowDensity
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.pieces import Codes, Dense, Piece
from mlmap.objective.workers import map_blocks

_WORTH_LIFTING = 2**16  # rows times parameters
_densities = Recent()


class Lifted(FunctionLikelihood):
    """A `FunctionLikelihood` whose sums over rows on the host are a `LinearLikelihood`'s.

    The `head` gives that one's coefficients, `pieces` are its designs, and `derived` are the
    columns that it reads besides the data's own.
    """

    def __init__(
        self,
        whole: FunctionLikelihood,
        cut: Cut,
        density: RowDensity,
        head: Entrywise,
        pieces: list[Piece],
        derived: list[Array],
    ) -> None:
        self.__dict__.update(whole.__dict__)
        self.cut, self.density, self.head = cut, density, head
        self.pieces, self.derived = pieces, derived
        orders = [product.order.ravel() for product in cut.products] + [cut.shared_places]
        starts = np.cumsum([0, *map(len, orders[:-1])])
        self.order = np.concatenate([start + order for start, order in zip(starts, orders)])
        places = head.places[self.order]
        moves = places >= 0
        self.pick = sparse.csr_array(
            (np.ones(moves.sum()), places[moves], np.append(0, moves.cumsum())),
            (len(places), self.size),
        )
        self.back = self.pick.T

    def _with(self, **changes: Any) -> FunctionLikelihood:
        twin = super()._with(**changes)
        twin.__dict__.pop("_linear", None)
        return twin

    def take(self, rows: slice | Array) -> FunctionLikelihood:
        twin = super().take(rows)
        pairs = zip(self.cut.products, self.pieces)
        pieces = [
            piece.take(rows) if p.matrix is None else Dense(np.asarray(twin.arrays[p.matrix]))
            for p, piece in pairs
        ]
        return twin._with(pieces=pieces, derived=[column[rows] for column in self.derived])

    @cached_property
    def _linear(self) -> LinearLikelihood:
        predictors = [
            Predictor(Design([piece], self.length), len(product.order))
            for product, piece in zip(self.cut.products, self.pieces)
        ]
        columns = [np.ravel(self.arrays[k]) for k in self.cut.columns if self.program.by_row[k]]
        density = self.density if self.widths is None else self.density.rounded(self.widths)
        linear = LinearLikelihood(density, predictors, columns + self.derived, self.weights)
        if self.weights is None or self.weights.all():
            return linear
        return linear.take(np.flatnonzero(self.weights))  # as the others may hold NaN

    def _jets(self, x: Array) -> list[Array]:
        """Return the coefficients, and their two derivatives in the entries that they follow."""
        return [line[self.order] for line in self.head.jets(x)]

    def slope(self, x: Array) -> Point:
        coefficients, rates, _ = self._jets(x)
        inner = self._linear.slope(coefficients)
        return Point(x, inner.value, self.back @ (rates * inner.gradient))

    def expand(self, x: Array) -> Point:
        (coefficients, rates, bends), back = self._jets(x), self.back
        inner = self._linear.expand(coefficients)
        hessian = back @ (back @ (inner.hessian * rates * rates[:, None])).T
        hessian[np.diag_indices(self.size)] += back @ (bends * inner.gradient)
        point = Point(x, inner.value, back @ (rates * inner.gradient), hessian)
        lacks_curvature = not point.finite and point._replace(hessian=None).finite
        return super().expand(x) if lacks_curvature else point

    def curvature(self, x: Array) -> Curvature:
        coefficients, rates, bends = self._jets(x)
        pick, inner = (
            self.pick.multiply(rates[:, None]).tocsr(),
            self._linear.curvature(coefficients),
        )
        back, own = pick.T, np.zeros(self.size)
        if bends.any():
            own = self.back @ (bends * self._linear.slope(coefficients).gradient)

        def block(index: Array) -> Array:
            used = np.flatnonzero(np.isin(self.head.places[self.order], index))
            part = pick[used][:, index].T
            return part @ (part @ inner.block(used)).T + np.diag(own[index])

        return Curvature(
            lambda directions: back @ inner.times(pick @ directions) + own[:, None] * directions,
            lambda: self.back @ (rates**2 * inner.diagonal()) + own,
            block,
        )


def lifted(likelihood: FunctionLikelihood) -> FunctionLikelihood:
    """Return the likelihood with its products lifted out, or as it is where that does not pay."""
    program, arrays = likelihood.program, likelihood.arrays
    large = likelihood.length * likelihood.size >= _WORTH_LIFTING
    if not (large and likelihood.independent and likelihood.placement is None):
        return likelihood
    cut = Cut.of(likelihood.traced.graph, program.by_row)
    flat = all(_is_column(arrays[k]) for k in cut.columns if program.by_row[k])
    if not (flat and cut.is_narrow) or (one := program.part(1)) is None:
        return likelihood
    cut = Cut.of(one.graph, program.by_row)
    if not (cut.is_narrow and cut.pays(likelihood.size, program.by_row)):
        return likelihood
    tables = [*(product.coefficients for product in cut.products), one.graph.arguments[0]]
    head = Entrywise.of(replace(one.graph, outputs=tables).pruned(), one.constants)
    if head is None:
        return likelihood
    codes = [product.codes for product in cut.products if product.codes is not None]
    found = _columns(likelihood, codes + cut.derived)
    if (pieces := _pieces(cut, arrays, iter(found))) is None:
        return likelihood
    whole = {k: np.asarray(arrays[k]) for k in cut.columns if not program.by_row[k]}
    key = (one.graph.key, tuple(program.by_row), frozen([*one.constants, *whole.values()]))
    density = _densities.get(key, lambda: cut.density(one.constants, whole))
    if density is None:
        return likelihood
    return Lifted(likelihood, cut, density, head, pieces, found[len(codes) :])


def _columns(likelihood: FunctionLikelihood, values: list[int]) -> list[Array]:
    """Return, for every row, values of the graph that no parameter enters.

    They are numbered alike in the graph of one row and in that of a block.
    """
    if not values:
        return []
    blocks = list(likelihood._with(weights=None).blocks())
    found = zip(*map_blocks(of_data(likelihood.traced.graph, values), blocks))
    return [np.concatenate(parts).ravel()[: likelihood.length] for parts in found]


def _pieces(cut: Cut, arrays: list[Any], codes: Iterator[Array]) -> list[Piece] | None:
    """Return the design of each product, unless some row's group is out of range."""
    pieces: list[Piece] = []
    for product in cut.products:
        if product.matrix is not None:
            pieces.append(Dense(np.asarray(arrays[product.matrix])))
            continue
        column = next(codes).astype(np.intp, copy=False)
        if not 0 <= column.min() <= column.max() < product.order.shape[1]:
            return None
        pieces.append(Codes(column, product.order.shape[1]))
    return pieces


def _is_column(array: Any) -> bool:
    """Whether `array` has one number a row, which a float holds exactly."""
    if array.size != len(array) or array.dtype.kind not in "biuf":
        return False
    return array.dtype.kind in "bf" or max(-int(array.min()), int(array.max())) <= 2**53
