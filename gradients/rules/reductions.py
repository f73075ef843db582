"""Gradients of reductions."""

from unified_api.gradients.backward import define
from unified_api.ops.casting import cast
from unified_api.ops.elementwise import equal, where
from unified_api.ops.manipulation import broadcast_to, reshape
from unified_api.ops.reductions import sum_op, widened
from unified_api.tensor import Tensor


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
