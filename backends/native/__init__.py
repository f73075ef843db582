"""The native backend, which compiles graphs to machine code with LLVM.

A program passes through these stages. Each folder imports only from the folders listed before it.

- `ir/` defines the data that the stages hand to each other.
- `passes/` rewrites a program so that it has no complex or half-precision arithmetic, and packs
  its scalar ops into vectors.
- `schedule/` decides which values are stored, fuses the stores into loop nests, and chooses the
  order, vectors and threads of each nest.
- `rules/` lowers each op by calling the scheduler. `rules/programs.py` lowers a whole program.
- `cache/` keeps compiled code on disk, for other processes.
- `codegen/` turns the description of a routine into LLVM IR, and then into machine code.
- `runtime/` encodes the steps as a table and runs it. `runtime/compiling.py` ties the stages
  together, and `runtime/executable.py` is the place to start reading.

The terms that they share:

- A *lazy array* is an expression for the element at an index. It takes no memory until it is
  stored. A *view* is a lazy array that is a single strided load from a *buffer*, a block of memory.
- A *loop nest* is a set of perfectly nested loops around straight-line code that loads, computes
  and stores. One nest usually does the work of many ops.
- A *piecewise* array, such as a `concat`, has a formula for each range of an axis. Its loads are
  *masked*, except in the nest's *interior*, the iterations that are far from any edge.
- A *step* is one thing that a compiled program does: call a routine, copy a buffer, branch, loop,
  or *fall back* to an op's NumPy kernel.
- A *routine* is a function of machine code. A call may be split into *tasks*, which threads share.
- The *driver* is the routine that runs the steps in order, without returning to Python.
- The *arena* is the one allocation that holds all the temporary buffers of a call.

`ua.debug.fusion_report(graph, loops=True)` prints the steps and loop nests of a graph.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from unified_api.backends.numpy import NumPyBackend
from unified_api.core import Attrs, Backend, Kernel, Op, Program, TensorSpec, get_backend
from unified_api.core.backend import kernel_for
from unified_api.core.collector import collector_paused
from unified_api.errors import BackendError

__all__ = ["NativeBackend"]


class NativeBackend(Backend):
    """Runs graphs as machine code, and single ops with NumPy. Its arrays are NumPy's.

    LLVM is loaded only when the first graph is compiled.
    """

    name = "native"
    array_types = NumPyBackend.array_types

    def supports(self, op: Op) -> bool:
        # Every op arrives whole. The scheduler then picks a rule, the definition or NumPy's kernel.
        return True

    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        return kernel_for(get_backend("numpy"), op, specs, attrs)

    def compile(self, program: Program) -> Kernel:
        return self._overwriting(program, {})

    def _overwriting(self, program: Program, overwrites: Mapping[int, int]) -> Kernel:
        if sys.platform == "win32":
            raise BackendError("native code does not run on Windows; use backend='numpy' or 'jax'")
        with collector_paused():
            from unified_api.backends.native.runtime.executable import Executable

            return Executable(program, overwrites)

    def _quickened(self, kernel: Any) -> Kernel:
        unrolled: Kernel = kernel.unrolled() if hasattr(kernel, "unrolled") else kernel
        return unrolled
