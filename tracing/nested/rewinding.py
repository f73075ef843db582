"""`rewind`: visiting the steps of a loop from the last to the first, in fixed memory.

This is the backward pass of a `while_loop`. Its definition, in plain loops, is binomial
checkpointing over blocks of steps. A loop that fits in one block is run forward once.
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
from unified_api.tracing.builder import Flat, specialize, subprogram
from unified_api.tracing.nested.control_ops import check_flat, while_op
from unified_api.tracing.nested.subgraphs import Closure, traced_while
from unified_api.tracing.tracing_context import trace

StepBack: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]

_BLOCK_BYTES = 1 << 24  # for the carries of one block; even a short loop has to clear them
_LONGEST_BLOCK = 256
_SHORTEST_BLOCK = 16  # however large the carry is
_MOST_CHECKPOINTS = 32
_MOST_RUNS = 32  # of one step, which is enough for 10**12 blocks with the fewest checkpoints
_MOST_STEPS = 2**63 - 1


def traced_rewind(
    step: Flat,
    step_back: StepBack,
    carry: Sequence[Tensor],
    state: Sequence[Tensor],
    max_steps: int | None,
) -> Tensors:
    """Record `state = step_back(state, carry)` for the carry of each step, the last step first.

    The steps are those of `carry = step(carry)`, which repeats while `carry[0]` holds.
    """
    count, specs = len(state), [x.spec for x in (*state, *carry)]
    ahead = trace(lambda *xs: step(xs), specs[count:], "while_loop")
    back = trace(lambda *xs: step_back(xs[:count], xs[count:]), specs, "backward")
    closure = Closure(ahead, back)
    state = (*state, *closure.state)  # a user's backward may assign variables
    states, end = len(state), len(state) + len(carry)

    def run_ahead(*xs: Tensor) -> Tensors:
        blanks = [zeros(x.shape, x.dtype) for x in closure.state]
        return closure.apply(ahead, xs[: len(carry)], (*blanks, *xs[len(carry) :]))[0]

    def run_back(*xs: Tensor) -> Tensors:
        arguments, operands = (*xs[:count], *xs[states:end]), (*xs[count:states], *xs[end:])
        results, assigned = closure.apply(back, arguments, operands)
        return (*results, *assigned)

    forward = subprogram(run_ahead, specs[count:], closure.fixed)
    backward = subprogram(run_back, [x.spec for x in (*state, *carry)], closure.fixed)
    inputs, forward, backward = _fix_invariants((*state, *carry, *closure.fixed), forward, backward)
    # The op's gradient takes the state for cotangents and their masks, which variables are not.
    record = _expand if closure.state else rewind_op.apply
    outputs = record(*inputs, forward=forward, backward=backward, max_steps=max_steps)
    closure.assign(outputs[count:])
    return outputs[:count]


def _fix_invariants(
    inputs: Tensors, forward: Program, backward: Program
) -> tuple[Tensors, Program, Program]:
    """Make fixed operands of the carries that no step changes, so that they are never stored."""
    states, places = len(backward.outputs), range(len(forward.inputs))
    changing = [i for i, y in enumerate(forward.outputs) if i == 0 or y != forward.inputs[i]]
    order = [*changing, *sorted(set(places) - set(changing))]

    def reordered(items: Sequence[Any], start: int) -> tuple[Any, ...]:
        return (*items[:start], *(items[start + i] for i in order))

    outputs = tuple(forward.outputs[i] for i in changing)
    forward = replace(forward, inputs=reordered(forward.inputs, 0), outputs=outputs)
    backward = replace(backward, inputs=reordered(backward.inputs, states))
    return reordered(inputs, states), forward, backward


def rewinding_program(forward: Program, backward: Program, max_steps: int | None) -> Program:
    """The op's definition."""

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        states = len(backward.outputs)
        end = states + len(forward.outputs)
        schedule = _Schedule(forward, backward, inputs[end:], max_steps)
        return schedule.run(inputs[:states], inputs[states], inputs[states + 1 : end])

    make = lambda: subprogram(run, backward.input_specs)
    return backward.derive((rewinding_program, forward, max_steps), make)


