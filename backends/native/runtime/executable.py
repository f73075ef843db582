"""Compiles a program to native code, and calls it.

A call takes an *arena*, one block of memory for all its temporaries, and allocates its outputs. It
then starts the *driver*, machine code that runs the program's table of steps. The driver returns to
Python only when it is done, when a step needs a NumPy kernel, or when a signal handler raises.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, final

import numpy as np
from numpy.lib.stride_tricks import as_strided

from unified_api.backends.native.codegen.emit_driver import NOT_CONTIGUOUS
from unified_api.backends.native.runtime.builtin_functions import builtin_function
from unified_api.backends.native.runtime.fallback import fallback_runners
from unified_api.backends.native.runtime.images import ProgramImage, StepTable
from unified_api.backends.native.runtime.stored_images import stored_or_compiled
from unified_api.backends.native.runtime.thread_pool import PROCESS_ADDRESS, start_pool
from unified_api.backends.numpy.arenas import Arena, idle_arenas, reserve
from unified_api.core import Ints, Kernel, Program
from unified_api.core.spec import LARGE_BYTES
from unified_api.tracing.guards.lookups import define_function

if TYPE_CHECKING:
    from unified_api.backends.native.rules.programs import InputLayouts

# The most layouts of inputs that get code of their own. Inputs in any further layout are copied.
_MAX_LAYOUT_VARIANTS = 4

# The usual case of `Executable.__call__`, with a variable for each array. Building tuples of any
# length takes as long as all the rest of a tiny call.
_UNROLLED_CALL = """
def generated({inputs}):
    try:
        arena = idle_arenas.pop()
    except IndexError:
        return call({inputs})
    try:
        array0 = arena.memory
        if len(array0) >= arena_bytes:
            {allocations}
            arrays = ({arrays})
            try:
                row = drive(arrays, start)
            except Exception as error:
                error._midway = True
                raise
            if row == NOT_CONTIGUOUS:
                {copies_of_small_inputs}
                arrays = ({arrays})
                row = None
            if row == end or run_from(arrays, row) == end:
                return ({outputs})
    finally:
        idle_arenas.append(arena)
    array0 = arrays = None
    return call({inputs})
"""


@final
class Executable:
    """A compiled program, which is called with its input arrays and returns its outputs.

    `overwrites` maps the position of an output to the position of an input that it is written
    over, once nothing can fail. `layouts` gives the strides of the inputs that are not row-major.

    An error that a step raises gets the attribute `_midway`, so that the "auto" backend can tell
    that earlier steps have run. Any other `Exception` comes before the first step.
    """

    def __init__(
        self, program: Program, overwrites: Mapping[int, int], layouts: InputLayouts = ()
    ) -> None:
        def compile_image() -> ProgramImage:
            from unified_api.backends.native.runtime import compiling  # slow to import

            return compiling.compile_image(program, overwrites, layouts)

        image = stored_or_compiled(program, [list(overwrites.items()), layouts], compile_image)
        self._table = StepTable(image)
        self._drive = builtin_function(image.driver.address, PROCESS_ADDRESS, image.driver)
        self._fallbacks = fallback_runners(self._table, image.fallbacks)
        self._new_arrays = image.new_arrays
        self._output_positions = [i + 1 for i in image.outputs]  # the arena comes first in a call
        self._input_specs = program.input_specs
        reserve(self, self._table.arena_bytes)
        self._compile_variant = functools.partial(Executable, program, overwrites)
        self._variants: dict[InputLayouts, Executable] = {}

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        table = self._table
        if table.worker:
            start_pool(table.worker)
        try:
            arena = idle_arenas.pop()
        except IndexError:
            arena = Arena()
        try:
            memory = arena.at_least(table.arena_bytes)
            arrays = (memory, *inputs, *[np.empty(*spec) for spec in self._new_arrays])
            row = self._run_from(arrays, None)
        finally:
            idle_arenas.append(arena)
        if row != NOT_CONTIGUOUS:
            return [arrays[i] for i in self._output_positions]
        del memory, arrays  # so that the second attempt can reuse or free this memory
        return self._call_with_strided(list(map(np.asarray, inputs)))

    def _run_from(self, arrays: tuple[Any, ...], row: int | None) -> int:
        """Run the table to its end and return that row, or else return `NOT_CONTIGUOUS`.

        `row` is what the driver has returned for these arrays, or `None` if it has not seen them.
        """
        try:
            if row is None:  # the driver checks the arrays, so it must come before any fallback
                row = self._drive(arrays, self._table.start)
            while row in self._fallbacks:
                run, next_row = self._fallbacks[row]
                run(arrays)
                row = self._drive(arrays[:1], next_row)  # the registers hold the other addresses
        except Exception as error:
            error._midway = True  # type: ignore[attr-defined]
            raise
        return row

    def unrolled(self) -> Kernel:
        """Return a function that does the same as this executable, with less overhead in Python."""
        table = self._table
        if table.worker:  # such a call is long, and may have to start the thread pool
            return self
        objects = {
            "__name__": __name__,
            "NOT_CONTIGUOUS": NOT_CONTIGUOUS,
            "arena_bytes": table.arena_bytes,
            "asarray": np.asarray,
            "call": self,
            "drive": self._drive,
            "empty": np.empty,
            "end": table.end,
            "idle_arenas": idle_arenas,
            "run_from": self._run_from,
            "start": table.start,
        }
        copies = [
            f"array{position} = asarray(array{position}, order='C')"
            for position, spec in enumerate(self._input_specs, 1)
            if math.prod(spec.dims) * spec.dtype.itemsize < LARGE_BYTES
        ]
        first_new = 1 + len(self._input_specs)
        allocations = []
        for position, (shape, dtype) in enumerate(self._new_arrays, first_new):
            objects[f"dtype{position}"] = dtype
            allocations.append(
                f"array{position} = empty({tuple(map(int, shape))}, dtype{position})"
            )
        source = _UNROLLED_CALL.format(
            inputs=_variables(range(1, first_new)),
            allocations="; ".join(allocations),
            copies_of_small_inputs="; ".join(copies),
            arrays=_variables(range(first_new + len(allocations))),
            outputs=_variables(self._output_positions),
        )
        return define_function(source, objects)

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
                span = sum([(size - 1) * stride for size, stride in zip(x.shape, strides)])
                count = span // x.itemsize + 1
                inputs[index] = as_strided(x, (count,), (x.itemsize,))
        return executable(*[np.asarray(x, order="C") for x in inputs])


def _variables(positions: Iterable[int]) -> str:
    """Return the variables of these arrays in an unrolled call, each followed by a comma."""
    return "".join([f"array{position}, " for position in positions])


def _strides_to_compile_for(x: np.ndarray) -> Ints | None:
    """Return an input's strides, or `None` if it is contiguous or should be copied."""
    if x.flags.c_contiguous or x.nbytes < LARGE_BYTES:
        return None
    strides = tuple([stride if n > 1 else 0 for n, stride in zip(x.shape, x.strides)])
    is_usable = all(stride >= 0 and stride % x.itemsize == 0 for stride in strides)
    return strides if is_usable else None
