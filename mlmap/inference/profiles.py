"""Profile likelihoods, of a parameter or of any function of the parameters.

The quantity is pulled towards a value by a stiff spring and all else is refitted. Wherever it
comes to rest lies exactly on the profile, and the spring's tension is the profile's slope.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlmap.errors import warn
from mlmap.inference.nearby import nearby_optimum
from mlmap.inference.problem import Options
from mlmap.inference.search import search
from mlmap.inference.solved import Solved
from mlmap.inference.verdict import Outcome
from mlmap.objective.base import Array, Curvature, Objective, Point, add_points
from mlmap.objective.roots import square_root
from mlmap.solvers.local import filled
from mlmap.solvers.progress import Progress

_STIFFNESS = 100.0  # times the profile's own curvature at its top


class Spring(Objective):
    """Half of `stiffness` times the squared distance of a quantity from `anchor`."""

    def __init__(self, quantity: Objective, anchor: float, stiffness: float) -> None:
        self.quantity, self.anchor, self.stiffness = quantity, anchor, stiffness
        self.size = quantity.size

    def _chain(self, point: Point) -> Point:
        stretch = point.value - self.anchor
        tension, hessian = self.stiffness * stretch, point.hessian
        if hessian is not None:
            hessian = tension * hessian + self.stiffness * np.outer(point.gradient, point.gradient)
        return Point(point.x, tension * stretch / 2, tension * point.gradient, hessian)

    def slope(self, x: Array) -> Point:
        return self._chain(self.quantity.slope(x))

    def expand(self, x: Array) -> Point:
        return self._chain(self.quantity.expand(x))

    def curvature(self, x: Array) -> Curvature:
        point, inner = self.quantity.slope(x), self.quantity.curvature(x)
        tension, lever = (
            self.stiffness * (point.value - self.anchor),
            self.stiffness**0.5 * point.gradient,
        )
        return Curvature(
            lambda directions: (
                tension * inner.times(directions) + np.outer(lever, lever @ directions)
            ),
            lambda: lever**2,
            lambda index: tension * inner.block(index) + np.outer(lever[index], lever[index]),
        )


class Rest(NamedTuple):
    """A point on the profile."""

    value: float  # of the quantity
    fall: float  # in log-posterior, from the top
    slope: float  # of the fall
    x: Array


class Profile:
    """The profile of `quantity`, a function of the free vector, in a solved problem."""

    def __init__(self, solved: Solved, quantity: Objective, progress: Progress) -> None:
        self.solved, self.quantity, self.progress = solved, quantity, progress
        point = quantity.slope(solved.x)
        self.top = self.last = Rest(point.value, 0.0, 0.0, solved.x)
        root = np.nan_to_num(solved.information(None)[0])  # NaN where there are no errors
        self.error = float(np.linalg.norm(point.gradient @ root))
        self.tangent = root @ (point.gradient @ root) / (self.error**2 or 1.0)
        self.open_sides: tuple[int, ...] = ()
        verdict = solved.verdict
        if np.linalg.norm(point.gradient @ solved.embedded(verdict.loose)) > self.error:
            # No standard error to go by: use what one row's curvature was at its greatest.
            peak = filled(solved.outcome.peak, solved.x[solved.free])
            one_row = np.sqrt(solved.problem.likelihood.total_weight or 1.0) / peak
            self.error = float(np.linalg.norm(point.gradient[solved.free] * one_row))
            heading = point.value - quantity.slope(solved.problem.start).value
            self.open_sides = (int(np.sign(heading)),) if verdict.cause == "edge" else ()
        self.error = self.error or 1e-2 * (abs(point.value) or 1.0)

    def rest(self, value: float, slope: float, start: Array, width: float = np.inf) -> Rest | None:
        """Return the point of the profile near `value`, where `slope` is expected, or None.

        The profile may be known to be no wider than `width`, where its error is only a guess.
        """
        stiffness = _STIFFNESS / min(self.error, width or np.inf) ** 2
        spring = Spring(self.quantity, value + slope / stiffness, stiffness)
        problem, top = self.solved.problem, self.solved.outcome
        pulled = replace(
            problem, priors=[*problem.priors, spring], start=start, nearly_convex=True, warm=True
        )
        self.progress.step()
        # From the top, the quadratic model knows the way.
        guess = start + (value - self.top.value) * self.tangent if start is self.top.x else start
        found: Point | Outcome | None = nearby_optimum(replace(pulled, start=guess), top)
        if found is None:
            found = search(pulled, Options(), Progress(False))
            if found.verdict.status == "not_converged":
                return None
        x, reached = found.x, self.quantity.slope(found.x).value
        stored = stiffness * (spring.anchor - reached) ** 2 / 2  # if large, it costs digits
        fall = (found.value - stored if stored < 1 else problem.value(x)) - top.value
        if fall < -1e-3:
            raise ValueError(
                f"Profiling found a log-posterior higher by {-fall:.3g}, so this fit is only a "
                "local maximum. Refit with starts=10 or from another init."
            )
        self.last = Rest(reached, max(fall, 0.0), stiffness * (spring.anchor - reached), x)
        return self.last

    def limit(self, side: int, cut: float) -> float:
        """Return where the profile has fallen by `cut` on this side (-1 or 1), or an infinity."""
        if side in self.open_sides:
            return side * np.inf
        goal, centre, inner = np.sqrt(2 * cut), self.top.value, self.top
        distance, rate, outer = goal * self.error, 1 / self.error, np.inf
        for _ in range(60):
            rest = self.rest(centre + side * distance, side * goal * rate, inner.x, outer)
            guess = np.nan
            if rest is None:
                outer = distance
            else:
                # The signed root of the fall is nearly linear, so Newton's method is quick on it.
                root, reached = np.sqrt(2 * rest.fall), side * (rest.value - centre)
                rate = max(side * rest.slope / root, 0.0) if root > 1e-4 else 0.0
                guess = reached + (goal - root) / rate if rate else np.inf
                if abs(goal - root) < 3e-4 and rate:
                    return float(centre + side * guess)
                if root > goal:
                    outer = reached
                elif outer == np.inf and self._has_levelled(rest, inner, distance, reached):
                    return side * np.inf if reached > distance / 2 else rest.value
                else:
                    inner = rest
            known = side * (inner.value - centre)
            if (
                outer - known < 1e-7 * self.error
            ):  # a cliff, or a wall beyond which nothing is finite
                return inner.value
            fallback = (known + outer) / 2 if outer < np.inf else 3 * distance
            distance = guess if known < guess < min(outer, 3 * distance) else fallback
        warn("A profile limit could not be found and is NaN. Try method='bootstrap'.")
        return np.nan

    def _has_levelled(self, rest: Rest, inner: Rest, distance: float, reached: float) -> bool:
        """Whether the profile has stopped falling, or the quantity has met the end of its range."""
        settled = rest.fall - inner.fall < 1e-6 and distance > 20 * self.error
        on_plateau = bool(self.open_sides) and distance < 1e3 * self.error
        cornered = reached < distance / 2 and abs(rest.value - inner.value) < 1e-6 * self.error
        return cornered or (settled and not on_plateau) or reached > 1e8 * self.error

    def span(self, count: int) -> Array:
        """Return evenly spaced values that cover three standard deviations on each side."""
        low, high = (self.limit(side, 4.5) for side in (-1, 1))
        reach = 10 * self.error
        if np.isfinite(low) != np.isfinite(high):
            return np.linspace(
                *((low, low + reach) if np.isfinite(low) else (high - reach, high)), count
            )
        ends = (low, high) if np.isfinite(low) else (self.top.value - reach, self.top.value + reach)
        return np.linspace(*ends, count)

    def falls(self, values: Array) -> Array:
        """Return the fall at each value, working outwards from the top."""
        falls = np.full(len(values), np.nan)
        last = {True: self.top, False: self.top}
        for i in np.argsort(abs(values - self.top.value)):
            side = bool(values[i] > self.top.value)
            rest: Rest | None = last[side]
            for _ in range(20):
                rest = rest and self.rest(values[i], rest.slope, rest.x)
                if rest is None:
                    break
                if abs(values[i] - rest.value) < 1e-4 * self.error:
                    falls[i], last[side] = rest.fall + rest.slope * (values[i] - rest.value), rest
                    break
        return falls


def contour(
    solved: Solved, pair: Sequence[Objective], cut: float, count: int, progress: Progress
) -> Array:
    """Return points at which the joint profile of two quantities has fallen by `cut`.

    Each is the furthest point in one direction: a profile limit of a mixture of the two.
    """
    slopes = (
        np.array([quantity.slope(solved.x).gradient for quantity in pair])
        @ solved.information(None)[0]
    )
    mixing = square_root(slopes @ slopes.T, inverse=True)  # so that the points are evenly spread
    points = []
    for angle in np.linspace(0, 2 * np.pi, count, endpoint=False):
        shares = mixing @ [np.cos(angle), np.sin(angle)]
        profile = Profile(solved, _Mixed(pair, shares), progress)
        reached = np.isfinite(profile.limit(1, cut))
        points.append(
            [quantity.slope(profile.last.x).value if reached else np.nan for quantity in pair]
        )
    return np.array([*points, points[0]])


class _Mixed(Objective):
    """A weighted sum of quantities."""

    def __init__(self, quantities: Sequence[Objective], shares: Array) -> None:
        self.pairs, self.size = list(zip(quantities, shares)), quantities[0].size

    def slope(self, x: Array) -> Point:
        return self.expand(x)._replace(hessian=None)

    def expand(self, x: Array) -> Point:
        return add_points(
            [Point(x, *(share * part for part in q.expand(x)[1:])) for q, share in self.pairs]
        )

    def curvature(self, x: Array) -> Curvature:
        hessian = self.expand(x).hessian
        return Curvature(
            hessian.__matmul__, hessian.diagonal, lambda index: hessian[np.ix_(index, index)]
        )
