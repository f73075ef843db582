"""The gradient of sorting: each cotangent goes back to where its element came from."""

from unified_api.gradients.backward import define
from unified_api.ops.creation import zeros_like
from unified_api.ops.indexing import along, scatter_add_op
from unified_api.ops.sorting import argsort_op
from unified_api.tensor import Tensor


def _sort(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    return scatter_add_op(zeros_like(x), g, *along(x.shape, axis, argsort_op(x, axis=axis)))


define("sort", _sort)
