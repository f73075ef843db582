"""Telling the user when checking a captured array takes longer than the call that it guards."""

import time
from collections.abc import Callable
from typing import final

from unified_api.core import Tensor, leaves
from unified_api.core.source import warn
from unified_api.core.types import R
from unified_api.errors import TraceWarning

_WORTH_TIMING = 1 << 20  # bytes; comparing fewer takes less than a small model's step
_CALLS_TIMED = 3


@final
class ArrayCosts:
    """Times a function's first few guarded calls, and then warns at most once."""

    def __init__(self, name: str) -> None:
        self.is_wanted = False
        self._name, self._largest = name, ""
        self._checks: list[float] = []
        self._calls: list[float] = []

    def consider(self, arrays: dict[str, int]) -> None:
        """Take note of the arrays that a new graph's guards compare, by name and size."""
        if sum(arrays.values()) > _WORTH_TIMING and len(self._calls) < _CALLS_TIMED:
            self.is_wanted, self._largest = True, max(arrays, key=arrays.__getitem__)

    def timed(self, check_began: float, call: Callable[[], R]) -> R:
        """`call()`, whose guards have been running since that time."""
        call_began = time.perf_counter()
        result = call()
        for x in leaves(result):
            if isinstance(x, Tensor) and hasattr(x._data, "block_until_ready"):  # JAX's
                x._data.block_until_ready()
        self._checks.append(call_began - check_began)
        self._calls.append(time.perf_counter() - call_began)
        if self.is_wanted and len(self._calls) >= _CALLS_TIMED:
            self.is_wanted = False
            if min(self._checks) > min(self._calls):
                warn(
                    f"{self._name!r} is slow, since checking that `{self._largest}` has not "
                    "changed takes longer than the call. Pass that array as an argument, wrap it "
                    "in ua.asarray outside the function, or make it read-only.",
                    TraceWarning,
                )
        return result
