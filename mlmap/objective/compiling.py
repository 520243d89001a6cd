"""The cache of compiled functions, which run in float64 on any thread."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax

from mlmap.objective.devices import host
from mlmap.objective.graph import differentiating
from mlmap.objective.stacks import can_deadlock, in_small_stacks

_CACHE_SIZE = 256
# JAX 0.10 still has XLA's older code generator, which compiles in about half the time.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
_compiled: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
_lock = threading.Lock()


def compiled(key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` compiled in float64, or what was compiled earlier under an equal key."""
    with _lock:
        if key not in _compiled:
            _compiled[key] = jitted(function)
            if len(_compiled) > _CACHE_SIZE:
                _compiled.popitem(last=False)
        _compiled.move_to_end(key)
        return _compiled[key]


def jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` compiled in float64, and safe to call from several threads at once."""
    inner = jax.jit(function, inline=True)

    def traced(*args: Any) -> Any:
        with differentiating:
            found = inner.trace(*args)
            if not can_deadlock(found.jaxpr):
                return inner(*args)
            outputs = in_small_stacks(found.jaxpr, *jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(found.out_info), outputs)

    return in_float64(jax.jit(traced, compiler_options=_OPTIONS))


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to run in float64 on any thread, on the host unless its data is not."""

    def wrapped(*args: Any) -> Any:
        with jax.enable_x64(True), jax.default_device(host()):
            return function(*args)

    return wrapped
