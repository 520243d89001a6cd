"""What the models share: settings, a verdict, checks on input, and saving."""

import copy
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import sparse

from mlmap.errors import FitError, listing, whole
from mlmap.inference import archive
from mlmap.objective.base import Array
from mlmap.objective.data import as_column, columns_of, is_frame, is_numeric
from mlmap.solvers.progress import Progress


class NeedsCode(ValueError):
    """A saved model is whole, but cannot be opened without the user's own function."""


def learnt(name: str, doc: str) -> Any:
    """Return a read-only property for something that fitting finds."""
    return property(lambda self: copy.deepcopy(self._fitted()[name]), doc=doc)


class Model:
    """Settings, until ``fit`` adds what it found. That is plain data, and is what is saved."""

    _settings: ClassVar[tuple[str, ...]] = ()  # attributes that the constructor takes by name

    def __init__(self, seed: int, progress: bool | None) -> None:
        self.seed, self.progress = whole("seed", seed, 0), progress
        Progress(progress)  # checks it
        self._found: dict[str, Any] | None = None

    params = learnt("params", "The estimates, as NumPy values.")
    status = learnt("status", "The verdict, in the words of `Fit.status`.")
    message = learnt("message", "The verdict in full.")
    log_likelihood = learnt("log_likelihood", "The log-likelihood of the training data.")

    @property
    def converged(self) -> bool:
        """Whether the estimate is a maximum."""
        return bool(self.status == "converged")

    def _fitted(self) -> dict[str, Any]:
        if self._found is None:
            raise ValueError(f"This {type(self).__name__} is not fitted yet. Call .fit first.")
        return self._found

    def _failure(self, status: str, message: str, **found: Any) -> FitError:
        """Return the error for a search that failed, with a copy of the model at its last point."""
        last = copy.copy(self)
        last._found = {"status": status, "message": message, **found}
        return FitError(message, last)

    def _like_training(self, X: Any, argument: str = "X", missing: bool = False) -> Array:
        """Return new rows, checked against the columns that the model was fitted to."""
        found = self._fitted()
        if found["columns"] is not None and (names := column_names(X)) is not None:
            if absent := [name for name in found["columns"] if name not in names]:
                raise ValueError(f"{argument} lacks the fitted columns {listing(absent)}.")
            columns = dict(zip(names, columns_of(X).values()))
            X = pd.DataFrame({name: as_column(columns[name]) for name in found["columns"]})
        rows = as_matrix(X, argument)
        if rows.shape[1] != found["width"]:
            raise ValueError(
                f"{argument} has shape {np.shape(X)}, expected rows of {found['width']} columns."
            )
        require_finite(rows, argument, missing)
        return rows

    def save(self, path: archive.PathLike) -> None:
        """Write the model to a file that `mlmap.load` opens: data only, and no training rows."""
        archive.write(path, {"kind": type(self).__name__, **self._state()})

    def _state(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in (*self._settings, "seed")}
        return {"settings": settings, "found": self._fitted()}

    @classmethod
    def _restored(cls, state: dict[str, Any], **_: Any) -> Self:
        model = cls(**state["settings"])
        model._found = dict(state["found"])
        return model

    def __repr__(self) -> str:
        found = self._found
        verdict = "not fitted" if found is None else found.get("message", "fitted")
        return f"<mlmap.models.{type(self).__name__}: {verdict}>"


def column_names(X: Any) -> list[str] | None:
    """Return the names of a frame's columns, or None for an array."""
    return [str(name) for name in columns_of(X)] if is_frame(X) else None


def as_matrix(X: Any, argument: str = "X") -> Array:
    """Return rows as a float64 matrix, which may be the user's own. A vector is one column."""
    if sparse.issparse(X):
        X = X.toarray()
    elif is_frame(X):
        columns = {name: as_column(column) for name, column in columns_of(X, argument).items()}
        if wrong := [name for name, column in columns.items() if not is_numeric(column)]:
            raise TypeError(f"{argument} must hold numbers, but {listing(wrong)} does not.")
        X = np.array(list(columns.values()), float).T
    rows = as_column(X)
    if not is_numeric(rows):
        raise TypeError(f"{argument} must be an array or a data frame of real numbers.")
    if rows.ndim not in (1, 2) or not rows.size:
        raise ValueError(f"{argument} has shape {rows.shape}, expected some rows and columns.")
    return np.asarray(rows, float).reshape(len(rows), -1)


def require_cells(valid: Array, rows: Array, argument: str, expected: str) -> None:
    """Raise an error that names the first cell of `rows` that is not `valid`."""
    if not valid.all():
        row, column = np.argwhere(~valid)[0]
        raise ValueError(
            f"{argument} has {rows[row, column]:g} in row {row}, column {column}, "
            f"but each value must be {expected}."
        )


def require_finite(rows: Array, argument: str, missing: bool = False) -> None:
    """Raise unless each cell is finite or, if `missing` cells are allowed, NaN."""
    if missing:
        require_cells(~np.isinf(rows), rows, argument, "finite, or NaN if it is missing")
    else:
        require_cells(np.isfinite(rows), rows, argument, "finite and not missing")
