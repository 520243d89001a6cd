"""The members of a batch that are groups of rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mlmap import batching
from mlmap.inference.problem import Options
from mlmap.objective.base import Array
from mlmap.objective.data import require_same_index
from mlmap.objective.linear_members import LinearMembers
from mlmap.priors import Prior
from mlmap.regression.factors import levels_in
from mlmap.regression.model import Model
from mlmap.regression.sources import Subset
from mlmap.regression.specification import Keywords
from mlmap.regression.steps import opened
from mlmap.regression.table import Table

_CHEAP_PADDING = 20_000  # rows, which cost less than another search


class Groups:
    """Members that are groups of rows."""

    room = np.inf  # for their fits, which together hold each row once

    def __init__(
        self, formula: Any, data: Any, by: Any, keywords: Keywords, intercept: bool
    ) -> None:
        spare = by if isinstance(by, list | tuple) and len(by) <= 8 else [by]
        self.reader, source, more = opened(formula, data, keywords, intercept, spare)
        whole = Table(source, self.reader.variables, more | self.reader.extras)
        source.length = whole.n_rows
        keys = batching.keys_of(by, source.__getitem__)
        require_same_index(keys, whole.index)
        self.labels, self.rows = batching.grouped(keys, whole.n_rows)
        # Copies, because a member's fit may be asked for long after the user has moved on.
        self.source, self.cache = (
            source,
            {name: column.copy() for name, column in whole.columns.items()},
        )
        self.extras = {key: column.copy() for key, column in whole.extras.items() if column.ndim}
        self.declared, self.valid = whole.declared, np.arange(len(self.labels))

    def _table(self, rows: Array) -> Table:
        table = self.reader.gather(
            Subset(self.source, rows, self.cache), **{k: v[rows] for k, v in self.extras.items()}
        )
        table.declared = self.declared
        return table

    def table(self, i: int) -> Table:
        return self._table(self.rows[i])

    def model(self, options: Options) -> Model:
        """Return the model of all the groups whose data can be read, which names the parameters."""

        def build(rows: Array) -> Model:
            return Model(
                self.reader.first(self._table(rows)), self.reader.keywords, options, reusable=True
            )

        model = batching.quietly(build, np.concatenate(self.rows))
        if isinstance(model, Exception):
            self.valid = np.flatnonzero(
                [isinstance(batching.quietly(build, rows), Model) for rows in self.rows]
            )
            model = build(
                np.concatenate([self.rows[i] for i in self.valid])
                if len(self.valid)
                else np.sort(np.concatenate(self.rows))
            )
        self.dropped = model.sample.table.dropped
        return model

    def stacked(self, model: Model) -> Iterator[tuple[Array, LinearMembers]]:
        table, y = model.sample.table, model.sample.columns["y"]
        ends = np.cumsum([0, *(len(self.rows[i]) for i in self.valid)])
        ends = ends if table.kept is None else np.searchsorted(table.kept, ends)
        owned, served = _owned(model, np.diff(ends))
        for _, chosen in batching.buckets(np.diff(ends) * served, _CHEAP_PADDING):
            rows = [np.arange(ends[k], ends[k + 1]) for k in chosen]
            index, weights = batching.padded_rows(rows, max(map(len, rows)), model.sample.weights)
            start = model.starts_for((y[part], part) for part in rows)
            start[~owned[chosen][:, model.layout.owners]] = np.nan
            yield self.valid[chosen], LinearMembers(model.likelihood, weights, start, index)

    to_solve = stacked  # groups have no shorter form


def _owned(model: Model, lengths: Array) -> tuple[Array, Array]:
    """Return which values each run of rows has when fitted alone, and whether `model` serves it.

    It serves a group that lacks a level if leaving out columns is all that this changes.
    """
    spec, keywords, count = model.spec, model.keywords, len(lengths)
    groups = np.repeat(np.arange(count), lengths)
    owned = np.ones((count, len(model.layout.names)), bool)
    even = keywords.prior is None or (isinstance(keywords.prior, Prior) and keywords.prior._is_even)
    only_drops = even and not model.holds_coefficients
    for name, recipe in spec.recipes.items():
        columns, by_treatment = recipe.owned(model.sample.table, groups, count)
        places = spec.places[name] + np.arange(len(model.labels[name]))
        owned[:, places] = np.tile(columns, model.observation.size(name))
        only_drops &= by_treatment
    served = owned.all(1) | only_drops
    if spec.family.support == "category":
        y = model.sample.columns["y"].astype(int)
        served &= levels_in(groups, count, y, len(spec.levels or ())).all(1)
    return owned, served
