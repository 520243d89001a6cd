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

    The terms make a bell of variance ``peak * (power - 1)``, which is more skewed near power 2.
    """
    return xp.floor(xp.sqrt(xp.maximum((0.66 * peak - 3.6 * (power - 1)) * (power - 1), 1.0)))


def _counts(peak: Any, stride: Any, terms: int, xp: Any) -> Any:
    """Return so many numbers of amounts around the peak."""
    first = xp.maximum(xp.round(peak - 0.45 * terms * stride), 1.0)
    return first[..., None] + stride[..., None] * np.arange(float(terms))


def _log_prob(y: Any, log_mean: Any, phi: Any, log_phi: Any, power: Any) -> Any:
    """Dunn and Smyth's series (Statistics and Computing 15, 2005)."""
    shape, log_y = (2 - power) / (power - 1), log(jnp.where(y > 0, y, 1.0))
    log_z = shape * (log_y - log(power - 1)) - (1 + shape) * log_phi - log(2 - power)
    peak = lax.stop_gradient(jnp.exp((2 - power) * log_y - log_phi) / (2 - power))
    stride = _stride(peak, lax.stop_gradient(power), jnp)
    counts = _counts(peak, stride, _TERMS, jnp)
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
        stride = np.where(self.rate > 40, _stride(self.rate, self.power, np), 1.0)  # clear of zero
        terms = 20 * np.sqrt(self.rate) / stride  # as the Poisson chances make a wider bell
        counts = _counts(self.rate, stride, int(terms[np.isfinite(terms)].max(initial=_TERMS)), np)
        chances = np.exp(
            counts * np.log(self.rate)[..., None]
            - special.gammaln(counts + 1)
            - self.rate[..., None]
        )
        below = special.gammainc(
            counts * self.shape[..., None], (np.maximum(y, 0) / self.scale)[..., None]
        )
        return np.where(y < 0, 0.0, np.exp(-self.rate) + stride * (chances * below).sum(-1))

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
