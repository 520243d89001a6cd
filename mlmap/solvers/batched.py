"""Solve many small problems at once: decide where they start, and which advance together."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled, jitted
from mlmap.objective.devices import Placement
from mlmap.objective.limits import LIMITS, Limits
from mlmap.objective.members import Expander, Members, TracedMembers
from mlmap.objective.workers import map_blocks, thread_count
from mlmap.solvers.progress import Progress
from mlmap.solvers.stepping import CLEAR, State, advanced, initial, trial_of

MAX_SIZE = 64  # parameters, past which single fits are as quick
_MAX_STEPS = 80
_PILOTS = 64
_UNSTARTED = 64  # members with no first step, whose single fits would cost another compilation
# Apart from the model, so that all of them share it.
_advance = jitted(jax.vmap(partial(advanced, xp=jnp)))


class Optima(NamedTuple):
    """Each member's optimum, its value, its covariance root, and whether these are sure."""

    x: Array
    value: Array
    root: Array
    clear: Array


def solve_many(
    members: Members,
    priors: Sequence[Any],
    placement: Placement | None,
    progress: Progress,
) -> Optima:
    """Minimise each member from its start."""
    state = _searched(members, priors, placement, progress, None)
    # A row's density finds its own limits, and a graph needs another compilation for them.
    if isinstance(members, TracedMembers) and np.isinf(state.value).sum() > _UNSTARTED:
        state = _searched(members, priors, placement, Progress(False), LIMITS)
    slopes = np.einsum("bi,bij->bj", state.gradient, state.root)
    x = state.x - np.einsum("bij,bj->bi", state.root, slopes)
    value = state.value - (slopes**2).sum(1) / 2
    return Optima(x * state.owned, value, state.root, state.phase == CLEAR)


def _searched(
    members: Members,
    priors: Sequence[Any],
    placement: Placement | None,
    progress: Progress,
    limits: Limits | None,
) -> State:
    if placement is not None and isinstance(members, TracedMembers):
        return _on_device(members.compiled(priors, limits), members, placement, progress)
    search = partial(_on_host, partial(members.expander, priors, limits), members)
    return _with_pilots(search, members, progress)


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
    losses = state.value / members.weights.sum(1)
    odd = np.flatnonzero((state.phase == CLEAR) & (losses > losses[pilots[clear]].max()))
    for field, again in zip(state, search(odd, lazy[odd], quiet)):
        field[odd] = again
    return state


def _on_host(
    expander: Callable[[], Expander],
    members: Members,
    places: Array,
    table: Array,
    progress: Progress,
) -> State:
    """Advance the members of `table` in place, a few on each thread.

    One that has finished gives its seat to the next. Each thread has its own members, so that
    their company, and with it their rounding, is the same in every run.
    """
    size, n_seats = members.start.shape[1], members.n_seats
    threads = min(thread_count(), -(-len(table) // n_seats))
    steps, stopped = np.zeros(len(table), int), threading.Event()

    def serve(waiting: Iterator[int]) -> None:
        seated, expand = np.array(list(islice(waiting, n_seats))), expander()
        while len(seated) and not stopped.is_set():
            lines = table[seated].T.copy()
            found = expand(places[seated], trial_of(lines, size).T)
            lines = advanced(lines, np.moveaxis(found, 0, -1).copy())
            table[seated], steps[seated] = lines.T, steps[seated] + 1
            progress.step(count=int((lines[-1] == CLEAR).sum()))
            over = np.flatnonzero((lines[-1] >= CLEAR) | (steps[seated] >= _MAX_STEPS))
            others = list(islice(waiting, len(over)))
            seated[over[: len(others)]] = others
            seated = np.delete(seated, over[len(others) :])

    def work(first: int) -> None:
        try:
            serve(iter(range(first, len(table), threads)))
        except BaseException:  # or an interrupt would wait for the other threads' last member
            stopped.set()
            raise

    if threads:
        map_blocks(work, range(threads))
    return State.of(table, size)


def _on_device(
    expand: Callable[..., Array], members: TracedMembers, placement: Placement, progress: Progress
) -> State:
    """Advance all the members at once: a device is better kept full than spared finished ones."""
    count, size = members.start.shape
    trials = compiled((trial_of, size), lambda table: trial_of(table.T, size).T)
    padded = placement.rounded(count)
    chosen = slice(None) if padded == count else np.resize(np.arange(count), padded)
    block = members.block_of(chosen, placement.put)
    table = placement.put(initial(members.start[chosen]), True)
    for _ in range(_MAX_STEPS):
        table = _advance(table, expand(trials(table), block))
        if np.asarray(table[:, -1]).min() >= CLEAR:
            break
    state = State.of(np.array(table)[:count], size)
    progress.step(count=int((state.phase == CLEAR).sum()))
    return state
