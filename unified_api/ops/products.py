"""Products of matrices and of vectors, and the transposes, diagonals and traces of matrices.

The last two axes of a tensor hold a matrix, and any axes before them are batch axes, which make it
a stack of matrices. `matmul_op` is the only op that is declared here.
"""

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
    if flip_a:
        rows, inner_a = inner_a, rows
    if flip_b:
        inner_b, columns = columns, inner_b
    if not shapes_agree((inner_a,), (inner_b,)):
        raise _mismatch_error(a, b)
    try:
        batch = broadcast_shape(tuple(batch_a), tuple(batch_b)) or ()
    except ShapeError:
        raise ShapeError(f"the batch axes of {a.shape} and {b.shape} do not broadcast") from None
    return a.with_shape((*batch, rows, columns))


def _mismatch_error(a: TensorSpec, b: TensorSpec, prefix: str = "") -> ShapeError:
    """Return the error for matrices whose inner sizes differ."""
    return ShapeError(
        f"{prefix}shapes {a.shape} and {b.shape} do not line up: the first needs as many columns "
        "as the second has rows; transpose or reshape one"
    )


# Both inputs have at least two axes. `flip_a` and `flip_b` transpose the matrices of an input
# first, which BLAS does at no cost.
matmul_op = Op("matmul", _infer_matmul, attrs={"flip_a": bool, "flip_b": bool}, bilinear=True)


def matmul(x1: Data, x2: Data, /) -> Tensor:
    """Return the matrix product `x1 @ x2`.

    Args:
        x1: Matrices of shape (..., m, k), or a vector of size k, which is taken as one row.
        x2: Matrices of shape (..., k, n), or a vector of size k, which is taken as one column.
            The leading axes of the two broadcast together.

    Returns:
        A tensor of shape (..., m, n) in the operands' common dtype, without axis m or n if that
        operand is a vector. So two vectors give their dot product, with nothing conjugated.

    Raises:
        ShapeError: If an operand is 0-d, the sizes k differ, or the leading axes do not broadcast.
        DTypeError: If both operands are boolean.

    Example:
        >>> ua.matmul([[1, 2], [3, 4]], [1, 1])
        Tensor([3, 7], dtype=int64)
    """
    if type(x1) is type(x2) is Tensor:  # two matrices of one dtype need no preparation
        a, b = x1.spec, x2.spec
        if a.ndim == 2 and b.ndim == 2 and a.dtype is b.dtype:
            return matmul_op(x1, x2, flip_a=False, flip_b=False)
    return _matmul(*promote("matmul", x1, x2))


@deferrable
def _matmul(x1: Tensor, x2: Tensor) -> Tensor:
    """Do `matmul` for tensors of one dtype and any ranks. Saved graphs hold this name."""
    a, b = x1.spec, x2.spec
    if a.rank == 0 or b.rank == 0:
        raise ShapeError(f"matmul: got shapes {a.shape} and {b.shape}; use * for a scalar")
    inner_b = x2.shape[-1] if b.rank == 1 else x2.shape[-2]
    if not shapes_agree(x1.shape[-1:], (inner_b,)):
        raise _mismatch_error(a, b, "matmul: ")
    if b.rank == 1:
        return squeeze(_matmul(x1, expand_dims(x2, 1)), -1)
    if a.rank == 1:
        return squeeze(_matmul(expand_dims(x1, 0), x2), -2)
    if a.rank > 2 and b.rank == 2:
        # Merging the batch into the rows makes one product of two matrices, in the gradients too.
        *batch, inner = a.dims
        rows = reshape(x1, (math.prod(batch), inner))
        product = matmul_op(rows, x2, flip_a=False, flip_b=False)
        return reshape(product, (*batch, b.dims[1]))
    return matmul_op(x1, x2, flip_a=False, flip_b=False)


@deferrable
def matrix_transpose(x: Data, /) -> Tensor:
    """Return `x` with its last two axes exchanged, which is also `x.mT`.

    Args:
        x: A matrix, or a stack of matrices in the last two axes.

    Raises:
        ShapeError: If `x` has fewer than two axes.
    """
    tensor = to_tensor(x)
    rank = tensor.spec.rank
    if rank < 2:
        raise ShapeError(f"matrix_transpose: two axes are needed, got shape {tensor.shape}")
    return manipulation.permute_op(tensor, axes=(*range(rank - 2), rank - 1, rank - 2))


def adjoint(x: Tensor) -> Tensor:
    """Return the conjugate transpose of each matrix."""
    return conj(matrix_transpose(x))


@deferrable
def vecdot(x1: Data, x2: Data, /, *, axis: int = -1) -> Tensor:
    """Return the dot products of vectors, `sum(conj(x1) * x2)` along an axis.

    Args:
        x1: The first vectors, which are conjugated if they are complex.
        x2: The second vectors. The other axes of the two operands broadcast together.
        axis: The axis that holds the vectors, counted in each operand by itself.

    Returns:
        A tensor of the operands' common dtype, with the shape that the other axes broadcast to.

    Raises:
        ShapeError: If the axis is out of range, the vectors differ in size, or the other axes do
            not broadcast.
        DTypeError: If both operands are boolean.

    Example:
        >>> ua.vecdot([[1, 2], [3, 4]], [10, 1])
        Tensor([12, 34], dtype=int64)
    """
    a, b = _with_axis_last("vecdot", x1, x2, axis)
    products = conj(widened(a)) * widened(b)
    total = sum_op(products, axes=(products.spec.rank - 1,), keepdims=False)
    return cast(total, a.dtype)


