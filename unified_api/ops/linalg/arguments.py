"""The checks and conversions of arguments that the linear algebra functions share.

The functions that take a `TensorSpec` serve as, or inside, an op's `infer`. The others prepare a
user's arguments for an op. Leading axes are always a stack of matrices.
"""

from typing import Any

from unified_api.core import Tensor, TensorSpec, dtypes
from unified_api.core.spec import broadcast_together
from unified_api.errors import ShapeError
from unified_api.ops.inference import demand, typed
from unified_api.ops.manipulation import expand_dims
from unified_api.ops.products import adjoint
from unified_api.ops.reductions import widened
from unified_api.ops.tensor.conversion import cast, promote


def check_matrices(x: TensorSpec, *, square: bool = False, prefix: str = "") -> TensorSpec:
    """Check that `x` is a stack of matrices in a dtype that LAPACK has, and return it.

    `prefix` goes before the message about a wrong shape.
    """
    what = "a square matrix" if square else "a matrix"
    fits = len(x.dims) >= 2 and (not square or x.dims[-2] == x.dims[-1])
    demand(fits, f"{prefix}{what} or a stack of them is needed, got shape {x.shape}")
    return typed(x, among=dtypes.WIDE)


def check_square(x: TensorSpec) -> TensorSpec:
    """Check that `x` is a stack of square matrices, and return it."""
    return check_matrices(x, square=True)


def check_direction(x: TensorSpec, direction: TensorSpec) -> TensorSpec:
    """Check the inputs of a derivative at square matrices `x` along `direction`, and return `x`."""
    demand(direction is x, f"the direction {direction} must have the shape and dtype of {x}")
    return check_square(x)


def as_matrices(name: str, x: Any, *, square: bool = False) -> tuple[Tensor, dtypes.DType]:
    """Return `x` in a dtype that LAPACK has, and the dtype in which to give the results.

    `name` is the public function, for error messages.
    """
    (tensor,) = promote(name, x, inexact=True)
    wide = widened(tensor)
    check_matrices(wide.spec, square=square, prefix=f"{name}: ")
    return wide, tensor.dtype


def as_hermitian(name: str, x: Any) -> tuple[Tensor, dtypes.DType]:
    """Return what `as_matrices` does, with each square matrix averaged with its adjoint."""
    a, dtype = as_matrices(name, x, square=True)
    half = a * 0.5  # adding first could overflow
    return half + adjoint(half), dtype


def as_right_sides(name: str, a: Tensor, b: Tensor) -> Tensor:
    """Return the `b` of `a @ x = b` as matrices, after checking its shape against `a`.

    `b` is a stack of matrices, or one vector, which becomes a column.
    """
    columns = widened(expand_dims(b, 1) if b.spec.rank == 1 else b)
    rows = a.shape[-2]
    dims = columns.spec.dims
    if dims[-2:-1] != (rows,) or not broadcast_together(a.shape[:-2], dims[:-2]):
        raise ShapeError(
            f"{name}: matrices of shape {a.shape} need a right side of shape ({rows},) or "
            f"(..., {rows}, k) with leading axes that broadcast, got {b.shape}"
        )
    return columns


def to_double(x: Tensor) -> Tensor:
    """Return `x` as float64 or complex128, the precision in which every kernel here works."""
    return cast(x, dtypes.promote_types(x.dtype, dtypes.float64))
