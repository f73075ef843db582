"""The workers that share a step's tasks with the calling thread."""

import ctypes
import functools
import os

import numpy as np

from unified_api.backends.native.codegen import emit_driver as runtime
from unified_api.backends.native.codegen.jit import compile_routines
from unified_api.backends.native.ir.routines import Builtin
from unified_api.backends.native.ir.target import thread_count
from unified_api.backends.numpy.blocks import allowed_threads
from unified_api.backends.numpy.buffers import aligned_empty

_POINTER = ctypes.c_void_p
_allocate = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start = ctypes.PYFUNCTYPE(ctypes.c_ulong, _POINTER, _POINTER)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


@functools.cache
def team() -> int:
    """The address of the words that the workers watch, which this starts."""
    workers = min(thread_count(), allowed_threads()) - 1
    words = aligned_empty((runtime.SLEEPERS + 2 * workers,), np.uint64)
    words[:] = 0
    words[runtime.WORKERS] = workers
    routines = [Builtin.WORKER]
    (code,) = compile_routines(routines, cold=routines).values()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((words, code)))  # workers outlive the interpreter
    for index in range(workers):
        words[runtime.SLEEPERS + 2 * index + 1] = lock = _allocate()
        _acquire(lock, 1)
    for _ in range(workers):
        _start(code.address, words.ctypes.data)
    return words.ctypes.data


os.register_at_fork(after_in_child=team.cache_clear)
