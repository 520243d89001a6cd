"""One row's log-density, differentiated by JAX and compiled once for every size of problem."""

import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlmap.objective import kinks
from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.graph import trace
from mlmap.objective.workers import map_blocks, row_slices

_CHUNK = 512  # rows in each turn of the compiled loop, whose intermediate values stay in cache
# The most rows in one call, and the most cells of its result, which even a short call must clear.
_ROWS, _CELLS = 2**14, 2**17
_FEW_SLOTS = 4  # past this, second derivatives taken one slot at a time are slow to compile
_scratch = threading.local()
_cut = partial(lax.dynamic_slice, allow_negative_indices=False)
_put = partial(lax.dynamic_update_slice, allow_negative_indices=False)


class RowDensity:
    """``function(predictors, shared, columns)``, which gives the log-density of a single row.

    Its *slots* are the values it is differentiated in: the row's linear predictors, then the free
    values that all rows share.
    """

    def __init__(
        self, function: Callable[..., Any], n_predictors: int, n_shared: int, n_columns: int
    ) -> None:
        self.n_predictors, self.n_shared, self.n_columns = n_predictors, n_shared, n_columns
        self.n_slots = n_predictors + n_shared
        # The pairs of slots, in the order that their second derivatives come.
        self.pairs = [(i, j) for i in range(self.n_slots) for j in range(i + 1)]

        def flat(*values: Any) -> Any:
            return function(
                values[:n_predictors], values[n_predictors : self.n_slots], values[self.n_slots :]
            )

        scalars = [jax.ShapeDtypeStruct((), np.float64)] * (self.n_slots + n_columns)
        graph, self.constants = trace(flat, *scalars)
        self.graph = replace(graph, n_free=self.n_slots)
        self.sites = kinks.kink_sites(self.graph)
        self.widths: Array | None = None
        self.chunk = _CHUNK if self.graph.largest <= 32 else _CHUNK // 8  # a sum inside each row
        lines = 1 + self.n_slots + len(self.pairs)
        self.rows = min(max(_CELLS // lines // _CHUNK, 2) * _CHUNK, _ROWS)
        self._runs: dict[Any, Callable[..., Any]] = {}

    def rounded(self, widths: Array) -> "RowDensity":
        """Return the density with its kinks rounded to these widths."""
        twin = copy.copy(self)
        twin.widths = widths
        return twin

    def row(self, slots: Sequence[Any], columns: Sequence[Any], extras: Any = None) -> Any:
        """Return the log-density. JAX can trace this; `extras` is ``(constants, widths)``."""
        constants, widths = extras or (self.constants, self.widths)
        rules = None if widths is None else kinks.rounding(self.sites, widths)
        return self.graph(constants, [*slots, *columns], rules)[0]

    def derivatives(self, order: int, slots: Any, columns: Any, extras: Any) -> Any:
        """Return the value, the slopes and, for order 2, the `pairs`. JAX can trace this.

        At order 0 the function may return several values.
        """
        if order == 0:
            return self.graph(extras[0], [*slots, *columns])

        def slopes(slots: Any) -> Any:
            value, gradient = jax.value_and_grad(self.row)(slots, columns, extras)
            return gradient, (value, gradient)

        if order == 1:
            value, gradient = slopes(slots)[1]
            return [value, *gradient]
        if self.n_slots > _FEW_SLOTS:
            bends, (value, gradient) = jax.jacfwd(
                lambda vector: (jnp.stack((out := slopes(list(vector)))[0]), out[1]), has_aux=True
            )(jnp.stack(slots))
            return jnp.concatenate(
                [jnp.stack([value, *gradient]), bends[np.tril_indices(len(slots))]]
            )
        # One slot at a time, so that work on shared values alone is done once, not once a row.
        second = []
        for i in range(self.n_slots):
            _, bends, (value, gradient) = jax.jvp(
                lambda slot, i=i: slopes([*slots[:i], slot, *slots[i + 1 :]]),
                (slots[i],),
                (jnp.ones(()),),
                has_aux=True,
            )
            second += bends[: i + 1]
        return [value, *gradient, *second]

    def _kink_sizes(self, _: None, slots: Any, columns: Any, extras: Any) -> Any:
        return list(kinks.argument_sizes(self.graph, self.sites, extras[0], [*slots, *columns]))

    def _run(self, order: int | None) -> Callable[..., Any]:
        if order not in self._runs:
            function: Any = self._kink_sizes if order is None else self.derivatives
            k, size, chunk = self.n_predictors, self.rows, self.chunk
            starts = range(0, (k + self.n_columns) * size, size)

            def block(packed: Any, extras: Any) -> Any:
                *shared, turns = packed[starts.stop :]

                @jax.jit  # so that it is traced once, for its shapes and for the loop
                def lines(rows: Any) -> Any:
                    return jax.vmap(
                        lambda row: function(order, [*row[:k], *shared], row[k:], extras), 0, -1
                    )(rows)

                def turn(i: Any, table: Any) -> Any:
                    found = lines([_cut(packed, [at + i * chunk], [chunk]) for at in starts])
                    # One line at a time: a stack would fuse their work into one slow, scalar loop.
                    for j, line in enumerate(jax.tree.leaves(found)):
                        table = _put(table, line.astype(float).reshape(-1, chunk), [j, i * chunk])
                    return table

                shapes = jax.tree.leaves(lines.eval_shape([jnp.zeros(chunk)] * len(starts)))
                table = jnp.zeros((sum(shape.size for shape in shapes) // chunk, size))
                return lax.fori_loop(0, turns.astype(int), turn, table)

            self._runs[order] = compiled((self.graph.key, k, self.n_shared, order), block)
        return self._runs[order]

    def __call__(
        self, order: int | None, rows: Sequence[Array], shared: Array, n_rows: int
    ) -> Array:
        """Return `derivatives` for each row, given its predictors and then its columns.

        With no order, return the size of each kink's argument instead.
        """
        if n_rows <= self.rows:
            return self._once(order, rows, shared, n_rows)

        def part(at: slice) -> Array:
            given = [values[at] if len(values) > 1 else values for values in rows]
            return self._once(order, given, shared, at.stop - at.start)

        return np.concatenate(map_blocks(part, row_slices(n_rows, self.rows)), 1)

    def _once(self, order: int | None, rows: Sequence[Array], shared: Array, n_rows: int) -> Array:
        cells, turns = len(rows) * self.rows, -(-n_rows // self.chunk)
        packed = _aligned(cells + len(shared) + 1)
        table, packed[cells:-1], packed[-1] = packed[:cells].reshape(-1, self.rows), shared, turns
        for i, values in enumerate(rows):
            table[i, :n_rows] = values
        table[:, n_rows : turns * self.chunk] = table[:, :1]
        return np.asarray(self._run(order)(packed, (self.constants, self.widths)))[:, :n_rows]


def _aligned(size: int) -> Array:
    """Return this thread's buffer. JAX reads one that starts on a 64-byte boundary in place."""
    if len(getattr(_scratch, "buffer", ())) < size:
        raw = np.empty(size + 8)
        _scratch.buffer = raw[-raw.ctypes.data % 64 // 8 :]
    return _scratch.buffer[:size]
