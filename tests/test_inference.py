"""Covariances, intervals, derived quantities and comparisons, against closed forms and R."""

import pickle
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose
from scipy import optimize, stats

import mlmap
from mlmap import FitWarning, positive
from mlmap.inference import bootstrap

CLUSTERS = [0, 0, 1, 1, 2, 2]
WAITS = np.array([0.5, 1.0, 1.5, 5.0])


def counts_by_hand(small):
    return mlmap.fit(
        lambda w, d: poisson.logpmf(d["c"], jnp.exp(w[0] + w[1] * d["x"])), np.zeros(2), small
    )


def exponential():
    return mlmap.fit(lambda rate, y: jnp.log(rate) - rate * y, positive(1.0), WAITS)


def exponential_limits():
    def excess(rate):
        return 4 * np.log(0.5 / rate) - 4 + 8 * rate - stats.chi2.ppf(0.95, 1) / 2

    return np.array([optimize.brentq(excess, 1e-3, 0.5), optimize.brentq(excess, 0.5, 9)])


def test_sandwiches_match_r(small):
    small["firm"] = CLUSTERS
    built_in = mlmap.regress("c ~ x", small, "poisson")
    assert_allclose(built_in.table("HC3").stderr["x"], 0.137538, atol=1e-6)
    for fit in (built_in, counts_by_hand(small)):
        assert_allclose(
            [fit.table(k).stderr.iloc[1] for k in ("HC0", "HC1")], [0.096554, 0.118254], atol=1e-6
        )
        with pytest.warns(FitWarning, match="only 3 clusters"):
            errors = [
                fit.table(cluster="firm").stderr.iloc[1],
                fit.table("HC1", cluster=list("aabbcc")).stderr.iloc[1],
            ]
            assert "G/(G-1)" in fit.summary(cluster="firm")
        assert_allclose(errors, [0.077132, 0.086236], atol=1e-6)


@pytest.mark.parametrize(
    ("keywords", "match"),
    [
        ({"cluster": [0] * 6}, "at least two"),
        ({"cluster": [0, 0, 1, 1, None, 2]}, "missing id in row 4"),
        ({"cluster": [0, 1]}, "shape"),
        ({"cluster": "firm"}, "firm"),
        ({"cluster": pd.Series(CLUSTERS)[::-1]}, "indexes"),
        ({"cluster": CLUSTERS, "kind": "HC3"}, "HC0"),
        ({"kind": "robust"}, "HC0"),
    ],
)
def test_bad_covariance_requests(small, keywords, match):
    for fit in (mlmap.regress("c ~ x", small, "poisson"), counts_by_hand(small)):
        with pytest.raises(ValueError, match=match):
            fit.stderr(**keywords)


def test_no_kind_is_passed_off_as_another(small):
    total = mlmap.fit(lambda m, y: norm.logpdf(y, m).sum(), 0.0, WAITS)
    for fit, kind in (
        (total, "HC0"),
        (counts_by_hand(small), "expected"),
        (counts_by_hand(small), "HC3"),
    ):
        with pytest.raises(ValueError, match="need"):
            fit.stderr(kind)


def test_frequency_weights_equal_repeated_rows_in_every_covariance(small):
    small["w"], small["firm"] = [1, 3, 0, 2, 2, 1], CLUSTERS
    for family in ("gaussian", "poisson"):
        weighted = mlmap.regress("c ~ x", small, family, weights="w")
        repeated = mlmap.regress("c ~ x", small.loc[small.index.repeat(small.w)], family)
        for kind in (None, "observed", "expected", "HC0", "HC1", "HC2", "HC3"):
            assert_allclose(weighted.table(kind), repeated.table(kind), rtol=1e-7)
        with pytest.warns(FitWarning):
            assert_allclose(
                weighted.table(cluster="firm"), repeated.table(cluster="firm"), rtol=1e-7
            )


def test_profile_limits_solve_the_likelihood_ratio_equation():
    fit = exponential()
    assert_allclose(fit.conf_int(method="profile").iloc[0], exponential_limits(), rtol=1e-6)
    mean = fit.derive(lambda rate: 1 / rate, method="profile")
    assert_allclose(
        mean.iloc[0][["estimate", "stderr", "upper", "lower"]],
        [2, 1, *(1 / exponential_limits())],
        rtol=1e-6,
    )
    for curve in (fit.profile("params"), fit.profile("params", [2.0, 0.1, 0.5])):
        assert_allclose(curve.log_posterior, 4 * np.log(curve.value) - 8 * curve.value, rtol=1e-8)
    assert_allclose(fit.profile("params").deviance.iloc[[0, -1]], 9, rtol=1e-5)


def test_an_estimate_with_no_standard_error_has_a_profile(random):
    y = random.laplace(size=41)
    fit = mlmap.fit(lambda middle, y: -abs(y - middle).sum(), 0.3, y)
    ends = fit.conf_int(method="profile").to_numpy().T
    falls = abs(y - ends).sum(1) - abs(y - np.median(y)).sum()
    assert np.isnan(fit.stderr())
    assert_allclose(2 * falls, stats.chi2.ppf(0.95, 1), rtol=1e-4)


