"""Arenas, the blocks of memory in which compiled programs keep their temporaries.

A call takes an arena from `idle_arenas`, and puts it back afterwards. So concurrent and nested
calls each have their own, while programs that run one after another share the same memory, whether
they are NumPy code or native code. An arena grows to fit each program that uses it. It is never
cleared, so pages that no program touches cost nothing. Its memory is freed as soon as no living
program needs that much.
"""

import math
import weakref
from typing import Any, final

import numpy as np

from unified_api.backends.shared.passes.liveness import ALIGNMENT

_NO_MEMORY = np.empty(0, np.uint8)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return what `np.empty` does, but in memory that starts on a cache line."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % ALIGNMENT
    return np.ndarray(shape, dtype, memory, offset)


@final
class Arena:
    """A block of memory for one call at a time.

    Attributes:
        memory: The bytes. The arena may drop them at any time, so a call keeps its own reference.
        views: The arrays in that memory that each program has cached.
    """

    __slots__ = ("__weakref__", "memory", "views")

    def __init__(self) -> None:
        self.memory = _NO_MEMORY
        self.views = weakref.WeakKeyDictionary[object, list[np.ndarray]]()
        _all_arenas.add(weakref.ref(self, _all_arenas.discard))

    def at_least(self, size: int) -> np.ndarray:
        """Return the memory, after replacing it if it has fewer than `size` bytes."""
        memory = self.memory
        if len(memory) < size:
            del memory  # so that the old block is freed before the new one is allocated
            self.free()
            memory = self.memory = aligned_empty((size,), np.uint8)
        return memory

    def free(self) -> None:
        self.views.clear()
        self.memory = _NO_MEMORY


idle_arenas: list[Arena] = []
# These two change in finalizers, which may run anywhere. So they have no lock, and are copied in
# one step before a loop goes over them.
_all_arenas: set[weakref.ref[Arena]] = set()
_needed_bytes: dict[weakref.ref[object], int] = {}


def reserve(program: object, size: int) -> None:
    """Let the arenas keep `size` bytes each, for as long as a compiled program lives."""
    _needed_bytes[weakref.ref(program, _release)] = size


def _release(program: weakref.ref[object]) -> None:
    """Free each arena that is larger than any program needs, now that this program is gone."""
    _needed_bytes.pop(program, None)
    largest = max(_needed_bytes.copy().values(), default=0)
    for reference in _all_arenas.copy():
        arena = reference()
        if arena and len(arena.memory) > largest:
            arena.free()
