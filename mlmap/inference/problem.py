"""Everything that the engine needs to know about one fit."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlmap.errors import choose, listing, whole
from mlmap.objective.base import Array, Likelihood, Objective, Sum
from mlmap.objective.devices import requested
from mlmap.objective.parameters import Layout
from mlmap.solvers.batched import MAX_SIZE
from mlmap.solvers.lasso import Lasso
from mlmap.solvers.stochastic import SGD, sgd

_LARGE = 5e6  # rows times parameters


@dataclass(frozen=True)
class Options:
    """The keywords that every way of fitting shares, checked."""

    solver: Any = None
    starts: int = 1
    seed: int = 0
    device: Any = None
    on_failure: str = "raise"
    progress: bool | None = None

    def __post_init__(self) -> None:
        if self.solver is not None and not isinstance(self.solver, SGD):
            object.__setattr__(self, "solver", sgd(self.solver))
        whole("starts", self.starts)
        whole("seed", self.seed, 0)
        requested(self.device)
        choose("on_failure", self.on_failure, ("raise", "return"))


class _Patient(Sum):
    """A sum whose Hessians the solvers do not spare."""

    costly_curvature = False


@dataclass(frozen=True)
class Problem:
    """A likelihood and its priors, over the free vector of a layout."""

    layout: Layout
    likelihood: Likelihood
    start: Array
    priors: list[Objective] = field(default_factory=list)
    lasso: Lasso | None = None
    nearly_convex: bool = False
    kinked: bool = False  # whether the optimum is known to lie on kinks
    warm: bool = False  # whether the start is nearer the optimum than a subsample's fit would be
    patient: bool = False  # whether every step is to have an exact Hessian, whatever that costs
    scale: Array | None = None  # the size of each coordinate's effect, for first-order solvers
    # Builds the problem again from the user's own objects, to see whether they have changed.
    rebuild: Callable[[], Problem] | None = None

    @property
    def objective(self) -> Objective:
        """The smooth part of the negative log-posterior."""
        whole = Sum(self.likelihood, *self.priors) if self.priors else self.likelihood
        if self.patient and whole.costly_curvature:
            return _Patient(self.likelihood, *self.priors)
        return whole

    @property
    def has_prior(self) -> bool:
        return bool(self.priors) or self.lasso is not None

    @property
    def can_batch(self) -> bool:
        """Whether the batched solver reaches what the default search would."""
        return self.lasso is None and not self.kinked and 0 < self.layout.size <= MAX_SIZE

    @property
    def has_few_rows(self) -> bool:
        """Whether the rows are known to be fewer than the parameters."""
        return self.likelihood.in_memory and self.likelihood.length < self.layout.size

    def is_large(self, size: int) -> bool:
        """Whether errors for `size` parameters cost enough to wait until they are asked for."""
        rows, costly = self.likelihood.n_rows or 0, self.likelihood.costly_curvature
        return self.likelihood.in_memory and size * rows * (1 if costly else 0.1) > _LARGE

    def log_prior(self, x: Array) -> float:
        sharp = self.lasso.value(x) if self.lasso else 0.0
        return -sharp - sum(prior.slope(x).value for prior in self.priors)

    def value(self, x: Array) -> float:
        """Return the negative log-posterior."""
        return self.likelihood.slope(x).value - self.log_prior(x)

    def reweighted(self, weights: Array, start: Array) -> Problem:
        return replace(self, likelihood=self.likelihood.reweighted(weights), start=start, warm=True)

    def explain_start(self) -> ValueError:
        """Return an error that says what is not finite at the start."""
        x, likelihood = self.start, self.likelihood
        advice = (
            "Start from values that make the data possible, and mark bounded parameters with "
            "mlmap.positive or mlmap.interval."
        )
        if not np.isfinite(likelihood.slope(x).value):
            values = likelihood.log_densities(x)
            counted = True if likelihood.weights is None else likelihood.weights > 0
            rows = np.flatnonzero(~np.isfinite(values) & counted)
            where = f" in row {listing(rows)} ({len(rows):,} of {len(values):,})" * (
                len(values) > 1
            )
            return ValueError(
                f"The log-likelihood is not finite at init{where}. "
                f"Check the data for missing (NaN) or impossible values. {advice}"
            )
        if not np.isfinite(self.log_prior(x)):
            return ValueError(f"The log-prior (log_prior) is not finite at init. {advice}")
        sources = [("log-likelihood", likelihood), *(("log-prior", p) for p in self.priors)]
        for source, term in sources:
            bad = ~np.isfinite(term.slope(x).gradient)
            if bad.any():
                names = listing(self.layout.names[i] for i in self.layout.owners[bad])
                return ValueError(
                    f"The gradient of the {source} is not finite at init, for {names}. "
                    "Start away from edges such as sqrt(0). If jnp.where hides a branch that is "
                    "NaN, mask that branch's input too: jnp.sqrt(jnp.where(s > 0, s, 1.0))."
                )
        return ValueError(f"The second derivatives are not finite at init. {advice}")
