"""`mlmap.fit`: parameters, data, weights, starts, optimisers and bad input."""

import collections
import dataclasses
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import sparse

import mlmap
from mlmap import FitWarning, positive
from mlmap.solvers import progress

Y = np.array([1.0, 2.0, 4.0, 7.0])
INIT = {"m": 0.0, "s": positive(1.0)}


def normal(p, y):
    return norm.logpdf(y, p["m"], p["s"])


def test_result_matches_closed_forms():
    fit, sd = mlmap.fit(normal, INIT, Y), Y.std()
    assert_allclose(fit.cov(), np.diag([sd**2 / 4, sd**2 / 8]), atol=1e-9)
    assert_allclose(fit.log_likelihood, -2 * np.log(2 * np.pi * sd**2) - 2)
    assert_allclose([fit.aic, fit.bic], -2 * fit.log_likelihood + np.array([4, 2 * np.log(4)]))
    assert_allclose(
        fit.conf_int(0.9).loc["m"], 3.5 + np.array([-1, 1]) * 1.6448536269514722 * sd / 2
    )
    assert (fit.nobs, fit.status, fit.flagged, fit.log_posterior) == (
        4,
        "converged",
        [],
        fit.log_likelihood,
    )
    assert type(fit.params["m"]) is np.float64


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: object


def test_any_pytree_keeps_its_shape_and_gets_flat_names(tmp_path):
    Pair = collections.namedtuple("Pair", "left right")
    init = {"z": 1, "layer": Layer(np.zeros((1, 2), int)), "pair": Pair(0.0, [0.0, None])}
    fit = mlmap.fit(lambda p: -sum(((leaf - 2) ** 2).sum() for leaf in jax.tree.leaves(p)), init)
    assert fit.names == ["z", "layer.w[0,0]", "layer.w[0,1]", "pair.left", "pair.right[0]"]
    assert (
        jax.tree.structure(fit.params)
        == jax.tree.structure(fit.stderr())
        == jax.tree.structure(init)
    )
    assert fit.nobs is None
    assert np.isnan(fit.bic)
    fit.save(tmp_path / "fit")
    loaded = mlmap.load(tmp_path / "fit").params
    assert_allclose([*loaded["layer"]["w"][0], loaded["pair"].right[0]], 2)


@pytest.mark.parametrize(
    "marker",
    [
        1.0,
        positive(1.0),
        mlmap.interval(1.0, 0, 10),
        mlmap.interval(1.0, None, 10),
        mlmap.interval(1.0, 0.5, None),
    ],
)
def test_a_constraint_moves_neither_estimate_nor_error(marker):
    fit = mlmap.fit(lambda s: 2 * jnp.log(s) - s, marker)
    assert_allclose([fit.params, fit.stderr()], [2, 2**0.5], rtol=1e-9)
    assert_allclose(fit.log_evidence, 2 * np.log(2) - 2 + np.log(4 * np.pi) / 2, rtol=1e-9)


def test_simplex_rows_have_multinomial_errors():
    counts = np.array([[2.0, 3, 5], [6, 3, 1]])
    fit = mlmap.fit(
        lambda p, n: (n * jnp.log(p)).sum(1), mlmap.simplex(np.full((2, 3), 1 / 3)), counts
    )
    shares = counts / 10
    assert_allclose(
        [fit.params, fit.stderr()], [shares, np.sqrt(shares * (1 - shares) / 10)], rtol=1e-8
    )
    assert fit.n_params == 4
    assert ((fit.conf_int(0.9999) > 0) & (fit.conf_int(0.9999) < 1)).all(axis=None)


