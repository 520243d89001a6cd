"""Average marginal effects: how the mean response moves with each variable, through every term."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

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

    names: list[str] = []
    results = []
    for name, variable, after, before, distance in _changes(spec, table):
        if len(names) >= _MAX_EFFECTS:
            raise ValueError(f"marginal_effects is limited to {_MAX_EFFECTS:,} effects.")
        names.append(name)
        results.append(
            average(variable, after, 1 / distance) - average(variable, before, 1 / distance)
        )
    if not names:
        raise ValueError(
            "marginal_effects needs a model with at least one variable in a formula or in X."
        )
    stacked = np.swapaxes(results, 0, 1).reshape(len(levels) * len(names), -1)
    return (
        [f"{level}|{name}" if categorical else name for _, level in levels for name in names],
        stacked[:, 0],
        stacked[:, 1:],
    )


def _changes(spec: Specification, table: Table) -> Iterator[tuple[str, str, Any, Any, Any]]:
    """Yield each effect's name, its variable, two columns to compare, and their distance."""
    bases: dict[str, Any] = {}  # of the variables that some term treats as levels
    for recipe in spec.recipes.values():
        for key, expression in recipe.expressions.items():
            if recipe.states[key]["levels"] is not None:
                bases |= dict.fromkeys(expression.variables)
    for variable in spec.variables:
        column = table.columns[variable]
        if variable == MATRIX and column.ndim == 2:
            yield from _matrix_changes(column)
        elif isinstance(column, pd.Categorical) or column.dtype == bool or variable in bases:
            codes, levels = pd.factorize(column, sort=True)
            base, *others = (
                column[np.full(len(column), np.argmax(codes == k))] for k in range(len(levels))
            )
            for level, other in zip(levels[1:], others):
                yield (
                    variable if column.dtype == bool else f"{variable}[T.{label(level)}]",
                    variable,
                    other,
                    base,
                    1.0,
                )
        else:
            step = _step(column := np.asarray(column, float))
            # Kept within the data's range, outside which a spline is not defined.
            after, before = (
                np.clip(column + side * step, column.min(), column.max()) for side in (1, -1)
            )
            yield (
                variable,
                variable,
                after,
                before,
                np.where(after > before, after - before, np.nan),
            )


def _step(column: Array) -> Array:
    return np.maximum(
        1e-6 * np.where(column == 0, column.std(), np.minimum(abs(column), column.std())),
        1e3 * np.spacing(abs(column)),
    )


def _matrix_changes(matrix: Any) -> Iterator[tuple[str, str, Any, Any, Any]]:
    if matrix.shape[1] > _MAX_EFFECTS or sparse.issparse(matrix):
        raise ValueError(f"marginal_effects needs a dense X of at most {_MAX_EFFECTS:,} columns.")
    after, before = np.array(matrix, float), np.array(matrix, float)
    for j, column in enumerate(np.asarray(matrix, float).T):
        after[:, j], before[:, j] = column + _step(column), column - _step(column)
        yield f"x{j}", MATRIX, after, before, after[:, j] - before[:, j]
        after[:, j] = before[:, j] = column
