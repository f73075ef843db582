"""Matrix factorizations. Leading axes are a stack of matrices.

The sign of an eigenvector or a singular vector, or its complex phase, is arbitrary in LAPACK. Here
it is made a smooth function of the input, so that backends agree and a gradient accounts for it.

Some vectors are arbitrary beyond their phase, such as the eigenvectors of a repeated eigenvalue. A
gradient that needs such a vector raises, or is NaN with `check=False`, and its `jvp` is NaN.
"""

from typing import NamedTuple

import numpy as np

from unified_api.core import Data, Op, Tensor, Tensors, TensorSpec, current, dtypes, make_spec
from unified_api.core.spec import broadcasts_to
from unified_api.errors import ArgumentError, LinAlgError
from unified_api.ops.elementwise import conj, equal, isnan, sign, where
from unified_api.ops.inference import demand, typed
from unified_api.ops.linalg.arguments import as_hermitian, as_matrices, check_matrices, check_square
from unified_api.ops.manipulation import concat
from unified_api.ops.markers import require
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.products import adjoint, diagonal, matmul
from unified_api.ops.tensor.conversion import cast


class EigResult(NamedTuple):
    """The result of `eig` and `eigh`. The eigenvectors are columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """The result of `qr`."""

    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    """The result of `svd`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _spectrum(x: TensorSpec) -> TensorSpec:
    """Return the spec of the singular values, or real eigenvalues, of the matrices `x`."""
    return make_spec((*check_matrices(x).dims[:-2], min(x.dims[-2:])), dtypes.real_dtype(x.dtype))


def _infer_qr(x: TensorSpec, full: bool) -> tuple[TensorSpec, ...]:
    *batch, m, n = check_matrices(x).dims
    k = m if full else min(m, n)
    return x.with_shape((*batch, m, k)), x.with_shape((*batch, k, n))


def _infer_svd(x: TensorSpec, full: bool) -> tuple[TensorSpec, ...]:
    *batch, m, n = check_matrices(x).dims
    u = x.with_shape((*batch, m, m if full else min(m, n)))
    vh = x.with_shape((*batch, n if full else min(m, n), n))
    return u, _spectrum(x), vh


def _infer_eig(x: TensorSpec) -> tuple[TensorSpec, ...]:
    dtype = dtypes.promote_types(check_square(x).dtype, dtypes.complex64)
    return _spectrum(x).with_dtype(dtype), x.with_dtype(dtype)


def _infer_pinv(x: TensorSpec, rtol: TensorSpec) -> TensorSpec:
    *batch, m, n = check_matrices(x).dims
    typed(rtol, _spectrum(x))
    fits = broadcasts_to(rtol.dims, (*batch, 1))
    demand(fits, f"the tolerance {rtol} must have at most one entry for each matrix of {x}")
    return x.with_shape((*batch, n, m))


def _infer_undefined_derivative(g: TensorSpec, mask: TensorSpec) -> TensorSpec:
    fits = mask.dtype is dtypes.bool and broadcasts_to(mask.dims, g.dims)
    demand(fits, f"the mask {mask} must be boolean, and broadcast to {g}")
    return g


# In all of these ops, a matrix that holds NaN or infinity gives NaN. `cholesky`, `eigh` and
# `eigvalsh` are only ever given Hermitian matrices.
cholesky_op = Op("cholesky", check_square)
eigh_op = Op("eigh", lambda x: (_spectrum(x), check_square(x)), multiple=True)
eigvalsh_op = Op("eigvalsh", lambda x: _spectrum(check_square(x)))
eig_op = Op("eig", _infer_eig, multiple=True)
eigvals_op = Op("eigvals", lambda x: _infer_eig(x)[0])
qr_op = Op("qr", _infer_qr, attrs={"full": bool}, multiple=True)
svd_op = Op("svd", _infer_svd, attrs={"full": bool}, multiple=True)
svdvals_op = Op("svdvals", _spectrum)
pinv_op = Op("pinv", _infer_pinv)


def _unchecked(op: Op) -> Op:
    """Return an op with the values of `op`, whose gradient is NaN where `op`'s would raise."""
    name = f"unchecked_{op.name}"
    return Op(name, op.infer, attrs=op.attrs, multiple=True, definition=op.apply)


