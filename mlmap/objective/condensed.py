"""Rows whose density sees only a weighted square of a residual, condensed without loss to a few.

Any rows with the same cross-products and the same total weight then have the same likelihood.
"""

import operator
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
from scipy.linalg import lapack

from mlmap.objective.base import Array, Curvature, Objective, Point, total
from mlmap.objective.chain import Predictor
from mlmap.objective.design import Design
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.pieces import Dense, Rows
from mlmap.objective.roots import damped_solver, scaled_cholesky, weak_root
from mlmap.objective.workers import fold_blocks, map_blocks, row_slices, serial_blas

_CONDITION = 1e-6  # of the cross-products, below which they lose too many digits
_EXACT = 1e-24  # a share of the fitted sum of squares
_FEW_WEAK = 64  # directions, which cost as much as so many dense columns
_CACHED = 2**16  # cells


class Condensed(LinearLikelihood):
    """`rows`, of one predictor, read once for every value and derivative of their sum.

    The density must be normal in the difference of its first column and its predictor, with a
    precision that goes as the other columns to these `powers`. Residuals are taken at `near`, so
    that a good fit costs no digits.
    """

    def __init__(self, rows: LinearLikelihood, near: Array, powers: Sequence[float]) -> None:
        super().__init__(rows.density, rows.predictors, rows.columns, rows.weights)
        self.rows, self.near, self.powers = rows, near, powers

    @cached_property
    def _evened(self) -> tuple[LinearLikelihood, list[float]]:
        """The rows with unequal precisions moved into their weights, and what stays in the columns.

        That is each one's geometric mean, which keeps the sum of the normalising constants.
        """
        rows, typical = self.rows, [column[0] for column in self.columns[1:]]
        for k, (column, power) in enumerate(zip(self.columns[1:], self.powers)):
            if np.ptp(column):
                typical[k] = np.exp(np.average(np.log(column), weights=self.weights))
                precision = (column / typical[k]) ** power
                rows = rows.reweighted(precision * (1.0 if rows.weights is None else rows.weights))
        return rows, typical

    @cached_property
    @serial_blas()  # for the same rounding each time, or the rows would seem to have changed
    def _factored(self) -> tuple[Array, Array] | None:
        """Where residuals are taken, and a triangular root of `_products`.

        It is None where that is dear, and for an exact fit, whose residuals are only rounding.
        """
        near, blocks, offset = self.near, self._evened[0].blocks, self.predictors[0].offset
        shift = 0.0 if offset is None else (offset**2).mean() * (self.total_weight or 0.0)
        for _ in range(2):
            products = fold_blocks(partial(_products, near), blocks, operator.add)
            squares, pull = products.diagonal(), products[:-1, -1]
            fitted = near**2 @ squares[:-1] + shift
            if not (np.isfinite(products).all() and squares[-1] > _EXACT * fitted):
                return None
            if found := scaled_cholesky(products, _CONDITION):
                return near, found[0] * found[1]
            move = damped_solver(products[:-1, :-1])(pull)
            if move @ pull <= 0.999 * squares[-1]:
                break
            near = near + move  # as the residuals of a close fit would lose their digits
        else:
            return None

        def times(weak: Array) -> Array:
            return fold_blocks(partial(_along, near, weak), blocks, operator.add)

        triangle = weak_root(
            products, times, _CONDITION, max(_FEW_WEAK, self.predictors[0].design.dense_width)
        )
        return None if triangle is None else (near, triangle)

    @cached_property
    def _few_weights(self) -> Array:
        """Weights for the few rows, whose sum is the total weight with no rounding."""
        size, weight = self.predictors[0].design.width + 1, self.total_weight or 0.0
        share = 2 ** np.floor(np.log2(weight / size))
        return np.append(np.full(size - 1, share), weight - (size - 1) * share)

    @cached_property
    def few(self) -> LinearLikelihood:
        """One row more than there are coefficients, or else all the rows."""
        if self._factored is None:
            return self.rows
        (near, triangle), weights = self._factored, self._few_weights
        matrix, y = triangle[:, :-1] / np.sqrt(weights)[:, None], triangle @ np.append(near, 1.0)
        return LinearLikelihood(
            self.density,
            [Predictor(Design([Dense(matrix)], len(y)))],
            [y / np.sqrt(weights), *(np.full(len(y), value) for value in self._evened[1])],
            weights,
        )

    @property
    def _plain(self) -> tuple[Array, Array] | None:
        """The same as `_factored`, unless the columns are nearly collinear."""
        if self._factored is None:
            return None
        square = self._factored[1][:-1, :-1]
        apart = square.diagonal() ** 2 > _CONDITION * np.einsum("ij,ij->j", square, square)
        return self._factored if apart.all() else None

    def least_squares(self) -> tuple[Array, float] | None:
        """Return the least-squares coefficients, if they are plain, and the residuals' size."""
        if (found := self._plain) is None:
            return None
        near, triangle = found
        move = lapack.dtrtrs(triangle[:-1, :-1], triangle[:-1, -1])[0]
        return near + move, abs(triangle[-1, -1]) / self._few_weights.sum() ** 0.5

    def responses(self, Y: Array) -> tuple[Array, Array, Array] | None:
        """For each line of `Y` as the response, return that of `few`, then `least_squares`."""
        if (plain := self._plain) is None:
            return None
        triangle = plain[1][:-1, :-1]
        (design, _, offset), weights = self.predictors[0], self._evened[0].weights
        blocks = [(b.predictors[0].design, at) for b, at in zip(self.blocks, self._slices)]

        def moments(coefficients: Array, members: slice, block: tuple[Design, slice]) -> Array:
            design, rows = block[0].loaded(), block[1]
            residuals = Y[members, rows] - (0.0 if offset is None else offset[rows])
            if coefficients.any():
                residuals -= design.matvec(coefficients)
            weighted = residuals if weights is None else residuals * weights[rows]
            return np.column_stack([design.rmatvec(weighted), np.vecdot(weighted, residuals)])

        def solved(members: slice) -> Array:
            found = np.zeros((members.stop - members.start, design.width + 1))
            for _ in range(2):  # the second round finds the residuals, and the digits left in them
                sums = fold_blocks(partial(moments, found[:, :-1], members), blocks, operator.add)
                move = lapack.dpotrs(triangle, sums[:, :-1].T)[0].T
                found[:, :-1] += move
            found[:, -1] = np.sqrt(np.maximum(sums[:, -1] - np.vecdot(move, sums[:, :-1]), 0.0))
            return found

        most = max(_CACHED // self.blocks[0].n_rows, 32)
        found = np.vstack(map_blocks(solved, row_slices(len(Y), most)))
        few = np.hstack([found[:, :-1] @ triangle.T, found[:, -1:]]) / np.sqrt(self._few_weights)
        return few, found[:, :-1], found[:, -1] / self._few_weights.sum() ** 0.5

    def slope(self, x: Array) -> Point:
        return self.few.slope(x)

    def expand(self, x: Array) -> Point:
        return self.few.expand(x)

    def curvature(self, x: Array) -> Curvature:
        return self.few.curvature(x)

    def restricted(self, x: Array, free: Array) -> Objective:
        return self.few.restricted(x, free)

    def thinned(self, stride: int) -> Objective | None:
        return self.few.thinned(stride)

    def glimpse(self) -> Objective | None:
        return self.few.glimpse()

    def sketch(self, x: Array, depth: int) -> Array | None:
        return self.few.sketch(x, depth)

    @property
    def costly_curvature(self) -> bool:
        return self.few.costly_curvature

    @property
    def bound_by_rows(self) -> bool:
        return self.few.bound_by_rows

    @property
    def blocks(self) -> list[LinearLikelihood]:
        return self.rows.blocks

    def take(self, rows: Rows) -> Condensed:
        return Condensed(self.rows.take(rows), self.near, self.powers)

    def reread(self) -> Condensed:
        return Condensed(self.rows, self.near, self.powers)

    def reweighted(self, weights: Array) -> Condensed:
        return Condensed(self.rows.reweighted(weights), self.near, self.powers)


def _parts(block: LinearLikelihood) -> tuple[Design, Array, Array]:
    """Return a block's design, what that is to predict, and the weights."""
    (design, _, offset), y = block.predictors[0], block.columns[0]
    weights = np.ones(block.n_rows) if block.weights is None else block.weights
    return design, y if offset is None else y - offset, weights


def _with_residuals(design: Design, y: Array, near: Array) -> Design:
    design = design.loaded()
    return Design([*design.pieces, Dense((y - design.matvec(near[None])).T)], len(y))


def _products(near: Array, block: LinearLikelihood) -> Array:
    """Return the weighted cross-products of a block's columns and its residuals."""
    design, y, weights = _parts(block)
    products = Design([*design.pieces, Dense(y[:, None])], len(y)).symmetric(weights, near)
    if products is not None:  # which has read each row once
        return products
    whole = _with_residuals(design, y, near)
    return whole.cross(whole, weights)


def _along(near: Array, weak: Array, block: LinearLikelihood) -> Array:
    """Return the products of the `weak` combinations with all of `_products`, then each other."""
    design, y, weights = _parts(block)
    whole, sums = _with_residuals(design, y, near), []
    for rows in row_slices(len(y), max(4 * _CACHED // len(weak), 1024)):
        part = whole.take(rows)
        lines = part.matvec(weak)
        weighted = lines * weights[rows]
        sums.append(np.hstack([part.rmatvec(weighted), weighted @ lines.T]))
    return total(sums)
