"""Matrix products."""

import math
from typing import Any

from unified_api import dtypes
from unified_api.convert import to_tensor
from unified_api.errors import DTypeError, ShapeError
from unified_api.op import Op
from unified_api.ops.casting import promote
from unified_api.ops.deferred import deferrable
from unified_api.ops.manipulation import expand_dims, permute_op, reshape, squeeze
from unified_api.spec import TensorSpec, broadcast_shape, shapes_agree
from unified_api.tensor import Tensor


def _infer_matmul(a: TensorSpec, b: TensorSpec, flip_a: bool, flip_b: bool) -> TensorSpec:
    if a.dtype is dtypes.bool:
        raise DTypeError("it is not defined for bool; convert the input with astype")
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
matmul_op = Op("matmul", _infer_matmul)


def matmul(x1: Any, x2: Any, /) -> Tensor:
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
def matrix_transpose(x: Any, /) -> Tensor:
    """`x` with its last two axes exchanged."""
    tensor = to_tensor(x)
    rank = tensor.spec.rank
    if rank < 2:
        raise ShapeError(f"matrix_transpose: two axes are needed, got shape {tensor.shape}")
    return permute_op(tensor, axes=(*range(rank - 2), rank - 1, rank - 2))
