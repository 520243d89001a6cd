"""Quantiles of distributions that give only a cdf."""

from collections.abc import Callable
from typing import Any

import numpy as np


def invert_cdf(cdf: Callable[[Any], Any], q: Any, low: Any, high: Any, whole: bool = False) -> Any:
    """Return the least y between `low` and `high` with ``cdf(y) >= q``, by bisection."""
    low, high = (low - 1 if whole else low), high + 0 * q
    for _ in range(64 if whole else 44):
        middle = np.floor((low + high) / 2) if whole else (low + high) / 2
        if whole and not (high - low > 1).any():
            break
        enough = cdf(middle) >= q
        low, high = np.where(enough, low, middle), np.where(enough & (middle > low), middle, high)
    return high


def bracket(cdf: Callable[[Any], Any], q: Any, centre: Any, spread: Any) -> tuple[Any, Any]:
    """Return limits that hold the quantile, by stepping out from `centre`."""
    below, above = spread + 1e-300, spread + 1e-300
    for _ in range(40):
        short_below, short_above = cdf(centre - below) > q, cdf(centre + above) < q
        if not (short_below | short_above).any():
            break
        below, above = below * (1 + 3 * short_below), above * (1 + 3 * short_above)
    return centre - below, centre + above
