"""One battery over every family, then censoring, truncation and a user's own."""

import json
import subprocess
import sys
from functools import cache

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import special, stats

import mlmap

N = 3000
X = np.random.default_rng(0).uniform(-1, 1, N)


class Inflated:
    def __init__(self, base, zero):
        self.base, self.zero = base, zero

    def logpmf(self, y):
        return np.log(self.zero * (y == 0) + (1 - self.zero) * self.base.pmf(y))

    def rvs(self, random_state):
        return self.base.rvs(random_state=random_state) * (random_state.random(N) > self.zero)

    def mean(self):
        return (1 - self.zero) * self.base.mean()


class Compound:
    """Tweedie's distribution from its definition, a Poisson sum of gamma amounts."""

    def __init__(self, mu, phi, power):
        self.mu, self.rate = mu, mu ** (2 - power) / phi / (2 - power)
        self.shape, self.scale = (2 - power) / (power - 1), phi * (power - 1) * mu ** (power - 1)

    def logpdf(self, y):
        k = np.arange(1, 400)[:, None]
        terms = stats.poisson.logpmf(k, self.rate) + stats.gamma.logpdf(
            y + (y == 0), k * self.shape, scale=self.scale
        )
        return np.where(y > 0, special.logsumexp(terms, 0), -self.rate)

    def cdf(self, y):
        k = np.arange(1, 400)[:, None]
        below = stats.poisson.pmf(k, self.rate) * stats.gamma.cdf(
            y, k * self.shape, scale=self.scale
        )
        return np.exp(-self.rate) + below.sum(0)

    def rvs(self, random_state):
        return random_state.gamma(random_state.poisson(self.rate) * self.shape, self.scale)

    def mean(self):
        return self.mu


class Levels:
    def __init__(self, chances):
        self.chances = chances

    def logpmf(self, y):
        return np.log(self.chances[np.arange(len(y)), y])

    def rvs(self, random_state):
        return (random_state.random((N, 1)) > self.chances.cumsum(1)).sum(1)

    def mean(self):
        return self.chances


def negative_binomial(mu, theta):
    return stats.nbinom(theta, theta / (theta + mu))


def linear(build):
    return lambda a, b, *rest: build(a + b * X, *rest)


# Each family's distribution as a function of its flat parameters, and their true values.
FAMILIES = {
    "gaussian": (linear(stats.norm), [1, 2, 0.5]),
    "student_t": (linear(lambda t, s, df: stats.t(df, t, s)), [1, 2, 0.5, 4]),
    "laplace": (linear(stats.laplace), [1, 2, 0.5]),
    "bernoulli": (linear(lambda t: stats.bernoulli(special.expit(t))), [-0.5, 1]),
    "binomial": (linear(lambda t: stats.binom(7, special.expit(t))), [-0.5, 1]),
    "poisson": (linear(lambda t: stats.poisson(np.exp(t))), [1, 0.5]),
    "negative_binomial": (linear(lambda t, k: negative_binomial(np.exp(t), k)), [1, 0.5, 2]),
    "zero_inflated_poisson": (
        linear(lambda t, z: Inflated(stats.poisson(np.exp(t)), z)),
        [1, 0.5, 0.3],
    ),
    "zero_inflated_negative_binomial": (
        linear(lambda t, k, z: Inflated(negative_binomial(np.exp(t), k), z)),
        [2, 0.5, 3, 0.3],
    ),
    "gamma": (linear(lambda t, k: stats.gamma(k, scale=np.exp(t) / k)), [1, 0.5, 3]),
    "inverse_gaussian": (linear(lambda t, k: stats.invgauss(np.exp(t) / k, scale=k)), [1, 0.5, 6]),
    "tweedie": (linear(lambda t, phi, power: Compound(np.exp(t), phi, power)), [1, 2, 1.5, 1.4]),
    "beta": (
        linear(lambda t, phi: stats.beta(special.expit(t) * phi, special.expit(-t) * phi)),
        [-0.5, 1, 8],
    ),
    "lognormal": (linear(lambda t, s: stats.lognorm(s, scale=np.exp(t))), [1, 0.5, 0.7]),
    "weibull": (linear(lambda t, k: stats.weibull_min(k, scale=np.exp(t))), [1, 0.5, 1.7]),
    "multinomial": (
        lambda a, b, c, d: Levels(
            special.softmax(np.column_stack([0 * X, a + b * X, c + d * X]), 1)
        ),
        [0.5, 1, -0.5, -1],
    ),
    "ordinal": (
        lambda b, *cuts: Levels(
            np.diff(special.expit(np.array([-np.inf, *cuts, np.inf]) - b * X[:, None]))
        ),
        [1, -1, 0, 2],
    ),
}
EVERY = pytest.mark.parametrize("family", FAMILIES)


