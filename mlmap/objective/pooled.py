"""A likelihood whose rows are in parts: the chunks of a stream, or the shares of processes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from mlmap.objective.base import Array, Curvature, Likelihood, Objective, Point
from mlmap.objective.team import Team


class PooledLikelihood(Likelihood):
    """The sum of `parts`, which may be read anew at each call, over a team of processes.

    `sample` returns a stand-in for this process's rows from about every so many, or None.
    """

    weights, in_memory = None, False

    def __init__(
        self,
        parts: Callable[[], Iterable[Likelihood]],
        sample: Callable[[int], Any],
        size: int,
        counts: tuple[float, float],
        team: Team,
    ) -> None:
        self.parts, self.sample, self.size, self.counts, self.team = (
            parts,
            sample,
            size,
            counts,
            team,
        )
        self.n_rows = int(counts[0]) or None

    @property
    def total_weight(self) -> float | None:
        return self.counts[1] or None

    def _sum(
        self, x: Array, function: Callable[[Any], Array], shape: Any, parts: Any = None
    ) -> Array:
        result = np.zeros(shape)
        for part in self.parts() if parts is None else parts:
            result += function(part)
        return self.team.sum(result, x)

    def slope(self, x: Array) -> Point:
        def packed(part: Likelihood) -> Array:
            point = part.slope(x)
            return np.append(point.gradient, point.value)

        sums = self._sum(x, packed, self.size + 1)
        return Point(x, float(sums[-1]), sums[:-1])

    def expand(self, x: Array) -> Point:
        def packed(part: Likelihood) -> Array:
            point = part.expand(x)
            return np.concatenate([[point.value], point.gradient, point.hessian.ravel()])

        value, gradient, hessian = np.split(
            self._sum(x, packed, 1 + self.size + self.size**2), [1, 1 + self.size]
        )
        return Point(x, float(value[0]), gradient, hessian.reshape(self.size, self.size))

    def curvature(self, x: Array) -> Curvature:
        parts = self.parts()
        kept = [part.curvature(x) for part in parts] if isinstance(parts, list) else None

        def summed(function: Callable[[Curvature], Array], shape: Any) -> Array:
            return self._sum(
                x, function, shape, (p.curvature(x) for p in self.parts()) if kept is None else kept
            )

        return Curvature(
            lambda directions: summed(lambda part: part.times(directions), directions.shape),
            lambda: summed(lambda part: part.diagonal(), self.size),
            lambda index: summed(lambda part: part.block(index), (len(index),) * 2),
        )

    def _like(self, parts: Any, sample: Callable[[int], Any]) -> PooledLikelihood:
        return PooledLikelihood(parts, sample, self.size, self.counts, self.team)

    def thinned(self, stride: int) -> Objective | None:
        sample = self.sample(stride)
        if self.team.sum(sample is None):
            return None
        return sample if self.team.size == 1 else self._like(lambda: [sample], sample.thinned)

    def kink_sizes(self, x: Array) -> Array | None:
        part = self.sample(1) or next(iter(self.parts()), None)
        sizes = None if part is None else part.kink_sizes(x)
        found = [
            np.frombuffer(b)
            for b in self.team.gather(b"" if sizes is None else sizes.tobytes())
            if b
        ]
        return np.mean(found, 0) if found else None

    def rounded(self, widths: Array) -> Likelihood:
        return self._like(lambda: (part.rounded(widths) for part in self.parts()), lambda _: None)

    @property
    def costly_curvature(self) -> bool:
        return False  # a pass costs its reading, whatever is computed in it

    def log_densities(self, x: Array) -> Array:
        values = np.concatenate([[], *(part.counted_log_densities(x) for part in self.parts())])
        return np.frombuffer(b"".join(self.team.gather(values.tobytes())))

    def _refuse(self, what: str) -> NoReturn:
        raise ValueError(
            f"{what} needs all the rows in one process's memory, not in a stream or on a cluster."
        )

    def scores(self, x: Array, basis: Array) -> Iterator[tuple[slice, Array]]:
        self._refuse("This")

    def reweighted(self, weights: Array) -> Likelihood:
        self._refuse("Reweighting")

    def as_function(self) -> Any:
        self._refuse("An optax solver")

    def require_independent(self, x: Array, purpose: str) -> None:
        self._refuse(purpose)
