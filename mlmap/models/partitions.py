"""Rough groupings of rows, for a mixture to start from."""

from collections.abc import Iterator

import numpy as np

from mlmap.objective.base import Array


def partitions(rows: Array, k: int, count: int, random: np.random.Generator) -> Iterator[Array]:
    """Yield the distinct labellings with `k` groups that `count` attempts find.

    Attempts alternate between standardised columns and the user's own units, and between
    k-means and its seeds alone, since each favours different maxima.
    """
    centred = rows - rows.mean(0)
    spread = centred.std(0)
    views, known = (centred / np.where(spread > 0, spread, 1.0), centred), set()
    for attempt in range(count):
        labels = _k_means(views[attempt % 2], k, 10 if attempt % 4 < 2 else 1, random)
        firsts = np.unique(labels, return_index=True)[1]
        if len(firsts) == k and (key := firsts[labels].tobytes()) not in known:
            known.add(key)
            yield labels


def _k_means(rows: Array, k: int, steps: int, random: np.random.Generator) -> Array:
    """Return labels after `steps` of Lloyd's algorithm from greedy k-means++ seeds."""
    norms = np.einsum("ij,ij->i", rows, rows)

    def distances(centres: Array) -> Array:
        return np.maximum((centres**2).sum(1)[:, None] - 2 * centres @ rows.T + norms, 0.0)

    centres = rows[random.integers(len(rows), size=1)]
    nearest = distances(centres)[0]
    for _ in range(k - 1):
        shares = nearest.cumsum()
        picks = np.searchsorted(shares, shares[-1] * random.random(1 if steps == 1 else 3))
        options = np.minimum(distances(rows[picks]), nearest)
        best = options.sum(1).argmin()
        centres, nearest = np.vstack([centres, rows[picks[best]]]), options[best]
    labels = distances(centres).argmin(0)
    for _ in range(steps - 1):
        members = (labels == np.arange(k)[:, None]).astype(float)
        centres = members @ rows / np.maximum(members.sum(1), 1)[:, None]
        before, labels = labels, distances(centres).argmin(0)
        if np.array_equal(before, labels):
            break
    return labels
