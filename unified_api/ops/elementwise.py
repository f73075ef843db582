"""Elementwise ops. A backend's kernel for each is its library's function of that name, if any."""

import numpy as np

from unified_api.core import (
    Data,
    DType,
    Op,
    Tensor,
    TensorSpec,
    dtypes,
    with_own_memory,
)
from unified_api.core.dtypes import (
    ALL, BITS, BOOLEAN, COMPLEX, FLOATING, INEXACT, INTEGRAL, NUMERIC, ORDERED, REAL, real_dtype,
)  # fmt: skip
from unified_api.core.spec import broadcast_shape
from unified_api.errors import ArgumentError, DTypeError
from unified_api.ops.elementwise_factory import binary, elementwise_op, unary
from unified_api.ops.inference import typed
from unified_api.ops.tensor.conversion import cast, promote, to_tensor
from unified_api.ops.markers import require

_MULTIPLIED_POWERS = 16  # beyond this, the rounding of repeated products adds up


def _to_bool(_: DType) -> DType:
    return dtypes.bool


add = binary("add", NUMERIC, "`x1 + x2`.", linear=True)
subtract = binary("subtract", NUMERIC, "`x1 - x2`.", linear=True)
multiply = binary("multiply", NUMERIC, "`x1 * x2`.", bilinear=True)
divide = binary("divide", INEXACT, "`x1 / x2`.")
divide_no_nan = binary("divide_no_nan", INEXACT, "`x1 / x2`, or 0 where `x2` is 0.")
floor_divide = binary("floor_divide", REAL, "`x1 // x2`. An integer divided by 0 gives 0.")
remainder = binary("remainder", REAL, "`x1 % x2`, with the sign of `x2`. An integer % 0 gives 0.")
maximum = binary("maximum", ORDERED, "The larger of each pair. A tie shares the gradient evenly.")
minimum = binary("minimum", ORDERED, "The smaller of each pair. A tie shares the gradient evenly.")
negative = unary("negative", NUMERIC, "`-x`.", linear=True)
positive = unary("positive", NUMERIC, "`+x`.", linear=True)
abs = unary("abs", NUMERIC, "The magnitude. Its slope at 0 is 0.", real_dtype)
sign = unary("sign", NUMERIC, "`x / abs(x)`, and 0 at 0.")
square = unary("square", NUMERIC, "`x * x`.")
reciprocal = unary("reciprocal", INEXACT, "`1 / x`.")
hypot = binary("hypot", FLOATING, "`sqrt(x1**2 + x2**2)`, without overflow. It is flat at (0, 0).")

ceil = unary("ceil", REAL, "The nearest whole number that is not smaller.")
floor = unary("floor", REAL, "The nearest whole number that is not larger.")
trunc = unary("trunc", REAL, "The nearest whole number that is not further from 0.")
round = unary("round", NUMERIC, "The nearest whole number. A half goes to the even one.")
copysign = binary("copysign", FLOATING, "The magnitude of `x1` with the sign of `x2`.")
nextafter = binary("nextafter", FLOATING, "The float next to `x1`, in the direction of `x2`.")

exp = unary("exp", INEXACT, "`e ** x`.")
expm1 = unary("expm1", INEXACT, "`exp(x) - 1`, accurate near 0.")
log = unary("log", INEXACT, "The natural logarithm.")
log1p = unary("log1p", INEXACT, "`log(1 + x)`, accurate near 0.")
log2 = unary("log2", INEXACT, "The logarithm to base 2.")
log10 = unary("log10", INEXACT, "The logarithm to base 10.")
logaddexp = binary("logaddexp", FLOATING, "`log(exp(x1) + exp(x2))`, without overflow.")
sqrt = unary("sqrt", INEXACT, "The square root.")
erf = unary("erf", FLOATING, "The error function.")

