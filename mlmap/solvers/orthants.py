"""Minimise a quadratic plus an L1 term, by Newton steps on one orthant after another."""

import numpy as np
from scipy.linalg import lapack

from mlmap.objective.base import Array
from mlmap.solvers.interior import interior_point
from mlmap.solvers.local import filled, scales

_DAMPING = 1e-12  # the least, on a unit diagonal


def sparse_step(hessian: Array, gradient: Array, start: Array, strength: Array) -> Array:
    """Return the step from `start` that minimises the quadratic plus ``strength @ abs(end)``."""
    scale = filled(scales(hessian), start)
    hessian = hessian / scale / scale[:, None]
    hessian.flat[:: len(scale) + 1] += 2 * _DAMPING
    gradient, strength, origin = gradient / scale, strength / scale, start * scale
    first_gradient = gradient
    z, barred, tried = origin, np.zeros(len(start), bool), None
    # So many orthants cost as much as an interior-point search, with its overhead on a small set.
    patience = 10 + 4000 // max(len(z), 1)
    for count in range(100 + 10 * len(z)):
        if (
            count == patience
            and (far := interior_point(hessian, gradient, z, strength)) is not None
        ):
            z, gradient, barred = far, first_gradient + hessian @ (far - origin), barred & False
        sign = np.sign(np.where(z, z, -gradient * (abs(gradient) > strength) * ~barred))
        free = np.logical_or(sign, strength == 0).nonzero()[0]
        if not len(free):
            break
        move = np.zeros(len(z))
        pull = (gradient + strength * sign)[free]
        _, move[free], failed = lapack.dposv(hessian.take(free, 0).take(free, 1).T, -pull, 1, 1)
        if failed:
            hessian, z, gradient, barred = _convex(hessian), origin, first_gradient, barred & False
            continue
        zero_at = np.where(move * sign * strength < 0, -z / move, np.inf)
        first = zero_at.min()
        # A long step, with whatever would cross zero stopped there, may gain. One that ends at
        # the first zero must, unless that is a coordinate that would enter the wrong way.
        for share in [share for share in (1.0, 0.25) if share > first] + [min(first, 1.0)]:
            trial = np.where(zero_at <= share, 0.0, z + share * move)
            bent = hessian @ (trial - z)
            loss = (gradient + bent / 2) @ (trial - z) + strength @ (abs(trial) - abs(z))
            if loss < 0:
                break
        if loss < 0 or 0 < first < 1e-3:  # so short a step gains less than rounding
            z, gradient, barred = trial, gradient + bent, barred & (first <= 1)
        elif first == 0:
            barred = barred | (zero_at == 0)
        elif barred.any() and z is not tried:
            barred, tried = np.zeros(len(z), bool), z
        else:
            break
        if (
            first > 1
            and ((z != 0) | (abs(gradient) <= strength * (1 + 1e-10)) | (strength == 0)).all()
        ):
            break
    return np.where(z == 0, -start, (z - origin) / scale)


def _convex(hessian: Array) -> Array:
    """Return the scaled Hessian with enough added to its diagonal to be positive definite."""
    identity, damping = np.eye(len(hessian)), _DAMPING
    while len(hessian) and lapack.dpotrf(hessian + damping * identity, clean=False)[1]:
        damping *= 4 if damping > 1e-4 else 16
    return hessian + 2 * damping * identity
