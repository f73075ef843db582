"""`Program`: a flat list of ops over numbered values, which is what a backend compiles.

A program is immutable, and knows nothing of Python's trees or variables; a `Graph` adds those. It
is in static single assignment form. Branches and loops are nodes that hold programs as attributes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, cast, final

import numpy as np

from unified_api.core.attributes import Attrs
from unified_api.core.context import Op, current
from unified_api.core.source import Location, blame, origin
from unified_api.core.spec import TensorSpec, refines
from unified_api.core.static import same_bits
from unified_api.core.tensor import Tensor, Tensors
from unified_api.errors import ShapeError

T = TypeVar("T")

_ITSELF = object()  # stands for a program in its own cache
_DERIVED_LIMIT = 128  # a program's cache is emptied at this size, so new shapes cannot fill memory
_MAX_PRINTED_SIZE = 8  # a larger constant is printed as "..."


class Node(NamedTuple):
    """One use of an op in a program.

    Attributes:
        op: The op.
        inputs: The numbers of the values that it takes.
        attrs: Its attributes, by name.
        outputs: The numbers of the values that it defines.
        location: The line of the user's code that it came from, if that is known.
    """

    op: Op
    inputs: tuple[int, ...]
    attrs: Attrs
    outputs: tuple[int, ...]
    location: Location | None

    @property
    def programs(self) -> list[Program]:
        """The programs among the node's attributes, which are branches and loop bodies."""
        return [value for value in self.attrs.values() if type(value) is Program]

    @property
    def observable(self) -> bool:
        """Whether the node has an effect or can raise, and so must run even if it is unused."""
        op = self.op
        if not op.multiple:  # every op with an effect, a check or a program returns a tuple
            return False
        return bool(op.effect or op.error or op.host) or any(p.observable for p in self.programs)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A pure function as a list of nodes. Each value is an index into `specs`, and is defined once.

    Attributes:
        specs: The spec of each value.
        inputs: The values that the caller passes.
        constants: The NumPy array of each constant value.
        nodes: The nodes, in the order in which they run.
        outputs: The values that are returned.
    """

    specs: tuple[TensorSpec, ...]
    inputs: tuple[int, ...]
    constants: Mapping[int, np.ndarray]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @cached_property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        """The spec of each input."""
        return tuple([self.specs[value] for value in self.inputs])

    @cached_property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        """The spec of each output."""
        return tuple([self.specs[value] for value in self.outputs])

    @cached_property
    def static(self) -> bool:
        """Whether the size of every input is known."""
        return all(spec.static for spec in self.input_specs)

    @cached_property
    def settled(self) -> bool:
        """Whether every size is known, in branches and loops too, and no call is deferred.

        Only such a program can be compiled or differentiated.
        """
        if not all(spec.static for spec in self.specs):
            return False
        # An op with a `rebuild` either holds programs, or waits for a size as a deferred call does.
        held = [node.programs for node in self.nodes if node.op.rebuild]
        return all(programs and all(x.settled for x in programs) for programs in held)

    @cached_property
    def observable(self) -> bool:
        """Whether running the program can raise or have an effect."""
        return any(node.observable for node in self.nodes)

    @cached_property
    def without_effects(self) -> Program:
        """The program without its prints and dumps, for when a gradient runs it a second time."""
        if not any(has_effects(node.op, node.attrs) for node in self.nodes):
            return self
        kept = [node for node in self.nodes if not node.op.effect]
        nodes = [node._replace(attrs=without_effects(node.attrs)) for node in kept]
        return dataclasses.replace(self, nodes=tuple(nodes))

    @cached_property
    def _derived(self) -> dict[Hashable, Any]:
        return {}

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return something that is made from this program, and cache it with the program.

        Args:
            key: What identifies the result, such as the backend that compiles the program.
            make: A function that makes the result, which must not be `None`.
        """
        derived: T | None = self._derived.get(key)
        if derived is None:
            if len(self._derived) >= _DERIVED_LIMIT:
                self._derived.clear()
            made = make()
            # A program that held itself would keep its kernels until the garbage collector ran.
            derived = self._derived.setdefault(key, _ITSELF if made is self else made)
        assert derived is not None
        return cast(T, self) if derived is _ITSELF else derived

    def is_same(self, other: Program) -> bool:
        """Return whether another program has the same nodes and constants, from the same lines.

        Args:
            other: The program to compare with.
        """
        return (
            self._outline() == other._outline()
            and all(map(same_bits, self.constants.values(), other.constants.values()))
            and all(map(Program.is_same, self._subprograms(), other._subprograms()))
        )

    def _outline(self) -> tuple[Any, ...]:
        """Return the parts that `==` can compare, which excludes arrays and nested programs."""
        nodes = list(map(_without_programs, self.nodes))
        return self.specs, self.inputs, self.outputs, list(self.constants), nodes

    def _subprograms(self) -> list[Program]:
        return [program for node in self.nodes for program in node.programs]

    def replay(self, inputs: Sequence[Tensor]) -> Tensors:
        """Send the program's ops to the current context, one at a time.

        Under a trace this inlines the program, or specializes it to better known shapes. Under a
        tape or another transform it differentiates or maps the program.

        Args:
            inputs: A tensor for each of the program's inputs.

        Returns:
            A tuple of the outputs.
        """
        context = current()
        values = {value: context.constant(array) for value, array in self.constants.items()}
        values.update(zip(self.inputs, inputs, strict=True))
        outer_origin = origin.get()
        token = origin.set(outer_origin)
        location = None
        try:
            for op, sources, attrs, targets, location in self.nodes:
                if context.locates:
                    origin.set(location or outer_origin)
                outputs = reapply(op, tuple([values[value] for value in sources]), attrs)
                values.update(zip(targets, outputs))
        except Exception as error:
            blame(error, location)
            raise
        finally:
            origin.reset(token)
        return tuple([values[value] for value in self.outputs])

    def lines(self, labels: Sequence[str] = ()) -> Iterator[str]:
        """Yield the program as lines of text.

        Args:
            labels: A description of each input, such as "parameter 'x'".
        """
        numbers: dict[int, int] = {}

        def names(values: Sequence[int]) -> str:
            return ", ".join(f"%{numbers.setdefault(value, len(numbers))}" for value in values)

        for value, label in zip(self.inputs, labels or ["input"] * len(self.inputs)):
            yield f"{names([value])} = {label} : {self.specs[value]}"
        for value, array in self.constants.items():
            shown = array.tolist() if array.size <= _MAX_PRINTED_SIZE else "..."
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


