"""Predictions for new rows, with their intervals."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mlmap.errors import warn
from mlmap.families.links import LINKS
from mlmap.families.quantiles import invert_cdf
from mlmap.families.supports import SUPPORTS
from mlmap.inference import wald
from mlmap.inference.record import Errors, Record
from mlmap.inference.verdict import FAILURES
from mlmap.objective.base import MAX_DENSE, Array
from mlmap.randomness import generator
from mlmap.regression.fitted import Fitted
from mlmap.regression.observation import Observation
from mlmap.regression.response import fixed_key
from mlmap.regression.sample import offset_of, row_columns
from mlmap.regression.sources import source_of
from mlmap.regression.specification import Specification
from mlmap.regression.table import Table

_HERMITE = np.polynomial.hermite_e.hermegauss(9)
_SKETCH = 16  # random combinations, which give a length to within a half


def new_table(
    spec: Specification, data: Any, given: Mapping[str, Any], whole: bool, n_rows: int | None
) -> Table:
    """Gather what a prediction needs from `data` and from the keywords `given`.

    The `whole` distribution needs more than its mean does, such as trials and variance weights.
    """
    source = source_of(data, spec.by_name, "new_data", n_rows)
    extras = {key: value for key, value in given.items() if value is not None}
    unused = [key for key in extras if key not in spec.sources and key != "trials"]
    if unused or ("trials" in extras and not spec.family.needs_trials):
        raise ValueError(
            f"{(unused or ['trials'])[0]}= was given, but the model was fitted without it."
        )
    needed = {"offset", "exposure", *(_read_by_mean(spec) if spec.sources else ())}
    known = {fixed_key(name): name for name in spec.observation.known}
    for key, origin in spec.sources.items():
        if key in extras:
            continue
        if not (whole or key in needed):
            if key in known:
                low, high = LINKS[spec.family.links[known[key]]].bounds
                extras[key] = np.clip(1.0, low + 0.5, high - 0.5)  # any value will do
        elif isinstance(origin, float) or (origin is not None and origin in source):
            extras[key] = origin
        else:
            how = f"a column {origin!r} in new_data, or " * (origin is not None)
            keyword = f"fixed={{{known[key]!r}: ...}}" if key in known else key.split("[")[0] + "="
            raise ValueError(
                f"The model was fitted with {key}, so new rows need it too. Pass {how}{keyword}."
            )
    table = Table(source, spec.variables, extras)
    missing = table.missing([key for key in extras if key.startswith(("censor", "truncate"))])
    if missing:
        table.keep(~np.any(list(missing.values()), 0))
    return table


def _read_by_mean(spec: Specification) -> list[str]:
    """Return the keywords with one value a row on which the mean response depends."""
    extra = [key for key in ("trials", "var_weights") if key in spec.observation.columns]
    keys = [fixed_key(name) for name in spec.observation.known]
    if not (spec.family.mean or spec.observation.mean_is_first):
        return extra + keys
    kernel = spec.observation.for_prediction(*extra).kernel(Observation.mean)
    return [key for key, read in zip(extra + keys, kernel.graph.read[kernel.n_slots + 1 :]) if read]


def fitted_on(spec: Specification, values: Array, table: Table, curve: Any) -> Fitted:
    """Return the model on the rows of `table`."""
    built = {name: recipe.build(table) for name, recipe in spec.recipes.items()}
    return Fitted(
        spec,
        values,
        built,
        row_columns(spec, table),
        offset_of(spec, table),
        curve,
    )


def means(fitted: Fitted, record: Record, errors: Callable[[], Errors] | None) -> Array:
    """Return the mean, or each level's probability, as lines; NaN where the data do not decide."""
    categorical = fitted.spec.family.support == "category"
    result = fitted.evaluate(Observation.chances) if categorical else fitted.mean()
    if record.null.size and errors:
        if not record.has_whole_ridge and record.n_params > MAX_DENSE:
            raise ValueError(
                f"This fit is unidentified, and past {MAX_DENSE:,} parameters mlmap cannot tell "
                "which predictions the data determine. Add a prior, remove the collinear terms, "
                "or pass determined=False."
            )
        unknown, (root, _, dof) = np.zeros(fitted.n_rows, bool), errors()
        null, root = _sketched(record.null), _sketched(root)
        for slopes in (fitted.mean(1, level)[1:] for level in range(len(result))):
            # Least squares with no rows to spare has no errors, and each row's would be sigma.
            error = record.values[-1] if np.isnan(dof) else fitted.spread(slopes, root)
            unknown |= fitted.spread(slopes, null) > error
        if unknown.any():
            warn(
                f"{unknown.sum():,} of {len(unknown):,} predictions are NaN: they depend on "
                "coefficients that the training data do not determine. Add a prior, or remove the "
                "collinear terms."
            )
        result[:, unknown] = np.nan
    return result


