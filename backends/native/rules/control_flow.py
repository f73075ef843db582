"""Rules for branches, loops and checks. Each body is lowered into its own block of steps.

A loop keeps each carry in one buffer, which its body overwrites. It reads its scanned inputs, and
writes its stacked outputs, through *row* buffers, whose addresses advance after each iteration.
"""

from collections.abc import Sequence

from unified_api.backends.native.ir.lazy_arrays import (
    LazyArray,
    MemoryBuffer,
    literal,
    new_array,
    strided_view,
)
from unified_api.backends.native.ir.steps import ASSUMED_WHILE_LENGTH, BranchStep, LoopStep
from unified_api.backends.native.rules.hoisting import hoist_products
from unified_api.backends.native.schedule.blocks import outside_buffers
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, any_dtype_rules
from unified_api.backends.shared.passes.updates import merge_scatters
from unified_api.core import Node, Program

_UNBOUNDED_LENGTH = 1 << 62  # more iterations than can ever run, yet safe to count in an int64


@any_dtype_rules
def cond(
    s: Scheduler,
    site: OpSite,
    flag: LazyArray,
    *operands: LazyArray,
    if_true: Program,
    if_false: Program,
) -> list[LazyArray]:
    """Lower a branch. Both of its programs store their results into the same buffers."""
    inputs = [s.realize(x) for x in operands]
    flag = s.as_view(flag)
    results = [s.block.allocate(y.dims, y.dtype) for y in site.output_specs]
    branches = []
    reads = [flag.buffer]
    for program in (if_true, if_false):
        inner = Scheduler(s)
        for result, y in zip(results, inner.run(program, inputs)):
            inner.block.store_result(result, y)
        steps = inner.block.finish()
        branches.append(steps)
        reads += outside_buffers(steps, inner.block)
    true_steps, false_steps = branches
    writes = [y.buffer for y in results]
    s.block.append(BranchStep(reads, writes, flag, if_true=true_steps, if_false=false_steps))
    return results


@any_dtype_rules
def fail(
    s: Scheduler, site: OpSite, failed: LazyArray, detail: LazyArray, **_: object
) -> list[LazyArray]:
    """Lower a check, to a branch that returns to Python only to raise the error.

    `failed` says whether to raise, and `detail` is an integer for the error's message.
    """
    # The check gets its own copies, since an inlined loop raises only after it has ended.
    flag = s.block.materialize(failed)
    detail = s.block.materialize(detail)
    inner = Scheduler(s)
    inner.fall_back(site, flag, detail)
    steps = inner.block.finish()
    reads = outside_buffers(steps, inner.block)
    s.block.append(BranchStep(reads, writes=(), flag=flag, if_true=steps, if_false=[]))
    return []


@any_dtype_rules
def second_run(s: Scheduler, site: OpSite, *inputs: LazyArray) -> list[LazyArray]:
    """Lower the marker where `remat` starts to recompute, which must not fuse with earlier work."""
    outputs = [s.realize(x) for x in inputs]
    s.block.add_fusion_barrier()
    return outputs


@any_dtype_rules
def while_loop(
    s: Scheduler,
    site: OpSite,
    *inputs: LazyArray,
    body: Program,
    carries: int,
    max_steps: int | None,
) -> Sequence[LazyArray]:
    """Lower a loop whose inputs are the carries, with the condition first, and then invariants."""
    if max_steps == 0:
        return inputs[:carries]
    length = _UNBOUNDED_LENGTH if max_steps is None else min(max_steps, _UNBOUNDED_LENGTH)
    return _add_loop(
        s, body, length, initial=inputs[:carries], invariants=inputs[carries:], is_while=True
    )


