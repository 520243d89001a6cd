"""How one row is observed: its family, with censoring, truncation and variance weights.

Each of those is written once here, in terms of any family's density.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlmap.families import integration
from mlmap.families.family import Family
from mlmap.families.links import LINKS, forms
from mlmap.families.registry import is_built_in
from mlmap.families.supports import SUPPORTS, Support
from mlmap.objective.constraints import Constraint, Interval, Ordered
from mlmap.objective.kernel import RowDensity
from mlmap.objective.special import derivative, log1mexp

Slots = Sequence[Any]


@dataclass(frozen=True)
class Observation:
    """The structure of a row, without its data, so that equal ones share compiled code.

    A parameter is `predicted` by a linear predictor, `known` from a column, or else shared by all
    rows. Methods that take ``(predictors, shared, columns)`` are functions for a `RowDensity`.
    """

    family: Family
    link: str  # of the first parameter
    predicted: tuple[str, ...]
    known: tuple[str, ...]
    # The names of the columns: y, any of trials, var_weights, side, low and high, then `known`.
    columns: tuple[str, ...]
    support: str | None
    sides: tuple[int, ...] = ()  # on which some rows are censored: -1 is left, 1 is right
    terms: int = 0  # how far a sum over counts must reach
    natural: bool = False  # whether shared values come as they are reported, not unconstrained

    @property
    def shared(self) -> list[str]:
        return [name for name in self.family.links if name not in self.predicted + self.known]

    @property
    def is_plain(self) -> bool:
        """Whether no row is censored or truncated."""
        return not {"side", "low", "high"}.intersection(self.columns)

    def size(self, name: str) -> int:
        return self.family.sizes.get(name, 1)

    def link_of(self, name: str) -> str:
        return self.link if name == self.family.first else self.family.links[name]

    def constraint(self, name: str) -> Constraint:
        """Return the constraint on a shared parameter, which is its link's range."""
        link = self.link_of(name)
        return Ordered() if link == "ordered" else Interval(*LINKS[link].bounds)

    def kernel(self, method: Callable[..., Any]) -> RowDensity:
        """Return one of the methods below, traced and ready to compile."""
        return _kernel(self, method)

    @property
    def narrow(self) -> RowDensity | None:
        """The density of a `Stepped` likelihood, if rows read two of some shared ordered values."""
        between = self.family._between
        return _of_steps(between) if between and self.shared and self.is_plain else None

    def values(self, predictors: Slots, shared: Slots, columns: Slots) -> dict[str, Any]:
        """Return the row's columns, and every form of every parameter."""
        values = dict(zip(self.columns, columns))
        sources = [(self.predicted, iter(predictors)), (self.shared, iter(shared))]
        for names, source in [*sources, (self.known, iter(columns[len(values) :]))]:
            for name in names:
                entries = [next(source) for _ in range(self.size(name))]
                raw = jnp.stack(entries) if name in self.family.sizes else entries[0]
                values |= self._forms(name, raw)
        if "var_weights" in values and self.family.precision:
            changed = self.family.call(self.family.precision, values, values["var_weights"])
            for name, value in changed.items():
                values |= forms(name, LINKS["identity"], value)
        return values

    def _forms(self, name: str, raw: Any) -> dict[str, Any]:
        if name in self.predicted:
            return forms(name, LINKS[self.link_of(name)], raw)
        if name in self.known or self.natural:
            return forms(name, LINKS["identity"], raw)
        if self.link_of(name) in ("log", "logit"):  # the same maps as their constraints'
            return forms(name, LINKS[self.link_of(name)], raw)
        return forms(name, LINKS["identity"], self.constraint(name).natural(raw, ()))

    def _density(self, values: dict[str, Any]) -> Callable[[Any], Any]:
        def log_density(y: Any) -> Any:
            result = jnp.asarray(self.family.call(self.family.log_prob, values, y), float)
            if result.shape:
                raise ValueError(
                    f"log_prob returned shape {result.shape} for one response, expected ()."
                )
            return result

        return log_density

    @property
    def _support(self) -> Support:
        return SUPPORTS[self.support or "real"]

    def _tails(self, quick: bool, values: dict[str, Any], y: Any) -> Any:
        """Return ``log P(Y <= y)`` and ``log P(Y > y)``, for y inside the support or beyond it."""
        family, support = self.family, self._support
        under = y < support.low if support.discrete else y <= support.low
        inside = ~under & (y < support.high)
        used, at = _only_if(inside, values), jnp.where(inside, y, 0.0 if support.discrete else 0.5)
        if family.log_cdf and family.log_sf:
            tails = [family.call(f, used, at) for f in (family.log_cdf, family.log_sf)]
        else:
            tails = [*integration.log_tails(self._density(used), at, support, self.terms, quick)]
        beyond = [jnp.where(under, -jnp.inf, 0.0), jnp.where(under, 0.0, -jnp.inf)]
        if support.atom:
            zero = self._density(values)(jnp.zeros(()))
            beyond = [jnp.where(y == 0, *pair) for pair in zip((zero, log1mexp(zero)), beyond)]
        return [jnp.where(inside, *pair) for pair in zip(tails, beyond)]

    def log_density(
        self, predictors: Slots, shared: Slots, columns: Slots, quick: bool = False
    ) -> Any:
        """Return the log-likelihood of the row. If `quick`, it is NaN in a count's far tail."""
        values = self.values(predictors, shared, columns)
        y, side = values["y"], values.get("side")
        result = self._density(values)(y)
        if self.walls:  # beyond which a density may well be finite, as for a count of zero
            result += jnp.where(jnp.isnan(self.barrier(predictors, shared, columns)), np.nan, 0.0)
        if self.is_plain:
            return result
        limits: dict[str, Any] = {key: values[key] for key in ("low", "high") if key in values}
        if side is not None:
            limits["y"] = jnp.where(side == 0, jnp.inf, y - (self._support.discrete & (side > 0)))
        # All limits go through one copy of the tails, which may be long to compile.
        at_limit = partial(self._tails, quick, values)
        tails = dict(zip(limits, zip(*jax.vmap(at_limit)(jnp.stack([*limits.values()])))))
        low, high = tails.get("low"), tails.get("high")
        for way in self.sides:
            ends = _only_if(side == way, (tails["y"], high) if way > 0 else (low, tails["y"]))
            result = jnp.where(side == way, _between(*ends), result)
        return result if low is None and high is None else result - _between(low, high)

    @property
    def has_shortcut(self) -> bool:
        return bool(self.family._shortcut if self.is_plain else self.terms)

    def shortcut(self, predictors: Slots, shared: Slots, columns: Slots) -> Any:
        """Return `log_density` by a quicker form, or NaN."""
        if not self.is_plain:
            return self.log_density(predictors, shared, columns, quick=True)
        values = self.values(predictors, shared, columns)
        return self.family.call(self.family._shortcut, values, values["y"])

    @property
    def walls(self) -> list[str]:
        """The logarithms that must exist of the first parameter, and that its link may not keep."""
        first = self.family.first
        if first not in self.predicted or first in self.family.sizes or self.support == "category":
            return []
        (low, high), (least, most) = (
            LINKS[k].bounds for k in (self.family.links[first], self.link)
        )
        return [f"log_{first}"] * (least < low == 0) + [f"log1m_{first}"] * (most > high == 1)

    def barrier(self, predictors: Slots, shared: Slots, columns: Slots) -> Any:
        """Return the sum of the logarithms at the `walls`."""
        values = self.values(predictors, shared, columns)
        return sum(values[name] for name in self.walls)

    def cdf(self, predictors: Slots, shared: Slots, columns: Slots) -> Any:
        """Return ``P(Y <= y)``, before any censoring or truncation."""
        values = self.values(predictors, shared, columns)
        return jnp.exp(self._tails(False, values, values["y"])[0])

    def parameters(self, predictors: Slots, shared: Slots, columns: Slots) -> Any:
        """Return the family's parameters, none of which may be a vector."""
        values = self.values(predictors, shared, columns)
        return [values[name] for name in self.family.links]

    def _nodes(self, values: dict[str, Any]) -> tuple[Any, Any]:
        frozen = self._density(lax.stop_gradient(values))
        return integration.nodes(self._density(values), frozen, self._support, self.terms)

    def moments(self, predictors: Slots, shared: Slots, columns: Slots) -> Any:
        """Return the total mass, the mean and the variance, from the density alone."""
        responses, masses = self._nodes(self.values(predictors, shared, columns))
        mean = masses @ responses
        return [masses.sum(), mean, masses @ (responses - mean) ** 2]

    @property
    def mean_is_first(self) -> bool:
        """Whether the first parameter is itself the mean."""
        first, mean = self.family.first, self.family.mean
        return (
            first in ("mean", "mu")
            and self.family._base is None
            and (mean is None or self.family.name != "custom")
        )

    @property
    def has_mean(self) -> bool:
        """Whether the mean is known without summing the density."""
        return bool(self.family.mean) or self.mean_is_first

    def mean(self, predictors: Slots, shared: Slots, columns: Slots) -> Any:
        """Return the mean response, or for a categorical family the probability of level y."""
        values = self.values(predictors, shared, columns)
        if self.support == "category":
            return jnp.exp(self._density(values)(values["y"]))
        if self.has_mean:
            return (
                self.family.call(self.family.mean, values)
                if self.family.mean
                else values[self.family.first]
            )
        mass, mean, _ = self.moments(predictors, shared, columns)
        return jnp.where(abs(mass - 1) < 1e-6, mean / mass, np.nan)

    def chances(self, predictors: Slots, shared: Slots, columns: Slots) -> Any:
        """Return the probability of each level of a categorical family."""
        density = self._density(self.values(predictors, shared, columns))
        return jnp.exp(jax.vmap(density)(jnp.arange(float(self.terms))))

    def information(self, predictors: Slots, shared: Slots, columns: Slots) -> Any:
        """Return the expected information, for each pair of slots, from the density alone."""
        k, slots = len(predictors), jnp.stack([*predictors, *shared])
        responses, masses = self._nodes(self.values(predictors, shared, columns))

        def log_density(slots: Any, y: Any) -> Any:
            return self._density(self.values(list(slots[:k]), list(slots[k:]), columns))(y)

        scores = jax.vmap(jax.grad(log_density), (None, 0))(slots, responses)
        matrix = jnp.where(abs(masses.sum() - 1) < 1e-6, scores.T * masses @ scores, np.nan)
        return list(matrix[np.tril_indices(len(slots))])

    def linear_information(self, predictors: Slots, shared: Slots, columns: Slots) -> Any:
        """Return `information` for a family whose score in its one predictor is linear in y.

        What is linear in y has its expectation at the mean. The other parameters are orthogonal to
        the mean, and keep their observed information, as in R.
        """
        slots = [*predictors, *shared]
        trials = self.values(predictors, shared, columns).get("trials", 1.0)
        at_mean = [self.mean(predictors, shared, columns) * trials, *columns[1:]]

        def bends(j: int) -> Any:
            def slopes(slot: Any) -> Any:
                return jax.grad(
                    lambda moved: self.log_density(moved[:1], moved[1:], columns if j else at_mean)
                )([*slots[:j], slot, *slots[j + 1 :]])

            return derivative(slopes, slots[j])

        by_slot = [bends(j) for j in range(len(slots))]
        return [-by_slot[j][i] for i in range(len(slots)) for j in range(i + 1)]

    def first_information(self, predictors: Slots, shared: Slots, columns: Slots) -> Any:
        """Return the `linear_information` about the predictor alone."""
        return self.linear_information(predictors, shared, columns)[0]

    def for_prediction(self, *extra: str) -> Observation:
        """Return the structure of a new row: uncensored, with its parameters as reported."""
        return replace(self, columns=("y", *extra), sides=(), natural=True)


