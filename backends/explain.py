"""What a compiler makes of a graph, for users to read. Importing this loads no backend."""

from unified_api.errors import ArgumentTypeError, ShapeError
from unified_api.tracing.graph import Graph


def fusion_report(graph: Graph, *, loops: bool = False) -> str:
    """What `backend="native"` fuses in a graph, and what it leaves to NumPy, a step to a line.

    With `loops`, the code of each fused kernel follows its line.

    >>> graph = ua.function(lambda x: ua.sum(ua.exp(x) * x)).trace(np.ones(100))
    >>> print(ua.debug.fusion_report(graph))
    kernels: 1 native, 0 on NumPy
    fused over 100: exp, multiply, reduce add
    """
    from unified_api.backends.native.rules.programs import schedule_program
    from unified_api.backends.native.schedule.report import describe

    if not isinstance(graph, Graph):
        raise ArgumentTypeError(
            f"fusion_report needs a graph, as `f.trace(*args)` gives, not {graph!r}"
        )
    if not graph._program.settled:
        raise ShapeError("fusion_report needs every size; trace with arrays, or specs with no None")
    return describe(schedule_program(graph._program, graph._overwrites).steps, loops)
