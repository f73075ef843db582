"""Second derivatives at kinks.

The slope of `abs` at 0 is 0 by convention, so the chain rule finds no curvature in `abs(x) ** 2`
there. That curvature is made NaN. It shows in a cotangent that vanishes at the kink but varies.
Any other leaves a real kink, as in an L1 penalty, whose curvature stays 0.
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
from unified_api.gradients.engine.forward import PUSHES, elementwise, spread
from unified_api.gradients.table import Formula, define, define_joint
from unified_api.ops.elementwise import equal, not_equal, real
from unified_api.ops.markers import undefined_curvature_op
from unified_api.ops.tensor.conversion import cast

Mask = Callable[[], Tensor]  # which a plain first derivative never computes


def may_be_differentiated(x: Tensor) -> bool:
    """Whether what a rule makes of `x` may have its own derivative taken."""
    return current().tracing or current().is_recording(x)


def undefined_curvature(
    first: Tensor, x: Tensor, cause: Tensor, mask: Mask, forward: bool = False
) -> Tensor:
    """A first derivative, whose own derivative in `x` is NaN under the mask if `cause` varies."""
    if not may_be_differentiated(x):
        return first
    return undefined_curvature_op(first, x, cause, mask(), forward=forward)


def define_magnitude(
    name: str, at_kink: Formula, *formulas: Formula, traits: Traits | None = None
) -> None:
    """`define`, for an elementwise op with a real result and a kink where `at_kink(y, *xs)`."""

    def pull(index: int, g: Tensor, y: Tensor, *xs: Tensor) -> Tensor:
        mask = lambda: at_kink(y, *xs) & equal(g, 0)
        return undefined_curvature(formulas[index](g, y, *xs), xs[index], g, mask)

    def push(index: int, t: Tensor, y: Tensor, *xs: Tensor) -> Tensor:
        # There is no telling yet whether what follows will smooth the kink.
        x = xs[index]
        mask = lambda: at_kink(y, *xs) & not_equal(t, 0)
        value = undefined_curvature(formulas[index](t, y, *xs), x, x, mask, forward=True)
        return real(value) if value.dtype in dtypes.COMPLEX else value

    define(name, *[functools.partial(pull, index) for index in range(len(formulas))], traits=traits)
    pushes = [functools.partial(push, index) for index in range(len(formulas))]
    PUSHES[OPS[name]] = lambda ts, ys, xs: [elementwise(pushes, ts, ys[0], xs, {})]


def _unknown(step: Cotangent, mask: Tensor, of_zero: bool = False) -> Masked:
    """A tangent or cotangent times a curvature that is finite but unknown, under the mask."""
    value = unmasked(step)
    if isinstance(step, Masked):
        mask = mask & step.mask
    nan = cast(complex(math.nan, math.nan) if value.dtype.kind == "c" else math.nan, value.dtype)
    if of_zero:
        return selected(mask, value * nan)
    # A step of 0 gives 0, as for the distance from a point to itself. The slope in it is unknown.
    product = selected(mask & not_equal(value, 0), value * nan).value
    return Masked(undefined_curvature(product, value, value, lambda: mask), mask)


@define_joint("undefined_curvature", masks=True)
def _pull(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], forward: bool
) -> Cotangents:
    (g,) = gs
    if g is None or not (wanted[1] and wanted[2]):
        return [g]
    # The cotangent of a tangent is the slope of what follows, which is 0 if that is smooth.
    return [g, _unknown(g, xs[3], of_zero=forward)]


def _push(ts: Cotangents, ys: Tensors, xs: Tensors, forward: bool) -> Cotangents:
    first, x, cause, _ = ts
    if x is None or cause is None:
        return [first]
    mask = xs[3] & cause.mask if isinstance(cause, Masked) else xs[3]
    return [accumulate(first, spread(_unknown(x, mask), ys[0].spec))]


PUSHES[undefined_curvature_op] = _push
