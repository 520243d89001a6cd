"""The steps of one regression: open the data, build the model, solve it and report."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mlmap.fitting import delivered, settled, solve
from mlmap.inference.problem import Options, Problem
from mlmap.inference.record import row_key
from mlmap.inference.verdict import Outcome
from mlmap.objective.data import has_names, is_frame
from mlmap.objective.team import Team
from mlmap.objective.workers import serial_blas
from mlmap.priors.terms import with_priors
from mlmap.regression.expressions import expression
from mlmap.regression.model import Model
from mlmap.regression.parsing import parse
from mlmap.regression.recipes import Recipe
from mlmap.regression.result import RegressionFit
from mlmap.regression.sample import Reader
from mlmap.regression.solved import SolvedRegression
from mlmap.regression.sources import Source, source_of
from mlmap.regression.specification import Keywords


def opened(
    formula: Any, data: Any, keywords: Keywords, intercept: bool, spare: Any = ()
) -> tuple[Reader, Source, dict[str, Any]]:
    """Return the reader, the source and the response, if apart, of a formula's data or of X and y.

    `spare` may name more columns that are not to become predictors.
    """
    named = (*spare, *keywords.extras().values(), *keywords.fixed.values())
    used = {value for value in (*named, data) if isinstance(value, str)}
    if isinstance(formula, str):
        source = Source(data)
        columns = [name for name in source.names if name not in used]
        parsed = parse(formula, columns)
        if parsed.response is None:
            raise ValueError(f"The formula {formula!r} needs a response on the left of ~.")
        recipe = Recipe([term for term in parsed.terms if term or intercept])
        return Reader(columns, expression(*parsed.response), recipe, keywords, formula), source, {}
    if data is None:
        raise TypeError("regress(X, y) needs y, the responses.")
    by_name = has_names(formula)
    source, y = source_of(formula, by_name, "X"), data
    if is_frame(y) and y.shape[1] == 1:
        y = next(iter(Source(y, "y").columns.values()))
    terms = [(), *(((name, False),) for name in source.names if name not in used)][not intercept :]
    recipe = Recipe(terms, None if by_name else len(source.columns))
    return Reader(source.columns, y, recipe, keywords, "Regression"), source, {"y": y}


def model_of(
    formula: Any, data: Any, keywords: Keywords, options: Options, intercept: bool
) -> Model:
    """Return the model of rows that are all in memory."""
    reader, source, _ = opened(formula, data, keywords, intercept)
    table = reader.gather(source)
    table.dropped.reported()
    return Model(reader.first(table), keywords, options)


def finish(build: Callable[[], Model], team: Team | None = None) -> RegressionFit:
    """Build a model, add its priors, solve it, and return the result or raise."""
    with (team or Team()).together(), serial_blas():
        model = build()
        result = solved(model)
    return delivered(result, model.options)


def solved(model: Model) -> RegressionFit:
    """Return the model's result, whatever its verdict."""
    assignment, scale = settled(
        model.problem, model.assignment(model.keywords.prior), model.options
    )
    problem = with_priors(model.problem, assignment)
    return result_of(model, problem, *solve(problem, model.options), [], scale)


def result_of(
    model: Model,
    problem: Problem,
    outcome: Outcome,
    history: list[float],
    notes: list[str],
    prior_scale: float | None = None,
) -> RegressionFit:
    """Return the result for an outcome of the model's problem."""
    sample, nobs = model.sample, problem.likelihood.total_weight
    solved = SolvedRegression(
        replace(problem, rebuild=partial(model.rebuilt, problem)), outcome, model
    )
    solved.require_visible_rows()
    chi2, key = solved.chi2(), row_key([], None, None)
    # The rank of a wide ridge is not worth a dense matrix to a note.
    if chi2 is not None and not (outcome.verdict.is_sketch or problem.has_prior):
        notes = [
            *notes,
            f"χ² = {chi2:.6g} on {(nobs or 0) - solved.n_coefficients:g} degrees of freedom.",
        ]
    if not model.chunks:
        key = row_key([sample.columns["y"]], sample.table.kept, sample.weights)
        if "side" in sample.columns:
            notes = [*notes, f"{np.count_nonzero(sample.columns['side']):,} rows are censored."]
    record = solved.record(nobs, history, notes=notes, rows=key, prior_scale=prior_scale)
    return RegressionFit(record, solved, model.mean_function, chi2)
