"""Compiles routines with LLVM, and caches them so that equal routines share their machine code.

A `Routine` is a hashable description of one function of machine code, such as a loop nest.
"""

import atexit
import collections
import functools
import itertools
import os
import re
import sys
import threading
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from unified_api.backends.native.codegen.builder import POINTER, WORD, FunctionBuilder
from unified_api.backends.native.codegen.dispatch import emit_routine
from unified_api.backends.native.ir.routines import Routine


@dataclass(eq=False)
class CompiledRoutine:
    """A routine's machine code, which is freed with the last routine that holds its `library`."""

    address: int
    is_optimized: bool
    library: object


# A routine stays in the cache while a program uses it, or while it is among the latest compiled.
_compiled: weakref.WeakValueDictionary[Routine, CompiledRoutine] = weakref.WeakValueDictionary()
_latest: collections.deque[CompiledRoutine] = collections.deque(maxlen=1024)
_library_numbers = itertools.count()

# Neither a fork nor the end of the process may come while another thread is inside LLVM.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class _LockAtExit:
    """Takes the lock for good, but only after the exit handlers, which may wait for a compile.

    `atexit` releases its handlers' arguments after the last handler has returned. So an instance
    that is registered as an argument is finalized at just that moment.
    """

    def __del__(self) -> None:
        if not sys.is_finalizing() and not threading.main_thread().is_alive():
            _lock.acquire()


atexit.register(id, _LockAtExit())


def compile_routines(
    routines: Collection[Routine], cold: Collection[Routine] = ()
) -> dict[Routine, CompiledRoutine]:
    """Return the machine code of each routine, from the cache if it is there.

    The `cold` routines take too little time to be worth optimizing, and so compile five times as
    fast.
    """
    found: dict[Routine, CompiledRoutine] = {}
    missing: dict[bool, list[Routine]] = {}  # by whether to optimize them
    with _lock:
        for routine in routines:
            cached = _compiled.get(routine)
            if cached and (cached.is_optimized or routine in cold):
                found[routine] = cached
            else:
                missing.setdefault(routine not in cold, []).append(routine)
        for optimize, group in missing.items():
            found.update(zip(group, _link(group, optimize)))
        _compiled.update(found)
    return found


def _link(routines: Collection[Routine], optimize: bool) -> list[CompiledRoutine]:
    """Compile routines into one library, and load it into this process."""
    names = [_symbol(index) for index in range(len(routines))]
    builder = llvm.JITLibraryBuilder().add_current_process()
    builder.add_object_img(_target_machine(optimize).emit_object(module_of(routines, optimize)))
    for name in names:
        builder.export_symbol(name)
    library = builder.link(_linker(), f"unified_api{next(_library_numbers)}")
    compiled = [CompiledRoutine(library[name], optimize, library) for name in names]
    _latest.extend(compiled)
    return compiled


def _symbol(index: int) -> str:
    return f"routine{index}"


def module_of(routines: Collection[Routine], optimize: bool = True) -> Any:
    """Return an LLVM module that defines the routines, ready to be turned into machine code."""
    module_globals: dict[str, str] = {}
    definitions = []
    for index, routine in enumerate(routines):
        f = FunctionBuilder(_symbol(index), WORD, [POINTER, WORD, WORD], module_globals)
        result = emit_routine(f, routine) or f.constant(WORD, 0)
        definitions.append(f.text(result.cast(WORD)))
    text = "\n".join([*module_globals.values(), *definitions])
    if not optimize:
        # On x86, LLVM's fast instruction selector would fold the load of a scalar into a blend,
        # which reads a whole vector and so may leave the buffer. It never folds a volatile load.
        text = re.sub(r"= load (?!atomic)", "= load volatile ", text)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.verify()
    # The emitters have already vectorized the loops and hoisted their invariants. So the only pass
    # that is needed is SROA, which moves values from the stack to registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    tuning = llvm.create_pipeline_tuning_options()
    passes.run(module, llvm.create_pass_builder(_target_machine(True), tuning))
    return module


@functools.cache
def _target_machine(optimize: bool) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=2 if optimize else 0,
        reloc="pic",
        codemodel="small",
    )


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_target_machine(True), use_jit_link=True)
