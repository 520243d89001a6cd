"""The spread of the rows' scores, which is the middle of every robust covariance."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mlmap.errors import warn
from mlmap.objective.base import Array, Likelihood

FEW_CLUSTERS = 10


def meat(
    likelihood: Likelihood,
    x: Array,
    basis: Array,
    clusters: Array | None = None,
    inflation: Array | None = None,
) -> Array:
    """Return the sum of the outer products of the scores along `basis`, by row or by cluster."""
    size = basis.shape[1]
    sums = np.zeros((size if clusters is None else clusters.max() + 1, size))
    for rows, scores in likelihood.scores(x, basis):
        weights = np.ones(len(scores)) if likelihood.weights is None else likelihood.weights[rows]
        if not weights.all():
            scores = np.where(weights[:, None] > 0, scores, 0.0)
        if clusters is None:
            scores = (
                scores
                * np.sqrt(weights if inflation is None else weights * inflation[rows])[:, None]
            )
            sums += scores.T @ scores
        else:
            present, local = np.unique(clusters[rows], return_inverse=True)
            sums[present] += sparse.csc_array((weights, local, np.arange(len(local) + 1))) @ scores
    return sums if clusters is None else sums.T @ sums


def cluster_codes(ids: Any, weights: Array | None) -> tuple[Array, int]:
    """Return a code for each row's cluster, and the number of clusters that carry weight."""
    codes = pd.factorize(ids)[0]
    counted = np.ones(len(codes), bool) if weights is None else weights > 0
    if (codes[counted] < 0).any():
        row = np.flatnonzero(counted & (codes < 0))[0]
        raise ValueError(f"cluster has a missing id in row {row}. Give every row a cluster.")
    count = np.count_nonzero(np.bincount(codes[counted]))
    if count < 2:
        raise ValueError("cluster has only one value. Clustered errors need at least two clusters.")
    if count < FEW_CLUSTERS:
        warn(f"There are only {count} clusters. Errors from so few are often much too small.")
    return np.maximum(codes, 0), int(count)


def square_root(matrix: Array, inverse: bool = False) -> Array:
    """Return R with ``R Rᵀ`` equal to a positive semi-definite matrix, or to its inverse."""
    if not np.isfinite(matrix).all():
        return matrix * np.nan
    scale = np.sqrt(abs(matrix.diagonal()))
    scale[scale == 0] = 1.0
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    if inverse:
        return vectors / np.sqrt(np.where(values > 0, values, np.nan)) / scale[:, None]
    return vectors * np.sqrt(np.maximum(values, 0.0)) * scale[:, None]
