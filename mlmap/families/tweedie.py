"""Tweedie's family: a Poisson number of gamma amounts, with variance ``phi * mean**power``."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from mlmap.families.family import Family
from mlmap.families.quantiles import invert_cdf
from mlmap.objective.special import forwards, log, log_gamma

_TERMS, _LEADING = 40, 48


def _stride(peak: Any, power: Any, xp: Any) -> Any:
    """Return k such that every k-th term of the series, times k, gives its sum to ten digits.

    The error is the terms' characteristic function at 2π/k. They make a bell of variance
    ``peak * (power - 1)``, and this solves for an error of exp(-30) from its first four cumulants.
    """
    return xp.floor(xp.sqrt(xp.maximum((0.66 * peak - 3.6 * (power - 1)) * (power - 1), 1.0)))


def _first(peak: Any, span: Any, xp: Any) -> Any:
    """Return the start of a window around the peak, longer on the right, as the bell is."""
    return xp.maximum(xp.round(peak - 0.45 * span), 1.0)


def _log_divisor(counts: Any, shape: Any) -> Any:
    """Return the log of what divides ``z**count`` in each term of the series."""
    return log_gamma(counts + 1) + log_gamma(counts * shape)


def _around_peak(log_z: Any, shape: Any, peak: Any, power: Any) -> Any:
    """Return the log of the series, from a window of its terms."""
    stride = _stride(peak, lax.stop_gradient(power), jnp)
    counts = _first(peak, _TERMS * stride, jnp) + stride * np.arange(float(_TERMS))
    terms = counts * log_z - _log_divisor(counts, shape)
    top = lax.stop_gradient(terms.max())
    return top + log(stride * jnp.exp(terms - top).sum())


@forwards
def _leading(log_z: Any, shape: Any) -> Any:
    """Return the log of the series' leading terms, added by Horner's rule."""
    divisors = _log_divisor(np.arange(_LEADING + 1.0, 0, -1), shape)
    unit = lax.stop_gradient(divisors[-4] - divisors[-3])  # keeps both factors of a ratio in range
    z, ratios = jnp.exp(log_z - unit), jnp.exp(divisors[1:] - divisors[:-1] + unit)

    def turn(total: Any, ratios: Any) -> Any:
        for ratio in ratios:
            total = 1 + total * (z * ratio)
        return total, None

    return log_z - divisors[-1] + log(lax.scan(turn, jnp.ones(()), ratios.reshape(-1, 4))[0])


def _from_start(log_z: Any, shape: Any, peak: Any, power: Any) -> Any:
    """Return what `_around_peak` does, or NaN if the peak is too far out.

    Rows with one power share the coefficients, so a term costs them no special function.
    """
    enough = peak + 7.5 * jnp.sqrt((peak + 4) * (power - 1)) + 2 < _LEADING
    in_range = peak + 3 < 300 * (power - 1)
    return jnp.where(enough & in_range, _leading(log_z, shape), jnp.nan)


def _log_prob(
    y: Any, log_mean: Any, phi: Any, log_phi: Any, power: Any, series: Any = _around_peak
) -> Any:
    """Dunn and Smyth's series (Statistics and Computing 15, 2005)."""
    shape, log_y = (2 - power) / (power - 1), log(jnp.where(y > 0, y, 1.0))
    log_z = shape * (log_y - log(power - 1)) - (1 + shape) * log_phi - log(2 - power)
    peak = lax.stop_gradient(jnp.exp((2 - power) * log_y - log_phi) / (2 - power))
    log_z, peak = jnp.where(y > 0, log_z, 0.0), jnp.where(y > 0, peak, 1.0)  # or it may overflow
    kernel = y * jnp.exp((1 - power) * log_mean) / (1 - power) - jnp.exp((2 - power) * log_mean) / (
        2 - power
    )
    return kernel / phi + jnp.where(y > 0, series(log_z, shape, peak, power) - log_y, 0.0)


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
        rate, shape, power, amount = np.broadcast_arrays(
            self.rate, self.shape, self.power, np.maximum(y, 0) / self.scale
        )
        # The Poisson chances make a wider bell, and a stride would count any chance of none twice.
        stride = np.where(rate > 40, _stride(rate, power, np), 1.0)
        span, rows = 17 * np.sqrt(rate) + 14, np.flatnonzero(amount != 0)
        first, total = _first(rate, span, np), np.exp(-rate)
        for k in range(int(np.max(span / stride, initial=1.0, where=np.isfinite(rate)))):
            count, mean = first[rows] + k * stride[rows], rate[rows]
            chance = np.exp(count * np.log(mean) - special.gammaln(count + 1) - mean)
            below = special.gammainc(count * shape[rows], amount[rows])
            total[rows] += stride[rows] * chance * below
            # Both factors fall from here on, the chance only once it is past its peak.
            rows = rows[np.where(count < mean, 1.0, chance) * below > 1e-16 * total[rows]]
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
    _shortcut=partial(_log_prob, series=_from_start),
)
