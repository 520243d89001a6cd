"""The kinds of component that a mixture can have: multivariate normals, or any family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from mlmap.families.family import Family
from mlmap.families.links import LINKS, forms
from mlmap.families.supports import SUPPORTS
from mlmap.models.base import require_cells
from mlmap.objective.base import Array, Likelihood
from mlmap.objective.constraints import covariance, interval
from mlmap.objective.parameters import Layout
from mlmap.objective.special import HALF_LOG_2PI
from mlmap.objective.staging import evaluate

type Metric = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Normals:
    """Normal components, each with a full covariance."""

    continuous = True

    def check(self, rows: Array) -> None:
        """Accept any finite rows."""

    def log_densities(self, params: Any, rows: Any) -> Any:
        """Return each component's log-density of each row, as (components, rows)."""
        factors = jnp.linalg.cholesky(params["covariance"])
        identity = jnp.broadcast_to(jnp.eye(rows.shape[1]), factors.shape)
        inverses = solve_triangular(factors, identity, lower=True)
        # One product serves all components. Centring first keeps the digits of far-off rows.
        centre = lax.stop_gradient(params["mean"].mean(0))
        shifts = jnp.einsum("kij,kj->ki", inverses, params["mean"] - centre)
        maps = jnp.concatenate([inverses, -shifts[..., None]], 2)
        whitened = maps @ jnp.vstack([(rows - centre).T, jnp.ones(len(rows))])
        volumes = (jnp.log(jnp.diagonal(factors, axis1=1, axis2=2)) + HALF_LOG_2PI).sum(1)
        return jnp.full(rows.shape[1], -0.5) @ whitened**2 - volumes[:, None]

    def start(self, groups: list[Array]) -> dict[str, Any]:
        """Return natural values that suit each group of rows."""
        means = np.array([group.mean(0) for group in groups])
        squares = np.array([(group - m).T @ (group - m) for group, m in zip(groups, means)])
        counts = np.array([len(group) for group in groups])[:, None, None]
        # A few rows' worth of the pooled covariance keeps a small group's from being singular.
        pooled = (squares.sum(0) + np.diag(means.var(0)) * 1e-9) / counts.sum()
        pooled += 1e-9 * np.diag(pooled.diagonal())
        return {"mean": means, "covariance": (squares + 2 * pooled) / (counts + 2)}

    def marked(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return natural values with their constraints."""
        return {"mean": params["mean"], "covariance": covariance(params["covariance"])}

    def metric(self, layout: Layout, likelihood: Likelihood, natural: Callable[..., Any]) -> Metric:
        """Return the inverse of the information there would be if each row's component were known.

        With it, the solver's first step is close to one of EM, whatever the units.
        """
        k, width = layout.leaves[1].shape
        lower, diagonal = np.tril_indices(width), np.eye(width, dtype=bool)

        @lru_cache(16)  # each step of each search asks twice
        def factored(x: bytes) -> tuple[Any, Array]:
            params = natural(np.frombuffer(x))
            return params, np.linalg.cholesky(params["covariance"])

        def times(x: Array, slope: Array) -> Array:
            try:
                params, factors = factored(x.tobytes())
            except np.linalg.LinAlgError:  # a component has collapsed, which ends the search
                return slope * np.nan
            by_weight, by_mean, by_factor = (slope[part] for part in layout.free_slices)
            counts = params["weights"][:, None] * likelihood.total_weight
            means = (params["covariance"] @ by_mean.reshape(k, width, 1))[..., 0] / counts
            # A factor L moves as L E, where the entries of the triangle E are uncorrelated.
            units, slopes = np.where(diagonal, factors, 1.0), np.zeros(factors.shape)
            slopes[:, *lower] = by_factor.reshape(k, -1)
            changes = np.tril(factors.mT @ (slopes / units)) / (1 + diagonal)
            moves = (factors @ changes / units)[:, *lower] / counts
            odds = by_weight / counts[:-1, 0] + by_weight.sum() / counts[-1]
            return np.concatenate([odds, means.ravel(), moves.ravel()])

        return times


class Members:
    """Components from one family. Within a component, the columns are independent."""

    def __init__(self, family: Family, trials: int | None) -> None:
        self.family, self.known = family, {} if trials is None else {"trials": float(trials)}
        self.support = SUPPORTS[family.support or "real"]
        self.continuous = family.support is not None and not self.support.discrete

    def check(self, rows: Array) -> None:
        """Raise if the family cannot give one of these values."""
        name, trials = self.family.name, self.known.get("trials", np.inf)
        require_cells(self.support.holds(rows), rows, "X", f"{self.support.text} for {name}")
        require_cells(rows <= trials, rows, "X", f"at most trials, {trials:g}")

    def log_densities(self, params: Any, rows: Any) -> Any:
        """Return each component's log-density of each row, as (components, rows)."""

        def one(cell: Any, y: Any) -> Any:
            values = dict(self.known)
            for name, value in cell.items():
                values |= forms(name, LINKS["identity"], value)
            return self.family.call(self.family.log_prob, values, y)

        cells = {name: params[name].reshape(-1, rows.shape[1]) for name in self.family.links}
        over_rows = jax.vmap(one, (None, 0))
        return jax.vmap(jax.vmap(over_rows), (0, None))(cells, rows.T).sum(1)

    def start(self, groups: list[Array]) -> dict[str, Any]:
        """Return natural values that suit each group of rows."""
        found = [[self._suited(column) for column in group.T] for group in groups]
        values = {n: np.array([[c[n] for c in row] for row in found]) for n in self.family.links}
        return {name: v[:, 0] if v.shape[1] == 1 else v for name, v in values.items()}

    def _suited(self, y: Array) -> dict[str, float]:
        family = self.family
        given = dict(family.call(family.start, self.known, y)) if family.start else {}
        open_names = [name for name in family.links if name not in given]
        if not open_names:
            return given
        # With no rule to go by, take the likeliest mix of the sizes that the rows suggest.
        mean, spread = y.mean(), y.std() or 1.0
        sizes = [mean, spread, 1 / (mean or 1.0), 1 / spread, 0.5, 1.0, 1.5]
        random, trials = np.random.default_rng(0), {}
        for name, link in family.links.items():
            low, high = LINKS[link].bounds
            options = [given[name]] if name in given else [v for v in sizes if low < v < high]
            trials[name] = random.choice(options, 256)
        sample = y[np.linspace(0, len(y) - 1, 64).astype(int), None]
        totals = evaluate(self.log_densities, trials, sample).sum(1)
        best = np.where(np.isfinite(totals), totals, -np.inf).argmax()
        return {name: values[best] for name, values in trials.items()}

    def marked(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return natural values with their constraints."""
        marked = {}
        for name, link in self.family.links.items():
            low, high = LINKS[link].bounds
            # A value that ran to its limit is set back to where derivatives keep their digits.
            gap = 1e-9 if high - low == 1 else 1e-60
            inside = np.clip(params[name], low + gap, high - gap)
            marked[name] = inside if low == -high else interval(inside, low, high)
        return marked

    def metric(self, layout: Layout, likelihood: Likelihood, natural: Callable[..., Any]) -> Metric:
        """Return the reciprocal of the curvature of each coordinate at the start."""
        bends = likelihood.curvature(layout.start).diagonal()
        sizes = 1 / np.where(layout.constrained, np.maximum(bends, 1.0), bends)
        return lambda _, slope: sizes * slope
