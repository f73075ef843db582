"""Elementwise functions: arithmetic, rounding, exponentials, trigonometry, comparisons and logic.

Most are declared by `unary` or `binary`, with a name, the dtypes that the op accepts, and the start
of a docstring, which `elementwise_factory.py` completes. Where a backend's library has a function
of the op's name, that function is the kernel. The last section has ops that users never call, and
that exist to make gradients accurate.
"""

import numpy as np

from unified_api.core import Data, Op, Tensor, TensorSpec, dtypes, with_own_memory
from unified_api.core.dtypes import (
    ALL, BITS, BOOLEAN, COMPLEX, FLOATING, INEXACT, INTEGRAL, NUMERIC, ORDERED, REAL, real_dtype,
)  # fmt: skip
from unified_api.core.spec import broadcast_shape
from unified_api.errors import ArgumentError, DTypeError
from unified_api.ops.elementwise_factory import binary, bool_dtype, elementwise_op, unary
from unified_api.ops.inference import typed
from unified_api.ops.markers import require
from unified_api.ops.tensor.conversion import cast, promote, to_tensor

# Arithmetic

add = binary(
    "add",
    NUMERIC,
    """Return the sum of each pair of elements, `x1 + x2`.

    Example:
        >>> ua.add(np.array([1, 2], np.float32), 0.5)  # a Python number takes the tensor's dtype
        Tensor([1.5, 2.5], dtype=float32)
    """,
    linear=True,
)
subtract = binary(
    "subtract", NUMERIC, "Return the difference of each pair of elements, `x1 - x2`.", linear=True
)
multiply = binary(
    "multiply", NUMERIC, "Return the product of each pair of elements, `x1 * x2`.", bilinear=True
)
divide = binary(
    "divide",
    INEXACT,
    """Return the quotient of each pair of elements, `x1 / x2`.

    Division by 0 gives an infinity or NaN, without a warning.
    """,
)
divide_no_nan = binary(
    "divide_no_nan",
    INEXACT,
    """Return `x1 / x2`, but 0 wherever `x2` is 0. Both gradients are 0 there too.

    Example:
        >>> ua.divide_no_nan([1.0, 1.0], [4.0, 0.0])
        Tensor([0.25, 0.  ], dtype=float64)
    """,
)
floor_divide = binary(
    "floor_divide",
    REAL,
    """Return the quotient of each pair of elements, rounded down: `x1 // x2`.

    An integer divided by 0 gives 0. Unlike in NumPy, an infinite operand gives the plain quotient
    `x1 / x2`. The gradient is 0 everywhere.
    """,
)
remainder = binary(
    "remainder",
    REAL,
    """Return the remainder of `floor_divide`, `x1 % x2`, which has the sign of `x2`.

    Where `x2` is 0, integers give 0 and floats give NaN.

    Example:
        >>> ua.remainder([7, -7], 3)
        Tensor([1, 2], dtype=int64)
    """,
)
maximum = binary(
    "maximum",
    ORDERED,
    """Return the larger of each pair of elements, or NaN if either is NaN.

    At a tie, each operand gets half of the gradient.

    Example:
        >>> ua.grad(lambda x: ua.sum(ua.maximum(x, 1.0)))(np.array([0.0, 1.0, 2.0]))
        Tensor([0. , 0.5, 1. ], dtype=float64)
    """,
)
minimum = binary(
    "minimum",
    ORDERED,
    """Return the smaller of each pair of elements, or NaN if either is NaN.

    At a tie, each operand gets half of the gradient.
    """,
)
negative = unary("negative", NUMERIC, "Return each element negated, `-x`.", linear=True)
positive = unary("positive", NUMERIC, "Return each element unchanged, `+x`.", linear=True)
abs = unary(
    "abs",
    NUMERIC,
    """Return the absolute value of each element, or the magnitude of a complex one.

    The gradient at 0 is 0. The second derivative of `abs(x) ** 2` is NaN there, so write `x * x`.

    Example:
        >>> ua.abs([3 + 4j, -2])
        Tensor([5., 2.], dtype=float64)
    """,
    real_dtype,
)
sign = unary(
    "sign",
    NUMERIC,
    """Return -1, 0 or 1 by the sign of each element. NaN stays NaN.

    A complex element gives `x / abs(x)`, or 0 at 0. For real input the gradient is 0 everywhere.
    """,
)
square = unary("square", NUMERIC, "Return the square of each element, `x * x`.")
reciprocal = unary("reciprocal", INEXACT, "Return the reciprocal of each element, `1 / x`.")
sqrt = unary(
    "sqrt",
    INEXACT,
    """Return the square root of each element. A negative real number gives NaN.

    The gradient at 0 is infinite.
    """,
)
hypot = binary(
    "hypot",
    FLOATING,
    """Return the length `sqrt(x1**2 + x2**2)`, even where the squares would overflow.

    The gradient at (0, 0) is 0.
    """,
)

