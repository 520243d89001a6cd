"""The chain rule from the slots of a row's density to the free vector, as products with designs.

BLAS and SciPy do these faster than XLA.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mlmap.objective.base import Array, total
from mlmap.objective.design import Design
from mlmap.objective.kernel import RowDensity
from mlmap.objective.pieces import Codes, Ones, Rows
from mlmap.objective.workers import row_slices

_AT_ONCE = 2**20  # moves of a slot in a row, which bounds the memory of a product


class Predictor(NamedTuple):
    """`count` linear predictors on one design, each with coefficients of its own."""

    design: Design
    count: int = 1
    offset: Array | None = None

    def take(self, rows: Rows) -> Predictor:
        offset = None if self.offset is None else self.offset[..., rows]
        return Predictor(self.design.take(rows), self.count, offset)

    def operands(self) -> Any:
        """Return the arrays that `traced` reads."""
        return [piece.operands() for piece in self.design.pieces], self.offset

    def traced(self, coefficients: Any, operands: Any) -> Any:
        """Return the lines, in a shape that broadcasts to (count, rows). JAX can trace this."""
        design, (arrays, offset) = self.design, operands
        coefficients = coefficients.reshape(self.count, design.width)
        terms = [
            piece.product(coefficients[:, at], *own)
            for piece, at, own in zip(design.pieces, design.parts, arrays)
        ]
        terms += [] if offset is None else [offset[None]]
        return total(terms or [jnp.zeros((self.count, 1))])


class Chain:
    """The slots of `density` as linear functions of the free vector, on one block of rows.

    That vector holds each predictor's coefficients in turn, then the shared values. *Bends* are
    each row's second derivatives, with a line for each of the density's `pairs`.
    """

    def __init__(self, density: RowDensity, predictors: Sequence[Predictor]) -> None:
        self.density, self.predictors = density, predictors
        self.n_rows = n_rows = predictors[0].design.n_rows
        # Shared values act like intercepts, which spares them a case of their own.
        self.groups = [*predictors]
        if density.n_shared:
            self.groups.append(Predictor(Design([Ones(n_rows)], n_rows), density.n_shared))
        self.parts, self.slots, self.size, slot = [], [], 0, 0
        for design, count, _ in self.groups:
            self.parts.append(slice(self.size, self.size + count * design.width))
            self.slots.append(slice(slot, slot + count))
            self.size, slot = self.size + count * design.width, slot + count

    def take(self, rows: Rows) -> Chain:
        return Chain(self.density, [predictor.take(rows) for predictor in self.predictors])

    def loaded(self) -> Chain:
        """Return the chain ready for `lines`, `moves`, `backward` and `times`."""
        if all(predictor.design.only for predictor in self.predictors):
            return self
        ready = [p._replace(design=p.design.loaded()) for p in self.predictors]
        return Chain(self.density, ready)

    def lines(self, x: Array) -> list[Array]:
        """Return each linear predictor. One that is alike in all rows may have length 1."""
        lines: list[Array] = []
        for (design, count, offset), part in zip(self.predictors, self.parts):
            values = design.matvec(x[part].reshape(count, design.width))
            lines.extend(values if offset is None else values + offset)
        return lines

    def moves(self, vectors: Array) -> list[Array]:
        """Return each slot's move for each row of `vectors`, as (vectors, rows)."""
        moves: list[Array] = []
        for (design, count, _), part in zip(self.groups, self.parts):
            product = design.matvec(vectors[:, part].reshape(len(vectors) * count, design.width))
            moves.extend(product.reshape(len(vectors), count, product.shape[-1]).swapaxes(0, 1))
        return moves

    def backward(self, slopes: Array) -> Array:
        """Return the gradients that follow from slopes of shape (vectors, slots, rows)."""
        gradients = np.empty((len(slopes), self.size))
        for (design, _, _), part, slots in zip(self.groups, self.parts, self.slots):
            products = design.rmatvec(slopes[:, slots].reshape(-1, self.n_rows))
            gradients[:, part] = products.reshape(len(slopes), -1)
        return gradients

    def by_group(self, slopes: Array, codes: Array, count: int) -> Array:
        """Return the gradient of the rows that have each of `count` codes, one a line."""
        groups = Design([Codes(codes, count)], self.n_rows)
        designs = [d for group in self.groups for d in [group.design.centred()] * group.count]
        return np.hstack([groups.cross(design, slope) for design, slope in zip(designs, slopes)])

    def hessian(self, bends: Array) -> Array:
        if self.density.n_slots == 1:
            design = self.groups[0].design
            return design.cross(design, bends[0])
        by_slot, hessian = self._by_slot(), np.empty((self.size, self.size))
        for (i, j), bend in zip(self.density.pairs, bends):
            (a, rows), (b, columns) = by_slot[i], by_slot[j]
            hessian[rows, columns] = a.cross(b, bend)
            if i != j:
                hessian[columns, rows] = hessian[rows, columns].T
        return hessian

    def _by_slot(self) -> list[tuple[Design, slice]]:
        """Return each slot's design, centred once for all its pairs, and its coordinates."""
        by_slot, size = [], 0
        for design, count, _ in self.groups:
            design = design.centred()
            for _ in range(count):
                by_slot.append((design, slice(size, size + design.width)))
                size += design.width
        return by_slot

    def traces(self, bends: Array, matrix: Array) -> Array:
        """Return the trace of each row's own Hessian times a symmetric `matrix`."""
        by_slot, traces = self._by_slot(), np.zeros(self.n_rows)
        for (i, j), bend in zip(self.density.pairs, bends):
            (a, rows), (b, columns) = by_slot[i], by_slot[j]
            traces += (1 if i == j else 2) * bend * a.paired(b, matrix[rows, columns])
        return traces

    def times(self, bends: Array, vectors: Array) -> Array:
        """Return the Hessian times each row of `vectors`."""
        most = max(_AT_ONCE // (self.n_rows * self.density.n_slots), 1)
        parts = row_slices(len(vectors), most)
        return np.concatenate([self._times(bends, vectors[part]) for part in parts])

    def _times(self, bends: Array, vectors: Array) -> Array:
        moves = self.moves(vectors)
        slopes = np.zeros((len(vectors), len(moves), self.n_rows))
        for (i, j), bend in zip(self.density.pairs, bends):
            slopes[:, i] += bend * moves[j]
            if i != j:
                slopes[:, j] += bend * moves[i]
        return self.backward(slopes)

    def diagonal(self, bends: Array) -> Array:
        own = bends[[i == j for i, j in self.density.pairs]]
        pairs = zip(self.groups, self.slots)
        return np.concatenate([group.design.squares(own[slots]).ravel() for group, slots in pairs])

    def block(self, bends: Array, index: Array) -> Array:
        """Return part of the Hessian, reading only the columns that `index` touches."""
        narrow, covered = [], []
        for (design, count, _), part in zip(self.predictors, self.parts):
            inside = index[(index >= part.start) & (index < part.stop)] - part.start
            columns = np.unique(inside % max(design.width, 1))
            narrow.append(Predictor(design.select(columns), count))
            covered += [part.start + k * design.width + columns for k in range(count)]
        covered.append(np.arange(self.size - self.density.n_shared, self.size))
        places = np.searchsorted(np.concatenate(covered), index)
        return Chain(self.density, narrow).hessian(bends)[np.ix_(places, places)]
