"""One row's log-density, differentiated by JAX and compiled once for every size of problem."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective import kinks
from mlmap.objective.base import Array
from mlmap.objective.graph import trace
from mlmap.objective.limits import LIMITS, Limits, held_at_limits
from mlmap.objective.poles import guarded
from mlmap.objective.row_loop import RowLoop
from mlmap.objective.special import SHORT_RULES
from mlmap.objective.varying import generalised

_FEW_SLOTS = 4  # past this, second derivatives taken one slot at a time are slow to compile


class RowDensity:
    """``function(predictors, shared, columns)``, which gives the log-density of a single row.

    Its *slots* are the values it is differentiated in: the row's linear predictors, then the free
    values that all rows share. A `shortcut` is the same function where it is not NaN, and quicker.
    A function that is not `trusted` may have a value, but no derivative, in a row at a limit.
    A `barrier` falls to -∞ at the walls beyond which the function is NaN.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        n_predictors: int,
        n_shared: int,
        n_columns: int,
        shortcut: RowDensity | None = None,
        trusted: bool = True,
        barrier: RowDensity | None = None,
    ) -> None:
        self.n_predictors, self.n_shared, self.n_columns = n_predictors, n_shared, n_columns
        self.shortcut, self.trusted, self.barrier = shortcut, trusted, barrier
        self.n_slots = n_predictors + n_shared
        # The pairs of slots, in the order that their second derivatives come.
        self.pairs = [(i, j) for i in range(self.n_slots) for j in range(i + 1)]

        def flat(*values: Any) -> Any:
            return function(
                values[:n_predictors], values[n_predictors : self.n_slots], values[self.n_slots :]
            )

        scalars = [jax.ShapeDtypeStruct((), np.float64)] * (self.n_slots + n_columns)
        # The graph is kept, and must not remember a mesh that the user has set.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            graph, self.constants = trace(flat, *scalars)
            self._by_row = graph.arguments[:n_predictors] + graph.arguments[self.n_slots :]
            self.graph = guarded(replace(graph, n_free=self.n_slots), self._by_row)
        if not trusted:
            self.graph, numbers = generalised(self.graph)
            self.constants += numbers
        self.sites = kinks.kink_sites(self.graph)
        self.widths: Array | None = None
        self.n_constant = 0  # of the last columns
        self._runs: dict[Any, RowLoop] = {}

    def rounded(self, widths: Array) -> RowDensity:
        """Return the density with its kinks rounded to these widths."""
        twin = copy.copy(self)
        twin.widths = widths
        return twin

    def with_constants(self, count: int) -> RowDensity:
        """Return the density for rows that agree in their last `count` columns.

        Work on those is then done once, not once a row.
        """
        twin = copy.copy(self)
        twin.n_constant, twin.shortcut = (
            count,
            self.shortcut and self.shortcut.with_constants(count),
        )
        return twin

    @property
    def unshared(self) -> RowDensity:
        """The density of rows that each have shared values of their own, as further predictors."""
        twin = copy.copy(self)
        twin.n_predictors, twin.n_shared, twin.n_constant = self.n_slots, 0, 0
        twin.shortcut = self.shortcut and self.shortcut.unshared
        return twin

    def row(self, slots: Sequence[Any], columns: Sequence[Any], extras: Any = None) -> Any:
        """Return the log-density. JAX can trace this; `extras` is constants, widths and limits."""
        constants, widths, limits = extras or (self.constants, self.widths, None)
        rules = {} if extras is None else SHORT_RULES  # a caller with no `extras` has its own
        if widths is not None:
            rules = {**rules, **kinks.rounding(self.sites, widths)}
        if limits is not None:
            of_rows = self.graph.following(self._by_row)
            rules = held_at_limits(self.graph, of_rows, constants, [*slots, *columns], rules)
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

    def _kink_sizes(self, slots: Any, columns: Any, extras: Any) -> Any:
        return list(kinks.argument_sizes(self.graph, self.sites, extras[0], [*slots, *columns]))

    def _loop(self, order: int | None) -> RowLoop:
        function: Callable[..., Any]
        if order is None:
            function, lines = self._kink_sizes, len(self.sites)
        else:
            values = sum(math.prod(self.graph.shape(i)) for i in self.graph.outputs)
            function = partial(self.derivatives, order)
            lines = values + self.n_slots * (order > 0) + len(self.pairs) * (order > 1)
        k, m = self.n_predictors, self.n_shared
        return RowLoop(
            (self.graph.key, k, m, order, self.n_constant),
            lambda row, alike, extras: function(
                [*row[:k], *alike[:m]], [*row[k:], *alike[m:]], extras
            ),
            (k + self.n_columns - self.n_constant, lines),
            self.graph.largest,
        )

    def _run(
        self,
        order: int | None,
        rows: Sequence[Array],
        alike: Array,
        n_rows: int,
        limits: Limits | None = None,
    ) -> Array:
        if (key := (order, self.n_shared, self.n_constant)) not in self._runs:
            self._runs[key] = self._loop(order)
        return self._runs[key](rows, alike, (self.constants, self.widths, limits), n_rows)

    def __call__(
        self, order: int | None, rows: Sequence[Array], shared: Array, n_rows: int
    ) -> Array:
        """Return `derivatives` for each row, given its predictors and then its columns.

        With no order, return the size of each kink's argument instead.
        """
        if self.n_constant:
            rows, constants = rows[: -self.n_constant], rows[-self.n_constant :]
            shared = np.array([*shared, *(column[0] for column in constants)])
        if order is None:
            return self._run(order, rows, shared, n_rows)
        found = (self.shortcut or self)._run(order, rows, shared, n_rows)

        def again(wanted: Array, limits: Limits | None) -> None:
            if len(left := np.flatnonzero(wanted)):  # only then is another form compiled
                lines = [line[left] if len(line) > 1 else line for line in rows]
                found[:, left] = self._run(order, lines, shared, len(left), limits)

        if self.shortcut is not None:
            again(~np.isfinite(found.sum(0)), None)
        if order and not (self.trusted or math.isfinite(found.sum())):
            again(np.isfinite(found[0]) & ~np.isfinite(found.sum(0)), LIMITS)
        return found
