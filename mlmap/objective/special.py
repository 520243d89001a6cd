"""Special functions that vectorise, for the inner loops of log-densities.

XLA's CPU backend calls the C library for each ``log`` and evaluates ``gammaln`` by a long
series. These versions are plain arithmetic, several times as fast, and good to about 1e-15.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

_SHIFT = 8  # from here on, the Stirling series below is exact to rounding
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_FAR_TAIL = 20  # from here on, the series for Mills' ratio is exact to rounding
_MILLS = [(-1) ** k * float(math.prod(range(1, 2 * k + 2, 2))) for k in range(10)]
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD


def _polynomial(coefficients: Any, x: Any) -> Any:
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


@partial(jax.jit, inline=True)  # so that it is traced once, not at every use
def _log_with_offset(x: Any, x_minus_one: Any) -> Any:
    """Write x as 2^k m with m near 1, then log m = 2 atanh((m - 1) / (m + 1)) by its series."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    offset = jnp.where(exponent == 0, x_minus_one, mantissa - 1)
    ratio = offset / (2 + offset)
    series = offset * _polynomial([2 / (2 * k + 1) for k in range(11)], ratio * ratio)
    # The division comes last: XLA would repeat any cheaper operation in each of its users.
    result = (
        exponent.astype(jnp.int32).astype(jnp.float64) * math.log(2) * (2 + offset) + series
    ) / (2 + offset)
    edge = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, jnp.inf, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), result, edge)


@jax.custom_jvp
def _log(x: Any) -> Any:
    return _log_with_offset(x, x - 1)


@jax.custom_jvp
def _log1p(x: Any) -> Any:
    return _log_with_offset(1 + x, x)


_log.defjvps(lambda tangent, _, x: tangent / x)
_log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


def log(x: Any) -> Any:
    """Return the natural logarithm."""
    return _log(jnp.asarray(x, jnp.float64))


def log1p(x: Any) -> Any:
    """Return ``log(1 + x)``, accurately for small `x`."""
    return _log1p(jnp.asarray(x, jnp.float64))


def _decay(x: Any) -> Any:
    # exp(-|x|), written so that differentiation at 0 takes one consistent side.
    return jnp.exp(jnp.where(x > 0, -x, x))


def sigmoid(x: Any) -> Any:
    """Return the logistic function, with derivatives that keep their digits in both tails."""
    decay = _decay(x)
    return jnp.where(x > 0, 1.0, decay) / (1 + decay)


def log_sigmoids(x: Any) -> tuple[Any, Any]:
    """Return the logs of ``sigmoid(x)`` and of ``1 - sigmoid(x)``."""
    shared = log1p(_decay(x))
    return jnp.where(x > 0, 0.0, x) - shared, jnp.where(x > 0, -x, 0.0) - shared


@jax.custom_jvp
def _excess(z: Any) -> Any:
    """Return by how much the normal hazard at ``z >= 0`` exceeds `z`."""
    series = _polynomial(_MILLS, 1 / z**2)
    far = series / (z - series / z)
    near = jnp.exp(log_normal(z, 0.0)) / (lax.erfc(z * math.sqrt(0.5)) / 2) - z
    return jnp.where(z < _FAR_TAIL, near, far)


@jax.custom_jvp
def _log_tail(z: Any) -> Any:
    return log_normal(z, 0.0) - log(z + _excess(z))


_excess.defjvps(lambda tangent, excess, z: tangent * ((z + excess) * excess - 1))
_log_tail.defjvps(lambda tangent, _, z: -tangent * (z + _excess(z)))


def log_ndtrs(x: Any) -> tuple[Any, Any]:
    """Return the logs of the normal probabilities below and above `x`."""
    smaller = _log_tail(jnp.where(x > 0, x, -x))
    larger = log1p(-jnp.exp(smaller))
    return jnp.where(x > 0, larger, smaller), jnp.where(x > 0, smaller, larger)


def log1mexp(x: Any) -> Any:
    """Return ``log(1 - exp(x))`` for ``x <= 0``."""
    near = x > -0.7
    small = log(-jnp.expm1(jnp.where(near, x, -1.0)))
    return jnp.where(near, small, log1p(-jnp.exp(jnp.where(near, -1.0, x))))


def times(weight: Any, log_value: Any) -> Any:
    """Return the product, which is zero at zero weight even if the logarithm is infinite."""
    return weight * jnp.where((weight == 0) & (log_value == -jnp.inf), 0.0, log_value)


@partial(jax.jit, inline=True)
def _stirling_tail(z: Any) -> Any:
    inverse = 1 / z
    return inverse * _polynomial(_STIRLING, inverse * inverse)


@partial(jax.jit, inline=True)
def _rising(x: Any) -> Any:
    """Return x (x + 1) ... (x + 7), multiplied in pairs that share x (x + 7)."""
    ends = x * (x + 7)
    return (ends * (ends + 6)) * ((ends + 10) * (ends + 12))


def _shifted(x: Any) -> tuple[Any, Any, Any]:
    """Return where x is small, x moved up into the series' range, and a safe x for the shift."""
    small = x < _SHIFT
    return small, jnp.where(small, x + _SHIFT, x), jnp.where(small, x, 1.0)


@jax.custom_jvp
def _log_gamma(x: Any) -> Any:
    small, z, near = _shifted(x)
    stirling = (z - 0.5) * log(z) - z + HALF_LOG_2PI + _stirling_tail(z)
    return jnp.where(x > 0, stirling - jnp.where(small, log(_rising(near)), 0.0), jnp.nan)


