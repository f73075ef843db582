"""The batching rules of the ops that hold programs: calls, branches, loops and fixed points.

Under `vmap`, a *mapped* tensor has the shape of one example, and wraps a *batch*, which holds every
example along its first axis. Any other tensor is *shared* by the examples. A rule gets the op's
inputs as one example sees them, computes on the batches, and wraps the results again.

Most rules replay each of the op's programs under a new `Batcher`, which gives a program that takes
batches. They then apply the same op with the new programs.

That does not work if a predicate is mapped, since the examples then take different branches or
numbers of steps. A branch then runs if any example takes it. A loop becomes a `mapped_loop`, whose
definition comes back to these rules to run the loop in *lock step*, until its last example ends.
`nested/selection.py` keeps the other, *inactive* examples from having any effect.
"""

from collections.abc import Sequence
from typing import Any

from unified_api.core import Attrs, Op, Program, Tensor, Tensors, current
from unified_api.core.program import has_effects, single_node
from unified_api.ops import reductions
from unified_api.ops.creation import arange, zeros
from unified_api.ops.elementwise import where
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.manipulation import moveaxis
from unified_api.ops.markers import stop_gradient_op
from unified_api.tracing.batching.batched_programs import (
    batched_body,
    batched_program,
    batches_where,
    which_are_mapped,
)
from unified_api.tracing.batching.batcher import Batcher, Divergence, rule
from unified_api.tracing.batching.mapped_loops import example_count, in_lock_step, mapped_loop_op
from unified_api.tracing.nested.fixed_point import fixed_point_op
from unified_api.tracing.nested.remat import remat_op, second_run_op
from unified_api.tracing.nested.rewinding import rewind_op, traced_rewind
from unified_api.tracing.nested.selection import (
    ActiveRunner,
    any_example_op,
    is_harmless,
    is_mapped,
    run_for_active,
    run_masked,
    step_active,
)
from unified_api.tracing.nested.subgraphs import traced_cond, traced_while

# Under a mask, a branch of up to this many harmless ops runs whether or not any example takes it.
# It then fuses with the ops around it, which saves more than skipping it would.
_SHORT_BRANCH = 16


def _active_runner(batcher: Batcher) -> ActiveRunner:
    """Return the function with which a batcher runs code that only some examples take."""
    return run_masked if batcher.divergence is Divergence.MASKED else run_for_active


@rule("call")
def _call(batcher: Batcher, op: Op, *inputs: Tensor, program: Program) -> Tensors:
    batched = batched_program(program, batcher, which_are_mapped(batcher, inputs))
    outputs = current().call(batched.program, tuple(map(batcher.unwrap, inputs)))
    return batcher.examples(outputs, batched.mapped_outputs)


@rule(remat_op.name)
def _remat(batcher: Batcher, op: Op, *inputs: Tensor, program: Program) -> Tensors:
    batched = batched_program(program, batcher, which_are_mapped(batcher, inputs))
    outputs = op.apply(*map(batcher.unwrap, inputs), program=batched.program)
    return batcher.examples(outputs, batched.mapped_outputs)


@rule(second_run_op.name)
def _second_run(batcher: Batcher, op: Op, *inputs: Tensor) -> Tensors:
    """Batch the barrier in the backward pass of `remat`, an op that only returns its inputs."""
    outputs = op.apply(*map(batcher.unwrap, inputs))
    return batcher.examples(outputs, which_are_mapped(batcher, inputs))


@rule(fixed_point_op.name)
def _fixed_point(batcher: Batcher, op: Op, *inputs: Tensor, step: Program, **attrs: Any) -> Tensors:
    """Make every tensor of the solution a batch, since each example is a problem of its own.

    The op's `batch_axes` is the number of leading axes that index separate problems.
    """
    solution_flags = [True] * len(step.outputs)
    mapped = solution_flags + which_are_mapped(batcher, inputs[len(step.outputs) :])
    batched = batched_program(step, batcher, mapped, required=solution_flags)
    attrs["batch_axes"] += 1
    batches = batches_where(batcher, inputs, mapped)
    return batcher.examples(op.apply(*batches, step=batched.program, **attrs))


@rule("cond")
def _cond(
    batcher: Batcher, op: Op, pred: Tensor, *operands: Tensor, if_true: Program, if_false: Program
) -> Sequence[Tensor] | None:
    """Batch a `cond`. With a mapped predicate, each example picks from both branches' results."""
    if not batcher.owns(pred):
        return _cond_on_shared_predicate(batcher, op, pred, operands, if_true, if_false)
    if has_effects(op, {"if_true": if_true, "if_false": if_false}):
        return None  # The batcher then loops, so that each example has its effects in turn.

    run = _active_runner(batcher)

    def run_branch(branch: Program, active: Tensor) -> Tensors:
        """Return the branch's results, which are valid for the examples that are `active`."""

        def taken() -> list[Tensor]:
            outputs = batcher.run(run, batcher.example(active), branch.replay, operands)
            return list(map(batcher.batch, outputs))

        def skipped() -> list[Tensor]:
            return [zeros((batcher.size, *y.dims), y.dtype) for y in branch.output_specs]

        is_short = len(branch.nodes) <= _SHORT_BRANCH
        if run is run_masked and is_short and all(is_harmless(x.op, x.attrs) for x in branch.nodes):
            return batcher.examples(taken())
        # An empty batch has no example to stand in for the others, so `taken` cannot be traced.
        batches = traced_cond(reductions.any(active), taken if batcher.size else skipped, skipped)
        return batcher.examples(batches)

    holds = batcher.batch(pred)
    pairs = zip(run_branch(if_true, holds), run_branch(if_false, ~holds))
    return batcher.run(lambda: [where(pred, first, second) for first, second in pairs])


