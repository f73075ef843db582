"""Matrix factorizations. Leading axes are a stack of matrices.

LAPACK leaves the sign or phase of a vector to chance. Here it is a smooth function of the input,
so backends agree on it, and a gradient accounts for it. Where a vector is arbitrary beyond that, a
gradient that needs it raises, or with `check=False` is NaN. Its `jvp` is NaN.
"""

from typing import Any, NamedTuple

import numpy as np

from unified_api.core import Data, Op, Tensor, Tensors, TensorSpec, current, dtypes, make_spec
from unified_api.core.spec import broadcasts_to
from unified_api.errors import ArgumentError, LinAlgError
from unified_api.ops.elementwise import conj, equal, isnan, sign, where
from unified_api.ops.inference import demand, typed
from unified_api.ops.linalg.solving import as_matrices, matrices, squares
from unified_api.ops.manipulation import concat
from unified_api.ops.markers import require
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.products import adjoint, diagonal, matmul
from unified_api.ops.tensor.conversion import cast


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _spectrum(x: TensorSpec) -> TensorSpec:
    return make_spec((*matrices(x).dims[:-2], min(x.dims[-2:])), dtypes.real_dtype(x.dtype))


def _infer_qr(x: TensorSpec, full: bool) -> tuple[TensorSpec, ...]:
    *batch, m, n = matrices(x).dims
    k = m if full else min(m, n)
    return x.with_shape((*batch, m, k)), x.with_shape((*batch, k, n))


def _infer_svd(x: TensorSpec, full: bool) -> tuple[TensorSpec, ...]:
    *batch, m, n = matrices(x).dims
    j, k = (m, n) if full else (min(m, n),) * 2
    return x.with_shape((*batch, m, j)), _spectrum(x), x.with_shape((*batch, k, n))


def _infer_eig(x: TensorSpec) -> tuple[TensorSpec, ...]:
    dtype = dtypes.promote_types(squares(x).dtype, dtypes.complex64)
    return _spectrum(x).with_dtype(dtype), x.with_dtype(dtype)


def _infer_pinv(x: TensorSpec, rtol: TensorSpec) -> TensorSpec:
    *batch, m, n = matrices(x).dims
    typed(rtol, _spectrum(x))
    demand(broadcasts_to(rtol.dims, (*batch, 1)), f"{rtol} is no tolerance for {x}")
    return x.with_shape((*batch, n, m))


def _infer_masked(g: TensorSpec, mask: TensorSpec) -> TensorSpec:
    fits = mask.dtype is dtypes.bool and broadcasts_to(mask.dims, g.dims)
    demand(fits, f"{mask} is no mask for {g}")
    return g


# A matrix that holds NaN or infinity gives NaN. The first three ops see Hermitian matrices only.
cholesky_op = Op("cholesky", squares)
eigh_op = Op("eigh", lambda x: (_spectrum(x), squares(x)), multiple=True)
eigvalsh_op = Op("eigvalsh", lambda x: _spectrum(squares(x)))
eig_op = Op("eig", _infer_eig, multiple=True)
eigvals_op = Op("eigvals", lambda x: _infer_eig(x)[0])
qr_op = Op("qr", _infer_qr, attrs={"full": bool}, multiple=True)
svd_op = Op("svd", _infer_svd, attrs={"full": bool}, multiple=True)
svdvals_op = Op("svdvals", _spectrum)
pinv_op = Op("pinv", _infer_pinv)


def _unchecked(op: Op) -> Op:
    """The same factorization, whose gradient is NaN where that of `op` raises."""
    name = f"unchecked_{op.name}"
    return Op(name, op.infer, attrs=op.attrs, multiple=True, definition=op.apply)


UNCHECKED = {op: _unchecked(op) for op in (eigh_op, eig_op, qr_op, svd_op)}

# A cotangent that is 0 where the mask holds, as there is no derivative. `jvp` gives NaN there.
undefined_slope_op = Op("undefined_slope", _infer_masked, elementwise=True, transparent=True)


@deferrable
def cholesky(x: Data, /, *, upper: bool = False, check: bool = True) -> Tensor:
    """The lower triangular `L` with `L @ conj(L).mT == x` or, with `upper`, its adjoint.

    Args:
        x: A positive definite matrix, or a stack of them. As in `eigh`, both triangles are read.
        upper: Whether to give the upper triangular factor.
        check: Whether a matrix that is not positive definite raises `LinAlgError`. Otherwise its
            factor and its gradient are NaN.

    >>> ua.linalg.cholesky(np.array([[[4.0]], [[-4.0]]]), check=False).ravel()
    Tensor([ 2., nan], dtype=float64)
    """
    a, dtype = hermitian_part("cholesky", x)
    lower = cholesky_op(a)
    if check:
        require(
            ~isnan(diagonal(lower)),
            LinAlgError,
            "cholesky: a matrix is not positive definite, or not finite; add a multiple of eye to "
            "it, or pass check=False to get NaN",
        )
    return cast(adjoint(lower) if upper else lower, dtype)