def derivative(function: Any, x: Any) -> Any:
    """Return the slope of an elementwise function at each entry of `x`."""
    return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def forwards(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of a few numbers that JAX differentiates forwards, even in a gradient.

    Backwards, a loop would store each of its turns.
    """

    def rule(values: Any, tangents: Any) -> Any:
        changes = []
        for i, tangent in enumerate(tangents):
            if not isinstance(tangent, SymbolicZero):
                value, slope = jax.jvp(
                    lambda one, i=i: function(*values[:i], one, *values[i + 1 :]),
                    (values[i],),
                    (jnp.ones_like(values[i]),),
                )
                changes.append(slope * tangent)
        return value, sum(changes)

    wrapped = jax.custom_jvp(lambda *values: function(*values))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _digamma_series(x: Any) -> Any:
    small, z, near = _shifted(x)
    return (
        log(z)
        - 0.5 / z
        + derivative(_stirling_tail, z)
        - small * derivative(_rising, near) / _rising(near)
    )


# One factor for all tangents, where each would otherwise go through the whole series.
_digamma = jax.custom_jvp(_digamma_series)
_digamma.defjvps(lambda tangent, _, x: tangent * derivative(_digamma_series, x))
_log_gamma.defjvps(lambda tangent, _, x: tangent * _digamma(x))


def log_gamma(x: Any) -> Any:
    """Return ``log Γ(x)`` for ``x > 0``, and NaN elsewhere."""
    return _log_gamma(jnp.asarray(x, jnp.float64))


def _stirling_ratio(z: Any, step: Any) -> Any:
    """Return `log_gamma_ratio` where neither z nor z + step is small."""
    main = (z + step - 0.5) * log1p(step / z) - step
    return main + _stirling_tail(z + step) - _stirling_tail(z)


def log_gamma_ratio(x: Any, step: Any) -> Any:
    """Return ``log(Γ(x + step) / (Γ(x) x^step))``, which tends to 0 as `x` grows.

    Taking the difference of two ``gammaln`` would leave noise there, which looks to a solver
    like a gain.
    """
    small, z, near = _shifted(x)
    shift = step * log1p(_SHIFT / near) - log(_rising(near + step) * (1 / _rising(near)))
    return _stirling_ratio(z, step) + jnp.where(small, shift, 0.0)


@jax.jit
def log_beta(a: Any, b: Any) -> Any:
    """Return ``log |B(a, b)|``, which keeps its digits when one argument is huge."""
    # Each on its own, as one is often data or the same for all rows.
    of_a, of_b = lax.lgamma(a), lax.lgamma(b)
    far = (a + b >= _SHIFT) & ((a >= _SHIFT) | (b >= _SHIFT))
    z = jnp.where(far, jnp.where(a < b, b, a), _SHIFT)
    step = jnp.where(far, jnp.where(a < b, a, b), 0.0)
    ratio = _stirling_ratio(jnp.where(z < jnp.inf, z, 1e300), step)
    by_ratio = jnp.where(a < b, of_a, of_b) - ratio - step * log(z)
    return jnp.where(far, by_ratio, of_a + of_b - lax.lgamma(a + b))


@partial(jax.jit, inline=True)
def _trigamma(x: Any) -> Any:
    """Return it for any x, by Euler's reflection. XLA's own takes ten times as long."""
    left = x <= 0
    right = derivative(_digamma_series, jnp.where(left, 1 - x, x))
    sine = jnp.sin(math.pi * jnp.where(left, x - jnp.round(x), 0.5))
    return jnp.where(left, (math.pi / sine) ** 2 - right, right)


# XLA's log |Γ(x)| and its slope, with that curvature.
_any_log_gamma = jax.custom_jvp(lambda x: lax.lgamma(x))
_any_digamma = jax.custom_jvp(lambda x: lax.digamma(x))
_any_log_gamma.defjvps(lambda tangent, _, x: tangent * _any_digamma(x))
_any_digamma.defjvps(lambda tangent, _, x: tangent * _trigamma(x))


def _in_place_of(function: Any) -> Any:
    return lambda op, x: function(x) if x.dtype == jnp.float64 else op.bind(x)


# Rules that put these functions into a user's graph. Each set runs faster than the last, but takes
# longer to compile. The third gives NaN for the gamma function of a negative number, so it suits
# only a solver that can hand such a case on.
SHORT_RULES = {"lgamma": _in_place_of(_any_log_gamma)}
LONG_RULES = SHORT_RULES | {"log": _in_place_of(log), "log1p": _in_place_of(log1p)}
BATCH_RULES = LONG_RULES | {"lgamma": _in_place_of(log_gamma)}


def table_of(lines: Sequence[Any]) -> Any:
    """Return arrays stacked. A plain stack would fuse their work into one slow, scalar loop."""
    table = jnp.zeros((len(lines), *jnp.shape(lines[0])))
    for i, line in enumerate(lines):
        table = lax.dynamic_update_index_in_dim(table, line.astype(table.dtype), i, 0)
    return table


def log_normal(z: Any, log_scale: Any) -> Any:
    """Return the normal log-density at `z` scales from the centre."""
    return -0.5 * z**2 - log_scale - HALF_LOG_2PI


def log_student(z: Any, log_scale: Any, df: Any) -> Any:
    """Return Student's log-density at `z` scales from the centre."""
    tail = (df + 1) / 2 * log1p(z**2 / df)
    return log_gamma_ratio(df / 2, 0.5) - HALF_LOG_2PI - log_scale - tail
