"""The result of many fits."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mlmap.errors import Undefined, listing, warn
from mlmap.inference import summary, wald
from mlmap.inference.record import Errors, Record
from mlmap.inference.result import Fit
from mlmap.inference.summary import Summary
from mlmap.objective.base import Array
from mlmap.objective.parameters import Layout


@dataclass
class Stack:
    """The figures of all members, each with a first axis of members, and NaN until filled in.

    It keeps as many of their own fits as it has `room` for. The others can be made again.
    """

    layout: Layout
    count: int
    room: float = np.inf

    def __post_init__(self) -> None:
        self.values, self.stderr = np.full((2, self.count, len(self.layout.names)), np.nan)
        scalars = np.full((5, self.count), np.nan)
        self.log_likelihood, self.log_posterior, self.nobs, self.n_params, self.dof = scalars
        self.status = np.full(self.count, "", "U13")
        self.fits: dict[int, Fit] = {}
        self.troubles: dict[int, Record] = {}
        self.unlisted: set[str] = set()  # names that some member has, and the layout lacks
        self.waiting: list[int] = []  # members so large that their errors wait to be asked for

    def aligned(self, fit: Fit, values: Array) -> Array:
        """Return a member's values under the common names. It may lack some, such as a level's."""
        if fit._record.names == self.layout.names:
            return values
        self.unlisted |= set(fit._record.names).difference(self.layout.names)
        return pd.Series(values, fit._record.names).reindex(self.layout.names).to_numpy()

    def enter(self, member: int, fit: Fit, keep: bool = True) -> None:
        """Fill in a member from its own fit, and `keep` that for whoever asks for the member."""
        record = fit._record
        self.status[member], self.values[member] = record.status, self.aligned(fit, record.values)
        self.log_likelihood[member] = record.log_likelihood
        self.log_posterior[member] = record.log_posterior
        self.nobs[member], self.n_params[member] = record.nobs or np.nan, record.n_params
        if not fit.converged:
            self.troubles[member] = record
        if keep:
            self.keep(member, fit)
        if keep and record.errors is None:
            self.waiting.append(member)
        else:
            self.stderr[member], self.dof[member] = self.errors_of(fit)

    def keep(self, member: int, fit: Fit) -> None:
        """Keep a member's fit, in place of the oldest if there is no room."""
        self.fits[member] = fit
        if len(self.fits) > self.room:
            del self.fits[next(iter(self.fits))]

    def errors_of(self, fit: Fit, kind: str | None = None, cluster: Any = None) -> Any:
        """Return a member's standard errors, and their degrees of freedom."""
        errors = fit._errors(kind, cluster)
        return self.aligned(fit, fit._stderr(errors)), errors.dof

    def enter_converged(
        self, members: Array, values: Array, stderr: Array, figures: Sequence[Any]
    ) -> None:
        """Fill in members from their natural values, standard errors, and other `figures`.

        Those are the log-likelihood, the log-posterior, the rows, the number of parameters and the
        degrees of freedom.
        """
        self.status[members] = "converged"
        self.values[members], self.stderr[members] = values, stderr
        columns = (self.log_likelihood, self.log_posterior, self.nobs, self.n_params, self.dof)
        for column, figure in zip(columns, figures):
            column[members] = figure


def invalid(layout: Layout, error: Exception) -> Fit:
    """Return the fit of a member whose data could not be used."""
    nothing, none = np.full(len(layout.names), np.nan), np.zeros((len(layout.names), 0))
    record = Record(
        names=layout.names,
        shape=layout.shape,
        values=nothing,
        bounds=layout.bounds,
        held=layout.held,
        unknown=np.isnan(nothing),
        loose=none,
        null=none,
        status="invalid",
        message=f"Invalid: {error}",
        flagged=[],
        log_likelihood=np.nan,
        log_posterior=np.nan,
        has_prior=False,
        nobs=None,
        n_params=0,
        history=np.zeros(0),
        errors=Errors(none, "nowhere"),
        log_evidence=np.nan,
    )
    return Fit(record, None)


def _stacked(name: str, doc: str) -> Any:
    return property(lambda self: getattr(self._stack, name).copy(), doc=doc)


