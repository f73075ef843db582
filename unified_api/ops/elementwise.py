"""Elementwise ops. A backend's kernel for each is its own function of the same name."""

from collections.abc import Callable
from typing import Any, TypeVar

from unified_api import dtypes
from unified_api.context import current
from unified_api.convert import to_tensor
from unified_api.dtypes import (
    ALL,
    BITS,
    BOOLEAN,
    COMPLEX,
    INEXACT,
    INTEGRAL,
    NUMERIC,
    ORDERED,
    REAL,
    DType,
    real_dtype,
)
from unified_api.errors import DTypeError
from unified_api.op import Attrs, Op
from unified_api.ops.casting import cast, promote
from unified_api.spec import TensorSpec, broadcast_shape, make_spec
from unified_api.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])
Result = Callable[[DType], DType]

_NO_ATTRS: Attrs = {}


def elementwise_op(name: str, accepts: frozenset[DType], result: Result | None = None) -> Op:
    """An op over broadcast inputs of one dtype. `result` maps that dtype to the output's."""

    def infer(*specs: TensorSpec) -> TensorSpec:
        first = specs[0]
        if first.dtype not in accepts:
            raise DTypeError(f"it is not defined for {first.dtype}; convert the input with astype")
        if first is not specs[-1] or len(specs) > 2:
            first = make_spec(broadcast_shape(*[spec.shape for spec in specs]), first.dtype)
        return first if result is None else make_spec(first.shape, result(first.dtype))

    return Op(name, infer, elementwise=True)


def unary(
    name: str, accepts: frozenset[DType], doc: str, result: Result | None = None
) -> Callable[[Any], Tensor]:
    """Declare an op of one input. If it takes only inexact dtypes, integers become float64."""
    op, inexact = elementwise_op(name, accepts, result), accepts <= INEXACT

    def function(x: Any, /) -> Tensor:
        if type(x) is not Tensor or (inexact and not x.spec.inexact):
            (x,) = promote(name, x, inexact=inexact)
        return current().execute(op, (x,), _NO_ATTRS)[0]

    return _named(function, name, doc)


def binary(
    name: str, accepts: frozenset[DType], doc: str, result: Result | None = None
) -> Callable[[Any, Any], Tensor]:
    """Declare an op of two inputs, which are promoted and broadcast together."""
    op, inexact = elementwise_op(name, accepts, result), accepts <= INEXACT

    def function(x1: Any, x2: Any, /) -> Tensor:
        # The common cases are spelled out, since `promote` costs as much as a small op.
        context, kind1, kind2 = current(), type(x1), type(x2)
        if kind1 is Tensor and x1.spec.inexact:
            if kind2 is float or kind2 is int:
                x2 = context.scalar(x2, x1.spec.dtype)
            elif kind2 is not Tensor or x2.spec.dtype is not x1.spec.dtype:
                x1, x2 = promote(name, x1, x2)
        elif kind2 is Tensor and x2.spec.inexact and (kind1 is float or kind1 is int):
            x1 = context.scalar(x1, x2.spec.dtype)
        else:
            x1, x2 = promote(name, x1, x2, inexact=inexact)
        return context.execute(op, (x1, x2), _NO_ATTRS)[0]

    return _named(function, name, doc)


def _named(function: F, name: str, doc: str) -> F:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def to_bool(_: DType) -> DType:
    return dtypes.bool


