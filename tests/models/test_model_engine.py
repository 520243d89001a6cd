"""The parts of the engine that the models brought with them."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import sparse

from mlmap.objective.parameters import Layout
from mlmap.objective.pieces import Sparse
from mlmap.objective.products import ProductObjective, Share
from mlmap.objective.staging import evaluate
from mlmap.reading import likelihood_of
from mlmap.solvers.limited_memory import limited_memory
from mlmap.solvers.progress import Progress


def objective_of(function, x):
    return likelihood_of(function, Layout.of(x), None, None)


def test_products_have_the_derivatives_of_the_whole_function(random):
    def function(products, shared, y):
        return jnp.sin(products.cumsum(0) @ shared - y).sum()

    X, y, x = random.normal(size=(2, 5, 3)), random.normal(size=(2, 5)), random.normal(size=8)
    shares = [Share(Sparse(sparse.csr_array(a)), b) for a, b in zip(X, y)]
    whole = objective_of(
        lambda x: sum(function(a @ x[:6].reshape(3, 2), x[6:], b) for a, b in zip(X, y)), x
    )
    for ours, expected in zip(ProductObjective(function, shares, 2, 2).expand(x), whole.expand(x)):
        assert_allclose(ours, expected)


def test_limited_memory_follows_rosenbrocks_valley_and_admits_a_runaway():
    def solve(function):
        x = np.array([-1.2, 1.0])
        objective = objective_of(function, x)
        return limited_memory(objective, x, lambda _, v: v, 1e-16, Progress(False), max_steps=200)

    stop = solve(lambda x: -100 * (x[1] - x[0] ** 2) ** 2 - (1 - x[0]) ** 2)
    assert stop.stationary
    assert_allclose(stop.x, 1, atol=1e-7)
    assert not solve(lambda x: x[0] - x[1] ** 2).stationary


def test_a_staged_function_sees_changes_to_its_closure():
    scale = np.array([0.1, 0.2])

    def function(x):
        return {"product": x * scale}

    evaluate(function, np.ones(2))
    scale[0] = 0.3
    assert evaluate(function, np.ones(2))["product"].tolist() == [0.3, 0.2]
