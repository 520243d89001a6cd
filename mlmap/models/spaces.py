"""The sets of states that an energy can be defined on, each with a way to wander over it.

A *walk* is a batch of states, one a row, with the step size that a sampler has settled on.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlmap.objective.base import Array
from mlmap.objective.special import HALF_LOG_2PI
from mlmap.objective.workers import row_slices

type Walk = tuple[Any, Any]
type LogDensity = Callable[[Any], Any]  # of each row of a batch, up to a constant


class Grid:
    """Vectors of `width` entries, each one of `values`. The base distribution is uniform."""

    def __init__(self, values: Array, width: int) -> None:
        self.values, self.width = values, width
        self.count: float = len(values) ** width

    def states(self, numbers: Array) -> Array:
        """Return the states that have these places in the list of all."""
        return self.values[
            numbers[:, None] // len(self.values) ** np.arange(self.width) % len(self.values)
        ]

    def blocks(self, size: int) -> Iterator[Array]:
        """Yield all the states, `size` at a time."""
        for part in row_slices(int(self.count), size):
            yield self.states(np.arange(part.start, part.stop))

    def log_base(self, states: Any) -> Any:
        return -self.width * np.log(len(self.values))

    def draw(self, n: int, random: np.random.Generator) -> Walk:
        return random.choice(self.values, (n, self.width)), np.ones(())

    def move(self, log_density: LogDensity, walk: Walk, key: Any) -> Walk:
        """Draw each entry in turn given the rest (a Gibbs sweep)."""
        values = jnp.asarray(self.values)

        def site(states: Any, given: Any) -> Any:
            place, key = given
            options = jax.vmap(lambda value: log_density(states.at[:, place].set(value)))(values)
            return states.at[:, place].set(values[jax.random.categorical(key, options, 0)]), None

        sites = jnp.arange(self.width), jax.random.split(key, self.width)
        return lax.scan(site, walk[0], sites)[0], walk[1]


class Euclidean:
    """Real vectors. The base distribution is normal, with this `centre` and `spread`."""

    count = np.inf

    def __init__(self, centre: Array, spread: Array) -> None:
        self.centre, self.spread = centre, spread

    def log_base(self, states: Any) -> Any:
        distance = (((states - self.centre) / self.spread) ** 2).sum(1)
        return -distance / 2 - (np.log(self.spread) + HALF_LOG_2PI).sum()

    def draw(self, n: int, random: np.random.Generator) -> Walk:
        return random.normal(self.centre, self.spread, (n, len(self.centre))), np.array(0.3)

    def move(self, log_density: LogDensity, walk: Walk, key: Any) -> Walk:
        """Take one step of Hamiltonian Monte Carlo, and tune its size for the next."""
        (states, size), keys = walk, jax.random.split(key, 3)
        force = jax.grad(lambda states: log_density(states).sum())
        # Lengths that vary cannot fall in step with an oscillation.
        stride = size * self.spread * jax.random.uniform(keys[0], (len(states), 1), float, 0.2, 1.8)

        def leap(state: Any, _: None) -> Any:
            position, momentum, pull = state
            momentum = momentum + stride / 2 * pull
            position = position + stride * momentum
            pull = force(position)
            return (position, momentum + stride / 2 * pull, pull), None

        push = jax.random.normal(keys[1], states.shape)
        moved, momentum, _ = lax.scan(leap, (states, push, force(states)), length=5)[0]
        gain = log_density(moved) - log_density(states) + (push**2 - momentum**2).sum(1) / 2
        taken = jnp.log(jax.random.uniform(keys[2], gain.shape)) < gain
        size = size * jnp.exp(0.2 * (taken.astype(float).mean() - 0.7))
        return jnp.where(taken[:, None], moved, states), size
