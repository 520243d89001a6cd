"""What a fit found, as plain data: all that is saved, and all that needs no rows."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mlmap.objective.base import Array
from mlmap.objective.devices import rows_of
from mlmap.objective.parameters import Shape


class Errors(NamedTuple):
    """A covariance ``root @ root.T`` of the natural values, and how to read it."""

    root: Array
    label: str
    dof: float = np.inf  # of the t distribution for tests and intervals


@dataclass
class Record:
    """The estimates, verdict and default errors of one fit, over flat natural values."""

    names: list[str]
    shape: Shape
    values: Array
    bounds: Array
    held: Array
    unknown: Array  # which values have no standard error
    loose: Array  # directions, as columns, along which there is no strict maximum
    null: Array  # those of them that the data say nothing about
    status: str
    message: str
    flagged: list[str]
    log_likelihood: float
    log_posterior: float
    has_prior: bool
    nobs: float | None
    n_params: int
    history: Array
    device: str = "cpu"
    prior_scale: float | None = None
    notes: list[str] = field(default_factory=list)
    rows: dict[str, Any] = field(default_factory=dict)  # see `row_key`
    errors: Errors | None = None  # None until computed, in a large fit
    log_evidence: float | None = None  # likewise

    @property
    def has_whole_ridge(self) -> bool:
        """Whether `null` and `n_params` are final. In a wide fit they wait for the errors."""
        return self.errors is not None or not self.null.size


def length(rows: Array) -> Array:
    """Return the norm of each row, without overflow or underflow."""
    lengths = np.sqrt(np.einsum("...i,...i->...", rows, rows))
    if not rows.size or 1e-140 < lengths.min() <= lengths.max() < 1e140:
        return lengths
    largest = abs(rows).max(-1)
    with np.errstate(invalid="ignore"):
        return largest * np.linalg.norm(
            rows / np.where(largest > 0, largest, 1.0)[..., None], axis=-1
        )


def inestimable(along_loose: Array, along_root: Array) -> Array:
    """Return which quantities owe most of their uncertainty to directions with no maximum."""
    if not along_loose.size:
        return np.zeros(along_loose.shape[:-1], bool)
    return length(along_loose) > length(along_root)


def row_key(columns: Iterable[Any], *selection: Any) -> dict[str, Any]:
    """Return checksums that tell whether two fits saw the same rows, and hold none of them.

    `selection` is whatever chose or weighted the rows. Of long columns, a spread of rows is read.
    """

    def checksum(array: Any, limit: int) -> int:
        array = np.atleast_1d(
            rows_of(array, slice(0, None, len(array) // limit + 1)) if np.ndim(array) else array
        )
        return zlib.crc32(np.ascontiguousarray(array, float).data)

    return {
        "columns": [
            checksum(column, 2**18 // (1 + math.prod(column.shape[1:]))) for column in columns
        ],
        "selection": [None if part is None else checksum(part, 2**20) for part in selection],
    }