def steps_per_block(forward: Program, max_steps: int | None) -> int:
    """Return how many steps of a loop can be reversed without running any step twice."""
    if max_steps is not None and max_steps <= _LONGEST_BLOCK:
        return max_steps
    size = sum(math.prod(spec.dims) * spec.dtype.itemsize for spec in forward.output_specs[1:])
    affordable = max(_BLOCK_BYTES // max(size, 1), _SHORTEST_BLOCK)
    return 1 << (min(affordable, _LONGEST_BLOCK).bit_length() - 1)


@final
class _Schedule:
    """Records the loops of the definition. A carry here lacks its flag, which holds at each step.

    Each round runs forward from the latest checkpoint, and keeps the carries of the last block of
    steps in a ring. Then it either makes a checkpoint, or goes back over that block. The first
    round runs to the loop's end, and so counts the steps.
    """

    def __init__(
        self, forward: Program, backward: Program, fixed: Tensors, max_steps: int | None
    ) -> None:
        self._forward, self._backward, self._fixed = forward, backward, fixed
        self._specs = forward.output_specs[1:]
        self._most = _MOST_STEPS if max_steps is None else min(max_steps, _MOST_STEPS)
        read = {*backward.outputs, *(value for node in backward.nodes for value in node.inputs)}
        values = backward.inputs[len(backward.outputs) + 1 :]
        self._kept = [i for i in range(len(self._specs)) if values[i] in read]
        self._is_one_block = self._most <= _LONGEST_BLOCK
        self._block = steps_per_block(forward, max_steps)

    def run(self, state: Tensors, going: Tensor, carry: Tensors) -> Sequence[Tensor]:
        if not self._most:
            return state
        if self._is_one_block:
            count, _, ring = self._advance(going, carry, None)
            return self._go_back(state, ring, count, count)
        checkpoints = min(self._block, _MOST_CHECKPOINTS, -(-self._most // self._block))
        states = len(state)

        def one_round(values: Sequence[Tensor]) -> list[Tensor]:
            # `end` is the first step that has been gone back over, or at first the bound.
            counted, end, top, starts, *rest = values
            state, stack = rest[:states], rest[states:]
            start = gather_op(starts, top)
            free = where(counted, checkpoints - 1 - top, 0)
            stride = self._block * _split((end - start - 1) // self._block + 1, free, checkpoints)
            pushes = stride > 0
            carry = [_load(slots, top, spec) for slots, spec in zip(stack, self._specs)]
            limit = where(pushes, stride, end - start)
            count, last, ring = self._advance(full((), True), carry, limit)
            steps_back = where(pushes, 0, minimum(count, self._block))
            state = list(self._go_back(state, ring, count, steps_back))
            end = where(pushes, end, start + count - steps_back)
            starts = _store(starts, top + 1, start + count)
            stack = [_store(slots, top + 1, x) for slots, x in zip(stack, last)]
            top = where(pushes, top + 1, where(end == start, top - 1, top))
            return [end > 0, full((), True), end, top, starts, *state, *stack]

        # Every round stores its last carry above the top, so there is one slot to spare.
        starts, *stack = [_slots(x, checkpoints + 1) for x in (full((), 0), *carry)]
        first = [full((), False), full((), self._most), full((), 0), starts, *state, *stack]
        return traced_while(one_round, going, first, None)[4 : 4 + states]

    def _advance(
        self, going: Tensor, carry: Sequence[Tensor], limit: Tensor | None
    ) -> tuple[Tensor, Tensors, Tensors]:
        """The number of steps until the loop's end or the limit, the next carry, and the ring."""
        size = len(carry)

        def step(values: Sequence[Tensor]) -> list[Tensor]:
            count, carry, ring = values[0], values[1 : 1 + size], values[1 + size :]
            place = self._place(count)
            ring = [_store(slots, place, carry[i]) for slots, i in zip(ring, self._kept)]
            going, *carry = self._forward.replay([full((), True), *carry, *self._fixed])
            count = count + 1
            return [going if limit is None else going & (count < limit), count, *carry, *ring]

        ring = [_slots(zeros(carry[i].shape, carry[i].dtype), self._block) for i in self._kept]
        most = self._most if limit is None else None
        last = traced_while(step, going, [full((), 0), *carry, *ring], most)
        return last[0], last[1 : 1 + size], last[1 + size :]

    def _go_back(
        self, state: Sequence[Tensor], ring: Tensors, count: Tensor, steps: Tensor
    ) -> Tensors:
        """The state after going back over the last `steps` of `count` steps."""
        first = count - steps

        def step(values: Sequence[Tensor]) -> list[Tensor]:
            index = values[0] - 1
            place = self._place(index)
            carry = [zeros(spec.dims, spec.dtype) for spec in self._specs]
            for slots, i in zip(ring, self._kept):
                carry[i] = _load(slots, place, self._specs[i])
            state = self._backward.replay([*values[1:], full((), True), *carry, *self._fixed])
            return [index > first, index, *state]

        return traced_while(step, steps > 0, [count, *state], self._block)[1:]

    def _place(self, index: Tensor) -> Tensor:
        return index if self._is_one_block else index & (self._block - 1)


def _split(blocks: Tensor, free: Tensor, checkpoints: int) -> Tensor:
    """How many of the blocks that are left to put before the next checkpoint, or 0 for none."""
    # With `f` free checkpoints and `r` runs of each block, `reach[f, r]` blocks can be reversed.
    rows = [[math.comb(f + r, f + 1) for r in range(_MOST_RUNS)] for f in range(checkpoints)]
    reach = current().constant(np.array(rows, np.int64))
    runs = reductions.sum(gather_op(reach, free) < blocks) - 1  # the most that are too few
    after = gather_op(reach, where(free > 0, free - 1, 0), runs)
    return where(free > 0, minimum(gather_op(reach, free, runs), blocks - after), 0)


def _slots(x: Tensor, count: int) -> Tensor:
    """A buffer of copies. Backends update one of half precision by copying it, so it is wider."""
    wide = cast(x, dtypes.float32) if x.dtype in dtypes.HALF else x
    return broadcast_to(wide, (count, *x.shape))


def _store(slots: Tensor, place: Tensor, x: Tensor) -> Tensor:
    return scatter_set_op(slots, cast(x, slots.dtype), place)


def _load(slots: Tensor, place: Tensor, spec: TensorSpec) -> Tensor:
    return cast(gather_op(slots, place), spec.dtype)


def _infer(
    *specs: TensorSpec, forward: Program, backward: Program, max_steps: int | None
) -> Sequence[TensorSpec]:
    states, carries = len(backward.outputs), len(forward.outputs)
    check_inputs(backward, specs)
    demand(forward.input_specs == backward.input_specs[states:], "its programs do not fit")
    while_op.infer(*specs[states:], body=forward, carries=carries, max_steps=max_steps)
    check_flat("the state must come back as it went in", specs[:states], backward.output_specs)
    return specs[:states]


def _expand(*inputs: Tensor, **attrs: Any) -> Tensors:
    return rewinding_program(**attrs).replay(inputs)


def _rebuild(
    *inputs: Tensor, forward: Program, backward: Program, max_steps: int | None
) -> Tensors:
    states, specs = len(backward.outputs), [x.spec for x in inputs]
    forward, backward = specialize(forward, specs[states:]), specialize(backward, specs)
    return rewind_op.apply(*inputs, forward=forward, backward=backward, max_steps=max_steps)


# Inputs: the state, then those of a `while_loop` whose body is `forward`. `backward` takes all of
# them, with the carries of one step, and gives the next state. That is cotangents and their masks.
_ATTRS = {"forward": Program, "backward": Program, "max_steps": int | None}
rewind_op = Op("rewind", _infer, attrs=_ATTRS, definition=_expand, multiple=True, rebuild=_rebuild)
