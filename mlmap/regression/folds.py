"""Share out a regression's rows for cross-validation."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mlmap.objective.base import Array, Likelihood
from mlmap.randomness import generator
from mlmap.regression.model import Model


class Folds:
    """The folds that `cv` names for each row, or so many random ones.

    Among random folds, a row whose weight is a whole number is shared out as that many rows.
    """

    def __init__(self, model: Model, cv: Any, seed: int) -> None:
        table, weights, self.seed = model.sample.table, model.sample.weights, seed
        self.repeats: Array | None = None  # of each row, beyond the one that is dealt
        if not isinstance(cv, numbers.Integral):
            self.dealt = pd.factorize(table.column(cv, "cv"))[0]
        elif 2 <= int(cv) <= table.n_rows:
            # Dealt out in order of the response, so that each fold gets its share of rare events.
            shuffled, self.dealt = (
                generator(seed).permutation(table.n_rows),
                np.empty(table.n_rows, int),
            )
            strata = model.sample.columns["y"][shuffled] * (model.spec.levels is not None)
            self.dealt[shuffled[np.argsort(strata, kind="stable")]] = np.arange(table.n_rows) % cv
            if weights is not None and (weights % 1 == 0).all() and weights.max() < 2**53:
                self.repeats = weights.astype(np.int64) - 1
        else:
            self.dealt = np.zeros(1, int)
        if self.dealt.min() < 0 or self.dealt.max() < 1:
            raise ValueError(
                "cv must be a number of folds from 2 to the number of rows, or a fold for each row."
            )
        self.count = int(self.dealt.max()) + 1

    def splits(self, likelihood: Likelihood) -> Iterator[tuple[Any, Any]]:
        """Yield for each fold the likelihood of the other rows, and of its own."""
        random, left = generator(self.seed), self.repeats
        for fold in range(self.count):
            own = self.dealt == fold
            if left is None or likelihood.weights is None:
                yield likelihood.take(np.flatnonzero(~own)), likelihood.take(np.flatnonzero(own))
                continue
            drawn = random.binomial(left, 1 / (self.count - fold))
            left, held = left - drawn, 1.0 * own + drawn
            yield _counted(likelihood, likelihood.weights - held), _counted(likelihood, held)


def _counted(likelihood: Likelihood, weights: Array) -> Likelihood:
    return likelihood.reweighted(weights).take(np.flatnonzero(weights))
