"""Run a function of one row over any number of rows, with one compilation for them all."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.devices import aligned
from mlmap.objective.workers import even_slices, map_blocks

_CHUNK = 512  # rows in each turn of the compiled loop, whose intermediate values stay in cache
_ROWS, _CELLS = 2**16, 2**19  # the most rows in one call, and the cells that it may fill
_SHARED = 2**14  # rows, past which threads share them
_scratch = threading.local()
_cut = partial(lax.dynamic_slice, allow_negative_indices=False)
_put = partial(lax.dynamic_update_slice, allow_negative_indices=False)


class RowLoop:
    """``function(row, shared, extras)``, with so many `lines` of values going in and coming out.

    The buffers have one size, and the loop's length is an argument. `largest` is the number of
    cells in the largest value that a row makes.
    """

    def __init__(
        self, key: Hashable, function: Callable[..., Any], lines: tuple[int, int], largest: int
    ) -> None:
        n_in, self.n_out = lines
        size = self.rows = min(max(_CELLS // max(lines) // _CHUNK, 2) * _CHUNK, _ROWS)
        chunk = self.chunk = _CHUNK if largest <= 32 else _CHUNK // 8
        self.cells = max(_CELLS, self.n_out * size)

        def loop(table: Any, packed: Any, extras: Any) -> Any:
            *shared, turns = packed[n_in * size :]

            def turn(i: Any, table: Any) -> Any:
                rows = [_cut(packed, [j * size + i * chunk], [chunk]) for j in range(n_in)]
                found = jax.vmap(lambda row: function(row, shared, extras), 0, -1)(rows)
                # One line at a time: a stack would fuse their work into one slow, scalar loop.
                at = i * chunk * self.n_out
                for line in jax.tree.leaves(found):
                    table, at = _put(table, line.astype(float).ravel(), [at]), at + line.size
                return table

            return lax.fori_loop(0, turns.astype(int), turn, table)

        self.run = compiled(key, loop, donated=(0,))

    def __call__(self, rows: Sequence[Array], shared: Array, extras: Any, n_rows: int) -> Array:
        """Return the values, one line each. A line of `rows` may hold one value for all."""
        found = np.empty((self.n_out, -(-n_rows // self.chunk), self.chunk))
        if n_rows <= min(self.rows, _SHARED):
            self._fill(found, rows, shared, extras, n_rows)
        else:

            def part(turns: slice) -> None:
                at = slice(turns.start * self.chunk, min(turns.stop * self.chunk, n_rows))
                given = [values[at] if len(values) > 1 else values for values in rows]
                self._fill(found[:, turns], given, shared, extras, at.stop - at.start)

            map_blocks(part, even_slices(found.shape[1], self.rows // self.chunk))
        return found.reshape(self.n_out, -1)[:, :n_rows]

    def _fill(
        self, found: Array, rows: Sequence[Array], shared: Array, extras: Any, n_rows: int
    ) -> None:
        cells, turns = len(rows) * self.rows, found.shape[1]
        packed = _buffer(cells + len(shared) + 1)
        lines, packed[cells:-1], packed[-1] = packed[:cells].reshape(-1, self.rows), shared, turns
        for i, values in enumerate(rows):
            lines[i, :n_rows] = values
        lines[:, n_rows : turns * self.chunk] = lines[:, :1]
        # This thread's last table is written over, as clearing a new one costs more than few rows.
        table = vars(_scratch).pop("table", None)
        table = np.zeros(self.cells) if table is None or table.size != self.cells else table
        # Under a user's mesh the table would differ in type from its lines.
        with nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None):
            table = self.run(table, packed, extras)
        filled, _scratch.table = np.asarray(table)[: found.size], table
        found.swapaxes(0, 1)[:] = filled.reshape(turns, self.n_out, self.chunk)


def _buffer(size: int) -> Array:
    """Return this thread's buffer."""
    if len(getattr(_scratch, "buffer", ())) < size:
        _scratch.buffer = aligned((size,))
    return _scratch.buffer[:size]
