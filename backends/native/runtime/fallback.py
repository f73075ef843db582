"""The steps that NumPy's kernels run, on views of a call's memory."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api.backends.native.ir.lazy_arrays import Array
from unified_api.backends.native.ir.steps import Host
from unified_api.backends.native.runtime.step_table import ARENA, Assembly
from unified_api.core import Kernel, get_backend
from unified_api.core.backend import kernel_for
from unified_api.core.source import blame

Arrays: TypeAlias = Sequence[Any]  # of one call: its arena, its inputs and those that it makes


def runners(assembly: Assembly) -> dict[int, tuple[Callable[[Arrays], None], int]]:
    """By a step's address, what runs it and the address of the next."""
    kernels: dict[Hashable, Kernel] = {}
    found = {}
    for address, (host, following) in assembly.hosts.items():
        op, attrs = host.node.op, host.node.attrs
        if (key := (op, *host.specs, *attrs.items())) not in kernels:
            kernels[key] = kernel_for(get_backend("numpy"), op, host.specs, attrs)
        found[address] = _runner(assembly, host, kernels[key]), following
    return found


def _runner(assembly: Assembly, host: Host, kernel: Kernel) -> Callable[[Arrays], None]:
    op, location = host.node.op, host.node.location
    inputs, outputs = ([_finder(assembly, x) for x in xs] for xs in (host.inputs, host.outputs))

    def run(arrays: Arrays) -> None:
        given = [find(arrays) for find in inputs]
        try:  # a user's code may keep what it is given
            results = kernel(*(map(np.array, given) if op.host else given))
        except Exception as error:
            blame(error, location)
            raise
        for find, result in zip(outputs, results if op.multiple else [results]):
            find(arrays)[...] = result

    return run


def _finder(assembly: Assembly, view: Array) -> Callable[[Arrays], np.ndarray]:
    """A NumPy view keeps its memory alive, as a bare address would not."""
    shape, dtype, strides, root = view.shape, view.dtype, view.term.strides, view.buffer.root()
    register, offset = assembly.operand((root, view.term.offset))
    while root.rows:
        root = root.rows.buffer.root()
    constant, (owner, start) = root.constant, assembly.operand((root, 0))
    offset -= 0 if constant is None else start

    def find(arrays: Arrays) -> np.ndarray:
        memory, moved = np.asarray(arrays[owner - ARENA]) if constant is None else constant, 0
        if register != owner:  # it is in a loop's row
            words = arrays[0][: 8 * register + 8].view(np.int64)
            moved = int(words[register] - words[owner])
        return np.ndarray(shape, dtype, memory, offset + moved, strides)

    return find if view.size else lambda arrays: np.empty(shape, dtype)
