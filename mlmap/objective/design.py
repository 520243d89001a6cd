"""A design matrix as pieces side by side, and the cross-products between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlmap.objective.base import Array, summed_by, total
from mlmap.objective.pieces import Codes, Dense, Ones, Piece, Rows, Sparse
from mlmap.objective.workers import map_blocks, row_slices

_GRAM_CELLS = 2**18  # 2 MB, which stays in cache from its copy to its product
_NARROW = 16  # columns, below which a general product beats a symmetric one


def _gram(design: Design, weights: Array, even: bool, fit: Array | None) -> Array:
    """Return ``Aᵀ diag(weights) A`` for a design of dense pieces, and no negative weight.

    As a product of a matrix with itself, this takes BLAS half the work.
    """
    pieces: list[Any] = design.pieces
    width = design.width
    by_column = all(getattr(piece, "by_column", True) for piece in pieces) or width < _NARROW
    parts = row_slices(len(weights), max(_GRAM_CELLS // width, 2 * width))
    scratch, gram = np.empty(parts[0].stop * width), np.zeros((width, width))
    for rows in parts:
        count = rows.stop - rows.start
        matrix = scratch[: count * width].reshape(count, width, order="F" if by_column else "C")
        factor = None if even else np.sqrt(weights[rows])[:, None]
        for piece, columns in zip(pieces, design.parts):
            piece.write(rows, factor, matrix[:, columns])
        if fit is not None:
            matrix[:, -1] = np.dot(matrix, np.append(-fit, 1.0))
        gram += np.dot(matrix.T, matrix)
    return gram * weights[0] if even else gram


def _cross(a: Piece, b: Piece, weights: Array) -> Array:
    """Return ``aᵀ diag(weights) b`` by the cheapest route for the two structures."""
    if isinstance(a, Ones):
        return b.rmatvec(weights[None])
    if a is b and isinstance(a, Sparse) and a.source.nnz > 0.15 * a.n_rows * a.width:
        a = b = Dense(a.source.toarray())
    if isinstance(b, Ones) or (isinstance(b, Dense) and not isinstance(a, Dense)):
        return _cross(b, a, weights).T
    if isinstance(a, Dense):
        large = a.width >= _NARROW and a.width**2 * a.n_rows > 2**19
        if a is b and large and (gram := Design([a], a.n_rows).symmetric(weights)) is not None:
            return gram
        if isinstance(b, Codes) and a.width > (8 if a.by_column else 2) and a.n_rows > 1000:
            return summed_by(b.codes, a.source, b.scaled(weights), b.width + 1)[:-1].T
        narrower = isinstance(b, Dense) and b.width < a.width
        return _cross(b, a, weights).T if narrower else b.rmatvec(a.source.T * weights)
    if isinstance(a, Codes) and isinstance(b, Codes):
        if a is b:
            return np.diag(a.squares(weights[None])[0])
        shape = (a.width + 1, b.width + 1)
        cells = np.bincount(
            a.codes * shape[1] + b.codes, a.scaled(b.scaled(weights)), np.prod(shape)
        )
        return cells.reshape(shape)[:-1, :-1]
    return (a.matrix().T @ (b.matrix() * weights[:, None]).tocsr()).toarray()


def _paired(a: Any, b: Any, matrix: Array) -> Array:
    """Return the diagonal of ``a matrix bᵀ``. Neither piece is sparse."""
    if isinstance(b, Ones | Dense):
        return (a.matvec(matrix.T) * b.matrix().T).sum(0)
    if isinstance(a, Ones | Dense):
        return _paired(b, a, matrix.T)
    entries = matrix[np.minimum(a.codes, a.width - 1), np.minimum(b.codes, b.width - 1)]
    return a.scaled(b.scaled(entries * ((a.codes < a.width) & (b.codes < b.width))))


class Design:
    """Pieces side by side."""

    def __init__(self, pieces: Sequence[Piece], n_rows: int) -> None:
        self.pieces, self.n_rows = [piece for piece in pieces if piece.width], n_rows
        self.parts, self.width = [], 0
        for piece in self.pieces:
            self.parts.append(slice(self.width, self.width + piece.width))
            self.width += piece.width
        self.dense_width = sum(piece.width for piece in self.pieces if isinstance(piece, Dense))
        # Its one piece, if that is ready for any product. Small fits mostly pay for indirection.
        self.only = self.pieces[0] if len(self.pieces) == 1 and self.pieces[0].is_plain else None

    def take(self, rows: Rows) -> Design:
        n_rows = Ones(self.n_rows).take(rows).n_rows
        return Design([piece.take(rows) for piece in self.pieces], n_rows)

    @property
    def in_place(self) -> bool:
        """Whether it is `loaded` without a copy."""
        return all(p.in_float64 and not p.far for p in self.pieces if isinstance(p, Dense))

    def loaded(self) -> Design:
        """Return the design ready for `matvec` and `rmatvec`. Meant for one block of rows."""
        if self.only:
            return self
        pieces = [piece.loaded() for piece in self.pieces]
        return self if pieces == self.pieces else Design(pieces, self.n_rows)

    def centred(self) -> Design:
        """Return the design with its shifts made, as in `cross` a late one costs more digits."""
        if self.only:
            return self
        pieces = [Dense(p.matrix()) if isinstance(p, Dense) else p for p in self.pieces]
        return Design(pieces, self.n_rows)

    def select(self, columns: Array) -> Design:
        """Return these columns, which must be in increasing order."""
        pieces = []
        for piece, part in zip(self.pieces, self.parts):
            local = columns[(columns >= part.start) & (columns < part.stop)] - part.start
            if len(local):
                pieces.append(piece if len(local) == piece.width else piece.select(local))
        return Design(pieces, self.n_rows)

    def matvec(self, coefficients: Array) -> Array:
        """Return the products, in a shape that broadcasts to (k, rows)."""
        if self.only:
            return self.only.matvec(coefficients)
        products = [p.matvec(coefficients[:, part]) for p, part in zip(self.pieces, self.parts)]
        return total(products) if products else np.zeros((len(coefficients), 1))

    def rmatvec(self, residuals: Array) -> Array:
        if self.only:
            return self.only.rmatvec(residuals)
        products = np.empty((len(residuals), self.width))
        for piece, part in zip(self.pieces, self.parts):
            products[:, part] = piece.rmatvec(residuals)
        return products

    def symmetric(self, weights: Array, fit: Array | None = None) -> Array | None:
        """Return `cross` with itself, if its pieces are dense and the weights have one sign.

        With `fit`, the last column is its residual from the others at these coefficients.
        """
        if not self.width or not all(isinstance(piece, Ones | Dense) for piece in self.pieces):
            return None
        low, high = weights.min(), weights.max()
        if low >= 0:
            return _gram(self, weights, low == high, fit)
        return -_gram(self, -weights, low == high, fit) if high <= 0 else None

    def cross(self, other: Design, weights: Array) -> Array:
        """Return ``selfᵀ diag(weights) other``."""
        if self.only and other.only:
            return _cross(self.only, other.only, weights)
        if other is self and (gram := self.symmetric(weights)) is not None:
            return gram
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

    @property
    def pairing_cost(self) -> float:
        """How many lines of `matvec` cost as much as `paired` does."""
        if any(isinstance(piece, Sparse) for piece in self.pieces):
            return np.inf
        return 4 * (self.dense_width + len(self.pieces))

    def paired(self, other: Design, matrix: Array) -> Array:
        """Return the diagonal of ``self matrix otherᵀ``, for designs that are `loaded`."""
        diagonal = np.zeros(self.n_rows)
        for a, rows in zip(self.pieces, self.parts):
            for b, columns in zip(other.pieces, other.parts):
                diagonal += _paired(a, b, matrix[rows, columns])
        return diagonal

    def squares(self, weights: Array) -> Array:
        return np.hstack([weights[:, :0], *(piece.squares(weights) for piece in self.pieces)])

    def toarray(self) -> Array:
        array = np.empty((self.n_rows, self.width), order="F")
        for piece, part in zip(self.pieces, self.parts):
            if isinstance(piece, Codes):
                array[:, part] = piece.scaled(piece.codes == np.arange(piece.width)[:, None]).T
            elif isinstance(piece, Ones | Dense):
                # A transpose is quick only in cache.
                blocks = row_slices(self.n_rows, max(_GRAM_CELLS // 4 // piece.width, 256))
                map_blocks(lambda at, p=piece, to=array[:, part]: p.write(at, None, to[at]), blocks)
            else:
                array[:, part] = piece.matrix().toarray()
        return array
