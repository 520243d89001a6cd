"""Run a graph on another number of rows than it was traced with.

Every axis of the traced length is taken to count rows. That is a guess, but a safe one: what comes
of it is a new function, which is used only once it has been proved to keep its rows apart.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from mlmap.objective.graph import Graph, Op, Rules, flatten, has_user_rule, trace
from mlmap.objective.independence import SHAPES


def resized(graph: Graph, traced: int, wanted: int) -> Rules:
    """Return the rules under which `graph` takes `wanted` rows.

    Where that cannot be done they raise TypeError, perhaps only once they are differentiated.
    """

    def rule(op: Op, *inputs: Any) -> Any:
        if not any(traced in graph.shape(i) for i in op.inputs + op.outputs):
            return op.bind(*inputs)
        # A user's rule would be hidden from the graph's key, which must see it change.
        if op.name == "custom_jvp_call" and not has_user_rule(op):
            return _opened(op, lambda inner: resized(inner, traced, wanted))(*inputs)
        if list(op.bodies()) and traced != wanted:
            raise TypeError(f"{op.name} keeps the length that it was traced with.")
        return _reshaped(op, traced, wanted).bind(*inputs)

    return {op.name: rule for op in graph.ops}


def _changed(shape: Any, traced: int, wanted: int) -> tuple[int, ...]:
    return tuple(wanted if size == traced else size for size in shape)


def _reshaped(op: Op, traced: int, wanted: int) -> Op:
    shapes = {
        key: _changed(op.params[key], traced, wanted) for key in SHAPES.intersection(op.params)
    }
    return op._replace(params={**op.params, **shapes})


def at_length(graph: Graph, traced: int, wanted: int) -> Graph | None:
    """Return `graph` for `wanted` rows, with its values numbered as they are, or None."""
    avals = [aval.update(shape=_changed(aval.shape, traced, wanted)) for aval in graph.avals]
    rules = resized(graph, traced, wanted)

    def changed(op: Op) -> Op:
        if not list(op.bodies()):
            return _reshaped(op, traced, wanted)
        (again,) = trace(partial(rules[op.name], op), *(avals[i] for i in op.inputs))[0].ops
        return again._replace(inputs=op.inputs, outputs=op.outputs)

    try:
        return replace(graph, ops=list(map(changed, graph.ops)), avals=avals)
    except TypeError, ValueError:
        return None


def _opened(op: Op, rules_for: Callable[[Graph], Rules]) -> Callable[..., Any]:
    """Return an operation such as ``logaddexp``, with its body and its derivative under rules."""
    body, captured = flatten(op.params["call_jaxpr"])
    avals = [body.avals[i] for i in body.arguments]

    def derivative(inputs: Any, tangents: Any) -> Any:
        free = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def as_traced(inputs: Any, tangents: Any) -> Any:
            def of(*moved: Any) -> Any:
                return op.bind(*(dict(enumerate(inputs)) | dict(zip(free, moved))).values())

            return jax.jvp(of, [inputs[k] for k in free], tangents)

        graph, constants = trace(as_traced, avals, [avals[k] for k in free])
        found = graph(constants, [*inputs, *(tangents[k] for k in free)], rules_for(graph))
        return found[: len(op.outputs)], found[len(op.outputs) :]

    function = jax.custom_jvp(lambda *inputs: body(captured, inputs, rules_for(body)))
    function.defjvp(derivative, symbolic_zeros=True)
    return function