class Batch:
    """Many fits of one model. Returned by `mlmap.fit_many`, and by `mlmap.regress` for groups.

    Figures have a first axis of members. ``batch[i]`` and ``batch.loc[label]`` are ordinary fits.

    Attributes
    ----------
    groups : pandas.Index
        The members' labels.

    Examples
    --------
    >>> import mlmap
    >>> data = {"shop": list("aabbb"), "sold": [1, 3, 4, 6, 5]}
    >>> batch = mlmap.regress("sold ~ 1", data, family="poisson", by="shop")
    >>> batch.table()["estimate"].round(3).to_dict()
    {('a', 'Intercept'): 0.693, ('b', 'Intercept'): 1.609}
    >>> batch.loc["b"].predict().round(6)
    array([5., 5., 5.])
    """

    def __init__(
        self,
        stack: Stack,
        groups: pd.Index,
        member: Callable[[int], Fit],
        robust: Callable[[str], tuple[Array, Array]] | None,
        notes: list[str],
    ) -> None:
        self._stack, self.groups, self._notes = stack, groups, notes
        self._member, self._robust = member, robust

    status = _stacked("status", 'The verdicts. Bad data gives "invalid".')
    log_likelihood = _stacked("log_likelihood", "The log-likelihoods.")
    log_posterior = _stacked("log_posterior", "The log-likelihoods plus the log-priors.")
    nobs = _stacked("nobs", "The numbers of rows, or the sums of their weights.")

    @property
    def n_params(self) -> Array:
        """The numbers of free, identified values."""
        counts = self._stack.n_params.copy()
        unsure = [i for i in self._stack.waiting if i in self._stack.troubles]
        counts[unsure] = [self[i].n_params for i in unsure]
        return counts

    @property
    def params(self) -> Any:
        """The estimates, shaped like ``init`` with a first axis of members."""
        return self._stack.layout.shape.unflatten(self._stack.values.copy())

    @property
    def converged(self) -> Array:
        """Which members are at a strict local maximum."""
        return self._stack.status == "converged"

    @property
    def flagged(self) -> list[list[str]]:
        """Each member's parameters at fault."""
        troubles = self._stack.troubles
        return [[*troubles[i].flagged] if i in troubles else [] for i in range(len(self))]

    @property
    def aic(self) -> Array:
        """Akaike's criterion."""
        return 2 * self.n_params - 2 * self._stack.log_likelihood

    @property
    def bic(self) -> Array:
        """Schwarz's criterion."""
        return self.n_params * np.log(self._stack.nobs) - 2 * self._stack.log_likelihood

    def __len__(self) -> int:
        return self._stack.count

    def __getitem__(self, place: int) -> Any:
        place, stack = range(len(self))[place], self._stack
        if stack.status[place] == "invalid":
            return Fit(stack.troubles[place], None)
        if place not in stack.fits:
            stack.keep(place, self._member(place))
        return stack.fits[place]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    @property
    def loc(self) -> _ByLabel:
        """The members by label."""
        return _ByLabel(self)

    def _errors(self, kind: str | None, cluster: Any) -> tuple[Array, Array]:
        stack = self._stack
        stderr, dof = stack.stderr.copy(), stack.dof.copy()
        left = np.flatnonzero(stack.status != "invalid")
        if kind is None and cluster is None:
            left = np.array(stack.waiting, int)
        elif kind in ("HC0", "HC1") and cluster is None and self._robust:
            served, stderr[served] = self._robust(kind)
            left = np.setdiff1d(left, served)
        faults: dict[int, ValueError] = {}
        for i in left.tolist():
            fit = self[i]
            try:
                stderr[i], dof[i] = stack.errors_of(fit, kind, cluster)
            except Undefined as error:
                stderr[i], faults[i] = np.nan, error
        if faults:
            warn(
                f"Groups {listing(self.groups[list(faults)], 5)} have no such errors, and get NaN. "
                f"For the first: {next(iter(faults.values()))}"
            )
        return stderr, dof

    def stderr(self, kind: str | None = None, *, cluster: Any = None) -> Any:
        """Return standard errors, shaped like `params`."""
        return self._stack.layout.shape.unflatten(self._errors(kind, cluster)[0])

    def table(
        self, kind: str | None = None, *, cluster: Any = None, level: float = 0.95
    ) -> pd.DataFrame:
        """Return the members' tables as one, indexed by group and parameter."""
        (stderr, dof), layout = self._errors(kind, cluster), self._stack.layout
        values, width = self._stack.values, len(layout.names)
        ends = wald.limits(values, stderr, wald.critical(level, dof)[:, None], layout.bounds)
        levels = [self.groups.get_level_values(k).repeat(width) for k in range(self.groups.nlevels)]
        index = pd.MultiIndex.from_arrays(
            [*levels, pd.Index(layout.names * len(self), name="parameter")]
        )
        return wald.table(
            index, values.ravel(), stderr.ravel(), dof.repeat(width), ends.reshape(2, -1)
        )

    def conf_int(self, level: float = 0.95) -> pd.DataFrame:
        """Return Wald limits, indexed as `table` is."""
        return self.table(level=level)[["lower", "upper"]]

    @property
    def message(self) -> str:
        """How the members fared, with the first trouble in full."""
        troubled = np.flatnonzero(~self.converged)
        if not len(troubled):
            return f"Converged: all {len(self):,} fits."
        counts = listing(
            f"{count:,} {status}" for status, count in Counter(self._stack.status[troubled]).items()
        )
        return (
            f"{len(troubled):,} of {len(self):,} fits need care ({counts}): groups "
            f"{listing(self.groups[troubled], 5)}. See .status, and each fit's .message. "
            f"The first says: {self._stack.troubles[int(troubled[0])].message}"
        )

    def summary(self) -> Summary:
        """Return the verdicts, then each member's estimates."""
        stack = self._stack
        table = pd.DataFrame(stack.values, self.groups, stack.layout.names)
        table.insert(0, "status", stack.status, allow_duplicates=True)
        return summary.render(
            "converged" if self.converged.all() else "boundary", self.message, self._notes, table
        )

    def __repr__(self) -> str:
        return f"<mlmap.Batch: {len(self):,} fits, {self.converged.sum():,} converged>"

    def _repr_html_(self) -> str:
        return self.summary().html

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_member": _without_rows, "_robust": None}


def _without_rows(_: int) -> Fit:
    raise ValueError(
        "A pickled batch holds no rows, so it has only the members last taken from it before."
    )


class _ByLabel:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __getitem__(self, label: Any) -> Any:
        place: Any = self.batch.groups.get_loc(label)
        return self.batch[place]
