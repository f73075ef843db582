"""Gradients of running sums and products."""

from unified_api.core.tensor import Tensor
from unified_api.gradients.backward import define
from unified_api.ops.cumulative import along, cumulative_prod, cumulative_sum_op
from unified_api.ops.manipulation import concat, moveaxis

_REVERSED = slice(None, None, -1)


def products_before(x: Tensor) -> Tensor:
    """For each position on the first axis, the product of the elements before it."""
    return cumulative_prod(x, 0, include_initial=True)[:-1]


def _cumulative_sum(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    return along(cumulative_sum_op(along(g, axis, _REVERSED), axis=axis), axis, _REVERSED)


def _cumulative_prod(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    # Solve total[i] = g[i] + x[i + 1] * total[i + 1], doubling the reach at each step. Nothing is
    # divided, so zeros are right at every order.
    total, x = moveaxis(g, axis, 0), moveaxis(x, axis, 0)
    links, reach = x[1:], 1
    while reach < len(x):
        total = concat([total[:-reach] + links * total[reach:], total[-reach:]])
        links, reach = links[:-reach] * links[reach:], 2 * reach
    return moveaxis(products_before(x) * total, 0, axis)


define("cumulative_sum", _cumulative_sum)
define("cumulative_prod", _cumulative_prod)
