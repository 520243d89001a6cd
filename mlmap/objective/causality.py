"""Prove from its graph that further rows at the end of the data change none of a function's terms.

Time series can then be padded. As in `independence`, it is traced at two lengths. Every value must
be the same in both, or else grow along one axis, with the shorter one as its beginning.
"""

from typing import Any

import numpy as np

from mlmap.objective.graph import Graph, Op, flatten, frozen
from mlmap.objective.independence import are_alike, keeps_rows_apart, settings_of

type Trace = tuple[Graph, list[Any]]  # and the arrays that it captured


def only_grows(short: Trace, long: Trace, added: int) -> bool:
    """Whether so many `added` rows leave every value of a function as it was, but for its end."""
    (before, constants), (after, others) = short, long
    if not are_alike(before, after):
        return False
    axes: list[int | None] = []
    for i in range(len(before.avals)):
        old, new = before.shape(i), after.shape(i)
        growth = [(axis, b - a) for axis, (a, b) in enumerate(zip(old, new)) if a != b]
        if len(old) != len(new) or [more for _, more in growth] not in ([], [added]):
            return False
        axes.append(growth[0][0] if growth else None)
    return all(
        np.array_equal(a, b[tuple(map(slice, np.shape(a)))], equal_nan=True)
        for a, b in zip(constants, others)
    ) and all(_looks_back(*pair, axes, before, added) for pair in zip(before.ops, after.ops))


def _looks_back(op: Op, twin: Op, axes: list[int | None], graph: Graph, added: int) -> bool:
    bodies = list(zip(op.bodies(), twin.bodies()))
    if op.name == "scan" and op.params["length"] != twin.params["length"]:
        ends = graph.used.intersection(i for i in op.outputs if axes[i] is None)
        return not (ends or op.params["reverse"]) and all(frozen(a) == frozen(b) for a, b in bodies)
    if settings_of(op) != settings_of(twin):
        return False
    if not all(only_grows(flatten(a), flatten(b), added) for a, b in bodies):
        return False
    if op.name == "slice" or all(axes[i] is None for i in op.inputs + op.outputs):
        return True  # a slice has the same start in both
    if any(axes[i] is None for i in op.outputs):
        return False
    axis = axes[op.outputs[0]]
    if op.name == "concatenate" and op.params["dimension"] == axis:
        return axes[op.inputs[-1]] is not None
    if op.name == "pad":
        return not any(op.params["padding_config"][axis][1:])
    if op.name.startswith("cum") and not op.params["reverse"]:
        return True
    if op.name == "dynamic_slice":  # whose start is clipped to the length
        return False
    return op.name == "iota" or keeps_rows_apart(op, axes, graph)
