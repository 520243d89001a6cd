"""Recipes that turn a table into a design, the same way for training rows and for new ones."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mlmap.errors import listing
from mlmap.objective.base import Array
from mlmap.objective.design import Design
from mlmap.objective.pieces import Codes, Columns, Dense, Ones, Piece, Sparse
from mlmap.regression.expressions import expression
from mlmap.regression.factors import Encoded, Factor
from mlmap.regression.parsing import Term, codings
from mlmap.regression.sources import MATRIX
from mlmap.regression.table import Table

INTERCEPT = "Intercept"
MAX_COLUMNS = 2_000_000
# An interaction wider than this must have at least as many rows as columns.
MAX_EMPTY_CROSS = 20_000


class Built(NamedTuple):
    """A design, whose columns are grouped by structure, and the coefficients that they carry."""

    design: Design
    order: Array  # for each column of the design, its place among `names`
    names: list[str]
    terms: dict[str, list[int]]
    intercept: bool  # if so, it is first in the design and among the names


class Recipe:
    """Terms over a table's columns, and then the matrix X if `width` is given.

    With `absorbed`, terms are coded as if there were an intercept, but none is made: the family
    has its own. `states` holds each factor's levels and learnt values.
    """

    def __init__(
        self,
        terms: Sequence[Sequence[Sequence[Any]]],
        width: int | None = None,
        absorbed: bool = False,
        states: dict[Any, Any] | None = None,
    ) -> None:
        self.terms: tuple[Term, ...] = tuple(tuple((f[0], f[1]) for f in term) for term in terms)
        self.width, self.absorbed, self.states = width, absorbed, states or {}
        if absorbed and () not in self.terms:
            self.terms = ((), *self.terms)
        self.expressions = {key: expression(*key) for term in self.terms for key in term}

    def as_data(self) -> dict[str, Any]:
        return {
            "terms": self.terms,
            "width": self.width,
            "absorbed": self.absorbed,
            "states": self.states,
        }

    @property
    def variables(self) -> list[str]:
        names = [name for e in self.expressions.values() for name in e.variables]
        return list(dict.fromkeys(names + [MATRIX] * (self.width is not None)))

    def build(self, table: Table) -> Built:
        """Return the design of these rows. The first call fixes levels and learnt values."""
        n, training = table.n_rows, not self.states
        intercept = () in self.terms and not self.absorbed
        names, terms = [INTERCEPT] * intercept, {INTERCEPT: [0]} if intercept else {}
        dense: list[tuple[Array, int]] = []
        coded: list[tuple[Piece, Array]] = []
        for term, products in zip(self.terms, self._products(table)):
            first, title = len(names), ":".join(text for text, _ in term)
            for product in products:
                parts = [factor.encoded(reduced) for factor, reduced in product]
                _refuse_if_huge(title, parts, len(names), n if training else MAX_COLUMNS)
                _multiply(parts, len(names), dense, coded)
                names += [
                    ":".join(p[::-1]) for p in itertools.product(*(p.labels for p in parts[::-1]))
                ]
            if term:
                terms[title] = list(range(first, len(names)))
        pieces: list[tuple[Piece, Any]] = [(Ones(n), [0])] * intercept
        if dense:
            columns, places = zip(*dense)
            pieces.append((Dense(_side_by_side(columns)), places))
        if self.width is not None:
            pieces.append((self._matrix(table), np.arange(self.width) + len(names)))
            names += [f"x{j}" for j in range(self.width)]
        pieces += coded
        order = np.concatenate([np.zeros(0, int), *(places for _, places in pieces)])
        return Built(
            Design([piece for piece, _ in pieces], n),
            order,
            _unique(names, intercept),
            terms,
            intercept,
        )

    def _products(self, table: Table) -> list[list[list[tuple[Factor, bool]]]]:
        """Return for each term its products of factors, each with whether it is reduced."""
        factors = {
            k: Factor(e, table, self.states.setdefault(k, {})) for k, e in self.expressions.items()
        }
        spanning = frozenset(key for key, factor in factors.items() if factor.spans_intercept)
        return [
            [[(factors[key], reduced) for key, reduced in product] for product in term if product]
            for term in codings(self.terms, spanning)
        ]

    def owned(self, table: Table, groups: Array, count: int) -> tuple[Array, bool]:
        """Return which coefficients each group of rows has alone, and if they mean the same."""
        products = list(itertools.chain(*self._products(table)))
        parts = [np.ones((count, int(() in self.terms and not self.absorbed)), bool)]
        for product in products:
            owned = np.ones((count, 1), bool)
            for factor, reduced in product:
                own = factor.owned(reduced, groups, count)
                owned = (own[:, :, None] & owned[:, None]).reshape(count, -1)
            parts.append(owned)
        plain = all(factor.contrasts is None for product in products for factor, _ in product)
        return np.hstack([*parts, np.ones((count, self.width or 0), bool)]), plain

    def _matrix(self, table: Table) -> Piece:
        matrix = table.columns[MATRIX]
        if matrix.shape[1] != self.width:
            raise ValueError(
                f"X has shape {matrix.shape}, but the fit has {self.width} columns. "
                "For a single row, use X.reshape(1, -1)."
            )
        return Sparse(matrix) if sparse.issparse(matrix) else Dense(matrix)


def _multiply(parts: list[Encoded], first: int, dense: list[Any], coded: list[Any]) -> None:
    """Add the products of the parts' columns, in which the first part varies fastest."""
    codes, width, places, stride = None, 1, np.zeros(1, int), 1
    numeric: list[tuple[Any, int]] = [(None, first)]
    for labels, columns, part_codes in parts:
        if columns is not None:
            numeric = [
                (column if values is None else values * column, place + k * stride)
                for k, column in enumerate(columns)
                for values, place in numeric
            ]
        else:
            if codes is None:
                codes = part_codes
            else:
                absent = (codes == width) | (part_codes == len(labels))
                codes = np.where(absent, width * len(labels), codes + width * part_codes)
            places, width = (
                (stride * np.arange(len(labels))[:, None] + places).ravel(),
                width * len(labels),
            )
        stride *= len(labels)
    if codes is None:
        dense += numeric
    else:
        coded += [(Codes(codes, width, values), places + place) for values, place in numeric]


