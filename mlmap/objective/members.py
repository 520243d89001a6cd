"""Many small problems of one shape, whose derivatives are taken in one call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlmap.objective import special
from mlmap.objective.base import Array
from mlmap.objective.compiling import compiled
from mlmap.objective.derivatives import Block, expanded, loss, row_scores
from mlmap.objective.devices import aligned_copy, rows_of
from mlmap.objective.graph import Graph
from mlmap.objective.limits import Limits
from mlmap.objective.probes import index_extremes
from mlmap.objective.varying import generalised
from mlmap.objective.workers import row_slices, thread_count

_LONG, _HEAVY = 10_000, 3e6  # of one member: rows, and rows times the square of its parameters
_CELLS = 2**20  # of the members that a thread advances at once
_FEW_ROWS = 2**14  # of all the members, which one thread is quicker at
_CHUNK_ROWS = 2**15  # of the members in one compiled call, so that they stay in cache

# From some members' places and their points, one a line, to a matrix for each: the Hessian of its
# negative log-posterior, with the gradient under it and the value in the last corner.
type Expander = Callable[[Array, Array], Array]


def is_small(n_rows: int, size: int) -> bool:
    """Whether a member of this shape gains by company on the host."""
    return n_rows <= _LONG and n_rows * size**2 <= _HEAVY


class Members(ABC):
    """Likelihoods that differ only in their data, each of which has a line of `weights`."""

    weights: Array
    start: Array  # NaN for a coordinate that a member lacks, which is then 0 in its model

    @property
    def n_seats(self) -> int:
        """How many a thread advances at once: enough to hide the cost of NumPy's many calls."""
        (count, rows), size = self.weights.shape, self.start.shape[1]
        share = -(-count // thread_count()) if count * rows > _FEW_ROWS else count
        return int(np.clip(_CELLS // (rows * (size + 3) + 4 * size**2), 1, share))

    @abstractmethod
    def own(self, places: Array) -> list[Array]:
        """Return the arrays that these members do not share, with a first axis of members."""

    def seating(self) -> Callable[[Array], list[Array]]:
        """Return the same as `own`, in `n_seats` seats. A member that stays is not copied again."""
        seated, seats = np.full(self.n_seats, -1), []

        def seat(places: Array) -> list[Array]:
            new = np.flatnonzero(seated[: len(places)] != places)
            if not seats:
                seats.extend(map(aligned_copy, self.own(np.resize(places, len(seated)))))
            elif len(new):
                for array, newcomers in zip(seats, self.own(places[new])):
                    array[new] = newcomers
            seated[new] = places[new]
            return seats

        return seat

    @abstractmethod
    def expander(self, priors: Sequence[Any], limits: Limits | None) -> Expander:
        """Return what differentiates up to `n_seats` members on the host, for one thread's use."""

    @abstractmethod
    def score_products(self, places: Array, x: Array, bases: Array) -> tuple[Array, Array]:
        """Return the weighted products of each one's scores along its basis, and its likelihood."""

    @abstractmethod
    def log_priors(self, priors: Sequence[Any], x: Array) -> Array:
        """Return the log-prior of each line of `x`."""

    def indices_are_valid(self) -> Any:
        """Return which members look nothing up out of range."""
        return True


class TracedMembers(Members):
    """Members of any `graph`. Arrays of `block` that are `stacked` have a first axis of members."""

    def __init__(self, graph: Graph, block: Block, stacked: Sequence[bool], start: Array) -> None:
        self.graph, self.block = _general(graph, block)
        self.stacked, self.start = tuple(stacked), start
        self.weights = block.weights
        self._axes: Any = Block(None, [0 if own else None for own in stacked], 0)

    @property
    def n_seats(self) -> int:
        return -(-super().n_seats // self._per_call) * self._per_call

    @property
    def _per_call(self) -> int:
        most = min(_CHUNK_ROWS // self.weights.shape[1], 2 * len(self.start) - 1)
        return 2 ** int(np.log2(np.clip(most, 1, 256)))

    def block_of(self, chosen: Any, put: Callable[[Any, bool], Any]) -> Block:
        """Return the block of some members. `put` gets each array, and whether it is stacked."""
        pairs = zip(self.block.arrays, self.stacked)
        arrays = [
            a if a is None else put(rows_of(a, chosen if own else ...), own) for a, own in pairs
        ]
        return Block(self.block.constants, arrays, put(self.weights[chosen], True))

    def compiled(self, priors: Sequence[Any], limits: Limits | None) -> Callable[..., Any]:
        """Return the same as an `Expander`, but of the points and their block, on any device."""
        graphs, others = _traced(priors)
        graphs = [self.graph, *graphs]

        def one(x: Any, block: Block, others: Any) -> Any:
            pairs = zip(graphs, [block._replace(limits=limits), *others])
            return sum(expanded(graph, x, its, special.BATCH_RULES) for graph, its in pairs)

        key = (*(graph.key for graph in graphs), self.stacked, limits, expanded)
        run = compiled(key, jax.vmap(one, (0, self._axes, None)))
        return lambda x, block: run(x, block, others)

    def own(self, places: Array) -> list[Array]:
        arrays = [*compress(self.block.arrays, self.stacked), self.weights]
        return [rows_of(array, places) for array in arrays if array is not None]

    def expander(self, priors: Sequence[Any], limits: Limits | None) -> Expander:
        run, seat = self.compiled(priors, limits), self.seating()
        return lambda places, x: self._in_calls(run, seat(places), x)[0]

    def score_products(self, places: Array, x: Array, bases: Array) -> tuple[Array, Array]:
        graph = self.graph

        def one(x: Any, basis: Any, block: Block) -> Any:
            scores = jnp.where(block.weights > 0, row_scores(graph, x, block, basis.T), 0.0)
            return scores * block.weights @ scores.T, -loss(graph, x, block)

        run = compiled((graph.key, self.stacked, row_scores), jax.vmap(one, (0, 0, self._axes)))
        products, values = self._in_calls(run, self.seating()(places), x, bases)
        return products, values

    def _in_calls(self, run: Callable[..., Any], seats: list[Array], *given: Array) -> list[Array]:
        """Return the arrays of ``run(*given, block)``, whose calls must all have one shape."""
        count, found = len(given[0]), []
        for part in row_slices(count + -count % self._per_call, self._per_call):
            *own, weights = (array[part] for array in seats)
            pairs = zip(self.block.arrays, self.stacked)
            arrays = [own.pop(0) if stacked and a is not None else a for a, stacked in pairs]
            lines = [array.take(np.r_[part], 0, mode="clip") for array in given]
            results = run(*lines, Block(self.block.constants, arrays, weights))
            found.append(list(map(np.asarray, jax.tree.leaves(results))))
        return [np.concatenate(parts)[:count] for parts in zip(*found)]

    def log_priors(self, priors: Sequence[Any], x: Array) -> Array:
        graphs, blocks = _traced(priors)

        def one(x: Any, blocks: Any) -> Any:
            return -sum(loss(graph, x, block) for graph, block in zip(graphs, blocks))

        run = compiled((*(graph.key for graph in graphs), loss), jax.vmap(one, (0, None)))
        padded = np.resize(x, (1 << (len(x) - 1).bit_length(), x.shape[1]))
        return np.asarray(run(padded, blocks))[: len(x)]

    def indices_are_valid(self) -> Any:
        graph = self.graph
        if not graph.uses("gather"):
            return True
        function = jax.vmap(partial(index_extremes, graph), (0, self._axes))
        run = compiled((graph.key, self.stacked, index_extremes), function)
        found = np.asarray(run(self.start, self.block))
        return ((found[..., 0] >= 0) & (found[..., 1] < found[..., 2])).all(1)


def _general(graph: Graph, block: Block) -> tuple[Graph, Block]:
    graph, numbers = generalised(graph)
    return graph, block.capturing(numbers)


def _traced(priors: Sequence[Any]) -> tuple[list[Graph], list[Block]]:
    pairs = [_general(*prior.as_function().whole()) for prior in priors]
    return [graph for graph, _ in pairs], [block for _, block in pairs]
