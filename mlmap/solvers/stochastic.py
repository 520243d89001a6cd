"""Any optax optimiser, on minibatches or on all rows."""

import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective.base import Array, Likelihood, Objective, Point
from mlmap.objective.graph import in_float64
from mlmap.solvers.progress import Progress


@dataclass(frozen=True)
class SGD:
    """A request to fit with an optax optimiser. Made by `mlmap.sgd`."""

    optimizer: Any
    batch_size: int | None
    epochs: int


def sgd(optimizer: Any, batch_size: int | None = None, epochs: int = 100) -> SGD:
    """Fit with an optax optimiser for a fixed number of epochs.

    The optimiser sees the negative log-posterior divided by the number of rows, so the learning
    rates of deep learning apply. A run that ends short of the optimum returns with the status
    ``"not_converged"`` and no standard errors.

    Parameters
    ----------
    optimizer : optax.GradientTransformation
        For example ``optax.adam(1e-2)`` or ``optax.lbfgs()``.
    batch_size : int, optional
        Rows in each step, drawn without replacement. By default all: plain gradient descent.
    epochs : int, default 100
        Passes over the data.

    Examples
    --------
    >>> import optax, mlmap
    >>> solver = mlmap.sgd(optax.sgd(0.25), epochs=60)
    >>> fit = mlmap.fit(lambda m, y: -((y - m) ** 2), 0.0, [1.0, 2.0, 6.0], solver=solver)
    >>> fit.status, round(float(fit.params), 6)
    ('converged', 3.0)
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"solver needs an optax optimiser, such as optax.adam(1e-2), not {optimizer!r}."
        )
    for name, count in (
        ("epochs", epochs),
        ("batch_size", 1 if batch_size is None else batch_size),
    ):
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ValueError(f"{name} is {count!r}, expected a whole number of 1 or more.")
    return SGD(optimizer, batch_size, epochs)


class _NeedsValues(Exception):
    """The optimiser evaluates the objective itself, as a line search does."""


class Optimiser:
    """An optax optimiser with its state, stepping a NumPy vector."""

    def __init__(self, optimizer: Any, x: Array) -> None:
        import optax

        self.optimizer = optax.with_extra_args_support(optimizer)
        with jax.enable_x64(True):
            self.state = self.optimizer.init(jnp.asarray(x.copy()))

        def refuse(*_: Any, **__: Any) -> None:
            raise _NeedsValues

        self._compiled: Any = in_float64(jax.jit(lambda *args: self._update(refuse, *args)))

    def _update(self, value_fn: Any, state: Any, x: Any, value: Any, gradient: Any) -> Any:
        extras = {"value": value, "grad": gradient, "value_fn": value_fn}
        move, state = self.optimizer.update(gradient, state, x, **extras)
        return x + move, state

    def step(self, point: Point, slope: Callable[[Array], Point]) -> Array:
        """Return the next position. `slope` evaluates the same batch elsewhere."""
        args = (self.state, point.x.copy(), np.float64(point.value), point.gradient.copy())
        if self._compiled:
            try:
                x, self.state = self._compiled(*args)
                return np.asarray(x)
            except _NeedsValues:
                self._compiled = None
        with jax.enable_x64(True), jax.disable_jit():
            x, self.state = self._update(_differentiable(slope), *jax.tree.map(jnp.asarray, args))
        return np.asarray(x)


def _differentiable(slope: Callable[[Array], Point]) -> Callable[[Any], Any]:
    """Present an objective to JAX as a function that it can differentiate, outside ``jit``."""

    def evaluate(x: Any) -> Point:
        with jax.disable_jit(False):
            return slope(np.array(x))

    @jax.custom_jvp
    def value_fn(x: Any) -> Any:
        return jnp.asarray(evaluate(x).value)

    @value_fn.defjvp
    def rule(primals: Any, tangents: Any) -> Any:
        point = evaluate(primals[0])
        return jnp.asarray(point.value), jnp.vdot(point.gradient, tangents[0])

    return value_fn


def descend(
    request: SGD,
    likelihood: Likelihood,
    priors: list[Objective],
    x: Array,
    scale: Array,
    seed: int,
    progress: Progress,
) -> Array:
    """Run the optimiser on ``scale * x`` and return the last position, finite or not."""
    total = likelihood.total_weight or 1.0
    z = x * scale
    optimiser = Optimiser(request.optimizer, z)
    epochs = _epochs(request, likelihood, x, np.random.default_rng(seed))
    for batches in epochs:
        values = []
        for rows_slope, share in batches:

            def slope(z: Array, rows_slope: Any = rows_slope, share: float = share) -> Point:
                _, value, gradient, _ = rows_slope(z / scale)
                terms = [prior.slope(z / scale) for prior in priors]
                value = value / share + sum(term.value for term in terms)
                gradient = gradient / share + sum(term.gradient for term in terms)
                return Point(z, value / total, gradient / scale / total)

            point = slope(z)
            if not point.finite:
                return z / scale
            z = optimiser.step(point, slope)
            values.append(point.value * total)
        progress.step(float(np.mean(values)))
    return z / scale


def _epochs(
    request: SGD, likelihood: Likelihood, x: Array, random: np.random.Generator
) -> Iterator[list[tuple[Callable[[Array], Point], float]]]:
    """Yield each epoch's batches, as a function and the share of the rows that it covers."""
    size, n_rows = request.batch_size, likelihood.n_rows
    if size is not None and n_rows is None:
        raise ValueError(
            "batch_size needs one log-density a row, but the function returns a total."
        )
    weights = likelihood.weights
    counted = np.arange(n_rows or 0) if weights is None else np.flatnonzero(weights)
    if size is None or size >= len(counted):
        yield from ([(likelihood.slope, 1.0)] for _ in range(request.epochs))
        return
    likelihood.require_independent(x, "A minibatch")
    minibatch = likelihood.minibatches(size)
    for _ in range(request.epochs):
        order = random.permutation(counted)  # the last batch wraps round, to keep one shape
        batches = np.resize(order, (-(-len(order) // size), size))
        yield [(lambda x, rows=rows: minibatch(x, rows), size / len(order)) for rows in batches]  # type: ignore[misc]
