"""A fitted regression evaluated on some rows: its predictors, means and distributions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mlmap.families.quantiles import bracket, invert_cdf
from mlmap.families.supports import SUPPORTS
from mlmap.objective import along
from mlmap.objective.base import Array, total
from mlmap.objective.chain import Predictor
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.linear import LinearLikelihood
from mlmap.regression.observation import Observation
from mlmap.regression.recipes import Built
from mlmap.regression.response import fixed_key
from mlmap.regression.specification import Specification


class Fitted:
    """A specification at the flat natural `values`, on rows that have these designs and columns.

    `curve` gives a user's mean function, as if its values were log-densities.
    """

    def __init__(
        self,
        spec: Specification,
        values: Array,
        built: Mapping[str, Built],
        columns: Mapping[str, Array],
        offsets: tuple[Array | None, Array | None],
        curve: FunctionLikelihood | None = None,
    ) -> None:
        self.spec, self.values, self.columns, self.curve = spec, values, columns, curve
        self.built, (self.offset, self.multiplier) = built, offsets
        self.extra = [key for key in ("trials", "var_weights") if key in columns]
        observation = self.observation = replace(
            spec.observation.for_prediction(*self.extra), terms=spec.reach
        )
        places = [
            spec.places[name] + k * len(b.names) + b.order
            for name, b in built.items()
            for k in range(observation.size(name))
        ]
        places += [
            spec.places[name] + np.arange(observation.size(name)) for name in observation.shared
        ]
        self.places = np.concatenate(places)
        predictors = [Predictor(b.design, observation.size(name)) for name, b in built.items()]
        self.linear = LinearLikelihood(observation.kernel(Observation.log_density), predictors, [])
        self.n_rows = self.linear.n_rows
        self.shared = values[self.places[len(self.places) - self.linear.density.n_shared :]]

    @cached_property
    def lines(self) -> Array:
        """Each linear predictor, one a line."""
        lines = self.linear.predictors_at(self.values[self.places])
        if self.curve is not None:
            lines[0] = self.curve.log_densities(self.values[: self.spec.n_curve])
            lines[0] *= 1.0 if self.multiplier is None else self.multiplier
        lines[0] += 0.0 if self.offset is None else self.offset
        return lines

    def evaluate(
        self, method: Callable[..., Any], order: int = 0, y: Any = 0.0, shift: Any = 0.0
    ) -> Array:
        """Return a method of `Observation` for each row, with derivatives up to `order`.

        `shift` is added to the first predictor.
        """
        observation, columns = self.observation, []
        plain = method in (Observation.log_density, Observation.parameters)
        by_mean = method in (Observation.mean, Observation.linear_information)
        if not (plain or (by_mean and observation.has_mean)):
            observation = replace(observation, support=self.spec.known_support("This result"))
        for name in observation.known:
            first, key = self.spec.places.get(name), fixed_key(name)
            columns += (
                [self.columns[key]]
                if first is None
                else list(self.values[first : first + observation.size(name), None])
            )
        rows = [
            self.lines[0] + shift,
            *self.lines[1:],
            np.atleast_1d(y),
            *(self.columns[k] for k in self.extra),
            *columns,
        ]
        return observation.kernel(method)(order, rows, self.shared, self.n_rows)

    def mean(self, order: int = 0, level: int = 0) -> Array:
        """Return the mean, or a level's probability, and under it any slopes in the slots."""
        result = self.evaluate(Observation.mean, order, float(level))
        numeric = not (self.observation.has_mean or self.spec.support == "category")
        if numeric and (np.isnan(result[0]) & np.isfinite(self.lines).all(0)).any():
            raise ValueError(
                "The family's mean could not be found from its density. Pass mean= to mlmap.Family."
            )
        return result

    def moves(self, basis: Array) -> Iterator[tuple[slice, list[Array]]]:
        """Yield, by block, how each slot moves along each column of `basis`.

        The shape is (columns, rows), or (columns, 1) where all rows move alike.
        """
        curve = None
        if self.curve is not None:
            scores = self.curve.scores(self.values[: self.spec.n_curve], basis[: self.spec.n_curve])
            curve = np.concatenate([block.T for _, block in scores], 1)
            if self.multiplier is not None:
                curve *= self.multiplier
        for rows, moves in along.moves(self.linear.chains, basis[self.places]):
            moves[0] = moves[0] if curve is None else curve[:, rows]
            yield rows, moves

    def spread(self, slopes: Array, basis: Array) -> Array:
        """Return the length of each row's move along `basis`: its standard error, for a root."""
        if not basis.size:
            return np.zeros(self.n_rows)
        pairs = [(i, j) for i, j in self.linear.density.pairs if i < len(slopes)]

        def bends(rows: slice) -> Array:
            return np.array([slopes[i, rows] * slopes[j, rows] for i, j in pairs])

        if (variances := self.traces(basis, bends)) is not None:
            return np.sqrt(variances)
        lengths = [
            np.linalg.norm(
                total([move * slope[rows] for move, slope in zip(moves, slopes)]), axis=0
            )
            for rows, moves in self.moves(basis)
        ]
        return np.concatenate(lengths)

    def traces(self, basis: Array, bends: Callable[[slice], Array]) -> Array | None:
        """Return `along.traces` for a `basis` of natural values."""
        return None if self.curve else along.traces(self.linear.chains, basis[self.places], bends)

    def gradient(self, slopes: Array) -> Array:
        """Return the gradient, in natural values, of a sum over rows with these `slopes`."""
        gradient = np.zeros(len(self.values))
        gradient[self.places] = self.linear.pull_back(slopes)
        if self.curve is not None:
            pull = slopes[0] * (1.0 if self.multiplier is None else self.multiplier)
            scores = self.curve.scores(self.values[: self.spec.n_curve], np.eye(self.spec.n_curve))
            gradient[: self.spec.n_curve] = total([pull[rows] @ block for rows, block in scores])
        return gradient

    def distribution(self, shift: Any = 0.0) -> Any:
        """Return each row's distribution, with ``cdf``, ``ppf``, ``mean`` and ``var``."""
        family = self.spec.family
        if family.distribution is None:
            return _Numerical(self, shift)
        from scipy import stats

        values = dict(zip(family.links, self.evaluate(Observation.parameters, shift=shift)))
        return family.call(
            family.distribution, values | {k: self.columns[k] for k in self.extra}, stats
        )


