"""Planning where a program's large temporaries live, so that a call allocates none of them.

They share an arena, which a call takes from a pool and gives back. So threads and nested calls
each have their own, and nothing that outlives the call is ever put in it.
"""

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, final

import numpy as np

from unified_api.backends.numpy.steps import Step
from unified_api.core.backend import Kernel
from unified_api.core.spec import TensorSpec

ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, starting on a cache line."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


@final
class Plan:
    """A buffer for each large value that a step can fill and that does not leave the program.

    `buffers` maps those values to indices into the list that `run` passes to the program.
    `steps` are the given ones, made safe for that.
    """

    def __init__(
        self, steps: Sequence[Step], specs: Sequence[TensorSpec], escaping: Collection[int]
    ) -> None:
        self.steps = list(steps)
        self.buffers: dict[int, int] = {}
        self._views: dict[tuple[int, TensorSpec], int] = {}
        self._size = 0
        self._pool = _shared_pool()
        owners, last_use = self._lifetimes(specs, escaping)
        free: list[tuple[int, int]] = []  # (size, offset)
        held: dict[int, tuple[int, int]] = {}
        for index, step in enumerate(self.steps if last_use else ()):
            owned = [owners[x] for x in step.inputs if x in owners]
            dying = [x for x in dict.fromkeys([*owned, *step.outputs]) if last_use.get(x) == index]
            for y in (y for y in step.outputs if y in last_use):
                # A ufunc may overwrite an input that it reads once, in the same layout.
                donors = [
                    x
                    for x in dying
                    if isinstance(step.kernel, np.ufunc)
                    and step.kernel.signature is None
                    and x in held
                    and specs[x] is specs[y]
                    and owned.count(x) == step.inputs.count(x)
                ]
                held[y] = held.pop(donors[0]) if donors else self._take(free, specs[y])
                self.buffers[y] = self._views.setdefault((held[y][1], specs[y]), len(self._views))
            free += [held.pop(x) for x in dying if x in held]

    def _lifetimes(
        self, specs: Sequence[TensorSpec], escaping: Collection[int]
    ) -> tuple[dict[int, int], dict[int, int]]:
        """The value that owns each one's memory, and the last step to use each plannable owner."""
        owners: dict[int, int] = {}
        last_use: dict[int, int] = {}
        escaped = list(escaping)
        for index, step in enumerate(self.steps):
            owned = [owners[x] for x in step.inputs if x in owners]
            last_use.update(dict.fromkeys(owned, index))
            if step.fills:
                for y in step.outputs:
                    if specs[y].large:
                        owners[y], last_use[y] = y, index
            elif owned and step.views:
                owners.update(dict.fromkeys(step.outputs, owned[0]))
            elif owned and step.keeps:
                escaped += step.inputs
            elif owned:
                self.steps[index] = step._replace(kernel=_detached(step.kernel, step.multiple))
        for x in escaped:
            last_use.pop(owners.get(x, x), None)
        return owners, last_use

    def _take(self, free: list[tuple[int, int]], spec: TensorSpec) -> tuple[int, int]:
        """The smallest free slot that fits, the last freed among equals as it is still in cache."""
        need = -(-(spec.size or 0) * spec.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        fitting = [slot for slot in reversed(free) if need <= slot[0] <= 4 * need]
        if fitting:
            free.remove(slot := min(fitting, key=lambda slot: slot[0]))
            return slot
        self._size += need
        return need, self._size - need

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
        self.views: weakref.WeakKeyDictionary[Plan, list[np.ndarray]] = weakref.WeakKeyDictionary()


class _Pool:
    """The idle arenas. All plans share them, and the last plan to go frees them."""

    def __init__(self) -> None:
        self.arenas: list[_Arena] = []


_pools: weakref.WeakValueDictionary[None, _Pool] = weakref.WeakValueDictionary()


def _shared_pool() -> _Pool:
    return _pools.setdefault(None, _Pool())


def _detached(kernel: Kernel, multiple: bool) -> Kernel:
    """The kernel, copying any result that turns out to be a view of an input."""

    def detach(y: Any, arrays: Sequence[Any]) -> Any:
        return y.copy() if any(np.may_share_memory(y, x) for x in arrays) else y

    if multiple:
        return lambda *arrays: [detach(y, arrays) for y in kernel(*arrays)]
    return lambda *arrays: detach(kernel(*arrays), arrays)
