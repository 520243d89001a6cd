"""Roots of symmetric matrices, scaled so that the units of a coordinate do not matter."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from mlmap.objective.arrows import LARGE, Arrow
from mlmap.objective.base import Array

# Eigenvalues of a scaled Hessian below WEAK have lost half their digits and are measured again.
WEAK = 1e-8


def scaled_cholesky(matrix: Array, least: float) -> tuple[Array, Array] | None:
    """Return the upper factor of `matrix` scaled to a unit diagonal, and that scale.

    None means that it is not positive definite, or its reciprocal condition is below `least`.
    """
    scale = np.sqrt(abs(matrix.diagonal()))
    if not (scale > 0).all() or not np.isfinite(matrix).all():
        return None
    factor, failed = lapack.dpotrf(matrix / scale / scale[:, None], clean=True)
    return None if failed or lapack.dpocon(factor, 1.0)[0] < least else (factor, scale)


def whiten(hessian: Array, least: float = WEAK) -> Array | None:
    """Return W with ``Wᵀ H W = I``, unless H is indefinite or its condition is below `least`.

    W is triangular in some order of the coordinates.
    """
    if not len(hessian):
        return hessian
    if (arrow := Arrow.of(hessian)) is not None:
        if not arrow.roots.all() or (inner := whiten(arrow.remainder, 0.0)) is None:
            return None
        root = arrow.inverse_root(inner)
        spread = hessian.diagonal() @ root[:, arrow.rest] ** 2
        return root if spread.sum() * least < 1 and np.isfinite(arrow.roots).all() else None
    found = scaled_cholesky(hessian, least)
    return None if found is None else lapack.dtrtri(found[0])[0] / found[1][:, None]


def _lower_factor(matrix: Array) -> Array | None:
    found = scaled_cholesky(matrix, WEAK)
    return None if found is None else (found[0] * found[1]).T


def _pivoted_factor(matrix: Array, scale: Array) -> Array:
    """Return a root with a column for each direction that is above rounding, beside `scale`."""
    if not len(matrix):
        return matrix
    factor, order, rank, _ = lapack.dpstrf(matrix / scale / scale[:, None], 1e-15)
    return np.triu(factor[:rank]).T[np.argsort(order)] * scale[:, None]


def pivoted_roots(matrix: Array, least: float) -> tuple[Array, Array]:
    """Return R with ``Rᵀ matrix R = I``, and the directions that this leaves out, as columns.

    The matrix has a unit diagonal, or less. Along those directions it is below `least`.
    """
    factor, order, rank, _ = lapack.dpstrf(matrix, least)
    inverse = lapack.dtrtri(np.triu(factor[:rank, :rank]))[0] if rank else np.zeros((0, 0))
    basis = np.eye(len(matrix))
    basis[:rank, :rank], basis[:rank, rank:] = inverse, -inverse @ factor[:rank, rank:]
    basis = basis[np.argsort(order)]
    return basis[:, :rank], basis[:, rank:]


def square_root(matrix: Array, inverse: bool = False) -> Array:
    """Return R with ``R Rᵀ`` equal to a positive semi-definite matrix, or to its inverse."""
    if not np.isfinite(matrix).all():
        return matrix * np.nan
    scale = np.sqrt(abs(matrix.diagonal()))
    scale[scale == 0] = 1.0
    if not inverse and len(matrix) >= LARGE:
        if (arrow := Arrow.of(matrix)) is None:
            return _pivoted_factor(matrix, scale)
        return arrow.root(_pivoted_factor(arrow.remainder, scale[arrow.rest]))
    if len(matrix) and (root := (whiten if inverse else _lower_factor)(matrix)) is not None:
        return root  # far quicker than eigenvalues
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    if inverse:
        return vectors / np.sqrt(np.where(values > 0, values, np.nan)) / scale[:, None]
    return vectors * np.sqrt(np.maximum(values, 0.0)) * scale[:, None]


def damped_solver(gram: Array) -> Callable[[Array], Array]:
    """Return what solves a system of cross-products, with a slight ridge in case it is singular."""
    scale = np.sqrt(gram.diagonal()) + (gram.diagonal() == 0)
    factor = lapack.dpotrf(gram / scale / scale[:, None] + 1e-12 * np.eye(len(scale)))[0]
    return lambda vector: lapack.dpotrs(factor, vector / scale)[0] / scale


def weak_root(
    products: Array, times: Callable[[Array], Array], least: float, most: int
) -> Array | None:
    """Return a triangular root of nearly singular `products`, if at `most` directions are weak.

    Forming them has lost the digits of those directions, so ``times(weak)`` reads the rows again
    along them. It returns each one's products with all the columns, then with the other weak ones.
    A direction is weak if its eigenvalue, on a unit diagonal, is below `least`.
    """
    scale = np.sqrt(products.diagonal())
    used = np.flatnonzero(scale)
    values, vectors = np.linalg.eigh((products / scale / scale[:, None])[np.ix_(used, used)])
    count = np.count_nonzero(values < least)
    if count > most:
        return None
    directions, roots = np.zeros((2, len(used), len(scale)))
    directions[:, used], roots[:, used] = vectors.T / scale[used], vectors.T * scale[used]
    strong = np.sqrt(values[count:, None])
    root = np.zeros_like(products)
    root[count : len(used)] = strong * roots[count:]
    if count:
        with_all, with_weak = np.hsplit(times(directions[:count]), [len(products)])
        coupling = directions[count:] @ with_all.T / strong
        root[count : len(used)] += coupling @ roots[:count]
        inner = square_root(with_weak - coupling.T @ coupling).T
        root[: len(inner)] = inner @ roots[:count]
    return np.linalg.qr(root, "r")
