"""Sums and maxima over all labellings of many chains at once.

Chains are laid end to end in lanes of equal length, so there is next to no padding. Arrays are
(steps, lanes, ...), and a chain starts wherever a step is not `linked` to the one before.
"""

import heapq
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlmap.objective.base import Array

_STEPS = 64  # at least, if there are tokens enough: longer lanes fill more evenly


class Lanes(NamedTuple):
    """Which token is in each cell, or -1 for none, and whether it follows the cell before."""

    tokens: Array
    linked: Array

    @classmethod
    def of(cls, lengths: Array, multiple: int = 1) -> Lanes:
        """Pack chains of these lengths into a number of lanes that is a `multiple`."""
        count = _rounded(max(int(lengths.sum() // lengths.max(initial=_STEPS)) // multiple, 1))
        loads = [(0, lane) for lane in range(count * multiple)]
        places = np.zeros((len(lengths), 2), int)
        for chain in np.argsort(-lengths, kind="stable").tolist():
            places[chain] = load, lane = loads[0]
            heapq.heapreplace(loads, (load + int(lengths[chain]), lane))
        tokens = np.full((_rounded(max(max(loads)[0], 1)), len(loads)), -1)
        linked, order = np.zeros(tokens.shape, bool), np.arange(lengths.sum())
        position = order - np.repeat(lengths.cumsum() - lengths, lengths)
        steps, lanes = np.repeat(places, lengths, 0).T
        tokens[steps + position, lanes], linked[steps + position, lanes] = order, position > 0
        return cls(tokens, linked)

    def spread(self, values: Array) -> Array:
        """Return each token's values in its cell, and zeros in the empty cells."""
        return np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])[self.tokens]

    def gathered(self, cells: Array) -> Array:
        """Invert `spread`."""
        filled = self.tokens >= 0
        return cells[filled][np.argsort(self.tokens[filled])]


def _rounded(size: int) -> int:
    """Round up to one of sixteen sizes in each doubling, so that compiled code is reused."""
    unit = 1 << max(size.bit_length() - 5, 0)
    return -(-size // unit) * unit


def log_normalisers(scores: Any, transitions: Any, linked: Any) -> Any:
    """Return a term for each cell. A chain's terms add up to its log partition function.

    This is the forward algorithm on probabilities, rescaled at each step, which needs a matrix
    product where logarithms would need an exponential for each pair of labels.
    """
    highest = lax.stop_gradient(transitions.max())
    moves = jnp.exp(transitions - highest)
    tops = lax.stop_gradient(scores.max(-1))

    @partial(
        jax.checkpoint, prevent_cse=False
    )  # repeating a step is quicker than storing its parts
    def step(belief: Any, cell: Any) -> Any:
        odds, follows = cell
        mass = jnp.where(follows[:, None], belief @ moves, 1.0) * odds
        total = mass.sum(-1, keepdims=True)
        return mass * (1 / total), total[:, 0]

    cells = jnp.exp(scores - tops[..., None]), linked
    totals = lax.scan(step, jnp.ones(scores.shape[1:]), cells)[1]
    return jnp.log(totals) + tops + linked * highest


def path_scores(scores: Any, transitions: Any, linked: Any, labels: Any) -> Any:
    """Return each cell's term in the score of one labelling."""
    chosen = labels[..., None] == jnp.arange(scores.shape[-1])
    moves = transitions[jnp.roll(labels, 1, 0), labels]
    return jnp.where(chosen, scores, 0.0).sum(-1) + jnp.where(linked, moves, 0.0)


def viterbi(scores: Array, transitions: Array, linked: Array) -> Array:
    """Return the label of each cell in its chain's highest-scoring labelling."""
    best, sources = scores[0], np.zeros(scores.shape, np.int32)
    for step in range(1, len(scores)):
        # A new chain follows the best end of the last, which adds a constant to all its paths.
        options = best[:, None, :] + linked[step, :, None, None] * transitions.T
        sources[step] = options.argmax(-1)
        best = options.max(-1) - best.max(-1, keepdims=True) + scores[step]
    labels, lanes = np.empty(linked.shape, int), np.arange(linked.shape[1])
    labels[-1] = best.argmax(-1)
    for step in range(len(scores) - 1, 0, -1):
        labels[step - 1] = sources[step, lanes, labels[step]]
    return labels
