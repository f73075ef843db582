"""`Program`: a pure function over numbered values. This is what backends compile."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, final

import numpy as np

from unified_api.core.attributes import Attrs
from unified_api.core.context import Op, current
from unified_api.core.source import Location, blame, origin
from unified_api.core.spec import TensorSpec, refines
from unified_api.core.static import same_bits
from unified_api.core.tensor import Tensor, Tensors
from unified_api.errors import ShapeError

T = TypeVar("T")

_DERIVED_LIMIT = 128


class Node(NamedTuple):
    """One op applied to values, and the line of user code that did so."""

    op: Op
    inputs: tuple[int, ...]
    attrs: Attrs
    outputs: tuple[int, ...]
    location: Location | None

    @property
    def programs(self) -> list[Program]:
        """The programs among its attributes: branches and loop bodies."""
        return [value for value in self.attrs.values() if type(value) is Program]

    @property
    def observable(self) -> bool:
        """Whether it has an effect or can raise, so that it must run even if nothing uses it."""
        op = self.op
        if not op.multiple:
            return False
        return bool(op.effect or op.error or op.host) or any(p.observable for p in self.programs)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Nodes in order of execution. A value is an index into `specs`, and is defined once."""

    specs: tuple[TensorSpec, ...]
    inputs: tuple[int, ...]
    constants: Mapping[int, np.ndarray]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @cached_property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        return tuple([self.specs[value] for value in self.inputs])

    @cached_property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        return tuple([self.specs[value] for value in self.outputs])

    @cached_property
    def static(self) -> bool:
        """Whether the size of every input is known."""
        return all(spec.static for spec in self.input_specs)

    @cached_property
    def settled(self) -> bool:
        """Whether nothing in it waits for a size, so that it can be compiled or differentiated."""
        rebuilt = [node.programs for node in self.nodes if node.op.rebuild]
        return all(spec.static for spec in self.specs) and all(
            nested and all(program.settled for program in nested) for nested in rebuilt
        )

    @cached_property
    def observable(self) -> bool:
        """Whether running it can raise or have an effect."""
        return any(node.observable for node in self.nodes)

    @cached_property
    def without_effects(self) -> Program:
        """The same computation, for when it is run a second time."""
        if not any(has_effects(node.op, node.attrs) for node in self.nodes):
            return self
        kept = [node for node in self.nodes if not node.op.effect]
        nodes = [node._replace(attrs=without_effects(node.attrs)) for node in kept]
        return dataclasses.replace(self, nodes=tuple(nodes))

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, computed once for each key and kept with the program."""
        derived: T | None = self._derived.get(key)
        if derived is None:
            if len(self._derived) >= _DERIVED_LIMIT:
                self._derived.clear()
            derived = self._derived.setdefault(key, make())
        assert derived is not None
        return derived

    def is_same(self, other: Program) -> bool:
        """Whether it does just what the other does, and blames the same lines."""
        layout = operator.attrgetter("specs", "inputs", "outputs")
        return (
            (layout(self), [*self.constants]) == (layout(other), [*other.constants])
            and [_outline(node) for node in self.nodes] == [_outline(node) for node in other.nodes]
            and all(map(same_bits, self.constants.values(), other.constants.values()))
            and all(
                map(
                    Program.is_same,
                    *[[p for n in x.nodes for p in n.programs] for x in (self, other)],
                )
            )
        )

    def replay(self, inputs: Sequence[Tensor]) -> Tensors:
        """Send the nodes to the current context.

        Nesting, differentiating and specializing a graph are all this.
        """
        context = current()
        values = {value: context.constant(array) for value, array in self.constants.items()}
        values.update(zip(self.inputs, inputs, strict=True))
        token, location = origin.set(around := origin.get()), None
        try:
            for op, sources, attrs, targets, location in self.nodes:
                if context.locates:
                    origin.set(location or around)
                outputs = reapply(op, tuple([values[value] for value in sources]), attrs)
                values.update(zip(targets, outputs))
        except Exception as error:
            blame(error, location)
            raise
        finally:
            origin.reset(token)
        return tuple([values[value] for value in self.outputs])

    def lines(self, labels: Sequence[str] = ()) -> Iterator[str]:
        """The program as text. `labels` say what the inputs are."""
        numbers: dict[int, int] = {}

        def names(values: Sequence[int]) -> str:
            return ", ".join(f"%{numbers.setdefault(value, len(numbers))}" for value in values)

        for value, label in zip(self.inputs, labels or ["input"] * len(self.inputs)):
            yield f"{names([value])} = {label} : {self.specs[value]}"
        for value, array in self.constants.items():
            shown = array.tolist() if array.size <= 8 else "..."
            yield f"{names([value])} = constant {shown} : {self.specs[value]}"
        for op, inputs, attrs, outputs, _ in self.nodes:
            nested = {name: value for name, value in attrs.items() if type(value) is Program}
            shown = [f"{key}={attribute_text(x)}" for key, x in attrs.items() if key not in nested]
            call = f"{op.name}({', '.join(filter(None, [names(inputs), *shown]))})"
            specs = ", ".join(str(self.specs[value]) for value in outputs)
            yield f"{names(outputs)} = {call} : {specs}" if outputs else call
            for name, program in nested.items():
                yield f"  {name}:"
                yield from (f"    {line}" for line in program.lines())
        yield f"return {names(self.outputs)}".rstrip()

    def __reduce__(self) -> tuple[Any, ...]:
        nodes = tuple([node._replace(attrs=dict(node.attrs)) for node in self.nodes])
        return Program, (self.specs, self.inputs, dict(self.constants), nodes, self.outputs)

    def __repr__(self) -> str:
        return "\n".join(self.lines())


def _outline(node: Node) -> Node:
    return node._replace(
        attrs={k: None if type(x) is Program else x for k, x in node.attrs.items()}
    )


def reapply(op: Op, inputs: Tensors, attrs: Attrs) -> Sequence[Tensor]:
    """Apply a recorded op to new inputs."""
    return op.rebuild(*inputs, **attrs) if op.rebuild else current().execute(op, inputs, attrs)


def map_programs(transform: Callable[[Program], Program], attrs: Attrs) -> Attrs:
    """The attributes with each program among them transformed."""
    if Program not in map(type, attrs.values()):
        return attrs
    changed = {name: transform(x) if type(x) is Program else x for name, x in attrs.items()}
    return MappingProxyType(changed)


def has_effects(op: Op, attrs: Attrs) -> bool:
    """Whether the op acts on the world, or holds a program that does."""
    programs = [x for x in attrs.values() if type(x) is Program] if op.multiple else ()
    return op.effect or any(program.without_effects is not program for program in programs)


def without_effects(attrs: Attrs) -> Attrs:
    """An op's attributes, for when it is run a second time."""
    return map_programs(lambda program: program.without_effects, attrs)


