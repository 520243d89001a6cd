"""What a family adds to a solved problem: expected information, leverage, least-squares errors."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mlmap.families.continuous import gaussian
from mlmap.inference import wald
from mlmap.inference.problem import Problem
from mlmap.inference.solved import Solved
from mlmap.inference.verdict import Outcome
from mlmap.objective import along
from mlmap.objective.base import Array
from mlmap.regression.fitted import Fitted
from mlmap.regression.model import Model
from mlmap.regression.observation import Observation

_SWAMPING = 1e10  # times the usual distance from the median


class SolvedRegression(Solved):
    """A solved `Model`."""

    def __init__(self, problem: Problem, outcome: Outcome, model: Model) -> None:
        super().__init__(problem, outcome, model.rows)
        self.model, self.spec = model, model.spec
        self.is_least_squares = model.is_least_squares

    @cached_property
    def fitted(self) -> Fitted:
        """The model on its training rows."""
        if self.model.chunks:
            raise ValueError(
                "The training rows are in a stream or on a cluster. Pass some as new_data."
            )
        return self.model.fitted(self.values)

    @property
    def n_coefficients(self) -> int:
        return self.n_identified - self.model.n_shared

    @property
    def dof(self) -> float:
        n = self.problem.likelihood.total_weight or 0.0
        return max(n - self.n_coefficients, 0.0) or np.nan if self.is_least_squares else np.inf

    def information(self, kind: str | None) -> tuple[Array, str]:
        curved = self.spec.n_curve or self.spec.link != "identity"
        # With no residuals, or a straight predictor, JᵀJ is the observed information already.
        gauss_newton = (
            kind is None and self.is_least_squares and curved and self.verdict.cause != "exact"
        )
        if kind != "expected" and not gauss_newton:
            return super().information(kind)
        return self._expected(self._informed), "the expected information"

    def _informed(self, part: Model) -> tuple[Fitted, Array]:
        fitted = part.fitted(self.values)
        return fitted, _row_information(fitted)

    def _expected(self, informed: Callable[[Model], tuple[Fitted, Array]]) -> Array:
        """Return the covariance root from the expected information of each part's rows."""
        basis = self.observed

        def information(part: Model) -> Array:
            (fitted, bends), weights = informed(part), part.sample.weights
            bends = bends if weights is None else bends * weights
            if fitted.curve is None:
                natural, blocks = (
                    self.layout.push(self.x, basis)[fitted.places],
                    fitted.linear.chains,
                )
                found = along.hessian(blocks, natural, lambda k: bends[:, blocks[k][1]])
                if found is not None:
                    return found
            sums = np.zeros((basis.shape[1],) * 2)
            for _, (i, j), bend, a, b in self._pairs(fitted, bends, basis):
                product = _summed(a, bend, b)
                sums += product if i == j else product + product.T
            return sums

        return self.inverted(self.summed(information, basis), basis)

    def _pairs(
        self, fitted: Fitted, information: Array, basis: Array
    ) -> Iterator[tuple[slice, tuple[int, int], Array, Array, Array]]:
        """Yield, by block and pair of slots, the expected information and both slots' moves."""
        for rows, moves in fitted.moves(self.layout.push(self.x, basis)):
            for (i, j), bend in zip(fitted.linear.density.pairs, information):
                yield rows, (i, j), bend[rows], moves[i], moves[j]

    def leverages(self) -> Callable[[Any], Array]:
        informed = lru_cache(1)(self._informed)  # rows in memory are one part, which is read twice
        root = self._expected(informed)
        k = self.spec.observation.kernel(Observation.log_density).n_predictors

        def of(part: Model) -> Array:
            fitted, information = informed(part)
            natural, bends = self.layout.push(self.x, root), information[: k * (k + 1) // 2]
            if (found := fitted.traces(natural, lambda rows: bends[:, rows])) is not None:
                return found
            leverages = np.zeros(fitted.n_rows)
            for rows, (i, j), bend, a, b in self._pairs(fitted, bends, root):
                leverages[rows] += (1 if i == j else 2) * bend * np.einsum("ki,ki->i", a, b)
            return leverages

        return of

    def require_visible_rows(self) -> None:
        """Raise if one response is so far off that, beside its residual, the others are rounding.

        A kinked likelihood is chosen to ignore outliers, but its optimum is then lost.
        """
        if self.model.chunks or not (self.problem.kinked or self.outcome.kinked):
            return
        y = self.model.sample.columns["y"]
        gaps = abs(y - np.median(y))
        # Ties may differ by what a subtraction leaves over, which is tiny and has few digits.
        gaps = gaps[gaps != np.minimum(gaps, 1e-6).astype(np.float32)]
        if not len(gaps) or gaps.max() < (limit := _SWAMPING * np.median(gaps)):
            return
        residuals = abs(y - self.fitted.mean()[0])
        if residuals[row := residuals.argmax()] > limit:
            raise ValueError(
                f"The response in row {self.model.sample.table.place(row)} is {y[row]:g}, so far "
                "from the others that rounding hides them. If it stands for a missing value, "
                "replace it by NaN; otherwise clip it, which does not move a median."
            )

    def chi2(self) -> float | None:
        """Return the sum of squared standardised residuals, for a Gaussian with a known sigma."""
        observation = self.spec.observation
        if not (observation.family is gaussian and observation.known and observation.is_plain):
            return None
        total = 0.0
        for part in self.rows.parts():
            (mean, sigma), sample = (
                part.fitted(self.values).evaluate(Observation.parameters),
                part.sample,
            )
            squares = ((sample.columns["y"] - mean) / sigma) ** 2
            total += squares.sum() if sample.weights is None else squares @ sample.weights
        return float(self.rows.team.sum(total))

    def default_root(self) -> tuple[Array, str]:
        root, label = self.information(None)
        if not self.is_least_squares:
            return root, label
        # Sigma is the last coordinate. Its own estimate and error stay those of maximum likelihood.
        root = root.copy()
        root[:-1] *= np.sqrt((self.problem.likelihood.total_weight or 0.0) / self.dof)
        return root, "least squares, s²(JᵀJ)⁻¹ with divisor n - k"

    def profile_cut(self, level: float) -> float:
        if not self.is_least_squares:
            return super().profile_cut(level)
        n = self.problem.likelihood.total_weight or 0.0
        return float(n / 2 * np.log1p(wald.critical(level, self.dof) ** 2 / self.dof))


def _summed(a: Array, bend: Array, b: Array) -> Array:
    """Return ``a diag(bend) bᵀ``, where one column may stand for all."""
    if a.shape[1] == 1:
        return np.outer(a, b @ bend if b.shape[1] > 1 else b * bend.sum())
    return a * bend @ b.T if b.shape[1] > 1 else _summed(b, bend, a).T


def _row_information(fitted: Fitted) -> Array:
    """Return each row's expected information, for each pair of slots."""
    observation = fitted.spec.observation
    if not observation.is_plain:
        raise ValueError(
            "Expected information and leverages are not available with censoring or truncation. "
            'Use kind="observed", "HC0" or "HC1".'
        )
    linear = observation.family.linear_score and len(observation.predicted) == 1
    method = Observation.linear_information if linear else Observation.information
    information = fitted.evaluate(method, y=fitted.columns["y"])
    if not ((linear and observation.has_mean) or np.isfinite(information).all()):
        raise ValueError(
            'The expected information could not be summed for these rows. Use kind="observed".'
        )
    return information
