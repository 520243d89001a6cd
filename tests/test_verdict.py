"""The five statuses, for built-in and hand-written likelihoods alike."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from jax.scipy.special import gammaln, logsumexp
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import mlmap
from mlmap import FitError, FitWarning, positive


def warned(match, function, *args, **keywords):
    with pytest.warns(FitWarning, match=match) as caught:
        fit = function(*args, **keywords)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert not fit.converged
    return fit


def by_hand(X, y, family, **keywords):
    def log_likelihood(w, d):
        line = w[0] + d["X"] @ w[1:]
        if family == "bernoulli":
            return d["y"] * line - jax.nn.softplus(line)
        return stats.poisson.logpmf(d["y"], jnp.exp(line))

    X = np.reshape(X, (len(y), -1)).astype(float)
    return mlmap.fit(log_likelihood, np.zeros(X.shape[1] + 1), {"X": X, "y": y}, **keywords)


BOTH = pytest.mark.parametrize("fitter", [mlmap.regress, by_hand])


@BOTH
@pytest.mark.parametrize(
    "x", [[1, 2, 3, 4], [-2, -1, 1, 2], [2016, 2017, 2018, 2019], [1e-9, 2e-9, 3e-9, 4e-9]]
)
def test_complete_separation_raises(fitter, x):
    with pytest.raises(FitError, match=r"separation.*prior") as caught:
        fitter(x, [0, 0, 1, 1], "bernoulli")
    assert caught.value.fit.status == "unbounded"
    assert caught.value.fit.table()[["stderr", "p_value"]].isna().all(axis=None)
    assert (
        fitter(x, [0, 0, 1, 1], "bernoulli", on_failure="return").summary().startswith("Unbounded")
    )


def test_separation_with_a_prior_fits_quietly():
    assert mlmap.regress(
        [1, 2, 3, 4], [0, 0, 1, 1], "bernoulli", prior=mlmap.priors.Normal(scale=1)
    ).converged


@BOTH
@pytest.mark.parametrize("unit", [1.0, 1e-9, 1e9])
@pytest.mark.parametrize(
    ("family", "y", "intercept", "error"),
    [("bernoulli", [0, 1, 1, 1], 0.0, 2**0.5), ("poisson", [2, 3, 0, 0], np.log(2.5), 5**-0.5)],
)
def test_quasi_separation_flags_one_coefficient(fitter, unit, family, y, intercept, error):
    fit = warned("Boundary", fitter, np.array([0, 0, 1, 1]) * unit, y, family)
    table = fit.table()
    assert (fit.status, fit.flagged, fit.n_params) == ("boundary", [table.index[1]], 2)
    assert_allclose(table.iloc[0, :2], [intercept, error], atol=1e-8)
    assert table.iloc[1, 1:].isna().all()


@BOTH
def test_a_base_level_with_no_events_leaves_their_sum_estimable(fitter):
    fit = warned("Boundary", fitter, [0, 0, 1, 1], [0, 0, 2, 3], "poisson")
    assert len(fit.flagged) == 2
    total = fit.derive(lambda p: jnp.sum(p["coef"] if isinstance(p, dict) else p))
    assert_allclose(total.iloc[0, :2], [np.log(2.5), 5**-0.5], rtol=1e-8)


@BOTH
@pytest.mark.parametrize("extra", ["twice", "constant", "zero"])
def test_dependent_columns_are_named_and_the_rest_is_right(fitter, small, extra):
    z = np.array([0.3, -1, 0.5, 0.2, 1, -0.4])
    column = {"twice": 2 * small.x, "constant": np.full(6, 0.1), "zero": np.zeros(6)}[extra]
    fit = warned("Unidentified", fitter, np.column_stack([small.x, z, column]), small.c, "poisson")
    clean = fitter(np.column_stack([small.x, z]), small.c, "poisson")
    at_fault = {"twice": [1, 3], "constant": [0, 3], "zero": [3]}[extra]
    assert fit.flagged == [fit.names[i] for i in at_fault]
    assert_allclose([fit.aic, *fit.table().iloc[2]], [clean.aic, *clean.table().iloc[2]], rtol=1e-7)
    assert fit.table().stderr.iloc[at_fault].isna().all()


def test_an_empty_cell_is_unidentified_and_its_prediction_is_nan():
    data = pd.DataFrame({"a": list("xxxxyy"), "b": list("uuvvuu"), "y": [1.0, 2, 4, 6, 3, 4]})
    fit = warned("Unidentified", mlmap.regress, "y ~ a * b", data)
    assert fit.flagged == ["a[T.y]:b[T.v]"]
    with pytest.warns(FitWarning, match="1 of 2 predictions"):
        assert_allclose(fit.predict({"a": ["y", "y"], "b": ["u", "v"]}), [3.5, np.nan])
    assert_allclose(fit.stderr()["coef"][0], np.sqrt(3 / 3 / 2))  # RSS 3, on 6 - 3 rows


def test_more_columns_than_rows(random):
    X, y = random.normal(size=(3, 5)), np.array([1.0, 2, 4])
    for keywords in ({"family": "poisson"}, {"fixed": {"sigma": 1}}):
        fit = warned("Unidentified", mlmap.regress, X, y, **keywords)
        assert fit.n_params == 3
        assert_allclose(fit.predict(X), y, rtol=1e-8)
        assert mlmap.regress(X, y, prior=mlmap.priors.Normal(scale=1), **keywords).converged
    assert warned("combinations", mlmap.regress, X, y).table().stderr.isna().all()


@pytest.mark.parametrize("mean", [lambda p: p["a"] + p["b"], lambda p: p["a"] * p["b"]])
def test_straight_and_curved_ridges(mean):
    y = np.array([1.0, 2, 4, 7])
    init = {"a": 1.0, "b": 0.5, "s": positive(1.0)}
    fit = warned("Unidentified", mlmap.fit, lambda p, y: norm.logpdf(y, mean(p), p["s"]), init, y)
    assert (fit.flagged, fit.n_params) == (["a", "b"], 2)
    assert_allclose(fit.stderr()["s"], y.std() / 8**0.5, rtol=1e-6)
    assert_allclose(fit.derive(mean).iloc[0, :2], [3.5, y.std() / 2], rtol=1e-6)


def test_a_maximum_with_no_curvature_has_no_standard_error():
    assert (
        warned("no curvature", mlmap.fit, lambda a: -((a - 1) ** 4), 3.0).status == "unidentified"
    )


def mixture(p, y):
    return logsumexp(jnp.log(p["w"]) + norm.logpdf(y[:, None], p["m"], p["s"]), axis=1)


def mixture_init(means):
    return {"w": mlmap.simplex([0.5, 0.5]), "m": np.array(means), "s": positive([1.0, 1.0])}


def test_a_collapsing_component_is_unbounded():
    with pytest.raises(FitError, match=r"s\[1\]") as caught:
        mlmap.fit(mixture, mixture_init([1.0, 9.0]), [0.0, 1, 2, 3, 10])
    assert caught.value.fit.status == "unbounded"


def test_several_starts_do_not_prefer_a_spike(random):
    y = np.concatenate([random.normal(0, 1, 20), random.normal(5, 1, 20), [9.0]])
    fit = mlmap.fit(mixture, mixture_init([2.0, 9.0]), y, starts=12)
    assert fit.converged
    assert fit.params["s"].min() > 0.1


@pytest.mark.parametrize("location", [0.0, mlmap.interval(0.0, None, 1.0)])
def test_three_parameter_lognormal_is_unbounded(location):
    def log_likelihood(p, y):
        return norm.logpdf(jnp.log(y - p["loc"]), p["m"], p["s"]) - jnp.log(y - p["loc"])

    with pytest.raises(FitError, match="loc") as caught:
        mlmap.fit(
            log_likelihood, {"loc": location, "m": 0.0, "s": positive(1.0)}, [1.0, 2, 3, 5, 20]
        )
    assert caught.value.fit.status == "unbounded"


@pytest.mark.parametrize(
    "function", [lambda a: a, lambda a: a**2, lambda a: jnp.log(a), lambda a: -1 / a]
)
def test_a_likelihood_that_never_stops_rising_raises(function):
    with pytest.raises(FitError) as caught:
        mlmap.fit(function, 1.0)
    assert caught.value.fit.status == "unbounded"


@pytest.mark.parametrize("y", [[2.0, 2.0, 2.0], [0.0, 0.0, 0.0], [0.1, 0.1, 0.1]])
def test_a_normal_on_equal_values_flags_its_sd(y):
    fit = warned(
        "exactly",
        mlmap.fit,
        lambda p, y: norm.logpdf(y, p["m"], p["s"]),
        {"m": 1.0, "s": positive(1.0)},
        y,
    )
    assert (fit.status, fit.flagged) == ("boundary", ["s"])
    assert_allclose(fit.params["m"], y[0], atol=1e-12)


@pytest.mark.parametrize(("a", "b"), [(1.0, 2.0), (0.1, 1 / 3), (0.0, 1e6)])
def test_an_exact_regression_flags_sigma(small, a, b):
    fit = warned("sigma runs to 0", mlmap.regress, small.x, a + b * small.x)
    assert (fit.status, fit.flagged) == ("boundary", ["sigma"])
    assert_allclose(fit.coef, [a, b], atol=1e-12 * b)


def extra_variance(v, y):
    return norm.logpdf(y, 0.0, jnp.sqrt(1 + v))


def test_a_variance_at_zero_is_a_boundary_with_a_one_sided_profile():
    fit = warned("runs to 0", mlmap.fit, extra_variance, positive(1.0), [-0.5, 0.5])
    assert fit.status == "boundary"
    assert fit.params < 1e-9
    assert fit.conf_int().isna().all(axis=None)
    low, high = fit.conf_int(method="profile").iloc[0]
    assert low == 0
    assert_allclose(np.log1p(high) + 0.25 / (1 + high) - 0.25, 3.841458820694124 / 2, rtol=1e-6)


@pytest.mark.parametrize("start", [1.0, 1e-30])
@pytest.mark.parametrize("variance", [1e-4, 0.5])
def test_a_variance_just_above_zero_raises_no_alarm(start, variance):
    fit = mlmap.fit(extra_variance, positive(start), np.array([-1, 1]) * np.sqrt(1 + variance))
    assert_allclose([fit.params, fit.stderr()], [variance, 1 + variance], rtol=1e-5)


def gammaln_form(y, mu, k):
    return (
        gammaln(y + k)
        - gammaln(k)
        - gammaln(y + 1)
        + k * jnp.log(k / (k + mu))
        + y * jnp.log(mu / (k + mu))
    )


@pytest.mark.parametrize(
    "density", [None, gammaln_form, lambda y, mu, k: stats.nbinom.logpmf(y, k, k / (k + mu))]
)
def test_underdispersed_counts_send_theta_to_infinity(density):
    y = [2, 3, 2, 3, 2, 3]
    if density is None:
        fit = warned(
            "theta runs to infinity", mlmap.regress, "y ~ 1", {"y": y}, "negative_binomial"
        )
    else:
        init = {"b": 0.0, "theta": positive(1.0)}
        fit = warned(
            "theta runs", mlmap.fit, lambda p, y: density(y, jnp.exp(p["b"]), p["theta"]), init, y
        )
    assert (fit.status, fit.flagged) == ("boundary", ["theta"])
    assert_allclose(fit.log_likelihood, -8.710359, atol=1e-5)  # the Poisson's
    assert_allclose(fit.table().iloc[0, :2], [np.log(2.5), 15**-0.5], rtol=1e-5)


def test_a_simplex_with_an_empty_cell():
    for counts, empty in (([3, 0, 1], 1), ([3, 1, 0], 2)):
        fit = warned(
            "runs to 0",
            mlmap.fit,
            lambda p, n: n * jnp.log(p),
            mlmap.simplex([0.3, 0.3, 0.4]),
            counts,
        )
        assert fit.flagged == [f"params[{empty}]"]
        assert_allclose(
            [fit.params[0], fit.stderr()[0]], [0.75, np.sqrt(0.75 * 0.25 / 4)], rtol=1e-6
        )


@BOTH
@pytest.mark.parametrize(
    ("shift", "unit"), [(2015, 1), (1.7e9, 86400), (0, 1e9), (0, 1e-9), (1e9, 1)]
)
@pytest.mark.parametrize(
    ("family", "response", "expected"),
    [("poisson", "c", (0.466176, 0.170269)), ("bernoulli", "b", (0.673647, 0.614003))],
)
def test_units_and_origin_change_nothing(fitter, small, shift, unit, family, response, expected):
    fit = fitter(shift + unit * small.x, small[response], family)
    assert_allclose(fit.table().iloc[1, :2] * unit, expected, atol=2e-6)


@pytest.mark.parametrize(
    ("function", "start", "best"),
    [
        (lambda a: -((a - 3) ** 2) - 1e9, 0.0, 3.0),
        (lambda a: -((1e-9 * a - 3) ** 2), 0.0, 3e9),
        (lambda a: -1e-20 * jnp.cosh(a - 3), 0.0, 3.0),
        (lambda a: -1e20 * jnp.cosh(a - 3), 0.0, 3.0),
        (lambda s: 0.01 * jnp.log(s) - s, 0.5, 0.01),
    ],
)
def test_no_false_convergence(function, start, best):
    assert_allclose(mlmap.fit(function, start).params, best, rtol=1e-8)


def test_saddles_are_left(random):
    fit = mlmap.fit(lambda p: -((p[0] ** 2 - 1) ** 2) - p[1] ** 2, np.array([0.0, 1.0]))
    assert_allclose(abs(fit.params), [1, 0], atol=1e-9)
    y = np.concatenate([random.normal(-3, 1, 100), random.normal(3, 1, 100)])
    assert_allclose(
        np.sort(mlmap.fit(mixture, mixture_init([0.0, 0.0]), y).params["m"]), [-3, 3], atol=0.2
    )


def test_a_wall_of_nan_is_not_a_maximum():
    with pytest.raises(FitError, match="positive") as caught:
        mlmap.fit(lambda v: jnp.where(v > 0, -v, jnp.nan), 1.0)
    assert caught.value.fit.status == "not_converged"


def test_awkward_but_healthy_fits_raise_no_alarm(random):
    x, noise = random.normal(size=(2, 60))
    twin = x + 1e-7 * random.normal(size=60)
    counts = random.poisson(3, 60)
    exact = mlmap.regress(np.column_stack([x, twin - x]), counts, "poisson").table().iloc[2, :2]
    for fitter in (mlmap.regress, by_hand):
        assert_allclose(
            fitter(np.column_stack([x, twin]), counts, "poisson").table().iloc[2, :2], exact, 1e-5
        )
        events = np.arange(60) > 30
        events[[30, 31]] = True, False
        assert fitter(np.arange(60.0) ** 3, events.astype(int), "bernoulli").converged
    nearly = mlmap.regress(x, 1 + x + 1e-11 * noise)
    assert_allclose(
        nearly.stderr()["coef"], 1e-11 * mlmap.regress(x, noise).stderr()["coef"], rtol=1e-4
    )


def newton(X, y):
    """Return a logistic fit and its errors by textbook IRLS."""
    A = np.column_stack([np.ones(len(y)), X])
    w = np.zeros(A.shape[1])
    for _ in range(25):
        p = 1 / (1 + np.exp(-A @ w))
        information = A.T * (p * (1 - p)) @ A
        w += np.linalg.solve(information, A.T @ (y - p))
    return np.column_stack([w, np.sqrt(np.diag(np.linalg.inv(information)))])


@BOTH
@pytest.mark.parametrize("case", ["plain", "seven events", "rare level", "sorted", "periodic"])
def test_tall_data_that_a_subsample_misrepresents(fitter, random, case):
    n = 120_000
    X = random.normal(size=(n, 3))
    y = (random.random(n) < 1 / (1 + np.exp(-X @ [1.0, -0.5, 0.2]))).astype(float)
    if case == "seven events":
        y = np.isin(np.arange(n), random.choice(n, 7)).astype(float)
    elif case == "rare level":
        X[:, 2], X[[11, 50, 70], 2], y[[11, 50, 70]] = 0, 1, [0, 1, 1]
    elif case == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    elif case == "periodic":
        X[:, 2] = np.arange(n) % 11
    assert_allclose(fitter(X, y, "bernoulli").table().iloc[:, :2], newton(X, y), rtol=1e-6)


@BOTH
@pytest.mark.parametrize("rows", [[11, 50, 70], np.arange(0, 120_000, 7)])
def test_tall_data_with_a_level_that_has_no_events(fitter, random, rows):
    X = random.normal(size=(120_000, 2))
    y = (random.random(len(X)) < 0.3).astype(float)
    X[:, 1], X[rows, 1], y[rows] = 0, 1, 0
    fit = warned("Boundary", fitter, X, y, "bernoulli")
    assert fit.flagged == [fit.names[2]]
    assert_allclose(
        fit.table().iloc[:2, :2], newton(np.delete(X, rows, 0)[:, 0], np.delete(y, rows)), rtol=1e-6
    )


@pytest.mark.parametrize("levels", [700, 3500])
@pytest.mark.parametrize("fault", [None, "empty", "collinear"])
def test_wide_problems_get_the_same_verdicts(random, levels, fault):
    group = np.repeat(np.arange(levels), 4)
    y = 1 + random.poisson(3, len(group))
    y[group == 5] *= fault != "empty"
    data = pd.DataFrame({"g": group, "y": y, "z": (group == 7) * 1.0})
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        fit = mlmap.regress(
            "y ~ 0 + C(g)" + " + z" * (fault == "collinear"), data, "poisson", progress=False
        )
    expected = {
        None: ("converged", []),
        "empty": ("boundary", ["C(g)[5]"]),
        "collinear": ("unidentified", ["C(g)[7]", "z"]),
    }
    assert (fit.status, fit.flagged) == expected[fault]
    assert_allclose(np.exp(fit.coef.iloc[10:levels]), y.reshape(-1, 4).mean(1)[10:], rtol=1e-7)


@pytest.mark.parametrize("prior", [mlmap.priors.Normal(scale=0.3), mlmap.priors.Laplace(scale=0.3)])
def test_rounding_never_passes_an_infinite_theta_for_a_maximum(prior):
    for seed in range(60):
        random = np.random.default_rng(seed)
        X = random.normal(size=(80, 4))
        y = random.binomial(8, 0.5, 80)  # half the variance of Poisson counts
        with pytest.warns(mlmap.FitWarning, match="theta"):
            assert mlmap.regress(X, y, "negative_binomial", prior=prior).status == "boundary"


@pytest.mark.parametrize(
    "prior", [None, mlmap.priors.Normal(scale=1.0), mlmap.priors.Laplace(scale=1.0)]
)
@pytest.mark.parametrize("slopes", [[1.0, 2.0], [0.0, 0.0]])
def test_an_exact_fit_on_kinks_is_a_boundary(prior, slopes, random):
    X = random.normal(size=(20, 2))
    fit = warned("every row exactly", mlmap.regress, X, 1 + X @ slopes, "laplace", prior=prior)
    assert (fit.status, fit.flagged) == ("boundary", ["sigma"])
    assert_allclose(fit.coef, [1, *slopes], atol=1e-9)


def test_an_exact_fit_on_hand_written_kinks_is_a_boundary(random):
    X = random.normal(size=(20, 2))

    def log_likelihood(p, X):
        return stats.laplace.logpdf(X[:, 0] - 2 * X[:, 1], X @ p["w"], p["scale"])

    init = {"w": np.zeros(2), "scale": positive(1.0)}
    fit = warned("every row exactly", mlmap.fit, log_likelihood, init, X)
    assert fit.flagged == ["scale"]
    assert_allclose(fit.params["w"], [1, -2], atol=1e-9)


def test_tiny_noise_on_kinks_is_not_an_exact_fit(random):
    X = random.normal(size=(20, 2))
    y = 1 + X @ [1, 2] + 1e-7 * random.laplace(size=20)
    fit = mlmap.regress(X, y, "laplace", prior=mlmap.priors.Laplace(scale=1.0))
    assert_allclose(fit.params["sigma"], abs(y - fit.predict(X)).mean(), rtol=1e-3)


def test_a_lasso_on_kinks_is_never_taken_for_a_boundary():
    for seed in range(150):
        random = np.random.default_rng(seed)
        X = random.normal(size=(15, 10))
        y = 2 * X[:, 0] + random.normal(size=15)
        prior = mlmap.priors.Laplace(scale=0.5)
        assert mlmap.regress(X, y, "laplace", prior=prior, fixed={"sigma": 1.0}).converged


@pytest.mark.parametrize("n", [300, 9000, 30_001])
def test_an_exact_fit_is_a_boundary_whatever_its_rounding(n, random):
    X = random.normal(size=(n, 3))
    assert warned("every row exactly", mlmap.regress, X, 1 + X[:, 0]).flagged == ["sigma"]


@pytest.mark.parametrize("hinge", [jax.nn.relu, lambda u: jnp.where(u > 0, u, 0.0)])
def test_the_edge_of_a_region_with_no_loss_is_no_maximum(hinge, random):
    def log_likelihood(p, x):
        return -(hinge(1 - jnp.sign(x) * (p[0] + p[1] * x)) ** 2)

    for x in random.normal(size=(25, 6)):
        assert not mlmap.fit(log_likelihood, np.zeros(2), x, on_failure="return").converged


@pytest.mark.parametrize(("n", "p"), [(1500, 400), (300, 700)])
def test_wide_separation_is_seen_without_probing_each_direction(random, monkeypatch, n, p):
    X = random.normal(size=(n, p))
    monkeypatch.setattr("mlmap.inference.geometry.split", None)
    with pytest.raises(FitError, match="separate") as caught:
        mlmap.regress(X, X.sum(1) > 0, "bernoulli", progress=False)
    assert caught.value.fit.status == "unbounded"


def test_a_lasso_recovers_from_a_step_that_saturates_a_rare_column():
    X, y = load_digits(return_X_y=True)
    X = (X - X.mean(0)) / np.maximum(X.std(0), 1e-9)
    fit = mlmap.regress(X, y, "multinomial", prior=mlmap.priors.Laplace(scale=1), progress=False)
    pull = (np.eye(10)[y] - fit.predict().to_numpy())[:, 1:].T @ X
    coef = fit.coef.to_numpy().reshape(9, -1)[:, 1:]
    assert_allclose(pull[coef != 0], np.sign(coef[coef != 0]), atol=1e-5)
    assert (abs(pull) <= 1 + 1e-5).all()


def test_the_digits_are_separable():
    X, y = load_digits(return_X_y=True)
    fit = mlmap.regress(X, y, "multinomial", on_failure="return", progress=False)
    assert fit.status == "unbounded"


@pytest.mark.parametrize("truth", [0.0, 2.0])
def test_a_loss_that_is_zero_at_a_strict_minimum_is_not_separated(random, truth):
    X = random.normal(size=(9000, 70))
    fit = mlmap.fit(lambda w, d: -((d[0] @ w - d[1]) ** 2), np.ones(70), (X, truth * X.sum(1)))
    assert fit.converged
    assert_allclose(fit.params, truth, atol=1e-8)


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_thousands_of_levels_of_which_many_have_no_events(random, family):
    g = np.repeat(np.arange(3500), 6)
    y = (random.random(len(g)) < 0.2) & (np.arange(len(g)) % 6 > 0)
    y[1] = True  # in the base level
    with pytest.warns(FitWarning, match="keeps rising"):
        fit = mlmap.regress("y ~ C(g)", {"y": y, "g": g}, family, progress=False)
    means = np.bincount(g, y) / 6
    assert fit.status == "boundary"
    assert fit.flagged == [f"C(g)[T.{level}]" for level in np.flatnonzero(means == 0)]
    assert_allclose(fit.predict(), means[g], atol=1e-7)


@pytest.mark.parametrize("units", [1, 100])
def test_a_small_loss_at_a_boundary_is_not_separation(units):
    y = units * np.array([4, 0.999, 1.0005, 0.9997, 1.0002, 1.0006, 0.9996, 1.0001, 1.0003, 0.9998])

    def decay(p, y):
        return -((y - p[0] - p[1] * jnp.exp(-p[2] * np.arange(10))) ** 2)

    with pytest.warns(FitWarning):
        fit = mlmap.fit(decay, np.array([0.0, units, 1]), y)
    assert (fit.status, fit.flagged) == ("boundary", ["params[2]"])


def test_an_exact_ridge_through_the_origin_is_not_separation():
    with pytest.warns(FitWarning):
        fit = mlmap.fit(lambda p: -((p[0] / (p[1] + 1e-30) - 2) ** 2), np.ones(2))
    assert fit.status == "unidentified"


def test_separation_does_not_flag_what_a_prior_holds(random):
    X = random.normal(size=(100, 3))
    fit = mlmap.fit(
        lambda w, d: -jnp.logaddexp(0, -d[1] * (d[0] @ w)),
        np.zeros(3),
        (X, np.sign(X @ [1, 0.3, 0])),
        log_prior=lambda w: -(w[2] ** 2) / 2,
        on_failure="return",
    )
    assert (fit.status, fit.flagged) == ("unbounded", ["params[0]", "params[1]"])
