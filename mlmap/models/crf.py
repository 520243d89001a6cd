"""The linear-chain conditional random field."""

from typing import Any, Self

import jax
import numpy as np
from scipy import sparse

from mlmap.errors import listing
from mlmap.models import chains, penalty, tokens
from mlmap.models.base import Model, learnt
from mlmap.models.scaling import Counts
from mlmap.objective.base import Array, Held, Objective, Sum
from mlmap.objective.pieces import Sparse
from mlmap.objective.polynomials import Line
from mlmap.objective.products import ProductObjective, Share
from mlmap.objective.staging import evaluate
from mlmap.objective.workers import thread_count
from mlmap.priors import Prior
from mlmap.solvers.limited_memory import limited_memory
from mlmap.solvers.progress import Progress

_SHARE = 4096  # tokens that make a thread worth having


def _log_probs(scores: Any, transitions: Any, linked: Any, labels: Any) -> Any:
    """Return a term for each cell. A chain's terms add up to the log-probability of its labels."""
    path = chains.path_scores(scores, transitions, linked, labels)
    return path - chains.log_normalisers(scores, transitions, linked)


def _minus_log_partition(products: Any, transitions: Any, columns: Any) -> Any:
    linked, filled = columns
    k = products.shape[1]
    scores = products.reshape(*linked.shape, k)
    return -(filled * chains.log_normalisers(scores, transitions.reshape(k, k), linked)).sum()


