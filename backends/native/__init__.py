"""The native backend: NumPy for single ops, and graphs as machine code."""

import sys
from collections.abc import Mapping, Sequence

from unified_api.backends.numpy import NumPyBackend
from unified_api.core import Attrs, Backend, Kernel, Op, Program, TensorSpec, get_backend
from unified_api.core.backend import kernel_for
from unified_api.errors import BackendError

__all__ = ["NativeBackend"]


class NativeBackend(Backend):
    """Runs on NumPy's arrays. LLVM is loaded for the first graph."""

    name = "native"
    array_types = NumPyBackend.array_types

    def supports(self, op: Op) -> bool:
        return True  # so that it takes a definition only where NumPy would, or where that fuses

    def kernel(self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Kernel:
        return kernel_for(get_backend("numpy"), op, specs, attrs)

    def compile(self, program: Program) -> Kernel:
        return self._overwriting(program, {})

    def _overwriting(self, program: Program, overwrites: Mapping[int, int]) -> Kernel:
        if sys.platform == "win32":
            raise BackendError("native code does not run on Windows; use backend='numpy' or 'jax'")
        from unified_api.backends.native.runtime.executable import Executable

        return Executable(program, overwrites)
