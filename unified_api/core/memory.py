"""Value semantics for users' arrays, which can be changed in place or donated at any time.

An op reads such memory where it lies, through a tensor that is marked as borrowed. Whatever keeps
the values, be it a tape, a variable or a result, keeps a copy.

Memory that goes the other way may be written to as well, since not all code obeys NumPy's read-only
flag. So the memory of a constant, which caches and graphs share, is never handed out.
"""

import collections
import math
import sys
import weakref
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from unified_api.core.backend import owner
from unified_api.core.context import current
from unified_api.core.source import user_frame
from unified_api.core.spec import LARGE_BYTES
from unified_api.core.static import same_bits
from unified_api.core.tensor import Array, Cell, Operand, Tensor, Tensors

# A loop that uses one large array at every step keeps one copy of it, unless it has changed.
_copies: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()
# So does a loop of gradients, since comparing is several times quicker than filling new pages.
_recent: collections.deque[np.ndarray] = collections.deque(maxlen=8)
_RECENT_BYTES = 1 << 22
_PYTORCH_NAMES = frozenset({"torch", "from_numpy", "as_tensor"})
# While guards watch a trace: the borrowed arrays whose values it has read, and so depends on.
borrowed_reads: ContextVar[list[Array] | None] = ContextVar("borrowed_reads", default=None)


def note_read(x: Tensor) -> None:
    """Say that Python has taken a tensor's values, which a graph would keep as they are now."""
    if x._borrowed and (reads := borrowed_reads.get()) is not None:
        reads.append(x._data)


def can_change(array: np.ndarray) -> bool:
    """Whether anyone can write to the array's memory."""
    return array.flags.writeable or array.base is not None


def with_own_memory(x: Tensor) -> Tensor:
    """The same tensor to every tape, in memory of its own. A graph sees to that when it runs."""
    if not x._borrowed or current().tracing:
        return x
    twin = Tensor(_copied(x._data), x.spec)
    twin._key = x._key
    return twin


def unaliased(result: Array, inputs: Tensors) -> Array:
    """A kernel's result, or a copy of it if it may be a view of a borrowed input."""
    if type(result) is np.ndarray:
        if result.base is None:  # it owns its memory, and a borrowed NumPy array is always a view
            return result
        if result.nbytes < LARGE_BYTES:  # which is sooner copied than traced to its owner
            return result.copy("K")
    root = _root(result)
    return (
        _copied(result) if any(x._borrowed and _root(x._data) is root for x in inputs) else result
    )


def all_unaliased(results: Sequence[Array], inputs: Tensors) -> Sequence[Array]:
    """Each of the results `unaliased`."""
    for x in inputs:
        if x._borrowed:
            return [y if getattr(y, "base", y) is None else unaliased(y, inputs) for y in results]
    return results


def read_only_array(x: Operand, copy: bool | None = None) -> np.ndarray:
    """The values as a read-only NumPy array. A variable's are copied, as are a likely constant's.

    With `copy` true, the caller makes the copy.
    """
    tensor = x._tensor()
    is_shared = isinstance(x, Cell) or (
        not tensor._borrowed and (_may_be_constant(tensor._data) or _is_bound_for_pytorch())
    )
    if copy is None and is_shared:
        array: np.ndarray = _copied(np.asarray(tensor._data), reuse=False)
    else:
        array = np.asarray(shared_array(tensor) if copy is False else tensor._data).view()
    array.flags.writeable = False
    return array


def shared_array(x: Tensor) -> Array:
    """The tensor's own array, for `copy=False`. A constant first moves to memory of its own."""
    if not x._borrowed and _may_be_constant(x._data):
        moved = _copied(x._data, reuse=False)
        x._data, x._borrowed = moved.view() if type(moved) is np.ndarray else moved, True
    return x._data


def _may_be_constant(array: Array) -> bool:
    """A graph's constants are read-only. Small arrays are sooner copied than traced to an owner."""
    if math.prod(array.shape) * array.dtype.itemsize < LARGE_BYTES:
        return True
    if type(array) is np.ndarray and _distinct(array).nbytes < LARGE_BYTES:
        return True
    root = _root(array)
    return type(root) is np.ndarray and (not root.flags.writeable or root.nbytes < LARGE_BYTES)


def _is_bound_for_pytorch() -> bool:
    """Return whether the code that asks for an array, or its caller, mentions PyTorch.

    `torch.from_numpy` ignores the read-only flag. NumPy does not say where an array will go, and a
    copy for everyone would make each `np.asarray` of a large tensor cost a pass over it.
    """
    if "torch" not in sys.modules:
        return False
    asker = user_frame()
    frames = filter(None, [asker, asker.f_back])
    return any(not _PYTORCH_NAMES.isdisjoint(frame.f_code.co_names) for frame in frames)


def _root(array: Any) -> object:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


def _distinct(array: np.ndarray) -> np.ndarray:
    """The array without the repeats of a broadcast."""
    return array[tuple([slice(None if stride else 1) for stride in array.strides])]


def _copied(array: Array, reuse: bool = True) -> Array:
    if type(array) is not np.ndarray:
        return backend._copy(array) if (backend := owner(array)) else np.array(array)
    if array.nbytes < LARGE_BYTES:
        return array.copy("K")
    distinct = _distinct(array)
    if distinct.size < array.size:  # a broadcast stays one
        return np.broadcast_to(_copied(distinct, reuse), array.shape)
    if not reuse:
        return array.copy("K")
    key = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
    if (copy := _copies.get(key)) is None or not same_bits(copy, array):
        copy = _copies[key] = array.copy("K")
        _recent.extend([copy] if copy.nbytes <= _RECENT_BYTES else [])
    return copy