@deferrable
def cross(x1: Data, x2: Data, /, *, axis: int = -1) -> Tensor:
    """Return the cross products of vectors of 3 elements.

    Args:
        x1: The first vectors.
        x2: The second vectors. The other axes of the two operands broadcast together.
        axis: The axis that holds the vectors, in each operand and in the result.

    Returns:
        A tensor of the operands' common dtype, with size 3 on the axis.

    Raises:
        ShapeError: If the axis is out of range or its size is not 3, or if the other axes do not
            broadcast.
        DTypeError: If both operands are boolean.
    """
    left, right = _with_axis_last("cross", x1, x2, axis)
    if left.shape[-1] != 3:
        raise ShapeError(f"cross: axis {axis} must have size 3, got {left.shape[-1]}")
    ax, ay, az = unstack(left, -1)
    bx, by, bz = unstack(right, -1)
    return stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], axis)


@deferrable
def outer(x1: Data, x2: Data, /) -> Tensor:
    """Return the outer product of two vectors: the matrix of the products `x1[i] * x2[j]`.

    Args:
        x1: A vector of size m.
        x2: A vector of size n.

    Returns:
        A matrix of shape (m, n), in the operands' common dtype.

    Raises:
        ShapeError: If an operand is not a vector. Unlike `np.outer`, this flattens nothing.
        DTypeError: If both operands are boolean.
    """
    a, b = promote("outer", x1, x2)
    if a.spec.rank != 1 or b.spec.rank != 1:
        raise ShapeError(f"outer: it takes two vectors, got shapes {a.shape} and {b.shape}")
    return expand_dims(a, 1) * b


@deferrable
def diagonal(x: Data, /, *, offset: int = 0) -> Tensor:
    """Return a diagonal of each matrix. Unlike `np.diagonal`, this uses the last two axes.

    Args:
        x: A matrix, or a stack of matrices in the last two axes.
        offset: Which diagonal: 0 for the main one, positive above it, and negative below it.

    Returns:
        A tensor of the dtype of `x`, in which one axis with the diagonal replaces the last two.
        That axis is empty if the diagonal lies outside the matrix.

    Raises:
        ShapeError: If `x` has fewer than two axes.

    Example:
        >>> ua.linalg.diagonal([[1, 2, 3], [4, 5, 6]], offset=1)
        Tensor([2, 6], dtype=int64)
    """
    return _diagonal_of("diagonal", to_tensor(x), offset)


@deferrable
def trace(x: Data, /, *, offset: int = 0, dtype: DTypeLike = None) -> Tensor:
    """Return the sum of a diagonal of each matrix. Unlike `np.trace`, this uses the last two axes.

    Args:
        x: A matrix, or a stack of matrices in the last two axes.
        offset: Which diagonal: 0 for the main one, positive above it, and negative below it.
        dtype: The dtype to sum in. By default, integers are widened to 64 bits, as in `sum`.

    Returns:
        A tensor of that dtype, with the shape of `x` less its last two axes.

    Raises:
        ShapeError: If `x` has fewer than two axes.
    """
    return reductions.sum(_diagonal_of("trace", to_tensor(x), offset), -1, dtype=dtype)


def _diagonal_of(name: str, x: Tensor, offset: int) -> Tensor:
    """Do `diagonal`. `name` is the public function, for errors."""
    if x.spec.rank < 2:
        raise ShapeError(f"{name}: two axes are needed, got shape {x.shape}")
    *batch, rows, columns = x.spec.dims
    offset = as_int(name, "the offset", offset)
    first_row = max(-offset, 0)
    first_column = max(offset, 0)
    count = max(min(rows - first_row, columns - first_column), 0)
    # In a flattened matrix, a diagonal is a slice whose step is one row and one column.
    start = first_row * columns + first_column
    step = columns + 1
    flat = reshape(x, (*batch, rows * columns))
    return flat[..., start : start + count * step : step]


def _with_axis_last(name: str, x1: Any, x2: Any, axis: int) -> tuple[Tensor, Tensor]:
    """Return both operands promoted, with the axis moved last, after checking their shapes."""
    x1, x2 = numbers(name, x1, x2)
    a, b = (moveaxis(x, as_axis(name, axis, x.spec.rank), -1) for x in (x1, x2))
    if a.spec.dims[-1] != b.spec.dims[-1] or not broadcast_together(a.shape, b.shape):
        raise ShapeError(
            f"{name}: shapes {x1.shape} and {x2.shape} must be equal on axis {axis}, and broadcast "
            "on the others"
        )
    return a, b