def test_least_squares_profiles_are_t_intervals(small):
    fit = mlmap.regress("c ~ x", small)
    line = stats.linregress(small.x, small.c)
    expected = line.slope + np.array([-1, 1]) * stats.t.ppf(0.975, 4) * line.stderr
    assert_allclose(fit.table().loc["x", ["stderr", "p_value"]], [line.stderr, line.pvalue])
    for method in ("wald", "profile"):
        assert_allclose(fit.conf_int(method=method, names="x").iloc[0], expected, rtol=1e-7)


def test_profile_of_a_simplex_is_the_binomial_interval():
    fit = mlmap.fit(lambda p, n: n * jnp.log(p), mlmap.simplex([0.3, 0.3, 0.4]), [1, 3, 6])
    for share, limits in zip([0.1, 0.3, 0.6], fit.conf_int(method="profile").to_numpy()):
        deviance = 20 * (
            share * np.log(share / limits) + (1 - share) * np.log((1 - share) / (1 - limits))
        )
        assert_allclose(deviance, stats.chi2.ppf(0.95, 1), rtol=1e-5)


def test_profile_under_quasi_separation_is_one_sided():
    with pytest.warns(FitWarning):
        fit = mlmap.regress([0, 0, 1, 1], [2, 3, 0, 0], "poisson")
    low, high = fit.conf_int(method="profile").loc["x0"]
    assert low == -np.inf
    assert_allclose(10 * np.log1p(np.exp(high)), stats.chi2.ppf(0.95, 1), rtol=1e-5)


def test_a_profile_that_never_falls_far_enough_ends_at_the_constraint():
    fit = mlmap.fit(lambda v, y: norm.logpdf(y, 0, jnp.sqrt(1 + v)), positive(1.0), [-1.2, 1.2])
    assert fit.conf_int(method="profile").lower.iloc[0] == 0
    assert fit.derive(jnp.sqrt, "profile").lower.iloc[0] == pytest.approx(0, abs=1e-3)


def test_bootstrap_equals_resampling_by_hand(random):
    y = random.exponential(size=40)
    fit = mlmap.fit(lambda rate, y: jnp.log(rate) - rate * y, positive(1.0), y)
    generator = mlmap.randomness.generator(5)
    means = np.array([generator.multinomial(40, np.full(40, 1 / 40)) @ y / 40 for _ in range(199)])
    assert_allclose(
        fit.conf_int(0.9, "bootstrap", draws=199, seed=5).iloc[0], np.sort(1 / means)[[9, 189]]
    )
    assert_allclose(
        fit.derive(lambda rate: 1 / rate, "bootstrap", draws=199, seed=5).stderr, means.std(ddof=1)
    )


def test_cluster_bootstrap_sees_what_rows_share(random):
    firm = np.repeat(np.arange(40), 10)
    fit = mlmap.regress("y ~ 1", {"y": random.normal(size=40)[firm], "firm": firm})
    error = fit.derive(lambda p: p["coef"], "bootstrap", cluster="firm", draws=300).stderr
    assert_allclose(error, fit.stderr(cluster="firm")["coef"], rtol=0.15)


def test_bootstrap_refuses_dependent_rows():
    with pytest.raises(ValueError, match="row alone"):
        mlmap.fit(lambda b, y: norm.logpdf(y[1:], b * y[:-1]), 0.0, WAITS).conf_int(
            method="bootstrap"
        )


def test_derive_names_its_results(small):
    fit = counts_by_hand(small)
    table = fit.derive(lambda w: {"ratio": jnp.exp(w[1]), "both": w}, kind="HC0")
    assert list(table.index) == ["ratio", "both[0]", "both[1]"]
    assert_allclose(table.loc["ratio", "stderr"], np.exp(0.466176) * 0.096554, rtol=1e-5)


def test_evidence_is_exact_for_a_normal_model():
    fit = mlmap.fit(lambda m, y: norm.logpdf(y, m), 0.0, WAITS, log_prior=mlmap.priors.Normal(1, 2))
    assert_allclose(
        fit.log_evidence, stats.multivariate_normal(np.ones(4), np.eye(4) + 4).logpdf(WAITS)
    )


def test_laplace_draws_have_the_covariance_and_respect_constraints(small):
    fit = counts_by_hand(small)
    assert_allclose(np.cov(fit.sample(100_000).T), fit.cov(), rtol=0.03)
    draws = exponential().sample(100_000, seed=1)
    assert_allclose([np.log(draws).mean(), np.log(draws).std()], [np.log(0.5), 0.5], rtol=0.02)


