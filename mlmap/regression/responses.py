"""The members of a batch that share their rows, and each have a column of the response."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd

from mlmap import batching
from mlmap.families.supports import SUPPORTS
from mlmap.fitting import solve
from mlmap.inference.problem import Options, Problem
from mlmap.inference.result import Fit
from mlmap.inference.twins import twin_optimum, unit_root
from mlmap.objective.base import Array
from mlmap.objective.data import as_column, is_frame, is_numeric, require_same_index
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.linear_members import LinearMembers
from mlmap.regression import starts
from mlmap.regression.basis import COMPACT
from mlmap.regression.condensing import can_condense, condensed
from mlmap.regression.model import Model
from mlmap.regression.solved import SolvedRegression
from mlmap.regression.sources import Source, Subset
from mlmap.regression.specification import Keywords
from mlmap.regression.steps import opened
from mlmap.regression.table import Dropped, Table

_KEPT_CELLS = 2**24


class Responses:
    """Each column of `Y` as a response to the same `X`."""

    def __init__(self, X: Any, Y: Any, keywords: Keywords, intercept: bool) -> None:
        frame = Source(Y, "y") if is_frame(Y) else None
        self.responses: Any  # one a line
        if frame:  # its columns may differ in type
            self.responses = [as_column(frame[name]).copy() for name in frame.names]
            missing = np.array([pd.isna(y) for y in self.responses])
            self.numeric = np.array([is_numeric(y) for y in self.responses])
        else:
            self.responses = np.asarray(as_column(Y)).T.copy()
            missing = pd.isna(self.responses)
            self.numeric = np.full(len(self.responses), is_numeric(self.responses))
        self.gaps, self.blank = missing.sum(1), missing.all(0)  # rows that no response has
        self.labels = pd.Index(
            list(frame.columns) if frame else range(len(self.responses)), name="group"
        )
        self.reader, source, _ = opened(X, self.responses[0], keywords, intercept)
        whole = Table(source, self.reader.variables, {"y": self.responses[0]} | self.reader.extras)
        require_same_index({"y": Y}, whole.index, "X")
        self.source = Subset(
            source, slice(None), {name: column.copy() for name, column in whole.columns.items()}
        )
        self.extras = {key: column.copy() for key, column in whole.extras.items() if column.ndim}
        # Each member's own fit holds a copy of X, if that is small or loses rows.
        copies = whole.cells <= 2 * COMPACT or self.gaps.any()
        self.room = max(_KEPT_CELLS // (whole.cells or 1), 1) if copies else np.inf

    def table(self, i: int) -> Table:
        return self._table(self.responses[i])

    def _table(self, y: Any) -> Table:
        return self.reader.gather(self.source, **self.extras | {"y": y})

    def _filled(self, y: Any) -> Any:
        """Return a response with a likely stand-in for each gap, unless all responses share it."""
        gaps = pd.isna(y)
        if not gaps.any() or gaps.all() or self.reader.keywords.missing != "drop":
            return y
        y = y.copy()
        y[gaps & ~self.blank] = 0 if "trials" in self.reader.extras else y[~gaps][0]
        return y

    def model(self, options: Options) -> Model:
        """Return the model of the first, most complete column that can be read."""

        def build(y: Any) -> Model:
            sample = self.reader.first(self._table(y))
            return Model(sample, self.reader.keywords, options, reusable=True)

        columns = (self.responses[i] for i in np.argsort(self.gaps, kind="stable"))
        for y in (y for own in columns for y in (self._filled(own), own)):
            if isinstance(model := batching.quietly(build, y), Model):
                break
        else:
            model = build(y := self.responses[0])
        self._has_all_rows = (pd.isna(y) == self.blank).all()
        self.dropped = dropped = model.sample.table.dropped
        if self.gaps.any():
            more = int(self.gaps.sum()) - dropped.by_column.get("y", 0)
            self.dropped = dropped.plus(
                Dropped(more, (len(self.gaps) - 1) * dropped.of, {"y": more})
            )
        if model.spec.family.support == "category":
            levels = self._all_levels(ordered=self.reader.keywords.family == "ordinal")
            if len(model.spec.levels or ()) < len(levels):
                wider = batching.quietly(build, levels[np.arange(len(y)) % len(levels)])
                return wider if isinstance(wider, Model) else model
        return model

    def _all_levels(self, ordered: bool) -> Any:
        """Return levels that name every response's parameters. Cutpoints go only by number."""
        each = [pd.Series(y).dropna().drop_duplicates() for y in self.responses]
        return as_column(max(each, key=len) if ordered else pd.concat(each).drop_duplicates())

    def _usable(self, model: Model, gappy: bool = False) -> tuple[Array, Array]:
        """Return the complete or the `gappy` members that the model serves, and their responses."""
        sample, keywords = model.sample, self.reader.keywords
        table = sample.table
        support = SUPPORTS["binary" if model.spec.levels else model.spec.family.support or "real"]
        serves = (
            set(model.observation.columns[1:]) <= {"var_weights", "trials"}
            and model.spec.levels in (None, [0, 1], [False, True])
            and not keywords.censor
            and self._has_all_rows
        )
        if gappy:  # a gap may take a level with it, which only a free fit shows as a ridge
            states = (s for recipe in model.spec.recipes.values() for s in recipe.states.values())
            free = keywords.prior is None and not model.holds_coefficients
            keeps_columns = free or not any(s["levels"] for s in states)
            serves &= keeps_columns and keywords.missing == "drop"
        places = np.flatnonzero(self.numeric & serves & ((self.gaps > self.blank.sum()) == gappy))
        everyone = len(places) == len(self.labels)
        Y = self.responses if everyone else [self.responses[i] for i in places]
        Y = np.asarray(Y, float).reshape(len(places), len(self.responses[0]))
        Y = Y if table.kept is None else Y[:, table.kept]
        holds = support.holds(Y)
        if "trials" in sample.columns:
            holds &= sample.columns["trials"] >= Y
        valid = (holds | np.isnan(Y)).all(1) & holds.any(1) if gappy else holds.all(1)
        return (places, Y) if valid.all() else (places[valid], Y[valid])

    def stacked(self, model: Model, short: bool = False) -> Iterator[tuple[Array, LinearMembers]]:
        """Yield the members that the model serves, if `short` on any condensed rows."""
        for gappy in (False, True):
            places, Y = self._usable(model, gappy)
            if len(Y):
                found = _shortened(model, places, Y) if short and not gappy else None
                yield found or (places, _as_they_are(model, Y))

    def to_solve(self, model: Model) -> Iterator[tuple[Array, LinearMembers]]:
        return self.stacked(model, short=True)

    def in_turn(self, model: Model, problem: Problem) -> Iterator[tuple[int, Fit]]:
        """Yield the members that converge one by one on condensed rows, where there are such."""
        if (found := _shortened(model, *self._usable(model))) is None:
            return
        places, members = found
        rows, responses = members.rows, cast(Array, members.Y)
        shared: Array | None = None
        for place, y, start in zip(places, responses, members.start):
            columns = [y, *rows.columns[1:]]
            own = LinearLikelihood(rows.density, rows.predictors, columns, rows.weights)
            member = replace(problem, likelihood=own, start=start)
            if shared is None or (outcome := twin_optimum(member, shared)) is None:
                ended = batching.quietly(solve, member, model.options)
                if isinstance(ended, Exception) or ended[0].verdict.status != "converged":
                    continue
                outcome, shared = ended[0], unit_root(member, ended[0])
            done = SolvedRegression(member, outcome, model)
            yield place, Fit(done.record(member.likelihood.total_weight, []), done)


