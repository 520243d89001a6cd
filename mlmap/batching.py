"""What all ways of making many fits share: groups of rows, the batched solver, and the rest."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import pandas as pd

from mlmap.errors import FitWarning, warn
from mlmap.inference.batch import Batch, Stack, invalid
from mlmap.inference.problem import Options, Problem
from mlmap.inference.result import Fit
from mlmap.inference.runaway import is_shallow
from mlmap.objective import devices
from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.data import as_column
from mlmap.objective.derivatives import loss
from mlmap.objective.graph import trace
from mlmap.objective.parameters import Layout
from mlmap.objective.probes import index_extremes
from mlmap.objective.workers import serial_blas
from mlmap.solvers.batched import MAX_SIZE, Members, solve_many
from mlmap.solvers.progress import Progress

_LONG = 20_000  # rows, past which a member gains nothing from company
_CHEAP_PADDING = 200_000  # rows, which cost less than another compilation


def grouped(keys: dict[str, Any], n_rows: int) -> tuple[pd.Index, list[Array]]:
    """Return the sorted labels that `keys` make, and the rows of each."""
    columns = {name: as_column(key) for name, key in keys.items()}
    for name, column in columns.items():
        if column.shape != (n_rows,):
            raise ValueError(f"by has shape {column.shape}, expected ({n_rows},): one label a row.")
        if pd.isna(column).any():
            raise ValueError(
                f"by ({name}) is missing in row {pd.isna(column).argmax()}. Give every row a group."
            )
    combined = np.zeros(n_rows, int)
    for column in columns.values():
        codes, levels = pd.factorize(column, sort=True)
        combined = (
            pd.factorize(combined * len(levels) + codes, sort=True)[0] if combined.any() else codes
        )
    order, ends = np.argsort(combined, kind="stable"), np.cumsum(np.bincount(combined))
    labels = [
        pd.Index(np.asarray(column[order[ends - 1]]), name=name) for name, column in columns.items()
    ]
    index = labels[0] if len(labels) == 1 else pd.MultiIndex.from_arrays(labels)
    return index, [order[a:b] for a, b in zip([0, *ends], ends)]


def keys_of(by: Any, column: Callable[[str], Any]) -> dict[str, Any]:
    """Return the columns that a ``by`` argument stands for: a name, a few names, or labels."""
    names = [by] if isinstance(by, str) else by
    if (
        isinstance(names, list | tuple)
        and all(isinstance(name, str) for name in names)
        and len(set(names)) == len(names) <= 8
    ):
        return {name: column(name) for name in names}
    return {str(getattr(by, "name", None) or "group"): by}


def can_batch(problem: Problem, options: Options) -> bool:
    """Whether the batched solver gives what a single fit of this kind would."""
    plain = options.solver is None and options.starts == 1 and problem.lasso is None
    return plain and not problem.kinked and 0 < problem.layout.size <= MAX_SIZE


def buckets(lengths: Array) -> Iterator[tuple[int, Array]]:
    """Yield a few padded lengths, each with the members that it serves."""
    usable = (lengths > 0) & (lengths <= _LONG)
    padded = 2 ** np.ceil(np.log2(np.maximum(lengths, 16))).astype(int)
    if len(set(lengths[usable])) == 1:
        padded = lengths
    for size, larger in pairwise(np.unique(padded[usable])):
        if (members := usable & (padded == size)).sum() * (larger - size) <= _CHEAP_PADDING:
            padded[members] = larger
    for size in np.unique(padded[usable]):
        yield int(size), np.flatnonzero(usable & (padded == size))


def padded_rows(rows: Sequence[Array], size: int, weights: Array | None) -> tuple[Array, Array]:
    """Return each member's rows, filled up with its first, and weights that ignore the filling."""
    lengths = np.array([len(part) for part in rows])
    real = np.arange(size) < lengths[:, None]
    index = np.repeat([part[0] for part in rows], size).reshape(-1, size)
    index[real] = np.concatenate(rows)
    return index, real * (1.0 if weights is None else weights[index])


def run_batch(
    stack: Stack,
    places: Array,
    members: Members,
    problem: Problem,
    options: Options,
    progress: Progress,
    nobs: Any,
    dof: Any = np.inf,
) -> Array:
    """Solve `members` together, enter those that are clear in `stack`, and return the optima.

    With finite `dof`, errors are those of least squares, whose sigma is the last coordinate.
    """
    priors = [prior.as_function().whole() for prior in problem.priors]  # ty: ignore[missing-attribute]
    with np.errstate(all="ignore"), serial_blas():
        placement = devices.chosen(options.device, members.block.arrays)
        x, value, root, clear = solve_many(members, priors, placement, progress)
        clear &= _indices_are_valid(members) & (dof > 0)
        clear &= ~is_shallow(root, problem.layout.constrained).any(1)
        if np.isfinite(dof).any():
            root[:, :-1] *= np.sqrt(nobs / dof)[:, None, None]
        values, jacobians, log_prior = _natural(stack.layout, priors, x)
        roots = jacobians @ root
    figures = np.broadcast_arrays(-value - log_prior, -value, nobs, dof)
    stack.enter_converged(places[clear], values[clear], roots[clear], [f[clear] for f in figures])
    return x


def _indices_are_valid(members: Members) -> Any:
    graph = members.graph
    if not graph.uses("gather"):
        return True
    function = jax.vmap(lambda x, block: index_extremes(graph, x, block), (0, members.axes))
    found = np.asarray(
        compiled((graph.key, tuple(members.stacked), "indices"), function)(
            members.start, members.block
        )
    )
    return ((found[..., 0] >= 0) & (found[..., 1] < found[..., 2])).all(1)


def _natural(layout: Layout, priors: Sequence[Any], x: Array) -> list[Array]:
    """Return each member's natural values, their Jacobian, and its log-prior."""
    graph, constants = trace(layout.flat, jax.ShapeDtypeStruct((layout.size,), np.float64))
    graphs = [prior_graph for prior_graph, _ in priors]

    def one(x: Any, constants: Any, blocks: Any) -> Any:
        def flat(x: Any) -> Any:
            return graph(constants, [x])[0]

        return (
            flat(x),
            jax.jacfwd(flat)(x),
            -sum((loss(g, x, b) for g, b in zip(graphs, blocks)), 0 * x[0]),
        )

    run = compiled((graph.key, *(g.key for g in graphs), _natural), jax.vmap(one, (0, None, None)))
    padded = np.resize(x, (1 << (len(x) - 1).bit_length(), layout.size))
    return [
        np.asarray(part)[: len(x)]
        for part in run(padded, constants, [block for _, block in priors])
    ]


def quietly(function: Callable[..., Any], *args: Any) -> Any:
    """Return the function's result or its complaint about the data, with no warning."""
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        try:
            return function(*args)
        except (ValueError, TypeError) as error:
            return error


def completed[B: Batch](batch: B, single: Callable[[int], Fit], progress: Progress) -> B:
    """Fit one by one the members that are still open, warn once, and return the batch."""
    stack, errors = batch._stack, []
    for member in np.flatnonzero(stack.status == "").tolist():
        fit = quietly(single, member)
        errors += [fit] * isinstance(fit, Exception)
        stack.enter(member, invalid(stack.layout, fit) if isinstance(fit, Exception) else fit)
        progress.step()
    if len(errors) == len(batch):  # then the fault lies in the call, not in a member
        raise errors[0]
    if batch._notes or not batch.converged.all():
        warn(" ".join(batch._notes + [batch.message] * (not batch.converged.all())))
    return batch