@deferrable
def eigh(x: Data, /, *, check: bool = True) -> EigResult:
    """The eigenvalues of a Hermitian matrix in ascending order, and its eigenvectors as columns.

    `x` is averaged with its conjugate transpose, so its gradient is Hermitian too. The eigenvector
    of a repeated eigenvalue has no derivative, and a gradient that needs one raises. A second
    derivative of any eigenvector needs them all.

    Args:
        x: A square matrix, or a stack of them.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.

    >>> ua.linalg.eigh(np.array([[2.0, 1.0], [1.0, 2.0]])).eigenvalues
    Tensor([1., 3.], dtype=float64)
    """
    a, dtype = hermitian_part("eigh", x)
    values, vectors = _factored(eigh_op, check, a)
    return EigResult(cast(values, dtypes.real_dtype(dtype)), cast(_aligned(vectors), dtype))


@deferrable
def eigvalsh(x: Data, /, *, check: bool = True) -> Tensor:
    """The eigenvalues that `eigh` gives. A second derivative at repeated ones may raise.

    Args:
        x: A square matrix, or a stack of them.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.
    """
    a, dtype = hermitian_part("eigvalsh", x)
    values = eigvalsh_op(a) if check else _values(eigh_op, 0, a)
    return cast(values, dtypes.real_dtype(dtype))


@deferrable
def eig(x: Data, /, *, check: bool = True) -> EigResult:
    """The eigenvalues, sorted by real and then imaginary part, and unit eigenvectors as columns.

    Both are complex. A gradient raises at a defective matrix, which has too few eigenvectors, or if
    it needs the eigenvector of a repeated eigenvalue.

    Args:
        x: A square matrix, or a stack of them.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.
    """
    values, vectors = _factored(eig_op, check, as_matrices("eig", x, square=True)[0])
    return EigResult(values, _aligned(vectors))


@deferrable
def eigvals(x: Data, /, *, check: bool = True) -> Tensor:
    """The eigenvalues that `eig` gives. A gradient raises at a defective matrix.

    Args:
        x: A square matrix, or a stack of them.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.
    """
    a, _ = as_matrices("eigvals", x, square=True)
    return eigvals_op(a) if check else _values(eig_op, 0, a)


@deferrable
def qr(x: Data, /, mode: str = "reduced", *, check: bool = True) -> QRResult:
    """`Q` with orthonormal columns and upper triangular `R`, whose diagonal is not negative.

    A gradient raises if the leading columns of `x` are dependent, or if it needs one of several
    columns that complete `Q`, which are arbitrary.

    Args:
        x: A matrix, or a stack of them.
        mode: "reduced", or "complete" for a square `Q`.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.
    """
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f'qr: mode must be "reduced" or "complete", got {mode!r}')
    a, dtype = as_matrices("qr", x)
    q, r = _factored(qr_op, check, a, full=mode == "complete")
    if q.shape[-1] > (n := a.shape[-1]):
        q = concat([q[..., :n], _aligned(q[..., n:])], -1)
    return QRResult(cast(q, dtype), cast(r, dtype))


@deferrable
def svd(x: Data, /, full_matrices: bool = True, *, check: bool = True) -> SVDResult:
    """`U`, `S` and `Vh` with `(U * S) @ Vh == x`, and the singular values in descending order.

    A gradient raises if it needs a vector that is arbitrary: that of a repeated or zero singular
    value, or one of several that complete `U` or `Vh`. A second derivative of any vector needs the
    others too.

    Args:
        x: A matrix, or a stack of them.
        full_matrices: Whether more vectors make `U` and `Vh` square.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.
    """
    a, dtype = as_matrices("svd", x)
    u, s, vh = _factored(svd_op, check, a, full=bool(full_matrices))
    v = adjoint(vh)
    k = s.shape[-1]
    phases = _phases(u)
    v = v * concat([phases[..., :k], _phases(v[..., k:])], -1)
    s = cast(s, dtypes.real_dtype(dtype))
    return SVDResult(cast(u * phases, dtype), s, cast(adjoint(v), dtype))


@deferrable
def svdvals(x: Data, /, *, check: bool = True) -> Tensor:
    """The singular values that `svd` gives. A second derivative at repeated ones may raise.

    Args:
        x: A matrix, or a stack of them.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.
    """
    a, dtype = as_matrices("svdvals", x)
    values = svdvals_op(a) if check else _values(svd_op, 1, a, full=False)
    return cast(values, dtypes.real_dtype(dtype))


def _factored(op: Op, check: bool, a: Tensor, **attrs: bool) -> Tensors:
    return (op if check else UNCHECKED[op]).apply(a, **attrs)


def _values(op: Op, place: int, a: Tensor, **attrs: bool) -> Tensor:
    """One output of an unchecked factorization."""
    return UNCHECKED[op].apply(a, **attrs)[place]


def hermitian_part(name: str, x: Any) -> tuple[Tensor, dtypes.DType]:
    """As `as_matrices`, averaged with the adjoint."""
    a, dtype = as_matrices(name, x, square=True)
    half = a * 0.5
    return half + adjoint(half), dtype


def _aligned(columns: Tensor) -> Tensor:
    return columns * _phases(columns)


def _phases(columns: Tensor) -> Tensor:
    """For each column, the unit factor that makes its product with one fixed vector positive.

    Going by the largest element would flip at ties, which symmetric problems are full of. The
    fixed vector has no pattern for theirs to be orthogonal to.
    """
    fixed = 2 + np.sin(np.arange(1.0, columns.shape[-2] + 1) ** 2)
    products = matmul(current().constant(fixed[None].astype(columns.dtype)), columns)
    if columns.dtype in dtypes.COMPLEX:
        return conj(sign(where(equal(products, 0), 1, products)))
    return cast(where(products < 0, -1, 1), columns.dtype)
