"""Count steps, and show a bar once the work has gone on long enough to want one."""

import threading
import time
from typing import Any

DELAY = 2.0  # seconds before a bar appears unasked


class Progress:
    """A context manager around one piece of work. `show` is True, False or None for "if long"."""

    def __init__(self, show: bool | None, label: str = "fitting", total: int | None = None) -> None:
        if show not in (None, True, False):
            raise TypeError(f"progress is {show!r}, expected True, False or None.")
        self.label, self.total, self.count = label, total, 0
        self.history: list[float] = []
        self._due = time.monotonic() + {None: DELAY, True: 0.0, False: float("inf")}[show]
        self._bar: Any = None
        self._lock = threading.Lock()  # searches may run side by side

    def step(self, value: float | None = None, count: int = 1) -> None:
        """Record `count` steps, after which the objective was `value`."""
        with self._lock:
            self._step(value, count)

    def _step(self, value: float | None, count: int) -> None:
        self.count += count
        if value is not None:
            self.history.append(value)
        if self._bar is None and time.monotonic() >= self._due:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=self.label, total=self.total, unit=" steps", leave=False)
        if self._bar is not None:
            if value is not None:
                self._bar.set_postfix_str(f"log-posterior {-value:.8g}", refresh=False)
            self._bar.update(self.count - self._bar.n)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
