"""Decide where a likelihood's rows live, and put them there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

PIECE_BYTES = 2**26  # host data moves several times as fast in pieces of this size as at once
_WORTH_MOVING = 2 * 10**6  # cells, below which a GPU's compiling and latency outweigh its speed


@dataclass(frozen=True)
class Placement:
    """Devices of this process, over which rows are sharded."""

    devices: tuple[Any, ...]

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("rows",))

    def put(self, array: Any, by_row: bool) -> Any:
        """Return `array` on the devices: split by row, or whole on each."""
        if array is None:
            return None
        where = self.devices[0]
        if len(self.devices) > 1:
            where = NamedSharding(self._mesh, PartitionSpec(*["rows"] * by_row))
        with jax.enable_x64(True):
            return jax.device_put(
                array if isinstance(array, jax.Array) else np.asarray(array).view(), where
            )

    def rounded(self, n_rows: int) -> int:
        """Return the next number of rows that divides evenly among the devices."""
        return -(-n_rows // len(self.devices)) * len(self.devices)

    def holds(self, n_bytes: int) -> bool:
        """Whether this much data can stay on the devices, and leave room to compute."""
        memory = self.devices[0].memory_stats() or {}
        free = memory.get("bytes_limit", np.inf) - memory.get("bytes_in_use", 0)
        return bool(n_bytes / len(self.devices) < 0.6 * free)

    @property
    def first(self) -> Placement:
        return Placement(self.devices[:1])

    def __str__(self) -> str:
        kind = str(self.devices[0].device_kind)
        return kind if len(self.devices) == 1 else f"{len(self.devices)} × {kind}"


def requested(device: Any) -> Placement | None:
    """Return the placement that a ``device`` argument names. The host's own path is None."""
    if device is None or (isinstance(device, str) and device == "cpu"):
        return None
    if isinstance(device, str) and device == "gpu":
        try:
            return Placement(tuple(jax.local_devices(backend="gpu")[:1]))
        except RuntimeError:
            raise ValueError(
                'device is "gpu", but JAX sees none. For an NVIDIA card, install mlmap with its '
                'cuda extra: pip install ".[cuda]" in its folder, or pip install "jax[cuda13]".'
            ) from None
    devices = list(device) if isinstance(device, list | tuple) else [device]
    if not devices or not all(isinstance(d, jax.Device) for d in devices):
        raise ValueError(
            f'device is {device!r}, expected "cpu", "gpu", a JAX device or a list of them.'
        )
    local = tuple(dict.fromkeys(d for d in devices if d.process_index == jax.process_index()))
    if not local:
        raise ValueError("device names none of this process's own devices.")
    return Placement(local)


def chosen(device: Any, arrays: Sequence[Any]) -> Placement | None:
    """Return where to compute: where asked, else where the data is, else on a GPU if it pays."""
    if device is not None:
        return requested(device)
    resident = [array for array in arrays if is_resident(array)]
    if resident:
        largest = max(resident, key=lambda array: array.size)
        return Placement(tuple(sorted(largest.devices(), key=lambda d: d.id)))
    cells = sum(math.prod(array.shape) for array in arrays if array is not None)
    return requested("gpu") if cells >= _WORTH_MOVING and jax.default_backend() == "gpu" else None


@cache
def host() -> Any:
    """Return the device for work that is not placed: the CPU, even where JAX prefers a GPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS has ruled it out
        return jax.local_devices()[0]


def is_resident(array: Any) -> bool:
    """Whether `array` is sharded, or on another device than the host's own."""
    if not isinstance(array, jax.Array) or isinstance(array, Tracer):
        return False
    return array.devices() != {host()} or host().platform != "cpu"


def rows_of(array: Any, rows: Any) -> Any:
    """Return ``array[rows]``, which for a JAX array keeps float64 only inside the scope."""
    if not isinstance(array, jax.Array):
        return array[rows]
    with jax.enable_x64(True):
        return array[rows]


def aligned(shape: tuple[int, ...], dtype: Any = float) -> Any:
    """Return an empty array that starts on a 64-byte boundary, which JAX reads in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def aligned_copy(array: Any) -> Any:
    """Return the values of `array` in one that is `aligned`."""
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy
