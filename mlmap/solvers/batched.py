"""Solve many small problems at once: decide where they start, and which advance together."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress, islice
from typing import Any, NamedTuple

import jax
import numpy as np

from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled, jitted
from mlmap.objective.derivatives import Block
from mlmap.objective.devices import Placement, aligned_copy, rows_of
from mlmap.objective.graph import Graph
from mlmap.objective.limits import LIMITS, Limits
from mlmap.objective.workers import in_background, map_blocks, thread_count
from mlmap.solvers.progress import Progress
from mlmap.solvers.stepping import CLEAR, State, advanced, expanded, initial

MAX_SIZE = 64  # parameters, past which single fits are as quick
_MAX_STEPS = 80
_CHUNK_ROWS = 2**15  # of all the members in one call, so that they stay in cache
_PILOTS = 64
_UNSTARTED = 64  # members with no first step, whose single fits would cost another compilation
_advance = jitted(jax.vmap(advanced))  # apart from the model, so that all of them share it


class Members(NamedTuple):
    """Problems of one shape. Arrays of `block` that are `stacked` have a first axis of members."""

    graph: Graph
    block: Block
    stacked: Sequence[bool]
    start: Array  # NaN for a coordinate that a member lacks, which is then 0 in its model

    @property
    def axes(self) -> Any:
        """The block's axes of members, for ``vmap``."""
        return Block(None, [0 if stacked else None for stacked in self.stacked], 0)

    @property
    def n_seats(self) -> int:
        """How many go into one call on the host."""
        most = min(_CHUNK_ROWS // self.block.weights.shape[1], 2 * len(self.start) - 1)
        return 2 ** int(np.log2(np.clip(most, 1, 256)))

    def block_of(self, chosen: Any, put: Callable[[Any, bool], Any]) -> Block:
        """Return the block of some members. `put` gets each array, and whether it is stacked."""
        pairs = zip(self.block.arrays, self.stacked)
        arrays = [
            a if a is None else put(rows_of(a, chosen if own else ...), own) for a, own in pairs
        ]
        return Block(self.block.constants, arrays, put(self.block.weights[chosen], True))


def solve_many(
    members: Members,
    priors: Sequence[tuple[Graph, Block]],
    placement: Placement | None,
    progress: Progress,
) -> tuple[Array, Array, Array, Array]:
    """Return each member's optimum, its value, its covariance root, and whether these are sure."""
    state = _searched(members, priors, placement, progress, None)
    if np.isinf(state.value).sum() > _UNSTARTED:
        state = _searched(members, priors, placement, Progress(False), LIMITS)
    slopes = np.einsum("bi,bij->bj", state.gradient, state.root)
    x = state.x - np.einsum("bij,bj->bi", state.root, slopes)
    return x * state.owned, state.value - (slopes**2).sum(1) / 2, state.root, state.phase == CLEAR


def _searched(
    members: Members,
    priors: Sequence[tuple[Graph, Block]],
    placement: Placement | None,
    progress: Progress,
    limits: Limits | None,
) -> State:
    graphs, others = [members.graph, *(graph for graph, _ in priors)], [b for _, b in priors]
    size = members.start.shape[1]

    def one(line: Any, block: Block, others: Any) -> Any:
        blocks = [block._replace(limits=limits), *others]
        return expanded(graphs, State.of(line, size), blocks)

    key = (*(graph.key for graph in graphs), tuple(members.stacked), limits, expanded)
    evaluate = compiled(key, jax.vmap(one, (0, members.axes, None)))

    def run(table: Array, block: Block) -> Array:
        return _advance(table, evaluate(table, block, others))

    if placement is not None:
        return _on_device(run, members, placement, progress)
    _compile_meanwhile(members.n_seats, size)
    return _with_pilots(partial(_on_host, run, members), members, progress)


@cache
def _compile_meanwhile(count: int, size: int) -> None:
    """Compile the step on another core, while this one compiles the model."""
    in_background(_advance, initial(np.zeros((count, size))), np.zeros((count, size + 1, size + 1)))


def _with_pilots(search: Callable[..., State], members: Members, progress: Progress) -> State:
    """Search from the typical optimum of a few members, if from there they reach their own again.

    A lazy start costs as many steps as the rest of the search, and members resemble each other.
    """
    start, everyone, quiet = members.start, np.arange(len(members.start)), Progress(False)
    lazy = initial(start)
    if len(start) < 8 * _PILOTS or (start != start[0]).any():
        return search(everyone, lazy, progress)
    pilots = np.linspace(0, len(start) - 1, _PILOTS).astype(int)
    first = search(pilots, lazy[pilots], quiet)
    if (clear := first.phase == CLEAR).mean() <= 0.5:
        return search(everyone, lazy, progress)
    centre = np.median(first.x[clear], 0)
    moves = (first.x - centre) * np.sqrt(abs(first.hessian.diagonal(0, 1, 2)))
    reach = 1.5 * np.median(np.linalg.norm(moves[clear], axis=1))
    table = initial(np.broadcast_to(centre, start.shape), max(reach, 1.0))
    state = search(everyone, table, progress)
    clear &= state.phase[pilots] == CLEAR
    distances = np.linalg.solve(first.root[clear], (state.x[pilots] - first.x)[clear, :, None])
    if clear.mean() <= 0.5 or not (abs(distances) < 1e-3).all():
        return search(everyone, lazy, quiet)
    # The pilots do not speak for a member that fits worse than any of them.
    losses = state.value / members.block.weights.sum(1)
    odd = np.flatnonzero((state.phase == CLEAR) & (losses > losses[pilots[clear]].max()))
    for field, again in zip(state, search(odd, lazy[odd], quiet)):
        field[odd] = again
    return state


def _on_host(
    run: Callable[..., Array], members: Members, places: Array, table: Array, progress: Progress
) -> State:
    """Advance the members of `table` in place, a few on each thread.

    One that has finished gives its seat to the next, so each one's rows are copied only once.
    """
    whole, n_seats = members.block, members.n_seats
    waiting, lock = iter(range(len(table))), threading.Lock()

    def called(count: int) -> list[int]:
        with lock:
            return list(islice(waiting, count))

    def serve() -> None:
        if not (first := called(n_seats)):
            return
        seated, steps = np.resize(first, n_seats), np.zeros(n_seats, int)
        block = members.block_of(places[seated], lambda array, _: aligned_copy(array))
        taken = np.arange(len(first))
        own = [*compress(zip(block.arrays, whole.arrays), members.stacked)]
        own = [pair for pair in (*own, (block.weights, whole.weights)) if pair[0] is not None]
        while len(taken):
            table[seated[taken]] = lines = np.asarray(run(table[seated], block))[taken]
            steps += 1
            over = (lines[:, -1] >= CLEAR) | (steps[taken] >= _MAX_STEPS)
            progress.step(count=int((lines[:, -1] == CLEAR).sum()))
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

    map_blocks(work, range(min(thread_count(), len(table) // n_seats + 1)))
    return State.of(table, members.start.shape[1])


def _on_device(
    run: Callable[..., Array], members: Members, placement: Placement, progress: Progress
) -> State:
    """Advance all the members at once: a device is better kept full than spared finished ones."""
    count = len(members.start)
    padded = placement.rounded(count)
    chosen = slice(None) if padded == count else np.resize(np.arange(count), padded)
    block = members.block_of(chosen, placement.put)
    table = placement.put(initial(members.start[chosen]), True)
    for _ in range(_MAX_STEPS):
        table = run(table, block)
        if np.asarray(table[:, -1]).min() >= CLEAR:
            break
    state = State.of(np.array(table)[:count], members.start.shape[1])
    progress.step(count=int((state.phase == CLEAR).sum()))
    return state
