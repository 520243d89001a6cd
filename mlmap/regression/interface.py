"""Regression from a formula or from arrays."""

from functools import partial
from typing import Any

import numpy as np

from mlmap.families.family import Family
from mlmap.inference.problem import Options
from mlmap.objective.streams import Stream
from mlmap.objective.team import Team
from mlmap.regression.batches import regress_many
from mlmap.regression.chunked import chunked_model
from mlmap.regression.specification import Keywords
from mlmap.regression.steps import finish, model_of, opened


def regress(
    formula: Any,
    data: Any = None,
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
    by: Any = None,
    solver: Any = None,
    starts: int = 1,
    seed: int = 0,
    device: Any = None,
    on_failure: str = "raise",
    progress: bool | None = None,
) -> Any:
    """Fit a regression, as ``regress(formula, data)`` or ``regress(X, y)``.

    A keyword that holds one value a row takes a column's name, an array or one number.

    Parameters
    ----------
    formula : str, or X as an array, a sparse matrix or a frame
        A formula in formulaic's syntax. Its names come from `data` alone.
    data : frame, dict or `stream`, or y as an array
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
    by : optional
        Fit each group of rows on its own. So does each column of a ``y`` that has several.
    solver, starts, seed, device, on_failure, progress
        As in `fit`.

    Returns
    -------
    RegressionFit, or Batch for several fits

    Examples
    --------
    >>> import mlmap
    >>> data = {"x": [0, 1, 2, 3, 4, 5], "c": [1, 0, 2, 4, 3, 7]}
    >>> mlmap.regress("c ~ x", data, family="poisson").table()[["estimate", "stderr"]].round(4)
               estimate  stderr
    Intercept   -0.4220  0.6760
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
    team = Team.of(device)
    open_chunk: Any = partial(opened, formula, keywords=keywords, intercept=intercept)
    if isinstance(formula, Stream):
        open_chunk, data = lambda chunk: opened(*_pair(chunk), keywords, intercept), formula
    elif by is not None or (not isinstance(formula, str) and np.shape(data)[1:] > (1,)):
        return regress_many(formula, data, by, keywords, options, intercept)
    if isinstance(data, Stream) or team.size > 1:
        return finish(partial(chunked_model, open_chunk, data, options, team), team)
    return finish(lambda: model_of(formula, data, keywords, options, intercept))


def _pair(chunk: Any) -> tuple[Any, Any]:
    if not isinstance(chunk, tuple) or len(chunk) != 2:
        raise TypeError("Without a formula, each chunk of a stream must be a pair (X, y).")
    return chunk