def test_held_entries_and_bounds_by_entry():
    start = mlmap.fixed(
        mlmap.interval([1.0, 1.0, 1.0, 1.0], [0, -np.inf, 0, 0], [5, 5, np.inf, 9]),
        where=[False] * 3 + [True],
    )
    fit = mlmap.fit(lambda v, y: norm.logpdf(y, v), start, Y)
    assert_allclose([fit.params, fit.stderr()], [[1, 2, 4, 1], [1, 1, 1, 0]], rtol=1e-9)
    assert fit.n_params == 3
    everything = mlmap.fit(normal, {"m": mlmap.fixed(1.0), "s": mlmap.fixed(positive(2.0))}, Y)
    assert_allclose(everything.log_likelihood, -46 / 8 - 2 * np.log(8 * np.pi))


@given(
    st.lists(st.integers(0, 4), min_size=4, max_size=4).filter(lambda w: np.count_nonzero(w) > 1)
)
def test_weights_equal_repeated_rows(weights):
    keywords = {"log_prior": lambda p: norm.logpdf(p["m"], 0, 5)}
    y = np.where(weights, Y, np.nan)  # a row of no weight may hold anything
    weighted = mlmap.fit(normal, INIT, y, weights=weights, **keywords)
    repeated = mlmap.fit(normal, INIT, np.repeat(Y, weights), **keywords)
    for kind in (None, "HC1"):
        assert_allclose(weighted.table(kind), repeated.table(kind), rtol=1e-7, atol=1e-10)
    assert_allclose([weighted.bic, weighted.log_posterior], [repeated.bic, repeated.log_posterior])


@given(st.floats(-1e6, 1e6), st.floats(-8, 8))
def test_estimates_follow_any_change_of_units(shift, exponent):
    unit = 10.0**exponent
    fit = mlmap.fit(normal, INIT, (Y + shift) * unit)
    assert_allclose(fit.params["m"] / unit - shift, 3.5, rtol=1e-7)
    assert_allclose(fit.stderr()["m"] / unit, Y.std() / 2, rtol=1e-7)


def test_the_prior_counts_once_on_tall_data(random):
    y = random.normal(3, 1, 100_000)
    fit = mlmap.fit(
        lambda m, y: norm.logpdf(y, m), 0.0, y, log_prior=lambda m: norm.logpdf(m, 0, 0.01)
    )
    assert_allclose([fit.params, fit.stderr()], [y.sum() / 110_000, 110_000**-0.5], rtol=1e-9)
    assert_allclose(
        fit.log_posterior - fit.log_likelihood,
        -0.5 * (fit.params / 0.01) ** 2 - np.log(0.01 * (2 * np.pi) ** 0.5),
    )


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, dict])
def test_frames_arrive_as_columns_and_unread_ones_are_ignored(frame):
    data = frame(
        {
            "y": Y,
            "g": np.array([0, 0, 1, 1], np.int8),
            "note": ["a", None, "c", "d"],
            "gap": [np.nan] * 4,
        }
    )
    fit = mlmap.fit(lambda m, d: norm.logpdf(d["y"], m[d["g"]]), np.zeros(2), data)
    assert_allclose(fit.params, [1.5, 5.5])
    with pytest.raises(TypeError):
        mlmap.fit(lambda m, d: norm.logpdf(d["y"], m[d["note"]]), np.zeros(2), data)
    with pytest.raises(ValueError, match="'z'"):
        mlmap.fit(lambda m, d: norm.logpdf(d["z"], m), 0.0, data)


def lagged(y):
    return jnp.concatenate([jnp.zeros(1), y[:-1]])


@pytest.mark.parametrize(
    "predictor",
    [
        lagged,
        lambda y: y.mean() + 0 * y,
        lambda y: jnp.cumsum(y) / 1e4,
        lambda y: y[::-1],
        jnp.sort,
        lambda y: jnp.arange(len(y)) / 1e5,
        lambda y: (y > 0) * 1e5 / len(y),
    ],
)
def test_rows_that_depend_on_each_other_come_out_right(random, predictor):
    y = random.normal(1, 1, 60_000)
    with jax.enable_x64(True):
        x = np.asarray(predictor(jnp.asarray(y.copy())))

    def log_likelihood(b, y):
        return norm.logpdf(y, b * predictor(y))

    assert_allclose(mlmap.fit(log_likelihood, 0.0, y).params, x @ y / (x @ x), rtol=1e-9)
    with pytest.raises(ValueError, match="depends on that row alone"):
        mlmap.fit(log_likelihood, 0.0, y, solver=mlmap.sgd(optax.adam(0.1), batch_size=64))


