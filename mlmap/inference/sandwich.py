"""The spread of the rows' scores, which is the middle of every robust covariance."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from mlmap.errors import Undefined, warn
from mlmap.inference.archive import gathered
from mlmap.objective.base import Array, Likelihood, summed_by
from mlmap.objective.members import Members
from mlmap.objective.team import Team
from mlmap.objective.workers import map_blocks, row_slices

FEW_CLUSTERS = 10


def by_row(likelihood: Likelihood, x: Array, basis: Array, inflation: Array | None = None) -> Array:
    """Return the weighted sum of the outer products of the rows' scores along `basis`."""
    weights = np.ones(likelihood.n_rows or 0) if likelihood.weights is None else likelihood.weights
    weights = weights if inflation is None else weights * inflation
    return likelihood.score_products(x, basis, weights)


def by_member(members: Members, x: Array, bases: Array) -> tuple[Array, Array]:
    """Return `by_row` for each member of a batch, along its own basis, and its log-likelihood."""
    places = np.arange(len(x))

    def some(part: slice) -> tuple[Array, Array]:
        return members.score_products(places[part], x[part], bases[part])

    spreads, values = zip(*map_blocks(some, row_slices(len(x), members.n_seats)))
    return np.concatenate(spreads), np.concatenate(values)


def by_cluster(
    parts: Iterable[Any], cluster: Any, x: Array, basis: Array, team: Team, is_whole: bool
) -> tuple[Array, int]:
    """Return the sum of the outer products of the clusters' summed scores, and their number.

    Unless one part `is_whole`, a cluster may span several.
    """
    labels, sums = np.zeros(0, object), np.zeros((0, basis.shape[1]))
    for part in parts:
        likelihood = part.likelihood
        codes, ids = cluster_codes(part.column(cluster, "cluster"), likelihood.weights)
        if is_whole:
            return likelihood.sum_products(x, basis, codes), len(ids)
        labels, sums = _merged([labels, ids], [sums, likelihood.score_sums(x, basis, codes)])
    if team.size > 1:
        labels, sums = _merged(*zip(*gathered(team, [list(map(str, labels)), sums])))
    return sums.T @ sums, len(labels)


def _merged(labels: Any, sums: Any) -> tuple[Any, Array]:
    codes, distinct = pd.factorize(np.concatenate([np.asarray(part, object) for part in labels]))
    return distinct, summed_by(codes, np.vstack(sums))


def cluster_codes(ids: Any, weights: Array | None) -> tuple[Array, Array]:
    """Return a code for each row's cluster, and the ids of the clusters that carry weight."""
    counted = np.arange(len(ids)) if weights is None else np.flatnonzero(weights)
    codes = np.zeros(len(ids), int)
    codes[counted], distinct = pd.factorize(ids[counted])
    if codes.min() < 0:
        raise ValueError(
            f"cluster has a missing id in row {codes.argmin()}. Give every row a cluster."
        )
    return codes, np.asarray(distinct, object)


def check_clusters(count: int) -> None:
    """Raise or warn if there are too few clusters."""
    if count < 2:
        raise Undefined("cluster has only one value. Clustered errors need at least two clusters.")
    if count < FEW_CLUSTERS:
        warn(f"There are only {count} clusters. Errors from so few are often much too small.")
