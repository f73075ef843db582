"""The batching rules of the ops that hold programs: calls, branches, loops and fixed points.

Under `vmap`, a *mapped* tensor has the shape of one example, and wraps a *batch*, which holds every
example along its first axis. Any other tensor is *shared* by the examples. A rule gets the op's
inputs as one example sees them, computes on the batches, and wraps the results again.

Most rules replay each of the op's programs under a new `Batcher`, which gives a program that takes
batches. They then apply the same op with the new programs.

That does not work if a predicate is mapped, since the examples then take different branches or
numbers of steps. A branch then runs if any example takes it, and a loop runs until its last example
ends. `nested/selection.py` keeps the other, *inactive* examples from having any effect.
"""

from collections.abc import Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

from unified_api.core import Op, Program, Tensor, Tensors, current
from unified_api.core.program import has_effects
from unified_api.ops import reductions
from unified_api.ops.creation import zeros
from unified_api.ops.elementwise import where
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.manipulation import moveaxis
from unified_api.ops.markers import stop_gradient_op
from unified_api.tracing.batching.batcher import Batcher, rule
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import stacked
from unified_api.tracing.nested.fixed_point import fixed_point_op
from unified_api.tracing.nested.remat import remat_op, second_run_op
from unified_api.tracing.nested.rewinding import rewind_op, traced_rewind
from unified_api.tracing.nested.selection import (
    any_example_op,
    is_mapped,
    run_for_active,
    step_active,
)
from unified_api.tracing.nested.subgraphs import traced_cond, traced_while

Flags = Sequence[bool]


class _BatchedProgram(NamedTuple):
    """A program that takes batches, with a flag for each output that says whether it is a batch."""

    program: Program
    mapped_outputs: Flags


def _batched(program: Program, size: int, mapped: Flags, required: Flags = ()) -> _BatchedProgram:
    """Return the version of a program that takes batches of `size` examples. It is cached.

    Args:
        program: The program of one example.
        size: The number of examples.
        mapped: Whether each input is to be a batch.
        required: Whether each output must be a batch even if it depends on no batch. It may be
            shorter than the outputs, and then counts as false for the later outputs.
    """

    def make() -> _BatchedProgram:
        batcher = Batcher(size)
        mapped_outputs: list[bool] = []

        def run(*inputs: Tensor) -> list[Tensor]:
            outputs = batcher.run(program.replay, batcher.examples(inputs, mapped))
            for y, is_required in zip(outputs, chain(required, repeat(False))):
                mapped_outputs.append(batcher.owns(y) or is_required)
            return _batches_where(batcher, outputs, mapped_outputs)

        pairs = zip(program.input_specs, mapped, strict=True)
        specs = [stacked(spec, size) if is_batch else spec for spec, is_batch in pairs]
        return _BatchedProgram(subprogram(run, specs), mapped_outputs)

    if not any(required):
        return program.derive((_BatchedProgram, size, *mapped), make)
    unforced = _batched(program, size, mapped)
    if all(compress(unforced.mapped_outputs, required)):
        return unforced
    return program.derive((_BatchedProgram, size, tuple(mapped), *required), make)


def _batches_where(batcher: Batcher, tensors: Sequence[Tensor], mapped: Flags) -> list[Tensor]:
    """Return the batch of each tensor whose flag is set. The other tensors must be shared."""
    pairs = zip(tensors, mapped, strict=True)
    return [batcher.batch(x) if is_batch else x for x, is_batch in pairs]


def _which_are_mapped(batcher: Batcher, tensors: Sequence[Tensor]) -> list[bool]:
    return list(map(batcher.owns, tensors))


def _batched_body(
    body: Program, size: int, mapped_at_start: Flags, carries: int
) -> tuple[Flags, _BatchedProgram]:
    """Return which inputs of a loop must be batches, and the version of its body that takes them.

    The first `carries` inputs are the carries, which each step hands to the next. A carry that
    starts out shared must be a batch too if some step makes it depend on a batch. That can spread
    to other carries, so the body is batched again until nothing more changes.
    """
    mapped = list(mapped_at_start)
    while True:
        batched = _batched(body, size, mapped, required=mapped[:carries])
        if batched.mapped_outputs[:carries] == mapped[:carries]:
            return mapped, batched
        mapped = [*batched.mapped_outputs[:carries], *mapped[carries:]]


@rule("call")
def _call(batcher: Batcher, op: Op, *inputs: Tensor, program: Program) -> Tensors:
    batched = _batched(program, batcher.size, _which_are_mapped(batcher, inputs))
    outputs = current().call(batched.program, tuple(map(batcher.unwrap, inputs)))
    return batcher.examples(outputs, batched.mapped_outputs)


@rule(remat_op.name)
def _remat(batcher: Batcher, op: Op, *inputs: Tensor, program: Program) -> Tensors:
    batched = _batched(program, batcher.size, _which_are_mapped(batcher, inputs))
    outputs = op.apply(*map(batcher.unwrap, inputs), program=batched.program)
    return batcher.examples(outputs, batched.mapped_outputs)


