"""Compiles a program to native code, and calls it.

A call takes an *arena*, one block of memory for all its temporaries, and allocates its outputs. It
then starts the *driver*, machine code that runs the program's table of steps. The driver returns to
Python only when it is done, when a step needs a NumPy kernel, or when a signal handler raises.
"""

import ctypes
import functools
import weakref
from collections.abc import Mapping
from typing import Any, final

import numpy as np
from numpy.lib.stride_tricks import as_strided

from unified_api.backends.native.ir.lazy_arrays import span_bytes
from unified_api.backends.native.ir.target import WORD_BYTES
from unified_api.backends.native.rules.programs import InputLayouts, schedule_program
from unified_api.backends.native.runtime.fallback import fallback_runners
from unified_api.backends.native.runtime.step_table import StepTable
from unified_api.backends.native.runtime.thread_pool import PROCESS_ADDRESS, start_pool
from unified_api.backends.native.schedule.inlining import inline_short_loops
from unified_api.backends.numpy.buffers import aligned_empty
from unified_api.core import Ints, Program
from unified_api.core.spec import LARGE_BYTES

# The most layouts of inputs that get code of their own. Inputs in any further layout are copied.
_MAX_LAYOUT_VARIANTS = 4

_WORD = ctypes.c_int64
_BindArrays = ctypes.PYFUNCTYPE(_WORD, ctypes.py_object, _WORD)  # a call of this keeps the GIL
_Driver = ctypes.PYFUNCTYPE(_WORD, _WORD, _WORD, _WORD)


class _Arenas(list[tuple[np.ndarray, int]]):
    """The arenas that no call is using, each with its address. All executables share one list."""


# Holds that list weakly, under the key `None`, so that it is freed with the last executable.
_arenas: weakref.WeakValueDictionary[None, _Arenas] = weakref.WeakValueDictionary()


@final
class Executable:
    """A compiled program, which is called with its input arrays and returns a list of outputs.

    `overwrites` maps the position of an output to the position of an input that it is written
    over, once nothing can fail. `layouts` gives the strides of the inputs that are not row-major.

    An error that a step raises gets the attribute `_midway`, so that the "auto" backend can tell
    that earlier steps have run. Any other `Exception` comes before the first step.
    """

    def __init__(
        self, program: Program, overwrites: Mapping[int, int], layouts: InputLayouts = ()
    ) -> None:
        steps, arrays, outputs = schedule_program(program, overwrites, layouts)
        buffers = [x.buffer for x in arrays]
        overwritten = [buffers[i] for i in overwrites.values()]
        self._table = StepTable(inline_short_loops(steps), buffers, overwritten)
        self._bind_arrays = _BindArrays(self._table.bind_address)
        self._drive = _Driver(self._table.driver_address)
        self._fallbacks = fallback_runners(self._table)
        self._new_arrays = [(x.shape, x.dtype) for x in arrays[len(program.inputs) :]]
        self._output_indices = [i + 1 for i in outputs]  # a call's arrays start with the arena
        self._arenas = _arenas.setdefault(None, _Arenas())
        self._compile_variant = functools.partial(Executable, program, overwrites)
        self._variants: dict[InputLayouts, Executable] = {}

    def __call__(self, *inputs: Any) -> list[Any]:
        # This is most of the time of a small call, so it is written out with no helpers.
        table = self._table
        empty = np.empty
        try:
            idle = self._arenas.pop()
        except IndexError:
            idle = None
        if idle is None or len(idle[0]) < table.arena_bytes:
            del idle  # free the small arena before allocating the larger one
            idle = _new_arena(table.arena_bytes)
        try:
            arena, registers = idle
            arrays = (arena, *inputs, *[empty(shape, dtype) for shape, dtype in self._new_arrays])
            if self._bind_arrays(arrays, registers):  # true if they are all contiguous
                if table.is_threaded:
                    start_pool()
                try:
                    row = self._drive(registers, table.start, PROCESS_ADDRESS)
                    while row != table.end:
                        run, row = self._fallbacks[row]
                        run(arrays)
                        row = self._drive(registers, row, PROCESS_ADDRESS)
                except Exception as error:
                    error._midway = True  # type: ignore[attr-defined]
                    raise
                return [arrays[i] for i in self._output_indices]
        finally:
            self._arenas.append(idle)
        del arena, arrays, idle  # so that the second attempt can reuse or free this memory
        return self._call_with_strided(list(map(np.asarray, inputs)))

    def _call_with_strided(self, inputs: list[np.ndarray]) -> list[Any]:
        """Run on inputs that are not all contiguous.

        Large inputs are read where they are, by a variant that is compiled for their strides. The
        other inputs are copied.
        """
        all_strides = enumerate(map(_strides_to_compile_for, inputs))
        layouts = tuple([(index, strides) for index, strides in all_strides if strides])
        is_new = layouts and layouts not in self._variants
        if is_new and len(self._variants) < _MAX_LAYOUT_VARIANTS:
            self._variants[layouts] = self._compile_variant(layouts)
        executable = self
        if layouts in self._variants:
            executable = self._variants[layouts]
            for index, strides in layouts:
                # Pass the contiguous memory from the first element to the last.
                x = inputs[index]
                count = span_bytes(x.shape, strides) // x.itemsize + 1
                inputs[index] = as_strided(x, (count,), (x.itemsize,))
        return executable(*[np.asarray(x, order="C") for x in inputs])


def _strides_to_compile_for(x: np.ndarray) -> Ints | None:
    """Return an input's strides, or `None` if it is contiguous or should be copied."""
    if x.flags.c_contiguous or x.nbytes < LARGE_BYTES:
        return None
    strides = tuple([stride if n > 1 else 0 for n, stride in zip(x.shape, x.strides)])
    is_usable = all(stride >= 0 and stride % x.itemsize == 0 for stride in strides)
    return strides if is_usable else None


def _new_arena(size: int) -> tuple[np.ndarray, int]:
    """Return a new arena and its address. Its first word is the register that is always 0."""
    arena = aligned_empty((size,), np.uint8)
    arena[:WORD_BYTES] = 0
    return arena, arena.ctypes.data
