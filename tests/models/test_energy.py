import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp
from sklearn.datasets import load_digits
from sklearn.neural_network import BernoulliRBM

from mlmap.loading import load
from mlmap.models import RBM, EnergyModel
from mlmap.objective.constraints import fixed, positive
from mlmap.priors import Laplace


def states(width, values=(0.0, 1.0)):
    return np.array(list(itertools.product(values, repeat=width)))


def ising(coupling, spins):
    return -coupling * (spins[1:] * spins[:-1]).sum()


def ising_draws(n, width, coupling, random):
    """An open chain's bonds are independent, and each agrees with odds exp(2 coupling)."""
    flips = np.where(random.logistic(size=(n, width)) < 2 * coupling, 1, -1)
    flips[:, 0] = random.choice([-1, 1], n)
    return flips.cumprod(1)


def patterns(random, n=300):
    centres = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]])
    return centres[random.integers(2, size=n)] ^ (random.random((n, 5)) < 0.1)


def test_exact_fit_of_an_ising_chain_matches_the_closed_form(random, tmp_path):
    spins = ising_draws(200, 5, 0.5, random)
    model = EnergyModel(ising, 0.0, values=(-1, 1)).fit(spins)
    agreement = (spins[:, 1:] * spins[:, :-1]).mean()
    assert model.exact and model.converged
    assert_allclose(model.params, np.arctanh(agreement))
    assert_allclose(model.result.stderr(), (800 * (1 - agreement**2)) ** -0.5)
    assert_allclose(np.exp(model.log_prob(states(5, (-1, 1)))).sum(), 1)
    assert_allclose(model.log_likelihood, model.result.log_likelihood)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="function=energy"):
        load(tmp_path / "model")
    assert_allclose(load(tmp_path / "model", function=ising).log_prob(spins), model.log_prob(spins))


def test_a_long_ising_chain_is_estimated_and_says_so(random):
    spins = ising_draws(500, 22, 0.6, random)
    model = EnergyModel(ising, 0.0, values=(-1, 1), steps=400, progress=False).fit(spins)
    assert not model.exact and not model.converged and "estimates" in model.message
    # Within one standard error of the maximum, which is 0.012 here.
    assert abs(model.params - np.arctanh((spins[:, 1:] * spins[:, :-1]).mean())) < 0.012
    estimate = model.estimate_log_z(steps=300)
    exact = np.log(2) + 21 * np.log(2 * np.cosh(model.params))
    assert abs(estimate.value - exact) < 4 * estimate.stderr < 0.2


def test_a_real_valued_energy_learns_a_normal(random):
    def energy(params, x):
        return (params["stiffness"] * (x - params["centre"]) ** 2).sum() / 2

    X = random.normal([1.0, -2.0], [0.5, 2.0], (2000, 2))
    init = {"centre": np.zeros(2), "stiffness": positive(np.ones(2))}
    model = EnergyModel(energy, init, values="real", progress=False).fit(X)
    centre, spread = model.params["centre"], model.params["stiffness"] ** -0.5
    assert (abs(centre - X.mean(0)) < spread / 2000**0.5).all()
    assert (abs(spread - X.std(0)) < spread / 4000**0.5).all()
    assert_allclose(model.log_prob(X), stats.norm.logpdf(X, centre, spread).sum(1), atol=0.01)
    assert stats.kstest(((model.sample(1000) - centre) / spread).ravel(), "norm").pvalue > 1e-3


def test_a_chain_of_springs_rests_where_least_squares_says():
    springs = {"stiffness": np.array([1.0, 4.0, 2.0, 0.5]), "length": np.array([1, 2, 0.5, 1.0])}

    def energy(params, x):
        return (params["stiffness"] * (jnp.diff(x) - params["length"]) ** 2).sum() / 2

    ends = fixed([0.0, 0, 0, 0, 10], where=[True, False, False, False, True])
    rest = EnergyModel(energy, springs, values="real", size=5).rest(ends)
    roots = springs["stiffness"] ** 0.5
    design = roots[:, None] * np.diff(np.eye(5), axis=0)
    expected = np.linalg.lstsq(design[:, 1:4], roots * springs["length"] - 10 * design[:, 4])[0]
    assert_allclose(rest, [0, *expected, 10])