def _refuse_if_huge(title: str, parts: list[Encoded], before: int, n_rows: int) -> None:
    sizes = [len(part.labels) for part in parts]
    width, crossed = math.prod(sizes), sum(size > 1 for size in sizes) > 1
    if before + width > MAX_COLUMNS or (crossed and width > max(MAX_EMPTY_CROSS, n_rows)):
        raise ValueError(
            f"The term {title} would make {width:,} columns "
            f"({' × '.join(f'{s:,}' for s in sizes)}). The limit is {MAX_COLUMNS:,} in all, and "
            f"for an interaction the larger of {MAX_EMPTY_CROSS:,} and the number of rows. If "
            "these are identifiers, leave one out, or make one column of the pairs that occur."
        )


def _side_by_side(columns: Sequence[Array]) -> Any:
    """Return the columns as one matrix: a view, if they already lie evenly in one array."""
    first = columns[0]
    if first.size * len(columns) < 2**20 or len(columns) == 1:
        return first[:, None] if len(columns) == 1 else np.array(columns).T
    gaps = set(np.diff([column.ctypes.data for column in columns]).tolist())
    alike = all(c.base is first.base and c.strides == first.strides for c in columns)
    if first.base is not None and alike and len(gaps) == 1 and min(gaps) > 0:
        shape, strides = (len(first), len(columns)), (first.strides[0], gaps.pop())
        return np.lib.stride_tricks.as_strided(first, shape, strides, writeable=False)
    return Columns(columns)


def _unique(names: list[str], intercept: bool) -> list[str]:
    names = [
        f"`{name}`" if name == INTERCEPT and i >= intercept else name
        for i, name in enumerate(names)
    ]
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(
            f"Two coefficients would both be called {listing(repeated)}. Rename a column or a "
            "level."
        )
    return names
