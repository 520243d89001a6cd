"""A robust regression written by hand, beside general optimisers on the same JAX function."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize
from jax.scipy.stats import t

import mlmap
from benchmarks.data import columns
from benchmarks.harness import Job, ladder

P = 48


def log_likelihood(params, data):
    return t.logpdf(data["y"], 4.0, data["X"] @ params["w"] + params["b"], params["sigma"])


def loss(vector, data):
    params = {"w": vector[:P], "b": vector[P], "sigma": jnp.exp(vector[P + 1])}
    return -log_likelihood(params, data).mean()


def jobs():
    jax.config.update("jax_enable_x64", True)  # for the peers
    X, signal = columns(500_000, P, scaled=False)  # columns of one scale favour the peers
    data = {"X": X, "y": 1 + 2 * signal + np.random.default_rng(1).standard_t(4, len(X))}
    init = {"w": np.zeros(P), "b": 0.0, "sigma": mlmap.positive(1.0)}
    start, slope = np.zeros(P + 2), jax.jit(jax.value_and_grad(loss))

    def ours():
        params = mlmap.fit(log_likelihood, init, data).params
        return np.append(params["w"], [params["b"], np.log(params["sigma"])])

    def by_scipy(method, tol, placed):
        def function(x):
            return jax.device_get(slope(x, placed))

        options = {"gtol": tol} | ({"ftol": 0} if method == "L-BFGS-B" else {})
        return scipy.optimize.minimize(function, start, jac=True, method=method, options=options).x

    def by_optimistix(kind, tol, placed):
        solver = kind(rtol=tol, atol=tol)
        return np.asarray(
            optimistix.minimise(loss, solver, jnp.asarray(start), placed, throw=False).value
        )

    peers = {
        "SciPy BFGS": partial(by_scipy, "BFGS"),
        "SciPy L-BFGS-B": partial(by_scipy, "L-BFGS-B"),
        "Optimistix L-BFGS": partial(by_optimistix, optimistix.LBFGS),
        "Optimistix BFGS": partial(by_optimistix, optimistix.BFGS),
    }
    ready = jax.device_put(data)
    for name, place, goal in (
        ("hand-written likelihood, 500,000 rows, 50 parameters", lambda: jax.device_put(data), 3),
        ("the same, with the peers' data already copied into JAX", lambda: ready, None),
    ):
        ladders = {
            k: ladder(lambda tol, f=f, place=place: f(tol, place())) for k, f in peers.items()
        }
        yield Job(name, ours, ladders, lambda x: float(slope(x, ready)[0]), goal)
