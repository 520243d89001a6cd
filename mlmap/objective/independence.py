"""Prove from its graph that a function treats each row on its own.

Blocks and subsamples need that. The function is traced at two numbers of rows: an axis that
differs between the two traces counts rows, and every operation must carry it through unmixed.
Anything unfamiliar counts as mixing, which costs speed and never correctness.
"""

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from mlmap.objective.graph import FACTORINGS, Graph, Op, flatten, frozen

ELEMENTWISE = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil clamp convert_element_type copy copy_p cos
    cosh cospi digamma div eq erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igammac integer_pow is_finite le lgamma log log1p log2 log2p1 logistic lt max min mul ne neg
    nextafter not one_minus_square or polygamma polynomial pow regularized_incomplete_beta rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt
    square stop_gradient sub tan tanh tanpi xor zeta""".split()  # noqa: SIM905
)
# These mix rows only by changing the length of the row axis, which is checked for all.
_STRUCTURAL = frozenset(
    """argmax argmin broadcast_in_dim concatenate device_put dot_general dynamic_slice reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum slice split squeeze stack transpose
    unstack cond custom_jvp_call custom_vjp_call checkpoint scan while
    custom_linear_solve""".split()  # noqa: SIM905
)
_ALONG = {"cumsum", "cumprod", "cumlogsumexp", "cummax", "cummin", "sort", "iota"}
SHAPES = {"shape", "new_sizes", "limit_indices", "slice_sizes", "sizes"}  # settings of operations


class _Mixed(Exception):
    """Rows may affect each other."""


def is_elementwise(op: Op) -> bool:
    """Whether each entry of the output follows from the same entry of the inputs."""
    if op.name == "reduce_sum":  # which `rowwise` leaves with nothing to add
        return not op.params["axes"]
    if op.name != "custom_jvp_call":
        return op.name in ELEMENTWISE or op.name == "broadcast_in_dim"
    return all(is_elementwise(inner) for body in op.bodies() for inner in flatten(body)[0].ops)


def rowwise(whole: Graph, part: Graph, sizes: tuple[int, int]) -> Graph | None:
    """Return `part` as a graph that gives one value a row, or None if rows may interact.

    `whole` and `part` are traces of one function at the two `sizes`. A function that ends by
    adding up its rows qualifies too: the sums are taken out.
    """
    try:
        ops, axes, summed = _follow(whole, part, sizes)
    except _Mixed:
        return None
    output = part.outputs[0]
    avals = [a.update(shape=sizes[1:]) if i in summed else a for i, a in enumerate(part.avals)]
    return replace(part, ops=ops, avals=avals) if axes[output] == 0 or output in summed else None


def are_alike(one: Graph, other: Graph) -> bool:
    """Whether two traces take the same steps, with the same numbers written into them."""
    steps = [[(op.name, op.inputs, op.outputs) for op in graph.ops] for graph in (one, other)]
    if steps[0] != steps[1] or one.literals.keys() != other.literals.keys():
        return False
    pairs = ((value, other.literals[i]) for i, value in one.literals.items())
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)  # none is len(y), say


def _follow(
    whole: Graph, part: Graph, sizes: tuple[int, int]
) -> tuple[list[Op], list[int | None], set[int]]:
    _require(are_alike(whole, part))
    axes = [_row_axis(whole.shape(i), part.shape(i), sizes) for i in range(len(part.avals))]
    if any(axes[i] is not None for i in part.captured):
        raise _Mixed
    ops: list[Op] = []
    summed: set[int] = set()
    for twin, op in zip(whole.ops, part.ops):
        _require(settings_of(op) == settings_of(twin))  # as when it takes a power of len(y)
        if summed.intersection(op.inputs):
            _require(_is_linear(op, [i in summed for i in op.inputs], part))
            summed.update(op.outputs)
        elif op.name == "reduce_sum" and axes[op.inputs[0]] is not None and _is_scalar(op, part):
            others = tuple(a for a in op.params["axes"] if a != axes[op.inputs[0]])
            op = op._replace(params={**op.params, "axes": others})
            summed.update(op.outputs)
        else:
            if any(axes[i] is not None for i in op.inputs + op.outputs):
                _require(all(axes[i] is not None for i in op.outputs))
                _require(keeps_rows_apart(op, axes, part))
            for bodies in zip(twin.bodies(), op.bodies()):
                _require(not _follow(flatten(bodies[0])[0], flatten(bodies[1])[0], sizes)[2])
        ops.append(op)
    return ops, axes, summed


def _require(condition: bool) -> None:
    if not condition:
        raise _Mixed


def settings_of(op: Op) -> Hashable:
    """Return what decides an operation's result, besides its inputs, shapes and nested graphs."""
    if list(op.bodies()):
        return op.params.get("length")
    return frozen([value for name, value in op.params.items() if name not in SHAPES])


def _row_axis(whole: tuple[int, ...], part: tuple[int, ...], sizes: tuple[int, int]) -> int | None:
    _require(len(whole) == len(part))
    differing = [axis for axis, pair in enumerate(zip(whole, part)) if pair[0] != pair[1]]
    if not differing:
        return None
    _require(len(differing) == 1 and (whole[differing[0]], part[differing[0]]) == sizes)
    return differing[0]


def _is_scalar(op: Op, graph: Graph) -> bool:
    return graph.shape(op.outputs[0]) == ()


def _is_linear(op: Op, summed: list[bool], graph: Graph) -> bool:
    """Whether applying `op` to each row and then adding equals adding first."""
    patterns = {
        "neg": [[True]],
        "convert_element_type": [[True]],
        "add": [[True, True]],
        "sub": [[True, True]],
        "mul": [[True, False], [False, True]],
        "div": [[True, False]],
    }
    rounds = graph.avals[op.outputs[0]].dtype.kind != "f"
    return summed in patterns.get(op.name, []) and _is_scalar(op, graph) and not rounds


def keeps_rows_apart(op: Op, axes: list[int | None], graph: Graph) -> bool:
    """Whether `op` mixes no rows, given the axis of each value that counts them."""
    makes_rows = all(axes[i] is None for i in op.inputs) and not list(op.bodies())
    if makes_rows and op.name not in ("broadcast_in_dim", "iota"):
        return False  # as t[: len(y)], which tells rows apart by their place
    if op.name in ELEMENTWISE or op.name in _STRUCTURAL:
        return True
    out = axes[op.outputs[0]]
    if op.name in _ALONG:
        return bool(op.params.get("axis", op.params.get("dimension")) != out)
    if op.name == "pad":
        return not any(op.params["padding_config"][out])
    source = axes[op.inputs[0]] if op.inputs else None
    if op.name in FACTORINGS:
        return source is None or source < len(graph.shape(op.inputs[0])) - 2
    if op.name == "gather":
        return source not in op.params["dimension_numbers"].start_index_map
    if op.name == "reshape" and source is not None and op.params["dimensions"] is None:
        before, after = graph.shape(op.inputs[0]), graph.shape(op.outputs[0])
        return math.prod(before[:source]) == math.prod(after[:out])
    return False
