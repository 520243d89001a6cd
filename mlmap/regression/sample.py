"""Read and check a regression's rows, and work out how each was observed."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mlmap.errors import choose, listing
from mlmap.families.family import Family
from mlmap.families.links import LINKS
from mlmap.families.registry import CATEGORICAL
from mlmap.families.supports import SUPPORTS
from mlmap.objective.base import Array
from mlmap.objective.data import as_column, check_weights, is_numeric
from mlmap.regression import response
from mlmap.regression.expressions import Expression, Marked
from mlmap.regression.observation import Observation
from mlmap.regression.parsing import parse
from mlmap.regression.recipes import Recipe
from mlmap.regression.specification import Keywords, Specification, family_of
from mlmap.regression.table import Source, Table

_MAX_COUNT_LIMIT = 2**14
_LIMITS = [key for argument in ("censor", "truncate") for key in response.limit_keys(argument)]


class Sample(NamedTuple):
    """The rows that will be fitted."""

    spec: Specification
    table: Table
    columns: dict[str, Array]  # those of the observation, in its order
    weights: Array | None
    notes: list[str]


def read_sample(
    source: Source,
    y: Any,
    recipe: Recipe,
    keywords: Keywords,
    title: str,
    curve_inputs: dict[str, Any] | None = None,
) -> Sample:
    """Gather the rows. `y` is an `Expression` of the source's columns, or the response itself."""
    family = family_of(keywords.family, keywords.link, 2)
    _check_names(family, keywords)
    recipes = {family.first: replace_intercept(recipe, family)}
    for name in (name for name in family.links if name in keywords.formulas):
        parsed = parse(keywords.formulas[name], source.columns, f"formulas[{name!r}]")
        if parsed.response:
            raise ValueError(f"formulas[{name!r}] must have nothing on the left of ~.")
        recipes[name] = Recipe(parsed.terms)
    known = [name for name in family.links if name in keywords.fixed]
    extras = keywords.extras() | {
        f"fixed[{n!r}]": keywords.fixed[n] for n in known if n not in family.sizes
    }
    variables = [*getattr(y, "variables", ()), *(v for r in recipes.values() for v in r.variables)]
    name = (
        y.text
        if isinstance(y, Expression)
        else y
        if isinstance(y, str)
        else str(getattr(y, "name", None) or "y")
    )
    given = {} if isinstance(y, Expression) else {"y": y}
    table = Table(source, dict.fromkeys(variables), given | extras | (curve_inputs or {}))
    table.snapshot()
    notes = _select_rows(table, keywords)

    column = y(table.columns, {}) if isinstance(y, Expression) else table.extras["y"]
    column = as_column(column.values if isinstance(column, Marked) else column)
    if column.shape != (table.n_rows,):
        raise ValueError(
            f"The response {name} has shape {column.shape}, expected ({table.n_rows},)."
        )
    values, levels = _coded(column, name, family, table)
    family = (
        family_of(keywords.family, keywords.link, len(levels or ()))
        if family.support == "category"
        else family
    )
    link = keywords.link or ("identity" if curve_inputs is not None else family.links[family.first])
    slot_link = (
        "identity" if family.support == "category" else choose("link", link, list(LINKS)[:6])
    )
    spec = Specification(
        Observation(family, slot_link, tuple(recipes), tuple(known), ("y",), family.support),
        recipes,
        title,
        (keywords.link or "logit") if family.support == "category" else link,
        name,
        levels,
        {key: _source(value) for key, value in extras.items() if key not in ("weights", "event")},
        [
            s
            for s in ("binary", "count", "unit", "positive", "nonnegative", "real")
            if not family.support and SUPPORTS[s].holds(values).all()
        ],
        len(levels)
        if levels
        else int(2 ** np.ceil(np.log2(np.clip(8 * values.max() + 64, 128, 4096)))),
    )
    columns = _observed(spec, values, table) | row_columns(spec, table)
    if "trials" in columns:
        columns["y"] = response.as_successes(columns["y"], columns["trials"], name, table)
    if family.support and not levels:
        response.check_support(columns["y"], family.support, name, table)
    names = tuple(key for key in columns if not key.startswith("fixed["))
    spec.observation = replace(spec.observation, columns=names)
    for key in (key for key in known if key in family.sizes):
        columns |= {
            f"fixed[{key!r}][{i}]": np.broadcast_to(v, table.n_rows)
            for i, v in enumerate(np.ravel(keywords.fixed[key]).astype(float))
        }
    weights = table.numbers("weights") if "weights" in table.extras else None
    return Sample(spec, table, columns, weights, notes)


def replace_intercept(recipe: Recipe, family: Family) -> Recipe:
    """Return `recipe` without an intercept if the family's cutpoints take its place."""
    return (
        Recipe(recipe.terms, recipe.width, absorbed=True)
        if "ordered" in family.links.values()
        else recipe
    )


