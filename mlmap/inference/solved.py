"""A solved problem that still has its rows: the source of whatever is computed later."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cached_property
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mlmap.errors import Undefined, choose
from mlmap.inference import geometry, messages, wald, wide
from mlmap.inference.problem import Problem
from mlmap.inference.record import Errors, Record, inestimable, length
from mlmap.inference.sandwich import by_cluster, by_row, check_clusters
from mlmap.inference.verdict import Outcome
from mlmap.objective.arrows import product
from mlmap.objective.base import Array, Objective, placed, require_dense, unit_columns
from mlmap.objective.roots import square_root
from mlmap.objective.team import Team
from mlmap.objective.workers import serial_blas
from mlmap.solvers.local import filled
from mlmap.solvers.strategy import WIDE

KINDS = ("observed", "expected", "HC0", "HC1", "HC2", "HC3")
_FEW_FLAT = 100  # directions, each of which costs one search by conjugate gradients


class Rows(NamedTuple):
    """A fit's rows, in parts. A part has a ``likelihood``, and ``column(given, argument)``.

    That returns one value for each of its rows, from a column's name or from an array.
    """

    parts: Callable[[], Iterable[Any]]
    team: Team = Team()
    device: str = "cpu"
    notes: Callable[[], list[str]] = list


class Solved:
    """A problem and its outcome. Regression extends this with what only a family can know."""

    def __init__(self, problem: Problem, outcome: Outcome, rows: Rows | None = None) -> None:
        self.problem, self.outcome = problem, outcome
        self.rows = rows or Rows(lambda: [SimpleNamespace(likelihood=problem.likelihood)])
        self.layout, self.x, self.verdict = problem.layout, outcome.x, outcome.verdict
        self.values = self.layout.values(self.x)
        self.free = np.arange(self.layout.size) if outcome.free is None else outcome.free

    @serial_blas()  # as in the search, so that the rounding is the same
    def check_unchanged(self) -> None:
        """Raise if the objective is no longer the one that was fitted."""
        witness, stale = (
            self.outcome.witness,
            ValueError(
                "The data or the function has changed since this fit, so nothing more can be "
                "computed from its rows. Fit again, or fit a copy of data that you mean to change."
            ),
        )
        if not witness.finite:
            return
        try:
            problem = self.problem.rebuild() if self.problem.rebuild else self.problem
        except (TypeError, ValueError, KeyError) as error:
            raise stale from error
        point, scale = problem.objective.slope(witness.x), np.ones(len(self.x))
        scale[self.free] = filled(self.outcome.peak, self.x[self.free])
        drift = abs(point.gradient - witness.gradient)[self.free] / scale[self.free]
        same_slope = self.outcome.kinked or self.verdict.cause == "exact" or (drift < 1e-3).all()
        if not (np.isclose(point.value, witness.value, 1e-11, 1e-11) and same_slope):
            raise stale

    def embedded(self, directions: Array | None) -> Array:
        """Return directions over the active coordinates as directions over all."""
        if directions is None:
            return np.zeros((self.layout.size, 0))
        return placed(directions, self.free, self.layout.size)

    @cached_property
    def _curved(self) -> tuple[Array, Objective]:
        """The free coordinates whose curvature is more than rounding, and their objective."""
        verdict, objective = self.verdict, self.problem.objective
        # A ridge may pass through those that have run away, and is flat only with them.
        gone = [] if verdict.has_ridge and verdict.cause != "exact" else verdict.axes
        kept = np.delete(np.arange(len(self.free)), gone)
        is_part = len(kept) < self.layout.size
        return kept, objective.restricted(self.x, self.free[kept]) if is_part else objective

    @cached_property
    def _by_rank(self) -> tuple[Array, Array | None]:
        """The verdict's root and null directions, with what a matrix-free one left to be found."""
        verdict = self.verdict
        if verdict.root is not None or verdict.failed:
            return verdict.root, verdict.null
        require_dense(len(self.free))
        kept, active = self._curved
        found = geometry.by_rank(active, active.expand(self.x[self.free[kept]]), verdict.is_level)
        root, null = (placed(part, kept, len(self.free)) for part in found)
        return root, null if null.size and verdict.has_ridge else verdict.null

    @cached_property
    def observed(self) -> Array:
        """The root of the observed covariance, in free coordinates."""
        return self.embedded(None if self.verdict.failed else self._by_rank[0])

    @property
    def null(self) -> Array:
        """All the directions that the data say nothing about, in free coordinates."""
        return self.embedded(self._by_rank[1] if self.verdict.has_ridge else None)

    def complete(self, record: Record) -> None:
        """Put the default errors in the record, and what a matrix-free verdict only sketched."""
        record.errors, verdict = self.errors(), self.verdict
        if verdict.root is None and record.loose.size:
            # Such a verdict has one column for all that ran away, and last one for any ridge.
            rest = verdict.loose[:, : verdict.loose.shape[1] - record.null.shape[1]]
            each = unit_columns(len(rest), verdict.axes) * length(rest[verdict.axes])
            rest, null, root = (
                self.layout.push(self.x, directions)
                for directions in (self.embedded(np.hstack([each, rest])), self.null, self.observed)
            )
            record.loose, record.null = np.hstack([rest, null]), null
            record.n_params = self.n_identified
            record.unknown = self._unknown(self._at_fault(record.loose, root))

    @property
    def n_identified(self) -> int:
        return len(self.free) - self.null.shape[1]

    @cached_property
    def n_params(self) -> int:
        """The same as `n_identified`, but with no dense matrix if the ridge has few directions."""
        kept, active = self._curved
        if len(kept) > self.problem.likelihood.length:
            return self.n_identified
        flat = wide.flat_directions(
            active, self.x[self.free[kept]], np.arange(len(kept)), 1.0, self.verdict.is_level
        )
        with np.errstate(all="ignore"), serial_blas():
            count = sum(1 for _ in islice(flat, _FEW_FLAT + 1))
        return self.n_identified if count > _FEW_FLAT else len(self.free) - max(count, 1)

    def _at_fault(self, loose: Array, root: Array) -> Array:
        at_fault = inestimable(loose, root)
        at_fault[self.layout.owners[self.free[self.verdict.axes]]] = True
        return at_fault

    def _unknown(self, at_fault: Array) -> Array:
        """Return which values have no standard error."""
        unknown = (at_fault | self.verdict.failed) & ~self.layout.held
        if self.outcome.free is not None:
            unknown[np.delete(self.layout.owners, self.free)] = True  # an exact zero has none
        return unknown

    def inverted(self, information: Array, basis: Array) -> Array:
        """Return the covariance root for the likelihood's `information`, given along `basis`."""
        for prior in self.problem.priors:
            information = information + basis.T @ prior.curvature(self.x).times(basis)
        return product(basis, square_root(information, inverse=True))

    def information(self, kind: str | None) -> tuple[Array, str]:
        """Return the covariance root of this kind, or the model's natural one, and its name."""
        if kind == "expected":
            raise ValueError(
                'kind="expected" needs the distribution of the data, which a log-likelihood alone '
                'does not give. Use "observed", "HC0" or "HC1", or fit by regress or fit_curve.'
            )
        likelihood, basis = self.problem.likelihood, self.observed
        if self.verdict.cause == "exact" and self.problem.lasso and self.problem.has_few_rows:
            return basis * np.nan, "nowhere: the columns were selected to fit exactly"
        if not self.outcome.kinked:
            return basis, "the observed information"
        # At a kink the curvature is zero or infinite. The spread of the scores stands in for it.
        if likelihood.n_rows is None:
            return basis * np.nan, "nowhere: the optimum is on a kink, and there are no rows"
        if likelihood.smoothed([self.x]) is None:
            information = basis.T @ likelihood.curvature(self.x).times(basis)
        else:
            information = self.summed(lambda part: by_row(part.likelihood, self.x, basis), basis)
        return self.inverted(information, basis), "the scores (the optimum is on a kink)"

    def summed(self, function: Callable[[Any], Array], basis: Array) -> Array:
        """Return the sum over all parts of a matrix that is square in the columns of `basis`."""
        return self.rows.team.sum(
            sum(map(function, self.rows.parts()), np.zeros((basis.shape[1],) * 2))
        )

    def leverages(self) -> Callable[[Any], Array]:
        """Return the function that gives the leverages of a part's rows."""
        raise ValueError(
            "HC2 and HC3 need leverages, which only regress and fit_curve have. "
            'Use kind="HC0" or "HC1".'
        )

    @property
    def n_coefficients(self) -> int:
        """The k of small-sample corrections."""
        return int(self.observed.shape[1])

    @property
    def dof(self) -> float:
        """The degrees of freedom of default tests and intervals."""
        return np.inf

    def default_root(self) -> tuple[Array, str]:
        return self.information(None)

    def profile_cut(self, level: float) -> float:
        """Return the fall in log-posterior at the ends of a profile interval."""
        return float(wald.critical(level) ** 2 / 2)

    def errors(self, kind: str | None = None, cluster: Any = None) -> Errors:
        """Return the covariance of the natural values."""
        if kind is not None:
            choose("kind", kind, KINDS)
        # LAPACK's threads gain little on a small matrix, and stall if the cores are busy.
        with serial_blas() if len(self.free) <= WIDE else nullcontext():
            return self._errors(kind, cluster)

    def _errors(self, kind: str | None, cluster: Any) -> Errors:
        dof = self.dof
        if self.verdict.failed:
            root, label = self.observed, "nowhere: there is no maximum"
        elif cluster is not None or (kind or "").startswith("HC"):
            root, label, dof = self._sandwich(kind, cluster)
        elif kind is None:
            root, label = self.default_root()
        else:
            (root, label), dof = self.information(kind), np.inf
        return Errors(self.layout.push(self.x, root), label, dof)

    def _sandwich(self, kind: str | None, cluster: Any) -> tuple[Array, str, float]:
        likelihood = self.problem.likelihood
        if likelihood.n_rows is None:
            raise ValueError(
                "Robust and clustered errors need one log-density a row, but the log-likelihood "
                "returns only a total. Leave out its sum."
            )
        if cluster is not None and kind not in (None, "HC0", "HC1"):
            raise ValueError(f'cluster= goes with kind="HC0" or "HC1", not with {kind!r}.')
        n, k, dof = likelihood.total_weight or 0.0, self.n_coefficients, self.dof
        if kind == "HC1" and n <= k:
            raise Undefined(f"HC1 needs more rows than coefficients, but there are {n:g} and {k}.")
        bread = self.information(None)[0]
        if cluster is not None:
            parts, team = self.rows.parts(), self.rows.team
            middle, groups = by_cluster(parts, cluster, self.x, bread, team, likelihood.in_memory)
            check_clusters(groups)
            small = (n - 1) / (n - k) if kind == "HC1" else 1.0
            label = f"{groups:,} clusters, with factor G/(G-1)" + "·(n-1)/(n-k)" * (kind == "HC1")
            root = product(bread, square_root(groups / (groups - 1) * small * middle))
            return root, label, dof if dof == np.inf else groups - 1
        leverages = self.leverages() if kind in ("HC2", "HC3") else None

        def spread(part: Any) -> Array:
            inflation = _inflation(leverages(part), kind) if leverages else None
            return by_row(part.likelihood, self.x, bread, inflation)

        middle = (n / (n - k) if kind == "HC1" else 1.0) * self.summed(spread, bread)
        return product(bread, square_root(middle)), f"the {kind} sandwich", dof

    def log_evidence(self) -> float:
        """Return Laplace's approximation to the integral over the natural values."""
        if self.verdict.status != "converged" or self.outcome.kinked or self.problem.lasso:
            return np.nan
        root = self.layout.push(self.x, self.observed)[self.layout.owners]
        volume = np.linalg.slogdet(root)[1] + len(root) / 2 * np.log(2 * np.pi)
        return float(volume - self.outcome.value)

    @property
    def errors_are_cheap(self) -> bool:
        if self.verdict.failed or self.verdict.root is not None:
            return True
        return self.layout.size <= WIDE and not self.problem.is_large(self.layout.size)

    def record(self, nobs: float | None, history: list[float], **details: Any) -> Record:
        """Return what was found, in natural values and in words."""
        layout, verdict, x = self.layout, self.verdict, self.x
        loose, null = (layout.push(x, self.embedded(d)) for d in (verdict.loose, verdict.null))
        root = layout.push(x, self.embedded(verdict.root if loose.size or null.size else None))
        at_fault, on_ridge = self._at_fault(loose, root), inestimable(null, root)
        if verdict.cause == "edge":  # what ran away may lie on a ridge too, but is named as gone
            gone = verdict.axes[self.outcome.peak[verdict.axes] > 0]
            on_ridge[layout.owners[self.free[gone]]] = False
        values, entries = self.values, at_fault.nonzero()[0]
        flagged = [layout.names[i] for i in entries]
        ridge = [layout.names[i] for i in on_ridge.nonzero()[0]]
        log_posterior, caveat = -self.outcome.value, self.problem.likelihood.caveat
        record = Record(
            names=layout.names,
            shape=layout.shape,
            values=values,
            bounds=layout.bounds,
            held=layout.held,
            unknown=self._unknown(at_fault),
            loose=loose,
            null=null,
            status=verdict.status,
            message=messages.message(verdict.cause, flagged, self._limits(values, entries), ridge),
            flagged=flagged,
            log_likelihood=self._log_likelihood(log_posterior),
            log_posterior=log_posterior,
            has_prior=self.problem.has_prior,
            nobs=int(nobs) if nobs is not None and float(nobs).is_integer() else nobs,
            n_params=len(self.free) - null.shape[1],
            history=-np.array(history),
            **details,
        )
        if self.errors_are_cheap:
            with serial_blas():
                record.errors, record.log_evidence = self.errors(), self.log_evidence()
        record.device = self.rows.device
        record.notes += self.rows.notes() + ([caveat] if caveat else [])
        return record

    def _log_likelihood(self, log_posterior: float) -> float:
        log_prior = self.problem.log_prior(self.x)
        if abs(log_prior) <= 1e3 * abs(log_posterior - log_prior):  # else the difference is rough
            return log_posterior - log_prior
        return -self.problem.likelihood.slope(self.x).value

    def _limits(self, values: Array, entries: Array) -> list[float | None]:
        """Return the edge that each of these values is heading for, where that is plain."""
        if self.verdict.cause not in ("edge", "exact", "separated"):
            return [None] * len(entries)
        before = self.layout.values(self.problem.start)[entries]
        now, (low, high) = values[entries], self.layout.bounds[:, entries]
        limits = np.where(now < before, low, high)
        near = np.isfinite(limits) & (abs(now - limits) <= 1e-3 * abs(before - limits))
        away = np.isinf(limits) & (abs(now) > 2 * abs(before))
        return [float(limit) if plain else None for limit, plain in zip(limits, near | away)]


def _inflation(leverages: Array, kind: str | None) -> Array:
    if (leverages > 1 - 1e-9).any():
        raise Undefined(
            f"{kind} is undefined: row {leverages.argmax()} has leverage 1, so it alone determines "
            'a coefficient. Use kind="HC1", or merge its level with another.'
        )
    return 1 / (1 - leverages) ** (1 if kind == "HC2" else 2)
