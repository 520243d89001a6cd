"""The result of a regression or a curve fit."""

import pickle
from typing import Any, Self

import numpy as np
import pandas as pd

from mlmap.errors import choose
from mlmap.families.family import Family
from mlmap.families.registry import is_built_in
from mlmap.inference import wald
from mlmap.inference.record import Record
from mlmap.inference.result import Fit
from mlmap.objective.base import Array
from mlmap.randomness import generator
from mlmap.regression import margins, prediction, residuals
from mlmap.regression.fitted import Fitted
from mlmap.regression.mean_function import MeanFunction
from mlmap.regression.response import fixed_key, limit_keys
from mlmap.regression.solved import SolvedRegression
from mlmap.regression.specification import Specification
from mlmap.regression.table import Table


class RegressionFit(Fit):
    """A `Fit` that also predicts. Returned by `mlmap.regress` and `mlmap.fit_curve`.

    Attributes
    ----------
    chi2 : float or None
        The sum of squared standardised residuals, for a Gaussian fit with a known sigma.

    Examples
    --------
    >>> import mlmap
    >>> data = {"x": [0, 1, 2, 3, 4, 5], "c": [1, 0, 2, 4, 3, 7]}
    >>> fit = mlmap.regress("c ~ x", data, family="poisson")
    >>> fit.predict({"x": [2.5]}, interval="confidence").round(2)
       mean  lower  upper
    0   2.1   1.13   3.92
    >>> fit.marginal_effects()[["estimate", "stderr"]].round(2)
       estimate  stderr
    x      1.32    0.58
    """

    def __init__(
        self,
        record: Record,
        solved: SolvedRegression,
        function: MeanFunction | None,
        chi2: float | None,
    ) -> None:
        super().__init__(record, solved)
        spec = solved.spec
        self._spec: Specification | None = spec
        self._saved_spec: dict[str, Any] = {}
        self._function, self.chi2 = function, chi2
        self._n_coef = solved.model.n_coef
        self._levels, self._heading = spec.levels, _heading(spec)

    @property
    def coef(self) -> pd.Series:
        """The coefficients by name."""
        values, names = self._record.values[: self._n_coef], self._record.names[: self._n_coef]
        return pd.Series(values, wald.labelled(names), name="coef", copy=True)

    @property
    def levels(self) -> list[Any] | None:
        """The levels of a binary or categorical response. The second of two is the event."""
        return self._levels and list(self._levels)

    def _description(self) -> list[str]:
        return [self._heading]

    def _on(self, new_data: Any, given: dict[str, Any], whole: bool) -> tuple[Fitted, Table]:
        """Return the model on new rows, or on its training rows if there are none."""
        if new_data is None:
            if any(value is not None for value in given.values()):
                raise ValueError(
                    "offset=, exposure= and the like describe new rows. Pass new_data too."
                )
            solved = self._rows("This, without new_data,")
            return solved.fitted, solved.model.sample.table
        spec, function = self._spec, self._function
        if spec is None or (spec.n_curve and function is None):
            raise ValueError(
                "A file holds no code, so this fit's own function must be passed again: "
                + (
                    "mlmap.load(path, family=...), with the same links."
                    if spec is None
                    else "mlmap.load(path, function=...)."
                )
            )
        spec.check_unchanged()
        inputs = function.inputs(new_data) if function else None
        table = prediction.new_table(
            spec, new_data, given, whole, inputs.n_rows if inputs else None
        )
        return prediction.fitted_on(
            spec, self._record.values, table, inputs.on(table) if inputs else None
        ), table

    def predict(
        self,
        new_data: Any = None,
        interval: str | None = None,
        *,
        level: float = 0.95,
        offset: Any = None,
        exposure: Any = None,
        trials: Any = None,
        var_weights: Any = None,
        fixed: dict[str, Any] | None = None,
        kind: str | None = None,
        cluster: Any = None,
        determined: bool = True,
    ) -> Any:
        """Return the mean response, one value for each row.

        A row with a missing value gets NaN. Censoring and truncation do not enter the mean.

        Parameters
        ----------
        new_data : frame, dict or matrix, optional
            By default the training rows. Columns and levels are matched by name.
        interval : {"confidence", "prediction"}, optional
            Adds limits for the mean, or for a new response.
        level : float, default 0.95
        offset, exposure, trials, var_weights, fixed
            As in `mlmap.regress`. One that was a column's name is looked for in `new_data`. A
            binomial mean is a probability, unless `trials` is passed here to make it a count.
        kind, cluster
            The covariance behind the limits.
        determined : bool, default True
            Whether a mean that an unidentified fit does not determine is NaN. If not, it is the
            one that the reported coefficients give.

        Returns
        -------
        numpy.ndarray or pandas.DataFrame
            An array; with an interval, a frame of ``mean lower upper``; for a categorical
            response, a frame with one column of probabilities for each level.
        """
        if interval is not None:
            choose("interval", interval, ("confidence", "prediction"))
        given = _per_row(offset, exposure, trials, var_weights, fixed)
        fitted, table = self._on(new_data, given, interval == "prediction")
        doubted = determined and new_data is not None  # the training rows determine their own
        spec = fitted.spec
        means = prediction.means(fitted, self._record, self._errors if doubted else None)
        counts = fitted.columns["trials"] if trials is not None else 1.0
        if interval is None and spec.family.support != "category":
            return table.spread(means[0] * counts)
        if interval is None:
            return pd.DataFrame(table.spread(means.T), table.index, spec.levels)
        errors, parts = self._errors(kind, cluster), []
        for which, mean in enumerate(means):
            if interval == "confidence":
                limits = prediction.confidence_limits(fitted, errors, level, which)
            else:
                limits = prediction.prediction_limits(
                    fitted, errors, level, self._record.nobs or 0.0
                )
                limits = limits / np.maximum(fitted.columns.get("trials", 1.0), 1.0)
            unknown = np.isnan(mean) | prediction.is_uncertain(fitted, self._record, errors, which)
            parts.append(np.vstack([mean, np.where(unknown, np.nan, limits)]) * counts)
        names = ["mean", "lower", "upper"]
        levels = spec.levels if len(parts) > 1 else None
        columns = pd.MultiIndex.from_product([levels, names]) if levels else names
        return pd.DataFrame(table.spread(np.vstack(parts).T), table.index, columns)

    def residuals(self, kind: str = "response", *, seed: int = 0) -> Array:
        """Return one residual for each training row, with NaN for rows that were left out.

        Parameters
        ----------
        kind : {"response", "pearson", "deviance", "quantile"}
            The response less its mean; that over the fitted standard deviation; the signed root
            of twice the row's shortfall in log-likelihood; or the normal score of the response's
            place in its fitted distribution.
        seed : int
            For the quantile residuals of counts and censored rows, which are randomised.
        """
        fitted, table = self._on(None, {}, True)
        return table.spread(residuals.residuals(fitted, kind, seed))

    def simulate(
        self,
        new_data: Any = None,
        *,
        seed: int = 0,
        offset: Any = None,
        exposure: Any = None,
        trials: Any = None,
        var_weights: Any = None,
        fixed: dict[str, Any] | None = None,
        censor: Any = None,
        truncate: Any = None,
    ) -> Array:
        """Return one response for each row, drawn from the fitted model and coded as the data was.

        Limits from ``censor=`` and ``truncate=`` apply. The arguments are those of `predict`.
        """
        given = _per_row(offset, exposure, trials, var_weights, fixed)
        given |= dict(zip(limit_keys("censor"), censor or ())) | dict(
            zip(limit_keys("truncate"), truncate or ())
        )
        fitted, table = self._on(new_data, given, True)
        y = table.spread(residuals.simulate(fitted, table, generator(seed)))
        if self._levels is None:
            return y
        codes = np.nan_to_num(y, nan=-1).astype(int)
        return np.asarray(pd.Categorical.from_codes(codes, self._levels))

    def marginal_effects(
        self,
        new_data: Any = None,
        *,
        kind: str | None = None,
        cluster: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Return a `table` of average marginal effects on the mean response.

        A number's effect is the slope, through every term that holds it. A level's effect is the
        change from the first level. Both are averaged over the training rows, or `new_data`.
        """
        fitted, table = self._on(new_data, {}, False)
        spec, values = fitted.spec, self._record.values
        if spec.n_curve:
            raise ValueError("marginal_effects needs a formula or X. For a curve, use derive.")

        def evaluate(table: Table) -> Fitted:
            return prediction.fitted_on(spec, values, table, None)

        if not np.allclose(evaluate(table).lines, fitted.lines, 1e-9, 1e-12):
            raise ValueError("The data has changed since this fit. Pass the rows as new_data.")
        weights = table.numbers("weights") if "weights" in table.extras else None
        names, effects, jacobian = margins.effects(spec, table, weights, evaluate)
        errors = self._errors(kind, cluster)
        stderr = self._delta(jacobian, errors)
        return wald.table(
            wald.labelled(names),
            effects,
            stderr,
            errors.dof,
            wald.limits(effects, stderr, wald.critical(level, errors.dof)),
        )

    def _state(self) -> dict[str, Any]:
        spec = self._saved_spec if self._spec is None else self._spec.as_data()
        return super()._state() | {
            "specification": spec,
            "n_coef": self._n_coef,
            "chi2": self.chi2,
            "heading": self._heading,
        }

    @classmethod
    def _restored(cls, state: dict[str, Any], **functions: Any) -> Self:
        fit, saved = super()._restored(state), state["specification"]
        fit._spec, fit._saved_spec = Specification.from_data(saved, functions.get("family")), saved
        fit._n_coef, fit.chi2, fit._heading, fit._levels = (
            state["n_coef"],
            state["chi2"],
            state["heading"],
            saved["levels"],
        )
        function = functions.get("function")
        fit._function = function and MeanFunction(
            function, fit._record.shape, fit._record.held, saved["n_curve"]
        )
        return fit

    def __reduce__(self) -> Any:
        """Pickle as a saved file would, with a user's own functions if pickle can find them."""
        family: Family | None = (
            None if self._spec is None or is_built_in(self._spec.family) else self._spec.family
        )
        return _unpickled, (
            self._state(),
            _if_picklable(family),
            _if_picklable(self._function and self._function.function),
        )


def _unpickled(state: dict[str, Any], family: Family | None, function: Any) -> RegressionFit:
    return RegressionFit._restored(state, family=family, function=function)


def _if_picklable(value: Any) -> Any:
    try:
        pickle.dumps(value)
    except pickle.PicklingError, AttributeError, TypeError:
        return None
    return value


def _per_row(
    offset: Any, exposure: Any, trials: Any, var_weights: Any, fixed: Any
) -> dict[str, Any]:
    given = {"offset": offset, "exposure": exposure, "trials": trials, "var_weights": var_weights}
    return given | {fixed_key(name): value for name, value in (fixed or {}).items()}


def _heading(spec: Specification) -> str:
    heading = f"{spec.title}, family {spec.family.name}, link {spec.link}."
    if spec.levels is None:
        return heading
    if spec.family.support != "category":
        return f"{heading} The event is {spec.response} = {spec.levels[1]!r}."
    joint = " < " if spec.family.name == "ordinal" else ", "
    return f"{heading} Levels: {joint.join(map(str, spec.levels))}."
