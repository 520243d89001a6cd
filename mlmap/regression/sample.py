"""Read and check a regression's rows, and work out how each was observed."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mlmap.errors import choose, listing
from mlmap.families.family import Family
from mlmap.families.links import LINKS, USUAL
from mlmap.families.supports import SUPPORTS
from mlmap.objective.base import Array
from mlmap.objective.data import NoRows, as_column, check_weights, is_numeric
from mlmap.regression import response
from mlmap.regression.expressions import Expression, Marked
from mlmap.regression.observation import Observation
from mlmap.regression.parsing import parse
from mlmap.regression.recipes import Recipe
from mlmap.regression.sources import Source
from mlmap.regression.specification import Keywords, Specification, family_of
from mlmap.regression.table import Table

_MAX_COUNT_LIMIT = 2**14
_LIMITS = [key for argument in ("censor", "truncate") for key in response.limit_keys(argument)]
# Narrowest first, as a density may seem to add up on a support that is wider than its own.
_GUESSES = ("binary", "count", "unit", "positive", "nonnegative", "real")


class Sample(NamedTuple):
    """The rows that will be fitted."""

    spec: Specification
    table: Table
    columns: dict[str, Array]  # those of the observation, in its order
    weights: Array | None


class Reader:
    """Reads the rows of one model from any source that has its `columns`.

    `y` is an `Expression` of those columns, a column's name, or the response itself.
    """

    def __init__(
        self, columns: Any, y: Any, recipe: Recipe, keywords: Keywords, title: str
    ) -> None:
        self.y, self.keywords, self.title = y, keywords, title
        self.family = family = family_of(keywords.family, keywords.link, 2)
        _check_keywords(family, keywords)
        # An ordinal family's cutpoints take the place of the intercept.
        self.recipes = {
            family.first: Recipe(recipe.terms, recipe.width, "ordered" in family.links.values())
        }
        for name in (name for name in family.links if name in keywords.formulas):
            parsed = parse(keywords.formulas[name], columns, f"formulas[{name!r}]")
            if parsed.response:
                raise ValueError(f"formulas[{name!r}] must have nothing on the left of ~.")
            self.recipes[name] = Recipe(parsed.terms)
        self.known = tuple(name for name in family.links if name in keywords.fixed)
        self.extras = keywords.extras() | {
            response.fixed_key(n): keywords.fixed[n] for n in self.known if n not in family.sizes
        }
        formula = y if isinstance(y, Expression) else None
        self.name = (
            formula.text
            if formula
            else y
            if isinstance(y, str)
            else str(getattr(y, "name", None) or "y")
        )
        variables = [name for recipe in self.recipes.values() for name in recipe.variables]
        self.variables = list(dict.fromkeys([*getattr(formula, "variables", ()), *variables]))

    def gather(self, source: Source, **more: Any) -> Table:
        """Return the table of rows to fit: those with weight, and with no missing value."""
        given = {} if isinstance(self.y, Expression) else {"y": self.y}
        table = Table(source, self.variables, given | self.extras | more)
        if not table.n_rows:
            raise NoRows
        table.snapshot()
        for key in (key for key in ("weights", "var_weights") if key in table.extras):
            values = table.numbers(key)
            check_weights(np.where(np.isnan(values), 1.0, values), table.n_rows, key)
            table.keep(values != 0)
        table.drop_missing(self.keywords.missing, _LIMITS)
        return table

    def response(self, table: Table) -> Any:
        """Return the response as the user holds it."""
        column = self.y(table.columns, {}) if isinstance(self.y, Expression) else table.extras["y"]
        column = as_column(column.values if isinstance(column, Marked) else column)
        if column.shape != (table.n_rows,):
            raise ValueError(
                f"The response {self.name} has shape {column.shape}, expected ({table.n_rows},)."
            )
        if is_numeric(column) and column.dtype.kind == "f":
            response.check_support(np.asarray(column, float), "real", self.name, table)
        return column

    @property
    def has_levels(self) -> bool:
        """Whether the response is coded, rather than taken as numbers."""
        family = self.family
        return family.support in ("binary", "category") or (
            family.needs_trials and "trials" not in self.extras
        )

    def first(self, table: Table, default_link: str | None = None) -> Sample:
        """Return the rows of `table`, from which the model's structure is learnt."""
        y, levels = self._coded(self.response(table), table)
        family, link = self.family, self.keywords.link
        if family.support == "category":
            family, link, slot_link = (
                family_of(self.keywords.family, link, len(levels or ())),
                link or "logit",
                "identity",
            )
        else:
            link = slot_link = choose(
                "link", link or default_link or family.links[family.first], USUAL
            )
        spec = Specification(
            observation=Observation(
                family, slot_link, tuple(self.recipes), self.known, ("y",), family.support
            ),
            recipes={name: Recipe(**recipe.as_data()) for name, recipe in self.recipes.items()},
            title=self.title,
            link=link,
            response=self.name,
            levels=levels,
            sources={
                k: _source(v) for k, v in self.extras.items() if k not in ("weights", "event")
            },
            supports=[] if family.support else [s for s in _GUESSES if SUPPORTS[s].holds(y).all()],
            reach=len(levels)
            if levels
            else 2 ** int(np.clip(8 * y.max() + 64, 127, 4095)).bit_length(),
        )
        sample = self._sample(spec, table, y)
        spec.observation = _structure(spec, sample.columns)
        return self._ordered(sample)

    def check(self, table: Table) -> None:
        """Raise for a bad row, as far as that can be told from one part of the data."""
        if not self.has_levels:
            self.first(table)

    def more(self, spec: Specification, table: Table) -> Sample:
        """Return further rows for a model whose structure is known."""
        column = self.response(table)
        y = (
            response.as_numbers(column, self.name)
            if spec.levels is None
            else response.matched(column, spec.levels, self.name)
        )
        return self._ordered(self._sample(spec, table, y))

    def _coded(self, column: Any, table: Table) -> tuple[Array, list[Any] | None]:
        family, name = self.family, self.name
        if not self.has_levels:
            return response.as_numbers(column, name), None
        if family.support == "category":
            return response.as_levels(column, name, family.name == "ordinal")
        if family.needs_trials and is_numeric(column) and not np.isin(column, (-1, 0, 1)).all():
            raise ValueError(
                f"{family.name} needs trials=, the number of trials behind each value of {name}."
            )
        return response.as_binary(column, name, table, not table.declared.isdisjoint({name, "y"}))

    def _sample(self, spec: Specification, table: Table, y: Array) -> Sample:
        columns = row_columns(spec, table)
        if "trials" in columns:
            y = response.as_successes(y, columns["trials"], self.name, table)
        if any(key in table.extras for key in ("event", *_LIMITS)):
            has_tails = spec.family.log_cdf and spec.family.log_sf
            discrete = SUPPORTS[
                spec.support or "real"
                if has_tails
                else spec.known_support("Censoring or truncation")
            ].discrete
            y, side = response.censored(y, table, discrete)
            columns |= response.truncation(y, self.name, table, discrete) | (
                {} if side is None else {"side": side}
            )
        if spec.family.support and not spec.levels:
            response.check_support(y, spec.family.support, self.name, table)
        return Sample(
            spec,
            table,
            {"y": y, **columns},
            table.numbers("weights") if "weights" in table.extras else None,
        )

    def _ordered(self, sample: Sample) -> Sample:
        """Return the sample with its columns as the observation takes them."""
        n, given = sample.table.n_rows, sample.columns
        columns = {
            key: given[key] if key in given else np.zeros(n)
            for key in sample.spec.observation.columns
        }
        for name in self.known:
            key = response.fixed_key(name)
            values = np.ravel(self.keywords.fixed[name]).astype(float) if key not in given else ()
            columns |= {f"{key}[{i}]": np.broadcast_to(v, n) for i, v in enumerate(values)} or {
                key: given[key]
            }
        return sample._replace(columns=columns)


