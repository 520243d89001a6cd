"""Hand LAPACK its stacks of matrices a few at a time.

Before JAX 0.12, a call on a large stack waits inside XLA's thread pool for that same pool. As many
such calls at once as there are cores never return.
"""

import math
from typing import Any

import jax
from jax import lax
from jax.extend import core

from mlmap.objective.graph import Graph, Op, flatten

_LAPACK = frozenset(
    """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr schur svd
    triangular_solve tridiagonal""".split()  # noqa: SIM905
)
_WORK = 10_000  # cells times width in one call, well below where it would turn to the pool


def can_deadlock(jaxpr: Any) -> bool:
    """Whether `jaxpr` factorises a stack so large that it needs `in_small_stacks`."""
    if jax.__version_info__ >= (0, 12):
        return False
    graph = flatten(jaxpr)[0]
    return any(_piece(op, graph) or any(map(can_deadlock, op.bodies())) for op in graph.ops)


def in_small_stacks(jaxpr: Any, *arguments: Any) -> list[Any]:
    """Evaluate `jaxpr`, with large stacks split on a CPU. JAX can trace this."""
    graph, constants = flatten(jaxpr)

    def rule(op: Op, *inputs: Any) -> Any:
        size = _piece(op, graph)
        if not size:
            return op._replace(params={k: _split(v) for k, v in op.params.items()}).bind(*inputs)
        stack = inputs[0].shape[:-2]

        def by_pieces(*inputs: Any) -> Any:
            flat = [array.reshape(-1, *array.shape[len(stack) :]) for array in inputs]
            found = lax.map(lambda one: op.bind(*one), flat, batch_size=size)
            return jax.tree.map(lambda array: array.reshape(stack + array.shape[1:]), found)

        return lax.platform_dependent(*inputs, cpu=by_pieces, default=op.bind)

    return graph(constants, arguments, {op.name: rule for op in graph.ops})


def _piece(op: Op, graph: Graph) -> int:
    """Return how many of the operation's matrices one call may have, or 0 if all of them."""
    if op.name not in _LAPACK:
        return 0
    shape = graph.shape(op.inputs[0])
    count, cells = math.prod(shape[:-2]), max(math.prod(graph.shape(i)) for i in op.inputs)
    size = max(_WORK * count // max(cells * max(shape[-2:]), 1), 1)
    return size if size < count else 0


def _split(parameter: Any) -> Any:
    """Return an operation's parameter, with any jaxprs in it made safe."""
    if isinstance(parameter, tuple):
        parts = [_split(part) for part in parameter]
        return getattr(parameter, "_make", tuple)(parts)
    if not (isinstance(parameter, core.Jaxpr | core.ClosedJaxpr) and can_deadlock(parameter)):
        return parameter
    avals = [var.aval for var in getattr(parameter, "jaxpr", parameter).invars]
    closed = jax.make_jaxpr(lambda *inputs: in_small_stacks(parameter, *inputs))(*avals)
    return closed if isinstance(parameter, core.ClosedJaxpr) else closed.jaxpr
