"""The sets of values that a response may take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Support(NamedTuple):
    """A range of responses. `text` completes "the response must be ..."."""

    text: str
    low: float
    high: float
    discrete: bool
    holds: Callable[[Any], Any]
    atom: bool = False  # whether a continuous response is exactly zero with some probability


def _is_count(y: Any) -> Any:
    return (y >= 0) & (y == np.floor(y))


SUPPORTS = {
    "real": Support("finite", -np.inf, np.inf, False, np.isfinite),
    "positive": Support("above 0", 0.0, np.inf, False, lambda y: y > 0),
    "nonnegative": Support("0 or more", 0.0, np.inf, False, lambda y: y >= 0),
    "zero_or_positive": Support("0 or more", 0.0, np.inf, False, lambda y: y >= 0, atom=True),
    "unit": Support("strictly between 0 and 1", 0.0, 1.0, False, lambda y: (y > 0) & (y < 1)),
    "count": Support("a whole number, 0 or more", 0.0, np.inf, True, _is_count),
    "binary": Support("0 or 1", 0.0, 1.0, True, lambda y: (y == 0) | (y == 1)),
    "category": Support("one of the levels", 0.0, np.inf, True, _is_count),
}
