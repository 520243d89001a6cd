"""Time mlmap beside its peers, at equal accuracy."""

import gc
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field

TOLERANCE = 1e-8  # a time counts only at a loss this close, relatively, to the best
TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-10)
HEADER = (
    "| job | first call | warm | fastest peer | its time | ratio | goal | gap in loss |\n"
    "|---|---|---|---|---|---|---|---|"
)


@dataclass
class Job:
    """One row. Each contestant returns an answer, and `loss` scores any answer, untimed.

    A peer is a function, or a list of them from its loosest settings to its tightest. It is timed
    at the loosest that is accurate enough. With no `loss`, there is no accuracy to match.
    """

    name: str
    ours: Callable
    peers: dict = field(default_factory=dict)
    loss: Callable | None = None
    goal: float | None = None


def ladder(peer, tolerances=TOLERANCES):
    """Return `peer(tol)` at each tolerance."""
    return [lambda tol=tol: peer(tol) for tol in tolerances]


def timed(function):
    gc.collect()
    start = time.perf_counter()
    answer = function()
    return time.perf_counter() - start, answer


def warm(function, earlier):
    """Return the best of a few more runs: fewer, the longer they take."""
    repeats = 1 if earlier > 3 else 3 if earlier > 0.3 else 7
    return min(timed(function)[0] for _ in range(repeats))


def seconds(value):
    return f"{value:.2f} s" if value >= 0.995 else f"{value * 1e3:.3g} ms"


def run(job):
    """Return the job's row of the table."""
    loss = job.loss or (lambda answer: 0.0)
    first, answer = timed(job.ours)
    ours, our_loss = warm(job.ours, first), loss(answer)
    results = {}
    with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
        for name, settings in job.peers.items():
            for setting in settings if isinstance(settings, list) else [settings]:
                elapsed, answer = timed(setting)
                value = loss(answer)
                if value <= our_loss + TOLERANCE * abs(our_loss):
                    close = elapsed < 3 * min((t for t, _ in results.values()), default=elapsed)
                    again = warm(setting, elapsed) if close or elapsed < 3 else elapsed
                    results[name] = (min(elapsed, again), value)
                    break
                if elapsed > 2 * min((t for t, _ in results.values()), default=30) + 2:
                    break  # already slower than another peer, and not yet accurate
    best = min([our_loss, *(value for _, value in results.values())])
    gap = (our_loss - best) / (abs(best) or 1.0)
    peer = min(results, key=results.get, default=None)
    cells = [job.name, seconds(first), seconds(ours)]
    if peer is None:
        cells += ["none as accurate" if job.peers else "-", "-", "-"]
    else:
        ratio = (
            f"{results[peer][0] / ours:.2g}x"
            if results[peer][0] < 10 * ours
            else f"{results[peer][0] / ours:.0f}x"
        )
        cells += [peer, seconds(results[peer][0]), ratio if gap <= TOLERANCE else "not accurate"]
    cells += [
        f"{job.goal:g}x" if job.goal else "-",
        f"{gap:.0e}" if job.loss and gap else "0" if job.loss else "-",
    ]
    return f"| {' | '.join(cells)} |"
