"""Compiles a program to native code, and calls it.

A call takes an *arena*, one block of memory for all its temporaries, and allocates its outputs. It
then starts the *driver*, machine code that runs the program's table of steps. The driver returns to
Python only when it is done, when a step needs a NumPy kernel, or when a signal handler raises.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any, final

import numpy as np
from numpy.lib.stride_tricks import as_strided

from unified_api.backends.native.codegen.emit_driver import NOT_CONTIGUOUS
from unified_api.backends.native.ir.lazy_arrays import span_bytes
from unified_api.backends.native.rules.programs import InputLayouts, schedule_program
from unified_api.backends.native.runtime.builtin_functions import builtin_function
from unified_api.backends.native.runtime.fallback import fallback_runners
from unified_api.backends.native.runtime.step_table import StepTable
from unified_api.backends.native.runtime.thread_pool import PROCESS_ADDRESS, start_pool
from unified_api.backends.native.schedule.inlining import inline_short_loops
from unified_api.backends.numpy.arenas import Arena, idle_arenas, reserve
from unified_api.core import Ints, Program
from unified_api.core.spec import LARGE_BYTES

# The most layouts of inputs that get code of their own. Inputs in any further layout are copied.
_MAX_LAYOUT_VARIANTS = 4


@final
class Executable:
    """A compiled program, which is called with its input arrays and returns a tuple of outputs.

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
        driver = self._table.driver
        self._drive = builtin_function(driver.address, PROCESS_ADDRESS, driver)
        self._fallbacks = fallback_runners(self._table)
        self._new_arrays = [(x.shape, x.dtype) for x in arrays[len(program.inputs) :]]
        positions = [i + 1 for i in outputs]  # a call's arrays start with the arena
        self._pick_outputs = _tuple_getter(positions)
        reserve(self, self._table.arena_bytes)
        self._compile_variant = functools.partial(Executable, program, overwrites)
        self._variants: dict[InputLayouts, Executable] = {}

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        # This is much of the time of a small call, so the usual path calls no Python function.
        table = self._table
        if table.is_threaded:
            start_pool()
        try:
            arena = idle_arenas.pop()
        except IndexError:
            arena = Arena()
        try:
            memory = arena.memory
            if len(memory) < table.arena_bytes:
                del memory  # so that the arena can free it
                memory = arena.at_least(table.arena_bytes)
            arrays = (memory, *inputs, *starmap(np.empty, self._new_arrays))
            try:
                row = self._drive(arrays, table.start)
                while row != table.end and row != NOT_CONTIGUOUS:
                    run, row = self._fallbacks[row]
                    run(arrays)
                    row = self._drive((memory,), row)  # the other registers are still set
            except Exception as error:
                error._midway = True  # type: ignore[attr-defined]
                raise
        finally:
            idle_arenas.append(arena)
        if row != NOT_CONTIGUOUS:
            return self._pick_outputs(arrays)
        del memory, arrays  # so that the second attempt can reuse or free this memory
        return self._call_with_strided(list(map(np.asarray, inputs)))

    def _call_with_strided(self, inputs: list[np.ndarray]) -> Sequence[Any]:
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


def _tuple_getter(positions: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Like `operator.itemgetter`, but the result is a tuple however many positions there are."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    first = positions[0] if positions else 0
    return operator.itemgetter(slice(first, first + len(positions)))
