"""`array += tensor`, which NumPy hands to the tensor, so that nothing is written to the array."""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

import numpy as np

from unified_api.core.source import warn
from unified_api.errors import InPlaceWarning


def check_in_place(array: np.ndarray, references: int, frame: FrameType) -> None:
    """Warn of `array -= tensor` if it leaves someone else's array as it was.

    NumPy hands that to the tensor, so the statement only binds its target to the result.
    """
    instructions = _from_here(frame.f_code, frame.f_lasti)
    if instructions[0].opname != "BINARY_OP" or not instructions[0].argrepr.endswith("="):
        return
    shared = references > _lone_references(instructions[1].opname.startswith("STORE_FAST"))
    if array.base is not None:  # a view may be stored back, as by `matrix[0] -= tensor`
        shared = instructions[1].opname != "SWAP" and (shared or sys.getrefcount(array.base) > 2)
    if shared:
        warn(
            f"`array {instructions[0].argrepr} tensor` gives a new tensor, and the NumPy array, "
            "which something else still holds, stays as it was. To change it, convert the tensor "
            "with np.asarray; or keep the result.",
            InPlaceWarning,
        )


@functools.cache
def _lone_references(local: bool) -> int:
    """What `__radd__` counts for an array that only the statement's target holds."""

    class Counter:
        __array_priority__ = 1

        def __radd__(self, other: Any) -> Any:
            return sys.getrefcount(other)

    target: Any = np.zeros(1)
    holder: Any = [np.zeros(1)]
    target += Counter()
    holder[0] += Counter()  # Python 3.14 counts one more here
    return int(target if local else holder[0])


@functools.lru_cache(maxsize=1024)
def _from_here(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instruction that is running, and the next."""
    instructions = list(dis.get_instructions(code))
    index = max(i for i, x in enumerate(instructions) if x.offset <= offset)
    return instructions[index : index + 2]
