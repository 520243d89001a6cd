"""Find independent rows inside a function that, as it is written, has none.

It may hold its data in a closure, take lags, use the number of rows, or add a prior to its total.
Once all that no parameter enters is worked out, such a function is often a sum over rows plus a
small remainder. Those rows can be taken in blocks and subsamples, and their products lifted.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective.base import Array, Curvature, Objective, Point, Sum
from mlmap.objective.compiling import Recent
from mlmap.objective.data import Dataset, is_real
from mlmap.objective.folding import Folded
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.graph import Graph, differentiating, trace
from mlmap.objective.lifted import Lifted, lifted
from mlmap.objective.program import Program
from mlmap.objective.special import derivative
from mlmap.objective.totals import Totals, summations

_WORTH_SEPARATING = 2**18  # rows times parameters
_FEW_ROWS = 1000
_ROWS_EACH = 100  # for each parameter: with fewer there is no subsample, and only lifting gains
_checked = Recent()


class Separated(FunctionLikelihood):
    """The likelihood `plain`, whose value and derivatives are taken from its `rows` and the `rest`.

    All that a user can ask of its rows is still answered by the function as written.
    """

    def __init__(
        self, plain: FunctionLikelihood, rows: FunctionLikelihood, rest: list[FunctionLikelihood]
    ) -> None:
        self.__dict__.update(plain.__dict__)
        self.plain, self.rows, self.rest = plain, rows, rest
        self.sum = Sum(rows, *rest)

    def _with(self, **changes: Any) -> FunctionLikelihood:
        return self.plain._with(**changes)

    def reweighted(self, weights: Array) -> Separated:
        return Separated(self.plain.reweighted(weights), self.rows.reweighted(weights), self.rest)

    def slope(self, x: Array) -> Point:
        return self.sum.slope(x)

    def expand(self, x: Array) -> Point:
        return self.sum.expand(x)

    def curvature(self, x: Array) -> Curvature:
        return self.sum.curvature(x)

    def thinned(self, stride: int) -> Objective | None:
        return self.sum.thinned(stride)

    def smoothed(self, points: Sequence[Array]) -> Callable[[float], Objective] | None:
        return self.sum.smoothed(points)

    def is_piecewise_linear(self, x: Array, among: Array) -> bool:
        return self.rows.is_piecewise_linear(x, among)

    @property
    def costly_curvature(self) -> bool:
        return self.sum.costly_curvature

    @property
    def hessian_cost(self) -> float:
        return self.sum.hessian_cost

    @property
    def caveat(self) -> str | None:  # ty: ignore[incompatible-property-override]
        return self.rest[0].caveat if self.rest else None


def separated(likelihood: FunctionLikelihood) -> FunctionLikelihood:
    """Return the likelihood with its rows found, or as it is if there are none or too few."""
    if likelihood.independent or likelihood.placement is not None:
        return likelihood
    program, size = likelihood.program, likelihood.size
    whole = program.whole.graph
    lengths = (n for op in summations(whole) for n in whole.shape(op.inputs[0]))
    n = program.n_values or max(lengths, default=0)
    if n < _FEW_ROWS or n * size < _WORTH_SEPARATING:
        return likelihood
    graph = (folded := Folded.of(whole)).after
    avals = [graph.avals[i] for i in graph.arguments[1:]]
    prints = not all(op.outputs for op in whole.ops)
    if prints or not all(is_real(aval.dtype) for aval in avals):
        return likelihood
    sums = [] if program.n_values else summations(graph)
    totals = Totals(graph, [op for op in sums if n in graph.shape(op.inputs[0])], n)
    # The proof needs only shapes, so a function that fails it costs no work on its data.
    blanks = [totals.by_row(np.broadcast_to(np.zeros((), a.dtype), a.shape)) for a in avals]
    inner = Program(totals.of_rows, size, Dataset(blanks), program.label, True, (graph.key, Totals))
    if inner.length != n or 8 * inner.overhead > n:
        return likelihood
    rows = FunctionLikelihood(inner)
    if not (rows.independent and _checked.get(graph.key, lambda: _curvature(inner))):
        return likelihood
    values = folded.values(program.whole.constants, likelihood.arrays)
    arrays = [totals.by_row(value) if read else None for value, read in zip(values, inner.read)]
    rows = lifted(rows.with_rows(arrays, n, likelihood.weights))
    if not isinstance(rows, Lifted) and n < _ROWS_EACH * size:
        return likelihood
    return Separated(likelihood, rows, _remainder(totals, values, program))


def _curvature(program: Program) -> Graph | None:
    """Return the function's second derivative at another length than its own, if it has one."""

    def bend(x: Any, *arrays: Any) -> Any:
        return derivative(jax.grad(lambda x: program.function(x, arrays).sum()), x)

    try:
        graph = program.resized(program.length + 1).graph
        with differentiating:
            return trace(bend, *(graph.avals[i] for i in graph.arguments))[0]
    except NotImplementedError, TypeError, ValueError:
        return None


def _remainder(totals: Totals, values: list[Array], like: Program) -> list[FunctionLikelihood]:
    """Return the likelihood of the terms that belong to no row, if there are any."""
    if (rest := totals.remainder()) is None:
        return []

    types = [rest.avals[i].dtype for i in rest.arguments[1:]]

    def function(x: Any, _: None) -> Any:
        given = zip(values, types, rest.read[1:])
        found = [jnp.asarray(np.array(a), dtype) if read else None for a, dtype, read in given]
        return rest([], [x, *found])[0]

    return [FunctionLikelihood(Program(function, like.size, Dataset(None), like.label))]
