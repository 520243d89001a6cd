"""Jeffreys' prior on a regression's coefficients: Firth's bias reduction."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.batching import padded_rows
from mlmap.objective.base import Array, Objective
from mlmap.objective.chain import Predictor
from mlmap.objective.data import Dataset
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.program import Program
from mlmap.regression.observation import Observation
from mlmap.regression.sample import Sample
from mlmap.solvers.strategy import WIDE

_FEW_ROWS = 512  # which cost no more than the call


def jeffreys(sample: Sample, predictor: Predictor, size: int) -> Objective:
    """Return minus half the log-determinant of the coefficients' expected information."""
    observation, (design, _, offset) = sample.spec.observation, predictor
    simple = observation.is_plain and len(observation.predicted) == 1
    if not (simple and observation.family.linear_score and 0 < design.width <= WIDE):
        raise ValueError(
            f"Jeffreys' prior needs one linear predictor of at most {WIDE} coefficients, in an "
            "exponential family without censoring or truncation. Try Normal or StudentT."
        )
    matrix = design.toarray()
    if np.linalg.matrix_rank(matrix / np.maximum(abs(matrix).max(0), 1e-300)) < design.width:
        raise ValueError("Jeffreys' prior does not exist for collinear columns. Remove one.")
    density, mean = map(observation.kernel, (Observation.log_density, Observation.mean))

    def information(line: Any, shared: Any, columns: Any) -> Any:
        # The curvature is linear in y, so its expectation is its value at the mean.
        y = mean.row([line, *shared], columns) * dict(zip(observation.columns, columns)).get(
            "trials", 1.0
        )
        return -jax.grad(jax.grad(lambda t: density.row([t, *shared], [y, *columns[1:]])))(line)

    def half_log_determinant(x: Any, data: Any) -> Any:
        matrix, offset, weights, columns = data
        lines = matrix @ x[: design.width] + offset
        rows = weights * jax.vmap(information, (0, None, 0))(lines, x[design.width :], columns)
        return jnp.log(jnp.diag(jnp.linalg.cholesky(matrix.T * rows @ matrix))).sum()

    rows, weights = _padded(design.n_rows, sample.weights)
    columns = [column[rows] for column in sample.columns.values()]
    data = Dataset((matrix[rows], 0.0 if offset is None else offset[rows], weights, columns))
    key = (observation, jeffreys)
    return FunctionLikelihood(
        Program(half_log_determinant, size, data, "Jeffreys' prior", complete=True, key=key)
    )


def _padded(n_rows: int, weights: Array | None) -> tuple[Array, Array]:
    """Return rows and weights in one of a few lengths, so that many fits share compiled code."""
    step = max(_FEW_ROWS, 2 ** (n_rows.bit_length() - 4))
    index, weights = padded_rows([np.arange(n_rows)], n_rows + -n_rows % step, weights)
    return index[0], weights[0]
