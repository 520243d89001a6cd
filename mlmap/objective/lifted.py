"""Lift the linear predictors out of a user's function, and hand them to BLAS and `bincount`.

Many likelihoods reach most of their parameters only through sums of linear terms. What is left is
a density of a few predictors and shared values, which a `LinearLikelihood` is quick at.
"""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from mlmap.objective.base import Array, Curvature, Objective, Point
from mlmap.objective.chain import Predictor
from mlmap.objective.compiling import Recent
from mlmap.objective.cutting import MAX_SLOTS, Cut
from mlmap.objective.design import Design
from mlmap.objective.folding import of_data
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.graph import frozen
from mlmap.objective.heads import Head, head_of
from mlmap.objective.kernel import RowDensity
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.pieces import Codes, Columns, Dense, Ones, Piece
from mlmap.objective.program import Traced
from mlmap.objective.terms import Term
from mlmap.objective.workers import compact, map_blocks

_WORTH_LIFTING = 2**16  # rows times parameters
_densities = Recent()

type _Evaluate = Callable[[Array], Point]


class Lifted(FunctionLikelihood):
    """A `FunctionLikelihood` whose sums over rows on the host are a `LinearLikelihood`'s.

    The `head` gives that one's coefficients. `derived` holds the values of the graph that it reads
    besides the data's own.
    """

    def __init__(
        self,
        whole: FunctionLikelihood,
        cut: Cut,
        density: RowDensity,
        head: Head,
        derived: dict[int, Array],
    ) -> None:
        self.__dict__.update(whole.__dict__)
        self.cut, self.density, self.head, self.derived = cut, density, head, derived

    def _with(self, **changes: Any) -> FunctionLikelihood:
        twin = super()._with(**changes)
        twin.__dict__.pop("_linear", None)
        return twin

    def take(self, rows: slice | Array) -> FunctionLikelihood:
        derived = {value: compact(column[rows]) for value, column in self.derived.items()}
        return super().take(rows)._with(derived=derived)

    @cached_property
    def _linear(self) -> LinearLikelihood:
        cut, given = (
            self.cut,
            dict(zip(self.traced.graph.arguments[1:], self.arrays)) | self.derived,
        )
        predictors = [
            Predictor(_design(terms, given, self.length), len(terms[0].order)) for terms in cut.sums
        ]
        own = [np.asarray(self.arrays[k]) for k in cut.columns if self.program.by_row[k]]
        columns = [column for array in own for column in array.reshape(self.length, -1).T]
        columns += [given[value] for value in cut.derived]
        density, widths = self.density, self.widths
        density = density if widths is None else density.rounded(widths[cut.kinks])
        linear = LinearLikelihood(density, predictors, columns, self.weights)
        return linear if isinstance(rows := self._counted, slice) else linear.take(rows)

    @property
    def _behind(self) -> Objective:
        return _Behind(self.head, self._linear, self.size)

    def slope(self, x: Array) -> Point:
        return self._either(self._behind.slope, super().slope, x)

    def expand(self, x: Array) -> Point:
        return self._either(self._behind.expand, super().expand, x)

    def _either(self, quick: _Evaluate, whole: _Evaluate, x: Array) -> Point:
        """Evaluate, by the `whole` graph where only that has derivatives to go with the value."""
        if self.derivatives.at_limits:
            return whole(x)
        point = quick(x)
        return whole(x) if math.isfinite(point.value) and not point.finite else point

    def curvature(self, x: Array) -> Curvature:
        return (super() if self.derivatives.at_limits else self._behind).curvature(x)

    def focused(self, x: Array) -> Objective:
        if self.derivatives.at_limits:
            return self
        near = self._linear.focused(self.head.along(x, np.zeros((self.size, 1)))[0])
        return self if near is self._linear else _Behind(self.head, near, self.size)

    @property
    def hessian_cost(self) -> float:
        return self._linear.hessian_cost

    @property
    def _counted(self) -> slice | Array:
        """The rows with any weight. The others may hold NaN."""
        weights = self.weights
        return slice(None) if weights is None or weights.all() else np.flatnonzero(weights)

    def score_products(self, x: Array, basis: Array, weights: Array) -> Array:
        if self.derivatives.at_limits:
            return super().score_products(x, basis, weights)
        return self._linear.score_products(*self.head.along(x, basis), weights[self._counted])

    def score_sums(self, x: Array, basis: Array, codes: Array) -> Array:
        if self.derivatives.at_limits:
            return super().score_sums(x, basis, codes)
        return self._linear.score_sums(*self.head.along(x, basis), codes[self._counted])


