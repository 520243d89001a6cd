"""Large matrices that are mostly zeros, as the levels of a factor make them.

Those levels share no row, so a symmetric matrix is an arrow: a long diagonal with a narrow border.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    from mlmap.objective.base import Array

LARGE = 400  # rows and columns, from which zeros are worth looking for
_SPARSE = 0.02  # of the entries outside the border


class Arrow(NamedTuple):
    """A symmetric matrix whose coordinates in the `shaft` are coupled only to the `rest`."""

    shaft: Array
    rest: Array
    roots: Array  # of the shaft's diagonal
    border: Array  # the coupling of the rest, a line each, over those roots
    remainder: Array  # of the rest's own block, once the shaft is eliminated

    @classmethod
    def of(cls, matrix: Array) -> Arrow | None:
        """Return the matrix as an arrow, if it is large and most of it is one diagonal block."""
        size = len(matrix)
        if size < LARGE or np.count_nonzero(matrix[size // 2]) > size / 2:
            return None
        coupled = np.tril(matrix != 0, -1)
        # The longest run in which no coordinate is coupled to an earlier one.
        firsts = np.maximum.accumulate((size - coupled[:, ::-1].argmax(1)) * coupled.any(1))
        last = np.argmax(np.arange(size) - firsts)
        shaft = np.arange(firsts[last], last + 1)
        diagonal, rest = matrix.diagonal()[shaft], np.delete(np.arange(size), shaft)
        if len(shaft) < size / 2 or not (diagonal >= 0).all():
            return None
        roots = np.sqrt(diagonal)
        border = matrix[rest][:, shaft] / np.where(roots > 0, roots, np.inf)
        return cls(shaft, rest, roots, border, matrix[np.ix_(rest, rest)] - border @ border.T)

    def root(self, inner: Array) -> Array:
        """Return a square root of the matrix, given one of the `remainder`."""
        count = len(self.shaft)
        root = np.zeros((count + len(self.rest), count + inner.shape[1]))
        root[self.shaft, np.arange(count)] = self.roots
        root[self.rest] = np.hstack([self.border, inner])
        return root

    def inverse_root(self, inner: Array) -> Array:
        """Return a square root of the inverse, given one of the `remainder`'s inverse."""
        size = len(self.shaft) + len(self.rest)
        root = np.zeros((size, size))
        root[self.shaft, self.shaft] = 1 / self.roots
        root[np.ix_(self.shaft, self.rest)] = -(self.border / self.roots).T @ inner
        root[np.ix_(self.rest, self.rest)] = inner
        return root


def product(a: Array, b: Array) -> Array:
    """Return ``a @ b``, skipping the zeros of one that is large, and sparse but for its border."""
    if min(*a.shape, b.shape[1]) < LARGE:
        return a @ b
    if (found := _by_border(a, b)) is not None:
        return found
    return a @ b if (found := _by_border(b.T, a.T)) is None else found.T


def _by_border(a: Array, b: Array) -> Array | None:
    filled = a != 0
    rows, columns = (np.count_nonzero(filled, k) > a.shape[k] / 4 for k in (1, 0))
    filled[rows] = filled[:, columns] = False
    if rows.mean() + columns.mean() > 0.5 or np.count_nonzero(filled) > _SPARSE * a.size:
        return None
    places = filled.nonzero()
    found = sparse.csr_array((a[places], places), a.shape) @ b
    found += a[:, columns] @ b[columns]
    found[rows] = a[rows] @ b
    return found
