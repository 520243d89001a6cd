"""The objective of any user function, differentiated whole by JAX."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, reduce
from typing import Any

import numpy as np

from mlmap.objective import devices, kinks
from mlmap.objective.base import Array, Curvature, Likelihood, Point, is_even, unit_columns
from mlmap.objective.derivatives import Block, Derivatives, differences, estimate_diagonal
from mlmap.objective.graph import Graph
from mlmap.objective.pieces import Ones
from mlmap.objective.probes import index_out_of_range, seems_independent
from mlmap.objective.program import Program
from mlmap.objective.workers import compact, fold_blocks, map_blocks, row_slices, stream_blocks
from mlmap.randomness import generator

_BLOCK_BYTES = 4 * 2**20  # so that the gradient's second read of a block comes from cache
_MAX_BLOCK = 8192


class FunctionLikelihood(Likelihood):
    """Minus the weighted sum of what a `Program` returns.

    Independent rows are taken in blocks whose size is a power of two, so that one compilation
    serves many lengths of data. Any other function gets its data whole. With a `placement`, the
    blocks are computed on those devices, and stay there if they fit.
    """

    def __init__(
        self,
        program: Program,
        weights: Array | None = None,
        placement: devices.Placement | None = None,
    ) -> None:
        self.program, self.size, self.placement = program, program.size, placement
        self.arrays, self.length, self.weights = program.arrays, program.length, weights
        self.widths: Array | None = None
        self._cut(self._block_size())

    def _cut(self, block_size: int) -> None:
        part = self.program.part(block_size)
        self.block_size, self.independent = block_size, part is not None
        self.n_rows = self.program.n_values and self.length
        self.traced = part or self.program.whole
        if self.placement is not None and not self.independent:
            self.placement = self.placement.first
        self.derivatives = Derivatives(self.traced.graph, self.size, self.placement is not None)

    @property
    def _row_bytes(self) -> int:
        pairs = zip(self.arrays, self.program.by_row)
        return max(sum(a.nbytes // len(a) for a, by_row in pairs if by_row and a is not None), 1)

    def _block_size(self) -> int:
        if self.placement is None:
            # A row also needs room for the largest value that it makes, and for that one's slope.
            made = 16 * self.program.whole.graph.largest // max(self.program.length, 1)
            most = np.clip(_BLOCK_BYTES // (self._row_bytes + made), 256, _MAX_BLOCK)
            most = most if self.length <= most else max(most, 16 * self.program.overhead)
        elif any(map(devices.is_resident, self.arrays)):
            return self.placement.rounded(self.length)
        else:
            most = max(devices.PIECE_BYTES * len(self.placement.devices) // self._row_bytes, 1)
        size = 2 ** min(int(np.log2(most)), max(4, (self.length - 1).bit_length()))
        return size if self.placement is None else self.placement.rounded(size)

    def _with(self, **changes: Any) -> FunctionLikelihood:
        twin = copy.copy(self)
        twin.__dict__.pop("_kept_blocks", None)
        twin.__dict__.update(changes)
        return twin

    def as_function(self) -> FunctionLikelihood:
        return self

    def whole(self) -> tuple[Graph, Block]:
        """Return the graph of all the data, and that data as one block on the host."""
        weights = np.ones(()) if self.weights is None else self.weights
        return self.program.whole.graph, Block(self.program.whole.constants, self.arrays, weights)

    def placed(self, placement: devices.Placement | None) -> FunctionLikelihood:
        """Return the likelihood on these devices."""
        twin = self._with(placement=placement)
        if placement is not None:
            twin._cut(twin._block_size())
        return twin

    def with_rows(
        self, arrays: list[Any], length: int, weights: Array | None
    ) -> FunctionLikelihood:
        """Return the likelihood of other rows. They must be `independent`."""
        twin = self._with(arrays=arrays, length=length, weights=weights)
        # A slightly smaller block would not repay its compilation.
        size = twin._block_size()
        twin._cut(
            self.block_size if self.placement is None and 1 < self.block_size // size < 4 else size
        )
        return twin

    def take(self, rows: slice | Array) -> FunctionLikelihood:
        weights = None if self.weights is None else self.weights[rows]
        arrays = [compact(array) for array in self.program.select(self.arrays, rows)]
        return self.with_rows(arrays, Ones(self.length).take(rows).n_rows, weights)

    def can_thin(self, n_rows: int) -> bool:
        return self.independent and n_rows >= max(1000, 20 * self.size, self.program.overhead)

    @property
    def _slices(self) -> list[slice]:
        return (
            row_slices(self.length, self.block_size)
            if self.independent
            else [slice(0, self.length)]
        )

    @cached_property
    def _kept_blocks(self) -> list[Block] | None:
        """The blocks, made once, unless they are too many for the device to hold."""
        moving = self.placement is not None and not any(map(devices.is_resident, self.arrays))
        if moving and self.independent and not self.placement.holds(self._row_bytes * self.length):
            return None
        if moving:  # several threads move host data faster than one
            return map_blocks(self._block, self._slices)
        return [self._block(rows) for rows in self._slices]

    def blocks(self) -> Iterator[Block]:
        return iter(self._kept_blocks or map(self._block, self._slices))

    def _block(self, rows: slice) -> Block:
        arrays, weights = self.arrays, np.ones(()) if self.weights is None else self.weights[rows]
        weights = weights[0, ...] if is_even(weights) else weights
        if self.independent:
            chosen: slice | Array = rows
            if rows.stop - rows.start < self.block_size or not weights.all():
                weights = np.pad(
                    np.broadcast_to(weights, rows.stop - rows.start),
                    (0, self.block_size - rows.stop + rows.start),
                )
                # A row that does not count is replaced by one that does, as 0 × NaN is NaN.
                stand_in = 0 if self.weights is None else self.weights.argmax()
                chosen = np.where(weights > 0, rows.start + np.arange(self.block_size), stand_in)
            if isinstance(chosen, np.ndarray) or self.block_size < self.length:
                arrays = self.program.select(arrays, chosen)
            if self.placement is None:
                fresh = [a if a is None else np.asarray(a).view() for a in arrays]
                return Block(
                    self.traced.constants, fresh, weights * np.ones(self.block_size), self.widths
                )
        # Moved once, not at every call. Even on the host, JAX copies an array that is not aligned.
        put = (self.placement or devices.Placement((devices.host(),))).put
        return Block(
            [put(constant, False) for constant in self.traced.constants],
            [
                put(array, by_row and self.independent)
                for array, by_row in zip(arrays, self.program.by_row)
            ],
            put(weights, bool(weights.ndim) and self.independent),
            self.widths,
        )

    def _sum(self, function: Callable[[Block], Array]) -> Array:
        if self.placement is not None and len(self.placement.devices) > 1:
            # In one order, as devices that start their all-reduces in different orders deadlock.
            return reduce(operator.add, map(function, self.blocks()))
        if self._kept_blocks is None:
            return fold_blocks(lambda rows: function(self._block(rows)), self._slices, operator.add)
        return fold_blocks(function, self._kept_blocks, operator.add)

    def _each(
        self, function: Callable[[Block], Array], run: Any = stream_blocks
    ) -> Iterable[Array]:
        if self.placement is None and self._kept_blocks:
            return run(function, self._kept_blocks)
        return map(function, self.blocks())

    def slope(self, x: Array) -> Point:
        cheap = self.derivatives.cheap and not self.costly_curvature
        if cheap and self.caveat is None and len(self._slices) == 1:
            return self._curve(x, np.zeros((self.size, 0)))[0]
        return self._once(x)

    def _once(self, x: Array) -> Point:
        slope = self._sum(lambda block: self.derivatives.slope(x, block))
        return Point(x, float(slope[-1]), slope[:-1])

    def _curve(self, x: Array, directions: Array) -> tuple[Point, Array]:
        if self.caveat is None:
            try:
                stack = self._sum(lambda block: self.derivatives.curve(x, block, directions))
                return Point(x, float(stack[0, -1]), stack[0, :-1]), stack[1:, :-1].T
            except NotImplementedError, TypeError:
                self._once(x)  # raises if even the gradient is missing
                self.caveat = (
                    f"JAX has no second derivative for {self.program.label}, so curvature comes "
                    "from differences of its gradient."
                )
        return self._once(x), differences(self._once, x, directions)

    def expand(self, x: Array) -> Point:
        point, hessian = self._curve(x, np.eye(self.size))
        if point.finite and not np.isfinite(hessian).all():  # as a power of zero in a loop has
            hessian = differences(self._once, x, np.eye(self.size))
        return point._replace(hessian=(hessian + hessian.T) / 2)

    def curvature(self, x: Array) -> Curvature:
        def times(directions: Array) -> Array:
            return self._curve(x, directions)[1]

        return Curvature(
            times,
            lambda: estimate_diagonal(times, self.size),
            lambda index: times(unit_columns(self.size, index))[index],
        )

    @property
    def costly_curvature(self) -> bool:
        cells = max(self.length, self.traced.graph.largest * len(self._slices))
        # Rows that depend on each other have no subsample to take the first steps on.
        heavy = not self.independent and self.size > 2 and self.size * self.traced.effort > 2**22
        return heavy or (self.size > 8 and self.size * cells > 2**21)

    def log_densities(self, x: Array) -> Array:
        def of(block: Block) -> Array:
            return np.atleast_1d(self.derivatives.values(x, block))

        values = list(self._each(of, map_blocks))
        return np.concatenate(values)[: self.length if self.independent else None]

    def scores(self, x: Array, basis: Array) -> Iterator[tuple[slice, Array]]:
        found = self._each(lambda block: self.derivatives.scores(x, block, basis))
        return ((rows, part[: rows.stop - rows.start]) for rows, part in zip(self._slices, found))

    def reweighted(self, weights: Array) -> FunctionLikelihood:
        return self._with(weights=weights)

    def is_piecewise_linear(self, x: Array, among: Array) -> bool:
        """Whether it has kinks and, near `x`, only a slope in each coordinate marked in `among`."""
        if not among.any() or not kinks.kink_sites(self.traced.graph):
            return False
        rows = self.thinned(11) or self
        # Both points are off `x`, which may itself be on a kink.
        nudge = 1e-10 * among * (1 + abs(x)) * generator(0).uniform(1, 2, len(x))
        near, far = (rows.slope(x + k * nudge).gradient[among] for k in (1, 2))
        return bool(near.any() and (near == far).all())  # a group may have no slope, or no rows

    def kink_sizes(self, x: Array) -> Array | None:
        has_kinks = kinks.kink_sites(self.traced.graph)
        return self.derivatives.kink_sizes(x, next(self.blocks())) if has_kinks else None

    def rounded(self, widths: Array) -> FunctionLikelihood:
        return self._with(widths=widths)

    def require_independent(self, x: Array, purpose: str) -> None:
        if not self.independent and not seems_independent(self.program, self.log_densities, x):
            fault = (
                "mixes rows (through a lag, a mean or a cumulative sum, say) or reads rows that "
                "are not in data."
                if self.n_rows
                else "returns a total that is not a plain sum over the rows of data."
            )
            raise ValueError(
                f"{purpose} needs one log-density a row that depends on that row alone, but "
                f"{self.program.label} {fault}"
            )

    def check_indices(self, x: Array) -> None:
        """Raise if the function indexes an array out of range."""
        for block in self.blocks() if self.traced.graph.uses("gather") else ():
            found = index_out_of_range(self.derivatives, x, block)
            if found:
                raise ValueError(
                    f"{self.program.label} reads index {found[0]} of an array of length "
                    f"{found[1]}, which is out of range. Group codes must count from 0."
                )
