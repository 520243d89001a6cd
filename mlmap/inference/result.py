"""The result of a fit."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from mlmap.errors import choose, listing
from mlmap.inference import archive, summary, wald
from mlmap.inference.bootstrap import bootstrap, percentiles
from mlmap.inference.profiles import Profile, contour
from mlmap.inference.quantities import Derived, of_natural_values, parameter_on_line
from mlmap.inference.record import Errors, Record, inestimable, length
from mlmap.inference.solved import Solved
from mlmap.inference.summary import Summary
from mlmap.inference.verdict import FAILURES
from mlmap.objective.base import MAX_DENSE, Array, Objective, require_dense
from mlmap.objective.constraints import from_line, to_line
from mlmap.objective.parameters import Shape
from mlmap.objective.workers import serial_blas
from mlmap.randomness import generator
from mlmap.solvers.progress import Progress

METHODS = ("wald", "profile", "bootstrap")
_MAX_SUMMARY = 3000  # parameters, past which a summary does not compute errors unasked


def _recorded(name: str, doc: str) -> Any:
    return property(lambda self: copy.copy(getattr(self._record, name)), doc=doc)


class Fit:
    """Estimates, the verdict on them, and inference. Returned by `mlmap.fit`.

    Methods that take ``kind`` and ``cluster`` choose a covariance. By default it is the inverse
    of the observed information. ``kind`` is ``"observed"``, ``"expected"`` or a sandwich,
    ``"HC0"`` to ``"HC3"``. ``cluster`` is a column's name or one id a row, and has the factor
    G/(G-1).

    Examples
    --------
    >>> import jax.numpy as jnp, mlmap
    >>> waits = [0.5, 1.0, 1.5, 5.0]
    >>> def log_likelihood(p, y):
    ...     return jnp.log(p["rate"]) - p["rate"] * y
    >>> fit = mlmap.fit(log_likelihood, {"rate": mlmap.positive(1.0)}, waits)
    >>> fit.table()[["estimate", "stderr"]].round(3)
          estimate  stderr
    rate       0.5    0.25
    >>> fit.conf_int(method="profile").round(3)
          lower  upper
    rate  0.155  1.162
    >>> fit.derive(lambda p: {"mean": 1 / p["rate"]})[["estimate", "stderr"]].round(3)
          estimate  stderr
    mean       2.0     1.0
    """

    def __init__(self, record: Record, solved: Solved | None) -> None:
        self._record, self._solved = record, solved

    status = _recorded(
        "status", "The verdict: converged, boundary, unidentified, unbounded or not_converged."
    )
    message = _recorded("message", "The verdict in words, with its cause and a remedy.")
    flagged = _recorded("flagged", "The flat names of the parameters at fault.")
    names = _recorded("names", "The flat names of all parameters, as they index `table`.")
    log_likelihood = _recorded("log_likelihood", "The log-likelihood at the estimate.")
    log_posterior = _recorded("log_posterior", "The log-likelihood plus the log-prior.")
    nobs = _recorded("nobs", "The number of rows, or the sum of their weights; None if unknown.")
    history = _recorded("history", "The log-posterior after each step of the solver.")
    prior_scale = _recorded("prior_scale", "The scale that the evidence chose, if it was asked to.")
    device = _recorded("device", "Where the fit ran.")

    @property
    def params(self) -> Any:
        """The estimates, as a pytree of NumPy values shaped like ``init``."""
        return self._record.shape.unflatten(self._record.values.copy())

    @property
    def converged(self) -> bool:
        """Whether the estimate is a strict local maximum."""
        return self._record.status == "converged"

    @property
    def n_params(self) -> int:
        """The number of free, identified values."""
        if self._solved is not None and not self._record.has_whole_ridge:
            self._record.n_params = self._rows("The rank").n_params
        return self._record.n_params

    @property
    def aic(self) -> float:
        """Akaike's criterion, ``2 k - 2 log L``."""
        return 2 * self.n_params - 2 * self._record.log_likelihood

    @property
    def bic(self) -> float:
        """Schwarz's criterion, ``k log n - 2 log L``; NaN if `nobs` is unknown."""
        record = self._record
        return float(self.n_params * np.log(record.nobs or np.nan) - 2 * record.log_likelihood)

    @property
    def log_evidence(self) -> float:
        """Laplace's approximation to the log marginal likelihood; NaN without a smooth maximum.

        A parameter with no prior counts as having a flat one of density 1.
        """
        if self._record.log_evidence is None:
            self._record.log_evidence = self._rows("log_evidence").log_evidence()
        return self._record.log_evidence

    def _rows(self, purpose: str) -> Any:
        """Return the solved problem, after checking that it is still what was fitted."""
        if self._solved is None:
            raise ValueError(
                f"{purpose} needs the training rows, which a saved or pickled fit does not hold. "
                "Compute it before saving, or fit again."
            )
        self._solved.check_unchanged()
        return self._solved

    def _errors(self, kind: str | None = None, cluster: Any = None) -> Errors:
        record, default = self._record, kind is None and cluster is None
        if record.errors is None and (default or record.loose.size):
            require_dense(record.n_params)
            self._rows("The covariance").complete(record)
        if default and record.errors:
            return record.errors
        solved = self._rows("This kind of covariance")
        with solved.rows.team.together():
            return solved.errors(kind, cluster)

    def _stderr(self, errors: Errors) -> Array:
        return np.where(self._record.unknown, np.nan, length(errors.root))

    def stderr(self, kind: str | None = None, *, cluster: Any = None) -> Any:
        """Return standard errors, shaped like `params`: 0 if held, NaN if flagged."""
        return self._record.shape.unflatten(self._stderr(self._errors(kind, cluster)))

    def cov(self, kind: str | None = None, *, cluster: Any = None) -> pd.DataFrame:
        """Return the covariance of the estimates, indexed by their flat names."""
        record = self._record
        require_dense(len(record.names))
        root = self._errors(kind, cluster).root
        matrix = root @ root.T
        matrix[record.unknown] = matrix[:, record.unknown] = np.nan
        return pd.DataFrame(matrix, record.names, record.names, copy=False)

    def table(
        self, kind: str | None = None, *, cluster: Any = None, level: float = 0.95
    ) -> pd.DataFrame:
        """Return ``estimate stderr statistic p_value lower upper`` for each parameter."""
        return self._table(self._errors(kind, cluster), level)

    def _table(self, errors: Errors, level: float) -> pd.DataFrame:
        record, stderr = self._record, self._stderr(errors)
        ends = wald.limits(record.values, stderr, wald.critical(level, errors.dof), record.bounds)
        return wald.table(wald.labelled(record.names), record.values, stderr, errors.dof, ends)

    def _entries(self, names: Any) -> list[int]:
        """Return the places of flat names. A leaf's name stands for all its entries."""
        known, entries = self._record.names, []
        places = {name: [place] for place, name in enumerate(known)}
        for name in known if names is None else [names] if isinstance(names, str) else names:
            inside = (f"{name}[", f"{name}.")
            found = places.get(name) or [
                i for i, full in enumerate(known) if full.startswith(inside)
            ]
            if not found:
                raise ValueError(f"There is no parameter {name!r}. There are {listing(known, 20)}.")
            entries += found
        return entries

    def conf_int(
        self,
        level: float = 0.95,
        method: str = "wald",
        names: str | Sequence[str] | None = None,
        *,
        kind: str | None = None,
        cluster: Any = None,
        draws: int = 999,
        seed: int = 0,
        progress: bool | None = None,
    ) -> pd.DataFrame:
        """Return ``lower`` and ``upper`` confidence limits, which stay inside any constraint.

        Parameters
        ----------
        level : float, default 0.95
        method : {"wald", "profile", "bootstrap"}
            From standard errors; from the fall of the likelihood with all else refitted; or from
            the percentiles of refits on resampled rows.
        names : str or list of str, optional
            The parameters wanted. By default all.
        kind, cluster
            The covariance of a Wald interval. The bootstrap resamples whole clusters.
        draws, seed : int
            The number of bootstrap refits, and their seed.
        progress : bool, optional
            Whether to show a bar. By default one appears on long work.
        """
        record, entries = self._record, self._entries(names)
        self._check_method(method, level, kind, cluster)
        if method == "wald" or record.status in FAILURES:
            ends = self.table(kind, cluster=cluster, level=level).to_numpy()[entries, -2:].T
        elif method == "bootstrap":
            values, at_edge = bootstrap(self._rows("The bootstrap"), draws, seed, cluster, progress)
            ends = percentiles(values[:, entries], level)[1]
            # Both ends would then say only where the searches happened to stop.
            ends[:, (record.unknown & (at_edge > (1 + level) / 2))[entries]] = np.nan
        else:
            solved, ends = self._rows("A profile"), np.array([record.values[entries]] * 2)
            free = [k for k, entry in enumerate(entries) if not record.held[entry]]
            quantities = [parameter_on_line(solved.layout, entries[k]) for k in free]
            limits = _profile_limits(solved, quantities, level, progress)
            ends[:, free] = from_line(limits, *record.bounds[:, entries][:, free])
        labels = wald.labelled([record.names[i] for i in entries])
        return pd.DataFrame(ends.T, labels, wald.labelled(["lower", "upper"]))

    @staticmethod
    def _check_method(method: str, level: float, kind: str | None, cluster: Any) -> None:
        choose("method", method, METHODS)
        wald.check_level(level)
        if (kind is not None and method != "wald") or (cluster is not None and method == "profile"):
            raise ValueError(f"method={method!r} does not use {'kind' if kind else 'cluster'}.")

    def profile(
        self, name: str, values: Any = None, *, progress: bool | None = None
    ) -> pd.DataFrame:
        """Return the fit's best log-posterior at each of several values of one parameter.

        Parameters
        ----------
        name : str
            A flat name.
        values : array_like, optional
            By default 31 values that span the 99.7% profile interval.
        progress : bool, optional

        Returns
        -------
        pandas.DataFrame
            ``value``, ``log_posterior`` (the log-likelihood, without a prior) and ``deviance``,
            twice the fall from the maximum.
        """
        record, (entry, *others) = self._record, self._entries(name)
        if others or record.held[entry] or record.status in FAILURES:
            raise ValueError(
                f"profile needs one estimated value of a fit that has a maximum, not {name!r}."
            )
        solved, bounds = self._rows("A profile"), record.bounds[:, entry]
        with Progress(progress, "profile") as bar:
            profile = Profile(solved, parameter_on_line(solved.layout, entry), bar)
            line = profile.span(31) if values is None else to_line(np.ravel(values), *bounds)
            if not np.isfinite(line).all():
                raise ValueError(f"values must lie strictly between {bounds[0]} and {bounds[1]}.")
            falls = profile.falls(line)
        values = from_line(line, *bounds) if values is None else np.ravel(values)
        return pd.DataFrame(
            {"value": values, "log_posterior": record.log_posterior - falls, "deviance": 2 * falls}
        )

    def contour(
        self, x: str, y: str, level: float = 0.95, *, points: int = 48, progress: bool | None = None
    ) -> pd.DataFrame:
        """Return the outline of the joint confidence region of two parameters, by their profile.

        The last point repeats the first. Where the region is open, points are NaN.
        """
        wald.check_level(level)
        record, entries = self._record, self._entries([x, y])
        if len(set(entries)) != 2 or (record.held | record.unknown)[entries].any():
            raise ValueError(
                "contour needs two different estimated values that have standard errors."
            )
        solved = self._rows("A contour")
        pair = [parameter_on_line(solved.layout, entry) for entry in entries]
        with Progress(progress, "contour") as bar:
            outline = contour(solved, pair, -np.log1p(-level), points, bar)
        return pd.DataFrame(from_line(outline, *record.bounds[:, entries]), columns=[x, y])

    def derive(
        self,
        function: Callable[[Any], Any],
        method: str = "wald",
        *,
        level: float = 0.95,
        kind: str | None = None,
        cluster: Any = None,
        draws: int = 999,
        seed: int = 0,
        progress: bool | None = None,
    ) -> pd.DataFrame:
        """Return a `table` for a function of `params`, written with ``jax.numpy``.

        The function may return a number, an array or a dict of them. Errors come from the delta
        method, or from the bootstrap if that is the method. The other arguments are those of
        `conf_int`. A quantity that the data do not determine has NaN errors.
        """
        self._check_method(method, level, kind, cluster)
        record = self._record
        derived = Derived(function, record.shape, len(record.values))
        value, jacobian = derived.linearised(record.values)
        errors = self._errors(kind, cluster if method == "wald" else None)
        stderr = self._delta(jacobian, errors)
        ends = wald.limits(value, stderr, wald.critical(level, errors.dof))
        if method == "bootstrap" and record.status not in FAILURES:
            refits = bootstrap(self._rows("The bootstrap"), draws, seed, cluster, progress)[0]
            stderr, ends = percentiles(derived.over(refits), level)
        elif method == "profile" and record.status not in FAILURES:
            solved = self._rows("A profile")
            quantities = [
                of_natural_values(solved.layout, lambda v, k=k: derived(v)[np.array([k])][0])
                for k in range(len(value))
            ]
            ends = _profile_limits(solved, quantities, level, progress)
        return wald.table(wald.labelled(derived.names), value, stderr, errors.dof, ends)

    def _delta(self, jacobian: Array, errors: Errors) -> Array:
        """Return the standard errors of quantities that have this Jacobian."""
        record, along = self._record, jacobian @ errors.root
        unknown = inestimable(jacobian @ record.loose, along) | (record.status in FAILURES)
        # A flagged value with no loose direction, such as the sigma of an exact fit.
        alone = record.unknown & ~inestimable(record.loose, errors.root)
        alone &= np.isin(record.names, record.flagged)
        return np.where(unknown | jacobian[:, alone].any(1), np.nan, length(along))

    def sample(self, n: int = 1000, seed: int = 0) -> Any:
        """Return `n` draws from the Laplace approximation, shaped like `params` with a first axis.

        Draws are normal in unconstrained coordinates, so each respects its constraint. Flagged
        parameters are NaN.
        """
        solved, record = self._rows("sample"), self._record
        self._errors()  # which settles what is unknown
        root = solved.default_root()[0]
        free = solved.x + generator(seed).standard_normal((n, root.shape[1])) @ root.T
        with jax.enable_x64(True):
            values = np.array(jax.vmap(solved.layout.flat)(free))
        values[:, record.unknown] = np.nan
        return record.shape.unflatten(values)

    def _description(self) -> list[str]:
        return []

    def summary(
        self, kind: str | None = None, *, cluster: Any = None, level: float = 0.95
    ) -> Summary:
        """Return the verdict and then the `table`, as text that Jupyter shows as HTML."""
        record = self._record
        too_wide = record.errors is None and record.n_params > _MAX_SUMMARY
        scores = (self.aic, self.bic) if record.has_whole_ridge else (np.nan, np.nan)
        lines = [*self._description(), summary.facts(record, *scores), *record.notes]
        if record.status in FAILURES or (too_wide and kind is None and cluster is None):
            table = pd.DataFrame({"estimate": record.values}, record.names)
        else:
            errors = self._errors(kind, cluster)
            table = self._table(errors, level)
            # A test against zero says nothing about a value that cannot be zero.
            table.loc[
                (record.bounds[0] >= 0) | (record.bounds[1] <= 0), ["statistic", "p_value"]
            ] = np.nan
            reference = "normal" if errors.dof == np.inf else f"t({errors.dof:g})"
            lines.append(
                f"Standard errors from {errors.label}; {reference} tests and {100 * level:g}% "
                "intervals."
            )
        return summary.render(record.status, record.message, lines, table)

    def __repr__(self) -> str:
        facts = summary.facts(self._record, np.nan, np.nan).removesuffix(".")
        return f"<mlmap.{type(self).__name__}: {self.status}, {facts}>"

    def _repr_html_(self) -> str:
        return self.summary().html

    def save(self, path: archive.PathLike) -> None:
        """Write the estimates, default covariance and verdict to a file that `mlmap.load` opens.

        The file holds data only, and no training rows. It is replaced whole or not at all.
        """
        archive.write(path, {"kind": type(self).__name__, **self._state()})

    def _complete(self) -> Record:
        """Return the record with its default errors, if they can be had."""
        if self._solved is not None and self._record.n_params <= MAX_DENSE // 4:
            self._errors()
            _ = self.log_evidence
        with suppress(ValueError):  # then the count is an upper bound
            _ = self.n_params
        return self._record

    def _state(self) -> dict[str, Any]:
        record = self._complete()
        state = {field.name: getattr(record, field.name) for field in fields(record)}
        errors = record.errors and record.errors._asdict()
        return {"record": state | {"shape": record.shape.as_data(), "errors": errors}}

    @classmethod
    def _restored(cls, state: dict[str, Any], **_: Any) -> Self:
        given = state["record"]
        errors = given["errors"] and Errors(**given["errors"])
        fit = cls.__new__(cls)
        record = Record(**given | {"shape": Shape.from_data(given["shape"]), "errors": errors})
        Fit.__init__(fit, record, None)
        return fit

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_record": self._complete(), "_solved": None}

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # nothing in a fit can be changed


def _profile_limits(
    solved: Solved, quantities: list[Objective], level: float, show: bool | None
) -> Array:
    cut = solved.profile_cut(level)
    with Progress(show, "profile") as progress, serial_blas():
        profiles = [Profile(solved, quantity, progress) for quantity in quantities]
        return np.array([[profile.limit(side, cut) for profile in profiles] for side in (-1, 1)])
