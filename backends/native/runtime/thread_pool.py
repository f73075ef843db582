"""Starts the worker threads that share a step's tasks with the calling thread.

The workers run only machine code, which `codegen/emit_thread_pool.py` writes, and never hold the
GIL. They are made with CPython's C functions for threads and locks, which work on every platform.
"""

import ctypes
import os
import threading

import numpy as np

from unified_api.backends.native.codegen.emit_driver import MAIN_THREAD, POOL, PROCESS_WORDS
from unified_api.backends.native.codegen.emit_thread_pool import (
    FIRST_WORKER,
    LOCK,
    WORDS_PER_WORKER,
    WORKER_COUNT,
)
from unified_api.backends.native.codegen.libraries import CompiledRoutine
from unified_api.backends.native.ir.target import thread_count
from unified_api.backends.numpy.arenas import aligned_empty
from unified_api.backends.numpy.blocks import allowed_threads

_POINTER = ctypes.c_void_p
_allocate_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong, _POINTER, _POINTER)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_thread_ident = ctypes.PYFUNCTYPE(ctypes.c_ulong)(("PyThread_get_thread_ident", ctypes.pythonapi))
_WAIT = 1  # CPython's flag for a blocking acquire
_STACK_BYTES = 1 << 23  # LAPACK needs far more than a user may have chosen for Python's threads

# What the driver needs to know about the threads of this process. Like the pool's state, it may be
# in use on a daemon thread while the interpreter exits, and so is never freed.
_process = np.zeros(PROCESS_WORDS, np.uint64)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_process))
PROCESS_ADDRESS = _process.ctypes.data


def start_pool(worker: CompiledRoutine) -> None:
    """Start the threads on the routine `worker`, unless they are running."""
    if _process[POOL]:
        return
    # A forked child may be allowed fewer threads than its programs were compiled for.
    workers = min(thread_count(), allowed_threads()) - 1
    state = aligned_empty((FIRST_WORKER + WORDS_PER_WORKER * workers,), np.uint64)
    state[:] = 0
    state[WORKER_COUNT] = workers
    # The workers outlive the interpreter, so their state and their code must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((state, worker)))
    for index in range(workers):
        lock = _allocate_lock()
        _acquire_lock(lock, _WAIT)  # so that the worker sleeps when it tries to take the lock
        state[FIRST_WORKER + WORDS_PER_WORKER * index + LOCK] = lock
    if not _process[POOL]:  # another thread may have started a pool in the meantime
        _process[POOL] = state.ctypes.data
        users_stack_bytes = threading.stack_size(_STACK_BYTES)
        try:
            for _ in range(workers):
                _start_thread(worker.address, state.ctypes.data)
        finally:
            threading.stack_size(users_stack_bytes)


def _main_thread_ident() -> int:
    """Return the identifier that machine code gets on Python's main thread."""
    main_thread = threading.main_thread()
    # gevent makes `ident` the id of a greenlet, so ask the system if this is the main thread. After
    # a fork `native_id` may be stale, but on Linux the main thread has the process's id.
    if threading.get_native_id() in (main_thread.native_id, os.getpid()):
        return int(_thread_ident())
    return main_thread.ident or 0


def _reset_process() -> None:
    """Note the main thread, and that there are no workers. Threads do not survive a fork."""
    _process[MAIN_THREAD] = _main_thread_ident()
    _process[POOL] = 0


_reset_process()
os.register_at_fork(after_in_child=_reset_process)
