"""Special functions of real numbers, with SciPy's names and its values at poles and infinities.

This file declares the ops and their public functions. The series that compute them are in
`composites/`: see `gamma.py`, `normal.py` and `special.py` there.
"""

from typing import Any

from unified_api.core import Data, Op, Tensor, TensorSpec, dtypes
from unified_api.errors import ArgumentError
from unified_api.ops.elementwise_factory import elementwise_op
from unified_api.ops.inference import demand, typed
from unified_api.ops.nn.activations import normal_cdf_op, real_floats
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import cast

# Most of these ops take only float64, so one series serves every dtype. A float32 gradient also
# stays accurate where its rule loses some digits to cancellation.
FLOAT64_ONLY = frozenset({dtypes.float64})
_HIGHEST_DERIVATIVE = 100  # the coefficients grow as factorials, and would soon overflow


def _derivative_op(name: str, lowest_order: int) -> Op:
    """Declare an op for the `n`th derivative of a function, where `n` is an attribute.

    Its gradient is then the same op with `n + 1`.
    """

    def infer(x: TensorSpec, n: int) -> TensorSpec:
        demand(lowest_order <= n <= _HIGHEST_DERIVATIVE, f"it has no derivative of order {n}")
        return typed(x, among=FLOAT64_ONLY)

    return Op(name, infer, attrs={"n": int}, elementwise=True)


gammaln_op = elementwise_op("gammaln", FLOAT64_ONLY)
digamma_op = elementwise_op("digamma", FLOAT64_ONLY)
polygamma_op = _derivative_op("polygamma", lowest_order=1)
betaln_op = elementwise_op("betaln", FLOAT64_ONLY, inputs=2)
erfc_op = elementwise_op("erfc", FLOAT64_ONLY)
erfinv_op = elementwise_op("erfinv", FLOAT64_ONLY)
log_ndtr_op = elementwise_op("log_ndtr", FLOAT64_ONLY)
ndtri_op = elementwise_op("ndtri", FLOAT64_ONLY)
i0e_op = elementwise_op("i0e", FLOAT64_ONLY)
i1e_op = elementwise_op("i1e", FLOAT64_ONLY)
sinc_op = _derivative_op("sinc", lowest_order=0)
logit_op = elementwise_op("logit", dtypes.FLOATING)
xlogy_op = elementwise_op("xlogy", dtypes.FLOATING, inputs=2)

# Derivatives that are ops of their own, because their textbook formulas lose their digits in a
# tail, or are 0 / 0 at some point. "slope" means derivative, and stays since saved graphs use it.
betaln_slope_op = elementwise_op("betaln_slope", FLOAT64_ONLY, inputs=2)  # in the first input
log_ndtr_slope_op = elementwise_op("log_ndtr_slope", FLOAT64_ONLY)
i0e_derivative_op = _derivative_op("i0e_derivative", lowest_order=0)
i1e_derivative_op = _derivative_op("i1e_derivative", lowest_order=0)
xdivy_op = elementwise_op("xdivy", dtypes.FLOATING, inputs=2)  # `x / y`, but 0 where `x` is 0

# The random distributions use these two.
# The inverse of `log_ndtr`, for the lower half of the distribution, where the result is at most 0.
log_ndtr_inverse_op = elementwise_op("log_ndtr_inverse", FLOAT64_ONLY)
# `cos(2 * pi * x)` for `x` from 0 to 1. A kernel for so short a range can be faster than `cos`.
cos_of_turns_op = elementwise_op("cos_of_turns", dtypes.FLOATING)


def gammaln(x: Data, /) -> Tensor:
    """Return the logarithm of the magnitude of the gamma function.

    It is `inf` at the poles, which are 0 and the negative integers.

    Args:
        x: Real numbers. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        DTypeError: If `x` is complex.

    Example:
        >>> ua.special.gammaln(np.array([1.0, 4.0, 0.0]))
        Tensor([0.        , 1.79175947,        inf], dtype=float64)
    """
    return _in_float64(gammaln_op, x)


def digamma(x: Data, /) -> Tensor:
    """Return the digamma function, which is the derivative of `gammaln`.

    It is `-inf` at 0, and NaN at the negative integers.

    Args:
        x: Real numbers. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        DTypeError: If `x` is complex.
    """
    return _in_float64(digamma_op, x)


def polygamma(n: int, x: Data, /) -> Tensor:
    """Return the `n`th derivative of `digamma`.

    Args:
        n: The order, from 0 to 100. Unlike in SciPy, it is one integer for all the elements.
        x: Real numbers. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        ArgumentError: If `n` is out of range.
        ArgumentTypeError: If `n` is not an integer.
        DTypeError: If `x` is complex.
    """
    n = as_int("polygamma", "n", n)
    if not 0 <= n <= _HIGHEST_DERIVATIVE:
        raise ArgumentError(f"polygamma: n must be from 0 to {_HIGHEST_DERIVATIVE}, got {n}")
    return digamma(x) if n == 0 else _in_float64(polygamma_op, x, n=n)