def _as_they_are(model: Model, Y: Array) -> LinearMembers:
    counted = ~np.isnan(Y)
    if counted.all():
        return LinearMembers.of(model.likelihood, Y, model.starts_for((y, slice(None)) for y in Y))
    start = model.starts_for((y[own], own) for y, own in zip(Y, counted))
    spare = 0.0 if "trials" in model.sample.columns else np.nanmin(Y, 1, keepdims=True)
    return LinearMembers.of(model.likelihood, np.where(counted, Y, spare), start, counted)


def _shortened(model: Model, places: Array, Y: Array) -> tuple[Array, LinearMembers] | None:
    """Return the responses on condensed rows, if there are such, less any exact fit."""
    whole = (
        condensed(model.likelihood, model.sample, None)
        if len(Y) and can_condense(model.sample, model.built, model.keywords, model.options, len(Y))
        else None
    )
    if whole is None or (found := whole.responses(Y)) is None:
        return None
    noisy = ~starts.is_exact(found[2], Y)
    few, coefficients, sigma = (part[noisy] for part in found)
    if not len(few):
        return None
    if model.keywords.prior is None:
        start = np.column_stack([coefficients, *[np.log(sigma)] * len(model.observation.shared)])
    else:
        start = model.starts_for((y, slice(None)) for y in Y[noisy])
    return places[noisy], LinearMembers.of(whole.few, few, start)
