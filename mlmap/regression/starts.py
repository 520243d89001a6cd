"""Starting values for a regression, from its family and its response."""

from typing import Any

import numpy as np

from mlmap.families.continuous import spread_of
from mlmap.families.links import LINKS
from mlmap.families.registry import is_built_in
from mlmap.objective.base import Array
from mlmap.objective.design import Design
from mlmap.objective.roots import damped_solver
from mlmap.regression.observation import Observation
from mlmap.regression.sample import Sample
from mlmap.solvers.strategy import WIDE

_GUESS_ROWS, _FITTED_ROWS = 512, 2000
_ONTO_THE_LINE = (("positive", "log"), ("unit", "logit"))


def constants(sample: Sample, y: Array, first: Array | None = None) -> dict[str, Any]:
    """Return a value for each parameter that suits the response `y` taken as a whole.

    `first` is the first predictor of each row, where a user's mean function has set it.
    """
    observation = sample.spec.observation
    family = observation.family
    given = family.call(family.start, sample.columns, y) if family.start else {}
    values = {name: given[name] for name in family.links if name in given}
    open_names = [
        name for name in family.links if name not in given and name not in observation.known
    ]
    return _searched(sample, values, open_names, y, first) if open_names else values


def _searched(
    sample: Sample, values: dict[str, Any], names: list[str], y: Array, first: Array | None
) -> dict[str, Any]:
    """Try for each parameter the few sizes that the response suggests, and keep the likeliest."""
    observation = sample.spec.observation
    mean, spread = float(y.mean()), spread_of(y) or 1.0
    sizes = [
        spread,
        mean,
        1.0,
        0.5,
        0.0,
        1.5,
        1 / spread,
        1 / (mean or 1.0),
        spread**2,
        float(y.min()) - spread,
    ]
    options = {}
    for name in names:
        link = observation.link_of(name)
        if link == "ordered":
            options[name] = [np.linspace(-1, 1, observation.size(name))]
            continue
        low, high = LINKS[link].bounds
        usable = [
            v
            for v in ([mean] * (link == "identity") + sizes)
            if low < v < high and (v or link != "inverse")
        ]
        options[name] = [np.full(observation.size(name), v) for v in usable]
    rows = slice(0, None, len(y) // _GUESS_ROWS + 1)
    columns, kernel = (
        [c[rows] for c in sample.columns.values()],
        observation.kernel(Observation.log_density),
    )

    def score(trial: dict[str, Any]) -> float:
        lines = [
            line
            for name in observation.predicted
            for line in on_link(observation, name, trial[name])[:, None]
        ]
        lines[0] = lines[0] if first is None else first[rows]
        shared = [
            np.ravel(observation.constraint(name).free(np.asarray(trial[name])))
            for name in observation.shared
        ]
        total = kernel(2, lines + columns, np.concatenate([[], *shared]), len(columns[0]))[0].sum()
        return float(total) if np.isfinite(total) else -np.inf

    best = values | {name: choices[0] for name, choices in options.items()}
    with np.errstate(all="ignore"):
        for name in names * min(len(names), 2):
            best = max((best | {name: choice} for choice in options[name]), key=score)
    return best


def on_link(observation: Observation, name: str, value: Any) -> Array:
    """Return a parameter's value on its link's scale, or 0 where the link cannot take it."""
    with np.errstate(all="ignore"):
        line = LINKS[observation.link_of(name)].forward(np.ravel(value).astype(float))
    return np.full(max(observation.size(name), len(line)), np.where(np.isfinite(line), line, 0.0))


def follows_link(observation: Observation, n_rows: int) -> bool:
    """Whether least squares on the link's scale makes a good start for the first predictor."""
    family = observation.family
    if (observation.support, observation.link) == ("real", "identity"):
        return family.first not in family.sizes
    scales = observation.mean_is_first or is_built_in(family)  # a user's may be a rate
    # On a row that it had not seen, the fit could overflow an exponential.
    sees_all = n_rows < 2 * _FITTED_ROWS
    return scales and sees_all and (observation.support, observation.link) in _ONTO_THE_LINE


def is_exact(sigma: Any, y: Array) -> Any:
    """Whether residuals of this size are little more than the rounding of the response."""
    return sigma <= 1e-9 * abs(y[..., :2000]).max(-1)


def is_small(design: Design) -> bool:
    """Whether `least_squares` is quick, as the rows or the columns are few."""
    few_rows = design.n_rows <= WIDE and design.width <= 2 * design.dense_width
    return design.width > 0 and (design.width <= WIDE or few_rows)


def least_squares(design: Design, target: Array) -> tuple[Array, Array]:
    """Return the coefficients that come nearest `target` on a spread of rows, and the residuals."""
    rows = slice(0, None, max(design.n_rows // max(_FITTED_ROWS, 20 * design.width), 1))
    matrix, target = design.take(rows).toarray(), target[rows]
    wide, coefficients = len(matrix) < design.width, np.zeros(design.width)
    solve = damped_solver(matrix @ matrix.T if wide else matrix.T @ matrix)
    for _ in range(2):  # the second round undoes the ridge and the rounding of the first
        residuals = target - matrix @ coefficients
        coefficients += solve(residuals) @ matrix if wide else solve(residuals @ matrix)
    return coefficients, target - matrix @ coefficients
