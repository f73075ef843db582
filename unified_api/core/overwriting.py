"""Letting a compiled program update variables in place, by lending it their own arrays.

That saves a training step from allocating a second copy of every weight. Tensors are immutable, so
an array is lent only if nothing but the variable refers to it. Otherwise the program gets a copy.
"""

import os
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any, final

import numpy as np

from unified_api.core.backend import Backend, Kernel
from unified_api.core.memory import all_unaliased
from unified_api.core.spec import TensorSpec
from unified_api.core.tensor import Array, Cell, Tensor, Tensors


@final
class _Loan:
    """What a variable holds in place of a tensor while its array is lent to a program.

    Another thread that reads the variable waits until the call ends, and gets a copy of the array.
    """

    __slots__ = ("array", "lock", "process", "spec")

    def __init__(self, array: Array, spec: TensorSpec, lock: Any, process: int) -> None:
        self.array = array
        self.spec = spec
        self.lock = lock  # reentrant, so that a signal handler in the calling thread can read
        self.process = process

    @property
    def _data(self) -> Array:
        # In a forked child the call never ends, so there is nothing to wait for.
        with self.lock if self.process == os.getpid() else threading.Lock():
            return np.array(self.array)

    def reference_count(self) -> int:
        return sys.getrefcount(self.array)


# The reference count of an array that only its loan holds, which depends on Python's version.
_UNSHARED = _Loan(np.empty(0), TensorSpec((0,), bool), None, 0).reference_count()


def call_overwriting(
    kernel: Kernel,
    backend: Backend,
    given: Tensors,
    variables: Sequence[Cell],
    written: Sequence[int],
) -> list[Array]:
    """Call a kernel that may overwrite some variables' arrays, and return its other outputs.

    The kernel takes the `given` tensors and then the `variables`. Its last outputs are the new
    values of the variables whose indices are in `written`, and are assigned to them.
    """
    own_types = backend.array_types
    lock = threading.RLock()
    process = os.getpid()
    arrays = [x._data for x in given] + [variable._value._data for variable in variables]
    arrays = [x if type(x) in own_types else backend.accept(x) for x in arrays]
    first = len(given)  # the position of the first variable's array
    loans: Any = {i: _Loan(arrays[first + i], variables[i].spec, lock, process) for i in written}
    with lock:
        try:
            for i, loan in loans.items():
                # Drop our own two references to the array, so that any others can be counted.
                variables[i]._value = loan
                arrays[first + i] = None
                if loan.reference_count() > _UNSHARED or not _can_overwrite(loan.array):
                    loan.array = np.array(loan.array, order="C")
                arrays[first + i] = loan.array
            outputs = all_unaliased(kernel(*arrays), given)
            result_count = len(outputs) - len(loans)
            for loan, new_value in zip(loans.values(), outputs[result_count:]):
                loan.array = new_value
        finally:
            for i, loan in loans.items():
                if variables[i]._value is loan:  # unless it has been assigned in the meantime
                    variables[i]._value = Tensor(loan.array, loan.spec)
    return list(outputs[:result_count])


def _can_overwrite(array: Array) -> bool:
    """Return whether an array is writable, contiguous, not a view, and not weakly referenced."""
    if type(array) is not np.ndarray or weakref.getweakrefcount(array):
        return False
    flags = array.flags
    return flags.owndata and flags.writeable and flags.c_contiguous
