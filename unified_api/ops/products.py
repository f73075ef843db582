"""Products of matrices and of vectors, transposes and diagonals."""

import math
from typing import Any

from unified_api.core import Data, DTypeLike, Op, Tensor, TensorSpec, dtypes
from unified_api.core.spec import broadcast_shape, broadcast_together, shapes_agree
from unified_api.errors import ShapeError
from unified_api.ops import manipulation, reductions
from unified_api.ops.elementwise import conj
from unified_api.ops.inference import demand, typed
from unified_api.ops.manipulation import expand_dims, moveaxis, reshape, squeeze, stack, unstack
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import sum_op, widened
from unified_api.ops.shapes import as_axis, as_int
from unified_api.ops.tensor.conversion import cast, numbers, promote, to_tensor


def _infer_matmul(a: TensorSpec, b: TensorSpec, flip_a: bool, flip_b: bool) -> TensorSpec:
    typed(a, b, among=dtypes.NUMERIC)
    demand(min(a.rank, b.rank) >= 2, f"shapes {a.shape} and {b.shape} need two axes each")
    *batch_a, rows, inner_a = a.shape or ()
    *batch_b, inner_b, columns = b.shape or ()
    rows, inner_a = (inner_a, rows) if flip_a else (rows, inner_a)
    inner_b, columns = (columns, inner_b) if flip_b else (inner_b, columns)
    if not shapes_agree((inner_a,), (inner_b,)):
        raise _mismatch(a, b)
    try:
        batch = broadcast_shape(tuple(batch_a), tuple(batch_b)) or ()
    except ShapeError:
        raise ShapeError(f"the batch axes of {a.shape} and {b.shape} do not broadcast") from None
    return a.with_shape((*batch, rows, columns))


def _mismatch(a: TensorSpec, b: TensorSpec, prefix: str = "") -> ShapeError:
    return ShapeError(
        f"{prefix}shapes {a.shape} and {b.shape} do not line up: the first needs as many columns "
        "as the second has rows; transpose or reshape one"
    )


# Both inputs have at least two axes. A flag transposes its input, as BLAS can at no cost.
matmul_op = Op("matmul", _infer_matmul, attrs={"flip_a": bool, "flip_b": bool}, bilinear=True)


def matmul(x1: Data, x2: Data, /) -> Tensor:
    """The matrix product `x1 @ x2`. Leading axes broadcast, and a vector is a row or a column."""
    if type(x1) is type(x2) is Tensor:
        a, b = x1.spec, x2.spec
        if a.ndim == 2 and b.ndim == 2 and a.dtype is b.dtype:
            return matmul_op(x1, x2, flip_a=False, flip_b=False)
    return _matmul(*promote("matmul", x1, x2))


@deferrable
def _matmul(x1: Tensor, x2: Tensor) -> Tensor:
    a, b = x1.spec, x2.spec
    if a.rank == 0 or b.rank == 0:
        raise ShapeError(f"matmul: got shapes {a.shape} and {b.shape}; use * for a scalar")
    if not shapes_agree(x1.shape[-1:], x2.shape[-2:][:1]):
        raise _mismatch(a, b, "matmul: ")
    if b.rank == 1:
        return squeeze(_matmul(x1, expand_dims(x2, 1)), -1)
    if a.rank == 1:
        return squeeze(_matmul(expand_dims(x1, 0), x2), -2)
    if a.rank > 2 and b.rank == 2:
        # A batch against one matrix is a single product, and then so is each of its gradients.
        *batch, inner = a.dims
        rows = reshape(x1, (math.prod(batch), inner))
        return reshape(matmul_op(rows, x2, flip_a=False, flip_b=False), (*batch, b.dims[1]))
    return matmul_op(x1, x2, flip_a=False, flip_b=False)


@deferrable
def matrix_transpose(x: Data, /) -> Tensor:
    """`x` with its last two axes exchanged."""
    tensor = to_tensor(x)
    rank = tensor.spec.rank
    if rank < 2:
        raise ShapeError(f"matrix_transpose: two axes are needed, got shape {tensor.shape}")
    return manipulation.permute_op(tensor, axes=(*range(rank - 2), rank - 1, rank - 2))


def adjoint(x: Tensor) -> Tensor:
    """The conjugate transpose of each matrix."""
    return conj(matrix_transpose(x))


@deferrable
def vecdot(x1: Data, x2: Data, /, *, axis: int = -1) -> Tensor:
    """`sum(conj(x1) * x2)` along an axis of each. The other axes broadcast."""
    a, b = _vectors("vecdot", x1, x2, axis)
    products = conj(widened(a)) * widened(b)
    return cast(sum_op(products, axes=(products.spec.rank - 1,), keepdims=False), a.dtype)


@deferrable
def cross(x1: Data, x2: Data, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of 3 elements along an axis. The other axes broadcast."""
    left, right = _vectors("cross", x1, x2, axis)
    if left.shape[-1] != 3:
        raise ShapeError(f"cross: axis {axis} must have size 3, got {left.shape[-1]}")
    a, b = unstack(left, -1), unstack(right, -1)
    return stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis)


@deferrable
def outer(x1: Data, x2: Data, /) -> Tensor:
    """The matrix of the products `x1[i] * x2[j]` of two vectors."""
    a, b = promote("outer", x1, x2)
    if a.spec.rank != 1 or b.spec.rank != 1:
        raise ShapeError(f"outer: it takes two vectors, got shapes {a.shape} and {b.shape}")
    return expand_dims(a, 1) * b


@deferrable
def diagonal(x: Data, /, *, offset: int = 0) -> Tensor:
    """A diagonal of the last two axes, which is above the main one if `offset` is positive."""
    return _diagonal_of("diagonal", to_tensor(x), offset)


@deferrable
def trace(x: Data, /, *, offset: int = 0, dtype: DTypeLike = None) -> Tensor:
    """The sum of a diagonal of the last two axes. `dtype` is as in `sum`."""
    return reductions.sum(_diagonal_of("trace", to_tensor(x), offset), -1, dtype=dtype)


def _diagonal_of(name: str, x: Tensor, offset: int) -> Tensor:
    if x.spec.rank < 2:
        raise ShapeError(f"{name}: two axes are needed, got shape {x.shape}")
    *batch, rows, columns = x.spec.dims
    offset = as_int(name, "the offset", offset)
    top, left = max(-offset, 0), max(offset, 0)
    count = max(min(rows - top, columns - left), 0)
    start, step = top * columns + left, columns + 1
    flat = reshape(x, (*batch, rows * columns))
    return flat[..., start : start + count * step : step]


def _vectors(name: str, x1: Any, x2: Any, axis: int) -> tuple[Tensor, Tensor]:
    """Both operands with the axis last."""
    x1, x2 = numbers(name, x1, x2)
    a, b = (moveaxis(x, as_axis(name, axis, x.spec.rank), -1) for x in (x1, x2))
    if a.spec.dims[-1] != b.spec.dims[-1] or not broadcast_together(a.shape, b.shape):
        raise ShapeError(
            f"{name}: shapes {x1.shape} and {x2.shape} must be equal on axis {axis}, and broadcast "
            "on the others"
        )
    return a, b
