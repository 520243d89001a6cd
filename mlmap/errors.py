"""The exception and the warning that mlmap raises about a fit, and checks of arguments."""

import numbers
import sys
import warnings
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parent / "_")[:-1]


class FitError(RuntimeError):
    """No maximum exists, or none was found.

    Attributes
    ----------
    fit : Fit
        The last point, with its verdict. ``on_failure="return"`` returns it instead of raising.

    Examples
    --------
    >>> import mlmap
    >>> try:
    ...     mlmap.regress([1, 2, 3, 4], [0, 0, 1, 1], family="bernoulli")
    ... except mlmap.FitError as error:
    ...     print(error.fit.status)
    unbounded
    """

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class Undefined(ValueError):
    """A kind of standard error does not exist for these rows, though it is asked for rightly."""


class FitWarning(UserWarning):
    """A fit returned, but part of it needs care.

    Examples
    --------
    >>> import warnings, mlmap
    >>> with warnings.catch_warnings(action="ignore", category=mlmap.FitWarning):
    ...     fit = mlmap.regress([[1, 2], [2, 4], [3, 6], [4, 8]], [1.0, 3.0, 2.0, 5.0])
    >>> fit.status, fit.flagged
    ('unidentified', ['x0', 'x1'])
    """


def warn(message: str) -> None:
    """Issue a `FitWarning` that points at the caller's own line, however deep it arose."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def listing(items: Any, limit: int = 8) -> str:
    """Join the first few items for a message."""
    items = list(items)
    shown = ", ".join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def choose(argument: str, value: Any, options: Any) -> Any:
    """Return `value` if it is one of `options`, or raise an error that lists them."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{argument} is {value!r}. Choose from {listing(map(repr, options), 30)}.")
    return value


def whole(name: str, value: Any, least: int = 1) -> int:
    """Return `value` if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} is {value!r}, expected a whole number, {least} or more.")
    return int(value)
