"""Sorting and searching. Every sort is stable, and NaN counts as larger than any number."""

from typing import Any, Literal

from unified_api.core import Data, Op, Tensor, TensorSpec, dtypes, make_spec
from unified_api.errors import ArgumentError, ShapeError
from unified_api.ops.arranging import flip
from unified_api.ops.elementwise import subtract
from unified_api.ops.indexing.declarations import gather_op
from unified_api.ops.indexing.reads import checked_index, gather_along
from unified_api.ops.indexing.subscripts import as_index_array
from unified_api.ops.inference import demand, typed, with_axes
from unified_api.ops.manipulation import reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_axis, as_int
from unified_api.ops.tensor.conversion import cast, promote, to_tensor


def _infer_sort(x: TensorSpec, axis: int) -> TensorSpec:
    return with_axes(typed(x, among=dtypes.ORDERED), (axis,))


def _infer_search(table: TensorSpec, x: TensorSpec, side: str) -> TensorSpec:
    demand(table.rank == 1, f"x1 must be a vector, got shape {table.shape}")
    return typed(x, table, among=dtypes.ORDERED).with_dtype(dtypes.int64)


def _infer_top_k(x: TensorSpec, k: int, axis: int) -> TensorSpec:
    dims = _infer_sort(x, axis).dims
    if not 0 <= k <= dims[axis]:
        raise ShapeError(f"k must be from 0 to {dims[axis]} on axis {axis} of {dims}, got {k}")
    return make_spec((*dims[:axis], k, *dims[axis + 1 :]), dtypes.int64)


sort_op = Op("sort", _infer_sort, attrs={"axis": int})
argsort_op = Op(
    "argsort", lambda x, axis: _infer_sort(x, axis).with_dtype(dtypes.int64), attrs={"axis": int}
)
# The first `k` indices of a descending `argsort`.
top_k_op = Op("top_k", _infer_top_k, attrs={"k": int, "axis": int})
searchsorted_op = Op("searchsorted", _infer_search, attrs={"side": Literal["left", "right"]})


@deferrable
def sort(
    x: Data, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The elements in order along an axis. Ties share their gradient evenly."""
    tensor, axis = _along("sort", x, axis)
    if descending:
        return cast(flip(sort_op(flip(widened(tensor), axis), axis=axis), axis), tensor.dtype)
    return cast(sort_op(widened(tensor), axis=axis), tensor.dtype)


@deferrable
def argsort(
    x: Data, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort `x` along an axis. Equal elements keep their order."""
    tensor, axis = _along("argsort", x, axis)
    if descending:  # flipping before as well as after keeps it stable
        order = flip(argsort_op(flip(widened(tensor), axis), axis=axis), axis)
        return subtract(tensor.shape[axis] - 1, order)
    return argsort_op(widened(tensor), axis=axis)


@deferrable
def top_k(x: Data, /, k: int | Tensor, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along an axis, largest first, and their indices.

    Among equal elements the lowest index comes first, and just those that are chosen get a
    gradient. NaN is the largest.

    >>> ua.top_k(np.array([1.0, 5.0, 3.0, 5.0]), 3)
    (Tensor([5., 5., 3.], dtype=float64), Tensor([1, 3, 2], dtype=int64))
    """
    tensor = to_tensor(x)
    axis = as_axis("top_k", axis, len(tensor.spec.dims))
    indices = top_k_op(widened(tensor), k=as_int("top_k", "k", k), axis=axis)
    return gather_along(tensor, axis, indices), indices


def _along(name: str, x: Any, axis: int | None) -> tuple[Tensor, int]:
    if axis is None:
        return reshape(x, -1), 0
    tensor = to_tensor(x)
    return tensor, as_axis(name, axis, len(tensor.spec.dims))


@deferrable
def searchsorted(
    x1: Data, x2: Data, /, side: str = "left", *, sorter: Data | None = None
) -> Tensor:
    """Where each element of `x2` would go in the sorted vector `x1`: before or after its equals."""
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: side is 'left' or 'right', not {side!r}")
    table, wanted = map(widened, promote("searchsorted", x1, x2))
    dims = table.spec.dims
    if sorter is not None and len(dims) == 1:  # the op refuses any other rank
        order = as_index_array("searchsorted", sorter)
        if order.spec.dims != dims:
            raise ShapeError(f"searchsorted: the sorter must have shape {dims}, got {order.shape}")
        table = gather_op(table, checked_index("searchsorted", order, dims[0]))
    return searchsorted_op(table, wanted, side=side)
