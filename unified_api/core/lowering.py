"""Lowering, which turns a traced program into the program that a backend compiles.

It expands the composites that the backend has no kernel for, and removes the transparent ops, which
pass their inputs through and matter only to gradients. It also removes repeated and unused nodes.
No value, error or effect changes.

`Rewriter` is the context that records the expanded program. Other passes are built on it too.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NoReturn, TypeAlias, final

import numpy as np

from unified_api.core.attributes import Attrs
from unified_api.core.context import AbstractContext, Op, expand, run_under
from unified_api.core.program import Node, Program, map_programs
from unified_api.core.source import origin
from unified_api.core.spec import TensorSpec, make_spec
from unified_api.core.tensor import Cell, Placeholder, Tensor, Tensors
from unified_api.errors import TracedValueError, TraceError

OpPredicate: TypeAlias = Callable[[Op], bool]


def lower(program: Program, supports: OpPredicate) -> Program:
    """Lower a program and its nested programs. `supports` says which ops the backend can run."""
    ops = {node.op for node in program.nodes}
    needs_expansion = any(_must_expand(op, supports) for op in ops)
    if needs_expansion:
        program = _Expander(supports).rewrite(program)
    if needs_expansion or any(op.transparent for op in ops):
        program = merge(program, lambda op: op.transparent)
    return prune(program, lambda node, live: _lower_node(node, live, supports))


def definition_of(op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Program:
    """Return a composite's definition as a program that takes inputs of these specs."""
    return Rewriter().record(lambda *inputs: expand(op, inputs, attrs), specs)


def _must_expand(op: Op, supports: OpPredicate) -> bool:
    return op.definition is not None and not supports(op)


def trimmed(node: Node, live: set[int]) -> Node:
    """Return a node without its outputs that are not `live`, if its op allows that."""
    if not node.op.trim:
        return node
    kept, attrs = node.op.trim([y in live for y in node.outputs], **node.attrs)
    return node._replace(attrs=attrs, outputs=tuple(node.outputs[i] for i in kept))


def _lower_node(node: Node, live: set[int], supports: OpPredicate) -> Node:
    """Return a node that is `trimmed`, with its programs lowered."""
    node = trimmed(node, live)
    return node._replace(attrs=map_programs(lambda body: lower(body, supports), node.attrs))


def merge(program: Program, bypass: OpPredicate) -> Program:
    """Eliminate common subexpressions, and remove the transparent ops that `bypass` accepts."""
    replacements: dict[int, int] = {}  # for each output of a removed node, the value to use instead
    computed: dict[Hashable, tuple[int, ...]] = {}  # outputs, by their op, inputs and attributes
    nodes = []
    for node in program.nodes:
        op, inputs, attrs, outputs, _ = node
        if not replacements.keys().isdisjoint(inputs):
            inputs = tuple([replacements.get(value, value) for value in inputs])
            node = node._replace(inputs=inputs)
        if op.transparent and bypass(op):
            replacements.update(zip(outputs, inputs))
            continue
        # An effect must happen as often as it is written, and a nested program may hold one.
        must_repeat = op.multiple and (op.effect or any(p.observable for p in node.programs))
        if not must_repeat:
            key = (op, inputs, *attrs.items())
            if key in computed:
                replacements.update(zip(outputs, computed[key]))
                continue
            computed[key] = outputs
        nodes.append(node)
    outputs = tuple([replacements.get(value, value) for value in program.outputs])
    return replace(program, nodes=tuple(nodes), outputs=outputs)


def prune(program: Program, visit: Callable[[Node, set[int]], Node] | None = None) -> Program:
    """Remove the nodes and constants that no output needs, unless they can raise or have an effect.

    Each kept node whose op has `multiple` set is replaced by `visit(node, live)`, where `live`
    holds the values that are used after the node.
    """
    live = set(program.outputs)
    specs = program.specs
    has_partial_shapes = not program.static
    nodes = []
    for node in reversed(program.nodes):
        # A node that depends on an unknown size may raise a shape error once that size is known.
        may_be_invalid = has_partial_shapes and (
            node.op.rebuild or not all(specs[x].static for x in node.inputs)
        )
        if may_be_invalid or not live.isdisjoint(node.outputs) or node.observable:
            nodes.append(visit(node, live) if visit and node.op.multiple else node)
            live.update(node.inputs)
    constants = {value: array for value, array in program.constants.items() if value in live}
    return replace(program, constants=MappingProxyType(constants), nodes=tuple(reversed(nodes)))


def substituted(program: Program, replacements: Mapping[int, int]) -> Program:
    """Return the program with each use of a value redirected to that value's replacement.

    A replacement may have a replacement of its own, and may be defined after its new users. Its
    node then moves up, with the nodes that it needs. The caller must know that those may move.
    """

    def latest(value: int) -> int:
        while value in replacements:
            value = replacements[value]
        return value

    nodes = list(program.nodes)
    for index, node in enumerate(nodes):
        if not replacements.keys().isdisjoint(node.inputs):
            nodes[index] = node._replace(inputs=tuple(map(latest, node.inputs)))
    outputs = tuple(map(latest, program.outputs))
    return replace(program, nodes=_in_dependency_order(nodes), outputs=outputs)


