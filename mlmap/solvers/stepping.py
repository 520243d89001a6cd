"""One step of the dense trust region, for all the members of a batch at once.

It runs in NumPy with a last axis of members, which needs no compiling, and on a device under
``vmap``. It only ever certifies a clear optimum: any member in doubt is left to a single fit.
"""

from typing import Any, NamedTuple

import numpy as np

from mlmap.objective.base import Array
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
        """Return views of a table with a line for each member."""
        return cls(*(np.moveaxis(part, -1, 0) for part in _fields(table.T, size)))


_RANKS = State(1, 0, 1, 2, 1, 0, 1, 2, 1, 1, 1, 0)


def _fields(lines: Any, size: int) -> State:
    """Return views of the cells along the first axis: one array is quicker to pass than many."""
    parts, start = [], 0
    for rank in _RANKS:
        part = lines[start : (start := start + size**rank)]
        parts.append(part.reshape((size,) * rank + lines.shape[1:]))
    return State(*parts)


def trial_of(lines: Any, size: int) -> Any:
    """Return where the members are to be evaluated next."""
    state = _fields(lines, size)
    return state.trial * state.owned


def _times(vector: Any, matrix: Any) -> Any:
    return (vector[:, None] * matrix).sum(0)


def _spectrum(matrix: Any, xp: Any) -> list[Any]:
    """Return the eigenvalues, the eigenvectors, and the symmetric root of the inverse."""
    values, vectors = xp.linalg.eigh(xp.nan_to_num(matrix.T))
    root = vectors / xp.sqrt(values)[..., None, :] @ vectors.mT
    return [xp.asarray(part.T, copy=True) for part in (values, vectors.mT, root)]


def _whitened(matrix: Array) -> Array:
    """Return W with ``Wᵀ matrix W = I`` by Cholesky's method, or NaN where there is none."""
    left, basis = matrix.copy(), np.eye(len(matrix))[..., None].repeat(matrix.shape[-1], -1)
    for k in range(len(matrix)):
        pivot, rest = np.sqrt(left[k, k]), slice(k + 1, None)
        row, basis[: k + 1, k] = left[k, rest] / pivot, basis[: k + 1, k] / pivot
        left[rest, rest] -= row[:, None] * row
        basis[: k + 1, rest] -= basis[: k + 1, k, None] * row
    return basis


def _model(matrix: Any, gradient: Any, radius: Any, xp: Any) -> list[Any]:
    """Return a `_spectrum`, and which members need no eigenvectors.

    Those are well conditioned, with a Newton step within `radius`. On the host they get a basis in
    which every eigenvalue is 1, at a fraction of the cost.
    """
    if xp is not np:
        return [*_spectrum(matrix, xp), False]
    vectors = _whitened(matrix)
    slopes = _times(gradient, vectors)
    plain = np.linalg.norm((vectors * slopes).sum(1), axis=0) < radius
    plain &= (vectors**2).sum((0, 1)) < 1 / _CONDITION
    parts = [np.ones_like(slopes), vectors, vectors.copy()]
    for part, own in zip(parts, _spectrum(matrix[..., ~plain], np)):
        part[..., ~plain] = own
    return [*parts, plain]


