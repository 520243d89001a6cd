"""Families for events and counts."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from mlmap.families.continuous import spread_of
from mlmap.families.family import Family
from mlmap.objective.special import log1p, log_gamma, log_gamma_ratio, times


def _rate(y: Any) -> float:
    return (float(y.sum()) or 0.5) / len(y)


def _share(y: Any, trials: Any = 1.0) -> dict[str, Any]:
    return {"mean": (y.sum() + 0.5) / (np.mean(trials) * len(y) + 1)}


bernoulli = Family(
    lambda y, log_mean, log1m_mean: times(y, log_mean) + times(1 - y, log1m_mean),
    {"mean": "logit"},
    name="bernoulli",
    support="binary",
    start=_share,
    mean=lambda mean: mean,
    distribution=lambda stats, mean: stats.bernoulli(mean),
    linear_score=True,
)


def _binomial(y: Any, log_mean: Any, log1m_mean: Any, trials: Any) -> Any:
    ways = log_gamma(trials + 1) - log_gamma(y + 1) - log_gamma(trials - y + 1)
    terms = ways + times(y, log_mean) + times(trials - y, log1m_mean)
    return jnp.where(y <= trials, terms, -jnp.inf)


binomial = Family(
    _binomial,
    {"mean": "logit"},
    name="binomial",
    support="count",
    start=_share,
    mean=lambda mean: mean,
    distribution=lambda stats, mean, trials: stats.binom(trials.astype(int), mean),
    linear_score=True,
)

poisson = Family(
    lambda y, mean, log_mean: times(y, log_mean) - mean - log_gamma(y + 1),
    {"mean": "log"},
    name="poisson",
    support="count",
    start=lambda y: {"mean": _rate(y)},
    mean=lambda mean: mean,
    distribution=lambda stats, mean: stats.poisson(mean),
    linear_score=True,
)


def _rate_and_theta(y: Any) -> dict[str, Any]:
    rate = _rate(y)
    return {"mean": rate, "theta": rate**2 / max(spread_of(y) ** 2 - rate, rate**2 / 10)}


def _negative_binomial(y: Any, mean: Any, log_mean: Any, theta: Any) -> Any:
    # Arranged so that each term has a limit as theta grows, and the sum tends to the Poisson's.
    spread = log_gamma_ratio(theta, y) - (theta + y) * log1p(mean / theta)
    return spread + times(y, log_mean) - log_gamma(y + 1)


def _negative_binomial_distribution(stats: Any, mean: Any, theta: Any) -> Any:
    theta = np.minimum(theta, 1e8 * np.maximum(mean, 1e-4))  # or the probability would round to 1
    return stats.nbinom(theta, theta / (theta + mean))


negative_binomial = Family(
    _negative_binomial,
    {"mean": "log", "theta": "log"},
    name="negative_binomial",
    support="count",
    start=_rate_and_theta,
    mean=lambda mean: mean,
    distribution=_negative_binomial_distribution,
    linear_score=True,
)
