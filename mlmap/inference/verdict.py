"""One verdict on any stopping point: is it a maximum, and if not, what is wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mlmap.inference import geometry, wide
from mlmap.inference.problem import Problem
from mlmap.objective.base import Array, Held, Objective, Point, placed
from mlmap.objective.roots import whiten
from mlmap.solvers.local import (
    Solution,
    blur,
    filled,
    is_quadratic,
    is_witnessed,
    probe_lengths,
    scales,
)
from mlmap.solvers.strategy import WIDE
from mlmap.solvers.trust_region import DIVERGED

TOLERANCE = 1e-4  # standard errors between an accepted point and the optimum, at most
_BLURRED = 0.3  # past this `blur`, a peak is narrower than floating point can resolve
_SPENT = 1e-4  # nats in all, below which a loss may be running down to zero
_MAX_DIAGNOSIS = 3000  # parameters, past which even a doubtful fit gets no dense Hessian

STATUS = {
    "converged": "converged",
    "edge": "boundary",
    "exact": "boundary",
    "wall": "boundary",
    "ridge": "unidentified",
    "flat": "unidentified",
    "separated": "unbounded",
    "spike": "unbounded",
    "stalled": "not_converged",
    "budget": "not_converged",
    "diverged": "not_converged",
}
FAILURES = ("unbounded", "not_converged", "invalid")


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

    @property
    def has_ridge(self) -> bool:
        return self.null is not None and self.null.size > 0

    @property
    def is_level(self) -> bool:
        """Whether the objective stays level along every direction that is no bowl."""
        return self.status == "unidentified"

    @property
    def is_sketch(self) -> bool:
        """Whether, for want of a dense Hessian, one direction stands for the whole ridge."""
        return self.root is None and self.has_ridge

    def with_edge(self, cause: str, root: Any, loose: Array, axes: Any = ()) -> Verdict:
        """Return the verdict with further `loose` directions, which the new `root` leaves out."""
        none = loose[:, :0]
        return Verdict(
            cause if self.cause in ("converged", "edge") else self.cause,
            root,
            np.hstack([loose, none if self.loose is None else self.loose]),
            none if self.null is None else self.null,
            np.union1d(self.axes, axes).astype(int),
        )


class Outcome(NamedTuple):
    """A point with its verdict."""

    x: Array
    value: float  # the negative log-posterior
    verdict: Verdict
    witness: Point  # the smooth objective, evaluated at or beside `x`
    peak: Array
    free: Array | None = None  # the coordinates that the verdict is about, if not all
    kinked: bool = False  # whether the optimum is on a kink, where curvature means nothing

    @property
    def is_regular(self) -> bool:
        """Whether it is a strict, smooth optimum in few enough coordinates for a dense Hessian."""
        smooth = self.free is None and not self.kinked
        return self.verdict.status == "converged" and smooth and len(self.x) <= WIDE

    def restart(self, origin: Array) -> Array:
        """Return `x` as the next start, with any part that ran to an edge back at the `origin`."""
        if self.verdict.cause != "edge":
            return self.x
        gone = np.flatnonzero(self.verdict.loose.any(1))
        gone = gone if self.free is None else self.free[gone]
        start = self.x.copy()
        start[gone] = origin[gone]
        return start


def judge(
    problem: Problem,
    objective: Objective,
    solution: Solution,
    unit: float,
    part: Held | None = None,
) -> Verdict:
    """Diagnose `solution`, a point of `objective` that a solver reached from the problem's start.

    The objective is the problem's own, or one of the coordinates that `part` leaves free.
    """
    point, case = solution.point, _Case(problem, objective, solution.peak, unit, part)
    if solution.collapsed:
        return case.spike(point, sharp=True)
    if solution.witness is not None:
        return Verdict("converged")
    if not point.finite:
        return Verdict("diverged", axes=np.arange(objective.size))
    if len(axes := case.separating(point)):
        return Verdict("separated", axes=axes)
    if point.hessian is None and objective.size > WIDE:
        found = wide.split_wide(objective, solution, case.origin, unit, case.tolerance)
        if found is True:
            return Verdict("converged")
        if objective.size > _MAX_DIAGNOSIS:
            if found is False:
                return case.spike(point) if case.has_diverged(point) else case.stalled(point)
            return case.stationary(point, found)
        point = objective.expand(point.x)
        if found and (parts := wide.split_apart(point, solution.peak, found)):
            return case.stationary(point, parts)
    return case.dense(
        objective.expand(point.x) if point.hessian is None else point, solution.passed
    )


def strict_root(
    objective: Objective, point: Point, unit: float, passed: Sequence[Point] = ()
) -> Array | None:
    """Return the root of the inverse Hessian, if `point` is plainly a strict minimum."""
    root = whiten(point.hessian)
    if root is None or blur(point) > _BLURRED:
        return None
    slopes = (point.gradient @ root).tolist()
    if not math.hypot(*slopes) <= TOLERANCE * unit**0.5 / 50:
        return None
    slope = max(map(abs, slopes), default=0.0)
    if is_witnessed(point, root, passed, slope):
        return root
    return root if is_quadratic(objective, point, root, probe_lengths(slope, unit)) else None


class _Case:
    """One objective under examination."""

    def __init__(
        self, problem: Problem, objective: Objective, peak: Array, unit: float, part: Held | None
    ) -> None:
        self.problem, self.objective, self.peak, self.unit = problem, objective, peak, unit
        self.tolerance = TOLERANCE * unit**0.5
        self.part, self.free = part, np.arange(objective.size) if part is None else part.free
        self.origin = problem.start[self.free]

    def whole(self, x: Array) -> Array:
        return x if self.part is None else self.part.embed(x)

    def separating(self, point: Point) -> Array:
        """Return the coordinates that have lost their curvature to complete separation, if any.

        Then the loss is spent, and only the length of the unconstrained values spends it.
        """
        if not 0 <= point.value < _SPENT * self.unit:
            return _empty()
        objective, ray = self.objective, point.x * ~self.problem.layout.constrained[self.free]
        back, *onward = (objective.slope(point.x + k * ray).value for k in (-0.999, 1, 9))
        if not (back > 0.1 * self.unit and all(0 <= value <= point.value for value in onward)):
            return _empty()
        bends = abs(objective.curvature(point.x).diagonal())
        return np.flatnonzero(bends**0.5 <= geometry.FADED * self.peak)

    def dense(self, point: Point, passed: Sequence[Point]) -> Verdict:
        objective, unit = self.objective, self.unit
        if not point.finite:
            return self.stalled(point._replace(hessian=None))
        if (root := strict_root(objective, point, unit, passed)) is not None:
            return Verdict("converged", root)
        if blur(point) > _BLURRED:
            return self.spike(point)
        noise = geometry.jitter(objective, point)

        def is_level(basis: Array, tolerance: float) -> bool:
            slope, *rounding = np.linalg.norm(np.vstack([point.gradient, noise]) @ basis, axis=1)
            return bool(slope <= max(tolerance, 4 * max(rounding) * (max(rounding) < 100)))

        # Rounding in a likelihood can halt a runaway direction a little before its limit.
        own = geometry.own_spectrum(objective, point)
        yardsticks = geometry.yardsticks(point, own)
        if not is_level(yardsticks, 100 * self.tolerance):
            steep = not is_level(yardsticks, 0.5 * unit**0.5)
            return self.spike(point) if steep and self.has_diverged(point) else self.stalled(point)
        parts = geometry.split(objective, point, own, self.origin, self.peak, unit, noise)
        if not is_level(parts.regular, self.tolerance):
            return self.stalled(point)
        if not parts.loose.size:
            return Verdict("converged", parts.regular)
        return self.stationary(point, parts)

    def stationary(self, point: Point, parts: geometry.Split) -> Verdict:
        """Tell apart the ways in which a point with no slope can fail to be a strict optimum."""
        shape, where = geometry.explore(self.objective, point, parts, self.peak, self.unit)
        root = parts.regular if point.hessian is not None else None
        if shape == "downhill":
            return Verdict("stalled", axes=parts.axes, better=where)
        if shape in ("level", "flat_bottomed"):
            cause = "ridge" if shape == "level" else "flat"
            return Verdict(cause, root, parts.loose, parts.loose, parts.axes)
        # The rest have no limit if nothing is left, or if every row is predicted with certainty.
        certain = abs(self.problem.likelihood.slope(self.whole(point.x)).value) < 1e-8 * self.unit
        involved = abs(parts.loose).max(1) > 0
        unlimited = (involved & ~self.problem.layout.constrained[self.free]).any()
        hopeless = unlimited and (certain or (root is not None and not root.size))
        cause = "separated" if hopeless else "edge"
        better = where if shape == "plateau" else None
        return Verdict(cause, root, parts.loose, parts.null, parts.axes, better)

    def far_gone(self, point: Point) -> Array:
        """Return the coordinates that have run out of numbers, or up against their constraint."""
        constrained = self.problem.layout.constrained[self.free]
        return (abs(point.x) > DIVERGED) | (constrained & (abs(point.x - self.origin) > 25))

    def has_diverged(self, point: Point) -> bool:
        blurred = blur(point, self.peak) > _BLURRED
        return bool(
            blurred or max(self.peak.max(), -point.value) > DIVERGED or self.far_gone(point).any()
        )

    def spike(self, point: Point, sharp: bool = False) -> Verdict:
        """Diagnose a likelihood that grows without limit: in every row, or only in some."""
        if max(abs(point.x).max(), -point.value) > DIVERGED:
            return Verdict("spike", axes=np.flatnonzero(abs(point.x) > 1e-3 * abs(point.x).max()))
        axes = geometry.spike_coordinates(self.objective, point, self.origin, self.unit)
        # Under heavy tails a coefficient that is only pinned by a spike seems to carry it too.
        if (
            self.problem.nearly_convex
            and (own := self.problem.layout.constrained[self.free[axes]]).any()
        ):
            axes = axes[own]
        onward = point.x.copy()
        onward[axes] += 0.05 * (point.x - self.origin)[axes]
        blocked = np.inf > self.objective.slope(onward).value > point.value + self.unit
        blurred = blur(point, self.peak if point.hessian is None else None) > _BLURRED
        sharp = sharp or blurred or bool(self.far_gone(point)[axes].any())
        if not len(axes) or (blocked and not sharp):
            return self.stalled(point)
        backed = point.x.copy()
        backed[axes] = self.origin[axes]
        likelihood = self.problem.likelihood
        # At the very tip a row's own rounding counts against it, so look a little short of it too.
        places = (point.x, point.x + (backed - point.x) / 5, backed)
        after, short, before = (likelihood.counted_log_densities(self.whole(x)) for x in places)
        gains = np.fmax(after, short) - before
        finite = abs(self.problem.layout.values(self.whole(point.x))).max() < DIVERGED
        if not (len(gains) > 1 and finite and (gains > 3).all()):
            return Verdict("spike", axes=axes)
        return self.exact(point, axes, backed)

    def exact(self, point: Point, axes: Array, backed: Array) -> Verdict:
        """Find what an exact fit leaves undetermined. `backed` has its `axes` at their start."""
        rest = np.setdiff1d(np.arange(len(point.x)), axes)
        if len(rest) > _MAX_DIAGNOSIS:
            first = next(wide.flat_directions(self.objective, backed, rest, self.unit), None)
            null = np.zeros((len(backed), 0)) if first is None else first[:, None]
            return Verdict("exact", None, null, null, axes)
        held = self.objective.restricted(point.x, rest)
        found = geometry.by_rank(held, held.expand(point.x[rest]))
        root, null = (placed(part, rest, len(point.x)) for part in found)
        return Verdict("exact", root, null, null, axes)

    def stalled(self, point: Point) -> Verdict:
        """Name the coordinates that still have most to gain."""
        scale = self.peak if point.hessian is None else scales(point.hessian)
        pull = abs(point.gradient) / filled(scale, point.x)
        return Verdict("stalled", axes=np.flatnonzero(~(pull < 0.1 * pull.max(initial=0.0))))
