"""The members of a batch that the batched solver takes, and their robust errors."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mlmap.inference.batch import Stack
from mlmap.inference.problem import Options, Problem
from mlmap.inference.record import length
from mlmap.inference.runaway import is_shallow
from mlmap.inference.sandwich import by_member
from mlmap.objective import devices
from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.derivatives import loss
from mlmap.objective.graph import trace
from mlmap.objective.parameters import Layout
from mlmap.objective.probes import index_extremes
from mlmap.objective.workers import serial_blas
from mlmap.solvers.batched import Members, solve_many
from mlmap.solvers.progress import Progress


class Together:
    """Solves members for a `stack`, and remembers their optima.

    `reread` stacks again those that have scores, each part with its places. `n_shared` of the free
    values do not count as coefficients in small-sample corrections.
    """

    def __init__(
        self, stack: Stack, reread: Callable[[], Iterable[tuple[Array, Members]]], n_shared: int = 0
    ) -> None:
        self.stack, self.reread, self.n_shared = stack, reread, n_shared
        self.is_solved = np.zeros(stack.count, bool)

    @cached_property
    def optima(self) -> Array:
        return np.zeros((self.stack.count, self.stack.layout.size))

    @cached_property
    def _roots(self) -> Array:
        """Of the observed covariances, in the free coordinates."""
        return np.zeros((*self.optima.shape, self.stack.layout.size))

    def solve(
        self,
        places: Array,
        members: Members,
        problem: Problem,
        options: Options,
        progress: Progress,
        nobs: Any,
        least_squares: bool = False,
    ) -> None:
        """Solve `members`, and enter in the stack those that reach a clear optimum.

        The errors may be those of `least_squares`, whose sigma is the last coordinate.
        """
        priors = [prior.as_function().whole() for prior in problem.priors]  # ty: ignore[missing-attribute]
        layout, lacking = self.stack.layout, np.isnan(members.start)
        counts = (~lacking).sum(1)
        dof = nobs - (counts - 1) if least_squares else np.inf
        with np.errstate(all="ignore"), serial_blas():
            placement = devices.chosen(options.device, members.block.arrays)
            x, value, root, clear = solve_many(members, priors, placement, progress)
            clear &= _indices_are_valid(members) & (dof > 0)
            clear &= ~is_shallow(root, layout.constrained).any(1)
            self.optima[places], self._roots[places], self.is_solved[places] = x, root, clear
            if least_squares:
                root[:, :-1] *= np.sqrt(nobs / dof)[:, None, None]
            values, jacobians, log_prior = _natural(layout, priors, x)
            stderr = length(jacobians @ root)
        member, coordinate = lacking.nonzero()
        absent = (member, layout.owners[coordinate])
        values[absent] = stderr[absent] = np.nan
        figures = np.broadcast_arrays(-value - log_prior, -value, nobs, counts, dof)
        self.stack.enter_converged(
            places[clear], values[clear], stderr[clear], [figure[clear] for figure in figures]
        )

    def robust(self, kind: str) -> tuple[Array, Array]:
        """Return the places of members and their HC0 or HC1 errors. Any in doubt is left out."""
        stack = self.stack
        stderr, served = np.zeros_like(stack.stderr), np.zeros(stack.count, bool)
        for places, members in self.reread() if self.is_solved.any() else ():
            if not self.is_solved[places].any():
                continue
            x, root, n = self.optima[places], self._roots[places], members.block.weights.sum(1)
            with np.errstate(all="ignore"):
                spread, log_likelihood = by_member(members, x, root)
                if kind == "HC1":
                    spread *= (n / (n - stack.n_params[places] + self.n_shared))[:, None, None]
                bread = _natural(stack.layout, [], x)[1] @ root
                stderr[places] = np.sqrt(((bread @ spread) * bread).sum(2))
            served[places] = np.isclose(log_likelihood, stack.log_likelihood[places], 1e-11, 1e-10)
        served &= self.is_solved & np.isfinite(stderr).all(1)
        return np.flatnonzero(served), np.where(np.isnan(stack.values), np.nan, stderr)[served]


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
        np.array(part)[: len(x)] for part in run(padded, constants, [block for _, block in priors])
    ]
