"""The members of a batch that the batched solver takes, and their robust errors."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from mlmap.inference.batch import Stack
from mlmap.inference.modes import highest_of_many
from mlmap.inference.problem import Problem
from mlmap.inference.record import length
from mlmap.inference.runaway import is_shallow
from mlmap.inference.sandwich import by_member
from mlmap.objective.base import Array
from mlmap.objective.devices import Placement
from mlmap.objective.members import Members
from mlmap.objective.workers import serial_blas
from mlmap.solvers.batched import Optima, solve_many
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
        placement: Placement | None,
        progress: Progress,
        nobs: Any,
        least_squares: bool = False,
    ) -> None:
        """Solve `members`, and enter in the stack those that reach a clear optimum.

        The errors may be those of `least_squares`, whose sigma is the last coordinate.
        """
        layout, lacking = self.stack.layout, np.isnan(members.start)
        counts = (~lacking).sum(1)
        dof = nobs - (counts - 1) if least_squares else np.inf
        bars = iter([progress])  # which counts each member once

        def search(members: Members, priors: Any) -> Optima:
            return solve_many(members, priors, placement, next(bars, Progress(False)))

        with np.errstate(all="ignore"), serial_blas():
            x, value, root, clear = highest_of_many(problem, members, search)
            clear &= members.indices_are_valid() & (dof > 0)
            clear &= ~is_shallow(root, layout.constrained).any(1)
            self.optima[places], self._roots[places], self.is_solved[places] = x, root, clear
            if least_squares:
                root[:, :-1] *= np.sqrt(nobs / dof)[:, None, None]
            values, stderr = layout.values(x), length(layout.push(x, root))
            log_prior = members.log_priors(problem.priors, x) if problem.priors else 0.0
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
            x, root, n = self.optima[places], self._roots[places], members.weights.sum(1)
            with np.errstate(all="ignore"):
                spread, log_likelihood = by_member(members, x, root)
                if kind == "HC1":
                    spread *= (n / (n - stack.n_params[places] + self.n_shared))[:, None, None]
                bread = stack.layout.push(x, root)
                stderr[places] = np.sqrt(((bread @ spread) * bread).sum(2))
            served[places] = np.isclose(log_likelihood, stack.log_likelihood[places], 1e-11, 1e-10)
        served &= self.is_solved & np.isfinite(stderr).all(1)
        return np.flatnonzero(served), np.where(np.isnan(stack.values), np.nan, stderr)[served]
