"""Rough inverse Hessians for a CRF's weights, by feature and label, from counts alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from mlmap.objective.base import Array

type Metric = Callable[[Array, Array], Array]

_DOUBT = 0.1  # about the curvature that a token gives its own label, once fitted
_BLOCK_CELLS = 2**17  # in the dense blocks of all labels together


class Counts:
    """How often each feature, and then each label just before, occurs with each label."""

    def __init__(self, matrix: Any, lengths: Array, codes: Array, k: int) -> None:
        later = np.setdiff1d(np.arange(len(codes)), lengths.cumsum() - lengths, True)
        before = sparse.csr_array((np.ones(len(later)), (later, codes[later - 1])), (len(codes), k))
        self.design, self.codes = sparse.hstack([matrix, before], "csr"), codes
        entries, width = self.design.tocoo(), self.design.shape[1]
        cells = entries.col.astype(int) * k + codes[entries.row]
        self.pairs = np.bincount(cells, None, width * k).reshape(width, k)
        self.totals = np.bincount(cells, entries.data, width * k).reshape(width, k)
        self.uses = self.pairs.sum(1)
        squares = np.bincount(entries.col, entries.data**2, width)
        self.units = np.divide(squares, self.uses, np.ones(width), where=self.uses > 0)[:, None]

    def sizes(self, precision: float) -> Array:
        """Return a step size for each weight, from its feature's units and how often it occurs.

        Common features are sums of rarer ones, so they curve far less together than each alone.
        The root of the curvature is the compromise between the two.
        """
        curvature = _DOUBT * self.units * (self.pairs + self.pairs.mean(1, keepdims=True))
        return ((curvature + precision) * (self.units + precision)) ** -0.5

    def diagonal(self, precision: float, free: Array | slice) -> Metric:
        """Return `sizes` as a metric on the weights at `free`."""
        sizes = self.sizes(precision).ravel()[free]
        return lambda _, slope: sizes * slope

    def decorrelated(self, precision: float) -> Metric:
        """Return `sizes` with the overlap of the commonest features undone, label by label.

        Adding a constant to all of a feature's weights changes no probability, so under a smooth
        prior centred on zero their mean stays zero. Steps leave it there.
        """
        k = self.pairs.shape[1]
        sizes = self.sizes(precision).min(1, keepdims=True).repeat(k, 1)
        top = np.argsort(-self.uses, kind="stable")[: int((_BLOCK_CELLS / k) ** 0.5)]
        common, root = self.design[:, top], (self.units[top] + precision) ** 0.5
        parts = (common[self.codes == label] for label in range(k))
        grams = np.array([(part.T @ part).toarray() for part in parts])
        curvature = _DOUBT * (grams + grams.mean(0) / 5) + precision * np.eye(len(top))
        values, vectors = np.linalg.eigh(curvature / root / root.T)
        vectors /= root
        # Still short of the inverse, as a common feature is soon well fitted and curves less.
        blocks = vectors * np.maximum(values, 1e-8)[:, None] ** -0.7 @ vectors.swapaxes(1, 2)
        is_feature = top[:, None] < len(sizes) - k

        def times(_: Array, slope: Array) -> Array:
            slopes = slope.reshape(sizes.shape)
            steps = sizes * slopes
            inner = (blocks @ slopes[top].T[..., None])[..., 0].T
            steps[top] = inner - inner.mean(1, keepdims=True) * is_feature
            return steps.ravel()

        return times
