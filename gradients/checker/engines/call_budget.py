"""Counts the calls of f, stops at the cap, and shows progress once a check has grown long."""

import sys
import time
from typing import Any

_PATIENCE_SECONDS = 2.0


class OutOfCalls(BaseException):
    """`max_calls` is spent. Not an `Exception`, which would be taken for an error inside f."""


class Budget:
    """The calls of f that one check has made, and may make."""

    def __init__(self, limit: int | None = None, *, quiet: bool = False) -> None:
        self.limit = limit
        self.calls = 0
        self._expected = 0
        self._bar: Any = None
        on_terminal = not quiet and sys.stderr is not None and sys.stderr.isatty()
        self._show_at = time.monotonic() + _PATIENCE_SECONDS if on_terminal else None

    def affords(self, calls: int) -> bool:
        return self.limit is None or self.calls + calls <= self.limit

    def expect(self, calls: int) -> None:
        """Announces work that is about to start, so that the bar has an end."""
        self._expected = max(self._expected, self.calls + calls)

    def spend(self) -> None:
        if not self.affords(1):
            raise OutOfCalls
        self.calls += 1
        if self._show_at is not None and time.monotonic() >= self._show_at:
            self._draw()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw(self) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                desc="checking gradients", unit=" calls", initial=self.calls, leave=False
            )
        self._bar.total = max(self._expected, self.calls)
        self._bar.update(self.calls - self._bar.n)
