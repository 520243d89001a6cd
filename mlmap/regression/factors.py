"""One factor of a formula, evaluated: numbers, several columns of them, or levels."""

import numbers
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmap.errors import listing, warn
from mlmap.objective.base import Array
from mlmap.objective.data import as_column, is_numeric
from mlmap.regression.expressions import Expression, Marked
from mlmap.regression.table import Table

_MAX_COMPARED = 5000  # levels, past which they are identifiers rather than typed words
_MAX_CELLS = 10**9  # of a factor's dense columns under contrasts other than treatment


class Encoded(NamedTuple):
    """A factor's columns: dense `columns`, or `codes` in which ``len(labels)`` is no column."""

    labels: list[str]
    columns: list[Array] | None = None
    codes: Any = None


def label(level: Any) -> Any:
    """Return a level as plain data: a number if it is one, otherwise its text."""
    level = level.item() if isinstance(level, np.number | np.bool_) else level
    return level if isinstance(level, numbers.Real) else str(level)


def observed_levels(values: Any) -> tuple[Array, list[Any]]:
    """Return codes and the levels that occur: in a categorical's own order, or sorted."""
    if not isinstance(values, pd.Categorical):
        codes, levels = pd.factorize(values, sort=True)
        return codes, [label(level) for level in levels]
    codes = values.codes.astype(np.intp)
    present = np.bincount(codes, minlength=len(values.categories)) > 0
    levels = [label(level) for level in values.categories[present].tolist()]
    return codes if present.all() else (np.cumsum(present) - 1)[codes], levels


def match_levels(column: Any, levels: list[Any], name: str) -> Array:
    """Return the place of each value among `levels`, whatever order the column has them in."""
    codes, present = observed_levels(column)
    known = {level: code for code, level in enumerate(levels)}
    unseen = [level for level in present if level not in known]
    if unseen:
        raise ValueError(
            f"{name} has the level {listing(map(repr, unseen))}, which the fit has not seen. "
            f"Its levels are {listing(map(repr, levels), 12)}."
        )
    return np.array([known[level] for level in present], np.intp)[codes]


def levels_in(groups: Array, count: int, codes: Array, n_levels: int) -> Array:
    """Return which levels occur in each of `count` groups of rows."""
    present = np.zeros((count, n_levels), bool)
    present[groups, codes] = True
    return present


