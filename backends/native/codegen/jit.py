"""Compiles routines with LLVM, and caches them so that equal routines share their machine code.

A `Routine` is a hashable description of one function of machine code, such as a loop nest.
"""

import collections
import functools
import re
import weakref
from collections.abc import Collection
from typing import Any

import llvmlite.binding as llvm

from unified_api.backends.native.cache import store
from unified_api.backends.native.codegen.builder import POINTER, WORD, FunctionBuilder
from unified_api.backends.native.codegen.dispatch import emit_routine
from unified_api.backends.native.codegen.libraries import (
    CompiledRoutine,
    Library,
    lock,
    symbol_of,
    target_machine,
)
from unified_api.backends.native.ir.routines import Routine

# A routine stays in memory while a program uses it, or while it is among this many that were asked
# for last. That spares each short-lived program from compiling the driver again.
_RECENT_ROUTINES = 64

_compiled: weakref.WeakValueDictionary[Routine, CompiledRoutine] = weakref.WeakValueDictionary()
_recent: collections.deque[CompiledRoutine] = collections.deque(maxlen=_RECENT_ROUTINES)


def compile_routines(
    routines: Collection[Routine], cold: Collection[Routine] = ()
) -> dict[Routine, CompiledRoutine]:
    """Return the machine code of each routine, from memory or from disk if it is there.

    The `cold` routines take too little time to be worth optimizing, and so compile five times as
    fast.
    """
    found: dict[Routine, CompiledRoutine] = {}
    missing: dict[bool, list[Routine]] = {}  # by whether to optimize them
    with lock:
        for routine in routines:
            cached = _compiled.get(routine)
            if cached and (cached.is_optimized or routine in cold):
                found[routine] = cached
            else:
                missing.setdefault(routine not in cold, []).append(routine)
        reused = list(found.values())
        for optimize, group in missing.items():
            library = _library_of(group, optimize)
            found.update({x: CompiledRoutine(library, i, optimize) for i, x in enumerate(group)})
        _compiled.update(found)
        _recent.extend([*found.values(), *reused])  # a routine that recurs is the last to go
    return found


def _library_of(routines: Collection[Routine], optimize: bool) -> Library:
    """Compile routines into one library, or read that library from disk, and load it."""
    text = _llvm_ir(routines, optimize)
    key = store.key_of(b"optimized" if optimize else b"unoptimized", text.encode())
    object_code = store.read(key)
    if object_code is None:
        object_code = target_machine(optimize).emit_object(_parse(text, optimize))
        store.write(key, object_code)
    return Library(key, object_code, len(routines))


def module_of(routines: Collection[Routine], optimize: bool = True) -> Any:
    """Return an LLVM module that defines the routines, ready to be turned into machine code."""
    return _parse(_llvm_ir(routines, optimize), optimize)


def _llvm_ir(routines: Collection[Routine], optimize: bool) -> str:
    module_globals: dict[str, str] = {}
    definitions = []
    for index, routine in enumerate(routines):
        f = FunctionBuilder(symbol_of(index), WORD, [POINTER, WORD, WORD], module_globals)
        result = emit_routine(f, routine) or f.constant(WORD, 0)
        definitions.append(f.text(result.cast(WORD)))
    text = "\n".join([*module_globals.values(), *definitions])
    if not optimize:
        # On x86, LLVM's fast instruction selector would fold the load of a scalar into a blend,
        # which reads a whole vector and so may leave the buffer. It never folds a volatile load.
        text = re.sub(r"= load (?!atomic)", "= load volatile ", text)
    return text


def _parse(text: str, optimize: bool) -> Any:
    """Return the module for some LLVM IR, after the passes that it needs."""
    module = llvm.parse_assembly(text, llvm.create_context())
    module.verify()
    if optimize:  # otherwise every load is volatile, and no pass could remove it
        # llvmlite leaks 1.5 kB with each pass builder. But a run leaves the builder with pointers
        # to freed memory, so it must not be used twice.
        options = llvm.create_pipeline_tuning_options()
        _passes().run(module, llvm.create_pass_builder(target_machine(True), options))
    return module


@functools.cache
def _passes() -> Any:
    # The emitters have already vectorized the loops and hoisted their invariants. So the only pass
    # that is needed is SROA, which moves values from the stack to registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    return passes
