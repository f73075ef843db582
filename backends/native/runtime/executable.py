"""A compiled program: one call of the driver, which comes back to Python only for NumPy's steps."""

import ctypes
import functools
import weakref
from collections.abc import Mapping
from typing import Any, final

import numpy as np
from numpy.lib.stride_tricks import as_strided

from unified_api.backends.native.ir.lazy_arrays import span
from unified_api.backends.native.rules.programs import Layouts, schedule
from unified_api.backends.native.runtime.fallback import runners
from unified_api.backends.native.runtime.step_table import Assembly
from unified_api.backends.native.runtime.thread_pool import team
from unified_api.backends.native.schedule.inlining import inlined
from unified_api.backends.numpy.buffers import aligned_empty
from unified_api.core import Ints, Program
from unified_api.core.spec import LARGE_BYTES

_MOST_VARIANTS = 4
_WORD = ctypes.c_int64
_Bind = ctypes.PYFUNCTYPE(_WORD, ctypes.py_object, _WORD)
_Drive = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD)  # which lets go of the GIL


class _Arenas(list[tuple[np.ndarray, int]]):
    """The idle ones, with their addresses. Programs share them, and the last to go frees them."""


_arenas: weakref.WeakValueDictionary[None, _Arenas] = weakref.WeakValueDictionary()


@final
class Executable:
    """`overwrites` gives some outputs an input to be written over, once nothing can fail.

    An error that a step raises is marked `_midway`. Any other comes before the first step.
    """

    def __init__(
        self, program: Program, overwrites: Mapping[int, int], layouts: Layouts = ()
    ) -> None:
        self._remake = functools.partial(Executable, program, overwrites)
        self._variants: dict[Layouts, Executable] = {}
        steps, arrays, results = schedule(program, overwrites, layouts)
        self._results = [i + 1 for i in results]  # after the arena
        buffers = [x.buffer for x in arrays]
        atomic = [buffers[i] for i in overwrites.values()]
        self._assembly = assembly = Assembly(list(inlined(steps)), buffers, atomic)
        self._made = [(x.shape, x.dtype) for x in arrays[len(program.inputs) :]]
        self._bind, self._drive = _Bind(assembly.bind), _Drive(assembly.drive)
        self._arenas = _arenas.setdefault(None, _Arenas())
        self._hosts = runners(assembly)

    def __call__(self, *inputs: Any) -> list[Any]:
        assembly, empty = self._assembly, np.empty
        try:
            idle = self._arenas.pop()
        except IndexError:
            idle = None
        if idle is None or len(idle[0]) < assembly.size:
            del idle  # before its successor is made
            idle = _new_arena(assembly.size)
        try:
            arena, registers = idle
            arrays = (arena, *inputs, *[empty(shape, dtype) for shape, dtype in self._made])
            if self._bind(arrays, registers):
                step, workers = assembly.start, team() if assembly.is_threaded else 0
                while (step := self._drive(registers, step, workers)) != assembly.end:
                    if step in self._hosts:
                        run, step = self._hosts[step]
                        try:
                            run(arrays)
                        except Exception as error:
                            error._midway = True  # type: ignore[attr-defined]
                            raise
                return [arrays[i] for i in self._results]
        finally:
            self._arenas.append(idle)
        del arena, arrays, idle
        return self._on_strided(list(map(np.asarray, inputs)))

    def _on_strided(self, inputs: list[np.ndarray]) -> list[Any]:
        """Large inputs that are transposed or sliced get code of their own. Others are copied."""
        layouts = tuple([(i, found) for i, x in enumerate(inputs) if (found := _layout(x))])
        if layouts and layouts not in self._variants and len(self._variants) < _MOST_VARIANTS:
            self._variants[layouts] = self._remake(layouts)
        variant = self._variants.get(layouts)
        for index, strides in layouts if variant else ():
            x = inputs[index]
            count = span(x.shape, strides) // x.itemsize + 1  # from its first element to its last
            inputs[index] = as_strided(x, (count,), (x.itemsize,))
        return (variant or self)(*[np.asarray(x, order="C") for x in inputs])


def _layout(x: np.ndarray) -> Ints | None:
    if x.flags.c_contiguous or x.nbytes < LARGE_BYTES:
        return None
    strides = tuple([stride * (n > 1) for n, stride in zip(x.shape, x.strides)])
    return strides if all(stride >= 0 and not stride % x.itemsize for stride in strides) else None


def _new_arena(size: int) -> tuple[np.ndarray, int]:
    arena = aligned_empty((size,), np.uint8)
    arena[:8] = 0
    return arena, arena.ctypes.data
