"""`Builder`: ops become the nodes of a program."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NoReturn, Self, TypeAlias, final

import numpy as np

from unified_api.core import Attrs, DType, ImmediateContext, Node, Op, Program, current, dtypes
from unified_api.core.attributes import NO_ATTRS
from unified_api.core.backend import DEFAULT_BACKEND
from unified_api.core.context import AbstractContext, outside_of
from unified_api.core.ended_contexts import end
from unified_api.core.lowering import merge, prune
from unified_api.core.memory import can_change
from unified_api.core.scalars import scalar_array, scalar_key
from unified_api.core.source import Location, user_line
from unified_api.core.spec import MAX_RANK, TensorSpec, make_spec
from unified_api.core.static import same_bits
from unified_api.core.tensor import Cell, Placeholder, Successor, Tensor, Tensors
from unified_api.errors import TracedValueError, TraceError
from unified_api.ops.markers import identity, reassign, stop_gradient_op
from unified_api.ops.partial.deferred import is_pending_size
from unified_api.ops.shapes import shape_op

Flat: TypeAlias = Callable[..., Sequence[Tensor]]

_FOLD_SIZE = 1024  # a folded constant may be this large, or as large as one of its inputs
_COMPARE_SIZE = 64  # constants up to this size are merged by value


@final
@dataclass(eq=False, repr=False, slots=True)
class TracedValue(Placeholder):
    """A value of a trace, as a traced tensor holds it."""

    trace: Builder
    index: int
    location: Location | None
    known: np.ndarray | None
    from_shapes: bool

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


class Builder(AbstractContext):
    """Records ops in place of running them. What they capture or assign is made explicit here.

    The program takes the inputs, then the captured tensors, then the first value of each variable
    read. It gives the outputs, then the last value of each variable written.
    """

    tracing = True
    locates = True
    _nested = True  # whether it may capture the tensors of other traces

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.finished = False
        self._open_blocks = 0
        self._outside: AbstractContext | None = None
        self._specs: list[TensorSpec] = []
        self._nodes: list[Node] = []
        self._constants: dict[int, np.ndarray] = {}
        self._known: dict[Hashable, TracedValue] = {}
        self._inferred: dict[Hashable, tuple[TensorSpec, ...]] = {}
        self._inputs: list[int] = []
        self._captures: dict[int, tuple[Tensor, TracedValue]] = {}
        self._first_values: dict[Cell, TracedValue] = {}
        self._last_values: dict[Cell, TracedValue] = {}
        self._arguments: dict[Tensor, Tensor] = {}  # what the caller passed for each input
        self._watched: dict[Tensor, None] = {}  # the inputs and outer tensors that tapes watch
        self._unrecorded: dict[Tensor, None] = {}  # those of which `is_recording` was asked
        self._local: weakref.WeakKeyDictionary[Cell, Location] = weakref.WeakKeyDictionary()

    def _input(self, spec: TensorSpec) -> Tensor:
        self._check_open()
        self._inputs.append(len(self._specs))
        return Tensor(self._new_value(spec, user_line()), spec)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        self._check_open()
        given = [x.spec for x in inputs]
        specs = self._inferred.get(key := (op, *given, *attrs.items()))
        if specs is None:
            specs = self._inferred[key] = op.output_specs(given, attrs)
        values = [self._value_of(x) for x in inputs]
        from_shapes = op is shape_op or all(value.from_shapes for value in values)
        if from_shapes and (folded := self._fold(op, values, attrs, specs)) is not None:
            return folded
        location = user_line()
        results = [self._new_value(spec, location, from_shapes) for spec in specs]
        sources, targets = [x.index for x in values], [y.index for y in results]
        attrs = MappingProxyType(attrs)
        self._nodes.append(Node(op, tuple(sources), attrs, tuple(targets), location))
        return tuple(map(Tensor, results, specs))

    def _fold(
        self, op: Op, values: Sequence[TracedValue], attrs: Attrs, specs: Sequence[TensorSpec]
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
            outputs = ImmediateContext(DEFAULT_BACKEND).execute(op, inputs, attrs)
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
        known = None if value is None else value.known
        # A large array is found by its id, and may have been changed since.
        if known is None or not (small or same_bits(known, array)):
            value = self._known[key] = self._new_value(spec, user_line(), from_shapes=True)
            if can_change(array):
                array = array.copy()  # the graph must not change when the user's array does
                array.flags.writeable = False
            value.known = self._constants[value.index] = array
        return Tensor(value, spec)

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        key = scalar_key(value, dtype)
        if key not in self._known:
            self._known[key] = self.constant(scalar_array(value, dtype))._data
        return Tensor(self._known[key], make_spec((), dtype))

    def read(self, variable: Cell) -> Tensor:
        if variable not in self._last_values:
            value = self._new_value(variable.spec, user_line())
            self._first_values[variable] = self._last_values[variable] = value
        return Tensor(self._last_values[variable], variable.spec)

    def write(self, variable: Cell, value: Tensor) -> None:
        self.read(variable)  # so that it is an input
        if type(value) is not Successor:
            value = self._replacing(variable, value)
        self._last_values[variable] = self._value_of(value)

    def declare(self, variable: Cell, value: Tensor) -> None:
        first = self._replacing(variable, value)
        self._last_values[variable], variable._value = first._data, first
        self._local[variable] = user_line()

    def _replacing(self, variable: Cell, value: Tensor) -> Tensor:
        """The value, whose gradient goes to the variable and not by way of earlier assignments."""
        if variable in self._first_values:
            old = Tensor(self._first_values[variable], variable.spec)
        else:
            (old,) = self.execute(stop_gradient_op, (value,), NO_ATTRS)
        return self.execute(reassign, (value, old), NO_ATTRS)[0]

    def is_recording(self, tensor: Tensor) -> bool:
        if tensor.spec.inexact and not isinstance(tensor._data, Placeholder):
            self._unrecorded[tensor] = None  # a later call of the graph must ask again
        return self._outside is not None and self._outside.is_recording(tensor)

    @property
    def _writes(self) -> list[Cell]:
        return [cell for cell, x in self._first_values.items() if self._last_values[cell] is not x]

    def _program(self, results: Sequence[Tensor]) -> Program:
        """All that was recorded, as it was recorded."""
        self._check_open()
        outputs = [*map(self._value_of, results), *(self._last_values[x] for x in self._writes)]
        hidden = [*(value for _, value in self._captures.values()), *self._first_values.values()]
        inputs = (*self._inputs, *(value.index for value in hidden))
        constants = MappingProxyType(self._constants)
        ends = tuple(y.index for y in outputs)
        return Program(tuple(self._specs), inputs, constants, tuple(self._nodes), ends)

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

    def _value_of(self, x: Tensor) -> TracedValue:
        data = x._data
        if type(data) is TracedValue:
            if data.trace is self:
                return data
            if not self._nested:
                raise data.misplaced()
            if data.known is not None and data.known.size <= _COMPARE_SIZE and not x.spec.inexact:
                constant: TracedValue = self.constant(
                    data.known
                )._data  # so that a size stays a size
                return constant
        # A hidden input and never a constant, so that a gradient can reach it.
        if id(x) not in self._captures:
            value = self._new_value(
                x.spec, user_line(), type(data) is TracedValue and data.from_shapes
            )
            self._captures[id(x)] = x, value
        return self._captures[id(x)][1]

    def _new_value(
        self, spec: TensorSpec, location: Location, from_shapes: bool = False
    ) -> TracedValue:
        self._specs.append(spec)
        return TracedValue(self, len(self._specs) - 1, location, None, from_shapes)

    def _check_open(self) -> None:
        if self.finished:
            raise TraceError(
                f"the trace {self.name!r} is already finalized or has failed; "
                "use its graph, or start a new TracingContext"
            )

    def _close(self) -> None:
        self.finished, self._outside = True, None
        self._nodes, self._known, self._captures, self._inferred = [], {}, {}, {}
        self._first_values, self._last_values = {}, {}
        self._arguments, self._watched, self._unrecorded = {}, {}, {}
        if not self._open_blocks:
            end(self)

    def __enter__(self) -> Self:
        self._check_open()
        if self._outside is None and current().root is not self:
            self._outside = current()
        self._open_blocks += 1
        return super().__enter__()

    def _leave(self, interrupted: bool) -> None:
        super()._leave(interrupted)
        self._open_blocks -= 1
        if self.finished and not self._open_blocks:
            end(self)

    def _below(self) -> AbstractContext:
        return outside_of(self)  # `_outside` is gone, since it would keep a tape alive


def same_tensors(x: Tensor, context: AbstractContext | None = None) -> list[Tensor]:
    """The tensors that would all be `x` if the traced functions around it ran as plain Python.

    Each of those traces notes that it now depends on the answer.
    """
    builder = (context or current()).root
    if not isinstance(builder, Builder) or builder._outside is None:
        return [x]
    argument = builder._arguments.get(x, x)
    if type(argument._data) is TracedValue and argument._data.trace is builder:
        return [x]
    builder._watched[x] = None
    outside = same_tensors(argument, builder._outside)
    passed = set(outside)
    return [*outside, *(y for y, given in builder._arguments.items() if given in passed)]


def simplify(program: Program) -> Program:
    """Remove repeated and dead work. The result has the same gradients."""
    return prune(merge(program, lambda op: op is identity))


def subprogram(
    function: Flat,
    varying: Sequence[TensorSpec],
    fixed: Sequence[Tensor] = (),
    simplified: bool = True,
) -> Program:
    """The program of a pure function of an input for each spec, then one for each fixed operand.

    A size from `shape` among those operands is one inside too. With `simplified` it is simplified.
    """
    with Builder() as builder:
        inputs = list(map(builder._input, [*varying, *(x.spec for x in fixed)]))
        for index, operand in enumerate(fixed, len(varying)):
            inputs[index]._data.from_shapes = is_pending_size(operand)
            if (known := _known_size(operand)) is not None:
                inputs[index] = builder.constant(known)
        program = builder._program(function(*inputs))
    if builder._first_values or any(
        type(x._data) is TracedValue for x, _ in builder._captures.values()
    ):
        raise TraceError(
            "at unknown sizes, a custom_gradient's backward can use only the variables and traced "
            "tensors that its function is given; pass them as arguments"
        )
    captured = {value.index: np.array(x._data) for x, value in builder._captures.values()}
    constants = MappingProxyType({**program.constants, **captured})
    program = replace(program, inputs=tuple(builder._inputs), constants=constants)
    return simplify(program) if simplified else program


def specialize(
    program: Program,
    varying: Sequence[TensorSpec],
    fixed: Sequence[Tensor] = (),
    simplified: bool = True,
) -> Program:
    """The program for inputs whose shapes, or whose values as sizes, are better known."""
    specs = (*varying, *(x.spec for x in fixed))
    if program.settled and specs == program.input_specs:
        return program
    known = [size if size is None else size.tobytes() for size in map(_known_size, fixed)]
    key = (simplified, *specs, *known, *map(is_pending_size, fixed))

    def retrace() -> Program:
        result = subprogram(lambda *inputs: program.replay(inputs), varying, fixed, simplified)
        return result.derive(key, lambda: result)

    return program.derive(key, retrace)


def _known_size(x: Tensor) -> np.ndarray | None:
    is_size = isinstance(x._data, Placeholder) and x.dtype in dtypes.INTEGRAL and x.ndim in (0, 1)
    return x._data.known if is_size and (x.size or 0) <= MAX_RANK else None
