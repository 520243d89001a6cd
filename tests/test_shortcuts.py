"""Large regressions take shortcuts through their rows, which must change no answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.stats import multivariate_normal
from numpy.testing import assert_allclose

import mlmap
from mlmap.objective.design import Design
from mlmap.objective.kernel import RowDensity
from mlmap.objective.parameters import Layout
from mlmap.objective.pieces import Dense, Ones
from mlmap.objective.workers import map_blocks
from mlmap.reading import likelihood_of

N = 12_000


@pytest.fixture
def rows(random):
    X = random.normal(size=(N, 3)) * [1e-3, 1, 50] + [0, 2015, 3]
    return X, X @ [200, 0.5, 0] + random.normal(size=N)


@pytest.mark.parametrize("tied", [False, True])
def test_rows_beside_a_kink_give_the_least_absolute_error(tied, random):
    x = random.integers(0, 9, 9000) if tied else random.normal(size=9000)
    y = x + random.laplace(size=9000)
    y, X = y.round() if tied else y, sm.add_constant(x.astype(float))
    dual = scipy.optimize.linprog(-y, A_eq=X.T, b_eq=[0, 0], bounds=(-1, 1))
    fit = mlmap.regress(x, y, "laplace")
    assert_allclose(abs(y - X @ fit.coef.to_numpy()).sum(), -dual.fun, rtol=1e-10)
    assert_allclose(fit.coef, -dual.eqlin.marginals, atol=1e-7)


def test_a_kink_in_the_prior_alone_holds_its_parameter(rows):
    fit = mlmap.regress(*rows, prior={"sigma": mlmap.priors.Laplace(1, 1e-4)})
    assert_allclose(fit.params["sigma"], 1, rtol=1e-9)
    assert_allclose(fit.coef, mlmap.regress(*rows).coef, rtol=1e-6)


@settings(max_examples=30)
@given(
    st.integers(1, 6000), st.sampled_from([1, 20, 150]), st.sampled_from("CF"), st.integers(-1, 1)
)
def test_dense_products_equal_their_definitions(n, width, order, sign):
    random = np.random.default_rng(n)
    source, shift = np.array(random.normal(size=(n, width)), order=order), random.normal(size=width)
    design = Design([Ones(n), Dense(source, shift)], n)
    matrix = np.column_stack([np.ones(n), source - shift])
    weights = {-1: random.normal(size=n), 0: np.full(n, 2.0), 1: random.random(n)}[sign]
    assert_allclose(design.cross(design, weights), matrix.T * weights @ matrix, atol=1e-9)
    few = random.normal(size=(2, width + 1)) * (random.random(width + 1) < 0.03)
    assert_allclose(design.matvec(few), few @ matrix.T, atol=1e-12)


@pytest.mark.parametrize("n", [1, 511, 512, 513, 16_384, 16_385, 65_537, 140_000])
def test_a_kernel_gives_every_row_at_any_length(n, random):
    density = RowDensity(lambda t, shared, y: y[0] * t[0] - shared[0] * t[0] ** 3, 1, 1, 1)
    t, y = random.normal(size=(2, n))
    value, slopes = y * t - 2 * t**3, [y - 6 * t**2, -(t**3)]
    expected = [value, *slopes, -12 * t, -3 * t**2, 0 * t]
    assert_allclose(density(2, [t, y], np.array([2.0]), n), expected, atol=1e-12)


@given(st.integers(1, 2000), st.floats(-3, 3))
def test_rows_that_a_shortcut_declines_get_the_full_form(n, limit):
    def full(predictors, shared, columns):
        return predictors[0] ** 2 * columns[0]

    def quick(predictors, shared, columns):
        return jnp.where(predictors[0] < columns[0], full(predictors, shared, columns), jnp.nan)

    density = RowDensity(full, 1, 0, 1, RowDensity(quick, 1, 0, 1)).with_constants(1)
    t, c = np.linspace(-2, 2, n), np.full(n, limit)
    assert_allclose(density(2, [t, c], np.zeros(0), n), [t**2 * c, 2 * t * c, 2 * c], atol=1e-300)


def test_scores_along_no_direction_are_empty(rows):
    solved = mlmap.regress(*rows, "laplace")._solved
    blocks = solved.problem.likelihood.scores(solved.x, np.zeros((5, 0)))
    assert np.vstack([scores for _, scores in blocks]).shape == (N, 0)


def test_a_kernels_result_outlives_later_calls(random):
    square = RowDensity(lambda t, *_: t[0] ** 2, 1, 0, 0)
    powers = RowDensity(lambda t, *_: t[0] * np.arange(600.0), 1, 0, 0)  # needs a larger table
    t, none = random.normal(size=700), np.zeros(0)
    found = [density(0, [k * t], none, 700) for k in (1, 2) for density in (square, square, powers)]
    assert_allclose(np.vstack(found[:2] + found[3:5]), np.outer([1, 1, 4, 4], t**2))
    assert_allclose(found[2], np.outer(np.arange(600), t))


@settings(max_examples=30)
@given(st.integers(2, 20_000), st.integers(1, 40), st.integers(1, 3), st.sampled_from("CF"))
def test_a_window_of_a_matrix_multiplies_as_its_copy(n, width, k, order):
    random = np.random.default_rng(n)
    window = np.array(random.normal(size=(n + 2, width + 2)), order=order)[1:-1, 1:-1]
    residuals, columns = random.normal(size=(k, n)), np.flatnonzero(random.random(width) < 0.5)
    assert_allclose(Dense(window).rmatvec(residuals), residuals @ window.copy(), atol=1e-10)
    for source in (window, window.copy(order)):
        assert (Dense(source).select(columns).matrix() == window[:, columns]).all()


@pytest.mark.parametrize("bad", [0, 9])
def test_an_error_in_any_thread_reaches_the_caller(bad):
    with pytest.raises(ZeroDivisionError):
        map_blocks(lambda k: 1 / (k - bad), range(10))
    assert map_blocks(lambda k: map_blocks(abs, [k, -k]), range(10)) == [[k, k] for k in range(10)]


def test_a_remembered_proof_takes_the_new_closure(random):
    y = random.normal(size=100)
    for shift in (np.array([1.0, 2.0]), np.array([5.0, 7.0])):
        fit = mlmap.fit(lambda a, y, s=shift: -((y[:, None] + s - a) ** 2).sum(1), 0.0, y)
        assert_allclose(fit.params, y.mean() + shift.mean())


@pytest.mark.parametrize(
    "shrunk",
    [
        lambda a, y: jnp.full((), 0.99) ** len(y) * a,
        lambda a, y: jax.lax.scan(lambda a, _: (0.99 * a, None), a, length=len(y))[0],
    ],
    ids=["a power", "a loop"],
)
def test_a_function_of_its_own_length_gets_the_data_whole(shrunk, random):
    y = random.normal(1.0, size=50)
    fit = mlmap.fit(lambda a, y: -((y - shrunk(a, y)) ** 2), 0.0, y)
    assert_allclose(fit.params, y.mean() / 0.99**50)


def test_padding_that_shifts_the_rows_gets_the_data_whole(random):
    y = random.normal(size=20_000)
    fit = mlmap.fit(lambda a, y: -((y - a * jax.lax.pad(y, 0.0, [(1, -1, 0)])) ** 2), 0.0, y)
    assert_allclose(fit.params, y[1:] @ y[:-1] / (y[:-1] @ y[:-1]))


def test_a_remembered_proof_does_not_vouch_for_a_stream():
    y = np.arange(250.0)
    chunks = mlmap.stream(lambda: iter([y[:100], y[100:200], y[200:]]))
    for data in (y[:100], chunks):
        mlmap.fit(lambda a, y: -((y - a) ** 2) / 100, 0.0, data)
    with pytest.raises(ValueError, match="that row alone"):
        mlmap.fit(lambda a, y: -((y - a) ** 2) / len(y), 0.0, chunks)


def test_a_longer_array_cut_to_the_rows_gets_the_data_whole(random):
    y, t = np.arange(40_000) / 1e4 + random.normal(size=40_000), np.arange(100_000.0)
    fit = mlmap.fit(lambda a, d: -((d[0] - a * d[1][: len(d[0])]) ** 2), 0.0, (y, t))
    assert_allclose(fit.params, y @ t[:40_000] / (t[:40_000] ** 2).sum())


@pytest.mark.parametrize("name", ["log_ndtr", "ndtri", "erfcx", "gamma", "i0e", "gammaln"])
def test_special_functions_are_seen_to_be_row_wise(name):
    function = getattr(jax.scipy.special, name)
    assert likelihood_of(lambda a, y: function(a * y), Layout.of(1.0), np.ones(9), None).independent


ROW_WISE = {
    "a normal in three dimensions": lambda a, X, k: multivariate_normal.logpdf(X, a[0], a @ a.T),
    "one system for all": lambda a, X, k: jnp.linalg.solve(a, X.T).sum(0),
    "a system for each": lambda a, X, k: jnp.linalg.cholesky(a @ a.T * X[:, :1, None] ** 2)[
        :, 2, 1
    ],
    "a pick": lambda a, X, k: (X @ a)[jnp.arange(len(k)), k],
    "a pick by NumPy": lambda a, X, k: (X @ a)[np.arange(len(k)), k],
}
MIXING = {
    "a pick from the row before": lambda a, X, k: (X @ a)[jnp.arange(len(k)) - 1, k],
    "a pick in reverse": lambda a, X, k: (X @ a)[np.arange(len(k))[::-1], k],
    "a pick by column": lambda a, X, k: (X @ a)[k, jnp.arange(len(k)) % 3],
    "a tall factorisation": lambda a, X, k: jax.lax.linalg.lu(X @ a)[0][:, 0],
    "a system of rows": lambda a, X, k: jnp.linalg.solve(X @ a @ X.T + jnp.eye(len(k)), 1.0 * k),
}


@pytest.mark.parametrize("name", ROW_WISE | MIXING)
def test_linear_algebra_and_picks_are_cut_into_blocks_only_if_row_wise(name, random):
    function, a = (ROW_WISE | MIXING)[name], np.eye(3) + random.normal(size=(3, 3)) / 5
    data = random.normal(size=(21, 3)), random.integers(3, size=21)
    likelihood = likelihood_of(lambda a, d: function(a, *d), Layout.of(a), data, None)
    assert likelihood.independent == (name in ROW_WISE)
    with jax.enable_x64(True):
        expected = function(jnp.asarray(a), *data)
    assert_allclose(likelihood.log_densities(a.ravel()), expected, rtol=1e-11)


def test_big_endian_data_is_read_as_any_other(random):
    y = random.normal(size=50)
    assert_allclose(mlmap.fit(lambda a, y: -((y - a) ** 2), 0.0, y.astype(">f8")).params, y.mean())