pow_op = elementwise_op("pow", NUMERIC, inputs=2)
# The next two ops are for an exponent that the user gave as a Python number. Their gradients are
# cheaper than the gradient of `pow_op`, which must allow for any exponent, as in `0 ** 0`.
integer_pow_op = Op(
    "integer_pow",
    lambda x, exponent: typed(x, among=INEXACT if exponent < 0 else NUMERIC),
    attrs={"exponent": int},
    elementwise=True,
)
fractional_pow_op = elementwise_op("fractional_pow", INEXACT, inputs=2)

# `integer_pow_op` multiplies repeatedly, and at higher powers its rounding errors would add up.
_MAX_MULTIPLIED_POWER = 16


def pow(x1: Data, x2: Data, /) -> Tensor:
    """Raise each element of `x1` to the power in `x2`, `x1 ** x2`.

    A negative real base with a fractional exponent gives NaN. Both gradients of `0.0 ** 0.0` are 0.

    Args:
        x1: The bases.
        x2: The exponents, which broadcast with `x1`. Both are promoted to a common dtype.

    Returns:
        A tensor with the shape that the operands broadcast to, and their common dtype.

    Raises:
        ArgumentError: If both are integers and an exponent is negative. A graph checks traced
            exponents when it runs.
        ShapeError: If the shapes do not broadcast.
        DTypeError: If both operands are boolean.

    Example:
        >>> ua.pow(np.array([1.0, 2.0]), -2)
        Tensor([1.  , 0.25], dtype=float64)
    """
    number = x2 if type(x2) is int or type(x2) is float else None
    if number is None or type(x1) is not Tensor or not x1.spec.inexact:
        x1, exponent = promote("pow", x1, x2)
        if x1.dtype in dtypes.SIGNED and (number is None or number < 0):
            message = "pow: integers cannot have negative powers; convert one side with astype"
            require(exponent >= 0, ArgumentError, message)
            return pow_op(x1, exponent)
        if number is None:
            return pow_op(x1, exponent)
    if number == 2:
        return square(x1)
    if number % 1 != 0:
        return fractional_pow_op(x1, cast(x2, x1.dtype))
    if -_MAX_MULTIPLIED_POWER <= number <= _MAX_MULTIPLIED_POWER:
        return integer_pow_op(x1, exponent=int(number))
    return pow_op(*promote("pow", x1, x2))


# Rounding, and the parts of a float

ceil = unary("ceil", REAL, "Round each element up to a whole number. The gradient is 0.")
floor = unary("floor", REAL, "Round each element down to a whole number. The gradient is 0.")
trunc = unary("trunc", REAL, "Round each element toward 0, to a whole number. The gradient is 0.")
round = unary(
    "round",
    NUMERIC,
    """Round each element to the nearest whole number, and a half to the even one.

    The two parts of a complex number are rounded separately. The gradient is 0. To keep some
    decimal places, use the method `x.round(decimals)`.

    Example:
        >>> ua.round([0.5, 1.5, 2.6])
        Tensor([0., 2., 3.], dtype=float64)
    """,
)
copysign = binary(
    "copysign",
    FLOATING,
    """Return the magnitude of `x1` with the sign of `x2`. Here -0.0 counts as negative.

    The gradient for `x2` is 0, and so is the gradient for `x1` at 0.
    """,
)
nextafter = binary(
    "nextafter",
    FLOATING,
    """Return the float that is next to `x1`, in the direction of `x2`.

    The gradient is 1 for `x1`, and 0 for `x2`.
    """,
)

