"""A function cut at its waist has the derivatives of the whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose

from mlmap.objective.derivatives import expanded, loss
from mlmap.objective.parameters import Layout
from mlmap.objective.waist import waist
from mlmap.reading import likelihood_of


def line(w, d):
    return d["X"] @ w[:4]


# Each function, with the number of values through which its six parameters reach a row.
FUNCTIONS = {
    "a predictor and a scale": (lambda w, d: stats.norm.logpdf(d["y"], line(w, d), w[4] ** 2), 2),
    "a custom rule": (lambda w, d: d["y"] * line(w, d) - jnp.logaddexp(0.0, line(w, d)), 2),
    "written out": (lambda w, d: -jnp.cosh(w[0] + w[1] * d["y"] + w[2] * d["y"] ** 2), 1),
    "a total": (lambda w, d: -jnp.sum((d["y"] - line(w, d)) ** 2 * jnp.exp(w[5])), 2),
    "a lag": (lambda w, d: special.gammaln(1 + jnp.exp(jnp.cumsum(line(w, d)) / 9) * w[4] ** 2), 2),
    "an infinite offset": (lambda w, d: -jnp.exp(line(w, d) + jnp.log(d["y"] > 0)), 1),
    "too many slots": (lambda w, d: sum(jnp.sin(w[k] * d["y"]) for k in range(6)), None),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_are_those_of_the_whole(name, random):
    function, n_slots = FUNCTIONS[name]
    data = {"X": random.normal(size=(30, 4)), "y": random.normal(size=30)}
    likelihood = likelihood_of(function, Layout.of(np.zeros(6)), data, None)
    graph, block, x = likelihood.traced.graph, next(likelihood.blocks()), random.normal(size=6)
    assert getattr(waist(graph), "n_slots", None) == n_slots

    def whole(x):
        return loss(graph, x, block)

    with jax.enable_x64(True):
        found = jax.jit(lambda x: expanded(graph, x, block))(x)
        wanted = jax.jit(lambda x: (*jax.value_and_grad(whole)(x), jax.hessian(whole)(x)))(x)
    found = np.asarray(found)
    for cut, part in zip((found[-1, -1], found[-1, :-1], found[:-1, :-1]), wanted):
        assert np.isfinite(part).all()
        assert_allclose(cut, part, rtol=1e-11, atol=1e-11)
