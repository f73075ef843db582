"""Running sums and products along an axis, and differences."""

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


def _infer_running(x: TensorSpec, axis: int) -> TensorSpec:
    return with_axes(typed(x, among=dtypes.NUMERIC), (axis,))


cumulative_sum_op = Op("cumulative_sum", _infer_running, attrs={"axis": int}, linear=True)
cumulative_prod_op = Op("cumulative_prod", _infer_running, attrs={"axis": int})


@deferrable
def cumulative_sum(
    x: Data, /, axis: int | None = None, *, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """The running sum along an axis, which a vector need not name. The initial value is 0.

    >>> ua.cumulative_sum(np.array([1, 2, 3]), include_initial=True)
    Tensor([0, 1, 3, 6], dtype=int64)
    """
    return _running(cumulative_sum_op, x, axis, dtype, 0 if include_initial else None)


@deferrable
def cumulative_prod(
    x: Data, /, axis: int | None = None, *, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """The running product along an axis, which a vector need not name. The initial value is 1."""
    return _running(cumulative_prod_op, x, axis, dtype, 1 if include_initial else None)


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
    """Each element less the one before it, `n` times over. For booleans, whether they differ.

    `prepend` and `append`, tensors or single values, are joined to `x` first.
    """
    tensor, n = to_tensor(x), as_int("diff", "n", n)
    axis = as_axis("diff", axis, tensor.spec.rank)
    if n < 0:
        raise ArgumentError(f"diff: n must not be negative, got {n}")
    if prepend is not None or append is not None:
        parts = promote("diff", *[part for part in (prepend, tensor, append) if part is not None])
        tensor = concat([p if p.spec.rank else _layer(p, tensor, axis) for p in parts], axis)
    difference = not_equal if tensor.dtype is dtypes.bool else subtract
    for _ in range(min(n, tensor.spec.dims[axis])):
        tensor = difference(
            slice_along(tensor, axis, slice(1, None)), slice_along(tensor, axis, slice(-1))
        )
    return tensor


def slice_along(x: Tensor, axis: int, part: slice) -> Tensor:
    """`x` sliced on one axis."""
    return x[(*[slice(None)] * axis, part)]


def _running(op: Op, x: Any, axis: int | None, dtype: Any, initial: int | None) -> Tensor:
    tensor = in_accumulation_dtype(to_tensor(x), dtype)
    if tensor.spec.rank != 1 and axis is None:
        raise ShapeError(f"{op.name}: only a vector can do without an axis, got {tensor.shape}")
    axis = as_axis(op.name, 0 if axis is None else axis, tensor.ndim)
    result = cast(op(widened(tensor), axis=axis), tensor.dtype)
    if initial is None:
        return result
    return concat([_layer(cast(initial, result.dtype), result, axis), result], axis)


def _layer(value: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value in the shape of `x`, but one element thick on the axis."""
    return broadcast_to(value, [1 if i == axis else n for i, n in enumerate(x.spec.dims)])
