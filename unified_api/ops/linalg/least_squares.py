"""Least squares, by way of the singular value decomposition."""

from typing import NamedTuple

from unified_api.core import Data, Op, Tensor, TensorSpec, dtypes
from unified_api.core.spec import broadcast_shape
from unified_api.ops.elementwise import conj, real, where
from unified_api.ops.inference import demand, typed
from unified_api.ops.linalg.factorizations import rank_tolerance, svd_op, truncated
from unified_api.ops.linalg.solving import as_matrices, as_right_sides, doubled, matrices
from unified_api.ops.manipulation import squeeze
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.tensor.conversion import cast, promote


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _infer(a: TensorSpec, b: TensorSpec, left: TensorSpec, right: TensorSpec) -> TensorSpec:
    *batch, m, n = typed(matrices(a), matrices(b), left, right).dims
    shapes = (*batch, n, min(m, n)), (*batch, min(m, n), m)
    demand((left.dims, right.dims) == shapes, f"{left} and {right} are no factors for {a}")
    demand(b.dims[-2] == m, f"{a} cannot have the right side {b}")
    return b.with_shape((*(broadcast_shape(tuple(batch), b.dims[:-2]) or ()), n, b.dims[-1]))


# `pinv(a) @ b`, given `a`, `b` and two factors of `pinv(a)`. Their product would lose the small
# residual that applying them in turn gives. The leading axes of `b` broadcast against the rest.
lstsq_op = Op("lstsq", _infer, definition=lambda a, b, left, right: left @ (right @ b))


@deferrable
def lstsq(a: Data, b: Data, *, rtol: Data | None = None) -> LstsqResult:
    """The shortest `x` that minimizes `norm(a @ x - b)`, for one vector or a stack of matrices `b`.

    With it come the squared residual of each column, and the rank and singular values of `a`.
    `rtol` is that of `matrix_rank`, and derivatives are those at constant rank.

    >>> ua.linalg.lstsq(np.ones((3, 1)), np.array([1.0, 2.0, 6.0])).solution
    Tensor([3.], dtype=float64)
    """
    a, b = promote("lstsq", a, b, inexact=True)
    matrix, dtype = as_matrices("lstsq", a)
    tolerance = doubled(rank_tolerance("lstsq", matrix, rtol))
    matrix, columns = doubled(matrix), doubled(as_right_sides("lstsq", matrix, b))
    u, s, vh = svd_op.apply(matrix, full=False)
    counted = s > tolerance * s[..., :1]
    kept = matrix if rtol is None else truncated(matrix, tolerance)
    left = conj(vh).mT * where(counted, 1 / s, 0)[..., None, :]
    right = conj(u).mT * cast(counted, u.dtype)[..., None]
    x = lstsq_op(kept, columns, left, right)
    rank, real_dtype = counted.sum(-1), dtypes.real_dtype(dtype)
    misfit = where(rank[..., None, None] < matrix.shape[-2], matrix @ x - columns, 0)
    residuals = cast(real(conj(misfit) * misfit).sum(-2), real_dtype)
    if b.ndim == 1:
        x, residuals = squeeze(x, -1), squeeze(residuals, -1)
    return LstsqResult(cast(x, dtype), residuals, rank, cast(s, real_dtype))
