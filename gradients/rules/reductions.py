"""Gradients of reductions and running sums. Products take theirs from their definitions."""

from unified_api.core import Tensor
from unified_api.gradients.table import define
from unified_api.ops.arranging import flip
from unified_api.ops.conversion import cast
from unified_api.ops.cumulative import cumulative_sum_op
from unified_api.ops.elementwise import equal, where
from unified_api.ops.manipulation import broadcast_to, reshape
from unified_api.ops.reductions import sum_op, widened


def with_kept_axes(reduced: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A reduction's output, or its cotangent, shaped to broadcast against the input."""
    if reduced.ndim in (0, x.ndim):
        return reduced
    return reshape(reduced, [1 if i in axes else n for i, n in enumerate(x.shape)])


def _extremum(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    chosen, g = equal(x, with_kept_axes(y, x, axes)), widened(with_kept_axes(g, x, axes))
    return where(chosen, g / sum_op(cast(chosen, g.dtype), axes=axes, keepdims=True), 0)


define("sum", lambda g, y, x, axes, keepdims: broadcast_to(with_kept_axes(g, x, axes), x.shape))
define("max", _extremum)
define("min", _extremum)
define(
    "cumulative_sum", lambda g, y, x, axis: flip(cumulative_sum_op(flip(g, axis), axis=axis), axis)
)
