"""A robust regression written by hand, beside general optimisers on the same JAX function."""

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
    # The peers' data is put on the device beforehand, outside their time.
    placed, start, slope = jax.device_put(data), np.zeros(P + 2), jax.jit(jax.value_and_grad(loss))

    def ours():
        params = mlmap.fit(log_likelihood, init, data).params
        return np.append(params["w"], [params["b"], np.log(params["sigma"])])

    def by_scipy(method):
        def minimise(tol):
            options = {"gtol": tol} | ({"ftol": 0} if method == "L-BFGS-B" else {})
            function = lambda x: jax.device_get(slope(x, placed))  # noqa: E731
            return scipy.optimize.minimize(
                function, start, jac=True, method=method, options=options
            ).x

        return ladder(minimise)

    def by_optimistix(kind):
        def minimise(tol):
            solver = kind(rtol=tol, atol=tol)
            return np.asarray(
                optimistix.minimise(loss, solver, jnp.zeros(P + 2), placed, throw=False).value
            )

        return ladder(minimise)

    peers = {
        "SciPy L-BFGS-B": by_scipy("L-BFGS-B"),
        "SciPy BFGS": by_scipy("BFGS"),
        "Optimistix L-BFGS": by_optimistix(optimistix.LBFGS),
        "Optimistix BFGS": by_optimistix(optimistix.BFGS),
    }
    name = "hand-written likelihood, 500,000 rows, 50 parameters"
    yield Job(name, ours, peers, lambda x: float(slope(x, placed)[0]), goal=3)
