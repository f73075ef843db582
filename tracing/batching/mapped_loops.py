"""The op `mapped_loop`, which applies a program with a loop to each example of a batch.

`vmap` records this op for a loop whose examples take different numbers of steps. It keeps the
program of one example, so that a backend is free to run each example to its own end. Its definition
runs the examples in *lock step*: the whole batch takes a step for as long as any example goes on.

The gradient, the tangent and the `vmap` of a `mapped_loop` are each another `mapped_loop`. A
*batch* holds every example along its first axis, and any other tensor is *shared* by the examples.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from unified_api.core import Attrs, Op, Program, Tensor, Tensors, TensorSpec
from unified_api.core.program import check_inputs
from unified_api.ops.inference import demand
from unified_api.tracing.batching.batched_programs import batched_program
from unified_api.tracing.batching.batcher import Batcher, Divergence
from unified_api.tracing.nested.control_ops import element, stacked
from unified_api.tracing.nested.unrolling import UNROLLED


def example_count(specs: Sequence[TensorSpec], mapped: Sequence[bool]) -> int:
    """Return the number of examples of a `mapped_loop` whose inputs have these specs."""
    return next(compress(specs, mapped)).dims[0]


def in_lock_step(
    program: Program,
    size: int,
    mapped: Sequence[bool],
    divergence: Divergence = Divergence.STAND_INS,
) -> Program:
    """Return the program that runs `size` examples together. Each of its outputs is a batch."""
    every_output = [True] * len(program.outputs)
    return batched_program(program, Batcher(size, divergence), mapped, every_output).program


def _infer(*specs: TensorSpec, program: Program, mapped: Sequence[bool]) -> list[TensorSpec]:
    demand(len(specs) == len(mapped) and any(mapped), "its flags do not fit its inputs")
    demand(program.settled and all(x.static for x in specs), "all its sizes must be known")
    batch_axes = {x.dims[:1] for x in compress(specs, mapped)}
    demand(len(batch_axes) == 1 and () not in batch_axes, "its batches must have one length")
    check_inputs(program, [element(x) if is_batch else x for x, is_batch in zip(specs, mapped)])
    size = example_count(specs, mapped)
    return [stacked(y, size) for y in program.output_specs]


def _expand(*inputs: Tensor, program: Program, mapped: Sequence[bool]) -> Tensors:
    size = example_count([x.spec for x in inputs], mapped)
    return in_lock_step(program, size, mapped).replay(inputs)


def _trim(
    used: Sequence[bool], program: Program, mapped: Sequence[bool]
) -> tuple[list[int], Attrs]:
    kept = [i for i, is_used in enumerate(used) if is_used]
    trimmed = replace(program, outputs=tuple(program.outputs[i] for i in kept))
    return kept, {"program": trimmed, "mapped": mapped}


# Inputs: those of `program`, of which `mapped` says which are batches. Every output is a batch. The
# program has no effects, since the order in which the examples run is not defined.
mapped_loop_op: Op = Op(
    "mapped_loop",
    _infer,
    attrs={"program": Program, "mapped": tuple[bool, ...]},
    definition=_expand,
    multiple=True,
    rebuild=lambda *inputs, **attrs: mapped_loop_op.apply(*inputs, **attrs),
    trim=_trim,
)
UNROLLED[mapped_loop_op] = _expand