sin = unary("sin", INEXACT, "The sine.")
cos = unary("cos", INEXACT, "The cosine.")
tan = unary("tan", INEXACT, "The tangent.")
asin = unary("asin", INEXACT, "The inverse sine.")
acos = unary("acos", INEXACT, "The inverse cosine.")
atan = unary("atan", INEXACT, "The inverse tangent.")
atan2 = binary("atan2", FLOATING, "The angle of the point `(x2, x1)`. It is flat at the origin.")
sinh = unary("sinh", INEXACT, "The hyperbolic sine.")
cosh = unary("cosh", INEXACT, "The hyperbolic cosine.")
tanh = unary("tanh", INEXACT, "The hyperbolic tangent.")
asinh = unary("asinh", INEXACT, "The inverse hyperbolic sine.")
acosh = unary("acosh", INEXACT, "The inverse hyperbolic cosine.")
atanh = unary("atanh", INEXACT, "The inverse hyperbolic tangent.")

# `g / cosh(x) ** 2`, given `g`, `x` and `y = tanh(x)`. `1 - y * y` alone would cancel in the tails.
tanh_backward = elementwise_op("tanh_backward", INEXACT, inputs=3)
# Of `g`, `a`, `b` and `y = a / b`: the cotangent of `b`. Its own rule needs no tiny `1 / b**2`.
divide_backward = elementwise_op("divide_backward", INEXACT, inputs=4)
# `square(x)`, on its way to a 2-norm. It has a kink where the norm's peak, given too, is 0.
norm_term_op = elementwise_op("norm_term", FLOATING, inputs=2)
# Of a cotangent, a slope, and the operand `x` that the slope comes from: the product of the first
# two. Where an infinite `x` makes the slope infinite, a cotangent of 0 gives 0, and not NaN. With
# `forward` the first is a tangent, and any finite one gives 0 there, as an infinity does not move.
chain_product_op = Op(
    "chain_product",
    lambda step, slope, x, forward: _infer_chain_product(step, slope, x),
    attrs={"forward": bool},
    elementwise=True,
)


def _infer_chain_product(*specs: TensorSpec) -> TensorSpec:
    shape = broadcast_shape(*[spec.shape for spec in specs])
    return typed(*specs, among=FLOATING).with_shape(shape)


def may_be_infinite(x: Tensor) -> bool:
    """Whether `x` is real, and is not a constant that is known to be finite."""
    if x._finite or x.spec.dtype not in FLOATING:
        return False
    known = getattr(x._data, "known", None)  # the values of a constant under a trace
    return known is None or bool(np.isinf(known).any())


def chain_product(step: Tensor, slope: Tensor, x: Tensor, forward: bool = False) -> Tensor:
    """`step * slope`, by the op above if that could differ."""
    if step.spec.dtype is x.spec.dtype and may_be_infinite(x):
        return chain_product_op(step, slope, x, forward=forward)
    return multiply(step, slope)


equal = binary("equal", ALL, "`x1 == x2`.", _to_bool)
not_equal = binary("not_equal", ALL, "`x1 != x2`.", _to_bool)
less = binary("less", ORDERED, "`x1 < x2`.", _to_bool)
less_equal = binary("less_equal", ORDERED, "`x1 <= x2`.", _to_bool)
greater = binary("greater", ORDERED, "`x1 > x2`.", _to_bool)
greater_equal = binary("greater_equal", ORDERED, "`x1 >= x2`.", _to_bool)
isnan = unary("isnan", ALL, "Whether each element is NaN.", _to_bool)
isinf = unary("isinf", ALL, "Whether each element is infinite.", _to_bool)
signbit = unary("signbit", FLOATING, "Whether the sign bit is set, as it is for -0.0.", _to_bool)
isfinite = unary("isfinite", ALL, "Whether each element is neither infinite nor NaN.", _to_bool)

logical_and = binary("logical_and", BOOLEAN, "Whether both are true.")
logical_or = binary("logical_or", BOOLEAN, "Whether either is true.")
logical_xor = binary("logical_xor", BOOLEAN, "Whether exactly one is true.")
logical_not = unary("logical_not", BOOLEAN, "Whether each element is false.")
bitwise_and = binary("bitwise_and", BITS, "`x1 & x2`.")
bitwise_or = binary("bitwise_or", BITS, "`x1 | x2`.")
bitwise_xor = binary("bitwise_xor", BITS, "`x1 ^ x2`.")
bitwise_invert = unary("bitwise_invert", BITS, "`~x`.")
bitwise_left_shift = binary(
    "bitwise_left_shift", INTEGRAL, "`x1 << x2`. Bits shifted out are lost."
)
bitwise_right_shift = binary("bitwise_right_shift", INTEGRAL, "`x1 >> x2`.")

