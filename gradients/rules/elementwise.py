"""Gradients of elementwise ops. `g` is the cotangent of the output `y`."""

from collections.abc import Callable

from unified_api import dtypes
from unified_api.gradients.backward import Rule, define
from unified_api.gradients.cotangents import Masked
from unified_api.ops.casting import cast
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import (
    abs,
    conj,
    cos,
    divide_no_nan,
    equal,
    floor_divide,
    greater,
    less,
    log,
    logical_not,
    real,
    sign,
    sin,
    where,
)
from unified_api.tensor import Tensor


def flat(g: Tensor, *_: Tensor) -> Tensor:
    """The rule of an op that is constant between its jumps."""
    return zeros_like(g)


def _share(wins: Callable[[Tensor, Tensor], Tensor], g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(wins(a, b), g, where(equal(a, b), g * 0.5, 0))


def _extremum(wins: Callable[[Tensor, Tensor], Tensor]) -> tuple[Rule, Rule]:
    return (lambda g, y, a, b: _share(wins, g, a, b)), (lambda g, y, a, b: _share(wins, g, b, a))


def _pow_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    # 0 ** 0 is flat in the base, though 0 ** -1 is infinite.
    return g * (b * where(equal(a, 0) & equal(b, 0), 1, a) ** (b - 1))


def _pow_exponent(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * (y * log(where(equal(a, 0), 1, a)))


def _sign(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    if x.dtype not in dtypes.COMPLEX:
        return zeros_like(g)
    return divide_no_nan(g - conj(y) * real(g * y), abs(x))


define("add", lambda g, y, a, b: g, lambda g, y, a, b: g)
define("subtract", lambda g, y, a, b: g, lambda g, y, a, b: -g)
define("multiply", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
define("divide", lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b * y))
define(
    "divide_no_nan",
    lambda g, y, a, b: divide_no_nan(g, b),
    lambda g, y, a, b: -(divide_no_nan(g, b) * y),
)
define("floor_divide", flat, flat)
define("remainder", lambda g, y, a, b: g, lambda g, y, a, b: -g * floor_divide(a, b))
define("pow", _pow_base, _pow_exponent)
define("maximum", *_extremum(greater))
define("minimum", *_extremum(less))
define("negative", lambda g, y, x: -g)
define("positive", lambda g, y, x: g)
define("abs", lambda g, y, x: g * conj(sign(x)))
define("sign", _sign)
define("square", lambda g, y, x: g * (x * 2))

define("exp", lambda g, y, x: g * y)
define("log", lambda g, y, x: g / x)
define("log1p", lambda g, y, x: g / (x + 1))
define("sqrt", lambda g, y, x: g / (y * 2))
define("sin", lambda g, y, x: g * cos(x))
define("cos", lambda g, y, x: -(g * sin(x)))
define("tanh", lambda g, y, x: g * (1 - y * y))

define("real", lambda g, y, x: g)
define("imag", lambda g, y, x: cast(g, x.dtype) * -1j)
define("conj", lambda g, y, x: conj(g))

define(
    "where",
    None,
    lambda g, y, chosen, a, b: Masked(where(chosen, g, 0), chosen),
    lambda g, y, chosen, a, b: Masked(where(chosen, 0, g), logical_not(chosen)),
)
