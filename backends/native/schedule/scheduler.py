"""Lowers a program's nodes one by one, and decides which values stay lazy and which are stored.

Each node goes to its op's rule, which returns lazy arrays: expressions for the element at an index.
A value stays lazy, and so fuses into its users, until its expression is too large, or it is used
more than once and is too costly to recompute. A node with no rule falls back to its NumPy kernel.

To *realize* a value, in Inductor's word, is to store it unless it is a *view*, which is already in
memory, or a *literal*, which is the same number everywhere.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from unified_api.backends.native.ir.lazy_arrays import (
    LazyArray,
    MemoryBuffer,
    constant,
    constant_view,
    literal,
)
from unified_api.backends.native.ir.steps import FallbackStep
from unified_api.backends.native.passes.complex_splitting import split_complex
from unified_api.backends.native.passes.half_precision import widen_halves
from unified_api.backends.native.schedule.blocks import StepBlock
from unified_api.backends.numpy.kernels import registry
from unified_api.backends.shared.registry import OpTable
from unified_api.core import Attrs, Ints, Node, Op, Program, TensorSpec, dtypes
from unified_api.core.lowering import definition_of, lower
from unified_api.core.source import Location

# Store an expression of more nodes than this, since every slice or broadcast rewrites all of it.
_MAX_EXPR_NODES = 48
# Recompute a value that costs at most this many cycles, since storing and loading it costs more.
_MAX_RECOMPUTE_CYCLES = 10
# The same limit for a value that reads a full-size array, since recomputing it saves no load.
_MAX_RECOMPUTE_CYCLES_WITH_LOAD = 5
# The same limit for a value that is broadcast, and so would be recomputed many times.
_MAX_BROADCAST_CYCLES = 2
# Never recompute a value of at most this many elements, since only its compile time matters.
_TINY_ARRAY = 64

# The rules by op name, which the modules in `rules/` add. `rule(scheduler, site, *inputs, **attrs)`
# returns the op's output or a list of outputs, or `None` to fall back to NumPy.
arithmetic_rules = OpTable()  # for real inputs, which `for_scheduler` widens from half precision
any_dtype_rules = OpTable()  # for ops that move elements or hold programs, or take complex views


def has_rule(op: Op) -> bool:
    """Return whether an op has a rule of its own. Elementwise ops share one rule instead."""
    return op.name in arithmetic_rules or op.name in any_dtype_rules


def supports(op: Op) -> bool:
    """Return whether an op reaches the scheduler, and is not first replaced by its definition."""
    return has_rule(op) or registry.supports(op)


def for_scheduler(program: Program) -> Program:
    """Return a program with only supported ops, and no complex or half-precision arithmetic."""
    program = lower(program, supports)
    split = split_complex(program)
    if split is not program:
        program = lower(split, supports)
    return widen_halves(program, lambda op: op.name in any_dtype_rules)


class OpSite(NamedTuple):
    """The node that a rule is lowering, with its specs."""

    node: Node
    input_specs: Sequence[TensorSpec]
    output_specs: Sequence[TensorSpec]

    @property
    def output(self) -> TensorSpec:
        """The spec of the first output, which for most ops is the only one."""
        return self.output_specs[0]


@final
class Scheduler:
    """Adds steps to one *block*, the list of steps of a program, a branch or a loop's body.

    A branch or a loop's body has a scheduler of its own. Its `outer` is the scheduler around it,
    and `repeats` estimates how often it runs each time that the outer block runs.
    """

    def __init__(self, outer: Scheduler | None = None, repeats: int = 1) -> None:
        self.outer = outer
        self.block: StepBlock = StepBlock(repeats * outer.block.repeats if outer else repeats)
        # In a loop's body, the buffers that are the same in every iteration.
        self.invariant_buffers: set[MemoryBuffer] = set()
        # The line of the user's code that is being lowered, which errors name.
        self._location: Location | None = outer._location if outer else None
        # By the id of a NumPy array. Holding the array keeps its id from being reused.
        self._constants: dict[int, tuple[np.ndarray, LazyArray]] = outer._constants if outer else {}

    def run(self, program: Program, inputs: Sequence[LazyArray]) -> list[LazyArray]:
        """Lower a whole program, and return its outputs."""
        values = self.initial_values(program, zip(program.inputs, inputs, strict=True))
        self.run_nodes(program, program.nodes, values)
        return [values[y] for y in program.outputs]

    def initial_values(
        self, program: Program, inputs: Iterable[tuple[int, LazyArray]]
    ) -> dict[int, LazyArray]:
        """Return the arrays of a program's constants and of the given inputs, by value number."""
        uses = _use_counts(program)
        values = {value: self.for_reuse(x) if uses[value] > 1 else x for value, x in inputs}
        for value, array in program.constants.items():
            if id(array) not in self._constants:
                self._constants[id(array)] = array, constant(array)
            _, values[value] = self._constants[id(array)]
        return values

    def run_nodes(
        self, program: Program, nodes: Iterable[Node], values: dict[int, LazyArray]
    ) -> None:
        """Lower some of a program's nodes, and add their outputs to `values`."""
        uses = _use_counts(program)
        returned = set(program.outputs)
        outer_location = self._location
        for node in nodes:
            self._location = node.location or outer_location
            input_specs = [program.specs[x] for x in node.inputs]
            output_specs = [program.specs[y] for y in node.outputs]
            site = OpSite(node, input_specs, output_specs)
            outputs = self._lower_node(site, [values[x] for x in node.inputs])
            for value, y in zip(node.outputs, outputs, strict=True):
                if uses[value] <= 1:
                    if y.expr.node_count > _MAX_EXPR_NODES:
                        y = self.block.materialize(y)
                elif value in returned and y.is_computed:
                    # In row-major order, the stored value can be the output itself.
                    y = self.block.materialize(y, any_layout=False)
                else:
                    y = self.for_reuse(y)
                values[value] = y
        self._location = outer_location

    def _lower_node(self, site: OpSite, inputs: list[LazyArray]) -> Sequence[LazyArray]:
        """Return a node's outputs. An empty output is a literal, so nothing ever loads from it."""
        node, input_specs, output_specs = site
        op = node.op
        if not any(y.size for y in output_specs) and not node.observable:
            return [literal(0, y.dtype, y.dims) for y in output_specs]
        rule = any_dtype_rules.get(op.name)
        specs = (*input_specs, *output_specs)
        if not rule and not op.host and not any(x.dtype in dtypes.COMPLEX for x in specs):
            rule = arithmetic_rules.get(op.name)
            if not rule and op.elementwise:
                rule = arithmetic_rules["elementwise"]
        result = rule(self, site, *inputs, **node.attrs) if rule else None
        if result is None:
            result = self.fall_back(site, *inputs)
        outputs = [result] if isinstance(result, LazyArray) else result
        return [y if y.size else literal(0, y.dtype, y.shape) for y in outputs]

    def decompose(self, site: OpSite, *inputs: LazyArray, **attrs: Any) -> list[LazyArray] | None:
        """Lower an op's definition, or return `None` if it has none. This can serve as a rule."""
        op = site.node.op
        if op.definition is None:
            return None
        return self.run(_lowered_definition(op, tuple(site.input_specs), *attrs.items()), inputs)

    def fall_back(self, site: OpSite, *inputs: LazyArray) -> list[LazyArray]:
        """Add a step that runs the node with its NumPy kernel, and return the outputs."""
        views = [self.as_view(x) for x in inputs]
        outputs = [self.block.allocate(y.dims, y.dtype) for y in site.output_specs]
        step = FallbackStep(
            reads=[x.buffer for x in views],
            writes=[y.buffer for y in outputs],
            node=site.node._replace(location=self._location),
            input_specs=site.input_specs,
            inputs=views,
            outputs=outputs,
        )
        self.block.append(step)
        return outputs

    def as_view(self, x: LazyArray) -> LazyArray:
        """Return the array as a view of memory, with any strides, even if it is a literal."""
        if x.expr.literal is not None:
            scalar = np.frombuffer(x.expr.literal, x.dtype).reshape(())
            return constant_view(scalar).broadcast(x.shape)
        return x if x.is_view else self.block.materialize(x, any_layout=False)

    def realize(self, x: LazyArray) -> LazyArray:
        """Return the array as a view or a literal, storing it if it is neither."""
        return self.block.materialize(x) if x.is_computed else x

    def for_reuse(self, x: LazyArray) -> LazyArray:
        """Prepare an array for several uses: realize it, unless recomputing it is cheaper."""
        if x.is_computed and x.expr.cycles <= _MAX_RECOMPUTE_CYCLES and x.size > _TINY_ARRAY:
            loads = {(load.buffer, load.offset): load for load in x.expr.loads()}.values()
            full_size = [load for load in loads if x.footprint(load) == x.size]
            if not full_size:
                return x
            if len(full_size) == 1 and x.expr.cycles <= _MAX_RECOMPUTE_CYCLES_WITH_LOAD:
                return x
        return self.realize(x)

    def broadcast(self, x: LazyArray, shape: Ints) -> LazyArray:
        """Broadcast an array, and realize it first if repeating its work would be costly."""
        if x.expr.cycles > _MAX_BROADCAST_CYCLES and x.size < math.prod(shape):
            x = self.realize(x)
        return x.broadcast(shape)

    def reshape(self, x: LazyArray, shape: Ints) -> LazyArray:
        """Reshape an array, and store it first if strides cannot express the new shape."""
        result = x.reshaped(shape) or self.block.materialize(x, any_layout=False).reshaped(shape)
        assert result
        return result


def _use_counts(program: Program) -> collections.Counter[int]:
    """Return how many times each value would be computed if it stayed lazy."""

    def count() -> collections.Counter[int]:
        uses = collections.Counter(program.outputs)
        for node in program.nodes:  # `x * x` computes `x` once
            uses.update(set(node.inputs) if node.op.elementwise else node.inputs)
        return uses

    return program.derive(_use_counts, count)


@functools.lru_cache(maxsize=1024)
def _lowered_definition(
    op: Op, specs: tuple[TensorSpec, ...], *attr_items: tuple[str, Hashable]
) -> Program:
    """Return an op's definition as a program that has only ops which the scheduler supports."""
    attrs: Attrs = dict(attr_items)
    return for_scheduler(definition_of(op, specs, attrs))