def _cond_on_shared_predicate(
    batcher: Batcher, op: Op, pred: Tensor, operands: Tensors, if_true: Program, if_false: Program
) -> Tensors:
    """Batch both branches. An output that is a batch in either branch must be a batch in both."""
    mapped = which_are_mapped(batcher, operands)
    in_true = batched_program(if_true, batcher, mapped).mapped_outputs
    in_false = batched_program(if_false, batcher, mapped).mapped_outputs
    in_either = [a or b for a, b in zip(in_true, in_false)]
    outputs = op.apply(
        pred,
        *map(batcher.unwrap, operands),
        if_true=batched_program(if_true, batcher, mapped, required=in_either).program,
        if_false=batched_program(if_false, batcher, mapped, required=in_either).program,
    )
    return batcher.examples(outputs, in_either)


@rule("while_loop")
def _while(
    batcher: Batcher, op: Op, *inputs: Tensor, body: Program, carries: int, max_steps: int | None
) -> Tensors:
    """Batch a `while_loop`, whose carry at position 0 says whether to take another step.

    In lock step with that flag mapped, a new loop is traced, which runs until all examples end.
    """
    mapped, batched = batched_body(body, batcher, which_are_mapped(batcher, inputs), carries)
    is_condition_mapped = mapped[0]
    if not is_condition_mapped:
        batches = batches_where(batcher, inputs, mapped)
        outputs = op.apply(*batches, body=batched.program, carries=carries, max_steps=max_steps)
        return batcher.examples(outputs, batched.mapped_outputs)

    attrs = {"body": body, "carries": carries, "max_steps": max_steps}
    if _may_defer(batcher, op, attrs):
        return _as_mapped_loop(batcher, op, inputs, attrs)

    carry = list(map(batcher.batch, inputs[:carries]))
    if not batcher.size:
        return batcher.examples(carry)

    def step(batches: Sequence[Tensor]) -> list[Tensor]:
        return _step_all_examples(batcher, body, batches, fixed=inputs[carries:])

    any_going = reductions.any(carry[0])
    return batcher.examples(traced_while(step, any_going, carry, max_steps))


def _may_defer(batcher: Batcher, op: Op, attrs: Attrs) -> bool:
    """Return whether a loop may become a `mapped_loop`, and so run its examples in any order."""
    return batcher.divergence is Divergence.DEFERRED and not has_effects(op, attrs)


