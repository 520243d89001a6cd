"""What a regression was asked to be, and what a fitted one must remember in order to predict."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlmap.errors import choose
from mlmap.families.family import Family
from mlmap.families.registry import CATEGORICAL, by_name, is_built_in
from mlmap.families.supports import SUPPORTS
from mlmap.inference.problem import Options
from mlmap.objective.program import Traced
from mlmap.regression.observation import Observation
from mlmap.regression.recipes import Recipe
from mlmap.regression.response import limit_keys


@dataclass(frozen=True)
class Keywords:
    """The keywords that `regress`, `fit_curve` and `path` share. See `mlmap.regress`."""

    family: Any = "gaussian"
    link: str | None = None
    prior: Any = None
    fixed: Any = None
    formulas: Any = None
    weights: Any = None
    var_weights: Any = None
    offset: Any = None
    exposure: Any = None
    trials: Any = None
    event: Any = None
    censor: Any = None
    truncate: Any = None
    missing: str = "drop"

    def __post_init__(self) -> None:
        choose("missing", self.missing, ("drop", "raise"))
        for name in ("fixed", "formulas"):
            value = {} if getattr(self, name) is None else getattr(self, name)
            if not isinstance(value, Mapping):
                raise TypeError(
                    f"{name} must be a dict by parameter name, not {type(value).__name__}."
                )
            object.__setattr__(self, name, dict(value))
        for name in ("censor", "truncate"):
            pair = getattr(self, name)
            if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise ValueError(f"{name} must be a pair (low, high), with None for no limit.")
        if not isinstance(self.family, str | Family):
            raise TypeError(
                f"family must be a name or an mlmap.Family, not {type(self.family).__name__}."
            )

    def extras(self) -> dict[str, Any]:
        """Return the keywords that give one value a row."""
        names = ("weights", "var_weights", "offset", "exposure", "trials", "event")
        extras = {name: getattr(self, name) for name in names}
        for name in ("censor", "truncate"):
            extras |= dict(zip(limit_keys(name), getattr(self, name) or ()))
        return {key: value for key, value in extras.items() if value is not None}


def split_keywords(caller: str, keywords: dict[str, Any]) -> tuple[Keywords, Options]:
    """Return the model's keywords and the solver's, or raise for one that is neither."""
    groups = [
        {f.name: keywords[f.name] for f in fields(kind) if f.name in keywords}
        for kind in (Keywords, Options)
    ]
    for name in keywords.keys() - groups[0].keys() - groups[1].keys():
        hint = ' For error bars, pass fixed={"sigma": bars}.' * (name == "sigma")
        raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}.{hint}")
    return Keywords(**groups[0]), Options(**groups[1])


def family_of(family: str | Family, link: str | None, n_levels: int) -> Family:
    """Return the family that a name stands for, or a fresh twin of a user's own.

    The twin is traced anew, in case the user's closure has changed since an earlier fit.
    """
    if isinstance(family, Family):
        return family if is_built_in(family) else replace(family)
    return (
        CATEGORICAL[family](n_levels, link or "logit") if family in CATEGORICAL else by_name(family)
    )


@dataclass
class Specification:
    """A regression without its rows."""

    observation: Observation
    recipes: dict[str, Recipe]
    title: str
    link: str  # as the user knows it
    response: str
    levels: list[Any] | None
    # For each per-row keyword given: its column's name, its one value, or None for an array.
    sources: dict[str, Any]
    supports: list[str]  # those that the training responses allow
    reach: int  # how many terms a sum over counts needs
    places: dict[str, int] = field(default_factory=dict)  # of each parameter, in the flat values
    n_curve: int = 0  # how many of the flat values belong to a user's mean function

    @property
    def by_name(self) -> bool:
        """Whether new data is matched by column name, rather than being a matrix."""
        return self.recipes[self.family.first].width is None

    @property
    def family(self) -> Family:
        return self.observation.family

    @property
    def variables(self) -> list[str]:
        """The columns that any predictor reads."""
        return list(dict.fromkeys(v for recipe in self.recipes.values() for v in recipe.variables))

    @cached_property
    def support(self) -> str | None:
        """The family's support. If none was stated, the one on which its density adds up to 1."""
        if self.family.support:
            return self.family.support
        links = tuple(self.family.links)
        probe = replace(
            self.observation, predicted=links, known=(), link=self.family.links[links[0]]
        )
        probe = probe.for_prediction(*["trials"] * self.family.needs_trials)
        lines = [np.full(1, 0.3)] * sum(map(probe.size, links))
        for name in self.supports:
            kernel = replace(probe, support=name, terms=2 if name == "binary" else 100).kernel(
                Observation.moments
            )
            if (
                abs(
                    kernel(0, [*lines, *[np.full(1, 3.0)] * kernel.n_columns], np.zeros(0), 1)[0, 0]
                    - 1
                )
                < 1e-6
            ):
                return name
        return None

    def check_unchanged(self) -> None:
        """Raise if a user's family no longer traces as it did when it was fitted."""
        if not is_built_in(self.family):
            twins = (self.observation, replace(self.observation, family=replace(self.family)))
            then, now = (twin.kernel(Observation.log_density) for twin in twins)
            if not Traced(now.graph, now.constants).equals(Traced(then.graph, then.constants)):
                raise ValueError(
                    "The family has changed since this fit, through its closure. Fit again."
                )

    @property
    def discrete(self) -> bool:
        return SUPPORTS[self.known_support("This")].discrete

    def known_support(self, purpose: str) -> str:
        if self.support is None:
            raise ValueError(
                f"{purpose} needs to sum or integrate the family's density, which does not add up "
                "to 1 on any usual support. Include its constants, and pass support= to "
                "mlmap.Family (for predictions, mean= is enough)."
            )
        return self.support

    def as_data(self) -> dict[str, Any]:
        data = {f.name: getattr(self, f.name) for f in fields(self)}
        observation = {f.name: getattr(self.observation, f.name) for f in fields(self.observation)}
        name = self.family.name if is_built_in(self.family) else None
        return data | {
            "observation": observation | {"family": name},
            "parameters": dict(self.family.links),
            "recipes": {name: recipe.as_data() for name, recipe in self.recipes.items()},
        }

    @classmethod
    def from_data(cls, data: dict[str, Any], family: Family | None) -> Specification | None:
        """Undo `as_data`. Returns None if the family is a user's own and is not passed again."""
        data, observation = dict(data), dict(data["observation"])
        parameters, given = data.pop("parameters"), observation["family"] or family
        if given is None:
            return None
        observation["family"] = family_of(given, data["link"], len(data["levels"] or ()))
        recipes = {name: Recipe(**recipe) for name, recipe in data["recipes"].items()}
        data |= {"observation": Observation(**observation), "recipes": recipes}
        spec = cls(**data)
        return spec if list(spec.family.links.items()) == list(parameters.items()) else None
