"""A regression at a sequence of prior strengths, with cross-validation."""

import numbers
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlmap.errors import FitError, warn
from mlmap.fitting import delivered
from mlmap.inference.nearby import next_on_path
from mlmap.inference.problem import Options, Problem
from mlmap.inference.search import search
from mlmap.inference.verdict import Outcome
from mlmap.objective.base import Array
from mlmap.objective.workers import serial_blas
from mlmap.priors import Laplace, Prior
from mlmap.priors.terms import Assignment, with_priors
from mlmap.regression.folds import Folds
from mlmap.regression.model import Model
from mlmap.regression.result import RegressionFit
from mlmap.regression.specification import split_keywords
from mlmap.regression.steps import model_of, result_of
from mlmap.solvers.progress import Progress
from mlmap.solvers.strategy import WIDE


class Path:
    """Fits at decreasing prior strengths. Returned by `mlmap.path`; ``path[i]`` is a fit.

    Attributes
    ----------
    strengths : numpy.ndarray
        What each fit multiplied the prior's penalty by.
    coef : pandas.DataFrame
        One row of coefficients for each strength.

    Examples
    --------
    >>> import mlmap
    >>> X, y = [[1.0, 0.0], [0.0, 1.0]], [5.0, 1.0]
    >>> path = mlmap.path(X, y, fixed={"sigma": 1}, intercept=False, strengths=[6, 2, 0.5], cv=None)
    >>> path.table()["nonzero"].tolist()
    [0, 1, 2]
    """

    def __init__(
        self, model: Model, steps: list[tuple[float, Problem, Outcome]], scores: Array | None
    ) -> None:
        self._model, self._steps, self._scores = model, steps, scores
        self.strengths = np.array([strength for strength, _, _ in steps])
        self._index = pd.Index(self.strengths, name="strength")
        size = model.n_coef
        rows = [model.layout.values(outcome.x)[:size] for _, _, outcome in steps]
        self.coef = pd.DataFrame(rows, self._index, model.layout.names[:size])
        self._fits: dict[int, RegressionFit] = {}

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, place: int) -> RegressionFit:
        place = range(len(self))[place]
        if place not in self._fits:
            strength, problem, outcome = self._steps[place]
            fit = result_of(self._model, problem, outcome, [], [f"Prior strength {strength:.6g}."])
            fit._rows("A fit of the path")
            self._fits[place] = delivered(fit, self._model.options)
        return self._fits[place]

    def table(self) -> pd.DataFrame:
        """Return for each strength its non-zero coefficients, its status and any held-out score.

        ``cv_score`` is the mean log-density of a held-out row, and ``cv_stderr`` its error.
        """
        statuses = [outcome.verdict.status for _, _, outcome in self._steps]
        table = pd.DataFrame(
            {"nonzero": (self.coef != 0).sum(axis=1), "status": statuses}, self._index
        )
        return (
            table
            if self._scores is None
            else table.assign(cv_score=self._scores[0], cv_stderr=self._scores[1])
        )

    def _chosen(self, slack: float) -> int:
        if self._scores is None:
            raise ValueError("The best strength needs cross-validation. Pass cv=5.")
        if np.isnan(self._scores[0]).all():
            raise ValueError(
                "No strength has a maximum in every fold, so none has a score. A fold may lack "
                "every event, or be fitted exactly. With more columns than rows, hold the noise, "
                'as in fixed={"sigma": 1.0}. Otherwise choose the folds, with cv=.'
            )
        mean, error = self._scores
        top = int(np.nanargmax(mean))
        return int(np.argmax(mean >= mean[top] - slack * error[top]))

    @property
    def best_strength(self) -> float:
        """The strength with the best held-out score."""
        return float(self.strengths[self._chosen(0.0)])

    @property
    def best(self) -> RegressionFit:
        """The fit with the best held-out score."""
        return self[self._chosen(0.0)]

    @property
    def simplest(self) -> RegressionFit:
        """The fit with the strongest prior whose score is within one standard error of the best."""
        return self[self._chosen(1.0)]

    def __repr__(self) -> str:
        first, last = self.strengths[[0, -1]]
        return f"<mlmap.Path: {len(self)} strengths from {first:.4g} to {last:.4g}>"