@any_dtype_rules
def scan(
    s: Scheduler,
    site: OpSite,
    *inputs: LazyArray,
    body: Program,
    carries: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> Sequence[LazyArray]:
    """Lower a loop whose inputs are the carries, the scanned arrays, and then invariants."""
    stacked_specs = site.output_specs[carries:]
    if not length:
        return [*inputs[:carries], *[literal(0, y.dtype, y.dims) for y in stacked_specs]]
    zero_inputs = [index for index, x in enumerate(inputs) if _is_zero(x)]
    hoisted = hoist_products(site.input_specs, zero_inputs, **site.node.attrs)
    if hoisted:
        return s.run(hoisted, inputs)
    first_invariant = carries + scanned
    in_loop_order = ((length - 1, length, -1) if reverse else (0, length, 1),)
    xs = [s.realize(x).sliced(in_loop_order) for x in inputs[carries:first_invariant]]
    ys = [s.block.allocate(y.dims, y.dtype) for y in stacked_specs]
    final = _add_loop(
        s,
        body,
        length,
        initial=inputs[:carries],
        invariants=inputs[first_invariant:],
        xs=xs,
        ys=[y.sliced(in_loop_order) for y in ys],
    )
    return [*final, *ys]


def _is_zero(x: LazyArray) -> bool:
    """Return whether `x` is known at compile time to have no bit set, which excludes -0.0."""
    return x.expr.literal is not None and not any(x.expr.literal)


def _current_row(x: LazyArray) -> LazyArray:
    """Return the row of a view or a literal that belongs to a loop's current iteration."""
    length, row_shape = x.shape[0], x.shape[1:]
    if x.is_literal:
        return LazyArray(row_shape, x.expr)
    buffer = MemoryBuffer(x.size // length * x.dtype.itemsize, row_of=x)
    return strided_view(buffer, row_shape, x.dtype, x.strides[1:])


def _add_loop(
    s: Scheduler,
    body: Program,
    length: int,
    *,
    initial: Sequence[LazyArray],
    invariants: Sequence[LazyArray],
    xs: Sequence[LazyArray] = (),
    ys: Sequence[LazyArray] = (),
    is_while: bool = False,
) -> list[LazyArray]:
    """Add a loop's step, and return the final carries.

    The body takes the carries, a row of each of `xs`, and the invariants. It returns the next
    carries, and a row for each of `ys`. If `is_while`, the loop ends once the first carry is false.
    """
    body = merge_scatters(body)
    inner = Scheduler(s, repeats=min(length, ASSUMED_WHILE_LENGTH) if is_while else length)
    values, nodes = _hoist_invariant_nodes(s, body, invariants)
    inner.invariant_buffers = {x.buffer for x in values.values() if x.is_view}
    carries = [s.block.mutable_copy(x) for x in initial]
    next_carries = [new_array(x.shape, x.dtype) for x in carries]
    x_rows = [_current_row(x) for x in xs]
    y_rows = [_current_row(y) for y in ys]
    values.update(zip(body.inputs, (*carries, *x_rows)))

    # An output that stacks an old carry is stored first, so that the new carry may overwrite it.
    carry_inputs = body.inputs[: len(carries)]
    remaining = list(zip(body.outputs[: len(carries)], next_carries, strict=True))
    for output, row in zip(body.outputs[len(carries) :], y_rows, strict=True):
        if output in carry_inputs:
            inner.block.store_result(row, values[output])
        else:
            remaining.append((output, row))
    inner.run_nodes(body, nodes, values)
    for output, target in remaining:
        inner.block.store_result(target, values[output])
    steps = inner.block.finish(
        [(old.buffer, new.buffer) for old, new in zip(carries, next_carries)]
    )

    # Seen from outside, the loop uses whole arrays, and not their rows.
    whole_buffers = {
        row.buffer: array.buffer
        for row, array in zip((*x_rows, *y_rows), (*xs, *ys))
        if row.is_view
    }
    reads = [whole_buffers.get(x, x) for x in outside_buffers(steps, inner.block)]
    reads += [x.buffer for x in xs if x.is_view]
    writes = [x.buffer for x in (*carries, *ys)]
    step = LoopStep(
        reads=[*reads, *writes],
        writes=writes,
        body=steps,
        length=length,
        flag=carries[0] if is_while else None,
        rows=list(whole_buffers),
    )
    s.block.append(step)
    return carries


def _hoist_invariant_nodes(
    s: Scheduler, body: Program, invariants: Sequence[LazyArray]
) -> tuple[dict[int, LazyArray], list[Node]]:
    """Lower, before the loop, the nodes of its body that give the same result in every iteration.

    Return the invariant values that the loop uses, by number, and the nodes that stay in the loop.
    """
    invariant_inputs = body.inputs[len(body.inputs) - len(invariants) :]
    values = s.initial_values(body, zip(invariant_inputs, invariants))
    invariant = set(values)
    hoisted: list[Node] = []
    remaining: list[Node] = []
    for node in body.nodes:
        # Only an op with one output is sure to have no effect, no check and no nested program.
        if not node.op.multiple and invariant.issuperset(node.inputs):
            invariant.update(node.outputs)
            hoisted.append(node)
        else:
            remaining.append(node)
    s.run_nodes(body, hoisted, values)
    used = dict.fromkeys([*(x for node in remaining for x in node.inputs), *body.outputs])
    return {value: s.realize(values[value]) for value in used if value in invariant}, remaining
