"""Round off the kinks of ``abs``, ``maximum`` and ``minimum`` in any traced function.

The slope of a rounded kink is a subgradient of the sharp one, so following the optimum as the
rounding shrinks both finds the sharp optimum and certifies it.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlmap.objective.graph import Graph, Op, Rules

# Each as (a + sign * |argument|) with its argument: max(a, b) = (a + b) / 2 + |a - b| / 2.
_KINKS: dict[str, Callable[..., tuple[Any, float, Any]]] = {
    "abs": lambda a: (0.0, 1.0, a),
    "max": lambda a, b: ((a + b) / 2, 1.0, (a - b) / 2),
    "min": lambda a, b: ((a + b) / 2, -1.0, (a - b) / 2),
}


def kink_sites(graph: Graph) -> list[int]:
    """Return the values that are kinked functions of the free arguments."""
    moving = graph.moving()
    return [
        op.outputs[0]
        for op in graph.ops
        if op.name in _KINKS
        and op.outputs[0] in moving
        and graph.avals[op.outputs[0]].dtype.kind == "f"
        and not any(np.isinf(graph.literals.get(i, 0.0)) for i in op.inputs)
    ]


def _rules(sites: list[int], at_site: Callable[..., Any]) -> Rules:
    def rule(op: Op, *inputs: Any) -> Any:
        if op.outputs[0] not in sites:
            return op.bind(*inputs)
        return at_site(sites.index(op.outputs[0]), op, inputs, *_KINKS[op.name](*inputs))

    return dict.fromkeys(_KINKS, rule)


def rounding(sites: list[int], widths: Any) -> Rules:
    """Return rules that replace each kink by a hyperbola of its own width."""
    return _rules(
        sites, lambda k, _, __, middle, sign, u: middle + sign * jnp.sqrt(u * u + widths[k] ** 2)
    )


def argument_sizes(graph: Graph, sites: list[int], constants: Any, arguments: Any) -> Any:
    """Return the mean size of each kink's argument. JAX can trace this."""
    sizes = []

    def measure(k: int, op: Op, inputs: Any, middle: Any, sign: float, argument: Any) -> Any:
        sizes.append(jnp.mean(abs(argument)))
        return op.bind(*inputs)

    graph(constants, arguments, _rules(sites, measure))
    return jnp.stack(sizes)
