"""The memory of a program's large temporaries, planned so that a call allocates none of them.

The temporaries are views of one block of memory, an *arena*. A call takes an arena from a pool, and
returns it afterwards. So concurrent and nested calls each have their own, while programs that run
one after another share the same memory. Nothing that outlives a call is ever put in an arena.
"""

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, final

import numpy as np

from unified_api.backends.shared.passes.liveness import ALIGNMENT, ArenaLayout, KernelCall
from unified_api.core import Kernel, TensorSpec


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return what `np.empty` does, but in memory that starts on a cache line."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % ALIGNMENT
    return np.ndarray(shape, dtype, memory, offset)


@final
class BufferPlan:
    """Provides the arrays, called buffers, that one program writes its large temporaries into.

    `ArenaLayout` decides where each buffer lies, from the program's kernel `calls`, the `specs` of
    its values, and the `escaping` values, which outlive a run and so get no buffer.

    Attributes:
        calls: The given calls, changed so that none returns an unplanned view of the arena.
        buffers: For each planned value, its index into the list of buffers that `bind` passes.
    """

    def __init__(
        self, calls: Sequence[KernelCall], specs: Sequence[TensorSpec], escaping: Collection[int]
    ) -> None:
        layout = ArenaLayout(calls, specs, escaping)
        self.calls = [
            _copying_views(call) if index in layout.may_alias else call
            for index, call in enumerate(calls)
        ]
        self.buffers: dict[int, int] = {}
        # Values with the same offset and spec share a buffer.
        self._buffer_indices: dict[tuple[int, TensorSpec], int] = {}
        for value, offset in layout.offsets.items():
            key = (offset, specs[value])
            self.buffers[value] = self._buffer_indices.setdefault(key, len(self._buffer_indices))
        self._arena_size = layout.size
        self._pool = _live_pool.setdefault(None, _ArenaPool())

    def bind(self, function: Callable[..., Any]) -> Kernel:
        """Turn `function(buffers, *arrays)` into a function of the arrays alone."""
        idle = self._pool.idle

        def run(*arrays: Any) -> Any:
            try:
                arena = idle.pop()
            except IndexError:
                arena = _Arena()
            try:
                return function(arena.buffers.get(self) or self._make_buffers(arena), *arrays)
            finally:
                idle.append(arena)

        return run

    def _make_buffers(self, arena: "_Arena") -> list[np.ndarray]:
        """Make and cache this plan's views of an arena, which grows first if it is too small."""
        if arena.memory.size < self._arena_size:
            arena.buffers.clear()
            arena.memory = aligned_empty((self._arena_size,), np.uint8)
        views = [
            np.ndarray(spec.dims, spec.dtype, arena.memory, offset)
            for offset, spec in self._buffer_indices
        ]
        return arena.buffers.setdefault(self, views)


class _Arena:
    """A block of memory, and the views of it that each plan uses."""

    def __init__(self) -> None:
        self.memory = np.empty(0, np.uint8)
        self.buffers = weakref.WeakKeyDictionary[BufferPlan, list[np.ndarray]]()


class _ArenaPool:
    """The arenas that no call is using. All plans share one pool."""

    def __init__(self) -> None:
        self.idle: list[_Arena] = []


# The pool, under the key `None`. Only plans keep it alive, so it is freed with the last plan.
_live_pool: weakref.WeakValueDictionary[None, _ArenaPool] = weakref.WeakValueDictionary()


def _copying_views(call: KernelCall) -> KernelCall:
    """Return the call with a kernel that copies any result that may be a view of an input."""
    kernel = call.kernel

    def unshared(y: Any, arrays: Sequence[Any]) -> Any:
        return y.copy() if any(np.may_share_memory(y, x) for x in arrays) else y

    if call.multiple:
        return call._replace(kernel=lambda *arrays: [unshared(y, arrays) for y in kernel(*arrays)])
    return call._replace(kernel=lambda *arrays: unshared(kernel(*arrays), arrays))
