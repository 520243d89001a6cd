"""Every family beside its peers, small and large. mlmap always computes its standard errors."""

import lifelines
import numpy as np
import pandas as pd
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor, TweedieDistribution
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.miscmodels.tmodel import TLinearModel
from statsmodels.othermod.betareg import BetaModel

import mlmap
from benchmarks.data import columns, joined
from benchmarks.harness import Job, ladder

P, TRIALS = 8, 10
LOG = sm.families.links.Log()


def responses(t, random):
    """Return a response of each family, for the linear predictor `t`."""
    n, mean, chance = len(t), np.exp(t + 1), special.expit(t)
    overdispersed, kept = random.negative_binomial(3, 3 / (3 + mean)), random.random(n) > 0.3
    return {
        "gaussian": t + random.normal(size=n),
        "student_t": t + random.standard_t(4, n),
        "laplace": t + random.laplace(size=n),
        "bernoulli": random.binomial(1, chance),
        "binomial": random.binomial(TRIALS, chance),
        "poisson": random.poisson(mean),
        "negative_binomial": overdispersed,
        "zero_inflated_poisson": random.poisson(mean) * kept,
        "zero_inflated_negative_binomial": overdispersed * kept,
        "gamma": random.gamma(3, mean / 3),
        "inverse_gaussian": random.wald(mean, 8),
        "tweedie": random.gamma(random.poisson(mean**0.5), mean**0.5),
        "beta": random.beta(20 * chance, 20 * (1 - chance)).clip(1e-9, 1 - 1e-9),
        "lognormal": np.exp(t + random.normal(size=n)),
        "weibull": mean * random.weibull(1.5, n),
        "multinomial": (np.outer(t, [0, 1, -1, 0.5]) + random.gumbel(size=(n, 4))).argmax(1),
        "ordinal": np.digitize(t + random.logistic(size=n), [-1, 0, 1.5]),
    }


def glm_peers(X, y, ours, theirs):
    """Return glum and statsmodels, and the deviance by which all are judged."""
    A, weights = (
        sm.add_constant(X),
        np.full(len(y), TRIALS if y.max() <= 1 and y.dtype == float else 1),
    )

    def by_glum(tol):
        link = "auto" if ours in ("normal", "binomial") else "log"
        return joined(
            GeneralizedLinearRegressor(family=ours, link=link, alpha=0, gradient_tol=tol).fit(X, y)
        )

    def by_statsmodels(tol):
        return sm.GLM(y, A, theirs, var_weights=weights).fit(tol=tol * len(y)).params

    peers = {"glum": ladder(by_glum), "statsmodels": ladder(by_statsmodels)}
    return peers, lambda coef: theirs.deviance(y, theirs.link.inverse(A @ coef))


def likelihood_peer(model, methods=("newton", "bfgs"), **settings):
    def by(method):
        return ladder(
            lambda tol: (
                model()
                .fit(method=method, tol=tol, gtol=tol, maxiter=500, disp=False, **settings)
                .llf
            )
        )

    return {f"statsmodels {method}": by(method) for method in methods}


def contest(family, X, y):
    """Return a family's keywords, its peers, what of mlmap's fit is compared, and the loss."""
    A, F = sm.add_constant(X), sm.families
    glms = {
        "gaussian": ("normal", F.Gaussian()),
        "bernoulli": ("binomial", F.Binomial()),
        "binomial": ("binomial", F.Binomial()),
        "poisson": ("poisson", F.Poisson()),
        "gamma": ("gamma", F.Gamma(LOG)),
        "inverse_gaussian": ("inverse.gaussian", F.InverseGaussian(LOG)),
        "tweedie": (TweedieDistribution(1.5), F.Tweedie(LOG, 1.5)),
    }
    keywords = {"binomial": {"trials": TRIALS}, "tweedie": {"fixed": {"power": 1.5}}}.get(
        family, {}
    )
    if family in glms:
        peers, loss = glm_peers(X, y / TRIALS if family == "binomial" else y, *glms[family])
        if family == "gaussian":
            peers["statsmodels OLS"] = lambda: sm.OLS(y, A).fit().params
        if family == "bernoulli":
            peers["scikit-learn"] = ladder(
                lambda tol: joined(
                    LogisticRegression(alpha=0, solver="newton-cholesky", tol=tol).fit(X, y)
                )
            )
        return keywords, peers, lambda fit: fit.coef.to_numpy(), loss
    if family == "laplace":
        peers = {
            "statsmodels": ladder(
                lambda tol: sm.QuantReg(y, A).fit(p_tol=tol, max_iter=5000).params
            )
        }
        return {}, peers, lambda fit: fit.coef.to_numpy(), lambda coef: abs(y - A @ coef).sum()
    if family in ("lognormal", "weibull"):
        seen = np.arange(len(y)) % 4 > 0
        frame, keywords = pd.DataFrame(X).add_prefix("x").assign(y=y, seen=seen), {"event": seen}
        fitter = lifelines.WeibullAFTFitter if family == "weibull" else lifelines.LogNormalAFTFitter
        peers = {"lifelines": lambda: fitter().fit(frame, "y", "seen").log_likelihood_}
    else:
        peers = {
            "student_t": lambda: likelihood_peer(lambda: TLinearModel(y, A), ["bfgs"]),
            "negative_binomial": lambda: likelihood_peer(lambda: sm.NegativeBinomial(y, A)),
            "zero_inflated_poisson": lambda: likelihood_peer(
                lambda: sm.ZeroInflatedPoisson(y, A), ["bfgs"]
            ),
            "zero_inflated_negative_binomial": lambda: likelihood_peer(
                lambda: sm.ZeroInflatedNegativeBinomialP(y, A), ["bfgs"]
            ),
            "beta": lambda: likelihood_peer(lambda: BetaModel(y, A), ["bfgs"]),
            "multinomial": lambda: likelihood_peer(lambda: sm.MNLogit(y, A)),
            "ordinal": lambda: likelihood_peer(
                lambda: OrderedModel(y, X, distr=stats.logistic), ["bfgs"]
            ),
        }[family]()
    return keywords, peers, lambda fit: fit.log_likelihood, lambda value: -value


def jobs():
    for n in (1000, 200_000):
        X, signal = columns(n, P, scaled=False)
        for family, y in responses(signal / 2, np.random.default_rng(1)).items():
            keywords, peers, answer, loss = contest(family, X, y)

            def ours(X=X, y=y, family=family, keywords=keywords, answer=answer):
                fit = mlmap.regress(X, y, family, progress=False, **keywords)
                fit.stderr()
                return answer(fit)

            yield Job(f"{family}, {n:,} × {P}", ours, peers, loss, goal=2)
