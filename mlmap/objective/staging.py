"""Run a JAX function of pytrees in float64, on NumPy values, with the cache of compiled graphs."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.graph import trace
from mlmap.objective.workers import row_slices

_BLOCK_CELLS = 2**17


def staged(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Trace `function` as it is now, and return it compiled for arguments like `examples`."""
    arguments: Any
    leaves, arguments = jax.tree.flatten(examples)
    results: list[Any] = []

    def flat(*leaves: Any) -> Any:
        outputs, tree = jax.tree.flatten(function(*arguments.unflatten(leaves)))
        results.append(tree)
        return outputs

    specs = [jax.ShapeDtypeStruct(np.shape(leaf), np.asarray(leaf).dtype) for leaf in leaves]
    graph, constants = trace(flat, *specs)
    run = compiled((graph.key, staged), lambda constants, leaves: graph(constants, leaves))

    def call(*given: Any) -> Any:
        # A fresh view, as JAX may remember an array in the precision that it last had.
        outputs = run(constants, [np.asarray(leaf).view() for leaf in jax.tree.leaves(given)])
        return results[-1].unflatten([np.asarray(output) for output in outputs])

    return call


def evaluate(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return ``function(*arguments)`` as NumPy values."""
    return staged(function, *arguments)(*arguments)


def by_rows(function: Callable[[Any, Any], Any], params: Any, rows: Array) -> Array:
    """Return ``function(params, rows)``, which treats rows apart, from blocks of a few sizes."""
    most = max(_BLOCK_CELLS // max(rows[:1].size, 1), 16)
    size = 2 ** min(most.bit_length() - 1, max(4, (len(rows) - 1).bit_length()))
    run = staged(function, params, np.empty((size, *rows.shape[1:]), rows.dtype))
    blocks = (rows[part] for part in row_slices(len(rows), size))
    return np.concatenate(
        [run(params, np.resize(block, (size, *rows.shape[1:])))[: len(block)] for block in blocks]
    )
