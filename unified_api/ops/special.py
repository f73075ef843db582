"""Special functions of real numbers, with SciPy's names and its values at poles and infinities."""

from typing import Any

from unified_api.core import Data, Op, Tensor, TensorSpec, dtypes
from unified_api.errors import ArgumentError
from unified_api.ops.elementwise_factory import elementwise_op
from unified_api.ops.inference import demand, typed
from unified_api.ops.nn.activations import normal_cdf_op, real_floats
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import cast

# Most of these ops take float64 alone. One series then serves every dtype, and the digits that a
# rule loses to cancellation are ones that float32 never had.
FLOAT64_ONLY = frozenset({dtypes.float64})
_HIGHEST_DERIVATIVE = 100  # the coefficients grow as factorials, and would soon overflow


def _derivatives(name: str, lowest: int) -> Op:
    """An op for the `n`th derivative of a function. Its own derivative is the next one."""

    def infer(x: TensorSpec, n: int) -> TensorSpec:
        demand(lowest <= n <= _HIGHEST_DERIVATIVE, f"it has no derivative of order {n}")
        return typed(x, among=FLOAT64_ONLY)

    return Op(name, infer, attrs={"n": int}, elementwise=True)


gammaln_op = elementwise_op("gammaln", FLOAT64_ONLY)
digamma_op = elementwise_op("digamma", FLOAT64_ONLY)
polygamma_op = _derivatives("polygamma", 1)
betaln_op = elementwise_op("betaln", FLOAT64_ONLY, inputs=2)
erfc_op = elementwise_op("erfc", FLOAT64_ONLY)
erfinv_op = elementwise_op("erfinv", FLOAT64_ONLY)
log_ndtr_op = elementwise_op("log_ndtr", FLOAT64_ONLY)
ndtri_op = elementwise_op("ndtri", FLOAT64_ONLY)
i0e_op = elementwise_op("i0e", FLOAT64_ONLY)
i1e_op = elementwise_op("i1e", FLOAT64_ONLY)
sinc_op = _derivatives("sinc", 0)
logit_op = elementwise_op("logit", dtypes.FLOATING)
xlogy_op = elementwise_op("xlogy", dtypes.FLOATING, inputs=2)

# Slopes whose textbook formulas cancel in a tail, or are 0 / 0 at a point.
betaln_slope_op = elementwise_op("betaln_slope", FLOAT64_ONLY, inputs=2)  # in the first input
log_ndtr_slope_op = elementwise_op("log_ndtr_slope", FLOAT64_ONLY)
i0e_derivative_op = _derivatives("i0e_derivative", 0)
i1e_derivative_op = _derivatives("i1e_derivative", 0)
xdivy_op = elementwise_op("xdivy", dtypes.FLOATING, inputs=2)  # `x / y`, and 0 where `x` is 0

# The inverse of `log_ndtr`, for results that are not positive.
log_ndtr_inverse_op = elementwise_op("log_ndtr_inverse", FLOAT64_ONLY)
# `cos(2 * pi * x)` for `x` from 0 to 1. A kernel for so short a range can be a quick one.
cos_of_turns_op = elementwise_op("cos_of_turns", dtypes.FLOATING)


def gammaln(x: Data, /) -> Tensor:
    """The logarithm of the magnitude of the gamma function.

    >>> ua.special.gammaln(np.array([1.0, 4.0, 0.0]))
    Tensor([0.        , 1.79175947,        inf], dtype=float64)
    """
    return _in_float64(gammaln_op, x)


def digamma(x: Data, /) -> Tensor:
    """The derivative of `gammaln`."""
    return _in_float64(digamma_op, x)


def polygamma(n: int, x: Data, /) -> Tensor:
    """The `n`th derivative of `digamma`, for one integer `n` from 0 to 100."""
    if not 0 <= (n := as_int("polygamma", "n", n)) <= _HIGHEST_DERIVATIVE:
        raise ArgumentError(f"polygamma: n must be from 0 to {_HIGHEST_DERIVATIVE}, got {n}")
    return _in_float64(polygamma_op, x, n=n) if n else digamma(x)


def betaln(a: Data, b: Data, /) -> Tensor:
    """`gammaln(a) + gammaln(b) - gammaln(a + b)`, accurate where large terms would cancel."""
    return _in_float64(betaln_op, a, b)


def erfc(x: Data, /) -> Tensor:
    """`1 - erf(x)`, accurate where that is tiny."""
    return _in_float64(erfc_op, x)


def erfinv(y: Data, /) -> Tensor:
    """The inverse of `erf`. It is infinite at -1 and 1, and NaN beyond."""
    return _in_float64(erfinv_op, y)


def ndtr(x: Data, /) -> Tensor:
    """The standard normal distribution function."""
    return _in_float64(normal_cdf_op, x)


def log_ndtr(x: Data, /) -> Tensor:
    """`log(ndtr(x))`, accurate where `ndtr` rounds to 0 or 1.

    >>> ua.grad(ua.special.log_ndtr)(-1000.0)
    Tensor(1000.001, dtype=float64)
    """
    return _in_float64(log_ndtr_op, x)


def ndtri(p: Data, /) -> Tensor:
    """The inverse of `ndtr`. It is infinite at 0 and 1, and NaN beyond."""
    return _in_float64(ndtri_op, p)


def logit(p: Data, /) -> Tensor:
    """`log(p / (1 - p))`, the inverse of the sigmoid."""
    (tensor,) = real_floats("logit", p)
    return cast(logit_op(widened(tensor)), tensor.dtype)


def xlogy(x: Data, y: Data, /) -> Tensor:
    """`x * log(y)`, but 0 where `x` is 0, unless `y` is NaN. Its slope in `y` is then 0 too.

    >>> ua.special.xlogy(np.array([0.0, 2.0]), np.array([0.0, np.e]))
    Tensor([0., 2.], dtype=float64)
    """
    tensors = real_floats("xlogy", x, y)
    return cast(xlogy_op(*map(widened, tensors)), tensors[0].dtype)


def i0e(x: Data, /) -> Tensor:
    """The modified Bessel function of order 0, times `exp(-abs(x))`. Its slope at 0 is 0."""
    return _in_float64(i0e_op, x)


def i1e(x: Data, /) -> Tensor:
    """The modified Bessel function of order 1, times `exp(-abs(x))`."""
    return _in_float64(i1e_op, x)


def sinc(x: Data, /) -> Tensor:
    """`sin(pi * x) / (pi * x)`, which is 1 at 0 and smooth there.

    >>> ua.grad(ua.grad(ua.sinc))(0.0)
    Tensor(-3.28986813, dtype=float64)
    """
    return _in_float64(sinc_op, x, n=0)


def _in_float64(op: Op, *operands: Any, **attrs: Any) -> Tensor:
    tensors = real_floats(op.name, *operands)
    return cast(op(*[cast(x, dtypes.float64) for x in tensors], **attrs), tensors[0].dtype)
