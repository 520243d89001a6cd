"""Part-of-speech tagging with a linear-chain CRF, beside python-crfsuite at the same penalty."""

import tempfile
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


def by_crfsuite(sequences, labels, c1, c2, path):
    trainer = pycrfsuite.Trainer(params={"c1": c1, "c2": c2}, verbose=False)
    for pair in zip(sequences, labels):
        trainer.append(*pair)
    trainer.train(path)
    tagger = pycrfsuite.Tagger()
    tagger.open(path)
    return tagger


def report():
    if not FOLDER.is_dir():
        print("Skipped: the tagged text in ../shared/reference/tagging is absent.")
        return
    train, (sequences, labels) = read("ewt_dev.tsv"), read("ewt_test.tsv")

    def accuracy(predicted):
        return f"{np.mean(np.concatenate(predicted) == np.concatenate(labels)):.2%}"

    print("| penalty | weights | mlmap | accuracy | crfsuite | its accuracy | ratio | goal |")
    print("|---|---|---|---|---|---|---|---|")
    for c1, c2 in [(0.0, 0.1), (0.0, 1.0), (0.1, 0.1), (1.0, 0.0)]:  # the first pays for compiling
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "model"))
            theirs, tagger = timed(lambda c=(c1, c2), path=path: by_crfsuite(*train, *c, path))
            reached = accuracy([tagger.tag(sequence) for sequence in sequences])
        for all_pairs in (True, False):
            model = CRF(ElasticNet(l1=c1, l2=2 * c2), all_pairs=all_pairs, progress=False)
            ours = timed(lambda model=model: model.fit(*train))[0]
            print(
                f"| c1={c1:g}, c2={c2:g} | {'all' if all_pairs else 'seen'} pairs "
                f"| {seconds(ours)} | {accuracy(model.predict(sequences))} "
                f"| {seconds(theirs)} | {reached} | {theirs / ours:.2g}x | 2x |",
                flush=True,
            )
