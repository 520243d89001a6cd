"""The processes of ``jax.distributed`` that fit one model together.

Every process runs the same solver on the same sums, so they stay in step. Each exchange starts
with a status, so that a failure in one is an error in all, not a hang.
"""

import zlib
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from mlmap.objective.base import Array


class Team:
    """All processes, or with `size` 1 just this one."""

    def __init__(self, size: int = 1) -> None:
        self.size, self._broken = size, False

    @classmethod
    def of(cls, device: Any) -> Team:
        """Return the team for a ``device`` argument. Naming only local devices fits alone."""
        devices = device if isinstance(device, list | tuple) else [device]
        alone = all(
            isinstance(d, jax.Device) and d.process_index == jax.process_index() for d in devices
        )
        return cls(1 if alone or not jax.distributed.is_initialized() else jax.process_count())

    def gather(self, payload: bytes, topic: bytes = b"", failed: bool = False) -> list[bytes]:
        """Return every process's payload. All must give the same `topic`."""
        if self.size == 1:
            return [payload]
        self._broken = True  # until the exchange is over
        headers = _all_gather(np.array([failed, zlib.crc32(topic), len(payload)], np.uint32))
        buffer = np.zeros(max(256, 1 << int(headers[:, 2].max()).bit_length()), np.uint8)
        buffer[: len(payload)] = np.frombuffer(payload, np.uint8)
        payloads = [
            row[:length].tobytes() for row, length in zip(_all_gather(buffer), headers[:, 2])
        ]
        if headers[:, 0].any() and not failed:
            k = int(headers[:, 0].argmax())
            raise RuntimeError(f"The fit failed in process {k}, with {payloads[k].decode()}")
        if len(set(headers[:, 1])) > 1 and not failed:
            raise RuntimeError(
                "The processes are out of step. Each must make the same calls, with the same model."
            )
        self._broken = False
        return payloads

    def sum(self, array: Any, topic: Array | None = None) -> Array:
        """Return the sum of `array` over the processes, the same to the last bit in each."""
        array = np.asarray(array, float)
        if self.size == 1:
            return array
        label = repr(array.shape).encode() + (b"" if topic is None else topic.tobytes())
        parts = [np.frombuffer(part) for part in self.gather(array.tobytes(), label)]
        return np.sum(parts, 0).reshape(array.shape)

    @contextmanager
    def together(self) -> Generator[None]:
        """Run work that has exchanges in it, and tell the others if it fails here."""
        try:
            yield
        except BaseException as error:
            if not self._broken:
                self.gather(f"{type(error).__name__}: {error}".encode(), failed=True)
            raise
        self.gather(b"", b"done")


def _all_gather(array: Array) -> Array:
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array))
