"""Keeps second derivatives from being silently wrong at a kink, such as that of `abs` at 0.

The derivative of `abs` at 0 is 0 by convention. So the chain rule gives `abs(x) ** 2` a second
derivative of 0 there, although the true value is 2. The rules here give NaN in its place.

That case shows as a cotangent that is 0 at the kink but varies with `x`, which means that the later
ops may smooth the kink. Any other cotangent leaves a real kink, as in an L1 penalty, whose
second derivative stays 0. So a first derivative is marked with an `undefined_curvature` op, which
changes no value, and whose own rule makes the NaN.
"""

import functools
import math
from collections.abc import Callable, Sequence

from unified_api.core import OPS, Tensor, Tensors, current, dtypes
from unified_api.gradients.analysis.traits import Traits
from unified_api.gradients.cotangents import (
    Cotangent,
    Cotangents,
    Masked,
    accumulate,
    selected,
    unmasked,
)
from unified_api.gradients.engine.forward import JVP_RULES, broadcast_tangent, elementwise_jvp
from unified_api.gradients.table import Formula, define, define_joint
from unified_api.ops.elementwise import equal, not_equal, real
from unified_api.ops.markers import undefined_curvature_op
from unified_api.ops.tensor.conversion import cast

# A function that computes a mask. It is lazy, because a plain first derivative never needs it.
LazyMask = Callable[[], Tensor]


def may_be_differentiated(x: Tensor) -> bool:
    """Return whether a derivative with respect to `x` may itself be differentiated."""
    return current().tracing or current().is_recording(x)


def undefined_curvature(
    first: Tensor, x: Tensor, cause: Tensor, mask: LazyMask, forward: bool = False
) -> Tensor:
    """Return the first derivative `first`, marked so that its own derivative in `x` may be NaN.

    That second derivative is NaN where the mask holds, but only if the tensor `cause` is being
    differentiated too. With `forward`, `first` is a tangent, and otherwise a cotangent.
    """
    if not may_be_differentiated(x):
        return first
    return undefined_curvature_op(first, x, cause, mask(), forward=forward)


def define_with_kink(
    name: str, at_kink: Formula, *formulas: Formula, traits: Traits | None = None
) -> None:
    """Register the VJP and JVP of a real-valued elementwise op that has a kink, such as `abs`.

    `at_kink(y, *xs)` says where the kink is. `formulas` has a VJP formula for each input.
    """

    def vjp(index: int, g: Tensor, y: Tensor, *xs: Tensor) -> Tensor:
        mask = lambda: at_kink(y, *xs) & equal(g, 0)
        return undefined_curvature(formulas[index](g, y, *xs), xs[index], g, mask)

    def jvp(index: int, t: Tensor, y: Tensor, *xs: Tensor) -> Tensor:
        # Forward mode cannot yet tell whether what follows will smooth the kink, so it marks every
        # kink that the tangent moves.
        x = xs[index]
        mask = lambda: at_kink(y, *xs) & not_equal(t, 0)
        value = undefined_curvature(formulas[index](t, y, *xs), x, x, mask, forward=True)
        return real(value) if value.dtype in dtypes.COMPLEX else value

    define(name, *[functools.partial(vjp, index) for index in range(len(formulas))], traits=traits)
    jvps = [functools.partial(jvp, index) for index in range(len(formulas))]
    JVP_RULES[OPS[name]] = lambda ts, ys, xs: [elementwise_jvp(jvps, ts, ys[0], xs, {})]


def _times_unknown_curvature(factor: Cotangent, mask: Tensor, even_if_zero: bool = False) -> Masked:
    """Return a tangent or cotangent times a curvature that is finite but unknown under the mask.

    The product is NaN there. But a factor of 0 gives 0, as for the distance from a point to itself,
    unless `even_if_zero` is set.
    """
    value = unmasked(factor)
    if isinstance(factor, Masked):
        mask = mask & factor.mask
    nan = cast(complex(math.nan, math.nan) if value.dtype.kind == "c" else math.nan, value.dtype)
    if even_if_zero:
        return selected(mask, value * nan)
    product = selected(mask & not_equal(value, 0), value * nan).value
    # Even where the product is 0, its derivative with respect to the factor is unknown.
    return Masked(undefined_curvature(product, value, value, lambda: mask), mask)


@define_joint("undefined_curvature", masks=True)
def _undefined_curvature_vjp(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], forward: bool
) -> Cotangents:
    (g,) = gs
    _, wants_x, cause_varies, _ = wanted
    if g is None or not (wants_x and cause_varies):
        return [g]
    *_, mask = xs
    # With `forward`, `g` is the cotangent of a tangent, and so is the derivative of the later ops.
    # It is 0 exactly when they smooth the kink, so a 0 must give NaN too.
    return [g, _times_unknown_curvature(g, mask, even_if_zero=forward)]


def _undefined_curvature_jvp(ts: Cotangents, ys: Tensors, xs: Tensors, forward: bool) -> Cotangents:
    of_first, of_x, of_cause, _ = ts
    if of_x is None or of_cause is None:
        return [of_first]
    *_, mask = xs
    if isinstance(of_cause, Masked):
        mask = mask & of_cause.mask
    unknown = _times_unknown_curvature(of_x, mask)
    return [accumulate(of_first, broadcast_tangent(unknown, ys[0].spec))]


JVP_RULES[undefined_curvature_op] = _undefined_curvature_jvp
