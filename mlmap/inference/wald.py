"""Tests and intervals from an estimate and its standard error."""

import numbers
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mlmap.objective.base import Array
from mlmap.objective.constraints import from_line, to_line

COLUMNS = pd.Index(["estimate", "stderr", "statistic", "p_value", "lower", "upper"])


def labelled(names: Sequence[Any]) -> pd.Index:
    """Return `names` as an index of the caller's own."""
    return _index(tuple(names)).copy()


@lru_cache(8)  # pandas takes longer over a new index of text than a small fit does over a step
def _index(names: tuple[Any, ...]) -> pd.Index:
    return pd.Index(list(names))


def check_level(level: float) -> None:
    """Raise unless `level` is a confidence level."""
    if not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise ValueError(f"level is {level!r}, expected a number between 0 and 1, such as 0.95.")


def critical(level: float, dof: Any = np.inf) -> Any:
    """Return how many standard errors an interval reaches on each side."""
    check_level(level)
    return special.stdtrit(dof, (1 + level) / 2)


def line_slope(value: Array, low: Any, high: Any) -> Array:
    """Return the derivative of `to_line`."""
    with np.errstate(all="ignore"):
        return np.where(np.isinf(low) & np.isinf(high), 1.0, 1 / (value - low) + 1 / (high - value))


def limits(value: Array, error: Array, reach: Any, bounds: Any = (-np.inf, np.inf)) -> Array:
    """Return lower and upper limits, found on the scale that maps the bounds to infinity."""
    if np.isinf(bounds).all():
        return np.array([value - reach * error, value + reach * error])
    with np.errstate(all="ignore"):
        centre, spread = to_line(value, *bounds), reach * error * line_slope(value, *bounds)
        ends = [from_line(centre + side * spread, *bounds) for side in (-1, 1)]
    return np.where(np.isnan(error), np.nan, np.where(error == 0, value, ends))


def table(index: pd.Index, value: Array, error: Array, dof: Any, ends: Array) -> pd.DataFrame:
    """Return estimates with their two-sided tests against zero and their interval `ends`."""
    with np.errstate(all="ignore"):
        statistic = np.where(error > 0, value / error, np.nan)
    p_value = 2 * special.stdtr(dof, -abs(statistic))
    cells = np.array([value, error, statistic, p_value, *ends])
    return pd.DataFrame(cells.T, index, COLUMNS.copy())
