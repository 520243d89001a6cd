"""Run blocks of rows on every core.

A block that stays in cache while it is used twice beats one pass of threaded BLAS over each use,
so the threads here are ours and BLAS runs on one thread inside them.
"""

import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

# Past this, threads mostly wait for the interpreter's lock.
_MAX_THREADS = 8
WORTH_THREADS = 2**18  # cells, from which a pass repays handing out its blocks
_state = threading.local()
_lock = threading.Lock()
_limiters: list[Any] = []


def thread_count() -> int:
    """Return how many threads a pass over blocks uses."""
    return min(os.process_cpu_count() or 1, _MAX_THREADS)


@cache
def _pool() -> ThreadPoolExecutor:
    # Until it has freed an array this large, glibc hands each block's temporaries back to the
    # system, and every pass then spends up to half its time on page faults.
    np.empty(2**24, np.uint8)
    return ThreadPoolExecutor(thread_count(), "mlmap", lambda: setattr(_state, "worker", True))


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial_blas() -> Generator[None]:
    """Keep BLAS on one thread, whose idle siblings would otherwise spin on our cores."""
    with _lock:  # the limit is process-wide: the first one in sets it, the last one out lifts it
        _limiters.append(_limiters[0] if _limiters else _controller().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            limiter = _limiters.pop()
            if not _limiters:
                limiter.restore_original_limits()


def map_blocks[T, R](function: Callable[[T], R], blocks: Sequence[T]) -> list[R]:
    """Return ``function(block)`` for each block, in order."""
    return fold_blocks(lambda block: [function(block)], blocks, lambda a, b: a + b)


def stream_blocks[T, R](function: Callable[[T], R], blocks: Sequence[T]) -> Iterator[R]:
    """Yield what `map_blocks` returns, with no more in memory than one result a thread."""
    for turn in row_slices(len(blocks), thread_count()):
        yield from map_blocks(function, blocks[turn])


def fold_blocks[T, R](
    function: Callable[[T], R], blocks: Sequence[T], add: Callable[[R, R], R]
) -> R:
    """Return the results of `function` on the blocks, combined by `add` in a fixed order."""

    def fold(share: Sequence[T]) -> R:
        with np.errstate(all="ignore"):  # a step too far gives NaN, and the solver deals with it
            result = function(share[0])
            for block in share[1:]:
                result = add(result, function(block))
            return result

    threads = 1 if len(blocks) == 1 else min(thread_count(), len(blocks))
    if threads == 1 or getattr(_state, "worker", False):
        return fold(blocks)
    edges = [len(blocks) * k // threads for k in range(threads + 1)]
    own, *others = (blocks[a:b] for a, b in pairwise(edges))
    with serial_blas():
        futures = [_pool().submit(fold, share) for share in others]
        try:
            _state.worker = True  # this thread takes a share too, which spares two hand-overs
            first = fold(own)
        finally:
            _state.worker = False
            wait(futures)
    rest = [future.result() for future in futures]
    for result in rest:
        first = add(first, result)
    return first


def compact(array: Any) -> Any:
    """Return `array`, or a copy of a NumPy view with gaps. Threads share the wait for memory."""
    if not isinstance(array, np.ndarray) or array.flags.forc:
        return array
    copy = np.empty_like(array)
    parts = even_slices(len(array), len(array), array.size > WORTH_THREADS)
    map_blocks(lambda rows: np.copyto(copy[rows], array[rows]), parts)
    return copy


def everywhere(test: Callable[[Any], Any], vector: Any) -> bool:
    """Whether `test` is true of every entry. Parts that stay in cache are tested on every core."""
    if len(vector) <= WORTH_THREADS:
        return bool(test(vector).all())
    parts = even_slices(len(vector), WORTH_THREADS // 2)
    return all(map_blocks(lambda rows: test(vector[rows]).all(), parts))


def row_slices(n_rows: int, size: int) -> list[slice]:
    """Cut `n_rows` into consecutive slices of at most `size`."""
    return [slice(start, min(start + size, n_rows)) for start in range(0, max(n_rows, 1), size)]


def even_slices(n_rows: int, most: int, shared: bool = True) -> list[slice]:
    """Cut `n_rows` into equal slices of at most `most`, and as many for each thread.

    Rows that fit in one slice are cut only if they are worth being `shared`.
    """
    count = max(-(-n_rows // most), 1)
    if (count > 1 or shared) and not getattr(_state, "worker", False):
        count += -count % thread_count()
    return row_slices(n_rows, max(-(-n_rows // count), 1))
