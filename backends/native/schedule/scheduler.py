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
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np

from unified_api.backends.native.ir.constants import compilers_program
from unified_api.backends.native.ir.indices import as_linear
from unified_api.backends.native.ir.lazy_arrays import (
    LazyArray,
    MemoryBuffer,
    constant,
    constant_view,
    literal,
)
from unified_api.backends.native.ir.steps import BranchStep, FallbackStep
from unified_api.backends.native.passes.complex_splitting import split_complex
from unified_api.backends.native.passes.half_precision import widen_halves
from unified_api.backends.native.schedule.blocks import StepBlock, outside_buffers
from unified_api.backends.native.schedule.ordering import MIN_UPDATED_SIZE, reads_before_updates
from unified_api.backends.native.schedule.splitting import large_piece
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
# The same limit for a value that is read at two shifts, where storing it would also end the nest.
_MAX_SHIFTED_CYCLES = 6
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


# The values of a program that are still needed, by number, and the number of one of them.
_NamedValue: TypeAlias = tuple[dict[int, LazyArray], int]
# A buffer, and a buffer for its next contents, as `StepBlock.finish` takes them.
Updates: TypeAlias = Sequence[tuple[MemoryBuffer, MemoryBuffer]]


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
        # What a rule has added to this block and may use again, such as a matrix's factors.
        self.reusable: dict[Hashable, Any] = {}
        # The line of the user's code that is being lowered, which errors name.
        self._location: Location | None = outer._location if outer else None
        # By the id of a NumPy array. Holding the array keeps its id from being reused.
        self._constants: dict[int, tuple[np.ndarray, LazyArray]] = outer._constants if outer else {}
        # The values that might keep an update from running in place. They are filed under the
        # buffers that they read only once there is an update, so that other programs pay nothing.
        self._unfiled: list[_NamedValue] = []
        self._readers: dict[MemoryBuffer, list[_NamedValue]] = collections.defaultdict(list)

    def run(self, program: Program, inputs: Sequence[LazyArray]) -> list[LazyArray]:
        """Lower a whole program, and return its outputs."""
        uses = _use_counts(program)
        values = {}
        for value, x in zip(program.inputs, inputs, strict=True):
            x = _literal_if_empty(x)
            values[value] = self.for_reuse(x) if uses[value] > 1 else x
        for value, array in program.constants.items():
            values[value] = self.constant(array)
        returned = set(program.outputs)
        shifted = _read_at_two_shifts(program)
        remaining_uses = uses.copy()
        outer_location = self._location
        for node in reads_before_updates(program):
            self._location = node.location or outer_location
            input_specs = [program.specs[x] for x in node.inputs]
            output_specs = [program.specs[y] for y in node.outputs]
            site = OpSite(node, input_specs, output_specs)
            operands = [values[x] for x in node.inputs]
            for value in _values_used(node):
                remaining_uses[value] -= 1
                if not remaining_uses[value]:
                    del values[value]
            for value, y in zip(node.outputs, self._lower_node(site, operands), strict=True):
                if uses[value]:
                    if not (value in shifted and y.expr.cycles <= _MAX_SHIFTED_CYCLES):
                        y = self._for_uses(y, uses[value], is_returned=value in returned)
                    values[value] = y
                    self._unfiled.append((values, value))
        self._location = outer_location
        outputs = [values[y] for y in program.outputs]
        values.clear()
        return outputs

    def constant(self, array: np.ndarray) -> LazyArray:
        """Return the lazy array for one of a program's constants."""
        if id(array) not in self._constants:
            self._constants[id(array)] = array, constant(array)
        _, lazy_array = self._constants[id(array)]
        return lazy_array

    def _for_uses(self, y: LazyArray, uses: int, is_returned: bool) -> LazyArray:
        """Return a node's output, stored if that is better for its users than leaving it lazy."""
        if uses == 1:
            return self.block.materialize(y) if y.expr.node_count > _MAX_EXPR_NODES else y
        if is_returned and y.is_computed:
            # In row-major order, the stored value can be the output itself.
            return self.block.materialize(y, any_layout=False)
        return self.for_reuse(y)

    def _lower_node(self, site: OpSite, inputs: list[LazyArray]) -> Sequence[LazyArray]:
        """Return a node's outputs, from its op's rule or else from its NumPy kernel."""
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
        return [_literal_if_empty(y) for y in outputs]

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
        if not x.is_computed or x.expr.cycles > _MAX_RECOMPUTE_CYCLES:
            return self.realize(x)
        if as_linear(x):  # indexing by it is a stride only while it stays lazy
            return x
        if x.size > _TINY_ARRAY and x.expr.node_count <= _MAX_EXPR_NODES and not large_piece(x):
            full_loads = _count_full_size_loads(x)
            if not full_loads:
                return x
            if full_loads == 1 and x.expr.cycles <= _MAX_RECOMPUTE_CYCLES_WITH_LOAD:
                return x
        return self.realize(x)

    def for_inner_block(self, x: LazyArray) -> LazyArray:
        """Prepare an array for use in a branch or a loop: realize it, unless it is an index."""
        return x if x.is_index else self.realize(x)

    def mutable_copy(self, x: LazyArray) -> LazyArray:
        """Return a row-major copy that may be written to, and that costs nothing if `x` is dead.

        Any small value that is still lazy and reads `x` is stored first, so that `x` can die.
        """
        if x.is_whole_buffer and x.size >= MIN_UPDATED_SIZE:
            self._file_readers()
            for values, value in self._readers.pop(x.buffer, ()):
                if value in values:
                    (values[value],) = self.store_small_reads([values[value]], [x])
        return self.block.mutable_copy(x)

    def _file_readers(self) -> None:
        """List each new value that is still needed under the buffers that it reads."""
        for values, value in self._unfiled:
            if value in values:
                for buffer in {load.buffer for load in values[value].expr.loads() if load.buffer}:
                    self._readers[buffer].append((values, value))
        self._unfiled.clear()

    def store_small_reads(
        self, arrays: Sequence[LazyArray], updated: Sequence[LazyArray]
    ) -> list[LazyArray]:
        """Return the `arrays`, after storing each that reads a much larger array in `updated`.

        The updated array can then be overwritten, since nothing that is still lazy reads it.
        """
        updated_sizes = {y.buffer: y.size for y in updated if y.is_view}

        def is_small_read(x: LazyArray) -> bool:
            buffers = [load.buffer for load in x.expr.loads() if load.buffer]
            return any(2 * x.size <= updated_sizes.get(buffer, -1) for buffer in buffers)

        return [self.block.materialize(x) if x.size and is_small_read(x) else x for x in arrays]

    def add_branch(
        self,
        flag: LazyArray,
        if_true: Callable[[Scheduler], Updates | None],
        if_false: Callable[[Scheduler], Updates | None],
        writes: Sequence[LazyArray],
    ) -> None:
        """Add a step that runs one of two blocks, which write to the arrays in `writes`.

        Each function is given a new scheduler to add its block's steps to, and may return updates
        for the end of that block.
        """
        flag = self.as_view(flag)
        written = [y.buffer for y in writes]
        reads = [flag.buffer, *written]  # an array that is updated in place keeps its other entries
        branches = []
        for add_steps in (if_true, if_false):
            inner = Scheduler(self)
            updates = add_steps(inner) or ()
            steps = inner.block.finish(updates)
            branches.append(steps)
            reads += outside_buffers(steps, inner.block)
        self.block.append(BranchStep(reads, written, flag, *branches))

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


