"""Random numbers that are repeatable, and unrelated to a user's own."""

import numpy as np


def generator(seed: int = 0) -> np.random.Generator:
    """Return a generator for `seed`.

    It is salted: with ``default_rng(0)`` behind both a user's made-up data and, say, our
    randomised residuals, the two would be the same numbers.
    """
    return np.random.default_rng([seed, int.from_bytes(b"mlmap")])
