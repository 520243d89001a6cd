"""Quantiles of distributions that give only a cdf."""

from collections.abc import Callable
from typing import Any

import numpy as np


def invert_cdf(cdf: Callable[[Any], Any], q: Any, low: Any, high: Any, whole: bool = False) -> Any:
    """Return the least y between `low` and `high` with ``cdf(y) >= q``.

    Each row has a distribution of its own. One that is done gets NaN, which costs `cdf` little.
    """
    low, high, q = np.broadcast_arrays(low, high, q)
    return _bisected(cdf, q, low - 1, high) if whole else _interpolated(cdf, q, low, high)


def _bisected(cdf: Callable[[Any], Any], q: Any, low: Any, high: Any) -> Any:
    for _ in range(64):
        if not (sought := high - low > 1).any():
            break
        middle = np.where(sought, np.floor((low + high) / 2), np.nan)
        enough = cdf(middle) >= q
        low = np.where(sought & ~enough, middle, low)
        high = np.where(enough & (middle > low), middle, high)
    return high


def _interpolated(cdf: Callable[[Any], Any], q: Any, low: Any, high: Any) -> Any:
    from scipy.optimize.elementwise import find_root

    def excess(y: Any, rows: Any) -> Any:
        trial = np.full(len(q), np.nan)
        trial[rows] = y
        return (cdf(trial) - q)[rows]

    found = find_root(
        excess, (low, high), args=(np.arange(len(q)),), tolerances={"xrtol": 1e-13}, maxiter=60
    )
    # With no change of sign, the answer is an end, as at a mass on zero.
    return np.where(
        found.f_bracket[0] >= 0, found.bracket[0], np.where(found.status == -1, high, found.x)
    )


def bracket(cdf: Callable[[Any], Any], q: Any, centre: Any, spread: Any) -> tuple[Any, Any]:
    """Return limits that hold the quantile, by stepping out from `centre`."""
    below, above = spread + 1e-300, spread + 1e-300
    for _ in range(40):
        short_below, short_above = cdf(centre - below) > q, cdf(centre + above) < q
        if not (short_below | short_above).any():
            break
        below, above = below * (1 + 3 * short_below), above * (1 + 3 * short_above)
    return centre - below, centre + above
