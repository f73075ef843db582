"""`Builder`, the context that records ops as the nodes of a program, and functions built on it.

Under a builder a tensor holds a `TracedValue` in place of an array. An op on such tensors adds a
node, unless all of its inputs are constants, in which case it is computed at once (*folded*). A
tensor from outside the trace is *captured*: it becomes an extra input of the program. So does the
value of each variable that is read, and the last value that is assigned becomes an extra output.

`subprogram` builds the program of a pure function, and `specialize` builds a program again for
inputs whose shapes are better known.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NoReturn, Self, TypeAlias, final

import numpy as np

from unified_api.core import Attrs, DType, ImmediateContext, Node, Op, Program, current, dtypes
from unified_api.core.attributes import NO_ATTRS
from unified_api.core.backend import DEFAULT_BACKEND
from unified_api.core.context import AbstractContext, outside_of
from unified_api.core.ended_contexts import end
from unified_api.core.lowering import merge, prune, substituted
from unified_api.core.memory import can_change
from unified_api.core.program import without_effects
from unified_api.core.scalars import scalar_array, scalar_key
from unified_api.core.source import Location, user_line
from unified_api.core.spec import MAX_RANK, TensorSpec, make_spec
from unified_api.core.static import same_bits
from unified_api.core.tensor import Cell, Placeholder, Successor, Tensor, Tensors
from unified_api.errors import TracedValueError, TraceError
from unified_api.ops.markers import identity, reassign, stop_gradient_op
from unified_api.ops.partial.deferred import is_pending_size
from unified_api.ops.shapes import shape_op

# A function from tensors, passed one by one, to a sequence of tensors.
Flat: TypeAlias = Callable[..., Sequence[Tensor]]

# Folding must not bloat a program. Its result may have this many elements, or as many as an input.
_MAX_FOLDED_SIZE = 1024
# A constant with up to this many elements is cheap to copy and to compare by value.
_SMALL_CONSTANT_SIZE = 64


@final
@dataclass(eq=False, repr=False, slots=True)
class TracedValue(Placeholder):
    """What a traced tensor holds in place of an array.

    Attributes:
        trace: The builder that made the value.
        index: The value's number in that builder's program.
        location: The line of the user's code that made the value.
        known: The array, if the value is a constant.
        from_shapes: Whether the value depends only on shapes and constants, so that it will be a
            constant once all shapes are known.
    """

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
        """Return the error for a use of this value outside its trace."""
        state = "has finished" if self.trace.finished else "is not the current one"
        return TraceError(
            f"a tensor made at {self.location} belongs to the trace {self.trace.name!r}, which "
            f"{state}. Return it from the traced function, or keep it in a ua.Variable."
        )

    def __str__(self) -> str:
        return f"traced in {self.trace.name!r}"


class Builder(AbstractContext):
    """A context that records ops in place of running them.

    Its program takes the inputs, then the captured tensors, then the first value of each variable
    that was read. It returns the results, then the last value of each variable that was assigned.
    """

    tracing = True
    locates = True
    _nested = True  # whether this trace may capture the tensors of other traces

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.finished = False
        self._open_blocks = 0  # how many `with` blocks of this builder have not yet ended
        self._outside: AbstractContext | None = None  # the context in which it was first entered

        # The program so far. A value is an index into `_specs`.
        self._specs: list[TensorSpec] = []
        self._nodes: list[Node] = []
        self._constants: dict[int, np.ndarray] = {}
        self._inputs: list[int] = []
        self._captures: dict[int, tuple[Tensor, TracedValue]] = {}  # by the tensor's `id`

        # What `_supersede` needs: the position of the node that defines each value, for the first
        # `_indexed_nodes` nodes, and the value that is to stand in for each superseded value.
        self._definitions: dict[int, int] = {}
        self._indexed_nodes = 0
        self._replacements: dict[int, int] = {}

        self._constant_cache: dict[Hashable, TracedValue] = {}
        self._output_spec_cache: dict[Hashable, tuple[TensorSpec, ...]] = {}

        # Each variable's value as the program receives it, and after the assignments so far.
        self._first_values: dict[Cell, TracedValue] = {}
        self._last_values: dict[Cell, TracedValue] = {}
        self._created_variables: weakref.WeakKeyDictionary[Cell, Location]
        self._created_variables = weakref.WeakKeyDictionary()

        # What `assumptions.py` needs. The last two dicts serve as ordered sets.
        self._arguments: dict[Tensor, Tensor] = {}  # the tensor that was passed for each input
        self._watched: dict[Tensor, None] = {}  # the inputs and outer tensors that tapes watch
        self._extracted: dict[Tensor, None] = {}  # the outer tensors whose values Python took

    def _input(self, spec: TensorSpec) -> Tensor:
        """Add an input to the program, and return the tensor that stands for it."""
        self._check_open()
        self._inputs.append(len(self._specs))
        return Tensor(self._new_value(spec, user_line()), spec)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        self._check_open()
        input_specs = [x.spec for x in inputs]
        key = (op, *input_specs, *attrs.items())
        specs = self._output_spec_cache.get(key)
        if specs is None:
            specs = self._output_spec_cache[key] = op.output_specs(input_specs, attrs)
        values = [self._value_of(x) for x in inputs]
        from_shapes = op is shape_op or all(value.from_shapes for value in values)
        if from_shapes:
            folded = self._fold(op, values, attrs, specs)
            if folded is not None:
                return folded
        location = user_line()
        results = [self._new_value(spec, location, from_shapes) for spec in specs]
        sources = tuple([x.index for x in values])
        targets = tuple([y.index for y in results])
        self._nodes.append(Node(op, sources, MappingProxyType(attrs), targets, location))
        return tuple(map(Tensor, results, specs))

    def _fold(
        self, op: Op, values: Sequence[TracedValue], attrs: Attrs, specs: Sequence[TensorSpec]
    ) -> Tensors | None:
        """Return the op's outputs as constants, or `None` if the op must be recorded.

        `values` are the op's inputs, and `specs` are the specs of its outputs.
        """
        arrays = [value.known for value in values if value.known is not None]
        if len(arrays) < len(values):
            return None
        if op.host or op.rebuild or op.effect:  # it runs other code, which must run at each call
            return None
        if op.multiple and op.transparent:  # it carries a gradient rule, which must be kept
            return None
        limit = max([_MAX_FOLDED_SIZE, *(array.size for array in arrays)])
        if any((spec.size or 0) > limit for spec in specs):
            return None
        inputs = tuple(Tensor(array, make_spec(array.shape, array.dtype)) for array in arrays)
        try:
            outputs = ImmediateContext(DEFAULT_BACKEND).execute(op, inputs, attrs)
        except Exception:
            if op.error is None:
                raise
            return None  # the check that failed may be in a branch that is never taken
        return tuple(self.constant(np.asarray(y._data)) for y in outputs)

    def constant(self, array: np.ndarray) -> Tensor:
        self._check_open()
        spec = make_spec(array.shape, array.dtype)
        is_small = array.size <= _SMALL_CONSTANT_SIZE
        key = (spec, array.tobytes() if is_small else id(array))
        value = self._constant_cache.get(key)
        known = None if value is None else value.known
        # A large array is found by its id, and may have been changed since it was cached.
        if known is None or not (is_small or same_bits(known, array)):
            value = self._constant_cache[key] = self._new_value(spec, user_line(), from_shapes=True)
            if can_change(array):
                array = array.copy()  # the graph must not change when the user's array does
                array.flags.writeable = False
            value.known = self._constants[value.index] = array
        return Tensor(value, spec)

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        key = scalar_key(value, dtype)
        if key not in self._constant_cache:
            self._constant_cache[key] = self.constant(scalar_array(value, dtype))._data
        return Tensor(self._constant_cache[key], make_spec((), dtype))

    def read(self, variable: Cell) -> Tensor:
        if variable not in self._last_values:
            value = self._new_value(variable.spec, user_line())
            self._first_values[variable] = self._last_values[variable] = value
        return Tensor(self._last_values[variable], variable.spec)

    def write(self, variable: Cell, value: Tensor) -> None:
        self.read(variable)  # every variable that is assigned is an input too
        if type(value) is not Successor:  # a `Successor` has been through `reassign` already
            value = self._record_assignment(variable, value)
        self._last_values[variable] = self._value_of(value)

    def declare(self, variable: Cell, value: Tensor) -> None:
        # A variable that is created inside the trace is neither an input nor an output.
        initial = self._record_assignment(variable, value)
        self._last_values[variable] = initial._data
        variable._value = initial
        self._created_variables[variable] = user_line()

    def _record_assignment(self, variable: Cell, value: Tensor) -> Tensor:
        """Return `value` through a `reassign` op, which sends its gradient to the variable.

        The gradient goes straight to the variable's first value, and skips earlier assignments.
        """
        if variable in self._first_values:
            old = Tensor(self._first_values[variable], variable.spec)
        else:  # the variable was created inside the trace, so the gradient has nowhere to go
            (old,) = self.execute(stop_gradient_op, (value,), NO_ATTRS)
        (new,) = self.execute(reassign, (value, old), NO_ATTRS)
        return new

    def is_recording(self, tensor: Tensor) -> bool:
        # This is asked before Python takes a tensor's values. A tape may be recording the tensor at
        # a later call, so the tensor is noted, and the graph asks again at each call.
        if tensor.spec.inexact and not isinstance(tensor._data, Placeholder):
            self._extracted[tensor] = None
        return self._outside is not None and self._outside.is_recording(tensor)

    def _position_of(self, value: int) -> int | None:
        """Return the position of the node that defines a value, unless that is superseded.

        No node defines an input or a constant.
        """
        for position in range(self._indexed_nodes, len(self._nodes)):
            self._definitions.update(dict.fromkeys(self._nodes[position].outputs, position))
        self._indexed_nodes = len(self._nodes)
        return self._definitions.get(value)

    def _supersede(self, old: int, new: int, replacements: Mapping[int, int]) -> None:
        """Let the node at position `new` run in place of the earlier node at position `old`.

        The new node must have the old node's effects and checks, and must not depend on it.
        `replacements` maps outputs of the old node to the equal outputs of the new node. The old
        node stays in the program, without its effects, only if another of its outputs is used.
        """
        old_node, new_node = self._nodes[old], self._nodes[new]
        self._nodes[old] = new_node
        self._nodes[new] = old_node._replace(attrs=without_effects(old_node.attrs))
        self._definitions.update(dict.fromkeys(new_node.outputs, old))
        for value in old_node.outputs:
            del self._definitions[value]
        self._replacements.update(replacements)

    def _without_superseded(self, program: Program) -> Program:
        """Return the recorded program with the replacements of `_supersede` carried out."""
        program = substituted(program, self._replacements)
        used = {*program.outputs, *(x for node in program.nodes for x in node.inputs)}

        def is_needed(node: Node) -> bool:
            is_superseded = not self._replacements.keys().isdisjoint(node.outputs)
            return not is_superseded or not used.isdisjoint(node.outputs)

        return replace(program, nodes=tuple(filter(is_needed, program.nodes)))

    @property
    def _writes(self) -> list[Cell]:
        """The variables from outside the trace that have been assigned."""
        first_values = self._first_values.items()
        return [variable for variable, x in first_values if self._last_values[variable] is not x]

    def _program(self, results: Sequence[Tensor]) -> Program:
        """Return all that was recorded as a program with these results, without simplifying it."""
        self._check_open()
        # Find the outputs before the inputs, since a result from outside the trace adds a capture.
        outputs = [self._value_of(y) for y in results]
        outputs += [self._last_values[variable] for variable in self._writes]
        hidden_inputs = [value for _, value in self._captures.values()]
        hidden_inputs += self._first_values.values()
        program = Program(
            specs=tuple(self._specs),
            inputs=(*self._inputs, *(value.index for value in hidden_inputs)),
            constants=MappingProxyType(self._constants),
            nodes=tuple(self._nodes),
            outputs=tuple(y.index for y in outputs),
        )
        return self._without_superseded(program) if self._replacements else program

    def _check_no_variable_escaped(self) -> None:
        """Check that no variable which was created in the trace is still alive after it."""
        if self._created_variables:
            gc.collect()  # a variable that only a reference cycle holds has not escaped
        locations = list(self._created_variables.values())
        if locations:
            raise TraceError(
                f"the Variable or Generator created at {locations[0]} during the trace of "
                f"{self.name!r} outlives the call, so every call would reset it. "
                "Create it outside the traced function."
            )

    def _value_of(self, x: Tensor) -> TracedValue:
        """Return the tensor's value in this trace. A tensor from outside is captured."""
        data = x._data
        from_shapes = False
        if type(data) is TracedValue:
            if data.trace is self:
                return data
            if not self._nested:
                raise data.misplaced()
            known = data.known
            if known is not None and known.size <= _SMALL_CONSTANT_SIZE and not x.spec.inexact:
                # This outer constant may be a size, so it must stay known. It needs no gradient.
                constant: TracedValue = self.constant(known)._data
                return constant
            from_shapes = data.from_shapes
        # A capture is an input and never a constant, so that a gradient can reach it.
        if id(x) not in self._captures:
            self._captures[id(x)] = x, self._new_value(x.spec, user_line(), from_shapes)
        _, value = self._captures[id(x)]
        return value

    def _new_value(
        self, spec: TensorSpec, location: Location, from_shapes: bool = False
    ) -> TracedValue:
        index = len(self._specs)
        self._specs.append(spec)
        # The fields go by position, which is quicker, since this runs for every op.
        return TracedValue(self, index, location, None, from_shapes)

    def _check_open(self) -> None:
        if self.finished:
            raise TraceError(
                f"the trace {self.name!r} is already finalized or has failed; "
                "use its graph, or start a new TracingContext"
            )

    def _close(self) -> None:
        """Finish the trace, and drop all that a leaked traced tensor would otherwise keep alive."""
        self.finished = True
        self._outside = None
        self._nodes = []
        self._definitions, self._replacements = {}, {}
        self._captures = {}
        self._constant_cache, self._output_spec_cache = {}, {}
        self._first_values, self._last_values = {}, {}
        self._arguments, self._watched, self._extracted = {}, {}, {}
        if not self._open_blocks:
            end(self)  # a thread that inherited this context now passes its ops to `_below()`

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
        """Return the context that takes this builder's ops once it has ended."""
        return outside_of(self)  # `_outside` has been dropped, since it would keep a tape alive


