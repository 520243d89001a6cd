"""Energy-based models: any function of a state, read as minus its log-probability."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import logsumexp, softmax

from mlmap.errors import choose, warn, whole
from mlmap.fitting import fit
from mlmap.inference.result import Fit
from mlmap.models.annealing import Bridge, LogPartition, anneal
from mlmap.models.base import (
    Model,
    NeedsCode,
    as_matrix,
    column_names,
    require_cells,
    require_finite,
)
from mlmap.models.spaces import Euclidean, Grid
from mlmap.objective.base import Array
from mlmap.objective.constraints import Marker
from mlmap.objective.parameters import Layout, Shape
from mlmap.objective.staging import by_rows, evaluate
from mlmap.solvers.contrastive import contrastive_divergence
from mlmap.solvers.progress import Progress

MAX_SUMMED = 2**20  # states in a partition function that is summed once
_SWEEPS = 3  # of the chains between two steps of the optimiser

_NO_CLAIM = (
    "Not converged: contrastive divergence ran for {steps:,} steps, and makes no claim to have "
    "reached a maximum."
)


class EnergyModel(Model):
    r"""The distribution :math:`p(x) = e^{-E(x)} / Z` of any energy function.

    Where the states can be summed, the likelihood is exact and `mlmap.fit` maximises it.
    Otherwise the model trains by persistent contrastive divergence, and Z is estimated by
    annealed importance sampling. `exact` and `message` say which.

    Parameters
    ----------
    energy : callable
        ``energy(params, x)``, a number for one state vector x, written with ``jax.numpy``.
    init : pytree
        Starting values, as in `mlmap.fit`.
    values : sequence of numbers or "real", default (0, 1)
        What each entry of a state can be.
    size : int, optional
        The number of entries in a state. With it, the model can be used at `init`, unfitted.
    log_prior : callable or prior, optional
        ``log_prior(params)``, or a prior from `mlmap.priors` on every parameter.
    method : {"auto", "exact", "pcd"}
        How to train. By default exactly, up to 65,536 states.
    optimizer : optax optimiser, optional
        For contrastive divergence. By default Adam, at a rate that falls from 0.02 to zero.
    steps : int, optional
        Of contrastive divergence. By default 3,000, or ten passes over the rows if that is more.
    batch_size : int, default 128
        Rows in each step, and the number of chains.
    seed : int, default 0
    progress : bool, optional
        Whether to show a bar. By default one appears after two seconds.

    Examples
    --------
    >>> import numpy as np
    >>> from mlmap.models import EnergyModel
    >>> def energy(coupling, spins):
    ...     return -coupling * spins[0] * spins[1]
    >>> pairs = [[1, 1], [-1, -1], [1, 1], [1, -1]]
    >>> model = EnergyModel(energy, 0.0, values=(-1, 1)).fit(pairs)
    >>> np.exp(model.log_prob([[1, 1], [1, -1]])).round(6)
    array([0.375, 0.125])
    """

    _settings: ClassVar[tuple[str, ...]] = ("values", "method", "steps", "batch_size")
    _trainable = 2**16  # states in a partition function that is summed at every step

    def __init__(
        self,
        energy: Callable[[Any, Any], Any],
        init: Any,
        *,
        values: Any = (0, 1),
        size: int | None = None,
        log_prior: Any = None,
        method: str = "auto",
        optimizer: Any = None,
        steps: int | None = None,
        batch_size: int = 128,
        seed: int = 0,
        progress: bool | None = None,
    ) -> None:
        super().__init__(seed, progress)
        if not callable(energy) or not (log_prior is None or callable(log_prior)):
            raise TypeError("energy must be a function of (params, x), and log_prior of params.")
        if optimizer is not None and not hasattr(optimizer, "update"):
            raise TypeError(f"optimizer is {optimizer!r}, expected one such as optax.adam(1e-2).")
        self._energy, self._init, self.log_prior, self.optimizer = (
            energy,
            init,
            log_prior,
            optimizer,
        )
        self.values = _checked_values(values)
        self.method = choose("method", method, ("auto", "exact", "pcd"))
        self.steps = steps if steps is None else whole("steps", steps)
        self.batch_size = whole("batch_size", batch_size, 2)
        self.result: Fit | None = None  # the engine's fit, with its errors, after exact training
        if size is not None:
            layout, width = Layout.of(init), whole("size", size)
            self._found = _described(np.array([[-1.0], [1.0]]).repeat(width, 1), None) | {
                "params": evaluate(layout.natural, layout.start),
                "status": "not_converged",
                "message": "Not fitted: the parameters are those of init.",
            }

    # What a model with more structure, such as the RBM, replaces.

    def _start(self, rows: Array) -> tuple[Layout, Callable[[Any], Any]]:
        """Return the layout to train, and the map from its free vector to the parameters."""
        layout = Layout.of(self._init)
        return layout, layout.natural

    def _summed(self) -> tuple[Any, Callable[[Any, Any], Any]]:
        """Return the space to sum over for Z, and the energies of a batch of its states."""
        return self._space(), self._energies

    def _bridge(self) -> Bridge:
        space = self._space()

        def log_density(params: Any, beta: Any, states: Any) -> Any:
            energies = jnp.where(beta > 0, self._energies(params, states), 0.0)
            return (1 - beta) * space.log_base(states) - beta * energies

        def move(params: Any, beta: Any, walk: Any, key: Any) -> Any:
            return space.move(lambda states: log_density(params, beta, states), walk, key)

        return Bridge(space.draw, log_density, move)

    def _completed(self, states: Array, random: np.random.Generator) -> Array:
        """Return whole states, given draws from the space that is summed."""
        return states

    def _fit_exactly(self, rows: Array, counts: Array) -> dict[str, Any]:
        log_z = self._log_z_function()

        def log_likelihood(params: Any, rows: Any) -> Any:
            return -self._energies(params, rows) - log_z(params)

        result = self.result = fit(
            log_likelihood,
            self._init,
            rows,
            log_prior=self.log_prior,
            weights=counts,
            progress=self.progress,
        )
        return {"params": result.params, "status": result.status, "message": result.message}

    # The rest is common to all.

    def _space(self) -> Grid | Euclidean:
        found = self._fitted()
        if self.values == "real":
            return Euclidean(found["centre"], found["spread"])
        return Grid(np.array(self.values), found["width"])

    def _energies(self, params: Any, states: Any) -> Any:
        energies = jax.vmap(lambda x: jnp.asarray(self._energy(params, x), float))(states)
        if energies.ndim != 1:
            raise ValueError(
                f"energy returned shape {energies.shape[1:]} for one state, expected one number."
            )
        return energies

    def _log_z_function(self) -> Callable[[Any], Any]:
        space, energies = self._summed()
        states = space.states(np.arange(space.count))
        return lambda params: jax.nn.logsumexp(-energies(params, jnp.asarray(states)))

    def _check(self, rows: Array) -> Array:
        if self.values != "real":
            expected = " or ".join(f"{value:g}" for value in self.values)
            require_cells(np.isin(rows, self.values), rows, "X", expected)
        return rows

    def fit(self, X: Any) -> Self:
        """Fit to states, the rows of an array or a frame, and return the model."""
        rows = as_matrix(X)
        require_finite(rows, "X")
        draft = copy.copy(self)  # a failure leaves this model as it was
        draft._found, draft.result = _described(self._check(rows), column_names(X)), None
        count = draft._summed()[0].count
        if self.method == "exact" and count > MAX_SUMMED:
            raise ValueError(
                f'method="exact" can sum {MAX_SUMMED:,} states, and this model has more. '
                'Use method="pcd".'
            )
        if self.method == "exact" or (self.method == "auto" and count <= self._trainable):
            draft._found |= draft._fit_exactly(*np.unique(rows, axis=0, return_counts=True))
        else:
            draft._found |= draft._fit_by_contrast(rows)
        draft._found |= {"nobs": len(rows), "total_energy": draft.energy(rows).sum()}
        self._found, self.result = draft._found, draft.result
        return self

    def _fit_by_contrast(self, rows: Array) -> dict[str, Any]:
        import optax

        (layout, natural), bridge = self._start(rows), self._bridge()
        steps = self.steps or max(3000, 10 * len(rows) // self.batch_size)
        optimizer = self.optimizer or optax.adam(optax.cosine_decay_schedule(0.02, steps))

        def loss(x: Any, batch: Any, walk: Any) -> Any:
            # The slope of log Z is minus the mean slope of the energy over the model's own states.
            params = natural(x)
            contrast = self._energies(params, batch).mean() - self._energies(params, walk[0]).mean()
            return contrast - (jnp.sum(self.log_prior(params)) / len(rows) if self.log_prior else 0)

        def move(x: Any, walk: Any, key: Any) -> Any:
            params, keys = natural(x), jax.random.split(key, _SWEEPS)
            return lax.scan(lambda w, key: (bridge.move(params, 1.0, w, key), None), walk, keys)[0]

        walk = bridge.draw(self.batch_size, np.random.default_rng(self.seed))
        with Progress(self.progress, total=steps) as bar:
            x = contrastive_divergence(
                loss,
                move,
                optimizer,
                layout.start,
                walk,
                rows,
                self.batch_size,
                steps,
                self.seed,
                bar,
            )
        params = evaluate(natural, x)
        if not np.isfinite(x).all():
            message = (
                "Not converged: contrastive divergence diverged. Check that the energy is finite "
                "and that exp(-energy) has a finite integral, or lower the optimizer's rate."
            )
            raise self._failure("not_converged", message, **self._fitted(), params=params)
        message = _NO_CLAIM.format(steps=steps)
        if not self.exact:
            message += " log_z and log_prob are estimates, by annealed importance sampling."
        return {"params": params, "status": "not_converged", "message": message}

    @property
    def exact(self) -> bool:
        """Whether Z is a sum over all states. If not, `log_z` and `log_prob` are estimates."""
        return bool(self._summed()[0].count <= MAX_SUMMED)

    @property
    def log_z(self) -> LogPartition:
        """The log of Z, as ``value``, ``stderr`` and ``effective``. Computed on first use."""
        found = self._fitted()
        if "log_z" not in found:
            exact = LogPartition(float(logsumexp(self._log_masses()))) if self.exact else None
            found["log_z"] = tuple(exact or self.estimate_log_z(seed=self.seed))
        return LogPartition(*found["log_z"])

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood of the training data: an estimate unless `exact`."""
        found = self._fitted()
        return float(-found.get("total_energy", np.nan) - found.get("nobs", 0) * self.log_z.value)

    def _log_masses(self) -> Array:
        (space, energies), params = self._summed(), self._fitted()["params"]
        with Progress(self.progress, "summing") as bar:
            parts = []
            for states in space.blocks(2**16):
                parts.append(-by_rows(energies, params, states))
                bar.step()
        return np.concatenate(parts)

    def estimate_log_z(self, chains: int = 128, steps: int = 3000, seed: int = 0) -> LogPartition:
        """Estimate log Z by annealed importance sampling, through `steps` temperatures.

        The estimate tends to be too low, and so `log_prob` too high, if the chains miss a mode.
        A warning says when fewer than ten of them carry the weight.
        """
        random = np.random.default_rng(whole("seed", seed, 0))
        weights = self._annealed(whole("chains", chains, 2), whole("steps", steps), random)[1]
        estimate = LogPartition.from_weights(weights)
        if estimate.effective < min(10, chains / 2):
            warn(
                f"The estimate of log Z rests on {estimate.effective:.1f} of {chains} chains, so "
                "it and its error are unreliable. Call estimate_log_z with more steps."
            )
        return estimate

    def _annealed(self, chains: int, steps: int, random: np.random.Generator) -> tuple[Any, Array]:
        bridge, params = self._bridge(), self._fitted()["params"]
        # Squared, as an energy far steeper than the base's takes over at a small beta.
        betas = np.linspace(0, 1, steps + 1) ** 2
        with Progress(self.progress, "annealing", steps) as bar:
            walk, weights = anneal(bridge, params, bridge.draw(chains, random), betas, random, bar)
        if not np.isfinite(weights.max()):
            raise ValueError("exp(-energy) is zero or infinite wherever the chains went.")
        return walk, weights

    def energy(self, X: Any) -> Array:
        """Return the energy of each row, which is minus its log-probability plus a constant."""
        rows = self._check(self._like_training(X))
        return by_rows(self._energies, self._fitted()["params"], rows)

    def log_prob(self, X: Any) -> Array:
        """Return each row's log-probability: an estimate unless `exact`."""
        return -self.energy(X) - self.log_z.value

    def sample(self, n: int = 1, seed: int | None = None) -> Array:
        """Return `n` states: independent draws if `exact`, else the ends of annealed chains."""
        n = whole("n", n)
        random = np.random.default_rng(self.seed if seed is None else whole("seed", seed, 0))
        if self.exact:
            masses = softmax(self._log_masses())
            states = self._summed()[0].states(random.choice(len(masses), n, p=masses))
            return self._completed(states, random)
        (states, size), weights = self._annealed(max(n, 128), 400, random)
        # The weights put right the shares of the modes, and further moves part the copies.
        walk = states[random.choice(len(states), len(states), p=softmax(weights))], size
        with Progress(self.progress, "sampling", 100) as bar:
            walk = anneal(self._bridge(), self.params, walk, np.ones(101), random, bar)[0]
        return np.array(walk[0][:n])

    def rest(self, start: Any) -> Array:
        """Return the real state of least energy, and so the likeliest, downhill from `start`.

        Entries of `start` may be held with `mlmap.fixed`.
        """
        params, width = self.params, self._fitted()["width"]
        if self.values != "real" or np.shape(getattr(start, "value", start)) != (width,):
            raise ValueError(f'rest needs values="real", and a start with {width} entries.')
        start = start if isinstance(start, Marker) else np.asarray(start)
        return fit(lambda x, _: -self._energy(params, x), start, progress=self.progress).params

    def _state(self) -> dict[str, Any]:
        _ = self.log_z
        state = super()._state()
        layout = Layout.of(state["found"]["params"])  # any pytree, in containers that can be saved
        found = state["found"] | {"params": (layout.shape.as_data(), layout.start)}
        return state | {"found": found} | (self.result._state() if self.result else {})

    @classmethod
    def _restored(cls, state: dict[str, Any], **given: Any) -> Self:
        shape, values = state["found"]["params"]
        params = Shape.from_data(shape).unflatten(values)
        settings = state["settings"] | cls._code(state, params, given.get("function"))
        model = super()._restored(
            {"settings": settings, "found": state["found"] | {"params": params}}
        )
        model.result = Fit._restored(state) if "record" in state else None
        return model

    @staticmethod
    def _code(state: dict[str, Any], params: Any, function: Any) -> dict[str, Any]:
        """Return the constructor's arguments that are not plain data."""
        if function is None:
            raise NeedsCode(
                "A file does not hold the energy function. Open this model with "
                "mlmap.load(path, function=energy)."
            )
        return {"energy": function, "init": params}


def _checked_values(values: Any) -> Any:
    if isinstance(values, str):
        return choose("values", values, ["real"])
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all() or len(np.unique(array)) < 2:
        raise ValueError(f'values is {values!r}, expected "real" or two or more numbers.')
    return tuple(np.unique(array).astype(float).tolist())


def _described(rows: Array, columns: list[str] | None) -> dict[str, Any]:
    """Return what the spaces need to know of the training rows."""
    spread = rows.std(0)
    centre, spread = rows.mean(0), np.where(spread > 0, spread, 1.0)
    return {"columns": columns, "width": rows.shape[1], "centre": centre, "spread": spread}
