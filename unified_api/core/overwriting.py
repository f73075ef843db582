"""Lending variables' own memory to a compiled program, which writes their next values over it."""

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
    """Stands for a variable's value during a call. Another thread that reads it has to wait."""

    __slots__ = ("array", "lock", "process", "spec")

    def __init__(self, array: Array, spec: TensorSpec, lock: Any, process: int) -> None:
        self.array, self.spec, self.lock, self.process = array, spec, lock, process

    @property
    def _data(self) -> Array:
        # A signal handler takes the lock again, and in a forked child the call never ends.
        with self.lock if self.process == os.getpid() else threading.Lock():
            return np.array(self.array)

    def holders(self) -> int:
        return sys.getrefcount(self.array)


_ALONE = _Loan(np.empty(0), TensorSpec((0,), bool), None, 0).holders()


def call_overwriting(
    kernel: Kernel,
    backend: Backend,
    given: Tensors,
    variables: Sequence[Cell],
    written: Sequence[int],
) -> list[Array]:
    """Call a kernel on some tensors and variables, assign its last outputs, and give the others."""
    native, lock, process = backend.array_types, threading.RLock(), os.getpid()
    arrays = [x._data for x in given] + [variable._value._data for variable in variables]
    arrays = [x if type(x) in native else backend.accept(x) for x in arrays]
    places = [len(given) + i for i in written]
    loans: Any = {
        i: _Loan(arrays[i], variables[i - len(given)].spec, lock, process) for i in places
    }
    with lock:
        try:
            for i, loan in loans.items():
                variables[i - len(given)]._value, arrays[i] = loan, None
                if loan.holders() > _ALONE or not _is_own(loan.array):
                    loan.array = np.array(loan.array, order="C")
                arrays[i] = loan.array
            results = all_unaliased(kernel(*arrays), given)
            for loan, result in zip(loans.values(), results[len(results) - len(loans) :]):
                loan.array = result
        finally:
            for i, loan in loans.items():
                if (variable := variables[i - len(given)])._value is loan:
                    variable._value = Tensor(loan.array, loan.spec)
    return list(results[: len(results) - len(loans)])


def _is_own(array: Array) -> bool:
    if type(array) is not np.ndarray or weakref.getweakrefcount(array):
        return False
    flags = array.flags
    return flags.owndata and flags.writeable and flags.c_contiguous
