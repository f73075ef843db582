"""Reductions over axes: sums, products, means, extremes and their indices, and tests of truth.

Inside this file `sum`, `max`, `min`, `any` and `all` are our functions, and hide Python's.
"""

import math
from typing import Any, Literal

from unified_api.core import DType, Ints, Op, Tensor, TensorSpec, dtypes, make_spec
from unified_api.core.types import Axes, Data, DTypeLike
from unified_api.errors import ShapeError
from unified_api.ops.inference import demand, typed, with_axes
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.shapes import as_axes, as_int
from unified_api.ops.tensor.casting import astype
from unified_api.ops.tensor.conversion import cast, promote, to_tensor


def reduction_op(
    name: str, accepts: frozenset[DType], gives: Literal["total", "element", "index"] = "total"
) -> Op:
    """Declare a reduction, whose attributes are `axes`, in increasing order, and `keepdims`.

    `gives` says what each result is: a total of the elements, one of the elements, or an element's
    index. Only a total is defined over an empty axis, so the other two kinds raise there.
    """

    def infer(x: TensorSpec, axes: Ints, keepdims: bool) -> TensorSpec:
        shape = with_axes(typed(x, among=accepts), axes).shape or ()
        if gives != "total" and 0 in [shape[axis] for axis in axes]:
            raise ShapeError(f"there is no element to pick on axes {axes} of shape {shape}")
        if gives == "index":
            demand(len(axes) in (1, x.rank), f"it reduces one axis or all of them, got axes {axes}")
        if keepdims:
            sizes = [1 if axis in axes else size for axis, size in enumerate(shape)]
        else:
            sizes = [size for axis, size in enumerate(shape) if axis not in axes]
        return make_spec(tuple(sizes), dtypes.int64 if gives == "index" else x.dtype)

    return Op(name, infer, attrs={"axes": Ints, "keepdims": bool}, linear=name == "sum")