@rule(second_run_op.name)
def _second_run(batcher: Batcher, op: Op, *inputs: Tensor) -> Tensors:
    """Batch the barrier in the backward pass of `remat`, an op that only returns its inputs."""
    outputs = op.apply(*map(batcher.unwrap, inputs))
    return batcher.examples(outputs, _which_are_mapped(batcher, inputs))


@rule(fixed_point_op.name)
def _fixed_point(batcher: Batcher, op: Op, *inputs: Tensor, step: Program, **attrs: Any) -> Tensors:
    """Make every tensor of the solution a batch, since each example is a problem of its own.

    The op's `batch_axes` is the number of leading axes that index separate problems.
    """
    solution_flags = [True] * len(step.outputs)
    mapped = solution_flags + _which_are_mapped(batcher, inputs[len(step.outputs) :])
    batched = _batched(step, batcher.size, mapped, required=solution_flags)
    attrs["batch_axes"] += 1
    batches = _batches_where(batcher, inputs, mapped)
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

    def run_branch(branch: Program, active: Tensor) -> Tensors:
        """Return the branch's results, which are valid for the examples that are `active`."""

        def taken() -> list[Tensor]:
            outputs = batcher.run(run_for_active, batcher.example(active), branch.replay, operands)
            return list(map(batcher.batch, outputs))

        def skipped() -> list[Tensor]:
            return [zeros((batcher.size, *y.dims), y.dtype) for y in branch.output_specs]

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
    mapped = _which_are_mapped(batcher, operands)
    in_true = _batched(if_true, batcher.size, mapped).mapped_outputs
    in_false = _batched(if_false, batcher.size, mapped).mapped_outputs
    in_either = [a or b for a, b in zip(in_true, in_false)]
    outputs = op.apply(
        pred,
        *map(batcher.unwrap, operands),
        if_true=_batched(if_true, batcher.size, mapped, required=in_either).program,
        if_false=_batched(if_false, batcher.size, mapped, required=in_either).program,
    )
    return batcher.examples(outputs, in_either)


@rule("while_loop")
def _while(
    batcher: Batcher, op: Op, *inputs: Tensor, body: Program, carries: int, max_steps: int | None
) -> Tensors:
    """Batch a `while_loop`, whose carry at position 0 says whether to take another step.

    If that flag is mapped, a new loop is traced, which runs until every example has ended.
    """
    mapped, batched = _batched_body(body, batcher.size, _which_are_mapped(batcher, inputs), carries)
    is_condition_mapped = mapped[0]
    if not is_condition_mapped:
        batches = _batches_where(batcher, inputs, mapped)
        outputs = op.apply(*batches, body=batched.program, carries=carries, max_steps=max_steps)
        return batcher.examples(outputs, batched.mapped_outputs)

    carry = list(map(batcher.batch, inputs[:carries]))
    if not batcher.size:
        return batcher.examples(carry)

    def step(batches: Sequence[Tensor]) -> list[Tensor]:
        return _step_all_examples(batcher, body, batches, fixed=inputs[carries:])

    any_going = reductions.any(carry[0])
    return batcher.examples(traced_while(step, any_going, carry, max_steps))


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

    next_going, *next_carry = map(batcher.batch, batcher.run(step_active, step, going, carry))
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
    given = _which_are_mapped(batcher, inputs)
    in_loop, batched_forward = _batched_body(forward, batcher.size, given[state_end:], carries)
    is_condition_mapped = in_loop[0]
    if not is_condition_mapped:
        at_start = [*given[:state_end], *in_loop]
        mapped, batched_backward = _batched_body(backward, batcher.size, at_start, state_end)
        outputs = op.apply(
            *_batches_where(batcher, inputs, mapped),
            forward=batched_forward.program,
            backward=batched_backward.program,
            max_steps=max_steps,
        )
        return batcher.examples(outputs, batched_backward.mapped_outputs)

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

        _, *next_state = batcher.run(step_active, replay, going, batcher.examples(state))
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
    mapped, batched = _batched_body(body, batcher.size, _which_are_mapped(batcher, inputs), carries)
    batches = _batches_where(batcher, inputs, mapped)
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
    """Give each inactive example the `x` of the first active example, with no gradient."""
    y = batcher.unwrap(x)
    is_active = batcher.unwrap(active)
    if batcher.owns(active):
        if batcher.owns(x):
            of_first_active = gather_op(stop_gradient_op(y), reductions.argmax(is_active))
            y = where(batcher.aligned(active, x.ndim), y, of_first_active)
        is_active = reductions.any(is_active)
    # An example of an outer `vmap` may have no active example in this `vmap`.
    if is_mapped(is_active):
        y = op(y, is_active)
    return (batcher.example(y) if batcher.owns(x) else y,)
