"""Ops that reduce over axes."""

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
    """An op with the attributes `axes`, which are sorted, and `keepdims`."""

    def infer(x: TensorSpec, axes: Ints, keepdims: bool) -> TensorSpec:
        shape = with_axes(typed(x, among=accepts), axes).shape or ()
        if gives != "total" and 0 in [shape[axis] for axis in axes]:
            raise ShapeError(f"there is no element to pick on axes {axes} of shape {shape}")
        demand(gives != "index" or len(axes) in (1, x.rank), "it takes one axis, or all")
        sizes = [1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes]
        return make_spec(tuple(sizes), dtypes.int64 if gives == "index" else x.dtype)

    return Op(name, infer, attrs={"axes": Ints, "keepdims": bool}, linear=name == "sum")


def reduce(op: Op, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    """Apply a reduction op to axes as a user wrote them."""
    axes = as_axes(op.name, axis, x.spec.rank)
    return op(x, axes=axes if len(axes) < 2 else tuple(sorted(axes)), keepdims=bool(keepdims))


def in_accumulation_dtype(x: Tensor, dtype: Any) -> Tensor:
    """`x` in the dtype that it is summed or multiplied in: narrow integers widen to 64 bits."""
    if dtype is not None:
        return astype(x, dtype, copy=False)
    if x.spec.inexact:
        return x
    return cast(x, dtypes.uint64 if x.dtype in dtypes.UNSIGNED else dtypes.int64)


def widened(x: Tensor) -> Tensor:
    """Half precision as float32, in which sums keep their digits and counts do not overflow."""
    return cast(x, dtypes.float32) if x.spec.dtype in dtypes.HALF else x


sum_op = reduction_op("sum", dtypes.NUMERIC)
prod_op = reduction_op("prod", dtypes.NUMERIC)
max_op = reduction_op("max", dtypes.ORDERED, "element")
min_op = reduction_op("min", dtypes.ORDERED, "element")
any_op = reduction_op("any", dtypes.BOOLEAN)
all_op = reduction_op("all", dtypes.BOOLEAN)
argmax_op = reduction_op("argmax", dtypes.ORDERED, "index")
argmin_op = reduction_op("argmin", dtypes.ORDERED, "index")


@deferrable
def sum(
    x: Data, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The sum over the given axes; by default, over all."""
    return reduce(sum_op, in_accumulation_dtype(to_tensor(x), dtype), axis, keepdims)


@deferrable
def prod(
    x: Data, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The product over the given axes; by default, over all. Its gradient is right at zeros.

    >>> ua.grad(ua.prod)(np.array([0.0, 2.0, 3.0]))
    Tensor([6., 0., 0.], dtype=float64)
    """
    tensor = in_accumulation_dtype(to_tensor(x), dtype)
    return cast(reduce(prod_op, widened(tensor), axis, keepdims), tensor.dtype)


@deferrable
def mean(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean over the given axes; by default, over all."""
    (tensor,) = promote("mean", x, inexact=True)
    dims = tensor.spec.dims
    count = math.prod([dims[i] for i in as_axes("mean", axis, len(dims))])
    return cast(reduce(sum_op, widened(tensor), axis, keepdims) / count, tensor.dtype)


@deferrable
def max(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element. Ties share the gradient evenly."""
    return reduce(max_op, to_tensor(x), axis, keepdims)


@deferrable
def min(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element. Ties share the gradient evenly."""
    return reduce(min_op, to_tensor(x), axis, keepdims)


@deferrable
def any(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is nonzero."""
    return reduce(any_op, cast(to_tensor(x), dtypes.bool), axis, keepdims)


@deferrable
def all(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is nonzero."""
    return reduce(all_op, cast(to_tensor(x), dtypes.bool), axis, keepdims)


@deferrable
def count_nonzero(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are nonzero."""
    tensor = cast(to_tensor(x), dtypes.bool)
    return sum(tensor, as_axes("count_nonzero", axis, tensor.spec.rank), keepdims=keepdims)


@deferrable
def argmax(x: Data, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest element along an axis; by default, of the flattened `x`."""
    return reduce(argmax_op, to_tensor(x), _one_axis("argmax", axis), keepdims)


@deferrable
def argmin(x: Data, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element along an axis; by default, of the flattened `x`."""
    return reduce(argmin_op, to_tensor(x), _one_axis("argmin", axis), keepdims)


def _one_axis(name: str, axis: Any) -> int | None:
    return None if axis is None else as_int(name, "the axis", axis)
