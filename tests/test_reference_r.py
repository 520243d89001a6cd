"""Agreement with R at default settings: estimates to 6 digits, errors to 5, likelihoods to 8."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mlmap

CASES = """beta_gasolineyield beta_phi_readingskills binomial_esoph cloglog_infert
gamma_inverse_trees
gamma_log_airquality gaussian_cluster_grunfeld gaussian_hc_publicschools gaussian_lasso_mtcars
gaussian_ridge_mtcars gaussian_sigma_cars gaussian_weighted_teachingratings gaussian_whiteside
inverse_gaussian_cps1985 logit_frequency_ucbadmissions logit_lasso_biopsy logit_profile_birthwt
lognormal_motors multinomial_womenlf negbin_quine ordinal_wine poisson_cluster_epil
poisson_enet_biochemists poisson_hc_warpbreaks poisson_offset_insurance probit_swisslabor
student_t_stackloss tobit_affairs tweedie_creditcard weibull_profile_lung zip_biochemists"""


def fit_case(reference, name):
    case = json.loads((reference / "r" / f"{name}.json").read_text())
    data = pd.read_csv(reference / "r" / case["data"])
    keywords = {
        key: case[key]
        for key in ("family", "link", "offset", "trials", "event", "fixed")
        if key in case
    }
    if "weights" in case:
        keywords["weights" if case["weights_kind"] == "frequency" else "var_weights"] = case[
            "weights"
        ]
    if "left_censored_at" in case:
        keywords["censor"] = (case["left_censored_at"], None)
    if "levels" in case:
        response = case["formula"].split(" ~")[0]
        data[response] = pd.Categorical(data[response], case["levels"])
    if "penalty" in case:
        l1, l2 = (case["n"] * case["penalty"][key] for key in ("l1", "l2"))
        keywords["prior"] = mlmap.priors.ElasticNet(l1=l1, l2=l2)
        keywords["fixed"] = {"sigma": 1.0} if case["family"] == "gaussian" else None
    fit = mlmap.regress(case["formula"], data, formulas=case.get("extra_formulas"), **keywords)
    return case, data, fit


def values(mapping):
    return np.array(list(mapping.values()) if isinstance(mapping, dict) else mapping)


def test_every_case_but_the_mixed_models_is_listed(reference):
    names = {path.stem for path in (reference / "r").glob("*.json")}
    assert {name for name in names if not name.startswith("mixed_")} == set(CASES.split())


@pytest.mark.parametrize("name", CASES.split())
def test_agrees_with_r(reference, name):
    case, data, fit = fit_case(reference, name)
    assert fit.status == "converged"
    assert list(fit.coef.index) == list(case["coef"])
    assert_allclose(fit.coef, values(case["coef"]), rtol=1e-6)
    assert_allclose(fit.predict(data.head()), case["fitted_head"], rtol=1e-6)
    for key, value in case.get("params", {}).items():
        assert_allclose(fit.params[key], value, rtol=1e-6)
        assert_allclose(fit.stderr("observed")[key], case["se_params"][key], rtol=1e-5)
    for key, found in (("loglik", fit.log_likelihood), ("aic", fit.aic)):
        if key in case:
            assert_allclose(found, case[key], rtol=1e-8)
    if "se_observed" in case:
        assert_allclose(fit.stderr("observed")["coef"], values(case["se_observed"]), rtol=1e-5)
    if case.get("se_kind") in ("ols", "expected"):
        kind = "expected" if case["se_kind"] == "expected" else None
        assert_allclose(fit.stderr(kind)["coef"], values(case["se"]), rtol=1e-5)
    if case.get("se_kind") == "expected_pearson":
        dispersion = (fit.residuals("pearson") ** 2).sum() / (case["n"] - len(fit.coef))
        assert_allclose(
            fit.stderr("expected")["coef"] * dispersion**0.5, values(case["se"]), rtol=1e-5
        )
    for kind, errors in case.get("se_robust", {}).items():
        found = fit.stderr(cluster=case["cluster"]) if kind == "cluster" else fit.stderr(kind)
        assert_allclose(found["coef"], values(errors), rtol=1e-5)
    if "profile_ci" in case:
        limits = fit.conf_int(method="profile", names=list(case["profile_ci"]))
        assert_allclose(limits, values(case["profile_ci"]), rtol=1e-4)
