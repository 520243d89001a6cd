"""Precision, closures and compiled code: what JAX would get wrong, or do twice, if left alone."""

import gc
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.special import betaln, gammainc, gammaln, xlog1py, xlogy
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import mlmap
from mlmap.objective import special
from mlmap.objective.compiling import Recent, compiled
from mlmap.objective.graph import trace

Y = np.array([0.1, 0.2, 0.7])


def location(m, y):
    return norm.logpdf(y, m)


def test_importing_starts_no_backend_and_fitting_changes_no_setting():
    script = """
import jax, mlmap
from jax._src import xla_bridge
before = dict(jax.config.values)
assert not xla_bridge.backends_are_initialized()
mlmap.regress([1, 2, 3], [1, 2, 4])
assert dict(jax.config.values) == before and jax.numpy.ones(1).dtype == "float32"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_float64_holds_on_other_threads_and_in_lazy_methods():
    y = 1_700_000_001.0 + Y

    def work(_):
        return mlmap.fit(location, 1.7e9, y).derive(lambda m: m - 1_700_000_001).estimate.iloc[0]

    with ThreadPoolExecutor(3) as pool:
        assert_allclose(list(pool.map(work, range(3))), 1 / 3, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint8, np.float32, jnp.int32, jnp.float32])
def test_narrow_numbers_are_widened(dtype):
    y = (
        np.array([100, 101, 127], dtype)
        if dtype.__module__ == "numpy"
        else jnp.array([100, 101, 127], dtype)
    )
    fit = mlmap.fit(lambda m, y: location(m, gammaln(y * y)), jnp.zeros(()), y)
    assert_allclose(
        fit.params, scipy.special.gammaln(np.array([100, 101, 127]) ** 2).mean(), rtol=1e-14
    )


def test_truth_values_work_as_masks_and_as_numbers():
    data = {"y": Y, "on": np.array([True, False, False])}
    assert_allclose(
        mlmap.fit(lambda m, d: location(m, jnp.where(~d["on"], d["y"], 0)), 0.0, data).params, 0.3
    )
    assert_allclose(
        mlmap.fit(lambda m, d: location(m, d["on"].mean()), 0.0, data).params, 1 / 3, rtol=1e-14
    )


@pytest.mark.parametrize("use", ["data", "product", "asarray", "matmul"])
def test_an_array_can_serve_both_precisions_in_either_order(use):
    K = np.array([0.1, 0.2])
    target = {
        "data": lambda d: d,
        "product": lambda _: jnp.ones(2) * K,
        "asarray": lambda _: jnp.asarray(K),
        "matmul": lambda _: K @ jnp.eye(2),
    }[use]
    singles = []
    for _ in range(2):
        fit = mlmap.fit(lambda m, d: location(m, target(d)), 0.0, K)
        assert_allclose(fit.params, 0.15, rtol=1e-14)
        singles.append(jax.jit(lambda v: v * K))
        assert singles[-1](1.0).dtype == np.float32


@pytest.mark.parametrize("way", ["number", "array", "inner jit", "loop", "custom rule"])
def test_a_changed_closure_is_seen(way):
    def fitted(value):
        array = np.full(2, value)

        @jax.custom_jvp
        def flat(m):
            return 0 * m

        flat.defjvps(lambda tangent, _, m: tangent * (value - m))
        functions = {
            "number": lambda m: location(m, value),
            "array": lambda m: location(m, array),
            "inner jit": jax.jit(lambda m: location(m, array)),
            "loop": lambda m: jax.lax.fori_loop(
                0, 2, lambda _, s: s + location(m, array).sum(), 0.0
            ),
            "custom rule": flat,
        }
        return mlmap.fit(functions[way], value + 0.01).params

    assert_allclose([fitted(1.0), fitted(2.0)], [1, 2])


def test_a_changed_rule_for_a_familys_second_parameter_is_seen():
    def fitted(value):
        @jax.custom_jvp
        def flat(m):
            return 0 * m

        flat.defjvps(lambda tangent, _, m: tangent * (value - m))
        family = mlmap.Family(
            lambda y, a, b: flat(b) - (y - a) ** 2, links={"a": "identity", "b": "identity"}
        )
        return mlmap.regress("y ~ 1", {"y": [0.0, 1.0, 2.0]}, family).params["b"]

    assert_allclose([fitted(1.01), fitted(1.02)], [1.01, 1.02])


def test_an_edit_in_place_is_seen_by_the_next_fit_and_never_spoils_the_last():
    captured, data = Y.copy(), Y.copy()

    def log_likelihood(m, y):
        return location(m, y + captured)

    for array in (captured, data):
        fit = mlmap.fit(log_likelihood, 0.0, data)
        table = fit.table()
        assert_allclose(fit.params, (captured + data).mean())
        array[0] += 1
        assert fit.table().equals(table)
        with pytest.raises(ValueError, match="changed"):
            fit.stderr("HC0")


@pytest.fixture
def compilations():
    events = []

    def listener(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.parametrize("n", [40, 70_000])
def test_a_number_that_changes_in_a_closure_compiles_once_more(compilations, n):
    y, group = np.arange(n) % 2 + 1.0, np.arange(n) % 2
    for k, shift in enumerate([0.25, 0.3, 1.0, -7.0, 0.25]):

        def shifted(p, data, shift=shift):
            return -jnp.cosh(data[0] - p[data[1]] - shift)

        assert_allclose(mlmap.fit(shifted, np.zeros(2), (y, group)).params + shift, [1, 2])
        if n == 40:
            batch = mlmap.fit_many(shifted, np.zeros(2), [(y, group)] * 2)
            assert_allclose(batch.params + shift, [[1, 2]] * 2)
        if k == 1:
            compilations.clear()
    assert not compilations


def test_nothing_is_compiled_twice(compilations, random):
    def round_of_fits(n, p):
        X, y = random.normal(size=(n, p)), random.poisson(2, n)
        mlmap.regress(X, y, "poisson", prior=mlmap.priors.Normal(scale=p)).predict(
            X[:p], "confidence"
        )
        mlmap.regress(X, y, "poisson", by=np.arange(n) % (2 + p)).stderr("HC1")
        mlmap.regress(X[:40], random.normal(size=(40, 3 * p)), prior=mlmap.priors.Normal(scale=p))
        mlmap.fit(lambda m, y: -jnp.logaddexp(y - m, m - y), 0.0, y[: 33 + p])

    jax.clear_caches()  # or what earlier tests left, and JAX has partly evicted, would decide
    round_of_fits(80, 2)
    assert compilations
    compilations.clear()
    round_of_fits(3000, 7)
    round_of_fits(60_000, 3)
    assert not compilations


def test_firth_fits_of_different_lengths_share_their_code(compilations):
    for n in (30, 31, 200):
        compilations.clear()
        x, y = np.arange(n) >= 10, np.arange(n) >= 27
        fit = mlmap.regress(x, y, "bernoulli", prior=mlmap.priors.Jeffreys())
        assert_allclose(fit.predict([0, 1]), [0.5 / 11, (n - 26.5) / (n - 9)])
        assert n == 30 or not compilations


def test_the_cache_forgets_only_what_is_old_and_unused():
    cache, used = Recent(), set()
    cache.get("used", lambda: used)
    for key in range(1000):
        cache.get(key, set)
    assert cache.get("used", set) is used
    assert [cache.get(key, lambda: None) for key in (0, 999)] == [None, set()]


def test_a_large_init_is_not_kept_after_its_fit():
    def fit(value):
        init = mlmap.fixed(np.full(100_000, value), where=np.arange(100_000) > 0)
        found = mlmap.fit(lambda p: -((p[0] - p[-1]) ** 2), init)
        assert_allclose(found.params[0], value)

    fit(1.0)
    tracemalloc.start()
    try:
        fit(2.0)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 8 * 100_000
    finally:
        tracemalloc.stop()


def test_one_based_codes_are_caught():
    with pytest.raises(ValueError, match="index 3 of an array of length 3"):
        mlmap.fit(lambda m, d: location(m[d["g"]], d["y"]), np.zeros(3), {"y": Y, "g": [1, 2, 3]})


def test_a_missing_second_derivative_falls_back_to_differences_and_says_so():
    def log_likelihood(k, y):  # one value below 1, the rest observed
        return jnp.log(gammainc(k, 1.0)) + ((k - 1) * jnp.log(y) - y - gammaln(k)).sum()

    y = np.array([2.0, 3.0, 1.5])
    fit, h = mlmap.fit(log_likelihood, mlmap.positive(1.0), y), 1e-3
    around = [
        scipy.stats.gamma(k).logcdf(1) + scipy.stats.gamma(k).logpdf(y).sum()
        for k in fit.params + h * np.arange(-1, 2)
    ]
    assert_allclose((around[2] - around[0]) / h, 0, atol=1e-5)
    assert_allclose(fit.stderr(), h / np.sqrt(-np.diff(around, 2)[0]), rtol=1e-5)
    assert "differences" in fit.summary()


def test_a_custom_vjp_that_calls_itself():
    @jax.custom_vjp
    def square(m):
        return m**2

    square.defvjp(lambda m: (square(m), m), lambda m, g: (2 * m * g,))
    fit = mlmap.fit(lambda m: -square(m - 1) / 2, 0.0)
    assert_allclose([fit.params, fit.stderr()], 1, rtol=1e-7)


def test_a_power_of_zero_has_a_usable_curvature():
    x, y = np.array([0.0, 1, 2, 3, 4]), np.array([0.0, 2.1, 7.9, 18.2, 31.9])
    fit = mlmap.fit_curve(lambda p, x: p[0] * x ** p[1], np.ones(2), x, y, fixed={"sigma": 1})
    assert_allclose(
        fit.table(),
        mlmap.fit_curve(
            lambda p, x: p[0] * x ** p[1], np.ones(2), x[1:], y[1:], fixed={"sigma": 1}
        ).table(),
        rtol=1e-5,
    )


@given(st.lists(st.floats(-300, 300), min_size=8, max_size=8))
def test_special_functions_match_scipy(exponents):
    x = np.concatenate([10.0 ** np.array(exponents), 10.0 ** (np.array(exponents) / 200)])
    with jax.enable_x64(True):
        assert_allclose(special.log(x), np.log(x), rtol=1e-15)
        assert_allclose(special.log1p(x), np.log1p(x), rtol=1e-15)
        assert_allclose(special.log_gamma(x), scipy.special.gammaln(x), rtol=1e-14, atol=1e-14)
        assert_allclose(special.log_gamma_ratio(x[8:], 2.0), np.log1p(1 / x[8:]), atol=1e-14)
        assert_allclose(
            special.log(np.array([0, -1, np.inf, np.nan])), [-np.inf, np.nan, np.inf, np.nan]
        )


@given(st.lists(st.floats(-6, 14), min_size=16, max_size=16))
def test_the_beta_function_keeps_its_digits(exponents):
    a = 10.0 ** np.array(exponents)
    with jax.enable_x64(True):
        expected = -np.log(a) - np.log1p(a)  # as B(a, 2) is 1 / (a (a + 1))
        assert_allclose(special.log_beta(a, 2.0), expected, rtol=1e-13, atol=1e-13)
        assert_allclose(special.log_beta(2.0, a), expected, rtol=1e-13, atol=1e-13)
        assert_allclose(
            special.log_beta(a, a + 1), special.log_beta(a, a) - np.log(2), 1e-13, 1e-13
        )
        pairs = np.array([[-0.5, 3.0], [-2.5, 20.0], [-9.5, 11.0], [-1.2, -3.1], [9.0, 30.0]]).T
        assert_allclose(special.log_beta(*pairs), scipy.special.betaln(*pairs), rtol=1e-13)
        assert special.log_beta(np.inf, 2.0) == -np.inf


def test_the_beta_function_stays_short_in_a_graph_and_right_under_vmap():
    a, b = np.array([0.5, 2.0, 3.0]), np.array([1.0, 4.0, 2.5])
    assert len(trace(betaln, a, b)[0].ops) < 100
    graph, constants = trace(jax.vmap(betaln, (0, None)), a, b)
    with jax.enable_x64(True):
        found = graph(constants, [a, b])[0]
    assert_allclose(found, scipy.special.betaln(a[:, None], b), atol=1e-13)


@pytest.mark.parametrize("centre", [-3.4, -0.5, 0.01, 7.0, 1e4])
def test_the_gamma_function_has_its_curvature_at_any_argument(centre):
    slope = scipy.special.digamma(centre)
    fit = mlmap.fit(lambda x: slope * x - gammaln(x), centre * 1.01)
    curvature = scipy.special.zeta(2, centre + 4) + sum((centre + np.arange(4)) ** -2.0)
    assert_allclose([fit.params, fit.stderr()], [centre, curvature**-0.5], rtol=1e-7)


def test_threads_take_turns_to_trace_a_derivative_rule():
    entries = []

    @jax.custom_jvp
    def square(x):
        return x**2

    @square.defjvp
    def slow_rule(primals, tangents):
        entries.append(primals[0].shape)
        time.sleep(0.2)  # so that both threads are inside it, if they can be
        return primals[0] ** 2, 2 * primals[0] * tangents[0]

    graph, _ = trace(square, np.float64(1))
    slopes = [compiled(object(), jax.grad(lambda x: graph([], [x])[0])) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda slope: float(slope(3.0)), slopes)) == [6.0, 6.0]
    assert len(entries) == 1


def test_a_matrix_a_row_is_factorised_without_deadlock(random):
    roots = random.normal(size=(40_000, 3, 3))
    spreads = roots @ roots.mT + np.eye(3)
    y = random.normal(size=(40_000, 3))

    def log_likelihood(mean, data):
        residuals = (data["y"] - mean)[..., None]
        return -(residuals * jnp.linalg.solve(data["spread"], residuals)).sum((1, 2)) / 2

    fit = mlmap.fit(log_likelihood, np.zeros(3), {"y": y, "spread": spreads})
    precisions = np.linalg.inv(spreads)
    expected = np.linalg.solve(precisions.sum(0), (precisions @ y[..., None]).sum(0))[:, 0]
    assert_allclose(fit.params, expected, atol=1e-7)


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_a_users_mesh_does_not_reach_a_regression(kind):
    def rate():
        family = mlmap.Family(lambda y, rate: jnp.log(rate) - rate * y, links={"rate": "log"})
        return np.exp(mlmap.regress("y ~ 1", {"y": [0.5, 1, 1.5, 5]}, family).coef.iloc[0])

    mesh = jax.make_mesh((1,), ("rows",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    with jax.set_mesh(mesh):
        inside = rate()
    assert_allclose([inside, rate()], 0.5)


@pytest.mark.parametrize("dtype", [int, np.uint8, bool])
def test_xlogy_takes_whole_numbers(dtype):
    def log_likelihood(p, k):
        return xlogy(k, p) + xlog1py(1 - k, -p)

    fit = mlmap.fit(log_likelihood, mlmap.interval(0.5, 0, 1), np.array([1, 0, 0, 0], dtype))
    assert_allclose([fit.params, fit.stderr()], [0.25, (0.25 * 0.75 / 4) ** 0.5], rtol=1e-7)


COUNTS = np.array([1, 1, 3, 2, 5])


@pytest.mark.parametrize(
    ("log_likelihood", "rate"),
    [
        (lambda p, k: xlogy(COUNTS, p) - p, COUNTS.mean()),
        (lambda p, k: xlogy(2, p) - p * k, 2 / COUNTS.mean()),
        (lambda p, k: xlogy(k > 1, p) - p, 0.6),
        (lambda p, k: xlogy(k, p) - p + jnp.zeros(6)[k], COUNTS.mean()),
        (lambda p, k: xlogy(p, COUNTS) - p**2 / 2, np.log(COUNTS).mean()),
        (lambda p, k: jax.vmap(lambda one: xlogy(one, p * Y[:3] ** 2))(k).mean(1) - p, 2.4),
    ],
    ids=["closure", "literal", "comparison", "also an index", "second argument", "mapped"],
)
def test_xlogy_takes_whole_numbers_from_anywhere(log_likelihood, rate):
    assert_allclose(mlmap.fit(log_likelihood, mlmap.positive(1.0), COUNTS).params, rate, rtol=1e-7)


def test_data_may_hold_a_random_key():
    def log_likelihood(mean, data):
        return -((data["y"] + 1e-9 * jax.random.normal(data["key"], (3,)) - mean) ** 2)

    fit = mlmap.fit(log_likelihood, 0.0, {"y": Y, "key": jax.random.key(0)})
    assert_allclose(fit.params, Y.mean(), atol=1e-8)


def cross_entropy(y, p):
    return y * jnp.log(p) + (1 - y) * jnp.log(1 - p)


@pytest.mark.parametrize(
    "density",
    [
        cross_entropy,
        jax.scipy.stats.bernoulli.logpmf,
        lambda y, p: -(-jnp.log1p(-p) * ~y - jnp.ones(len(y)) * jnp.log(p) * y),
        lambda y, p: jnp.where(y, jnp.log(p), jnp.log(1 - p)),
        lambda y, p: jnp.log(p**y * (1 - p) ** (1 - y)),
    ],
    ids=["products", "xlogy", "log1p", "where", "powers"],
)
@pytest.mark.parametrize("n", [300, 30_000])
def test_a_chance_may_round_to_one_in_a_row_that_it_predicts(random, density, n):
    x = np.append(random.lognormal(size=n - 1), 100.0)
    y = random.logistic(size=n) < x - 2
    fit = mlmap.fit(
        lambda w, d: density(d[1], jax.nn.sigmoid(w[0] + w[1] * d[0])), np.zeros(2), (x, y)
    )
    expected = mlmap.regress(x, y, "bernoulli")
    assert_allclose(fit.params, expected.coef, rtol=1e-6)
    assert_allclose(fit.stderr(), expected.stderr()["coef"], rtol=1e-6)


def test_a_chance_may_round_to_one_in_a_family(random):
    x = np.append(random.lognormal(size=300), 100.0)
    y = 1.0 * (random.logistic(size=301) < x - 2)
    fit = mlmap.regress(x, y, mlmap.Family(cross_entropy, links={"p": "logit"}))
    assert_allclose(fit.coef, mlmap.regress(x, y, "bernoulli").coef, rtol=1e-6)


def test_a_discarded_logarithm_of_a_negative_number_is_still_not_finite():
    with pytest.raises(ValueError, match="not finite at init in row 0"):
        mlmap.fit(lambda a, d: d * jnp.log(a + d) - a, -0.5, np.array([0.0, 1.0]))


def test_both_normal_tails_keep_their_digits():
    x = np.r_[-np.geomspace(1e-9, 1e9, 99), np.linspace(-36, 36, 145)]

    def below(x):
        return special.log_ndtrs(x)[0]

    with jax.enable_x64(True):
        above, slope = special.log_ndtrs(-x)[1], special.derivative(below, x)
        bend = special.derivative(lambda x: special.derivative(below, x), x)
        assert_allclose([below(x), above], [scipy.special.log_ndtr(x)] * 2, rtol=1e-12)
    hazard = (2 / np.pi) ** 0.5 / scipy.special.erfcx(-x / 2**0.5)
    assert_allclose(slope, hazard, rtol=1e-12)
    far = np.minimum(x, -1e3)  # where the exact form cancels, and its series does not
    assert_allclose(bend, np.where(x > -1e3, -hazard * (hazard + x), far**-2 - 1), rtol=1e-9)
