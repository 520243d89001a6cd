"""Links from a linear predictor to a parameter, with the logs that densities need in the tails."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from scipy import special

from mlmap.objective.special import log, log1mexp, log1p, log_ndtrs, log_sigmoids, sigmoid


class Link(NamedTuple):
    """A link and its inverse. The last three take the predictor, and JAX can trace them."""

    forward: Callable[[Any], Any]  # parameter to predictor, in NumPy
    backward: Callable[[Any], Any]  # and back
    bounds: tuple[float, float]
    value: Callable[[Any], Any]
    log: Callable[[Any], Any]
    log1m: Callable[[Any], Any]  # the log of one minus the parameter


def _same(value: Any) -> Any:
    return value


def _log_extreme(predictor: Any) -> Any:
    # Far to the left the probability underflows while its log is simply the predictor.
    far = predictor < -36
    return jnp.where(far, predictor, log1mexp(-jnp.exp(jnp.clip(predictor, -37.0, 30.0))))


_LINE, _UNIT = (-np.inf, np.inf), (0.0, 1.0)


def _of_tails(forward: Any, backward: Any, value: Any, logs: Any) -> Link:
    """Return the link of a probability whose two `logs` share their work."""
    return Link(forward, backward, _UNIT, value, lambda t: logs(t)[0], lambda t: logs(t)[1])


LINKS = {
    "identity": Link(_same, _same, _LINE, _same, log, lambda t: log1p(-t)),
    "log": Link(np.log, np.exp, (0.0, np.inf), jnp.exp, _same, log1mexp),
    "logit": _of_tails(special.logit, special.expit, sigmoid, log_sigmoids),
    "probit": _of_tails(special.ndtri, special.ndtr, ndtr, log_ndtrs),
    "cloglog": Link(
        lambda p: np.log(-np.log1p(-p)),
        lambda t: -np.expm1(-np.exp(t)),
        _UNIT,
        lambda t: -jnp.expm1(-jnp.exp(t)),
        _log_extreme,
        lambda t: -jnp.exp(t),
    ),
    "inverse": Link(
        np.reciprocal,
        np.reciprocal,
        _LINE,
        lambda t: 1 / t,
        lambda t: -log(t),
        lambda t: log1p(-1 / t),
    ),
    # Tweedie's power, which lies between 1 and 2.
    "logit_above_one": Link(
        lambda p: special.logit(p - 1),
        lambda t: 1 + special.expit(t),
        (1.0, 2.0),
        lambda t: 1 + sigmoid(t),
        lambda t: log1p(sigmoid(t)),
        lambda t: t * np.nan,
    ),
}
USUAL = ("identity", "log", "logit", "probit", "cloglog", "inverse")


def forms(name: str, link: Link, predictor: Any) -> dict[str, Any]:
    """Return a parameter under each name by which a family's functions may ask for it."""
    return {
        name: link.value(predictor),
        f"log_{name}": link.log(predictor),
        f"log1m_{name}": link.log1m(predictor),
    }