def attribute_text(attribute: Any) -> str:
    return str(attribute) if isinstance(attribute, np.dtype) else repr(attribute)


def single_node(op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Program:
    """The program that is just this op."""
    every = (*specs, *op.output_specs(specs, attrs))
    inputs, outputs = tuple(range(len(specs))), tuple(range(len(specs), len(every)))
    return Program(every, inputs, {}, (Node(op, inputs, attrs, outputs, None),), outputs)


def check_inputs(program: Program, specs: Sequence[TensorSpec]) -> None:
    """Raise unless a node that holds the program gives it inputs that it takes."""
    if len(specs) != len(program.inputs) or not all(map(refines, specs, program.input_specs)):
        taken, given = (", ".join(map(str, each[:8])) for each in (program.input_specs, specs))
        raise ShapeError(f"its program takes ({taken}), got ({given})")


def _infer_call(*specs: TensorSpec, program: Program) -> Sequence[TensorSpec]:
    check_inputs(program, specs)
    return program.output_specs


# A whole program as one op. A transform sees it so, and may treat the program once for all calls.
call_op = Op(
    "call",
    _infer_call,
    attrs={"program": Program},
    definition=lambda *inputs, program: program.replay(inputs),
    multiple=True,
    rebuild=lambda *inputs, program: current().call(program, inputs),
)