add = binary("add", NUMERIC, "`x1 + x2`.")
subtract = binary("subtract", NUMERIC, "`x1 - x2`.")
multiply = binary("multiply", NUMERIC, "`x1 * x2`.")
divide = binary("divide", INEXACT, "`x1 / x2`.")
divide_no_nan = binary("divide_no_nan", INEXACT, "`x1 / x2`, or 0 where `x2` is 0.")
floor_divide = binary("floor_divide", REAL, "`x1 // x2`.")
remainder = binary("remainder", REAL, "`x1 % x2`, which has the sign of `x2`.")
pow = binary("pow", NUMERIC, "`x1 ** x2`.")
maximum = binary("maximum", ORDERED, "The larger of each pair. A tie shares the gradient evenly.")
minimum = binary("minimum", ORDERED, "The smaller of each pair. A tie shares the gradient evenly.")
negative = unary("negative", NUMERIC, "`-x`.")
positive = unary("positive", NUMERIC, "`+x`.")
abs = unary("abs", NUMERIC, "The magnitude. Its slope at 0 is 0.", real_dtype)
sign = unary("sign", NUMERIC, "`x / abs(x)`, and 0 at 0.")
square = unary("square", NUMERIC, "`x * x`.")

exp = unary("exp", INEXACT, "`e ** x`.")
log = unary("log", INEXACT, "The natural logarithm.")
log1p = unary("log1p", INEXACT, "`log(1 + x)`, accurate near 0.")
sqrt = unary("sqrt", INEXACT, "The square root.")
sin = unary("sin", INEXACT, "The sine.")
cos = unary("cos", INEXACT, "The cosine.")
tanh = unary("tanh", INEXACT, "The hyperbolic tangent.")

equal = binary("equal", ALL, "`x1 == x2`.", to_bool)
not_equal = binary("not_equal", ALL, "`x1 != x2`.", to_bool)
less = binary("less", ORDERED, "`x1 < x2`.", to_bool)
less_equal = binary("less_equal", ORDERED, "`x1 <= x2`.", to_bool)
greater = binary("greater", ORDERED, "`x1 > x2`.", to_bool)
greater_equal = binary("greater_equal", ORDERED, "`x1 >= x2`.", to_bool)
isnan = unary("isnan", ALL, "Whether each element is NaN.", to_bool)
isfinite = unary("isfinite", ALL, "Whether each element is neither infinite nor NaN.", to_bool)

logical_and = binary("logical_and", BOOLEAN, "Whether both are true.")
logical_or = binary("logical_or", BOOLEAN, "Whether either is true.")
logical_not = unary("logical_not", BOOLEAN, "Whether each element is false.")
bitwise_and = binary("bitwise_and", BITS, "`x1 & x2`.")
bitwise_or = binary("bitwise_or", BITS, "`x1 | x2`.")
bitwise_xor = binary("bitwise_xor", BITS, "`x1 ^ x2`.")
bitwise_invert = unary("bitwise_invert", BITS, "`~x`.")
bitwise_left_shift = binary("bitwise_left_shift", INTEGRAL, "`x1 << x2`.")
bitwise_right_shift = binary("bitwise_right_shift", INTEGRAL, "`x1 >> x2`.")

real = unary("real", NUMERIC, "The real part.", real_dtype)
imag = unary("imag", NUMERIC, "The imaginary part.", real_dtype)
_conj = elementwise_op("conj", COMPLEX)


def conj(x: Any, /) -> Tensor:
    """The complex conjugate."""
    tensor = to_tensor(x)
    return _conj(tensor) if tensor.spec.dtype in COMPLEX else tensor


def _infer_where(condition: TensorSpec, a: TensorSpec, b: TensorSpec) -> TensorSpec:
    return make_spec(broadcast_shape(condition.shape, a.shape, b.shape), a.dtype)


where_op = Op("where", _infer_where, elementwise=True)


def where(condition: Any, x1: Any, x2: Any, /) -> Tensor:
    """`x1` where the condition holds, and `x2` elsewhere.

    An elementwise branch adds nothing to the gradient where it is not selected, even if its slope
    there is infinite or NaN.

    >>> ua.grad(lambda p: ua.where(p > 0, p * ua.log(p), 0))(0.0)
    Tensor(0., dtype=float64)
    """
    return where_op(cast(to_tensor(condition), dtypes.bool), *promote("where", x1, x2))
