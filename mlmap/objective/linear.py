"""The objective of a per-row density on linear predictors.

JAX differentiates the density in its few slots, and a `Chain` carries that to the coefficients.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from mlmap.objective import along
from mlmap.objective.arrows import product
from mlmap.objective.base import (
    Array,
    Curvature,
    Likelihood,
    Objective,
    Point,
    Sum,
    add_points,
    times_weights,
    total,
)
from mlmap.objective.chain import Chain, Predictor
from mlmap.objective.data import Dataset
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.graph import frozen
from mlmap.objective.guides import guide_of
from mlmap.objective.kernel import RowDensity
from mlmap.objective.pieces import Dense, Rows
from mlmap.objective.polynomials import Quadratic
from mlmap.objective.program import Program
from mlmap.objective.workers import (
    WORTH_THREADS,
    even_slices,
    fold_blocks,
    map_blocks,
    stream_blocks,
)
from mlmap.randomness import generator

_BLOCK_CELLS = 2**21  # 16 MB, which stays in cache between the two products of a gradient
_UNCACHED_CELLS = 2**24  # for rows so wide that no block would, and fewer blocks are quicker
_BLOCK_ROWS = 2**16
_SUMMED_CELLS = 2**19  # clusters times coordinates
_MANY, _LONG = 2**14, 300_000  # rows
_FOCUS = 2000  # rows, at least, that are followed across a kink


class LinearLikelihood(Likelihood):
    """Minus the weighted sum of a `RowDensity`.

    Methods whose names start with an underscore treat all the rows as one block.
    """

    n_rows: int  # ty: ignore[incompatible-mutable-override]

    def __init__(
        self,
        density: RowDensity,
        predictors: Sequence[Predictor],
        columns: Sequence[Array],
        weights: Array | None = None,
    ) -> None:
        self.predictors, self.columns, self.weights = predictors, columns, weights
        self.density, self.chain = density, Chain(density, predictors)
        self.n_rows = self.length = self.chain.n_rows
        self.size, self.keeps_digits = self.chain.size, density.trusted

    def _like(
        self, predictors: Sequence[Predictor], columns: Sequence[Array], weights: Array | None
    ) -> LinearLikelihood:
        return LinearLikelihood(self.density, predictors, columns, weights)

    def take(self, rows: Rows) -> LinearLikelihood:
        """Return the likelihood of these rows."""
        weights = None if self.weights is None else self.weights[rows]
        predictors = [predictor.take(rows) for predictor in self.predictors]
        return self._like(predictors, [c[rows] for c in self.columns], weights)

    @cached_property
    def _slices(self) -> list[slice]:
        dense_width = sum(design.dense_width for design, _, _ in self.predictors)
        uncached = dense_width > 512 and all(design.in_place for design, _, _ in self.predictors)
        cells = _UNCACHED_CELLS if uncached else _BLOCK_CELLS
        most = min(max(cells // max(dense_width, 1), 4096), _BLOCK_ROWS)
        return even_slices(self.n_rows, most, self.n_rows * (dense_width + 8) > WORTH_THREADS)

    @cached_property
    def _blocks(self) -> list[LinearLikelihood]:
        return map_blocks(self.take, self._slices)

    @property
    def blocks(self) -> list[LinearLikelihood]:
        return self._blocks if len(self._slices) > 1 else [self]

    @property
    def chains(self) -> list[tuple[Chain, slice]]:
        """The chain of each block, with its rows."""
        return [(block.chain, rows) for block, rows in zip(self.blocks, self._slices)]

    def _rows(self, x: Array, order: int | None, loaded: Chain | None = None) -> Array:
        lines = (loaded or self.chain.loaded()).lines(x)
        shared = x[self.size - self.density.n_shared :]
        return self.density(order, [*lines, *self.columns], shared, self.n_rows)

    def _weighted(self, rows: Array) -> Array:
        return rows if self.weights is None else times_weights(rows, self.weights)

    def differentiated(self, x: Array, order: int = 2) -> tuple[Chain, Array]:
        """Return the loaded chain, and the rows' weighted densities with their derivatives."""
        chain = self.chain.loaded()
        return chain, self._weighted(self._rows(x, order, chain))

    def _evaluate(self, x: Array, order: int, with_hessian: bool) -> Point:
        (chain, rows), slots = self.differentiated(x, order), self.density.n_slots
        gradient = -chain.backward(rows[None, 1 : 1 + slots])[0]
        hessian = -chain.hessian(rows[1 + slots :]) if with_hessian else None
        return Point(x, -float(rows[0].sum()), gradient, hessian)

    def _fold(self, x: Array, order: int, with_hessian: bool) -> Point:
        # Where one Hessian outweighs all the rows, each block should not make its own.
        whole = with_hessian and self.size**2 > self.n_rows * (self._n_dense + 8)
        return fold_blocks(
            lambda block: block._evaluate(x, order, with_hessian),
            [self] if whole else self.blocks,
            lambda a, b: add_points([a, b]),
        )

    @cached_property
    def _first_order(self) -> int:
        """A second compilation, without second derivatives, pays only where those are dear."""
        return 1 if self.n_rows > (_MANY if self.density.n_slots > 2 else _LONG) else 2

    def slope(self, x: Array) -> Point:
        return self._fold(x, self._first_order, False)

    def expand(self, x: Array) -> Point:
        return self._fold(x, 2, True)

    def _bends(self, x: Array, loaded: Chain | None = None) -> Array:
        return -self._weighted(self._rows(x, 2, loaded)[1 + self.density.n_slots :])

    def curvature(self, x: Array) -> Curvature:
        work = map_blocks(lambda block: (block.chain, block._bends(x)), self.blocks)

        def summed(function: Callable[..., Array], *args: Any) -> Array:
            return fold_blocks(lambda item: function(*item, *args), work, np.add)

        return Curvature(
            lambda moves: summed(lambda chain, bends: chain.loaded().times(bends, moves.T)).T,
            lambda: summed(Chain.diagonal),
            lambda index: summed(Chain.block, index),
            guide_of(work),
        )

    def glimpse(self) -> Objective | None:
        if self.n_rows < 10_000:
            return None
        return self.take(slice(0, self.n_rows // 8)).standing_for(self.total_weight or 0.0)

    def sketch(self, x: Array, depth: int) -> Array | None:
        # So many rows cost little beside the pass that finds their curvature.
        share = max(depth * self.size / self.n_rows, 5 / self.size)
        if share > 0.4:
            return None
        return fold_blocks(lambda block: block._sketch(x, share), self.blocks, np.add)

    def _sketch(self, x: Array, share: float) -> Array:
        """Return the Hessian from a `share` of the rows, drawn in proportion to curvature."""
        chain = self.chain.loaded()
        bends = self._bends(x, chain)
        sizes = abs(bends)
        chance = np.minimum(share * np.mean(sizes / (sizes.mean(1)[:, None] + 1e-300), 0), 1.0)
        rows = np.flatnonzero(~(generator(0).random(self.n_rows) >= chance))  # NaN stays in
        return chain.take(rows).hessian(bends[:, rows] / chance[rows])

    def predictors_at(self, x: Array) -> Array:
        """Return the linear predictors, one line each."""

        def lines(block: LinearLikelihood) -> Array:
            values = np.array(np.broadcast_arrays(*block.chain.loaded().lines(x)))
            return np.broadcast_to(values, (len(values), block.n_rows))

        return np.concatenate(map_blocks(lines, self.blocks), 1)

    def pull_back(self, slopes: Array) -> Array:
        """Return the gradient of a sum over rows that has these slopes in its slots."""
        return total([chain.loaded().backward(slopes[None, :, at])[0] for chain, at in self.chains])

    def log_densities(self, x: Array) -> Array:
        values = map_blocks(lambda block: block._rows(x, self._first_order)[0], self.blocks)
        return np.concatenate(values)

    def scores(self, x: Array, basis: Array) -> Iterator[tuple[slice, Array]]:
        def of(block: LinearLikelihood) -> Array:
            chain = block.chain.loaded()
            slopes = block._rows(x, self._first_order, chain)[1:]
            return total([move * slope for move, slope in zip(chain.moves(basis.T), slopes)]).T

        return zip(self._slices, stream_blocks(of, self.blocks))

    def _slopes(self, x: Array) -> Array:
        return self._rows(x, self._first_order)[1 : 1 + self.density.n_slots]

    def score_products(self, x: Array, basis: Array, weights: Array) -> Array:
        def bends(k: int) -> Array:
            slopes = self.blocks[k]._slopes(x)
            products = np.array([slopes[i] * slopes[j] for i, j in self.density.pairs])
            return times_weights(products, weights[self._slices[k]])

        found = along.hessian(self.chains, basis, bends)
        return super().score_products(x, basis, weights) if found is None else found

    def score_sums(self, x: Array, basis: Array, codes: Array) -> Array:
        if along.is_narrow(basis):
            return super().score_sums(x, basis, codes)

        def of(item: tuple[LinearLikelihood, slice]) -> tuple[Any, Array]:
            block, (places, present) = item[0], pd.factorize(codes[item[1]])
            sums = block.chain.by_group(block._weighted(block._slopes(x)), places, len(present))
            return present, sums

        sums = np.zeros((codes.max() + 1, self.size))
        for present, part in stream_blocks(of, list(zip(self.blocks, self._slices))):
            sums[present] += part
        return product(sums, basis)

    def sum_products(self, x: Array, basis: Array, codes: Array) -> Array:
        most = max(_SUMMED_CELLS // self.size, self.size)  # codes, whose sums are held at once
        if codes.max() < 4 * most:
            return super().sum_products(x, basis, codes)
        order, firsts = np.argsort(codes), np.arange(most, codes.max() + 1, most)
        shares = np.split(order, np.searchsorted(codes[order], firsts))

        def of(rows: Array) -> Array:
            return Likelihood.sum_products(self.take(rows), x, basis, codes[rows] % most)

        return fold_blocks(of, shares, np.add)

    def reweighted(self, weights: Array) -> LinearLikelihood:
        return self._like(self.predictors, self.columns, weights)

    def restricted(self, x: Array, free: Array) -> Objective:
        design, count, offset = self.predictors[0]
        holds_shared = np.sum(free >= design.width) < self.density.n_shared
        if len(self.predictors) > 1 or count > 1 or holds_shared:
            return super().restricted(x, free)
        columns, moved = free[free < design.width], x[: design.width] != 0
        moved[columns] = False
        held = np.flatnonzero(moved)
        if len(held):
            shift = design.select(held).loaded().matvec(x[held][None])[0]
            offset = np.broadcast_to(shift if offset is None else shift + offset, self.n_rows)
        predictor = Predictor(design.select(columns).loaded(), 1, offset)
        return self._like([predictor], self.columns, self.weights)

    def can_thin(self, n_rows: int) -> bool:
        width = max(design.width for design, _, _ in self.predictors)
        return n_rows >= max(1000, 20 * width, 10 * self.size, self.size**2 // 5)

    def is_piecewise_linear(self, x: Array) -> bool:
        """Whether the density has kinks, and no other curvature, in its first predictor."""
        if not self.density.sites:
            return False
        bends = self.take(slice(0, 64))._rows(x, 2)[1 + self.density.n_slots]
        return bool((bends == 0).mean() > 0.3)

    def barrier(self) -> LinearLikelihood | None:
        if self.density.barrier is None:
            return None
        return LinearLikelihood(self.density.barrier, self.predictors, self.columns)

    def kink_sizes(self, x: Array) -> Array | None:
        return self.blocks[0]._rows(x, None).mean(1) if self.density.sites else None

    def focused(self, x: Array) -> Objective:
        count = max(_FOCUS, 100 * self.size)
        if self.n_rows < 4 * count or not self.density.sites:
            return self
        sizes = map_blocks(lambda block: block._rows(x, None), self.blocks)
        near = np.unique(np.argpartition(np.concatenate(sizes, 1), count)[:, :count])
        weights = np.ones(self.n_rows) if self.weights is None else self.weights.copy()
        weights[near] = 0.0
        return Sum(self.take(near), Quadratic(self.reweighted(weights).expand(x)))

    def rounded(self, widths: Array) -> LinearLikelihood:
        return LinearLikelihood(
            self.density.rounded(widths), self.predictors, self.columns, self.weights
        )

    @property
    def _n_dense(self) -> int:
        return sum(count * design.dense_width for design, count, _ in self.predictors)

    @property
    def costly_curvature(self) -> bool:
        return self._n_dense > 30 and self._n_dense * self.n_rows > 2**19

    @property
    def hessian_cost(self) -> float:
        return 1 + self._n_dense / 30

    @property
    def bound_by_rows(self) -> bool:
        return not self.costly_curvature and self.size**3 < 2000 * self.n_rows

    @property
    def arrays(self) -> list[Any]:
        """The largest arrays, as they are held now."""
        pieces = [piece for design, _, _ in self.predictors for piece in design.pieces]
        return [*self.columns, *(piece.source for piece in pieces if isinstance(piece, Dense))]

    def as_function(self) -> FunctionLikelihood:
        density, predictors, parts = self.density, self.predictors, self.chain.parts

        def log_densities(x: Any, data: Any) -> Any:
            lines: list[Any] = []
            for predictor, part, operands in zip(predictors, parts, data[0]):
                shape = (predictor.count, len(data[1][0]))
                lines.extend(jnp.broadcast_to(predictor.traced(x[part], operands), shape))
            shared = list(x[self.size - density.n_shared :])
            row = jax.vmap(lambda lines, columns: density.row([*lines, *shared], columns))
            return row(lines, data[1])

        data = Dataset(([predictor.operands() for predictor in predictors], list(self.columns)))
        forms = [
            (p.count, *((type(one), one.width) for one in p.design.pieces)) for p in predictors
        ]
        key = (density.graph.key, frozen([density.constants, density.widths]), *forms)
        program = Program(log_densities, self.size, data, "the family", True, key)
        return FunctionLikelihood(program, self.weights)