# Exponentials and logarithms

exp = unary(
    "exp",
    INEXACT,
    """Return `e` to the power of each element.

    Example:
        >>> ua.exp([0, 1])
        Tensor([1.        , 2.71828183], dtype=float64)
    """,
)
expm1 = unary("expm1", INEXACT, "Return `exp(x) - 1`, without losing digits where `x` is near 0.")
log = unary(
    "log",
    INEXACT,
    """Return the natural logarithm of each element.

    It is `-inf` at 0, and NaN for a negative real number, without a warning.

    Example:
        >>> ua.log([1.0, 0.0, -1.0])
        Tensor([  0., -inf,  nan], dtype=float64)
    """,
)
log1p = unary("log1p", INEXACT, "Return `log(1 + x)`, without losing digits where `x` is near 0.")
log2 = unary("log2", INEXACT, "Return the logarithm to base 2 of each element.")
log10 = unary("log10", INEXACT, "Return the logarithm to base 10 of each element.")
logaddexp = binary(
    "logaddexp",
    FLOATING,
    """Return `log(exp(x1) + exp(x2))`, even where the exponentials would overflow.

    Example:
        >>> ua.logaddexp(1000.0, 1000.0)
        Tensor(1000.69314718, dtype=float64)
    """,
)
erf = unary("erf", FLOATING, "Return the error function of each element, which is from -1 to 1.")

# Trigonometric and hyperbolic functions

sin = unary("sin", INEXACT, "Return the sine of each element, which is an angle in radians.")
cos = unary("cos", INEXACT, "Return the cosine of each element, which is an angle in radians.")
tan = unary("tan", INEXACT, "Return the tangent of each element, which is an angle in radians.")
asin = unary(
    "asin", INEXACT, "Return the inverse sine, in radians. A real number beyond ±1 gives NaN."
)
acos = unary(
    "acos", INEXACT, "Return the inverse cosine, in radians. A real number beyond ±1 gives NaN."
)
atan = unary("atan", INEXACT, "Return the inverse tangent of each element, in radians.")
atan2 = binary(
    "atan2",
    FLOATING,
    """Return the angle, from -pi to pi, of the point whose y is `x1` and whose x is `x2`.

    The gradient at the origin is 0.

    Example:
        >>> ua.atan2([1.0, 1.0], [1.0, -1.0]) / ua.pi
        Tensor([0.25, 0.75], dtype=float64)
    """,
)
sinh = unary("sinh", INEXACT, "Return the hyperbolic sine of each element.")
cosh = unary("cosh", INEXACT, "Return the hyperbolic cosine of each element.")
tanh = unary("tanh", INEXACT, "Return the hyperbolic tangent of each element.")
asinh = unary("asinh", INEXACT, "Return the inverse hyperbolic sine of each element.")
acosh = unary(
    "acosh", INEXACT, "Return the inverse hyperbolic cosine. A real number below 1 gives NaN."
)
atanh = unary(
    "atanh", INEXACT, "Return the inverse hyperbolic tangent. A real number beyond ±1 gives NaN."
)

# Comparisons

equal = binary("equal", ALL, "Return where `x1 == x2`. NaN equals nothing.", bool_dtype)
not_equal = binary("not_equal", ALL, "Return where `x1 != x2`. NaN differs from NaN.", bool_dtype)
less = binary("less", ORDERED, "Return where `x1 < x2`. A NaN gives false.", bool_dtype)
less_equal = binary(
    "less_equal", ORDERED, "Return where `x1 <= x2`. A NaN gives false.", bool_dtype
)
greater = binary("greater", ORDERED, "Return where `x1 > x2`. A NaN gives false.", bool_dtype)
greater_equal = binary(
    "greater_equal", ORDERED, "Return where `x1 >= x2`. A NaN gives false.", bool_dtype
)
isnan = unary("isnan", ALL, "Return whether each element is NaN, or has a NaN part.", bool_dtype)
isinf = unary(
    "isinf", ALL, "Return whether each element is infinite, or has an infinite part.", bool_dtype
)
isfinite = unary(
    "isfinite",
    ALL,
    """Return whether each element is neither infinite nor NaN.

    Example:
        >>> ua.isfinite([1.0, ua.inf, ua.nan])
        Tensor([ True, False, False], dtype=bool)
    """,
    bool_dtype,
)
signbit = unary(
    "signbit", FLOATING, "Return whether each sign bit is set, as it is for -0.0 too.", bool_dtype
)

