"""Finds which outputs of a call, a branch or a loop depend differentiably on which inputs.

A value is *active* if it is inexact and a derivative can flow to it from the chosen inputs. Only
active outputs are tracked, and only active carries get a cotangent. `partly_read_inputs` finds the
inputs of which a program reads small parts.
"""

from collections.abc import Sequence
from itertools import compress

from unified_api.core import Attrs, Op, Program
from unified_api.core.program import nodes_at_any_depth
from unified_api.gradients.table import CONTINUED_INPUTS, RULES
from unified_api.ops.indexing.reads import is_small_read

CALL_LIKE_OPS = ("call", "cond", "remat")  # the ops whose outputs are those of their programs
_LOOP_OPS = ("scan", "while_loop")


def dependent_outputs(op: Op, attrs: Attrs, active: Sequence[bool]) -> Sequence[bool] | None:
    """Return whether each output of an op is active, given whether each input is.

    The result is `None` unless the op is a call, a branch or a loop.
    """
    if op.name in _LOOP_OPS:
        body, carries = attrs["body"], attrs["carries"]
        in_body = dependent_inputs(body, carries, active)
        return [*in_body[:carries], *_active_outputs(body, in_body)[carries:]]
    if op.name == "cond":
        operands = active[1:]  # the first input is the predicate
        branches = [_active_outputs(attrs[name], operands) for name in ("if_true", "if_false")]
        return [a or b for a, b in zip(*branches)]
    if op.name in CALL_LIKE_OPS or op.name == "mapped_loop":
        return _active_outputs(attrs["program"], active)
    return None


def dependent_inputs(body: Program, carries: int, initially_active: Sequence[bool]) -> list[bool]:
    """Return whether each input of a loop's body is active at some step.

    The first `carries` inputs are carries, which may become active from one step to the next.
    """
    active = list(initially_active)
    while True:
        grown = [a or b for a, b in zip(active[:carries], _active_outputs(body, active))]
        if grown == active[:carries]:
            return active
        active[:carries] = grown


def dependent_values(program: Program, sources: set[int]) -> set[int]:
    """Return the numbers of a program's active values, given the numbers of the sources."""
    active = set(sources)
    for op, inputs, attrs, outputs, _ in program.nodes:
        reaches = RULES[op].reaches if op in RULES else None
        differentiable_inputs = inputs if reaches is None else compress(inputs, reaches)
        if active.isdisjoint(differentiable_inputs):
            continue
        dependent = None
        if op.multiple:
            dependent = dependent_outputs(op, attrs, [x in active for x in inputs])
        reached = outputs if dependent is None else compress(outputs, dependent)
        active.update(y for y in reached if program.specs[y].inexact)
    return active


def _active_outputs(program: Program, active_inputs: Sequence[bool]) -> Sequence[bool]:
    """Return whether each output of a program is active. The answer is cached with the program."""

    def find() -> list[bool]:
        active = dependent_values(program, set(compress(program.inputs, active_inputs)))
        return [y in active for y in program.outputs]

    return program.derive((_active_outputs, *active_inputs), find)


def has_custom_backward(program: Program) -> bool:
    """Return whether a program has, at any depth, an op whose derivative a user supplies."""
    names = (node.op.name for node in nodes_at_any_depth(program))
    return any(name in ("custom_gradient", "custom_op") for name in names)


def partly_read_inputs(program: Program) -> frozenset[int]:
    """Return the positions of the inputs of which a program, at any depth, reads a small part."""

    def find() -> frozenset[int]:
        arrays = set()
        for node in program.nodes:
            if node.op in CONTINUED_INPUTS:
                arrays.update([node.inputs[i] for i in CONTINUED_INPUTS[node.op](**node.attrs)])
            elif is_small_read(program, node):
                arrays.add(node.inputs[0])
        return frozenset(i for i, x in enumerate(program.inputs) if x in arrays)

    return program.derive(partly_read_inputs, find)