def _as_mapped_loop(batcher: Batcher, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
    program = single_node(op, [x.spec for x in inputs], attrs)
    mapped = tuple(which_are_mapped(batcher, inputs))
    outputs = mapped_loop_op.apply(*map(batcher.unwrap, inputs), program=program, mapped=mapped)
    return batcher.examples(outputs)


@rule(mapped_loop_op.name)
def _mapped_loop(
    batcher: Batcher, op: Op, *inputs: Tensor, program: Program, mapped: Sequence[bool]
) -> Tensors:
    """Batch the program of a `mapped_loop`. The op's own examples stay along the first axis."""
    if batcher.divergence is not Divergence.DEFERRED:
        size = example_count([x.spec for x in inputs], mapped)
        return batcher.run(in_lock_step(program, size, mapped, batcher.divergence).replay, inputs)
    owned = which_are_mapped(batcher, inputs)
    batched = batched_program(program, batcher, owned)
    operands = list(map(batcher.unwrap, inputs))
    for i, x in enumerate(operands):
        if owned[i] and mapped[i]:
            operands[i] = moveaxis(x, 0, 1)
    outputs = op.apply(*operands, program=batched.program, mapped=mapped)
    pairs = zip(outputs, batched.mapped_outputs)
    return tuple(batcher.example(moveaxis(y, 0, 1)) if is_batch else y for y, is_batch in pairs)


def _step_all_examples(
    batcher: Batcher, body: Program, batches: Sequence[Tensor], fixed: Tensors
) -> list[Tensor]:
    """Take one step of a loop whose examples end at different steps.

    `batches` are the loop's carries, of which the first says which examples are still going. This
    returns whether any example goes on after the step, followed by the next `batches`.
    """
    going, *carry = batcher.examples(batches)

    def step(carry: Sequence[Tensor]) -> Tensors:
        return body.replay([going, *carry, *fixed])

    outputs = batcher.run(step_active, step, going, carry, _active_runner(batcher))
    next_going, *next_carry = map(batcher.batch, outputs)
    return [reductions.any(next_going), next_going, *next_carry]


@rule(rewind_op.name)
def _rewind(
    batcher: Batcher,
    op: Op,
    *inputs: Tensor,
    forward: Program,
    backward: Program,
    max_steps: int | None,
) -> Tensors:
    """Batch the backward pass of a `while_loop`, so that it takes the same steps as `_while` does.

    The op runs the loop's body, `forward`, again, and calls `backward` for each step from the last
    to the first. Its inputs are the *state*, which is the cotangents that `backward` updates, then
    the loop's carries, and then the operands that no step changes.
    """
    state_end = len(backward.outputs)
    carries = len(forward.outputs)
    carry_end = state_end + carries
    given = which_are_mapped(batcher, inputs)
    in_loop, batched_forward = batched_body(forward, batcher, given[state_end:], carries)
    is_condition_mapped = in_loop[0]
    if not is_condition_mapped:
        at_start = [*given[:state_end], *in_loop]
        mapped, batched_backward = batched_body(backward, batcher, at_start, state_end)
        outputs = op.apply(
            *batches_where(batcher, inputs, mapped),
            forward=batched_forward.program,
            backward=batched_backward.program,
            max_steps=max_steps,
        )
        return batcher.examples(outputs, batched_backward.mapped_outputs)

    attrs = {"forward": forward, "backward": backward, "max_steps": max_steps}
    if _may_defer(batcher, op, attrs):
        return _as_mapped_loop(batcher, op, inputs, attrs)

    first_state = list(map(batcher.batch, inputs[:state_end]))
    first_carry = list(map(batcher.batch, inputs[state_end:carry_end]))
    fixed = inputs[carry_end:]
    if not batcher.size:
        return batcher.examples(first_state)

    # The new loop has one more carry in front, which says whether any example is still going.
    def step(carry: Sequence[Tensor]) -> list[Tensor]:
        _any_going, *batches = carry
        return _step_all_examples(batcher, forward, batches, fixed)

    def step_back(state: Sequence[Tensor], carry: Sequence[Tensor]) -> list[Tensor]:
        _any_going, *batches = carry
        going, *others = batcher.examples(batches)

        def replay(state: Sequence[Tensor]) -> list[Tensor]:
            return [going, *backward.replay([*state, going, *others, *fixed])]

        run = _active_runner(batcher)
        _, *next_state = batcher.run(step_active, replay, going, batcher.examples(state), run)
        return list(map(batcher.batch, next_state))

    any_going = reductions.any(first_carry[0])
    outputs = traced_rewind(step, step_back, [any_going, *first_carry], first_state, max_steps)
    return batcher.examples(outputs)


@rule("scan")
def _scan(batcher: Batcher, op: Op, *inputs: Tensor, body: Program, **attrs: Any) -> Tensors:
    """Batch a `scan`, whose scanned inputs and stacked outputs have the steps along axis 0.

    So in those tensors the examples are moved to axis 1 while the op runs.
    """
    carries = attrs["carries"]
    mapped, batched = batched_body(body, batcher, which_are_mapped(batcher, inputs), carries)
    batches = batches_where(batcher, inputs, mapped)
    for i in range(carries, carries + attrs["scanned"]):
        if mapped[i]:
            batches[i] = moveaxis(batches[i], 0, 1)
    outputs = list(op.apply(*batches, body=batched.program, **attrs))
    for i in range(carries, len(outputs)):
        if batched.mapped_outputs[i]:
            outputs[i] = moveaxis(outputs[i], 0, 1)
    return batcher.examples(outputs, batched.mapped_outputs)


@rule("any_example")
def _any_example(batcher: Batcher, op: Op, holds: Tensor) -> Tensors:
    """Return whether a condition holds for any example, of this `vmap` and of those around it."""
    holds = reductions.any(batcher.batch(holds))
    return (any_example_op(holds) if is_mapped(holds) else holds,)


@rule("stand_in")
def _stand_in(batcher: Batcher, op: Op, x: Tensor, active: Tensor) -> Tensors:
    """Give each inactive example the `x` of an active example, with no gradient."""
    y = batcher.unwrap(x)
    is_active = batcher.unwrap(active)
    if batcher.owns(active):
        if batcher.owns(x):
            borrowed = gather_op(stop_gradient_op(y), _an_active_example(batcher, is_active))
            y = where(batcher.aligned(active, x.ndim), y, borrowed)
        is_active = reductions.any(is_active)
    # An example of an outer `vmap` may have no active example in this `vmap`.
    if is_mapped(is_active):
        y = op(y, is_active)
    return (batcher.example(y) if batcher.owns(x) else y,)


def _an_active_example(batcher: Batcher, is_active: Tensor) -> Tensor:
    """Return the index of the first active example, or in masked code the index of the last."""
    if batcher.divergence is Divergence.MASKED:  # A plain maximum fuses with the code around it.
        return reductions.max(where(is_active, arange(batcher.size), 0))
    return reductions.argmax(is_active)