class _Numerical:
    """The distribution that a density implies, by summing or integrating it."""

    def __init__(self, fitted: Fitted, shift: Any) -> None:
        self.fitted, self.shift = fitted, shift
        self.support = SUPPORTS[fitted.spec.known_support("This result")]

    @cached_property
    def _moments(self) -> Array:
        moments = self.fitted.evaluate(Observation.moments, shift=self.shift)
        if (abs(moments[0] - 1) > 1e-6).any():
            raise ValueError(
                "The family's density could not be summed or integrated. Pass distribution= to "
                "mlmap.Family."
            )
        return moments

    def mean(self) -> Array:
        return self._moments[1]

    def var(self) -> Array:
        return self._moments[2]

    def cdf(self, y: Any) -> Array:
        return self.fitted.evaluate(
            Observation.cdf, y=np.floor(y) if self.support.discrete else y, shift=self.shift
        )[0]

    def ppf(self, q: Any) -> Array:
        low, high = bracket(
            self.cdf, q, self.mean(), np.minimum(np.sqrt(self.var()), 1e3 * (1 + abs(self.mean())))
        )
        low, high = np.clip(
            [np.floor(low), np.ceil(high)] if self.support.discrete else [low, high],
            self.support.low,
            self.support.high,
        )
        return invert_cdf(self.cdf, q, low, high, self.support.discrete)
