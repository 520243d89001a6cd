"""A family: a log-density and the links of its parameters."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any

from mlmap.errors import choose, listing
from mlmap.families.links import LINKS
from mlmap.families.supports import SUPPORTS


@dataclass(frozen=True, eq=False)
class Family:
    """A distribution for the response. JAX supplies every derivative.

    Only `log_prob` and `links` are needed. Whatever else is left out is worked out from the
    density by summing or integrating it, which is slower and needs its constants.

    Each function here takes the parameters that it needs, by name. In place of a parameter
    ``p`` it may ask for ``log_p`` or ``log1m_p``, the logs of p and of 1 - p, which come straight
    from the link and keep their digits in the tails. A function that asks for ``trials`` gets
    the ``trials=`` column.

    Parameters
    ----------
    log_prob : callable
        ``log_prob(y, ...)``, the log-density of one response, written with ``jax.numpy``.
    links : dict
        Each parameter's link: ``identity``, ``log``, ``logit``, ``probit``, ``cloglog`` or
        ``inverse``. The formula predicts the first parameter.
    name : str, optional
        What summaries call it.
    support : {"real", "positive", "nonnegative", "zero_or_positive", "unit", "count", "binary"}
        The responses allowed. Others raise an error that names the row. ``"zero_or_positive"``
        has a probability at zero and a density above it.
    start : callable, optional
        ``start(y)``, a dict of starting values for some of the parameters.
    mean : callable, optional
        The mean of the response, for ``predict``.
    log_cdf, log_sf : callable, optional
        ``log P(Y <= y)`` and ``log P(Y > y)``, for censoring and truncation.
    distribution : callable, optional
        ``distribution(stats, ...)`` returns the frozen distribution from `scipy.stats`, for
        simulation, quantile residuals, prediction intervals and expected information.
    precision : callable, optional
        ``precision(weight, ...)`` returns the parameters that change, as a dict, when a row's
        variance is divided by ``weight``. It enables ``var_weights=``.
    sizes : dict, optional
        The length of each parameter that is a vector. Its link may also be ``ordered``.
    linear_score : bool, default False
        Whether the slope in the first parameter is linear in y, as in any exponential family.
        It enables `mlmap.priors.Jeffreys`.

    Examples
    --------
    >>> import jax.numpy as jnp, mlmap
    >>> def log_prob(y, rate):
    ...     return jnp.log(rate) - rate * y
    >>> exponential = mlmap.Family(log_prob, links={"rate": "log"})
    >>> fit = mlmap.regress("wait ~ 1", {"wait": [0.5, 1.0, 1.5, 5.0]}, family=exponential)
    >>> fit.predict().round(6)
    array([2., 2., 2., 2.])
    """

    log_prob: Callable[..., Any]
    links: Mapping[str, str]
    _: KW_ONLY
    name: str = "custom"
    support: str | None = None
    start: Callable[..., Mapping[str, Any]] | None = None
    mean: Callable[..., Any] | None = None
    log_cdf: Callable[..., Any] | None = None
    log_sf: Callable[..., Any] | None = None
    distribution: Callable[..., Any] | None = None
    precision: Callable[..., Mapping[str, Any]] | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)
    linear_score: bool = False
    _base: Family | None = None  # the family that this one wraps, and hands all ``_values`` to
    _shortcut: Callable[..., Any] | None = None  # a quicker `log_prob`, NaN where it does not hold
    _between: Callable[..., Any] | None = None  # `log_prob` of the two ordered values around y

    def __post_init__(self) -> None:
        if not callable(self.log_prob):
            raise TypeError("log_prob must be a function of y and the parameters.")
        if not isinstance(self.links, Mapping) or not self.links:
            raise TypeError('links must give each parameter its link, e.g. {"rate": "log"}.')
        object.__setattr__(self, "links", dict(self.links))
        for name, link in self.links.items():
            choose(f"links[{name!r}]", link, [*LINKS, "ordered"] if name in self.sizes else LINKS)
        if self.support is not None:
            choose("support", self.support, SUPPORTS)
        known = {form + name for name in self.links for form in ("", "log_", "log1m_")}
        asked = None if self._base else _arguments(self.log_prob, 1)
        unknown = [
            name
            for name, needed in (asked or {}).items()
            if needed and name not in known | {"trials"}
        ]
        unused = [
            n
            for n in self.links
            if asked is not None and not {n, f"log_{n}", f"log1m_{n}"} & set(asked)
        ]
        if unknown or unused or "coef" in self.links:
            raise ValueError(
                f"log_prob takes {listing(asked or [])} after y, but links names "
                f"{listing(self.links)}. They must be the same parameters, and none may be called "
                "coef."
            )

    @property
    def first(self) -> str:
        """The parameter that the formula predicts."""
        return next(iter(self.links))

    @property
    def needs_trials(self) -> bool:
        return "trials" in (_arguments((self._base or self).log_prob, 1) or ())

    def call(self, function: Any, values: Mapping[str, Any], *leading: Any) -> Any:
        """Call one of the family's functions with those of `values` that it asks for."""
        asked = _arguments(function, len(leading))
        names, values = self.links if asked is None else asked, {**values, "_values": values}
        return function(*leading, **{name: values[name] for name in names if name in values})

    def __repr__(self) -> str:
        return (
            f"<mlmap.Family {self.name}: {', '.join(f'{k} ({v})' for k, v in self.links.items())}>"
        )


@lru_cache(maxsize=512)
def _arguments(function: Callable[..., Any], skip: int) -> dict[str, bool] | None:
    """Return the named arguments after the first `skip`, and whether each is needed."""
    parameters = list(inspect.signature(function).parameters.values())
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    return {p.name: p.default is p.empty for p in parameters[skip:]}
