"""Rows at which a function is only a limit, such as a dose of zero, have derivatives too."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import gamma, norm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import curve_fit

import mlmap
from mlmap import positive

DOSES = np.repeat([0, 0.01, 0.1, 0.3, 1, 3, 10, 100], 3)
TRUTH, START = np.array([100, 1.5, 0.8]), np.array([90.0, 1, 1])
CURVES = {
    "ratio": lambda p, x, xp: p[0] / (1 + (x / p[1]) ** p[2]),
    "reciprocal": lambda p, x, xp: p[0] / (1 + (p[1] / x) ** p[2]),
    "logarithm": lambda p, x, xp: p[0] / (1 + xp.exp(p[2] * (xp.log(x) - xp.log(p[1])))),
    "stretched": lambda p, x, xp: p[0] * xp.exp(-((x / p[1]) ** p[2])),
    "growth": lambda p, x, xp: p[0] * (1 - xp.exp(-p[1] * x)) ** p[2],
    "root": lambda p, x, xp: p[0] + 30 * xp.sqrt(p[1] * x) - p[2] * x,
    "overflow": lambda p, x, xp: p[0] / (1 + xp.exp(-p[2] * (x - 1e3 * (x > 50) - p[1]))),
}


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_a_curve_through_its_limit_agrees_with_scipy(random, curve):
    with np.errstate(all="ignore"):
        y = curve(TRUTH, DOSES, np) + random.normal(size=len(DOSES))
        best, cov = curve_fit(
            lambda x, *p: curve(p, x, np), DOSES, y, START, xtol=1e-14, ftol=1e-14
        )
    fit = mlmap.fit_curve(lambda p, x: curve(p, x, jnp), START, DOSES, y)
    assert_allclose(fit.coef, best, rtol=1e-6)
    assert_allclose(fit.stderr()["coef"], np.sqrt(cov.diagonal()), rtol=1e-5)
    assert np.isfinite(fit.predict(DOSES, interval="confidence")).all(axis=None)


def test_a_batch_through_a_limit_equals_its_single_fits(random):
    def log_likelihood(p, data):
        return norm.logpdf(data[1], CURVES["ratio"](p, data[0], jnp))

    y = CURVES["ratio"](TRUTH, DOSES, np) + random.normal(size=(80, len(DOSES)))
    batch = mlmap.fit_many(log_likelihood, START, (np.tile(DOSES, (80, 1)), y), progress=False)
    assert batch.converged.all() and not batch._stack.fits
    single = mlmap.fit(log_likelihood, START, (DOSES, y[7]))
    assert_allclose(batch.params[7], single.params, rtol=1e-7)
    assert_allclose(batch.stderr()[7], single.stderr(), rtol=1e-6)


@pytest.mark.parametrize("n", [300, 30_000])
def test_an_infinite_limit_of_an_interval_is_a_very_distant_one(random, n):
    def log_likelihood(p, d):
        low, high = ((d[end] - d["X"] @ p["w"]) / p["sd"] for end in ("low", "high"))
        return jnp.log(norm.cdf(high) - norm.cdf(low))

    X, groups = random.normal(size=(n, 8)), np.arange(n) % 30
    bins = np.digitize(X[:, 0] + random.normal(size=n), [-1, 0, 1])
    init, fits = {"w": np.zeros(8), "sd": positive(1.0)}, []
    for end in (np.inf, 1e3):
        edges = np.array([-end, -1, 0, 1, end])
        data = {"X": X, "low": edges[bins], "high": edges[bins + 1]}
        fits.append(mlmap.fit(log_likelihood, init, data, progress=False))
    for errors in ({}, {"kind": "HC0"}, {"cluster": groups}):
        open_, closed = (fit.table(**errors)[["estimate", "stderr"]] for fit in fits)
        assert_allclose(open_, closed, rtol=1e-5, atol=1e-7)


def test_a_branch_that_the_data_do_not_take_may_be_nan(random):
    def hurdle(p, y):
        amount = jnp.log1p(-p["zero"]) + gamma.logpdf(y, p["shape"], scale=p["scale"])
        return jnp.where(jnp.isnan(y), 0.0, jnp.where(y == 0, jnp.log(p["zero"]), amount))

    amounts = random.gamma(2, 3, 150)
    y = random.permutation(np.r_[amounts, np.zeros(50), np.full(5, np.nan)])
    init = {"zero": mlmap.interval(0.5, 0, 1), "shape": positive(1.0), "scale": positive(1.0)}
    shape, _, scale = stats.gamma.fit(amounts, floc=0)
    assert_allclose(mlmap.fit(hurdle, init, y).table().estimate, [0.25, shape, scale], rtol=1e-6)


def test_zero_to_the_power_of_zero_has_no_slope():
    with pytest.raises(ValueError, match=r"gradient .* not finite"):
        mlmap.fit(lambda p, y: jnp.log((y / p[0]) ** (p[1] - 1)), np.ones(2), np.arange(3.0))


def test_a_huge_number_is_no_limit(random):
    def log_likelihood(p, d):
        line = p[0] + d["offset"] + p[1] / (1 + 1 / (d["dose"] * jnp.exp(p[2])))
        return d["y"] * line - jnp.log(1 + jnp.exp(line))

    dose = np.tile(DOSES, 20)
    y = 1.0 * (random.logistic(size=len(dose)) < 4 * dose / (1 + dose) - 2)
    y[-1], init = 1.0, np.array([0.0, 1.0, 0.0])
    near, far = (  # either offset settles its row
        mlmap.fit(log_likelihood, init, {"dose": dose, "y": y, "offset": np.r_[0 * y[1:], offset]})
        for offset in (100, 690)
    )
    assert_allclose(far.params, near.params, rtol=1e-7)


def test_a_family_may_have_a_branch_that_is_nan(random):
    def hurdle(y, centre, spread, zero):
        amount = jnp.log1p(-zero) + norm.logpdf(jnp.log(y), centre, spread) - jnp.log(y)
        return jnp.where(y == 0, jnp.log(zero), amount)

    family = mlmap.Family(hurdle, links={"centre": "identity", "spread": "log", "zero": "logit"})
    x = random.normal(size=300)
    y = random.lognormal(x) * (np.arange(300) % 4 > 0)
    fit, amounts = mlmap.regress(x, y, family), mlmap.regress(x[y > 0], np.log(y[y > 0]))
    assert_allclose(fit.params["zero"], 0.25, rtol=1e-7)
    assert_allclose(fit.coef, amounts.coef, rtol=1e-7)
    assert_allclose(fit.stderr("HC0")["coef"], amounts.stderr("HC0")["coef"], rtol=1e-6)


def test_the_logarithm_of_a_dose_of_zero_may_be_a_column(random):
    def log_likelihood(p, d):
        line = p["b"] * jnp.log(d["dose"]) + d["X"] @ p["w"]
        return norm.logpdf(d["y"], 1 / (1 + jnp.exp(-line)), 0.1)

    dose, X = np.tile(DOSES, 1000), random.normal(size=(24_000, 4))
    y = dose / (dose + np.exp(X[:, 0])) + random.normal(0, 0.1, len(dose))
    init, fits = {"b": 0.5, "w": np.zeros(4)}, []
    for least in (0, 1e-100):
        data = {"dose": np.maximum(dose, least), "X": X, "y": y}
        fits.append(mlmap.fit(log_likelihood, init, data, progress=False))
    for errors in ({}, {"kind": "HC0"}, {"cluster": np.arange(len(y)) % 50}):
        zero, tiny = (fit.table(**errors)[["estimate", "stderr"]] for fit in fits)
        assert_allclose(zero, tiny, rtol=1e-5, atol=1e-7)
