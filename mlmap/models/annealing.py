"""Annealed importance sampling, which estimates a partition function and draws from its model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from scipy.special import logsumexp, softmax

from mlmap.models.spaces import Walk
from mlmap.objective.base import Array
from mlmap.objective.staging import staged
from mlmap.solvers.progress import Progress

_STRIDE = 50  # temperatures in one compiled call


class LogPartition(NamedTuple):
    """The log of Z. An exact one has no `stderr`, and infinitely many `effective` chains."""

    value: float
    stderr: float = 0.0
    effective: float = np.inf

    @classmethod
    def from_weights(cls, log_weights: Array) -> LogPartition:
        """Return the log of the mean weight, and its error from their spread."""
        n, effective = len(log_weights), 1 / (softmax(log_weights) ** 2).sum()
        stderr = np.sqrt(max(n / effective - 1, 0.0) / (n - 1))
        return cls(float(logsumexp(log_weights) - np.log(n)), float(stderr), float(effective))


class Bridge(NamedTuple):
    """Densities that lead from a normalised base, at ``beta = 0``, to ``exp(-energy)`` at 1."""

    draw: Callable[[int, np.random.Generator], Walk]  # from the base
    log_density: Callable[[Any, Any, Any], Any]  # of params, beta and a batch of states
    move: Callable[[Any, Any, Walk, Any], Walk]  # of params, beta, a walk and a key


def anneal(
    bridge: Bridge,
    params: Any,
    walk: Walk,
    betas: Array,
    random: np.random.Generator,
    progress: Progress,
) -> tuple[Walk, Array]:
    """Carry a walk from ``betas[0]`` to ``betas[-1]``, and return it with its log-weights."""

    def stride(params: Any, state: Any, before: Any, after: Any, number: Any) -> Any:
        def step(state: Any, given: Any) -> Any:
            (walk, weights), (before, after, key) = state, given
            weights += bridge.log_density(params, after, walk[0])
            weights -= bridge.log_density(params, before, walk[0])
            return (bridge.move(params, after, walk, key), weights), None

        keys = jax.random.split(jax.random.key(number), _STRIDE)
        return lax.scan(step, state, (before, after, keys))[0]

    betas = np.pad(betas, (0, (1 - len(betas)) % _STRIDE), "edge")
    state = walk, np.zeros(len(walk[0]))
    run = staged(stride, params, state, betas[:_STRIDE], betas[:_STRIDE], 0)
    for before, after in zip(betas[:-1].reshape(-1, _STRIDE), betas[1:].reshape(-1, _STRIDE)):
        state = run(params, state, before, after, random.integers(2**63))
        progress.step(count=_STRIDE)
    # A state of infinite energy has no weight.
    return state[0], np.where(np.isnan(state[1]), -np.inf, state[1])
