"""Data as people hold it gives the clean answer, or a message that names the cause."""

import datetime
import decimal

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import mlmap
from mlmap import FitWarning

POISSON_SLOPE, LOGIT_SLOPE = 0.466176, 0.673647  # from R, for the `small` rows
YEARS = np.array([1.0, 2, 1, 3, 2, 4])
B = np.array([0, 1, 0, 0, 1, 1])


@pytest.mark.parametrize(
    ("response", "event"),
    [
        (B == 1, "True"),
        (pd.array(B == 1, "boolean"), "True"),
        (np.where(B, "yes", "no"), "'yes'"),
        (np.where(B, "Yes", "no"), "'Yes'"),
        (2 * B - 1, "1"),
        (B + 1, "2"),
        (pd.Categorical.from_codes(B, ["low", "high"], ordered=True), "'high'"),
        (pd.Categorical.from_codes(B + 1, ["unused", "no", "yes"]), "'yes'"),
    ],
)
def test_any_coding_of_a_binary_response(small, response, event):
    for fit in (
        mlmap.regress("y ~ x", small.assign(y=response), "bernoulli"),
        mlmap.regress(small.x, response, "bernoulli"),
    ):
        assert_allclose(fit.coef.iloc[1], LOGIT_SLOPE, atol=1e-6)
        assert f"y = {event}" in fit.summary()


@pytest.mark.parametrize(
    ("y", "match"),
    [(list("nynnym"), "row 5 has 'm'"), (["no"] * 6, "one class"), ([0] * 6, "separat")],
)
def test_a_third_value_or_a_single_class_is_reported(small, y, match):
    with pytest.raises((ValueError, mlmap.FitError), match=match):
        mlmap.regress("y ~ x", small.assign(y=y), "bernoulli")


GAPPY = [0, 1, 2, None, 3, 4, 5]
COUNTS = [1, 0, 2, 9, 4, 3, 7]


@pytest.mark.parametrize(
    "data",
    [
        *(
            pd.DataFrame(
                {"x": pd.Series(GAPPY, dtype=t), "c": COUNTS, "unused": None}, index=range(7)
            )
            for t in (float, object, "Int64", "Float32", "int8[pyarrow]", "double[pyarrow]")
        ),
        pd.DataFrame({"x": GAPPY, "c": COUNTS}, index=[7] * 7),
        pl.DataFrame({"x": GAPPY, "c": COUNTS}),
        pl.DataFrame({"x": np.array(GAPPY, float), "c": COUNTS}),
        pa.table({"x": GAPPY, "c": COUNTS}),
        {"x": [None if v is None else decimal.Decimal(v) for v in GAPPY], "c": COUNTS},
        {"x": np.ma.masked_equal([0, 1, 2, -9, 3, 4, 5], -9), "c": COUNTS},
    ],
)
def test_one_policy_for_missing_values(data):
    with pytest.warns(FitWarning, match=r"1 of 7 rows.*x \(1\)") as caught:
        fit = mlmap.regress("c ~ center(x)", data, "poisson")
    assert len(caught) == 1
    assert "Dropped 1" in fit.summary()
    assert_allclose([fit.coef.iloc[1], fit.nobs], [POISSON_SLOPE, 6], atol=1e-6)
    for values in (fit.predict(data), fit.predict(), fit.residuals()):
        assert np.isnan(values).tolist() == [v is None for v in GAPPY]
    with pytest.raises(ValueError, match="row 3"):
        mlmap.regress("c ~ x", data, "poisson", missing="raise")


def test_one_mask_covers_every_column(random):
    data = pd.DataFrame(
        {
            "y": random.poisson(3, 60),
            "x": random.normal(size=60),
            "w": 2.0,
            "t": 1.5,
            "firm": np.arange(60) // 4,
        }
    )
    data["on"] = pd.array(random.random(60) < 0.5, "boolean")
    data["g"] = pd.array(random.choice(["a", "b"], 60), "string")
    for row, name in enumerate(["y", "x", "w", "t", "on", "g"]):
        data[name] = data[name].mask(data.index == row)
    data = data.reindex(range(61))  # and an empty row
    keywords = {"family": "poisson", "weights": "w", "exposure": "t"}
    with pytest.warns(FitWarning, match="7 of 61"):
        fit = mlmap.regress("y ~ x + on + g", data, **keywords)
    clean = mlmap.regress("y ~ x + on + g", data.dropna(), **keywords)
    assert_allclose(fit.table(cluster=data.firm), clean.table(cluster="firm"))


LETTERS = list("babcac")