def path(
    formula: Any,
    data: Any,
    family: Any = "gaussian",
    *,
    strengths: Any = 30,
    cv: Any = 5,
    intercept: bool = True,
    **keywords: Any,
) -> Path:
    """Fit a regression at a sequence of prior strengths, each from the last, and cross-validate.

    A strength multiplies the penalty of ``prior``, which is ``Laplace(scale=1)`` by default. So
    it is 1/scale for that prior and 1/scale² for ``Normal(scale=1)``.

    Parameters
    ----------
    formula, data, family, intercept, **keywords
        As in `regress`. ``seed`` shuffles the folds.
    strengths : int or array_like, default 30
        The strengths, or how many to spread from where every coefficient is at or near zero down
        to where the prior hardly matters.
    cv : int, str, array_like or None, default 5
        The number of folds, or each row's fold, or None for no cross-validation.

    Returns
    -------
    Path

    Examples
    --------
    >>> import numpy as np, mlmap
    >>> random = np.random.default_rng(0)
    >>> X = random.normal(size=(200, 10))
    >>> y = random.poisson(np.exp(X[:, 0]))
    >>> coef = mlmap.path(X, y, family="poisson").simplest.coef
    >>> coef[coef != 0].index.tolist()
    ['Intercept', 'x0']
    """
    settings, options = split_keywords(
        "path", {"family": family, "prior": Laplace(scale=1.0)} | keywords
    )
    if not isinstance(settings.prior, Prior | Mapping) or options.solver is not None:
        raise ValueError(
            "path needs a prior with a strength, such as Laplace(scale=1.0), and no solver."
        )
    model = model_of(formula, data, settings, options, intercept)
    assignment = model.assignment(settings.prior)
    if any(prior.is_open for prior, _ in assignment) or not any(
        len(entries) for _, entries in assignment
    ):
        raise ValueError("path needs a prior with a numeric scale, on at least one coefficient.")
    folds = None if cv is None else Folds(model, cv, options.seed)
    grid, start = _grid(model, assignment, strengths)
    n_runs = 1 + (0 if folds is None else folds.count)
    with Progress(options.progress, "path", len(grid) * n_runs) as progress, serial_blas():
        steps = list(_follow(replace(model.problem, start=start), assignment, grid, progress))
        if not steps:
            raise FitError(
                "The fit at the first strength has no maximum. Try regress there to see why."
            )
        if len(steps) < len(grid) and not isinstance(strengths, numbers.Integral):
            warn(f"The path ends at strength {steps[-1][0]:.4g}: weaker priors leave no maximum.")
        scores = (
            None if folds is None else _cross_validate(model, assignment, steps, folds, progress)
        )
    return Path(model, steps, scores)


def _follow(
    problem: Problem, assignment: Assignment, grid: Any, progress: Progress, judged: bool = True
) -> Iterator[tuple[float, Problem, Outcome]]:
    """Yield the fit at each strength, for as long as there is one.

    Unless each is to be `judged`, an outcome may have the verdict of an earlier one.
    """
    outcome: Outcome | None = None
    passed: list[Array] = []
    for strength in grid:
        posterior = with_priors(
            problem, [(prior.times(strength), entries) for prior, entries in assignment]
        )
        moved = next_on_path(posterior, outcome) if outcome and not judged else None
        outcome = moved or search(posterior, Options(), Progress(False))
        if outcome.verdict.failed or outcome.verdict.cause == "exact":
            return
        progress.step()
        passed = [*passed[-2:], outcome.restart(problem.layout.start)]
        dear = posterior.lasso is None and len(outcome.x) > WIDE and len(passed) == 3
        problem = replace(
            problem, start=_ahead(problem, *passed) if dear else passed[-1], warm=True
        )
        yield float(strength), posterior, outcome


def _ahead(problem: Problem, first: Array, second: Array, third: Array) -> Array:
    """Return where a smooth path goes next if its moves keep their pace, should that gain."""
    before, last = second - first, third - second
    ahead = third + np.clip(last @ before / (before @ before or 1.0), 0.0, 1.5) * last
    new, old = (problem.likelihood.slope(x).value for x in (ahead, third))
    return ahead if new < old else third


def _grid(model: Model, assignment: Assignment, strengths: Any) -> tuple[Array, Array]:
    """Return decreasing strengths, and the fit under an overwhelming prior to start from."""
    problem = model.problem
    if not isinstance(strengths, numbers.Integral):
        grid = np.sort(np.ravel(strengths).astype(float))[::-1]
        if not len(grid) or not (np.isfinite(grid) & (grid > 0)).all():
            raise ValueError("strengths must be a count, or finite numbers above 0.")
        return grid, problem.start
    if strengths < 2:
        raise ValueError(f"strengths is {strengths}, expected at least 2 of them.")
    pinned = [
        (Laplace(getattr(prior, "loc", 0.0), 1e-100), entries) for prior, entries in assignment
    ]
    null = search(with_priors(problem, pinned), Options(), Progress(False))
    start = null.x
    unit = with_priors(problem, assignment)
    if unit.lasso is not None:
        sharp = unit.lasso.strength > 0
        top = (
            abs(problem.likelihood.slope(start).gradient[sharp]) / unit.lasso.strength[sharp]
        ).max() * (1 + 1e-6)
        bottom = top * (1e-2 if problem.layout.size >= model.sample.table.n_rows else 1e-4)
    else:
        pull: Any = sum(prior.curvature(start).diagonal() for prior in unit.priors)
        ratios = abs(problem.likelihood.curvature(start).diagonal()[pull > 0]) / pull[pull > 0]
        top, bottom = 1e2 * ratios.max(), 1e-5 * np.median(ratios[ratios > 0])
    grid = np.geomspace(top or 1.0, bottom or 1e-4, int(strengths))
    return grid, null.restart(problem.layout.start)


def _cross_validate(
    model: Model, assignment: Assignment, steps: list[Any], folds: Folds, progress: Progress
) -> Array:
    """Return the mean held-out log-density at each strength, and its standard error."""
    likelihood: Any = model.problem.likelihood
    means, shares = np.full((folds.count, len(steps)), np.nan), []
    for row, (training, held_out) in zip(means, folds.splits(likelihood)):
        shares.append(held_out.total_weight / likelihood.total_weight)
        # The prior keeps its strength per row, as in glmnet and scikit-learn.
        grid = [strength * (1 - shares[-1]) for strength, _, _ in steps]
        problem = replace(
            model.problem, likelihood=training, start=steps[0][2].restart(model.layout.start)
        )
        for k, (_, _, outcome) in enumerate(_follow(problem, assignment, grid, progress, False)):
            row[k] = -held_out.slope(outcome.x).value / held_out.total_weight
    mean = shares @ means
    return np.array([mean, np.sqrt(shares @ (means - mean) ** 2 / (len(shares) - 1))])
