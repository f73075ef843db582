"""Starts the worker threads that share a step's tasks with the calling thread.

The workers run only machine code, which `codegen/emit_thread_pool.py` writes, and never hold the
GIL. They are made with CPython's C functions for threads and locks, which work on every platform.
"""

import ctypes
import functools
import os

import numpy as np

from unified_api.backends.native.codegen.emit_thread_pool import (
    FIRST_WORKER,
    LOCK,
    WORDS_PER_WORKER,
    WORKER_COUNT,
)
from unified_api.backends.native.codegen.jit import compile_routines
from unified_api.backends.native.ir.routines import Builtin
from unified_api.backends.native.ir.target import thread_count
from unified_api.backends.numpy.blocks import allowed_threads
from unified_api.backends.numpy.buffers import aligned_empty

_POINTER = ctypes.c_void_p
_allocate_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong, _POINTER, _POINTER)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_WAIT = 1  # CPython's flag for a blocking acquire


@functools.cache
def pool_address() -> int:
    """Return the address of the pool's shared state. The first call starts the workers."""
    # A forked child may be allowed fewer threads than its programs were compiled for.
    workers = min(thread_count(), allowed_threads()) - 1
    state = aligned_empty((FIRST_WORKER + WORDS_PER_WORKER * workers,), np.uint64)
    state[:] = 0
    state[WORKER_COUNT] = workers
    worker = compile_routines([Builtin.WORKER], cold=[Builtin.WORKER])[Builtin.WORKER]
    # The workers outlive the interpreter, so their state and their code must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((state, worker)))
    for index in range(workers):
        lock = _allocate_lock()
        _acquire_lock(lock, _WAIT)  # so that the worker sleeps when it tries to take the lock
        state[FIRST_WORKER + WORDS_PER_WORKER * index + LOCK] = lock
    for _ in range(workers):
        _start_thread(worker.address, state.ctypes.data)
    return state.ctypes.data


# Threads do not survive a fork, so a child starts a pool of its own.
os.register_at_fork(after_in_child=pool_address.cache_clear)
