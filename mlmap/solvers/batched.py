"""The dense trust region for many small problems at once.

Members advance together under ``vmap``, and those that have finished drop out. This solver only
ever certifies a clear optimum: any member in doubt is left to the full treatment of a single fit.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective import special
from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.derivatives import Block, linearised, local_loss
from mlmap.objective.devices import Placement, aligned_copy, rows_of
from mlmap.objective.graph import Graph
from mlmap.objective.workers import map_blocks, thread_count
from mlmap.solvers.local import EPS, agrees, can_probe, filled, signs
from mlmap.solvers.progress import Progress
from mlmap.solvers.trust_region import LEAP, descent, first_radius, resized

MAX_SIZE = 64  # parameters, past which single fits are as quick
_MAX_STEPS = 80
_CHUNK_ROWS = 2**15  # of all the members in one call, so that they stay in cache
_PILOTS = 64
_CLOSE, _PROBE, _CONDITION = 1e-13, 1e-3, 1e-7
_SEARCHING, _PROBING, _CLEAR, _DOUBTFUL = range(4)


class Members(NamedTuple):
    """Problems of one shape. Arrays of `block` that are `stacked` have a first axis of members."""

    graph: Graph
    block: Block
    stacked: Sequence[bool]
    start: Array

    @property
    def axes(self) -> Any:
        """The block's axes of members, for ``vmap``."""
        return Block(None, [0 if stacked else None for stacked in self.stacked], 0)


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
    witness: Any  # a point nearby, which shows whether the quadratic model holds
    its_gradient: Any
    phase: Any

    @classmethod
    def of(cls, table: Any, size: int) -> State:
        """Return views of a table of members: one array is quicker to pass than many."""
        parts, start = [], 0
        for rank in _RANKS:
            part = table[..., start : (start := start + size**rank)]
            parts.append(part.reshape(table.shape[:-1] + (size,) * rank))
        return cls(*parts)


_RANKS = State(1, 0, 1, 2, 1, 0, 1, 2, 1, 1, 0)


def _evaluate(graphs: Sequence[Graph], x: Any, blocks: Sequence[Block]) -> Any:
    """Return a member's Hessian with its gradient under it, and the value in the last column."""

    def objective(x: Any) -> Any:
        return sum(local_loss(g, x, block, special.BATCH_RULES) for g, block in zip(graphs, blocks))

    def slope(x: Any) -> Any:
        return jnp.append(*jax.value_and_grad(objective)(x)[::-1])

    return jnp.vstack(linearised(slope, x, jnp.eye(len(x)))[::-1])


