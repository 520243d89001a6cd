"""The dense trust region for many small problems at once.

Members advance together under ``vmap``, and those that have finished drop out. This solver only
ever certifies a clear optimum: any member in doubt is left to the full treatment of a single fit.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective import special
from mlmap.objective.base import Array
from mlmap.objective.derivatives import Block, loss
from mlmap.objective.devices import Placement
from mlmap.objective.graph import Graph, compiled
from mlmap.objective.workers import map_blocks, row_slices
from mlmap.solvers.local import EPS, MISMATCH, filled, signs
from mlmap.solvers.progress import Progress
from mlmap.solvers.trust_region import descent, first_radius, resized

MAX_SIZE = 64  # parameters, past which single fits are as quick
_MAX_STEPS = 80
_CHUNK_ROWS = 2**14  # of all the members in one call, so that they stay in cache
_CLOSE, _PROBE, _CONDITION = 1e-15, 1e-3, 1e-7
_SEARCHING, _PROBING, _CLEAR, _DOUBTFUL = range(4)


class Members(NamedTuple):
    """Problems of one shape. Arrays of `block` that are `stacked` have a first axis of members."""

    graph: Graph
    block: Block
    stacked: Sequence[bool]
    start: Array


class State(NamedTuple):
    """One member's search. `trial` is where it is evaluated next."""

    x: Any
    value: Any
    gradient: Any
    hessian: Any
    peak: Any
    radius: Any
    trial: Any
    root: Any  # of the covariance at x
    phase: Any


def _expand(function: Any, x: Any) -> tuple[Any, Any, Any]:
    (value, gradient), along = jax.linearize(jax.value_and_grad(function), x)
    return value, gradient, jax.vmap(lambda direction: along(direction)[1])(jnp.eye(len(x)))


def _advance(graphs: Sequence[Graph], state: State, blocks: Sequence[Block]) -> State:
    """Evaluate a member's trial, accept or reject it, and choose the next."""

    def objective(x: Any) -> Any:
        return sum(loss(graph, x, block, special.RULES) for graph, block in zip(graphs, blocks))

    value, gradient, hessian = _expand(objective, state.trial)
    finite = jnp.isfinite(value + gradient.sum() + hessian.sum())
    step, first = state.trial - state.x, state.radius == 0
    promised = -step @ (state.gradient + state.hessian @ step / 2)
    ratio = jnp.where(promised < 1e3 * EPS * abs(value), 1.0, (state.value - value) / promised)
    ratio = jnp.where(finite, ratio, 0.0)
    # The probe of `is_quadratic`. The Hessian there is all but the optimum's, and is not kept.
    move = signs(len(step))
    change = (gradient - state.gradient - state.hessian @ step) @ state.root / _PROBE
    verdict = jnp.where((abs(change) < MISMATCH * abs(move)).all(), _CLEAR, _DOUBTFUL)

    taken = (state.phase == _SEARCHING) & finite & (first | (ratio > 1e-4))
    x, value, gradient, hessian = (
        jnp.where(taken, *pair) for pair in zip((state.trial, value, gradient, hessian), state)
    )
    peak = jnp.maximum(state.peak, jnp.sqrt(abs(jnp.diag(hessian))))
    scale = filled(peak, x, jnp)
    values, vectors = jnp.linalg.eigh(hessian / scale / scale[:, None])
    slopes, convex = gradient / scale @ vectors, values[0] > 0
    opening = jnp.where(
        convex, *(first_radius(x, scale, slopes, bold, jnp) for bold in (True, False))
    )
    length = jnp.linalg.norm(step * filled(state.peak, state.x, jnp))
    radius = jnp.where(first, opening, resized(state.radius, length, ratio, jnp))
    root = vectors / scale[:, None] / jnp.sqrt(values)
    close = convex & ((slopes**2 / values).sum() < _CLOSE * jnp.minimum(abs(value), 1.0))
    trial = jnp.where(
        close,
        x + _PROBE * root @ move,
        x + vectors @ descent(values, slopes, radius, jnp)[0] / scale,
    )
    phase = jnp.where(close, jnp.where(values[0] > _CONDITION, _PROBING, _DOUBTFUL), _SEARCHING)
    phase = jnp.where(
        state.phase == _PROBING, verdict, jnp.where(first & ~finite, _DOUBTFUL, phase)
    )
    new = State(x, value, gradient, hessian, peak, radius, trial, root, phase)
    return jax.tree.map(partial(jnp.where, state.phase < _CLEAR), new, state)


def solve_many(
    members: Members,
    priors: Sequence[tuple[Graph, Block]],
    placement: Placement | None,
    progress: Progress,
) -> tuple[Array, Array, Array, Array]:
    """Return each member's optimum, its value, its covariance root, and whether these are sure."""
    (count, size), block = members.start.shape, members.block
    graphs, others = [members.graph, *(graph for graph, _ in priors)], [b for _, b in priors]
    axes = Block(None, [0 if stacked else None for stacked in members.stacked], 0, None)
    key = (*(graph.key for graph in graphs), tuple(members.stacked), _advance)
    run = compiled(
        key, jax.vmap(lambda s, b, others: _advance(graphs, s, [b, *others]), (0, axes, None))
    )

    def block_of(chosen: Array, put: Any = lambda array, _: array) -> Block:
        arrays = [
            a if a is None else put(a[chosen] if own else a[...], own)
            for a, own in zip(block.arrays, members.stacked)
        ]
        return Block(block.constants, arrays, put(block.weights[chosen], True))

    vector, matrix = np.zeros((count, size)), np.zeros((count, size, size))
    start, number = members.start.astype(float), np.zeros(count)
    state = State(
        start, number, vector, matrix, vector, number, start, matrix, np.zeros(count, int)
    )
    state = State(*map(np.array, state))
    if placement is not None:  # a device is better kept full than spared finished members
        chosen = np.resize(np.arange(count), placement.rounded(count))
        placed, moved = (
            block_of(chosen, placement.put),
            State(*(placement.put(a[chosen], True) for a in state)),
        )
        for _ in range(_MAX_STEPS):
            moved = run(moved, placed, others)
            if np.asarray(moved.phase).min() >= _CLEAR:
                break
        state = State(*(np.asarray(array)[:count] for array in moved))
        progress.step(count=int((state.phase == _CLEAR).sum()))
    else:
        chunk = 2 ** int(
            np.log2(np.clip(min(_CHUNK_ROWS // block.weights.shape[1], 2 * count - 1), 1, 256))
        )

        def advance(chosen: Array) -> None:
            padded = np.resize(chosen, chunk)
            for whole, part in zip(
                state, run(State(*(a[padded] for a in state)), block_of(padded), others)
            ):
                whole[chosen] = np.asarray(part)[: len(chosen)]

        for _ in range(_MAX_STEPS):
            active = np.flatnonzero(state.phase < _CLEAR)
            if not len(active):
                break
            map_blocks(advance, [active[part] for part in row_slices(len(active), chunk)])
            progress.step(count=int((state.phase[active] == _CLEAR).sum()))
    slopes = np.einsum("bi,bij->bj", state.gradient, state.root)
    x = state.x - np.einsum("bij,bj->bi", state.root, slopes)
    return x, state.value - (slopes**2).sum(1) / 2, state.root, state.phase == _CLEAR
