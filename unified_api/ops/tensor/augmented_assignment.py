"""`+=` and its kin, which bind their target to a new tensor and write nothing in place.

That is refused wherever the statement could have been meant to change what others see.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from unified_api.core import Operand, dtypes
from unified_api.core.source import running_instructions
from unified_api.errors import ArgumentTypeError

Operator = Callable[..., Any]

SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip


def refusing_variables(symbol: str) -> Operator:
    """A variable's in-place operator."""

    def refuse(variable: Operand, other: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"`variable {symbol}= x` would bind the name to a new tensor, and assign nothing. To "
            f"change the variable, call assign_add, assign_sub or assign(variable {symbol} x). For "
            f"a new tensor, write `y = variable {symbol} x`."
        )

    return refuse


def reflected(function: Operator) -> Operator:
    """The operator with the tensor on the right, which NumPy also calls for `array += tensor`."""

    def apply(self: Operand, other: Any) -> Any:
        if type(other) not in dtypes.DEFAULTS and hasattr(type(other), "__iadd__"):
            references = sys.getrefcount(other)
            _check_array(other, references, sys._getframe(1))
        return function(other, self)

    return apply


def _check_array(array: Any, references: int, frame: FrameType) -> None:
    """Refuse `array += tensor` if anything but the statement's target can see the array."""
    running, following = running_instructions(frame)
    if running.opname != "BINARY_OP" or not running.argrepr.endswith("="):
        return
    if isinstance(array, Operand) or not hasattr(array, "__array__"):
        return
    lone = _lone_references(local=following.opname.startswith("STORE_FAST"))
    if following.opname == "SWAP" and references < lone:
        return  # a temporary, which is stored back into its owner, as by `matrix[0] += tensor`
    if references > lone:
        references -= _references_in_snapshot(array, frame)
    if references > lone or _shares_memory(array):
        symbol = running.argrepr
        raise ArgumentTypeError(
            f"`array {symbol} tensor` would bind the name to a new tensor and write nothing, but "
            "something else can see this array or its memory. To change the array, write "
            f"`array {symbol} np.asarray(tensor)`, outside any trace or gradient. For a new "
            f"tensor, write `array = array {symbol[:-1]} tensor`."
        )


def _shares_memory(array: Any) -> bool:
    """Whether its memory can be reached other than through it, as far as can be known."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
        if array is None:
            return False
        if sys.getrefcount(array) > _lone_base_references():
            return True
    return type(array) not in (bytes, bytearray)  # which hold the values of an unpickled array


def _references_in_snapshot(array: Any, frame: FrameType) -> int:
    """Before Python 3.13, a debugger or `locals()` leaves a copy of the locals with the frame."""
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return 0
    before = sys.getrefcount(array)
    count = list(map(id, frame.f_locals.values())).count(id(array))  # this renews the copy
    return count - (sys.getrefcount(array) - before)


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


@functools.cache
def _lone_base_references() -> int:
    """What `_shares_memory` counts for a base that only one view holds."""
    view = np.zeros(1)[:]
    base = view.base
    return sys.getrefcount(base)
