"""The native backend: NumPy for single ops, and graphs as machine code."""

from collections.abc import Mapping, Sequence

from unified_api.backends.numpy import NumPyBackend
from unified_api.core import Attrs, Backend, Kernel, Op, Program, TensorSpec, get_backend
from unified_api.core.backend import kernel_for
from unified_api.errors import ArgumentTypeError, ShapeError
from unified_api.tracing.graph import Graph

__all__ = ["NativeBackend", "fusion_report"]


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
        from unified_api.backends.native.executable import Executable

        return Executable(program, overwrites)


def fusion_report(graph: Graph, *, loops: bool = False) -> str:
    """What `backend="native"` fuses in a graph, and what it leaves to NumPy, a step to a line.

    With `loops`, the code of each fused kernel follows its line.

    >>> graph = ua.function(lambda x: ua.sum(ua.exp(x) * x)).trace(np.ones(100))
    >>> print(ua.debug.fusion_report(graph))
    kernels: 1 native, 0 on NumPy
    fused over 100: exp, multiply, reduce add
    """
    from unified_api.backends.native.programs import schedule
    from unified_api.backends.native.report import describe

    if not isinstance(graph, Graph):
        raise ArgumentTypeError(
            f"fusion_report needs a graph, as `f.trace(*args)` gives, not {graph!r}"
        )
    if not graph._program.settled:
        raise ShapeError("fusion_report needs every size; trace with arrays, or specs with no None")
    return describe(schedule(graph._program, graph._overwrites)[0], loops)
