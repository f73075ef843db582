"""Compiling routines with LLVM, each once for as long as it is in use."""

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

from unified_api.backends.native.codegen.builder import POINTER, WORD, Function
from unified_api.backends.native.codegen.dispatch import emit_routine
from unified_api.backends.native.ir.routines import Routine


@dataclass(eq=False)
class Code:
    """A compiled routine. Its memory is freed with the last routine of its library."""

    address: int
    is_fast: bool
    library: object


_compiled: weakref.WeakValueDictionary[Routine, Code] = weakref.WeakValueDictionary()
_recent: collections.deque[Code] = collections.deque(maxlen=1024)
_libraries = itertools.count()


# Neither a fork nor the end of the process may come while another thread is inside LLVM.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class _LastAtExit:
    """Takes the lock for good once every exit handler has run, since one may wait for a compile.

    `atexit` lets go of its handlers' arguments only after the last handler has returned.
    """

    def __del__(self) -> None:
        if not sys.is_finalizing() and not threading.main_thread().is_alive():
            _lock.acquire()


atexit.register(id, _LastAtExit())


def compile_routines(
    routines: Collection[Routine], cold: Collection[Routine] = ()
) -> dict[Routine, Code]:
    """Those that are `cold` need not be fast, and take a fifth of the time to compile."""
    found: dict[Routine, Code] = {}
    missing: dict[bool, list[Routine]] = {}
    with _lock:
        for routine in routines:
            if (code := _compiled.get(routine)) and (code.is_fast or routine in cold):
                found[routine] = code
            else:
                missing.setdefault(routine not in cold, []).append(routine)
        for is_fast, group in missing.items():
            found.update(zip(group, _link(group, is_fast)))
        _compiled.update(found)
    return found


def _link(routines: Collection[Routine], is_fast: bool) -> list[Code]:
    names = [f"routine{index}" for index in range(len(routines))]
    builder = llvm.JITLibraryBuilder().add_current_process()
    builder.add_object_img(_machine(is_fast).emit_object(module_of(routines, is_fast)))
    for name in names:
        builder.export_symbol(name)
    library = builder.link(_linker(), f"unified_api{next(_libraries)}")
    _recent.extend(codes := [Code(library[name], is_fast, library) for name in names])
    return codes


def module_of(routines: Collection[Routine], is_fast: bool = True) -> Any:
    """The loops arrive vectorized, with their invariants outside, so only one pass is run."""
    needs: dict[str, str] = {}
    texts = []
    for index, routine in enumerate(routines):
        f = Function(f"routine{index}", WORD, [POINTER, WORD, WORD])
        f.needs = needs
        texts.append(f.text((emit_routine(f, routine) or f.constant(WORD, 0)).cast(WORD)))
    text = "\n".join([*needs.values(), *texts])
    if not is_fast:  # x86's quick selector would fold a scalar's load into a blend that reads more
        text = re.sub(r"= load (?!atomic)", "= load volatile ", text)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # from the stack to registers
    tuning = llvm.create_pipeline_tuning_options()
    passes.run(module, llvm.create_pass_builder(_machine(True), tuning))
    return module


@functools.cache
def _machine(optimizes: bool) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
        2 * optimizes,
        "pic",
        "small",
    )


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_machine(True), use_jit_link=True)
