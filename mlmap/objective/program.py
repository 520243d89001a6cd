"""A user's function of parameters and data, traced and checked."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.errors import listing, warn
from mlmap.objective.base import Array
from mlmap.objective.broadcasting import accidental_square
from mlmap.objective.compiling import Recent
from mlmap.objective.data import Dataset, NoRows, wide_dtype
from mlmap.objective.devices import rows_of
from mlmap.objective.graph import Graph, has_user_rule, trace
from mlmap.objective.independence import rowwise
from mlmap.objective.picking import picking_by_row
from mlmap.objective.poles import guarded
from mlmap.objective.resizing import at_length

_proved, _traces = Recent(), Recent()


@dataclass(frozen=True, eq=False)
class Traced:
    """A graph of ``(x, *arrays)`` and the arrays that it captured."""

    graph: Graph
    constants: list[Any]

    @cached_property
    def effort(self) -> int:
        return self.graph.effort()

    def captured_as(self, other: Traced) -> bool:
        """Whether both traces captured equal arrays."""
        return len(self.constants) == len(other.constants) and all(
            a is b or np.array_equal(a, b, equal_nan=True)
            for a, b in zip(self.constants, other.constants)
        )

    def equals(self, other: Traced) -> bool:
        return self.graph.key == other.graph.key and self.captured_as(other)


class Program:
    """``function(x, data)``, traced on the whole data and, where it can be, on parts of it.

    `label` is what messages call the function. The data is `complete` if its parts will only ever
    be rows of its own, and not those of another chunk or data set. A caller that can tell when
    two functions compute the same gives them an equal `key`, and they share their traces.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        size: int,
        data: Dataset,
        label: str,
        complete: bool = False,
        key: Hashable = None,
    ) -> None:
        self.function, self.size, self.data, self.label = function, size, data, label
        self.complete, self.key = complete, key
        self.dtypes = [wide_dtype(array) for array in data.arrays]
        if any(array.ndim for array in data.arrays) and not any(
            a.ndim and len(a) for a in data.arrays
        ):
            raise NoRows
        self.whole = self._trace([array.shape for array in data.arrays])
        self._widen_to_floats()
        graph = self.whole.graph
        self.read = graph.read[1:]
        lengths = {a.shape[0] for a, read in zip(data.arrays, self.read) if read and a.ndim}
        shape = graph.shape(graph.outputs[0])
        self.n_values = shape[0] if shape else None
        self.length = self.n_values or max(lengths, default=0)
        self.by_row = [a.shape[:1] == (self.length,) for a in data.arrays]
        self._parts: dict[int, Traced | None] = {}
        if self.n_values == 0 or (self.n_values is None and lengths == {0}):
            raise NoRows

    def _trace(self, shapes: Sequence[tuple[int, ...]]) -> Traced:
        if self.key is None:
            return self._trace_anew(shapes)
        key = (self.key, self.size, self.data.treedef, *shapes, *self.dtypes)
        return _traces.get(key, lambda: self._trace_anew(shapes))

    def _trace_anew(self, shapes: Sequence[tuple[int, ...]]) -> Traced:
        def flat(x: Any, *arrays: Any) -> Any:
            return self._checked(self.function(x, self.data.rebuilt(arrays)))

        specs = [jax.ShapeDtypeStruct(*spec) for spec in zip(shapes, self.dtypes)]
        try:
            graph, constants = trace(flat, jax.ShapeDtypeStruct((self.size,), np.float64), *specs)
        except KeyError as error:
            raise self.data.explain_missing(error) from error
        except (jax.errors.JAXTypeError, jax.errors.NonConcreteBooleanIndexError) as error:
            self.data.refuse_sparse()
            raise TypeError(
                f"JAX cannot trace {self.label}. Inside it, use jax.numpy and jax.scipy in place "
                "of numpy, scipy and math, and jnp.where in place of `if` and boolean indexing. "
                f"JAX says: {str(error).splitlines()[0]}"
            ) from error
        return Traced(*picking_by_row(guarded(graph, graph.arguments[1:]), constants))

    def _checked(self, result: Any) -> Any:
        if not isinstance(result, jax.Array | np.ndarray | float | int):
            raise TypeError(
                f"{self.label} returned {type(result).__name__}, expected an array with one "
                "log-density a row, or one total."
            )
        result = jnp.asarray(result)
        if result.dtype.kind == "c":
            raise TypeError(f"{self.label} returned complex numbers, expected real ones.")
        if result.shape[1:] not in ((), (1,)):
            n = result.shape[0]
            raise ValueError(
                f"{self.label} returned shape {result.shape}, expected ({n},) or one total. "
                + (self._ravel_advice(n) or "If each row has several terms, add them with .sum(1).")
            )
        return (result.ravel() if result.ndim else result).astype(float)

    def _ravel_advice(self, n: int) -> str:
        names = [name for name, a in zip(self.data.names, self.data.arrays) if a.shape == (n, 1)]
        return f"{listing(names)} has shape ({n}, 1): pass {names[0]}.ravel()." if names else ""

    def _widen_to_floats(self) -> None:
        """Pass whole numbers or truth values as floats, where JAX would mishandle them.

        It does some arithmetic on truth values in float32, and ``xlogy`` of either has no slope.
        """
        graph, before = self.whole.graph, self.dtypes
        single = any(getattr(aval, "dtype", None) == np.float32 for aval in graph.avals)
        whole = {
            i
            for op in graph.ops
            if op.name == "custom_jvp_call"
            for i in op.inputs
            if graph.avals[i].dtype in (np.int64, bool) and not has_user_rule(op)
        }
        self.dtypes = [
            np.dtype(float)
            if (single and dtype.kind == "b") or (whole and whole & graph.following([i]))
            else dtype
            for dtype, i in zip(before, graph.arguments[1:])
        ]
        if self.dtypes != before:
            try:
                self.whole = self._trace([array.shape for array in self.data.arrays])
            except TypeError, ValueError:  # it also uses them as truth values, or as indices
                self.dtypes = before

    def warn_of_broadcasting(self) -> None:
        """Warn if a column and a vector were combined into a square by accident."""
        arrays = [*self.data.arrays, *self.whole.constants]
        n = accidental_square(self.whole.graph, {a.shape[0] for a in arrays if a.ndim})
        if n is not None:
            warn(
                f"{self.label} combines shapes ({n}, 1) and ({n},), which broadcast to ({n}, {n}): "
                "each row meets every other. " + (self._ravel_advice(n) or "Use .ravel().")
            )

    def resized(self, rows: int) -> Traced:
        """Return the trace on `rows` rows, whether or not that is the same model."""
        pairs = zip(self.data.arrays, self.by_row)
        return self._trace([(rows, *a.shape[1:]) if by_row else a.shape for a, by_row in pairs])

    def part(self, rows: int) -> Traced | None:
        """Return a trace that gives one value for each of `rows` rows, if rows are independent."""
        if rows not in self._parts:
            if not any(self.by_row):
                graph = None
            elif self.complete:  # then the proof is about the graph alone, and serves any equal one
                key = (self.whole.graph.key, tuple(self.by_row), rows)
                graph = _proved.get(key, lambda: self._prove(rows))
            else:
                graph = self._prove(rows)
            self._parts[rows] = Traced(graph, self.whole.constants) if graph else None
        return self._parts[rows]

    def one_row(self) -> Traced | None:
        """Return ``part(1)``, even where ``jax.numpy`` takes another path for an axis of one."""
        if (one := self.part(1)) is not None:
            return one
        # At a length unlike that of any other axis, those that count rows are plain to see.
        rows = 1 + max(max(aval.shape, default=0) for aval in self.whole.graph.avals)
        if (many := self.part(rows)) is None:
            return None
        graph = _proved.get((many.graph.key, at_length), lambda: at_length(many.graph, rows, 1))
        return graph and Traced(graph, many.constants)

    def _prove(self, rows: int) -> Graph | None:
        other = rows if rows != self.length else rows + 1
        try:
            traces = {self.length: self.whole, other: self.resized(other)}
        except TypeError, ValueError, IndexError, AssertionError:  # it knows its own length
            return None
        (size, reference), part = next(t for t in traces.items() if t[0] != rows), traces[rows]
        same = part.captured_as(reference)
        return rowwise(reference.graph, part.graph, (size, rows)) if same else None

    @cached_property
    def overhead(self) -> float:
        """The work that reads no row, and that every block repeats, as a number of rows."""
        graph = self.whole.graph
        of_rows = graph.following(i for i, own in zip(graph.arguments[1:], self.by_row) if own)
        work = [self.size, 1]
        for op in graph.ops:
            has_rows = any(i in of_rows or self.length in graph.shape(i) for i in op.outputs)
            work[has_rows] += graph.work(op)
        return self.length * work[0] / work[1]

    @cached_property
    def arrays(self) -> list[Any]:
        """The data's arrays, with None for those that the function never reads."""
        return [array if read else None for array, read in zip(self.data.arrays, self.read)]

    def select(self, arrays: Sequence[Any], rows: slice | Array) -> list[Any]:
        """Return these rows of `arrays`."""
        return [
            rows_of(a, rows) if a is not None and by_row else a
            for a, by_row in zip(arrays, self.by_row)
        ]
