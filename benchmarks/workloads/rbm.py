"""Held-out log-likelihood of binarised digits, beside scikit-learn at its best learning rate."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neural_network import BernoulliRBM

from benchmarks.harness import seconds, timed
from mlmap.models import RBM

RATES = (0.003, 0.01, 0.03, 0.1, 0.3)


def with_weights_of(peer, model):
    """Return a copy of `model` that holds the peer's weights, so that both are scored alike."""
    twin = RBM(model.n_hidden, progress=False)
    twin._found = {key: value for key, value in model._found.items() if key != "log_z"}
    twin._found["params"] = {
        "visible": peer.intercept_visible_,
        "hidden": peer.intercept_hidden_,
        "weights": peer.components_.T,
    }
    return twin


def report():
    digits = np.random.default_rng(0).permutation(load_digits().data > 7).astype(float)
    train, test = digits[:1400], digits[1400:]
    print(
        "| hidden units | Z | mlmap | its time | scikit-learn, 100 epochs | best rate | one fit |"
    )
    print("|---|---|---|---|---|---|---|")
    for n_hidden in (8, 16, 64):
        ours, model = timed(lambda n=n_hidden: RBM(n, progress=False).fit(train))
        peers = []
        for rate in RATES:
            peer = BernoulliRBM(n_hidden, learning_rate=rate, n_iter=100, random_state=0)
            theirs = timed(lambda peer=peer: peer.fit(train))[0]
            peers.append((with_weights_of(peer, model).log_prob(test).mean(), rate, theirs))
        best, rate, theirs = max(peers)
        print(
            f"| {n_hidden} | {'exact' if model.exact else 'estimated'} "
            f"| {model.log_prob(test).mean():.2f} | {seconds(ours)} | {best:.2f} | {rate} "
            f"| {seconds(theirs)} |",
            flush=True,
        )
