"""A traced function as a flat list of operations.

A user's function is traced again at every fit, because its closure may have changed. Arrays that
it captured are lifted out and passed as arguments, so the graph's `key` says exactly when
compiled code can be reused.
"""

import gc
import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from mlmap.objective.substitutes import JAX_FOLDER, body_of

_LIBRARIES = (JAX_FOLDER, str(Path(__file__).parent))
# JAX traces a custom derivative rule at its first use, and fails if two threads are the first.
differentiating = threading.RLock()
FACTORINGS = ("cholesky", "eigh", "lu", "triangular_solve")
_TURN = 32  # steps of arithmetic that an operation costs in a loop, however small it is
_truly_single: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Op(NamedTuple):
    """One primitive applied to numbered values."""

    primitive: Any
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return str(self.primitive.name)

    def bind(self, *args: Any) -> Any:
        return self.primitive.bind(*args, **self.primitive.get_bind_params(self.params))

    def bodies(self) -> Iterator[Any]:
        """Yield the jaxprs nested in this operation, such as the body of a loop."""
        for value in self.params.values():
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, core.Jaxpr):
                    yield item


type Rules = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Graph:
    """Operations over values that are numbered by their place in `avals`."""

    ops: list[Op] = field(default_factory=list)
    avals: list[Any] = field(default_factory=list)
    literals: dict[int, Any] = field(default_factory=dict)
    captured: list[int] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    n_free: int = 1  # how many arguments, from the first, it will be differentiated in

    def __call__(
        self, constants: Sequence[Any], arguments: Sequence[Any], rules: Rules | None = None
    ) -> list[Any]:
        """Evaluate the graph. A rule, called as ``rule(op, *inputs)``, replaces a primitive."""
        values = self.literals | dict(zip(self.captured + self.arguments, [*constants, *arguments]))
        for op in self.ops:
            result = (rules or {}).get(op.name, Op.bind)(op, *(values[i] for i in op.inputs))
            values.update(zip(op.outputs, result if op.primitive.multiple_results else [result]))
        return [values[i] for i in self.outputs]

    def shape(self, value: int) -> tuple[int, ...]:
        return tuple(getattr(self.avals[value], "shape", ()))

    def uses(self, name: str) -> bool:
        return any(op.name == name for op in self.ops)

    def moving(self) -> set[int]:
        """Return the values that depend on the free arguments."""
        return self.following(self.arguments[: self.n_free], unless="stop_gradient")

    def following(self, values: Iterable[int], unless: str = "") -> set[int]:
        """Return `values` and those that depend on them, `unless` only through that primitive."""
        found = set(values)
        for op in self.ops:
            if found.intersection(op.inputs) and op.name != unless:
                found.update(op.outputs)
        return found

    def first_twins(self) -> list[int]:
        """Return for each value the first that is computed in the same way from the same inputs."""
        first = list(range(len(self.avals)))
        seen: dict[Hashable, Any] = {}
        for i, value in self.literals.items():
            first[i] = seen.setdefault(frozen(np.asarray(value)), i)
        for op in self.ops:
            if not list(op.bodies()):
                key = (op.primitive, _frozen_params(op), *(first[i] for i in op.inputs))
                for i, twin in zip(op.outputs, seen.setdefault(key, op.outputs)):
                    first[i] = twin
        return first

    def pruned(self) -> Graph:
        """Return the graph without the operations and literals that its outputs do not need."""
        needed, kept = set(self.outputs), []
        for op in reversed(self.ops):
            if not op.outputs or needed.intersection(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        literals = {i: value for i, value in self.literals.items() if i in needed}
        return replace(self, ops=kept[::-1], literals=literals)

    @cached_property
    def makers(self) -> dict[int, Op]:
        """The operation that gives each computed value."""
        return {i: op for op in self.ops for i in op.outputs}

    @cached_property
    def used(self) -> set[int]:
        """The values that an operation reads, and the outputs."""
        return {i for op in self.ops for i in op.inputs}.union(self.outputs)

    @cached_property
    def read(self) -> list[bool]:
        """Whether each argument is used."""
        return [i in self.used for i in self.arguments]

    @cached_property
    def largest(self) -> int:
        """The number of cells in the largest value that the graph computes."""
        return max((math.prod(self.shape(i)) for op in self.ops for i in op.outputs), default=1)

    @cached_property
    def largest_moving(self) -> int:
        """The same among the values that have derivatives."""
        return max((math.prod(self.shape(i)) for i in self.moving()), default=1)

    @cached_property
    def extent(self) -> float:
        """The cells in the largest value that it reads or makes, or infinity if it has a loop."""
        if self.uses("scan") or self.uses("while"):
            return math.inf
        touched = {i for op in self.ops for i in op.inputs + op.outputs}
        inner = (flatten(body)[0].extent for op in self.ops for body in op.bodies())
        return max((*(math.prod(self.shape(i)) for i in touched), *inner), default=1)

    def work(self, op: Op) -> int:
        """Return about how many steps of arithmetic `op` takes."""
        cells = max((math.prod(self.shape(i)) for i in op.outputs), default=0)
        if op.name == "dot_general":
            summed = op.params["dimension_numbers"][0][0]
            return cells * math.prod(self.shape(op.inputs[0])[axis] for axis in summed)
        return cells * (self.shape(op.inputs[0])[-1] if op.name in FACTORINGS else 1)

    def effort(self, least: int = 1) -> int:
        """Return the `work` of all the operations, with loops unrolled, and `least` for each."""

        def of(op: Op) -> int:
            turns, least_inside = (op.params["length"], _TURN) if op.name == "scan" else (1, least)
            inner = sum(flatten(body)[0].effort(least_inside) for body in op.bodies())
            return max(turns * inner or self.work(op), least)

        return sum(map(of, self.ops))

    @cached_property
    def key(self) -> Hashable:
        """Equal for two graphs only if they compute the same values and derivatives."""
        return _Key((self.outline, self._numbers()))

    @cached_property
    def outline(self) -> Hashable:
        """The `key`, but for the values of the literals."""
        rules = self._gradient_key() if self.n_free and any(map(has_user_rule, self.ops)) else None
        return _Key((self._structure(), rules))

    def _numbers(self) -> Hashable:
        return tuple(value.tobytes() for value in self.literals.values())

    def _structure(self) -> Hashable:
        inputs = self.captured + [i for i, read in zip(self.arguments, self.read) if read]
        return (
            tuple((op.primitive, _frozen_params(op), op.inputs, op.outputs) for op in self.ops),
            tuple((i, value.dtype, value.shape) for i, value in self.literals.items()),
            tuple((i, self.avals[i]) for i in inputs),
            (len(self.arguments), *self.outputs),
        )

    def _gradient_key(self) -> Hashable:
        # A custom derivative rule is invisible until it is applied, so apply it and look.
        def scalar(x: Any, constants: Any, rest: Any) -> Any:
            return jnp.sum(self(constants, [*x, *rest])[0])

        avals = [self.avals[i] for i in self.arguments]
        x, rest = avals[: self.n_free], avals[self.n_free :]
        with differentiating, jax.enable_x64(True):
            jaxpr = jax.make_jaxpr(jax.grad(scalar))(
                x, [self.avals[i] for i in self.captured], rest
            )
        return frozen(jaxpr)


class _Key:
    """A large tuple whose hash is computed once."""

    def __init__(self, parts: Hashable) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.parts == other.parts


def flatten(jaxpr: Any) -> tuple[Graph, list[Any]]:
    """Return a jaxpr as a graph, with inner ``jit`` calls inlined, and the arrays it captured."""
    graph, constants = Graph(), []

    def new(aval: Any) -> int:
        graph.avals.append(aval)
        return len(graph.avals) - 1

    def inline(body: Any, inputs: Sequence[int]) -> list[int]:
        numbers = dict(zip(body.invars, inputs))
        for var, value in zip(body.constvars, body.consts):
            numbers[var] = new(var.aval)
            graph.captured.append(numbers[var])
            constants.append(value)

        def number(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return numbers[atom]
            place = new(atom.aval)
            graph.literals[place] = np.array(atom.val, graph.avals[place].dtype)[()]
            return place

        for eqn in body.eqns:
            given = tuple(map(number, eqn.invars))
            if (inner := body_of(eqn)) is not None:
                results = inline(inner, given)
            else:
                results = [new(var.aval) for var in eqn.outvars]
                graph.ops.append(Op(eqn.primitive, eqn.params, given, tuple(results)))
            numbers.update(zip(eqn.outvars, results))
        return [number(atom) for atom in body.outvars]

    graph.arguments.extend(new(var.aval) for var in jaxpr.invars)
    graph.outputs.extend(inline(jaxpr, graph.arguments))
    captured = constants.copy()
    constants.clear()  # `inline` is a cycle, and would keep JAX's float64 form of each array alive
    return graph.pruned(), captured


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[Graph, list[Any]]:
    """Trace `function` in float64 and return its graph and copies of the arrays it captured."""

    def attempt() -> tuple[Graph, list[Any]]:
        # The precision keeps a GPU from doing a user's float32 products in TF32.
        with jax.enable_x64(True), jax.default_matmul_precision("highest"):
            # A new lambda each time, or JAX would reuse an old trace.
            return flatten(jax.make_jaxpr(lambda *args: function(*args))(*arguments))

    graph, constants = attempt()
    if any(id(source) not in _truly_single for source in _single_precision(constants)):
        # JAX remembers the float32 form of any NumPy array that earlier compiled code captured.
        del graph, constants
        jax.clear_caches()
        gc.collect()
        graph, constants = attempt()
        _truly_single.update({id(source): source for source in _single_precision(constants)})
    return graph, [
        np.array(value, graph.avals[i].dtype) if isinstance(value, np.ndarray) else value
        for i, value in zip(graph.captured, constants)
    ]


def _single_precision(constants: Sequence[Any]) -> list[Any]:
    arrays = [c for c in constants if isinstance(c, np.ndarray) and c.dtype == np.float32]
    return [array if array.base is None else array.base for array in arrays]


def has_user_rule(op: Op) -> bool:
    """Whether `op` holds a derivative rule that is not JAX's or this package's."""
    bodies = list(op.bodies())
    if op.name.startswith("custom_") and bodies:
        source = bodies[0].debug_info.func_src_info
        if not any(library in source for library in _LIBRARIES):
            return True
    return any(has_user_rule(inner) for body in bodies for inner in flatten(body)[0].ops)


def _frozen_params(op: Op) -> Hashable:
    if op.name in ("custom_jvp_call", "custom_vjp_call"):  # the rules are new objects each time
        body = op.params["call_jaxpr"]
        return body.debug_info.func_src_info, frozen(body)
    return tuple((name, frozen(value)) for name, value in op.params.items())


def frozen(value: Any) -> Hashable:
    """Return a key that is equal only for equal jaxprs, arrays or sequences of them."""
    if isinstance(value, core.Jaxpr):
        graph, constants = flatten(value)
        return graph._structure(), graph._numbers(), frozen(constants)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return frozen(jax.random.key_data(value))
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, value.dtype, hashlib.blake2b(np.asarray(value).tobytes()).digest()
    if isinstance(value, tuple | list):
        return tuple(map(frozen, value))
    return value if isinstance(value, Hashable) else object()
