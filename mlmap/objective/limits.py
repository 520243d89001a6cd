"""Differentiate through a limit, such as that of ``1 / (1 + (half / x) ** n)`` at ``x = 0``.

The value is right there, but the chain rule meets 0 × ∞. Whatever is infinite, or follows from
an infinity or from a power of zero, stays put as the parameters move. So does, for all that it
matters, a branch that a ``where`` of the data does not take. These rules say so, entry by entry.
They double the work, so they are used only once a derivative has failed.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mlmap.objective.graph import Graph, Op, Rules
from mlmap.objective.independence import ELEMENTWISE, is_elementwise
from mlmap.objective.substitutes import is_from_jax

# Each with the place of the input at whose zero it is constant.
_POWERS = {"pow": 0, "sqrt": 0, "cbrt": 0, "igamma": 1, "igammac": 1}
# Unlike `max` or `select_n`, each of these is constant in all of its inputs once one is infinite.
_ABSORBING = (
    *_POWERS,
    *("add", "sub", "mul", "div", "integer_pow", "square", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc"),
)


@jax.tree_util.register_static
class Limits:
    """A compiled function that is passed `LIMITS` differentiates by the rules of this module."""


LIMITS = Limits()


def held_at_limits(
    graph: Graph, of_rows: set[int], constants: Any, arguments: Any, rules: Rules
) -> Rules:
    """Return `rules` for these arguments, with no derivative in any entry that stays put.

    Only the values `of_rows` are held: a parameter that is itself at a limit may well leave it.
    """
    branches = _branches(graph)
    tests = sorted({test for taken in branches.values() for test, _ in taken})
    truths = dict(zip(tests, replace(graph, outputs=tests).pruned()(constants, arguments)))

    def rule(plain: Callable[..., Any], op: Op, *inputs: Any) -> Any:
        made = op.outputs[0]
        if made not in of_rows or graph.avals[made].dtype != float:
            return plain(op, *inputs)
        if taken := [truths[test] == case for test, case in branches.get(made, ())]:
            plain, inputs = _in_branch(plain, op, inputs, reduce(jnp.logical_and, taken))
        return _at_limit(plain, op, inputs) if op.name in _ABSORBING else plain(op, *inputs)

    names = (*ELEMENTWISE, "custom_jvp_call")
    return {**rules, **{name: partial(rule, rules.get(name, Op.bind)) for name in names}}


def _at_limit(plain: Callable[..., Any], op: Op, inputs: Sequence[Any]) -> Any:
    fixed = [lax.stop_gradient(value) for value in inputs]
    limit = plain(op, *fixed)
    held = reduce(jnp.logical_or, map(jnp.isinf, (limit, *fixed)))
    if op.name in _POWERS:  # zero to the power of zero is no limit, but a jump
        held |= (fixed[_POWERS[op.name]] == 0) & (limit != 1 if op.name == "pow" else True)
    return jnp.where(held, limit, plain(op, *(jnp.where(held, 1, value) for value in inputs)))


def _in_branch(
    plain: Callable[..., Any], op: Op, inputs: Sequence[Any], taken: Any
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return inputs that move only where a branch is `taken`, and a rule that fits their shapes."""
    body = op.params.get("call_jaxpr")
    if body is not None and is_from_jax(body, "xlogy", "xlog1py"):
        function = getattr(jax.scipy.special, body.debug_info.func_name)
        plain, body = lambda _, *given: [function(*given)], None
    return plain, tuple(
        jnp.where(taken, value, lax.stop_gradient(value))
        if jnp.shape(value) == taken.shape or (body is None and jnp.size(value) == 1)
        else value
        for value in inputs
    )


def _branches(graph: Graph) -> dict[int, list[tuple[int, int]]]:
    """Return for some values the tests of the data, each with its case, that alone read them."""
    of_parameters = graph.following(graph.arguments[: graph.n_free])
    needed: dict[int, set[tuple[int, int]]] = {value: set() for value in graph.outputs}
    found = {}
    for op in reversed(graph.ops):
        own = set()
        if len(op.outputs) == 1 and is_elementwise(op) and op.name != "broadcast_in_dim":
            made = op.outputs[0]
            own = {pair for pair in needed[made] if graph.shape(pair[0]) == graph.shape(made)}
            found[made] = sorted(own)
        chooses = op.name == "select_n" and op.inputs[0] not in of_parameters
        for place, value in enumerate(op.inputs):
            taken = own | {(op.inputs[0], place - 1)} if chooses and place else own
            needed[value] = needed.get(value, taken) & taken
    return found
