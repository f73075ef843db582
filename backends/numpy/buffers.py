"""The memory of a program's large temporaries, planned so that a call allocates none of them.

The temporaries are views of one block of memory, an *arena*, which `arenas.py` lends to each call.
Nothing that outlives a call is ever put in an arena.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, final

import numpy as np

from unified_api.backends.numpy.arenas import Arena, idle_arenas, reserve
from unified_api.backends.shared.passes.liveness import ArenaLayout, KernelCall
from unified_api.core import Kernel, TensorSpec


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
        reserve(self, layout.size)

    def bind(self, function: Callable[..., Any]) -> Kernel:
        """Turn `function(buffers, *arrays)` into a function of the arrays alone."""

        def run(*arrays: Any) -> Any:
            try:
                arena = idle_arenas.pop()
            except IndexError:
                arena = Arena()
            try:
                return function(arena.views.get(self) or self._make_buffers(arena), *arrays)
            finally:
                idle_arenas.append(arena)

        return run

    def _make_buffers(self, arena: Arena) -> list[np.ndarray]:
        """Make and cache this plan's views of an arena, which grows first if it is too small."""
        memory = arena.at_least(self._arena_size)
        views = [
            np.ndarray(spec.dims, spec.dtype, memory, offset)
            for offset, spec in self._buffer_indices
        ]
        return arena.views.setdefault(self, views)


def _copying_views(call: KernelCall) -> KernelCall:
    """Return the call with a kernel that copies any result that may be a view of an input."""
    kernel = call.kernel

    def unshared(y: Any, arrays: Sequence[Any]) -> Any:
        return y.copy() if any(np.may_share_memory(y, x) for x in arrays) else y

    if call.multiple:
        return call._replace(kernel=lambda *arrays: [unshared(y, arrays) for y in kernel(*arrays)])
    return call._replace(kernel=lambda *arrays: unshared(kernel(*arrays), arrays))
