"""Rules for branches, loops and checks. Each body is lowered into its own block of steps.

A loop's body overwrites its carries, as `schedule/carries.py` arranges. It reads its scanned
inputs, and writes its stacked outputs, through *row* buffers, whose addresses advance after each
iteration. A branch that updates one of its operands overwrites that operand in the same way.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from unified_api.backends.native.ir.lazy_arrays import (
    LazyArray,
    MemoryBuffer,
    literal,
    strided_view,
)
from unified_api.backends.native.ir.steps import LoopStep, likely_while_length
from unified_api.backends.native.rules.column_carries import transpose_carries
from unified_api.backends.native.rules.hoisting import hoist_products
from unified_api.backends.native.rules.loop_invariants import split_body
from unified_api.backends.native.schedule.blocks import outside_buffers
from unified_api.backends.native.schedule.carries import FinishedBody, LoopCarries, store_next
from unified_api.backends.native.schedule.ordering import MIN_UPDATED_SIZE, updated_input
from unified_api.backends.native.schedule.scheduler import (
    OpSite,
    Scheduler,
    Updates,
    any_dtype_rules,
)
from unified_api.core import Program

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
    overwritten = _operands_to_overwrite(if_true, if_false)
    updated = {index: operands[index] for index in overwritten.values()}
    flag, *inputs = s.store_small_reads([flag, *operands], list(updated.values()))
    flag = s.as_view(flag)
    inputs = [x if index in updated else s.for_inner_block(x) for index, x in enumerate(inputs)]
    results = []
    for position, spec in enumerate(site.output_specs):
        if position in overwritten:
            index = overwritten[position]
            inputs[index] = s.mutable_copy(inputs[index])
            results.append(inputs[index])
        else:
            results.append(s.block.allocate(spec.dims, spec.dtype))

    def add_steps(program: Program, inner: Scheduler) -> Updates:
        """Lower one side, and return the overwritten results that it changes."""
        updates: list[tuple[MemoryBuffer, MemoryBuffer]] = []
        for position, (result, y) in enumerate(zip(results, inner.run(program, inputs))):
            if position not in overwritten:
                inner.block.store_result(result, y)
                continue
            new = store_next(inner.block, result.buffer, y)
            if new is not result.buffer:
                updates.append((result.buffer, new))
        return updates

    add_true = functools.partial(add_steps, if_true)
    add_false = functools.partial(add_steps, if_false)
    s.add_branch(flag, add_true, add_false, writes=results)
    return results


def _operands_to_overwrite(*branches: Program) -> dict[int, int]:
    """Map the position of each large result to the operand that some branch updates to make it."""
    overwritten: dict[int, int] = {}
    taken: set[int] = set()  # an operand can become only one result
    for position, spec in enumerate(branches[0].output_specs):
        if math.prod(spec.dims) < MIN_UPDATED_SIZE:
            continue
        for branch in branches:
            index = updated_input(branch, position)
            if index is not None and index not in taken:
                overwritten[position] = index
                taken.add(index)
                break
    return overwritten


@any_dtype_rules
def fail(
    s: Scheduler, site: OpSite, failed: LazyArray, detail: LazyArray, **_: object
) -> list[LazyArray]:
    """Lower a check, to a branch that returns to Python only to raise the error.

    `failed` says whether to raise, and `detail` is an integer for the error's message.
    """
    if not _is_zero(failed):
        # Python reads these, so they must not be in memory that a loop moves.
        flag = s.block.materialize(failed)
        detail = s.block.materialize(detail)

        def raise_error(inner: Scheduler) -> None:
            inner.fall_back(site, flag, detail)

        s.add_branch(flag, raise_error, lambda _: None, writes=())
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
    body, orders = transpose_carries(body, carries, length)
    initial = list(inputs[:carries])
    for position, order in orders.items():
        initial[position] = initial[position].permuted(order)
    final = _add_loop(
        s,
        body,
        length,
        initial=initial,
        invariants=inputs[first_invariant:],
        xs=xs,
        ys=[y.sliced(in_loop_order) for y in ys],
    )
    for position, order in orders.items():
        final[position] = final[position].permuted([order.index(i) for i in range(len(order))])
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
    split = split_body(body, len(initial), len(xs), is_while)
    changing = [initial[i] for i in split.changing]
    unchanged = sorted(set(range(len(initial))).difference(split.changing))
    kept = {i: s.for_reuse(initial[i]) for i in unchanged}
    invariants = s.run(split.before, [*kept.values(), *invariants])
    invariants = [s.for_inner_block(x) for x in s.store_small_reads(invariants, changing)]
    xs = s.store_small_reads(xs, changing)
    first_carries = [s.mutable_copy(x) for x in s.store_small_reads(changing, changing)]
    carries = LoopCarries(s.block, first_carries, length=None if is_while else length)

    inner = Scheduler(s, repeats=likely_while_length(length) if is_while else length)
    inner.invariant_buffers = {x.buffer for x in invariants if x.is_view}
    x_rows = [_current_row(x) for x in xs]
    y_rows = [_current_row(y) for y in ys]
    finished = _lower_body(inner, split.body, carries, [*x_rows, *invariants], y_rows)

    # Seen from outside, the loop uses whole arrays, and not their rows or pointers to them.
    rows = [row.buffer for row in (*x_rows, *y_rows) if row.is_view]
    moving = {*rows, *itertools.chain(*finished.rotations)}
    reads = [x for x in outside_buffers(finished.steps, inner.block) if x not in moving]
    reads += [x.buffer for x in xs if x.is_view]
    writes = [*finished.memory, *(y.buffer for y in ys)]
    step = LoopStep(
        reads=[*reads, *writes],
        writes=writes,
        body=finished.steps,
        length=length,
        flag=carries.current[0] if is_while else None,
        rows=rows,
        rotations=finished.rotations,
        epilogue=finished.epilogue,
        is_parallel=not changing,
    )
    s.block.append(step)
    final = kept | dict(zip(split.changing, finished.final))
    return [final[i] for i in range(len(initial))]


def _lower_body(
    s: Scheduler,
    body: Program,
    carries: LoopCarries,
    other_inputs: Sequence[LazyArray],
    y_rows: Sequence[LazyArray],
) -> FinishedBody:
    """Lower a loop's body with its own scheduler, and store the next carries and the `y_rows`."""
    count = len(carries.current)
    old_carries = dict(zip(body.inputs, carries.current))
    stacked_values = body.outputs[count:]
    # An output that stacks an old carry is stored first, so that the new carry may overwrite it.
    for value, row in zip(stacked_values, y_rows, strict=True):
        if value in old_carries:
            s.block.store_result(row, old_carries[value])
    outputs = s.run(body, [*carries.current, *other_inputs])
    updated_inputs = [updated_input(body, position) for position in range(count)]
    origins = [index if index is not None and index < count else None for index in updated_inputs]
    carries.store(s.block, outputs[:count], origins)
    for value, row, y in zip(stacked_values, y_rows, outputs[count:]):
        if value not in old_carries:
            s.block.store_result(row, y)
    return carries.finish(s.block)