class _Behind(Objective):
    """An objective of the coefficients that a `head` gives, as one of the free vector."""

    def __init__(self, head: Head, inner: Objective, size: int) -> None:
        self.head, self.inner, self.size = head, inner, size

    def slope(self, x: Array) -> Point:
        return self.head.point(x, self.inner.slope)

    def expand(self, x: Array) -> Point:
        return self.head.point(x, self.inner.expand)

    def curvature(self, x: Array) -> Curvature:
        return self.head.curvature(x, self.inner)


def lifted(likelihood: FunctionLikelihood) -> FunctionLikelihood:
    """Return the likelihood with its terms lifted out, or as it is where that does not pay."""
    program, arrays = likelihood.program, likelihood.arrays
    large = likelihood.length * likelihood.size >= _WORTH_LIFTING
    if not (large and likelihood.independent and likelihood.placement is None):
        return likelihood
    cut = Cut.of(likelihood.traced.graph, program.by_row)
    flat = all(_has_few_columns(arrays[k]) for k in cut.columns if program.by_row[k])
    if not (flat and cut.is_narrow) or (one := program.one_row()) is None:
        return likelihood
    cut = Cut.of(one.graph, program.by_row)
    if not (cut.is_narrow and cut.pays(likelihood.size, program.by_row)):
        return likelihood
    if (head := _head(cut, one)) is None or (derived := _derived(likelihood, cut)) is None:
        return likelihood
    whole = {k: np.asarray(arrays[k]) for k in cut.columns if not program.by_row[k]}
    pairs = zip(one.constants, one.graph.captured)
    constants = [constant if i in cut.rest.used else None for constant, i in pairs]
    key = (one.graph.key, tuple(program.by_row), frozen([*constants, *whole.values()]))
    density = _densities.get(key, lambda: cut.density(constants, whole))
    return likelihood if density is None else Lifted(likelihood, cut, density, head, derived)


def _head(cut: Cut, one: Traced) -> Head | None:
    """Return the head that gives each predictor's coefficients in turn, then the shared values."""
    orders, signs, start = [], [], 0
    for terms in cut.sums:
        starts = start + np.cumsum([0, *(term.order.size for term in terms)])
        orders.append(np.hstack([first + term.order for first, term in zip(starts, terms)]).ravel())
        signs.append(np.hstack([np.full(term.order.shape, term.sign) for term in terms]).ravel())
        start = starts[-1]
    return head_of(
        one.graph,
        one.constants,
        [*(term.coefficients for term in cut.terms), one.graph.arguments[0]],
        np.concatenate([*orders, start + cut.shared_places]),
        np.concatenate([*signs, np.ones(len(cut.shared_places))]),
    )


def _derived(likelihood: FunctionLikelihood, cut: Cut) -> dict[int, Array] | None:
    """Return the columns that are made from the data, unless some row's group is out of range.

    They are numbered alike in the graph of one row and in that of a block.
    """
    graph = likelihood.traced.graph
    wanted = {i for term in cut.terms for i in (term.codes, *term.factors) if i is not None}
    values = sorted(wanted.union(cut.derived).difference(graph.arguments))
    blocks = list(likelihood._with(weights=None).blocks()) if values else []
    found = zip(*map_blocks(of_data(graph, values), blocks)) if values else ()
    columns = [np.concatenate(parts).ravel()[: likelihood.length] for parts in found]
    derived = dict(zip(values, columns))
    given = dict(zip(graph.arguments[1:], likelihood.arrays)) | derived
    for term in cut.terms:
        if term.codes is not None:
            codes = derived[term.codes] = np.ravel(given[term.codes]).astype(np.intp, copy=False)
            if not 0 <= codes.min() <= codes.max() < term.order.shape[1]:
                return None
    return derived


def _design(terms: list[Term], given: dict[int, Any], n_rows: int) -> Design:
    """Return the design of a sum. Neighbouring columns make one piece."""

    def factor(term: Term) -> Any:
        columns = [np.asarray(given[i], float) for i in term.factors]
        return math.prod(columns[1:], start=columns[0]) if columns else None

    pieces: list[Piece] = []
    for is_column, run in groupby(terms, lambda term: term.is_column):
        neighbours = list(run)
        if is_column:
            pieces.append(Dense(Columns(list(map(factor, neighbours)))))
        for term in neighbours:
            if term.matrix is not None:
                pieces.append(Dense(np.asarray(given[term.matrix])))
            elif term.codes is not None:
                pieces.append(Codes(given[term.codes], term.order.shape[1], factor(term)))
            elif term.is_intercept:
                pieces.append(Ones(n_rows))
    return Design(pieces, n_rows)


def _has_few_columns(array: Any) -> bool:
    """Whether `array` has a few numbers a row, which floats hold exactly."""
    if array.size > MAX_SLOTS * len(array) or array.dtype.kind not in "biuf":
        return False
    return (
        array.dtype.kind in "bf"
        or max(-int(array.min(initial=0)), int(array.max(initial=0))) <= 2**53
    )
