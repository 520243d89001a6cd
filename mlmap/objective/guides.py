"""An approximate inverse of the curvature on a dense design, which spares conjugate gradients.

Where several predictors share the design, each row's bends are taken as a multiple of one small
matrix. The curvature is then a Kronecker product, and one matrix of cross-products serves for all.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import lapack

from mlmap.objective.base import Array, Guide
from mlmap.objective.chain import Chain
from mlmap.objective.design import Design
from mlmap.objective.roots import scaled_cholesky
from mlmap.objective.workers import even_slices, fold_blocks, map_blocks

_MOST_CELLS = 2**25  # of all the factors
_CONDITION = 1e-11
# Multiplications that BLAS does, in a symmetric product and in a factoring, while a cell is read.
_GRAM_PACE, _FACTOR_PACE = 45, 40
_SLIGHT = 1e-4  # of its own curvature: stands in for the prior of a coefficient that has none

type Solver = Callable[[Array], Array]
type Blocks = Sequence[tuple[Chain, Array]]  # each with its rows' bends


def guide_of(blocks: Blocks) -> Guide | None:
    """Return the guide for the first group of predictors, unless it would be too large."""
    design, count, _ = blocks[0][0].groups[0]
    n_rows = sum(chain.n_rows for chain, _ in blocks)
    side = min(n_rows, design.width)
    if not 0 < design.width <= 2 * design.dense_width or count * side**2 > _MOST_CELLS:
        return None
    cells = n_rows * design.width
    work = cells * side / _GRAM_PACE + count * side**3 / _FACTOR_PACE
    return Guide(2 + work / (cells * max(count / 3, 1)), lambda *args: _made(blocks, *args))


def _made(blocks: Blocks, diagonal: Array, added: Array) -> Solver | None:
    """Return the solver for a curvature with this `diagonal`, of which priors have `added` some."""
    chain = blocks[0][0]
    (design, count, _), part = chain.groups[0], chain.parts[0]
    i, j = np.array(chain.density.pairs[: count * (count + 1) // 2]).T
    small = np.zeros((count, count))
    small[i, j] = sum(bends[: len(i)].sum(1) for _, bends in blocks)
    if not (np.isfinite(small).all() and small.trace() > 0):
        return None
    sizes, rotation = np.linalg.eigh(small / small.trace())
    rows = [(c.groups[0].design, abs(bends[: len(i)][i == j].sum(0))) for c, bends in blocks]
    ridge = abs(added[part]).reshape(count, -1).mean(0)
    if sum(len(weights) for _, weights in rows) >= design.width:
        solvers = _by_columns(rows, abs(sizes), ridge)
    elif np.count_nonzero(ridge) < 0.9 * len(ridge):
        return None
    else:
        own = diagonal[part].reshape(count, -1).mean(0)
        solvers = _by_rows(rows, abs(sizes), np.where(ridge > 0, ridge, _SLIGHT * own))
    if solvers is None:
        return None

    def solve(vector: Array) -> Array:
        result = vector / diagonal
        result[part] = (rotation @ solvers(rotation.T @ vector[part].reshape(count, -1))).ravel()
        return result

    return solve


def _inverses(gram: Array, sizes: Array, ridge: Array) -> Solver | None:
    """Return what solves ``size · gram + ridge`` for each line of a matrix, one size a line."""

    def factored(size: float) -> Array | None:
        matrix = size * gram
        matrix.flat[:: len(gram) + 1] += ridge
        found = scaled_cholesky(matrix, _CONDITION)
        return None if found is None else found[0] * found[1]

    factors = map_blocks(factored, sizes.tolist())
    if any(factor is None for factor in factors):
        return None
    return lambda lines: np.array([lapack.dpotrs(*pair)[0] for pair in zip(factors, lines)])


def _by_columns(rows: Sequence[tuple[Design, Array]], sizes: Array, ridge: Array) -> Solver | None:
    gram = fold_blocks(lambda block: block[0].cross(*block), rows, np.add)
    return _inverses(gram, sizes, ridge)


def _by_rows(rows: Sequence[tuple[Design, Array]], sizes: Array, ridge: Array) -> Solver | None:
    """Return the same solver by Woodbury's identity, for fewer rows than columns."""
    designs, roots = [design for design, _ in rows], np.sqrt(np.concatenate([w for _, w in rows]))
    ends = np.cumsum([design.n_rows for design in designs])[:-1]

    def products(columns: slice) -> Array:
        chosen = np.arange(columns.start, columns.stop)
        matrix = np.vstack([design.select(chosen).toarray() for design in designs])
        matrix /= np.sqrt(ridge[columns])
        return np.dot(matrix, matrix.T)

    parts = even_slices(len(ridge), max(2**18 // len(roots), 2 * len(roots)))
    gram = fold_blocks(products, parts, np.add) * roots * roots[:, None]
    if (inner := _inverses(gram, sizes, np.ones(len(roots)))) is None:
        return None

    def solve(lines: Array) -> Array:
        lines = lines / ridge
        moves = np.hstack(map_blocks(lambda design: design.loaded().matvec(lines), designs))
        pairs = list(zip(designs, np.hsplit(inner(moves * roots) * roots * sizes[:, None], ends)))
        return lines - fold_blocks(lambda p: p[0].loaded().rmatvec(p[1]), pairs, np.add) / ridge

    return solve