def betaln(a: Data, b: Data, /) -> Tensor:
    """Return the logarithm of the magnitude of the beta function.

    This is `gammaln(a) + gammaln(b) - gammaln(a + b)`, but keeps its digits where those terms are
    large and nearly cancel. An infinite operand gives `-inf` if both are positive, or else NaN.

    Args:
        a: Real numbers.
        b: Real numbers, which broadcast with `a`.

    Returns:
        A tensor with the shape that the operands broadcast to. It has their common dtype, or
        float64 if that would be integer or boolean.

    Raises:
        DTypeError: If an operand is complex.
        ShapeError: If the shapes do not broadcast.
    """
    return _in_float64(betaln_op, a, b)


def erfc(x: Data, /) -> Tensor:
    """Return the complementary error function `1 - erf(x)`, accurately even where it is tiny.

    Args:
        x: Real numbers. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        DTypeError: If `x` is complex.
    """
    return _in_float64(erfc_op, x)


def erfinv(y: Data, /) -> Tensor:
    """Return the inverse of `erf`. It is infinite at -1 and 1, and NaN beyond them.

    Args:
        y: Numbers from -1 to 1. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `y`.

    Raises:
        DTypeError: If `y` is complex.
    """
    return _in_float64(erfinv_op, y)


def ndtr(x: Data, /) -> Tensor:
    """Return the probability that a standard normal variable is at most `x`.

    Args:
        x: Real numbers. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        DTypeError: If `x` is complex.

    Example:
        >>> ua.special.ndtr([0.0, 1.0])
        Tensor([0.5       , 0.84134475], dtype=float64)
    """
    return _in_float64(normal_cdf_op, x)


def log_ndtr(x: Data, /) -> Tensor:
    """Return `log(ndtr(x))`, accurately even where `ndtr` rounds to 0 or 1.

    Args:
        x: Real numbers. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        DTypeError: If `x` is complex.

    Example:
        >>> ua.grad(ua.special.log_ndtr)(-1000.0)
        Tensor(1000.001, dtype=float64)
    """
    return _in_float64(log_ndtr_op, x)


def ndtri(p: Data, /) -> Tensor:
    """Return the quantile of the standard normal distribution, which is the inverse of `ndtr`.

    It is infinite at 0 and 1, and NaN beyond them.

    Args:
        p: Probabilities. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `p`.

    Raises:
        DTypeError: If `p` is complex.
    """
    return _in_float64(ndtri_op, p)


def logit(p: Data, /) -> Tensor:
    """Return the log-odds `log(p / (1 - p))`, which is the inverse of the sigmoid.

    It is infinite at 0 and 1, and NaN beyond them.

    Args:
        p: Probabilities. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `p`.

    Raises:
        DTypeError: If `p` is complex.
    """
    (tensor,) = real_floats("logit", p)
    return cast(logit_op(widened(tensor)), tensor.dtype)


def xlogy(x: Data, y: Data, /) -> Tensor:
    """Return `x * log(y)`, but 0 where `x` is 0 and `y` is not NaN, as entropies need.

    The gradient for `y` is 0 there too. The gradient for `x` is `log(y)` everywhere.

    Args:
        x: The real factors.
        y: The real numbers to take logarithms of, which broadcast with `x`.

    Returns:
        A tensor with the shape that the operands broadcast to. It has their common dtype, or
        float64 if that would be integer or boolean.

    Raises:
        DTypeError: If an operand is complex.
        ShapeError: If the shapes do not broadcast.

    Example:
        >>> ua.special.xlogy(np.array([0.0, 2.0]), np.array([0.0, np.e]))
        Tensor([0., 2.], dtype=float64)
    """
    tensors = real_floats("xlogy", x, y)
    return cast(xlogy_op(*map(widened, tensors)), tensors[0].dtype)


def i0e(x: Data, /) -> Tensor:
    """Return the modified Bessel function of the first kind and order 0, times `exp(-abs(x))`.

    That factor keeps it from overflowing, and gives it a kink at 0, where the gradient is 0.

    Args:
        x: Real numbers. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        DTypeError: If `x` is complex.
    """
    return _in_float64(i0e_op, x)


def i1e(x: Data, /) -> Tensor:
    """Return the modified Bessel function of the first kind and order 1, times `exp(-abs(x))`.

    Args:
        x: Real numbers. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        DTypeError: If `x` is complex.
    """
    return _in_float64(i1e_op, x)


def sinc(x: Data, /) -> Tensor:
    """Return `sin(pi * x) / (pi * x)`, which is 1 at 0 and has all its derivatives there.

    Unlike NumPy's function, it is exactly 0 at the other whole numbers.

    Args:
        x: Real numbers. Integers and booleans are converted to float64.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        DTypeError: If `x` is complex.

    Example:
        >>> ua.grad(ua.grad(ua.sinc))(0.0)
        Tensor(-3.28986813, dtype=float64)
    """
    return _in_float64(sinc_op, x, n=0)


def _in_float64(op: Op, *operands: Any, **attrs: Any) -> Tensor:
    """Run an op in float64, and round its result to the operands' common floating dtype."""
    tensors = real_floats(op.name, *operands)
    result = op(*[cast(x, dtypes.float64) for x in tensors], **attrs)
    return cast(result, tensors[0].dtype)
