"""Rules for elementwise ops. Each only builds a larger expression, so all of them fuse."""

import math
from typing import Any

from unified_api.backends.native.ir.lazy_arrays import LazyArray, literal, pointwise
from unified_api.backends.native.ir.operations import OPERATIONS
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, arithmetic_rules
from unified_api.core import dtypes

# Ops that are a scalar operation under another name.
_SYNONYMS = {
    "fractional_pow": "pow",
    "logical_not": "bitwise_invert",
    "logical_and": "bitwise_and",
    "logical_or": "bitwise_or",
    "logical_xor": "bitwise_xor",
}
# Ops that are a scalar operation with its operands swapped.
_SWAPPED = {"greater": "less", "greater_equal": "less_equal"}
# Ops that return their input, for these kinds of dtype.
_NO_OPS = {"identity": "biuf", "positive": "biuf", "real": "biuf", "conj": "biuf", "floor": "iu"}


@arithmetic_rules
def elementwise(
    s: Scheduler, site: OpSite, *inputs: LazyArray, **attrs: Any
) -> LazyArray | list[LazyArray] | None:
    """Lower any elementwise op that has no rule of its own, to an operation or its definition."""
    name = _SYNONYMS.get(site.node.op.name, site.node.op.name)
    kind = inputs[-1].dtype.kind  # the last input, since the first of `where` is its condition
    if kind in _NO_OPS.get(name, ""):
        return inputs[0]
    if name in _SWAPPED:
        name = _SWAPPED[name]
        inputs = inputs[::-1]
    if name not in OPERATIONS or kind not in OPERATIONS[name].kinds:
        return s.decompose(site, *inputs, **attrs)
    # An input that appears twice must stay one expression, so that it is computed once.
    broadcast = {x: s.broadcast(x, site.output.dims) for x in inputs}
    if name == "pow":
        base, exponent = inputs
        if exponent.expr.literal == literal(0.5, exponent.dtype).expr.literal:
            return _power_of_one_half(s.for_reuse(broadcast[base]))
    return pointwise(name, *[broadcast[x] for x in inputs], dtype=site.output.dtype)


def _power_of_one_half(x: LazyArray) -> LazyArray:
    """Return `x ** 0.5` by a square root, corrected so that -0.0 gives 0.0 and -inf gives inf."""
    is_minus_infinity = pointwise("equal", x, -math.inf, dtype=dtypes.bool)
    root = pointwise("sqrt", pointwise("add", x, 0))
    return pointwise("where", is_minus_infinity, math.inf, root)


@arithmetic_rules
def tanh_backward(
    s: Scheduler, site: OpSite, cotangent: LazyArray, x: LazyArray, y: LazyArray
) -> LazyArray:
    """Lower the VJP of `y = tanh(x)`. It uses only `x`, since `1 - y * y` cancels in the tails."""
    cotangent = s.broadcast(cotangent, site.output.dims)
    x = s.broadcast(x, site.output.dims)
    return pointwise("multiply", cotangent, pointwise("tanh_derivative", x))