real = unary("real", NUMERIC, "The real part.", real_dtype, linear=True)
imag = unary("imag", NUMERIC, "The imaginary part.", real_dtype, linear=True)
_conj = elementwise_op("conj", COMPLEX, linear=True)


def conj(x: Data, /) -> Tensor:
    """The complex conjugate."""
    tensor = x if type(x) is Tensor else to_tensor(x)
    return _conj(tensor) if tensor.spec.dtype in COMPLEX else with_own_memory(tensor)


pow_op = elementwise_op("pow", NUMERIC, inputs=2)

# Powers whose exponent is a Python number. Both spare the guards that the gradient of `pow` needs.
integer_pow_op = Op(
    "integer_pow",
    lambda x, exponent: typed(x, among=INEXACT if exponent < 0 else NUMERIC),
    attrs={"exponent": int},
    elementwise=True,
)
fractional_pow_op = elementwise_op("fractional_pow", INEXACT, inputs=2)


def pow(x1: Data, x2: Data, /) -> Tensor:
    """`x1 ** x2`. An integer to a negative integer power raises, as the result is no integer.

    >>> ua.pow(np.array([1.0, 2.0]), -2)
    Tensor([1.  , 0.25], dtype=float64)
    """
    number = x2 if type(x2) is int or type(x2) is float else None
    if number is None or type(x1) is not Tensor or not x1.spec.inexact:
        x1, exponent = promote("pow", x1, x2)
        if x1.dtype in dtypes.SIGNED and not (number is not None and number >= 0):
            message = "pow: integers cannot have negative powers; convert one side with astype"
            require(exponent >= 0, ArgumentError, message)
            number = None
        if number is None:
            return pow_op(x1, exponent)
    if number == 2:
        return square(x1)
    if number % 1:
        return fractional_pow_op(x1, cast(x2, x1.dtype))
    if -_MULTIPLIED_POWERS <= number <= _MULTIPLIED_POWERS:
        return integer_pow_op(x1, exponent=int(number))
    return pow_op(*promote("pow", x1, x2))


def clip(x: Data, /, min: Data | None = None, max: Data | None = None) -> Tensor:
    """`x` held between the bounds. On a bound it shares the gradient evenly, as in `maximum`.

    The result has the dtype of `x`, unless float bounds make floats of integers.

    >>> ua.clip(np.array([-2, 0, 5]), -1, 1)
    Tensor([-1,  0,  1], dtype=int64)
    """
    tensor = to_tensor(x)
    if tensor.dtype in INTEGRAL:  # a bound that no element can reach need not fit the dtype
        limits = np.iinfo(tensor.dtype)
        min = None if type(min) is int and min < limits.min else min
        max = None if type(max) is int and max > limits.max else max
    steps = [(f, bound) for f, bound in ((maximum, min), (minimum, max)) if bound is not None]
    result, *bounds = promote("clip", tensor, *[bound for _, bound in steps])
    if result.dtype not in ORDERED:
        raise DTypeError(f"clip: {result.dtype} has no order; clip the real and imaginary parts")
    for (limit, _), bound in zip(steps, bounds):
        result = limit(result, bound)
    same_kind = any({result.dtype, tensor.dtype} <= kind for kind in (INTEGRAL, FLOATING))
    return with_own_memory(cast(result, tensor.dtype) if same_kind else result)


def _infer_where(condition: TensorSpec, a: TensorSpec, b: TensorSpec) -> TensorSpec:
    typed(condition, among=BOOLEAN)
    return typed(a, b).with_shape(broadcast_shape(condition.shape, a.shape, b.shape))


where_op = Op("where", _infer_where, elementwise=True, linear=True)


def where(condition: Data, x1: Data, x2: Data, /) -> Tensor:
    """`x1` where the condition holds, and `x2` elsewhere.

    An elementwise branch adds nothing to the gradient where it is not selected, even if its slope
    there is infinite or NaN.

    >>> ua.grad(lambda p: ua.where(p > 0, p * ua.log(p), 0))(0.0)
    Tensor(0., dtype=float64)
    """
    return where_op(cast(to_tensor(condition), dtypes.bool), *promote("where", x1, x2))
