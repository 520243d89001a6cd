"""Data as users hold it, turned into arrays that JAX can take without losing digits."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from jax.tree_util import keystr
from scipy import sparse

from mlmap.errors import listing
from mlmap.objective.base import Array
from mlmap.objective.devices import is_resident


class NoRows(ValueError):
    """There is nothing to fit. In one chunk of a stream, that is no error."""

    def __init__(self, message: str = "data has no rows.") -> None:
        super().__init__(message)


def is_frame(data: Any) -> bool:
    """Whether `data` is a pandas, polars or Arrow table."""
    if isinstance(data, np.ndarray | Mapping):
        return False
    if isinstance(data, pd.DataFrame) or nw.dependencies.is_polars_lazyframe(data):
        return True
    return bool(nw.dependencies.is_into_dataframe(data))


def has_names(data: Any) -> bool:
    """Whether `data` is a frame or a dict of columns. A sparse matrix of keys is neither."""
    return is_frame(data) or (isinstance(data, Mapping) and not sparse.issparse(data))


def columns_of(data: Any, argument: str = "data") -> Mapping[Any, Any]:
    """Return the columns of a frame or a mapping by name, each still in its own form."""
    if isinstance(data, Mapping):
        return data
    if isinstance(data, np.ndarray) and data.dtype.names:
        return {name: data[name] for name in data.dtype.names}
    if not is_frame(data):
        raise TypeError(f"{argument} must be a data frame or a dict, not {type(data).__name__}.")
    if isinstance(data, pd.DataFrame):
        return _PandasColumns(data, argument)
    frame = nw.from_native(data)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{argument} is a lazy frame. Call .collect() on it first.")
    return {name: frame[name] for name in frame.columns}


class _PandasColumns(Mapping[Any, Any]):
    """A frame's columns, fetched only when read. A repeated name is an error only then."""

    def __init__(self, frame: pd.DataFrame, argument: str) -> None:
        self.frame, self.argument = frame, argument

    def __getitem__(self, name: Any) -> Any:
        column = self.frame[name]
        if isinstance(column, pd.DataFrame):
            raise ValueError(f"{self.argument} has duplicate columns named {name!r}. Rename one.")
        return column

    def items(self) -> Any:
        """Return the names and the columns, which pandas finds faster by position."""
        return self.frame.items() if self.frame.columns.is_unique else super().items()

    def __contains__(self, name: Any) -> bool:
        return name in self.frame.columns

    def __iter__(self) -> Any:
        return iter(self.frame.columns)

    def __len__(self) -> int:
        return self.frame.shape[1]


def as_column(values: Any) -> Any:
    """Return a NumPy array, in which missing numbers are NaN, or a `pandas.Categorical`."""
    if not isinstance(
        values, pd.Series | np.ndarray | pd.Categorical
    ) and nw.dependencies.is_into_series(values):
        values = nw.from_native(values, series_only=True)
    if isinstance(values, nw.Series):
        if values.dtype == nw.Enum:
            return _coded(values.cast(nw.String), list(values.dtype.categories))
        # The order of categories is an accident of the rows, and Arrow cannot sort views of text.
        if values.dtype in (nw.Categorical, nw.String):
            values = values.cast(nw.String)
            if levels := values.drop_nulls().unique().sort().to_list():
                return _coded(values, levels)
        values = values.to_numpy()
    if isinstance(values, np.ma.MaskedArray):
        values = np.array(values.tolist(), object) if values.mask.any() else values.data
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype):
        return pd.Categorical(values)
    if isinstance(dtype, pd.api.extensions.ExtensionDtype):
        if dtype.kind in "biuf" and not pd.isna(values).any():
            return np.asarray(values, {"b": bool, "f": float}.get(dtype.kind, np.int64))
        if dtype.kind in "iuf":
            return values.to_numpy(float, na_value=np.nan)  # ty: ignore[missing-union-attribute]
        if isinstance(dtype, pd.StringDtype):
            return _factor(values)
        if dtype.kind in "mM":
            return np.asarray(values, f"{dtype.kind}8[ns]")
        values = np.asarray(values, object)
    array = np.asarray(values, object if _is_ragged_list(values) else None)
    if not array.dtype.isnative:  # as from a FITS file
        array = array.astype(array.dtype.newbyteorder())
    return _from_objects(array) if array.dtype.kind in "OUST" else array


