"""The estimators, by scikit-learn's own checks and in its tools."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from mlmap.priors import Normal
from mlmap.sklearn import Classifier, Regressor


# The checks fit separated, collinear and exact data on purpose.
@pytest.mark.filterwarnings("ignore::mlmap.FitWarning")
@parametrize_with_checks([Regressor(), Classifier(), Classifier(prior=Normal(scale=1.0))])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_with_weights_matches_ridge():
    X, y = load_diabetes(return_X_y=True)
    weights, alphas = 1.0 + np.arange(len(y)) % 3, [0.1, 30.0, 3000.0]
    ours = GridSearchCV(
        make_pipeline(StandardScaler(), Regressor(fixed={"sigma": 1})),
        {"regressor__prior": [Normal(scale=a**-0.5) for a in alphas]},
    )
    theirs = GridSearchCV(make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": alphas})
    ours.fit(X, y, regressor__sample_weight=weights)
    theirs.fit(X, y, ridge__sample_weight=weights)
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert_allclose(pickle.loads(pickle.dumps(ours)).predict(X), theirs.predict(X))


def test_sparse_classifier_matches_logistic_regression():
    X, y = load_iris(return_X_y=True)
    ours = Classifier(prior=Normal(scale=1.0)).fit(sparse.csr_matrix(X), y == 1)
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y == 1)
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-7)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), rtol=1e-7)


@pytest.mark.filterwarnings("ignore::mlmap.FitWarning")
@pytest.mark.parametrize("intercept", [True, False])
def test_more_columns_than_rows_give_the_least_coefficients(random, intercept):
    X, y = (
        random.normal(2 + 1e4 * intercept, 1, (20, 3100)) * random.uniform(1, 5, 3100),
        random.normal(size=20),
    )
    weights = np.arange(20) % 3
    model = Regressor(fit_intercept=intercept).fit(X, y, weights)
    X, y = X[weights > 0], y[weights > 0]
    least = np.linalg.pinv(X - intercept * X.mean(0), 1e-10) @ y
    assert_allclose(model.coef_, least, atol=1e-10)
    assert_allclose(model.predict(X), y, atol=1e-8)
