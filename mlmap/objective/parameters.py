"""The map between the solver's flat, free vector and the user's pytree of natural values."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, keystr
from scipy import sparse

from mlmap.errors import listing
from mlmap.objective.base import Array
from mlmap.objective.compiling import Recent
from mlmap.objective.leaves import Leaf, make_leaf

_MOST_KEPT = 1000  # natural values: a kept trace holds over 100 bytes for each
_traced = Recent()


class Shape:
    """The pytree that a flat vector of natural values fills, leaf by leaf."""

    def __init__(self, treedef: Any, order: Sequence[int], shapes: Sequence[Any]) -> None:
        self.treedef, self.order, self.shapes = treedef, list(order), list(shapes)

    def as_data(self) -> dict[str, Any]:
        """Return the shape in built-in containers. Any other node becomes a dict."""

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
    def from_data(cls, data: dict[str, Any]) -> Shape:
        places, treedef = jax.tree.flatten(data["tree"])
        return cls(treedef, np.argsort(places).tolist(), data["shapes"])

    def under(self, key: str) -> Shape:
        """Return the shape of a dict that holds this pytree alone."""
        tree = {key: self.assemble(range(len(self.shapes)))}
        return Shape(jax.tree.structure(tree), self.order, self.shapes)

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
    def of(cls, init: Any, argument: str = "init", root: str = "params") -> Layout:
        """Read a pytree of numbers, arrays and markers. `root` names one that has no keys."""
        treedef: Any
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

    def _naturals(self, x: Any) -> list[Any]:
        return [leaf.natural(free) for leaf, free in self._parts(x)]

    def flat(self, x: Any) -> Any:
        """Return the natural values as one flat vector. JAX can trace this."""
        return jnp.concatenate([values.ravel() for values in self._naturals(x)])

    def natural(self, x: Any) -> Any:
        """Return the pytree of natural values. JAX can trace this."""
        return self.shape.assemble(self._naturals(x))

    def traced_once(self) -> Callable[[Any], Any]:
        """Return the `natural` of an ``init``, in a form that equal leaves need not trace again."""
        if self.natural_slices[-1].stop > _MOST_KEPT:
            return self.natural
        traced = _traced.get(self._leaves_key(), lambda: jax.jit(self._naturals, inline=True))
        return lambda x: self.shape.assemble(traced(x))

    def _leaves_key(self) -> Hashable:
        kinds = [(leaf.shape, getattr(leaf, "constraint", None)) for leaf in self.leaves]
        arrays = (self.bounds, self.held, self.values(self.start)[self.held])
        return *kinds, *(array.tobytes() for array in arrays)

    @property
    def key(self) -> Hashable:
        """Equal for two layouts of an ``init`` only if `natural` is the same function."""
        return self.shape.treedef, *self.shape.order, self._leaves_key()

    def values(self, x: Array) -> Array:
        """Return the natural values as one flat vector, or one for each line of `x`."""
        pairs = zip(self.leaves, self.free_slices)
        with np.errstate(all="ignore"):
            return np.concatenate([leaf.values(x[..., part]) for leaf, part in pairs], -1)

    def push(self, x: Array, directions: Array) -> Array:
        """Return how the flat natural values move along each column of `directions`."""
        if not directions.shape[-1]:
            return np.zeros((self.natural_slices[-1].stop, 0))
        pairs = zip(self.leaves, self.free_slices)
        with np.errstate(all="ignore"):
            moves = [leaf.push(x[..., part], directions[..., part, :]) for leaf, part in pairs]
        return np.concatenate(moves, -2)

    @cached_property
    def lines(self) -> tuple[Any, Array]:
        """``A, b`` with ``to_line`` of the natural values ``A @ x + b``; b is NaN where not."""
        matrices, origins = zip(*(leaf.lines() for leaf in self.leaves))
        matrix = matrices[0] if len(matrices) == 1 else sparse.block_diag(matrices)
        return sparse.csr_array(matrix), np.concatenate(origins)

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
    return [slice(a, b) for a, b in pairwise([0, *accumulate(sizes)])]