# Logic and bits

_BOOLEANS_ONLY = (
    "\n\nUnlike NumPy's function, this takes only booleans. For numbers, pass `x != 0`."
)

logical_and = binary("logical_and", BOOLEAN, "Return where both are true." + _BOOLEANS_ONLY)
logical_or = binary("logical_or", BOOLEAN, "Return where at least one is true." + _BOOLEANS_ONLY)
logical_xor = binary("logical_xor", BOOLEAN, "Return where exactly one is true." + _BOOLEANS_ONLY)
logical_not = unary("logical_not", BOOLEAN, "Return where `x` is false." + _BOOLEANS_ONLY)
bitwise_and = binary("bitwise_and", BITS, "Return the bits that are set in both, `x1 & x2`.")
bitwise_or = binary("bitwise_or", BITS, "Return the bits that are set in either, `x1 | x2`.")
bitwise_xor = binary("bitwise_xor", BITS, "Return the bits that are set in just one, `x1 ^ x2`.")
bitwise_invert = unary("bitwise_invert", BITS, "Return each element with its bits flipped, `~x`.")
bitwise_left_shift = binary(
    "bitwise_left_shift",
    INTEGRAL,
    "Shift the bits of `x1` left by `x2` places, `x1 << x2`. Bits that are shifted out are lost.",
)
bitwise_right_shift = binary(
    "bitwise_right_shift",
    INTEGRAL,
    "Shift the bits of `x1` right by `x2` places, `x1 >> x2`. A negative number stays negative.",
)

# Complex numbers

real = unary("real", NUMERIC, "Return the real part of each element.", real_dtype, linear=True)
imag = unary(
    "imag",
    NUMERIC,
    "Return the imaginary part of each element, which is 0 for a real dtype.",
    real_dtype,
    linear=True,
)
_conj_op = elementwise_op("conj", COMPLEX, linear=True)


