"""The VJPs of `while_loop` and `rewind`.

The first carry of a `while_loop` is its condition. The loop has no known length, so its backward
pass is a `rewind` op, which runs the loop again and visits the steps in reverse, by checkpointing.
`backward_step.py` makes one such visit, and explains carries, fixed operands, masks and forms.

`rewind` has two programs. `forward` is the loop's body. `backward` takes a *state*, which holds the
cotangents so far, and the inputs of one step, and returns the next state. The op's inputs are the
first state and then the loop's inputs. A second derivative needs the VJP of `rewind` itself.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from unified_api.core import Attrs, Program, Tensor, Tensors
from unified_api.errors import GradientError
from unified_api.gradients.analysis.liveness import OUTPUTS_NEEDING_MASKS, WITH_MASK
from unified_api.gradients.cotangents import Cotangents, Masked
from unified_api.gradients.engine.dependence import has_custom_backward
from unified_api.gradients.engine.linearity import is_affine, looks_affine
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.forms import Form, conform
from unified_api.gradients.residuals.selection import with_residuals
from unified_api.gradients.rules.backward_step import (
    BackwardStep,
    continued_inputs,
    flattened_vjp,
    wanted_in_body,
    wanted_with_needed_masks,
)
from unified_api.gradients.table import CONTINUED_INPUTS, define_joint
from unified_api.ops.creation import full
from unified_api.ops.indexing.reads import small_part_size
from unified_api.ops.markers import require, stop_gradient_op
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import while_op
from unified_api.tracing.nested.rewinding import (
    rewind_op,
    rewinding_program,
    steps_per_block,
    traced_rewind,
)
from unified_api.tracing.nested.subgraphs import traced_cond, traced_while, traced_while_with_flag


def _while_continued_inputs(body: Program, carries: int, **_: Any) -> set[int]:
    return continued_inputs(body, carries)


def _while_outputs_needing_masks(
    wanted: Sequence[int], body: Program, carries: int, **_: Any
) -> list[bool]:
    return [want == WITH_MASK for want in wanted_with_needed_masks(body, carries, wanted)[:carries]]


CONTINUED_INPUTS[while_op] = _while_continued_inputs
OUTPUTS_NEEDING_MASKS[while_op] = _while_outputs_needing_masks


@define_joint("while_loop", masks=True)
def _while_loop(
    gs: Cotangents,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[int],
    body: Program,
    carries: int,
    max_steps: int | None,
    totals: Cotangents,
) -> Cotangents:
    """Apply the body's VJP to the steps from last to first, in a `rewind` op."""
    in_body = wanted_in_body(body, carries, wanted)
    if max_steps == 0 or not any(g is not None and is_wanted for g, is_wanted in zip(gs, in_body)):
        return [*gs, *totals[carries:]]
    attrs = {"body": body, "carries": carries, "max_steps": max_steps}
    from_flat_loop = flattened_vjp(while_op, gs, xs, wanted, attrs, totals)
    if from_flat_loop is not None:
        return from_flat_loop
    fixed = xs[carries:]
    extended = _returning_nested_reads(body)
    backward = BackwardStep(extended, wanted, gs, [], fixed_start=carries, totals=totals[carries:])

    def step(carry: Sequence[Tensor]) -> Tensors:
        return body.without_effects.replay([*carry, *fixed])

    def step_back(state: Sequence[Tensor], carry: Sequence[Tensor]) -> list[Tensor]:
        inputs = [*carry, *fixed]
        rows = () if extended is body else extended.without_effects.replay(inputs)[carries:]
        state, _ = backward(state, inputs, rows=rows)
        return state

    state = traced_rewind(step, step_back, xs[:carries], backward.initial_state, max_steps)
    carry_gs, sums = backward.state_structure.unflatten(state)
    return [*carry_gs, *_masked_if_no_step(sums, first_condition=xs[0], totals=totals[carries:])]


def _returning_nested_reads(body: Program) -> Program:
    """Return the body, extended to return what its branches and scans read from a large carry.

    The backward step computes those reads first, and then needs nothing else of that carry. So a
    backend can move them to the forward step, and keep the reads in place of the whole array.
    """
    carries = len(body.outputs)
    has_large_carry = any(map(small_part_size, body.output_specs))
    if has_large_carry and any(node.programs for node in body.nodes):
        return with_residuals(body, carries, scanned=0)
    return body


