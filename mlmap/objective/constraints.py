"""Markers that constrain a leaf of ``init``, and the maps from free values onto each range."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective.base import Array


class Constraint(ABC):
    """A smooth one-to-one map from free values onto a cell of natural ones.

    A cell is a number, a vector or a matrix: the last `cell_ndim` axes of a leaf.
    """

    cell_ndim: ClassVar[int] = 0
    needs: ClassVar[str]

    @abstractmethod
    def natural(self, free: Any, cell: tuple[int, ...]) -> Any:
        """Map free values, along the last axis, to natural ones. JAX can trace this."""

    @abstractmethod
    def free(self, value: Array) -> Array:
        """Invert `natural`. The result is not finite where `value` breaks the constraint."""

    def owners(self, cell: tuple[int, ...]) -> Array:
        """Return, for each free value, the place in the flattened cell that it stands for."""
        return np.arange(int(np.prod(cell)))

    def bounds(self, cell: tuple[int, ...]) -> tuple[Any, Any]:
        """Return the range of each natural value."""
        return -np.inf, np.inf


@dataclass(frozen=True)
class Interval(Constraint):
    """Each value lies strictly between two limits, either of which may be infinite."""

    low: Any = -np.inf
    high: Any = np.inf
    needs: ClassVar[str] = "a finite value strictly inside its range"

    def natural(self, free: Any, cell: tuple[int, ...]) -> Any:
        return from_line(free, self.low, self.high, jnp)

    def free(self, value: Array) -> Array:
        return to_line(value, self.low, self.high)

    def bounds(self, cell: tuple[int, ...]) -> tuple[Any, Any]:
        return self.low, self.high


@dataclass(frozen=True)
class Simplex(Constraint):
    """Positive values that sum to one, as log-odds against the last."""

    cell_ndim: ClassVar[int] = 1
    needs: ClassVar[str] = "values above 0 that sum to 1 along the last axis"

    def natural(self, free: Any, cell: tuple[int, ...]) -> Any:
        return jax.nn.softmax(jnp.concatenate([free, jnp.zeros((*free.shape[:-1], 1))], -1))

    def free(self, value: Array) -> Array:
        valid = abs(value.sum(-1, keepdims=True) - 1) < 1e-6
        return np.where(valid, np.log(value[..., :-1]) - np.log(value[..., -1:]), np.nan)

    def owners(self, cell: tuple[int, ...]) -> Array:
        return np.arange(cell[0] - 1)

    def bounds(self, cell: tuple[int, ...]) -> tuple[Any, Any]:
        return 0.0, 1.0


@dataclass(frozen=True)
class Ordered(Constraint):
    """Increasing values, as the first and the logs of the gaps."""

    cell_ndim: ClassVar[int] = 1
    needs: ClassVar[str] = "strictly increasing values along the last axis"

    def natural(self, free: Any, cell: tuple[int, ...]) -> Any:
        steps = jnp.concatenate([free[..., :1], jnp.exp(free[..., 1:])], -1)
        return jnp.cumsum(steps, -1)

    def free(self, value: Array) -> Array:
        return np.concatenate([value[..., :1], np.log(np.diff(value))], -1)


@dataclass(frozen=True)
class Covariance(Constraint):
    """A positive definite matrix, as its Cholesky factor with the log of the diagonal."""

    cell_ndim: ClassVar[int] = 2
    needs: ClassVar[str] = "a symmetric, positive definite matrix"

    def natural(self, free: Any, cell: tuple[int, ...]) -> Any:
        rows, columns = np.tril_indices(cell[0])
        on_diagonal = rows == columns
        entries = jnp.where(on_diagonal, jnp.exp(jnp.where(on_diagonal, free, 0.0)), free)
        factor = jnp.zeros((*free.shape[:-1], *cell)).at[..., rows, columns].set(entries)
        return factor @ jnp.swapaxes(factor, -1, -2)

    def free(self, value: Array) -> Array:
        try:
            factor = np.linalg.cholesky(value)
        except np.linalg.LinAlgError:
            return np.array(np.nan)
        spread = np.sqrt(np.diagonal(value, axis1=-2, axis2=-1))
        skew = (value - np.swapaxes(value, -1, -2)) / spread[..., None] / spread[..., None, :]
        rows, columns = np.tril_indices(value.shape[-1])
        entries = factor[..., rows, columns]
        free = np.where(rows == columns, np.log(abs(entries)), entries)
        return free if abs(skew).max() < 1e-6 else np.array(np.nan)

    def owners(self, cell: tuple[int, ...]) -> Array:
        return np.ravel_multi_index(np.tril_indices(cell[0]), cell)

    def bounds(self, cell: tuple[int, ...]) -> tuple[Any, Any]:
        return np.where(np.eye(cell[0]), 0.0, -np.inf), np.inf


def to_line(value: Any, low: Any, high: Any) -> Array:
    """Map values between `low` and `high` onto the real line, increasingly."""
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    with np.errstate(all="ignore"):
        above = np.where(has_low, np.log(value - low), 0.0)
        below = np.where(has_high, np.log(high - value), 0.0)
    return np.where(has_low | has_high, above - below, value)


def from_line(free: Any, low: Any, high: Any, xp: Any = np) -> Any:
    """Invert `to_line`, in NumPy or in JAX."""
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    low, high = np.where(has_low, low, 0.0), np.where(has_high, high, 0.0)

    def between(t: Any) -> Any:
        # Measured from the nearer limit, so that a value close to either keeps its digits.
        odds = xp.exp(xp.where(t > 0, -t, t))
        gap = (high - low) * odds / (1 + odds)
        return xp.where(t > 0, high - gap, low + gap)

    result = free
    for kind, function in (
        (has_low & has_high, between),
        (has_low & ~has_high, lambda t: low + xp.exp(t)),
        (~has_low & has_high, lambda t: high - xp.exp(-t)),
    ):
        if kind.all():
            return function(free)
        if kind.any():
            result = xp.where(kind, function(xp.where(kind, free, 0.0)), result)
    return result


REAL = Interval()


@dataclass(frozen=True, eq=False)
class Marker:
    """A starting value with its constraint, and which of its entries are held."""

    value: Any
    constraint: Constraint = REAL
    held: Any = False
    label: str = "a parameter"


def _mark(value: Any, constraint: Constraint, label: str) -> Marker:
    if isinstance(value, Marker):
        if value.constraint is not REAL:
            raise TypeError(f"{label} cannot wrap {value.label}: a value takes one constraint.")
        return Marker(value.value, constraint, value.held, label)
    return Marker(value, constraint, False, label)


def positive(value: Any) -> Marker:
    """Mark a starting value whose entries must stay above zero.

    Parameters
    ----------
    value : array_like
        Where to start.

    Examples
    --------
    >>> import jax.numpy as jnp, mlmap
    >>> fit = mlmap.fit(lambda s: 2 * jnp.log(s) - s, mlmap.positive(1.0))
    >>> round(float(fit.params), 6)
    2.0
    """
    return _mark(value, Interval(0.0, np.inf), "mlmap.positive")


def interval(value: Any, low: Any, high: Any) -> Marker:
    """Mark a starting value whose entries must stay strictly between two limits.

    Parameters
    ----------
    value : array_like
        Where to start.
    low, high : array_like or None
        The limits, for all entries or for each. None or an infinity leaves that side open.

    Examples
    --------
    >>> import jax.numpy as jnp, mlmap
    >>> fit = mlmap.fit(lambda p: 3 * jnp.log(p) + jnp.log1p(-p), mlmap.interval(0.5, 0, 1))
    >>> round(float(fit.params), 6)
    0.75
    """
    low = np.array(-np.inf if low is None else low, dtype=float)
    high = np.array(np.inf if high is None else high, dtype=float)
    if not np.all(low < high):
        raise ValueError(f"mlmap.interval needs low below high, but got {low} and {high}.")
    return _mark(value, Interval(low, high), "mlmap.interval")


def simplex(value: Any) -> Marker:
    """Mark probabilities: above zero, and summing to one along the last axis.

    Parameters
    ----------
    value : array_like
        Where to start. Each row of a matrix is its own simplex.

    Examples
    --------
    >>> import jax.numpy as jnp, mlmap
    >>> fit = mlmap.fit(lambda p, n: n * jnp.log(p), mlmap.simplex([0.2, 0.3, 0.5]), [1, 1, 2])
    >>> fit.params.round(6)
    array([0.25, 0.25, 0.5 ])
    """
    return _mark(value, Simplex(), "mlmap.simplex")


def ordered(value: Any) -> Marker:
    """Mark values that must increase strictly along the last axis.

    Parameters
    ----------
    value : array_like
        Where to start.

    Examples
    --------
    >>> import mlmap
    >>> fit = mlmap.fit(lambda v, y: -((v - y) ** 2), mlmap.ordered([0.0, 1.0]), [2.0, 5.0])
    >>> fit.params.round(6)
    array([2., 5.])
    """
    return _mark(value, Ordered(), "mlmap.ordered")


def covariance(value: Any) -> Marker:
    """Mark a symmetric, positive definite matrix, or a stack of them.

    Parameters
    ----------
    value : array_like
        Where to start; the last two axes are the matrix.

    Examples
    --------
    >>> import numpy as np, mlmap
    >>> from jax.scipy.stats import multivariate_normal
    >>> rows = np.array([[1.0, 1.0], [-1.0, 0.0], [0.0, -1.0]])
    >>> fit = mlmap.fit(
    ...     lambda cov, y: multivariate_normal.logpdf(y, np.zeros(2), cov),
    ...     mlmap.covariance(np.eye(2)),
    ...     rows,
    ... )
    >>> np.allclose(fit.params, rows.T @ rows / 3)
    True
    """
    return _mark(value, Covariance(), "mlmap.covariance")


def fixed(value: Any, where: Any = True) -> Marker:
    """Mark a value, or some of its entries, as held rather than estimated.

    Parameters
    ----------
    value : array_like or marker
        The value. It may carry a constraint, which then applies to the entries left free.
    where : array_like of bool, default True
        The entries to hold.

    Examples
    --------
    >>> import mlmap
    >>> start = mlmap.fixed([0.0, 0.0], where=[True, False])
    >>> mlmap.fit(lambda v, y: -((v - y) ** 2), start, [2.0, 5.0]).params.round(6)
    array([0., 5.])
    """
    held = np.array(True if where is None else where)
    if held.dtype != bool:
        raise TypeError("where= of mlmap.fixed takes True or False for each entry, not positions.")
    marker = value if isinstance(value, Marker) else Marker(value, label="mlmap.fixed")
    return Marker(marker.value, marker.constraint, held | marker.held, marker.label)
