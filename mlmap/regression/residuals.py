"""Residuals, and responses simulated from a fit."""

from typing import Any

import numpy as np
from scipy import special

from mlmap.errors import choose
from mlmap.families.links import LINKS
from mlmap.families.supports import SUPPORTS
from mlmap.objective.base import Array
from mlmap.randomness import generator
from mlmap.regression import response
from mlmap.regression.fitted import Fitted
from mlmap.regression.observation import Observation
from mlmap.regression.table import Table

KINDS = ("response", "pearson", "deviance", "quantile")


def residuals(fitted: Fitted, kind: str, seed: int) -> Array:
    """Return one residual for each training row."""
    spec, y = fitted.spec, fitted.columns["y"]
    choose("kind", kind, KINDS)
    if spec.family.name == "multinomial" or (
        spec.family.support == "category" and kind != "quantile"
    ):
        raise ValueError(
            f"{spec.family.name} has no {kind} residuals. Compare predict() with the responses."
        )
    if kind == "quantile":
        return _quantile(fitted, generator(seed))
    excess = y - fitted.mean()[0] * fitted.columns.get("trials", 1.0)
    if kind == "response":
        return excess
    if not spec.observation.is_plain:
        raise ValueError(
            f'{kind} residuals do not allow for censoring or truncation. Use kind="quantile".'
        )
    if kind == "pearson":
        return excess / np.sqrt(fitted.distribution().var())
    if not (spec.family.linear_score or spec.family.name in ("student_t", "laplace")):
        raise ValueError(f'{spec.family.name} has no deviance residuals. Use kind="quantile".')
    support, link = SUPPORTS[spec.known_support("A deviance")], LINKS[spec.link]
    top = 1 - 1e-16 if spec.family.needs_trials or support.high == 1 else np.inf
    best = np.clip(
        y / np.maximum(fitted.columns.get("trials", 1.0), 1.0), support.low + 1e-100, top
    )
    gain = fitted.evaluate(Observation.log_density, 0, y, link.forward(best) - fitted.lines[0])[0]
    return np.sign(excess) * np.sqrt(
        2 * np.maximum(gain - fitted.evaluate(Observation.log_density, 0, y)[0], 0.0)
    )


def _kept_range(distribution: Any, columns: Any) -> tuple[Any, Any]:
    """Return the cdf at the limits of truncation."""
    low = distribution.cdf(columns["low"]) if "low" in columns else 0.0
    return low, distribution.cdf(columns["high"]) if "high" in columns else 1.0


def _quantile(fitted: Fitted, random: np.random.Generator) -> Array:
    """Return Dunn and Smyth's residuals, which are standard normal if the model is right.

    Where a response stands for a range of probabilities, as a count or a censored one does, a
    point in that range is drawn at random.
    """
    support, y = SUPPORTS[fitted.spec.known_support("A quantile residual")], fitted.columns["y"]
    distribution, side = fitted.distribution(), fitted.columns.get("side", 0.0)
    upper = distribution.cdf(y)
    lower = (
        distribution.cdf(y - 1)
        if support.discrete
        else np.where(support.atom & (y == 0), 0.0, upper)
    )
    bottom, top = _kept_range(distribution, fitted.columns)
    lower, upper = np.where(side < 0, bottom, lower), np.where(side > 0, top, upper)
    chance = (lower + (upper - lower) * random.random(len(y)) - bottom) / (top - bottom)
    return special.ndtri(np.clip(chance, 1e-300, 1 - 1e-16))


def simulate(fitted: Fitted, table: Table, random: np.random.Generator) -> Array:
    """Return one response for each row, truncated and censored at the table's limits."""
    n = fitted.n_rows
    if fitted.spec.family.support == "category":
        chances = np.cumsum(
            [fitted.mean(0, k)[0] for k in range(len(fitted.spec.levels or ()) - 1)], 0
        )
        return (random.random(n) > chances).sum(0).astype(float)
    distribution, discrete = fitted.distribution(), fitted.spec.discrete
    limits = response.truncation_limits(table, discrete)
    if limits or not hasattr(distribution, "rvs"):
        bottom, top = _kept_range(distribution, limits)
        y = distribution.ppf(bottom + (top - bottom) * random.random(n))
    else:
        y = distribution.rvs(size=n, random_state=random).astype(float)
    low, high = response.limits(table, "censor")
    return np.clip(y, -np.inf if low is None else low, np.inf if high is None else high)
