import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression

from mlmap.models import CRF
from mlmap.priors import ElasticNet, Laplace, Normal, StudentT

LENGTHS = [1, 4, 0, 2, 5, 3] * 12


def corpus(lengths=LENGTHS):
    random = np.random.default_rng(0)
    labels = [(random.integers(2, size=n).cumsum() % 3).tolist() for n in lengths]
    sequences = [
        [{"word": f"w{y + random.integers(4)}", "size": random.normal(y)} for y in part]
        for part in labels
    ]
    return sequences, labels


def design(model, sequence):
    rows = [{f"word:{token['word']}": 1.0, "size": token["size"]} for token in sequence]
    return np.array([[row.get(name, 0.0) for name in model.features] for row in rows])


def enumerated(model, sequence):
    """Return every labelling and its log-probability."""
    scores, moves = design(model, sequence) @ model.params["weights"], model.params["transitions"]
    paths = np.array(list(itertools.product(range(3), repeat=len(sequence))))
    totals = scores[np.arange(len(sequence)), paths].sum(1)
    totals += moves[paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, totals - logsumexp(totals)


def test_partition_function_decoding_and_marginals_equal_brute_force():
    sequences, labels = corpus()
    model = CRF().fit(sequences, labels)
    results = (
        model.predict(sequences),
        model.marginals(sequences),
        model.log_prob(sequences, labels),
    )
    for sequence, given, best, marginals, log_prob in zip(sequences, labels, *results, strict=True):
        if not sequence:
            assert (best, marginals.shape, log_prob) == ([], (0, 3), 0.0)
            continue
        paths, log_probs = enumerated(model, sequence)
        assert best == paths[log_probs.argmax()].tolist()
        assert_allclose(log_prob, log_probs[(paths == given).all(1)], atol=1e-12)
        assert_allclose(marginals, np.tensordot(np.exp(log_probs), np.eye(3)[paths], 1), atol=1e-12)
    assert_allclose(model.log_likelihood, results[2].sum())
    assert model.converged


def test_lasso_zeros_are_exact_and_optimal():
    sequences, labels = corpus()
    model = CRF(Laplace(scale=0.5)).fit(sequences, labels)
    slope = sum(
        design(model, sequence).T @ (np.eye(3)[given] - marginals)
        for sequence, given, marginals in zip(sequences, labels, model.marginals(sequences))
        if sequence
    )
    weights = model.params["weights"]
    assert 0 < (weights == 0).sum() < weights.size
    assert (abs(slope[weights == 0]) <= 2 + 1e-4).all()
    assert_allclose(slope[weights != 0], 2 * np.sign(weights[weights != 0]), atol=1e-3)


@pytest.mark.parametrize("loc", [0.0, 0.7])
def test_the_slope_of_the_likelihood_balances_a_normal_prior(loc):
    sequences, labels = corpus()
    model = CRF(Normal(loc, 2.0)).fit(sequences, labels)
    slope = sum(
        design(model, sequence).T @ (np.eye(3)[given] - marginals)
        for sequence, given, marginals in zip(sequences, labels, model.marginals(sequences))
        if sequence
    )
    assert_allclose(slope, (model.params["weights"] - loc) / 4, atol=1e-4)
    assert_allclose(model.params["transitions"].mean(), loc, atol=1e-4)


def test_the_centre_of_the_prior_only_shifts_the_weights():
    sequences, labels = corpus()
    sequences = [[token | {"size": 1e8 * token["size"]} for token in part] for part in sequences]
    here, there = (CRF(Normal(loc, 1.0)).fit(sequences, labels) for loc in (0.0, 2.0))
    assert_allclose(there.params["weights"], here.params["weights"] + 2, atol=1e-12)


@pytest.mark.parametrize("unit", [1.0, 1e3])
def test_sequences_of_length_one_are_logistic_regression(random, unit):
    X = random.normal(size=(200, 3))
    y = (X + random.gumbel(size=X.shape)).argmax(1)
    X[:, 0] *= unit
    model = CRF(Normal(scale=1.0)).fit([[dict(zip("abc", row))] for row in X], y[:, None])
    peer = LogisticRegression(fit_intercept=False, solver="newton-cg", tol=1e-12).fit(X, y)
    assert_allclose(model.params["weights"], peer.coef_.T, atol=1e-4)
    assert_allclose(model.params["transitions"], 0, atol=1e-12)


@pytest.mark.parametrize("all_pairs", [True, False])
def test_marginals_equal_crfsuite(tmp_path, all_pairs):
    pycrfsuite = pytest.importorskip("pycrfsuite")
    sequences, labels = corpus([4, 2, 5, 3] * 10)
    sequences = [[token | {"size": abs(token["size"])} for token in part] for part in sequences]
    labels = [list(map(str, part)) for part in labels]
    trainer = pycrfsuite.Trainer(verbose=False)
    trainer.set_params({"c2": 0.3, "epsilon": 1e-9, "delta": 1e-12})
    trainer.set_params({f"feature.possible_{x}": all_pairs for x in ("states", "transitions")})
    for pair in zip(sequences, labels):
        trainer.append(*pair)
    trainer.train(str(tmp_path / "model"))
    tagger = pycrfsuite.Tagger()
    tagger.open(str(tmp_path / "model"))
    tagger.set(sequences[2])
    expected = [[tagger.marginal(label, t) for label in "012"] for t in range(5)]
    model = CRF(ElasticNet(l2=0.6), all_pairs=all_pairs).fit(sequences, labels)
    assert_allclose(model.marginals(sequences)[2], expected, atol=1e-5)


def test_tags_english_as_well_as_crfsuite(reference):
    def read(name):
        blocks = (reference / "tagging" / name).read_text(encoding="utf-8").strip().split("\n\n")
        pairs = [[line.split("\t") for line in block.split("\n")] for block in blocks]
        words = [[["bias", f"w={w.lower()}", f"s={w[-3:]}"] for w, _ in part] for part in pairs]
        return words, [[tag for _, tag in part] for part in pairs]

    sequences, labels = read("ewt_test.tsv")
    predicted = CRF(ElasticNet(l2=2.0), progress=False).fit(*read("ewt_dev.tsv")).predict(sequences)
    # The accuracy of python-crfsuite with c2=1 on these features.
    assert np.mean(np.concatenate(predicted) == np.concatenate(labels)) >= 0.8555


def test_unseen_features_are_ignored_and_token_forms_agree():
    model = CRF().fit([[["w:a", "x"], ["w:b", "n:k:v"]]], [["A", "B"]])
    forms = [
        [("w:a", "x"), {"w:b", "n:k:v"}],
        [{"w": "a", "x": True, "new": 3.0}, {"w": ["b", "new"], "n": {"k": "v"}}],
    ]
    assert_allclose(*model.marginals(forms))
    assert model.predict([]) == [] and model.predict([[]]) == [[]]


def test_a_very_long_sequence_does_not_underflow():
    tokens = [[f"w{t % 3}"] for t in range(6000)]
    model = CRF().fit([tokens], [np.arange(6000) % 3])
    assert model.predict([tokens]) == [[0, 1, 2] * 2000]


@pytest.mark.parametrize(
    ("sequences", "labels", "error", "words"),
    [
        ([[["a"], ["b"]]], [["A"]], ValueError, "2 tokens"),
        ([[["a"]]], [], ValueError, "1 sequences"),
        ([], [], ValueError, "two or more"),
        ([["the", "dog"]], [["A", "B"]], TypeError, r"sequences\[0\]\[0\]"),
        ([[[1.0], [2.0]]], [["A", "B"]], TypeError, "strings"),
        ([[{"x": np.nan}, {}]], [["A", "B"]], ValueError, "'x'"),
        ([[{"x": 1e160}, {}]], [["A", "B"]], ValueError, "'x'"),
        ([[["a"], ["b"]]], [["A", None]], TypeError, "None"),
    ],
)
def test_bad_input(sequences, labels, error, words):
    with pytest.raises(error, match=words):
        CRF().fit(sequences, labels)


@pytest.mark.parametrize(
    "prior", [1.0, StudentT(3, 1), Normal(scale=np.inf), Normal(0, "evidence")]
)
def test_unsuitable_priors_are_refused(prior):
    with pytest.raises((TypeError, ValueError), match="prior"):
        CRF(prior)
