"""Cut a traced function at its waist: the few values through which its parameters reach a row.

Most likelihoods make a predictor or two from many parameters, and then work on each row alone.
That second part needs differentiating once for each predictor, not once for each parameter.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mlmap.objective.graph import Graph, Op, Rules
from mlmap.objective.independence import is_elementwise
from mlmap.objective.special import derivative, table_of

_MAX_SLOTS = 4  # past this, their pairs take longer to compile than they save
_GATHERING = ("add", "sub", "mul", "neg")  # what predictors are written with


class Waist(NamedTuple):
    """`head` gives the arguments of `tail`, of which the first `n_slots` move with the parameters.

    A slot is one number or one a row, and `tail` works on each row alone.
    """

    head: Graph
    tail: Graph
    n_slots: int

    def expanded(self, constants: Any, arguments: Any, rules: Rules | None, weigh: Any) -> Any:
        """Return the value, gradient and Hessian of the sum of ``weigh(output)``.

        JAX can trace this.
        """
        (x, *data), count = arguments, self.n_slots
        inputs = self.head(constants, arguments, rules)

        def slots(x: Any) -> Any:
            return self.head(constants, [x, *data], rules)[:count]

        def row(slots: Any) -> Any:
            return self.tail([], [*slots, *inputs[count:]], rules)[0]

        pairs = [(i, j) for i in range(count) for j in range(i + 1)]
        lines = [row, *(_partial(row, i) for i in range(count))]
        lines += [_partial(_partial(row, i), j) for i, j in pairs]
        # A table, or XLA would compute them again in each of their users.
        values, *table = table_of([weigh(line(inputs[:count])) for line in lines])
        slopes, moves = table[:count], jax.jacfwd(slots)(x)
        hessian = jax.hessian(lambda x: sum(jnp.sum(s * z) for s, z in zip(slopes, slots(x))))(x)
        for (i, j), bend in zip(pairs, table[count:]):
            a, b = sorted((moves[i], moves[j]), key=jnp.ndim)
            block = jnp.outer(a, _along(bend, b)) if a.ndim == 1 else a.T * bend @ b
            hessian += block if i == j else block + block.T
        return values.sum(), sum(map(_along, slopes, moves)), hessian


def _along(line: Any, moves: Any) -> Any:
    """Return the sum of each row's value times its `moves`, which all rows may share."""
    return line.sum() * moves if moves.ndim == 1 else line @ moves


def _partial(function: Callable[[Any], Any], i: int) -> Callable[[Any], Any]:
    """Return each row's derivative of `function` in slot `i`."""
    return lambda slots: derivative(lambda v: function([*slots[:i], v, *slots[i + 1 :]]), slots[i])


def waist(graph: Graph) -> Waist | None:
    """Return `graph` cut at its waist, if that is narrower than its first argument."""
    shapes = ((), graph.shape(graph.outputs[0]))
    moving = graph.moving()
    tail: list[Op] = []
    outside: set[int] = set()  # values that the head itself needs
    for op in reversed(graph.ops):
        if not moving.intersection(op.inputs):
            continue
        fits = all(graph.shape(i) in shapes for i in op.inputs + op.outputs)
        if fits and is_elementwise(op) and not outside.intersection(op.outputs):
            tail.insert(0, op)
        else:
            outside.update(op.inputs)

    def inputs(ops: list[Op]) -> set[int]:
        return {i for op in ops for i in op.inputs} - {i for op in ops for i in op.outputs}

    for op in [op for op in tail if op.name in _GATHERING]:  # as in a + b * x, which is one slot
        rest, cut = [other for other in tail if other is not op], inputs(tail) & moving
        if moving.intersection(op.inputs) <= cut and len(inputs(rest) & moving) <= len(cut):
            tail = rest
    needed = sorted(inputs(tail))
    slots = [i for i in needed if i in moving and graph.avals[i].dtype.kind == "f"]
    narrow = len(slots) <= min(_MAX_SLOTS, graph.shape(graph.arguments[0])[0] - 1)
    if not (slots and narrow and graph.outputs[0] in tail[-1].outputs):
        return None
    order = slots + [i for i in needed if i not in slots]
    return Waist(
        replace(graph, outputs=order).pruned(),
        replace(graph, ops=tail, captured=[], arguments=order),
        len(slots),
    )