def _between(low: Any, high: Any) -> Any:
    """Return the log-probability between two limits, each given as its tails or as None."""
    if low is None or high is None:
        return high[0] if low is None else low[1]
    # Subtract in whichever tail is nearer, where the probabilities keep their digits.
    left = high[0] < low[1]
    outer, inner = jnp.where(left, high[0], low[1]), jnp.where(left, low[0], high[1])
    return outer + log1mexp(inner - outer)


def _only_if(condition: Any, values: Any) -> Any:
    """Cut the derivatives of `values` where they go unused, so that no NaN comes back."""
    return jax.tree.map(lambda v: jnp.where(condition, v, lax.stop_gradient(v)), values)


@cache
def _of_steps(between: Callable[..., Any]) -> RowDensity:
    return RowDensity(lambda predictors, _, columns: between(*predictors, *columns), 3, 0, 1)


@lru_cache(maxsize=256)
def _kernel(observation: Observation, method: Callable[..., Any]) -> RowDensity:
    predicted, shared, known = (
        sum(map(observation.size, names))
        for names in (observation.predicted, observation.shared, observation.known)
    )
    is_density = method is Observation.log_density
    quick, walled = is_density and observation.has_shortcut, is_density and observation.walls
    try:
        return RowDensity(
            lambda *row: method(observation, *row),
            predicted,
            shared,
            len(observation.columns) + known,
            _kernel(observation, Observation.shortcut) if quick else None,
            trusted=is_built_in(observation.family),
            barrier=_kernel(observation, Observation.barrier) if walled else None,
        )
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "JAX cannot trace the family. Write its functions with jax.numpy and jax.scipy in "
            "place of numpy, scipy and math, and with jnp.where in place of `if`."
        ) from error