class Factor:
    """An expression's values on some rows. `state` keeps what it learnt from the training rows."""

    def __init__(self, expression: Expression, table: Table, state: dict[str, Any]) -> None:
        self.name, self.table, self.state = expression.text, table, state
        self.training = "levels" not in state
        value = expression(table.columns, state.setdefault("transforms", {}))
        metadata = getattr(value, "__formulaic_metadata__", None)
        value = getattr(value, "__wrapped__", value)
        marked = value if isinstance(value, Marked) else None
        self.contrasts, self.spare = marked and marked.contrasts, None
        self.is_listed = marked is not None and marked.levels is not None
        if isinstance(value, Mapping) or np.ndim(marked.values if marked else value) == 2:
            fields = (
                value
                if isinstance(value, Mapping)
                else dict(
                    zip(getattr(metadata, "column_names", None) or range(value.shape[1]), value.T)
                )
            )
            self.fields = {f"{self.name}[{k}]": self._numbers(v) for k, v in fields.items()}
            if metadata and metadata.spans_intercept:
                self.spare = f"{self.name}[{metadata.drop_field}]"
            state["levels"] = None
            return
        column = as_column(marked.values if marked else value)
        if column.shape != (table.n_rows,):
            raise ValueError(f"The formula term {self.name} does not give one value a row.")
        if self.training:
            self._learn(column, marked)
        elif state["levels"] is not None:
            self.codes = match_levels(column, self.state["levels"], self.name)
        else:
            self.fields = {self.name: self._numbers(column)}

    @property
    def spans_intercept(self) -> bool:
        return self.state["levels"] is not None or self.spare is not None

    def _learn(self, column: Any, marked: Marked | None) -> None:
        if marked is None and not isinstance(column, pd.Categorical):
            self.state["levels"], self.fields = None, {self.name: self._numbers(column)}
        elif marked is not None and marked.levels is not None:
            self.state["levels"] = [label(level) for level in marked.levels]
            self.codes = match_levels(column, self.state["levels"], self.name)
        else:
            self.codes, self.state["levels"] = observed_levels(column)
            if marked is None and self.name not in self.table.declared:
                _warn_if_numbers(self.name, self.state["levels"])
                _warn_if_misspelt(self.name, self.state["levels"])

    def _numbers(self, column: Any) -> Array:
        if not is_numeric(column):
            if column.dtype.kind in "mM":
                raise ValueError(
                    f"{self.name} holds dates or durations. Convert it to a number in the unit you "
                    "mean, e.g. (column - start) / pandas.Timedelta(days=1), or write "
                    f"C({self.name})."
                )
            if not self.table.n_rows:
                return np.zeros(0)
            raise ValueError(f"{self.name} must hold numbers, but has {column[0]!r}.")
        if self.name not in self.table.columns and not np.isfinite(column.sum()):
            row = np.flatnonzero(~np.isfinite(column))[0]
            raise ValueError(
                f"{self.name} is {column[row]} in row {self.table.place(row)}, where the data are "
                "outside the function's domain. Change the term, or leave such rows out."
            )
        return np.asarray(column, float)

    def encoded(self, reduced: bool) -> Encoded:
        """Return the factor's columns, less one if `reduced`."""
        levels = self.state["levels"]
        if levels is None:
            fields = {k: v for k, v in self.fields.items() if not (reduced and k == self.spare)}
            return Encoded(list(fields), list(fields.values()))
        if not reduced:
            return Encoded([f"{self.name}[{level}]" for level in levels], codes=self.codes)
        if self.contrasts is None:
            return self._treatment(0)
        from formulaic.transforms.contrasts import CustomContrasts, TreatmentContrasts

        contrasts = self.contrasts() if isinstance(self.contrasts, type) else self.contrasts
        contrasts = CustomContrasts(contrasts) if isinstance(contrasts, list) else contrasts
        if isinstance(contrasts, TreatmentContrasts):
            base = contrasts.get_drop_field(levels, reduced_rank=False)
            if base not in levels:
                raise ValueError(
                    f"{self.name}: there is no level {base!r} among {listing(levels)}."
                )
            return self._treatment(levels.index(base))
        if len(levels) * max(len(levels), len(self.codes)) > _MAX_CELLS:
            raise ValueError(
                f"{self.name} has too many levels for these contrasts. Use the default."
            )
        matrix: Any = contrasts.get_coding_matrix(levels)
        form = contrasts.get_factor_format(levels)
        labels = [form.format(name=self.name, field=field) for field in matrix.columns]
        return Encoded(labels, list(matrix.to_numpy(float).T[:, self.codes]))

    def owned(self, reduced: bool, groups: Array, count: int) -> Array:
        """Return which `encoded` columns each group of rows has, when it learns its own levels."""
        levels = self.state["levels"]
        if levels is None or self.is_listed:
            return np.ones((count, len(self.encoded(reduced).labels)), bool)
        present = levels_in(groups, count, self.codes, len(levels))
        if reduced and self.contrasts is not None:  # all its columns may then mean something else
            return np.repeat(present.all(1)[:, None], len(self.encoded(True).labels), 1)
        return (present & (present.cumsum(1) > 1))[:, 1:] if reduced else present

    def _treatment(self, base: int) -> Encoded:
        levels = self.state["levels"]
        places = np.arange(len(levels))
        columns = np.where(places == base, len(levels) - 1, places - (places > base))
        labels = [f"{self.name}[T.{level}]" for i, level in enumerate(levels) if i != base]
        return Encoded(labels, codes=columns.take(self.codes))


def _warn_if_numbers(name: str, levels: list[Any]) -> None:
    """Warn of text that is mostly numbers: usually a column that one stray cell has spoilt."""

    def is_number(level: Any) -> bool:
        text = str(level).strip().strip("$€£%").replace(",", "").replace(" ", "")
        return (
            text.lstrip("+-")
            .replace(".", "", 1)
            .replace("e-", "", 1)
            .replace("e+", "", 1)
            .isdigit()
        )

    sample = levels[:: len(levels) // 200 + 1]
    if sum(map(is_number, sample)) > 0.6 * len(sample) and len(levels) > 1:
        odd = [level for level in sample if not is_number(level)]
        warn(
            f"{name} holds numbers as text{f' (and {odd[0]!r})' if odd else ''}, so it is treated "
            f"as {len(levels):,} categories. Convert it with pandas.to_numeric, or write C({name}) "
            "if categories are meant."
        )


def _warn_if_misspelt(name: str, levels: list[Any]) -> None:
    """Warn of levels that differ only in spacing, Unicode form or case, and are likely one."""
    seen: dict[str, Any] = {}
    for level in levels if len(levels) <= _MAX_COMPARED else ():
        text = " ".join(unicodedata.normalize("NFKC", str(level)).split())
        # In a short code, such as the genotypes Aa and aa, case is usually meant.
        twin = seen.setdefault(text.casefold() if len(text) > 2 else text, level)
        if twin != level:
            return warn(
                f"{name} has the levels {twin!r} and {level!r}, which differ only in spacing, form "
                f"or case, and are kept apart. Clean the column, or write C({name}) if that is "
                "meant."
            )