def _advance(line: Any, found: Any) -> Any:
    """Accept or reject a member's trial, given what was `found` there, and choose the next."""
    state = State.of(line, len(found) - 1)
    value, gradient, hessian = found[-1, -1], found[-1, :-1], found[:-1, :-1]
    finite = jnp.isfinite(value + gradient.sum() + hessian.sum())
    step, first = state.trial - state.x, jnp.isinf(state.value)
    promised = -step @ (state.gradient + state.hessian @ step / 2)
    ratio = jnp.where(promised < 1e3 * EPS * abs(value), 1.0, (state.value - value) / promised)
    ratio = jnp.where(finite, ratio, 0.0)
    taken = (state.phase == _SEARCHING) & finite & (first | (ratio > 1e-4))
    # The witness is the probe of `is_quadratic`, or until then the start of the last long step.
    probed, is_long = state.phase == _PROBING, taken & ~first & (promised > _PROBE**2 / 10)
    witness, its_gradient = (
        jnp.where(probed, probe, jnp.where(is_long, last, kept))
        for probe, last, kept in [
            (state.trial, state.x, state.witness),
            (gradient, state.gradient, state.its_gradient),
        ]
    )
    x, value, gradient, hessian = (
        jnp.where(taken, *pair) for pair in zip((state.trial, value, gradient, hessian), state)
    )
    peak = jnp.maximum(state.peak, jnp.sqrt(abs(jnp.diag(hessian))))
    scale = filled(peak, x, jnp)
    values, vectors = jnp.linalg.eigh(hessian / scale / scale[:, None])
    slopes, convex = gradient / scale @ vectors, values[0] > 0
    opening = jnp.where(
        convex,
        first_radius(x, scale, slopes, True, jnp),
        first_radius(x, scale, slopes, False, jnp),
    )
    length = jnp.linalg.norm(step * filled(state.peak, state.x, jnp))
    opening = jnp.where(state.radius > 0, state.radius, opening)
    radius = jnp.where(first, opening, resized(state.radius, length, ratio, jnp))
    root = vectors / scale[:, None] / jnp.sqrt(values)
    # Close, or after a step so small that Newton's method must have squared it, at rounding level.
    left, unit = (slopes**2 / values).sum(), jnp.minimum(abs(value), 1.0)
    close = convex & (
        (left < _CLOSE * unit) | (~first & (jnp.maximum(left, promised) < 100 * _CLOSE * unit))
    )
    wary = (slopes**2 / abs(values)).sum() > unit  # of negative curvature, while there is slope
    stride = vectors @ descent(jnp.where(wary, abs(values), values), slopes, radius, jnp)[0] / scale
    stride /= jnp.maximum((abs(stride) / (LEAP * (1 + abs(x)))).max(), 1.0)
    trial = x + jnp.where(close, _PROBE * root @ signs(len(x)), stride)
    move = (witness - x) @ hessian @ root
    holds = can_probe(move, abs(gradient @ root).max())
    holds &= agrees((its_gradient - gradient) @ root, move, move)
    lost = (first & ~finite) | (close & ~(values[0] > _CONDITION))
    phase = jnp.select(
        [lost, (close | probed) & holds, probed, close],
        [_DOUBTFUL, _CLEAR, _DOUBTFUL, _PROBING],
        _SEARCHING,
    )
    new = State(
        x, value, gradient, hessian, peak, radius, trial, root, witness, its_gradient, phase
    )
    return jnp.where(state.phase < _CLEAR, jnp.concatenate([a.ravel() for a in new]), line)


def solve_many(
    members: Members,
    priors: Sequence[tuple[Graph, Block]],
    placement: Placement | None,
    progress: Progress,
) -> tuple[Array, Array, Array, Array]:
    """Return each member's optimum, its value, its covariance root, and whether these are sure."""
    graphs, others = [members.graph, *(graph for graph, _ in priors)], [b for _, b in priors]
    size = members.start.shape[1]

    def one(line: Any, block: Block, others: Any) -> Any:
        return _evaluate(graphs, State.of(line, size).trial, [block, *others])

    key = (*(graph.key for graph in graphs), tuple(members.stacked), _evaluate)
    evaluate = compiled(key, jax.vmap(one, (0, members.axes, None)))
    advance = compiled(_advance, jax.vmap(_advance))  # apart, as every model shares it

    def run(table: Array, block: Block) -> Array:
        return advance(table, evaluate(table, block, others))

    if placement is not None:
        state = _on_device(run, members, placement, progress)
    else:
        search, everyone = partial(_on_host, run, members), np.arange(len(members.start))
        state = search(everyone, _best_opening(search, members.start), progress)
    slopes = np.einsum("bi,bij->bj", state.gradient, state.root)
    x = state.x - np.einsum("bij,bj->bi", state.root, slopes)
    return x, state.value - (slopes**2).sum(1) / 2, state.root, state.phase == _CLEAR


