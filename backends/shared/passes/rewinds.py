"""A pass that lets a `while_loop` run forward only once, by joining it with its `rewind`.

`rewind` is the backward pass of a `while_loop`. By its definition it runs the loop again, a few
times over. After this pass, the loop itself saves each step's *residuals*, the values that the
backward step reads, and a second loop loads them from the last to the first.

The residuals go into *ring buffers* of a fixed size, which hold the latest steps. A buffer is never
cleared, so only the part that is written costs memory or time, and in effect it is a stack that
grows. If the loop outgrows the rings, the earlier steps are recomputed from a fixed number of
checkpoints, one *block* of as many steps as the rings hold at a time. `tracing/nested/rewinding.py`
explains that method. So a program's memory is bounded and known when it is compiled.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, final

from unified_api.backends.shared.passes.step_residuals import SplitStep, split_step, total_bytes
from unified_api.backends.shared.passes.value_numbering import NumberedLoop, ValueNumbering
from unified_api.core import Attrs, Node, Op, Program, Tensor, Tensors, TensorSpec, dtypes
from unified_api.core.lowering import OpPredicate, Rewriter, lower
from unified_api.core.program import map_programs, nodes_at_any_depth
from unified_api.core.source import origin
from unified_api.ops.creation import full, zeros
from unified_api.ops.elementwise import minimum, where
from unified_api.ops.indexing.declarations import gather_op, scatter_set_op
from unified_api.tracing.nested.control_ops import element, stacked, while_op
from unified_api.tracing.nested.rewinding import (
    MOST_STEPS,
    blocks_to_checkpoint,
    rewind_op,
    steps_per_block,
)
from unified_api.tracing.nested.subgraphs import traced_while

# The memory that all the ring buffers of a program may take together, by default.
_RING_BYTES = 1 << 26
# Threads may share a scan that has no carries, and each of their tasks then needs its own rings. So
# there the rings hold only this many steps, or this many bytes if that is more.
_BLOCK_PER_TASK = 512
_RING_BYTES_PER_TASK = 1 << 18
# The rings hold this many steps however large a step is, or each step would run many more times.
_SHORTEST_BLOCK = 16
# Costly values are recomputed rather than saved if the rings would not hold this many steps.
_LONG_BLOCK = 64
# With this many checkpoints, no step of a loop of 150 blocks is recomputed more than 3 times.
_CHECKPOINTS = 16
# The `max_steps` of the loops that go round only if the rings overflow. It is out of reach too, and
# tells a compiler to expect a single step when it decides which code is worth optimizing.
SELDOM_REPEATS = MOST_STEPS - 1
# Where buffers must be cleared, a loop saves residuals only if its carries have this many bytes,
# and this many times the bytes of the residuals. Otherwise storing the carries costs little more.
_MIN_CARRY_BYTES = 1 << 13
_MIN_CARRY_RATIO = 8
_CACHE_LINE = 64  # in bytes
_STEP_NUMBER = TensorSpec((), dtypes.int64)

# Gives a buffer whose slots, along its first axis, hold nothing yet. The label differs between the
# buffers of a program, so that no pass takes two for the same. As an op with a tuple of outputs, it
# is never hoisted out of a loop, which would then have to copy the buffer at every step.
new_buffer_op = Op(
    "new_buffer",
    lambda spec, label: [spec],
    attrs={"spec": TensorSpec, "label": int},
    definition=lambda spec, label: [zeros(spec.dims, spec.dtype)],
    multiple=True,
)
# `save_slot(buffer, x, slot)` is the buffer with `x` in that slot. Nothing uses the old buffer
# afterwards, so a backend may overwrite it without any analysis.
save_slot_op = Op("save_slot", lambda buffer, x, slot: buffer, definition=scatter_set_op)
# `load_slot(buffer, slot)` is what was last saved in that slot.
load_slot_op = Op("load_slot", lambda buffer, slot: element(buffer), definition=gather_op)


def join_rewinds(program: Program, budget: int | None = None, slot_overhead: int = 0) -> Program:
    """Return the program with every `rewind`, at any depth, replaced by plain loops.

    Args:
        program: A program with no `mapped_loop`. The result is not lowered.
        budget: The bytes that all the ring buffers may take together, by default 64 MiB. A loop
            gets more only if 16 of its steps need more. If it can outgrow its rings, it also has
            checkpoints, which take as much as 18 copies of its carries.
        slot_overhead: The bytes that the backend needs for a saved value, beyond its elements.
    """
    rewinds = sum(node.op is rewind_op for node in nodes_at_any_depth(program))
    if not rewinds:
        return program
    share = (_RING_BYTES if budget is None else budget) // rewinds
    return _without_rewinds(lower(program, lambda op: True), _Budget(share, slot_overhead))


def with_cleared_rings(program: Program, supports: OpPredicate) -> Program:
    """Return a lowered program without `rewind`s, for a backend that must clear its buffers.

    Such a backend pays for all of a ring at each call. So it uses the definition of `rewind`,
    unless some loop has residuals that are far smaller than its carries. The rings then take the
    memory that the definition would have taken. `supports` says which other ops have kernels.
    """
    rewinds = [node for node in nodes_at_any_depth(program) if node.op is rewind_op]
    if not rewinds:
        return program
    residuals = [own_residuals(rewind) for rewind in rewinds]
    budget = 0
    for rewind, specs in zip(rewinds, residuals):
        forward = rewind.attrs["forward"]
        carry_bytes = total_bytes(forward.output_specs)
        if carry_bytes >= max(_MIN_CARRY_BYTES, _MIN_CARRY_RATIO * total_bytes(specs)):
            budget += carry_bytes * steps_per_block(forward, rewind.attrs["max_steps"])
    # These backends would copy a half-precision ring to update it.
    if budget and not any(spec.dtype in dtypes.HALF for specs in residuals for spec in specs):
        program = join_rewinds(program, min(budget, _RING_BYTES))
    return lower(program, lambda op: op is not rewind_op and supports(op))


def own_residuals(rewind: Node) -> Sequence[TensorSpec]:
    """Return the specs of what a step of a `rewind` must save, if it recomputes costly values."""
    numbering = ValueNumbering()
    numbers = {x: numbering.number_of("argument", x) for x in rewind.inputs}
    no_memory = _Budget(ring_bytes=0, slot_overhead=0)
    plan = _try_join(0, _own_loop(rewind), rewind, numbering, numbers, no_memory)
    assert plan is not None
    return plan.step.residuals


class _Budget(NamedTuple):
    """The memory for the rings of one loop.

    Attributes:
        ring_bytes: The most that the rings may take together.
        slot_overhead: The bytes that each saved value takes beyond its elements.
        is_per_task: Whether the loop is inside a scan that threads may share.
    """

    ring_bytes: int
    slot_overhead: int
    is_per_task: bool = False

    def block(self, residuals: Sequence[TensorSpec], most_steps: int) -> int:
        """Return how many steps the rings should hold, which is a power of two."""
        step_bytes = total_bytes(residuals) + self.slot_overhead * len(residuals)
        enough = 1 << (most_steps - 1).bit_length()
        if not step_bytes:
            return enough
        steps = self.ring_bytes // step_bytes
        if self.is_per_task:
            steps = min(steps, max(_BLOCK_PER_TASK, _RING_BYTES_PER_TASK // step_bytes))
        affordable = 1 << (max(steps, _SHORTEST_BLOCK).bit_length() - 1)
        return min(affordable, enough)


class _Plan(NamedTuple):
    """How one `rewind` is to run.

    Attributes:
        loop: The position of the node that saves the residuals. That is the matching `while_loop`,
            or the `rewind` itself if the program has no such loop.
        inputs: The values from which that loop starts: its carries, then its fixed operands.
        step: The forward and the backward step.
    """

    loop: int
    inputs: Sequence[int]
    step: SplitStep


def _without_rewinds(program: Program, budget: _Budget) -> Program:
    """Do the work of `join_rewinds` on a lowered program, with this budget for each loop."""
    if not any(node.op is rewind_op for node in nodes_at_any_depth(program)):
        return program
    plans = _plan_rewinds(program, budget)
    rewind_of = {plan.loop: index for index, plan in plans.items()}
    rewriter = _NestedRewriter(budget)

    def run(*inputs: Tensor) -> list[Tensor]:
        values = {x: rewriter.constant(array) for x, array in program.constants.items()}
        values.update(zip(program.inputs, inputs))
        loops: dict[int, _SavingLoop] = {}  # by the position of the `rewind`
        for index, (op, sources, attrs, targets, location) in enumerate(program.nodes):
            origin.set(location)
            operands = tuple([values[x] for x in sources])
            outputs: Sequence[Tensor]
            if index in rewind_of:
                plan = plans[rewind_of[index]]
                loop_inputs = [values[x] for x in plan.inputs]
                loop = _SavingLoop(plan.step, loop_inputs, attrs["max_steps"], budget, rewriter)
                loops[rewind_of[index]] = loop
                outputs = loop.run_forward()
            if op is rewind_op:
                state, _, fixed = _parts(operands, len(targets), len(attrs["forward"].outputs))
                outputs = loops[index].run_backward(state, fixed)
            elif index not in rewind_of:
                outputs = rewriter.execute(op, operands, attrs)
            values.update(zip(targets, outputs))
        return [values[y] for y in program.outputs]

    return rewriter.record(run, program.input_specs)


@final
class _NestedRewriter(Rewriter):
    """Records ops with the pass applied to their branches and bodies, and makes the buffers."""

    def __init__(self, budget: _Budget) -> None:
        super().__init__()
        self._budget = budget
        self._labels = itertools.count()

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        budget = self._budget
        if op.name == "scan" and not attrs["carries"]:
            budget = budget._replace(is_per_task=True)
        attrs = map_programs(functools.partial(_without_rewinds, budget=budget), attrs)
        return super().execute(op, inputs, attrs)

    def new_buffer(self, spec: TensorSpec, slots: int) -> Tensor:
        """Return a buffer with at least this many slots, each for a tensor with this spec."""
        label = next(self._labels)
        # Buffers whose sizes are the same power of two would compete for the same cache sets.
        padding = _CACHE_LINE // max(total_bytes([spec]), 1) + 1 if slots >= _LONG_BLOCK else 0
        attrs = {"spec": stacked(spec, slots + padding), "label": label}
        return self.execute(new_buffer_op, (), attrs)[0]


def _plan_rewinds(program: Program, budget: _Budget) -> dict[int, _Plan]:
    """Return the plan for each `rewind` among a program's own nodes, by the node's position."""
    if not any(node.op is rewind_op for node in program.nodes):
        return {}
    numbering = ValueNumbering()
    inputs = [numbering.number_of("argument", x) for x in program.inputs]
    numbers = numbering.number(program, inputs).numbers
    plans = {}
    unjoined: list[int] = []  # the positions of the `while_loop`s so far that have no `rewind`
    for index, node in enumerate(program.nodes):
        if node.op is while_op:
            unjoined.append(index)
        elif node.op is rewind_op:
            candidates = {i: program.nodes[i] for i in reversed(unjoined)}
            candidates[index] = _own_loop(node)  # the last resort, which always matches
            for position, loop in candidates.items():
                plan = _try_join(position, loop, node, numbering, numbers, budget)
                if plan:
                    plans[index] = plan
                    break
            unjoined = [i for i in unjoined if i != plans[index].loop]
    return plans


def _own_loop(rewind: Node) -> Node:
    """Return the `while_loop` that a `rewind` reverses, with no outputs."""
    attrs = {"body": rewind.attrs["forward"], "max_steps": rewind.attrs["max_steps"]}
    inputs = rewind.inputs[len(rewind.outputs) :]
    return rewind._replace(op=while_op, inputs=inputs, attrs=attrs, outputs=())


def _try_join(
    position: int,
    loop: Node,
    rewind: Node,
    numbering: ValueNumbering,
    numbers: dict[int, int],
    budget: _Budget,
) -> _Plan | None:
    """Return a plan in which `loop` saves for `rewind`, or `None` if its carries may differ.

    `position` is that of the loop's node, and `numbers` are those of the program's values.
    """
    given = NumberedLoop(loop.attrs["body"], [numbers[x] for x in loop.inputs])
    own_inputs = [numbers[x] for x in _own_loop(rewind).inputs]
    own = NumberedLoop(rewind.attrs["forward"], own_inputs)
    carries = len(own.body.outputs)
    has_same_start = set(given.inputs).issuperset(own_inputs[:carries])
    if loop.attrs["max_steps"] != rewind.attrs["max_steps"] or not has_same_start:
        return None
    in_given, in_own = numbering.at_any_step(given, own)
    has_same_condition = in_given[0] == in_own[0]
    if not has_same_condition or not set(in_given).issuperset(in_own[:carries]):
        return None
    state = [numbering.number_of("state", i) for i in range(len(rewind.outputs))]
    step = split_step(
        numbering.number(given.body, in_given),
        numbering.number(rewind.attrs["backward"], [*state, *in_own]),
        carries,
        most_bytes=budget.ring_bytes // _LONG_BLOCK,
    )
    return _Plan(position, loop.inputs, step)


@final
class _SavingLoop:
    """Records a loop that saves its residuals, and later the loops of its backward pass.

    A run of at most `limit` steps counts its *position* from `-limit` up to 0. The lowest bits of
    the position give a step's slot in the rings.

    Args:
        step: The forward and the backward step.
        inputs: The loop's first carries, which start with its condition, and its fixed operands.
        max_steps: The number of steps after which the loop stops, if there is such a limit.
        budget: The memory for the rings.
        rewriter: The current context.
    """

    def __init__(
        self,
        step: SplitStep,
        inputs: Sequence[Tensor],
        max_steps: int | None,
        budget: _Budget,
        rewriter: _NestedRewriter,
    ) -> None:
        self._step = step
        self._rewriter = rewriter
        carries = len(step.forward.outputs) - len(step.residuals)
        self._first_carry = inputs[:carries]
        self._fixed = inputs[carries:]
        self._limit = MOST_STEPS if max_steps is None else min(max_steps, MOST_STEPS)
        self._block = budget.block(step.residuals, self._limit)

    def run_forward(self) -> Sequence[Tensor]:
        """Record the loop, and return its last carries."""
        rings = [self._rewriter.new_buffer(spec, self._block) for spec in self._step.residuals]
        limit = full((), self._limit)
        forward = self._step.forward
        self._position, carry, self._rings = self._run(forward, self._first_carry, rings, limit)
        return carry

    def run_backward(self, state: Sequence[Tensor], fixed: Sequence[Tensor]) -> Sequence[Tensor]:
        """Record the backward pass, given the state and the fixed operands of the `rewind`."""
        steps = self._position + self._limit
        if self._limit <= self._block:
            return self._unwind(state, fixed, self._rings, self._position, steps)
        specs = [_STEP_NUMBER, *(x.spec for x in self._first_carry[1:])]
        # Slot 0 holds the first carry, and the last slot is a spare for saves above the top.
        checkpoints = [self._rewriter.new_buffer(spec, _CHECKPOINTS + 2) for spec in specs]

        def one_block(values: Sequence[Tensor]) -> list[Tensor]:
            """Reverse the steps in the rings, and refill the rings if earlier steps remain."""
            # remaining: The number of steps still to reverse, of which `in_rings` are in the rings.
            # top: The slot of the latest checkpoint.
            position, remaining, in_rings, top, *others = values
            state, checkpoints, rings = _parts(others, state_count, len(specs))
            state = self._unwind(state, fixed, rings, position, in_rings)
            remaining = remaining - in_rings
            search = functools.partial(self._toward_last_block, remaining)
            first = [in_rings, top, *checkpoints, *rings]
            in_rings, top, *buffers = traced_while(search, remaining > 0, first, SELDOM_REPEATS)
            return [remaining > 0, full((), 0), remaining, in_rings, top, *state, *buffers]

        state_count = len(state)
        counters = [self._position, steps, minimum(steps, self._block), full((), 0)]
        first = [*counters, *state, *checkpoints, *self._rings]
        last = traced_while(one_block, steps > 0, first, SELDOM_REPEATS)
        return last[len(counters) : len(counters) + state_count]

    def _toward_last_block(self, end: Tensor, values: Sequence[Tensor]) -> list[Tensor]:
        """Run from the top checkpoint, either to a new checkpoint or to the step `end`.

        This is the step of a loop that ends when `end` is reached. Its carries, `values`, are the
        number of steps in the rings, the slot of the top checkpoint, the checkpoints and the rings.
        A checkpoint holds a step's number, and that step's carries without the condition.
        """
        _, top, *buffers = values
        checkpoints, rings = _parts(buffers, len(self._first_carry))
        # Saving the first checkpoint here spares a loop that fits in the rings from doing so.
        checkpoints = _saved(checkpoints, [full((), 0), *self._first_carry[1:]], full((), 0))
        start, *carry = [load_slot_op(buffer, top) for buffer in checkpoints]
        blocks = (end - start - 1) // self._block + 1
        free = _CHECKPOINTS - top
        to_checkpoint = self._block * blocks_to_checkpoint(blocks, free, _CHECKPOINTS + 1)
        pushes = to_checkpoint > 0
        limit = where(pushes, to_checkpoint, end - start)
        forward = self._step.forward.without_effects
        _, last_carry, rings = self._run(forward, [full((), True), *carry], rings, limit)
        # Saving above the top does no harm, so every run does it, and needs no branch.
        checkpoints = _saved(checkpoints, [start + limit, *last_carry[1:]], top + 1)
        # A checkpoint is popped once the rings hold all the steps that follow it.
        top = where(pushes, top + 1, where(limit <= self._block, top - 1, top))
        return [pushes, minimum(limit, self._block), top, *checkpoints, *rings]

    def _run(
        self, forward: Program, carry: Sequence[Tensor], rings: Sequence[Tensor], limit: Tensor
    ) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        """Take at most `limit` steps, and return the position, the carries and the rings."""
        carries = len(carry)
        # Carries are saved before the step, so that the step may overwrite them.
        carry_positions = {x: i for i, x in enumerate(forward.inputs[:carries])}
        sources = [carry_positions.get(y) for y in forward.outputs[carries:]]

        def step(values: Sequence[Tensor]) -> list[Tensor]:
            position, *others = values
            carry, rings = _parts(others, carries)
            slot = position & (self._block - 1)
            rings = [
                ring if i is None else save_slot_op(ring, carry[i], slot)
                for ring, i in zip(rings, sources)
            ]
            carry, residuals = _parts(forward.replay([*carry, *self._fixed]), carries)
            rings = [
                save_slot_op(ring, x, slot) if i is None else ring
                for ring, x, i in zip(rings, residuals, sources)
            ]
            position = position + 1
            return [carry[0] & (position < 0), position, *carry, *rings]

        going = carry[0] & (limit > 0)
        position, *others = traced_while(step, going, [-limit, *carry, *rings], None)
        return position, others[:carries], others[carries:]

    def _unwind(
        self,
        state: Sequence[Tensor],
        fixed: Sequence[Tensor],
        rings: Sequence[Tensor],
        position: Tensor,
        steps: Tensor,
    ) -> Sequence[Tensor]:
        """Return the state after reversing this many steps, back from the position."""
        earliest = position - steps

        def step(values: Sequence[Tensor]) -> list[Tensor]:
            position, *state = values
            position = position - 1
            slot = position & (self._block - 1)
            residuals = [load_slot_op(ring, slot) for ring in rings]
            next_state = self._step.backward.replay([*state, *residuals, *fixed])
            return [position > earliest, position, *next_state]

        return traced_while(step, steps > 0, [position, *state], None)[1:]


def _saved(buffers: Sequence[Tensor], xs: Sequence[Tensor], slot: Tensor) -> list[Tensor]:
    return [save_slot_op(buffer, x, slot) for buffer, x in zip(buffers, xs, strict=True)]


def _parts(tensors: Sequence[Tensor], *lengths: int) -> list[Sequence[Tensor]]:
    """Split a sequence into parts of these lengths, and one more part with what is left."""
    bounds = [0, *itertools.accumulate(lengths), len(tensors)]
    return [tensors[start:stop] for start, stop in itertools.pairwise(bounds)]
