"""Compiled values and derivatives of a traced function on one block of rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective import kinks
from mlmap.objective.base import Array
from mlmap.objective.graph import Graph, compiled

# Directions are taken together until their intermediate values hold about this many cells.
_CELLS = 2**24


class Block(NamedTuple):
    """What a graph is evaluated on, besides the parameters."""

    constants: list[Any]
    arrays: list[Any]
    weights: Any
    widths: Any = None  # of rounded kinks


def log_densities(graph: Graph, x: Any, block: Block, rules: Any = None) -> Any:
    """Evaluate `graph` on a block. JAX can trace this."""
    if block.widths is not None:
        rules = {**(rules or {}), **kinks.rounding(kinks.kink_sites(graph, 1), block.widths)}
    return graph(block.constants, _arguments(graph, x, block), rules)[0]


def _arguments(graph: Graph, x: Any, block: Block) -> list[Any]:
    # Widened here, a block at a time, so that float32 data is never copied whole.
    pairs = zip(block.arrays, graph.arguments[1:])
    return [x, *(None if a is None else a.astype(graph.avals[i].dtype) for a, i in pairs)]


def loss(graph: Graph, x: Any, block: Block, rules: Any = None) -> Any:
    """Return minus the weighted sum of the log-densities. JAX can trace this."""
    values = log_densities(graph, x, block, rules)
    return -jnp.sum(jnp.where(block.weights > 0, values * block.weights, 0.0))


def _slope(graph: Graph, x: Any, block: Block) -> Any:
    value, gradient = jax.value_and_grad(loss, 1)(graph, x, block)
    return jnp.append(gradient, value)


def _curve(graph: Graph, x: Any, block: Block, directions: Any) -> Any:
    def along(direction: Any) -> Any:
        return jax.jvp(lambda x: _slope(graph, x, block), (x,), (direction,))

    slope, changes = jax.vmap(along, out_axes=(None, 0))(directions)
    return jnp.vstack([slope, changes])


def _scores(graph: Graph, x: Any, block: Block, directions: Any) -> Any:
    def along(direction: Any) -> Any:
        return jax.jvp(lambda x: log_densities(graph, x, block), (x,), (direction,))[1]

    return jax.vmap(along)(directions)


def _kink_sizes(graph: Graph, x: Any, block: Block) -> Any:
    sites = kinks.kink_sites(graph, 1)
    return kinks.argument_sizes(graph, sites, block.constants, _arguments(graph, x, block))


class Derivatives:
    """The compiled functions of one graph. Each returns NumPy values.

    A *slope* is the gradient with the value appended.
    """

    def __init__(self, graph: Graph, size: int) -> None:
        self.graph, self.size = graph, size
        self.width = int(np.clip(_CELLS // max(graph.largest, size), 1, min(size, 256) or 1))
        # Where second derivatives cost next to nothing, one compilation serves for both orders.
        self.cheap = self.width == size and graph.largest * size <= 2**17

    def _call(self, function: Callable[..., Any], x: Array, *args: Any) -> Array:
        graph = self.graph
        run = compiled((graph.key, function), lambda *args: function(graph, *args))
        return np.asarray(run(x.view(), *args))

    def _by_chunks(self, function: Any, x: Array, block: Block, directions: Array) -> list[Array]:
        count = directions.shape[1]
        width = 1 if count == 1 and not self.cheap else self.width
        padded = np.zeros((-(-max(count, 1) // width) * width, self.size))
        padded[:count] = directions.T
        return [self._call(function, x, block, c) for c in np.split(padded, len(padded) // width)]

    def values(self, x: Array, block: Block) -> Array:
        return self._call(log_densities, x, block)

    def slope(self, x: Array, block: Block) -> Array:
        return self._call(_slope, x, block)

    def curve(self, x: Array, block: Block, directions: Array) -> Array:
        """Return the slope, and under it the slope's change along each direction."""
        chunks = self._by_chunks(_curve, x, block, directions)
        stacked = (
            chunks[0] if len(chunks) == 1 else np.vstack([chunks[0], *(c[1:] for c in chunks[1:])])
        )
        return stacked[: 1 + directions.shape[1]]

    def scores(self, x: Array, block: Block, directions: Array) -> Array:
        """Return each row's change along each direction."""
        return np.vstack(self._by_chunks(_scores, x, block, directions))[: directions.shape[1]].T

    def kink_sizes(self, x: Array, block: Block) -> Array:
        return self._call(_kink_sizes, x, block)
