"""Families for a response with several levels, which arrives as the codes 0, 1, 2, ..."""

from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mlmap.errors import choose
from mlmap.families.family import Family
from mlmap.families.links import LINKS
from mlmap.objective.special import log, log1mexp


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
def ordinal(n_levels: int, link: str) -> Family:
    """Return the family with ``P(y <= k) = inverse_link(cutpoints[k] - location)``."""
    latent = LINKS[choose("link", link, ["logit", "probit", "cloglog"])]

    def log_prob(y: Any, location: Any, cutpoints: Any) -> Any:
        # The end levels borrow a made-up outer cutpoint, which keeps unused branches finite.
        high = _pick(y, jnp.append(cutpoints, cutpoints[-1] + 1)) - location
        low = _pick(y, jnp.append(cutpoints[0] - 1, cutpoints)) - location
        below, above = latent.log(high), latent.log1m(low)
        # Subtract in whichever tail is nearer, where the probabilities keep their digits.
        left = high + low < 0
        outer = jnp.where(left, below, above)
        inner = jnp.where(left, latent.log(low), latent.log1m(high))
        between = outer + log1mexp(inner - outer)
        return jnp.where(y == 0, below, jnp.where(y == n_levels - 1, above, between))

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
    )
