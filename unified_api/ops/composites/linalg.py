"""The definitions of the composite linear algebra ops, in terms of other ops.

A backend that has no kernel for one of these ops runs its definition. Like the kernels, the
definitions work in double precision. Leading axes are a stack of matrices.
"""

from collections.abc import Callable

from unified_api.core import Tensor, dtypes
from unified_api.core.context import define
from unified_api.ops.creation import eye, ones_like, triu
from unified_api.ops.elementwise import conj, exp, log, positive, where
from unified_api.ops.linalg.arguments import to_double
from unified_api.ops.linalg.factorizations import eig_op, eigh_op, svd_op
from unified_api.ops.linalg.solving import cofactors_derivative_op, left_divide, slogdet_op
from unified_api.ops.products import adjoint, diagonal
from unified_api.ops.tensor.conversion import cast


def _in_double(definition: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a definition to run in double precision, and round its result back."""
    return lambda *inputs: cast(definition(*map(to_double, inputs)), inputs[0].dtype)


def _solve_triangular(a: Tensor, b: Tensor, lower: bool) -> Tensor:
    # Elimination finds no pivot to swap in an upper triangle, so it is plain substitution.
    # Reversing the rows and the columns makes a lower triangle an upper one.
    if lower:
        return _solve_triangular(a[..., ::-1, ::-1], b[..., ::-1, :], False)[..., ::-1, :]
    return left_divide(triu(a), b)


def _det(x: Tensor) -> Tensor:
    sign, logarithm = slogdet_op.apply(x)
    return sign * exp(logarithm)


def _cofactors(x: Tensor) -> Tensor:
    """Return the matrix of cofactors of `x`, which is the derivative of its determinant."""
    # A cofactor is a homogeneous polynomial, so by Euler's theorem its derivative along `x` itself
    # is its degree times its value.
    degree = x.shape[-1] - 1
    return cofactors_derivative_op(x, x) / degree if degree else ones_like(x)


def _cofactors_derivative(x: Tensor, direction: Tensor) -> Tensor:
    """Return the derivative of the cofactors of `x` along `direction`, even if `x` is singular."""
    # In the bases of its singular vectors the matrix is diagonal, so each minor that leaves out two
    # rows and the same two columns is the product of the other singular values.
    u, s, vh = svd_op.apply(x, full=True)
    step = adjoint(u) @ direction @ adjoint(vh)
    on_diagonal = eye(s.shape[-1], dtype=dtypes.bool)

    def sums_without_two(terms: Tensor) -> Tensor:
        """Return the matrix whose entry `[i, j]` is the sum of all the terms but `i` and `j`."""
        return terms.sum(-1)[..., None, None] - terms[..., None] - terms[..., None, :]

    # The products are summed as logarithms, and the zeros among their factors are counted apart.
    vanishes = on_diagonal | (sums_without_two(cast(s == 0, dtypes.int64)) > 0)
    minors = where(vanishes, 0, exp(sums_without_two(log(where(s == 0, 1, s)))))
    change = where(on_diagonal, minors @ diagonal(step)[..., None], -minors * step.mT)
    phase, _ = slogdet_op.apply(u @ vh)
    return phase[..., None, None] * (conj(u) @ change @ conj(vh))


def _pinv(x: Tensor, rtol: Tensor) -> Tensor:
    """Return the pseudo-inverse, taking singular values up to `rtol` times the largest as 0."""
    u, s, vh = svd_op.apply(x, full=False)
    return adjoint((u * where(s > rtol * s[..., :1], 1 / s, 0)[..., None, :]) @ vh)


define("solve_triangular", _solve_triangular)
define("det", _in_double(_det))
define("cofactors", _in_double(_cofactors))
define("cofactors_derivative", _in_double(_cofactors_derivative))
define("pinv", _in_double(_pinv))
# `positive` copies the values, so that the backward pass reads both values and vectors from one
# factorization. Otherwise it would pair the forward values with vectors that it computed again.
define("eigvalsh", lambda x: positive(eigh_op.apply(x)[0]))
define("eigvals", lambda x: positive(eig_op.apply(x)[0]))
define("svdvals", lambda x: positive(svd_op.apply(x, full=False)[1]))
