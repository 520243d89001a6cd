"""Rows whose density sees only the square of a residual, condensed without loss to a few.

Any rows with the same cross-products and the same total weight then have the same likelihood.
"""

import operator
from functools import cached_property, partial

import numpy as np
from scipy.linalg import lapack

from mlmap.objective.base import Array, Curvature, Objective, Point, scaled_cholesky
from mlmap.objective.chain import Predictor
from mlmap.objective.design import Design
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.pieces import Dense, Rows
from mlmap.objective.workers import fold_blocks, map_blocks, row_slices

_CONDITION = 1e-6  # of the cross-products, below which they lose too many digits
_FEW_COLUMNS = 64  # which QR can afford to make dense
_CACHED = 2**16  # cells


class Condensed(LinearLikelihood):
    """`rows`, of one predictor, read once for every value and derivative of their sum.

    The density must be linear in the squared difference of its first column and its predictor, and
    any other column constant. Residuals are taken at `near`, so that a good fit costs no digits.
    """

    def __init__(self, rows: LinearLikelihood, near: Array) -> None:
        super().__init__(rows.density, rows.predictors, rows.columns, rows.weights)
        self.rows, self.near = rows, near

    @cached_property
    def _factored(self) -> tuple[Array, Array] | None:
        """Where residuals are taken, and a triangle with the cross-products of columns and those.

        It is None where that would be dear: for many sparse columns that are nearly collinear.
        """
        design = self.predictors[0].design
        near = self.near[: design.width]
        for _ in range(2):
            products = fold_blocks(partial(_products, near), self.rows.blocks, operator.add)
            if found := scaled_cholesky(products, _CONDITION):
                return near, found[0] * found[1]
            if not (found := scaled_cholesky(products[:-1, :-1], _CONDITION)):
                break
            # Only the response is nearly in the columns' span. Its residuals are not.
            near = near + lapack.dpotrs(found[0] * found[1], products[:-1, -1])[0]
        if design.width > max(_FEW_COLUMNS, 2 * design.dense_width):
            return None
        return near, fold_blocks(partial(_triangle, near), self.rows.blocks, _merged)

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
            [y / np.sqrt(weights), *(np.full(len(y), c[0]) for c in self.columns[1:])],
            weights,
        )

    def _plain(self, count: int | None) -> Array | None:
        """Return the triangle of the first `count` columns, unless they are nearly collinear."""
        if self._factored is None:
            return None
        triangle = self._factored[1][:count, :count]
        lengths = np.sqrt(np.einsum("ij,ij->j", triangle, triangle))
        return triangle if (abs(triangle.diagonal()) > _CONDITION**0.5 * lengths).all() else None

    def least_squares(self) -> tuple[Array, float] | None:
        """Return the least-squares coefficients, if they are plain, and the residuals' size."""
        if (triangle := self._plain(None)) is None or self._factored is None:
            return None
        move = lapack.dtrtrs(triangle[:-1, :-1], triangle[:-1, -1])[0]
        return self._factored[0] + move, abs(triangle[-1, -1]) / self._few_weights.sum() ** 0.5

    def responses(self, Y: Array) -> tuple[Array, Array, Array] | None:
        """For each line of `Y` as the response, return that of `few`, then `least_squares`."""
        if (triangle := self._plain(-1)) is None:
            return None
        (design, _, offset), weights = self.predictors[0], self.weights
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
    def blocks(self) -> list[LinearLikelihood]:
        return self.rows.blocks

    def take(self, rows: Rows) -> Condensed:
        return Condensed(self.rows.take(rows), self.near)

    def reread(self) -> Condensed:
        return Condensed(self.rows, self.near)

    def reweighted(self, weights: Array) -> Condensed:
        return Condensed(self.rows.reweighted(weights), self.near)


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


def _triangle(near: Array, block: LinearLikelihood) -> Array:
    """Return the root of `_products` by QR, which does not square their condition."""
    design, y, weights = _parts(block)
    whole = _with_residuals(design, y, near)
    triangle = np.zeros((whole.width,) * 2)
    for rows in row_slices(len(y), max(_CACHED // whole.width, 8 * whole.width)):
        triangle = _merged(triangle, whole.take(rows).toarray() * np.sqrt(weights[rows, None]))
    return triangle


def _merged(triangle: Array, rows: Array) -> Array:
    return np.linalg.qr(np.hstack([triangle.T, rows.T]).T, "r")
