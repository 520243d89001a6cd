"""One step of the dense trust region, in a form that JAX can map over the members of a batch.

It only ever certifies a clear optimum: any member in doubt is left to a single fit.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective import special
from mlmap.objective.base import Array
from mlmap.objective.derivatives import Block, linearised, local_loss
from mlmap.objective.graph import Graph
from mlmap.solvers.local import EPS, agrees, can_probe, filled, signs
from mlmap.solvers.trust_region import LEAP, descent, first_radius, resized

_CLOSE, _CRAWL, _PROBE, _CONDITION = 1e-13, 1e-6, 1e-3, 1e-9
_NEARING = (0.01, 100.0)  # squared decrements, between a far start and the last steps
_SEARCHING, _PROBING, CLEAR, _DOUBTFUL = range(4)


class State(NamedTuple):
    """One member's search. `trial` is where it is evaluated next."""

    x: Any
    value: Any
    gradient: Any
    hessian: Any
    peak: Any
    radius: Any
    trial: Any
    root: Any  # of the covariance at x
    witness: Any  # a point nearby, which shows whether the quadratic model holds
    its_gradient: Any
    owned: Any  # 0 for a coordinate that this member lacks
    phase: Any

    @classmethod
    def of(cls, table: Any, size: int) -> State:
        """Return views of a table of members: one array is quicker to pass than many."""
        parts, start = [], 0
        for rank in _RANKS:
            part = table[..., start : (start := start + size**rank)]
            parts.append(part.reshape(table.shape[:-1] + (size,) * rank))
        return cls(*parts)


_RANKS = State(1, 0, 1, 2, 1, 0, 1, 2, 1, 1, 1, 0)


def expanded(graphs: Sequence[Graph], state: State, blocks: Sequence[Block]) -> Any:
    """Return the Hessian at the trial, its gradient under it, and the value in the last column."""

    def objective(x: Any) -> Any:
        own, rules = x * state.owned, special.BATCH_RULES
        spare = (x - own) @ (x - own) / 2  # a bowl keeps the other coordinates out of the way
        return spare + sum(local_loss(g, own, block, rules) for g, block in zip(graphs, blocks))

    def slope(x: Any) -> Any:
        return jnp.append(*jax.value_and_grad(objective)(x)[::-1])

    return jnp.vstack(linearised(slope, state.trial, jnp.eye(len(state.x)))[::-1])


def advanced(line: Any, found: Any) -> Any:
    """Accept or reject a member's trial, given what was `found` there, and choose the next."""
    state = State.of(line, len(found) - 1)
    value, gradient, hessian = found[-1, -1], found[-1, :-1], found[:-1, :-1]
    finite = jnp.isfinite(value + gradient.sum() + hessian.sum())
    step, first = state.trial - state.x, jnp.isinf(state.value)
    promised = -step @ (state.gradient + state.hessian @ step / 2)
    gain, rounding = state.value - value, 1e3 * EPS * abs(state.value)
    ratio = jnp.where((promised < rounding) & (gain > -1e6 * rounding), 1.0, gain / promised)
    ratio = jnp.where(finite, ratio, 0.0)
    taken = (state.phase == _SEARCHING) & finite & (first | (ratio > 1e-4))
    # The witness is the probe of `is_quadratic`, or until then the start of the last long step.
    probed, is_long = state.phase == _PROBING, taken & ~first & (promised > _PROBE**2 / 10)
    witness, its_gradient = (
        jnp.where(probed, probe, jnp.where(is_long, last, kept))
        for probe, last, kept in [
            (state.trial, state.x, state.witness),
            (gradient, state.gradient, state.its_gradient),
        ]
    )
    x, value, gradient, hessian = (
        jnp.where(taken, *pair) for pair in zip((state.trial, value, gradient, hessian), state)
    )
    current = jnp.sqrt(abs(jnp.diag(hessian)))
    peak = jnp.maximum(state.peak, current)
    scale = filled(peak, x, jnp)
    values, vectors = jnp.linalg.eigh(hessian / scale / scale[:, None])
    slopes, convex = gradient / scale @ vectors, values[0] > 0
    opening = jnp.where(
        convex,
        first_radius(x, scale, slopes, True, jnp),
        first_radius(x, scale, slopes, False, jnp),
    )
    length = jnp.linalg.norm(step * filled(state.peak, state.x, jnp))
    opening = jnp.where(state.radius > 0, state.radius, opening)
    radius = jnp.where(first, opening, resized(state.radius, length, ratio, jnp))
    # Symmetric, so that a probe moves each uncoupled coordinate in full. Eigenvectors may mix them.
    root = vectors / jnp.sqrt(values) @ vectors.T / scale[:, None]
    # Close, or after a step so small that Newton's method must have squared it, at rounding level.
    left, unit = (slopes**2 / values).sum(), jnp.minimum(abs(value), 1.0)
    close = convex & (
        (left < _CLOSE * unit) | (~first & (jnp.maximum(left, promised) < 100 * _CLOSE * unit))
    )
    wary = (slopes**2 / abs(values)).sum() > unit  # of negative curvature, while there is slope
    stride = vectors @ descent(jnp.where(wary, abs(values), values), slopes, radius, jnp)[0] / scale
    stride /= jnp.maximum((abs(stride) / (LEAP * (1 + abs(x)))).max(), 1.0)
    trial = x + jnp.where(close, _PROBE * root @ signs(len(x)), stride)
    move = (witness - x) @ hessian @ root
    holds = can_probe(move, abs(gradient @ root).max())
    holds &= agrees((its_gradient - gradient) @ root, move, move)
    # A coordinate that runs away loses its curvature, and gains about as much as it leaves.
    crawls = taken & ~close & (left < promised) & (promised < jnp.minimum(2 * left, _CRAWL * unit))
    # Where the curvature has faded, rounding can pass for a maximum.
    firm = (values[0] > _CONDITION) & (current > peak / 10).all()
    lost = (first & ~finite) | crawls | (close & ~firm)
    # The curvature of a far start is forgotten well before the end, or it would seem to be lost.
    peak = jnp.where(convex & (left > _NEARING[0]) & (left < _NEARING[1]), current, peak)
    phase = jnp.select(
        [lost, (close | probed) & holds, probed, close],
        [_DOUBTFUL, CLEAR, _DOUBTFUL, _PROBING],
        _SEARCHING,
    )
    new = State(
        x,
        value,
        gradient,
        hessian,
        peak,
        radius,
        trial,
        root,
        witness,
        its_gradient,
        state.owned,
        phase,
    )
    return jnp.where(state.phase < CLEAR, jnp.concatenate([a.ravel() for a in new]), line)


def initial(start: Array, radius: float = 0.0) -> Array:
    """Return a table of members before their first step. With no `radius`, each finds its own."""
    count, size = start.shape
    table = np.zeros((count, sum(size**rank for rank in _RANKS)))
    state = State.of(table, size)
    state.x[:] = state.trial[:] = state.witness[:] = np.nan_to_num(start)
    state.owned[:] = ~np.isnan(start)
    state.value[:], state.radius[:] = np.inf, radius
    return table
