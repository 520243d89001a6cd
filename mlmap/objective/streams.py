"""Data that comes in chunks, and is read again for each pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mlmap.objective.devices import rows_of

_SAMPLE_ROWS, _SAMPLE_CELLS = 150_000, 6 * 10**6
_END = object()


@dataclass(frozen=True)
class Stream:
    """Data in chunks. Made by `mlmap.stream`."""

    make_chunks: Callable[[], Iterable[Any]]


def stream(make_chunks: Callable[[], Iterable[Any]]) -> Stream:
    """Mark data that comes in chunks, to be fitted exactly, in a few passes and constant memory.

    The next chunk is read while this one is computed. Rows must be independent of each other.

    Parameters
    ----------
    make_chunks : callable
        Returns a fresh iterator over the same rows each time. A chunk is whatever ``data`` could
        be; for ``regress`` without a formula, it is a pair ``(X, y)``.

    Examples
    --------
    >>> import mlmap
    >>> def chunks():
    ...     yield {"x": [0, 1, 2], "c": [1, 0, 2]}
    ...     yield {"x": [3, 4, 5], "c": [4, 3, 7]}
    >>> round(float(mlmap.regress("c ~ x", mlmap.stream(chunks), family="poisson").coef["x"]), 4)
    0.4662
    """
    if not callable(make_chunks):
        raise TypeError(
            "mlmap.stream needs a function that returns a fresh iterator of chunks, as a fit must "
            f"restart it for each pass; got a {type(make_chunks).__name__}. Pass e.g. lambda: "
            "iter(chunks)."
        )
    return Stream(make_chunks)


class Passes:
    """Passes over a stream, each checked against the first."""

    def __init__(self, source: Stream) -> None:
        self.source, self.count = source, 0
        self._first: tuple[int, int] | None = None

    def __call__(self, read: Callable[[Any], tuple[Any, int, Sequence[Any]]]) -> Iterator[Any]:
        """Yield what `read` makes of each chunk that has rows.

        `read` also returns the number of rows and the columns that matter. It runs on another
        thread, one chunk ahead.
        """
        self.count += 1
        rows = total = 0
        chunks: Iterator[Any] | None = None

        def fetch(number: int) -> Any:
            nonlocal chunks
            try:
                chunks = iter(self.source.make_chunks()) if chunks is None else chunks
                chunk = next(chunks, _END)
                if chunk is _END:
                    return _END
                part, length, columns = read(chunk)
            except Exception as error:
                hint = " It may have changed since the first pass." * (self.count > 1)
                error.add_note(
                    f"The stream failed at chunk {number} (from 0) of pass {self.count}.{hint}"
                )
                raise
            return part, length, sum((2 * k + 1) * checksum(c) for k, c in enumerate(columns))

        with ThreadPoolExecutor(1, "mlmap-stream") as reader:
            number, ahead = 0, reader.submit(fetch, 0)
            while (fetched := ahead.result()) is not _END:
                number += 1
                ahead = reader.submit(fetch, number)
                rows, total = rows + fetched[1], (total + fetched[2]) % 2**64
                if fetched[1]:
                    yield fetched[0]
        self._first = self._first or (rows, total)
        if self._first[0] and not number:
            raise ValueError(
                f"The stream cannot restart: pass {self.count} found no chunks. make_chunks must "
                "return a fresh iterator each time it is called."
            )
        if (rows, total) != self._first:
            how = (
                "other values"
                if rows == self._first[0]
                else f"{rows:,} rows, not {self._first[0]:,}"
            )
            raise ValueError(f"The stream changed between passes: pass {self.count} had {how}.")


def checksum(column: Any) -> int:
    """Return a sum over cells that does not depend on their order or on how they are chunked."""
    if isinstance(column, pd.Categorical):
        labels = np.asarray(column.categories.astype(str), object)
        hashes = pd.util.hash_array(labels)  # ty: ignore[not-callable]
        return int(hashes.take(column.codes).sum())
    cells = np.asarray(column.data if sparse.issparse(column) else column)
    cells = cells.astype(np.float64, copy=False) if cells.dtype.kind in "biuf" else cells
    return int(cells.view(np.uint64).sum())


class Subsample:
    """Evenly spaced rows of a stream of unknown length, in bounded memory."""

    def __init__(self, most_rows: int = _SAMPLE_ROWS) -> None:
        self.most_rows, self.stride, self.seen = most_rows, 1, 0
        self.pieces: list[list[Any]] = []
        self._held = 0

    def add(self, columns: Sequence[Any], n_rows: int) -> None:
        """Take this chunk's share. Each column has one entry a row."""
        rows = np.arange(-self.seen % self.stride, n_rows, self.stride)
        width = sum(c.nnz / n_rows if sparse.issparse(c) else np.prod(c.shape[1:]) for c in columns)
        self.pieces.append([rows_of(column, rows) for column in columns])
        self.seen, self._held = self.seen + n_rows, self._held + len(rows)
        while (
            self._held > min(self.most_rows, _SAMPLE_CELLS / max(width, 1))
            or len(self.pieces) > 256
        ):
            step = 1 if len(self.pieces) > 256 else 3
            rows = np.arange(0, self._held, step)
            self.pieces = [[column[rows] for column in self.columns()]]
            self.stride, self._held = self.stride * step, len(rows)

    def columns(self) -> list[Any]:
        return [stacked(parts) for parts in zip(*self.pieces)]


def stacked(parts: Sequence[Any]) -> Any:
    """Return pieces of one column as one. Levels keep a shared order, or else are sorted."""
    parts = [part for part in parts if part.shape[0]] or parts[:1]
    if sparse.issparse(parts[0]):
        return sparse.vstack(parts, "csr")
    if not any(isinstance(part, pd.Categorical) for part in parts):
        return np.concatenate([np.asarray(part) for part in parts])
    if not all(isinstance(part, pd.Categorical) for part in parts):
        raise ValueError(
            "A column holds numbers in some chunks and text in others. Give it one type."
        )
    alike = all(part.categories.equals(parts[0].categories) for part in parts)
    return pd.api.types.union_categoricals(parts, sort_categories=not alike, ignore_order=not alike)
