"""Counts the calls of the function under test, enforces `max_calls`, and shows a progress bar."""

import sys
import time
from typing import Any

_PATIENCE_SECONDS = 2.0  # a check that ends sooner than this shows no progress bar


class OutOfCalls(BaseException):
    """`max_calls` is used up.

    It is no `Exception`, because the checker takes any `Exception` for an error inside f.
    """


class Budget:
    """The number of calls of f that one check has made, and the most that it may make.

    Args:
        limit: The most calls, or None for no limit.
        quiet: Never show a progress bar. Otherwise a long check shows one on a terminal.
    """

    def __init__(self, limit: int | None = None, *, quiet: bool = False) -> None:
        self.limit = limit
        self.calls = 0
        self._expected_calls = 0
        self._bar: Any = None
        self._show_bar_at: float | None = None
        if not quiet and sys.stderr is not None and sys.stderr.isatty():
            self._show_bar_at = time.monotonic() + _PATIENCE_SECONDS

    def affords(self, calls: int) -> bool:
        """Return whether this many more calls stay within the limit."""
        return self.limit is None or self.calls + calls <= self.limit

    def expect(self, calls: int) -> None:
        """Announce that about this many more calls will follow, so that the bar has a total."""
        self._expected_calls = max(self._expected_calls, self.calls + calls)

    def spend(self) -> None:
        """Count one call, or raise `OutOfCalls` if the limit is reached."""
        if not self.affords(1):
            raise OutOfCalls
        self.calls += 1
        if self._show_bar_at is not None and time.monotonic() >= self._show_bar_at:
            self._update_bar()

    def close(self) -> None:
        """Remove the progress bar, if there is one."""
        if self._bar is not None:
            self._bar.close()

    def _update_bar(self) -> None:
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                desc="checking gradients", unit=" calls", initial=self.calls, leave=False
            )
        self._bar.total = max(self._expected_calls, self.calls)
        self._bar.update(self.calls - self._bar.n)