def _masked_if_no_step(
    sums: Cotangents, first_condition: Tensor, totals: Cotangents = ()
) -> Cotangents:
    """Return the cotangents of a loop's fixed operands, masked out if the loop takes no step.

    A sum that continues one of the `totals` still has the entries which that total has.
    """
    masked = list(sums)
    for i, (g, total) in enumerate(itertools.zip_longest(sums, totals)):
        if type(g) is Tensor and total is None:
            masked[i] = Masked(g, first_condition)
        elif type(g) is Tensor and isinstance(total, Masked):
            masked[i] = Masked(g, total.mask | first_condition)
    return masked


@define_joint("rewind", masks=True)
def _rewind(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], **attrs: Any
) -> Cotangents:
    """Differentiate a `while_loop`'s backward pass, by another `rewind` or by its definition."""
    forward, backward, max_steps = attrs["forward"], attrs["backward"], attrs["max_steps"]
    state_count = len(backward.outputs)
    is_cotangent = [spec.inexact for spec in backward.output_specs]  # the others are masks
    if is_affine(backward.without_effects, is_cotangent):
        return _rewind_again(gs, xs, wanted, attrs, needs_state=False)

    def by_definition(step_limit: int | None) -> Cotangents:
        program = rewinding_program(forward, backward, step_limit)
        return linearize(program, wanted).pull_back(gs, wanted, xs)

    # The definition checkpoints blocks of steps. It runs a step once for each block that depends on
    # it, and each run gets a share of the step's cotangent. That is wrong for a user's backward
    # that is not linear, such as one that clips. So such a loop uses the definition only if it fits
    # in one block.
    block_steps = steps_per_block(forward, max_steps)
    shares_add_up = not has_custom_backward(forward) or looks_affine(backward, is_cotangent)
    if shares_add_up or block_steps == max_steps:
        return by_definition(max_steps)
    specs = [x.spec for x in xs]
    forms: list[Form] = ["masked" if is_wanted else "absent" for is_wanted in wanted]

    def conformed(cotangents: Cotangents) -> Cotangents:
        padding = [None] * (len(xs) - len(cotangents))
        return conform([*cotangents, *padding], forms, specs)

    return traced_cond(  # type: ignore[no-any-return]
        _count_steps(forward, xs[state_count:], max_steps) <= block_steps,
        lambda: conformed(by_definition(block_steps)),
        lambda: conformed(_rewind_again(gs, xs, wanted, attrs, needs_state=True)),
    )


def _count_steps(body: Program, inputs: Tensors, max_steps: int | None) -> Tensor:
    """Return the number of steps of a `while_loop`, and check that its condition ended it."""
    carries = len(body.outputs)
    fixed = inputs[carries:]

    def step(values: Sequence[Tensor]) -> list[Tensor]:
        count, *carry = values
        condition, *carry = body.without_effects.replay([full((), True), *carry, *fixed])
        return [condition, count + 1, *carry]

    first = [full((), 0), *map(stop_gradient_op, inputs[1:carries])]
    condition, count, *_ = traced_while_with_flag(step, inputs[0], first, max_steps)
    require(
        ~condition,
        GradientError,
        "while_loop: a loop that max_steps cuts short has no second derivative through a custom "
        "backward that is not linear. Count the steps in the state, and put the cap in the "
        "condition.",
    )
    return count