def log_density(distribution, y):
    return distribution.logpmf(y) if hasattr(distribution, "logpmf") else distribution.logpdf(y)


def regress(family, data, **keywords):
    return mlmap.regress(
        "y ~ x",
        data,
        family,
        trials=7 if family == "binomial" else None,
        progress=False,
        **keywords,
    )


@cache
def fitted(family):
    distribution, truth = FAMILIES[family]
    data = pd.DataFrame(
        {"x": X, "y": distribution(*truth).rvs(random_state=np.random.default_rng(1))}
    )
    fit = regress(family, data)
    return data, fit, distribution(*fit.table().estimate)


@EVERY
def test_density_and_mean_match_an_outside_formula(family):
    data, fit, distribution = fitted(family)
    assert_allclose(
        fit.log_likelihood, log_density(distribution, data.y.to_numpy()).sum(), rtol=1e-11
    )
    assert_allclose(
        fit.predict(), distribution.mean() / (7 if family == "binomial" else 1), rtol=1e-10
    )


@EVERY
def test_parameters_are_recovered_and_simulated(family):
    data, fit, _ = fitted(family)
    table = fit.table()
    assert (abs(table.estimate - FAMILIES[family][1]) < 4 * table.stderr).all()
    again = regress(family, data.assign(y=fit.simulate(seed=2))).table()
    assert (abs(again.estimate - table.estimate) < 4 * table.stderr).all()


@EVERY
def test_frequency_weights_equal_repeated_rows(family):
    data = fitted(family)[0].head(500).assign(w=np.arange(500) % 4)
    weighted, repeated = (
        regress(family, data, weights="w"),
        regress(family, data.loc[data.index.repeat(data.w)]),
    )
    assert_allclose(weighted.table().estimate, repeated.table().estimate, rtol=1e-6)
    assert_allclose(
        weighted.table().stderr, repeated.table().stderr, rtol=1e-3 if family == "laplace" else 1e-6
    )
    assert_allclose(weighted.bic, repeated.bic, rtol=1e-10)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "multinomial"])
def test_quantile_residuals_are_normal_and_prediction_intervals_cover(family):
    data, fit, _ = fitted(family)
    assert stats.kstest(fit.residuals("quantile"), "norm").pvalue > 0.01
    if family != "ordinal":
        data = data.head(600)
        limits = fit.predict(
            data, "prediction", level=0.8, trials=7 if family == "binomial" else None
        )
        assert ((limits.lower < data.y) & (data.y < limits.upper)).mean() < 0.85
        assert ((limits.lower <= data.y) & (data.y <= limits.upper)).mean() > 0.75


@pytest.mark.parametrize("power", [1.02, 1.1, 1.5, 1.9, 1.99])
def test_tweedies_series_holds_for_any_number_of_amounts(power, random):
    phi = 1 / np.geomspace(0.1, 150, 200) / (2 - power)
    y = Compound(1.0, phi, power).rvs(random)
    fit = mlmap.regress("y ~ 1", {"y": y}, "tweedie", fixed={"phi": phi, "power": power})
    truth = Compound(np.exp(fit.coef.iloc[0]), phi, power)
    assert_allclose(fit.log_likelihood, truth.logpdf(y).sum(), atol=1e-8, rtol=0)
    below = stats.norm.cdf(fit.residuals("quantile"))  # which is random only at zero
    assert_allclose(below[y > 0], truth.cdf(y)[y > 0], atol=1e-10, rtol=0)


