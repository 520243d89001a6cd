"""Quantities of rows along the columns of a basis, such as the root of a covariance.

Moving every row along every column always works. `hessian` and `traces` go by the design's
structure instead, and return None where that would not pay, or would lose digits.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mlmap.objective.arrows import product
from mlmap.objective.base import Array
from mlmap.objective.chain import Chain
from mlmap.objective.workers import fold_blocks, map_blocks, row_slices

_MOVED_CELLS = 2**19  # rows times directions
_CANCELLING = 1e6  # terms may be this many times their sum, which then has ten digits left

type Blocks = Sequence[tuple[Chain, slice]]


def moves(blocks: Blocks, basis: Array) -> Iterator[tuple[slice, list[Array]]]:
    """Yield, by block, how each slot moves along each column of `basis`: (columns, rows)."""
    most, basis = max(_MOVED_CELLS // max(basis.shape[1], 1), 128), np.ascontiguousarray(basis)
    for chain, block in blocks:
        for rows in row_slices(chain.n_rows, most):
            place = slice(block.start + rows.start, block.start + rows.stop)
            yield place, chain.take(rows).loaded().moves(basis.T)


def is_narrow(basis: Array) -> bool:
    """Whether sums in all the coordinates would cost more than along these few directions."""
    return 2 * basis.shape[1] < len(basis)


def hessian(blocks: Blocks, basis: Array, bends: Callable[[int], Array]) -> Array | None:
    """Return ``basisᵀ H basis``, for the H that the `bends` of each numbered block make."""
    if is_narrow(basis):
        return None
    whole = fold_blocks(lambda k: blocks[k][0].hessian(bends(k)), range(len(blocks)), np.add)
    found = product(basis.T, product(whole, basis))
    return found if (whole.diagonal() @ basis**2 <= _CANCELLING * found.diagonal()).all() else None


def traces(blocks: Blocks, basis: Array, bends: Callable[[slice], Array]) -> Array | None:
    """Return the trace of ``basisᵀ H basis`` for each row's own H, given the `bends` of any rows.

    Those of the last pairs may be left out.
    """
    cost = sum(count * design.pairing_cost for design, count, _ in blocks[0][0].predictors)
    if basis.shape[1] < cost or len(basis) ** 2 > 1000 * blocks[-1][1].stop:
        return None

    def against(matrix: Array) -> Array:
        return np.concatenate(map_blocks(lambda b: b[0].traces(bends(b[1]), matrix), blocks))

    covariance = product(basis, basis.T)
    found, uncoupled = against(covariance), against(np.diag(covariance.diagonal()))
    return found if (uncoupled <= _CANCELLING * found).all() else None
