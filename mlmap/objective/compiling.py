"""The cache of compiled functions, which run in float64 on any thread."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import jax

from mlmap.objective.devices import host
from mlmap.objective.graph import differentiating

_CACHE_SIZE = 256
_OPTIONS: dict[str, Any] = {
    # The default schedule hands small steps between threads, which takes longer than the steps do.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # By default YNNPACK takes sums too, and over a short axis it needs up to ten times as long.
    "xla_cpu_experimental_ynn_fusion_type": ",".join(
        f"LIBRARY_FUSION_TYPE_INDIVIDUAL_{kind}" for kind in ("DOT", "CONVOLUTION")
    ),
}


class Recent:
    """What was made for the last few hundred keys, and whatever else is still in use."""

    def __init__(self) -> None:
        self._made: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._kept: OrderedDict[int, Any] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Return what was made under an equal key, or else ``make()``. None is not kept."""
        found = self._made.get(key)
        if found is None and (found := make()) is None:
            return None
        with self._lock:
            found = self._made.setdefault(key, found)
            self._kept[id(found)] = found
            self._kept.move_to_end(id(found))
            if len(self._kept) > _CACHE_SIZE:
                self._kept.popitem(last=False)
        return found


_compiled = Recent()


def compiled(key: Hashable, function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Return `function` as `jitted`, or what was compiled earlier under an equal key."""
    return _compiled.get((key, *settings.items()), lambda: jitted(function, **settings))


def jitted(
    function: Callable[..., Any], donated: tuple[int, ...] = (), optimised: bool = True
) -> Callable[..., Any]:
    """Return `function` compiled in float64, and safe to call from several threads at once.

    It may write its result over the arguments at the `donated` places. Code that is not `optimised`
    takes a third of the time to compile, and loses little on a few hundred numbers.
    """
    options = _OPTIONS if optimised else _OPTIONS | {"xla_backend_optimization_level": 0}

    def traced(*args: Any) -> Any:
        with differentiating:
            return function(*args)

    return in_float64(jax.jit(traced, donate_argnums=donated, compiler_options=options))


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to run in float64 on any thread, on the host unless its data is not."""

    def wrapped(*args: Any) -> Any:
        with jax.enable_x64(True), jax.default_device(host()):
            return function(*args)

    return wrapped
