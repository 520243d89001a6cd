"""Members that are each some rows of one `LinearLikelihood`, or each give it another response.

Their rows go through its density's own loop, end to end, so that no shape needs a compilation.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from mlmap.objective.base import Array, times_weights, total
from mlmap.objective.derivatives import Block
from mlmap.objective.limits import Limits
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.members import Expander, Members, TracedMembers, is_small

type _Slot = tuple[Array, slice]  # a design, as (members, columns, rows), and its coordinates


class LinearMembers(Members):
    """Members that have the rows in their line of `index`, or all, and any response in `Y`."""

    def __init__(
        self,
        rows: LinearLikelihood,
        weights: Array,
        start: Array,
        index: Array | None = None,
        Y: Array | None = None,
    ) -> None:
        self.rows, self.weights, self.start, self.index, self.Y = rows, weights, start, index, Y

    @classmethod
    def of(
        cls, rows: LinearLikelihood, Y: Array, start: Array, counted: Any = 1.0
    ) -> LinearMembers:
        """Return a member for each line of `Y`, in which only the `counted` cells have weight."""
        weights = counted * (1.0 if rows.weights is None else rows.weights)
        return cls(rows, np.broadcast_to(weights, Y.shape), start, Y=Y)

    def in_best_form(self, priors: Sequence[Any], on_device: bool, many: bool) -> Members | None:
        """Return the members as they are best solved together, or None if single fits do better.

        Only `many` of them are worth a compilation.
        """
        if not on_device:
            if not is_small(self.weights.shape[1], self.start.shape[1]):
                return None
            if all(isinstance(_rows_of(prior), LinearLikelihood) for prior in priors):
                return self
        return self._traced() if many else None

    def _traced(self) -> TracedMembers | None:
        """Return the same members as a graph, unless its rows cannot be shown to be independent."""
        program = self.rows.as_function().program
        if self.index is None:
            place = len(program.arrays) - len(self.rows.columns)  # the response is the first column
            stacked = [k == place and self.Y is not None for k in range(len(program.arrays))]
            arrays = [self.Y if own else array for own, array in zip(stacked, program.arrays)]
            traced = program.whole
        else:
            arrays = program.select(program.arrays, self.index)
            traced, stacked = program.part(self.index.shape[1]), program.by_row
        if traced is None:
            return None
        block = Block(traced.constants, arrays, self.weights)
        return TracedMembers(traced.graph, block, stacked, self.start)

    def own(self, places: Array) -> list[Array]:
        if self.index is None:
            return [self.weights[places], *([] if self.Y is None else [self.Y[places]])]
        rows = self.rows.take(self.index[places].ravel())
        return [self.weights[places], *_arrays(rows, len(places))]

    @cached_property
    def _shared(self) -> list[Array]:
        """The rest of the `_arrays`, after those that are each member's `own`."""
        return _arrays(self.rows, 1)[self.Y is not None :] if self.index is None else []

    def _differentiated(self, own: list[Array], x: Array) -> tuple[list[_Slot], Array]:
        """Return the slots, and the rows' densities and derivatives as (lines, members, rows)."""
        arrays, slots, lines, size = iter([*own, *self._shared]), [], [], 0
        columns = list(islice(arrays, len(self.rows.columns)))
        for (_, count, offset), design in zip(self.rows.chain.groups, arrays):
            offset = None if offset is None else next(arrays)
            for _ in range(count):
                part = slice(size, size := size + design.shape[1])
                line = np.vecmat(x[:, part], design)
                slots.append((design, part))
                lines.append(line if offset is None else line + offset)
        rows = [np.broadcast_to(line, lines[0].shape).ravel() for line in (*lines, *columns)]
        found = self.rows.density.unshared(2, rows, np.zeros(0), len(rows[0]))
        return slots, found.reshape(-1, *lines[0].shape)

    def _expanded(self, own: list[Array], x: Array) -> Array:
        weights, *own = (array[: len(x)] for array in own)
        (slots, rows), size = self._differentiated(own, x), x.shape[1]
        rows, found = times_weights(rows, weights), np.zeros((len(x), size + 1, size + 1))
        found[:, -1, -1] = rows[0].sum(1)
        for (design, part), slopes in zip(slots, rows[1:]):
            found[:, -1, part] = np.matvec(design, slopes)
        for (i, j), bends in zip(self.rows.density.pairs, rows[1 + len(slots) :]):
            (a, down), (b, across) = slots[i], slots[j]
            block = (a * bends[:, None]) @ b.mT
            found[:, down, across], found[:, across, down] = block, block.mT
        return -found

    def expander(self, priors: Sequence[Any], limits: Limits | None) -> Expander:
        seat, others = self.seating(), self._of_priors(priors)
        return lambda places, x: total(
            [self._expanded(seat(places), x), *(one._expanded([one.weights], x) for one in others)]
        )

    def _of_priors(self, priors: Sequence[Any]) -> list[LinearMembers]:
        return [LinearMembers(_rows_of(prior), np.ones((1, 1)), self.start) for prior in priors]

    def log_priors(self, priors: Sequence[Any], x: Array) -> Array:
        return total([one._differentiated([], x)[1][0].sum(1) for one in self._of_priors(priors)])

    def score_products(self, places: Array, x: Array, bases: Array) -> tuple[Array, Array]:
        weights, *own = self.own(places)
        slots, rows = self._differentiated(own, x)
        moves = [bases[:, part].mT @ design for design, part in slots]
        scores = total([move * slopes[:, None] for move, slopes in zip(moves, rows[1:])])
        scores = times_weights(scores, np.sqrt(weights)[:, None])
        return scores @ scores.mT, times_weights(rows[0], weights).sum(1)


def _rows_of(prior: Any) -> Any:
    return getattr(prior, "rows", prior)


def _arrays(rows: LinearLikelihood, count: int) -> list[Array]:
    """Return the columns, then each design and any offset, of `count` members' rows in turn."""
    length = rows.n_rows // count
    arrays: list[Array] = [column.reshape(count, length) for column in rows.columns]
    for design, _, offset in rows.chain.groups:
        arrays.append(design.toarray().T.reshape(design.width, count, length).swapaxes(0, 1))
        arrays += [] if offset is None else [offset.reshape(count, length)]
    return arrays
