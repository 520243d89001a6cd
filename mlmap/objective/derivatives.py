"""Compiled values and derivatives of a traced function on one block of rows."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective import kinks
from mlmap.objective.base import Array, Point
from mlmap.objective.compiling import compiled
from mlmap.objective.graph import Graph
from mlmap.objective.limits import LIMITS, Limits, held_at_limits
from mlmap.objective.special import LONG_RULES, SHORT_RULES
from mlmap.objective.varying import generalised
from mlmap.objective.waist import waist
from mlmap.randomness import generator

# Directions are taken together until an intermediate value holds about this many cells. On the host
# more than a few must fit in less, as the system has to supply a large buffer afresh at every call.
_CELLS, _HOST_CELLS, _DEVICE_CELLS = 2**24, 2**20, 2**29
_LONG = 4096  # cells, from which the vectorised logarithm repays its longer compilation
_TINY = 1024  # cells times parameters, up to which optimising the code does not


class Block(NamedTuple):
    """What a graph is evaluated on, besides the parameters."""

    constants: Any
    arrays: list[Any]
    weights: Any
    widths: Any = None  # of rounded kinks
    limits: Limits | None = None

    def capturing(self, numbers: list[Any]) -> Block:
        """Return the block for a graph that was `generalised` over these numbers."""
        return self._replace(constants=[*self.constants, *numbers]) if numbers else self

    def losses(self, log_densities: Any) -> Any:
        return -jnp.where(self.weights > 0, log_densities * self.weights, 0.0)


def log_densities(graph: Graph, x: Any, block: Block, rules: Any = None) -> Any:
    """Evaluate `graph` on a block. JAX can trace this."""
    given = arguments(graph, x, block)
    return graph(block.constants, given, _rules(graph, given, block, rules))[0]


def _rules(graph: Graph, given: list[Any], block: Block, rules: Any) -> Any:
    if block.widths is not None:
        rules = {**(rules or {}), **kinks.rounding(kinks.kink_sites(graph), block.widths)}
    if block.limits is not None:
        of_rows = set(filter(graph.shape, graph.following(graph.captured + graph.arguments[1:])))
        rules = held_at_limits(graph, of_rows, block.constants, given, rules or {})
    return rules


def arguments(graph: Graph, x: Any, block: Block) -> list[Any]:
    """Return the arguments of `graph`, in the types that it was traced with."""
    # Widened here, a block at a time, so that float32 data is never copied whole.
    pairs = zip(block.arrays, graph.arguments[1:])
    return [x, *(None if a is None else a.astype(graph.avals[i].dtype) for a, i in pairs)]


def loss(graph: Graph, x: Any, block: Block, rules: Any = None) -> Any:
    """Return minus the weighted sum of the log-densities. JAX can trace this."""
    return block.losses(log_densities(graph, x, block, rules)).sum()


def expanded(graph: Graph, x: Any, block: Block, rules: Any = None) -> Any:
    """Return the Hessian of `loss`, with the gradient under it and the value in the last corner.

    JAX can trace this.
    """
    if (cut := waist(graph)) is None:
        slope = partial(_slope, graph, block=block, rules=rules)
        return jnp.vstack(linearised(slope, x, jnp.eye(len(x)))[::-1])
    given = arguments(graph, x, block)
    rules = _rules(graph, given, block, rules)
    value, gradient, hessian = cut.expanded(block.constants, given, rules, block.losses)
    return jnp.block([[hessian, gradient[:, None]], [gradient, value]])


def _slope(graph: Graph, x: Any, block: Block, rules: Any = None) -> Any:
    rules = rules or (LONG_RULES if graph.largest >= _LONG else SHORT_RULES)
    value, gradient = jax.value_and_grad(loss, 1)(graph, x, block, rules)
    return jnp.append(gradient, value)


def linearised(function: Callable[[Any], Any], x: Any, directions: Any) -> tuple[Any, Any]:
    """Return `function` at `x`, and its change along each row of `directions`."""
    value, along = jax.linearize(function, x)
    # Without the barrier XLA computes each row's coefficients again for every direction.
    return value, jax.vmap(jax.lax.optimization_barrier(along))(directions)


def _curve(graph: Graph, x: Any, block: Block, directions: Any) -> Any:
    return jnp.vstack(linearised(lambda x: _slope(graph, x, block), x, directions))


def row_scores(graph: Graph, x: Any, block: Block, directions: Any) -> Any:
    """Return the rows' change along each row of `directions`. JAX can trace this."""

    def along(direction: Any) -> Any:
        return jax.jvp(lambda x: log_densities(graph, x, block), (x,), (direction,))[1]

    return jax.vmap(along)(directions)


def _kink_sizes(graph: Graph, x: Any, block: Block) -> Any:
    sites = kinks.kink_sites(graph)
    return kinks.argument_sizes(graph, sites, block.constants, arguments(graph, x, block))


