"""The restricted Boltzmann machine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, logit

from mlmap.errors import whole
from mlmap.models import penalty
from mlmap.models.annealing import Bridge
from mlmap.models.energy import EnergyModel
from mlmap.models.spaces import Grid
from mlmap.objective.base import Array, Sum
from mlmap.objective.parameters import Layout
from mlmap.objective.special import log_sigmoids, sigmoid
from mlmap.objective.staging import evaluate
from mlmap.priors import Normal, Prior
from mlmap.reading import likelihood_of
from mlmap.solvers.lasso import Lasso
from mlmap.solvers.limited_memory import limited_memory
from mlmap.solvers.progress import Progress

_BIASES = Normal(scale=10.0)  # keeps finite the bias of a unit that is never on


def _softplus(x: Any) -> Any:
    return -log_sigmoids(x)[1]


def _free_energy(params: Any, visible: Any) -> Any:
    """Return the energy of visible states, with the hidden units summed out."""
    inputs = params["hidden"] + visible @ params["weights"]
    return -visible @ params["visible"] - _softplus(inputs).sum(-1)


def _mirrored(params: Any) -> Any:
    """Return the same machine with its layers swapped."""
    weights = params["weights"].T
    return {"visible": params["hidden"], "hidden": params["visible"], "weights": weights}


def _flips(key: Any, log_odds: Any) -> Any:
    # Random bits are most of the cost of a sweep, and 24 of them are enough for a coin.
    return (jax.random.uniform(key, log_odds.shape, jnp.float32) < sigmoid(log_odds)).astype(float)


class RBM(EnergyModel):
    r"""A restricted Boltzmann machine: :math:`E(v, h) = -a \cdot v - b \cdot h - v^T W h`.

    Both layers are binary. Z is exact if one of them has at most 20 units, and by default
    training is exact if one has at most 10. Otherwise see `EnergyModel`, whose methods it has.

    Parameters
    ----------
    n_hidden : int, default 16
    prior : Normal, Laplace or ElasticNet, default ``Normal(scale=1.0)``
        On the weights. The biases have ``Normal(scale=10.0)``.
    method, optimizer, steps, batch_size, seed, progress
        As in `EnergyModel`.

    Examples
    --------
    >>> import numpy as np
    >>> from mlmap.models import RBM
    >>> model = RBM(n_hidden=2).fit([[1, 1, 0], [0, 0, 1]] * 100)
    >>> np.exp(model.log_prob([[1, 1, 0], [1, 0, 1]])).round(1), model.exact
    (array([0.5, 0. ]), True)
    """

    _settings = ("n_hidden", "method", "steps", "batch_size")
    _trainable = 2**10

    def __init__(
        self,
        n_hidden: int = 16,
        *,
        prior: Prior | None = None,
        method: str = "auto",
        optimizer: Any = None,
        steps: int | None = None,
        batch_size: int = 128,
        seed: int = 0,
        progress: bool | None = None,
    ) -> None:
        self.n_hidden, self.prior = whole("n_hidden", n_hidden), penalty.checked(prior)
        super().__init__(
            _free_energy,
            None,
            log_prior=self._log_prior,
            method=method,
            optimizer=optimizer,
            steps=steps,
            batch_size=batch_size,
            seed=seed,
            progress=progress,
        )

    def transform(self, V: Any) -> Array:
        """Return the probability that each hidden unit is on, given each row."""
        rows, params = self._check(self._like_training(V)), self._fitted()["params"]
        return expit(params["hidden"] + rows @ params["weights"])

    def _log_prior(self, params: Any) -> Any:
        return self.prior(params["weights"]) + _BIASES([params["visible"], params["hidden"]])

    @property
    def _rates(self) -> Array:
        """How often each visible unit is on, kept clear of 0 and 1."""
        return np.clip(self._fitted()["centre"], 0.005, 0.995)

    def _start(self, rows: Array) -> tuple[Layout, Callable[[Any], Any]]:
        rates, shape = self._rates, (rows.shape[1], self.n_hidden)
        weights = 0.05 * np.random.default_rng(self.seed).standard_normal(shape)
        layout = Layout.of(
            {"visible": logit(rates), "hidden": np.zeros(shape[1]), "weights": weights}
        )

        def natural(x: Any) -> Any:
            # Weights act on centred units, so that learning one does not upset the biases.
            centred = layout.natural(x)
            weights = centred["weights"]
            visible, hidden = (
                centred["visible"] - weights.sum(1) / 2,
                centred["hidden"] - rates @ weights,
            )
            return {"visible": visible, "hidden": hidden, "weights": weights}

        return layout, natural

    @property
    def _sums_hidden(self) -> bool:
        return bool(self.n_hidden < self._fitted()["width"])

    def _summed(self) -> tuple[Any, Callable[[Any, Any], Any]]:
        if not self._sums_hidden:
            return self._space(), _free_energy
        return Grid(np.arange(2.0), self.n_hidden), lambda p, h: _free_energy(_mirrored(p), h)

    def _completed(self, states: Array, random: np.random.Generator) -> Array:
        if not self._sums_hidden:
            return states
        params = self._fitted()["params"]
        chances = expit(params["visible"] + states @ params["weights"].T)
        return (random.random(chances.shape) < chances).astype(float)

    def _bridge(self) -> Bridge:
        """Lead from independent units by way of other RBMs, each of which a layer can sample."""
        rates, n_hidden = self._rates, self.n_hidden
        log_z = n_hidden * np.log(2) - np.log1p(-rates).sum()

        def blend(params: Any, beta: Any) -> Any:
            scaled = {name: beta * value for name, value in params.items()}
            return scaled | {"visible": scaled["visible"] + (1 - beta) * logit(rates)}

        def draw(n: int, random: np.random.Generator) -> Any:
            return (random.random((n, len(rates))) < rates).astype(float), np.ones(())

        def log_density(params: Any, beta: Any, states: Any) -> Any:
            return -_free_energy(blend(params, beta), states) - (1 - beta) * log_z

        def move(params: Any, beta: Any, walk: Any, key: Any) -> Any:
            params, (up, down) = blend(params, beta), jax.random.split(key)
            hidden = _flips(up, params["hidden"] + walk[0] @ params["weights"])
            return _flips(down, params["visible"] + hidden @ params["weights"].T), walk[1]

        return Bridge(draw, log_density, move)

    def _fit_exactly(self, rows: Array, counts: Array) -> dict[str, Any]:
        (layout, natural), log_z, n = self._start(rows), self._log_z_function(), counts.sum()
        strength, centre = self.prior._sharp()
        sharp = np.zeros(layout.size)
        sharp[layout.free_slices[-1]] = strength
        lasso = Lasso(sharp, np.full(layout.size, centre)) if strength else None

        def once(x: Any, _: None) -> Any:
            params = natural(x)
            weights = self.prior._smooth(params["weights"], *self.prior._settings()).sum()
            return weights + _BIASES([params["visible"], params["hidden"]]) - n * log_z(params)

        flat = Layout.of(layout.start)
        objective = Sum(
            likelihood_of(lambda x, v: -_free_energy(natural(x), v), flat, rows, counts),
            likelihood_of(once, flat, None, None),
        )
        with Progress(self.progress) as bar:
            climb = partial(limited_memory, objective, metric=lambda _, v: v / n, progress=bar)
            # Under an L1 prior, no weights at all is always a local maximum, so leave it first.
            x = climb(layout.start, enough=1e-10 * n, max_steps=50).x if lasso else layout.start
            stop = climb(x, enough=1e-10 * n, lasso=lasso)
        found = {
            "params": evaluate(natural, stop.x),
            "status": "converged",
            "message": "Converged.",
        }
        if stop.stationary:
            return found
        message = "Not converged: the exact likelihood was still rising slowly at the last step."
        return found | {"status": "not_converged", "message": message}

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"prior": penalty.as_data(self.prior)}

    @staticmethod
    def _code(state: dict[str, Any], params: Any, function: Any) -> dict[str, Any]:
        return {"prior": penalty.from_data(state["prior"])}
