"""Many fits at once, each equal to its single fit."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import sparse

import mlmap
from mlmap import FitWarning, positive
from mlmap.objective import members
from mlmap.regression import responses
from mlmap.solvers.progress import Progress

INIT = {"w": np.zeros(2), "k": positive(1.0)}


def counts(p, d):
    mu, k, y = jnp.exp(p["w"][0] + p["w"][1] * d["x"]), p["k"], d["y"]
    return (
        gammaln(y + k)
        - gammaln(k)
        - gammaln(y + 1)
        + k * jnp.log(k / (k + mu))
        + y * jnp.log(mu / (k + mu))
    )


@pytest.fixture
def shops(random):
    shop = random.permutation(
        np.repeat([f"s{i:02}" for i in range(40)], random.integers(60, 200, 40))
    )
    x = random.normal(size=len(shop))
    return pd.DataFrame(
        {
            "shop": shop,
            "x": x,
            "y": random.negative_binomial(1, 1 / (1 + np.exp(1.5 + x / 2))),
            "w": random.integers(1, 4, len(x)),
        }
    )


def assert_equal_fits(batch, singles):
    assert_allclose(
        batch.table(), pd.concat([fit.table() for fit in singles]), rtol=2e-5, atol=1e-9
    )
    assert_allclose(
        batch.table().estimate,
        pd.concat([fit.table() for fit in singles]).estimate,
        rtol=1e-8,
        atol=1e-10,
    )
    for name in ("log_likelihood", "log_posterior", "bic"):
        assert_allclose(getattr(batch, name), [getattr(fit, name) for fit in singles], rtol=1e-10)
    robust = pd.concat([fit.table("HC1") for fit in singles])
    assert_allclose(batch.table("HC1"), robust, rtol=2e-5, atol=1e-9)
    assert_allclose(batch[-1].table("HC0"), singles[-1].table("HC0"), rtol=1e-6)


@pytest.mark.parametrize(
    "keywords", [{}, {"weights": "w", "log_prior": lambda p: norm.logpdf(p["w"])}]
)
def test_all_three_forms_of_data_equal_single_fits(shops, keywords):
    groups = [group for _, group in shops.groupby("shop")]
    singles = [mlmap.fit(counts, INIT, group, **keywords) for group in groups]
    by = mlmap.fit_many(counts, INIT, shops, by="shop", **keywords)
    assert list(by.groups) == sorted(set(shops.shop))
    assert by.params["w"].shape == by.stderr()["w"].shape == (40, 2)
    assert by.loc["s07"] is by[7]
    assert_equal_fits(by, singles)
    assert_equal_fits(mlmap.fit_many(counts, INIT, groups, **keywords), singles)
    stacked = {name: np.array([group[name][:60] for group in groups]) for name in "xyw"}
    assert_equal_fits(
        mlmap.fit_many(counts, INIT, stacked, **keywords),
        [mlmap.fit(counts, INIT, group[:60], **keywords) for group in groups],
    )


def test_series_of_unequal_lengths_whose_rows_depend_on_each_other(random):
    series = [random.normal(size=n) for n in (30, 50, 30)]
    batch = mlmap.fit_many(lambda b, y: norm.logpdf(y[1:], b * y[:-1]), 0.0, series)
    assert_allclose(
        [batch.params, batch.nobs],
        [[y[1:] @ y[:-1] / (y[:-1] @ y[:-1]) for y in series], [29, 49, 29]],
    )


def test_a_bad_member_spoils_no_other():
    def logit(w, d):
        return -jnp.logaddexp(0, (1 - 2 * d["y"]) * (w[0] + w[1] * d["x"]))

    ys = [[0, 1, 0, 0, 1, 1], [0, 0, 0, 1, 1, 1], [0, 1, np.nan, 0, 1, 1], []]
    with pytest.warns(FitWarning, match="3 of 4 fits") as caught:
        batch = mlmap.fit_many(
            logit, np.zeros(2), [{"x": np.arange(len(y)), "y": np.array(y, float)} for y in ys]
        )
    assert len(caught) == 1
    assert batch.status.tolist() == ["converged", "unbounded", "invalid", "invalid"]
    assert_allclose([batch.params[0, 1], batch.stderr()[0, 1]], [0.673647, 0.614003], atol=1e-6)
    assert np.isnan(batch.stderr()[1:]).all()
    assert "row 2" in batch[2].message
    assert pickle.loads(pickle.dumps(batch)).summary() == batch.summary()


def test_a_member_with_codes_out_of_range_is_invalid():
    data = {"g": np.array([[0, 1], [1, 2]]), "y": np.ones((2, 2))}
    with pytest.warns(FitWarning, match="out of range"):
        batch = mlmap.fit_many(lambda m, d: norm.logpdf(d["y"], m[d["g"]]), np.zeros(2), data)
    assert batch.status.tolist() == ["converged", "invalid"]


def test_a_fault_in_the_call_raises(shops):
    for keywords, match in (
        ({}, "by="),
        ({"by": "store"}, "store"),
        ({"by": "shop", "weights": [1, 2]}, "weights"),
    ):
        with pytest.raises(ValueError, match=match):
            mlmap.fit_many(counts, INIT, shops, **keywords)
    with pytest.raises(ValueError, match="'x'"):
        mlmap.fit_many(counts, INIT, shops.drop(columns="x"), by="shop")


def test_a_member_never_goes_stale(random):
    Y = random.normal(size=(3, 10))
    batch = mlmap.fit_many(lambda m, y: norm.logpdf(y, m), 0.0, Y)
    Y[1, 0] += 1
    with pytest.raises(ValueError, match="changed"):
        batch[1]
    with pytest.raises(ValueError, match="changed"):
        batch.stderr("HC0")


@pytest.mark.parametrize(
    ("formula", "keywords"),
    [
        ("y ~ x + C(w)", {}),
        ("y ~ center(x)", {"family": "poisson"}),
        (
            "y ~ x",
            {
                "family": "negative_binomial",
                "weights": "w",
                "exposure": "w",
                "prior": mlmap.priors.Normal(scale=0.3),
            },
        ),
    ],
)
def test_regression_by_group_equals_single_fits(shops, formula, keywords):
    batch = mlmap.regress(formula, shops, by="shop", **keywords)
    singles = [mlmap.regress(formula, group, **keywords) for _, group in shops.groupby("shop")]
    assert_equal_fits(batch, singles)
    assert_allclose(batch.loc["s03"].predict(), singles[3].predict())
    assert_allclose(batch.coef.loc["s03"], singles[3].coef)


def test_groups_with_bad_data_gaps_or_a_missing_level(shops):
    data = shops.astype({"y": float})
    first = {name: data.index[data.shop == name][0] for name in ("s01", "s02")}
    data.loc[first["s01"], "y"], data.loc[first["s02"], "x"] = -1, np.nan
    data.loc[(data.shop == "s03") & (data.w == 3), "w"] = 2
    with pytest.warns(FitWarning, match="Dropped 1 of.*1 invalid") as caught:
        batch = mlmap.regress("y ~ x + C(w)", data, "poisson", by="shop")
    assert len(caught) == 1
    assert np.flatnonzero(~batch.converged).tolist() == [1]
    for name in ("s02", "s03", "s04"):
        single = mlmap.regress("y ~ x + C(w)", data[data.shop == name].dropna(), "poisson")
        assert_allclose(batch.coef.loc[name].dropna(), single.coef)


@pytest.mark.parametrize(
    ("formula", "keywords"),
    [
        ("y ~ x * C(w)", {}),
        ("y ~ x * C(w)", {"prior": mlmap.priors.Normal(loc=0.1, scale=0.5)}),
        ("y ~ x * C(w, Sum)", {}),
    ],
)
def test_groups_that_lack_levels_equal_their_single_fits(shops, formula, keywords):
    for name, kept in {"s00": [2, 3], "s01": [1, 3], "s02": [1, 2], "s03": [3]}.items():
        shops = shops[(shops.shop != name) | shops.w.isin(kept)]
    shops = shops[shops.shop != "s03"] if "Sum" in formula else shops
    batch = mlmap.regress(formula, shops, by="shop", **keywords)
    for i, (name, group) in enumerate(list(shops.groupby("shop"))[:5]):
        single = mlmap.regress(formula, group, **keywords)
        for kind in (None, "HC1"):
            table = batch.table(kind).loc[name].dropna(subset="estimate")
            assert_allclose(table, single.table(kind).loc[table.index], rtol=1e-6)
        assert "Sum" in formula or list(table.index) == single.names
        assert_allclose([batch.log_posterior[i], batch.bic[i]], [single.log_posterior, single.bic])


def test_wide_members_leave_their_errors_until_asked(random):
    X = sparse.random_array((200, 21_000), density=1e-3, rng=random, format="csr")
    Y, keywords = random.normal(size=(200, 2)), {"fixed": {"sigma": 1}, "intercept": False}
    batch = mlmap.regress(X, Y, prior=mlmap.priors.Normal(scale=1.0), **keywords)
    exact = X.T @ np.linalg.solve(X @ X.T + np.eye(200), Y)
    assert_allclose(batch.coef.T, exact, atol=1e-6)
    with pytest.raises(ValueError, match="dense"):
        batch.stderr()
    batch = mlmap.regress(X[:, :700], Y, prior=mlmap.priors.Normal(scale=1.0), **keywords)
    variances = np.linalg.inv((X.T @ X)[:700, :700] + np.eye(700)).diagonal()
    assert_allclose(batch.stderr()["coef"], [variances**0.5] * 2)


def test_several_keys_and_a_matrix(shops):
    batch = mlmap.regress("y ~ x", shops, by=["shop", "w"])
    assert_allclose(
        batch.loc["s05", 2].coef,
        mlmap.regress("y ~ x", shops.query("shop == 's05' and w == 2")).coef,
    )
    assert_allclose(
        mlmap.regress(shops.x.to_numpy(), shops.y, by=shops.shop).coef,
        mlmap.regress("y ~ x", shops, by="shop").coef,
    )


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_response_of_several_columns(random, family):
    X, Y = (
        random.normal(size=(50, 2)),
        random.poisson(10 ** random.uniform(0, 4, 40), (50, 40)) * 1.0,
    )
    assert_equal_fits(mlmap.regress(X, Y, family), [mlmap.regress(X, y, family) for y in Y.T])
    Y[0, 5] = np.nan
    with pytest.warns(FitWarning, match="Dropped 1 "):
        batch = mlmap.regress(X, pd.DataFrame(Y).add_prefix("gene"), family)
    assert_allclose(batch.coef.loc["gene5"], mlmap.regress(X[1:], Y[1:, 5], family).coef)


def test_hundreds_of_short_members_do_not_block_each_other(random):
    # Stacks of matrices this large make LAPACK wait for XLA's threads, which two calls can exhaust.
    X = random.normal(size=(1500, 40, 10))
    y = X.sum(2) + random.normal(size=(1500, 40))
    batch = mlmap.fit_many(lambda w, d: norm.logpdf(d[1], d[0] @ w), np.zeros(10), (X, y))
    assert_allclose(batch.params, (np.linalg.pinv(X) @ y[..., None])[..., 0], atol=1e-9)


def waiting(rate, y):
    return jnp.log(rate) - rate * y


@pytest.mark.parametrize("count", [60, 600])  # without and with pilot fits
def test_seats_are_reused_beside_members_that_fail_or_never_finish(random, monkeypatch, count):
    monkeypatch.setattr(members, "_CHUNK_ROWS", 4 * 16)
    monkeypatch.setattr(members, "_CELLS", 500)
    waits = [random.exponential(size=n) for n in random.integers(5, 17, count)]
    waits[0][0] = waits[30][2] = np.nan
    waits[1][:] = waits[31][:] = 0
    before = np.concatenate(waits)
    with pytest.warns(FitWarning):
        batch, again = (mlmap.fit_many(waiting, positive(1.0), waits) for _ in range(2))
    assert batch.status[[0, 30, 1, 31]].tolist() == ["invalid"] * 2 + ["unbounded"] * 2
    good = np.delete(np.arange(count), [0, 30, 1, 31])
    rates = np.array([1 / waits[i].mean() for i in good])
    assert_allclose(batch.params[good], rates, rtol=1e-8)
    assert_allclose(batch.stderr()[good], rates / np.sqrt([len(waits[i]) for i in good]), rtol=1e-5)
    assert_allclose(again.params, batch.params, rtol=0)
    assert_allclose(np.concatenate(waits), before, rtol=0)


def test_a_step_that_overshoots_hugely_is_taken_back(random, monkeypatch):
    def decay(p, data):
        return norm.logpdf(data[1], p["a"] * jnp.exp(-p["b"] * data[0]), p["s"])

    x, (a, b) = np.linspace(0, 10, 60), random.uniform([1, 0.3], [4, 1], (400, 2)).T
    Y = a[:, None] * np.exp(-np.outer(b, x)) + 0.05 * random.normal(size=(400, 60))
    monkeypatch.setattr("mlmap.many.interface.fitted", None)  # so no member can be fitted alone
    batch = mlmap.fit_many(decay, {"a": 1.0, "b": 1.0, "s": positive(1.0)}, [(x, y) for y in Y])
    assert batch.converged.all()
    assert (abs(batch.params["b"] - b) < 5 * batch.stderr()["b"]).all()


def test_listed_data_sets_may_each_be_held_in_another_form():
    y = np.array([1.0, 2.0, 6.0])
    forms = [y, y + 1, y.astype(">f8"), y.astype(int), y.astype(object), list(y), pd.Series(y)]
    batch = mlmap.fit_many(lambda m, d: norm.logpdf(d["y"], m), 0.0, [{"y": f} for f in forms])
    assert_allclose(batch.params, [3, 4, 3, 3, 3, 3, 3])


def test_an_interrupt_stops_every_thread(random, monkeypatch):
    steps = itertools.count()

    def step(*_, **__):
        if next(steps) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(members, "_CHUNK_ROWS", 16)
    monkeypatch.setattr(members, "_CELLS", 1)
    monkeypatch.setattr(Progress, "step", step)
    with pytest.raises(KeyboardInterrupt):
        mlmap.fit_many(waiting, positive(1.0), random.exponential(size=(500, 16)))
    assert next(steps) < 500  # each member takes several


def test_a_member_unlike_the_rest_is_not_drawn_to_their_maximum(random):
    def cauchy(centre, y):
        return -jnp.log1p((y - centre) ** 2)

    sets = 3 + 0.3 * random.normal(size=(700, 5))
    sets[5] = [0, 0, 0, 4, 4]  # with a second, poorer maximum near the others'
    found = mlmap.fit_many(cauchy, 0.0, sets).params[5]
    assert_allclose(found, mlmap.fit(cauchy, 0.0, sets[5]).params, atol=1e-7)
    assert found < 1


def test_a_total_has_no_robust_errors_in_a_ragged_batch():
    batch = mlmap.fit_many(lambda m, y: -((y - m) ** 2).sum(), 0.0, [[1.0, 2.0], [1.0, 2.0, 4.0]])
    with pytest.raises(ValueError, match="only a total"):
        batch.stderr("HC0")


@pytest.mark.filterwarnings("ignore::mlmap.FitWarning")
@pytest.mark.parametrize("device", [None, jax.devices()[:1]], ids=["host", "device"])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_responses_with_gaps_equal_their_single_fits(random, monkeypatch, family, device):
    X, trials = random.normal(size=(60, 2)), random.integers(1, 9, 60)
    Y = random.binomial(trials[:, None], 0.4, (60, 6)) * 1.0
    Y[random.random(Y.shape) < 0.1] = Y[11] = X[7, 0] = np.nan
    keywords = {"weights": np.arange(60) % 3} | ({"trials": trials} if family == "binomial" else {})
    singles = [mlmap.regress(X, y, family, **keywords) for y in Y.T]
    with monkeypatch.context() as patch:
        patch.setattr("mlmap.regression.batches._WORTH_COMPILING", 1)
        patch.setattr("mlmap.regression.batches.solved", None)  # so no member can be fitted alone
        batch = mlmap.regress(X, Y, family, device=device, **keywords)
    assert_equal_fits(batch, singles)
    with pytest.raises(ValueError, match="missing"):
        mlmap.regress(np.nan_to_num(X), Y, family, missing="raise", **keywords)


@pytest.mark.filterwarnings("ignore::mlmap.FitWarning")
@pytest.mark.parametrize("lacking", [2, slice(None)], ids=["one", "all"])
@pytest.mark.parametrize(
    "keywords", [{}, {"prior": mlmap.priors.Normal(scale=0.5)}, {"fixed": {"Intercept": 0.0}}]
)
def test_a_gap_may_take_a_level_from_a_response(random, keywords, lacking):
    X = pd.DataFrame({"x": random.normal(size=40), "kind": ["a"] * 4 + ["b", "c", "d"] * 12})
    Y = random.poisson(3, (40, 5)) * 1.0
    Y[:4, lacking] = np.nan
    alone = mlmap.regress(X, Y[:, 2], "poisson", **keywords)
    coef = mlmap.regress(X, Y, "poisson", **keywords).coef
    assert_allclose(coef.loc[2].dropna(), alone.coef)
    assert coef.notna().any().all()


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
def test_responses_with_other_levels_lose_no_parameter(family, random):
    x = random.normal(size=120)
    Y = pd.DataFrame({"few": np.arange(120) % 2 * 4, "many": np.arange(120) % 3})
    batch = mlmap.regress(x, Y, family)
    for name in Y:
        single = mlmap.regress(x, Y[name], family).table()
        assert_allclose(batch.table().loc[name].dropna(), single, rtol=1e-9, atol=1e-12)


def test_two_levels_need_not_be_zero_and_one(random):
    y = np.arange(40) % 2
    batch = mlmap.regress(random.normal(size=40), np.c_[y, y, y + 1, y * 5], "ordinal")
    assert_allclose(batch.coef, batch.coef.iloc[[0] * 4], rtol=1e-6)


def test_parameters_that_only_some_members_have_are_named(random):
    Y = pd.DataFrame({k: pd.Categorical(list("ab") * 10, list(k)) for k in ("ab", "ba")})
    with pytest.warns(FitWarning, match=r"table lacks a\|Intercept, a\|x0"):
        mlmap.regress(random.normal(size=20), Y, "multinomial")


@pytest.mark.parametrize(
    "keywords", [{"kind": "HC1"}, {"kind": "HC3"}, {"cluster": np.r_[0, 0, np.arange(60)]}]
)
def test_a_member_with_no_robust_errors_spoils_no_other(keywords, random):
    x, y = random.normal(size=62), 1 + random.poisson(5, 62)
    batch = mlmap.regress(x, y, "poisson", by=np.arange(62) > 1)
    with pytest.warns(FitWarning, match="Groups False have no such errors"):
        errors = batch.stderr(**keywords)["coef"]
    own = {key: value[2:] if key == "cluster" else value for key, value in keywords.items()}
    assert np.isnan(errors[0]).all()
    assert_allclose(errors[1], mlmap.regress(x[2:], y[2:], "poisson").stderr(**own)["coef"])


def test_responses_keep_few_fits_and_make_the_others_again(monkeypatch, random):
    monkeypatch.setattr(responses, "_KEPT_CELLS", 100)
    x, Y = np.arange(20) % 2, 1.0 + random.poisson(3, (20, 5))
    Y[1::2, 0], Y[0, 1] = 0, -1
    with pytest.warns(FitWarning, match="The first says: Boundary"):
        batch = mlmap.regress(x, Y, "poisson")
    assert [fit.status for fit in batch] == ["boundary", "invalid", *["converged"] * 3]
    assert len(batch._stack.fits) == 2 and batch.flagged[0] == batch[0].flagged == ["x0"]
