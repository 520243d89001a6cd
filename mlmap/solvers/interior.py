"""Find the zeros of a quadratic plus an L1 term, by Mehrotra's interior-point method.

It takes a dozen factorings or so however singular the quadratic is, where steps from orthant to
orthant would take one for each coordinate that leaves.
"""

import numpy as np
from scipy.linalg import lapack

from mlmap.objective.base import Array

_MAX_STEPS = 40
_SHARP = 1e-9  # the mean product of a part and its slack, as a share of the mean penalty
_SIDES = np.array([[1.0], [-1.0]])


def interior_point(hessian: Array, gradient: Array, z: Array, strength: Array) -> Array | None:
    """Return nearly the minimum, with exact zeros, given the `gradient` at `z`; or None.

    A penalised coordinate is the difference of two positive *parts*. Each has a *slack*: how
    far the slope is from the strength that would move it.
    """
    sharp = np.flatnonzero(strength)
    if not len(sharp):
        return None
    z, slacks = z.copy(), np.tile(strength[sharp], (2, 1))
    mean = np.minimum(slacks[0], abs(gradient).max()).mean() * (abs(z) + abs(gradient)).mean()
    parts, residual = np.maximum(_SIDES * z[sharp], 0.0) + mean / slacks, gradient
    for _ in range(_MAX_STEPS):
        products = parts * slacks
        penalty = np.mean(strength[sharp] * abs(z[sharp]))
        if products.mean() < _SHARP * penalty:
            z[sharp] *= abs(z[sharp]) * strength[sharp] ** 2 > penalty * slacks.min(0)
            return z
        barrier, matrix = 1 / (parts / slacks).sum(0), hessian.copy()
        matrix[sharp, sharp] += barrier
        factor, failed = lapack.dpotrf(matrix.T, lower=1, clean=0, overwrite_a=1)
        if failed:
            break
        wanted = -products
        for corrected in (False, True):
            pull, drift = -residual, (_SIDES * wanted / slacks).sum(0)
            pull[sharp] += barrier * drift
            move = lapack.dpotrs(factor, pull, lower=1)[0]
            of_slacks = _SIDES * barrier * (drift - move[sharp])
            of_parts = (wanted - parts * of_slacks) / slacks
            share = 1 / max(-(of_slacks / slacks).min(), -(of_parts / parts).min(), 0.99) * 0.99
            if not corrected:
                left = np.mean((parts + share * of_parts) * (slacks + share * of_slacks))
                wanted = left**3 / products.mean() ** 2 - products - of_parts * of_slacks
        z, residual = z + share * move, (1 - share) * residual
        parts, slacks = parts + share * of_parts, slacks + share * of_slacks
    return None