UNCHECKED = {op: _unchecked(op) for op in (eigh_op, eig_op, qr_op, svd_op)}

# Passes on a cotangent, and marks by a mask the entries that have no derivative. The cotangent is 0
# there. Forward mode transposes the gradient rule, and this op then makes those tangents NaN.
undefined_derivative_op = Op(
    "undefined_slope", _infer_undefined_derivative, elementwise=True, transparent=True
)


@deferrable
def cholesky(x: Data, /, *, upper: bool = False, check: bool = True) -> Tensor:
    """Return the lower triangular `L` with `L @ conj(L).mT == x`.

    Args:
        x: A positive definite matrix, or a stack of such matrices. Unlike in NumPy, both triangles
            are read: `x` is averaged with its conjugate transpose.
        upper: Whether to return the upper triangular `conj(L).mT` instead.
        check: Whether to raise for a matrix that is not positive definite. Otherwise its factor and
            its gradient are NaN.

    Raises:
        LinAlgError: With `check`, if a matrix is not positive definite, or is not finite.
        ShapeError: If `x` is not square.

    Example:
        >>> ua.linalg.cholesky(np.array([[[4.0]], [[-4.0]]]), check=False).ravel()
        Tensor([ 2., nan], dtype=float64)
    """
    a, dtype = as_hermitian("cholesky", x)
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
    """Return the eigenvalues and eigenvectors of a Hermitian, or real symmetric, matrix.

    The eigenvector of a repeated eigenvalue has no derivative. A second derivative of any
    eigenvector needs the derivatives of all the eigenvectors.

    Args:
        x: A square matrix, or a stack of square matrices. Unlike in NumPy, both triangles are read:
            `x` is averaged with its conjugate transpose, so its gradient is Hermitian too.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.

    Returns:
        A named tuple of the real `eigenvalues` in ascending order, and the orthonormal
        `eigenvectors` as columns. Their signs are the same on every backend.

    Raises:
        ShapeError: If `x` is not square.

    Example:
        >>> ua.linalg.eigh(np.array([[2.0, 1.0], [1.0, 2.0]])).eigenvalues
        Tensor([1., 3.], dtype=float64)
    """
    a, dtype = as_hermitian("eigh", x)
    values, vectors = _factorize(eigh_op, check, a)
    return EigResult(
        cast(values, dtypes.real_dtype(dtype)), cast(_with_fixed_phases(vectors), dtype)
    )


@deferrable
def eigvalsh(x: Data, /, *, check: bool = True) -> Tensor:
    """Return the eigenvalues of a Hermitian matrix in ascending order, as `eigh` does.

    A second derivative at a repeated eigenvalue may not exist.

    Args:
        x: A square matrix, or a stack of square matrices.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.

    Raises:
        ShapeError: If `x` is not square.
    """
    a, dtype = as_hermitian("eigvalsh", x)
    values = eigvalsh_op(a) if check else EigResult(*_factorize(eigh_op, False, a)).eigenvalues
    return cast(values, dtypes.real_dtype(dtype))


@deferrable
def eig(x: Data, /, *, check: bool = True) -> EigResult:
    """Return the eigenvalues and eigenvectors of any square matrix.

    There is no gradient at a defective matrix, which has too few eigenvectors, nor for the
    eigenvector of a repeated eigenvalue.

    Args:
        x: A square matrix, or a stack of square matrices.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.

    Returns:
        A named tuple of the `eigenvalues`, sorted by real and then imaginary part, and the unit
        `eigenvectors` as columns. Unlike in NumPy, both are always complex.

    Raises:
        ShapeError: If `x` is not square.
    """
    a, _ = as_matrices("eig", x, square=True)
    values, vectors = _factorize(eig_op, check, a)
    return EigResult(values, _with_fixed_phases(vectors))


@deferrable
def eigvals(x: Data, /, *, check: bool = True) -> Tensor:
    """Return the complex eigenvalues of any square matrix, sorted as `eig` sorts them.

    There is no gradient at a defective matrix, which has too few eigenvectors.

    Args:
        x: A square matrix, or a stack of square matrices.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.

    Raises:
        ShapeError: If `x` is not square.
    """
    a, _ = as_matrices("eigvals", x, square=True)
    return eigvals_op(a) if check else EigResult(*_factorize(eig_op, False, a)).eigenvalues


