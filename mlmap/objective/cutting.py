"""Cut a graph where its parameters meet its rows: at the sums of its linear terms."""

import math
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mlmap.objective.base import Array
from mlmap.objective.entrywise import rearranged
from mlmap.objective.graph import Graph, Op, has_user_rule
from mlmap.objective.kernel import RowDensity
from mlmap.objective.kinks import kink_sites
from mlmap.objective.special import LONG_RULES
from mlmap.objective.terms import SIGNS, Finder, Term, sums_of

# The Hessian takes one cross-product for each pair of slots, so many pay only on wide terms.
_FEW_SLOTS, MAX_SLOTS, _WIDE = 8, 32, 4
_SHORT = 32  # entries of a table, which cost little whatever they depend on
_FEW_COLUMNS = 2  # up to which XLA is as quick with ``a * x + b * z`` as it is written


class Cut(NamedTuple):
    """A graph as `sums` of terms, and the `rest`, which takes those as its first arguments."""

    sums: list[list[Term]]
    shared: list[Array]  # for each of the next arguments, its places in the free vector
    columns: list[int]  # for each of the next, its place among the data's arrays
    derived: list[int]  # the last: costly functions of a row's data, which are needed only once
    rest: Graph
    kinks: list[int]  # for each that is in the rest, its place among the graph's

    @classmethod
    def of(cls, graph: Graph, by_row: list[bool]) -> Cut:
        x, *data = graph.arguments
        rows = [i for i, own in zip(data, by_row) if own]
        of_rows = graph.following(rows)
        given = of_rows - graph.following([x])
        matrices = [i for i in rows if len(graph.shape(i)) == 2]
        # Coefficients are differentiated apart, where no kink is rounded and no rule is watched.
        ruled = [op.outputs[0] for op in graph.ops if has_user_rule(op)]
        sites = kink_sites(graph)
        parameters = graph.moving() - graph.following([*data, *sites, *ruled])
        finder = Finder(graph, matrices, parameters, given)
        places, derived, others = {x: np.arange(graph.shape(x)[0])}, [], []
        for op in graph.ops:
            finder.see(op)
            if moved := rearranged(op, places, graph):
                places.update(zip(op.outputs, moved))
            elif _is_costly_column(op, given, graph):
                derived.append(op.outputs[0])
            else:
                others.append(op)
        added = {i for op in others if op.name in SIGNS for i in op.inputs}
        finder.add_intercepts(i for i in places if i in added)
        sums, rest = _without_sums(graph, others, finder.terms)
        shared, columns, derived = (
            [i for i in values if i in rest.used and i not in rest.literals]
            for values in (places, data, derived)
        )
        rest = replace(rest, arguments=[*(s[0].value for s in sums), *shared, *columns, *derived])
        kinks = [k for k, site in enumerate(sites) if site in rest.makers]
        positions = [data.index(i) for i in columns]
        return cls(sums, [places[i] for i in shared], positions, derived, rest, kinks)

    @property
    def terms(self) -> list[Term]:
        return [term for terms in self.sums for term in terms]

    @property
    def shared_places(self) -> Array:
        return np.unique(np.concatenate([np.zeros(0, int), *map(np.ravel, self.shared)]))

    @property
    def n_predictors(self) -> int:
        return sum(len(terms[0].order) for terms in self.sums)

    @property
    def is_narrow(self) -> bool:
        """Whether it has terms, and few enough slots for a `RowDensity`."""
        slots = self.n_predictors + len(self.shared_places)
        most = np.clip(sum(term.order.size for term in self.terms) // _WIDE, _FEW_SLOTS, MAX_SLOTS)
        return bool(self.sums and slots <= most and len(self.shared_places) < _FEW_SLOTS)

    def pays(self, size: int, by_row: list[bool]) -> bool:
        """Whether a graph of one row and `size` parameters is quicker to differentiate as cut."""
        rest, n_sums = self.rest, len(self.sums)
        # The Hessian is formed in the entries of each table, however few of them are free.
        if any(term.order.shape[1] > 2 * size + _SHORT for term in self.terms):
            return False
        # And each term has entries of its own, though many read one table, as a team's players do.
        if sum(term.order.size for term in self.terms) > 4 * size + _SHORT:
            return False
        # And a long function of shared values alone would be differentiated again for every row.
        moving = rest.following(rest.arguments[: n_sums + len(self.shared)])
        cells = rest.arguments[n_sums + len(self.shared) :]
        own = [i for i, k in zip(cells, self.columns) if by_row[k]]
        of_rows = rest.following([*rest.arguments[:n_sums], *own, *self.derived])

        def longest(values: set[int]) -> int:
            return max([_SHORT, *(math.prod(rest.shape(i)) for i in values)])

        return longest(moving - of_rows) <= longest(moving & of_rows)

    def density(self, constants: list[Any], whole: dict[int, Any]) -> RowDensity | None:
        """Return the `rest` of a graph of one row, unless it has no second derivative.

        `whole` holds the data that is not by row.
        """
        rest, order = self.rest, self.shared_places
        places = rest.arguments[len(self.sums) + len(self.shared) :]
        widths = {
            k: math.prod(rest.shape(i)) for k, i in zip(self.columns, places) if k not in whole
        }

        def row(predictors: Any, shared: Any, columns: Any) -> Any:
            lines, cells = iter(predictors), iter(columns)
            values = [
                *([next(lines) for _ in terms[0].order] for terms in self.sums),
                *([shared[k] for k in order.searchsorted(at.ravel())] for at in self.shared),
                *(
                    whole[k].copy() if k in whole else [*islice(cells, widths[k])]
                    for k in self.columns
                ),
                *cells,
            ]
            given = [
                jnp.asarray(value).astype(rest.avals[i].dtype).reshape(rest.shape(i))
                for value, i in zip(values, rest.arguments)
            ]
            return rest(constants, given, LONG_RULES)[0].reshape(())

        n_columns = sum(widths.values()) + len(self.derived)
        try:
            density = RowDensity(row, self.n_predictors, len(order), n_columns, trusted=False)
            density(2, [np.ones(1)] * (self.n_predictors + n_columns), np.ones(len(order)), 1)
        except NotImplementedError, TypeError:
            return None
        return density


def _without_sums(
    graph: Graph, ops: list[Op], terms: dict[int, Term]
) -> tuple[list[list[Term]], Graph]:
    """Return the sums that are worth a slot each, and what is left of `ops` without them.

    In it, the first term of each sum stands for the whole, and the others are zero.
    """
    if len(terms) > 1:  # a sum that is written twice needs only one slot
        first = graph.first_twins()
        linear = terms.keys() | {op.outputs[0] for op in graph.ops if op.name in SIGNS}
        ops = [
            op._replace(inputs=tuple(first[i] if i in linear else i for i in op.inputs))
            for op in ops
        ]
    while True:
        rest = replace(graph, ops=[op for op in ops if terms.keys().isdisjoint(op.outputs)])
        sums = sums_of(terms, rest := rest.pruned())
        if not (idle := {term.value for one in sums for term in _idle(one)}):
            break
        terms = {value: term for value, term in terms.items() if value not in idle}
    zeros = {
        term.value: np.broadcast_to(0.0, rest.shape(term.value)) for s in sums for term in s[1:]
    }
    return sums, replace(rest, literals=rest.literals | zeros)


def _idle(terms: list[Term]) -> list[Term]:
    """Return the terms of a sum that are better left as they are written."""
    main = [term for term in terms if not term.is_intercept]
    # Most likelihoods have a product or two with a column, which are no predictor.
    few = 1 if any(term.codes is not None for term in main) else _FEW_COLUMNS
    if len(main) <= few and all(term.factors for term in main):
        return terms
    return [term for term in terms if len(term.order) != len(main[0].order)]


def _is_costly_column(op: Op, given: set[int], graph: Graph) -> bool:
    """Whether `op` is as the log-factorial of a count, which may cost more than all the rest."""
    return op.name == "lgamma" and op.inputs[0] in given and len(graph.shape(op.inputs[0])) == 1
