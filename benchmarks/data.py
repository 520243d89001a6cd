"""Made-up data with the awkward features of real data."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.scipy.special import gammaln
from scipy.special import expit

import mlmap


def columns(n, p, seed=0, scaled=True):
    """Return correlated columns and a linear signal in them.

    With `scaled`, the columns are uncentred and their scales span four orders of magnitude. They
    are made in place, so that making them sets no peak in memory.
    """
    random = np.random.default_rng(seed)
    loadings = random.normal(size=(5, p)) * 0.5
    scale = 10 ** random.uniform(-2, 2, p) if scaled else np.ones(p)
    centre = random.normal(size=p) * 3 * scaled
    effects = random.normal(size=p) / np.sqrt(2 * p)
    X, signal = np.empty((n, p)), np.empty(n)
    for start in range(0, n, 10_000):
        rows = slice(start, min(start + 10_000, n))
        size = rows.stop - start
        block = random.normal(size=(size, p)) + random.normal(size=(size, 5)) @ loadings
        X[rows], signal[rows] = (block + centre) * scale, block @ effects
    return X, signal


def documents(n, p, words):
    """Return counts of words whose frequencies follow Zipf's law, and a centred signal."""
    random, zipf = np.random.default_rng(0), 1 / np.arange(1, p + 1)
    places = np.repeat(np.arange(n), words), random.choice(p, n * words, p=zipf / zipf.sum())
    X = scipy.sparse.csr_matrix((np.ones(n * words), places), (n, p))
    signal = X @ random.normal(0, 0.25, p)
    return X, signal - signal.mean()


def events(signal, seed=1):
    return (np.random.default_rng(seed).random(len(signal)) < expit(signal)).astype(float)


def lasso_problem():
    """Return wide columns of which 60 matter, their events, and a strength.

    That is a twentieth of the least strength that gives all zeros.
    """
    X = columns(20_000, 1500, scaled=False)[0]
    y = events(X[:, :60] @ np.random.default_rng(1).normal(0, 0.3, 60))
    X = np.asfortranarray(X)  # the order that coordinate descent prefers
    return X, y, abs(X.T @ (y - y.mean())).max() / 20


def joined(model):
    """Return a scikit-learn style model's intercept and coefficients as one vector."""
    return np.append(model.intercept_, model.coef_)


def cross_entropy(X, y, coef):
    line = X @ coef[1:] + coef[0]
    return float((np.logaddexp(0, line) - y * line).sum())


def count_sets(count, n, p):
    """Return `count` data sets of overdispersed counts, each with its own coefficients."""
    random = np.random.default_rng(0)
    X = random.normal(size=(count, n, p))
    X[:, :, 0] = 1
    mean = np.exp(np.einsum("bij,bj->bi", X, random.normal(0, 0.3, (count, p)) + np.eye(p)[0] * 2))
    theta = random.uniform(1, 4, (count, 1))
    return {"X": X, "y": random.negative_binomial(theta, theta / (theta + mean)).astype(float)}


def negative_binomial(params, data):
    """The log-likelihood as a user would write it."""
    y, theta, mean = data["y"], params["theta"], jnp.exp(data["X"] @ params["w"])
    ways = gammaln(y + theta) - gammaln(theta) - gammaln(y + 1)
    return ways + theta * jnp.log(theta / (theta + mean)) + y * jnp.log(mean / (theta + mean))


def negative_binomial_init(p):
    return {"w": np.zeros(p), "theta": mlmap.positive(1.0)}
