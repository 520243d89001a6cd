"""`mlmap.regress` as scikit-learn estimators. They need the ``sklearn`` extra."""

from functools import partial
from typing import Any, Self

import numpy as np

from mlmap.errors import FitError, warn
from mlmap.inference.record import Record
from mlmap.inference.result import Fit
from mlmap.inference.verdict import FAILURES
from mlmap.objective.base import Array
from mlmap.priors import Normal
from mlmap.regression.interface import regress

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.linear_model import LinearRegression
    from sklearn.preprocessing import StandardScaler
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'mlmap.sklearn needs scikit-learn: pip install ".[sklearn]" in mlmap\'s folder.'
    ) from error

__all__ = ["Classifier", "Regressor"]


_SHORT_RIDGE = 100  # directions, up to which a move along them is the quicker way
_WIDEST = 5000  # parameters, whose dense Hessian takes a few seconds
_WEAK = 10.0  # a prior's scale for the effect of one standard deviation of a column


def _shrink(fit: Fit, places: Array, X: Any, weights: Array | None) -> None:
    """Move to the equally good estimate whose slopes are least, as scikit-learn's own are.

    `places` has a line for each predictor, with its intercept first if it has one.
    """
    record, slopes = fit._record, places[:, -X.shape[1] :].ravel()
    plain = not (record.has_prior or record.held[places].any())
    large = record.null.shape[1] > _SHORT_RIDGE or not record.has_whole_ridge
    if plain and large and _shrink_by_rows(record, places, X, weights):
        return
    if record.has_whole_ridge or record.n_params <= _WIDEST:
        fit._errors()  # which finds the whole ridge
        ridge = record.null / np.linalg.norm(record.null, axis=0)
        move = np.linalg.lstsq(ridge[slopes], record.values[slopes])[0]
        record.values = record.values - ridge @ move


def _shrink_by_rows(record: Record, places: Array, X: Any, weights: Array | None) -> bool:
    """Move to the least slopes that give the same predictors, and say if they were found."""
    X, slopes = X.astype(float, copy=False), places[:, -X.shape[1] :]
    X = X if weights is None else X[weights > 0]
    lines, values = X @ record.values[slopes].T, record.values.copy()
    columns = StandardScaler(with_mean=False).fit(X)
    rounding = 1e-12 * np.sqrt(1 + columns.mean_ @ columns.mean_ / (columns.var_.sum() or 1.0))
    least = LinearRegression(fit_intercept=places.size > slopes.size, tol=rounding).fit(X, lines)
    values[slopes] = least.coef_
    values[places[:, 0]] += least.intercept_
    # Columns of very different sizes can hide a direction from it.
    same = abs(least.predict(X).reshape(lines.shape) - lines).max() <= 1e-8 * lines.std()
    record.values = values if same else record.values
    return bool(same)