class Derivatives:
    """The compiled functions of one graph. Each returns NumPy values.

    A *slope* is the gradient with the value appended.
    """

    def __init__(self, graph: Graph, size: int, on_device: bool = False) -> None:
        self.graph, self.size = graph, size
        self.at_limits = False  # whether some row has been found at one
        self._runs: dict[Any, Callable[..., Any]] = {}
        cells = max(graph.largest_moving, size, 1)
        room = _DEVICE_CELLS if on_device else np.clip(8 * cells, _HOST_CELLS, _CELLS)
        most = int(np.clip(room // cells, 1, 256 if on_device else 64))
        self.width = math.ceil(size / math.ceil(size / most)) if size else 1  # even chunks
        # Where second derivatives cost next to nothing, one compilation serves for both orders.
        self.cheap = self.width == size and graph.largest * size <= 2**17
        self.optimised = on_device or graph.extent * size > _TINY

    @cached_property
    def _general(self) -> tuple[Graph, list[Any]]:
        return generalised(self.graph)

    def call(self, function: Callable[..., Any], x: Array, block: Block, *args: Any) -> Array:
        """Return ``function(graph, x, block, *args)``, by compiled code."""
        graph, numbers = self._general
        if function not in self._runs:
            self._runs[function] = compiled(
                (graph.key, function), partial(function, graph), optimised=self.optimised
            )
        return np.asarray(self._runs[function](x.view(), block.capturing(numbers), *args))

    def _derived(self, function: Callable[..., Any], x: Array, block: Block, *args: Any) -> Array:
        """Return derivatives, through any limit at which the value is a number and they are not."""
        if not self.at_limits:
            found = self.call(function, x, block, *args)
            has_value = function is row_scores or math.isfinite(found.flat[self.size])
            if np.isfinite(found).all() or not has_value:
                return found
        found = self.call(function, x, block._replace(limits=LIMITS), *args)
        self.at_limits |= bool(np.isfinite(found).all())
        return found

    def _by_chunks(self, function: Any, x: Array, block: Block, directions: Array) -> list[Array]:
        count = directions.shape[1]
        width = 1 if count == 1 and not self.cheap else self.width
        padded = np.zeros((-(-max(count, 1) // width), width, self.size))
        padded.reshape(len(padded) * width, self.size)[:count] = directions.T
        return [self._derived(function, x, block, chunk) for chunk in padded]

    def values(self, x: Array, block: Block) -> Array:
        return self.call(log_densities, x, block)

    def slope(self, x: Array, block: Block) -> Array:
        return self._derived(_slope, x, block)

    def curve(self, x: Array, block: Block, directions: Array) -> Array:
        """Return the slope, and under it the slope's change along each direction."""
        chunks = self._by_chunks(_curve, x, block, directions)
        stacked = (
            chunks[0] if len(chunks) == 1 else np.vstack([chunks[0], *(c[1:] for c in chunks[1:])])
        )
        return stacked[: 1 + directions.shape[1]]

    def scores(self, x: Array, block: Block, directions: Array) -> Array:
        """Return each row's change along each direction."""
        return np.vstack(self._by_chunks(row_scores, x, block, directions))[: directions.shape[1]].T

    def kink_sizes(self, x: Array, block: Block) -> Array:
        return self.call(_kink_sizes, x, block)


def differences(slope: Callable[[Array], Point], x: Array, directions: Array) -> Array:
    """Return the Hessian times each direction, by central differences of the gradient."""

    def change(step: float, direction: Array) -> Array:
        return (
            (slope(x + step * direction).gradient - slope(x - step * direction).gradient) / step / 2
        )

    columns = []
    for direction in directions.T:
        length = direction @ direction or 1.0
        step = 1e-6 * (abs(x) @ abs(direction) / length or length**-0.5)
        rough = change(step, direction)
        bend = abs(direction @ rough)
        # The second step is a fixed, small share of a standard error, whatever the units.
        fine = change(min(1e-4 / np.sqrt(bend), 1e6 * step), direction) if bend > 0 else rough
        columns.append(fine if np.isfinite(fine).all() else rough)
    return np.array(columns).T.reshape(directions.shape)


def estimate_diagonal(times: Callable[[Array], Array], size: int) -> Array:
    """Return a stand-in for the diagonal: the scaling that gives the Hessian rows of unit norm."""
    random, scale = generator(0), np.ones(size)
    for _ in range(4):
        probes = random.standard_normal((4, size)) / scale
        products = np.array([times(probe[:, None])[:, 0] for probe in probes]) / scale
        norms = np.sqrt((products**2).mean(0))
        scale *= np.sqrt(np.where(norms > 0, norms, 1.0))
    return scale**2
