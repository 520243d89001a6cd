"""What each verdict says: the cause, the parameters and a remedy."""

from collections.abc import Sequence

from mlmap.errors import listing

_MESSAGES = {
    "converged": "Converged.",
    "edge": (
        "Boundary: the likelihood keeps rising as {moves}, the edge of the range (as with a "
        "variance of zero, or a level with no events: quasi-separation). These have no standard "
        "error; the other estimates and errors stand. Use a profile interval, drop or merge the "
        "term, or add a prior."
    ),
    "exact": (
        "Boundary: the model fits every row exactly, so the likelihood rises without limit as "
        "{moves}. The other estimates stand. Check that the response is not among the predictors; "
        "if the noise level is known, hold it fixed."
    ),
    "wall": (
        "Boundary: at the maximum some rows' mean is at the end of its range (a probability of 0 "
        "or 1, or a rate of 0), which this link can pass. That limits {names}, so these have no "
        "standard error; the estimates stand. Use a profile interval, or the family's usual link."
    ),
    "ridge": (
        "Unidentified: the data determine only combinations of {names} (collinear columns, or more "
        "parameters than rows can pin down). Their values are one of many equally good, and have "
        "no standard error; the others stand. Remove or fix one of them, or add a prior."
    ),
    "flat": (
        "Unidentified: the likelihood has no curvature in {names} at its maximum, so these have no "
        "standard error. Use a profile interval, reparameterise, or add a prior."
    ),
    "separated": (
        "Unbounded: there is no maximum. The likelihood keeps rising as {moves}, as it does when "
        "the predictors separate the outcomes perfectly (complete separation). Add a prior, such "
        "as mlmap.priors.Normal or mlmap.priors.Jeffreys, or remove the predictor at fault."
    ),
    "spike": (
        "Unbounded: there is no maximum. The likelihood grows without limit in {names}, as it does "
        "when a mixture component collapses onto one point. Add a prior or a bound on these "
        "parameters, check the sign of the log-likelihood, or try starts=10 for a local maximum."
    ),
    "stalled": (
        "Not converged: no maximum was found, and the slope is still steep in {names}. Try another "
        "init or starts=10, mark bounded parameters with mlmap.positive or mlmap.interval, and "
        "check that the log-likelihood is smooth and has the right sign."
    ),
    "budget": (
        "Not converged: the epochs ended before the optimum was reached, so there are no standard "
        "errors. Raise epochs, or leave solver out for an exact fit."
    ),
    "diverged": (
        "Not converged: the optimiser diverged, and the objective is not finite at {names}. Lower "
        "the learning rate, or leave solver out."
    ),
}


def message(
    cause: str, names: Sequence[str], limits: Sequence[float | None], unidentified: Sequence[str]
) -> str:
    """Return the verdict in words. `limits` are where the named parameters are heading."""
    moves = [
        f"{name} runs "
        + ("to its limit" if limit is None else f"to {limit:g}".replace("inf", "infinity"))
        for name, limit in zip(names, limits)
        if name not in unidentified or len(unidentified) == len(names)
    ]
    text = _MESSAGES[cause].format(names=listing(names) or "the parameters", moves=listing(moves))
    if unidentified and cause in ("edge", "exact"):
        text += f" Also, the data determine only combinations of {listing(unidentified)}."
    return text