@pytest.mark.parametrize("penalty", [0.0, 1e4])
def test_a_total_on_tall_data(random, penalty):
    y = random.normal(3, 1, 60_000)

    def total(m, y):
        value = -0.5 * jnp.sum((y - m) ** 2)
        return value - penalty * m**2 / 2 if penalty else value

    assert_allclose(
        mlmap.fit(total, 0.0, y, nobs=7).params, y.sum() / (len(y) + penalty), rtol=1e-9
    )


def test_thousands_of_parameters(random):
    group = random.permutation(np.repeat(np.arange(4000), 5))
    units = 10 ** random.uniform(-3, 3, 4000)
    y = 1.0 + random.poisson(4, len(group))

    def log_likelihood(w, d):
        line = w[d["g"]] * d["unit"]
        return d["y"] * line - jnp.exp(line)

    fit = mlmap.fit(
        log_likelihood, np.zeros(4000), {"g": group, "y": y, "unit": units[group]}, progress=False
    )
    assert_allclose(np.exp(fit.params * units), np.bincount(group, y) / 5, rtol=1e-7)
    assert "more rows" in fit.summary()


def test_more_starts_find_the_higher_peak():
    def peaks(a):
        return jnp.logaddexp(-((a - 1) ** 2) * 4, 1 - 4 * (a + 1.5) ** 2)

    assert_allclose(mlmap.fit(peaks, 1.0).params, 1, atol=1e-6)
    assert_allclose(mlmap.fit(peaks, 1.0, starts=40).params, -1.5, atol=1e-6)


def test_minibatches_come_close_and_claim_no_convergence(random):
    y = random.normal(3, 2, 1000)
    solver = mlmap.sgd(optax.adam(optax.cosine_decay_schedule(0.2, 480)), batch_size=128, epochs=60)
    keywords = {"solver": solver, "log_prior": lambda p: norm.logpdf(p["m"], 0, 0.1)}
    fit, exact = (
        mlmap.fit(normal, INIT, y, **keywords),
        mlmap.fit(normal, INIT, y, log_prior=keywords["log_prior"]),
    )
    assert_allclose(fit.table().estimate, exact.table().estimate, atol=0.02)
    assert fit.status == "not_converged"
    assert fit.table().stderr.isna().all()
    assert mlmap.fit(normal, INIT, y, **keywords).params == fit.params
    assert mlmap.fit(normal, INIT, y, seed=1, **keywords).params != fit.params


def test_optimisers_that_need_values(small):
    assert_allclose(
        mlmap.fit(normal, INIT, Y, solver=mlmap.sgd(optax.lbfgs(), epochs=20)).params["m"], 3.5
    )
    polyak = mlmap.sgd(optax.polyak_sgd(0.4), epochs=50)
    assert_allclose(mlmap.fit(lambda m: -((m - 2) ** 2), 0.0, solver=polyak).params, 2, rtol=1e-6)
    fit = mlmap.regress(
        "c ~ I(x * 1e4)", small, "poisson", solver=mlmap.sgd(optax.sgd(0.15), epochs=300)
    )
    assert_allclose(fit.table().iloc[1, :2] * 1e4, [0.466176, 0.170269], atol=1e-6)


def test_an_optimiser_that_diverges_raises():
    with pytest.raises(mlmap.FitError, match="learning rate"):
        mlmap.fit(lambda m: -(m**4), 10.0, solver=optax.sgd(1.0))


def test_a_bar_appears_only_on_a_long_fit(capsys, monkeypatch):
    mlmap.fit(normal, INIT, Y)
    monkeypatch.setattr(progress, "DELAY", 0.0)
    mlmap.fit(normal, INIT, Y, progress=False)
    assert capsys.readouterr() == ("", "")
    mlmap.fit(normal, INIT, Y)
    assert "fitting" in capsys.readouterr().err


