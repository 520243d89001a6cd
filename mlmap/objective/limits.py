"""Differentiate through a limit, such as that of ``1 / (1 + (half / x) ** n)`` at ``x = 0``.

The value is right there, but the chain rule meets 0 × ∞. Whatever is infinite, or follows from
an infinity or from a power of zero, stays put as the parameters move. These rules say so, entry by
entry. They double the work, so they are used only once a derivative has failed.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mlmap.objective.graph import Graph, Op, Rules

_POWERS = ("pow", "sqrt", "cbrt")
# Unlike `max` or `select_n`, each of these is constant in all of its inputs once one is infinite.
_ABSORBING = (
    *_POWERS,
    *("add", "sub", "mul", "div", "integer_pow", "square", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc"),
)
_HUGE = 1e290  # from here on, a derivative overflows


@jax.tree_util.register_static
class Limits:
    """A block that holds `LIMITS` is differentiated by the rules of this module."""


LIMITS = Limits()


def held_at_limits(graph: Graph, rules: Rules) -> Rules:
    """Return `rules` with no derivative in any entry of a row that is at a limit."""
    of_rows = graph.following(graph.captured + graph.arguments[graph.n_free :])

    def rule(plain: Callable[..., Any], op: Op, *inputs: Any) -> Any:
        made = op.outputs[0]
        if made not in of_rows or not graph.shape(made) or graph.avals[made].dtype != float:
            return plain(op, *inputs)
        fixed = [lax.stop_gradient(value) for value in inputs]
        limit = plain(op, *fixed)
        held = reduce(jnp.logical_or, [abs(value) > _HUGE for value in (limit, *fixed)])
        held |= fixed[0] == 0 if op.name in _POWERS else False
        return jnp.where(held, limit, plain(op, *(jnp.where(held, 1, value) for value in inputs)))

    return {**rules, **{name: partial(rule, rules.get(name, Op.bind)) for name in _ABSORBING}}
