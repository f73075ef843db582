"""From a program to steps: which values stay formulas, and which are stored."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from unified_api.backends.native.ir.lazy_arrays import Array, Buffer, constant, in_memory, literal
from unified_api.backends.native.ir.loop_nests import COMPUTED
from unified_api.backends.native.ir.steps import Host
from unified_api.backends.native.schedule.blocks import Block
from unified_api.backends.numpy.kernels import registry
from unified_api.backends.shared.registry import OpTable
from unified_api.core import Attrs, Ints, Node, Op, Program, TensorSpec
from unified_api.core.lowering import definition_of, lower
from unified_api.core.source import Location

_LONGEST = 48  # nodes in a formula
_CHEAP = 10  # cycles that are spent again, sooner than store a value and load it
_TINY = 64  # elements; a value with no more is computed once, since only its code costs anything

# `rule(scheduler, site, *arrays, **attrs)` gives an op's outputs, or `None` to leave it to NumPy.
# Those in `moves` are for every dtype.
rules, moves = OpTable(), OpTable()


def supports(op: Op) -> bool:
    """Whether the op reaches the scheduler, which may still take its definition."""
    return op.name in rules or op.name in moves or registry.supports(op)


@final
class Scheduler:
    """Adds the steps of programs to one block."""

    def __init__(self, outer: Scheduler | None = None, repeats: int = 1) -> None:
        self.block: Block = Block(repeats * (outer.block.repeats if outer else 1))
        self.outer = outer
        self.location: Location | None = outer.location if outer else None
        self._constants: dict[int, tuple[np.ndarray, Array]] = outer._constants if outer else {}
        self.steady: set[Buffer] = set()  # in a loop's body, those that no step changes

    def run(self, program: Program, inputs: Sequence[Array]) -> list[Array]:
        values = self.start(program, zip(program.inputs, inputs, strict=True))
        self.advance(program, program.nodes, values)
        return [values[y] for y in program.outputs]

    def start(self, program: Program, known: Iterable[tuple[int, Array]]) -> dict[int, Array]:
        uses = _uses(program)
        values = {value: self.shared(x) if uses[value] > 1 else x for value, x in known}
        for value, array in program.constants.items():
            if id(array) not in self._constants:
                self._constants[id(array)] = array, constant(array)
            values[value] = self._constants[id(array)][1]
        return values

    def advance(self, program: Program, nodes: Iterable[Node], values: dict[int, Array]) -> None:
        """Schedule some of a program's nodes, and add their outputs to its values."""
        uses, around, returned = _uses(program), self.location, set(program.outputs)
        for node in nodes:
            self.location = node.location or around
            specs, results = ([program.specs[x] for x in xs] for xs in (node.inputs, node.outputs))
            outputs = self._outputs(Site(node, specs, results), [values[x] for x in node.inputs])
            for value, y in zip(node.outputs, outputs, strict=True):
                if uses[value] > 1 and value in returned and y.term.arguments:
                    y = self.block.stored(y, any_layout=False)
                values[value] = self.shared(y) if uses[value] > 1 else self.bounded(y)
        self.location = around

    def _outputs(self, site: Site, inputs: list[Array]) -> Sequence[Array]:
        node, specs, results = site
        op = node.op
        if not any(y.size for y in results) and not node.observable:
            return [literal(0, y.dtype, y.dims) for y in results]
        rule = moves.get(op.name)
        if not rule and not op.host and all(x.dtype in COMPUTED for x in (*specs, *results)):
            rule = rules.get(op.name) or (rules["elementwise"] if op.elementwise else None)
        found = rule(self, site, *inputs, **node.attrs) if rule else None
        found = self.host(site, *inputs) if found is None else found
        outputs = [found] if isinstance(found, Array) else found
        return [y if y.size else literal(0, y.dtype, y.shape) for y in outputs]

    def expand(self, site: Site, *inputs: Array, **attrs: Any) -> list[Array] | None:
        """The rule that takes an op's definition."""
        if site.node.op.definition is None:
            return None
        return self.run(_definition(site.node.op, tuple(site.specs), *attrs.items()), inputs)

    def host(self, site: Site, *inputs: Array) -> list[Array]:
        views = [self.view(x) for x in inputs]
        outputs = [self.block.new(y.dims, y.dtype) for y in site.results]
        reads, writes = ([x.buffer for x in each] for each in (views, outputs))
        node = site.node._replace(location=self.location)
        self.block.append(Host(reads, writes, node, site.specs, views, outputs))
        return outputs

    def view(self, x: Array) -> Array:
        """In memory, with any strides."""
        if x.term.bytes is not None:
            return in_memory(np.frombuffer(x.term.bytes, x.dtype).reshape(())).broadcast(x.shape)
        return self.block.view(x)

    def settled(self, x: Array) -> Array:
        """In memory, or a literal."""
        return self.block.stored(x) if x.term.arguments else x

    def bounded(self, x: Array) -> Array:
        return self.block.stored(x) if x.term.size > _LONGEST else x

    def shared(self, x: Array) -> Array:
        """Fit for several uses: stored, unless it is cheap and reads no more than that would."""
        if x.term.arguments and x.term.cycles <= _CHEAP and x.size > _TINY:
            loads = {(load.buffer, load.offset): load for load in x.term.loads()}.values()
            large = [load.dtype.itemsize for load in loads if x.footprint(load) == x.size]
            if not large or (len(large) == 1 and x.term.cycles <= _CHEAP // 2):
                return x
        return self.settled(x)

    def broadcast(self, x: Array, shape: Ints) -> Array:
        if x.term.cycles > 2 and x.size < math.prod(shape):
            x = self.settled(x)
        return x.broadcast(shape)

    def reshaped(self, x: Array, shape: Ints) -> Array:
        found = x.reshaped(shape) or self.block.stored(x, any_layout=False).reshaped(shape)
        assert found
        return found


class Site(NamedTuple):
    """A node, with the specs of its inputs and its results."""

    node: Node
    specs: Sequence[TensorSpec]
    results: Sequence[TensorSpec]

    @property
    def result(self) -> TensorSpec:
        return self.results[0]


def _uses(program: Program) -> collections.Counter[int]:
    def count() -> collections.Counter[int]:
        uses = collections.Counter(program.outputs)
        for node in program.nodes:  # `x * x` computes `x` once
            uses.update(set(node.inputs) if node.op.elementwise else node.inputs)
        return uses

    return program.derive(_uses, count)


@functools.lru_cache(maxsize=1024)
def _definition(op: Op, specs: tuple[TensorSpec, ...], *attrs: tuple[str, Hashable]) -> Program:
    given: Attrs = dict(attrs)
    return lower(definition_of(op, specs, given), supports)
