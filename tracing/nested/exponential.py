"""The matrix exponential, by scaling and squaring.

The matrix is halved until its norm is at most 1, Taylor's series gives the exponential of that, and
the result is squared once for each halving. The number of squarings depends on the values, so the
definition holds a loop. That is why this op is here, and not in `ops/`, which cannot import loops.
"""

import math

from unified_api.core import Data, Op, Tensor, Tensors, dtypes
from unified_api.ops import reductions
from unified_api.ops.creation import eye, ones_like, zeros_like
from unified_api.ops.elementwise import ceil, log2, maximum, where
from unified_api.ops.linalg.arguments import as_matrices, check_direction, check_square, to_double
from unified_api.ops.manipulation import concat
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.products import diagonal
from unified_api.ops.tensor.conversion import cast
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import while_op

# Up to a norm of 1, the terms past this degree are below float64's rounding, in derivatives too.
_DEGREE = 20
# After more halvings than this, an entry that matters may have underflowed.
_MAX_HALVINGS = 960


@deferrable
def expm(a: Data) -> Tensor:
    """Return the matrix exponential.

    Args:
        a: A square matrix, or a stack of square matrices.

    Returns:
        The exponential of each matrix. It is NaN for a matrix that is not finite, or whose norm is
        over 1e289.

    Raises:
        ShapeError: If `a` is not square.

    Example:
        >>> ua.linalg.expm(np.array([[0.0, 2.0], [0.0, 0.0]]))
        Tensor([[1., 2.],
                [0., 1.]], dtype=float64)
    """
    matrix, dtype = as_matrices("expm", a, square=True)
    return cast(expm_op(matrix), dtype)


def _norms(x: Tensor) -> Tensor:
    """Return each matrix's 1-norm, with both axes kept and with no gradient."""
    return reductions.max(abs(stop_gradient_op(x)).sum(-2, keepdims=True), -1, keepdims=True)


def _series(x: Tensor) -> Tensor:
    """Return `expm(x) - eye` by Taylor's series.

    Horner's rule in `x**4` takes four terms for each matrix product.
    """
    square = x @ x
    powers = [x, square, square @ x, square @ square]

    def terms(after: int) -> Tensor:
        """Return the four terms that follow the degree `after`, divided by `x**after`."""
        first, *rest = (p * (1 / math.factorial(n)) for n, p in enumerate(powers, after + 1))
        return sum(rest, first)

    total = terms(_DEGREE - 4)
    for after in range(_DEGREE - 8, -1, -4):
        total = terms(after) + powers[-1] @ total
    return total


def _square(running: Tensor, x: Tensor, ones: Tensor, steps: Tensor) -> Tensors:
    """Square each matrix `x + diag(ones)` that has `steps` left. This is the body of the loop.

    `running` is the loop's condition. `ones` is a row of ones and zeros. While an entry of the
    diagonal is near 1, the 1 is kept in `ones`, and `x` holds only the difference. Their sum would
    round away a tiny difference, such as the slow rates of a stiff matrix give.
    """
    moved = where(abs(diagonal(x)[..., None, :]) > 0.5, ones, 0)
    x = x + moved * eye(x.shape[-1], dtype=x.dtype)
    ones = ones - moved
    x = where(steps > 0, x @ x + x * (ones + ones.mT), x)
    return reductions.any(steps > 1), x, ones, steps - 1


def _expm(a: Tensor) -> Tensor:
    """Return the exponential of each matrix. This is the definition of the op `expm`."""
    if not a.size:
        return a
    x = to_double(a)
    steps = maximum(ceil(log2(_norms(x))), 0)
    in_range = steps <= _MAX_HALVINGS
    steps = where(in_range, steps, 0)
    ones = ones_like(x[..., :1, :], dtype=dtypes.float64)
    state = reductions.any(steps > 0), _series(x * 0.5**steps), ones, steps
    body = subprogram(_square, [each.spec for each in state])
    _, x, ones, _ = while_op.apply(*state, body=body, carries=4, max_steps=_MAX_HALVINGS)
    return cast(where(in_range, x + ones * eye(x.shape[-1]), math.nan), a.dtype)


def triangular_blocks(on_diagonal: Tensor, corner: Tensor) -> Tensor:
    """Return the block matrix `[[a, e], [0, a]]`, where `a` is `on_diagonal` and `e` is `corner`.

    Applying a matrix function to it puts that function's derivative at `a` along `e` in the corner.
    """
    below = concat([zeros_like(corner), on_diagonal], -1)
    return concat([concat([on_diagonal, corner], -1), below], -2)


def _expm_derivative(a: Tensor, direction: Tensor) -> Tensor:
    """Return the derivative of `expm` at `a` along `direction`."""
    if not a.size:
        return a
    n = a.shape[-1]
    wide = to_double(direction)
    # A large direction is scaled down, so that it does not add to the number of squarings.
    size = _norms(wide)
    size = where(size > 1, size, 1)
    whole = expm_op(triangular_blocks(to_double(a), wide / size))
    return cast(whole[..., :n, n:] * size, a.dtype)


expm_op = Op("expm", check_square, definition=_expm)
# The derivative of `expm` along a direction, in which it is linear.
expm_derivative_op = Op("expm_derivative", check_direction, definition=_expm_derivative)
