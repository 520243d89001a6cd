"""BFGS seeded with a Hessian that is nearly right, so that each pass gains a digit or more."""

import numpy as np

from mlmap.objective.base import Array, Objective, Point
from mlmap.solvers.local import EPS
from mlmap.solvers.progress import Progress


def quasi_newton(
    objective: Objective,
    point: Point,
    whitener: Array,
    enough: float,
    progress: Progress,
    max_steps: int,
    worth: float = np.inf,
) -> tuple[Point, Point | None]:
    """Minimise from `point`, in coordinates where the seed Hessian is the identity.

    Returns the last point evaluated and, if the search ended clearly, the minimum: one step
    further on, where the squared decrement is forecast to be below `enough`. A search is clear
    if the objective, along the last step, curved as the seed said. The last step is ruled by the
    direction that converges slowest, so one that runs away or that the seed misjudged shows here.
    It gives up once its pace promises more steps than a better seed is `worth`.
    """
    slopes = point.gradient @ whitener
    # The inverse Hessian is the identity plus leftᵀ right, which grow by two lines a step.
    left, right = np.zeros((2, 2 * max_steps, len(slopes)))
    earlier = previous = mismatch = np.inf
    for k in range(0, 2 * max_steps, 2):
        step = -slopes - right[:k] @ slopes @ left[:k]
        decrement = -float(slopes @ step)
        if decrement * min(1.0, 2 * decrement / previous) < enough and previous < np.inf:
            minimum = Point(point.x + whitener @ step, point.value - decrement / 2, 0 * point.x)
            return point, minimum if mismatch < 0.5 else None
        if decrement * min(decrement / earlier, 1.0) ** (worth / 2) > enough and worth < np.inf:
            break
        for _ in range(20):
            trial = objective.slope(point.x + whitener @ step)
            slack = 100 * EPS * abs(point.value)
            if trial.finite and trial.value <= point.value + 1e-4 * (slopes @ step) + slack:
                break
            step = step / 4
        else:
            break
        change = trial.gradient @ whitener - slopes
        mismatch = float(np.sqrt((change - step) @ (change - step) / (step @ step)))
        bend = change @ step
        if not bend > 0:
            return trial, None
        mapped = change + right[:k] @ change @ left[:k]
        left[k] = right[k + 1] = step
        left[k + 1] = right[k] = (bend + change @ mapped) / (2 * bend**2) * step - mapped / bend
        point, slopes, earlier, previous = trial, slopes + change, previous, decrement
        progress.step(point.value)
    return point, None
