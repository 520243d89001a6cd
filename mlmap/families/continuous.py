"""Families for measurements."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from mlmap.families.family import Family
from mlmap.objective.special import (
    HALF_LOG_2PI,
    log,
    log1mexp,
    log1p,
    log_gamma,
    log_ndtrs,
    log_normal,
    log_student,
)


def spread_of(y: Any) -> float:
    """Return the standard deviation, which for a constant is 0 and not the rounding of its mean."""
    gaps = y - y[0]
    gaps = gaps - gaps.sum() / len(y)
    return float(gaps @ gaps / len(y)) ** 0.5


def _mean_and_sigma(y: Any) -> dict[str, Any]:
    return {"mean": y.mean(), "sigma": spread_of(y) or abs(y[0]) or 1.0}


def _scaled_sigma(weight: Any, sigma: Any) -> dict[str, Any]:
    return {"sigma": sigma / jnp.sqrt(weight)}


def _scaled_shape(weight: Any, shape: Any) -> dict[str, Any]:
    return {"shape": shape * weight}


def _normal(y: Any, mean: Any, sigma: Any, log_sigma: Any) -> Any:
    return log_normal((y - mean) / sigma, log_sigma)


gaussian = Family(
    _normal,
    {"mean": "identity", "sigma": "log"},
    name="gaussian",
    support="real",
    start=_mean_and_sigma,
    mean=lambda mean: mean,
    log_cdf=lambda y, mean, sigma: log_ndtrs((y - mean) / sigma)[0],
    log_sf=lambda y, mean, sigma: log_ndtrs((y - mean) / sigma)[1],
    distribution=lambda stats, mean, sigma: stats.norm(mean, sigma),
    precision=_scaled_sigma,
    linear_score=True,
)


def _student(y: Any, mean: Any, sigma: Any, log_sigma: Any, df: Any) -> Any:
    return log_student((y - mean) / sigma, log_sigma, df)


def _robust_start(y: Any) -> dict[str, Any]:
    centre = np.median(y)
    return {
        "mean": centre,
        "sigma": 1.5 * np.median(abs(y - centre)) or spread_of(y) or 1.0,
        "df": 5.0,
    }


student_t = Family(
    _student,
    {"mean": "identity", "sigma": "log", "df": "log"},
    name="student_t",
    support="real",
    start=_robust_start,
    mean=lambda mean: mean,
    distribution=lambda stats, mean, sigma, df: stats.t(df, mean, sigma),
    precision=_scaled_sigma,
)


def _laplace_below(z: Any) -> Any:
    return jnp.where(z < 0, z - np.log(2), log1p(-0.5 * jnp.exp(-jnp.where(z < 0, 0.0, z))))


laplace = Family(
    lambda y, mean, sigma, log_sigma: -abs(y - mean) / sigma - log_sigma - np.log(2),
    {"mean": "identity", "sigma": "log"},
    name="laplace",
    support="real",
    start=_robust_start,
    mean=lambda mean: mean,
    log_cdf=lambda y, mean, sigma: _laplace_below((y - mean) / sigma),
    log_sf=lambda y, mean, sigma: _laplace_below((mean - y) / sigma),
    distribution=lambda stats, mean, sigma: stats.laplace(mean, sigma),
    precision=_scaled_sigma,
)


def _gamma(y: Any, log_mean: Any, shape: Any, log_shape: Any) -> Any:
    log_ratio = log(y) - log_mean
    # Two parts that each stay small as the shape grows, rather than large ones that cancel.
    constant = shape * (log_shape - 1) - log_gamma(shape)
    constant = jnp.where(shape > 1e4, log_shape / 2 - HALF_LOG_2PI - 1 / (12 * shape), constant)
    return shape * (log_ratio - jnp.expm1(log_ratio)) + constant - log(y)


gamma = Family(
    _gamma,
    {"mean": "log", "shape": "log"},
    name="gamma",
    support="positive",
    start=lambda y: {"mean": y.mean(), "shape": 1 / (spread_of(y / y.mean()) ** 2 or 1.0)},
    mean=lambda mean: mean,
    distribution=lambda stats, mean, shape: stats.gamma(shape, scale=mean / shape),
    precision=_scaled_shape,
    linear_score=True,
)


def _inverse_gaussian(y: Any, log_mean: Any, shape: Any, log_shape: Any) -> Any:
    excess = y * jnp.exp(-log_mean) - 1
    return 0.5 * (log_shape - 3 * log(y) - shape * excess**2 / y) - HALF_LOG_2PI


inverse_gaussian = Family(
    _inverse_gaussian,
    {"mean": "log", "shape": "log"},
    name="inverse_gaussian",
    support="positive",
    start=lambda y: {
        "mean": y.mean(),
        "shape": 1 / (max(np.mean(1 / y) - 1 / y.mean(), 0.0) or 1.0),
    },
    mean=lambda mean: mean,
    distribution=lambda stats, mean, shape: stats.invgauss(mean / shape, scale=shape),
    precision=_scaled_shape,
    linear_score=True,
)


def _beta(y: Any, log_mean: Any, log1m_mean: Any, phi: Any) -> Any:
    a, b = jnp.exp(log_mean) * phi, jnp.exp(log1m_mean) * phi
    return log_gamma(phi) - log_gamma(a) - log_gamma(b) + (a - 1) * log(y) + (b - 1) * log1p(-y)


beta = Family(
    _beta,
    {"mean": "logit", "phi": "log"},
    name="beta",
    support="unit",
    start=lambda y: {
        "mean": y.mean(),
        "phi": max(y.mean() * (1 - y.mean()) / (spread_of(y) ** 2 or 1) - 1, 0.5),
    },
    mean=lambda mean: mean,
    distribution=lambda stats, mean, phi: stats.beta(mean * phi, (1 - mean) * phi),
    precision=lambda weight, phi: {"phi": (1 + phi) * weight - 1},
)

lognormal = Family(
    lambda y, log_median, sigma, log_sigma: _normal(log(y), log_median, sigma, log_sigma) - log(y),
    {"median": "log", "sigma": "log"},
    name="lognormal",
    support="positive",
    start=lambda y: {"median": np.exp(np.log(y).mean()), "sigma": spread_of(np.log(y)) or 1.0},
    mean=lambda median, sigma: median * jnp.exp(sigma**2 / 2),
    log_cdf=lambda y, log_median, sigma: log_ndtrs((log(y) - log_median) / sigma)[0],
    log_sf=lambda y, log_median, sigma: log_ndtrs((log(y) - log_median) / sigma)[1],
    distribution=lambda stats, median, sigma: stats.lognorm(sigma, scale=median),
    precision=_scaled_sigma,
)


def _weibull(y: Any, log_scale: Any, shape: Any, log_shape: Any) -> Any:
    log_hazard = shape * (log(y) - log_scale)
    return log_shape - log(y) + log_hazard - jnp.exp(log_hazard)


def _weibull_above(y: Any, log_scale: Any, shape: Any) -> Any:
    return -jnp.exp(shape * (log(y) - log_scale))


weibull = Family(
    _weibull,
    {"scale": "log", "shape": "log"},
    name="weibull",
    support="positive",
    start=lambda y: {"scale": y.mean(), "shape": 1 / (spread_of(np.log(y)) or 1.0)},
    mean=lambda scale, shape: scale * jnp.exp(log_gamma(1 + 1 / shape)),
    log_cdf=lambda y, log_scale, shape: log1mexp(_weibull_above(y, log_scale, shape)),
    log_sf=_weibull_above,
    distribution=lambda stats, scale, shape: stats.weibull_min(shape, scale=scale),
)
