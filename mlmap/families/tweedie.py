"""Tweedie's family: a Poisson number of gamma amounts, with variance ``phi * mean**power``."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from mlmap.families.family import Family
from mlmap.families.quantiles import invert_cdf
from mlmap.objective.special import log, log_gamma

_TERMS = 40


def _stride(peak: Any, power: Any, xp: Any) -> Any:
    """Return k such that every k-th term of the series, times k, gives its sum to ten digits.

    The error is the terms' characteristic function at 2π/k. They make a bell of variance
    ``peak * (power - 1)``, and this solves for an error of exp(-30) from its first four cumulants.
    """
    return xp.floor(xp.sqrt(xp.maximum((0.66 * peak - 3.6 * (power - 1)) * (power - 1), 1.0)))


def _first(peak: Any, span: Any, xp: Any) -> Any:
    """Return the start of a window around the peak, longer on the right, as the bell is."""
    return xp.maximum(xp.round(peak - 0.45 * span), 1.0)


def _log_prob(y: Any, log_mean: Any, phi: Any, log_phi: Any, power: Any) -> Any:
    """Dunn and Smyth's series (Statistics and Computing 15, 2005)."""
    shape, log_y = (2 - power) / (power - 1), log(jnp.where(y > 0, y, 1.0))
    log_z = shape * (log_y - log(power - 1)) - (1 + shape) * log_phi - log(2 - power)
    peak = lax.stop_gradient(jnp.exp((2 - power) * log_y - log_phi) / (2 - power))
    stride = _stride(peak, lax.stop_gradient(power), jnp)
    counts = _first(peak, _TERMS * stride, jnp) + stride * np.arange(float(_TERMS))
    terms = counts * log_z - log_gamma(counts + 1) - log_gamma(counts * shape)
    top = lax.stop_gradient(terms.max())
    series = top + log(stride * jnp.exp(terms - top).sum()) - log_y
    kernel = y * jnp.exp((1 - power) * log_mean) / (1 - power) - jnp.exp((2 - power) * log_mean) / (
        2 - power
    )
    return kernel / phi + jnp.where(y > 0, series, 0.0)


class _Distribution:
    """The part of a frozen SciPy distribution that mlmap uses."""

    def __init__(self, _: Any, mean: Any, phi: Any, power: Any) -> None:
        self.centre, self.variance, self.power = mean, phi * mean**power, power
        self.rate = mean ** (2 - power) / (phi * (2 - power))
        self.shape, self.scale = (2 - power) / (power - 1), phi * (power - 1) * mean ** (power - 1)

    def mean(self) -> Any:
        return self.centre

    def var(self) -> Any:
        return self.variance

    def cdf(self, y: Any) -> Any:
        # The Poisson chances make a wider bell, and a stride would count any chance of none twice.
        rate, span = self.rate, 17 * np.sqrt(self.rate) + 14
        stride = np.where(rate > 40, _stride(rate, self.power, np), 1.0)
        first, total = _first(rate, span, np), np.exp(-rate)
        for k in range(int(np.max(span / stride, initial=1.0, where=np.isfinite(rate)))):
            count = first + k * stride
            chance = np.exp(count * np.log(rate) - special.gammaln(count + 1) - rate)
            below = special.gammainc(count * self.shape, np.maximum(y, 0) / self.scale)
            total = total + stride * chance * below
        return np.where(y < 0, 0.0, total)

    def ppf(self, q: Any) -> Any:
        high = self.centre + np.sqrt(self.variance * q / (1 - q))  # Cantelli's bound
        return np.where(q <= np.exp(-self.rate), 0.0, invert_cdf(self.cdf, q, 0 * high, high))

    def rvs(self, size: Any, random_state: np.random.Generator) -> Any:
        return random_state.gamma(random_state.poisson(self.rate, size) * self.shape, self.scale)


tweedie = Family(
    _log_prob,
    {"mean": "log", "phi": "log", "power": "logit_above_one"},
    name="tweedie",
    support="zero_or_positive",
    start=lambda y: {
        "mean": y.mean() or 1.0,
        "phi": y.var() / (y.mean() or 1.0) ** 1.5 or 1.0,
        "power": 1.5,
    },
    mean=lambda mean: mean,
    distribution=_Distribution,
    precision=lambda weight, phi: {"phi": phi / weight},
    linear_score=True,
)
