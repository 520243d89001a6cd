"""Regression from a formula or from arrays."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mlmap.families.family import Family
from mlmap.fitting import delivered, settled, solve
from mlmap.inference.problem import Options, Problem
from mlmap.inference.record import row_key
from mlmap.inference.search import Outcome
from mlmap.objective.data import is_frame
from mlmap.priors.terms import with_priors
from mlmap.regression.expressions import expression
from mlmap.regression.mean_function import MeanFunction
from mlmap.regression.model import Model
from mlmap.regression.observation import Observation
from mlmap.regression.parsing import parse
from mlmap.regression.prediction import source_of
from mlmap.regression.recipes import Recipe
from mlmap.regression.result import RegressionFit
from mlmap.regression.sample import Sample, read_sample
from mlmap.regression.solved import SolvedRegression
from mlmap.regression.specification import Keywords
from mlmap.regression.table import Source


def regress(
    formula: Any,
    data: Any,
    family: str | Family = "gaussian",
    *,
    link: str | None = None,
    prior: Any = None,
    fixed: dict[str, Any] | None = None,
    formulas: dict[str, str] | None = None,
    weights: Any = None,
    var_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    trials: Any = None,
    event: Any = None,
    censor: tuple[Any, Any] | None = None,
    truncate: tuple[Any, Any] | None = None,
    missing: str = "drop",
    intercept: bool = True,
    solver: Any = None,
    starts: int = 1,
    seed: int = 0,
    device: Any = None,
    on_failure: str = "raise",
    progress: bool | None = None,
) -> RegressionFit:
    """Fit a regression, as ``regress(formula, data)`` or ``regress(X, y)``.

    A keyword that holds one value a row takes a column's name, an array or one number.

    Parameters
    ----------
    formula : str, or X as an array, a sparse matrix or a frame
        A formula in formulaic's syntax. Its names come from `data` alone.
    data : frame or dict, or y as an array
    family : str or Family, default "gaussian"
    link : str, optional
        By default the family's usual one.
    prior : prior or dict, optional
        One of `mlmap.priors`, on every coefficient but the intercepts; or a dict of them by term
        or by name. Scales are in the units of the coefficients.
    fixed : dict, optional
        Coefficients or further parameters to hold. A parameter may have one value a row.
    formulas : dict, optional
        Predictors for further parameters, such as ``{"sigma": "~ z"}``.
    weights : optional
        Frequency weights: how many times each row counts.
    var_weights : optional
        Variance weights: a row's variance is divided by its weight.
    offset, exposure : optional
        Added to the predictor: the offset as it is, the exposure as its log.
    trials : optional
        The number of binomial trials.
    event : optional
        1 where the response was observed, 0 where it is right-censored.
    censor : (low, high), optional
        Responses at or past a limit are censored there. None is no limit.
    truncate : (low, high), optional
        Only responses inside the limits were kept. A count is strictly inside.
    missing : {"drop", "raise"}
        What to do with rows that have missing values. Dropping warns.
    intercept : bool, default True
        For ``regress(X, y)``. A formula says ``0 +`` instead.
    solver, starts, seed, device, on_failure, progress
        As in `fit`.

    Returns
    -------
    RegressionFit

    Examples
    --------
    >>> import mlmap
    >>> data = {"x": [0, 1, 2, 3, 4, 5], "c": [1, 0, 2, 4, 3, 7]}
    >>> mlmap.regress("c ~ x", data, family="poisson").table()[["estimate", "stderr"]].round(4)
               estimate  stderr
    Intercept   -0.4176  0.6751
    x            0.4662  0.1703
    """
    options = Options(solver, starts, seed, device, on_failure, progress)
    keywords = Keywords(
        family,
        link,
        prior,
        fixed,
        formulas,
        weights,
        var_weights,
        offset,
        exposure,
        trials,
        event,
        censor,
        truncate,
        missing,
    )
    return finish(Model(sample_of(formula, data, keywords, intercept), keywords, options))


def sample_of(formula: Any, data: Any, keywords: Keywords, intercept: bool) -> Sample:
    """Read the rows of ``regress(formula, data)`` or of ``regress(X, y)``."""
    if isinstance(formula, str):
        source = Source(data)
        parsed = parse(formula, source.columns)
        if parsed.response is None:
            raise ValueError(f"The formula {formula!r} needs a response on the left of ~.")
        terms = [term for term in parsed.terms if term or intercept]
        return read_sample(source, expression(*parsed.response), Recipe(terms), keywords, formula)
    if data is None:
        raise TypeError("regress(X, y) needs y, the responses.")
    by_name = is_frame(formula) or isinstance(formula, dict)
    source, y = source_of(formula, by_name, "X"), data
    if is_frame(y) and y.shape[1] == 1:
        y = next(iter(Source(y, "y").columns.values()))
    # A column that is named as the response, or in a keyword, is not a predictor.
    used = {
        value
        for value in (y, *keywords.extras().values(), *keywords.fixed.values())
        if isinstance(value, str)
    }
    terms = [(), *(((name, False),) for name in source.names if name not in used)][not intercept :]
    sample = read_sample(
        source, y, Recipe(terms, None if by_name else len(source.columns)), keywords, "Regression"
    )
    sample.spec.by_name = by_name
    return sample


def finish(model: Model, function: MeanFunction | None = None) -> RegressionFit:
    """Add the priors, solve, and return the result or raise."""
    options = model.options
    assignment, scale = settled(model.problem, model.assignment(model.keywords.prior), options)
    problem = with_priors(model.problem, assignment)
    outcome, history = solve(problem, options)
    return delivered(result_of(model, problem, outcome, history, [], function, scale), options)


def result_of(
    model: Model,
    problem: Problem,
    outcome: Outcome,
    history: list[float],
    notes: list[str],
    function: MeanFunction | None = None,
    prior_scale: float | None = None,
) -> RegressionFit:
    """Return the result for an outcome of the model's problem."""
    sample, observation, chi2 = model.sample, model.observation, None
    solved = SolvedRegression(
        replace(problem, rebuild=partial(model.rebuilt, problem)), outcome, model
    )
    notes = [*sample.notes, *notes]
    if "side" in sample.columns:
        notes.append(f"{np.count_nonzero(sample.columns['side']):,} rows are censored.")
    if observation.family.name == "gaussian" and observation.known and observation.is_plain:
        mean, sigma = solved.fitted.evaluate(Observation.parameters)
        squares = ((sample.columns["y"] - mean) / sigma) ** 2
        chi2 = float(squares.sum() if sample.weights is None else squares @ sample.weights)
        if not problem.has_prior:
            notes.append(
                f"χ² = {chi2:.6g} on {(problem.likelihood.total_weight or 0) - solved.n_coefficients:g} degrees of freedom."
            )
    rows = row_key([sample.columns["y"]], sample.table.kept, sample.weights)
    record = solved.record(problem.likelihood.total_weight, history, notes=notes, rows=rows, prior_scale=prior_scale)
    return RegressionFit(record, solved, function, chi2)
