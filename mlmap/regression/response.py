"""The response as numbers: coded, censored, and checked against the family's support."""

import re
from typing import Any

import numpy as np
import pandas as pd

from mlmap.errors import listing
from mlmap.families.supports import SUPPORTS
from mlmap.objective.base import Array
from mlmap.objective.data import is_numeric
from mlmap.objective.workers import everywhere
from mlmap.regression.factors import match_levels, observed_levels
from mlmap.regression.table import Table

MAX_LEVELS = 100
_HINTS = {
    "binary": ' For proportions or counts of successes, use family="binomial" with trials=.',
    "count": " For a rate, pass the count itself, with exposure= or trials=.",
    "positive": ' For amounts with exact zeros, use family="tweedie" or mlmap.zero_inflated.',
}


def as_numbers(column: Any, name: str) -> Array:
    """Return a response that must already be numeric."""
    if isinstance(column, pd.Categorical) and column.categories.dtype.kind in "biuf":
        column = np.asarray(column)
    if not is_numeric(column):
        raise ValueError(
            f"The response {name} holds {column[0]!r}, but this family needs numbers. Convert it, "
            'or for categories use family="bernoulli", "multinomial" or "ordinal".'
        )
    return np.asarray(column, float)


def as_binary(column: Any, name: str, table: Table, declared: bool) -> tuple[Array, list[Any]]:
    """Return 0 and 1 for any coding of two outcomes, with the outcomes. The second is the event."""
    if is_numeric(column):
        y = np.asarray(column, float)
        if everywhere(SUPPORTS["binary"].holds, y):
            return y, [False, True] if column.dtype == bool else [0, 1]
        if (y != np.floor(y)).any():
            check_support(y, "binary", name, table)
    codes, levels = observed_levels(column)
    if len(levels) != 2:
        odd = np.argsort(np.bincount(codes), kind="stable")[0]
        raise ValueError(
            f"The response {name} must have two values, but has {listing(map(repr, levels))}"
            + (
                ": only one class."
                if len(levels) == 1
                else f" (row {table.place(np.argmax(codes == odd))} has {levels[odd]!r}). "
                'Recode it, or use family="multinomial", or "binomial" with trials=.'
            )
        )
    if not declared and isinstance(levels[0], str) and levels[0].casefold() > levels[1].casefold():
        return 1.0 - codes, levels[::-1]  # so that "Yes" and "no" mean what "yes" and "no" do
    return codes.astype(float), levels


def as_levels(column: Any, name: str, ordinal: bool) -> tuple[Array, list[Any]]:
    """Return the codes and the levels of a categorical response."""
    codes, levels = observed_levels(column)
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise ValueError(
            f"The response {name} has {len(levels):,} level(s), and must have 2 to {MAX_LEVELS}."
        )
    alphabetical = all(isinstance(level, str) for level in levels) and levels == sorted(levels)
    if ordinal and alphabetical and not getattr(column, "ordered", False) and len(levels) > 2:
        parts = [re.fullmatch(r"(\D*?)(-?\d+)(.*)", level) for level in levels]
        if not all(parts) or len({part[1] for part in parts if part}) > 1:
            raise ValueError(
                f"The order of the levels of {name} ({listing(levels)}) is unknown. Give it with "
                "pandas.Categorical(column, categories=[...], ordered=True)."
            )
        order = np.argsort([int(part[2]) for part in parts if part], kind="stable")
        codes, levels = np.argsort(order)[codes], [levels[i] for i in order]
    return codes.astype(float), levels


def matched(column: Any, levels: list[Any], name: str) -> Array:
    """Return the codes of a response whose levels are known."""
    return match_levels(column, levels, name).astype(float)


def as_successes(y: Array, trials: Array, name: str, table: Table) -> Array:
    """Return counts of successes, from counts or from proportions."""
    successes = y * trials
    if (
        (y != np.floor(y)).any()
        and (y <= 1).all()
        and (abs(successes - successes.round()) < 1e-6).all()
    ):
        y = successes.round()
    if (y > trials).any():
        row = int(np.argmax(y > trials))
        raise ValueError(
            f"The response {name} counts successes, but row {table.place(row)} has {y[row]:g} out "
            f"of {trials[row]:g} trials. Pass the number of trials in trials=."
        )
    return y


def check_support(y: Array, support: str, name: str, table: Table) -> None:
    """Raise at the first response that the family cannot produce."""
    if not everywhere(holds := SUPPORTS[support].holds, y):
        row = int(holds(y).argmin())
        raise ValueError(
            f"The response {name} must be {SUPPORTS[support].text} for this family, but row "
            f"{table.place(row)} has {y[row]:.12g}.{_HINTS.get(support, '')}"
        )


def censored(y: Array, table: Table, discrete: bool) -> tuple[Array, Array | None]:
    """Return the response, moved to any limit that it passed, and the side it is censored on."""
    extras, side = table.extras, np.zeros(len(y))
    if "event" in extras:
        side[
            table.numbers("event", SUPPORTS["binary"].holds, "1 (observed) or 0 (censored)") == 0
        ] = 1
    low, high = limits(table, "censor")
    if low is not None:
        if ((y <= low) & (side > 0)).any():
            row = table.place(np.argmax((y <= low) & (side > 0)))
            raise ValueError(
                f"Row {row} is censored both on the left, by censor=, and on the right, by event=."
            )
        side[y <= low], y = -1, np.maximum(y, np.floor(low) if discrete else low)
    if high is not None:
        side[y >= high], y = 1, np.minimum(y, np.ceil(high) if discrete else high)
    return y, side if side.any() else None


def truncation_limits(table: Table, discrete: bool) -> dict[str, Array]:
    """Return the columns ``low`` and ``high``, if any, such that ``low < y <= high`` was kept."""
    low, high = limits(table, "truncate")
    columns = {} if low is None else {"low": np.floor(low) if discrete else low}
    return columns if high is None else columns | {"high": np.ceil(high) - 1 if discrete else high}


def truncation(y: Array, name: str, table: Table, discrete: bool) -> dict[str, Array]:
    """Return the `truncation_limits`, after checking that every response is inside them."""
    columns = truncation_limits(table, discrete)
    outside = (y < columns.get("low", -np.inf) + discrete) | (y > columns.get("high", np.inf))
    if outside.any():
        row = int(outside.argmax())
        raise ValueError(
            f"truncate= says that only responses inside its limits were kept, but {name} is "
            f"{y[row]:g} in row {table.place(row)}."
            + " A count must lie strictly inside: truncate=(0, None) means 1 or more."
            * discrete
        )
    return columns


def limits(table: Table, argument: str) -> tuple[Array | None, Array | None]:
    """Return the lower and upper limits of ``censor`` or ``truncate``."""
    low, high = (
        table.numbers(key) if key in table.extras else None for key in limit_keys(argument)
    )
    if low is not None and high is not None and (low >= high).any():
        raise ValueError(f"{argument}=(low, high) needs low below high.")
    return low, high


def fixed_key(parameter: str) -> str:
    """Return the name that a known parameter's values have among a table's extras."""
    return f"fixed[{parameter!r}]"


def limit_keys(argument: str) -> tuple[str, str]:
    """Return the names that a pair of limits has among a table's extras."""
    return f"{argument}[0]", f"{argument}[1]"