def _rewind_again(
    gs: Cotangents, xs: Tensors, wanted: Sequence[int], attrs: Attrs, needs_state: bool
) -> Cotangents:
    """Differentiate a `rewind` with another `rewind`, so that checkpoints do not nest.

    The state passes from the last step to the first, so its cotangent passes from the first step to
    the last. That cotangent is therefore added to the loop's carries, to make an *extended* loop.
    Running the extended loop gives the cotangent of the first state. Rewinding it gives the
    cotangents of the carries and the fixed operands.

    If a backward step is affine in the state, the state's cotangent does not depend on the state.
    Otherwise `needs_state` must be set. Each step then finds the state by rewinding all the later
    steps, so the time is quadratic in the number of steps.
    """
    forward = attrs["forward"].without_effects
    backward = attrs["backward"].without_effects
    max_steps = attrs["max_steps"]
    states, carries = len(backward.outputs), len(forward.outputs)
    fixed_start = states + carries
    first_state, first_carry, fixed = xs[:states], xs[states:fixed_start], xs[fixed_start:]

    # The VJP of one backward step, with respect to its state alone.
    active = [*wanted[:states], *wanted_in_body(forward, carries, wanted[states:])]
    active_state = wanted_in_body(backward, states, active)[:states]
    only_state = [*active_state, *[False] * len(forward.inputs)]
    state_vjp = BackwardStep(backward, only_state, carry_gs=gs, row_gs=[], fixed_start=len(xs))
    first_extended = [*first_carry, *state_vjp.initial_state]
    first_condition = first_carry[0]

    def state_gs_in(extended: Sequence[Tensor]) -> Cotangents:
        state_gs: Cotangents
        state_gs, _ = state_vjp.state_structure.unflatten(extended[carries:])
        return state_gs

    def extended_step(extended: Sequence[Tensor]) -> list[Tensor]:
        inputs = [*extended[:carries], *fixed]
        next_carry = forward.replay(inputs)
        if needs_state:
            programs = {"forward": forward, "backward": backward, "max_steps": None}
            state = rewind_op.apply(*first_state, *next_carry, *fixed, **programs)
        else:  # any values will do, so take zeros, with masks that leave nothing out
            state = tuple([full(x.shape, not x.spec.inexact, x.dtype) for x in first_state])
        next_gs, _ = state_vjp(extended[carries:], [*state, *inputs])
        return [*next_carry, *next_gs]

    first_state_gs: Cotangents = [None] * states
    if any(wanted[:states]):
        # `traced_while` keeps the condition apart from the other carries.
        step = lambda others: extended_step([full((), True), *others])
        last = traced_while(step, first_condition, first_extended[1:], max_steps)
        first_state_gs = state_gs_in([first_condition, *last])
    if not any(wanted[states:]):
        return first_state_gs

    # The VJP of a forward and a backward step together, with respect to the loop's own inputs.
    both_steps = _as_scan_body(forward, backward)
    without_state = [*wanted[states:fixed_start], *[False] * states, *wanted[fixed_start:]]
    loop_vjp = BackwardStep(
        both_steps,
        without_state,
        carry_gs=[None] * carries,
        row_gs=state_gs_in(first_extended),
        fixed_start=fixed_start,
    )

    def step_back(both_states: Sequence[Tensor], extended: Sequence[Tensor]) -> list[Tensor]:
        """Advance the original state, and beside it the state of `loop_vjp`."""
        state, vjp_state = both_states[:states], both_states[states:]
        carry = extended[:carries]
        vjp_state, _ = loop_vjp(vjp_state, [*carry, *state, *fixed], state_gs_in(extended))
        return [*backward.replay([*state, *carry, *fixed]), *vjp_state]

    start = [*first_state, *loop_vjp.initial_state]
    final_states = traced_rewind(extended_step, step_back, first_extended, start, max_steps)
    carry_gs, sums = loop_vjp.state_structure.unflatten(final_states[states:])
    return [*first_state_gs, *carry_gs, *_masked_if_no_step(sums, first_condition)]


def _as_scan_body(forward: Program, backward: Program) -> Program:
    """Return both programs of a `rewind` as the body of one scan, whose scanned rows are the state.

    It takes the carries, the state and the fixed operands. It returns the next carries and state.
    """
    states, carries = len(backward.outputs), len(forward.outputs)
    fixed_start = states + carries

    def run(*inputs: Tensor) -> Tensors:
        state = inputs[carries:fixed_start]
        loop_inputs = (*inputs[:carries], *inputs[fixed_start:])
        return (*forward.replay(loop_inputs), *backward.replay([*state, *loop_inputs]))

    specs = backward.input_specs
    reordered = (*specs[states:fixed_start], *specs[:states], *specs[fixed_start:])
    return backward.derive((_as_scan_body, forward), lambda: subprogram(run, reordered))
