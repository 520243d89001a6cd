"""Choose the coordinates in which a design's coefficients are fitted.

Columns are centred, so that their origin costs no digits. Scale needs no help: every solver
measures in standard errors. Coefficients are reported, and priors applied, in the user's units.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy import sparse

from mlmap.objective.base import Array
from mlmap.objective.design import Design
from mlmap.objective.devices import is_resident, rows_of
from mlmap.objective.pieces import Codes, Dense
from mlmap.objective.roots import scaled_cholesky
from mlmap.regression.recipes import Built
from mlmap.solvers.strategy import WIDE

COMPACT = 2**22  # cells, up to which one centred copy is quicker than a design's structure
SPARSE_FROM = 150  # columns, from which the matrix of a basis is quicker as a sparse one
_FAR = 1e4  # standard deviations from zero, past which a column is centred before each product


class Basis(NamedTuple):
    """A design for free values z, with coefficients ``origin + matrix @ z``."""

    design: Design
    matrix: Any
    origin: Array
    owners: Array
    offset: Array | None  # the part of the predictor that held coefficients make

    def on(self, built: Built) -> Basis:
        """Return the same basis on other rows. It must have been made `reusable`."""
        design, offset = _without_held(built, self.origin, np.isin(built.order, self.owners))
        pairs: Any = zip(design.pieces, self.design.pieces)
        pieces = [
            Dense(new.source, old.shift, old.far) if isinstance(old, Dense) else new
            for new, old in pairs
        ]
        return self._replace(design=Design(pieces, design.n_rows), offset=offset)


def _without_held(built: Built, origin: Array, free: Array) -> tuple[Design, Array | None]:
    if free.all():
        return built.design, None
    held = built.design.select(np.flatnonzero(~free))
    offset = held.loaded().matvec(origin[built.order[~free]][None])[0]
    return built.design.select(np.flatnonzero(free)), np.broadcast_to(offset, held.n_rows)


def conditioned(
    built: Built,
    y: Array,
    held: dict[int, float],
    *,
    centre: bool,
    rotate: bool,
    reusable: bool,
    often: bool,
) -> Basis:
    """Return a basis for the coefficients that are not `held`, given the response `y`.

    `centre` lets the intercept absorb the columns' means, and `rotate` lets columns be mixed. A
    `reusable` basis keeps the design's structure, so that it can be put on other rows. One whose
    rows are read `often` is worth a compact copy.
    """
    origin, free = np.zeros(len(built.names)), np.ones(len(built.order), bool)
    if held:
        origin[list(held)], free = list(held.values()), ~np.isin(built.order, list(held))
    (design, offset), owners = _without_held(built, origin, free), built.order[free]
    raw, shift = design, np.zeros(design.width)
    if centre := centre and built.intercept and 0 not in held:
        # Columns may be mixed only where they have no prior, and only then can one run away.
        pieces = [_centred(p, rotate) if isinstance(p, Dense) else p for p in design.pieces]
        for piece, part in zip(pieces, design.parts):
            shift[part] = getattr(piece, "shift", 0.0)
        design = Design(pieces, design.n_rows)
    size, rotation = len(origin), None
    if not reusable and _is_compact(design):
        design = Design([Dense(design.toarray())], design.n_rows) if often else design
        rotation = _rotation(design) if rotate else None
    if rotation is None and design.width > SPARSE_FROM:
        moved, columns = np.flatnonzero(shift), np.arange(design.width)
        places = (np.concatenate([owners, 0 * moved]), np.concatenate([columns, moved]))
        matrix = sparse.csr_array(
            (np.concatenate([np.ones(len(owners)), -shift[moved]]), places), (size, len(owners))
        )
        if centre and rotate and not reusable and design.width > WIDE:
            design, mixing = _rebased(design, y)
            matrix = matrix @ mixing
        return Basis(design, matrix, origin, owners, offset)
    mixing = np.eye(design.width)
    mixing[:1] -= shift
    if rotation is not None:
        mixing = mixing @ rotation
        design = Design([Dense(_accurate_product(raw.toarray(), mixing))], design.n_rows)
    matrix = np.zeros((size, design.width))
    matrix[owners] = mixing
    return Basis(design, matrix, origin, owners, offset)


def _is_compact(design: Design) -> bool:
    """Whether a dense copy on the host would be small, and waste little on zeros."""
    return (
        0 < design.n_rows * design.width <= COMPACT
        and design.width <= min(design.dense_width + (64 if design.n_rows < 5000 else 8), WIDE)
        and not any(is_resident(getattr(piece, "source", None)) for piece in design.pieces)
    )


def _centred(piece: Dense, may_run_away: bool) -> Dense:
    count = min(max(2**15 // piece.width, 32), 128)  # each cell may be a read from memory
    sample = np.asarray(rows_of(piece.source, slice(0, None, piece.n_rows // count + 1)), float)
    deviations = sample - sample[0]  # exactly zero for a constant column
    shift = sample[0] + deviations.mean(0)
    if may_run_away:  # a rare flag keeps its zeros, so that its coefficient can do so alone
        shift *= 2 * np.count_nonzero(sample, 0) > len(sample)
    return Dense(piece.source, shift, bool((abs(shift) > _FAR * abs(deviations).max(0)).any()))


def _rebased(design: Design, y: Array) -> tuple[Design, Any]:
    """Return the design with each factor based where `y` varies most, and the way back from it.

    A base level with no events would run away along all of a factor's coefficients at once, which
    only a dense Hessian can tell from a ridge. In another level's column it runs away alone.
    """
    pieces, back = [*design.pieces], sparse.eye_array(design.width, format="csr")
    for k, (piece, part) in enumerate(zip(design.pieces, design.parts)):
        if not (isinstance(piece, Codes) and piece.values is None):
            continue
        rows, sums, squares = (np.bincount(piece.codes, w) for w in (None, y, y * y))
        base, order = np.argmax(squares - sums**2 / np.maximum(rows, 1)), np.arange(piece.width + 1)
        if base < piece.width:
            order[[base, -1]] = piece.width, base
            pieces[k], column = Codes(order[piece.codes], piece.width), part.start + base
            moved = np.r_[0, part, column]  # the intercept gains what each level loses
            signs, places = np.where(moved, -1.0, 1.0), (moved, np.full(len(moved), column))
            back += sparse.csr_array((signs, places), back.shape)
    return Design(pieces, design.n_rows), back


def _rotation(design: Design) -> Array | None:
    """Return what makes the columns orthonormal, if they are nearly but not quite collinear."""
    stride = design.n_rows // (5 * design.width + 500)
    for rows in [design.take(slice(0, None, stride)), design] if stride > 2 else [design]:
        array = rows.only.matrix() if isinstance(rows.only, Dense) else rows.toarray()
        if scaled_cholesky(gram := array.T @ array, 1e-5) is not None:
            return None
    if design.n_rows < design.width or not gram.diagonal().all():
        return None
    scale = np.sqrt(gram.diagonal())
    triangle = np.linalg.qr(array / scale, "r")
    if np.linalg.cond(triangle) > 1e11:
        return None
    return scipy.linalg.solve_triangular(triangle, np.eye(len(scale))) / scale[:, None]


def _accurate_product(a: Array, b: Array) -> Array:
    """Return ``a @ b`` with about twenty more bits than usual, by Ozaki's exact splitting.

    The product cancels heavily, and its rounding would otherwise act as an error in the data.
    """
    balance = 2.0 ** np.frexp(abs(a).max(0))[1]
    a, b = a / balance, b * balance[:, None]

    def leading(matrix: Array, axis: int) -> Array:
        grid = 2.0 ** (np.frexp(abs(matrix).max(axis, keepdims=True))[1] - 21)
        return np.round(matrix / grid) * grid

    a_high, b_high = leading(a, 1), leading(b, 0)
    return a_high @ b_high + (a_high @ (b - b_high) + (a - a_high) @ b)
