"""Turn priors on some of a layout's values into terms of the objective."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from mlmap.errors import listing
from mlmap.inference.problem import Problem
from mlmap.inference.quantities import of_natural_values
from mlmap.objective.base import Array, Objective
from mlmap.objective.chain import Predictor
from mlmap.objective.design import Design
from mlmap.objective.kernel import RowDensity
from mlmap.objective.linear import LinearLikelihood
from mlmap.objective.parameters import Layout
from mlmap.objective.pieces import Codes
from mlmap.objective.polynomials import Parabolas
from mlmap.priors.densities import Jeffreys, Laplace, Prior
from mlmap.solvers.lasso import Lasso

# Each prior with the places, among the flat natural values, that it applies to.
Assignment = Sequence[tuple[Prior, Array]]


def assign(
    prior: Any,
    blanket: Array,
    groups: Mapping[str, Sequence[int]],
    names: Sequence[str],
    argument: str,
) -> Assignment:
    """Resolve one prior for the `blanket`, or a dict of them by group or by flat name.

    A prior given for a name overrides that of a group which holds it.
    """
    if isinstance(prior, Prior):
        return [(prior, blanket)]
    if not isinstance(prior, Mapping) or not all(
        isinstance(p, Prior | None) for p in prior.values()
    ):
        raise TypeError(
            f"{argument} is {prior!r}. Pass a prior such as mlmap.priors.Normal(scale=1.0), a dict "
            "of them by name, or mlmap.priors.Jeffreys() on its own."
        )
    places = {name: [i] for i, name in enumerate(names)} | dict(groups)
    unknown = [key for key in prior if key not in places]
    if unknown:
        raise ValueError(
            f"{argument} names {listing(map(repr, unknown))}, which the model does not have. "
            f"It has {listing(dict.fromkeys([*groups, *names]), 20)}."
        )
    owner = np.full(len(names), -1)
    keys = sorted(prior, key=lambda key: -len(places[key]))
    for k, key in enumerate(keys):
        owner[list(places[key])] = k
    return [(prior[key], np.flatnonzero(owner == k)) for k, key in enumerate(keys) if prior[key]]


def depends_on_rows(prior: Any, assignment: Assignment) -> bool:
    """Whether the prior is itself worked out from the data, and so differs between data sets."""
    return isinstance(prior, Jeffreys) or any(part.is_open for part, _ in assignment)


@cache
def _density(smooth: Callable[..., Any], n_settings: int) -> RowDensity:
    return RowDensity(lambda value, _, settings: smooth(value[0], *settings), 1, 0, n_settings)


def with_priors(problem: Problem, assignment: Assignment) -> Problem:
    """Return `problem` with these priors added.

    A prior on unconstrained values is a likelihood whose rows are those values, so it shares the
    compiled code that serves every size. Its L1 part goes to the proximal solver.
    """
    layout, terms = problem.layout, list(problem.priors)
    strength, centre, constant = np.zeros(layout.size), np.zeros(layout.size), 0.0
    alike: dict[Any, list[list[Array]]] = {}  # priors of one form make one term, however many
    for prior, entries in assignment:
        try:
            flat, l1, loc, *settings = (
                np.full(entries.shape, setting)
                for setting in (prior._flat(), *prior._sharp(), prior._vertex(), *prior._settings())
            )
        except ValueError:
            names = listing(layout.names[i] for i in entries)
            raise ValueError(
                f"{prior} needs one setting, or one for each of {len(entries)}: {names}."
            ) from None
        origin = layout.lines[1]
        wanted = ~flat & ~layout.held[entries]
        plain = wanted & np.isinf(layout.bounds[:, entries]).all(0) & np.isfinite(origin[entries])
        sharp = plain & (l1 > 0)
        coordinates = _coordinates(layout, entries[sharp])
        strength[coordinates], centre[coordinates] = l1[sharp], loc[sharp]
        if isinstance(prior, Laplace):  # its smooth part is only a constant
            constant += float(np.log(2 / l1[sharp]).sum())
        elif plain.any():
            alike.setdefault(prior._smooth, []).append([v[plain] for v in (entries, *settings)])
        if (wanted & ~plain).any():
            terms.append(_on_constrained(problem, prior, entries, wanted & ~plain))
    terms += [_on_plain(layout, smooth, parts) for smooth, parts in alike.items()]
    lasso = Lasso(strength, centre, constant) if strength.any() else None
    return replace(problem, priors=terms, lasso=lasso)


def _coordinates(layout: Layout, entries: Array) -> Array:
    """Return the places in the free vector of plain values, which under a prior are not mixed."""
    matrix = layout.lines[0]
    assert (matrix.indptr[entries + 1] - matrix.indptr[entries] == 1).all()
    return matrix.indices[matrix.indptr[entries]].astype(int)


def _on_plain(layout: Layout, smooth: Callable[..., Any], parts: list[list[Array]]) -> Objective:
    entries, vertices, *settings = map(np.concatenate, zip(*parts))
    places = _coordinates(layout, entries)
    predictor = Predictor(Design([Codes(places, layout.size)], len(places)))
    rows = LinearLikelihood(_density(smooth, len(settings)), [predictor], settings)
    return rows if np.isnan(vertices).any() else _ParabolicPrior(rows, places, vertices)


class _ParabolicPrior(Parabolas):
    """A prior whose `rows` are parabolas, and so are differentiated once, at their vertices."""

    def __init__(self, rows: LinearLikelihood, places: Array, vertices: Array) -> None:
        values, _, seconds = rows.density(2, [vertices, *rows.columns], np.zeros(0), len(places))
        bends, centre = np.zeros((2, rows.size))
        bends[places], centre[places] = -seconds, vertices
        super().__init__(bends, centre, -float(values.sum()))
        self.rows, self.as_function = rows, rows.as_function


def _on_constrained(problem: Problem, prior: Prior, entries: Array, chosen: Array) -> Any:
    def penalty(values: Any) -> Any:
        return -prior.log_prob(values[entries])[np.flatnonzero(chosen)].sum()

    return of_natural_values(problem.layout, penalty)
