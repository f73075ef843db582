"""Gradients of elementwise ops. `g` is the cotangent of the output `y`."""

import functools
import math
from collections.abc import Callable
from typing import Any

from dataclasses import replace
from unified_api.core import OPS, Attrs, Tensor, Tensors, current, dtypes
from unified_api.core.attributes import NO_ATTRS
from unified_api.gradients.cotangents import Cotangents, Masked, keep_mask, selected
from unified_api.gradients.engine.forward import GUARDED, PUSHES, by_transposing
from unified_api.gradients.analysis.infinities import InfinityEvidence
from unified_api.gradients.analysis.liveness import LiveKeys
from unified_api.gradients.rules.kinks import define_magnitude
from unified_api.gradients.table import RULES, Formula, Found, Rule, define
from unified_api.gradients.analysis.traits import (
    ARITHMETIC,
    CHEAP,
    CHOOSES,
    KEEPS_INFINITY,
    SATURATES,
    Traits,
)
from unified_api.ops.tensor.conversion import cast
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import (
    abs, chain_product, conj, copysign, cos, cosh, divide_backward, divide_no_nan, equal, exp,
    floor_divide, fractional_pow_op, greater_equal, hypot, isfinite, isinf, less_equal, log,
    logaddexp, logical_not, may_be_infinite, real, reciprocal, sign, sin, sinh, sqrt,
    square, tanh_backward, where,
)  # fmt: skip

_MULTIPLY = OPS["multiply"]
_POWER = Traits(keeps_infinity=True, always_guarded=True)  # or a quotient


def flat(g: Tensor, *_: Tensor) -> Masked:
    """The rule of an op that is constant between its jumps, so that nothing passes through it."""
    return Masked(zeros_like(g), cast(False, dtypes.bool))


def _share(stays: Callable[[Tensor, Tensor], Tensor], g: Tensor, a: Tensor, b: Tensor) -> Masked:
    return selected(stays(a, b), where(equal(a, b), g * 0.5, g))


def _extremum(stays: Callable[[Tensor, Tensor], Tensor]) -> tuple[Formula, Formula]:
    return (lambda g, y, a, b: _share(stays, g, a, b)), (lambda g, y, a, b: _share(stays, g, b, a))


def _plain(step: Tensor, slope: Tensor, x: Tensor) -> Tensor:
    return step * slope


def _define_unbounded(name: str, traits: Traits, *formulas: Formula) -> None:
    """`define`, for an op whose slope an infinite operand makes infinite.

    Each formula first takes the function with which to multiply by that slope.
    """
    op = OPS[name]

    def rule(times: Formula) -> Rule:
        define(name, *[functools.partial(formula, times) for formula in formulas], traits=traits)
        return RULES[op]

    plain, guarded = rule(_plain), rule(chain_product)
    GUARDED[op] = rule(functools.partial(chain_product, forward=True)).formulas

    def pull_back(gs: Cotangents, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs) -> Found:
        return (plain if ys[0]._key in live.summed else guarded).pull_back(gs, ys, xs, live, attrs)

    RULES[op] = plain._replace(pull_back=pull_back, shortcut=())