def _best_opening(search: Callable[..., State], start: Array) -> Array:
    """Return a table that starts at the typical optimum of a few members, and steps as far as
    theirs lie from it, if from there they all reach their own again.

    A lazy start costs as many steps as the rest of the search, and members resemble each other.
    """
    lazy = _initial(start)
    if len(start) < 8 * _PILOTS or (start != start[0]).any():
        return lazy
    pilots = np.linspace(0, len(start) - 1, _PILOTS).astype(int)
    first = search(pilots, lazy[pilots], Progress(False))
    clear = first.phase == _CLEAR
    if clear.mean() < 0.5:
        return lazy
    centre = np.median(first.x[clear], 0)
    moves = (first.x - centre) * np.sqrt(abs(first.hessian.diagonal(0, 1, 2)))
    reach = 1.5 * np.median(np.linalg.norm(moves[clear], axis=1))
    typical = _initial(np.broadcast_to(centre, start.shape), max(reach, 1.0))
    again = search(pilots, typical[pilots], Progress(False))
    clear &= again.phase == _CLEAR
    distances = np.linalg.solve(first.root[clear], (again.x - first.x)[clear, :, None])
    return typical if clear.mean() > 0.5 and (abs(distances) < 1e-3).all() else lazy


def _initial(start: Array, radius: float = 0.0) -> Array:
    """Return a table of members before their first step. With no `radius`, each finds its own."""
    count, size = start.shape
    table = np.zeros((count, sum(size**rank for rank in _RANKS)))
    state = State.of(table, size)
    state.x[:] = state.trial[:] = state.witness[:] = start
    state.value[:], state.radius[:] = np.inf, radius
    return table


def _block_of(members: Members, chosen: Any, put: Callable[[Any, bool], Any]) -> Block:
    pairs = zip(members.block.arrays, members.stacked)
    arrays = [a if a is None else put(rows_of(a, chosen if own else ...), own) for a, own in pairs]
    return Block(members.block.constants, arrays, put(members.block.weights[chosen], True))


def _on_host(
    run: Callable[..., Array], members: Members, places: Array, table: Array, progress: Progress
) -> State:
    """Advance a few members on each thread. One that has finished gives its seat to the next."""
    whole = members.block
    most = min(_CHUNK_ROWS // whole.weights.shape[1], 2 * len(members.start) - 1)
    n_seats = 2 ** int(np.log2(np.clip(most, 1, 256)))
    waiting, lock = iter(range(len(table))), threading.Lock()

    def called(count: int) -> list[int]:
        with lock:
            return list(islice(waiting, count))

    def serve() -> None:
        if not (first := called(n_seats)):
            return
        seated, steps = np.resize(first, n_seats), np.zeros(n_seats, int)
        block, taken = (
            _block_of(members, places[seated], lambda a, _: aligned_copy(a)),
            np.arange(len(first)),
        )
        own = [*compress(zip(block.arrays, whole.arrays), members.stacked)]
        own = [pair for pair in (*own, (block.weights, whole.weights)) if pair[0] is not None]
        while len(taken):
            table[seated[taken]] = lines = np.asarray(run(table[seated], block))[taken]
            steps += 1
            over = (lines[:, -1] >= _CLEAR) | (steps[taken] >= _MAX_STEPS)
            progress.step(count=int((lines[:, -1] == _CLEAR).sum()))
            others = called(int(over.sum()))
            freed = taken[over][: len(others)]
            seated[freed], steps[freed], taken = others, 0, np.concatenate([taken[~over], freed])
            for seats, array in own if others else ():
                seats[freed] = rows_of(array, places[others])

    def work(_: int) -> None:
        try:
            serve()
        finally:  # or an interrupt would wait until the other threads had solved every member
            called(len(table))

    map_blocks(work, range(min(thread_count(), -(-len(table) // n_seats))))
    return State.of(table, members.start.shape[1])


def _on_device(
    run: Callable[..., Array], members: Members, placement: Placement, progress: Progress
) -> State:
    """Advance all the members at once: a device is better kept full than spared finished ones."""
    count = len(members.start)
    padded = placement.rounded(count)
    chosen = slice(None) if padded == count else np.resize(np.arange(count), padded)
    block = _block_of(members, chosen, placement.put)
    table = placement.put(_initial(members.start[chosen]), True)
    for _ in range(_MAX_STEPS):
        table = run(table, block)
        if np.asarray(table[:, -1]).min() >= _CLEAR:
            break
    state = State.of(np.array(table)[:count], members.start.shape[1])
    progress.step(count=int((state.phase == _CLEAR).sum()))
    return state
