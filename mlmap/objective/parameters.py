"""The map between the solver's flat, free vector and the user's pytree of natural values."""

import math
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, keystr
from scipy import sparse

from mlmap.errors import listing
from mlmap.objective.base import Array
from mlmap.objective.constraints import REAL, Constraint, Interval, Marker, from_line
from mlmap.objective.graph import compiled


class Leaf(ABC):
    """One array of parameters. Its natural values are counted in flattened order."""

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

    @abstractmethod
    def held(self) -> Array:
        """Return which natural values are not estimated."""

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
        self.low, self.high = (np.broadcast_to(b, self.shape) for b in constraint.bounds(()))
        self._limits = (self.low.ravel()[self.owners], self.high.ravel()[self.owners])
        self.constrained = constraint is not REAL
        self.start = constraint.free(value).ravel()[self.owners]

    def natural(self, free: Any) -> Any:
        values = from_line(free, *self._limits, jnp) if self.constrained else free
        if len(self.owners) < len(self.initial):
            values = jnp.asarray(self.initial.copy()).at[self.owners].set(values)
        return values.reshape(self.shape)

    def values(self, free: Array) -> Array:
        values = self.initial.copy()
        values[self.owners] = from_line(free, *self._limits) if self.constrained else free
        return values

    def push(self, free: Array, directions: Array) -> Array:
        if self.constrained:
            low, high = self._limits
            has_low, has_high = np.isfinite(low), np.isfinite(high)
            both = (high - low) / (2 + 2 * np.cosh(free))
            one = np.exp(np.where(has_low, free, -free * has_high))
            directions = np.where(has_low & has_high, both, one)[:, None] * directions
        moves = np.zeros((len(self.initial), directions.shape[1]))
        moves[self.owners] = directions
        return moves

    def held(self) -> Array:
        held = np.ones(len(self.initial), bool)
        held[self.owners] = False
        return held

    def lines(self) -> tuple[Any, Array]:
        places = (self.owners, np.arange(len(self.owners)))
        shape = (len(self.initial), len(self.owners))
        return sparse.csr_array((np.ones(shape[1]), places), shape), np.zeros(shape[0])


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
        return self.constraint.natural(free.reshape(self.cells, -1), self.cell).reshape(self.shape)

    def _linearised(self, free: Array) -> tuple[Array, Array]:
        constraint, cell = self.constraint, self.cell

        def one(t: Any) -> Any:
            return constraint.natural(t, cell).ravel()

        function = compiled((constraint, cell), jax.vmap(lambda t: (one(t), jax.jacfwd(one)(t))))
        values, jacobians = function(free.reshape(self.cells, -1).copy())
        return np.array(values), np.asarray(jacobians)

    def values(self, free: Array) -> Array:
        return self._linearised(free)[0].ravel()

    def push(self, free: Array, directions: Array) -> Array:
        width = directions.shape[1]
        by_cell = directions.reshape(self.cells, len(free) // self.cells, width)
        return (self._linearised(free)[1] @ by_cell).reshape(math.prod(self.shape), width)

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
        return self.origin + self.basis @ free

    def push(self, free: Array, directions: Array) -> Array:
        return self.basis @ directions

    def held(self) -> Array:
        return np.isin(np.arange(len(self.origin)), self.owners, invert=True)

    def lines(self) -> tuple[Any, Array]:
        return sparse.csr_array(self.basis), self.origin

    def names(self) -> list[str]:
        return self.labels


class Shape:
    """The pytree that a flat vector of natural values fills, leaf by leaf."""

    def __init__(self, treedef: Any, order: Sequence[int], shapes: Sequence[Any]) -> None:
        self.treedef, self.order, self.shapes = treedef, list(order), list(shapes)

    def as_data(self) -> dict[str, Any]:
        """Return the shape in built-in containers. Any other node becomes a dict of its children."""

        def plain(node: Any) -> Any:
            if node is None or isinstance(node, int):
                return node
            children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
            if isinstance(node, list | tuple):
                items = [plain(child) for _, child in children]
                return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
            keys = node if isinstance(node, dict) else {_name(p): child for p, child in children}
            return {key: plain(child) for key, child in keys.items()}

        return {"tree": plain(self.assemble(range(len(self.shapes)))), "shapes": self.shapes}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Shape":
        places, treedef = jax.tree.flatten(data["tree"])
        return cls(treedef, np.argsort(places).tolist(), data["shapes"])

    def assemble(self, leaves: Sequence[Any]) -> Any:
        """Return the pytree of these leaves, which come in the order that the user wrote them."""
        return self.treedef.unflatten([leaf for _, leaf in sorted(zip(self.order, leaves))])

    def unflatten(self, flat: Any) -> Any:
        """Return the pytree of the values along the last axis of `flat`."""
        parts = _slices([math.prod(shape) for shape in self.shapes])
        lead = flat.shape[:-1]
        return self.assemble(
            [flat[..., part].reshape(lead + shape)[()] for part, shape in zip(parts, self.shapes)]
        )


class Layout:
    """All the leaves of a model, laid end to end."""

    def __init__(self, leaves: Sequence[Leaf], treedef: Any, order: Sequence[int]) -> None:
        self.leaves = list(leaves)
        self.shape = Shape(treedef, order, [leaf.shape for leaf in leaves])
        self.free_slices = _slices([len(leaf.start) for leaf in leaves])
        self.natural_slices = _slices([math.prod(leaf.shape) for leaf in leaves])
        self.start = np.concatenate([leaf.start for leaf in leaves])
        self.size = len(self.start)

    @classmethod
    def of(cls, init: Any, argument: str = "init", root: str = "params") -> "Layout":
        """Read a pytree of numbers, arrays and markers. `root` names one that has no keys."""
        flat, treedef = jax.tree.flatten_with_path(init)
        if not flat:
            raise ValueError(f"{argument} holds no parameters. Pass e.g. {{'mean': 0.0}}.")
        numbers = treedef.unflatten(range(len(flat)))
        order = jax.tree.leaves(_in_written_order(numbers, init))
        leaves = [
            make_leaf(_name(flat[i][0], root), flat[i][1], argument + keystr(flat[i][0]))
            for i in order
        ]
        return cls(leaves, treedef, order)

    def _parts(self, x: Any) -> Iterator[tuple[Leaf, Any]]:
        return ((leaf, x[part]) for leaf, part in zip(self.leaves, self.free_slices))

    def flat(self, x: Any) -> Any:
        """Return the natural values as one flat vector. JAX can trace this."""
        return jnp.concatenate([leaf.natural(free).ravel() for leaf, free in self._parts(x)])

    def natural(self, x: Any) -> Any:
        """Return the pytree of natural values. JAX can trace this."""
        return self.shape.assemble([leaf.natural(free) for leaf, free in self._parts(x)])

    def values(self, x: Array) -> Array:
        """Return the natural values as one flat vector."""
        with np.errstate(all="ignore"):
            return np.concatenate([leaf.values(free) for leaf, free in self._parts(x)])

    def push(self, x: Array, directions: Array) -> Array:
        """Return how the flat natural values move along each column of `directions`."""
        pairs = zip(self.leaves, self.free_slices)
        with np.errstate(all="ignore"):
            return np.concatenate([leaf.push(x[part], directions[part]) for leaf, part in pairs])

    @cached_property
    def lines(self) -> tuple[Any, Array]:
        """``A, b`` such that ``to_line`` of the natural values is ``A @ x + b``; b is NaN if not."""
        matrices, origins = zip(*(leaf.lines() for leaf in self.leaves))
        return sparse.csr_array(sparse.block_diag(matrices)), np.concatenate(origins)

    @cached_property
    def names(self) -> list[str]:
        names = [name for leaf in self.leaves for name in leaf.names()]
        if len(set(names)) < len(names):
            repeated = [name for name, count in Counter(names).items() if count > 1]
            raise ValueError(f"Two parameters are both called {listing(repeated)}. Rename one.")
        return names

    def groups(self) -> dict[str, list[int]]:
        """Return the places of the natural values under each leaf and each node above it."""
        groups: dict[str, list[int]] = {}
        for leaf, part in zip(self.leaves, self.natural_slices):
            ends = [i for i, letter in enumerate(leaf.name) if letter in ".["]
            for end in [*ends, len(leaf.name)]:
                groups.setdefault(leaf.name[:end], []).extend(range(part.start, part.stop))
        return groups

    @cached_property
    def held(self) -> Array:
        return np.concatenate([leaf.held() for leaf in self.leaves])

    @cached_property
    def owners(self) -> Array:
        pairs = zip(self.leaves, self.natural_slices)
        return np.concatenate([leaf.owners + part.start for leaf, part in pairs])

    @cached_property
    def constrained(self) -> Array:
        """Whether each free value belongs to a constrained leaf."""
        return np.concatenate([np.full(len(leaf.start), leaf.constrained) for leaf in self.leaves])

    @cached_property
    def bounds(self) -> Array:
        """The lower and the upper limit of each natural value, as two rows."""
        bounds = np.empty((2, self.natural_slices[-1].stop))
        for leaf, part in zip(self.leaves, self.natural_slices):
            for row, limit in zip(bounds, (leaf.low, leaf.high)):
                row[part].reshape(leaf.shape)[...] = limit
        return bounds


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


def _in_written_order(numbers: Any, init: Any) -> Any:
    """Return `numbers` with each dict ordered as its twin in `init`, which JAX would sort."""

    def is_dict(node: Any) -> bool:
        return type(node) is dict

    def reorder(node: Any, twin: Any) -> Any:
        if not is_dict(node):
            return node
        return OrderedDict((key, _in_written_order(node[key], twin[key])) for key in twin)

    return jax.tree.map(reorder, numbers, init, is_leaf=is_dict)


def _name(path: Sequence[Any], root: str = "params") -> str:
    name = ""
    for key in path:
        if isinstance(key, DictKey | GetAttrKey):
            name += f".{key.key if isinstance(key, DictKey) else key.name}"
        else:
            name += keystr((key,))
    return name[1:] if name.startswith(".") else root + name


def _slices(sizes: Sequence[int]) -> list[slice]:
    edges = np.cumsum([0, *sizes]).tolist()
    return [slice(a, b) for a, b in zip(edges, edges[1:])]
