"""Quantities of interest, parameters or functions of them, in the forms that inference needs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective.base import Array, Objective
from mlmap.objective.compiling import compiled
from mlmap.objective.data import Dataset
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.graph import trace
from mlmap.objective.parameters import Layout, Shape
from mlmap.objective.polynomials import Line
from mlmap.objective.program import Program


class Derived:
    """A user's function of ``params``, as a function of the flat natural values."""

    def __init__(self, function: Callable[[Any], Any], shape: Shape, size: int) -> None:
        if not callable(function):
            raise TypeError("derive needs a function of params, such as lambda p: p['a'] / p['b'].")
        self.names: list[str] = []

        def flat(values: Any) -> Any:
            result = function(shape.unflatten(values))
            named = result if isinstance(result, dict) else {"value": result}
            layout = Layout.of(_like(named), "the result of the function")
            leaves = jax.tree.leaves(named)
            self.names = layout.names
            return jnp.concatenate([jnp.ravel(leaves[i]) for i in layout.shape.order]).astype(float)

        try:
            self.graph, self.constants = trace(flat, jax.ShapeDtypeStruct((size,), np.float64))
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                "JAX cannot trace the function given to derive. Use jax.numpy in place of numpy "
                "and math, and jnp.where in place of `if`."
            ) from error

    def __call__(self, values: Any) -> Any:
        return self.graph(self.constants, [values])[0]

    def linearised(self, values: Array) -> tuple[Array, Array]:
        """Return the quantities and their Jacobian."""
        graph = self.graph

        def both(values: Any, constants: Any) -> Any:
            def evaluate(values: Any) -> Any:
                return graph(constants, [values])[0]

            differentiate = jax.jacrev if len(self.names) < len(values) else jax.jacfwd
            return evaluate(values), differentiate(evaluate)(values)

        value, jacobian = compiled((graph.key, "jacobian"), both)(values.copy(), self.constants)
        return np.array(value), np.array(jacobian)

    def over(self, draws: Array) -> Array:
        """Return the quantities for each row of natural values."""
        graph = self.graph
        function = jax.vmap(lambda values, constants: graph(constants, [values])[0], (0, None))
        return np.array(compiled((graph.key, "draws"), function)(draws, self.constants))


def _like(tree: Any) -> Any:
    """Return zeros in the shape of `tree`, keeping the order of its top-level keys."""
    return {key: jax.tree.map(lambda a: np.zeros(jnp.shape(a)), part) for key, part in tree.items()}


def parameter_on_line(layout: Layout, entry: int) -> Objective:
    """Return ``to_line`` of one natural value, as a function of the free vector."""
    matrix, origin = layout.lines
    if np.isfinite(origin[entry]):
        return Line(matrix[[entry]].toarray()[0], origin[entry])
    low, high = layout.bounds[:, entry]

    def on_line(values: Any) -> Any:
        value = values[np.array([entry])][0]  # as an array, so that entries share one compilation
        if low == -np.inf:
            return value
        return jnp.log(value - low) - (jnp.log(high - value) if high < np.inf else 0.0)

    return of_natural_values(layout, on_line)


def of_natural_values(layout: Layout, function: Callable[[Any], Any]) -> Objective:
    """Return a scalar function of the flat natural values as a function of the free vector."""
    program = Program(
        lambda x, _: -function(layout.flat(x)), layout.size, Dataset(None), "the function"
    )
    return FunctionLikelihood(program)
