"""Many regressions at once: one for each group of rows, or for each column of the response."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlmap import batching
from mlmap.inference.batch import Batch, Stack
from mlmap.inference.problem import Options
from mlmap.objective.base import Array
from mlmap.objective.data import require_same_index
from mlmap.objective.derivatives import Block
from mlmap.priors import Prior
from mlmap.priors.terms import depends_on_rows, with_priors
from mlmap.regression.factors import levels_in
from mlmap.regression.model import Model
from mlmap.regression.responses import Responses
from mlmap.regression.result import RegressionFit
from mlmap.regression.sources import Subset
from mlmap.regression.specification import Keywords
from mlmap.regression.steps import opened, solved
from mlmap.regression.table import Table
from mlmap.solvers.batched import Members
from mlmap.solvers.progress import Progress
from mlmap.together import Together

_FEW = 32  # members, below which single fits are too quick to be worth compiling a batch


class RegressionBatch(Batch):
    """A `Batch` of regressions.

    Examples
    --------
    >>> import mlmap
    >>> batch = mlmap.regress([0, 1, 2], [[1.0, 0.0], [2.0, 4.0], [6.0, 5.0]])
    >>> batch.coef.round(6)
           Intercept   x0
    group
    0            0.5  2.5
    1            0.5  2.5
    """

    _n_coef: int

    @property
    def coef(self) -> pd.DataFrame:
        """The coefficients, one row for each member."""
        stack = self._stack
        return pd.DataFrame(
            stack.values[:, : self._n_coef],
            self.groups,
            stack.layout.names[: self._n_coef],
            copy=True,
        )


def regress_many(
    formula: Any, data: Any, by: Any, keywords: Keywords, options: Options, intercept: bool
) -> RegressionBatch:
    """Fit each group that `by` makes, or else each column of the response."""
    quiet = replace(options, progress=False)
    members = (
        Responses(formula, data, keywords, intercept)
        if by is None
        else _Groups(formula, data, by, keywords, intercept)
    )
    model = members.model(replace(quiet, device="cpu"))
    stack = Stack(model.layout, len(members.labels))
    together = Together(stack, lambda: members.stacked(model), model.n_shared)

    def single(i: int) -> RegressionFit:
        return solved(Model(members.reader.first(members.table(i)), keywords, quiet))

    def member(i: int) -> RegressionFit:
        fit = batching.quietly(single, i)
        if isinstance(fit, Exception):
            raise fit
        return fit

    with Progress(options.progress, total=stack.count) as progress:
        if (by is None or stack.count >= _FEW) and _is_one_model(model):
            problem = with_priors(model.problem, model.assignment(keywords.prior))
            if stack.count >= _FEW and batching.can_batch(problem, options):
                for places, stacked in members.to_solve(model):
                    nobs, squares = stacked.block.weights.sum(1), model.is_least_squares
                    together.solve(places, stacked, problem, options, progress, nobs, squares)
                    stack.log_posterior[places] -= _unused_prior(keywords.prior, stacked)
            elif isinstance(members, Responses) and options.device in (None, "cpu"):
                for place, fit in members.in_turn(model, problem):
                    stack.enter(place, fit, keep=False)
                    progress.step()
        notes = members.dropped.notes()
        batch = RegressionBatch(stack, members.labels, member, together.robust, notes)
        batch._n_coef = model.n_coef
        return batching.completed(batch, single, progress)


def _unused_prior(prior: Any, members: Members) -> Any:
    """Return the log-prior of the zeros that stand for the coefficients which each member lacks."""
    counts = np.isnan(members.start).sum(1)
    return counts * prior.log_prob(0.0) if prior is not None and counts.any() else 0.0


def _is_one_model(model: Model) -> bool:
    """Whether the members differ only in their rows, and have the errors that the batch gives."""
    prior = model.keywords.prior
    learns = any(
        e.learns for recipe in model.spec.recipes.values() for e in recipe.expressions.values()
    )
    own_prior = depends_on_rows(prior, model.assignment(prior))
    return not (learns or own_prior or (model.is_least_squares and model.spec.link != "identity"))


class _Groups:
    """Members that are groups of rows."""

    def __init__(
        self, formula: Any, data: Any, by: Any, keywords: Keywords, intercept: bool
    ) -> None:
        spare = by if isinstance(by, list | tuple) and len(by) <= 8 else [by]
        self.reader, source, more = opened(formula, data, keywords, intercept, spare)
        whole = Table(source, self.reader.variables, more | self.reader.extras)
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

    def stacked(self, model: Model) -> Iterator[tuple[Array, Members]]:
        table, y = model.sample.table, model.sample.columns["y"]
        ends = np.cumsum([0, *(len(self.rows[i]) for i in self.valid)])
        ends = ends if table.kept is None else np.searchsorted(table.kept, ends)
        program = model.likelihood.as_function().program
        owned, served = _owned(model, np.diff(ends))
        for size, chosen in batching.buckets(np.diff(ends) * served):
            rows = [np.arange(ends[k], ends[k + 1]) for k in chosen]
            index, weights = batching.padded_rows(rows, size, model.sample.weights)
            traced = program.part(size)
            if traced is not None:
                block = Block(traced.constants, program.select(program.arrays, index), weights)
                start = model.starts_for((y[part], part) for part in rows)
                start[~owned[chosen][:, model.layout.owners]] = np.nan
                yield self.valid[chosen], Members(traced.graph, block, program.by_row, start)

    to_solve = stacked


def _owned(model: Model, lengths: Array) -> tuple[Array, Array]:
    """Return which values each run of rows has when fitted alone, and whether `model` serves it.

    It serves a group that lacks a level if leaving out columns is all that this changes.
    """
    spec, keywords, count = model.spec, model.keywords, len(lengths)
    groups, owned = (
        np.repeat(np.arange(count), lengths),
        np.ones((count, len(model.layout.names)), bool),
    )
    settings = vars(keywords.prior).values() if isinstance(keywords.prior, Prior) else ()
    by_name = (
        isinstance(keywords.prior, Mapping) or keywords.fixed.keys() - spec.family.links.keys()
    )
    only_drops = not (by_name or any(map(np.ndim, settings)))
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
