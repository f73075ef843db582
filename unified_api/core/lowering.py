"""From a program to the one that a backend compiles. No value, error or effect changes."""

from collections.abc import Callable, Hashable, Sequence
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

Choice: TypeAlias = Callable[[Op], bool]


def lower(program: Program, supports: Choice) -> Program:
    """Expand what is not supported, and remove all that only gradients need."""
    used = {node.op for node in program.nodes}
    if lacking := any(_lacks(supports, op) for op in used):
        program = _Expander(supports).rewrite(program)
    if lacking or any(op.transparent for op in used):
        program = merge(program, lambda op: op.transparent)
    return prune(program, lambda node, live: _lower_node(node, live, supports))


def definition_of(op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Program:
    """A composite's definition, as a program for these inputs."""
    return Rewriter().record(lambda *inputs: expand(op, inputs, attrs), specs)


def _lacks(supports: Choice, op: Op) -> bool:
    return op.definition is not None and not supports(op)


def _lower_node(node: Node, live: set[int], supports: Choice) -> Node:
    if node.op.trim:
        kept, attrs = node.op.trim([y in live for y in node.outputs], **node.attrs)
        node = node._replace(attrs=attrs, outputs=tuple(node.outputs[i] for i in kept))
    return node._replace(attrs=map_programs(lambda body: lower(body, supports), node.attrs))


def merge(program: Program, bypass: Choice) -> Program:
    """Compute equal nodes once, and skip the transparent ops that `bypass` picks."""
    alias: dict[int, int] = {}
    seen: dict[Hashable, tuple[int, ...]] = {}
    nodes = []
    for node in program.nodes:
        op, inputs, attrs, outputs, _ = node
        if not alias.keys().isdisjoint(inputs):
            inputs = tuple([alias.get(value, value) for value in inputs])
            node = node._replace(inputs=inputs)
        if op.transparent and bypass(op):
            alias.update(zip(outputs, inputs))
        elif op.multiple and (op.effect or any(p.observable for p in node.programs)):
            nodes.append(node)
        elif (key := (op, inputs, *attrs.items())) in seen:
            alias.update(zip(outputs, seen[key]))
        else:
            nodes.append(node)
            seen[key] = outputs
    outputs = tuple([alias.get(value, value) for value in program.outputs])
    return replace(program, nodes=tuple(nodes), outputs=outputs)


def prune(program: Program, visit: Callable[[Node, set[int]], Node] | None = None) -> Program:
    """Drop what no output needs. A node on partial shapes stays, since it may yet be an error."""
    live, specs, partial = set(program.outputs), program.specs, not program.static
    nodes = []
    for node in reversed(program.nodes):
        unsure = partial and (node.op.rebuild or not all(specs[x].static for x in node.inputs))
        if unsure or not live.isdisjoint(node.outputs) or node.observable:
            nodes.append(visit(node, live) if visit and node.op.multiple else node)
            live.update(node.inputs)
    constants = {value: array for value, array in program.constants.items() if value in live}
    return replace(program, constants=MappingProxyType(constants), nodes=tuple(reversed(nodes)))


@final
@dataclass(eq=False, slots=True)
class _Value(Placeholder):
    rewriter: "Rewriter"
    index: int
    known: np.ndarray | None
    from_shapes: bool = False

    def refuse(self, wanted: str) -> NoReturn:
        raise TracedValueError(f"{wanted} needs values, but a definition has only `x.shape`")


class Rewriter(AbstractContext):
    """Copies one settled program. A pass overrides `execute`, to run other ops in an op's place."""

    tracing = locates = True

    def __init__(self) -> None:
        self._specs: list[TensorSpec] = []
        self._nodes: list[Node] = []
        self._constants: dict[int, np.ndarray] = {}
        self._known: dict[Hashable, Tensor] = {}

    def rewrite(self, program: Program) -> Program:
        return self.record(lambda *inputs: program.replay(inputs), program.input_specs)

    def record(self, f: Callable[..., Sequence[Tensor]], specs: Sequence[TensorSpec]) -> Program:
        """The program of a function that takes a tensor for each spec."""
        inputs, token = tuple(map(self._new, specs)), origin.set(None)
        try:
            outputs = run_under(self, f, *inputs)
        finally:
            origin.reset(token)
        tables = tuple(self._specs), self._values(inputs), MappingProxyType(self._constants)
        return Program(*tables, tuple(self._nodes), self._values(outputs))

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        outputs = tuple(map(self._new, op.output_specs([x.spec for x in inputs], attrs)))
        sources, targets = self._values(inputs), self._values(outputs)
        self._nodes.append(Node(op, sources, attrs, targets, origin.get()))
        return outputs

    def constant(self, array: np.ndarray) -> Tensor:
        key = id(array) if array.ndim else (array.dtype, array.tobytes())
        if key not in self._known:
            self._constants[len(self._specs)] = array
            self._known[key] = self._new(make_spec(array.shape, array.dtype), array)
        return self._known[key]

    def write(self, variable: Cell, value: Tensor) -> None:
        raise TraceError("a definition is pure, so it cannot make or assign a variable")

    def _new(self, spec: TensorSpec, known: np.ndarray | None = None) -> Tensor:
        self._specs.append(spec)
        return Tensor(_Value(self, len(self._specs) - 1, known), spec)

    def _values(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        if not all(type(x._data) is _Value and x._data.rewriter is self for x in tensors):
            raise TraceError("a definition cannot capture a tensor or variable; make it an input")
        return tuple([x._data.index for x in tensors])


@final
class _Expander(Rewriter):
    def __init__(self, supports: Choice) -> None:
        super().__init__()
        self._supports = supports

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        return (expand if _lacks(self._supports, op) else super().execute)(op, inputs, attrs)