def _coded(text: nw.Series[Any], levels: list[str]) -> pd.Categorical:
    """Return text as levels, without making a Python object of each row."""
    codes = text.replace_strict(levels, range(len(levels)), default=-1, return_dtype=nw.Int32)
    return pd.Categorical.from_codes(codes.to_numpy(), pd.Index(levels))


def _is_ragged_list(values: Any) -> bool:
    # NumPy would turn ["a", nan] into the text "nan".
    return isinstance(values, list | tuple) and any(isinstance(v, str) for v in values)


def _from_objects(array: Array) -> Any:
    kind = pd.api.types.infer_dtype(array.ravel(), skipna=True)
    if kind in ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"):
        missing = pd.isna(array)
        if not missing.any() and kind in ("integer", "boolean"):
            return array.astype(np.int64 if kind == "integer" else bool)
        return np.where(missing, np.nan, array).astype(float)
    if kind in ("date", "datetime", "datetime64"):
        return pd.to_datetime(array, utc=True).tz_localize(None).to_numpy()
    return _factor(array) if array.ndim == 1 else array


def _factor(values: Any) -> pd.Categorical:
    codes, levels = pd.factorize(getattr(values, "array", values), sort=True)
    return pd.Categorical.from_codes(codes, pd.Index(np.asarray(levels, object)), validate=False)


def is_numeric(column: Any) -> bool:
    """Whether a result of `as_column` holds real numbers or truth values."""
    return isinstance(column, np.ndarray | jax.Array) and is_real(column.dtype)


