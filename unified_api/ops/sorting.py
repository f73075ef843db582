"""Sorting and searching. Every sort is stable, and NaN counts as larger than any number.

The ops sort in ascending order. A descending sort flips its input as well as its output, so that
equal elements keep their order. Half precision is `widened` to float32 first.
"""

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
# Gives the first `k` indices of a descending `argsort`.
top_k_op = Op("top_k", _infer_top_k, attrs={"k": int, "axis": int})
searchsorted_op = Op("searchsorted", _infer_search, attrs={"side": Literal["left", "right"]})


@deferrable
def sort(
    x: Data, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return the elements in order along an axis. NaN counts as the largest.

    Equal elements share their gradients evenly, so `sort(x)[-1]` has the gradient of `max(x)`.

    Args:
        x: A tensor of real numbers or booleans.
        axis: The axis to sort along, or `None` to sort the flattened `x`.
        descending: Whether the largest element comes first.
        stable: Has no effect, since equal elements always keep their order.

    Returns:
        A tensor with the shape and dtype of `x`, or a vector if `axis` is `None`.

    Raises:
        ShapeError: If the axis is out of range.
        DTypeError: If `x` is complex.

    Example:
        >>> ua.sort([2, 3, 1], descending=True)
        Tensor([3, 2, 1], dtype=int64)
    """
    tensor, axis = _tensor_and_axis("sort", x, axis)
    wide = widened(tensor)
    if descending:
        ascending = sort_op(flip(wide, axis), axis=axis)
        return cast(flip(ascending, axis), tensor.dtype)
    return cast(sort_op(wide, axis=axis), tensor.dtype)


@deferrable
def argsort(
    x: Data, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return the indices that sort `x` along an axis. NaN counts as the largest.

    Args:
        x: A tensor of real numbers or booleans.
        axis: The axis to sort along, or `None` to sort the flattened `x`.
        descending: Whether the largest element comes first.
        stable: Has no effect, since equal elements always keep their order.

    Returns:
        An int64 tensor with the shape of `x`, or a vector if `axis` is `None`. It suits
        `take_along_axis`.

    Raises:
        ShapeError: If the axis is out of range.
        DTypeError: If `x` is complex.
    """
    tensor, axis = _tensor_and_axis("argsort", x, axis)
    wide = widened(tensor)
    if descending:
        ascending = argsort_op(flip(wide, axis), axis=axis)
        order = flip(ascending, axis)
        return subtract(tensor.shape[axis] - 1, order)  # the indices were into the flipped tensor
    return argsort_op(wide, axis=axis)


@deferrable
def top_k(x: Data, /, k: int | Tensor, axis: int = -1) -> tuple[Tensor, Tensor]:
    """Return the `k` largest elements along an axis, largest first, and their indices.

    NaN counts as the largest. Among equal elements the lowest index comes first, and only the
    elements that are returned get a gradient.

    Args:
        x: A tensor of real numbers or booleans.
        k: How many elements to take, from 0 to the size of the axis.
        axis: The axis to take them along.

    Returns:
        The values and their int64 indices. Both have the shape of `x`, but size `k` on the axis.

    Raises:
        ShapeError: If `k` or the axis is out of range.
        DTypeError: If `x` is complex.

    Example:
        >>> ua.top_k(np.array([1.0, 5.0, 3.0, 5.0]), 3)
        (Tensor([5., 5., 3.], dtype=float64), Tensor([1, 3, 2], dtype=int64))
    """
    tensor = to_tensor(x)
    axis = as_axis("top_k", axis, len(tensor.spec.dims))
    indices = top_k_op(widened(tensor), k=as_int("top_k", "k", k), axis=axis)
    return gather_along(tensor, axis, indices), indices


def _tensor_and_axis(name: str, x: Any, axis: int | None) -> tuple[Tensor, int]:
    """Return the tensor to sort, flattened if `axis` is `None`, and the axis counted from 0."""
    if axis is None:
        return reshape(x, -1), 0
    tensor = to_tensor(x)
    return tensor, as_axis(name, axis, len(tensor.spec.dims))


@deferrable
def searchsorted(
    x1: Data, x2: Data, /, side: str = "left", *, sorter: Data | None = None
) -> Tensor:
    """Return where each element of `x2` could be inserted into `x1`, keeping it in order.

    Args:
        x1: A vector in ascending order, with any NaN last. The order is not checked.
        x2: The values to place, in any shape. Both are promoted to a common dtype.
        side: "left" to place a value before the elements that equal it, or "right" for after.
        sorter: For an `x1` that is not in order, the indices that sort it, as from `argsort`.

    Returns:
        An int64 tensor with the shape of `x2`, whose elements are from 0 to `len(x1)`.

    Raises:
        ShapeError: If `x1` is not a vector, or `sorter` has another shape.
        IndexingError: If an index in `sorter` is out of range.
        ArgumentError: For any other `side`.
        DTypeError: If the values are complex.

    Example:
        >>> ua.searchsorted([1, 2, 2, 3], [2, 9], side="right")
        Tensor([3, 4], dtype=int64)
    """
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: side must be 'left' or 'right', not {side!r}")
    table, wanted = map(widened, promote("searchsorted", x1, x2))
    dims = table.spec.dims
    if sorter is not None and len(dims) == 1:  # the op refuses any other rank
        order = as_index_array("searchsorted", sorter)
        if order.spec.dims != dims:
            raise ShapeError(f"searchsorted: the sorter must have shape {dims}, got {order.shape}")
        table = gather_op(table, checked_index("searchsorted", order, dims[0]))
    return searchsorted_op(table, wanted, side=side)
