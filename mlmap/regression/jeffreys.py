"""Jeffreys' prior on a regression's coefficients: Firth's bias reduction."""

import numpy as np

from mlmap.objective.base import Objective
from mlmap.objective.chain import Predictor
from mlmap.objective.determinant import LogDeterminant
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.roots import whiten
from mlmap.regression.observation import Observation
from mlmap.regression.sample import Sample
from mlmap.solvers.strategy import WIDE


def jeffreys(sample: Sample, predictor: Predictor) -> Objective:
    """Return minus half the log-determinant of the coefficients' expected information."""
    observation, design = sample.spec.observation, predictor.design
    simple = observation.is_plain and len(observation.predicted) == 1
    if not (simple and observation.family.linear_score and 0 < design.width <= WIDE):
        raise ValueError(
            f"Jeffreys' prior needs one linear predictor of at most {WIDE} coefficients, in an "
            "exponential family without censoring or truncation. Try Normal or StudentT."
        )
    if whiten(design.cross(design, np.ones(design.n_rows))) is None:
        matrix = design.toarray()
        if np.linalg.matrix_rank(matrix / np.maximum(abs(matrix).max(0), 1e-300)) < design.width:
            raise ValueError("Jeffreys' prior does not exist for collinear columns. Remove one.")
    density, columns = observation.kernel(Observation.first_information), sample.columns.values()
    return LogDeterminant(LinearLikelihood(density, [predictor], [*columns], sample.weights))
