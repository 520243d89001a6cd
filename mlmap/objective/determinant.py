"""Minus half the log-determinant of weighted cross-products, whose weights follow the parameters.

JAX differentiates one row's weight, and the chain rule through the determinant runs in BLAS.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mlmap.objective.base import Array, Curvature, Objective, Point, add_points, total
from mlmap.objective.chain import Chain
from mlmap.objective.data import Dataset
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.polynomials import Quadratic
from mlmap.objective.program import Program
from mlmap.objective.roots import whiten
from mlmap.objective.workers import fold_blocks, map_blocks


class _Block(NamedTuple):
    """Some rows at one point."""

    chain: Chain
    weights: Array  # one line, and under it the slopes and the bends

    def products(self) -> Array:
        design = self.chain.predictors[0].design
        return design.cross(design, self.weights[0])

    def whitened(self, root: Array) -> Array:
        return self.chain.predictors[0].design.matvec(root.T)

    def through_weights(self, x: Array, root: Array, with_hessian: bool) -> Point:
        """Return the derivatives of the weights, summed with minus half of each row's variance."""
        chain, slots, whitened = self.chain, self.chain.density.n_slots, self.whitened(root)
        scaled = self.weights[1:] * (np.einsum("ki,ki->i", whitened, whitened) / -2)
        hessian = chain.hessian(scaled[slots:]) if with_hessian else None
        return Point(x, 0.0, chain.backward(scaled[None, :slots])[0], hessian)

    def gradients(self) -> Array:
        """Return the gradient of each row's weight, one a column."""
        moves = self.chain.moves(np.eye(self.chain.size))
        return total([move * slope for move, slope in zip(moves, self.weights[1:])])


class LogDeterminant(Objective):
    """``-log det(Aᵀ W A) / 2``, where A is the one design of `rows`, and W holds its densities."""

    def __init__(self, rows: LinearLikelihood) -> None:
        self.rows, self.size = rows, rows.size

    def slope(self, x: Array) -> Point:
        return self._evaluate(x, False)

    def expand(self, x: Array) -> Point:
        return self._evaluate(x, True)

    def curvature(self, x: Array) -> Curvature:
        return Quadratic(self.expand(x)).curvature(x)

    def _evaluate(self, x: Array, with_hessian: bool) -> Point:
        blocks = map_blocks(lambda rows: _Block(*rows.differentiated(x)), self.rows.blocks)
        root = whiten(fold_blocks(_Block.products, blocks, np.add), 0.0)
        if root is None:
            return Point(x, np.nan, x * np.nan, np.outer(x, x * np.nan) if with_hessian else None)
        parts = map_blocks(lambda block: block.through_weights(x, root, with_hessian), blocks)
        point = add_points(parts)._replace(value=float(np.log(root.diagonal()).sum()))
        if with_hessian:
            return point._replace(hessian=point.hessian + _coupling(blocks, root))
        return point

    def thinned(self, stride: int) -> Objective | None:
        rows = self.rows.thinned(stride)
        return LogDeterminant(rows) if isinstance(rows, LinearLikelihood) else None

    @property
    def costly_curvature(self) -> bool:
        return self.size > 8 and self.size**2 * self.rows.n_rows > 2**19

    def as_function(self) -> FunctionLikelihood:
        """Return the same term in a form that JAX can trace whole."""
        rows, program = self.rows, self.rows.as_function().program

        def half_log_determinant(x: Any, data: Any) -> Any:
            matrix, counts, own = data
            weights = counts * program.function(x, own)
            return jnp.linalg.slogdet(matrix.T * weights @ matrix)[1] / 2

        counts = 1.0 if rows.weights is None else rows.weights
        own = program.data.rebuilt(program.data.arrays)
        data = Dataset((rows.predictors[0].design.toarray(), counts, own))
        return FunctionLikelihood(Program(half_log_determinant, self.size, data, "the prior", True))


def _coupling(blocks: list[_Block], root: Array) -> Array:
    """Return half the trace of the product of the whitened matrix's slopes in each two values."""
    work = map_blocks(lambda block: (block.whitened(root), block.gradients()), blocks)
    coupling = np.zeros((blocks[0].chain.size,) * 2)
    for j in range(len(root)):  # one row of the lower triangle at a time, which bounds the memory
        slopes = fold_blocks(lambda w, j=j: np.dot(w[0][: j + 1], (w[1] * w[0][j]).T), work, np.add)
        slopes[j] *= 0.5**0.5
        coupling += slopes.T @ slopes
    return coupling