def define_growing(name: str, derivative: Formula) -> None:
    """Give an op of one input its `derivative(y, x)`, which is infinite at an infinite input."""
    op = OPS[name]

    def guarded_formula(forward: bool, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        factor = derivative(y, x)
        return chain_product(g, factor, factor, forward)

    define(name, functools.partial(guarded_formula, False))
    guarded = RULES[op]
    define(name, lambda g, y, x: g * derivative(y, x))
    plain = RULES[op]
    GUARDED[op] = [functools.partial(guarded_formula, True)]

    def pull_back(gs: Cotangents, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs) -> Found:
        needs_guard = live.reached and live.evidence(xs[0]) > InfinityEvidence.SUSPECTED
        return (guarded if needs_guard else plain).pull_back(gs, ys, xs, live, attrs)

    RULES[op] = plain._replace(pull_back=pull_back)


def _pull_product(gs: Any, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs) -> Found:
    """Products are everywhere, so only a factor that a constant may make infinite is guarded."""
    (g,), (a, b) = gs, xs
    if type(g) is Masked:
        unmasked: Any = _pull_product([g.value], ys, xs, live, attrs)
        return [(x, keep_mask(g, each)) for x, each in unmasked]
    found: Found = []
    for x, other in (a, b), (b, a):
        if x._key in live:
            if live.reached and live.evidence(other) and ys[0]._key not in live.summed:
                found.append((x, chain_product(g, other, other)))
            else:  # they have one dtype, and this is most of the rule's time
                found.append((x, current().execute(_MULTIPLY, (g, other), NO_ATTRS)[0]))
    return found


def _divisor(times: Formula, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if times is _plain or not may_be_infinite(a):
        return divide_backward(g, a, b, y)
    product: Tensor = times(g / b, y, a)
    return -product


def _pow_base(times: Formula, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Any:
    # 0 ** 0 is flat in the base, though 0 ** -1 is infinite. So is 0.5 ** inf.
    power = where(equal(a, 0) & equal(b, 0), 1, a) ** (b - 1)
    factor = where(isinf(b) & equal(power, 0), 0, b) if may_be_infinite(b) else b
    return times(g, factor * power, a)


def _pow_exponent(times: Formula, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Any:
    return times(g, y * log(where(equal(a, 0) | equal(y, 0), 1, a)), a)


def _integer_pow(times: Formula, g: Tensor, y: Tensor, x: Tensor, exponent: int) -> Any:
    return times(g, x ** (exponent - 1) * exponent, x) if exponent else zeros_like(g)


def _fractional_pow(times: Formula, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Any:
    return times(g, b * fractional_pow_op(a, b - 1), a)


def _cosine(side: Tensor, hypotenuse: Tensor) -> Tensor:
    """Their ratio, with its limit for an infinite side, and 0 at the origin."""
    return where(isinf(side), sign(side), divide_no_nan(side, hypotenuse))


def _abs(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    if x.dtype not in dtypes.COMPLEX:
        return g * sign(x)
    return g * conj(sign(where(isinf(y) & isfinite(x), x * 0.5, x)))  # or `x / y` would be 0


def _hypot(g: Tensor, y: Tensor, side: Tensor, other: Tensor) -> Tensor:
    # A length that has overflowed must not pass for an infinite one, whose ratio to a side is 0.
    return g * _cosine(side, where(isinf(y) & isfinite(other), math.nan, y))


def _turn(side: Tensor, other: Tensor) -> Tensor:
    """`side / (side**2 + other**2)`, without the squares, which may overflow or vanish."""
    hypotenuse = hypot(side, other)
    return divide_no_nan(_cosine(side, hypotenuse), hypotenuse)


def _weight(a: Tensor, b: Tensor) -> Tensor:
    """`exp(a) / (exp(a) + exp(b))`. The shorter `exp(a - y)` is lost in rounding a large `y`."""
    return exp(-logaddexp(where(isinf(a) & equal(a, b), 0, b - a), 0))


def _by_kind(on_reals: Formula, on_complex: Formula) -> Formula:
    return lambda g, y, x: (on_complex if x.dtype in dtypes.COMPLEX else on_reals)(g, y, x)


define("add", lambda g, y, a, b: g, lambda g, y, a, b: g, traits=ARITHMETIC)
define("subtract", lambda g, y, a, b: g, lambda g, y, a, b: -g, traits=ARITHMETIC)
_define_unbounded(
    "multiply",
    ARITHMETIC,
    lambda times, g, y, a, b: times(g, b, b),
    lambda times, g, y, a, b: times(g, a, a),
)
RULES[_MULTIPLY] = RULES[_MULTIPLY]._replace(pull_back=_pull_product)
define(
    "chain_product",
    lambda g, y, step, slope, x, forward: g * where(isinf(slope) & equal(y, 0), 0, slope),
    lambda g, y, step, slope, x, forward: g * step,
)
_define_unbounded(
    "divide", replace(_POWER, inverts=(1,)), lambda times, g, y, a, b: g / b, _divisor
)
define(
    "divide_backward",
    lambda g, y, h, a, b, ratio: divide_backward(g, a, b, ratio),
    lambda g, y, h, a, b, ratio: -(g / b * (h / b)),
    lambda g, y, h, a, b, ratio: g * (y / b * -2),
)
define(
    "divide_no_nan",
    lambda g, y, a, b: divide_no_nan(g, b),
    lambda g, y, a, b: -divide_no_nan(g * y, b),
)
define("floor_divide", flat, flat)
define("remainder", lambda g, y, a, b: g, lambda g, y, a, b: -g * floor_divide(a, b))
_define_unbounded("pow", replace(_POWER, inverts=(0, 1)), _pow_base, _pow_exponent)
_define_unbounded("integer_pow", replace(_POWER, inverts=(0,), cheap=True), _integer_pow)
_define_unbounded("fractional_pow", replace(_POWER, inverts=(0,)), _fractional_pow)
define("maximum", *_extremum(greater_equal), traits=CHOOSES)
define("minimum", *_extremum(less_equal), traits=CHOOSES)
define("negative", lambda g, y, x: -g, traits=ARITHMETIC)
define("positive", lambda g, y, x: g, traits=ARITHMETIC)
define_magnitude("abs", lambda y, x: equal(x, 0), _abs, traits=ARITHMETIC)
define(
    "sign",
    _by_kind(flat, lambda g, y, x: divide_no_nan(g - conj(y) * real(g * y), abs(x))),
    traits=Traits(saturates=True, cheap=True),
)
# The one elementwise slope that is not its own transpose.
PUSHES[OPS["sign"]] = lambda ts, ys, xs: (
    by_transposing(OPS["sign"], ts, ys, xs, {}) if xs[0].dtype in dtypes.COMPLEX else [None]
)
_define_unbounded("square", replace(_POWER, cheap=True), lambda times, g, y, x: times(g, x * 2, x))
define("reciprocal", lambda g, y, x: -(g * y * y), traits=SATURATES)
define_magnitude(
    "hypot", lambda y, a, b: equal(y, 0), _hypot, lambda g, y, a, b: _hypot(g, y, b, a)
)
define_magnitude(
    "norm_term",
    lambda y, x, peak: equal(peak, 0),
    lambda g, y, x, peak: where(equal(peak, 0), 0, g * 2) * x,
    traits=CHEAP,
)

define("ceil", flat)
define("floor", flat)
define("trunc", flat)
define("round", flat)
define_magnitude(
    "copysign", lambda y, a, b: equal(a, 0), lambda g, y, a, b: g * (sign(a) * copysign(1, b))
)
define("nextafter", lambda g, y, a, b: g, flat)

define_growing("exp", lambda y, x: y)
define_growing("expm1", lambda y, x: exp(x))
define("log", lambda g, y, x: g / x, traits=KEEPS_INFINITY)
define("log1p", lambda g, y, x: g / (x + 1), traits=KEEPS_INFINITY)
define("log2", lambda g, y, x: g * math.log2(math.e) / x, traits=KEEPS_INFINITY)
define("log10", lambda g, y, x: g * math.log10(math.e) / x, traits=KEEPS_INFINITY)
define("logaddexp", lambda g, y, a, b: g * _weight(a, b), lambda g, y, a, b: g * _weight(b, a))
define("sqrt", lambda g, y, x: g / (y * 2), traits=KEEPS_INFINITY)

define("sin", lambda g, y, x: g * cos(x), traits=SATURATES)
define("cos", lambda g, y, x: -(g * sin(x)), traits=SATURATES)
define(
    "tan",
    _by_kind(lambda g, y, x: g * (1 + y * y), lambda g, y, x: tanh_backward(g, x * 1j, y * 1j)),
    traits=SATURATES,
)
define_growing("sinh", lambda y, x: cosh(x))
define_growing("cosh", lambda y, x: sinh(x))
define("tanh", lambda g, y, x: tanh_backward(g, x, y), traits=SATURATES)
define(
    "tanh_backward",
    lambda g, y, a, x, tanh: tanh_backward(g, x, tanh),
    lambda g, y, a, x, tanh: g * (y * tanh * -2),
)

# No `x * x` here: it overflows far out, and cancels against 1 near the ends. For complex input, a
# slope in terms of `y` is on the same side of a branch cut as `y` is.
define(
    "asin",
    _by_kind(lambda g, y, x: g / sqrt((1 - x) * (1 + x)), lambda g, y, x: g / cos(y)),
    traits=SATURATES,
)
define(
    "acos",
    _by_kind(lambda g, y, x: -g / sqrt((1 - x) * (1 + x)), lambda g, y, x: -g / sin(y)),
    traits=SATURATES,
)
define("asinh", _by_kind(lambda g, y, x: g / hypot(x, 1), lambda g, y, x: g / cosh(y)))
define(
    "acosh", _by_kind(lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)), lambda g, y, x: g / sinh(y))
)
define(
    "atan",
    _by_kind(
        lambda g, y, x: g * square(reciprocal(hypot(x, 1))),
        lambda g, y, x: g * (reciprocal(x + 1j) * reciprocal(x - 1j)),
    ),
    traits=SATURATES,
)
define("atanh", lambda g, y, x: g * (reciprocal(1 - x) * reciprocal(1 + x)), traits=SATURATES)
define(
    "atan2",
    lambda g, y, a, b: g * _turn(b, a),
    lambda g, y, a, b: -g * _turn(a, b),
    traits=SATURATES,
)

define("real", lambda g, y, x: g, traits=CHEAP)
define("imag", lambda g, y, x: cast(g, x.dtype) * -1j, traits=CHEAP)
define("conj", lambda g, y, x: conj(g), traits=CHEAP)

define(
    "where",
    None,
    lambda g, y, chosen, a, b: selected(chosen, g),
    lambda g, y, chosen, a, b: Masked(where(chosen, 0, g), logical_not(chosen)),
    traits=ARITHMETIC,
)