@deferrable
def qr(x: Data, /, mode: str = "reduced", *, check: bool = True) -> QRResult:
    """Return the factors `Q` and `R` with `Q @ R == x`.

    There is no gradient if the leading columns of `x` are dependent. If several columns complete a
    square `Q`, they are arbitrary and have no gradient either.

    Args:
        x: A matrix, or a stack of matrices.
        mode: "reduced" for a `Q` with `min(rows, columns)` columns, or "complete" for a square `Q`.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.

    Returns:
        A named tuple of `Q`, whose columns are orthonormal, and the upper triangular `R`. Unlike in
        NumPy, the diagonal of `R` is never negative.

    Raises:
        ArgumentError: If `mode` is neither of these.
    """
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f'qr: mode must be "reduced" or "complete", got {mode!r}')
    a, dtype = as_matrices("qr", x)
    q, r = _factorize(qr_op, check, a, full=mode == "complete")
    n = a.shape[-1]
    if q.shape[-1] > n:  # the diagonal of R fixes the phases of only the first n columns
        q = concat([q[..., :n], _with_fixed_phases(q[..., n:])], -1)
    return QRResult(cast(q, dtype), cast(r, dtype))


@deferrable
def svd(x: Data, /, full_matrices: bool = True, *, check: bool = True) -> SVDResult:
    """Return the singular value decomposition.

    An arbitrary vector has no derivative. A vector is arbitrary if its singular value is repeated
    or 0, or if it is one of several that complete a square `U` or `Vh`. A second derivative of any
    vector needs the derivatives of the other vectors too.

    Args:
        x: A matrix, or a stack of matrices.
        full_matrices: Whether to add vectors that make `U` and `Vh` square. Otherwise each has
            `min(rows, columns)` vectors, and `(U * S) @ Vh == x`.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.

    Returns:
        A named tuple of `U` with the left vectors as columns, the singular values `S` in descending
        order, and `Vh` with the conjugates of the right vectors as rows.
    """
    a, dtype = as_matrices("svd", x)
    u, s, vh = _factorize(svd_op, check, a, full=bool(full_matrices))
    v = adjoint(vh)
    k = s.shape[-1]
    # A right vector must get the phase of its left vector. The unpaired vectors get their own.
    phases = _phases(u)
    v = v * concat([phases[..., :k], _phases(v[..., k:])], -1)
    s = cast(s, dtypes.real_dtype(dtype))
    return SVDResult(cast(u * phases, dtype), s, cast(adjoint(v), dtype))


@deferrable
def svdvals(x: Data, /, *, check: bool = True) -> Tensor:
    """Return the singular values in descending order, as `svd` does.

    A second derivative at a repeated singular value may not exist.

    Args:
        x: A matrix, or a stack of matrices.
        check: Whether a gradient that does not exist raises `GradientError`. Otherwise it is NaN.
    """
    a, dtype = as_matrices("svdvals", x)
    values = svdvals_op(a) if check else SVDResult(*_factorize(svd_op, False, a, full=False)).S
    return cast(values, dtypes.real_dtype(dtype))


def _factorize(op: Op, check: bool, a: Tensor, **attrs: bool) -> Tensors:
    """Apply the factorization `op` or, without `check`, its variant whose gradient never raises."""
    return (op if check else UNCHECKED[op]).apply(a, **attrs)


def _with_fixed_phases(columns: Tensor) -> Tensor:
    """Return the columns with the signs or phases that `_phases` chooses."""
    return columns * _phases(columns)


def _phases(columns: Tensor) -> Tensor:
    """Return for each column the phase that makes its dot product with a fixed vector positive.

    A phase is a factor of magnitude 1. The usual rule makes the largest element positive, but then
    the sign jumps where two elements tie, which is common in symmetric problems. The fixed vector
    has no pattern, so a column is unlikely to be orthogonal to it.
    """
    fixed = 2 + np.sin(np.arange(1.0, columns.shape[-2] + 1) ** 2)
    products = matmul(current().constant(fixed[None].astype(columns.dtype)), columns)
    if columns.dtype in dtypes.COMPLEX:
        return conj(sign(where(equal(products, 0), 1, products)))
    return cast(where(products < 0, -1, 1), columns.dtype)
