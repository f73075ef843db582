"""Making a `Graph`: `TracingContext` records a `with` block, and `trace` records a function.

`Builder`, in `builder.py`, does the recording. This file names the inputs, and ties the finished
program to its trees of arguments and results, to the tensors that it captured, and to variables.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self, final

from unified_api.core import Cell, Tensor, Tensors, TensorSpec, other_threads
from unified_api.core.context import run_isolated, run_under
from unified_api.core.static import SLOT, Template, split
from unified_api.errors import ArgumentTypeError, TraceError
from unified_api.ops.tensor.conversion import arrays_to_tensors, to_tensor
from unified_api.ops.tensor.idle_gradient import idle_positions
from unified_api.tracing.assumptions import Assumptions, find_aliases
from unified_api.tracing.builder import Builder, simplify
from unified_api.tracing.graph import Graph, Parameter


@final
class TracingContext(Builder):
    """A context that records ops in place of running them, to build a graph without a function.

    Declare the inputs with `add_parameter`, apply ops to them inside a `with` block, and pass the
    results to `finalize`. The tensors and variables from outside that the block uses become part
    of the graph. `function` builds its graphs in the same way.

    Args:
        name: The graph's name, which error messages and pictures show.

    Example:
        >>> with ua.TracingContext("double") as context:
        ...     x = context.add_parameter(ua.TensorSpec(None, ua.float32), name="x")
        ...     y = x + x
        >>> context.finalize(y)(2.0)
        Tensor(4., dtype=float32)
    """

    _nested = False
    # How many traces users have started. `ua.testing` checks that a test in a traced mode traces.
    _entered = 0

    def __init__(self, name: str = "graph") -> None:
        super().__init__(name)
        self._parameters: list[Parameter] = []

    def add_parameter(
        self, spec: TensorSpec, name: str | None = None, attrs: Mapping[str, object] | None = None
    ) -> Tensor:
        """Add an input to the graph, which takes its inputs in the order in which they are added.

        Args:
            spec: The input's shape and dtype. `None` is a size, or a whole shape, that each call
                may choose.
            name: The name by which a call may pass the input. The defaults are `x0`, `x1` and so
                on.
            attrs: Notes of your own, which `graph.parameters` keeps and nothing else reads.

        Returns:
            A traced tensor that stands for the input.

        Raises:
            ArgumentTypeError: If `spec` is not a `TensorSpec`.
            TraceError: If the context is already finalized.
        """
        if not isinstance(spec, TensorSpec):
            raise ArgumentTypeError(f"add_parameter needs a ua.TensorSpec, got {spec!r}")
        name = f"x{len(self._parameters)}" if name is None else name
        self._parameters.append(Parameter(name, spec, MappingProxyType(dict(attrs or {}))))
        return self._input(spec)

    def finalize(self, *results: object) -> Graph:
        """End the trace, and return its graph.

        Args:
            results: What the graph returns: tensors, or trees of them. Several results are
                returned as a tuple, and a graph with no results returns `None`.

        Raises:
            TraceError: If the context is already finalized, or a result belongs to another trace.
        """
        if len(results) == 1:
            return self._finalize(results[0])
        return self._finalize(results or None)

    def _finalize(self, results: object, arguments: Template | None = None) -> Graph:
        """End the trace, and return the graph that gives the tree `results`.

        `arguments` is the tree `(args, kwargs)` that calls must pass, with a slot for each
        parameter. By default each parameter is one positional argument.
        """
        with self:  # so that the arrays among the results become constants of this trace
            result_template, tensors = split(arrays_to_tensors(results), Tensor)
        program = simplify(self._program(list(map(to_tensor, tensors))))
        if arguments is None:
            args = (SLOT,) * len(self._parameters)
            arguments = split((args, {})).template
        captures = tuple(tensor for tensor, _ in self._captures.values())
        reads: Any = tuple(self._first_values)
        writes: Any = tuple(self._writes)
        graph = Graph(
            name=self.name,
            parameters=tuple(self._parameters),
            _program=program,
            _arguments=arguments,
            _results=result_template,
            _captures=captures,
            _reads=reads,
            _writes=writes,
            _idle=idle_positions(tensors),
            _assignments_refuse_gradients=True,
            _assumptions=self._collect_assumptions(captures),
        )
        self._close()
        return graph

    def _collect_assumptions(self, captures: Tensors) -> Assumptions | None:
        """Return what the trace assumed about the identity of tensors, if it assumed anything."""
        positions = {parameter: index for index, parameter in enumerate(self._arguments)}
        watched = tuple([positions.get(x, x) for x in self._watched]) if positions else ()
        if not watched and not self._extracted:
            return None
        assert self._outside is not None
        inputs = (*self._arguments.values(), *captures)
        aliases = run_under(self._outside, find_aliases, watched, inputs)
        return Assumptions(watched, aliases, extracted=tuple(self._extracted))

    def __enter__(self) -> Self:
        if not self._nested:
            TracingContext._entered += 1
        return super().__enter__()


@final
class _ReadsInOtherThreads:
    """Collects the tensors that other threads compute from variables while a trace is open.

    The trace does not see those threads' ops. It would capture such a tensor as a fixed value,
    which goes stale when the variable changes. The methods are those that `core/other_threads.py`
    calls.
    """

    def __init__(self) -> None:
        # Keyed by `id`, and weak so that an id cannot outlive its tensor.
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def _missed_read(self, variable: Cell, value: Tensor) -> None:
        self.tensors[id(value)] = value

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        if any(id(x) in self.tensors for x in inputs):
            self.tensors.update({id(y): y for y in outputs})

    def _missed_write(self, variable: Cell, value: Tensor) -> None:
        pass

    def _would_miss(self, x: Tensor) -> bool:
        return False


def trace(
    function: Callable[..., Any],
    specs: Sequence[TensorSpec] = (),
    name: str = "graph",
    names: Sequence[str] = (),
    arguments: Template | None = None,
) -> Graph:
    """Return the graph of a function, which may close over the tensors of enclosing traces.

    Args:
        function: Takes one tensor for each spec, and returns any tree.
        specs: The specs of the graph's parameters.
        name: The graph's name.
        names: The parameters' names, if the defaults will not do.
        arguments: The tree `(args, kwargs)` that calls of the graph must pass, with a slot for each
            parameter. By default each parameter is one positional argument.
    """
    context = TracingContext(name)
    context._nested = True

    def record() -> Graph:
        unseen_reads = _ReadsInOtherThreads()
        other_threads.join(unseen_reads)
        try:
            with context:
                parameters = map(context.add_parameter, specs, names or itertools.repeat(None))
                graph = context._finalize(function(*parameters), arguments)
        finally:
            other_threads.leave(unseen_reads)
        if any(id(x) in unseen_reads.tensors for x in graph._captures):
            raise TraceError(
                f"the trace of {name!r} uses a tensor that another thread computed from a "
                "variable, so the graph would keep the value that the variable has now. "
                "Read the variable in the thread that is being traced."
            )
        return graph

    try:
        graph = run_isolated(record)  # so that not even Ctrl-C leaves the trace current
    finally:
        context._close()
    context._check_no_variable_escaped()
    return graph