def is_real(dtype: Any) -> bool:
    """Whether `dtype` is one of NumPy's for real numbers or truth values."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def require_same_index(named: Mapping[str, Any], known: Any = None, owner: str = "data") -> Any:
    """Return the index that `owner` and the pandas objects among `named` share, or raise.

    `known` is the owner's index. An index in `named`, such as ``dates.year``, is only values.
    """
    indexed = {owner: known} if isinstance(known, pd.Index) else {}
    indexed |= {k: v.index for k, v in named.items() if isinstance(v, pd.Series | pd.DataFrame)}
    names = list(indexed)
    for name in names[1:]:
        index, first = indexed[name], indexed[names[0]]
        if len(index) == len(first) and not index.equals(first):
            raise ValueError(
                f"{name} and {names[0]} have different indexes, so it is unclear which rows belong "
                "together. Align them with .reindex, or pass .to_numpy() to match by position."
            )
    return indexed[names[0]] if names else None


def check_weights(weights: Any, n_rows: int, argument: str = "weights") -> Array:
    """Return one non-negative, finite weight a row."""
    array = as_column(weights)
    if not is_numeric(array):
        raise TypeError(f"{argument} must be numbers, one a row.")
    if array.shape != (n_rows,):
        raise ValueError(f"{argument} has shape {array.shape}, expected ({n_rows},): one a row.")
    bad = np.flatnonzero(~(np.isfinite(array) & (array >= 0)))
    if len(bad):
        raise ValueError(
            f"{argument} must be finite and not negative, but row {bad[0]} has {array[bad[0]]}."
        )
    if not array.any():
        raise NoRows(f"{argument} are all zero, which leaves no rows to fit.")
    return np.array(array, float)


class Dataset:
    """The numeric arrays in a user's ``data``, and how to put stand-ins back in their places."""

    def __init__(self, data: Any) -> None:
        self.omitted: dict[Any, str] = {}
        self.treedef: Any
        if type(data) is dict:
            data = self._without_text(data)
        tree = jax.tree.map(self._opened, data, is_leaf=_is_whole)
        flat, self.treedef = jax.tree.flatten_with_path(tree, is_leaf=_is_whole)
        self.index = require_same_index({f"data{keystr(path)}": leaf for path, leaf in flat})
        self.leaves = [_as_leaf(leaf) for _, leaf in flat]
        self.places = [i for i, leaf in enumerate(self.leaves) if is_numeric(leaf)]
        self.arrays = [self.leaves[i] for i in self.places]
        self.names = [f"data{keystr(flat[i][0])}" for i in self.places]
        self.leaves = [None if is_numeric(leaf) else leaf for leaf in self.leaves]

    def _without_text(self, data: dict[Any, Any]) -> dict[Any, Any]:
        for name, column in data.items():
            if (_is_whole(column) or getattr(column, "ndim", 0) == 1) and not isinstance(
                column, jax.Array
            ):
                self.omitted |= {name: "text or date"} if _numbers_or_none(column) is None else {}
        return {name: column for name, column in data.items() if name not in self.omitted}

    def _opened(self, node: Any) -> Any:
        if not (is_frame(node) or getattr(getattr(node, "dtype", None), "names", None)):
            return node
        kept = {}
        for name, given in columns_of(node).items():
            column = given if is_real(given.dtype) else _numbers_or_none(given)
            if column is None:
                self.omitted[name] = str(given.dtype)
            else:
                kept[name] = column
        mixed = len({type(name) for name in kept}) > 1  # JAX sorts a dict's keys
        return {str(name): column for name, column in kept.items()} if mixed else kept

    def rebuilt(self, arrays: Sequence[Any]) -> Any:
        """Return the user's structure around `arrays`."""
        leaves = list(self.leaves)
        for place, array in zip(self.places, arrays):
            leaves[place] = array
        return self.treedef.unflatten(leaves)

    def refuse_sparse(self) -> None:
        """Raise if the data holds a SciPy sparse matrix, which JAX cannot multiply."""
        if any(map(sparse.issparse, self.leaves)):
            raise TypeError(
                "data holds a scipy.sparse matrix, which JAX cannot trace. Convert it with "
                "jax.experimental.sparse.BCOO.from_scipy_sparse, or pass it to mlmap.regress, "
                "with a mlmap.Family of your own if need be."
            )

    def explain_missing(self, error: KeyError) -> Exception:
        """Return a clear error for a column that a function asked for and did not get."""
        name = error.args[0] if error.args else None
        if isinstance(name, str | int) and name in self.omitted:
            return TypeError(
                f"data[{name!r}] holds {self.omitted[name]} values, but a likelihood can read only "
                "numbers. Pass integer codes instead, e.g. pandas.factorize(column)[0]."
            )
        return ValueError(
            f"The function asked for {name!r}, which is in neither init nor data. "
            f"data has {listing(self.names) or 'no arrays'}."
        )


def _numbers_or_none(column: Any) -> Any:
    dtype: Any = getattr(column, "dtype", None)
    if isinstance(dtype, pd.StringDtype | pd.CategoricalDtype) or (
        isinstance(column, nw.Series) and not (dtype.is_numeric() or dtype == nw.Boolean)
    ):
        return None
    if dtype == np.dtype(object) and pd.api.types.infer_dtype(column) == "string":
        return None
    try:
        array = as_column(column)
    except TypeError:  # cells that are lists or other objects
        return None
    return array if is_numeric(array) else None


def _is_whole(node: Any) -> bool:
    """Whether a list is an array written out, rather than a container of arrays."""
    if not isinstance(node, list | range) or not len(node):
        return False
    first = node[0]
    return first is None or isinstance(first, numbers.Number | np.bool_ | str) or _is_whole(first)


def _as_leaf(leaf: Any) -> Any:
    if is_resident(leaf) or isinstance(leaf, str | int):  # a count or a flag may steer the function
        return leaf
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    if isinstance(leaf, float | list | range) or hasattr(leaf, "__array__"):
        return as_column(leaf)
    return leaf


def wide_dtype(array: Any) -> Any:
    """Return the 64-bit type that `array` is computed in, unless it holds truth values."""
    return np.dtype({"b": bool, "f": np.float64}.get(array.dtype.kind, np.int64))
