"""Runs the steps that have no native code, by calling NumPy kernels on views of a call's memory.

The step table gives each address as a *register* plus an offset. The registers are the first words
of the *arena*, the block of memory that holds a call's temporaries.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api.backends.native.ir.target import WORD_BYTES
from unified_api.backends.native.runtime.images import (
    ARENA_REGISTER,
    FallbackRow,
    PlacedView,
    StepTable,
    constant_register,
)
from unified_api.core import Kernel, get_backend
from unified_api.core.backend import kernel_for
from unified_api.core.source import blame

# The arena, the inputs and the new outputs of one call, in the order of their registers.
_CallArrays: TypeAlias = Sequence[Any]
_Runner: TypeAlias = Callable[[_CallArrays], None]


def fallback_runners(
    table: StepTable, rows: Sequence[FallbackRow]
) -> dict[int, tuple[_Runner, int]]:
    """Map the address of each row that needs NumPy to its runner and the next row's address."""
    kernels: dict[Hashable, Kernel] = {}
    runners = {}
    for step in rows:
        op, attrs = step.node.op, step.node.attrs
        key = (op, *step.input_specs, *attrs.items())
        if key not in kernels:
            kernels[key] = kernel_for(get_backend("numpy"), op, step.input_specs, attrs)
        runner = _runner(table, step, kernels[key])
        runners[table.address_of(step.position)] = runner, table.address_of(step.next_position)
    return runners


def _runner(table: StepTable, step: FallbackRow, kernel: Kernel) -> _Runner:
    """Return a function that calls the kernel, and copies its results to the step's outputs."""
    op, location = step.node.op, step.node.location
    input_finders = [_view_finder(table, x) for x in step.inputs]
    output_finders = [_view_finder(table, y) for y in step.outputs]

    def run(arrays: _CallArrays) -> None:
        inputs = [find(arrays) for find in input_finders]
        try:
            if op.host:  # a user's code may keep its arguments, while the arena is reused
                inputs = [np.array(x) for x in inputs]
            results = kernel(*inputs)
        except Exception as error:
            blame(error, location)
            raise
        for find, result in zip(output_finders, results if op.multiple else [results]):
            find(arrays)[...] = result

    return run


def _view_finder(table: StepTable, view: PlacedView) -> Callable[[_CallArrays], np.ndarray]:
    """Return a function that gives a view as a NumPy array, during a call.

    The array is built on the array that owns the memory, and not on a bare address, so that it
    keeps that memory alive.
    """
    spec, strides, register, offset, owner = view
    shape, dtype = spec.dims, spec.dtype
    constant = table.constants[constant_register(owner)] if owner < 0 else None

    def find(arrays: _CallArrays) -> np.ndarray:
        memory = np.asarray(arrays[owner - ARENA_REGISTER]) if constant is None else constant
        row_offset = 0
        if register != owner:  # the view is in a loop's current row
            arena = arrays[0]
            registers = arena[: WORD_BYTES * (register + 1)].view(np.int64)
            start = registers[owner] if constant is None else constant.ctypes.data
            row_offset = int(registers[register] - start)
        return np.ndarray(shape, dtype, memory, offset + row_offset, strides)

    return find if spec.size else lambda arrays: np.empty(shape, dtype)
