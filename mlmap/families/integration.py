"""Tail probabilities and moments from a log-density alone, in JAX and so differentiable.

They serve a user's own family, and those whose cdf JAX cannot differentiate in every parameter.
A continuous density is taken to have one peak on the scale that maps its support to the line.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlmap.families.supports import Support
from mlmap.objective.special import log, log1mexp, log1p, log_sigmoids, sigmoid

type LogDensity = Callable[[Any], Any]

FEW_TERMS = 100  # a sum this short starts from zero, without looking for the peak
_TAIL_TERMS = 32  # at least, in a sum over a far tail

# The exp-sinh rule on (0, ∞), which copes with anything from Gaussian to Cauchy tails.
_STEP = 1 / 13
_GRID = np.arange(-3.55, 3.6, _STEP)
_NODES = np.exp(np.pi / 2 * np.sinh(_GRID))
_LOG_WEIGHTS = np.log(_STEP * np.pi / 2 * np.cosh(_GRID) * _NODES)


def _response(t: Any, support: Support) -> tuple[Any, Any]:
    """Return the response at a place on the line, and the log of the map's slope."""
    if support.low == -np.inf:
        return t, 0.0
    if support.high == np.inf:
        return jnp.exp(t), t
    return sigmoid(t), sum(log_sigmoids(t))


def _place(y: Any, support: Support) -> Any:
    if support.low == -np.inf:
        return y
    return log(y) if support.high == np.inf else log(y) - log1p(-y)


def _on_line(log_density: LogDensity, support: Support) -> LogDensity:
    def log_mass(t: Any) -> Any:
        y, log_slope = _response(t, support)
        return log_density(y) + log_slope

    return log_mass


def _log_sum(log_mass: LogDensity, places: Any, log_weights: Any, safe: Any) -> Any:
    """Return the log of a weighted sum. Terms too small to count are moved to `safe` first.

    Their derivatives could overflow, and zero times infinity would poison the rest.
    """
    rough = lax.stop_gradient(jax.vmap(log_mass)(places) + log_weights)
    rough = jnp.where(jnp.isfinite(rough), rough, -jnp.inf)
    top = rough.max()
    counts = rough > top - 45
    terms = jax.vmap(log_mass)(jnp.where(counts, places, safe)) + log_weights
    return top + log(jnp.exp(jnp.where(counts, terms - top, -jnp.inf)).sum())


def _local_shape(log_mass: LogDensity, t: Any) -> tuple[Any, Any]:
    """Return the slope at `t`, and the distance over which the density changes by a factor e."""
    slope, bend = jax.jvp(jax.grad(log_mass), (t,), (jnp.ones_like(t),))
    return lax.stop_gradient((slope, 1 / (abs(slope) + jnp.sqrt(abs(bend)) + 1e-300)))


def log_tails(
    log_density: LogDensity, y: Any, support: Support, terms: int, quick: bool = False
) -> tuple[Any, Any]:
    """Return ``log P(Y <= y)`` and ``log P(Y > y)``. A count `y` must be below `terms`.

    If `quick`, a count's upper tail is NaN where it would need a sum of its own.
    """
    if support.discrete:
        steps = np.arange(float(terms))
        below = _log_sum(
            log_density, jnp.where(steps <= y, steps, 0.0), jnp.where(steps <= y, 0.0, -jnp.inf), y
        )
        far = below > -1e-7  # one minus the cdf has run out of digits, so add up the tail itself
        beyond = y + 1 + np.arange(max(terms, _TAIL_TERMS))
        tail = np.nan if quick else _log_sum(log_density, beyond, 0.0, y)
        return below, jnp.where(far, tail, log1mexp(jnp.where(far, -1.0, below)))
    log_mass, t = _on_line(log_density, support), _place(y, support)
    slope, width = _local_shape(log_mass, t)
    downhill = jnp.where(slope > 0, -1.0, 1.0)
    outer = _log_sum(log_mass, t + downhill * width * _NODES, _LOG_WEIGHTS + log(width), t)
    if support.atom:
        outer = jnp.where(slope > 0, jnp.logaddexp(outer, log_density(0.0 * y)), outer)
    inner = log1mexp(outer)
    return jnp.where(slope > 0, outer, inner), jnp.where(slope > 0, inner, outer)


def _peak(log_mass: LogDensity, whole: bool) -> tuple[Any, Any]:
    """Return the place of the peak and its half-width, by comparing values alone."""

    def heights(places: Any) -> Any:
        values = jax.vmap(log_mass)(places)
        return jnp.where(jnp.isfinite(values), values, -jnp.inf)

    def narrow(_: int, bracket: Any) -> Any:
        places = jnp.linspace(bracket[0], bracket[1], 9)
        return _around(jnp.round(places) if whole else places, heights)

    powers = 2.0 ** np.arange(0 if whole else -20, 50)
    ladder = jnp.array(np.concatenate([[] if whole else -powers[::-1], [0.0], powers]))
    low, high = lax.fori_loop(0, 24, narrow, _around(ladder, heights))
    peak = jnp.round((low + high) / 2) if whole else (low + high) / 2
    reaches = jnp.array(2.0 ** np.arange(-40, 50))
    sides = jnp.maximum(
        heights(peak + jnp.ceil(reaches) if whole else peak + reaches),
        heights(peak - reaches) if not whole else -jnp.inf,
    )
    return peak, reaches[jnp.argmax(sides < log_mass(peak) - 0.5)]


def _around(places: Any, heights: LogDensity) -> tuple[Any, Any]:
    best = jnp.argmax(heights(places))
    return places[jnp.maximum(best - 1, 0)], places[jnp.minimum(best + 1, len(places) - 1)]


def nodes(
    log_density: LogDensity, frozen: LogDensity, support: Support, terms: int
) -> tuple[Any, Any]:
    """Return responses and the probabilities that they stand for, which add up to the total mass.

    `frozen` is the same density with its parameters hidden from differentiation. A count gets
    `terms` of them.
    """
    if support.discrete:
        safe: Any = 0.0
        stride: Any = 1.0
        if terms > FEW_TERMS:
            safe, width = _peak(frozen, whole=True)
            stride = jnp.where(safe > 8 * width, jnp.ceil(30 * width / terms), 1.0)
        places = jnp.maximum(safe - terms // 2 * stride, 0.0) + stride * np.arange(terms)
        log_mass, frozen_mass, log_weights = log_density, frozen, log(stride)
    else:
        log_mass, frozen_mass = _on_line(log_density, support), _on_line(frozen, support)
        safe, width = _peak(frozen_mass, whole=False)
        places = safe + width * np.concatenate([-_NODES, _NODES])
        log_weights = log(width) + np.tile(_LOG_WEIGHTS, 2)
    rough = jax.vmap(frozen_mass)(places) + log_weights
    counts = jnp.isfinite(rough) & (rough > -100)
    places = jnp.where(counts, places, safe)
    masses = jnp.where(counts, jnp.exp(jax.vmap(log_mass)(places) + log_weights), 0.0)
    responses = places if support.discrete else _response(places, support)[0]
    if support.atom:
        return jnp.append(responses, 0.0), jnp.append(masses, jnp.exp(log_density(jnp.zeros(()))))
    return responses, masses
