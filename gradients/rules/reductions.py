"""Gradients of reductions."""

import math

from unified_api.core.tensor import Tensor
from unified_api.gradients.backward import define
from unified_api.gradients.rules.cumulative import products_before
from unified_api.ops.casting import cast
from unified_api.ops.elementwise import equal, where
from unified_api.ops.manipulation import broadcast_to, moveaxis, reshape
from unified_api.ops.reductions import sum_op, widened


def with_kept_axes(reduced: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A reduction's output, or its cotangent, shaped to broadcast against the input."""
    if reduced.ndim in (0, x.ndim):
        return reduced
    return reshape(reduced, [1 if i in axes else n for i, n in enumerate(x.shape)])


def _extremum(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    chosen, g = equal(x, with_kept_axes(y, x, axes)), widened(with_kept_axes(g, x, axes))
    return where(chosen, g / sum_op(cast(chosen, g.dtype), axes=axes, keepdims=True), 0)


def _prod(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    # The product of the others is what comes before times what comes after; `y / x` fails at 0.
    front = range(len(axes))
    moved = moveaxis(x, axes, front)
    factors = reshape(moved, (math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))
    others = products_before(factors) * products_before(factors[::-1])[::-1]
    return with_kept_axes(g, x, axes) * moveaxis(reshape(others, moved.shape), front, axes)


define("prod", _prod)
define("sum", lambda g, y, x, axes, keepdims: broadcast_to(with_kept_axes(g, x, axes), x.shape))
define("max", _extremum)
define("min", _extremum)
