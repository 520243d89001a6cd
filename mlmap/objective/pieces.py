"""Adjacent columns of a design that share a structure: dense, categorical codes or sparse.

Vectors run along the last axis, so `matvec` maps (k, width) to (k, rows) and `rmatvec` back.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mlmap.objective.base import Array
from mlmap.objective.devices import rows_of
from mlmap.objective.workers import WORTH_THREADS, even_slices, map_blocks, row_slices

Rows = slice | Array
_NARROW = 256  # columns
_MANY_VECTORS = 256  # of coefficients, past which a padded copy of them is dear
_CACHED = 2**17  # cells
_UNLOCKED = 500  # cells of a result, past which NumPy releases the interpreter's lock


class Piece(ABC):
    """Some adjacent columns of a design."""

    n_rows: int
    width: int
    is_plain = True  # whether it is already `loaded`, and has no shift

    @abstractmethod
    def take(self, rows: Rows) -> Piece:
        """Return these rows, without copying where they are a slice."""

    @abstractmethod
    def matvec(self, coefficients: Array) -> Array: ...

    @abstractmethod
    def rmatvec(self, residuals: Array) -> Array: ...

    @abstractmethod
    def matrix(self) -> Any:
        """Return the columns as a float64 array, dense or sparse."""

    @abstractmethod
    def operands(self) -> list[Any]:
        """Return all that `product` reads: arrays with one entry a row, or one for all rows."""

    @abstractmethod
    def product(self, coefficients: Any, *operands: Any) -> Any:
        """Return `matvec` for any rows of the `operands`. JAX can trace this."""

    def loaded(self) -> Piece:
        """Return the piece in a form that is quick to use several times."""
        return self

    @abstractmethod
    def select(self, columns: Array) -> Piece:
        """Return these columns."""

    @abstractmethod
    def squares(self, weights: Array) -> Array:
        """Return `rmatvec` of the squared entries: the diagonals of weighted Gram matrices."""


class Ones(Piece):
    """The intercept."""

    width = 1

    def __init__(self, n_rows: int) -> None:
        self.n_rows = n_rows

    def take(self, rows: Rows) -> Piece:
        return Ones(len(range(self.n_rows)[rows]) if isinstance(rows, slice) else len(rows))

    def matvec(self, coefficients: Array) -> Array:
        return coefficients  # broadcasts

    def rmatvec(self, residuals: Array) -> Array:
        return residuals.sum(-1, keepdims=True)

    def squares(self, weights: Array) -> Array:
        return self.rmatvec(weights)

    def select(self, columns: Array) -> Piece:
        return self

    def matrix(self) -> Array:
        return np.ones((self.n_rows, 1))

    def write(self, rows: slice, factor: Array | None, out: Array) -> None:
        out[:] = 1.0 if factor is None else factor

    def operands(self) -> list[Any]:
        return []

    def product(self, coefficients: Any, *operands: Any) -> Any:
        return coefficients


class Columns:
    """Separate vectors that act as one matrix, and are stacked only a block at a time."""

    def __init__(self, columns: Sequence[Array]) -> None:
        self.columns = columns
        self.shape = (len(columns[0]), len(columns))

    def __getitem__(self, rows: Rows) -> Columns:
        return Columns([column[rows] for column in self.columns])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self.columns, dtype).T


class Dense(Piece):
    """The columns of `source` minus `shift`. The source is never changed or copied whole.

    Products subtract the shift afterwards, which saves a copy, unless it is so `far` from zero
    that this would cost digits.
    """

    def __init__(self, source: Any, shift: Array | None = None, far: bool = False) -> None:
        self.source, self.shift, self.far = source, shift, far
        self.n_rows, self.width = source.shape
        self.in_float64 = isinstance(source, np.ndarray) and source.dtype == np.float64
        self.is_plain = self.in_float64 and shift is None

    @property
    def by_column(self) -> bool:
        """Whether each column, rather than each row, lies together in memory."""
        return not isinstance(self.source, np.ndarray) or self.source.strides[0] <= 8

    def take(self, rows: Rows) -> Piece:
        source = rows_of(self.source, rows)
        if isinstance(source, np.ndarray) and source.itemsize not in source.strides:
            source = np.asfortranarray(source)  # BLAS needs one axis to be contiguous
        return Dense(source, self.shift, self.far)

    def loaded(self) -> Piece:
        if self.far:
            return Dense(self.matrix())
        return self if self.in_float64 else Dense(np.asarray(self.source, np.float64), self.shift)

    def matvec(self, coefficients: Array) -> Array:
        if self.width > _NARROW:  # after a lasso, most columns need not be read
            used = np.flatnonzero(coefficients.any(0))
            if len(used) * (4 if self.by_column else 16) < self.width:
                return self.select(used).matvec(coefficients[:, used])
        product = product_of(coefficients, self.source.T)
        if self.shift is not None:
            product -= (coefficients @ self.shift)[:, None]
        return product

    def rmatvec(self, residuals: Array) -> Array:
        product = product_of(residuals, self.source)
        if self.shift is not None:
            product -= residuals.sum(-1, keepdims=True) * self.shift
        return product

    def squares(self, weights: Array) -> Array:
        sums = np.zeros((len(weights), self.width))
        for rows in row_slices(self.n_rows, max(_CACHED // self.width, 256 * self.by_column, 1)):
            sums += weights[:, rows] @ np.square(self.take(rows).matrix())
        return sums

    def write(self, rows: slice, factor: Array | None, out: Array) -> None:
        """Write these rows, each times any `factor`, to `out`."""
        source, shift = np.asarray(rows_of(self.source, rows)), self.shift
        if out.strides[0] == 8:  # NumPy follows the last axis where the two layouts disagree
            source, out = source.T, out.T
            shift, factor = (
                None if shift is None else shift[:, None],
                None if factor is None else factor.T,
            )
        if shift is not None or factor is None:
            source = np.subtract(source, 0.0 if shift is None else shift, out=out)
        if factor is not None:
            np.multiply(source, factor, out=out)

    def matrix(self) -> Array:
        array = np.asarray(self.source, np.float64)
        return array if self.shift is None else array - self.shift

    def operands(self) -> list[Any]:
        source = np.asarray(self.source) if isinstance(self.source, Columns) else self.source
        shift = None if self.shift is None else self.shift[None]
        return [source, shift, None] if self.far else [source, None, shift]

    def product(self, coefficients: Any, *operands: Any) -> Any:
        source, before, after = operands
        product = coefficients @ (source if before is None else source - before).T
        return product if after is None else product - coefficients @ after.T

    def select(self, columns: Array) -> Piece:
        shift = None if self.shift is None else self.shift[columns]
        source = np.asarray(self.source)
        if not source.flags.forc:  # `take` would first copy all of it
            return Dense(source[:, columns], shift, self.far)
        chosen = np.empty_like(source, shape=(self.n_rows, len(columns)))

        def fill(part: slice) -> None:
            if source.flags.c_contiguous:
                source[part].take(columns, 1, chosen[part], "clip")
            else:
                source.T.take(columns[part], 0, chosen.T[part], "clip")

        count = self.n_rows if source.flags.c_contiguous else len(columns)
        map_blocks(fill, even_slices(count, count + 1, chosen.size > WORTH_THREADS))
        return Dense(chosen, shift, self.far)


def product_of(a: Array, b: Array) -> Array:
    """Return ``a @ b``, where `b` is large, and let other threads run meanwhile."""
    if b.flags.forc:  # otherwise `dot` would copy it
        return np.dot(a, b)
    # `matmul` keeps the interpreter's lock for a small result, so a long sum is taken in parts.
    count = _UNLOCKED // max(len(a) * b.shape[1], 1) + 1
    size = len(b) // count
    if count == 1 or size < 16:
        return a @ b
    end = count * size
    parts = a[:, :end].reshape(-1, count, size).swapaxes(0, 1) @ b[:end].reshape(count, size, -1)
    return parts.sum(0) + a[:, end:] @ b[end:]


class Codes(Piece):
    """One entry a row, in the column that `codes` names, of size `values` or 1.

    The code `width` stands for no entry, as at the base level of a factor.
    """

    def __init__(self, codes: Array, width: int, values: Array | None = None) -> None:
        self.codes, self.width, self.values = codes, width, values
        self.n_rows = len(codes)

    def take(self, rows: Rows) -> Piece:
        values = None if self.values is None else self.values[rows]
        return Codes(np.ascontiguousarray(self.codes[rows]), self.width, values)

    def scaled(self, array: Array) -> Array:
        return array if self.values is None else array * self.values

    def matvec(self, coefficients: Array) -> Array:
        if len(coefficients) > _MANY_VECTORS and coefficients.T.flags.c_contiguous:
            picked = coefficients.T.take(self.codes, 0, mode="clip")  # whole lines at a time
            picked[self.codes == self.width] = 0.0
            return self.scaled(picked.T)
        padded = np.zeros((len(coefficients), self.width + 1))
        padded[:, :-1] = coefficients
        return self.scaled(padded.take(self.codes, 1, mode="clip"))

    def rmatvec(self, residuals: Array) -> Array:
        sums = [np.bincount(self.codes, row, self.width + 1) for row in self.scaled(residuals)]
        return np.array(sums)[:, :-1]

    def squares(self, weights: Array) -> Array:
        return self.rmatvec(self.scaled(weights))

    def select(self, columns: Array) -> Piece:
        renumbered = np.full(self.width + 1, len(columns))
        renumbered[columns] = np.arange(len(columns))
        return Codes(renumbered[self.codes], len(columns), self.values)

    def operands(self) -> list[Any]:
        return [self.codes, self.values]

    def product(self, coefficients: Any, *operands: Any) -> Any:
        picked = jnp.pad(coefficients, ((0, 0), (0, 1))).T[operands[0]].T
        return picked if operands[1] is None else picked * operands[1]

    def matrix(self) -> Any:
        present = self.codes < self.width
        starts = np.concatenate([[0], np.cumsum(present)])
        entries = self.scaled(np.ones(self.n_rows))[present]
        return sparse.csr_array((entries, self.codes[present], starts), (self.n_rows, self.width))


class Sparse(Piece):
    """A SciPy sparse matrix."""

    def __init__(self, source: Any) -> None:
        self.source = sparse.csr_array(source, dtype=np.float64)
        self.n_rows, self.width = source.shape

    def take(self, rows: Rows) -> Piece:
        source = self.source
        if not isinstance(rows, slice) or rows.step is not None:
            return Sparse(source[rows])
        # SciPy's own slicing tests every entry's column.
        start, stop, _ = rows.indices(self.n_rows)
        ends = source.indptr[start : stop + 1]
        data, columns = (part[ends[0] : ends[-1]].copy() for part in (source.data, source.indices))
        return Sparse(
            sparse.csr_array((data, columns, ends - ends[0]), (len(ends) - 1, self.width))
        )

    def matvec(self, coefficients: Array) -> Array:
        return (self.source @ coefficients.T).T

    def rmatvec(self, residuals: Array) -> Array:
        return (self._transposed @ residuals.T).T

    @cached_property
    def _transposed(self) -> Any:
        return self.source.T

    def squares(self, weights: Array) -> Array:
        return (self._squared @ weights.T).T

    @cached_property
    def _squared(self) -> Any:
        # SciPy would first sort the user's own arrays in place.
        return (self.source if self.source.has_canonical_format else self.source.copy()).power(2).T

    def select(self, columns: Array) -> Piece:
        return Sparse(self.source[:, columns])

    def matrix(self) -> Any:
        return self.source

    def operands(self) -> list[Any]:
        # Every row is padded to the longest, so that rows can be sharded and drawn like any others.
        counts = np.diff(self.source.indptr)
        present = np.arange(counts.max(initial=1)) < counts[:, None]
        columns, values = np.zeros(present.shape, np.int32), np.zeros(present.shape)
        columns[present], values[present] = self.source.indices, self.source.data
        return [columns, values]

    def product(self, coefficients: Any, *operands: Any) -> Any:
        return (coefficients.T[operands[0]] * operands[1][..., None]).sum(1).T
