"""The built-in families by name."""

from functools import cache
from typing import Any

from mlmap.errors import choose
from mlmap.families import categorical, continuous, counts
from mlmap.families.family import Family
from mlmap.families.inflation import inflate
from mlmap.families.supports import SUPPORTS
from mlmap.families.tweedie import tweedie

_PLAIN = {
    family.name: family
    for family in (
        continuous.gaussian,
        continuous.student_t,
        continuous.laplace,
        counts.bernoulli,
        counts.binomial,
        counts.poisson,
        counts.negative_binomial,
        continuous.gamma,
        continuous.inverse_gaussian,
        tweedie,
        continuous.beta,
        continuous.lognormal,
        continuous.weibull,
    )
}
# These depend on the number of levels and on the link, so they are made once the response is read.
CATEGORICAL = {"multinomial": categorical.multinomial, "ordinal": categorical.ordinal}
_PREFIX = "zero_inflated_"


@cache
def by_name(name: str) -> Family:
    """Return a built-in family other than a categorical one."""
    if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in _PLAIN:
        return _inflated(_PLAIN[name.removeprefix(_PREFIX)])
    usual = [*_PLAIN, f"{_PREFIX}poisson", f"{_PREFIX}negative_binomial", *CATEGORICAL]
    return _PLAIN[choose("family", name, usual)]


def is_built_in(family: Family) -> bool:
    """Whether `family` is known by its name alone."""
    return family.support == "category" or _PLAIN.get(family.name.removeprefix(_PREFIX)) is (
        family._base or family
    )


def zero_inflated(family: Any) -> Family:
    """Return a family with extra zeros, whose chance is a further parameter, ``zero``.

    Parameters
    ----------
    family : str or Family
        A family of counts, or of positive amounts. A `Family` with no ``support`` is taken to be
        one of counts.

    Examples
    --------
    >>> import mlmap
    >>> spend = {"y": [0.0, 0.0, 1.0, 2.0, 6.0]}
    >>> fit = mlmap.regress("y ~ 1", spend, family=mlmap.zero_inflated("gamma"))
    >>> round(float(fit.params["zero"]), 6)
    0.4
    """
    if isinstance(family, Family):
        return _inflated(family)
    return by_name(_PREFIX + choose("family", family, _PLAIN))


def _inflated(base: Family) -> Family:
    if base.support not in (None, "count", "positive", "unit") or "zero" in base.links:
        raise ValueError(
            f"Zero inflation needs counts or positive amounts, and {base.name} has neither."
        )
    return inflate(base, SUPPORTS[base.support or "count"].discrete)