def conj(x: Data, /) -> Tensor:
    """Return the complex conjugate of each element.

    Args:
        x: A tensor of any dtype. If it is not complex, its values are returned unchanged.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    tensor = x if type(x) is Tensor else to_tensor(x)
    return _conj_op(tensor) if tensor.spec.dtype in COMPLEX else with_own_memory(tensor)


# Choosing between values


def clip(x: Data, /, min: Data | None = None, max: Data | None = None) -> Tensor:
    """Bring each element within the bounds, as `minimum(maximum(x, min), max)` does.

    An element outside the bounds passes its gradient to the bound. An element that is on a bound
    shares the gradient evenly with it.

    Args:
        x: The tensor to clip.
        min: The lower bound, which broadcasts with `x`, or `None` for no bound.
        max: The upper bound, likewise. It wins where it is below `min`.

    Returns:
        A tensor with the shape that the three broadcast to. Unlike in NumPy, it keeps the dtype of
        `x`, unless a bound is of a higher kind, as a float is for integers.

    Raises:
        DTypeError: If `x` or a bound is complex.
        ShapeError: If the shapes do not broadcast.

    Example:
        >>> ua.clip(np.array([-2, 0, 5]), -1, 1)
        Tensor([-1,  0,  1], dtype=int64)
    """
    tensor = to_tensor(x)
    if tensor.dtype in INTEGRAL:  # a bound that no element can reach need not fit the dtype
        limits = np.iinfo(tensor.dtype)
        if type(min) is int and min < limits.min:
            min = None
        if type(max) is int and max > limits.max:
            max = None
    result, *bounds = promote("clip", tensor, *[bound for bound in (min, max) if bound is not None])
    if result.dtype not in ORDERED:
        raise DTypeError(f"clip: {result.dtype} has no order; clip the real and imaginary parts")
    if min is not None:
        result = maximum(result, bounds[0])
    if max is not None:
        result = minimum(result, bounds[-1])
    same_kind = any({result.dtype, tensor.dtype} <= kind for kind in (INTEGRAL, FLOATING))
    return with_own_memory(cast(result, tensor.dtype) if same_kind else result)


def _infer_where(condition: TensorSpec, a: TensorSpec, b: TensorSpec) -> TensorSpec:
    typed(condition, among=BOOLEAN)
    return typed(a, b).with_shape(broadcast_shape(condition.shape, a.shape, b.shape))


where_op = Op("where", _infer_where, elementwise=True, linear=True)


def where(condition: Data, x1: Data, x2: Data, /) -> Tensor:
    """Choose from `x1` where the condition holds, and from `x2` elsewhere.

    Both branches are computed everywhere. But a branch that is made of elementwise ops adds nothing
    to the gradient where it is not chosen, even if its derivative there is infinite or NaN. For
    NumPy's `where` of one argument, use `nonzero`.

    Args:
        condition: Booleans, or numbers that count as true unless they are 0.
        x1: The values for where the condition is true.
        x2: The values for where it is false.

    Returns:
        A tensor with the shape that the three broadcast to, and the common dtype of `x1` and `x2`.

    Raises:
        ShapeError: If the shapes do not broadcast.

    Example:
        >>> ua.where([True, False], [1, 2], 0)
        Tensor([1, 0], dtype=int64)
        >>> ua.grad(lambda p: ua.where(p > 0, p * ua.log(p), 0))(0.0)
        Tensor(0., dtype=float64)
    """
    return where_op(cast(to_tensor(condition), dtypes.bool), *promote("where", x1, x2))


# Ops that make gradients accurate. Below, `g` is a cotangent: the gradient of an op's output.

# Takes `g`, `x` and `y = tanh(x)`, and gives `g / cosh(x) ** 2`. The usual `g * (1 - y * y)` would
# lose its digits where `y` is near 1.
tanh_backward = elementwise_op("tanh_backward", INEXACT, inputs=3)
# Takes `g`, `a`, `b` and `y = a / b`, and gives the cotangent of `b`, which is `-g / b * y`. As one
# op it has its own gradient rule, which avoids `1 / b**2`, since that can underflow.
divide_backward = elementwise_op("divide_backward", INEXACT, inputs=4)
# Takes `x` and the largest magnitude in a vector, and gives `square(x)`, a term of its 2-norm.
# Where that magnitude is 0 the norm has no second derivative, as this op's gradient rule records.
norm_term_op = elementwise_op("norm_term", FLOATING, inputs=2)


def _infer_chain_product(
    incoming: TensorSpec, derivative: TensorSpec, x: TensorSpec, forward: bool
) -> TensorSpec:
    shape = broadcast_shape(incoming.shape, derivative.shape, x.shape)
    return typed(incoming, derivative, x, among=FLOATING).with_shape(shape)


chain_product_op = Op(
    "chain_product", _infer_chain_product, attrs={"forward": bool}, elementwise=True
)


def chain_product(incoming: Tensor, derivative: Tensor, x: Tensor, forward: bool = False) -> Tensor:
    """Return the chain rule's product `incoming * derivative`, allowing for an infinite operand.

    `incoming` is a cotangent, and `x` is the operand that the derivative was computed from. Where
    an infinite `x` makes the derivative infinite, a cotangent of 0 gives 0, and not NaN. With
    `forward`, `incoming` is a tangent, and any finite tangent gives 0 there, since a finite change
    leaves an infinity as it is.
    """
    if incoming.spec.dtype is x.spec.dtype and may_be_infinite(x):
        return chain_product_op(incoming, derivative, x, forward=forward)
    return multiply(incoming, derivative)


def may_be_infinite(x: Tensor) -> bool:
    """Return whether `x` has a real floating dtype, and is not known to be finite."""
    if x._finite or x.spec.dtype not in FLOATING:
        return False
    known = getattr(x._data, "known", None)  # the values of a constant under a trace
    return known is None or bool(np.isinf(known).any())