@pytest.mark.parametrize("amounts", [2.0, 20.0])  # every row has few, or only some rows do
@pytest.mark.parametrize("unit", [1e-9, 1e6])
def test_tweedies_errors_are_the_curvature_of_its_definition(amounts, unit, random):
    mean = np.where(X[:400] > 0, unit, unit / 100)
    y = Compound(mean, unit**0.6 / amounts / 0.6, 1.4).rvs(random)
    fit = mlmap.regress("y ~ 1", {"y": y}, "tweedie", offset=np.log(mean))
    centre, root = fit.table().estimate.to_numpy(), np.linalg.cholesky(fit.cov())

    def fall(move):
        level, phi, power = centre + move
        return fit.log_likelihood - Compound(mean * np.exp(level), phi, power).logpdf(y).sum()

    assert (y == 0).any()
    assert_allclose(fall(0.0), 0.0, atol=1e-8)
    for move in 1e-3 * root.T:  # along each, a standard error costs half a nat
        assert_allclose(fall(move) + fall(-move), 1e-6, rtol=1e-2)
        assert_allclose(fall(move), fall(-move), atol=1e-7)


def test_saved_fits_predict_the_same_in_a_new_process(tmp_path):
    for family in FAMILIES:
        fitted(family)[1].save(tmp_path / family)
    script = """
import json, pathlib, sys, mlmap
fits = {path.name: mlmap.load(path) for path in pathlib.Path(sys.argv[1]).iterdir()}
bands = {k: fit.predict({"x": [-0.3, 0.8]}, "confidence") for k, fit in fits.items()}
print(json.dumps({k: band.to_numpy().tolist() for k, band in bands.items()}))
"""
    output = subprocess.run(
        [sys.executable, "-c", script, tmp_path], check=True, capture_output=True
    )
    for family, values in json.loads(output.stdout).items():
        assert (
            values
            == fitted(family)[1].predict({"x": [-0.3, 0.8]}, "confidence").to_numpy().tolist()
        )


@pytest.mark.parametrize(
    "family", ["gaussian", "student_t", "gamma", "weibull", "poisson", "negative_binomial"]
)
def test_censoring_with_truncation_matches_scipy(family):
    data, _, _ = fitted(family)
    discrete = family in ("poisson", "negative_binomial")
    bottom, low, high = (0, 2, 6) if discrete else data.y.quantile([0.1, 0.3, 0.8])
    kept = (data.y > bottom) & (data.index < 600)
    fit = regress(family, data[kept], censor=(low, high), truncate=(bottom, None))
    d, y = FAMILIES[family][0](*fit.table().estimate), data.y
    middle = np.where(y >= high, d.logsf(high - discrete), log_density(d, y))
    rows = np.where(y <= low, np.log(d.cdf(low) - d.cdf(bottom)), middle) - d.logsf(bottom)
    assert_allclose(fit.log_likelihood, rows[kept].sum(), rtol=1e-9)
    assert stats.kstest(fit.residuals("quantile"), "norm").pvalue > 0.01
    simulated = fit.simulate()
    assert (simulated.min(), simulated.max()) == (low, high)


@pytest.mark.parametrize("limit", [0, 1, 4])
def test_truncated_counts_keep_their_digits_where_little_is_left_above_the_limit(random, limit):
    x = np.repeat([-25.0, 0.0, 1.0, 2.0], 30)
    y = limit + 1 + random.poisson(np.exp(x))
    fit = mlmap.regress(np.zeros((120, 0)), y, "poisson", truncate=(limit, None), offset=x)
    d = stats.poisson(np.exp(x + fit.coef.iloc[0]))
    assert_allclose(fit.log_likelihood, (d.logpmf(y) - d.logsf(limit)).sum(), rtol=1e-9)
    assert_allclose((d.mean() * d.sf(limit - 1) / d.sf(limit)).sum(), y.sum(), rtol=1e-8)


