"""Rows whose density sees only the square of a residual, condensed without loss to a few.

Any rows with the same cross-products and the same total weight then have the same likelihood.
"""

import operator
from functools import cached_property

import numpy as np

from mlmap.objective.base import Array, Curvature, Objective, Point, scaled_cholesky
from mlmap.objective.chain import Predictor
from mlmap.objective.design import Design
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.pieces import Dense, Rows
from mlmap.objective.workers import fold_blocks

_CONDITION = 1e-6  # of the cross-products, below which the rows themselves keep more digits


class Condensed(LinearLikelihood):
    """`rows`, of one predictor, read once for every value and derivative of their sum.

    The density must be linear in the squared difference of its first column and its predictor, and
    any other column constant. Residuals are taken at `near`, so that a good fit costs no digits.
    """

    def __init__(self, rows: LinearLikelihood, near: Array) -> None:
        super().__init__(rows.density, rows.predictors, rows.columns, rows.weights)
        self.rows, self.near = rows, near

    @cached_property
    def few(self) -> LinearLikelihood:
        """One row more than there are coefficients, or all of them if they are nearly collinear."""
        products: Array = fold_blocks(self._products, self.rows.blocks, operator.add)
        found, size = scaled_cholesky(products, _CONDITION), len(products)
        if found is None:
            return self.rows
        factor, scale = found
        weight = (self.total_weight or 0.0) / size
        matrix, residuals = np.hsplit(factor * scale / weight**0.5, [size - 1])
        y = residuals[:, 0] + matrix @ self.near[: size - 1]
        return LinearLikelihood(
            self.density,
            [Predictor(Design([Dense(matrix.copy())], size))],
            [y, *(np.full(size, column[0]) for column in self.columns[1:])],
            np.full(size, weight),
        )

    def _products(self, block: LinearLikelihood) -> Array:
        """Return the weighted cross-products of a block's columns and its residuals."""
        (design, _, offset), y, n = block.predictors[0], block.columns[0], block.n_rows
        weights = np.ones(n) if block.weights is None else block.weights
        fit = self.near[: design.width]
        y = y if offset is None else y - offset
        products = Design([*design.pieces, Dense(y[:, None])], n).symmetric(weights, fit)
        if products is not None:  # which has read each row once
            return products
        design = design.loaded()
        whole = Design([*design.pieces, Dense((y - design.matvec(fit[None])).T)], n)
        return whole.cross(whole, weights)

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
