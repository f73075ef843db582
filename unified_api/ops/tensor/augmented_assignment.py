"""Refusing `+=` and the other augmented assignments where they would lose an update.

Tensors are immutable, so `x += y` binds the name `x` to a new tensor and writes nothing in place.
That is harmless unless the statement was meant to change something that other code can see: a
`Variable`, or a mutable array that has another reference to it.

For `array += tensor`, NumPy declines, and Python calls `Tensor.__radd__`, exactly as it does for
`array + tensor`. So the reflected operators tell the two apart by looking at their caller, and use
the array's reference count to find out whether anything else holds it. Reference counts differ
between versions of Python, so the expected counts are measured by running `+=` on a `_Probe`.
"""

import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from unified_api.core import Operand, dtypes
from unified_api.core.source import running_instructions
from unified_api.errors import ArgumentTypeError

Operator = Callable[..., Any]

# Each binary operator's symbol, by the name that it has in its special method.
_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
_PRIORITY = Operand.__array_priority__


class _PriorityRequests(threading.local):
    """NumPy's reads of a tensor's `__array_priority__` during the current operator.

    Two reads from the same site show that NumPy was asked to work in place: see `array_priority`.
    """

    site: tuple[int, int, int] | None = None  # ids of the tensor and the frame, and the instruction
    is_repeated = False  # whether the last two requests came from the same site


_requests = _PriorityRequests()


def array_priority(x: Operand) -> float:
    """A high priority, which makes NumPy hand `array + tensor` to the tensor."""
    # NumPy asks once for `operator.add`, but twice for `operator.iadd`: before it declines to work
    # in place, and again before it declines to add. Nothing else tells those two calls apart.
    frame = sys._getframe(1)
    site = id(x), id(frame), frame.f_lasti
    _requests.is_repeated = site == _requests.site
    _requests.site = site
    return _PRIORITY


def comparison_operator(compare: Operator) -> Operator:
    """Return `compare` as a method that also clears `_requests`.

    NumPy reads the priority for `array < tensor` too, which a later operator must not count.
    """

    def apply(self: Operand, other: Any) -> Any:
        _requests.site = None
        return compare(self, other)

    return apply


def variable_in_place_operator(name: str) -> Operator:
    """Return a variable's method for an in-place operator, such as "add", which always raises."""
    symbol = _SYMBOLS[name]

    def refuse(variable: Operand, other: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"`variable {symbol}= x` would bind the name to a new tensor, and assign nothing. To "
            f"change the variable, call assign_add, assign_sub or assign(variable {symbol} x). For "
            f"a new tensor, write `y = variable {symbol} x`."
        )

    return refuse


def reflected_operator(name: str, function: Operator) -> Operator:
    """Return the method, such as `__radd__` for "add", that has the tensor on the right."""

    def apply(self: Operand, other: Any) -> Any:
        if type(other) not in dtypes.DEFAULTS:
            _requests.site = None
            if hasattr(type(other), "__iadd__"):
                references = sys.getrefcount(other)
                _refuse_lost_update(name, other, references, sys._getframe(1))
        return function(other, self)

    return apply


def _refuse_lost_update(name: str, array: Any, references: int, frame: FrameType) -> None:
    """Raise if `frame` is running `array += tensor` or the like, and other code can see the array.

    `name` is the operator, such as "add". `references` is the array's reference count inside the
    reflected operator.
    """
    is_numpy_in_place = isinstance(array, np.ndarray) and _requests.is_repeated
    if type(array) is np.ndarray and not is_numpy_in_place:
        return
    if isinstance(array, Operand) or not hasattr(array, "__array__"):
        return
    running, following = running_instructions(frame)
    if running.opname == "BINARY_OP":
        if not running.argrepr.endswith("="):
            return
        expected = _count_in_statement(is_local=following.opname.startswith("STORE_FAST"))
        if following.opname == "SWAP" and references < expected:
            return  # a temporary, which is stored back into its owner, as by `matrix[0] += tensor`
        if references > expected:
            references -= _references_in_snapshot(array, frame)
    elif is_numpy_in_place or f"i{name}" in frame.f_code.co_names:
        # Other libraries give no sign of working in place, so for them the caller must name `iadd`.
        references -= _references_in_snapshot(array, frame)
        expected = _expected_count_in_call(array, frame)
    else:
        return
    if references > expected or _shares_memory(array):
        symbol = _SYMBOLS[name]
        raise ArgumentTypeError(
            f"`array {symbol}= tensor`, or operator.i{name}, would give a new tensor and write "
            "nothing, but something else can see this array or its memory. To change the array, "
            f"write `array {symbol}= np.asarray(tensor)`, outside any trace or gradient. For a new "
            f"tensor, write `array = array {symbol} tensor`."
        )


def _expected_count_in_call(array: Any, frame: FrameType) -> int:
    """Return the greatest reference count at which a call of `operator.iadd` loses no update.

    The array must be a temporary, or be held only by the name that receives the result.
    """
    running, following = running_instructions(frame)
    names = [name for name, value in frame.f_locals.items() if value is array]
    if not names:
        expected = _count_in_statement(is_local=False) - 1  # less the statement's container
    elif following.opname.startswith("STORE_") and names == [following.argval]:
        expected = _count_in_statement(is_local=following.opname.startswith("STORE_FAST"))
    else:
        return 0
    if running.arg == 3:  # the three arguments of `functools.reduce(operator.iadd, tensors, array)`
        expected += _references_held_by_reduce()
    return expected


def _shares_memory(array: Any) -> bool:
    """Return whether the array's memory may be reachable other than through the array."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
        if array is None:
            return False
        if sys.getrefcount(array) > _count_of_private_base():
            return True
    return type(array) not in (bytes, bytearray)  # which hold the values of an unpickled array


def _references_in_snapshot(array: Any, frame: FrameType) -> int:
    """Return how many references to the array come from the frame's snapshot of its locals.

    Before Python 3.13, a debugger or `locals()` leaves such a snapshot with the frame.
    """
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return 0
    before = sys.getrefcount(array)
    count = list(map(id, frame.f_locals.values())).count(id(array))  # this renews the snapshot
    return count - (sys.getrefcount(array) - before)


class _Probe:
    """Stands for a tensor in `array + probe`, which gives the array's reference count."""

    __array_priority__ = 1

    def __radd__(self, other: Any) -> Any:
        return sys.getrefcount(other)


@functools.cache
def _count_in_statement(is_local: bool) -> int:
    """Return the reference count of an array that only the target of its `+=` holds.

    The target is a local variable if `is_local`, and otherwise an item of a container.
    """
    local: Any = np.zeros(1)
    container: Any = [np.zeros(1)]
    local += _Probe()
    container[0] += _Probe()  # Python 3.14 counts one more here
    return int(local if is_local else container[0])


@functools.cache
def _references_held_by_reduce() -> int:
    """Return how many more references `functools.reduce` has to its start than a direct call."""
    iadd: Any = operator.iadd
    in_reduce: Any = functools.reduce(iadd, [_Probe()], np.zeros(1))
    return int(in_reduce - iadd(np.zeros(1), _Probe()))


@functools.cache
def _count_of_private_base() -> int:
    """Return the reference count, in `_shares_memory`, of a base that only one view holds."""
    view = np.zeros(1)[:]
    base = view.base
    return sys.getrefcount(base)