@pytest.mark.parametrize("n_hidden", [3, 6])  # each layer in turn is the one that is summed
def test_rbm_probabilities_and_samples_follow_brute_force(random, n_hidden):
    V = patterns(random)
    model, visible, hidden = RBM(n_hidden, progress=False).fit(V), states(5), states(n_hidden)
    a, b, W = (model.params[name] for name in ("visible", "hidden", "weights"))
    joint = (visible @ a)[:, None] + hidden @ b + visible @ W @ hidden.T
    joint = np.exp(joint - logsumexp(joint))
    assert_allclose(np.exp(model.log_prob(visible)), joint.sum(1))
    assert_allclose(model.transform(visible), joint @ hidden / joint.sum(1)[:, None])
    # At the maximum, the data's correlations exceed the model's by the pull of the prior.
    assert model.converged
    assert_allclose(V.T @ model.transform(V) - 300 * visible.T @ joint @ hidden, W, atol=5e-3)
    counts = np.bincount((model.sample(20_000) @ 2 ** np.arange(5)[::-1]).astype(int), None, 32)
    assert stats.chisquare(counts, 20_000 * joint.sum(1)).pvalue > 1e-3


def test_rbm_with_a_laplace_prior_has_exact_zeros(random):
    weights = (
        RBM(2, prior=Laplace(scale=0.3), progress=False).fit(patterns(random)).params["weights"]
    )
    assert 0 < (weights == 0).sum() < weights.size


def test_rbm_beats_scikit_learn_on_digits_and_annealing_agrees_with_the_sum(random):
    digits = random.permutation(load_digits().data > 7).astype(float)
    train, test = digits[:1400], digits[1400:]
    model = RBM(11, progress=False).fit(train)
    assert model.exact and not model.converged
    estimate = model.estimate_log_z(steps=1000)
    assert abs(estimate.value - model.log_z.value) < 4 * estimate.stderr < 0.3

    def held_out(rate):
        peer = BernoulliRBM(11, learning_rate=rate, n_iter=30, random_state=0).fit(train)
        a, b, W, hidden = (
            peer.intercept_visible_,
            peer.intercept_hidden_,
            peer.components_,
            states(11),
        )
        log_z = logsumexp(hidden @ b + np.logaddexp(0, a + hidden @ W).sum(1))
        return (test @ a + np.logaddexp(0, b + test @ W.T).sum(1)).mean() - log_z

    assert model.log_prob(test).mean() > max(map(held_out, [0.01, 0.03, 0.1]))


def test_annealed_samples_of_a_large_rbm_keep_the_shares_of_its_modes(random):
    V = np.repeat(random.random((1000, 1)) < 0.25, 24, 1) ^ (random.random((1000, 24)) < 0.2)
    model = RBM(24, steps=500, progress=False).fit(V)
    assert not model.exact
    assert abs((model.sample(600).mean(1) > 0.5).mean() - (V.mean(1) > 0.5).mean()) < 0.08


def test_bad_input():
    with pytest.raises(ValueError, match=r"0\.5 in row 1, column 0.*0 or 1"):
        RBM(2).fit([[0, 1], [0.5, 1]])
    with pytest.raises(ValueError, match="n_hidden"):
        RBM(0)
    with pytest.raises(ValueError, match="pcd"):
        RBM(30, method="exact").fit(np.eye(30))
    with pytest.raises(ValueError, match="one number"):
        EnergyModel(lambda p, x: p * x, 0.0).fit(np.eye(2))
    with pytest.raises(ValueError, match="values"):
        EnergyModel(ising, 0.0, values=[1])
