"""Taking products out of a `scan`, so that many thin ones become one that tiles and threads suit.

That of each row with a fixed matrix is made before the loop. One that each step only adds to a
carry that starts at 0, as a weight's gradient does, is made after it.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import final

from unified_api.core import Node, Program, Tensor, TensorSpec, dtypes
from unified_api.core.lowering import Rewriter, prune
from unified_api.ops.manipulation import reshape
from unified_api.ops.products import matmul_op
from unified_api.tracing.nested.subgraphs import scan_op

_LEAST_STEPS, _LEAST_WEIGHTS = 8, 512
_MOST_BYTES = 1 << 24  # that a stack may take, which the loop did not need


def unlooped(
    specs: Sequence[TensorSpec],
    zeros: Collection[int],
    body: Program,
    carries: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> Program | None:
    """A program that does what the scan does, if any product can leave it.

    `zeros` has the indices of the inputs that are known to be 0.
    """
    if length < _LEAST_STEPS or any(node.op.name == "second_run" for node in body.nodes):
        return None  # under `remat`, memory matters more
    scan = _Scan(body, zeros, carries, scanned, length, reverse)
    return prune(Rewriter().record(scan.run, specs)) if scan.before or scan.after else None


@final
class _Scan:
    """`before` has products by the value that they give, and `after` by their carry."""

    def __init__(
        self, body: Program, zeros: Collection[int], carries: int, scanned: int, length: int,
        reverse: bool,
    ) -> None:  # fmt: skip
        self.body, self.carries, self.scanned = body, carries, scanned
        self.length, self.reverse = length, reverse
        places, end = list(enumerate(body.inputs)), carries + scanned
        self.rows = {x: i for i, x in places[carries:end]}  # and the inputs that they come from
        self.fixed = {x: i for i, x in places[end:]}
        made = {y: node for node in body.nodes for y in node.outputs}
        for y, node in made.items():
            if node.op.name == "reshape" and node.inputs[0] in self.rows:
                self.rows[y] = self.rows[node.inputs[0]]
        matrices = {
            y: node for y, node in made.items() if node.op is matmul_op and body.specs[y].rank == 2
        }
        self.before = {y: node for y, node in matrices.items() if self._can_precede(node)}

        uses = collections.Counter(body.outputs)
        uses.update(x for node in body.nodes for x in node.inputs)
        self.after: dict[int, Node] = {}
        for (index, old), new in zip(places[:carries], body.outputs):
            # Summed apart from any other start, the terms could overflow, or cancel it too late.
            # In half precision the rounding of each step shows in the result.
            if index not in zeros or body.specs[old].dtype in dtypes.HALF:
                continue
            if new in made and made[new].op.name == "add" and old in made[new].inputs:
                left, right = made[new].inputs
                term = right if left == old else left
                is_alone = uses[old] == uses[new] == uses[term] == 1
                is_product = term in matrices and body.specs[term] is body.specs[old]
                if is_alone and is_product and self._can_follow(matrices[term]):
                    self.after[index] = matrices[term]

    def _size(self, value: int) -> int:
        return self.body.specs[value].size or 0

    def _fits(self, value: int) -> bool:
        each_step = self._size(value) * self.body.specs[value].dtype.itemsize
        return self.length * each_step <= _MOST_BYTES

    def _can_precede(self, product: Node) -> bool:
        return self._fits(product.outputs[0]) and any(
            row in self.rows and weights in self.fixed and self._size(weights) >= _LEAST_WEIGHTS
            for row, weights in (product.inputs, product.inputs[::-1])
        )

    def _can_follow(self, product: Node) -> bool:
        least = max(sum(map(self._size, product.inputs)), _LEAST_WEIGHTS)
        return self._size(product.outputs[0]) >= least and all(map(self._fits, product.inputs))

    def run(self, *inputs: Tensor) -> list[Tensor]:
        body, carries = self.body, self.carries
        stacks = {
            x: reshape(inputs[i], (self.length, *body.specs[x].dims)) for x, i in self.rows.items()
        }
        known = stacks | {x: inputs[i] for x, i in self.fixed.items()}
        early = [_apply(_each_step, node, known) for node in self.before.values()]

        kept = [i for i in range(carries) if i not in self.after]
        factors = list({x for node in self.after.values() for x in node.inputs} - stacks.keys())
        nodes = [node for node in body.nodes if self.before.keys().isdisjoint(node.outputs)]
        step = dataclasses.replace(
            body,
            inputs=(*[body.inputs[i] for i in kept], *self.before, *body.inputs[carries:]),
            nodes=tuple(nodes),
            outputs=(*[body.outputs[i] for i in kept], *body.outputs[carries:], *factors),
        )
        outputs = scan_op.apply(
            *[inputs[i] for i in kept], *early, *inputs[carries:], body=prune(step),
            carries=len(kept), scanned=self.scanned + len(early), length=self.length,
            reverse=self.reverse,
        )  # fmt: skip

        count = len(outputs) - len(factors)
        stacks.update(zip(factors, outputs[count:]))
        last = dict(zip(kept, outputs))
        last |= {i: _apply(_all_steps, node, stacks) for i, node in self.after.items()}
        return [*(last[i] for i in range(carries)), *outputs[len(kept) : count]]


def _apply(product: Callable[..., Tensor], node: Node, values: Mapping[int, Tensor]) -> Tensor:
    return product(*[values[x] for x in node.inputs], **node.attrs)


def _each_step(a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    if b.ndim == 3:  # with the stack on the left, its matrices are more rows of one product
        return matmul_op(b, a, flip_a=not flip_b, flip_b=not flip_a).mT
    return matmul_op(a, b, flip_a=flip_a, flip_b=flip_b)


def _all_steps(a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    a = a if flip_a else a.mT
    b = b.mT if flip_b else b
    a, b = (reshape(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in (a, b))
    return matmul_op(a, b, flip_a=True, flip_b=False)