def advanced(line: Any, found: Any, xp: Any = np) -> Any:
    """Accept or reject each member's trial, given what was `found` there, and choose the next.

    That is the matrix of an `Expander`, at the `trial_of` its line.
    """
    size = len(found) - 1
    state, each = _fields(line, size), (1,) * (line.ndim - 1)
    # A bowl keeps the coordinates that a member lacks out of the way.
    owned, spare = state.owned, state.trial * (1 - state.owned)
    value, gradient = found[-1, -1] + (spare**2).sum(0) / 2, found[-1, :-1] * owned + spare
    bowl = np.eye(size).reshape(size, size, *each) * (1 - owned)
    hessian = found[:-1, :-1] * owned * owned[:, None] + bowl
    finite = xp.isfinite(value + gradient.sum(0) + hessian.sum((0, 1)))
    step, first = state.trial - state.x, xp.isinf(state.value)
    promised = -(step * (state.gradient + _times(step, state.hessian) / 2)).sum(0)
    gain, rounding = state.value - value, 1e3 * EPS * abs(state.value)
    ratio = xp.where((promised < rounding) & (gain > -1e6 * rounding), 1.0, gain / promised)
    ratio = xp.where(finite, ratio, 0.0)
    taken = (state.phase == _SEARCHING) & finite & (first | (ratio > 1e-4))
    # The witness is the probe of `is_quadratic`, or until then the start of the last long step.
    probed, is_long = state.phase == _PROBING, taken & ~first & (promised > _PROBE**2 / 10)
    witness, its_gradient = (
        xp.where(probed, probe, xp.where(is_long, last, kept))
        for probe, last, kept in [
            (state.trial, state.x, state.witness),
            (gradient, state.gradient, state.its_gradient),
        ]
    )
    x, value, gradient, hessian = (
        xp.where(taken, *pair) for pair in zip((state.trial, value, gradient, hessian), state)
    )
    current = xp.sqrt(abs(xp.diagonal(hessian).T))
    peak = xp.maximum(state.peak, current)
    scale = filled(peak, x, xp)
    length = xp.linalg.norm(step * filled(state.peak, state.x, xp), axis=0)
    radius = xp.where(first, state.radius, resized(state.radius, length, ratio, xp))
    scaled, pull = hessian / scale / scale[:, None], gradient / scale
    bold, short = (first_radius(x, scale, pull, manner, xp) for manner in (True, False))
    unset = first & (radius == 0)
    values, vectors, root, plain = _model(scaled, pull, xp.where(unset, bold, radius), xp)
    slopes, convex = _times(pull, vectors), values[0] > 0
    radius = xp.where(unset, xp.where(convex, bold, short), radius)
    # A probe along it moves each uncoupled coordinate in full, where eigenvectors may mix them.
    root = root / scale[:, None]
    # Close, or after a step so small that Newton's method must have squared it, at rounding level.
    left, unit = (slopes**2 / values).sum(0), xp.minimum(abs(value), 1.0)
    close = convex & (
        (left < _CLOSE * unit) | (~first & (xp.maximum(left, promised) < 100 * _CLOSE * unit))
    )
    wary = (slopes**2 / abs(values)).sum(0) > unit  # of negative curvature, while there is slope
    reach = xp.where(plain, 1e100, radius)
    stride = descent(xp.where(wary, abs(values), values), slopes, reach, xp)[0]
    stride = (vectors * stride).sum(1) / scale
    stride /= xp.maximum((abs(stride) / (LEAP * (1 + abs(x)))).max(0), 1.0)
    trial = x + xp.where(close, _PROBE * (root * signs(size).reshape(size, *each)).sum(1), stride)
    move = _times(_times(witness - x, hessian), root)
    holds = can_probe(move, abs(_times(gradient, root)).max(0))
    holds &= agrees(_times(its_gradient - gradient, root), move, move)
    # A coordinate that runs away loses its curvature, and gains about as much as it leaves.
    crawls = taken & ~close & (left < promised) & (promised < xp.minimum(2 * left, _CRAWL * unit))
    # Where the curvature has faded, rounding can pass for a maximum.
    faded = convex & (left < _NEARING[0] * unit) & ~(current > peak / 10).all(0)
    lost = (first & ~finite) | crawls | faded | (close & ~(values[0] > _CONDITION))
    # The curvature of a far start is forgotten well before the end, or it would seem to be lost.
    peak = xp.where(convex & (left > _NEARING[0]) & (left < _NEARING[1]), current, peak)
    phase = xp.select(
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
    cells = xp.concatenate([part.reshape(-1, *line.shape[1:]) for part in new])
    return xp.where(state.phase < CLEAR, cells, line)


def initial(start: Array, radius: float = 0.0) -> Array:
    """Return a table of members before their first step. With no `radius`, each finds its own."""
    count, size = start.shape
    table = np.zeros((count, sum(size**rank for rank in _RANKS)))
    state = State.of(table, size)
    state.x[:] = state.trial[:] = state.witness[:] = np.nan_to_num(start)
    state.owned[:] = ~np.isnan(start)
    state.value[:], state.radius[:] = np.inf, radius
    return table
