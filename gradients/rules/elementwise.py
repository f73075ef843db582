"""The VJPs of elementwise ops. `g` is the cotangent of the output `y`.

The table of formulas is in the second half of the file. Where a formula differs from the
textbook's, it does so to stay finite or accurate, and the reason is given beside it.

An infinite operand can make the derivative of a product, a quotient, a power or an op such as `exp`
infinite. So each of these has a plain rule and a slower, *guarded* rule, and the backward pass
picks one of the two. A guarded rule multiplies with `chain_product(g, derivative, x)`, which is
`g * derivative`, but gives 0 where `g` is 0 and both `derivative` and `x` are infinite.

An op with a kink, such as `abs`, is registered with `define_with_kink`. Its first function says
where the kink is, so that a second derivative there is not silently wrong.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unified_api.core import OPS, Attrs, Tensor, Tensors, current, dtypes
from unified_api.core.attributes import NO_ATTRS
from unified_api.gradients.analysis.infinities import InfinityEvidence
from unified_api.gradients.analysis.liveness import LiveKeys
from unified_api.gradients.analysis.traits import (
    ARITHMETIC,
    CHEAP,
    CHOOSES,
    KEEPS_INFINITY,
    SATURATES,
    Traits,
)
from unified_api.gradients.cotangents import Cotangents, Masked, keep_mask, selected
from unified_api.gradients.engine.forward import (
    GUARDED_JVP_FORMULAS,
    JVP_RULES,
    jvp_by_transposition,
)
from unified_api.gradients.rules.kinks import define_with_kink
from unified_api.gradients.table import RULES, Formula, InputCotangents, Rule, define
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import (
    abs, chain_product, conj, copysign, cos, cosh, divide_backward, divide_no_nan, equal, exp,
    floor_divide, fractional_pow_op, greater_equal, hypot, isfinite, isinf, less_equal, log,
    logaddexp, logical_not, may_be_infinite, real, reciprocal, sign, sin, sinh, sqrt,
    square, tanh_backward, where,
)  # fmt: skip
from unified_api.ops.tensor.conversion import cast

_MULTIPLY = OPS["multiply"]
_POWER_OR_QUOTIENT = Traits(keeps_infinity=True, always_guarded=True)


def _piecewise_constant(g: Tensor, *_: Tensor) -> Masked:
    """The formula for an op such as `floor`: zeros, masked so that no infinity makes them NaN."""
    return Masked(zeros_like(g), cast(False, dtypes.bool))


def _extremum_formulas(wins: Callable[[Tensor, Tensor], Tensor]) -> tuple[Formula, Formula]:
    """Return the formulas of `maximum` or `minimum`, in which tied inputs share the cotangent.

    `wins(x, other)` says where the result is `x`, ties included.
    """

    def share(g: Tensor, x: Tensor, other: Tensor) -> Masked:
        return selected(wins(x, other), where(equal(x, other), g * 0.5, g))

    return (lambda g, y, a, b: share(g, a, b)), (lambda g, y, a, b: share(g, b, a))


def _unguarded_product(g: Tensor, derivative: Tensor, x: Tensor) -> Tensor:
    """Return `g * derivative`. This takes the place of `chain_product` in a plain rule."""
    return g * derivative


def _define_guarded(name: str, traits: Traits, *formulas: Formula) -> None:
    """Register a rule that is guarded unless the op's result is only added up.

    Each formula takes a further first argument, `times(g, derivative, x)`, with which it multiplies
    by a derivative that an infinite operand `x` would make infinite.
    """
    op = OPS[name]

    def rule_with(times: Formula) -> Rule:
        define(name, *[functools.partial(formula, times) for formula in formulas], traits=traits)
        return RULES[op]

    plain = rule_with(_unguarded_product)
    guarded = rule_with(chain_product)
    GUARDED_JVP_FORMULAS[op] = rule_with(functools.partial(chain_product, forward=True)).formulas

    def pull_back(
        gs: Cotangents, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs
    ) -> InputCotangents:
        rule = plain if ys[0]._key in live.only_summed else guarded
        return rule.pull_back(gs, ys, xs, live, attrs)

    RULES[op] = plain._replace(pull_back=pull_back, shortcut=())


def define_growing(name: str, derivative: Formula) -> None:
    """Register the rule of a unary op whose `derivative(y, x)` is infinite at an infinite input.

    The rule is guarded only where a constant that is known to be infinite reaches the op.
    """
    op = OPS[name]

    def guarded_formula(forward: bool, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        factor = derivative(y, x)
        return chain_product(g, factor, factor, forward)

    define(name, functools.partial(guarded_formula, False))
    guarded = RULES[op]
    define(name, lambda g, y, x: g * derivative(y, x))
    plain = RULES[op]
    GUARDED_JVP_FORMULAS[op] = [functools.partial(guarded_formula, True)]

    def pull_back(
        gs: Cotangents, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs
    ) -> InputCotangents:
        needs_guard = live.infinities and live.evidence(xs[0]) > InfinityEvidence.SUSPECTED
        return (guarded if needs_guard else plain).pull_back(gs, ys, xs, live, attrs)

    RULES[op] = plain._replace(pull_back=pull_back)


def _multiply_vjp(
    gs: Any, ys: Tensors, xs: Tensors, live: LiveKeys, attrs: Attrs
) -> InputCotangents:
    """The rule of `multiply`, which is written out because products are everywhere.

    It guards only a factor that an infinite constant may reach.
    """
    (g,), (a, b) = gs, xs
    if type(g) is Masked:
        unmasked: Any = _multiply_vjp([g.value], ys, xs, live, attrs)
        return [(x, keep_mask(g, result)) for x, result in unmasked]
    pairs: InputCotangents = []
    for x, other in (a, b), (b, a):
        if x._key in live:
            if live.infinities and live.evidence(other) and ys[0]._key not in live.only_summed:
                pairs.append((x, chain_product(g, other, other)))
            else:  # the dtypes match, so skip promotion, which would be most of the rule's time
                pairs.append((x, current().execute(_MULTIPLY, (g, other), NO_ATTRS)[0]))
    return pairs


def _divisor(times: Formula, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return the cotangent of `b` in `y = a / b`, which is `-g * a / b**2`.

    It is computed as `-(g / b * y)`, since `b**2` may overflow or underflow. `divide_backward` does
    that as one op, whose own rule avoids powers of `b` too.
    """
    if times is _unguarded_product or not may_be_infinite(a):
        return divide_backward(g, a, b, y)
    product: Tensor = times(g / b, y, a)
    return -product


