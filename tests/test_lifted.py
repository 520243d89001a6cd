"""A function with its matrix products and lookups lifted out has the derivatives of the whole."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose
from scipy import optimize

import mlmap
from mlmap.objective import lifted as lifting
from mlmap.objective.parameters import Layout
from mlmap.reading import likelihood_of

N = 70


@pytest.fixture(autouse=True)
def any_size_is_worth_lifting(monkeypatch):
    monkeypatch.setattr(lifting, "_WORTH_LIFTING", 0)


@pytest.fixture
def data(random):
    return {
        "X": random.normal(size=(N, 4)),
        "Z": np.asfortranarray(random.normal(size=(N, 2)), np.float32),
        "y": random.normal(size=N),
        "k": random.integers(3, size=N),
        "seen": random.random(N) < 0.7,
        "wide": random.normal(size=(N, 40)),
        "none": np.zeros((N, 0), int),
        "df": 5.0,
        "stamp": 2**60 + np.arange(N),
    }


def line(w, d):
    return d["X"] @ w[:4]


def by_column(w, d):
    return w[0] * d["y"] - d["k"] * w[1] + w[2] * w[3] * d["y"] * d["seen"] + w[4] * d["y"] ** 2


def softmax(w, d):
    scores = jnp.pad(d["X"] @ w.reshape(2, 4).T, ((0, 0), (1, 0)))
    return (jax.nn.log_softmax(scores) * (d["k"][:, None] == jnp.arange(3))).sum(1)


def censored(w, d):
    z = (d["y"] - line(w, d)) * jnp.exp(w[4])
    return jnp.where(d["seen"], w[4] - z**2 / 2, special.log_ndtr(-z))


@jax.custom_vjp
def once(x):
    return jnp.cosh(x)


once.defvjp(lambda x: (once(x), x), lambda x, g: (g * jnp.sinh(x),))

LIFTED = {
    "a scale": lambda w, d: stats.t.logpdf(d["y"], d["df"], line(w, d) + w[4], jnp.exp(w[5])),
    "two matrices": lambda w, d: stats.norm.logpdf(d["y"], line(w, d), jnp.exp(d["Z"] @ w[6:])),
    "counts": lambda w, d: stats.poisson.logpmf(d["k"], jnp.exp(w[::2] @ d["X"].T)),
    "a weighted sum": lambda w, d: -jnp.cosh((w[:4] * d["X"]).sum(1) - d["y"]),
    "a sum in each row": lambda w, d: jax.vmap(lambda x: -jnp.cosh(jnp.sum(x * w[4:])))(d["X"]),
    "a user's rule on data": lambda w, d: w[d["k"]] ** 2 * special.gammaln(once(d["y"])),
    "values used twice": lambda w, d: -jnp.cosh(line(w, d) * w[0] + d["Z"] @ w[2:4]),
    "a total": lambda w, d: -jnp.logaddexp(0.0, line(w, d)).sum(),
    "the product alone": line,
    "several predictors": softmax,
    "truth values": censored,
    "transformed weights": lambda w, d: -((d["y"] - line(jnp.exp(w) * 2, d)) ** 2),
    "a smooth floor": lambda w, d: -jnp.cosh(line(jnp.sin(w) * w, d) + w[7]),
    "held weights": lambda w, d: -jnp.cosh(line(jnp.ones(5).at[1:3].set(w[:2] ** 2), d)),
    "groups": lambda w, d: -jnp.cosh(w[5:][d["k"]] + line(w, d) - d["y"]),
    "groups from one": lambda w, d: -jnp.cosh(jnp.exp(w)[(d["k"] + 1.0).astype(int) - 1] - d["y"]),
    "groups from the end": lambda w, d: -jnp.cosh(w[-1 - d["k"]] - d["y"]),
    "a group's slopes": lambda w, d: -jnp.cosh((w[:6].reshape(3, 2)[d["k"]] ** 2).sum(1) - d["y"]),
    "pairs": lambda w, d: -jnp.logaddexp(0.0, w[d["k"]] - w[2 * d["k"] + 1]),
    "a group read twice": lambda w, d: -jnp.cosh(w[d["k"]] * d["y"]) - w[d["k"]] ** 4,
    "mixed weights": lambda w, d: -((d["y"] - line(w * w[7], d)) ** 2),
    "centred weights": lambda w, d: -((d["y"] - line(w - w.mean(), d)) ** 2),
    "effects that add up to zero": lambda w, d: (
        -jnp.cosh(jnp.append(w[:2], -w[:2].sum())[d["k"]] - line(w[4:], d))
    ),
    "separate columns": lambda w, d: -jnp.cosh(w[7] + by_column(w, d)),
    "unpacked coefficients": lambda w, d: -jnp.cosh(by_column(tuple(w), d) * d["y"]),
    "columns beside a kink": lambda w, d: -jnp.cosh(by_column(w, d) + abs(w[7]) * d["y"] ** 3),
    "columns of a matrix": lambda w, d: -jnp.cosh(sum(w[j] * d["X"][:, j] for j in range(4))),
    "a sum that is written twice": lambda w, d: d["y"] * by_column(w, d) - jnp.exp(by_column(w, d)),
    "a part of a sum that is read again": lambda w, d: (
        -jnp.cosh((part := line(w, d) - w[d["k"]]) - d["Z"] @ w[6:]) * jnp.cos(part)
    ),
    "a term that is added twice": lambda w, d: -jnp.cosh(line(w, d) + w[d["k"]] + line(w, d)),
    "intercepts": lambda w, d: -jnp.cosh(w[4] - (line(w, d) - w[5:6]) + w[0]),
    "an intercept that is read again": lambda w, d: -jnp.cosh(line(w, d) + (b := w[4])) * b,
    "one intercept for each predictor": lambda w, d: special.logsumexp(
        d["Z"] @ w[:4].reshape(2, 2) - w[4:6] + w[7], 1
    ),
    "an intercept that makes more predictors": lambda w, d: special.logsumexp(
        line(w, d)[:, None] * np.arange(2) + (d["Z"] @ w[:2, None] + w[4:6]), 1
    ),
    "signs": lambda w, d: -jnp.exp(d["y"] - (-line(w, d) - (w[d["k"]] - d["Z"] @ w[6:]))),
    "slopes by group": lambda w, d: -jnp.cosh(w[d["k"]] + w[3:][d["k"]] * d["y"] * d["seen"]),
    "a group inside and outside a sum": lambda w, d: (
        d["y"] * w[d["k"]] - jnp.exp(w[d["k"]] + line(w[4:], d))
    ),
    "sums of several predictors": lambda w, d: special.logsumexp(
        d["X"] @ w.reshape(4, 2) - w[:6].reshape(3, 2)[d["k"]] + (d["Z"] @ w[:2])[:, None], 1
    ),
    "a pick in each row": lambda w, d: jax.nn.log_softmax(
        d["X"] @ w[np.arange(12) % 8].reshape(4, 3)
    )[jnp.arange(len(d["k"])), d["k"]],
    "a matrix read twice": lambda w, d: -((line(w, d) - d["X"][:, 0]) ** 2),
    "another path for one row": lambda w, d: -(line(w, d) ** (2 if len(d["y"]) > 1 else 4)),
    "labels as optax takes them": lambda w, d: (
        -optax.softmax_cross_entropy_with_integer_labels(
            d["X"] @ w[np.arange(12) % 8].reshape(4, 3), d["k"]
        )
    ),
    "a total of picks": lambda w, d: jnp.take_along_axis(
        jax.nn.log_softmax(d["X"] @ w.reshape(4, 2)), d["k"][:, None] % 2, 1
    ).sum(),
    "no dummies at all": lambda w, d: -jnp.cosh(line(w, d) + d["none"] @ w[:0]),
    "ten predictors and a matrix of targets": lambda w, d: (
        jax.nn.log_softmax(d["X"] @ w[np.arange(40) % 7].reshape(4, 10))[:, :2] * d["Z"]
    ).sum(1),
    "terms that are read again": lambda w, d: (t := d["X"] * w[:4]).sum(1) * t[:, 0],
}
LEFT = {
    "a lag": lambda w, d: -(jnp.cumsum(line(w, d)) ** 2),
    "two columns": lambda w, d: -jnp.cosh(w[0] * d["y"] + w[1] * d["k"]),
    "weights with no curvature": lambda w, d: line(special.gammainc(jnp.exp(w + w[7]), 1.0), d),
    "kinked weights": lambda w, d: -((d["y"] - line(abs(w), d)) ** 2),
    "weights scaled by data": lambda w, d: -((d["y"] - line(w * d["df"], d)) ** 2),
    "a group that moves": lambda w, d: -(w[(d["y"] > w[0]).astype(int)] ** 2),
    "a group out of range": lambda w, d: -(w.at[9 * d["k"]].get(mode="clip") ** 2),
    "a long table": lambda w, d: -((d["y"] - (w[0] * np.arange(500.0))[d["k"]]) ** 2),
    "a table in many terms": lambda w, d: -jnp.cosh(sum(w[(d["k"] + j) % 8] for j in range(10))),
    "a table that is left in": lambda w, d: (
        -((line(w, d) - (w[7] * np.eye(20))[d["k"], d["k"]]) ** 2)
    ),
    "a sum on a grid": lambda w, d: line(w, d) / jnp.exp(w[7] * np.linspace(0, 1, 99)).sum(),
    "one weight for all columns": lambda w, d: -jnp.cosh((d["X"] * w[0]).sum(1)),
    "a wide matrix read twice": lambda w, d: -((line(w, d) - d["wide"][:, 0]) ** 2),
    "integers past 2**53": lambda w, d: -((line(w, d) - d["stamp"] % 3) ** 2),
    "no second derivative": lambda w, d: special.gammainc(jnp.exp(line(w, d)), 1.0),
    "its own length": lambda w, d: -(line(w, d) ** 2) / len(d["y"]),
}


def pair(function, data, weights=None):
    whole = likelihood_of(function, Layout.of(np.zeros(8)), data, weights, True)
    return lifting.lifted(whole), whole


@pytest.mark.parametrize("name", LIFTED)
def test_derivatives_are_those_of_the_whole(name, data, random):
    x, directions, index = random.normal(size=8) / 3, random.normal(size=(8, 2)), [5, 0, 2]
    lifted, whole = pair(LIFTED[name], data)
    assert isinstance(lifted, lifting.Lifted)
    expected, curvature = whole.expand(x), lifted.curvature(x)
    for found, wanted in zip(lifted.expand(x), expected):
        assert_allclose(found, wanted, rtol=1e-11, atol=1e-11)
    assert_allclose(lifted.slope(x).gradient, expected.gradient, atol=1e-11)
    assert_allclose(curvature.times(directions), expected.hessian @ directions, atol=1e-10)
    if name in ("transformed weights", "groups", "held weights"):  # no parameter is in two slots
        assert_allclose(curvature.diagonal(), expected.hessian.diagonal(), atol=1e-10)
    assert_allclose(curvature.block(np.array(index)), expected.hessian[index][:, index], atol=1e-10)


@pytest.mark.parametrize("name", LEFT)
def test_any_other_function_is_left_whole(name, data):
    lifted, whole = pair(LEFT[name], data)
    assert lifted is whole


def test_rows_without_weight_may_hold_anything(data, random):
    weights, x = random.integers(3, size=N), random.normal(size=8) / 3
    repeated = {k: np.repeat(v, weights, 0) if np.ndim(v) else v for k, v in data.items()}
    data["X"][weights == 0] = np.nan
    lifted, whole = pair(censored, data, weights)[0], pair(censored, repeated)[1]
    for found, wanted in zip(lifted.expand(x), whole.expand(x)):
        assert_allclose(found, wanted, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("name", ["groups", "counts", "separate columns", "slopes by group"])
def test_some_rows_keep_their_groups_and_factorials(name, data, random):
    x, rows = random.normal(size=8) / 3, random.permutation(N)[:20]
    lifted, whole = pair(LIFTED[name], data, random.integers(3, size=N))
    for found, wanted in zip(lifted.take(rows).expand(x), whole.take(rows).expand(x)):
        assert_allclose(found, wanted, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    "name",
    ["a group read twice", "intercepts", "a sum that is written twice", "signs", "slopes by group"],
)
def test_one_sum_has_one_slot(name, data):
    assert pair(LIFTED[name], data)[0].density.n_slots == 1


@pytest.mark.parametrize("n_groups", [30, 700])
def test_constrained_group_rates_are_their_means(n_groups, random):
    group = np.arange(40 * n_groups) % n_groups
    y, held = 1.0 + random.poisson(3, len(group)), np.arange(n_groups) == 2
    init = mlmap.fixed(mlmap.positive(np.ones(n_groups)), where=held)
    fit = mlmap.fit(lambda rate, d: stats.poisson.logpmf(d[1], rate[d[0]]), init, (group, y))
    means = np.bincount(group, y) / 40
    assert isinstance(fit._solved.problem.likelihood, lifting.Lifted)
    assert_allclose(fit.params, np.where(held, 1.0, means), rtol=1e-7)
    assert_allclose(fit.stderr()[~held], np.sqrt(means / 40)[~held], rtol=1e-6)


@pytest.mark.parametrize("table", [jnp.exp, lambda w: w * w[0]], ids=["scaled", "tangled"])
def test_many_directions_are_not_held_for_every_row(table, random):
    group, x, directions = (
        np.arange(40_000) % 8,
        random.normal(size=8),
        random.normal(size=(8, 500)),
    )
    lifted = pair(lambda w, group: -jnp.cosh(table(w)[group] / 9), group)[0]
    curvature, expected = lifted.curvature(x), lifted.expand(x).hessian @ directions
    curvature.times(directions[:, :2])  # compiles
    tracemalloc.start()
    found, peak = curvature.times(directions), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(found, expected, atol=1e-9)
    assert peak < 8 * 40_000 * 500 / 2


def test_a_changed_constant_is_seen(data):
    for df in (3.0, 30.0):
        lifted = pair(LIFTED["a scale"], data | {"df": df})[0]
        with jax.enable_x64(True):
            expected = -stats.t.logpdf(data["y"], df).sum()
        assert_allclose(lifted.slope(np.zeros(8)).value, expected, rtol=1e-13)


def test_a_rule_for_the_gradient_alone_is_fitted(data):
    by_rule = mlmap.fit(lambda w, d: -once(d["y"] - line(w, d)), np.zeros(4), data)
    plain = mlmap.fit(lambda w, d: -jnp.cosh(d["y"] - line(w, d)), np.zeros(4), data)
    assert_allclose(by_rule.params, plain.params, atol=1e-8)
    assert_allclose(by_rule.stderr(), plain.stderr(), rtol=1e-6)


def test_a_fit_is_least_squares_with_its_sandwich(data):
    X, y = data["X"], data["y"]
    fit = mlmap.fit(lambda w, d: stats.norm.logpdf(d["y"], line(w, d)), np.zeros(4), data)
    inverse = np.linalg.inv(X.T @ X)
    coef = inverse @ X.T @ y
    scores = X * (y - X @ coef)[:, None]
    assert_allclose(fit.params, coef, rtol=1e-10)
    assert_allclose(fit.cov(), inverse, rtol=1e-10)
    assert_allclose(fit.cov(kind="HC0"), inverse @ scores.T @ scores @ inverse, rtol=1e-8)


def test_kinks_keep_their_widths_after_one_that_is_written_twice(data, random):
    def function(w, d):
        first, second = (jnp.maximum(line(w, d), 0.0) - d["y"] for _ in range(2))
        return -first * second - abs(w[d["k"]] - 100 * d["y"])

    lifted, whole = pair(function, data)
    x = random.normal(size=8)
    widths = whole.kink_sizes(x)
    for found, wanted in zip(lifted.rounded(widths).expand(x), whole.rounded(widths).expand(x)):
        assert_allclose(found, wanted, rtol=1e-11, atol=1e-11)


def test_a_kinked_fit_is_the_laplace_regression(data):
    fit = mlmap.fit(lambda w, d: -abs(d["y"] - line(w, d)), np.zeros(4), data)
    expected = mlmap.regress(data["X"], data["y"], "laplace", intercept=False)
    assert_allclose(fit.params, expected.coef, atol=1e-7)


def test_a_lifted_quantile_regression_is_the_linear_programme(random):
    X = np.column_stack([np.ones(24_000), random.normal(size=(24_000, 2))])
    y = X @ [50, 2, -1] + random.standard_t(3, len(X))

    def check(w, data):
        residuals = data[1] - data[0] @ w
        return -jnp.maximum(0.9 * residuals, -0.1 * residuals)

    fit = mlmap.fit(check, np.zeros(3), (X, y), progress=False)
    dual = optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(3), bounds=(-0.1, 0.9))
    assert_allclose(fit.log_likelihood, dual.fun, rtol=1e-9)
    assert_allclose(fit.params, -dual.eqlin.marginals, atol=1e-5)
