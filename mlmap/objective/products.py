"""The objective of any JAX function of a sparse design's products, in which rows may interact.

JAX differentiates the function in the products. The chain rule from there to the coefficients is
a sparse product, which SciPy does several times as fast as XLA.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mlmap.objective.base import Array, Curvature, Objective, Point, add_points, unit_columns
from mlmap.objective.pieces import Sparse
from mlmap.objective.staging import staged
from mlmap.objective.workers import fold_blocks


class Share(NamedTuple):
    """Rows that interact with no others, and a pytree of whatever else the function reads."""

    design: Sparse
    columns: Any


class ProductObjective(Objective):
    """Minus the sum, over shares of one shape, of ``function(design @ weights, shared, columns)``.

    The free vector holds the weights, `count` for each column of the design, then `n_shared` more.
    """

    def __init__(
        self, function: Callable[..., Any], shares: Sequence[Share], count: int, n_shared: int
    ) -> None:
        self.shares, self.count = shares, count
        self.n_weights = shares[0].design.width * count
        self.size = self.n_weights + n_shared
        self._value_and_slopes = jax.value_and_grad(
            lambda inputs, columns: -function(*inputs, columns)
        )
        self._inputs = np.empty((shares[0].design.n_rows, count)), np.empty(n_shared)
        self._run = staged(self._value_and_slopes, self._inputs, shares[0].columns)

    def split(self, x: Array) -> tuple[Array, Array]:
        """Return the matrix of weights and the shared values."""
        return x[: self.n_weights].reshape(-1, self.count), x[self.n_weights :]

    def _forward(self, share: Share, x: Array) -> tuple[Array, Array]:
        weights, shared = self.split(x)
        return share.design.matvec(weights.T).T, shared

    @staticmethod
    def _backward(share: Share, slopes: tuple[Array, Array]) -> Array:
        return np.concatenate([share.design.rmatvec(slopes[0].T).T.ravel(), slopes[1]])

    def slope(self, x: Array) -> Point:
        def one(share: Share) -> Point:
            value, slopes = self._run(self._forward(share, x), share.columns)
            return Point(x, float(value), self._backward(share, slopes))

        return fold_blocks(one, self.shares, lambda a, b: add_points([a, b]))

    def expand(self, x: Array) -> Point:
        return self.slope(x)._replace(hessian=self.curvature(x).block(np.arange(self.size)))

    def curvature(self, x: Array) -> Curvature:
        def change(inputs: Any, moves: Any, columns: Any) -> Any:
            return jax.jvp(lambda at: self._value_and_slopes(at, columns)[1], [inputs], [moves])[1]

        def times(directions: Array) -> Array:
            run = staged(change, self._inputs, self._inputs, self.shares[0].columns)

            def one(share: Share) -> Array:
                inputs = self._forward(share, x)
                changes = (
                    run(inputs, self._forward(share, d), share.columns) for d in directions.T
                )
                return np.column_stack([self._backward(share, slopes) for slopes in changes])

            return fold_blocks(one, self.shares, np.add)

        def diagonal() -> Array:  # rough: as if each product had a curvature of one
            squares = sum(s.design.squares(np.ones((1, s.design.n_rows)))[0] for s in self.shares)
            return np.append(np.repeat(squares, self.count), np.ones(self.size - self.n_weights))

        return Curvature(times, diagonal, lambda i: times(unit_columns(self.size, i))[i])
