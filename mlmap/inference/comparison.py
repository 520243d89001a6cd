"""Compare fits of the same rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from mlmap.inference.result import Fit
from mlmap.inference.verdict import FAILURES


class LikelihoodRatio(NamedTuple):
    """The result of `lr_test`."""

    statistic: float
    df: int
    p_value: float


def lr_test(small: Fit, big: Fit) -> LikelihoodRatio:
    """Test a model against a larger one that contains it, by the likelihood ratio.

    If the smaller model lies on the edge of the larger, as a variance of zero does, the
    p-value errs on the large side.

    Parameters
    ----------
    small, big : Fit
        Maximum-likelihood fits of the same rows.

    Returns
    -------
    statistic, df, p_value

    Examples
    --------
    >>> import mlmap
    >>> data = {"x": [0, 1, 2, 3, 4, 5], "c": [1, 0, 2, 4, 3, 7]}
    >>> fits = [mlmap.regress(f, data, family="poisson") for f in ("c ~ 1", "c ~ x")]
    >>> test = mlmap.lr_test(*fits)
    >>> test.df, round(test.p_value, 4)
    (1, 0.0027)
    """
    _require_comparable([small, big])
    if small._record.has_prior or big._record.has_prior:
        raise ValueError("lr_test needs fits without priors. Compare their log_evidence instead.")
    df, statistic = big.n_params - small.n_params, 2 * (big.log_likelihood - small.log_likelihood)
    if df < 1:
        raise ValueError(
            f"small has {small.n_params} free parameters and big has {big.n_params}. "
            "Pass the smaller model first; for models that are not nested, use compare."
        )
    if statistic < -1e-6 - 1e-10 * abs(big.log_likelihood):
        raise ValueError(
            "big fits worse than small, so it does not contain it or is at a local maximum."
        )
    statistic = max(statistic, 0.0)
    return LikelihoodRatio(statistic, df, float(special.chdtrc(df, statistic)))


def compare(*fits: Fit, **named: Fit) -> pd.DataFrame:
    """Return the scores of several fits of the same rows, one fit a row, in the order given.

    Parameters
    ----------
    *fits, **named : Fit
        A fit passed by keyword is labelled with it, the others with their place.

    Returns
    -------
    pandas.DataFrame
        ``n_params log_likelihood aic bic delta_aic weight status``. The weight is Akaike's.

    Examples
    --------
    >>> import mlmap
    >>> data = {"x": [0, 1, 2, 3, 4, 5], "c": [1, 0, 2, 4, 3, 7]}
    >>> flat, slope = (mlmap.regress(f, data, family="poisson") for f in ("c ~ 1", "c ~ x"))
    >>> mlmap.compare(flat=flat, slope=slope)["delta_aic"].round(1).to_dict()
    {'flat': 7.0, 'slope': 0.0}
    """
    labelled: dict[Any, Fit] = {**dict(enumerate(fits)), **named}
    _require_comparable(list(labelled.values()))
    columns = ("n_params", "log_likelihood", "aic", "bic")
    frame = pd.DataFrame(
        {c: [getattr(f, c) for f in labelled.values()] for c in columns}, list(labelled)
    )
    frame["delta_aic"] = frame["aic"] - frame["aic"].min()
    odds = np.exp(-frame["delta_aic"] / 2)
    return frame.assign(weight=odds / odds.sum(), status=[fit.status for fit in labelled.values()])


def _require_comparable(fits: Sequence[Fit]) -> None:
    if not fits or not all(isinstance(fit, Fit) for fit in fits):
        raise TypeError("Expected fits, each as its own argument.")
    for fit in fits:
        if fit.status in FAILURES:
            raise ValueError(f"A fit with status {fit.status!r} has no maximum to compare.")
        a, b = fits[0]._record, fit._record
        counts_differ = a.nobs and b.nobs and not np.isclose(a.nobs, b.nobs, 1e-12)
        shared = set(a.rows["columns"]) & set(b.rows["columns"])
        unrelated = a.rows["columns"] and b.rows["columns"] and not shared
        if counts_differ or unrelated or a.rows["selection"] != b.rows["selection"]:
            raise ValueError(
                f"The fits are not on the same rows and response ({a.nobs} and {b.nobs} rows), so "
                "their likelihoods cannot be compared. If rows with missing values were dropped, "
                "drop them from the data first, for all the models."
            )
