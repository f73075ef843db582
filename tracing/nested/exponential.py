"""The matrix exponential, by scaling and squaring.

The matrix is halved until its norm is at most 1, Taylor's series gives the exponential of that, and
the result is squared once for each halving. The number of squarings depends on the values, so the
definition holds a loop. That is why this op is here, and not in `ops/`, which cannot import loops.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import TypeVar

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
# From this many rows on, the derivative's arithmetic matters more than its number of ops.
_MIN_DUAL_ROWS = 24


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


@dataclass(frozen=True)
class _DualMatrix:
    """Matrices with their derivatives along one direction, which arithmetic carries along."""

    value: Tensor
    derivative: Tensor

    def __add__(self, other: _DualMatrix) -> _DualMatrix:
        return _DualMatrix(self.value + other.value, self.derivative + other.derivative)

    def __mul__(self, constant: Tensor | float) -> _DualMatrix:
        return _DualMatrix(self.value * constant, self.derivative * constant)

    def __matmul__(self, other: _DualMatrix) -> _DualMatrix:
        derivative = self.value @ other.derivative + self.derivative @ other.value
        return _DualMatrix(self.value @ other.value, derivative)


_Matrix = TypeVar("_Matrix", Tensor, _DualMatrix)


def _series(x: _Matrix) -> _Matrix:
    """Return `expm(x) - eye` by Taylor's series.

    Horner's rule in `x**4` takes four terms for each matrix product.
    """
    square = x @ x
    powers = [x, square, square @ x, square @ square]

    def terms(after: int) -> _Matrix:
        """Return the four terms that follow the degree `after`, divided by `x**after`."""
        scaled = [p * (1 / math.factorial(n)) for n, p in enumerate(powers, after + 1)]
        return functools.reduce(operator.add, scaled)

    total = terms(_DEGREE - 4)
    for after in range(_DEGREE - 8, -1, -4):
        total = terms(after) + powers[-1] @ total
    return total


def _square(
    running: Tensor, ones: Tensor, steps: Tensor, x: Tensor, *derivatives: Tensor
) -> Tensors:
    """Square each matrix `x + diag(ones)` that has `steps` left. This is the body of the loop.

    `running` is the loop's condition. `ones` is a row of ones and zeros. While an entry of the
    diagonal is near 1, the 1 is kept in `ones`, and `x` holds only the difference. Their sum would
    round away a tiny difference, such as the slow rates of a stiff matrix give. The loop may
    also carry a derivative of `x`.
    """
    moved = where(abs(diagonal(x)[..., None, :]) > 0.5, ones, 0)
    x = x + moved * eye(x.shape[-1], dtype=x.dtype)
    ones = ones - moved
    sums = ones + ones.mT
    squares = [x @ x + x * sums, *[x @ d + d @ x + d * sums for d in derivatives]]
    matrices = [where(steps > 0, new, old) for new, old in zip(squares, (x, *derivatives))]
    return reductions.any(steps > 1), ones, steps - 1, *matrices


def _scale_and_square(x: Tensor, direction: Tensor | None = None) -> Tensor:
    """Return the exponential of matrices of doubles, or else its derivative along `direction`."""
    steps = maximum(ceil(log2(_norms(x))), 0)
    in_range = steps <= _MAX_HALVINGS
    steps = where(in_range, steps, 0)
    if direction is None:
        matrices = [_series(x * 0.5**steps)]
    else:
        dual = _series(_DualMatrix(x, direction) * 0.5**steps)
        matrices = [dual.value, dual.derivative]
    ones = ones_like(x[..., :1, :], dtype=dtypes.float64)
    state = reductions.any(steps > 0), ones, steps, *matrices
    body = subprogram(_square, [each.spec for each in state])
    final = while_op.apply(*state, body=body, carries=len(state), max_steps=_MAX_HALVINGS)
    _, ones, *_, result = final
    if direction is None:
        result = result + ones * eye(x.shape[-1])
    return where(in_range, result, math.nan)


def _expm(a: Tensor) -> Tensor:
    """Return the exponential of each matrix. This is the definition of the op `expm`."""
    return cast(_scale_and_square(to_double(a)), a.dtype) if a.size else a


def triangular_blocks(on_diagonal: Tensor, corner: Tensor) -> Tensor:
    """Return the block matrix `[[a, e], [0, a]]`, where `a` is `on_diagonal` and `e` is `corner`.

    Applying a matrix function to it puts that function's derivative at `a` along `e` in the corner.
    """
    below = concat([zeros_like(corner), on_diagonal], -1)
    return concat([concat([on_diagonal, corner], -1), below], -2)


def expm_derivative(a: Tensor, direction: Tensor, ops_are_free: bool = False) -> Tensor:
    """Return the derivative of `expm` at `a` along `direction`. This is the op's definition.

    The exponential of a block matrix needs the fewest ops. Carrying the derivative along needs only
    3/8 of the multiplications, which always wins if `ops_are_free`, as they are in native code.
    """
    if not a.size:
        return a
    n = a.shape[-1]
    wide = to_double(direction)
    # A large direction is scaled down, so that it neither overflows nor adds to the squarings.
    size = _norms(wide)
    size = where(size > 1, size, 1)
    if ops_are_free or n >= _MIN_DUAL_ROWS:
        derivative = _scale_and_square(to_double(a), wide / size)
    else:
        derivative = expm_op(triangular_blocks(to_double(a), wide / size))[..., :n, n:]
    return cast(derivative * size, a.dtype)


expm_op = Op("expm", check_square, definition=_expm)
# The derivative of `expm` along a direction, in which it is linear.
expm_derivative_op = Op("expm_derivative", check_direction, definition=expm_derivative)
