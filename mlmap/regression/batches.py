"""Many regressions at once: one for each group of rows, or for each column of the response."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlmap import batching
from mlmap.inference.batch import Batch, Stack
from mlmap.inference.problem import Options
from mlmap.objective import devices
from mlmap.objective.members import Members
from mlmap.priors.terms import depends_on_rows, with_priors
from mlmap.regression.groups import Groups
from mlmap.regression.model import Model
from mlmap.regression.responses import Responses
from mlmap.regression.result import RegressionFit
from mlmap.regression.specification import Keywords
from mlmap.regression.steps import solved
from mlmap.solvers.progress import Progress
from mlmap.together import Together

_FEW, _WORTH_COMPILING = 4, 32  # members, below which single fits are as quick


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
        else Groups(formula, data, by, keywords, intercept)
    )
    model = members.model(replace(quiet, device="cpu"))
    stack = Stack(model.layout, len(members.labels), members.room)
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
                for places, linear in members.to_solve(model):
                    placement = devices.chosen(options.device, [*linear.rows.arrays, linear.Y])
                    many = stack.count >= _WORTH_COMPILING
                    stacked = linear.in_best_form(problem.priors, placement is not None, many)
                    if stacked is None:
                        continue
                    nobs, squares = stacked.weights.sum(1), model.is_least_squares
                    together.solve(places, stacked, problem, placement, progress, nobs, squares)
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
