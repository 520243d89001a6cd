"""How time and peak memory grow with the rows, in memory and streamed. Each run is a process."""

import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import mlmap
from benchmarks.data import columns, events


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def row(job, elapsed, note):
    return f"| {job} | {elapsed:.2f} s | {peak() / 1e6:,.0f} MB | {note} |"


def in_memory(n):
    X, signal = columns(n, 100)
    y, before = events(signal - 1), peak()
    mlmap.regress(X, y, "bernoulli", progress=False)
    start = time.perf_counter()
    fit = mlmap.regress(X, y, "bernoulli", progress=False)
    elapsed = time.perf_counter() - start
    fitted = peak()
    fit.stderr()
    note = (
        f"{fitted / X.nbytes:.2f} times the data after the fit, {peak() / X.nbytes:.2f} after its "
        f"errors; the two add {(peak() - before) / 1e6:,.0f} MB"
    )
    return row(f"logistic, {n:,} × 100", elapsed, note)


def streamed(n):
    def chunks():
        for seed in range(n // 250_000):
            X = np.random.default_rng([1, seed]).random((250_000, 10))
            yield X, events(X @ np.linspace(-1, 1, 10), seed)

    start = time.perf_counter()
    fit = mlmap.regress(mlmap.stream(chunks), family="bernoulli", progress=False)
    passes = re.search(r"read (\d+) times", fit.summary())[1]
    elapsed = time.perf_counter() - start
    return row(f"streamed logistic, {n:,} × 10", elapsed, f"{passes} passes, errors included")


def report():
    print("| job | time | peak memory | |\n|---|---|---|---|")
    for job, n in (
        (in_memory, 10**5),
        (in_memory, 10**6),
        (streamed, 5 * 10**6),
        (streamed, 5 * 10**7),
    ):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(job, n).result(), flush=True)