@pytest.mark.parametrize(
    "column",
    [
        *(
            pd.Series(LETTERS, dtype=t)
            for t in (
                object,
                "string",
                "category",
                pd.ArrowDtype(pa.string()),
                pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string())),
            )
        ),
        pd.Series(pd.Categorical(LETTERS, list("abcz"))),
        *(pl.Series(LETTERS, dtype=t) for t in (pl.String, pl.Categorical, pl.Enum(list("abc")))),
    ],
)
def test_every_kind_of_text_gives_one_fit(small, column):
    frame = pl.DataFrame if isinstance(column, pl.Series) else pd.DataFrame
    data = frame({"g": column, "c": small.c.to_numpy()})
    for fit in (mlmap.regress("c ~ g", data), mlmap.regress(data[["g"]], data["c"])):
        assert fit.coef.to_dict() == pytest.approx({"Intercept": 1.5, "g[T.b]": 0, "g[T.c]": 4})
        assert_allclose(fit.predict({"g": pd.Categorical(["c", "a"], ["c", "a"])}), [5.5, 1.5])


@pytest.mark.parametrize("frame", [pl.DataFrame, pa.table, lambda d: pa.table(pl.DataFrame(d))])
def test_text_with_gaps_and_accents_is_coded_as_in_pandas(frame):
    data = {"g": ["é", "Z", None, "a", "", "é", "Z", "a", "", "😀"], "y": np.arange(10.0) ** 2}
    with pytest.warns(FitWarning, match="Dropped 1 of 10"):
        ours, theirs = (mlmap.regress("y ~ g", make(data)).coef for make in (frame, pd.DataFrame))
    pd.testing.assert_series_equal(ours, theirs)


@pytest.mark.parametrize("values", [["1.5", "2", "10"], ["1,5", "2,0", "10"], ["1.5", "2", "n/a"]])
def test_numbers_held_as_text_warn_before_becoming_levels(small, values):
    small["z"] = values * 2
    with pytest.warns(FitWarning, match="z holds numbers as text"):
        mlmap.regress("c ~ z", small)
    assert mlmap.regress("c ~ C(z)", small).converged


@pytest.mark.parametrize("twin", ["north ", "North", "ｎorth"])
def test_levels_that_look_like_one_warn(small, twin):
    with pytest.warns(FitWarning, match="differ only in"):
        mlmap.regress("c ~ g", small.assign(g=["north", twin, "south"] * 2))


def test_small_integers_and_truth_values_do_not_wrap(small):
    data = small.assign(a=np.int8([100, 90, 80, 127, 60, 3]), on=B == 1)
    formula = "c ~ I(a * a) + I(on + on) + a:on"
    assert_allclose(
        mlmap.regress(formula, data).coef, mlmap.regress(formula, data.astype(float)).coef
    )


@pytest.mark.parametrize(
    "name", ["unit price", "a.b", "class", "C", "log", "Intercept", "größe", "1st", "x:y"]
)
def test_awkward_names(small, name):
    data = small.rename(columns={"x": name})
    for formula in (f"c ~ `{name}`", f"c ~ I(`{name}` + log(1))", "c ~ . - b"):
        fit = mlmap.regress(formula, data, "poisson")
        assert_allclose([fit.coef.iloc[1], fit.predict(data).sum()], [POISSON_SLOPE, 17], atol=1e-6)


age = np.arange(6.0)  # a formula must not see this


@pytest.mark.parametrize(
    ("formula", "match"),
    [
        ("c ~ age", "no column 'age'"),
        ("c ~ unit price", "backticks"),
        ("c ~ unit-cost", "backticks"),
        ("c ~ I(__import__('math').pi * x)", "not supported"),
        ("c ~ I(x - x.mean())", "not supported"),
        ("c ~ np.load('f')", "not supported"),
        ("c ~ np.exp(x, x)", "argument"),
        ("c ~ log(x)", r"log\(x\) is -inf in row 0"),
        ("c ~ sqrt(x - 1)", "nan in row 0"),
        ("log(c) ~ x", r"log\(c\).*row 1"),
        ("c ~ wild", "wild is infinite in row 2"),
        ("c ~ day", "day holds dates"),
        ("c ~ date", "date holds dates"),
        ("c ~ twice", "duplicate"),
        ("text ~ x", "response text"),
        ("c + b ~ x", "one response"),
        ("~ x", "response"),
        ("c ~ x | b", "formulas="),
        ("c ~ (x", "cannot be read"),
    ],
)
def test_what_is_wrong_with_a_formula_is_named(small, formula, match):
    extra = {
        "unit price": 1.0,
        "unit-cost": 1.0,
        "wild": [0, 1, np.inf, 3, 4, 5],
        "day": pd.date_range("2020", periods=6, tz="UTC"),
        "date": [datetime.date(2020, 1, d + 1) for d in range(6)],
        "text": LETTERS,
    }
    data = pd.concat(
        [small.assign(**extra), small.x.rename("twice"), small.b.rename("twice")], axis=1
    )
    with pytest.raises(ValueError, match=match):
        mlmap.regress(formula, data)


