"""One verdict on any stopping point: is it a maximum, and if not, what is wrong."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlmap.inference import geometry
from mlmap.inference.problem import Problem
from mlmap.objective.base import Array, Held, Objective, Point
from mlmap.solvers.local import EPS, Solution, filled, is_quadratic, probe_lengths, scales, whiten
from mlmap.solvers.strategy import WIDE

TOLERANCE = 1e-4  # standard errors between an accepted point and the optimum, at most
_BLURRED = 0.3  # past this `blur`, a peak is narrower than floating point can resolve
_MAX_DIAGNOSIS = 3000  # parameters, past which even a doubtful fit gets no dense Hessian

STATUS = {
    "converged": "converged",
    "edge": "boundary",
    "exact": "boundary",
    "ridge": "unidentified",
    "flat": "unidentified",
    "separated": "unbounded",
    "spike": "unbounded",
    "stalled": "not_converged",
    "budget": "not_converged",
    "diverged": "not_converged",
}
FAILURES = ("unbounded", "not_converged")


def _empty() -> Array:
    return np.zeros(0, int)


@dataclass(frozen=True)
class Verdict:
    """What was found at a point, in the coordinates of the objective that was judged."""

    cause: str  # a key of STATUS
    root: Any = None  # R with covariance R Rᵀ, if known; it spans the well-determined directions
    loose: Any = None  # the other directions, as columns
    null: Any = None  # those of them that the data say nothing about
    axes: Array = field(default_factory=_empty)  # coordinates at fault
    better: Array | None = None  # a lower point, if one turned up

    @property
    def status(self) -> str:
        return STATUS[self.cause]

    @property
    def failed(self) -> bool:
        return self.status in FAILURES


def judge(problem: Problem, objective: Objective, solution: Solution, unit: float) -> Verdict:
    """Diagnose `solution`, a point of `objective`: the problem's own, or its active part."""
    point = solution.point
    if solution.witness is not None:
        return Verdict("converged")
    if not point.finite:
        return Verdict("diverged", axes=np.arange(objective.size))
    case = _Case(problem, objective, solution.peak, unit)
    if point.hessian is None and objective.size > WIDE:
        found = geometry.split_wide(objective, point, case.origin, unit, case.tolerance)
        if found is True:
            return Verdict("converged")
        if objective.size > _MAX_DIAGNOSIS:
            return case.stalled(point) if found is False else case.stationary(point, found)
    return case.dense(objective.expand(point.x) if point.hessian is None else point)


class _Case:
    """One objective under examination."""

    def __init__(self, problem: Problem, objective: Objective, peak: Array, unit: float) -> None:
        self.problem, self.objective, self.peak, self.unit = problem, objective, peak, unit
        self.tolerance = TOLERANCE * unit**0.5
        self.free = objective.free if isinstance(objective, Held) else np.arange(objective.size)
        self.origin = problem.start[self.free]

    def whole(self, x: Array) -> Array:
        return self.objective.embed(x) if isinstance(self.objective, Held) else x

    def dense(self, point: Point) -> Verdict:
        objective, unit = self.objective, self.unit
        if not point.finite:
            return self.stalled(point._replace(hessian=None))
        if geometry.blur(point) > _BLURRED:
            return self.spike(point)
        root = whiten(point.hessian)
        if root is not None:
            slopes = point.gradient @ root
            lengths = probe_lengths(abs(slopes).max(initial=0.0), unit)
            close = np.linalg.norm(slopes) <= self.tolerance
            if close and is_quadratic(objective, point, root, lengths):
                return Verdict("converged", root)
        distance, noise = geometry.decrement(objective, point)
        # Rounding in a likelihood can halt a runaway direction a little before its limit.
        if not distance <= max(100 * self.tolerance, 4 * noise):
            return self.spike(point) if self.has_diverged(point) else self.stalled(point)
        parts = geometry.split(objective, point, self.origin, self.peak, unit, noise)
        if np.linalg.norm(point.gradient @ parts.regular) > max(self.tolerance, 4 * noise):
            return self.stalled(point)
        return (
            self.stationary(point, parts)
            if parts.loose.size
            else Verdict("converged", parts.regular)
        )

    def stationary(self, point: Point, parts: geometry.Split) -> Verdict:
        """Tell apart the ways in which a point with no slope can fail to be a strict optimum."""
        shape, where = geometry.explore(self.objective, point, parts, self.peak, self.unit)
        root = parts.regular if point.hessian is not None else None
        if shape == "downhill":
            return Verdict("stalled", axes=parts.axes, better=where)
        if shape != "one_sided":
            cause = "ridge" if shape == "level" else "flat"
            return Verdict(cause, root, parts.loose, parts.loose, parts.axes)
        # The rest have no limit if nothing is left, or if every row is predicted with certainty.
        certain = abs(self.problem.likelihood.slope(self.whole(point.x)).value) < 1e-8 * self.unit
        involved = abs(parts.loose).max(1) > 0
        unlimited = (involved & ~self.problem.layout.constrained[self.free]).any()
        hopeless = unlimited and (certain or (root is not None and not root.size))
        cause = "separated" if hopeless else "edge"
        return Verdict(cause, root, parts.loose, parts.loose[:, parts.null], parts.axes)

    def has_diverged(self, point: Point) -> bool:
        """Whether the search ended because its numbers ran out of range or of digits."""
        layout = self.problem.layout
        values, (low, high) = layout.values(self.whole(point.x)), layout.bounds
        limit = np.where(values - low < high - values, low, high)
        touching = (
            np.isfinite(limit) & (abs(values - limit) <= 1e3 * EPS * abs(limit)) & ~layout.held
        )
        return bool(
            max(self.peak.max() ** 2, abs(values[~layout.held]).max(), -point.value) > 1e60
            or touching.any()
        )

    def spike(self, point: Point) -> Verdict:
        """Diagnose a likelihood that grows without limit: in every row, or only in some."""
        axes = geometry.spike_coordinates(self.objective, point, self.origin, self.unit)
        onward = point.x.copy()
        onward[axes] += 0.05 * (point.x - self.origin)[axes]
        blocked = np.inf > self.objective.slope(onward).value > point.value + self.unit
        if not len(axes) or (blocked and geometry.blur(point) <= _BLURRED):
            return self.stalled(point)
        backed = point.x.copy()
        backed[axes] = self.origin[axes]
        likelihood = self.problem.likelihood
        gains = likelihood.log_densities(self.whole(point.x)) - likelihood.log_densities(
            self.whole(backed)
        )
        gains = gains if likelihood.weights is None else gains[likelihood.weights > 0]
        rest = np.setdiff1d(np.arange(len(point.x)), axes)
        finite = abs(self.problem.layout.values(self.whole(point.x))).max() < 1e60
        if not (len(gains) > 1 and finite and (gains > 3).all()):
            return Verdict("spike", axes=axes)
        held = Held(self.objective, point.x, rest, np.zeros(len(rest)))
        inner = held.expand(point.x[rest])
        regular, loose = geometry.by_rank(held, inner)
        root, null = (np.zeros((len(point.x), part.shape[1])) for part in (regular, loose))
        root[rest], null[rest] = regular, loose
        return Verdict("exact", root, null, null, axes)

    def stalled(self, point: Point) -> Verdict:
        """Name the coordinates that still have most to gain."""
        scale = self.peak if point.hessian is None else scales(point.hessian)
        pull = abs(point.gradient) / filled(scale, point.x)
        return Verdict("stalled", axes=np.flatnonzero(~(pull < 0.1 * pull.max(initial=0.0))))
