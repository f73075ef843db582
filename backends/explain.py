"""`ua.debug.fusion_report`, which shows users what the native compiler makes of a graph.

It stands outside `native/` so that importing the `debug` facade loads no backend.
"""

from unified_api.errors import ArgumentTypeError, ShapeError
from unified_api.tracing.graph import Graph


def fusion_report(graph: Graph, *, loops: bool = False) -> str:
    """Describe what `backend="native"` fuses in a graph, and what it leaves to NumPy.

    Args:
        graph: A graph in which every size is known, as `f.trace(*args)` returns.
        loops: Whether to show the code of each fused kernel after its line.

    Returns:
        A text that counts the kernels, and then has one line for each step of a call.

    Raises:
        ArgumentTypeError: If `graph` is not a `Graph`.
        ShapeError: If the graph was traced with an unknown size.

    Example:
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
