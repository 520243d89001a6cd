"""Read the ``log_prior`` of `fit`: a function, a prior, a dict of them, or Jeffreys'."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.inference.problem import Problem
from mlmap.objective.data import Dataset
from mlmap.objective.function import FunctionLikelihood
from mlmap.objective.parameters import Layout
from mlmap.objective.program import Program
from mlmap.priors.densities import Jeffreys, Prior
from mlmap.priors.terms import Assignment, assign


def assigned(log_prior: Any, layout: Layout) -> Assignment:
    """Return the priors from `mlmap.priors` in a ``log_prior``, with the values they cover."""
    if log_prior is None or isinstance(log_prior, Jeffreys) or _is_function(log_prior):
        return []
    return assign(
        _flattened(log_prior),
        np.flatnonzero(~layout.held),
        layout.groups(),
        layout.names,
        "log_prior",
    )


def _is_function(log_prior: Any) -> bool:
    return callable(log_prior) and not isinstance(log_prior, Prior)


def _flattened(priors: Any) -> Any:
    """Return nested dicts of priors as one, by dotted names."""
    if not isinstance(priors, Mapping):
        return priors
    flat: dict[str, Any] = {}
    for key, inner in priors.items():
        inner = _flattened(inner)
        flat |= (
            {f"{key}.{k}": v for k, v in inner.items()} if isinstance(inner, dict) else {key: inner}
        )
    return flat


def with_log_prior(problem: Problem, log_prior: Any) -> Problem:
    """Add a ``log_prior`` that is a function, or Jeffreys'."""
    layout = problem.layout
    if isinstance(log_prior, Jeffreys):
        return replace(problem, priors=[_jeffreys(layout, problem.likelihood)])
    if not _is_function(log_prior):
        return problem

    def total(x: Any, _: None) -> Any:
        result = log_prior(layout.natural(x))
        if result is None:
            raise TypeError("log_prior returned None, expected a log-density.")
        return sum(jnp.sum(part) for part in jax.tree.leaves(result))

    return replace(
        problem,
        priors=[FunctionLikelihood(Program(total, layout.size, Dataset(None), "log_prior"))],
    )


def _jeffreys(layout: Layout, likelihood: Any) -> FunctionLikelihood:
    program, weights = (
        likelihood.as_function().program,
        1.0 if likelihood.weights is None else likelihood.weights,
    )

    def half_log_determinant(x: Any, data: Any) -> Any:
        def loss(x: Any) -> Any:
            return -jnp.sum(weights * program.function(x, data))

        # The information in natural values, whose inverse map is matched here to second order.
        def owned(x: Any) -> Any:
            return layout.flat(x)[layout.owners]

        jacobian = jax.jacfwd(owned)(x)
        slope = jnp.linalg.solve(jacobian.T, jax.grad(loss)(x))
        information = jax.hessian(lambda z: loss(z) - slope @ owned(z))(x)
        return (
            jnp.log(jnp.diag(jnp.linalg.cholesky(information))).sum()
            - jnp.linalg.slogdet(jacobian)[1]
        )

    return FunctionLikelihood(
        Program(half_log_determinant, layout.size, program.data, "Jeffreys' prior")
    )
