"""One row's log-density, differentiated by JAX and compiled once for every size of problem."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective import kinks
from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.graph import trace
from mlmap.objective.special import table_of
from mlmap.objective.workers import row_slices

_ROWS = 4096  # rows a call: fewer would mostly pay for dispatch, more would slow small fits
_IN_FLIGHT = 16  # calls, which overlap with the dispatch of the next
_FEW_SLOTS = 4  # past this, second derivatives taken one slot at a time are slow to compile
_scratch = threading.local()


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

        def flat(*values: Any) -> Any:
            return function(
                values[:n_predictors], values[n_predictors : self.n_slots], values[self.n_slots :]
            )

        scalars = [jax.ShapeDtypeStruct((), np.float64)] * (self.n_slots + n_columns)
        self.graph, self.constants = trace(flat, *scalars)
        self.sites = kinks.kink_sites(self.graph, self.n_slots)
        self.widths: Array | None = None
        self.rows = _ROWS if self.graph.largest <= 32 else _ROWS // 16  # a sum inside each row
        self._runs: dict[Any, Callable[..., Any]] = {}

    def rounded(self, widths: Array) -> "RowDensity":
        """Return the density with its kinks rounded to these widths."""
        twin = copy.copy(self)
        twin.widths = widths
        return twin

    def lengthened(self) -> "RowDensity":
        """Return the density for data so long that compiling for more rows a call pays."""
        twin = copy.copy(self)
        twin.rows = 4 * _ROWS if self.rows == _ROWS else self.rows
        return twin

    def pairs(self) -> list[tuple[int, int]]:
        """Return the pairs of slots, in the order that their second derivatives come."""
        return [(i, j) for i in range(self.n_slots) for j in range(i + 1)]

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
        if (order, self.rows) not in self._runs:
            function: Any = self._kink_sizes if order is None else self.derivatives
            k, size = self.n_predictors, self.rows

            def block(packed: Any, extras: Any) -> Any:
                table = packed[: (k + self.n_columns) * size].reshape(-1, size)
                shared = list(packed[table.size :])

                def one(row: Any) -> Any:
                    return function(order, [*row[:k], *shared], row[k:], extras)

                lines = jax.vmap(one, out_axes=-1)(list(table))
                return table_of(lines) if isinstance(lines, list) else lines

            self._runs[order, size] = compiled(
                (self.graph.key, k, self.n_shared, order, size), block
            )
        return self._runs[order, self.rows]

    def __call__(
        self, order: int | None, rows: Sequence[Array], shared: Array, n_rows: int
    ) -> Array:
        """Return `derivatives` for each row, given its predictors and then its columns.

        With no order, return the size of each kink's argument instead.
        """
        run, extras, size = self._run(order), (self.constants, self.widths), self.rows
        cells, parts = len(rows) * size, row_slices(n_rows, size)
        buffers = _aligned(min(len(parts), _IN_FLIGHT), cells + len(shared))
        results: list[Any] = []
        for k, part in enumerate(parts):
            if k >= len(buffers):  # its buffer is free once the earlier call has finished
                results[k - len(buffers)].block_until_ready()
            packed, count = buffers[k % len(buffers)], part.stop - part.start
            table, packed[cells:] = packed[:cells].reshape(-1, size), shared
            for line, values in zip(table, rows):
                line[:count] = values[part] if len(values) > 1 else values
            if count < size:
                table[:, count:] = table[:, :1]
            results.append(run(packed, extras))
        lines = [np.asarray(r)[:, : part.stop - part.start] for r, part in zip(results, parts)]
        return lines[0] if len(lines) == 1 else np.concatenate(lines, 1)


def _aligned(count: int, size: int) -> Array:
    """Return this thread's buffers. JAX reads one that starts on a 64-byte boundary in place."""
    stride = -(-size // 8) * 8
    if len(getattr(_scratch, "buffer", ())) < count * stride:
        raw = np.empty(count * stride + 8)
        _scratch.buffer = raw[-raw.ctypes.data % 64 // 8 :]
    return _scratch.buffer[: count * stride].reshape(count, stride)[:, :size]
