"""Families for a response with several levels, which arrives as the codes 0, 1, 2, ..."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mlmap.errors import choose
from mlmap.families.family import Family
from mlmap.families.links import LINKS
from mlmap.objective.special import log, log1mexp
from mlmap.objective.stepped import end_of


def _shares(y: Any, n_levels: int) -> Any:
    counts = np.bincount(y.astype(int), minlength=n_levels) + 0.5
    return counts / counts.sum()


def _pick(y: Any, values: Any) -> Any:
    return jnp.sum(jnp.where(y == np.arange(len(values)), values, 0.0))


@cache
def multinomial(n_levels: int, link: str) -> Family:
    """Return the family with one predictor for each level's log-odds against the first."""
    choose("link", link, ["logit"])

    def log_prob(y: Any, log_odds: Any) -> Any:
        scores = jnp.concatenate([jnp.zeros(1), log_odds])
        scores = scores - lax.stop_gradient(scores.max())
        return _pick(y, scores) - log(jnp.exp(scores).sum())

    def start(y: Any) -> dict[str, Any]:
        shares = _shares(y, n_levels)
        return {"log_odds": np.log(shares[1:] / shares[0])}

    return Family(
        log_prob,
        {"log_odds": "identity"},
        name="multinomial",
        support="category",
        start=start,
        sizes={"log_odds": n_levels - 1},
    )


@cache
def _between(link: str) -> Callable[..., Any]:
    """Return the log-probability of a level, given the cutpoints around it and its `end_of`."""
    latent = LINKS[link]

    def log_prob(location: Any, lower: Any, upper: Any, end: Any) -> Any:
        # An end level has only one cutpoint, and takes no difference.
        high = jnp.where(end > 0, lower, upper) - location
        low = jnp.where(end < 0, upper, lower) - location
        # Subtract in whichever tail is nearer, where the probabilities keep their digits.
        left = jnp.where(end == 0, high + low < 0, end < 0)
        outer, inner = (
            jnp.where(left, latent.log(t), latent.log1m(t))
            for t in (jnp.where(left, high, low), jnp.where(left, low, high))
        )
        return outer + (end == 0) * log1mexp(jnp.where(end == 0, inner - outer, -1.0))

    return log_prob


@cache
def ordinal(n_levels: int, link: str) -> Family:
    """Return the family with ``P(y <= k) = inverse_link(cutpoints[k] - location)``."""
    latent = LINKS[choose("link", link, ["logit", "probit", "cloglog"])]

    def log_prob(y: Any, location: Any, cutpoints: Any) -> Any:
        end = end_of(y, n_levels - 1)
        return _between(link)(location, _pick(y - 1, cutpoints), _pick(y, cutpoints), end)

    return Family(
        log_prob,
        {"location": "identity", "cutpoints": "ordered"},
        name="ordinal",
        support="category",
        start=lambda y: {
            "location": 0.0,
            "cutpoints": latent.forward(_shares(y, n_levels).cumsum()[:-1]),
        },
        sizes={"cutpoints": n_levels - 1},
        _between=_between(link),
    )
