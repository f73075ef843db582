"""Rewrites nested loops as one `while_loop`, so that their backward pass keeps what steps touch.

An inner `while_loop` has no known length, so an outer loop cannot stack its residuals. If it
updates a large array, the outer loop would have to keep all of that array at each step. A single
`while_loop` needs only the entries that each step reads, so the nest is differentiated as one.

The inner loops cut the outer body into *segments*. Each step of the flat loop runs either one
segment or one step of an inner loop, and a carry, the *phase*, says which. The values that pass
between phases become carries too, called *slots*. An array that is only ever updated keeps one slot
for all its versions, so that it can stay in place.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import final

from unified_api.core import Attrs, Node, Op, Program, Tensor, Tensors, TensorSpec
from unified_api.core.lowering import prune, trimmed
from unified_api.core.program import nodes_at_any_depth, single_node
from unified_api.gradients.engine.dependence import has_custom_backward
from unified_api.gradients.residuals.preparation import prepared
from unified_api.gradients.residuals.undo import has_chain, updated_input
from unified_api.ops.creation import full, zeros
from unified_api.ops.elementwise import where
from unified_api.ops.indexing.declarations import UPDATE_OPS, gather_op, scatter_set_op
from unified_api.ops.indexing.reads import is_small_read, small_part_size
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import cond_op, scan_op, while_op
from unified_api.tracing.nested.remat import remat_op
from unified_api.tracing.nested.rewinding import MOST_STEPS
from unified_api.tracing.nested.subgraphs import traced_cond, traced_while

# A smaller array is stored in less time than a step of the flat loop spends on its phases.
_MIN_ARRAY_SIZE = 1024
# The array must have this many times the entries that a step of the flat loop touches.
_MIN_ARRAY_RATIO = 8
# Every step of the flat loop keeps room for the residuals of every phase. So all the phases may
# touch only this many times the entries that an innermost step does, or else this few entries.
_MAX_STEP_RATIO = 8
_FEW_ENTRIES = 256


def flattened(op: Op, xs: Tensors, attrs: Attrs, used: Sequence[int]) -> Program | None:
    """Return a `scan` or a `while_loop` as a program with one flat loop, if that is worthwhile.

    The program takes the loop's inputs `xs`, and returns its outputs at the positions `used`.
    """
    body = attrs["body"]
    other_attrs = [(name, x) for name, x in attrs.items() if name != "body"]

    def make() -> list[Program | None]:  # in a list, since `derive` cannot cache `None`
        size = _stored_array_size(op, body, attrs["carries"])
        # Beyond one block of steps, a `while_loop` is slow to differentiate a user's backward.
        if size < _MIN_ARRAY_SIZE or has_custom_backward(body):
            return [None]
        nest = single_node(op, [x.spec for x in xs], {**attrs, "body": prepared(body)})
        nest = replace(nest, outputs=tuple(nest.outputs[i] for i in used)).without_effects
        flat = _with_flat_loops(nest, size)
        return [flat if _is_cheaper(flat, nest, size) else None]

    cached: list[Program | None] = body.derive((flattened, op, tuple(used), *other_attrs), make)
    return cached[0]


def _stored_array_size(op: Op, body: Program, carries: int) -> int:
    """Return the size of the largest carry that a loop must store for an inner `while_loop`."""
    inner_loops = [node for node in body.nodes if _is_or_holds_while(node)]
    if not inner_loops:
        return 0
    originals = _originals(body, carries)
    passed = {originals.get(x) for node in inner_loops for x in node.inputs}
    sizes = [
        body.specs[carry].size or 0
        for i, carry in enumerate(body.inputs[:carries])
        # A scan restores a carry that has a chain from its log.
        if carry in passed and not (op is scan_op and has_chain(body, i, carries))
    ]
    return max(sizes, default=0)


def _is_or_holds_while(node: Node) -> bool:
    """Return whether a node is a `while_loop`, or a scan that has one outside any branch."""
    if node.op is scan_op:
        return any(map(_is_or_holds_while, node.attrs["body"].nodes))
    return node.op is while_op


def _originals(body: Program, carries: int) -> dict[int, int]:
    """Return, for each version of a large carry, the input of the body that it is an update of."""
    originals = {x: x for x in body.inputs[:carries] if small_part_size(body.specs[x])}
    for node in body.nodes:
        if originals.keys().isdisjoint(node.inputs):
            continue
        for position, y in enumerate(node.outputs):
            is_carry = position < node.attrs.get("carries", 0)
            x = node.inputs[position] if is_carry else updated_input(node, position)
            if x in originals:
                originals[y] = originals[x]
    return originals


def _is_cheaper(flat: Program, nest: Program, size: int) -> bool:
    """Return whether the flat loop's steps touch far less than an array of this size."""
    loops = [node for node in flat.nodes if node.op is while_op]
    if not loops:  # nothing that is used depends on the loop
        return False
    body, carries = loops[0].attrs["body"], loops[0].attrs["carries"]
    replaced = [body.input_specs[i] for i in range(carries) if not has_chain(body, i, carries)]
    entries = _entries_touched(body) + sum(spec.size or 0 for spec in replaced)
    old_bodies = [node.attrs["body"] for node in nodes_at_any_depth(nest) if node.op is while_op]
    innermost = min(map(_entries_touched, old_bodies))
    allowed = max(_MAX_STEP_RATIO * innermost, _FEW_ENTRIES)
    return entries <= min(allowed, size // _MIN_ARRAY_RATIO)


def _entries_touched(program: Program) -> int:
    """Return about how many entries a program reads and writes, if it takes all its branches."""
    total = 0
    for node in program.nodes:
        if node.op in (cond_op, remat_op, scan_op):
            total += node.attrs.get("length", 1) * sum(map(_entries_touched, node.programs))
            continue
        if node.op in UPDATE_OPS:
            values = node.inputs[1:]
        else:
            values = node.outputs if is_small_read(program, node) else node.inputs + node.outputs
        total += max([program.specs[x].size or 0 for x in values], default=0)
    return total


def _is_to_flatten(program: Program, node: Node, size: int) -> bool:
    """Return whether a node is a loop of unknown length that takes an array of this size."""
    takes_array = any((program.specs[x].size or 0) >= size for x in node.inputs)
    return takes_array and _is_or_holds_while(node)


def _with_flat_loops(program: Program, size: int) -> Program:
    """Return the program with a flat loop in place of each node that `_is_to_flatten`.

    Here and below, `size` is that of the array which the outermost loop would have had to store.
    """
    program = prune(program, trimmed)

    def run(*inputs: Tensor) -> Tensors:
        values = dict(zip(program.inputs, inputs))
        for node in program.nodes:
            if _is_to_flatten(program, node, size):
                operands = _evaluate(program, (), values, node.inputs)
                record = _flat_scan if node.op is scan_op else _flat_capped_while
                outputs = record(operands, size, **node.attrs)
            else:
                outputs = _evaluate(program, [node], values, node.outputs)
            values.update(zip(node.outputs, outputs))
        return _evaluate(program, (), values, program.outputs)

    return subprogram(run, program.input_specs)


def _evaluate(
    program: Program, nodes: Sequence[Node], values: dict[int, Tensor], wanted: Sequence[int]
) -> Tensors:
    """Replay some nodes of a program on the `values` so far, and return the `wanted` values."""
    needed = {*wanted, *(x for node in nodes for x in node.inputs)}
    made = {y for node in nodes for y in node.outputs}
    given = tuple(x for x in sorted(needed - made) if x in values)
    constants = {x: program.constants[x] for x in needed if x in program.constants}
    part = Program(program.specs, given, constants, tuple(nodes), tuple(wanted))
    return part.replay([values[x] for x in given])


def _flat_scan(
    inputs: Tensors,
    size: int,
    body: Program,
    carries: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> Tensors:
    """Record a scan as a flat loop, which counts the steps and carries the stacks."""
    stacks = [zeros((length, *spec.dims), spec.dtype) for spec in body.output_specs[carries:]]
    if not length:
        return (*inputs[:carries], *stacks)
    first = [full((), True), full((), 0), *inputs[:carries], *stacks]

    def step(going: Tensor, count: Tensor, *others: Tensor) -> list[Tensor]:
        carry, stacks = others[:carries], others[carries : len(body.outputs)]
        operands = others[len(body.outputs) :]
        index = length - 1 - count if reverse else count
        rows = [gather_op(x, index) for x in operands[:scanned]]
        outputs = body.replay([*carry, *rows, *operands[scanned:]])
        filled = [scatter_set_op(stack, y, index) for stack, y in zip(stacks, outputs[carries:])]
        return [count + 1 < length, count + 1, *outputs[:carries], *filled]

    all_inputs = [*first, *inputs[carries:]]
    _going, _count, *outputs = _flat_while(subprogram(step, _specs(all_inputs)), all_inputs, size)
    return tuple(outputs)


def _flat_capped_while(
    inputs: Tensors, size: int, body: Program, carries: int, max_steps: int | None
) -> Tensors:
    """Record a `while_loop` as a flat loop, which counts the steps if they have a limit."""
    if max_steps is None:
        return _flat_while(body, inputs, size)
    limit = min(max_steps, MOST_STEPS)

    def step(going: Tensor, count: Tensor, *others: Tensor) -> list[Tensor]:
        outputs = body.replay(others)
        return [outputs[0] & (count + 1 < limit), count + 1, *outputs]

    all_inputs = [inputs[0] & (limit > 0), full((), 0), *inputs]
    _going, _count, *outputs = _flat_while(subprogram(step, _specs(all_inputs)), all_inputs, size)
    return tuple(outputs)


def _specs(tensors: Sequence[Tensor]) -> list[TensorSpec]:
    return [x.spec for x in tensors]


def _flat_while(body: Program, inputs: Sequence[Tensor], size: int) -> Tensors:
    """Record a `while_loop` that has no `max_steps` as a flat loop, and return its last carries."""
    body = _with_flat_loops(body, size)
    carries = len(body.outputs)
    if any(_is_to_flatten(body, node, size) for node in body.nodes):
        return _Phases(body, inputs[carries:], size).run(inputs[:carries])
    return while_op.apply(*inputs, body=body, carries=carries, max_steps=None)


@final
class _Phases:
    """Records a `while_loop`, whose inner loops are flat already, as one loop over its phases.

    The phase `2 * i` runs the segment `i`, and the phase `2 * i + 1` takes a step of the inner loop
    that follows that segment. A slot is named by the first value that it holds.
    """

    def __init__(self, body: Program, fixed: Sequence[Tensor], size: int) -> None:
        self._body = body
        self._carries = body.inputs[: len(body.outputs)]
        self._fixed = dict(zip(body.inputs[len(body.outputs) :], fixed))
        self._loops: list[Node] = []
        self._segments: list[list[Node]] = [[]]
        for node in body.nodes:
            if _is_to_flatten(body, node, size):
                self._loops.append(node)
                self._segments.append([])
            else:
                self._segments[-1].append(node)
        originals = _originals(body, len(self._carries))
        # For the start of each segment, the slot of each value that is live there.
        self._layouts = [{x: x for x in self._carries}]
        self._layouts += [_slots_of(live, originals) for live in self._live_in_loops()]
        self._slots = list(dict.fromkeys(x for layout in self._layouts for x in layout.values()))

    def _live_in_loops(self) -> Iterator[list[int]]:
        """Yield, for each inner loop, its carries and the earlier values that are still needed."""
        nodes = self._body.nodes
        for loop in self._loops:
            position = next(i for i, node in enumerate(nodes) if node is loop)
            needed = {*loop.inputs[len(loop.outputs) :], *self._body.outputs}
            needed.update(x for node in nodes[position + 1 :] for x in node.inputs)
            earlier = [*self._carries, *(y for node in nodes[:position] for y in node.outputs)]
            yield [*loop.outputs, *(x for x in earlier if x in needed)]

    def run(self, first_carry: Sequence[Tensor]) -> Tensors:
        """Record the flat loop, and return the last carries of the original loop."""
        specs = [self._body.specs[slot] for slot in self._slots[len(first_carry) :]]
        first = [full((), 0), *first_carry, *(zeros(spec.dims, spec.dtype) for spec in specs)]

        def step(carry: Sequence[Tensor]) -> list[Tensor]:
            phase, *contents = carry
            next_phase, *contents = self._choose(phase, dict(zip(self._slots, contents)), 0)
            # The first slot has the outer condition, which changes only in the last segment.
            return [contents[0], next_phase, *contents]

        _phase, *last = traced_while(step, first_carry[0], first, None)
        return tuple(last[: len(first_carry)])

    def _choose(self, phase: Tensor, contents: dict[int, Tensor], lowest: int) -> list[Tensor]:
        """Return what `_run_phase` does, for a traced phase that is at least `lowest`."""
        run_lowest = partial(self._run_phase, lowest, contents)
        if lowest == 2 * len(self._loops):
            return run_lowest()
        run_later = partial(self._choose, phase, contents, lowest + 1)
        return traced_cond(phase == lowest, run_lowest, run_later)  # type: ignore[no-any-return]

    def _run_phase(self, phase: int, contents: dict[int, Tensor]) -> list[Tensor]:
        """Return the next phase, followed by the next contents of the slots."""
        body = self._body
        index, is_inner_step = divmod(phase, 2)
        layout = self._layouts[(phase + 1) // 2]
        values = self._fixed | {x: contents[slot] for x, slot in layout.items()}
        if index == len(self._loops):
            outputs = _evaluate(body, self._segments[index], values, body.outputs)
            return [full((), 0), *(contents | dict(zip(self._carries, outputs))).values()]
        loop, next_layout = self._loops[index], self._layouts[index + 1]
        carries = len(loop.outputs)
        if is_inner_step:
            loop_inputs = _evaluate(body, (), values, (*loop.outputs, *loop.inputs[carries:]))
            outputs = loop.attrs["body"].replay(loop_inputs)
        else:
            passed_on = (*loop.inputs[:carries], *list(next_layout)[carries:])
            outputs = _evaluate(body, self._segments[index], values, passed_on)
        next_phase = where(outputs[0], 2 * index + 1, 2 * index + 2)
        return [next_phase, *(contents | dict(zip(next_layout.values(), outputs))).values()]


def _slots_of(live: Collection[int], originals: dict[int, int]) -> dict[int, int]:
    """Return a slot for each live value. A carry's only live version takes that carry's slot."""
    wanted = [originals.get(x, x) for x in live]
    return {x: slot if wanted.count(slot) == 1 else x for x, slot in zip(live, wanted)}