def _in_dependency_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Return the nodes in their order, except that each comes before the first that needs it."""
    # The position of the node that defines each value, until that node has been visited.
    unvisited = {y: index for index, node in enumerate(nodes) for y in node.outputs}
    is_placed = [False] * len(nodes)
    ordered = []
    pending = list(reversed(range(len(nodes))))  # a stack, since a chain may be very long
    while pending:
        index = pending[-1]
        node = nodes[index]
        for y in node.outputs:
            unvisited.pop(y, None)
        missing = [unvisited[x] for x in node.inputs if x in unvisited]
        if missing:
            pending += reversed(missing)
            continue
        pending.pop()
        if not is_placed[index]:
            is_placed[index] = True
            ordered.append(node)
    return tuple(ordered)


@final
@dataclass(eq=False, slots=True)
class _RecordedValue(Placeholder):
    """What a tensor holds in place of an array while a `Rewriter` records it."""

    rewriter: "Rewriter"
    index: int  # its number in the new program
    known: np.ndarray | None  # its array, if it is a constant
    from_shapes: bool = False

    def refuse(self, wanted: str) -> NoReturn:
        raise TracedValueError(
            f"{wanted} needs values, but an op's definition sees only shapes and dtypes; "
            "compute with ua's ops, and choose with ua.where"
        )


class Rewriter(AbstractContext):
    """A context that records the ops that it is sent as a new program. Every size must be known.

    Replaying a program under it makes a copy. A pass overrides `execute` to record other ops in an
    op's place. An instance records one program only.
    """

    tracing = locates = True

    def __init__(self) -> None:
        self._specs: list[TensorSpec] = []
        self._nodes: list[Node] = []
        self._constants: dict[int, np.ndarray] = {}
        self._constant_tensors: dict[Hashable, Tensor] = {}

    def rewrite(self, program: Program) -> Program:
        """Return the program that results from sending each node to `execute`."""
        return self.record(lambda *inputs: program.replay(inputs), program.input_specs)

    def record(self, f: Callable[..., Sequence[Tensor]], specs: Sequence[TensorSpec]) -> Program:
        """Return the program of a function that takes one tensor for each spec."""
        inputs = tuple(map(self._new_tensor, specs))
        token = origin.set(None)  # the program may be cached, so it must not name this caller
        try:
            outputs = run_under(self, f, *inputs)
        finally:
            origin.reset(token)
        return Program(
            specs=tuple(self._specs),
            inputs=self._values(inputs),
            constants=MappingProxyType(self._constants),
            nodes=tuple(self._nodes),
            outputs=self._values(outputs),
        )

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        outputs = tuple(map(self._new_tensor, op.output_specs([x.spec for x in inputs], attrs)))
        node = Node(op, self._values(inputs), attrs, self._values(outputs), origin.get())
        self._nodes.append(node)
        return outputs

    def constant(self, array: np.ndarray) -> Tensor:
        # Equal scalars share one value, so that `merge` can see that their uses are equal too.
        key = id(array) if array.ndim else (array.dtype, array.tobytes())
        if key not in self._constant_tensors:
            tensor = self._new_tensor(make_spec(array.shape, array.dtype), known=array)
            self._constants[tensor._data.index] = array
            self._constant_tensors[key] = tensor
        return self._constant_tensors[key]

    def write(self, variable: Cell, value: Tensor) -> None:
        raise TraceError("an op's definition is pure, so it cannot make or assign a variable")

    def _new_tensor(self, spec: TensorSpec, known: np.ndarray | None = None) -> Tensor:
        self._specs.append(spec)
        return Tensor(_RecordedValue(self, len(self._specs) - 1, known), spec)

    def _values(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        """Return the number that each tensor has in the new program."""
        if not all(type(x._data) is _RecordedValue and x._data.rewriter is self for x in tensors):
            raise TraceError(
                "an op's definition cannot capture a tensor or variable; make it an input of the op"
            )
        return tuple([x._data.index for x in tensors])


@final
class ProgramEditor(Rewriter):
    """A `Rewriter` for a pass that replaces some of a program's values, and keeps the other nodes.

    The ops that it is sent may use any of the program's values, in any order, and must be pure.
    """

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        self._specs = list(program.specs)
        self._constants = dict(program.constants)
        self._replacements: dict[int, int] = {}

    def tensor(self, value: int) -> Tensor:
        """Return the tensor that stands for one of the program's values."""
        return Tensor(_RecordedValue(self, value, self._constants.get(value)), self._specs[value])

    def substitute(self, value: int, tensor: Tensor) -> None:
        """Let every use of one of the program's values take this tensor instead."""
        assert tensor.spec is self._specs[value]
        (self._replacements[value],) = self._values([tensor])

    def finish(self, kept: Sequence[Node]) -> Program:
        """Return the program with the `kept` nodes, and each new node just before its first use."""
        edited = replace(
            self._program,
            specs=tuple(self._specs),
            constants=self._constants,
            nodes=(*kept, *self._nodes),
        )
        return prune(substituted(edited, self._replacements))


@final
class _Expander(Rewriter):
    """Records the definition of each composite that a backend does not support."""

    def __init__(self, supports: OpPredicate) -> None:
        super().__init__()
        self._supports = supports

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if _must_expand(op, self._supports):
            return expand(op, inputs, attrs)
        return super().execute(op, inputs, attrs)
