"""A likelihood whose shared values are ordered steps, of which each row reads only two.

As two predictors on the row's level, they cost the same however many steps there are.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from mlmap.objective.base import Array, Point
from mlmap.objective.chain import Predictor
from mlmap.objective.compiling import jitted
from mlmap.objective.constraints import Ordered
from mlmap.objective.design import Design
from mlmap.objective.kernel import RowDensity
from mlmap.objective.leaves import linearised
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.pieces import Codes


def end_of(level: Any, n_steps: int) -> Any:
    """Return -1 for a level with no step below it, 1 for one with none above, and otherwise 0."""
    return (level == n_steps) - 1.0 * (level == 0)


class Stepped(LinearLikelihood):
    """A `LinearLikelihood` whose first column counts the steps that lie below each row.

    `narrow` is the same density of the predictors, then the steps below and above the row. Its
    column is the `end_of` the row's level.
    """

    def __init__(
        self,
        density: RowDensity,
        predictors: Sequence[Predictor],
        columns: Sequence[Array],
        weights: Array | None,
        narrow: RowDensity,
    ) -> None:
        super().__init__(density, predictors, columns, weights)
        self.narrow = narrow

    def _like(
        self, predictors: Sequence[Predictor], columns: Sequence[Array], weights: Array | None
    ) -> Stepped:
        return Stepped(self.density, predictors, columns, weights, self.narrow)

    @cached_property
    def _inner(self) -> LinearLikelihood:
        above, count = self.columns[0].astype(np.intp), self.density.n_shared
        below = np.where(above > 0, above - 1, count)
        sides = [Predictor(Design([Codes(codes, count)], self.n_rows)) for codes in (below, above)]
        ends = end_of(above, count)
        return LinearLikelihood(self.narrow, [*self.predictors, *sides], [ends], self.weights)

    def _steps(self, x: Array) -> _Steps:
        count = self.density.n_shared
        (values,), (rates,) = linearised(Ordered(), (count,), x[None, -count:])
        return _Steps(np.concatenate([x[:-count], values, values]), rates)

    def _fold(self, x: Array, order: int, with_hessian: bool) -> Point:
        steps = self._steps(x)
        _, value, slopes, hessian = self._inner._fold(steps.coefficients, order, with_hessian)
        if with_hessian:
            hessian, count = steps.pulled(steps.pulled(hessian).T), len(steps.rates)
            hessian[-count:, -count:] += np.asarray(_bends(x[-count:], steps.joined(slopes)))
        return Point(x, value, steps.pulled(slopes), hessian)

    def _along(self, x: Array, basis: Array) -> tuple[Array, Array]:
        """Return the inner coefficients, and how they move along each column of `basis`."""
        steps, count = self._steps(x), self.density.n_shared
        return steps.coefficients, np.vstack([basis[:-count], *[steps.rates @ basis[-count:]] * 2])

    def log_densities(self, x: Array) -> Array:
        return self._inner.log_densities(self._steps(x).coefficients)

    def scores(self, x: Array, basis: Array) -> Iterator[tuple[slice, Array]]:
        return self._inner.scores(*self._along(x, basis))

    def score_products(self, x: Array, basis: Array, weights: Array) -> Array:
        return self._inner.score_products(*self._along(x, basis), weights)

    def score_sums(self, x: Array, basis: Array, codes: Array) -> Array:
        return self._inner.score_sums(*self._along(x, basis), codes)

    def is_piecewise_linear(self, x: Array) -> bool:
        return self._inner.is_piecewise_linear(self._steps(x).coefficients)


@partial(jitted, optimised=False)
def _bends(free: Any, slopes: Any) -> Any:
    """Return the Hessian of the steps' sum with weights `slopes`."""
    return jax.hessian(lambda u: slopes @ Ordered().natural(u, ()))(free)


class _Steps(NamedTuple):
    """The inner coefficients, which end in the steps twice over, and how those steps move."""

    coefficients: Array
    rates: Array

    def joined(self, slopes: Array) -> Array:
        """Return the slopes in the steps, from those in the coefficients along the first axis."""
        count = len(self.rates)
        return slopes[-2 * count : -count] + slopes[-count:]

    def pulled(self, slopes: Array) -> Array:
        """Return the same in the free vector."""
        return np.concatenate([slopes[: -2 * len(self.rates)], self.rates.T @ self.joined(slopes)])
