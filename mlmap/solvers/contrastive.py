"""Persistent contrastive divergence: optax steps on a gradient that Markov chains estimate."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from mlmap.objective.base import Array
from mlmap.objective.staging import evaluate, staged
from mlmap.solvers.progress import Progress

STRIDE = 50  # steps in one compiled call


def contrastive_divergence(
    loss: Callable[[Any, Any, Any], Any],
    move: Callable[[Any, Any, Any], Any],
    optimizer: Any,
    x: Array,
    chains: Any,
    rows: Array,
    batch_size: int,
    steps: int,
    seed: int,
    progress: Progress,
) -> Array:
    """Return the position after `steps`, rounded up to whole strides, or once it is not finite.

    ``move(x, chains, key)`` advances chains that leave the model at x unchanged, and the gradient
    of ``loss(x, batch, chains)`` estimates that of the negative log-posterior of one row.
    """

    def step(state: Any, given: Any) -> Any:
        x, memory, chains = state
        chains = move(x, chains, given[1])
        update, memory = optimizer.update(jax.grad(loss)(x, given[0], chains), memory, x)
        return (x + update, memory, chains), None

    def stride(state: Any, batches: Any, number: Any) -> Any:
        return lax.scan(step, state, (batches, jax.random.split(jax.random.key(number), STRIDE)))[0]

    random, state = np.random.default_rng(seed), (x, evaluate(optimizer.init, x), chains)
    run = staged(stride, state, np.empty((STRIDE, batch_size, rows.shape[1])), 0)
    order, needed = np.zeros(0, int), STRIDE * batch_size
    for _ in range(0, steps, STRIDE):
        while len(order) < needed:  # every row has its turn before any has another
            order = np.append(order, random.permutation(len(rows)))
        batches, order = rows[order[:needed].reshape(STRIDE, batch_size)], order[needed:]
        state = run(state, batches, random.integers(2**63))
        progress.step(count=STRIDE)
        if not np.isfinite(state[0]).all():
            break
    return state[0]
