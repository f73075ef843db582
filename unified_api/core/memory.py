"""Keeping tensors immutable when their memory is shared with code that may write to it.

Memory that comes in: a user's array can be changed in place, or donated to JAX, at any time. An op
reads it without a copy, through a tensor that is marked as "borrowed". Whatever keeps the values
beyond that op, be it a tape, a variable or a result, keeps a copy.

Memory that goes out may be written to as well, since not all code obeys NumPy's read-only flag. So
the memory of a variable, or of a constant that caches and graphs share, is handed out as a copy.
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

# Copies of large arrays by address and layout, so that a loop which uses the same array at every
# step keeps one copy of it.
_large_copies: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()
# The latest copies stay alive, so that successive gradients reuse them too. Comparing an array with
# its copy is several times quicker than filling new pages. The limits bound the memory this holds.
_recent_copies: collections.deque[np.ndarray] = collections.deque(maxlen=8)
_MAX_RECENT_BYTES = 1 << 22
# Code that mentions one of these names may pass an array to PyTorch.
_PYTORCH_NAMES = frozenset({"torch", "from_numpy", "as_tensor"})
# While guards watch a trace: the borrowed arrays whose values it has read, and so depends on.
borrowed_reads: ContextVar[list[Array] | None] = ContextVar("borrowed_reads", default=None)


def note_read(x: Tensor) -> None:
    """Tell the guards that Python has read a tensor's values, which a graph would keep."""
    reads = borrowed_reads.get() if x._borrowed else None
    if reads is not None:
        reads.append(x._data)


def can_change(array: np.ndarray) -> bool:
    """Return whether anyone may be able to write to the array's memory."""
    return array.flags.writeable or array.base is not None


def with_own_memory(x: Tensor) -> Tensor:
    """Return `x` or, if its memory is borrowed, a copy that gradients treat as the same tensor.

    Under a trace nothing is copied, since the graph makes its copies when it runs.
    """
    if not x._borrowed or current().tracing:
        return x
    copy = Tensor(_copied(x._data), x.spec)
    copy._key = x._key
    return copy


def unaliased(result: Array, inputs: Tensors) -> Array:
    """Return a kernel's result, or a copy of it if it may be a view of a borrowed input."""
    if type(result) is np.ndarray:
        if result.base is None:  # it owns its memory, and a borrowed NumPy array is always a view
            return result
        if result.nbytes < LARGE_BYTES:  # copying is quicker than finding the memory's owner
            return result.copy("K")
    memory = _memory_owner(result)
    is_borrowed = any(x._borrowed and _memory_owner(x._data) is memory for x in inputs)
    return _copied(result) if is_borrowed else result


def all_unaliased(results: Sequence[Array], inputs: Tensors) -> Sequence[Array]:
    """Return a kernel's results, with a copy in place of each that may view a borrowed input."""
    for x in inputs:
        if x._borrowed:
            return [y if getattr(y, "base", y) is None else unaliased(y, inputs) for y in results]
    return results


def read_only_array(x: Operand, copy: bool | None = None) -> np.ndarray:
    """Return the values as a read-only NumPy array, for `__array__` with this `copy`.

    By default the result is a view. It is a copy if a write through a view could change a variable
    or a shared constant, or if the array may go to PyTorch, which ignores the read-only flag. If
    `copy` is true, the caller makes the copy.
    """
    tensor = x._tensor()
    if copy is None and _needs_copy_for_export(x, tensor):
        array: np.ndarray = _copied(np.asarray(tensor._data), reuse=False)
    else:
        data = shared_array(tensor) if copy is False else tensor._data
        array = np.asarray(data).view()
    array.flags.writeable = False
    return array


def _needs_copy_for_export(x: Operand, tensor: Tensor) -> bool:
    """Return whether NumPy should get a copy of `tensor`, which is the current value of `x`."""
    if isinstance(x, Cell):
        return True
    if tensor._borrowed:  # the memory is the user's own
        return False
    return _may_be_constant(tensor._data) or _is_bound_for_pytorch()


def shared_array(x: Tensor) -> Array:
    """Return the tensor's own array, for an export with `copy=False`.

    If that array may be a shared constant, the tensor is first given a copy of its own, and is
    marked as borrowed.
    """
    if not x._borrowed and _may_be_constant(x._data):
        moved = _copied(x._data, reuse=False)
        x._data = moved.view() if type(moved) is np.ndarray else moved  # as `unaliased` expects
        x._borrowed = True
    return x._data


def _may_be_constant(array: Array) -> bool:
    """Return whether the array may be, or may view, a constant that the library keeps.

    Large constants are read-only. Any small array counts, since a copy is quicker than a check.
    """
    if math.prod(array.shape) * array.dtype.itemsize < LARGE_BYTES:
        return True
    if type(array) is np.ndarray and without_broadcast(array).nbytes < LARGE_BYTES:
        return True
    root = _memory_owner(array)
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


def _memory_owner(array: Any) -> object:
    """Return the object at the end of the array's chain of views."""
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


def without_broadcast(array: np.ndarray) -> np.ndarray:
    """Return the array, or a view of it in which each broadcast axis has size 1."""
    if 0 not in array.strides:
        return array
    return array[tuple([slice(None if stride else 1) for stride in array.strides])]


def _copied(array: Array, reuse: bool = True) -> Array:
    """Return a copy of any backend's array, in which broadcast axes stay broadcast.

    With `reuse`, the result may be an earlier copy that has the same values, so do not export it.
    """
    if type(array) is not np.ndarray:
        backend = owner(array)
        return backend._copy(array) if backend else np.array(array)
    if array.nbytes < LARGE_BYTES:
        return array.copy("K")
    distinct = without_broadcast(array)
    if distinct.size < array.size:
        return np.broadcast_to(_copied(distinct, reuse), array.shape)
    if not reuse:
        return array.copy("K")
    key = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
    copy = _large_copies.get(key)
    if copy is None or not same_bits(copy, array):
        copy = _large_copies[key] = array.copy("K")
        if copy.nbytes <= _MAX_RECENT_BYTES:
            _recent_copies.append(copy)
    return copy