def same_tensors(x: Tensor, context: AbstractContext | None = None) -> list[Tensor]:
    """Return the tensors that would be `x` itself if the enclosing traced functions ran eagerly.

    A trace replaces each argument with a new tensor, which hides that two arguments, or an argument
    and a captured tensor, were the same object. Each trace that is consulted records that its graph
    now depends on the answer. `context` defaults to the current context.
    """
    builder = (context or current()).root
    if not isinstance(builder, Builder) or builder._outside is None:
        return [x]
    original = builder._arguments.get(x, x)
    if type(original._data) is TracedValue and original._data.trace is builder:
        return [x]  # it was made inside the trace
    builder._watched[x] = None
    outside = same_tensors(original, builder._outside)
    passed = set(outside)
    inputs = [each for each, argument in builder._arguments.items() if argument in passed]
    return [*outside, *inputs]


def simplify(program: Program) -> Program:
    """Return the program without duplicate or dead nodes. Its gradients stay the same."""
    return prune(merge(program, lambda op: op is identity))


def subprogram(
    function: Flat,
    varying: Sequence[TensorSpec],
    fixed: Sequence[Tensor] = (),
    simplified: bool = True,
) -> Program:
    """Return the program of a pure function, such as a branch or the body of a loop.

    Args:
        function: Takes a tensor for each of `varying`, and then for each of `fixed`. Any tensor
            that it closes over becomes a constant.
        varying: The specs of the inputs whose values may change between runs, as a carry's do.
        fixed: The tensors that will be passed for the other inputs at every run. A constant among
            them that could be a size or a shape is a constant inside the function too.
        simplified: Whether to remove duplicate and dead nodes.
    """
    with Builder() as builder:
        inputs = list(map(builder._input, [*varying, *(x.spec for x in fixed)]))
        for index, operand in enumerate(fixed, start=len(varying)):
            inputs[index]._data.from_shapes = is_pending_size(operand)
            size = _known_size(operand)
            if size is not None:
                inputs[index] = builder.constant(size)
        program = builder._program(function(*inputs))
    captures = builder._captures.values()
    if builder._first_values or any(type(x._data) is TracedValue for x, _ in captures):
        raise TraceError(
            "at unknown sizes, a custom_gradient's backward can use only the variables and traced "
            "tensors that its function is given; pass them as arguments"
        )
    captured = {value.index: np.array(x._data) for x, value in captures}
    constants = MappingProxyType({**program.constants, **captured})
    program = replace(program, inputs=tuple(builder._inputs), constants=constants)
    return simplify(program) if simplified else program


def specialize(
    program: Program,
    varying: Sequence[TensorSpec],
    fixed: Sequence[Tensor] = (),
    simplified: bool = True,
) -> Program:
    """Return the program traced again for inputs whose shapes, or values as sizes, are now known.

    The other arguments are those of `subprogram`. The result is cached on `program`.
    """
    specs = (*varying, *(x.spec for x in fixed))
    if program.settled and specs == program.input_specs:
        return program
    sizes = [None if size is None else size.tobytes() for size in map(_known_size, fixed)]
    key = (simplified, *specs, *sizes, *map(is_pending_size, fixed))

    def retrace() -> Program:
        result = subprogram(lambda *inputs: program.replay(inputs), varying, fixed, simplified)
        # Specializing the result in the same way again gives the result itself.
        return result.derive(key, lambda: result)

    return program.derive(key, retrace)


def _known_size(x: Tensor) -> np.ndarray | None:
    """Return the values of a traced constant that could be a size or a shape, or else `None`."""
    if not isinstance(x._data, Placeholder) or x.dtype not in dtypes.INTEGRAL:
        return None
    could_be_a_shape = x.ndim in (0, 1) and (x.size or 0) <= MAX_RANK
    return x._data.known if could_be_a_shape else None
