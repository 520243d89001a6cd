"""One array of parameters: how its free values map to natural ones."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.constraints import REAL, Constraint, Interval, Marker, from_line


class Leaf(ABC):
    """One array of parameters. Its natural values are counted in flattened order.

    `values` and `push` also take a first axis of members.
    """

    name: str
    shape: tuple[int, ...]
    start: Array  # the free values to start from
    owners: Array  # for each free value, the natural one that it stands for
    low: Any = -np.inf
    high: Any = np.inf
    constrained: bool = False

    @abstractmethod
    def natural(self, free: Any) -> Any:
        """Return the natural array. JAX can trace this."""

    @abstractmethod
    def values(self, free: Array) -> Array:
        """Return the flattened natural values, in NumPy."""

    @abstractmethod
    def push(self, free: Array, directions: Array) -> Array:
        """Return how the natural values move along each column of `directions`."""

    def held(self) -> Array:
        """Return which natural values are not estimated."""
        held = np.ones(math.prod(self.shape), bool)
        held[self.owners] = False
        return held

    def lines(self) -> tuple[Any, Array]:
        """Return ``A, b`` such that ``to_line`` of the natural values is ``A @ free + b``."""
        size = math.prod(self.shape)
        return sparse.csr_array((size, len(self.start))), np.full(size, np.nan)

    def names(self) -> list[str]:
        if not self.shape:
            return [self.name]
        return [f"{self.name}[{','.join(map(str, i))}]" for i in np.ndindex(self.shape)]


class EntryLeaf(Leaf):
    """An array whose entries are each free, bounded or held, on their own."""

    def __init__(self, name: str, value: Array, held: Array, constraint: Interval) -> None:
        self.name, self.shape, self.initial = name, value.shape, value.ravel()
        self.owners = np.flatnonzero(~held)
        self.low, self.high = (np.full(self.shape, b) for b in constraint.bounds(()))
        self._limits = (self.low.ravel()[self.owners], self.high.ravel()[self.owners])
        self.constrained = constraint is not REAL
        self.start = constraint.free(value).ravel()[self.owners]

    def natural(self, free: Any) -> Any:
        values = from_line(free, *self._limits, jnp) if self.constrained else free
        if len(self.owners) < len(self.initial):
            values = jnp.asarray(self.initial.copy()).at[self.owners].set(values)
        return values.reshape(self.shape)

    def values(self, free: Array) -> Array:
        values = np.empty(free.shape[:-1] + self.initial.shape)
        values[:] = self.initial
        values[..., self.owners] = from_line(free, *self._limits) if self.constrained else free
        return values

    def push(self, free: Array, directions: Array) -> Array:
        if self.constrained:
            low, high = self._limits
            has_low, has_high = np.isfinite(low), np.isfinite(high)
            both = (high - low) / (2 + 2 * np.cosh(free))
            one = np.exp(np.where(has_low, free, -free * has_high))
            directions = np.where(has_low & has_high, both, one)[..., None] * directions
        moves = np.zeros((*free.shape[:-1], len(self.initial), directions.shape[-1]))
        moves[..., self.owners, :] = directions
        return moves

    def lines(self) -> tuple[Any, Array]:
        places = (self.owners, np.arange(len(self.owners)))
        shape = (len(self.initial), len(self.owners))
        return sparse.csr_array((np.ones(shape[1]), places), shape), np.zeros(shape[0])


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)  # traced once, not at every fit
def _natural(constraint: Constraint, cell: Any, shape: Any, free: Any) -> Any:
    cells = math.prod(shape) // math.prod(cell)
    return constraint.natural(free.reshape(cells, -1), cell).reshape(shape)


def linearised(constraint: Constraint, cell: tuple[int, ...], free: Array) -> tuple[Array, Array]:
    """Return the flattened natural values of each line of `free`, and their Jacobians."""

    def one(t: Any) -> Any:
        return constraint.natural(t, cell).ravel()

    function = compiled((constraint, cell), jax.vmap(lambda t: (one(t), jax.jacfwd(one)(t))))
    values, jacobians = function(free)
    return np.array(values), np.asarray(jacobians)


class CellLeaf(Leaf):
    """An array whose last axes are constrained together: a simplex, an order or a covariance."""

    constrained = True

    def __init__(self, name: str, value: Array, constraint: Constraint) -> None:
        self.name, self.shape, self.constraint = name, value.shape, constraint
        self.cell = value.shape[-constraint.cell_ndim :]
        self.low, self.high = constraint.bounds(self.cell)
        self.start = constraint.free(value).ravel()
        firsts = np.arange(0, value.size, math.prod(self.cell))
        self.owners = (firsts[:, None] + constraint.owners(self.cell)).ravel()
        self.cells = len(firsts)

    def natural(self, free: Any) -> Any:
        return _natural(self.constraint, self.cell, self.shape, free)

    def _linearised(self, free: Array) -> tuple[Array, Array]:
        count = self.cells * math.prod(free.shape[:-1])
        padded = self.cells << (count // self.cells - 1).bit_length()  # so that few sizes compile
        cells = np.resize(free, (padded, len(self.start) // self.cells))
        values, jacobians = linearised(self.constraint, self.cell, cells)
        return values[:count], jacobians[:count]

    def values(self, free: Array) -> Array:
        return self._linearised(free)[0].reshape(*free.shape[:-1], -1)

    def push(self, free: Array, directions: Array) -> Array:
        jacobians, width = self._linearised(free)[1], directions.shape[-1]
        by_cell = directions.reshape(len(jacobians), len(self.start) // self.cells, width)
        return (jacobians @ by_cell).reshape(*free.shape[:-1], math.prod(self.shape), width)

    def held(self) -> Array:
        return np.full(math.prod(self.shape), len(self.start) == 0)


class LinearLeaf(Leaf):
    """Named coefficients ``origin + basis @ free``, where the basis suits the solver."""

    def __init__(self, labels: list[str], basis: Any, origin: Array, owners: Array) -> None:
        self.name, self.shape, self.labels = "coef", origin.shape, labels
        self.basis, self.origin, self.owners = basis, origin, owners
        self.start = np.zeros(len(owners))

    def natural(self, free: Any) -> Any:
        if isinstance(self.basis, np.ndarray):
            return self.origin.copy() + self.basis.copy() @ free
        entries = self.basis.tocoo()
        return jnp.asarray(self.origin.copy()).at[entries.row].add(entries.data * free[entries.col])

    def values(self, free: Array) -> Array:
        return self.origin + (self.basis @ free.T).T

    def push(self, free: Array, directions: Array) -> Array:
        return self.basis @ directions

    def lines(self) -> tuple[Any, Array]:
        return sparse.csr_array(self.basis), self.origin

    def names(self) -> list[str]:
        return self.labels


def make_leaf(name: str, given: Any, where: str) -> Leaf:
    """Check one entry of ``init``, called `where` in messages, and return its leaf."""
    marker = given if isinstance(given, Marker) else Marker(given)
    value = np.asarray(marker.value)
    if value.dtype.kind not in "biuf":
        raise TypeError(f"{where} is {marker.value!r}, but a parameter must be real numbers.")
    value, constraint = value.astype(float), marker.constraint
    try:
        held = np.broadcast_to(marker.held, value.shape)
        if isinstance(constraint, Interval):
            for limit in constraint.bounds(()):
                np.broadcast_to(limit, value.shape)
    except ValueError:
        raise ValueError(
            f"{where} has shape {value.shape}, which its limits or where= do not match."
        ) from None
    with np.errstate(all="ignore"):
        leaf: Leaf | None = None
        if held.all():
            leaf = EntryLeaf(name, value, held, REAL)
        elif isinstance(constraint, Interval):
            leaf = EntryLeaf(name, value, held, constraint)
        elif held.any():
            raise ValueError(f"{where}: {marker.label} cannot be held in part. Hold all or none.")
        elif value.ndim >= constraint.cell_ndim:
            leaf = CellLeaf(name, value, constraint)
    if leaf is None or not np.isfinite(leaf.start).all() or np.isnan(value).any():
        needs = "a finite value" if constraint is REAL else constraint.needs
        needs = "a value above 0" if marker.label == "mlmap.positive" else needs
        shown = np.array2string(value, threshold=12)
        raise ValueError(f"{where} is {shown}, but {marker.label} needs {needs}. Start from one.")
    return leaf
