"""The objective of any user function, differentiated whole by JAX."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mlmap.objective import kinks
from mlmap.objective.base import Array, Curvature, Likelihood, Objective, Point, unit_columns
from mlmap.objective.derivatives import Block, Derivatives
from mlmap.objective.inspection import index_out_of_range
from mlmap.objective.program import Program
from mlmap.objective.workers import fold_blocks, row_slices
from mlmap.randomness import generator

_BLOCK_BYTES = 4 * 2**20  # so that the gradient's second read of a block comes from cache
_MAX_BLOCK = 16_384


class FunctionLikelihood(Likelihood):
    """Minus the weighted sum of what a `Program` returns.

    Independent rows are taken in blocks whose size is a power of two, so that one compilation
    serves many lengths of data. Any other function gets its data whole.
    """

    def __init__(self, program: Program, weights: Array | None = None) -> None:
        self.program, self.size, self.n_rows = program, program.size, program.n_values
        self.arrays, self.length, self.weights = program.arrays, program.length, weights
        self.widths: Array | None = None
        self.block_size = self._block_size()
        part = program.part(self.block_size)
        self.independent = part is not None
        self.traced = part or program.whole
        self.derivatives = Derivatives(self.traced.graph, self.size)

    def _block_size(self) -> int:
        pairs = zip(self.arrays, self.program.by_row)
        row_bytes = sum(8 * a.size // len(a) for a, by_row in pairs if by_row and a is not None)
        largest = np.clip(_BLOCK_BYTES // max(row_bytes, 1), 256, _MAX_BLOCK)
        return 2 ** min(int(np.log2(largest)), max(4, (self.length - 1).bit_length()))

    def _with(self, **changes: Any) -> "FunctionLikelihood":
        twin = copy.copy(self)
        twin.__dict__.pop("blocks", None)
        twin.__dict__.update(changes)
        return twin

    @cached_property
    def blocks(self) -> list[Block]:
        if self.independent:
            return [self._block(rows) for rows in row_slices(self.length, self.block_size)]
        weights = np.ones(()) if self.weights is None else self.weights
        return [self._whole(Block(self.traced.constants, self.arrays, weights, self.widths))]

    @staticmethod
    def _whole(block: Block) -> Block:
        with jax.enable_x64(True):  # moved once, not at every call
            return jax.device_put(jax.tree.map(lambda array: array[...], block))

    def _block(self, rows: slice) -> Block:
        weights = np.zeros(self.block_size)
        weights[: rows.stop - rows.start] = 1.0 if self.weights is None else self.weights[rows]
        chosen: slice | Array = rows
        if not weights.all():
            # A row that does not count is replaced by one that does, as 0 × NaN is NaN.
            stand_in = 0 if self.weights is None else self.weights.argmax()
            chosen = np.where(weights > 0, rows.start + np.arange(self.block_size), stand_in)
        arrays = [a if a is None else a[...] for a in self.program.select(self.arrays, chosen)]
        return Block(self.traced.constants, arrays, weights, self.widths)

    def _sum(self, function: Callable[[Block], Array]) -> Array:
        return fold_blocks(function, self.blocks, operator.add)

    def slope(self, x: Array) -> Point:
        if self.derivatives.cheap and self.caveat is None:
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
            except (NotImplementedError, TypeError):
                self._once(x)  # raises if even the gradient is missing
                self.caveat = (
                    f"JAX has no second derivative for {self.program.label}, so curvature comes "
                    "from differences of its gradient."
                )
        return self._once(x), _differences(self._once, x, directions)

    def expand(self, x: Array) -> Point:
        point, hessian = self._curve(x, np.eye(self.size))
        if point.finite and not np.isfinite(hessian).all():  # as x**b has at x = 0
            hessian = _differences(self._once, x, np.eye(self.size))
        return point._replace(hessian=(hessian + hessian.T) / 2)

    def curvature(self, x: Array) -> Curvature:
        def times(directions: Array) -> Array:
            return self._curve(x, directions)[1]

        return Curvature(
            times,
            lambda: _estimate_diagonal(times, self.size),
            lambda index: times(unit_columns(self.size, index))[index],
        )

    @property
    def costly_curvature(self) -> bool:
        return self.size > 8 and self.size * self.length > 2**21

    def log_densities(self, x: Array) -> Array:
        values = [np.atleast_1d(self.derivatives.values(x, block)) for block in self.blocks]
        return np.concatenate(values)[: self.length if self.independent else None]

    def scores(self, x: Array, basis: Array) -> Iterator[tuple[slice, Array]]:
        size = self.block_size if self.independent else self.length
        for rows, block in zip(row_slices(self.length, size), self.blocks):
            yield rows, self.derivatives.scores(x, block, basis)[: rows.stop - rows.start]

    def reweighted(self, weights: Array) -> "FunctionLikelihood":
        return self._with(weights=weights)

    def thinned(self, stride: int) -> Objective | None:
        length = len(range(0, self.length, stride))
        if not self.independent or length < max(self.block_size // 4, 2000, 20 * self.size):
            return None
        every = np.ones(self.length) if self.weights is None else self.weights
        weights = every[::stride]
        if not weights.any():
            return None
        arrays = self.program.select(self.arrays, np.arange(0, self.length, stride))
        weights = weights * (every.sum() / weights.sum())
        return self._with(arrays=arrays, length=length, weights=weights)

    def smoothed(self, points: Sequence[Array]) -> Callable[[float], Objective] | None:
        if not kinks.kink_sites(self.traced.graph, 1):
            return None
        unit = kinks.unit_widths([self.derivatives.kink_sizes(x, self.blocks[0]) for x in points])
        return lambda width: self._with(widths=width * unit)

    def minibatches(self, size: int) -> Callable[[Array, Array], Point]:
        traced = self.program.part(size) or self.program.resized(size)
        derivatives = Derivatives(traced.graph, self.size)

        def slope(x: Array, rows: Array) -> Point:
            weights = np.ones(size) if self.weights is None else self.weights[rows]
            block = Block(traced.constants, self.program.select(self.arrays, rows), weights)
            result = derivatives.slope(x, block)
            return Point(x, float(result[-1]), result[:-1])

        return slope

    def require_independent(self, x: Array, purpose: str) -> None:
        if not self.independent and not self._seems_independent(x):
            raise ValueError(
                f"{purpose} needs one log-density a row that depends on that row alone, but "
                f"{self.program.label} "
                + (
                    "mixes rows (through a lag, a mean or a cumulative sum, say) or reads rows "
                    "that are not in data."
                    if self.n_rows
                    else "returns a total that is not a plain sum over the rows of data."
                )
            )

    def _seems_independent(self, x: Array) -> bool:
        """Compare a random half of the rows, on their own, with their values in the whole."""
        if self.n_rows is None or not any(self.program.by_row):
            return False
        random = generator(0)
        rows = random.permutation(self.length)[: max(1, min(self.length // 2, 1024))]
        try:
            traced = self.program.resized(len(rows))
        except (TypeError, ValueError, IndexError):
            return False
        block = Block(traced.constants, self.program.select(self.arrays, rows), np.ones(()))
        for spread in (1e-1, 1e-3, 1e-6):  # a parameter at zero can hide a lag
            moved = x + spread * random.standard_normal(self.size) * (abs(x) + 0.1)
            whole = self.log_densities(moved)[rows]
            alone = Derivatives(traced.graph, self.size).values(moved, block)
            if np.isfinite(whole).all():
                return alone.shape == whole.shape and np.allclose(alone, whole, 1e-10, 1e-12)
        return True

    def check_indices(self, x: Array) -> None:
        """Raise if the function indexes an array out of range."""
        graph = self.traced.graph
        for block in self.blocks if graph.uses("gather") else ():
            dtypes = self.program.dtypes
            arrays = [a if a is None else a.astype(t) for a, t in zip(block.arrays, dtypes)]
            found = index_out_of_range(graph, block.constants, [x.view(), *arrays])
            if found:
                raise ValueError(
                    f"{self.program.label} reads index {found[0]} of an array of length "
                    f"{found[1]}, which is out of range. Group codes must count from 0."
                )


def _differences(slope: Callable[[Array], Point], x: Array, directions: Array) -> Array:
    """Return the Hessian times each direction, by central differences of the gradient."""

    def change(step: float, direction: Array) -> Array:
        return (
            (slope(x + step * direction).gradient - slope(x - step * direction).gradient) / step / 2
        )

    columns = []
    for direction in directions.T:
        length = direction @ direction or 1.0
        step = 1e-6 * (abs(x) @ abs(direction) / length or length**-0.5)
        rough = change(step, direction)
        bend = abs(direction @ rough)
        # The second step is a fixed, small share of a standard error, whatever the units.
        fine = change(min(1e-4 / np.sqrt(bend), 1e6 * step), direction) if bend > 0 else rough
        columns.append(fine if np.isfinite(fine).all() else rough)
    return np.array(columns).T.reshape(directions.shape)


def _estimate_diagonal(times: Callable[[Array], Array], size: int) -> Array:
    """Return a stand-in for the diagonal: the scaling that gives the Hessian rows of unit norm."""
    random, scale = generator(0), np.ones(size)
    for _ in range(4):
        probes = random.standard_normal((4, size)) / scale
        products = np.array([times(probe[:, None])[:, 0] for probe in probes]) / scale
        norms = np.sqrt((products**2).mean(0))
        scale *= np.sqrt(np.where(norms > 0, norms, 1.0))
    return scale**2
