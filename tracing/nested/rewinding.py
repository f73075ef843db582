"""The op `rewind`, which is the backward pass of a `while_loop`.

To differentiate a loop in reverse, we visit its steps from the last to the first, and each visit
needs the carry that the step started from. A `scan` stores every carry. A `while_loop` cannot,
since compiled code allocates its memory before the number of steps is known. So `rewind` takes the
carry that the loop started from, and computes the later carries again. In effect it does this:

    carries = []
    while carry[0]:  # this flag says whether to take another step
        carries.append(carry)
        carry = forward(carry)
    for carry in reversed(carries):
        state = backward(state, carry)
    return state

The *state* holds the cotangents. Gradients, tangents and `vmap` treat `rewind` as one op, and each
turns it into another `rewind`. Only its definition, which is in this file, does without the list.
NumPy graphs and native code replace the op by `backends/shared/passes/rewinds.py` instead.

The method is *binomial checkpointing*, due to Griewank. A *checkpoint* is a stored carry, from
which the loop can be run again. With only the first carry, reversing n steps would take about
n**2 / 2 forward steps. So we run part of the way and store a checkpoint, reverse the steps after
it, free it, and then reverse the steps before it. Both parts are reversed in the same manner.

Let `reach(f, r)` be how many steps can be reversed with `f` free checkpoints, if no step may run
more than `r` times. The steps before the new checkpoint have used up one run, and the steps after
it have one checkpoint fewer. So `reach(f, r) = reach(f, r - 1) + reach(f - 1, r)`. That is Pascal's
rule, and `reach` is a binomial coefficient, which grows so fast that a few runs serve any loop.

We apply the method to *blocks* of up to 256 steps. A run keeps the carries of its latest block in a
ring buffer, so a block is reversed without running any step again. A loop that fits in one block is
therefore run forward only once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, final

import numpy as np

from unified_api.core import Op, Program, Tensor, Tensors, TensorSpec, current, dtypes
from unified_api.core.program import check_inputs
from unified_api.ops import reductions
from unified_api.ops.creation import full, zeros
from unified_api.ops.elementwise import minimum, where
from unified_api.ops.indexing.declarations import gather_op, scatter_set_op
from unified_api.ops.inference import demand
from unified_api.ops.manipulation import broadcast_to
from unified_api.ops.tensor.conversion import cast
from unified_api.tracing.builder import specialize, subprogram
from unified_api.tracing.nested.control_ops import check_flat, while_op
from unified_api.tracing.nested.subgraphs import Closure, WhileStep, traced_while, values_read
from unified_api.tracing.tracing_context import trace

# From the state and the carry of one step, to the next state.
StepBack: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]

# The memory that the ring buffer should take at most. Even a short loop pays for clearing it.
_BLOCK_BYTES = 1 << 24
# The limits on the steps in a block. The lower limit holds however large the carry is, since with
# a shorter block each step would run many more times.
_LONGEST_BLOCK = 256
_SHORTEST_BLOCK = 16
# Each checkpoint takes the memory of one carry, and more of them would hardly save a run.
_MOST_CHECKPOINTS = 32
# The width of the table of `reach`. It covers 10**12 blocks even with only 16 checkpoints.
_MOST_RUNS = 32
# The bound on a loop that has no `max_steps`. It is out of reach, and safe to count in an int64.
MOST_STEPS = 1 << 62


def traced_rewind(
    step: WhileStep,
    step_back: StepBack,
    carry: Sequence[Tensor],
    state: Sequence[Tensor],
    max_steps: int | None,
) -> Tensors:
    """Record a `rewind`, and return its last state.

    Args:
        step: The loop's step, `carry = step(carry)`, which repeats while `carry[0]` holds.
        step_back: `state = step_back(state, carry)` runs for each step's carry, from last to first.
        carry: The loop's first carry.
        state: The first state.
        max_steps: The number of steps after which the loop stops, if there is such a limit.
    """
    given_end = len(state)
    carry_specs = [x.spec for x in carry]
    step_graph = trace(lambda *xs: step(xs), carry_specs, "while_loop")
    back_graph = trace(
        lambda *xs: step_back(xs[:given_end], xs[given_end:]),
        [x.spec for x in (*state, *carry)],
        "backward",
    )
    closure = Closure(step_graph, back_graph)
    # A user's backward may assign variables, whose values then join the state.
    op_state = (*state, *closure.state)
    state_end = len(op_state)
    carry_end = state_end + len(carry)

    def run_step(*inputs: Tensor) -> Tensors:
        arguments, fixed = inputs[: len(carry)], inputs[len(carry) :]
        unused_variables = [zeros(x.shape, x.dtype) for x in closure.state]
        results, _ = closure.apply(step_graph, arguments, (*unused_variables, *fixed))
        return results

    def run_step_back(*inputs: Tensor) -> Tensors:
        arguments = (*inputs[:given_end], *inputs[state_end:carry_end])
        closed_over = (*inputs[given_end:state_end], *inputs[carry_end:])
        results, assigned = closure.apply(back_graph, arguments, closed_over)
        return (*results, *assigned)

    inputs, forward, backward = _invariants_as_fixed_operands(
        inputs=(*op_state, *carry, *closure.fixed),
        forward=subprogram(run_step, carry_specs, closure.fixed),
        backward=subprogram(run_step_back, [x.spec for x in (*op_state, *carry)], closure.fixed),
    )
    # The op's gradient rule assumes that the state holds only cotangents and their masks. If it
    # holds variables too, the definition's loops are recorded in place of the op.
    record = _expand if closure.state else rewind_op.apply
    outputs = record(*inputs, forward=forward, backward=backward, max_steps=max_steps)
    closure.assign(outputs[given_end:])
    return outputs[:given_end]


def _invariants_as_fixed_operands(
    inputs: Tensors, forward: Program, backward: Program
) -> tuple[Tensors, Program, Program]:
    """Turn each carry that no step changes into a fixed operand, so that it is never stored.

    This returns the op's inputs and its two programs, with their inputs in the new order.
    """
    state_end = len(backward.outputs)
    # The flag, at position 0, must stay a carry.
    changing = [i for i, y in enumerate(forward.outputs) if i == 0 or y != forward.inputs[i]]
    fixed = sorted(set(range(len(forward.inputs))) - set(changing))

    def reordered(items: Sequence[Any], start: int) -> tuple[Any, ...]:
        return (*items[:start], *(items[start + i] for i in (*changing, *fixed)))

    outputs = tuple(forward.outputs[i] for i in changing)
    forward = replace(forward, inputs=reordered(forward.inputs, 0), outputs=outputs)
    backward = replace(backward, inputs=reordered(backward.inputs, state_end))
    return reordered(inputs, state_end), forward, backward


def rewinding_program(forward: Program, backward: Program, max_steps: int | None) -> Program:
    """Return the definition of a `rewind` with these attributes, as a program of plain loops."""
    state_end = len(backward.outputs)
    carry_end = state_end + len(forward.outputs)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        state, fixed = inputs[:state_end], inputs[carry_end:]
        going, *carry = inputs[state_end:carry_end]
        return _Checkpointing(forward, backward, fixed, max_steps).run(state, going, carry)

    key = (rewinding_program, forward, max_steps)
    return backward.derive(key, lambda: subprogram(run, backward.input_specs))


def steps_per_block(forward: Program, max_steps: int | None) -> int:
    """Return how many steps of a loop can be reversed without running any step twice."""
    if max_steps is not None and max_steps <= _LONGEST_BLOCK:
        return max_steps
    _flag, *specs = forward.output_specs
    carry_bytes = sum(math.prod(spec.dims) * spec.dtype.itemsize for spec in specs)
    affordable = _BLOCK_BYTES // max(carry_bytes, 1)
    steps = min(max(affordable, _SHORTEST_BLOCK), _LONGEST_BLOCK)
    # Round down to a power of two, so that a bitwise AND finds a step's slot in the ring buffer.
    return 1 << (steps.bit_length() - 1)


@final
class _Checkpointing:
    """Records the loops that make up the definition of one `rewind`.

    In this class a carry lacks its leading flag, which is true at every step that was taken.
    """

    def __init__(
        self, forward: Program, backward: Program, fixed: Tensors, max_steps: int | None
    ) -> None:
        self._forward = forward
        self._backward = backward
        self._fixed = fixed
        self._carry_specs = forward.output_specs[1:]
        self._max_steps = MOST_STEPS if max_steps is None else min(max_steps, MOST_STEPS)
        self._fits_one_block = self._max_steps <= _LONGEST_BLOCK
        self._block = steps_per_block(forward, max_steps)
        # The ring buffer stores only the parts of a carry that `backward` reads.
        read = values_read(backward)
        carry_start = len(backward.outputs) + 1  # past the state and the flag
        carry_values = backward.inputs[carry_start : carry_start + len(self._carry_specs)]
        self._stored = [i for i, value in enumerate(carry_values) if value in read]

    def run(self, state: Tensors, going: Tensor, carry: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the last state. `going` says whether the loop takes its first step."""
        if not self._max_steps:
            return state
        if not self._fits_one_block:
            return self._run_with_checkpoints(state, going, carry)
        count, _, ring = self._run_forward(going, carry, limit=None)
        return self._run_backward(state, ring, count, steps=count)

    def _run_with_checkpoints(
        self, state: Tensors, going: Tensor, carry: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Return the last state, from a loop of rounds that keep the checkpoints on a stack.

        Each round runs forward from the top checkpoint. It either stops early and pushes a new
        checkpoint, or reaches the steps that are already reversed and reverses one more block. The
        first round runs to the end of the loop, and so counts the steps.
        """
        most_blocks = -(-self._max_steps // self._block)  # rounded up
        capacity = min(self._block, _MOST_CHECKPOINTS, most_blocks)
        state_count = len(state)

        def one_round(values: Sequence[Tensor]) -> list[Tensor]:
            # is_counted: Whether the first round is over.
            # end: The number of steps still to reverse. In the first round it is only a bound.
            # top: The position of the top checkpoint on the stack.
            # starts, stack: The step number and the carry of each checkpoint.
            is_counted, end, top, starts, *others = values
            state, stack = others[:state_count], others[state_count:]

            start = gather_op(starts, top)
            free = where(is_counted, capacity - 1 - top, 0)
            blocks_left = (end - start - 1) // self._block + 1
            steps_to_checkpoint = self._block * blocks_to_checkpoint(blocks_left, free, capacity)
            pushes = steps_to_checkpoint > 0

            carry = [_load(buffer, top, spec) for buffer, spec in zip(stack, self._carry_specs)]
            limit = where(pushes, steps_to_checkpoint, end - start)
            count, last_carry, ring = self._run_forward(full((), True), carry, limit)
            steps_back = where(pushes, 0, minimum(count, self._block))
            state = list(self._run_backward(state, ring, count, steps_back))
            end = where(pushes, end, start + count - steps_back)

            # Storing above the top does no harm, so every round does it, and needs no branch.
            starts = _store(starts, top + 1, start + count)
            stack = [_store(buffer, top + 1, x) for buffer, x in zip(stack, last_carry)]
            # A checkpoint is popped once all the steps after it are reversed.
            top = where(pushes, top + 1, where(end == start, top - 1, top))
            return [end > 0, full((), True), end, top, starts, *state, *stack]

        # The first checkpoint is the first carry. The spare slot is for stores above the top.
        starts, *stack = [_buffer_of(x, capacity + 1) for x in (full((), 0), *carry)]
        is_counted = full((), False)
        end = full((), self._max_steps)
        top = full((), 0)
        bookkeeping = [is_counted, end, top, starts]
        last = traced_while(one_round, going, [*bookkeeping, *state, *stack], None)
        return last[len(bookkeeping) : len(bookkeeping) + state_count]

    def _run_forward(
        self, going: Tensor, carry: Sequence[Tensor], limit: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        """Run the loop from `carry` until it ends, or has taken `limit` steps.

        This returns the number of steps taken, the carry after them, and the ring buffers, which
        hold the carries of the latest block of steps.
        """
        carry_count = len(carry)

        def step(values: Sequence[Tensor]) -> list[Tensor]:
            count, *others = values
            carry, ring = others[:carry_count], others[carry_count:]
            slot = self._slot_of(count)
            ring = [_store(buffer, slot, carry[i]) for buffer, i in zip(ring, self._stored)]
            going, *carry = self._forward.replay([full((), True), *carry, *self._fixed])
            count = count + 1
            if limit is not None:
                going = going & (count < limit)
            return [going, count, *carry, *ring]

        stored = [carry[i] for i in self._stored]
        ring = [_buffer_of(zeros(x.shape, x.dtype), self._block) for x in stored]
        max_steps = self._max_steps if limit is None else None
        count, *others = traced_while(step, going, [full((), 0), *carry, *ring], max_steps)
        return count, others[:carry_count], others[carry_count:]

    def _run_backward(
        self, state: Sequence[Tensor], ring: Sequence[Tensor], count: Tensor, steps: Tensor
    ) -> Sequence[Tensor]:
        """Return the state after reversing the last `steps` steps of a forward run of `count`."""
        earliest = count - steps

        def step(values: Sequence[Tensor]) -> list[Tensor]:
            previous_index, *state = values
            index = previous_index - 1
            slot = self._slot_of(index)
            # Zeros stand for the parts of the carry that `backward` does not read.
            carry = [zeros(spec.dims, spec.dtype) for spec in self._carry_specs]
            for buffer, i in zip(ring, self._stored):
                carry[i] = _load(buffer, slot, self._carry_specs[i])
            next_state = self._backward.replay([*state, full((), True), *carry, *self._fixed])
            return [index > earliest, index, *next_state]

        _index, *last_state = traced_while(step, steps > 0, [count, *state], self._block)
        return last_state

    def _slot_of(self, index: Tensor) -> Tensor:
        """Return the slot in the ring buffers for the step with this index."""
        return index if self._fits_one_block else index & (self._block - 1)


def blocks_to_checkpoint(blocks: Tensor, free: Tensor, capacity: int) -> Tensor:
    """Return how many blocks to run before storing the next checkpoint, or 0 to store none.

    Args:
        blocks: The number of blocks after the top checkpoint that are still to be reversed.
        free: The number of checkpoints that are not in use.
        capacity: The number of checkpoints in all.
    """
    # With `f` free checkpoints and `r` runs of each block, `reach[f, r]` blocks can be reversed.
    table = [[math.comb(f + r, f + 1) for r in range(_MOST_RUNS)] for f in range(capacity)]
    reach = current().constant(np.array(table, np.int64))
    # This is the largest number of runs that is too few, so `runs + 1` are needed.
    runs = reductions.sum(gather_op(reach, free) < blocks) - 1
    # The blocks before the checkpoint will have only `runs` runs left, which limits their number.
    # The blocks after it have one checkpoint fewer. Leave at least as many blocks there as `runs`
    # runs can reverse with those checkpoints.
    fewest_after = gather_op(reach, where(free > 0, free - 1, 0), runs)
    most_before = gather_op(reach, free, runs)
    return where(free > 0, minimum(most_before, blocks - fewest_after), 0)


def _buffer_of(x: Tensor, slots: int) -> Tensor:
    """Return a buffer with a copy of `x` in each slot.

    Half precision is stored as float32, since backends copy a half-precision buffer to update it.
    """
    wide = cast(x, dtypes.float32) if x.dtype in dtypes.HALF else x
    return broadcast_to(wide, (slots, *x.shape))


def _store(buffer: Tensor, slot: Tensor, x: Tensor) -> Tensor:
    return scatter_set_op(buffer, cast(x, buffer.dtype), slot)


def _load(buffer: Tensor, slot: Tensor, spec: TensorSpec) -> Tensor:
    return cast(gather_op(buffer, slot), spec.dtype)


def _infer(
    *specs: TensorSpec, forward: Program, backward: Program, max_steps: int | None
) -> Sequence[TensorSpec]:
    state_end = len(backward.outputs)
    state, loop_inputs = specs[:state_end], specs[state_end:]
    check_inputs(backward, specs)
    demand(
        forward.input_specs == backward.input_specs[state_end:],
        "its forward and backward programs do not fit each other",
    )
    while_op.infer(*loop_inputs, body=forward, carries=len(forward.outputs), max_steps=max_steps)
    check_flat("the state must come back as it went in", state, backward.output_specs)
    return state


def _expand(*inputs: Tensor, **attrs: Any) -> Tensors:
    """Run a `rewind` as plain loops. This is the op's definition."""
    return rewinding_program(**attrs).replay(inputs)


def _rebuild(
    *inputs: Tensor, forward: Program, backward: Program, max_steps: int | None
) -> Tensors:
    """Apply the op again, with its programs specialized to the shapes of these inputs."""
    specs = [x.spec for x in inputs]
    forward = specialize(forward, specs[len(backward.outputs) :])
    backward = specialize(backward, specs)
    return rewind_op.apply(*inputs, forward=forward, backward=backward, max_steps=max_steps)


# Inputs: the state, and then the inputs of a `while_loop` whose body is `forward`: its first
# carries and its fixed operands. `backward` takes the same inputs, but with the carries of one
# step, and returns the next state. The state must consist of cotangents and their masks.
rewind_op = Op(
    "rewind",
    _infer,
    attrs={"forward": Program, "backward": Program, "max_steps": int | None},
    definition=_expand,
    multiple=True,
    rebuild=_rebuild,
)
