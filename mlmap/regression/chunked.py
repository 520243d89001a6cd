"""A regression whose rows come in a stream, or are shared among processes.

A first pass finds every level and a spread of rows. The model is built on those, the same in
every process, and then applied to each chunk.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mlmap.errors import listing
from mlmap.inference.archive import gathered
from mlmap.inference.problem import Options
from mlmap.objective.base import Array
from mlmap.objective.data import NoRows, as_column
from mlmap.objective.devices import rows_of
from mlmap.objective.pooled import PooledLikelihood
from mlmap.objective.streams import Passes, Stream, Subsample, stacked
from mlmap.objective.team import Team
from mlmap.priors import Jeffreys
from mlmap.reading import described, likelihoods
from mlmap.regression.expressions import Marked
from mlmap.regression.factors import label, observed_levels
from mlmap.regression.model import Model
from mlmap.regression.sample import Reader
from mlmap.regression.sources import Source
from mlmap.regression.table import Dropped, Table

type Opener = Callable[[Any], tuple[Reader, Source, dict[str, Any]]]
_SHARED_ROWS = 2000  # from each process, for centring and starting values


def chunked_model(open_chunk: Opener, data: Any, options: Options, team: Team) -> Model:
    """Return the model of all the rows. `open_chunk` gives a chunk's reader, source and extras."""
    survey, passes = _Survey(), Passes(data) if isinstance(data, Stream) else None

    def read(chunk: Any) -> tuple[Any, int, list[Any]]:
        reader, source, more = open_chunk(chunk)
        survey.reader = survey.reader or _checked(reader, passes is not None)
        try:
            table = survey.reader.gather(source, **more)
        except NoRows:
            return None, 0, []
        if table.n_rows and not survey.is_done:
            survey.reader.check(table)
        return table, table.n_given, table.vectors() if table.n_rows else []

    held = [] if passes else [table for table, length, _ in [read(data)] if length]
    for table in passes(read) if passes else held:
        survey.add(table)
    survey.is_done = True
    reader, first = survey.agreed(team)
    model = Model(reader.first(first), reader.keywords, options, reusable=True)

    def part(table: Table) -> Model | None:
        return model.on(reader.more(model.spec, table)) if table.n_rows else None

    def prepare(chunk: Any) -> tuple[Any, int, list[Any]]:
        table, length, columns = read(chunk)
        return table and part(table), length, columns

    kept = list(filter(None, map(part, held)))

    def parts() -> Iterable[Model]:
        return filter(None, passes(prepare)) if passes else kept

    sample = None
    if survey.subsample.pieces:
        likelihood = model.on(
            reader.more(model.spec, survey.table(survey.subsample.columns()))
        ).likelihood
        sample = (
            likelihood.standing_for(survey.counts[1])
            if likelihood.can_thin(likelihood.length)
            else None
        )
    counts = team.sum(survey.counts)
    pooled = PooledLikelihood(
        likelihoods(parts), lambda _: sample, model.layout.size, (counts[0], counts[1]), team
    )
    model.problem = replace(model.problem, likelihood=pooled)
    model.chunks = described(
        parts, kept[0].likelihood if kept else sample, team, passes, survey.dropped.reported()
    )
    return model


def _checked(reader: Reader, is_stream: bool) -> Reader:
    """Return `reader` if its model can be fitted without all the rows at hand."""
    expressions = [e for recipe in reader.recipes.values() for e in recipe.expressions.values()]
    learning = [e.text for e in [*expressions, reader.y] if getattr(e, "learns", False)]
    if learning:
        raise ValueError(
            f"{listing(learning)} would need all the rows at once, which a stream or a cluster "
            "does not give. Write the constants out instead, e.g. I((x - 40) / 10)."
        )
    arrays = [
        key for key, value in reader.extras.items() if not isinstance(value, str) and np.ndim(value)
    ]
    if arrays and is_stream:
        raise ValueError(f"With a stream, {listing(arrays)} must be a column's name or one number.")
    if isinstance(reader.keywords.prior, Jeffreys):
        raise ValueError("Jeffreys' prior needs all the rows at once, not a stream or a cluster.")
    return reader


