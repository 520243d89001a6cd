"""Any optax optimiser, on minibatches or on all rows."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.errors import whole
from mlmap.objective.base import Array, Likelihood
from mlmap.objective.compiling import in_float64, jitted
from mlmap.objective.derivatives import Block, loss
from mlmap.objective.devices import Placement, host
from mlmap.objective.function import FunctionLikelihood
from mlmap.randomness import generator
from mlmap.solvers.lasso import Lasso
from mlmap.solvers.progress import Progress

_RUN = 500  # minibatches in one compiled call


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
    whole("epochs", epochs)
    if batch_size is not None:
        whole("batch_size", batch_size)
    return SGD(optimizer, batch_size, epochs)


def descend(
    request: SGD,
    likelihood: Likelihood,
    priors: list[Any],
    lasso: Lasso | None,
    x: Array,
    scale: Array,
    seed: int,
    progress: Progress,
) -> Array:
    """Run the optimiser on ``scale * x`` and return the last position, finite or not."""
    import optax

    rows = _Rows(likelihood.as_function(), request.batch_size, x)
    terms = [_Rows(prior.as_function(), None, x) for prior in priors]
    optimizer, total = (
        optax.with_extra_args_support(request.optimizer),
        likelihood.total_weight or 1.0,
    )
    graphs = [term.graph for term in (rows, *terms)]

    def run(z: Any, state: Any, blocks: list[Block], batches: Any) -> Any:
        def step(carry: Any, batch: Any) -> Any:
            def mean_loss(z: Any) -> Any:
                x, parts = z / scale, [rows.batch(blocks[0], batch), *blocks[1:]]
                value = sum(loss(graph, x, block) for graph, block in zip(graphs, parts))
                return (value + (lasso.strength @ abs(x - lasso.centre) if lasso else 0.0)) / total

            value, gradient = jax.value_and_grad(mean_loss)(carry[0])
            move, state = optimizer.update(
                gradient, carry[1], carry[0], value=value, grad=gradient, value_fn=mean_loss
            )
            return (
                carry[0] + move,
                jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, carry[1]),
            ), value

        return jax.lax.scan(step, (z, state), batches)

    run_epoch, random = jitted(run), generator(seed)
    z, state = in_float64(lambda z: jax.tree.map(jnp.asarray, (z, optimizer.init(jnp.asarray(z)))))(
        x * scale
    )
    blocks = [term.block for term in (rows, *terms)]
    for _ in range(request.epochs):
        values = []
        for batches in rows.epoch(random):
            (z, state), chunk = run_epoch(z, state, blocks, batches)
            values.append(np.asarray(chunk))
        value = float(np.concatenate(values).mean() * total)
        progress.step(value)
        if not np.isfinite(value):
            break
    return np.asarray(z) / scale


class _Rows:
    """A function's data, placed once, from which compiled code draws minibatches."""

    def __init__(self, likelihood: FunctionLikelihood, size: int | None, x: Array) -> None:
        program, weights = likelihood.program, likelihood.weights
        self.program, self.counted = (
            program,
            np.arange(likelihood.length) if weights is None else np.flatnonzero(weights),
        )
        self.size = (
            size
            if size is not None and (size < len(self.counted) or not len(self.counted))
            else None
        )
        traced, arrays = program.whole, likelihood.arrays
        if self.size is not None:
            likelihood.require_independent(x, "A minibatch")
            traced = program.part(self.size) or program.resized(self.size)
        elif weights is not None and likelihood.independent:  # 0 × NaN is NaN
            arrays = program.select(
                arrays, np.where(weights > 0, np.arange(len(weights)), weights.argmax())
            )
        put = (likelihood.placement or Placement((host(),))).first.put
        block = Block(traced.constants, arrays, np.ones(()) if weights is None else weights)
        self.graph, self.block = traced.graph, jax.tree.map(lambda array: put(array, False), block)

    def batch(self, block: Block, rows: Any) -> Block:
        """Return these rows, weighted to stand for all. JAX can trace this."""
        if self.size is None:
            return block
        weights = block.weights[rows] if block.weights.ndim else block.weights
        return Block(
            block.constants,
            self.program.select(block.arrays, rows),
            weights * len(self.counted) / self.size,
        )

    def epoch(self, random: np.random.Generator) -> list[Array]:
        """Return an epoch's minibatches, in runs short enough for Ctrl-C to get between."""
        if self.size is None:
            return [np.zeros(1)]
        n_batches = -(-len(self.counted) // self.size)
        n_runs = -(-n_batches // _RUN)
        # The last batches wrap round to the first rows, to keep one shape.
        return list(
            np.resize(
                random.permutation(self.counted), (n_runs, -(-n_batches // n_runs), self.size)
            )
        )
