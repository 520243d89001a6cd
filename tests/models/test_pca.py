import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import subspace_angles
from scipy.stats import multivariate_normal

from mlmap.errors import FitWarning
from mlmap.fitting import fit
from mlmap.models import PCA


def factors(n, width, noise=0.3):
    random = np.random.default_rng(0)
    signal = random.normal(size=(n, 2)) @ random.normal(size=(2, width))
    return signal + noise * random.normal(size=(n, width)) + np.arange(width)


def with_gaps(X):
    return np.where(np.random.default_rng(1).random(X.shape) < 0.25, np.nan, X)


def covariance(model):
    excess = model.variances - model.noise_variance
    axes = model.components
    return axes.T * excess @ axes + model.noise_variance * np.eye(axes.shape[1])


def log_densities(X, mean, cov):
    return np.array(
        [
            multivariate_normal.logpdf(x[s], mean[s], cov[np.ix_(s, s)]) if s.any() else 0.0
            for x, s in zip(X, ~np.isnan(X))
        ]
    )


@pytest.mark.parametrize(
    "X",
    [factors(200, 6), factors(20, 50), factors(30_000, 20) + 1e8, factors(200, 6, 1e-6)],
    ids=["tall", "wide", "far from zero", "nearly flat"],
)
def test_axes_and_variances_equal_the_svd(X):
    model = PCA(n_components=3).fit(X)
    _, lengths, axes = np.linalg.svd(X - X.mean(0), full_matrices=False)
    variances = lengths**2 / len(X)
    assert_allclose(abs(model.components @ axes[:3].T), np.eye(3), atol=1e-7)
    assert_allclose(model.variances, variances[:3], rtol=1e-8)
    assert_allclose(model.noise_variance, variances[3:].sum() / (X.shape[1] - 3), rtol=1e-8)
    assert_allclose(model.transform(X).var(0), variances[:3], rtol=1e-7)


@pytest.mark.parametrize("k", [2, 5])
def test_log_prob_is_the_normal_density_of_the_observed_cells(k):
    X = factors(60, 5)
    model = PCA(k).fit(X)
    for rows in (X, np.vstack([with_gaps(X), np.full(5, np.nan)])):
        expected = log_densities(rows, model.mean, covariance(model))
        assert_allclose(model.log_prob(rows), expected, atol=1e-10)
    assert_allclose(model.log_likelihood, model.log_prob(X).sum())


def test_a_linear_autoencoder_spans_the_same_subspace(random):
    X = factors(100, 5)

    def log_likelihood(params, x):
        return -((x - x @ params["encoder"] @ params["decoder"]) ** 2).sum(1) / 2

    init = {"encoder": random.normal(size=(5, 2)), "decoder": random.normal(size=(2, 5))}
    with pytest.warns(FitWarning, match="Unidentified"):  # any mixing of the codes does as well
        decoder = fit(log_likelihood, init, X - X.mean(0)).params["decoder"]
    assert subspace_angles(decoder.T, PCA(2).fit(X).components.T).max() < 1e-7


@pytest.mark.parametrize("k", [2, 4])
def test_with_gaps_the_estimate_is_a_fixed_point_of_em(k):
    X = with_gaps(factors(300, 4))
    model = PCA(k).fit(X)
    mean, cov, filled, doubt = model.mean, covariance(model), X.copy(), np.zeros((4, 4))
    for x, s in zip(filled, ~np.isnan(X)):
        slopes = np.linalg.solve(cov[np.ix_(s, s)], cov[s]).T
        x[:] = mean + slopes @ (x - mean)[s]
        doubt += (cov - slopes @ cov[s]) / len(X)
    assert_allclose(model.impute(X), filled, atol=1e-9)
    assert_allclose(mean, filled.mean(0), atol=1e-5)
    variances = np.linalg.eigvalsh(np.cov(filled.T, ddof=0) + doubt)[::-1]
    assert_allclose(model.variances, variances[:k], rtol=1e-4)
    assert_allclose(model.log_likelihood, log_densities(X, mean, cov).sum())


@pytest.mark.parametrize("gaps", [False, True])
def test_an_exact_fit_is_flagged_and_keeps_its_axes(gaps):
    X = factors(100, 12, noise=0.0)
    rows = with_gaps(X) if gaps else X
    with pytest.warns(FitWarning, match="noise_variance"):
        model = PCA(2).fit(rows)
    assert model.status == "boundary"
    assert_allclose(model.inverse_transform(model.transform(rows)), X, atol=1e-6)
    with pytest.raises(ValueError, match="no density"):
        model.log_prob(X)


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(factors(30, 3), columns=list("abc"))
    model = PCA(1).fit(frame)
    assert_allclose(model.transform(frame[list("cab")]), model.transform(frame.to_numpy()))
    with pytest.raises(ValueError, match="lacks the fitted columns b"):
        model.transform(frame[["a", "c"]])


@pytest.mark.parametrize(
    ("X", "words"),
    [
        ([[1.0, np.inf], [2.0, 3.0], [0.0, 1.0]], "row 0, column 1"),
        ([[1.0, np.nan], [2.0, np.nan], [0.0, np.nan]], "column 1"),
        ([[0.1, 2.0]] * 3, "the same"),
        ([1.0, 2.0, 3.0], "n_components"),
        (np.zeros((0, 3)), "shape"),
    ],
)
def test_bad_input(X, words):
    with pytest.raises(ValueError, match=words):
        PCA(2).fit(X)