def reduce(op: Op, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    """Apply a reduction op. `axis` is as the user wrote it: `None`, one axis or several."""
    axes = as_axes(op.name, axis, x.spec.rank)
    if len(axes) > 1:
        axes = tuple(sorted(axes))
    return op(x, axes=axes, keepdims=bool(keepdims))


def in_accumulation_dtype(x: Tensor, dtype: Any) -> Tensor:
    """Return `x` in the dtype to sum or multiply it in, which is `dtype` if that is given.

    By default, integers and booleans become 64-bit integers, and other dtypes stay as they are.
    """
    if dtype is not None:
        return astype(x, dtype, copy=False)
    if x.spec.inexact:
        return x
    return cast(x, dtypes.uint64 if x.dtype in dtypes.UNSIGNED else dtypes.int64)


def widened(x: Tensor) -> Tensor:
    """Return `x` as float32 if it is float16 or bfloat16, and otherwise unchanged.

    In half precision, a long sum would lose its digits and a count would overflow.
    """
    return cast(x, dtypes.float32) if x.spec.dtype in dtypes.HALF else x


sum_op = reduction_op("sum", dtypes.NUMERIC)
prod_op = reduction_op("prod", dtypes.NUMERIC)
max_op = reduction_op("max", dtypes.ORDERED, gives="element")
min_op = reduction_op("min", dtypes.ORDERED, gives="element")
any_op = reduction_op("any", dtypes.BOOLEAN)
all_op = reduction_op("all", dtypes.BOOLEAN)
argmax_op = reduction_op("argmax", dtypes.ORDERED, gives="index")
argmin_op = reduction_op("argmin", dtypes.ORDERED, gives="index")


@deferrable
def sum(
    x: Data, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """Return the sum of the elements along the given axes. The sum of no elements is 0.

    float16 and bfloat16 are added up in float32, and the total is rounded once.

    Args:
        x: The tensor to sum.
        axis: The axis or axes to reduce. By default, all of them.
        dtype: The dtype to convert the elements to first. By default, floats and complex numbers
            keep theirs, unsigned integers become uint64, and other integers and booleans int64.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A tensor of that dtype, without the reduced axes.

    Raises:
        ShapeError: If an axis is out of range or repeated.
        DTypeError: If `dtype` is bool, or would drop an imaginary part.

    Example:
        >>> ua.sum([[1, 2], [3, 4]], axis=0)
        Tensor([4, 6], dtype=int64)
    """
    return reduce(sum_op, in_accumulation_dtype(to_tensor(x), dtype), axis, keepdims)


@deferrable
def prod(
    x: Data, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """Return the product of the elements along the given axes. The product of no elements is 1.

    The gradient is exact even where an element is 0.

    Args:
        x: The tensor of factors.
        axis: The axis or axes to reduce. By default, all of them.
        dtype: The dtype to convert the elements to first. By default, floats and complex numbers
            keep theirs, unsigned integers become uint64, and other integers and booleans int64.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A tensor of that dtype, without the reduced axes.

    Raises:
        ShapeError: If an axis is out of range or repeated.
        DTypeError: If `dtype` is bool, or would drop an imaginary part.

    Example:
        >>> ua.grad(ua.prod)(np.array([0.0, 2.0, 3.0]))
        Tensor([6., 0., 0.], dtype=float64)
    """
    tensor = in_accumulation_dtype(to_tensor(x), dtype)
    return cast(reduce(prod_op, widened(tensor), axis, keepdims), tensor.dtype)


@deferrable
def mean(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean of the elements along the given axes. The mean of no elements is NaN.

    Args:
        x: The tensor to average. Integers and booleans are converted to float64.
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A tensor of the dtype of `x`, without the reduced axes.

    Raises:
        ShapeError: If an axis is out of range or repeated.

    Example:
        >>> ua.mean([[1, 2], [3, 4]], axis=1, keepdims=True)
        Tensor([[1.5],
                [3.5]], dtype=float64)
    """
    (tensor,) = promote("mean", x, inexact=True)
    dims = tensor.spec.dims
    count = math.prod([dims[i] for i in as_axes("mean", axis, len(dims))])
    total = reduce(sum_op, widened(tensor), axis, keepdims)
    return cast(total / count, tensor.dtype)


@deferrable
def max(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the largest element along the given axes, or NaN if any of them is NaN.

    Elements that tie share the gradient evenly. Unlike PyTorch's function, this returns no indices.

    Args:
        x: A tensor of real numbers or booleans.
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A tensor of the dtype of `x`, without the reduced axes.

    Raises:
        ShapeError: If an axis is out of range or repeated, or has size 0.
        DTypeError: If `x` is complex.

    Example:
        >>> ua.value_and_grad(ua.max)(np.array([1.0, 3.0, 3.0]))
        (Tensor(3., dtype=float64), Tensor([0. , 0.5, 0.5], dtype=float64))
    """
    return reduce(max_op, to_tensor(x), axis, keepdims)


@deferrable
def min(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the smallest element along the given axes, or NaN if any of them is NaN.

    Elements that tie share the gradient evenly. Unlike PyTorch's function, this returns no indices.

    Args:
        x: A tensor of real numbers or booleans.
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A tensor of the dtype of `x`, without the reduced axes.

    Raises:
        ShapeError: If an axis is out of range or repeated, or has size 0.
        DTypeError: If `x` is complex.
    """
    return reduce(min_op, to_tensor(x), axis, keepdims)


@deferrable
def any(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether any element along the given axes is nonzero.

    Args:
        x: A tensor of any dtype. NaN counts as nonzero.
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A boolean tensor without the reduced axes. It is false where there are no elements.

    Raises:
        ShapeError: If an axis is out of range or repeated.
    """
    return reduce(any_op, cast(to_tensor(x), dtypes.bool), axis, keepdims)


@deferrable
def all(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether every element along the given axes is nonzero.

    Args:
        x: A tensor of any dtype. NaN counts as nonzero.
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A boolean tensor without the reduced axes. It is true where there are no elements.

    Raises:
        ShapeError: If an axis is out of range or repeated.
    """
    return reduce(all_op, cast(to_tensor(x), dtypes.bool), axis, keepdims)


@deferrable
def count_nonzero(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Count the nonzero elements along the given axes.

    Args:
        x: A tensor of any dtype. NaN counts as nonzero.
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        An int64 tensor without the reduced axes.

    Raises:
        ShapeError: If an axis is out of range or repeated.
    """
    tensor = cast(to_tensor(x), dtypes.bool)
    return sum(tensor, as_axes("count_nonzero", axis, tensor.spec.rank), keepdims=keepdims)


@deferrable
def argmax(x: Data, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the index of the first largest element along an axis, or of the first NaN.

    Args:
        x: A tensor of real numbers or booleans.
        axis: The axis to search along. By default, the index is into the flattened `x`.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        An int64 tensor without the reduced axes.

    Raises:
        ShapeError: If the axis is out of range, or has size 0.
        DTypeError: If `x` is complex.

    Example:
        >>> ua.argmax([[1, 9, 9], [7, 2, 3]], axis=1)
        Tensor([1, 0], dtype=int64)
    """
    return reduce(argmax_op, to_tensor(x), _one_axis("argmax", axis), keepdims)


@deferrable
def argmin(x: Data, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the index of the first smallest element along an axis, or of the first NaN.

    Args:
        x: A tensor of real numbers or booleans.
        axis: The axis to search along. By default, the index is into the flattened `x`.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        An int64 tensor without the reduced axes.

    Raises:
        ShapeError: If the axis is out of range, or has size 0.
        DTypeError: If `x` is complex.
    """
    return reduce(argmin_op, to_tensor(x), _one_axis("argmin", axis), keepdims)


def _one_axis(name: str, axis: Any) -> int | None:
    """Check that `axis` is `None` or a single integer, and return it."""
    return None if axis is None else as_int(name, "the axis", axis)
