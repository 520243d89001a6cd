"""Average marginal effects: how the mean response moves with each variable, through every term."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from mlmap.objective.base import Array
from mlmap.regression.factors import label
from mlmap.regression.fitted import Fitted
from mlmap.regression.sources import MATRIX
from mlmap.regression.specification import Specification
from mlmap.regression.table import Table

_MAX_EFFECTS = 2000


def effects(
    spec: Specification, table: Table, weights: Array | None, evaluate: Callable[[Table], Fitted]
) -> tuple[list[str], Array, Array]:
    """Return the names of the effects, their values, and their gradients in the natural values."""
    shares = np.full(table.n_rows, 1 / table.n_rows) if weights is None else weights / weights.sum()
    categorical = spec.family.support == "category"
    levels = list(enumerate(spec.levels or ())) if categorical else [(0, None)]

    def average(variable: str, column: Any, factor: Any) -> Array:
        changed = copy.copy(table)
        changed.columns = table.columns | {variable: column}
        fitted, rows = evaluate(changed), []
        for which, _ in levels:
            lines = fitted.mean(1, which) * shares * factor
            rows.append(np.append(lines[0].sum(), fitted.gradient(lines[1:])))
        return np.array(rows)

    fitted, bent = evaluate(table), _bent(spec, table)
    straight = _straight(fitted, bent)
    found: dict[str, Array] = {}
    if straight:
        by_level = [_by_derivative(fitted, shares, which, straight) for which, _ in levels]
        found = dict(zip(straight, np.swapaxes(by_level, 0, 1)))
    names: list[str] = []
    for variable in spec.variables:
        if variable == MATRIX and not spec.by_name:
            names += [f"x{j}" for j in range(table.columns[MATRIX].shape[1])]
            continue
        if variable not in bent:
            names.append(variable)
            continue
        before, distance, changes = _changes(spec, table, variable)
        base = average(variable, before, 1 / distance)
        for name, after in changes:
            _require_few(len(names) + 1)
            names.append(name)
            found[name] = found.get(name, 0.0) + average(variable, after, 1 / distance) - base
    names = list(dict.fromkeys(names))
    if not names:
        raise ValueError(
            "marginal_effects needs a model with at least one variable in a formula or in X."
        )
    stacked = np.swapaxes([found[name] for name in names], 0, 1).reshape(
        len(levels) * len(names), -1
    )
    return (
        [f"{level}|{name}" if categorical else name for _, level in levels for name in names],
        stacked[:, 0],
        stacked[:, 1:],
    )


def _require_few(count: int) -> None:
    if count > _MAX_EFFECTS:
        raise ValueError(f"marginal_effects is limited to {_MAX_EFFECTS:,} effects.")


def _bent(spec: Specification, table: Table) -> set[str]:
    """Return the variables that some term transforms, crosses or treats as levels."""
    return {
        variable
        for recipe in spec.recipes.values()
        for term in recipe.terms
        for key in term
        for variable in recipe.expressions[key].variables
        if len(term) > 1 or key[1] or _has_levels(spec, table, variable)
    }


def _straight(fitted: Fitted, bent: set[str]) -> dict[str, list[tuple[int, int]]]:
    """Return the variables that only multiply coefficients, with each one's slots and places."""
    spec, slot = fitted.spec, 0
    straight: dict[str, list[tuple[int, int]]] = {}
    for name, built in fitted.built.items():
        recipe, count = spec.recipes[name], len(built.names)
        columns = {
            v: built.terms[v][0]
            for e in recipe.expressions.values()
            for v in e.variables
            if v not in bent
        }
        columns |= {f"x{j}": count - (recipe.width or 0) + j for j in range(recipe.width or 0)}
        for k in range(spec.observation.size(name)):
            for variable, column in columns.items():
                straight.setdefault(variable, []).append(
                    (slot, spec.places[name] + k * count + column)
                )
            slot += 1
    _require_few(len(straight))
    return straight


def _by_derivative(fitted: Fitted, shares: Array, level: int, straight: dict[str, Any]) -> Array:
    """Return the effect of each `straight` variable, followed by its gradient."""
    density, lines = fitted.linear.density, fitted.mean(2, level) * shares
    bends = dict(zip(density.pairs, lines[1 + density.n_slots :]))
    slopes = []  # of the mean in each predictor, each followed by its own gradient
    for i in range(density.n_predictors):
        row = [bends[max(i, j), min(i, j)] for j in range(density.n_slots)]
        slopes.append(np.append(lines[1 + i].sum(), fitted.gradient(np.array(row))))
    results = np.zeros((len(straight), len(slopes[0])))
    for result, uses in zip(results, straight.values()):
        for slot, place in uses:
            result += fitted.values[place] * slopes[slot]
            result[1 + place] += slopes[slot][0]
    return results


def _has_levels(spec: Specification, table: Table, variable: str) -> bool:
    """Whether the variable holds levels, or some term treats it as if it did."""
    column = table.columns[variable]
    return (isinstance(column, pd.Categorical) or column.dtype == bool) or any(
        recipe.states[key]["levels"] is not None and variable in expression.variables
        for recipe in spec.recipes.values()
        for key, expression in recipe.expressions.items()
    )


def _changes(
    spec: Specification, table: Table, variable: str
) -> tuple[Any, Any, Iterable[tuple[str, Any]]]:
    """Return a column to compare with, its distance, and each effect's name and column."""
    column = table.columns[variable]
    if not _has_levels(spec, table, variable):
        step = _step(column := np.asarray(column, float))
        # Kept within the data's range, outside which a spline is not defined.
        after, before = (
            np.clip(column + side * step, column.min(), column.max()) for side in (1, -1)
        )
        return before, np.where(after > before, after - before, np.nan), [(variable, after)]
    codes, levels = pd.factorize(column, sort=True)
    columns = (column[np.full(len(column), np.argmax(codes == k))] for k in range(len(levels)))
    names = [
        variable if column.dtype == bool else f"{variable}[T.{label(level)}]"
        for level in levels[1:]
    ]
    return next(columns), 1.0, zip(names, columns)


def _step(column: Array) -> Array:
    return np.maximum(
        1e-6 * np.where(column == 0, column.std(), np.minimum(abs(column), column.std())),
        1e3 * np.spacing(abs(column)),
    )