@pytest.mark.parametrize("formula", ["c ~ x^2", "c ~ x + x**2"])
def test_a_power_outside_i_warns(small, formula):
    with pytest.warns(FitWarning, match=r"I\(x\*\*2\)"):
        mlmap.regress(formula, small)


FRAME = pd.DataFrame(
    {
        "x": np.random.default_rng(0).uniform(1, 2, 400),
        "z": np.random.default_rng(1).normal(size=400),
    }
)
FRAME = FRAME.assign(
    g=np.resize(list("abc"), 400),
    h=np.resize(list("uuuvvv"), 400),
    k=np.arange(400) // 100,
    y=np.sin(np.arange(400.0)),
)
TERMS = """x z g h C(k) g:h x:g z:x g:z:h C(k):h poly(x,2):h center(z)
scale(x) log(x) bs(z,df=4) I(x>1.5)
C(g,contr.sum) C(k,contr.helmert):z C(g,Treatment('b'))
C(h,levels=['v','u']):x cr(x,df=3)""".split()  # noqa: SIM905


@pytest.mark.filterwarnings("ignore::mlmap.FitWarning")
@given(st.lists(st.sampled_from(TERMS), min_size=1, max_size=4, unique=True), st.sampled_from("01"))
def test_designs_equal_formulaics(terms, intercept):
    formula = " + ".join([intercept, *terms])
    matrix, fit = formulaic.model_matrix(formula, FRAME), mlmap.regress(f"y ~ {formula}", FRAME)
    assert list(fit.coef.index) == list(matrix.columns)
    best = matrix.to_numpy(float) @ np.linalg.lstsq(matrix.to_numpy(float), FRAME.y)[0]
    assert_allclose(matrix.to_numpy(float) @ fit.coef.to_numpy(), best, atol=1e-7)
    assert_allclose(
        fit.predict(FRAME.iloc[[7, 3], ::-1].drop(columns="y")), best[[7, 3]], atol=1e-7
    )


def test_structured_designs_equal_dense_ones(random):
    n = 30_000
    data = pd.DataFrame(
        {
            "g": random.integers(40, size=n),
            "h": random.integers(3, size=n),
            "x": random.normal(2015, 1, n),
            "y": random.poisson(2, n),
        }
    )
    matrix = formulaic.model_matrix("C(g) + C(h) * x", data).to_numpy(float)[:, 1:]
    expected = mlmap.regress(
        "y ~ C(g) + C(h) * x", data, "negative_binomial", fixed={"theta": 5}
    ).table("HC1")
    for X in (
        matrix,
        np.asfortranarray(matrix),
        pd.DataFrame(matrix),
        pl.DataFrame(matrix),
        sparse.coo_matrix(matrix),
        sparse.dok_array(matrix),
    ):
        found = mlmap.regress(X, data.y, "negative_binomial", fixed={"theta": 5}).table("HC1")
        assert_allclose(
            (found.estimate.to_numpy() - expected.estimate)[:-1] / expected.stderr[:-1],
            0,
            atol=1e-5,
        )
        assert_allclose(found.stderr, expected.stderr, rtol=1e-6)


def test_new_data(small):
    fit = mlmap.regress("c ~ center(x) + g", small.assign(g=LETTERS))
    first = fit.predict()[:1]
    for row in ({"g": ["b"], "x": [0]}, {"g": "b", "x": 0}, pd.Series({"g": "b", "x": 0})):
        assert_allclose(fit.predict(row), first)
    assert fit.predict(small.assign(g="a").head(0)).shape == (0,)
    assert np.isnan(fit.predict({"g": [None], "x": [1.0]})).all()
    for row, match in (
        ({"g": ["z"], "x": [0]}, "level 'z'"),
        ({"g": ["a"]}, "no column 'x'"),
        ({"g": ["a"], "x": ["0"]}, r"center\(x\).*needs numbers"),
    ):
        with pytest.raises(ValueError, match=match):
            fit.predict(row)
    with pytest.raises(ValueError, match="1 columns"):
        mlmap.regress(small.x.to_numpy(), small.c).predict(np.ones((2, 3)))


