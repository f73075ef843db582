"""Loads object code into this process with LLVM's linker, and frees it when nothing uses it.

A *library* is the machine code of the routines that were compiled together. This module imports no
emitter, so a process that finds its code in the cache on disk does not pay to import them.
"""

import atexit
import functools
import itertools
import os
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any, final

import llvmlite.binding as llvm

# A linker keeps about 10 kB for each library that it has ever loaded, until it is freed itself with
# its last library. But a linker takes about 160 kB, so several libraries share one.
_LIBRARIES_PER_LINKER = 8

# Neither a fork nor the end of the process may come while another thread is inside LLVM.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class _LockAtExit:
    """Takes the lock for good, but only after the exit handlers, which may wait for a compile.

    `atexit` releases its handlers' arguments after the last handler has returned. So an instance
    that is registered as an argument is finalized at just that moment.
    """

    def __del__(self) -> None:
        if not sys.is_finalizing() and not threading.main_thread().is_alive():
            lock.acquire()


atexit.register(id, _LockAtExit())


@final
class Library:
    """Loaded machine code, which is unloaded when this object is freed. Hold `lock` to make one.

    Attributes:
        key: The key of its entry in the cache on disk.
        object_code: What was loaded, which is also the contents of that entry.
        addresses: The address of each routine.
    """

    def __init__(self, key: str, object_code: bytes, routine_count: int) -> None:
        self.key = key
        self.object_code = object_code
        names = list(map(symbol_of, range(routine_count)))
        builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(object_code)
        for name in names:
            builder.export_symbol(name)
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_PER_LINKER)
        tracker = builder.link(linker, f"unified_api{number}")
        # The finalizer holds both, so the garbage collector cannot free the linker first.
        weakref.finalize(self, _unload, tracker, linker).atexit = False
        self.addresses: list[int] = [tracker[name] for name in names]
        loaded_libraries[key] = self


@final
@dataclass(frozen=True, eq=False)
class CompiledRoutine:
    """The machine code of one routine, which is the routine at `index` in its library."""

    library: Library
    index: int
    is_optimized: bool = True

    @property
    def address(self) -> int:
        return self.library.addresses[self.index]


loaded_libraries: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_library_numbers = itertools.count()


def symbol_of(index: int) -> str:
    """Return the name that a library gives to the routine at an index."""
    return f"routine{index}"


def _unload(tracker: Any, _linker: object) -> None:
    tracker.close()


@functools.cache
def target_machine(optimize: bool) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=2 if optimize else 0,
        reloc="pic",
        codemodel="small",
    )


@functools.lru_cache(maxsize=1)
def _linker(_generation: int) -> Any:
    return llvm.create_lljit_compiler(target_machine(True), use_jit_link=True)