class CRF(Model):
    r"""A linear-chain conditional random field, which labels each token of a sequence.

    :math:`p(y \mid x) \propto \exp \sum_t (x_t \cdot W_{y_t} + A_{y_{t-1}, y_t})`, where
    :math:`x_t` holds the features of token t. There is no intercept unless each token is given
    a constant feature.

    Parameters
    ----------
    prior : Normal, Laplace or ElasticNet, default ``Normal(scale=1.0)``
        On every weight. python-crfsuite's ``c1`` and ``c2`` are ``ElasticNet(l1=c1, l2=2 * c2)``.
    all_pairs : bool, default True
        Whether each feature has a weight for every label. If not, only pairs of a feature and a
        label, or of two labels, that occur in training have one, as in python-crfsuite.
    tolerance : float, optional
        Training stops when three steps in a row each promise fewer nats a token than this. By
        default it grows with the work, from 1e-14 for a few sentences to 2e-6 for a corpus.
    seed : int, default 0
        Has no effect: the objective is convex, and the fit draws nothing at random.
    progress : bool, optional
        Whether to show a bar. By default one appears after two seconds.

    Examples
    --------
    >>> from mlmap.models import CRF
    >>> sequences = [[["the"], ["dog"], ["runs"]], [["the"], ["runs"]], [["dog"], ["runs"]]]
    >>> labels = [["DET", "NOUN", "VERB"], ["DET", "NOUN"], ["NOUN", "VERB"]]
    >>> CRF().fit(sequences, labels).predict([[["the"], ["unseen"], ["runs"]]])
    [['DET', 'NOUN', 'VERB']]
    """

    _settings = ("all_pairs", "tolerance")

    def __init__(
        self,
        prior: Prior | None = None,
        *,
        all_pairs: bool = True,
        tolerance: float | None = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> None:
        super().__init__(seed, progress)
        self.prior, self.all_pairs = penalty.checked(prior), bool(all_pairs)
        if tolerance is not None and not (isinstance(tolerance, float) and 0 < tolerance < 1):
            raise ValueError(f"tolerance is {tolerance!r}, expected a number between 0 and 1.")
        self.tolerance = tolerance

    labels = learnt("labels", "The labels, sorted, in the order of the columns of every result.")
    params = learnt("params", "``weights`` by feature and label; ``transitions`` from and to.")

    @property
    def features(self) -> list[str]:
        """The feature that each row of ``params["weights"]`` belongs to."""
        return list(self._fitted()["features"])

    def fit(self, sequences: Any, labels: Any) -> Self:
        """Fit to labelled sequences, and return the model.

        Parameters
        ----------
        sequences : list of lists of tokens
            A token is a list of feature strings, or a dict. In a dict a number is the feature's
            value, and ``{"word": "dog"}`` is the feature ``"word:dog"``.
        labels : list of lists
            One label, a string or an integer, for each token.
        """
        matrix, lengths, features = tokens.read(sequences)
        given = _flat_labels(labels, lengths)
        names = sorted(set(given), key=lambda label: (isinstance(label, str), label))
        if len(names) < 2:
            raise ValueError(
                f"labels holds only {names}, but a CRF needs two or more to tell apart."
            )
        codes, k = _coded(given, names), len(names)
        counts, precision = Counts(matrix, lengths, codes, k), penalty.precision(self.prior)
        partition = ProductObjective(_minus_log_partition, _shares(matrix, lengths), k, k * k)
        # The score of the given labels is linear in the weights, and needs no pass over tokens.
        likelihood = Sum(partition, Line(-counts.totals.ravel(), 0.0))
        x, prior, centre = np.zeros(likelihood.size), self.prior, 0.0
        if self.all_pairs:  # a shift of every weight changes no probability, and would cost digits
            prior, centre = penalty.centred(prior)
        objective: Objective = likelihood
        free: Any = slice(None)
        if not self.all_pairs:
            free = np.flatnonzero(counts.pairs)
            objective = Held(likelihood, x, free)
        smooth, lasso = penalty.terms(prior, objective.size)
        coupled = self.all_pairs and lasso is None
        metric = counts.decorrelated(precision) if coupled else counts.diagonal(precision, free)
        by_size = np.clip(5e-16 * len(codes) * likelihood.size, 1e-14, 2e-6)
        enough = 2 * len(codes) * (self.tolerance or by_size)
        with Progress(self.progress) as bar:
            stop = limited_memory(Sum(objective, smooth), x[free], metric, enough, bar, lasso=lasso)
        x[free] = stop.x
        weights, transitions = partition.split(x + centre)
        found = {
            "params": {"weights": weights, "transitions": transitions.reshape(k, k)},
            "features": features,
            "labels": names,
            "log_likelihood": -likelihood.slope(x).value,
        }
        if not stop.stationary:
            message = (
                "Not converged: the weights were still moving. Centre and scale any numeric "
                "features, or use a prior with a smaller scale."
            )
            raise self._failure("not_converged", message, **found)
        self._found = found | {"status": "converged", "message": "Converged."}
        return self

    def _scored(self, sequences: Any) -> tuple[Array, chains.Lanes, tuple[Array, Array, Array]]:
        """Return the lengths, the lanes, and the first arguments of each function of chains."""
        found = self._fitted()
        matrix, lengths, _ = tokens.read(sequences, found["features"])
        lanes, params = chains.Lanes.of(lengths), found["params"]
        scores = lanes.spread(matrix @ params["weights"])
        return lengths, lanes, (scores, params["transitions"], lanes.linked)

    def predict(self, sequences: Any) -> list[list[Any]]:
        """Return each sequence's likeliest labelling (Viterbi). Unseen features are ignored."""
        lengths, lanes, chain = self._scored(sequences)
        labels = np.array(self.labels, object)[lanes.gathered(chains.viterbi(*chain))]
        return [part.tolist() for part in _split(labels, lengths)]

    def marginals(self, sequences: Any) -> list[Array]:
        """Return for each sequence the probability of each of `labels`, with a row a token."""
        lengths, lanes, chain = self._scored(sequences)
        # The slope of a log partition function in a score is the probability of that label.
        cells = evaluate(jax.grad(lambda *chain: chains.log_normalisers(*chain).sum()), *chain)
        return _split(np.clip(lanes.gathered(cells), 0.0, 1.0), lengths)

    def log_prob(self, sequences: Any, labels: Any) -> Array:
        """Return the log-probability of each sequence's labels."""
        lengths, lanes, chain = self._scored(sequences)
        codes = lanes.spread(_coded(_flat_labels(labels, lengths), self.labels))
        terms = lanes.gathered(evaluate(_log_probs, *chain, codes))
        return np.array([part.sum() for part in _split(terms, lengths)])

    def _state(self) -> dict[str, Any]:
        state = super()._state()
        found = state["found"] | {"features": self.features}
        return state | {"found": found, "prior": penalty.as_data(self.prior)}

    @classmethod
    def _restored(cls, state: dict[str, Any], **_: Any) -> Self:
        features = {name: column for column, name in enumerate(state["found"]["features"])}
        model = super()._restored(state | {"found": state["found"] | {"features": features}})
        model.prior = penalty.from_data(state["prior"])
        return model


def _split(values: Array, lengths: Array) -> list[Array]:
    return np.split(values, lengths.cumsum())[:-1]


def _flat_labels(labels: Any, lengths: Array) -> list[Any]:
    labels, flat = tokens.listed(labels, "labels", "a list of lists of labels"), []
    if len(labels) != len(lengths):
        raise ValueError(f"There are {len(lengths)} sequences but {len(labels)} lists of labels.")
    for i, (part, length) in enumerate(zip(labels, lengths)):
        part = tokens.listed(part, f"labels[{i}]", "a list with one label a token")
        if len(part) != length:
            raise ValueError(
                f"sequences[{i}] has {length} tokens, but labels[{i}] has {len(part)}."
            )
        part = [label.item() if isinstance(label, np.generic) else label for label in part]
        if wrong := [label for label in part if not isinstance(label, str | int)]:
            raise TypeError(f"labels[{i}] holds {wrong[0]!r}, expected strings or integers.")
        flat += part
    return flat


def _coded(labels: list[Any], names: list[Any]) -> Array:
    codes = {name: code for code, name in enumerate(names)}
    if unseen := set(labels) - set(codes):
        raise ValueError(f"The labels {listing(map(repr, unseen))} were not seen in training.")
    return np.array([codes[label] for label in labels], int)


def _shares(matrix: Any, lengths: Array) -> list[Share]:
    """Deal the sequences out to threads, with the design's rows in the order of their cells."""
    count = int(np.clip(lengths.sum() // max(_SHARE, lengths.max()), 1, thread_count()))
    padded = sparse.vstack([matrix, sparse.csr_array((1, matrix.shape[1]))], "csr")
    shares = []
    for part in zip(*(np.hsplit(array, count) for array in chains.Lanes.of(lengths, count))):
        lanes = chains.Lanes(*map(np.ascontiguousarray, part))
        columns = (lanes.linked, lanes.tokens >= 0)
        shares.append(Share(Sparse(padded[lanes.tokens.ravel()]), columns))
    return shares
