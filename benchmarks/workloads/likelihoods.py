"""Likelihoods of other shapes, written by hand, beside SciPy on their compiled JAX gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.scipy.special import logsumexp
from jax.scipy.stats import multivariate_normal, norm

import mlmap
from benchmarks.data import columns, events
from benchmarks.harness import Job, ladder
from mlmap import positive
from mlmap.objective.parameters import Layout


def but_first(size):
    return mlmap.fixed(np.zeros(size), where=np.arange(size) == 0)


def groups(random, n, levels):
    def log_likelihood(p, d):
        line = p["a"][d["g"]] + p["b"][d["h"]] + d["X"] @ p["w"]
        return d["y"] * line - jnp.exp(line)

    (X, signal), (g, h) = (
        columns(n, 5, scaled=False),
        random.integers([[levels], [20]], size=(2, n)),
    )
    y = random.poisson(np.exp(signal / 2 + random.normal(0, 0.4, levels)[g] + h / 20))
    init = {"a": np.zeros(levels), "b": but_first(20), "w": np.zeros(5)}
    data = {"X": X, "g": g, "h": h, "y": y.astype(float)}
    return f"Poisson with {levels:,} group effects, {n:,} rows", log_likelihood, init, data


def contests(random, n, players):
    def log_likelihood(skill, d):
        edge = skill[d["home"]] - skill[d["away"]]
        return d["won"] * edge - jax.nn.softplus(edge)

    home, skill = random.integers(players, size=n), random.normal(size=players)
    away = (home + random.integers(1, players, n)) % players
    data = {"home": home, "away": away, "won": events(skill[home] - skill[away])}
    return (
        f"Bradley-Terry, {players} players, {n:,} games",
        log_likelihood,
        but_first(players),
        data,
    )


def softmax(random, n):
    def log_likelihood(W, d):
        scores = jnp.pad(d["X"] @ W, ((0, 0), (1, 0)))
        return jax.nn.log_softmax(scores)[jnp.arange(len(scores)), d["y"]]

    X = columns(n, 20, scaled=False)[0]
    y = (X @ random.normal(0, 0.2, (20, 5)) + random.gumbel(size=(n, 5))).argmax(1)
    return f"softmax, 5 classes, {n:,} × 20", log_likelihood, np.zeros((20, 4)), {"X": X, "y": y}


def mixture(random, n):
    def log_likelihood(p, y):
        return logsumexp(jnp.log(p["share"]) + norm.logpdf(y[:, None], p["mean"], p["sd"]), 1)

    share, y = np.ones(3) / 3, random.normal(size=n) + 3 * random.integers(3, size=n)
    init = {"share": mlmap.simplex(share), "mean": np.arange(3.0), "sd": positive(np.ones(3))}
    return f"mixture of 3 normals, {n:,} rows", log_likelihood, init, y


def normal(random, n):
    def log_likelihood(p, y):
        return multivariate_normal.logpdf(y, p["mean"], p["cov"])

    init = {"mean": np.zeros(4), "cov": mlmap.covariance(np.eye(4))}
    y = random.normal(size=(n, 4)) @ random.normal(size=(4, 4)) + random.normal(size=4)
    return f"multivariate normal, {n:,} × 4", log_likelihood, init, y


def autoregression(random, n):
    def log_likelihood(p, y):
        return norm.logpdf(y[1:], p["level"] + p["memory"] * y[:-1], p["sd"])

    y = np.convolve(random.normal(1, 2, n), 0.6 ** np.arange(50))[:n]
    init = {"level": 0.0, "memory": 0.0, "sd": positive(1.0)}
    return f"AR(1), {n:,} steps", log_likelihood, init, y


def closure(random, n):
    X, signal = columns(n, 40, scaled=False)
    y = events(signal)

    def log_posterior(w, _):
        line = X @ w
        return (y * line - jax.nn.softplus(line)).sum() - w @ w / 2

    return (
        f"ridge logistic as one total, in a closure, {n:,} × 40",
        log_posterior,
        np.zeros(40),
        None,
    )


def named_columns(random, n):
    def log_likelihood(p, d):
        line = sum(p[name] * d[name] for name in p)
        return d["y"] * line - jax.nn.softplus(line)

    X, signal = columns(n, 12, scaled=False)
    data = {f"x{j}": column.copy() for j, column in enumerate(X.T)}
    name = f"logistic on 12 separate columns, {n:,} rows"
    return name, log_likelihood, dict.fromkeys(data, 0.0), data | {"y": events(signal)}


def choices(random, n):
    def log_likelihood(w, d):
        return jax.nn.log_softmax(d["offers"] @ w)[jnp.arange(len(d["y"])), d["y"]]

    offers = random.normal(size=(n, 4, 10))
    y = (offers @ random.normal(0, 0.4, 10) + random.gumbel(size=(n, 4))).argmax(1)
    name = f"conditional logit, {n:,} choices among 4, 10 attributes"
    return name, log_likelihood, np.zeros(10), {"offers": offers, "y": y}


def hidden_states(random, n):
    def log_likelihood(p, y):
        def step(belief, chances):
            joint = belief @ p["moves"] * chances
            return joint / joint.sum(), jnp.log(joint.sum())

        return jax.lax.scan(step, jnp.ones(2) / 2, norm.pdf(y[:, None], p["mean"], p["sd"]))[1]

    y = random.normal(np.cumsum(random.random(n) < 0.05) % 2 * 2.0)
    moves = mlmap.simplex([[0.7, 0.3], [0.3, 0.7]])
    init = {"moves": moves, "mean": np.array([-1.0, 1.0]), "sd": positive(np.ones(2))}
    return f"hidden Markov model, 2 states, {n:,} steps", log_likelihood, init, y


def process(random, n):
    def log_likelihood(p, d):
        shape = jnp.exp(-(((d["x"][:, None] - d["x"]) / p["reach"]) ** 2) / 2)
        cov = p["signal"] * shape + p["noise"] * jnp.eye(n)
        return multivariate_normal.logpdf(d["y"], jnp.zeros(n), cov)

    x = random.uniform(0, 12, n)
    data = {"x": x, "y": np.cos(1.5 * x) + random.normal(0, 0.4, n)}
    init = dict.fromkeys(["signal", "reach", "noise"], positive(1.0))
    return f"Gaussian process, {n} points", log_likelihood, init, data


def classifier(random, n, p=100, classes=10):
    def log_likelihood(W, d):
        chances = jax.nn.log_softmax(jnp.pad(d["X"] @ W, ((0, 0), (1, 0))))
        return jnp.take_along_axis(chances, d["y"][:, None], 1)[:, 0]

    X = columns(n, p, scaled=False)[0]
    y = (X @ random.normal(0, 0.1, (p, classes)) + random.gumbel(size=(n, classes))).argmax(1)
    name = f"softmax, {classes} classes, {n:,} × {p}"
    return name, log_likelihood, np.zeros((p, classes - 1)), {"X": X, "y": y}


def job(name, log_likelihood, init, data):
    layout, ready = Layout.of(init), jax.device_put(data)  # the peer gets the same coordinates

    def loss(params, data):
        return -log_likelihood(params, data).mean()

    slope = jax.jit(jax.value_and_grad(lambda x, data: loss(layout.natural(x), data)))

    def by_scipy(method, tol):
        options = {"gtol": tol} | ({"ftol": 0} if method == "L-BFGS-B" else {})
        found = scipy.optimize.minimize(
            lambda x: jax.device_get(slope(x, ready)),
            layout.start,
            jac=True,
            method=method,
            options=options,
        )
        return layout.shape.unflatten(layout.values(found.x))

    methods = ["L-BFGS-B", "BFGS"] if layout.size < 100 else ["L-BFGS-B"]
    return Job(
        name,
        lambda: mlmap.fit(log_likelihood, init, data, progress=False).params,
        {f"SciPy {method}": ladder(partial(by_scipy, method)) for method in methods},
        lambda params: float(loss(params, ready)),
    )


def jobs():
    jax.config.update("jax_enable_x64", True)  # for the peer
    random = np.random.default_rng(2)
    yield job(*groups(random, 300_000, 300))
    yield job(*groups(random, 300_000, 5000))
    yield job(*contests(random, 200_000, 400))
    for model in (softmax, mixture, normal, autoregression, closure, named_columns):
        yield job(*model(random, 200_000))
    yield job(*mixture(random, 2000))
    yield job(*choices(random, 60_000))
    yield job(*hidden_states(random, 5000))
    yield job(*process(random, 500))
    yield job(*classifier(random, 20_000))
