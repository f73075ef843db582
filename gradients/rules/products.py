"""Gradients of matrix products."""

from unified_api.core import Tensor
from unified_api.gradients.table import define
from unified_api.ops.products import matmul_op


def _left(g: Tensor, y: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    if flip_a:
        return matmul_op(b, g, flip_a=flip_b, flip_b=True)
    return matmul_op(g, b, flip_a=False, flip_b=not flip_b)


def _right(g: Tensor, y: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    if flip_b:
        return matmul_op(g, a, flip_a=True, flip_b=flip_a)
    return matmul_op(a, g, flip_a=not flip_a, flip_b=False)


define("matmul", _left, _right)
