"""Turns the program of one example into a program that takes batches, by replaying it under `vmap`.

A *batch* holds every example along its first axis, and a *mapped* tensor wraps a batch. Any other
tensor is *shared* by the examples.
"""

from collections.abc import Sequence
from itertools import chain, compress, repeat
from typing import NamedTuple

from unified_api.core import Program, Tensor
from unified_api.tracing.batching.batcher import Batcher
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import stacked

Flags = Sequence[bool]


class BatchedProgram(NamedTuple):
    """A program that takes batches, with a flag for each output that says whether it is a batch."""

    program: Program
    mapped_outputs: Flags


def batched_program(
    program: Program, like: Batcher, mapped: Flags, required: Flags = ()
) -> BatchedProgram:
    """Return the version of a program that takes batches. It is cached.

    Args:
        program: The program of one example.
        like: A batcher, whose number of examples and `divergence` apply to the program too.
        mapped: Whether each input is to be a batch.
        required: Whether each output must be a batch even if it depends on no batch. It may be
            shorter than the outputs, and then counts as false for the later outputs.
    """
    size, divergence = like.size, like.divergence

    def make() -> BatchedProgram:
        batcher = Batcher(size, divergence)
        mapped_outputs: list[bool] = []

        def run(*inputs: Tensor) -> list[Tensor]:
            outputs = batcher.run(program.replay, batcher.examples(inputs, mapped))
            for y, is_required in zip(outputs, chain(required, repeat(False))):
                mapped_outputs.append(batcher.owns(y) or is_required)
            return batches_where(batcher, outputs, mapped_outputs)

        pairs = zip(program.input_specs, mapped, strict=True)
        specs = [stacked(spec, size) if is_batch else spec for spec, is_batch in pairs]
        return BatchedProgram(subprogram(run, specs), mapped_outputs)

    if not any(required):
        return program.derive((divergence, size, *mapped), make)
    unforced = batched_program(program, like, mapped)
    if all(compress(unforced.mapped_outputs, required)):
        return unforced
    return program.derive((divergence, size, tuple(mapped), *required), make)


def batches_where(batcher: Batcher, tensors: Sequence[Tensor], mapped: Flags) -> list[Tensor]:
    """Return the batch of each tensor whose flag is set. The other tensors must be shared."""
    pairs = zip(tensors, mapped, strict=True)
    return [batcher.batch(x) if is_batch else x for x, is_batch in pairs]


def which_are_mapped(batcher: Batcher, tensors: Sequence[Tensor]) -> list[bool]:
    return list(map(batcher.owns, tensors))


def batched_body(
    body: Program, batcher: Batcher, mapped_at_start: Flags, carries: int
) -> tuple[Flags, BatchedProgram]:
    """Return which inputs of a loop must be batches, and the version of its body that takes them.

    The first `carries` inputs are the carries, which each step hands to the next. A carry that
    starts out shared must be a batch too if some step makes it depend on a batch. That can spread
    to other carries, so the body is batched again until nothing more changes.
    """
    mapped = list(mapped_at_start)
    while True:
        batched = batched_program(body, batcher, mapped, required=mapped[:carries])
        if batched.mapped_outputs[:carries] == mapped[:carries]:
            return mapped, batched
        mapped = [*batched.mapped_outputs[:carries], *mapped[carries:]]
