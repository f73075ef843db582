"""Hoists out of a loop's body the nodes whose results are the same in every iteration.

A carry that the body returns unchanged counts as an invariant too, and so is never copied.
"""

import dataclasses
from typing import NamedTuple

from unified_api.backends.native.passes.internal_ops import fourier_of_parts_op
from unified_api.backends.shared.passes.updates import prepare_updates
from unified_api.core import Node, Program


class SplitBody(NamedTuple):
    """A loop's body, split into what runs once before the loop and what runs in each iteration.

    Attributes:
        changing: The positions of the carries that the body does not just pass through.
        before: A program from the other carries and the loop's invariants to the values that are
            the same in every iteration.
        body: A program from the changing carries, the rows and those values, to the next changing
            carries and the rows to stack.
    """

    changing: list[int]
    before: Program
    body: Program


def split_body(body: Program, carries: int, scanned: int, is_while: bool) -> SplitBody:
    """Split a body whose inputs are `carries` carries, `scanned` rows, and then the invariants."""
    body = prepare_updates(body)
    changing = [i for i in range(carries) if body.outputs[i] != body.inputs[i]]
    if is_while and 0 not in changing:  # the loop reads its condition from the first carry
        changing.insert(0, 0)
    unchanged = sorted(set(range(carries)).difference(changing))
    first_invariant = carries + scanned
    varying = (*(body.inputs[i] for i in changing), *body.inputs[carries:first_invariant])
    fixed = (*(body.inputs[i] for i in unchanged), *body.inputs[first_invariant:])
    invariant = {*fixed, *body.constants}
    hoisted: list[Node] = []
    remaining: list[Node] = []
    for node in body.nodes:
        # Only an op with one output is sure to have no effect, no check and no nested program.
        is_pure = not node.op.multiple or node.op is fourier_of_parts_op
        if is_pure and invariant.issuperset(node.inputs):
            invariant.update(node.outputs)
            hoisted.append(node)
        else:
            remaining.append(node)
    outputs = (*(body.outputs[i] for i in changing), *body.outputs[carries:])
    used = dict.fromkeys([*(x for node in remaining for x in node.inputs), *outputs])
    shared = tuple([value for value in used if value in invariant])
    return SplitBody(
        changing,
        before=dataclasses.replace(body, inputs=fixed, nodes=tuple(hoisted), outputs=shared),
        body=Program(body.specs, (*varying, *shared), {}, tuple(remaining), outputs),
    )