def test_exposure_is_needed_again_to_predict(small):
    named = mlmap.regress("c ~ x", small.assign(t=YEARS), "poisson", exposure="t")
    given = mlmap.regress("c ~ x", small, "poisson", exposure=2 * YEARS, offset=-np.log(2))
    assert_allclose([named.coef["x"], given.coef["x"]], 0.223783, atol=1e-6)
    assert_allclose(
        [
            named.predict(small.assign(t=YEARS)).sum(),
            given.predict(small, exposure=2 * YEARS).sum(),
        ],
        17,
    )
    for fit in (named, given):
        with pytest.raises(ValueError, match="exposure="):
            fit.predict(small)


@pytest.mark.parametrize(
    ("keywords", "match"),
    [
        ({"exposure": pd.Series(YEARS)[::-1]}, "indexes"),
        ({"exposure": YEARS - 1}, "exposure must be above 0.*row 0"),
        ({"exposure": YEARS, "link": "identity"}, "log link"),
        ({"offset": [1, 2]}, "offset has shape"),
        ({"weights": -YEARS}, "weights"),
        ({"weights": 0 * YEARS}, "all zero"),
        ({"weights": "w"}, "no column 'w'"),
        ({"var_weights": YEARS}, "var_weights"),
        ({"trials": 10}, "binomial"),
        ({"family": "binomial"}, "trials="),
        ({"family": "normal"}, "gaussian"),
        ({"link": "sqrt"}, "link"),
        ({"event": YEARS}, "event must be"),
        ({"censor": 3}, "pair"),
        ({"censor": (3, 1)}, "low below high"),
        ({"truncate": (0, None)}, "row 1"),
        ({"fixed": {"sigma": 1}}, "sigma"),
        ({"family": "gaussian", "fixed": {"sigma": 0}}, "sigma.*above 0"),
        ({"formulas": {"zero": "~ x"}}, "zero"),
        ({"prior": 1.0}, "prior"),
        ({"prior": {"z": mlmap.priors.Normal(scale=1)}}, "'z'"),
        ({"missing": "fill"}, "missing"),
        ({"sample_weight": YEARS}, "sample_weight"),
    ],
)
def test_bad_keywords_are_named(small, keywords, match):
    with pytest.raises((ValueError, TypeError), match=match):
        mlmap.regress("c ~ x", small, **{"family": "poisson"} | keywords)


def test_ordinal_levels_need_a_known_order(random):
    codes, x = np.arange(90) % 3, random.normal(size=90)
    expected = mlmap.regress(x, codes, "ordinal").coef
    assert_allclose(
        mlmap.regress(x, np.array(["r2", "r9", "r10"])[codes], "ordinal").coef, expected
    )
    with pytest.raises(ValueError, match="order of the levels"):
        mlmap.regress(x, np.array(["low", "medium", "high"])[codes], "ordinal")


def test_requests_that_cannot_fit_in_memory_are_refused():
    ids = np.arange(50_000)
    with pytest.raises(ValueError, match="identifiers"):
        mlmap.regress("y ~ C(a):C(b)", {"a": ids, "b": ids[::-1], "y": ids * 1.0})
    fit = mlmap.regress(
        sparse.eye(100_000),
        np.arange(100_000) % 3,
        fixed={"sigma": 1},
        prior=mlmap.priors.Normal(scale=1),
    )
    assert_allclose(fit.coef.iloc[1:4], [-0.5, 0, 0.5], atol=1e-4)
    assert "Converged" in fit.summary()
    with pytest.raises(ValueError, match="20,000"):
        fit.cov()


def test_an_index_can_be_given_as_a_column():
    random = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=600)
    data = pd.DataFrame(random.normal(size=(600, 2)), days, ["x", "y"])

    def results(day):
        by_hand = mlmap.fit(
            lambda m, d: -((d["y"] - m * d["t"]) ** 2), 0.0, {"t": day, "y": data.y}
        )
        return [
            by_hand.stderr(cluster=day),
            mlmap.regress("y ~ x", data).table(cluster=day)["stderr"],
            mlmap.regress("y ~ x", data, weights=day).coef,
            mlmap.regress("y ~ x", data, by=day).log_likelihood,
            mlmap.regress(day, data.y).coef,
        ]

    for found, expected in zip(results(days.day), results(days.day.to_numpy())):
        assert_allclose(found, expected, rtol=1e-12)
