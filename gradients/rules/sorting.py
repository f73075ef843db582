"""The gradient of sorting: each cotangent goes back to where its element came from."""

from unified_api.core import Tensor
from unified_api.gradients.table import define
from unified_api.ops.arranging import roll
from unified_api.ops.creation import ones_like, zeros_like
from unified_api.ops.cumulative import cumulative_sum
from unified_api.ops.elementwise import not_equal
from unified_api.ops.indexing import along, gather_op, scatter_add_op
from unified_api.ops.sorting import argsort_op


def _sort(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    """Ties share evenly, so that `sort(x)[-1]` has the gradient of `max(x)`."""
    runs = along(x.shape, axis, cumulative_sum(not_equal(y, roll(y, 1, axis)), axis=axis) - 1)

    def run_totals(values: Tensor) -> Tensor:
        return gather_op(scatter_add_op(zeros_like(x), values, *runs), *runs)

    shared = run_totals(g) / run_totals(ones_like(x))
    return scatter_add_op(zeros_like(x), shared, *along(x.shape, axis, argsort_op(x, axis=axis)))


define("sort", _sort)