@pytest.mark.parametrize(
    ("family", "link"),
    [
        ("bernoulli", "logit"),
        ("bernoulli", "probit"),
        ("bernoulli", "cloglog"),
        ("ordinal", "logit"),
        ("ordinal", "probit"),
    ],
)
def test_a_row_far_in_a_tail_changes_nothing(family, link):
    data = fitted(family)[0].head(300)
    far = pd.concat([data, pd.DataFrame({"x": [-900.0, 300.0], "y": [0, data.y.max()]})])
    assert_allclose(
        regress(family, far, link=link).table(), regress(family, data, link=link).table(), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("family", "value"),
    [
        ("poisson", -1),
        ("poisson", 2.5),
        ("gamma", 0),
        ("beta", 1),
        ("binomial", 8),
        ("tweedie", -1),
        ("bernoulli", 0.5),
        ("bernoulli", 2),
        ("weibull", 0),
    ],
)
def test_support_errors_name_the_column_and_the_row(family, value):
    data = fitted(family)[0].head(30).astype(float)
    data.loc[[4, 9], "y"] = value
    with pytest.raises(ValueError, match=r"response y .*row 4"):
        regress(family, data)


def test_a_users_family_gets_everything_from_its_density():
    def log_prob(y, rate, shape):  # Weibull's, with no support, start, mean or cdf
        return jnp.log(shape * rate) + (shape - 1) * jnp.log(rate * y) - (rate * y) ** shape

    data = fitted("weibull")[0].head(300).assign(seen=np.arange(300) % 3 > 0)
    own = regress(mlmap.Family(log_prob, links={"rate": "log", "shape": "log"}), data, event="seen")
    built_in = regress("weibull", data, event="seen")
    assert_allclose(
        [*own.coef, own.log_likelihood], [*-built_in.coef, built_in.log_likelihood], rtol=1e-8
    )
    for interval in ("confidence", "prediction"):
        assert_allclose(
            own.predict(data.head(), interval), built_in.predict(data.head(), interval), rtol=1e-6
        )
    assert_allclose(own.residuals("quantile"), built_in.residuals("quantile"), atol=1e-6)


def test_a_users_counts_can_be_inflated_predicted_and_saved(tmp_path):
    counts = mlmap.Family(
        lambda y, rate: y * jnp.log(rate) - rate - gammaln(y + 1), {"rate": "log"}
    )
    data, family = fitted("zero_inflated_poisson")[0].head(400), mlmap.zero_inflated(counts)
    own, built_in = (
        regress(f, data, formulas={"zero": "~ x"}) for f in (family, "zero_inflated_poisson")
    )
    assert_allclose(own.table("expected"), built_in.table("expected"), rtol=1e-6)
    own.save(tmp_path / "fit")
    assert_allclose(
        mlmap.load(tmp_path / "fit", family=family).predict(data), built_in.predict(), rtol=1e-8
    )
    with pytest.raises(ValueError, match="family="):
        mlmap.load(tmp_path / "fit").predict(data)


def test_a_users_family_finds_its_own_start(random):
    def gumbel(y, loc, scale):
        z = (y - loc) / scale
        return -z - jnp.exp(-z) - jnp.log(scale)

    y = random.gumbel(-5e4, 300, 200)
    fit = mlmap.regress(
        "y ~ 1", {"y": y}, mlmap.Family(gumbel, {"loc": "identity", "scale": "log"})
    )
    loc, scale = stats.gumbel_r.fit(y)
    assert_allclose(
        [*fit.table().estimate, fit.predict()[0]],
        [loc, scale, loc + np.euler_gamma * scale],
        rtol=1e-7,
    )


@pytest.mark.parametrize(
    ("links", "match"),
    [({"mu": "log"}, "same parameters"), ({"rate": "sqrt"}, "Choose from"), ({}, "links")],
)
def test_a_malformed_family_is_refused(links, match):
    with pytest.raises((ValueError, TypeError), match=match):
        mlmap.Family(lambda y, rate: -rate * y, links)
