"""`TracingContext`, which makes a `Graph`, and `trace`, which runs a function in one."""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self, final

from unified_api.core import Cell, Tensor, Tensors, TensorSpec, other_threads
from unified_api.core.context import contained, run_under
from unified_api.core.static import SLOT, Template, split
from unified_api.errors import ArgumentTypeError, TraceError
from unified_api.ops.tensor.conversion import arrays_to_tensors, to_tensor
from unified_api.ops.tensor.idle_gradient import idle_positions
from unified_api.tracing.assumptions import Assumptions, repeats_of
from unified_api.tracing.builder import Builder, simplify
from unified_api.tracing.graph import Graph, Parameter


@final
class TracingContext(Builder):
    """Records ops in place of running them. This is the builder under `function`.

    >>> with ua.TracingContext("double") as context:
    ...     x = context.add_parameter(ua.TensorSpec(None, ua.float32), name="x")
    ...     y = x + x
    >>> context.finalize(y)(2.0)
    Tensor(4., dtype=float32)
    """

    _nested = False
    _entered = 0  # how many traces users have asked for; a test in a traced mode must add to it

    def __init__(self, name: str = "graph") -> None:
        super().__init__(name)
        self._parameters: list[Parameter] = []

    def add_parameter(
        self, spec: TensorSpec, name: str | None = None, attrs: Mapping[str, object] | None = None
    ) -> Tensor:
        """A new input of the graph. `attrs` are notes that the graph keeps and does not read."""
        if not isinstance(spec, TensorSpec):
            raise ArgumentTypeError(f"add_parameter needs a ua.TensorSpec, got {spec!r}")
        name = f"x{len(self._parameters)}" if name is None else name
        self._parameters.append(Parameter(name, spec, MappingProxyType(dict(attrs or {}))))
        return self._input(spec)

    def finalize(self, *results: object) -> Graph:
        """The graph that gives these results: one tree of tensors, or several as a tuple."""
        return self._finalize(results[0] if len(results) == 1 else results or None)

    def _finalize(self, results: object, arguments: Template | None = None) -> Graph:
        with self:  # arrays among the results become its constants
            template, tensors = split(arrays_to_tensors(results), Tensor)
        program = simplify(self._program(list(map(to_tensor, tensors))))
        arguments = arguments or split(((SLOT,) * len(self._parameters), {})).template
        captures = tuple(tensor for tensor, _ in self._captures.values())
        reads: Any = tuple(self._first_values)
        writes: Any = tuple(self._writes)
        graph = Graph(
            name=self.name,
            parameters=tuple(self._parameters),
            _program=program,
            _arguments=arguments,
            _results=template,
            _captures=captures,
            _reads=reads,
            _writes=writes,
            _idle=idle_positions(tensors),
            _assignments_refuse_gradients=True,
            _assumptions=self._assumed(captures),
        )
        self._close()
        return graph

    def _assumed(self, captures: Tensors) -> Assumptions | None:
        positions = {x: index for index, x in enumerate(self._arguments)}
        watched = tuple([positions.get(x, x) for x in self._watched]) if positions else ()
        if not watched and not self._unrecorded:
            return None
        assert self._outside is not None
        inputs = (*self._arguments.values(), *captures)
        repeats = run_under(self._outside, repeats_of, watched, inputs)
        return Assumptions(watched, repeats, tuple(self._unrecorded))

    def __enter__(self) -> Self:
        TracingContext._entered += not self._nested
        return super().__enter__()


@final
class _OtherThreads:
    """Notes what they make of variables while a trace is open, which it would take for constant."""

    def __init__(self) -> None:
        self.stale: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def _missed_read(self, variable: Cell, value: Tensor) -> None:
        self.stale[id(value)] = value

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        if any(id(x) in self.stale for x in inputs):
            self.stale.update({id(y): y for y in outputs})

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
    """The graph of a function of one tensor for each spec. It may close over outer traces."""
    context = TracingContext(name)
    context._nested = True

    def record() -> Graph:
        other_threads.join(threads := _OtherThreads())
        with context:
            parameters = map(context.add_parameter, specs, names or itertools.repeat(None))
            graph = context._finalize(function(*parameters), arguments)
        other_threads.leave(threads)
        if any(id(x) in threads.stale for x in graph._captures):
            raise TraceError(
                f"the trace of {name!r} uses what another thread computed from a variable, so it "
                "would keep the value that the variable has now. Read it in the traced thread."
            )
        return graph

    try:
        graph = contained(record)
    finally:
        context._close()
    context._refuse_kept_variables()
    return graph
