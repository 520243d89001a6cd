"""A user's mean function, evaluated on any input."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlmap.objective.base import Array
from mlmap.objective.data import Dataset
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.parameters import Shape
from mlmap.objective.program import Program
from mlmap.regression.table import Table

LABEL = "the mean function"


class Inputs:
    """The ``x`` of a curve: any pytree of arrays, of which `function` may read only some."""

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        size: int,
        data: Dataset,
        n_rows: int | None = None,
    ) -> None:
        self.function, self.size, self.data = function, size, data
        self.program = Program(function, size, self.data, LABEL, complete=True)
        lengths = Counter(len(array) for array in self.data.arrays if array.ndim)
        self.n_rows = (
            self.program.n_values or n_rows or max(lengths, key=lengths.__getitem__, default=1)
        )
        self.by_row = [array.shape[:1] == (self.n_rows,) for array in self.data.arrays]

    def checks(self) -> dict[str, Array]:
        """Return for each array that is read one value a row, finite if all of the row is."""
        read = zip(self.data.names, self.program.arrays, self.by_row)
        return {
            name.replace("data", "x", 1): np.asarray(array).reshape(self.n_rows, -1).sum(1)
            for name, array, by_row in read
            if by_row and array is not None
        }

    def kept(self, table: Table) -> Sequence[Any]:
        """Return the arrays, less the rows that `table` left out."""
        rows = slice(None) if table.kept is None else table.kept
        return [
            array[rows] if by_row else array for array, by_row in zip(self.data.arrays, self.by_row)
        ]

    def on(self, table: Table) -> FunctionLikelihood:
        """Return the function on the table's rows, as if its values were log-densities."""
        if table.kept is None and self.program.n_values:
            return FunctionLikelihood(self.program)

        def one_a_row(coef: Any, x: Any) -> Any:
            return jnp.broadcast_to(jnp.ravel(self.function(coef, x)), table.n_rows)

        return FunctionLikelihood(
            Program(one_a_row, self.size, Dataset(self.data.rebuilt(self.kept(table))), LABEL)
        )


class MeanFunction:
    """``function(coef, x)`` as a function of the first `size` flat natural values."""

    def __init__(
        self, function: Callable[[Any, Any], Any], shape: Shape, held: Array, size: int
    ) -> None:
        self.function, self.shape, self.held, self.size = function, shape, held, size
        self.training: Program | None = None  # how it traced when it was fitted

    def __call__(self, coef: Any, x: Any) -> Any:
        rest = len(self.held) - self.size
        values, held = (
            self.shape.unflatten(flat)["coef"]
            for flat in (jnp.pad(coef, (0, rest)) if rest else coef, self.held)
        )
        # A held value may have no derivative, as the power of a negative x has not.
        values = jax.tree.map(lambda v, h: lax.stop_gradient(v) if h.all() else v, values, held)
        return self.function(values, x)

    def inputs(self, x: Any) -> Inputs:
        """Return the function with a new input, unless its closure has changed since the fit."""
        then = self.training
        if then and not Program(self, self.size, then.data, LABEL).whole.equals(then.whole):
            raise ValueError(
                "The mean function has changed since this fit, through its closure. Fit again."
            )
        return Inputs(self, self.size, Dataset(x))
