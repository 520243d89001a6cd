"""Zero inflation, for any family of counts or of positive amounts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from mlmap.families.family import Family
from mlmap.objective.special import log1p


def _log_add(a: Any, b: Any) -> Any:
    return jnp.where(a > b, a, b) + log1p(jnp.exp(jnp.where(a > b, b - a, a - b)))


class _Inflated:
    """The part of a frozen SciPy distribution that mlmap uses."""

    def __init__(self, base: Any, zero: Any) -> None:
        self.base, self.zero = base, zero

    def mean(self) -> Any:
        return (1 - self.zero) * self.base.mean()

    def var(self) -> Any:
        return (1 - self.zero) * (self.base.var() + self.zero * self.base.mean() ** 2)

    def cdf(self, y: Any) -> Any:
        return (y >= 0) * self.zero + (1 - self.zero) * self.base.cdf(y)

    def ppf(self, q: Any) -> Any:
        rest = (q - self.zero) / (1 - self.zero)
        return np.where(rest > 0, self.base.ppf(np.maximum(rest, 1e-300)), 0.0)


def inflate(base: Family, discrete: bool) -> Family:
    """Return `base` with a further parameter ``zero``, the chance of a structural zero."""

    def lifted(function: Callable[..., Any] | None, combine: Callable[..., Any]) -> Any:
        def wrapper(first: Any, _values: Any) -> Any:
            return combine(partial(base.call, function, _values), _values, first)

        return function and wrapper

    def log_prob(inner: Any, values: Any, y: Any) -> Any:
        if discrete:
            ordinary = values["log1m_zero"] + inner(y)
            return jnp.where(y == 0, _log_add(values["log_zero"], ordinary), ordinary)
        ordinary = values["log1m_zero"] + inner(jnp.where(y == 0, 0.5, y))
        return jnp.where(y == 0, values["log_zero"], ordinary)

    def start(y: Any, trials: Any = 1.0) -> dict[str, Any]:
        some = (y > 0) if y.any() and not base.needs_trials else slice(None)
        rest = base.call(base.start, {"trials": trials}, y[some]) if base.start else {}
        return {**rest, "zero": np.clip(np.mean(y == 0) / (2 if discrete else 1), 0.02, 0.98)}

    return Family(
        lifted(base.log_prob, log_prob),
        {**base.links, "zero": "logit"},
        name=f"zero_inflated_{base.name}",
        support=base.support if discrete else "zero_or_positive",
        start=start,
        mean=base.mean and (lambda zero, _values: (1 - zero) * base.call(base.mean, _values)),
        distribution=lifted(
            base.distribution, lambda inner, v, stats: _Inflated(inner(stats), v["zero"])
        ),
        precision=lifted(base.precision, lambda inner, _, weight: inner(weight)),
        _base=base,
    )
