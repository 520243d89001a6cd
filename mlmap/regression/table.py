"""The rows of a regression: its columns gathered, checked, and cut by one mask."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from mlmap.errors import listing, warn
from mlmap.objective.base import Array
from mlmap.objective.data import (
    NoRows,
    as_column,
    is_numeric,
    require_same_index,
)
from mlmap.objective.devices import is_resident, rows_of
from mlmap.objective.pieces import product_of
from mlmap.objective.workers import everywhere, map_blocks, row_slices
from mlmap.regression.sources import MATRIX, MatrixColumns, Source

COPY_CELLS = 2**20


class Dropped(NamedTuple):
    """How many rows had missing values, of how many, and how many each column had."""

    rows: int = 0
    of: int = 0
    by_column: Mapping[str, int] = {}

    def plus(self, other: Dropped) -> Dropped:
        by_column = dict(Counter(self.by_column) + Counter(other.by_column))
        return Dropped(self.rows + other.rows, self.of + other.of, by_column)

    def __str__(self) -> str:
        where = listing(f"{name} ({count:,})" for name, count in self.by_column.items())
        return f"{self.rows:,} of {self.of:,} rows with missing values, in {where}"

    def reported(self) -> list[str]:
        """Warn of any dropped rows, and return a note for the summary."""
        if not self.rows:
            return []
        if self.rows == self.of:
            raise NoRows(f"Nothing is left to fit: there are {self}.")
        warn(self.notes()[0])
        return self.notes()

    def notes(self) -> list[str]:
        return [f"Dropped {self}."] if self.rows else []


class Table:
    """The `variables` of a source, and `extras` given by a column's name, as arrays or as numbers.

    After `keep`, `columns` and `extras` hold only the rows kept.
    """

    def __init__(self, source: Source, variables: Iterable[str], extras: Mapping[str, Any]) -> None:
        self.source = source
        raw = {name: source[name] for name in variables}
        given = {
            k: source[v] if isinstance(v, str) else v for k, v in extras.items() if v is not None
        }
        self.labels = {k: extras[k] if isinstance(extras[k], str) else k for k in given}
        self.index = require_same_index(raw | given, source.index, source.argument)
        # Levels that a user declared as categories are never suspected of being spoilt numbers.
        self.declared = {
            k
            for k, v in (raw | given).items()
            if not isinstance(v, np.ndarray)
            and str(getattr(v, "dtype", "")).lower().startswith(("categ", "enum"))
        }
        self.columns = {
            k: v
            if sparse.issparse(v) or (is_resident(v) and v.ndim == 2)
            else as_column([v] if isinstance(v, str) else v)
            for k, v in raw.items()
        }
        self.extras = {k: _flattened(as_column(v)) for k, v in given.items()}
        lengths = {k: v.shape[0] for k, v in self._named() if v.ndim}
        if source.length is None and not lengths:  # only numbers were read, as in one new row
            lengths = {name: np.size(source[name]) for name in source.names}
        self.n_rows = self.n_given = next(iter(lengths.values()), source.length or 0)
        for name, column in self.columns.items():
            self.columns[name] = column if column.ndim else np.full(self.n_rows, column)
        self.kept: Array | None = None
        self.dropped = Dropped()
        whole = isinstance(source.columns, MatrixColumns)
        for name, column in self._named():
            if (
                column.ndim > 1 + (whole and name == MATRIX)
                or lengths.get(name, self.n_rows) != self.n_rows
            ):
                raise ValueError(
                    f"{name} has shape {column.shape}, expected ({self.n_rows},): one value a row."
                )

    def _named(self) -> list[tuple[str, Any]]:
        return [*self.columns.items(), *((self.labels[k], v) for k, v in self.extras.items())]

    @property
    def cells(self) -> int:
        return int(self.n_rows * sum(math.prod(v.shape[1:]) for _, v in self._named()))

    def snapshot(self) -> None:
        """Copy the columns of a small table, so that later edits by the user cannot reach them."""
        if self.cells <= COPY_CELLS:
            for group in (self.columns, self.extras):
                group.update({k: v.copy() for k, v in group.items() if not is_resident(v)})

    def column(self, given: Any, argument: str) -> Any:
        """Return one more column for the rows kept, from its name or from an array."""
        given = self.source.column(given, argument)
        values = as_column(given)
        if values.shape not in ((self.n_given,), (self.n_rows,)):
            raise ValueError(
                f"{argument} has shape {values.shape}, expected ({self.n_given},): one value a row."
            )
        require_same_index({argument: given}, self.index)
        return values if len(values) == self.n_rows else values[self.kept]

    def place(self, row: Any) -> int:
        """Return where a kept row stood in the data."""
        return int(row if self.kept is None else self.kept[row])

    def keep(self, mask: Array) -> None:
        """Leave out the rows where `mask` is false."""
        if not mask.all():
            rows = np.flatnonzero(mask)
            for group in (self.columns, self.extras):
                group.update({k: rows_of(v, rows) for k, v in group.items() if v.ndim})
            self.kept, self.n_rows = (rows if self.kept is None else self.kept[rows]), len(rows)

    def missing(self, may_be_infinite: Iterable[str] = ()) -> dict[str, Array]:
        """Return the rows with missing values, for each column that has any. Infinity raises."""
        found, exempt = {}, {self.labels.get(key) for key in may_be_infinite}
        for name, column in self._named():
            missing, infinite = _faults(column)
            if infinite is not None and name not in exempt and infinite.any():
                raise ValueError(
                    f"{name} is infinite in row {self.place(np.argmax(infinite))}. Correct the "
                    "value, or make it NaN to have the row dropped."
                )
            if missing is not None and missing.any():
                found[name] = np.broadcast_to(missing, self.n_rows)
        return found

    def drop_missing(self, policy: str, may_be_infinite: Iterable[str]) -> None:
        """Drop the rows with missing values and note it in `dropped`, or raise."""
        found = self.missing(may_be_infinite)
        mask = (
            np.any([np.zeros(self.n_rows, bool), *found.values()], 0)
            if found
            else np.zeros(0, bool)
        )
        self.dropped = Dropped(
            int(mask.sum()), self.n_rows, {name: int(rows.sum()) for name, rows in found.items()}
        )
        if found and policy == "raise":
            raise ValueError(
                f"There are {self.dropped}; the first is row {self.place(mask.argmax())}. "
                'Fill them in, or pass missing="drop".'
            )
        self.keep(~mask)

    def vectors(self) -> list[Any]:
        """Return the columns and the extras that have one entry a row."""
        return [vector for _, vector in self._named() if vector.ndim]

    def outline(self) -> dict[str, Any]:
        """Return all but the `vectors`, as plain data."""
        extras = {key: None if value.ndim else float(value) for key, value in self.extras.items()}
        return {
            "columns": list(self.columns),
            "extras": extras,
            "labels": self.labels,
            "declared": list(self.declared),
        }

    @classmethod
    def from_outline(cls, outline: dict[str, Any], vectors: list[Any]) -> Table:
        """Return a table of these rows, which belongs to no source."""
        table, rest = cls(Source({}), [], {}), iter(vectors)
        table.columns = {name: next(rest) for name in outline["columns"]}
        table.extras = {
            k: next(rest) if v is None else np.array(v) for k, v in outline["extras"].items()
        }
        table.labels, table.declared = outline["labels"], set(outline["declared"])
        table.n_rows = table.n_given = vectors[0].shape[0]
        return table

    def with_vectors(self, vectors: list[Any]) -> Table:
        return self.from_outline(self.outline(), vectors)

    def numbers(self, key: str, valid: Any = None, needs: str = "") -> Array:
        """Return an extra as floats, one a row or one for all, after checking it with `valid`."""
        column, name = self.extras[key], self.labels[key]
        name = key if name == key else f"{key} ({name})"
        if not is_numeric(column):
            raise ValueError(f"{name} must hold numbers, not text, categories or dates.")
        column = np.atleast_1d(np.asarray(column, float))
        bad = np.flatnonzero(~valid(column)) if valid else np.zeros(0, int)
        if len(bad):
            raise ValueError(
                f"{name} must be {needs}, but row {self.place(bad[0])} has {column[bad[0]]:g}."
            )
        return np.broadcast_to(column, self.n_rows) if len(column) != self.n_rows else column

    def spread(self, values: Array) -> Array:
        """Return one entry for each row given, with NaN at those left out."""
        if self.kept is None:
            return values
        whole = np.full((self.n_given, *values.shape[1:]), np.nan)
        whole[self.kept] = values
        return whole


def _flattened(column: Any) -> Any:
    return column[:, 0] if column.shape[1:] == (1,) else column


def _faults(column: Any) -> tuple[Array | None, Array | None]:
    """Return the rows that are missing and those that are infinite, or None if there are none."""
    if sparse.issparse(column):
        if np.isfinite(column.data.sum()):
            return None, None
        marks = [
            sparse.csr_array((test(column.data), column.indices, column.indptr))
            for test in (np.isnan, np.isinf)
        ]
        return marks[0].sum(1) > 0, marks[1].sum(1) > 0
    if isinstance(column, pd.Categorical) or column.dtype.kind in "mM":
        return pd.isna(column), None
    if column.dtype.kind != "f" or _all_finite(column):
        return None, None
    column = np.asarray(column)
    axes = tuple(range(1, column.ndim))
    return np.isnan(column).any(axes), np.isinf(column).any(axes)


def _all_finite(array: Array) -> bool:
    """Test in a way that reads the array once and allocates nothing of its size."""
    if array.ndim == 1:
        return everywhere(np.isfinite, array)
    with np.errstate(all="ignore"), jax.enable_x64(True):
        if array.ndim < 2 or array.size < 2**16 or is_resident(array):
            return bool(np.isfinite(array.sum()))
        lines = array.T if array.flags.f_contiguous else array
        ones, size = np.ones((1, lines.shape[1]), array.dtype), 2**22 // (lines.shape[1] or 1) + 1
        sums = map_blocks(
            lambda rows: product_of(ones, lines[rows].T).sum(), row_slices(len(lines), size)
        )
        return bool(np.isfinite(sums).all())
