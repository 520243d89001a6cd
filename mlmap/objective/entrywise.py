"""Values that each follow one entry of the free vector, as constrained and held parameters do."""

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.graph import Graph, Op
from mlmap.objective.independence import is_elementwise
from mlmap.objective.special import derivative

# These only move values about, given indices that do not depend on the free vector.
_MOVES = frozenset(
    """broadcast_in_dim concatenate gather pad reshape rev scatter slice split squeeze stack
    transpose unstack""".split()  # noqa: SIM905
)


class Entrywise(NamedTuple):
    """The outputs of a graph of the free vector, laid end to end."""

    places: Array  # of the entry that each value follows, or -1 for a constant
    jets: Any  # from the free vector to the values and their two derivatives

    @classmethod
    def of(cls, graph: Graph, constants: list[Any]) -> Entrywise | None:
        """Return them, unless one depends on several entries, or has no second derivative."""
        size = graph.shape(graph.arguments[0])[0]
        if (places := _picked(graph, size)) is not None:
            return cls(places, lambda x: (x[places], np.ones(len(places)), np.zeros(len(places))))
        moving = graph.following(graph.arguments[:1])
        ops = [op for op in graph.ops if moving.intersection(op.inputs)]
        known = all(op.name in _MOVES or is_elementwise(op) for op in ops)
        in_float64 = all(
            graph.avals[i].dtype in (np.float64, bool) for op in ops for i in op.outputs
        )
        if not (known and in_float64):
            return None
        run = compiled((graph.key, _jets), partial(_jets, graph))
        try:
            sources = np.asarray(run(np.zeros(size), constants))[0]
        except NotImplementedError:  # no second derivative
            return None
        if np.isnan(sources).any():
            return None
        return cls(sources.astype(int) - 1, lambda x: np.asarray(run(x.view(), constants))[1:])


def _picked(graph: Graph, size: int) -> Array | None:
    """Return the outputs' places if they are only slices, which spares a compilation."""
    places = {graph.arguments[0]: np.arange(size)}
    for op in graph.ops:
        if not (moved := rearranged(op, places, graph)):
            return None
        places.update(zip(op.outputs, moved))
    return np.concatenate([places[i].ravel() for i in graph.outputs])


def rearranged(op: Op, places: dict[int, Array], graph: Graph) -> list[Array]:
    """Return where the outputs' values lie in the free vector, if `op` only picks them out."""
    source, params = places.get(op.inputs[0]) if op.inputs else None, op.params
    if source is None:
        return []
    if op.name == "slice":
        strides = params["strides"] or [1] * source.ndim
        ranges = map(slice, params["start_indices"], params["limit_indices"], strides)
        return [source[tuple(ranges)]]
    if op.name == "transpose":
        return [source.transpose(params["permutation"])]
    if op.name == "unstack":
        return list(np.moveaxis(source, params["axis"], 0))
    shape = graph.shape(op.outputs[0])
    plain = op.name == "squeeze" or (op.name == "reshape" and params["dimensions"] is None)
    plain |= op.name == "broadcast_in_dim" and source.size == math.prod(shape) > 1
    return [source.reshape(shape)] if plain else []


def _jets(graph: Graph, x: Any, constants: Any) -> Any:
    """Return each value's source, and under it the value and its two derivatives."""
    unread = [None] * (len(graph.arguments) - 1)

    def flat(x: Any, rules: Any = None) -> Any:
        return jnp.concatenate([part.ravel() for part in graph(constants, [x, *unread], rules)])

    source = partial(_source, graph, graph.following(graph.arguments[:1]))
    rules = dict.fromkeys((op.name for op in graph.ops), source)
    lines = [flat(x), derivative(flat, x), derivative(partial(derivative, flat), x)]
    return jnp.stack([flat(jnp.arange(1.0, len(x) + 1), rules), *lines])


def _source(graph: Graph, moving: set[int], op: Op, *inputs: Any) -> Any:
    """Run `op` on sources: the place from 1 of the entry followed, 0 for none, NaN for several."""
    moves = [i in moving for i in op.inputs]
    if not any(moves):
        return op.bind(*inputs)
    if op.name in _MOVES:
        n_values = {"gather": [0], "scatter": [0, 2]}.get(op.name, range(len(inputs)))
        return op.bind(
            *(
                jnp.zeros(np.shape(a)) if k in n_values and not moves[k] else a
                for k, a in enumerate(inputs)
            )
        )

    def joined(a: Any, b: Any) -> Any:
        return jnp.where((a == b) | (a == 0) | (b == 0), jnp.maximum(a, b), jnp.nan)

    source = reduce(joined, (a for a, own in zip(inputs, moves) if own))
    sources = [jnp.broadcast_to(source, graph.shape(i)) for i in op.outputs]
    return sources if op.primitive.multiple_results else sources[0]