def _without_programs(node: Node) -> Node:
    attrs = {name: None if type(x) is Program else x for name, x in node.attrs.items()}
    return node._replace(attrs=attrs)


def reapply(op: Op, inputs: Tensors, attrs: Attrs) -> Sequence[Tensor]:
    """Run a node's op on new inputs, whose shapes may be better known than when it was traced."""
    return op.rebuild(*inputs, **attrs) if op.rebuild else current().execute(op, inputs, attrs)


def map_programs(transform: Callable[[Program], Program], attrs: Attrs) -> Attrs:
    """Return an op's attributes with `transform` applied to each that is a program."""
    if Program not in map(type, attrs.values()):
        return attrs
    changed = {name: transform(x) if type(x) is Program else x for name, x in attrs.items()}
    return MappingProxyType(changed)


def has_effects(op: Op, attrs: Attrs) -> bool:
    """Return whether the op has a side effect, or holds a program that has one."""
    programs = [x for x in attrs.values() if type(x) is Program] if op.multiple else ()
    return op.effect or any(program.without_effects is not program for program in programs)


def without_effects(attrs: Attrs) -> Attrs:
    """Return an op's attributes with the side effects taken out of their programs."""
    return map_programs(lambda program: program.without_effects, attrs)


def attribute_text(attribute: Any) -> str:
    """Return an attribute as a printed or drawn graph shows it."""
    return str(attribute) if isinstance(attribute, np.dtype) else repr(attribute)


def producers(program: Program) -> dict[int, Node]:
    """Return the node that computes each value of a program. The result is cached."""
    return program.derive(producers, lambda: {y: x for x in program.nodes for y in x.outputs})


def nodes_at_any_depth(program: Program) -> Iterator[Node]:
    """Yield the nodes of a program, and those of its branches and loops."""
    for node in program.nodes:
        yield node
        if node.op.multiple:
            for nested in node.programs:
                yield from nodes_at_any_depth(nested)


def single_node(op: Op, specs: Sequence[TensorSpec], attrs: Attrs) -> Program:
    """Return the program that applies just this op to inputs with these specs."""
    all_specs = (*specs, *op.output_specs(specs, attrs))
    inputs = tuple(range(len(specs)))
    outputs = tuple(range(len(specs), len(all_specs)))
    node = Node(op, inputs, attrs, outputs, location=None)
    return Program(all_specs, inputs, constants={}, nodes=(node,), outputs=outputs)


def check_inputs(program: Program, specs: Sequence[TensorSpec]) -> None:
    """Check that inputs with these specs fit a program, for the type rule of an op holding it."""
    if len(specs) != len(program.inputs) or not all(map(refines, specs, program.input_specs)):
        taken, given = (", ".join(map(str, each[:8])) for each in (program.input_specs, specs))
        raise ShapeError(f"its program takes ({taken}), got ({given})")


def _infer_call(*specs: TensorSpec, program: Program) -> Sequence[TensorSpec]:
    check_inputs(program, specs)
    return program.output_specs


# A whole program as one op. A transform is sent this op when a graph is called, so it can
# transform the program once and cache the result.
call_op = Op(
    "call",
    _infer_call,
    attrs={"program": Program},
    definition=lambda *inputs, program: program.replay(inputs),
    multiple=True,
    rebuild=lambda *inputs, program: current().call(program, inputs),
)
