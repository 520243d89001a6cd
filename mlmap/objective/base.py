"""The one interface that solvers, the verdict and inference see.

An objective is a negative log-density, to be minimised, of a flat unconstrained vector.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mlmap.objective.arrows import product

type Array = np.ndarray[Any, Any]

# Past this many parameters a dense curvature (3.2 GB) is refused rather than attempted.
MAX_DENSE = 20_000


class Point(NamedTuple):
    """An objective evaluated at `x`. The Hessian is there only if it was asked for."""

    x: Array
    value: float
    gradient: Array
    hessian: Any = None

    @property
    def finite(self) -> bool:
        # One sum sees any NaN or infinity, at a fraction of the cost of testing each entry.
        curvature = 0.0 if self.hessian is None else self.hessian.sum()
        return math.isfinite(self.value + self.x.sum() + self.gradient.sum() + curvature)


class Guide(NamedTuple):
    """How to make an approximate inverse of a `Curvature`, and how many products that costs.

    `make` takes the curvature's diagonal, and the part of it that other terms have added. It
    returns a function of a vector, or None if the curvature is too nearly singular.
    """

    cost: float
    make: Callable[[Array, Array], Callable[[Array], Array] | None]


class Curvature(NamedTuple):
    """The Hessian at one point as an operator, for problems too wide to form it."""

    times: Callable[[Array], Array]  # of a matrix whose columns are directions
    diagonal: Callable[[], Array]  # may be a rough, positive estimate
    block: Callable[[Array], Array]  # the dense rows and columns at these indices
    guide: Guide | None = None

    @classmethod
    def none(cls, size: int) -> Curvature:
        return cls(np.zeros_like, lambda: np.zeros(size), lambda i: np.zeros((len(i), len(i))))


class Objective(ABC):
    """A twice-differentiable function of `size` free values."""

    size: int

    @abstractmethod
    def slope(self, x: Array) -> Point:
        """Return the value and the gradient."""

    @abstractmethod
    def expand(self, x: Array) -> Point:
        """Return the value, the gradient and the dense Hessian."""

    @abstractmethod
    def curvature(self, x: Array) -> Curvature:
        """Return the Hessian as an operator."""

    def restricted(self, x: Array, free: Array) -> Objective:
        """Return the objective of the coordinates at `free`, with the rest held at `x`."""
        return Held(self, x, free)

    def thinned(self, stride: int) -> Objective | None:
        """Return a cheap stand-in from every `stride`-th row, or None where that does not pay."""
        return None

    def sketch(self, x: Array, depth: int) -> Array | None:
        """Estimate the Hessian from some of the rows, unless that does not pay.

        An objective that can pick its rows takes about `depth` of them for each parameter.
        """
        sample = self.thinned(5)
        return None if sample is None else sample.expand(x).hessian

    def glimpse(self) -> Objective | None:
        """Return a stand-in from a few adjacent rows, which is cheap but may be far from fair."""
        return None

    def smoothed(self, points: Sequence[Array]) -> Callable[[float], Objective] | None:
        """Return a map from a width to this objective with its kinks rounded that much.

        Widths are relative to the size of each kink's argument at `points`. None means that
        there is no kink.
        """
        return None

    def focused(self, x: Array) -> Objective:
        """Return a stand-in near `x`, in which only the rows beside a kink are evaluated again."""
        return self

    @property
    def costly_curvature(self) -> bool:
        """Whether a Hessian takes long enough, beside a gradient, to be worth reusing."""
        return False

    @property
    def hessian_cost(self) -> float:
        """Roughly how many gradients take as long as a Hessian."""
        return self.size

    @property
    def bound_by_rows(self) -> bool:
        """Whether reading the rows outweighs both forming the whole Hessian and factoring it."""
        return False


class Likelihood(Objective):
    """An objective that sums one negative log-density a row, each times a weight."""

    n_rows: int | None  # None where the function returns only a total
    length: int  # rows of data, which a total also has
    weights: Array | None
    in_memory = True
    keeps_digits = False  # whether it is known to, however far a parameter runs
    placement: Any = None  # the devices, if not the host
    caveat: str | None = None  # anything the summary should say about the derivatives

    @abstractmethod
    def log_densities(self, x: Array) -> Array:
        """Return each row's log-density, unweighted."""

    @abstractmethod
    def scores(self, x: Array, basis: Array) -> Iterator[tuple[slice, Array]]:
        """Yield, block by block, each row's unweighted slope along each column of `basis`."""

    @abstractmethod
    def reweighted(self, weights: Array) -> Likelihood:
        """Return the same likelihood with these weights in place of its own."""

    @abstractmethod
    def as_function(self) -> Any:
        """Return the same likelihood as a `FunctionLikelihood`, which JAX can trace whole."""

    def score_products(self, x: Array, basis: Array, weights: Array) -> Array:
        """Return the sum of the outer products of the rows' `scores`, with these `weights`."""
        sums = np.zeros((basis.shape[1],) * 2)
        for rows, scores in self.scores(x, basis):
            scaled = times_weights(scores, np.sqrt(weights[rows, None]))
            sums += scaled.T @ scaled
        return sums

    def score_sums(self, x: Array, basis: Array, codes: Array) -> Array:
        """Return the weighted sum of the `scores` of the rows that have each code, one a line."""
        sums = np.zeros((codes.max() + 1, basis.shape[1]))
        for rows, scores in self.scores(x, basis):
            if self.weights is not None:
                scores = times_weights(scores, self.weights[rows, None])
            present, places = np.unique(codes[rows], return_inverse=True)
            sums[present] += summed_by(places, scores)
        return sums

    def sum_products(self, x: Array, basis: Array, codes: Array) -> Array:
        """Return the sum of the outer products of the `score_sums`."""
        sums = self.score_sums(x, basis, codes)
        return product(sums.T, sums)

    def take(self, rows: slice | Array) -> Likelihood:
        """Return the likelihood of some of the rows, if they are independent."""
        raise NotImplementedError

    def reread(self) -> Likelihood:
        """Return the likelihood without anything that it has remembered of its rows."""
        return self

    def can_thin(self, n_rows: int) -> bool:
        """Whether so many of the rows could stand in for all of them."""
        return False

    def thinned(self, stride: int) -> Objective | None:
        if self.length < 10_000 or not self.can_thin(self.length // stride):
            return None
        return self.take(slice(0, None, stride)).standing_for(self.total_weight or self.length)

    def standing_for(self, total_weight: float) -> Likelihood | None:
        """Return the likelihood with its weights scaled up to this total."""
        weights = self.weights
        if weights is None or is_even(weights):
            return self.reweighted(np.broadcast_to(total_weight / self.length, self.length))
        return self.reweighted(weights * (total_weight / weights.sum())) if weights.any() else None

    def barrier(self) -> Likelihood | None:
        """Return the same rows with a log-density that falls to -∞ at any wall of this one's."""
        return None

    def kink_sizes(self, x: Array) -> Array | None:
        """Return the mean size of the argument of each kink, or None if there is none."""
        return None

    def rounded(self, widths: Array) -> Likelihood:
        """Return the likelihood with each kink rounded to its width."""
        return self

    def smoothed(self, points: Sequence[Array]) -> Callable[[float], Objective] | None:
        if self.kink_sizes(points[0]) is None:
            return None
        sizes = np.nan_to_num([self.kink_sizes(x) for x in points], nan=0.0, posinf=0.0)
        # The first point sets the widths, unless it sits on the kink itself.
        unit = np.maximum(sizes[0], 1e-3 * sizes.max(0))
        return lambda width: self.rounded(width * np.where(unit > 0, unit, 1.0))

    def counted_log_densities(self, x: Array) -> Array:
        """Return the log-densities of the rows that have any weight."""
        values = self.log_densities(x)
        return values if self.weights is None else values[self.weights > 0]

    def require_independent(self, x: Array, purpose: str) -> None:
        """Raise if a row's log-density is seen to depend on other rows."""
        return

    @property
    def total_weight(self) -> float | None:
        if self.weights is None:
            return self.n_rows
        return float(self.weights[0] * self.length if is_even(self.weights) else self.weights.sum())


class Sum(Objective):
    """A likelihood plus terms that are counted once, such as priors."""

    def __init__(self, *terms: Objective) -> None:
        self.terms = terms
        self.size = terms[0].size

    def slope(self, x: Array) -> Point:
        return add_points([term.slope(x) for term in self.terms])

    def expand(self, x: Array) -> Point:
        return add_points([term.expand(x) for term in self.terms])

    def curvature(self, x: Array) -> Curvature:
        parts = [term.curvature(x) for term in self.terms]
        guide = parts[0].guide

        def make(diagonal: Array, added: Array) -> Any:
            return guide and guide.make(
                diagonal, total([added, *(p.diagonal() for p in parts[1:])])
            )

        return Curvature(
            lambda directions: total([part.times(directions) for part in parts]),
            lambda: total([part.diagonal() for part in parts]),
            lambda index: total([part.block(index) for part in parts]),
            guide and guide._replace(make=make),
        )

    def restricted(self, x: Array, free: Array) -> Objective:
        return Sum(*(term.restricted(x, free) for term in self.terms))

    def thinned(self, stride: int) -> Objective | None:
        rows = self.terms[0].thinned(stride)
        return rows and Sum(rows, *(term.thinned(stride) or term for term in self.terms[1:]))

    def glimpse(self) -> Objective | None:
        rows = self.terms[0].glimpse()
        return None if rows is None else Sum(rows, *self.terms[1:])

    def sketch(self, x: Array, depth: int) -> Array | None:
        rows = self.terms[0].sketch(x, depth)
        others = (term.expand(x).hessian for term in self.terms[1:])
        return None if rows is None else sum(others, rows)

    def smoothed(self, points: Sequence[Array]) -> Callable[[float], Objective] | None:
        makers = [term.smoothed(points) for term in self.terms]
        if not any(makers):
            return None
        return lambda width: Sum(*(m(width) if m else t for m, t in zip(makers, self.terms)))

    def focused(self, x: Array) -> Objective:
        rows = self.terms[0].focused(x)
        return self if rows is self.terms[0] else Sum(rows, *self.terms[1:])

    @property
    def costly_curvature(self) -> bool:
        return any(term.costly_curvature for term in self.terms)

    @property
    def hessian_cost(self) -> float:
        costly = (term.hessian_cost for term in self.terms[1:] if term.costly_curvature)
        return max([self.terms[0].hessian_cost, *costly])

    @property
    def bound_by_rows(self) -> bool:
        return self.terms[0].bound_by_rows


class Held(Objective):
    """An objective of the coordinates at `free`, with the rest held at `x`."""

    def __init__(self, whole: Objective, x: Array, free: Array) -> None:
        self.whole, self.anchor, self.free = whole, x, free
        self.size = len(free)

    def embed(self, x: Array) -> Array:
        """Return the whole vector that has `x` in the free places."""
        full = self.anchor.copy()
        full[self.free] = x
        return full

    def slope(self, x: Array) -> Point:
        point = self.whole.slope(self.embed(x))
        return Point(x, point.value, point.gradient[self.free])

    def expand(self, x: Array) -> Point:
        return self.slope(x)._replace(hessian=self.curvature(x).block(np.arange(self.size)))

    def curvature(self, x: Array) -> Curvature:
        whole = self.whole.curvature(self.embed(x))

        def times(directions: Array) -> Array:
            full = np.zeros((self.whole.size, directions.shape[1]))
            full[self.free] = directions
            return whole.times(full)[self.free]

        return Curvature(
            times, lambda: whole.diagonal()[self.free], lambda index: whole.block(self.free[index])
        )

    def sketch(self, x: Array, depth: int) -> Array | None:
        whole = self.whole.sketch(self.embed(x), depth) if self.whole.size < 6 * self.size else None
        return None if whole is None else whole[np.ix_(self.free, self.free)]

    @property
    def costly_curvature(self) -> bool:
        return self.size > 8 and self.whole.costly_curvature

    @property
    def hessian_cost(self) -> float:
        return min(self.size, self.whole.hessian_cost)


def is_even(weights: Array) -> bool:
    """Whether `weights` is one number above zero, broadcast to all rows: then none need be read."""
    return weights.strides == (0,) and bool(weights[:1].any())


def times_weights(values: Array, weights: Array) -> Array:
    """Return the product, in which what has no weight is 0 even if it is NaN."""
    with np.errstate(all="ignore"):
        weighted = values * weights
        return weighted if math.isfinite(weighted.sum()) else np.where(weights > 0, weighted, 0.0)


def summed_by(codes: Array, matrix: Array, weights: Any = None, count: int = 0) -> Array:
    """Return the sum of the rows of `matrix` that have each code, of which there are `count`."""
    weights = np.ones(len(codes)) if weights is None else weights
    shape = (count or codes.max() + 1, len(codes))
    return sparse.csc_array((weights, codes, np.arange(len(codes) + 1)), shape) @ matrix


def total(parts: Sequence[Any]) -> Any:
    """Add the parts, without the copy that a leading zero would cost."""
    return sum(parts[1:], parts[0])


def add_points(points: Sequence[Point]) -> Point:
    """Add evaluations made at one `x`."""
    x, values, gradients, hessians = zip(*points)
    hessian = None if hessians[0] is None else total(hessians)
    return Point(x[0], total(values), total(gradients), hessian)


def unit_columns(size: int, index: Array) -> Array:
    """Return the columns of the identity matrix at `index`."""
    columns = np.zeros((size, len(index)))
    columns[index, np.arange(len(index))] = 1.0
    return columns


def placed(directions: Array, among: Array, size: int) -> Array:
    """Return directions `among` some coordinates as directions among all."""
    if len(among) == size:
        return directions
    whole = np.zeros((size, directions.shape[1]))
    whole[among] = directions
    return whole


def require_dense(size: int) -> None:
    """Refuse a dense matrix over `size` parameters that would exhaust memory."""
    if size > MAX_DENSE:
        raise ValueError(
            f"This needs a dense {size:,} × {size:,} matrix ({size * size * 8 / 1e9:,.0f} GB), and "
            f"the limit is {MAX_DENSE:,} parameters. The estimates and predictions do not need it. "
            "For standard errors, refit with fewer parameters."
        )
