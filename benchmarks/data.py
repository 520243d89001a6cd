"""Made-up data with the awkward features of real data."""

import numpy as np
from scipy.special import expit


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


def events(signal, seed=1):
    return (np.random.default_rng(seed).random(len(signal)) < expit(signal)).astype(float)


def joined(model):
    """Return a scikit-learn style model's intercept and coefficients as one vector."""
    return np.append(model.intercept_, model.coef_)


def cross_entropy(X, y, coef):
    line = X @ coef[1:] + coef[0]
    return float((np.logaddexp(0, line) - y * line).sum())