def _sketched(basis: Array) -> Array:
    """Return a few columns along which any move is roughly as long as along all of `basis`."""
    if basis.shape[1] <= _SKETCH:
        return basis
    return basis @ generator(0).normal(0, _SKETCH**-0.5, (basis.shape[1], _SKETCH))


def is_uncertain(fitted: Fitted, record: Record, errors: Errors, which: int) -> Array:
    """Return the rows whose mean rests on a parameter that has no standard error."""
    if not record.loose.size:
        return np.full(fitted.n_rows, record.status in FAILURES)
    slopes = fitted.mean(1, which)[1:]
    return fitted.spread(slopes, record.loose) > fitted.spread(slopes, errors.root)


def confidence_limits(fitted: Fitted, errors: Errors, level: float, which: int = 0) -> Array:
    """Return limits for the mean: on the link's scale, or one that keeps them inside its range."""
    spec, reach = fitted.spec, wald.critical(level, errors.dof)
    if fitted.observation.mean_is_first and spec.link not in ("identity", "inverse"):
        error = _first_error(fitted, errors)
        return LINKS[spec.link].backward(
            fitted.lines[0] + reach * error * np.array([[-1.0], [1.0]])
        )
    mean, *slopes = fitted.mean(1, which)
    support = SUPPORTS[
        spec.family.support
        or (spec.family.mean is None and not fitted.observation.mean_is_first and spec.support)
        or "real"
    ]
    bounded = spec.family.support == "category" or spec.family.needs_trials
    return wald.limits(
        mean,
        fitted.spread(np.array(slopes), errors.root),
        reach,
        (0.0, 1.0) if bounded else (support.low, support.high),
    )


def _first_error(fitted: Fitted, errors: Errors) -> Array:
    return fitted.spread(np.ones((1, fitted.n_rows)), errors.root)


def prediction_limits(fitted: Fitted, errors: Errors, level: float, nobs: float) -> Array:
    """Return limits for a new response, which allow for the error in the first predictor."""
    spec = fitted.spec
    if spec.family.support == "category":
        raise ValueError(
            f'{spec.family.name} has no prediction interval. Use interval="confidence".'
        )
    if spec.family.name == "gaussian":
        mean, sigma = fitted.evaluate(Observation.parameters)
        error = fitted.spread(fitted.mean(1)[1:], errors.root)
        variance = sigma**2 * (1.0 if errors.dof == np.inf else nobs / errors.dof) + error**2
        return wald.limits(mean, np.sqrt(variance), wald.critical(level, errors.dof))
    wald.check_level(level)
    error = _first_error(fitted, errors)
    usable = np.isfinite(error) & (error < 1e3 * (1 + abs(fitted.lines[0])))
    parts = [fitted.distribution(node * np.where(usable, error, 0.0)) for node in _HERMITE[0]]
    shares = _HERMITE[1] / _HERMITE[1].sum()

    def cdf(y: Array) -> Any:
        return sum(share * part.cdf(y) for share, part in zip(shares, parts))

    limits = []
    for q in ((1 - level) / 2, (1 + level) / 2):
        ends = [part.ppf(np.full(fitted.n_rows, q)) for part in (parts[0], parts[-1])]
        limits.append(invert_cdf(cdf, q, np.minimum(*ends), np.maximum(*ends), spec.discrete))
    return np.where(usable, limits, np.nan)
