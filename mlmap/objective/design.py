"""A design matrix as pieces side by side, and the cross-products between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from mlmap.objective.base import Array, total
from mlmap.objective.pieces import Codes, Dense, Ones, Piece, Rows
from mlmap.objective.workers import row_slices

_GRAM_CELLS = 2**18  # 2 MB, which stays in cache from its copy to its product


def _gram(design: "Design", weights: Array) -> Array:
    """Return ``Aᵀ diag(weights) A`` for a design of dense pieces, and no negative weight.

    As a product of a matrix with itself, this takes BLAS half the work.
    """
    pieces: list[Any] = design.pieces
    even, width = weights.min() == weights.max(), design.width
    by_column = all(getattr(piece, "by_column", True) for piece in pieces) or width < 16
    parts = row_slices(len(weights), max(_GRAM_CELLS // width, 2 * width))
    scratch, gram = np.empty(parts[0].stop * width), np.zeros((width, width))
    for rows in parts:
        count = rows.stop - rows.start
        matrix = scratch[: count * width].reshape(count, width, order="F" if by_column else "C")
        factor = None if even else np.sqrt(weights[rows])[:, None]
        for piece, columns in zip(pieces, design.parts):
            piece.write(rows, factor, matrix[:, columns])
        gram += np.dot(matrix.T, matrix)
    return gram * weights[0] if even else gram


def _cross(a: Piece, b: Piece, weights: Array) -> Array:
    """Return ``aᵀ diag(weights) b`` by the cheapest route for the two structures."""
    if isinstance(a, Ones):
        return b.rmatvec(weights[None])
    if isinstance(b, Ones) or (isinstance(b, Dense) and not isinstance(a, Dense)):
        return _cross(b, a, weights).T
    if isinstance(a, Dense):
        if a is b and weights.min() >= 0:
            return _gram(Design([a], a.n_rows), weights)
        narrower = isinstance(b, Dense) and b.width < a.width
        return _cross(b, a, weights).T if narrower else b.rmatvec(a.source.T * weights)
    if isinstance(a, Codes) and isinstance(b, Codes):
        if a is b:
            return np.diag(a.squares(weights))
        shape = (a.width + 1, b.width + 1)
        cells = np.bincount(
            a.codes * shape[1] + b.codes, a.scaled(b.scaled(weights)), np.prod(shape)
        )
        return cells.reshape(shape)[:-1, :-1]
    return (a.matrix().T @ (b.matrix() * weights[:, None]).tocsr()).toarray()


class Design:
    """Pieces side by side."""

    def __init__(self, pieces: Sequence[Piece], n_rows: int) -> None:
        self.pieces, self.n_rows = [piece for piece in pieces if piece.width], n_rows
        self.parts, self.width = [], 0
        for piece in self.pieces:
            self.parts.append(slice(self.width, self.width + piece.width))
            self.width += piece.width

    @property
    def dense_width(self) -> int:
        return sum(piece.width for piece in self.pieces if isinstance(piece, Dense))

    def take(self, rows: Rows) -> "Design":
        n_rows = Ones(self.n_rows).take(rows).n_rows
        return Design([piece.take(rows) for piece in self.pieces], n_rows)

    def loaded(self) -> "Design":
        """Return the design ready for `matvec` and `rmatvec`. Meant for one block of rows."""
        pieces = [piece.loaded() for piece in self.pieces]
        return self if pieces == self.pieces else Design(pieces, self.n_rows)

    def centred(self) -> "Design":
        """Return the design with its shifts made, as in `cross` a late one costs more digits."""
        pieces = [Dense(p.matrix()) if isinstance(p, Dense) else p for p in self.pieces]
        return Design(pieces, self.n_rows)

    def select(self, columns: Array) -> "Design":
        """Return these columns, which must be in increasing order."""
        pieces = []
        for piece, part in zip(self.pieces, self.parts):
            local = columns[(columns >= part.start) & (columns < part.stop)] - part.start
            if len(local):
                pieces.append(piece if len(local) == piece.width else piece.select(local))
        return Design(pieces, self.n_rows)

    def matvec(self, coefficients: Array) -> Array:
        """Return the products, in a shape that broadcasts to (k, rows)."""
        products = [p.matvec(coefficients[:, part]) for p, part in zip(self.pieces, self.parts)]
        return total(products) if products else np.zeros((len(coefficients), 1))

    def rmatvec(self, residuals: Array) -> Array:
        products = np.empty((len(residuals), self.width))
        for piece, part in zip(self.pieces, self.parts):
            products[:, part] = piece.rmatvec(residuals)
        return products

    def cross(self, other: "Design", weights: Array) -> Array:
        """Return ``selfᵀ diag(weights) other``."""
        dense = self.width and all(isinstance(piece, Ones | Dense) for piece in self.pieces)
        if other is self and dense and weights.min() >= 0:
            return _gram(self, weights)
        left = self.centred()
        right = left if other is self else other.centred()
        product = np.empty((self.width, other.width))
        for i, (a, rows) in enumerate(zip(left.pieces, self.parts)):
            for j, (b, columns) in enumerate(zip(right.pieces, other.parts)):
                mirrored = other is self and j < i
                product[rows, columns] = (
                    product[columns, rows].T if mirrored else _cross(a, b, weights)
                )
        return product

    def squares(self, weights: Array) -> Array:
        return np.concatenate([[], *(piece.squares(weights) for piece in self.pieces)])

    def toarray(self) -> Array:
        array = np.empty((self.n_rows, self.width), order="F")
        for piece, part in zip(self.pieces, self.parts):
            if isinstance(piece, Codes):
                array[:, part] = piece.scaled(piece.codes == np.arange(piece.width)[:, None]).T
            elif isinstance(piece, Dense):
                for rows in row_slices(self.n_rows, 2048):  # a transpose is quick only in cache
                    array[rows, part] = piece.take(rows).matrix()
            else:
                matrix = piece.matrix()
                array[:, part] = matrix.toarray() if sparse.issparse(matrix) else matrix
        return array
