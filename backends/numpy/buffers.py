"""The memory of a program's large temporaries, so that a call allocates none of them.

They share an arena, which a call takes from a pool and gives back. So threads and nested calls
each have their own, and nothing that outlives the call is ever put in it.
"""

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, final

import numpy as np

from unified_api.backends.shared.passes.liveness import ALIGNMENT, ArenaLayout, KernelCall
from unified_api.core import Kernel, TensorSpec


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, starting on a cache line."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


@final
class BufferPlan:
    """A program's `ArenaLayout` as arrays.

    `buffers` maps values to indices into the list that `bind` passes to the program. `steps` are
    the given ones, made safe for that.
    """

    def __init__(
        self, steps: Sequence[KernelCall], specs: Sequence[TensorSpec], escaping: Collection[int]
    ) -> None:
        layout = ArenaLayout(steps, specs, escaping)
        self.steps = [_detached(x) if i in layout.unsure else x for i, x in enumerate(steps)]
        self._views: dict[tuple[int, TensorSpec], int] = {}
        places = {y: (offset, specs[y]) for y, offset in layout.offsets.items()}
        self.buffers = {y: self._views.setdefault(at, len(self._views)) for y, at in places.items()}
        self._size, self._pool = layout.size, _pools.setdefault(None, _ArenaPool())

    def bind(self, function: Callable[..., Any]) -> Kernel:
        """`function(buffers, *arrays)` as a function of the arrays alone."""
        pool = self._pool.arenas

        def run(*arrays: Any) -> Any:
            try:
                arena = pool.pop()
            except IndexError:
                arena = _Arena()
            try:
                return function(arena.views.get(self) or self._lay_out(arena), *arrays)
            finally:
                pool.append(arena)

        return run

    def _lay_out(self, arena: "_Arena") -> list[np.ndarray]:
        if arena.memory.size < self._size:
            arena.views.clear()
            arena.memory = aligned_empty((self._size,), np.uint8)
        views = [np.ndarray(spec.dims, spec.dtype, arena.memory, at) for at, spec in self._views]
        return arena.views.setdefault(self, views)


class _Arena:
    def __init__(self) -> None:
        self.memory = np.empty(0, np.uint8)
        self.views: weakref.WeakKeyDictionary[BufferPlan, list[np.ndarray]] = (
            weakref.WeakKeyDictionary()
        )


class _ArenaPool:
    """The idle arenas. All plans share them, and the last plan to go frees them."""

    def __init__(self) -> None:
        self.arenas: list[_Arena] = []


_pools: weakref.WeakValueDictionary[None, _ArenaPool] = weakref.WeakValueDictionary()


def _detached(step: KernelCall) -> KernelCall:
    """The step, copying any result that turns out to be a view of an input."""
    kernel = step.kernel

    def detach(y: Any, arrays: Sequence[Any]) -> Any:
        return y.copy() if any(np.may_share_memory(y, x) for x in arrays) else y

    if step.multiple:
        return step._replace(kernel=lambda *arrays: [detach(y, arrays) for y in kernel(*arrays)])
    return step._replace(kernel=lambda *arrays: detach(kernel(*arrays), arrays))
