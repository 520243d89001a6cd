"""Part-of-speech tagging with a linear-chain CRF, beside python-crfsuite at the same penalty."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pycrfsuite

from benchmarks.harness import seconds, timed
from mlmap.models import CRF
from mlmap.priors import ElasticNet

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "reference" / "tagging"


def features(words):
    around = ["<s>", *(word.lower() for word in words), "</s>"]
    return [
        [
            "bias",
            f"word={around[i + 1]}",
            f"last3={around[i + 1][-3:]}",
            f"last2={around[i + 1][-2:]}",
            f"shape={word.istitle():d}{word.isupper():d}{word.isdigit():d}",
            f"before={around[i]}",
            f"after={around[i + 2]}",
        ]
        for i, word in enumerate(words)
    ]


def read(name):
    blocks = (FOLDER / name).read_text(encoding="utf-8").strip().split("\n\n")
    pairs = [list(zip(*(line.split("\t") for line in block.split("\n")))) for block in blocks]
    return [features(words) for words, _ in pairs], [list(tags) for _, tags in pairs]


def trained(fit):
    """Return the time that `fit` takes, and the accuracy of the tagger that it returns."""
    train, (sequences, labels) = read("ewt_dev.tsv"), read("ewt_test.tsv")
    elapsed, predict = timed(lambda: fit(*train))
    return elapsed, np.mean(np.concatenate(predict(sequences)) == np.concatenate(labels))


def by_crfsuite(c1, c2):
    def fit(sequences, labels):
        trainer = pycrfsuite.Trainer(params={"c1": c1, "c2": c2}, verbose=False)
        for pair in zip(sequences, labels):
            trainer.append(*pair)
        trainer.train(path)
        tagger = pycrfsuite.Tagger()
        tagger.open(path)
        return lambda sequences: [tagger.tag(sequence) for sequence in sequences]

    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model"))
        return trained(fit)


def by_mlmap(c1, c2, all_pairs):
    model = CRF(ElasticNet(l1=c1, l2=2 * c2), all_pairs=all_pairs, progress=False)
    return trained(lambda *train: model.fit(*train).predict)


def report():
    if not FOLDER.is_dir():
        print("Skipped: the tagged text in ../shared/reference/tagging is absent.")
        return
    print("| penalty | weights | mlmap | accuracy | crfsuite | its accuracy | ratio | goal |")
    print("|---|---|---|---|---|---|---|---|")
    for c1, c2 in [(0.0, 1.0), (0.0, 0.1), (0.1, 0.1), (1.0, 0.0)]:
        runs = [(by_crfsuite, c1, c2), (by_mlmap, c1, c2, True), (by_mlmap, c1, c2, False)]
        # A new process for each fit, so that each pays for its own compiling.
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            rounds = [[pool.submit(*run).result() for run in runs] for _ in range(3)]
        (theirs, reached), *results = map(min, zip(*rounds))
        for weights, (ours, accuracy) in zip(("all", "seen"), results):
            print(
                f"| c1={c1:g}, c2={c2:g} | {weights} pairs | {seconds(ours)} | {accuracy:.2%} "
                f"| {seconds(theirs)} | {reached:.2%} | {theirs / ours:.2g}x | 2x |",
                flush=True,
            )
