"""Let graphs that differ only in the numbers written into them share their compiled code.

A number in a closure, such as a penalty in a loop, is traced as a literal. Literals compile to
quicker code, so one becomes an argument only once it has been seen to change.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from mlmap.objective.compiling import Recent
from mlmap.objective.graph import Graph

_firsts = Recent()


def generalised(graph: Graph) -> tuple[Graph, list[Any]]:
    """Return `graph`, capturing last each number in which it differs from the first of its kind.

    Those numbers are returned too. Infinities and NaN stay in, as they may decide its form.
    """
    first = _firsts.get(graph.outline, lambda: graph)
    changed = {
        i: value
        for i, value in graph.literals.items()
        if not value.shape and np.isfinite(value) and value != first.literals[i]
    }
    if not changed:
        return graph, []
    kept = {i: value for i, value in graph.literals.items() if i not in changed}
    return replace(graph, literals=kept, captured=[*graph.captured, *changed]), [*changed.values()]