def _structure(spec: Specification, columns: dict[str, Array]) -> Observation:
    """Return the observation that can describe all of these rows."""
    known = set(map(response.fixed_key, spec.observation.known))
    observation = replace(spec.observation, columns=tuple(k for k in columns if k not in known))
    if observation.is_plain:
        return observation
    side, terms = columns.get("side", np.zeros(len(columns["y"]))), 0
    if spec.support and spec.discrete and not spec.family.log_cdf:
        limits = np.concatenate(
            [columns["y"][side != 0], *(columns.get(key, []) for key in ("low", "high"))]
        )
        largest = limits[np.isfinite(limits)].max(initial=0)
        if largest >= _MAX_COUNT_LIMIT:
            raise ValueError(
                f"A count can be censored or truncated only below {_MAX_COUNT_LIMIT:,}, not at "
                f"{largest:,.0f}."
            )
        terms = 2 ** int(largest).bit_length()
    return replace(
        observation,
        support=spec.support,
        sides=tuple(s for s in (-1, 1) if (side == s).any()),
        terms=terms,
    )


def _check_keywords(family: Family, keywords: Keywords) -> None:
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
    limited = not keywords.extras().keys().isdisjoint(("event", *_LIMITS))
    if limited and family.support in ("binary", "category"):
        raise ValueError(f"event=, censor= and truncate= do not apply to {family.name}.")
    if family.name == "multinomial" and (
        keywords.offset is not None or keywords.exposure is not None
    ):
        raise ValueError("offset= and exposure= do not apply to multinomial.")


def _source(given: Any) -> Any:
    return given if isinstance(given, str) else float(given) if np.ndim(given) == 0 else None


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
        if (key := response.fixed_key(name)) in table.extras:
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
