"""Rules for elementwise ops. Each only builds a larger expression, so all of them fuse."""

import functools
import math
from typing import Any

import ml_dtypes

from unified_api.backends.native.ir.lazy_arrays import LazyArray, cast, literal, pointwise
from unified_api.backends.native.ir.operations import OPERATIONS
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, arithmetic_rules
from unified_api.core import DType, dtypes

# Ops that are a scalar operation under another name.
_SYNONYMS = {
    "logical_not": "bitwise_invert",
    "logical_and": "bitwise_and",
    "logical_or": "bitwise_or",
    "logical_xor": "bitwise_xor",
}
# Ops that are a scalar operation with its operands swapped.
_SWAPPED = {"greater": "less", "greater_equal": "less_equal"}
# Ops that return their input, for these kinds of dtype.
_NO_OPS = {"identity": "biuf", "positive": "biuf", "floor": "iu"}


@arithmetic_rules
def elementwise(
    s: Scheduler, site: OpSite, *inputs: LazyArray, **attrs: Any
) -> LazyArray | list[LazyArray] | None:
    """Lower any elementwise op that has no rule of its own, to an operation or its definition."""
    name = _SYNONYMS.get(site.node.op.name, site.node.op.name)
    dtype = inputs[-1].dtype  # of the last input, since the first of `where` is its condition
    kind = "f" if dtype in dtypes.HALF else dtype.kind  # NumPy does not count bfloat16 as a float
    if kind in _NO_OPS.get(name, ""):
        return inputs[0]
    if name in _SWAPPED:
        name = _SWAPPED[name]
        inputs = inputs[::-1]
    if name not in OPERATIONS or kind not in OPERATIONS[name].kinds:
        return s.decompose(site, *inputs, **attrs)
    # An input that appears twice must stay one expression, so that it is computed once.
    broadcast = {x: s.broadcast(x, site.output.dims) for x in inputs}
    return pointwise(name, *[broadcast[x] for x in inputs], dtype=site.output.dtype)


@arithmetic_rules
def astype(s: Scheduler, site: OpSite, x: LazyArray, dtype: DType) -> LazyArray:
    return cast(x, dtype)


@arithmetic_rules
def nextafter(s: Scheduler, site: OpSite, x: LazyArray, toward: LazyArray) -> LazyArray:
    """Lower `nextafter` as a step in the bits of `x`, which works in half precision too."""
    x, toward = (s.for_reuse(s.broadcast(each, site.output.dims)) for each in (x, toward))
    compared_dtype = dtypes.promote_types(x.dtype, dtypes.float32)
    a, b = cast(x, compared_dtype), cast(toward, compared_dtype)
    test = functools.partial(pointwise, dtype=dtypes.bool)
    goes_up = test("less", a, b)
    smallest = float(ml_dtypes.finfo(x.dtype).smallest_subnormal)
    from_zero = pointwise("where", goes_up, smallest, literal(-smallest, x.dtype, x.shape))
    grows = test("not_equal", goes_up, test("less", a, 0))
    result = pointwise("where", test("equal", a, 0), from_zero, pointwise("step_bits", grows, x))
    result = pointwise("where", test("bitwise_or", goes_up, test("less", b, a)), result, math.nan)
    return pointwise("where", test("equal", a, b), toward, result)


@arithmetic_rules
def tanh_backward(
    s: Scheduler, site: OpSite, cotangent: LazyArray, x: LazyArray, y: LazyArray
) -> LazyArray:
    """Lower the VJP of `y = tanh(x)`. It uses only `x`, since `1 - y * y` cancels in the tails."""
    cotangent = s.broadcast(cotangent, site.output.dims)
    x = s.broadcast(x, site.output.dims)
    return pointwise("multiply", cotangent, pointwise("tanh_derivative", x))
