"""The GPU suite. It makes its own data, and leaves out any peer that is not installed.

``MLMAP_GPU_REHEARSAL=1`` runs it at a hundredth of the size on any device, to test the script.
"""

import importlib.util
import os

import jax
import jax.numpy as jnp
import numpy as np

import mlmap
from benchmarks.data import (
    columns,
    count_sets,
    cross_entropy,
    events,
    negative_binomial,
    negative_binomial_init,
)
from benchmarks.harness import HEADER, Job, ladder, run

REHEARSAL = bool(os.environ.get("MLMAP_GPU_REHEARSAL"))
N, SETS = (100_000, 200) if REHEARSAL else (10_000_000, 20_000)


def torch_newton(X, y):
    import torch

    A = torch.cat([torch.ones(len(X), 1, dtype=torch.float64), torch.from_numpy(X)], 1)
    A, y = (t.to("cpu" if REHEARSAL else "cuda") for t in (A, torch.from_numpy(y)))

    def newton(tol):
        w = torch.zeros_like(A[0])
        for _ in range(50):
            p = torch.sigmoid(A @ w)
            gradient = A.T @ (y - p)
            step = torch.linalg.solve(A.T @ (A * (p * (1 - p))[:, None]), gradient)
            w += step
            if gradient @ step < tol * len(A):
                break
        return w.cpu().numpy()

    return {"PyTorch Newton": ladder(newton)}


def robust(params, data):
    return jax.scipy.stats.t.logpdf(data[1], 4.0, data[0] @ params[:-1], jnp.exp(params[-1]))


def mean_loss(params, data):
    return -robust(params, data).mean()


def optimistix_bfgs(start, data):
    import optimistix

    def minimise(tol):
        return np.asarray(
            optimistix.minimise(
                mean_loss, optimistix.BFGS(tol, tol), jnp.asarray(start), data, throw=False
            ).value
        )

    return {"Optimistix BFGS": ladder(minimise)}


def gpu_jobs(device):
    X, signal = columns(N, 100)
    y = events(signal - 1)
    peers = torch_newton(X, y) if importlib.util.find_spec("torch") else {}
    for where, matrix, goal in (
        ("on the device (goal 30 ms)", jax.device_put(X, device), 4),
        ("from host memory (goal 0.6 s)", X, None),
    ):
        yield Job(
            f"logistic, {N:,} × 100, {where}",
            lambda matrix=matrix: mlmap.regress(
                matrix, y, "bernoulli", device=device
            ).coef.to_numpy(),
            peers if goal else {},
            lambda coef: cross_entropy(X, y, coef),
            goal,
        )
    sets = count_sets(SETS, 200, 6)
    yield Job(
        f"negative binomial, {SETS:,} × (200 × 6) (goal 0.1 s)",
        lambda: mlmap.fit_many(negative_binomial, negative_binomial_init(6), sets, device=device),
    )
    Z, signal = columns(N, 49, scaled=False)
    data, start = (
        jax.device_put((Z, signal + np.random.default_rng(1).standard_t(4, N)), device),
        np.zeros(50),
    )
    yield Job(
        f"hand-written likelihood, {N:,} rows",
        lambda: mlmap.fit(robust, start, data, device=device).params,
        optimistix_bfgs(start, data) if importlib.util.find_spec("optimistix") else {},
        lambda params: float(mean_loss(params, data)),
        goal=5,
    )


def report():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
    jax.config.update("jax_enable_x64", True)  # for the peers, and for data put on the device
    if jax.default_backend() != "gpu" and not REHEARSAL:
        return print("JAX sees no GPU.")
    print(f"On {jax.devices()[0].device_kind}. Each first call should take under 5 s.\n\n{HEADER}")
    for job in gpu_jobs(jax.devices()[0]):
        print(run(job), flush=True)