def _check_names(family: Family, keywords: Keywords) -> None:
    others = [name for name in list(family.links)[1:] if name not in family.sizes]
    for name in keywords.formulas:
        if name not in others or name in keywords.fixed:
            raise ValueError(
                f"formulas names {name!r}, but the further parameters of {family.name} that can "
                f"take one are: {listing(n for n in others if n not in keywords.fixed) or 'none'}."
            )
    if family.first in keywords.fixed:
        raise ValueError(
            f"fixed cannot hold {family.first!r}, which the formula predicts. Use offset=."
        )
    if keywords.trials is not None and not family.needs_trials:
        raise ValueError(f'trials= does not apply to {family.name}. Use family="binomial".')
    if keywords.var_weights is not None and family.precision is None:
        raise ValueError(
            f"var_weights= needs a family with a variance of its own, which {family.name} lacks. "
            "Use weights= for repeated rows, or exposure= or trials= for rates."
        )
    limited = any(key in keywords.extras() for key in ("event", *_LIMITS))
    if limited and family.support in ("binary", "category"):
        raise ValueError(f"event=, censor= and truncate= do not apply to {family.name}.")
    if family.name == "multinomial" and (
        keywords.offset is not None or keywords.exposure is not None
    ):
        raise ValueError("offset= and exposure= do not apply to multinomial.")


def _select_rows(table: Table, keywords: Keywords) -> list[str]:
    """Leave out rows of weight zero, as if absent, and then those with missing values."""
    if not table.n_rows:
        raise ValueError("data has no rows.")
    for key in ("weights", "var_weights"):
        if key in table.extras:
            values = table.numbers(key)
            check_weights(np.where(np.isnan(values), 1.0, values), table.n_rows, key)
            table.keep(values != 0)
    return table.drop_missing(keywords.missing, _LIMITS)


def _coded(column: Any, name: str, family: Family, table: Table) -> tuple[Array, list[Any] | None]:
    if is_numeric(column) and not np.isfinite(column.sum()):
        response.check_support(np.asarray(column, float), "real", name, table)
    if family.name in CATEGORICAL:
        return response.as_levels(column, name, family.name == "ordinal")
    if family.support == "binary" or (family.needs_trials and "trials" not in table.extras):
        if family.needs_trials and is_numeric(column) and not np.isin(column, (-1, 0, 1)).all():
            raise ValueError(
                f"{family.name} needs trials=, the number of trials behind each value of {name}."
            )
        return response.as_binary(column, name, table, {name, "y"} & table.declared != set())
    return response.as_numbers(column, name), None


def _source(given: Any) -> Any:
    return given if isinstance(given, str) else float(given) if np.ndim(given) == 0 else None


def _observed(spec: Specification, y: Array, table: Table) -> dict[str, Array]:
    """Return the response with its censoring and truncation, and note them in `spec`."""
    if not any(key in table.extras for key in ("event", *_LIMITS)):
        return {"y": y}
    has_tails = spec.family.log_cdf and spec.family.log_sf
    support = spec.support if has_tails else spec.known_support("Censoring or truncation")
    discrete = SUPPORTS[support or "real"].discrete
    y, side = response.censored(y, table, discrete)
    columns = response.truncation(y, spec.response, table, discrete)
    sides = () if side is None else tuple(s for s in (-1, 1) if (side == s).any())
    reached = np.concatenate([[0.0], *columns.values(), y[:0] if side is None else y[side != 0]])
    largest = reached[np.isfinite(reached)].max() if discrete and not has_tails else 0
    if largest >= _MAX_COUNT_LIMIT:
        raise ValueError(
            f"A count can be censored or truncated only below {_MAX_COUNT_LIMIT:,}, not at {largest:,.0f}."
        )
    terms = max(32, 2 ** int(largest).bit_length()) if discrete else 0
    spec.observation = replace(spec.observation, support=support, sides=sides, terms=terms)
    return {"y": y, **({} if side is None else {"side": side}), **columns}


def row_columns(spec: Specification, table: Table) -> dict[str, Array]:
    """Return the checked trials, variance weights and known parameters that `table` has."""
    columns = {}
    if "trials" in table.extras:
        columns["trials"] = table.numbers(
            "trials", SUPPORTS["count"].holds, "a whole number, 0 or more"
        )
    elif spec.family.needs_trials:
        columns["trials"] = np.ones(table.n_rows)
    if "var_weights" in table.extras:
        columns["var_weights"] = table.numbers("var_weights", lambda w: w > 0, "above 0")
    for name in spec.observation.known:
        if (key := f"fixed[{name!r}]") in table.extras:
            low, high = LINKS[spec.family.links[name]].bounds
            needs = f"above {low:g}" + f" and below {high:g}" * bool(high < np.inf)
            columns[key] = table.numbers(
                key, lambda v, low=low, high=high: (v > low) & (v < high), needs
            )
    return columns


def offset_of(spec: Specification, table: Table) -> tuple[Array | None, Array | None]:
    """Return what is added to the first predictor, and what multiplies a user's mean function."""
    offset = table.numbers("offset") if "offset" in table.extras else None
    if "exposure" not in table.extras:
        return offset, None
    exposure = table.numbers("exposure", lambda e: e > 0, "above 0")
    if spec.n_curve and spec.link == "identity":
        return offset, exposure
    if spec.link != "log":
        raise ValueError(
            f"exposure= needs the log link, not {spec.link}. Use offset= on the link's scale."
        )
    return np.log(exposure) + (0.0 if offset is None else offset), None
