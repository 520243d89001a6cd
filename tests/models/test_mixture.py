import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

from mlmap.errors import FitError
from mlmap.families.family import Family
from mlmap.loading import load
from mlmap.models import Mixture


def test_iris_reaches_scikit_learns_best():
    X = load_iris().data
    model = Mixture("gaussian", 3, progress=False).fit(X)
    peer = GaussianMixture(3, n_init=3, tol=1e-10, reg_covar=0, random_state=0).fit(X)
    assert_allclose(model.log_likelihood, peer.score(X) * 150, rtol=1e-9)
    order = peer.means_[:, 0].argsort()
    assert_allclose(model.params["covariance"], peer.covariances_[order], atol=1e-4)
    assert_allclose(model.predict_proba(X), peer.predict_proba(X)[:, order], atol=1e-3)
    assert_allclose(model.log_prob(X).sum(), model.log_likelihood)
    assert model.converged


def test_far_apart_groups_have_the_errors_of_separate_samples(random):
    sizes = np.array([29_700, 300])
    groups = [random.normal(size=(n, 2)) @ [[1, 500], [0, 100]] for n in sizes]
    groups[1] += [40, 0]
    X = np.vstack(groups) + np.array([1.7e9, 0])
    model = Mixture("gaussian", 2, progress=False).fit(X)
    covariances = np.array([np.cov(group.T, ddof=0) for group in groups])
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    assert_allclose(model.params["covariance"], covariances, rtol=1e-5)
    assert model.predict(X).tolist() == np.repeat([0, 1], sizes).tolist()
    X[:] = 0  # the errors are computed only now, and must not depend on the caller's array
    errors = model.stderr()
    assert_allclose(errors["mean"], np.sqrt(variances / sizes[:, None]), rtol=1e-5)
    assert_allclose(errors["covariance"][:, 0, 0], variances[:, 0] * (2 / sizes) ** 0.5, rtol=1e-5)
    assert_allclose(errors["weights"], np.sqrt(0.99 * 0.01 / 30_000), rtol=1e-5)


def test_overlapping_normals_in_one_dimension_are_a_fixed_point_of_em(random):
    y = np.append(random.normal(0, 1, 9000), random.normal(2, 0.7, 3000))
    model = Mixture("gaussian", 2, progress=False).fit(y)
    weights, mean, sigma = model.params["weights"], model.params["mean"], model.params["sigma"]
    joint = weights * stats.norm.pdf(y[:, None], mean, sigma)
    shares = joint / joint.sum(1, keepdims=True)
    assert_allclose(model.log_prob(y), np.log(joint.sum(1)))
    assert_allclose(weights, shares.mean(0), atol=1e-7)
    assert_allclose(mean, y @ shares / shares.sum(0), atol=1e-6)
    assert (abs(mean - [0, 2]) < 4 * model.stderr()["mean"]).all()


def test_latent_classes_of_binomial_columns(random):
    chances = np.array([[0.1, 0.8, 0.3], [0.7, 0.2, 0.6]])
    X = random.binomial(5, chances[random.integers(2, size=500)])
    model = Mixture("binomial", 2, trials=5, starts=4, progress=False).fit(X)
    params = model.params
    expected = stats.binom.pmf(X[:, None], 5, params["mean"]).prod(2) @ params["weights"]
    assert_allclose(model.log_prob(X), np.log(expected))
    assert (abs(params["mean"] - chances) < 4 * model.stderr()["mean"]).all()


def test_a_users_family_is_fitted_and_passed_again_to_load(random, tmp_path):
    family = Family(lambda y, rate: jnp.log(rate) - rate * y, {"rate": "log"})
    y = random.exponential(np.repeat([1e3, 1e5], 300))
    model = Mixture(family, 2, starts=4, progress=False).fit(y)
    assert (abs(model.params["rate"] - [1e-5, 1e-3]) < 4 * model.stderr()["rate"]).all()
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="family="):
        load(tmp_path / "model")
    assert_allclose(load(tmp_path / "model", family=family).log_prob(y), model.log_prob(y))


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_collapsed_component_is_never_returned(random, shape):
    with pytest.raises(FitError, match="collapsed") as caught:
        Mixture("gaussian", 2, starts=2, progress=False).fit(np.reshape([0, 0, 0, 10.0, 10], shape))
    assert caught.value.fit.status == "unbounded"
    y = np.concatenate([random.normal(0, 1, 60), random.normal(6, 1, 60), [11.0, 11.0]])
    model = Mixture("gaussian", 2, progress=False).fit(y.reshape(shape))
    assert model.converged and model.params["weights"].min() > 0.4


@pytest.mark.parametrize(
    ("family", "X", "words"),
    [
        ("gaussian", [1.0, np.nan, 3.0], "row 1"),
        ("gaussian", [1.0], "only 1 rows"),
        ("gaussian", [[1, 2, 0], [2, 4, 5], [3, 6, 1], [5, 10, 2]], "Column 0, 1 of"),
        ("poisson", [1, 2.5, 3], "whole number"),
        ("binomial", [1, 2], "trials"),
        ("multinomial", [0, 1], "single numbers"),
        ("gauss", [1, 2], "family"),
    ],
)
def test_bad_input(family, X, words):
    with pytest.raises(ValueError, match=words):
        Mixture(family, 2).fit(X)


def test_laplace_components_end_on_their_medians(random):
    groups = random.laplace([[0.0], [60.0]], size=(2, 51))
    model = Mixture("laplace", 2, starts=1, progress=False).fit(groups.ravel())
    assert_allclose(model.params["mean"], np.median(groups, 1), atol=1e-6)


def test_criteria_are_the_same_before_the_curvature_and_after(monkeypatch):
    monkeypatch.setattr("mlmap.models.mixture._EAGER", 0)
    X = load_iris().data
    model = Mixture("gaussian", 3, progress=False).fit(X)
    peer = GaussianMixture(3, n_init=3, tol=1e-10, reg_covar=0, random_state=0).fit(X)
    wanted = [peer.aic(X), peer.bic(X)]
    assert_allclose([model.aic, model.bic], wanted, rtol=1e-8)
    assert model._result is None
    assert_allclose([model.result.aic, model.bic], wanted, rtol=1e-8)