def _pow_base(times: Formula, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Any:
    """Return the cotangent of `a` in `a ** b`, which is `g * b * a ** (b - 1)`.

    In two cases that would be `0 * inf` although the power is constant in `a`, so the result is 0:
    for `a ** 0` at `a = 0`, and for an infinite `b` that makes the power 0, as in `0.5 ** inf`.
    """
    # Choosing after the power leaves `a` unbroadcast in it, so a compiler can share work on `a`.
    power = where(equal(a, 0) & equal(b, 0), 1, a ** (b - 1))
    factor = where(isinf(b) & equal(power, 0), 0, b) if may_be_infinite(b) else b
    return times(g, factor * power, a)


def _pow_exponent(times: Formula, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Any:
    """Return the cotangent of `b` in `y = a ** b`, which is `g * y * log(a)`.

    Where `a` or `y` is 0, `log(1)` replaces `log(a)`, to avoid `0 * inf`.
    """
    return times(g, y * log(where(equal(a, 0) | equal(y, 0), 1, a)), a)


def _integer_pow(times: Formula, g: Tensor, y: Tensor, x: Tensor, exponent: int) -> Any:
    if exponent == 0:  # the general formula would give `inf * 0` at `x = 0`
        return zeros_like(g)
    return times(g, x ** (exponent - 1) * exponent, x)


def _fractional_pow(times: Formula, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Any:
    return times(g, b * fractional_pow_op(a, b - 1), a)


def _cosine(side: Tensor, hypotenuse: Tensor) -> Tensor:
    """Return `side / hypotenuse`, with its limit for an infinite side, and 0 at the origin."""
    return where(isinf(side), sign(side), divide_no_nan(side, hypotenuse))


def _abs(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    if x.dtype not in dtypes.COMPLEX:
        return g * sign(x)
    # `sign(x)` is `x / y`, which would be 0 where `y` has overflowed. Halving `x` prevents that.
    return g * conj(sign(where(isinf(y) & isfinite(x), x * 0.5, x)))


def _hypot(g: Tensor, y: Tensor, side: Tensor, other: Tensor) -> Tensor:
    # If `y` has overflowed, `side / y` would wrongly be 0, so the derivative is made NaN instead.
    return g * _cosine(side, where(isinf(y) & isfinite(other), math.nan, y))


def _over_squared_length(side: Tensor, other: Tensor) -> Tensor:
    """Return `side / (side**2 + other**2)`, without squares, which may overflow or underflow."""
    hypotenuse = hypot(side, other)
    return divide_no_nan(_cosine(side, hypotenuse), hypotenuse)


def _softmax_weight(a: Tensor, b: Tensor) -> Tensor:
    """Return `exp(a) / (exp(a) + exp(b))`, which is taken to be 1/2 for equal infinities.

    The shorter `exp(a - y)` is inaccurate for a large `y`, whose rounding error it magnifies.
    """
    return exp(-logaddexp(where(isinf(a) & equal(a, b), 0, b - a), 0))


def _real_or_complex(for_real: Formula, for_complex: Formula) -> Formula:
    """Return a formula for a unary op that picks one of two formulas by the input's dtype."""
    return lambda g, y, x: (for_complex if x.dtype in dtypes.COMPLEX else for_real)(g, y, x)


def _sign_jvp(ts: Cotangents, ys: Tensors, xs: Tensors) -> Cotangents:
    """The JVP of `sign`, whose VJP for complex input is not its own transpose."""
    if xs[0].dtype not in dtypes.COMPLEX:
        return [None]
    return jvp_by_transposition(OPS["sign"], ts, ys, xs, {})


define("add", lambda g, y, a, b: g, lambda g, y, a, b: g, traits=ARITHMETIC)
define("subtract", lambda g, y, a, b: g, lambda g, y, a, b: -g, traits=ARITHMETIC)
_define_guarded(
    "multiply",
    ARITHMETIC,
    lambda times, g, y, a, b: times(g, b, b),
    lambda times, g, y, a, b: times(g, a, a),
)
RULES[_MULTIPLY] = RULES[_MULTIPLY]._replace(pull_back=_multiply_vjp)
define(
    "chain_product",
    # Where the guard has made the product 0, it is constant in `h`.
    lambda g, y, h, derivative, x, forward: (
        g * where(isinf(derivative) & equal(y, 0), 0, derivative)
    ),
    lambda g, y, h, derivative, x, forward: g * h,
)
_define_guarded(
    "divide", replace(_POWER_OR_QUOTIENT, inverts=(1,)), lambda times, g, y, a, b: g / b, _divisor
)
# This op is `-h * a / b**2`. Its input `ratio` is `a / b`, and needs no formula, since the formulas
# for `a` and `b` include its share.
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
define("floor_divide", _piecewise_constant, _piecewise_constant)
define("remainder", lambda g, y, a, b: g, lambda g, y, a, b: -g * floor_divide(a, b))
_define_guarded("pow", replace(_POWER_OR_QUOTIENT, inverts=(0, 1)), _pow_base, _pow_exponent)
_define_guarded("integer_pow", replace(_POWER_OR_QUOTIENT, inverts=(0,), cheap=True), _integer_pow)
_define_guarded("fractional_pow", replace(_POWER_OR_QUOTIENT, inverts=(0,)), _fractional_pow)
define("maximum", *_extremum_formulas(greater_equal), traits=CHOOSES)
define("minimum", *_extremum_formulas(less_equal), traits=CHOOSES)
define("negative", lambda g, y, x: -g, traits=ARITHMETIC)
define("positive", lambda g, y, x: g, traits=ARITHMETIC)
define_with_kink("abs", lambda y, x: equal(x, 0), _abs, traits=ARITHMETIC)
define(
    "sign",
    _real_or_complex(
        _piecewise_constant, lambda g, y, x: divide_no_nan(g - conj(y) * real(g * y), abs(x))
    ),
    traits=Traits(saturates=True, cheap=True),
)
JVP_RULES[OPS["sign"]] = _sign_jvp
_define_guarded(
    "square", replace(_POWER_OR_QUOTIENT, cheap=True), lambda times, g, y, x: times(g, x * 2, x)
)
define("reciprocal", lambda g, y, x: -(g * y * y), traits=SATURATES)
define_with_kink(
    "hypot", lambda y, a, b: equal(y, 0), _hypot, lambda g, y, a, b: _hypot(g, y, b, a)
)
# This op is `x**2` on its way to a 2-norm, which has a kink where its largest entry `peak` is 0.
define_with_kink(
    "norm_term",
    lambda y, x, peak: equal(peak, 0),
    lambda g, y, x, peak: where(equal(peak, 0), 0, g * 2) * x,
    traits=CHEAP,
)

define("ceil", _piecewise_constant)
define("floor", _piecewise_constant)
define("trunc", _piecewise_constant)
define("round", _piecewise_constant)
define_with_kink(
    "copysign", lambda y, a, b: equal(a, 0), lambda g, y, a, b: g * (sign(a) * copysign(1, b))
)
define("nextafter", lambda g, y, a, b: g, _piecewise_constant)

define_growing("exp", lambda y, x: y)
define_growing("expm1", lambda y, x: exp(x))  # `y + 1` would cancel for a very negative `x`
define("log", lambda g, y, x: g / x, traits=KEEPS_INFINITY)
define("log1p", lambda g, y, x: g / (x + 1), traits=KEEPS_INFINITY)
define("log2", lambda g, y, x: g * math.log2(math.e) / x, traits=KEEPS_INFINITY)
define("log10", lambda g, y, x: g * math.log10(math.e) / x, traits=KEEPS_INFINITY)
define(
    "logaddexp",
    lambda g, y, a, b: g * _softmax_weight(a, b),
    lambda g, y, a, b: g * _softmax_weight(b, a),
)
define("sqrt", lambda g, y, x: g / (y * 2), traits=KEEPS_INFINITY)

define("sin", lambda g, y, x: g * cos(x), traits=SATURATES)
define("cos", lambda g, y, x: -(g * sin(x)), traits=SATURATES)
# For complex input `1 + y * y` cancels far from the real axis, so use `tan(x) = -i tanh(ix)`.
define(
    "tan",
    _real_or_complex(
        lambda g, y, x: g * (1 + y * y), lambda g, y, x: tanh_backward(g, x * 1j, y * 1j)
    ),
    traits=SATURATES,
)
define_growing("sinh", lambda y, x: cosh(x))
define_growing("cosh", lambda y, x: sinh(x))
# `tanh_backward(g, x, y)` is `g / cosh(x) ** 2`, since `g * (1 - y * y)` would cancel in the tails.
define("tanh", lambda g, y, x: tanh_backward(g, x, y), traits=SATURATES)
define(
    "tanh_backward",
    lambda g, y, h, x, tanh: tanh_backward(g, x, tanh),
    lambda g, y, h, x, tanh: g * (y * tanh * -2),
)

# The inverse functions avoid `x * x`, which overflows for a large `x` and cancels against 1 near
# `x = 1`. For complex input, a derivative that is written in terms of `y` is on the same side of a
# branch cut as `y` is.
define(
    "asin",
    _real_or_complex(lambda g, y, x: g / sqrt((1 - x) * (1 + x)), lambda g, y, x: g / cos(y)),
    traits=SATURATES,
)
define(
    "acos",
    _real_or_complex(lambda g, y, x: -g / sqrt((1 - x) * (1 + x)), lambda g, y, x: -g / sin(y)),
    traits=SATURATES,
)
define("asinh", _real_or_complex(lambda g, y, x: g / hypot(x, 1), lambda g, y, x: g / cosh(y)))
define(
    "acosh",
    _real_or_complex(lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)), lambda g, y, x: g / sinh(y)),
)
define(
    "atan",
    _real_or_complex(
        lambda g, y, x: g * square(reciprocal(hypot(x, 1))),
        lambda g, y, x: g * (reciprocal(x + 1j) * reciprocal(x - 1j)),
    ),
    traits=SATURATES,
)
define("atanh", lambda g, y, x: g * (reciprocal(1 - x) * reciprocal(1 + x)), traits=SATURATES)
define(
    "atan2",
    lambda g, y, a, b: g * _over_squared_length(b, a),
    lambda g, y, a, b: -g * _over_squared_length(a, b),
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
