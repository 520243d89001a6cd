"""Where a regression's columns come from: a table, a matrix, or some rows of either."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mlmap.errors import listing
from mlmap.objective.data import (
    as_column,
    columns_of,
    has_names,
    is_frame,
    is_numeric,
    require_same_index,
)
from mlmap.objective.devices import is_resident

MATRIX = "X"


class MatrixColumns(Mapping[str, Any]):
    """A dense or sparse matrix as a source of columns: all of it as X, or one as x0, x1, ..."""

    def __init__(self, matrix: Any) -> None:
        if sparse.issparse(matrix):
            matrix = sparse.csr_array(matrix)
        else:
            matrix = matrix if is_resident(matrix) and matrix.ndim == 2 else as_column(matrix)
            if not is_numeric(matrix) or matrix.ndim not in (1, 2):
                raise ValueError(
                    "X must be a matrix of numbers, one row for each response. For text or "
                    "categories, pass a data frame."
                )
        self.matrix = matrix[:, None] if matrix.ndim == 1 else matrix

    def __getitem__(self, name: str) -> Any:
        if name == MATRIX:
            return self.matrix
        if name not in list(self):
            raise KeyError(name)
        column = self.matrix[:, [int(name[1:])]]
        return (column.toarray() if sparse.issparse(column) else column).ravel()

    def __iter__(self) -> Iterator[str]:
        return (f"x{j}" for j in range(self.matrix.shape[1]))

    def __len__(self) -> int:
        return int(self.matrix.shape[1])


class Source:
    """Where a regression's columns come from."""

    def __init__(self, data: Any, argument: str = "data") -> None:
        self.argument = argument
        self.index = data.index if isinstance(data, pd.DataFrame | pd.Series) else None
        if isinstance(data, pd.DataFrame):
            data = data.copy(deep=False)  # so that sorting the frame later moves no cluster ids
        self.columns = columns_of(data, argument)
        self.names = (
            {} if isinstance(data, MatrixColumns) else {str(name): name for name in self.columns}
        )
        self.length = data.shape[0] if is_frame(data) else None

    def __getitem__(self, name: str) -> Any:
        try:
            return self.columns[self.names.get(name, name)]
        except KeyError:
            names = [str(name) for name in self.columns]
        awkward = [n for n in names if name in n and not n.isidentifier()]
        close = awkward or difflib.get_close_matches(name, names, 1)
        hint = f"Did you mean `{close[0]}`?" if close else f"It has {listing(names, 20)}."
        hint += " In a formula, such a name needs backticks." * bool(awkward)
        raise ValueError(f"{self.argument} has no column {name!r}. {hint}")

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def column(self, given: Any, argument: str) -> Any:
        """Return a column that is `given` by its name, or as its values."""
        return self[given] if isinstance(given, str) else given


class Subset(Source):
    """Some rows of a source. `cache` holds columns of the whole that are already arrays."""

    def __init__(self, whole: Source, rows: Any, cache: dict[str, Any]) -> None:
        self.whole, self.rows, self.cache = whole, rows, cache
        self.argument, self.columns, self.names = whole.argument, whole.columns, whole.names
        self.index, self.length = None if whole.index is None else whole.index[rows], None

    def __getitem__(self, name: str) -> Any:
        if name not in self.cache:
            self.cache[name] = as_column(self.whole[name])
        return self.cache[name][self.rows]

    def column(self, given: Any, argument: str) -> Any:
        if isinstance(given, str) or np.shape(given) != (self.whole.length,):
            return super().column(given, argument)
        require_same_index({argument: given}, self.whole.index)
        return as_column(given)[self.rows]


def source_of(data: Any, by_name: bool, argument: str, n_rows: int | None = None) -> Source:
    """Return the columns of a frame, a dict or, for a model fitted to one, a matrix."""
    named = has_names(data) or getattr(getattr(data, "dtype", None), "names", None)
    if n_rows is not None:  # the input of a mean function, which may be anything
        source = Source(data if named else {}, argument)
        source.length = n_rows
        source.index = data.index if isinstance(data, pd.Series) else source.index
    elif by_name and isinstance(data, pd.Series):
        source = Source(data.to_frame().T.infer_objects(), argument)  # one row of a frame
    elif by_name and not named:
        raise TypeError(
            f"{argument} must be a data frame or a dict of columns, to be matched by name."
        )
    elif by_name:
        source = Source(data, argument)
    else:
        source = Source(columns := MatrixColumns(data), argument)
        source.index = data.index if isinstance(data, pd.Series | pd.DataFrame) else None
        source.length = columns.matrix.shape[0]
    return source