class _Estimator(BaseEstimator):
    family: Any
    link: str | None
    prior: Any
    fixed: dict[str, Any] | None
    fit_intercept: bool

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit(self, X: Any, y: Any, family: Any, sample_weight: Any) -> Array:
        """Fit, and return a row of coefficients for each predictor, the intercept first."""
        weights = None if sample_weight is None else _check_sample_weight(sample_weight, X)
        keywords: dict[str, Any] = {
            "link": self.link,
            "fixed": self.fixed,
            "intercept": self.fit_intercept,
        }
        fit = partial(regress, X, y, family, weights=weights, progress=False, **keywords)
        self.fit_ = fit(prior=self.prior, on_failure="return")
        has_intercept = self.fit_.coef.index[0].endswith("Intercept")
        shape = (len(self.fit_.coef) // (X.shape[1] + has_intercept), X.shape[1] + has_intercept)
        # A pipeline needs one definite model, even where the likelihood does not single one out.
        if self.fit_.status == "unbounded" and self.prior is None:
            warn(f"{self.fit_.message} A weak normal prior has been used instead.")
            spread = StandardScaler(with_mean=False).fit(X, sample_weight=weights).scale_
            self.fit_ = fit(prior=Normal(scale=np.tile(_WEAK / spread, shape[0])))
        elif self.fit_.status in FAILURES:
            raise FitError(self.fit_.message, self.fit_)
        if self.fit_._record.null.size:
            _shrink(self.fit_, np.arange(len(self.fit_.coef)).reshape(shape), X, weights)
        coef = self.fit_.coef.to_numpy().reshape(shape)
        return coef if has_intercept else np.pad(coef, ((0, 0), (1, 0)))

    def _mean(self, X: Any) -> Array:
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        return np.asarray(self.fit_.predict(X, determined=False))


class Regressor(RegressorMixin, _Estimator):
    """A regression of any family, with any prior.

    Parameters
    ----------
    family, link, prior, fixed
        As in `mlmap.regress`. A prior's settings can be searched over as whole priors.
    fit_intercept : bool, default True

    Attributes
    ----------
    coef_, intercept_ : numpy.ndarray, float
    fit_ : RegressionFit
        The full result, with its verdict and errors.

    Examples
    --------
    >>> from mlmap.sklearn import Regressor
    >>> model = Regressor(family="poisson").fit([[0], [1], [2], [3], [4], [5]], [1, 0, 2, 4, 3, 7])
    >>> model.coef_.round(4)
    array([0.4662])
    """

    def __init__(
        self,
        family: Any = "gaussian",
        link: str | None = None,
        prior: Any = None,
        fixed: dict[str, Any] | None = None,
        fit_intercept: bool = True,
    ) -> None:
        self.family, self.link, self.prior = family, link, prior
        self.fixed, self.fit_intercept = fixed, fit_intercept

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. Sample weights are frequency weights."""
        X, y = validate_data(self, X, y, accept_sparse="csr", y_numeric=True)
        (coef,) = self._fit(X, y, self.family, sample_weight)
        self.intercept_, self.coef_ = float(coef[0]), coef[1:]
        return self

    def predict(self, X: Any) -> Array:
        """Return the mean response."""
        return self._mean(X)


class Classifier(ClassifierMixin, _Estimator):
    """Logistic regression, or another model of classes, with any prior.

    Parameters
    ----------
    family : {"bernoulli", "multinomial", "ordinal"}, optional
        By default Bernoulli for two classes and multinomial for more.
    link, prior, fixed
        As in `mlmap.regress`.
    fit_intercept : bool, default True

    Attributes
    ----------
    classes_ : numpy.ndarray
    coef_, intercept_ : numpy.ndarray
        One row for each predictor: each class but the first, against the first.
    fit_ : RegressionFit
        The full result, with its verdict and errors.

    Examples
    --------
    >>> from mlmap.sklearn import Classifier
    >>> Classifier().fit([[0], [1], [2], [3], [4], [5]], list("nynnyy")).predict([[0], [5]])
    array(['n', 'y'], dtype='<U1')
    """

    def __init__(
        self,
        family: Any = None,
        link: str | None = None,
        prior: Any = None,
        fixed: dict[str, Any] | None = None,
        fit_intercept: bool = True,
    ) -> None:
        self.family, self.link, self.prior = family, link, prior
        self.fixed, self.fit_intercept = fixed, fit_intercept

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.family != "bernoulli"
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. Sample weights are frequency weights."""
        X, y = validate_data(self, X, y, accept_sparse="csr")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        counts = np.bincount(
            codes, None if sample_weight is None else _check_sample_weight(sample_weight, X)
        )
        self._seen = np.flatnonzero(counts)  # a class may have only rows of no weight
        if len(self._seen) < 2:
            raise ValueError("y has only one class, and a classifier needs two or more.")
        if len(self._seen) > 2 and self.family == "bernoulli":
            raise ValueError('Only binary classification is supported by family="bernoulli".')
        family = self.family or ("bernoulli" if len(self._seen) == 2 else "multinomial")
        coef = self._fit(X, np.searchsorted(self._seen, codes), family, sample_weight)
        self.intercept_, self.coef_ = coef[:, 0], coef[:, 1:]
        return self

    def predict_proba(self, X: Any) -> Array:
        """Return each class's probability, in the order of ``classes_``."""
        means = self._mean(X)
        chances = np.zeros((len(means), len(self.classes_)))
        chances[:, self._seen] = np.column_stack([1 - means, means]) if means.ndim == 1 else means
        return chances

    def predict(self, X: Any) -> Array:
        """Return the likeliest class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]