def test_ctrl_c_stops_a_fit(monkeypatch):
    monkeypatch.setattr(progress.Progress, "step", lambda *_: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            mlmap.fit(normal, INIT, Y)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"init": {"m": 0.0, "s": positive(-1.0)}}, r"init\['s'\].*above 0"),
        ({"init": {"m": np.nan, "s": 1.0}}, r"init\['m'\].*finite"),
        ({"init": {"m": "a", "s": 1.0}}, r"init\['m'\].*real"),
        ({"init": {"m": mlmap.simplex([0.5, 0.6])}}, "sum to 1"),
        ({"init": {"m": mlmap.ordered([1, 1])}}, "increasing"),
        ({"init": {"m": mlmap.covariance([[1, 2], [2, 1]])}}, "positive definite"),
        ({"init": {"m": mlmap.interval(2, 0, 1)}}, "inside"),
        ({"init": {}}, "init holds no"),
        ({"data": np.zeros(0)}, "no rows"),
        ({"data": [1.0, 2.0, np.nan]}, "log-likelihood is not finite at init in row 2"),
        ({"log_prior": lambda p: jnp.log(p["m"])}, "log-prior.*not finite"),
        ({"log_prior": 3.0}, "log_prior"),
        ({"weights": [1, -1, 1, 1]}, "weights.*row 1"),
        ({"weights": [1, np.inf, 1, 1]}, "weights.*row 1"),
        ({"weights": [0, 0, 0, 0]}, "all zero"),
        ({"weights": [1, 1]}, "weights has shape"),
        ({"data": pd.Series(Y), "weights": pd.Series(Y)[::-1]}, "indexes"),
        ({"starts": 0}, "starts"),
        ({"nobs": -1}, "nobs"),
        ({"solver": "bfgs"}, "solver"),
        ({"on_failure": "ignore"}, "on_failure"),
        ({"device": "abacus"}, "device"),
        ({"progress": "yes"}, "progress"),
        ({"tolerance": 1}, "tolerance"),
        ({"log_likelihood": None}, "log_likelihood"),
        ({"log_likelihood": lambda p, y: None}, "returned NoneType"),
        ({"log_likelihood": lambda p, y: np.log(y * p["s"])}, "jax.numpy"),
        ({"log_likelihood": lambda p, y: normal(p, y).sum(), "weights": Y}, "total"),
        (
            {"log_likelihood": lambda p, y: jnp.where(p["m"] > 1, jnp.sqrt(p["m"] - 1), 0)},
            "gradient.*for m.*input too",
        ),
    ],
)
def test_bad_input_is_named(changes, match):
    with pytest.raises((ValueError, TypeError), match=match):
        mlmap.fit(**{"log_likelihood": normal, "init": INIT, "data": Y} | changes)


def test_accidental_broadcasting():
    def squares(b, d):
        return -((d["y"] - b * d["x"]) ** 2)

    big = {"x": np.ones(10**6), "y": np.ones((10**6, 1))}  # the square would take 8 TB
    with pytest.raises(ValueError, match=r"data\['y'\].ravel"):
        mlmap.fit(squares, 0.0, big)
    data = {"x": np.array([1.0, 2, 3]), "y": np.array([[2.0], [4], [6]])}
    with pytest.warns(FitWarning, match="broadcast"):
        mlmap.fit(lambda b, d: squares(b, d).sum(), 0.0, data)
    kernel = mlmap.fit(lambda b, x: -((x[:, None] - x - b) ** 2).sum(), 1.0, data["x"])
    assert_allclose(kernel.params, 0, atol=1e-12)


def test_a_scipy_sparse_matrix_in_data_is_named():
    with pytest.raises(TypeError, match=r"scipy\.sparse.*BCOO"):
        mlmap.fit(lambda w, X: -((X @ w) ** 2), np.ones(3), sparse.eye_array(3, format="csr"))
