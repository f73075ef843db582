"""Taking products out of a `scan`, so that many thin ones become one that tiles and threads suit.

That of each row with a fixed matrix is made before the loop. One that each step only adds to a
carry, as a weight's gradient is, is made after it.
"""

import collections
import dataclasses
from typing import Any

from unified_api.core import Node, Program, Tensor, TensorSpec
from unified_api.core.lowering import Rewriter, prune
from unified_api.ops.manipulation import reshape
from unified_api.ops.products import matmul_op
from unified_api.tracing.nested.subgraphs import scan_op

_LEAST_STEPS, _LEAST_WEIGHTS = 8, 512
_MOST_BYTES = 1 << 24  # that a stack may take, which the loop did not need


def unlooped(
    specs: list[TensorSpec], body: Program, carries: int, scanned: int, length: int, reverse: bool
) -> Program | None:
    """A program that does what the scan does, if any product can leave it."""
    if length < _LEAST_STEPS or any(node.op.name == "second_run" for node in body.nodes):
        return None  # under `remat`, memory matters more
    end, size = carries + scanned, lambda value: body.specs[value].size or 0
    fits = lambda value: length * size(value) * body.specs[value].dtype.itemsize <= _MOST_BYTES
    rows, fixed = (
        {x: i for i, x in enumerate(body.inputs) if a <= i < b}
        for a, b in ((carries, end), (end, len(specs)))
    )
    made = {y: node for node in body.nodes for y in node.outputs}
    rows |= {
        y: rows[x.inputs[0]]
        for y, x in made.items()
        if x.op.name == "reshape" and x.inputs[0] in rows
    }
    uses = collections.Counter([*body.outputs, *(x for node in body.nodes for x in node.inputs)])

    def is_plain(node: Node | None) -> bool:
        return (
            node is not None
            and node.op is matmul_op
            and all(body.specs[x].rank == 2 for x in node.inputs)
        )

    before = []
    for node in filter(is_plain, body.nodes):
        for row, weights in (node.inputs, node.inputs[::-1]):
            if (
                row in rows
                and weights in fixed
                and size(weights) >= _LEAST_WEIGHTS
                and fits(node.outputs[0])
            ):
                before.append(node)
    after: dict[int, Node] = {}
    for index, (old, new) in enumerate(zip(body.inputs[:carries], body.outputs)):
        total = made.get(new)
        if total and total.op.name == "add" and old in total.inputs and uses[old] == uses[new] == 1:
            term = sum(total.inputs) - old
            if (
                is_plain(product := made.get(term))
                and product
                and body.specs[term] is body.specs[old]
            ):
                is_thin = sum(map(size, product.inputs)) <= size(term) >= _LEAST_WEIGHTS
                if is_thin and uses[term] == 1 and all(map(fits, product.inputs)):
                    after[index] = product
    if not before and not after:
        return None

    kept = [i for i in range(carries) if i not in after]
    factors = [
        x for x in dict.fromkeys(x for node in after.values() for x in node.inputs) if x not in rows
    ]
    early = [node.outputs[0] for node in before]
    step = dataclasses.replace(
        body,
        inputs=(*[body.inputs[i] for i in kept], *early, *body.inputs[carries:]),
        nodes=tuple([node for node in body.nodes if not any(node is x for x in before)]),
        outputs=(*[body.outputs[i] for i in kept], *body.outputs[carries:], *factors),
    )

    def run(*inputs: Tensor) -> list[Tensor]:
        stacks = {x: reshape(inputs[i], (length, *body.specs[x].dims)) for x, i in rows.items()}
        known = stacks | {x: inputs[i] for x, i in fixed.items()}
        products = [
            _each_step(*map(known.__getitem__, node.inputs), **node.attrs) for node in before
        ]
        attrs: Any = {
            "carries": len(kept),
            "scanned": scanned + len(early),
            "length": length,
            "reverse": reverse,
        }
        outputs = scan_op.apply(
            *[inputs[i] for i in kept], *products, *inputs[carries:], body=prune(step), **attrs
        )
        count = len(outputs) - len(factors)
        stacks.update(zip(factors, outputs[count:]))
        last = dict(zip(kept, outputs))
        for index, node in after.items():
            last[index] = inputs[index] + _all_steps(
                *map(stacks.__getitem__, node.inputs), **node.attrs
            )
        return [*map(last.__getitem__, range(carries)), *outputs[len(kept) : count]]

    return prune(Rewriter().record(run, specs))


def _each_step(a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    if b.ndim == 3:  # with the stack on the left, its matrices are more rows of one product
        return matmul_op(b, a, flip_a=not flip_b, flip_b=not flip_a).mT
    return matmul_op(a, b, flip_a=flip_a, flip_b=flip_b)


def _all_steps(a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    a, b = (
        reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))
        for x in (a if flip_a else a.mT, b.mT if flip_b else b)
    )
    return matmul_op(a, b, flip_a=True, flip_b=False)
