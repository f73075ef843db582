"""Warning the user when checking a captured array takes longer than the call that it guards.

Before each call of a `function`, its guards compare every writable array that the body has captured
with a copy. For a large array and a small graph, that comparison is most of the call's time.
"""

import time
from collections.abc import Callable
from typing import final

from unified_api.core import Tensor, leaves
from unified_api.core.source import warn
from unified_api.core.types import R
from unified_api.errors import TraceWarning

_MIN_BYTES_TO_TIME = 1 << 20  # comparing fewer bytes takes less time than a small model's step
_CALLS_TO_TIME = 3  # the quickest of these counts, so that one slow call causes no warning


@final
class ArrayCheckTimer:
    """Times the guards and the graph in a function's first few calls, and warns at most once.

    `is_active` says whether the next call should be timed.
    """

    def __init__(self, function_name: str) -> None:
        self.is_active = False
        self._function_name = function_name
        self._largest_array = ""
        self._check_seconds: list[float] = []
        self._call_seconds: list[float] = []

    def activate_if_large(self, array_sizes: dict[str, int]) -> None:
        """Start timing if a new graph's guards compare many bytes.

        `array_sizes` has the number of bytes of each compared array, by the user's name for it.
        """
        is_large = sum(array_sizes.values()) > _MIN_BYTES_TO_TIME
        if is_large and len(self._call_seconds) < _CALLS_TO_TIME:
            self.is_active = True
            self._largest_array = max(array_sizes, key=array_sizes.__getitem__)

    def time_call(self, check_began: float, run_graph: Callable[[], R]) -> R:
        """Return `run_graph()`. Its guards have just passed, and started at `check_began`."""
        call_began = time.perf_counter()
        result = run_graph()
        for x in leaves(result):
            if isinstance(x, Tensor) and hasattr(x._data, "block_until_ready"):
                x._data.block_until_ready()  # JAX returns before it has finished
        self._check_seconds.append(call_began - check_began)
        self._call_seconds.append(time.perf_counter() - call_began)
        if self.is_active and len(self._call_seconds) >= _CALLS_TO_TIME:
            self.is_active = False
            if min(self._check_seconds) > min(self._call_seconds):
                warn(
                    f"{self._function_name!r} is slow, since checking that `{self._largest_array}` "
                    "has not changed takes longer than the call. Pass that array as an argument, "
                    "wrap it in ua.asarray outside the function, or make it read-only.",
                    TraceWarning,
                )
        return result