def test_likelihood_ratio_and_comparison(small):
    flat, slope = (mlmap.regress(f, small, "poisson") for f in ("c ~ 1", "c ~ x"))
    gain = (
        stats.poisson.logpmf(small.c, slope.predict()).sum()
        - stats.poisson.logpmf(small.c, 17 / 6).sum()
    )
    for big in (slope, counts_by_hand(small)):
        assert_allclose(mlmap.lr_test(flat, big), [2 * gain, 1, stats.chi2.sf(2 * gain, 1)])
    assert_allclose(
        mlmap.compare(flat, slope).weight, np.array([1, np.exp(gain - 1)]) / (1 + np.exp(gain - 1))
    )
    with pytest.raises(ValueError, match="smaller model first"):
        mlmap.lr_test(slope, flat)


def test_fits_on_different_rows_are_not_compared(small):
    small["u"], small["v"] = small.x.mask(small.x == 2), small.x.mask(small.x == 3)
    with pytest.warns(FitWarning):
        fits = [mlmap.regress(f, small, "bernoulli") for f in ("b ~ u", "b ~ v", "b ~ x")]
    for pair in (fits[:2], fits[1:], (fits[2], mlmap.regress("c ~ x", small))):
        with pytest.raises(ValueError, match="same rows"):
            mlmap.compare(*pair)


@pytest.mark.parametrize("n", [50, 200_000])
def test_a_regression_never_goes_stale(random, n):
    X, y = random.normal(size=(n, 40))[:, : 3 if n == 50 else 40], random.poisson(2, n) * 1.0
    fit, twin = mlmap.regress(X, y, "poisson"), mlmap.regress(X.copy(), y.copy(), "poisson")
    X[:5] += 1
    fit.params["coef"][:] = 0
    for result in (lambda f: f.table(), lambda f: f.table("HC3"), lambda f: f.predict()):
        try:
            found = result(fit)
        except ValueError as error:
            assert "changed" in str(error)
        else:
            assert_allclose(found, result(twin), rtol=1e-6)


def test_summary_gives_the_verdict_first():
    fit = mlmap.fit(lambda p, y: jnp.log(p["rate"]) - p["rate"] * y, {"rate": positive(1.0)}, WAITS)
    assert [" ".join(line.split()) for line in fit.summary().splitlines()] == [
        "Converged.",
        "4 rows, 1 parameter, log-likelihood -6.772589, AIC 15.54518, BIC 14.93147. Fitted on cpu.",
        "Standard errors from the observed information; normal tests and 95% intervals.",
        "",
        "estimate stderr statistic p_value lower upper",
        "rate 0.50000 0.25000 - - 0.18766 1.3322",
    ]


def test_users_text_stays_text_in_html():
    tag = "<script>alert(1)</script>"
    with pytest.warns(FitWarning):
        fit = mlmap.regress(
            f"y ~ `{tag}`", {tag: ["<b>", "<b>", "<i>", "<i>"], "y": [2, 3, 0, 0]}, "poisson"
        )
    assert not any(text in fit._repr_html_() for text in ("<script", "<i>", "<b>"))
    assert "&lt;script&gt;" in fit._repr_html_()


def test_a_fit_of_a_lambda_pickles_without_its_rows():
    fit = exponential()
    again = pickle.loads(pickle.dumps(fit))
    assert again.table().equals(fit.table())
    with pytest.raises(ValueError, match="training rows"):
        again.stderr("HC0")


@pytest.mark.parametrize("by_hand", [False, True])
def test_bootstrap_refits_are_the_same_together_and_alone(random, monkeypatch, by_hand):
    x, prior = random.normal(size=60), mlmap.priors.Normal(scale=2.0)
    y, clusters = random.poisson(np.exp(x / 2)) * 1.0, np.arange(60) // 3
    if by_hand:
        fit = mlmap.fit(
            lambda b, d: d[1] * b * d[0] - jnp.exp(b * d[0]), 0.0, (x, y), log_prior=prior
        )
    else:
        fit = mlmap.regress(x, y, "poisson", prior=prior, offset=x / 4)

    table = partial(fit.conf_int, method="bootstrap", draws=40, cluster=clusters)
    monkeypatch.setattr("mlmap.inference.bootstrap._WORTH_COMPILING", 1)
    with monkeypatch.context() as patch:
        patch.setattr("mlmap.inference.bootstrap._estimates", None)
        together = table()
    monkeypatch.setattr("mlmap.inference.bootstrap._members", lambda *_: None)
    assert_allclose(together, table(), rtol=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_draws_that_lack_levels_are_those_of_a_full_search(family, random, monkeypatch):
    data = {"x": random.normal(size=400), "g": np.arange(400) % 20, "y": random.poisson(5, 400)}
    solved = mlmap.regress("y ~ x + C(g)", data, family)._solved
    with monkeypatch.context() as patch:
        patch.setattr(bootstrap, "search", None)
        quick = bootstrap.bootstrap(solved, 8, 0, "g", False)[0]
    monkeypatch.setattr(bootstrap, "nearby_ridge", lambda *_: None)
    assert_allclose(quick, bootstrap.bootstrap(solved, 8, 0, "g", False)[0], atol=1e-6)
    assert 0 < np.isnan(quick[:, 0]).sum() < 8  # the intercept goes with the base level
