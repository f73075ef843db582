"""Scheduling a whole program, whose inputs and outputs are the arrays of a call."""

import dataclasses
from collections.abc import Mapping

from unified_api.backends.native.ir.lazy_arrays import Array, Buffer, Term, literal, span, whole
from unified_api.backends.native.ir.steps import Step
from unified_api.backends.native.rules import control_flow as control  # noqa: F401
from unified_api.backends.native.rules import (
    elements,  # noqa: F401
    linalg,  # noqa: F401
    products,  # noqa: F401
)
from unified_api.backends.native.schedule.scheduler import Scheduler, moves, rules, supports
from unified_api.core import Ints, Node, Program, TensorSpec
from unified_api.core.lowering import lower

# The inputs that are not in row-major order, and their strides.
Layouts = tuple[tuple[int, Ints], ...]


def schedule(
    program: Program, overwrites: Mapping[int, int], layouts: Layouts = ()
) -> tuple[list[Step], list[Array], list[int]]:
    """The steps, the inputs and then the arrays that a call must make, and which each output is."""
    program, scheduler = lower(program, supports), Scheduler()
    program = _risks_first(program) if overwrites else program
    arrays = [_array(spec) for spec in program.input_specs]
    for index, strides in layouts:
        shape, dtype = arrays[index].shape, arrays[index].dtype
        buffer = Buffer(span(shape, strides) + dtype.itemsize)
        arrays[index] = Array(shape, Term("load", dtype, (), buffer, 0, strides))
    inputs = [x if x.size else literal(0, x.dtype, x.shape) for x in arrays]
    changed, replaced = {*overwrites.values(), *dict(layouts)}, []
    places = {value: i for i, value in enumerate(program.inputs) if i not in changed}
    results = []
    for index, (value, y) in enumerate(zip(program.outputs, scheduler.run(program, inputs))):
        if index in overwrites:
            scheduler.block.deliver(y, new := _array(program.specs[value]))
            replaced.append((arrays[overwrites[index]].buffer, new.buffer))
        elif value not in places:
            places[value] = len(arrays)
            arrays.append(_array(program.specs[value]))
            scheduler.block.deliver(y, arrays[-1])
        results.append(overwrites[index] if index in overwrites else places[value])
    return scheduler.block.finish(replaced, atomic=True), arrays, results


def _risks_first(program: Program) -> Program:
    """With all that may fail or run long done as early as it can be, so that updates follow it."""
    needed, early, late = set[int](), list[Node](), list[Node]()
    for node in reversed(program.nodes):
        op = node.op
        is_plain = op.elementwise or op.name in rules or op.name in moves
        is_risky = node.observable or node.programs or not is_plain
        if is_risky or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            early.append(node)
        else:
            late.append(node)
    return dataclasses.replace(program, nodes=(*early[::-1], *late[::-1]))


def _array(spec: TensorSpec) -> Array:
    return whole(Buffer((spec.size or 0) * spec.dtype.itemsize), spec.dims, spec.dtype)
