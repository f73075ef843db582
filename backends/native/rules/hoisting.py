"""Moves matrix products out of a `scan`, so that many thin products become one large product.

A large product suits tiles and threads far better. Two patterns are found, both common in
recurrent networks:

- The product of a scanned input's row with an invariant matrix is *hoisted*. It is computed for all
  the rows before the loop, and becomes one more scanned input.
- A product that each iteration only adds to a carry that starts at 0, as in a weight's gradient, is
  *sunk*. The loop stacks the product's factors, and they are multiplied once after the loop.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import final

from unified_api.core import Node, Program, Tensor, TensorSpec, dtypes
from unified_api.core.lowering import Rewriter, prune
from unified_api.ops.manipulation import reshape
from unified_api.ops.products import matmul_op
from unified_api.tracing.nested.control_ops import scan_op

_MIN_LENGTH = 8  # with fewer iterations, the combined product would still be thin
_MIN_WEIGHTS = 512  # a product with a smaller matrix is cheap enough inside the loop
_MAX_STACK_BYTES = 1 << 24  # for each stacked array that the original loop did not need


def hoist_products(
    input_specs: Sequence[TensorSpec],
    zero_inputs: Collection[int],
    *,
    body: Program,
    carries: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> Program | None:
    """Return a program that replaces a scan, or `None` if no product should leave the scan.

    `zero_inputs` has the positions of the inputs that are known to be 0. The keywords are the
    scan's attributes.
    """
    # `second_run` marks a body under `remat`, where memory matters more than speed.
    if length < _MIN_LENGTH or any(node.op.name == "second_run" for node in body.nodes):
        return None
    hoister = _ProductHoister(
        body, zero_inputs, carries=carries, scanned=scanned, length=length, reverse=reverse
    )
    if not hoister.hoisted and not hoister.sunk:
        return None
    return prune(Rewriter().record(hoister.rewritten_scan, input_specs))


@final
class _ProductHoister:
    """Finds the products that can leave one scan. A value is given by its number in the body."""

    def __init__(
        self,
        body: Program,
        zero_inputs: Collection[int],
        *,
        carries: int,
        scanned: int,
        length: int,
        reverse: bool,
    ) -> None:
        self._body = body
        self._carries = carries
        self._scanned = scanned
        self._length = length
        self._reverse = reverse
        self._producers = {y: node for node in body.nodes for y in node.outputs}

        # These two map a value to the position of the scan's input that it comes from.
        positions = list(enumerate(body.inputs))
        self._invariants = {x: i for i, x in positions[carries + scanned :]}
        self._rows = {x: i for i, x in positions[carries : carries + scanned]}
        for y, node in self._producers.items():
            if node.op.name == "reshape" and node.inputs[0] in self._rows:
                self._rows[y] = self._rows[node.inputs[0]]

        self._products = {
            y: node
            for y, node in self._producers.items()
            if node.op is matmul_op and body.specs[y].rank == 2
        }
        self._uses = collections.Counter(body.outputs)
        self._uses.update(x for node in body.nodes for x in node.inputs)

        # The products to hoist, by their output, and the products to sink, by their carry's index.
        self.hoisted = {y: node for y, node in self._products.items() if self._should_hoist(node)}
        self.sunk: dict[int, Node] = {}
        for index in range(carries):
            # The carry must start at 0. Any other start might be what keeps the sum from
            # overflowing, so the terms could not be summed apart from it.
            product = self._accumulated_product(index) if index in zero_inputs else None
            if product and self._should_sink(product):
                self.sunk[index] = product

    def _accumulated_product(self, carry: int) -> Node | None:
        """Return the product in `new = old + product`, if that is a carry's only use."""
        specs = self._body.specs
        old = self._body.inputs[carry]
        new = self._body.outputs[carry]
        if specs[old].dtype in dtypes.HALF:
            return None  # the rounding of each iteration shows in the result
        addition = self._producers.get(new)
        if not addition or addition.op.name != "add" or old not in addition.inputs:
            return None
        left, right = addition.inputs
        term = right if left == old else left
        if any(self._uses[x] != 1 for x in (old, new, term)) or specs[term] is not specs[old]:
            return None
        return self._products.get(term)

    def _size(self, value: int) -> int:
        return self._body.specs[value].size or 0

    def _can_stack(self, value: int) -> bool:
        """Return whether the value's arrays from all the iterations fit in `_MAX_STACK_BYTES`."""
        row_bytes = self._size(value) * self._body.specs[value].dtype.itemsize
        return self._length * row_bytes <= _MAX_STACK_BYTES

    def _should_hoist(self, product: Node) -> bool:
        """Return whether the product is of a scanned row and a large invariant matrix, and fits."""
        a, b = product.inputs
        for row, weights in ((a, b), (b, a)):
            if row in self._rows and weights in self._invariants:
                return self._size(weights) >= _MIN_WEIGHTS and self._can_stack(product.outputs[0])
        return False

    def _should_sink(self, product: Node) -> bool:
        """Return whether the product is large, and at least as large as its factors together."""
        factor_size = sum(map(self._size, product.inputs))
        is_large = self._size(product.outputs[0]) >= max(factor_size, _MIN_WEIGHTS)
        return is_large and all(map(self._can_stack, product.inputs))

    def rewritten_scan(self, *inputs: Tensor) -> list[Tensor]:
        """Apply the hoisted products, the remaining scan and the sunk products to the inputs."""
        body = self._body
        carries = self._carries
        stacks = {
            x: reshape(inputs[i], (self._length, *body.specs[x].dims))
            for x, i in self._rows.items()
        }
        known = stacks | {x: inputs[i] for x, i in self._invariants.items()}
        hoisted = [_apply(_stack_of_products, node, known) for node in self.hoisted.values()]

        kept_carries = [i for i in range(carries) if i not in self.sunk]
        factors = list({x for node in self.sunk.values() for x in node.inputs} - stacks.keys())
        nodes = [node for node in body.nodes if self.hoisted.keys().isdisjoint(node.outputs)]
        new_body = dataclasses.replace(
            body,
            inputs=(*[body.inputs[i] for i in kept_carries], *self.hoisted, *body.inputs[carries:]),
            nodes=tuple(nodes),
            outputs=(*[body.outputs[i] for i in kept_carries], *body.outputs[carries:], *factors),
        )
        outputs = scan_op.apply(
            *[inputs[i] for i in kept_carries],
            *hoisted,
            *inputs[carries:],
            body=prune(new_body),
            carries=len(kept_carries),
            scanned=self._scanned + len(hoisted),
            length=self._length,
            reverse=self._reverse,
        )

        first_factor = len(outputs) - len(factors)
        stacks.update(zip(factors, outputs[first_factor:]))
        final = dict(zip(kept_carries, outputs))
        final |= {i: _apply(_sum_of_products, node, stacks) for i, node in self.sunk.items()}
        return [*(final[i] for i in range(carries)), *outputs[len(kept_carries) : first_factor]]


def _apply(function: Callable[..., Tensor], node: Node, values: Mapping[int, Tensor]) -> Tensor:
    """Call a function on the tensors that stand for a node's inputs, with the node's attributes."""
    return function(*[values[x] for x in node.inputs], **node.attrs)


def _stack_of_products(a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    """Multiply a matrix and a stack of matrices, in either order. A flip is a transposition."""
    if b.ndim == 3:  # with the stack on the left, its matrices are more rows of one product
        return matmul_op(b, a, flip_a=not flip_b, flip_b=not flip_a).mT
    return matmul_op(a, b, flip_a=flip_a, flip_b=flip_b)


def _sum_of_products(a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    """Return the sum of `a[t] @ b[t]` over two stacks, as one product with a longer summed axis."""
    a = a if flip_a else a.mT
    b = b.mT if flip_b else b
    a, b = (reshape(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in (a, b))
    return matmul_op(a, b, flip_a=True, flip_b=False)
