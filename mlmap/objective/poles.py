"""Keep a logarithm that the data discard from turning its row into NaN.

In ``y * log(p) + (1 - y) * log(1 - p)``, a well-predicted row has p round to 1, and 0 × log 0 is
NaN, as are the slopes of ``xlogy(0, 0)`` and of a ``where`` beside such a logarithm. In those rows
alone the argument is moved just off its pole, which changes no value that was a number.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mlmap.objective.graph import Graph, Op, trace
from mlmap.objective.substitutes import is_from_jax

_OFF = 1e-15  # enough to move -1, the pole of log1p
_DEPTH = 4  # operations between a logarithm and what discards it


def guarded(graph: Graph, by_row: list[int]) -> Graph:
    """Return the graph with no pole in what a zero or a ``where`` of the data discards.

    `by_row` are the arguments that may differ between rows.
    """
    guard = _Guard(graph, by_row)
    for op in graph.ops:
        for place, mask in _discards(op):
            if mask.value not in guard.moving and mask.value not in graph.literals:
                op = guard.with_safe_input(op, place, mask)
        guard.add(op)
    return graph if len(guard.new.ops) == len(graph.ops) else guard.new.pruned()


class _Mask(NamedTuple):
    """A value that discards another where it is zero, or else where it is not."""

    value: int
    when_zero: bool = True


class _Guard:
    """A `new` graph, which has the values of an old one under the same numbers."""

    def __init__(self, graph: Graph, by_row: list[int]) -> None:
        self.new = replace(graph, ops=[], avals=[*graph.avals], literals={**graph.literals})
        self.makers: dict[int, Op] = {}
        self.moving = set(graph.arguments[: graph.n_free])
        self.by_row = set(by_row)

    def add(self, op: Op) -> None:
        self.new.ops.append(op)
        self.makers.update(dict.fromkeys(op.outputs, op))
        if op.name != "stop_gradient" and not self.moving.isdisjoint(op.inputs):
            self.moving.update(op.outputs)
        if not self.by_row.isdisjoint(op.inputs):
            self.by_row.update(op.outputs)

    def with_safe_input(self, op: Op, place: int, mask: _Mask, depth: int = _DEPTH) -> Op:
        """Return `op`, whose input at `place` the mask discards, or a twin with that made safe."""
        value = op.inputs[place]
        if value not in self.moving:
            return op
        has_pole = op.name in ("log", "log1p", "pow", "custom_jvp_call")
        safe = self._nudged(value, mask) if has_pole else self._remade(value, mask, depth)
        return op._replace(inputs=(*op.inputs[:place], safe, *op.inputs[place + 1 :]))

    def _remade(self, value: int, mask: _Mask, depth: int) -> int:
        """Return a safe twin of a logarithm or a multiple of one, and any other value as it is."""
        op = self.makers.get(value)
        if not (op and depth) or op.name not in ("log", "log1p", "neg", "mul"):
            return value
        twin = op
        for place in range(len(op.inputs)):
            twin = self.with_safe_input(twin, place, mask, depth - 1)
        if twin.inputs == op.inputs:
            return value
        self.new.avals.append(self.new.avals[value])
        self.add(twin._replace(outputs=(len(self.new.avals) - 1,)))
        return len(self.new.avals) - 1

    def _nudged(self, value: int, mask: _Mask) -> int:
        new, first = self.new, len(self.new.avals)
        shape, of_mask = new.shape(value), new.shape(mask.value)
        fits = len(shape) == len(of_mask) and all(m in (1, n) for m, n in zip(of_mask, shape))
        # A logarithm that all rows share stays one, even if there is only one row.
        shared = shape[:1] in ((), (1,)) and value not in self.by_row
        if not fits or shared or new.avals[value].dtype != np.float64:
            return value
        part = _nudge(new.avals[value], new.avals[mask.value], mask.when_zero)
        numbers = [first + i for i in range(len(part.avals))]
        numbers[part.arguments[0]], numbers[part.arguments[1]] = value, mask.value
        new.avals.extend(part.avals)
        new.literals.update({first + i: number for i, number in part.literals.items()})
        for op in part.ops:
            given, made = (tuple(numbers[i] for i in ends) for ends in (op.inputs, op.outputs))
            self.add(op._replace(inputs=given, outputs=made))
        return numbers[part.outputs[0]]


def _discards(op: Op) -> Iterator[tuple[int, _Mask]]:
    """Yield the place of each input that another may discard, and that other."""
    if op.name == "mul":
        yield from ((place, _Mask(op.inputs[1 - place])) for place in (0, 1))
    elif op.name == "select_n" and len(op.inputs) == 3:
        yield from ((place, _Mask(op.inputs[0], place == 2)) for place in (1, 2))
    elif op.name == "pow":
        yield 0, _Mask(op.inputs[1])
    elif op.name == "custom_jvp_call" and is_from_jax(op.params["call_jaxpr"], "xlogy", "xlog1py"):
        yield 1, _Mask(op.inputs[0])


@lru_cache(256)
def _nudge(value: Any, mask: Any, when_zero: bool) -> Graph:
    def nudged(value: Any, mask: Any) -> Any:
        return value + _OFF * (mask == 0 if when_zero else mask != 0).astype(float)

    return trace(nudged, value, mask)[0]
