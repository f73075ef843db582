"""Running sums and products along an axis, and the differences between neighbours."""

from typing import Any

from unified_api.core import Data, DTypeLike, Op, Tensor, TensorSpec, dtypes
from unified_api.errors import ArgumentError, ShapeError
from unified_api.ops.elementwise import not_equal, subtract
from unified_api.ops.inference import typed, with_axes
from unified_api.ops.manipulation import broadcast_to, concat
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import in_accumulation_dtype, widened
from unified_api.ops.shapes import as_axis, as_int
from unified_api.ops.tensor.conversion import cast, promote, to_tensor


def _infer_cumulative(x: TensorSpec, axis: int) -> TensorSpec:
    return with_axes(typed(x, among=dtypes.NUMERIC), (axis,))


cumulative_sum_op = Op("cumulative_sum", _infer_cumulative, attrs={"axis": int}, linear=True)
cumulative_prod_op = Op("cumulative_prod", _infer_cumulative, attrs={"axis": int})


@deferrable
def cumulative_sum(
    x: Data, /, axis: int | None = None, *, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """Return the running sum along an axis, like NumPy's `cumsum`.

    Args:
        x: The tensor to accumulate.
        axis: The axis to run along. Only a vector may leave it out: `x` is never flattened.
        dtype: The dtype to convert the elements to first. By default, floats and complex numbers
            keep theirs, unsigned integers become uint64, and other integers and booleans int64.
        include_initial: Whether the result starts with 0, the sum of no elements.

    Returns:
        A tensor of that dtype in the shape of `x`, but one longer on the axis if `include_initial`.

    Raises:
        ShapeError: If the axis is out of range, or is left out and `x` is not a vector.

    Example:
        >>> ua.cumulative_sum(np.array([1, 2, 3]), include_initial=True)
        Tensor([0, 1, 3, 6], dtype=int64)
    """
    return _accumulate(cumulative_sum_op, x, axis, dtype, 0 if include_initial else None)


@deferrable
def cumulative_prod(
    x: Data, /, axis: int | None = None, *, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """Return the running product along an axis, like NumPy's `cumprod`.

    The gradient is exact even where an element is 0.

    Args:
        x: The tensor to accumulate.
        axis: The axis to run along. Only a vector may leave it out: `x` is never flattened.
        dtype: The dtype to convert the elements to first. By default, floats and complex numbers
            keep theirs, unsigned integers become uint64, and other integers and booleans int64.
        include_initial: Whether the result starts with 1, the product of no elements.

    Returns:
        A tensor of that dtype in the shape of `x`, but one longer on the axis if `include_initial`.

    Raises:
        ShapeError: If the axis is out of range, or is left out and `x` is not a vector.
    """
    return _accumulate(cumulative_prod_op, x, axis, dtype, 1 if include_initial else None)


@deferrable
def diff(
    x: Data,
    /,
    n: int = 1,
    axis: int = -1,
    *,
    prepend: Data | None = None,
    append: Data | None = None,
) -> Tensor:
    """Return each element less the one before it along an axis. For booleans, whether they differ.

    Args:
        x: A tensor with at least one axis.
        n: How many times to take differences.
        axis: The axis to take them along.
        prepend: Values to join on before `x` first: a single value, or a tensor that has the shape
            of `x` on the other axes.
        append: Values to join on after `x`, likewise.

    Returns:
        A tensor in the common dtype of the joined parts. It is `n` shorter on the axis than they
        are together, or empty if they are too short.

    Raises:
        ArgumentError: If `n` is negative.
        ShapeError: If the axis is out of range, or if `prepend` or `append` does not fit `x`.

    Example:
        >>> ua.diff([1, 4, 9], prepend=0)
        Tensor([1, 3, 5], dtype=int64)
    """
    tensor = to_tensor(x)
    n = as_int("diff", "n", n)
    axis = as_axis("diff", axis, tensor.spec.rank)
    if n < 0:
        raise ArgumentError(f"diff: n must not be negative, got {n}")
    if prepend is not None or append is not None:
        given = [part for part in (prepend, tensor, append) if part is not None]
        parts = [
            part if part.spec.rank > 0 else _filled_slice(part, tensor, axis)
            for part in promote("diff", *given)
        ]
        tensor = concat(parts, axis)
    difference = not_equal if tensor.dtype is dtypes.bool else subtract
    for _ in range(min(n, tensor.spec.dims[axis])):
        later = slice_along(tensor, axis, slice(1, None))
        earlier = slice_along(tensor, axis, slice(None, -1))
        tensor = difference(later, earlier)
    return tensor


def slice_along(x: Tensor, axis: int, part: slice) -> Tensor:
    """Return `x` sliced on one axis, which is counted from 0."""
    return x[(*[slice(None)] * axis, part)]


def _accumulate(op: Op, x: Any, axis: int | None, dtype: Any, initial: int | None) -> Tensor:
    """Run a cumulative op on the user's arguments, and prepend `initial` unless it is `None`."""
    tensor = in_accumulation_dtype(to_tensor(x), dtype)
    if tensor.spec.rank != 1 and axis is None:
        raise ShapeError(
            f"{op.name}: pass an axis, since x is not a vector; it has shape {tensor.shape}"
        )
    axis = as_axis(op.name, 0 if axis is None else axis, tensor.ndim)
    result = cast(op(widened(tensor), axis=axis), tensor.dtype)
    if initial is None:
        return result
    start = _filled_slice(cast(initial, result.dtype), result, axis)
    return concat([start, result], axis)


def _filled_slice(value: Tensor, x: Tensor, axis: int) -> Tensor:
    """Return a single value broadcast to the shape of `x`, but with size 1 on the axis."""
    return broadcast_to(value, [1 if i == axis else n for i, n in enumerate(x.spec.dims)])
