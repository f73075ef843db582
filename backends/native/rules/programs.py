"""Applies the rules to a whole program, whose inputs and outputs are the arrays of a call."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from unified_api.backends.native.ir.lazy_arrays import (
    LazyArray,
    MemoryBuffer,
    new_array,
    span_bytes,
    strided_view,
)
from unified_api.backends.native.ir.steps import ProgramStep
from unified_api.backends.native.passes.packing import pack

# Importing these modules registers their rules.
from unified_api.backends.native.rules import (  # noqa: F401
    complex_numbers,
    control_flow,
    convolutions,
    decompositions,
    folds,
    fourier,
    indexing,
    lapack_calls,
    linalg,
    pointwise,
    powers,
    products,
    reductions,
    rewinds,
    shapes,
    sorting,
)
from unified_api.backends.native.rules.mapped_loops import split_into_chunks
from unified_api.backends.native.schedule.scheduler import (
    Scheduler,
    for_scheduler,
    has_rule,
    supports,
)
from unified_api.backends.shared.passes.rewinds import join_rewinds
from unified_api.core import Ints, Node, Program

# The position and the strides of each input that is not in row-major order.
InputLayouts: TypeAlias = tuple[tuple[int, Ints], ...]


class ScheduledProgram(NamedTuple):
    """A program's steps, and the arrays that a call must supply to them."""

    steps: list[ProgramStep]
    arrays: list[LazyArray]  # the inputs, and then the new arrays that the call allocates
    outputs: list[int]  # for each of the program's outputs, its index in `arrays`


def schedule_program(
    program: Program, overwrites: Mapping[int, int], layouts: InputLayouts = ()
) -> ScheduledProgram:
    """Lower a program to steps.

    `overwrites` maps the position of an output to the position of an input that it is written
    over. That is how variables are updated in place, and it happens only once nothing can fail.
    """
    program = for_scheduler(join_rewinds(split_into_chunks(program)))
    program = pack(program, supports)
    if overwrites:
        program = _with_risky_nodes_first(program)
    arrays = [new_array(spec.dims, spec.dtype) for spec in program.input_specs]
    for index, strides in layouts:
        x = arrays[index]
        buffer = MemoryBuffer(span_bytes(x.shape, strides) + x.dtype.itemsize)
        arrays[index] = strided_view(buffer, x.shape, x.dtype, strides)
    scheduler = Scheduler()
    results = scheduler.run(program, arrays)

    # An output that is an input needs no new array, unless that input is overwritten or strided.
    not_returnable = {*overwrites.values(), *dict(layouts)}
    array_index = {value: i for i, value in enumerate(program.inputs) if i not in not_returnable}
    updates = []
    outputs = []
    for position, (value, result) in enumerate(zip(program.outputs, results)):
        spec = program.specs[value]
        if position in overwrites:
            new = new_array(spec.dims, spec.dtype)
            scheduler.block.store_result(new, result)
            updates.append((arrays[overwrites[position]].buffer, new.buffer))
            outputs.append(overwrites[position])
            continue
        if value not in array_index:
            array_index[value] = len(arrays)
            arrays.append(new_array(spec.dims, spec.dtype))
            scheduler.block.store_result(arrays[-1], result)
        outputs.append(array_index[value])
    return ScheduledProgram(scheduler.block.finish(updates, atomic=True), arrays, outputs)


def _with_risky_nodes_first(program: Program) -> Program:
    """Move to the front every node that may fail or take long, with the nodes that it needs.

    An input may be overwritten only after the last such node, so more updates can then be in place.
    """
    needed_early: set[int] = set()
    early: list[Node] = []
    late: list[Node] = []
    for node in reversed(program.nodes):
        is_native = node.op.elementwise or has_rule(node.op)
        is_risky = node.observable or node.programs or not is_native
        if is_risky or not needed_early.isdisjoint(node.outputs):
            needed_early.update(node.inputs)
            early.append(node)
        else:
            late.append(node)
    return dataclasses.replace(program, nodes=(*early[::-1], *late[::-1]))
