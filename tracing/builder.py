"""`TracingContext`: ops become nodes."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, Self, final

import numpy as np

from unified_api.core.backend import get_backend
from unified_api.core.context import (
    AbstractContext,
    ImmediateContext,
    Tensors,
    current,
    scalar_array,
    scalar_key,
)
from unified_api.core.dtypes import DType
from unified_api.core.op import Attrs, Op
from unified_api.core.program import Node, Program
from unified_api.core.source import Location, user_line
from unified_api.core.spec import TensorSpec, make_spec
from unified_api.core.static import SLOT, Template, split
from unified_api.core.tensor import Placeholder, Tensor
from unified_api.core.trees import flatten
from unified_api.errors import ArgumentTypeError, TracedValueError, TraceError
from unified_api.ops.conversion import arrays_to_tensors, to_tensor
from unified_api.ops.markers import reassign, stop_gradient_op
from unified_api.ops.shapes import shape_op
from unified_api.ops.variable import Variable
from unified_api.tracing import passes
from unified_api.tracing.graph import Graph, Parameter

_NO_ATTRS: Attrs = MappingProxyType({})
_FOLD_SIZE = 1024  # a folded constant may be this large, or as large as one of its inputs
_COMPARE_SIZE = 64  # constants up to this size are merged by value


@final
class Value(Placeholder):
    """A value of a trace, as a traced tensor holds it."""

    __slots__ = ("from_shapes", "index", "known", "location", "trace")

    def __init__(
        self,
        trace: TracingContext,
        index: int,
        location: Location | None,
        known: np.ndarray | None = None,
        from_shapes: bool = False,
    ) -> None:
        self.trace = trace
        self.index = index
        self.location = location
        self.known = known
        self.from_shapes = from_shapes

    def refuse(self, wanted: str) -> NoReturn:
        if self.trace.finished:
            raise self.misplaced()
        raise TracedValueError(
            f"{wanted} needs the values of a traced tensor, which exist only when the graph runs "
            f"(at {user_line()}). Branch with ua.cond or ua.where, loop with ua.while_loop or "
            "ua.scan, look with ua.debug.print, wrap NumPy code in ua.custom_op, or debug under "
            "ua.eager()."
        )

    def misplaced(self) -> TraceError:
        state = "has finished" if self.trace.finished else "is not the current one"
        return TraceError(
            f"a tensor made at {self.location} belongs to the trace {self.trace.name!r}, which "
            f"{state}. Return it from the traced function, or keep it in a ua.Variable."
        )

    def __str__(self) -> str:
        return f"traced in {self.trace.name!r}"


@final
class TracingContext(AbstractContext):
    """Records ops in place of running them. This is the builder under `function`.

    >>> with ua.TracingContext("double") as context:
    ...     x = context.add_parameter(ua.TensorSpec(None, ua.float32), name="x")
    ...     y = x + x
    >>> context.finalize(y)(2.0)
    Tensor(4., dtype=float32)
    """

    tracing = True
    locates = True
    _entered = 0  # how many traces users have asked for; a test in a traced mode must add to it

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.finished = False
        self._nested = False  # whether it may capture the tensors of other traces
        self._outside: AbstractContext | None = None
        self._specs: list[TensorSpec] = []
        self._nodes: list[Node] = []
        self._constants: dict[int, np.ndarray] = {}
        self._known: dict[Hashable, Value] = {}
        self._parameters: dict[int, Parameter] = {}
        self._captures: dict[int, tuple[Tensor, Value]] = {}
        self._first_values: dict[Variable, Value] = {}
        self._last_values: dict[Variable, Value] = {}
        self._local: weakref.WeakKeyDictionary[Variable, Location] = weakref.WeakKeyDictionary()

    def add_parameter(
        self, spec: TensorSpec, name: str | None = None, attrs: Mapping[str, Any] | None = None
    ) -> Tensor:
        """A new input of the graph. `attrs` are notes that the graph keeps and does not read."""
        self._check_open()
        if not isinstance(spec, TensorSpec):
            raise ArgumentTypeError(f"add_parameter needs a ua.TensorSpec, got {spec!r}")
        value = self._new_value(spec, user_line())
        name = f"x{len(self._parameters)}" if name is None else name
        self._parameters[value.index] = Parameter(name, spec, MappingProxyType(dict(attrs or {})))
        return Tensor(value, spec)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        self._check_open()
        specs = op.output_specs([x.spec for x in inputs], attrs)
        values = [self._value_of(x) for x in inputs]
        from_shapes = op is shape_op or all(value.from_shapes for value in values)
        if from_shapes and (folded := self._fold(op, values, attrs, specs)) is not None:
            return folded
        location = user_line()
        results = [self._new_value(spec, location, from_shapes) for spec in specs]
        self._nodes.append(
            Node(
                op,
                tuple([value.index for value in values]),
                MappingProxyType(attrs) if attrs else _NO_ATTRS,
                tuple([value.index for value in results]),
                location,
            )
        )
        return tuple(map(Tensor, results, specs))

    def _fold(
        self, op: Op, values: Sequence[Value], attrs: Attrs, specs: Sequence[TensorSpec]
    ) -> Tensors | None:
        """The outputs as constants, if the op is cheap and certain to succeed."""
        arrays = [value.known for value in values if value.known is not None]
        if len(arrays) < len(values) or op.host or op.rebuild or op.effect:
            return None
        limit = max([_FOLD_SIZE, *(array.size for array in arrays)])
        if (op.multiple and op.transparent) or any((spec.size or 0) > limit for spec in specs):
            return None
        inputs = tuple(Tensor(array, make_spec(array.shape, array.dtype)) for array in arrays)
        try:
            outputs = ImmediateContext(get_backend("numpy")).execute(op, inputs, attrs)
        except Exception:
            if op.error is None:
                raise
            return None  # it may be in a branch that is never taken
        return tuple(self.constant(np.asarray(y._data)) for y in outputs)

    def constant(self, array: np.ndarray) -> Tensor:
        self._check_open()
        spec = make_spec(array.shape, array.dtype)
        small = array.size <= _COMPARE_SIZE
        key = (spec, array.tobytes() if small else id(array))
        value = self._known.get(key)
        if value is None or not (small or _same_bits(value.known, array)):
            value = self._known[key] = self._new_value(spec, user_line(), from_shapes=True)
            if array.flags.writeable or array.base is not None:
                array = array.copy()  # the graph must not change when the user's array does
                array.flags.writeable = False
            value.known = self._constants[value.index] = array
        return Tensor(value, spec)

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        key = scalar_key(value, dtype)
        if key not in self._known:
            self._known[key] = self.constant(scalar_array(value, dtype))._data
        return Tensor(self._known[key], make_spec((), dtype))

    def read(self, variable: Variable) -> Tensor:
        if variable not in self._last_values:
            value = self._new_value(variable.spec, user_line())
            self._first_values[variable] = self._last_values[variable] = value
        return Tensor(self._last_values[variable], variable.spec)

    def write(self, variable: Variable, value: Tensor) -> None:
        (assigned,) = self.execute(reassign, (value, self.read(variable)), _NO_ATTRS)
        self._last_values[variable] = assigned._data

    def declare(self, variable: Variable, value: Tensor) -> None:
        (first,) = self.execute(stop_gradient_op, (value,), _NO_ATTRS)
        self._last_values[variable], variable._value = first._data, first
        self._local[variable] = user_line()

    def is_recording(self, tensor: Tensor) -> bool:
        return self._outside is not None and self._outside.is_recording(tensor)

    def finalize(self, *results: Any) -> Graph:
        """The graph that gives these results: one tree of tensors, or several as a tuple."""
        return self._finalize(results[0] if len(results) == 1 else results or None)

    def _finalize(
        self, results: Any, arguments: Template | None = None, *, simplify: bool = True
    ) -> Graph:
        self._check_open()
        with self:  # arrays among the results become its constants
            template, tensors = split(arrays_to_tensors(results), Tensor)
        outputs = [self._value_of(to_tensor(x)) for x in tensors]
        first, last = self._first_values, self._last_values
        writes = tuple(variable for variable in first if last[variable] is not first[variable])
        outputs += [last[variable] for variable in writes]
        hidden = [*(value for _, value in self._captures.values()), *first.values()]
        program = Program(
            tuple(self._specs),
            (*self._parameters, *(value.index for value in hidden)),
            MappingProxyType(self._constants),
            tuple(self._nodes),
            tuple(value.index for value in outputs),
        )
        if arguments is None:
            slots = (SLOT,) * len(self._parameters)
            arguments = Template(flatten((slots, {}))[1], slots)
        graph = Graph(
            self.name,
            tuple(self._parameters.values()),
            passes.simplify(program) if simplify else program,
            arguments,
            template,
            tuple(tensor for tensor, _ in self._captures.values()),
            tuple(first),
            writes,
        )
        self._close()
        return graph

    def _refuse_kept_variables(self) -> None:
        """A variable made in the trace and kept outside it would be reset by every call."""
        if self._local:
            gc.collect()
        for location in self._local.values():
            raise TraceError(
                f"the Variable or Generator created at {location} during the trace of "
                f"{self.name!r} outlives the call, so every call would reset it. "
                "Create it outside the traced function."
            )

    def _value_of(self, x: Tensor) -> Value:
        data = x._data
        if type(data) is Value:
            if data.trace is self:
                return data
            if not self._nested:
                raise data.misplaced()
            if data.known is not None and data.known.size <= _COMPARE_SIZE and not x.spec.inexact:
                constant: Value = self.constant(data.known)._data  # so that a size stays a size
                return constant
        # A hidden input and never a constant, so that a gradient can reach it.
        if id(x) not in self._captures:
            value = self._new_value(x.spec, user_line(), type(data) is Value and data.from_shapes)
            self._captures[id(x)] = x, value
        return self._captures[id(x)][1]

    def _new_value(self, spec: TensorSpec, location: Location, from_shapes: bool = False) -> Value:
        self._specs.append(spec)
        return Value(self, len(self._specs) - 1, location, None, from_shapes)

    def _check_open(self) -> None:
        if self.finished:
            raise TraceError(
                f"the trace {self.name!r} is already finalized or has failed; "
                "use its graph, or start a new TracingContext"
            )

    def _close(self) -> None:
        self.finished, self._outside = True, None
        self._nodes, self._known, self._captures = [], {}, {}
        self._first_values, self._last_values = {}, {}

    def __enter__(self) -> Self:
        self._check_open()
        TracingContext._entered += not self._nested
        if self._outside is None and current().root is not self:
            self._outside = current()
        return super().__enter__()


def nested_context(name: str) -> TracingContext:
    """A trace for the library's own use, whose code may close over the tensors of outer ones."""
    context = TracingContext(name)
    context._nested = True
    return context


def trace(
    function: Callable[..., Any],
    specs: Sequence[TensorSpec] = (),
    name: str = "graph",
    names: Sequence[str] = (),
    arguments: Template | None = None,
    *,
    simplify: bool = True,
) -> Graph:
    """The graph of a function that takes one tensor for each spec."""
    context = nested_context(name)
    try:
        with context:
            parameters = map(context.add_parameter, specs, names or itertools.repeat(None))
            graph = context._finalize(function(*parameters), arguments, simplify=simplify)
    finally:
        context._close()
    context._refuse_kept_variables()
    return graph


def _same_bits(a: np.ndarray | None, b: np.ndarray) -> bool:
    return a is b or (a is not None and a.tobytes() == b.tobytes())