def _count_full_size_loads(x: LazyArray) -> int:
    """Return how many different loads of an array are not broadcast."""
    loads = [load for load in x.expr.loads() if x.footprint(load) == x.size]
    if x.expr.has_pieces:  # the pieces of one buffer are never read together, so they count as one
        return len({load.buffer for load in loads})
    return len({(load.buffer, load.offset) for load in loads})


def _literal_if_empty(x: LazyArray) -> LazyArray:
    """Replace an empty array by a literal, so that no rule ever loads from it."""
    return x if x.size else literal(0, x.dtype, x.shape)


def _values_used(node: Node) -> Collection[int]:
    """Return a node's inputs, as often as it would compute each. `x * x` computes `x` once."""
    return set(node.inputs) if node.op.elementwise else node.inputs


def _read_at_two_shifts(program: Program) -> set[int]:
    """Return the large values that have two uses, of which one is a slice of nearly all of it."""

    def find() -> set[int]:
        uses = _use_counts(program)
        shifted = set()
        for node in program.nodes:
            if node.op.name == "slice" and uses[node.inputs[0]] == 2:
                whole, part = (program.specs[x] for x in (*node.inputs, *node.outputs))
                if whole.large and 2 * math.prod(part.dims) > math.prod(whole.dims):
                    shifted.add(node.inputs[0])
        return shifted.difference(program.outputs)

    return program.derive(_read_at_two_shifts, find)


def _use_counts(program: Program) -> collections.Counter[int]:
    """Return how many times each value would be computed if it stayed lazy."""

    def count() -> collections.Counter[int]:
        uses = collections.Counter(program.outputs)
        for node in program.nodes:
            uses.update(_values_used(node))
        return uses

    return program.derive(_use_counts, count)


@functools.lru_cache(maxsize=128)
def _lowered_definition(
    op: Op, specs: tuple[TensorSpec, ...], *attr_items: tuple[str, Hashable]
) -> Program:
    """Return an op's definition as a program that has only ops which the scheduler supports."""
    attrs: Attrs = dict(attr_items)
    return compilers_program(for_scheduler(definition_of(op, specs, attrs)))