class _Survey:
    """What one pass learns: the counts, a subsample, and a row for each thing that can occur."""

    def __init__(self) -> None:
        self.reader: Any = None
        self.is_done = False
        self.like: Any = None  # an empty table with the right columns
        self.counts, self.dropped = np.zeros(2), Dropped()
        self.subsample = Subsample()
        self.examples: list[list[Any]] = []
        self.seen: dict[Any, Any] = {}

    def add(self, table: Table) -> None:
        self.dropped = self.dropped.plus(table.dropped)
        if not table.n_rows:
            return
        self.like = self.like or table.with_vectors(
            [rows_of(v, np.zeros(0, int)) for v in table.vectors()]
        )
        weight = table.numbers("weights").sum() if "weights" in table.extras else table.n_rows
        self.counts += table.n_rows, weight
        self.subsample.add(table.vectors(), table.n_rows)
        rows = np.unique(np.fromiter(self._novel_rows(table), int))
        if len(rows):
            self.examples.append([rows_of(vector, rows) for vector in table.vectors()])

    def _novel_rows(self, table: Table) -> Iterator[int]:
        reader, y = self.reader, self.reader.response(table)
        factors = {
            k: e(table.columns, {})
            for r in reader.recipes.values()
            for k, e in r.expressions.items()
        }
        levelled = {
            k: as_column(v.values) if isinstance(v, Marked) else v
            for k, v in factors.items()
            if isinstance(v, Marked) or v.dtype.kind in "OUS"
        }
        levelled |= {"y": y} if reader.has_levels or isinstance(y, pd.Categorical) else {}
        levelled |= {"event": table.numbers("event")} if "event" in table.extras else {}
        for key, column in levelled.items():
            codes, levels = observed_levels(as_column(column))
            seen = self.seen.setdefault(key, set())
            fresh = [code for code, level in enumerate(levels) if level not in seen]
            if fresh:
                seen.update(levels)
                yield from np.unique(codes, return_index=True)[1][fresh]
        if "y" not in levelled:  # the extremes show which limits are reached, and how far
            limits = [
                table.numbers(key) for key in table.extras if key.startswith(("censor", "truncate"))
            ]
            for k, values in enumerate(
                [y, -1.0 * y, *limits, *(s * (y - limit) for limit in limits for s in (1, -1))]
            ):
                if values.max() > self.seen.get(k, -np.inf):
                    self.seen[k] = values.max()
                    yield int(values.argmax())

    def table(self, vectors: list[Any]) -> Table:
        return self.like.with_vectors(vectors)

    def agreed(self, team: Team) -> tuple[Reader, Table]:
        """Return the reader, and a table of every process's examples and a spread of its rows."""
        mine = None
        if self.like is not None:
            columns = self.subsample.columns()
            spread = [c[np.arange(0, c.shape[0], c.shape[0] // _SHARED_ROWS + 1)] for c in columns]
            mine = [_as_data(stacked(parts)) for parts in zip(spread, *self.examples)]
        shares = gathered(team, [mine, self.like and self.like.outline(), tuple(self.dropped)])
        self.dropped = Dropped()
        for _, _, dropped in shares:
            self.dropped = self.dropped.plus(Dropped(*dropped))
        present = [(columns, outline) for columns, outline, _ in shares if columns is not None]
        if not present or self.reader is None:
            raise NoRows
        vectors = [
            stacked([_from_data(part) for part in parts]) for parts in zip(*(c for c, _ in present))
        ]
        return self.reader, Table.from_outline(present[0][1], vectors)


def _as_data(column: Any) -> Any:
    if isinstance(column, pd.Categorical):
        return {
            "codes": np.asarray(column.codes),
            "levels": list(map(label, column.categories)),
            "ordered": column.ordered,
        }
    if sparse.issparse(column):
        return (column.data, column.indices, column.indptr), column.shape
    return column


def _from_data(data: Any) -> Array | Any:
    if isinstance(data, dict):
        return pd.Categorical.from_codes(data["codes"], data["levels"], data["ordered"])
    return sparse.csr_array(*data) if isinstance(data, tuple) else data
