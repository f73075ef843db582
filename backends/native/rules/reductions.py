"""Rules for `sum`, `max`, `min`, `any` and `all`, and the reduction that other rules build on."""

import functools
import itertools
import math

from unified_api.backends.native.ir.lazy_arrays import LazyArray, cast, literal, pointwise
from unified_api.backends.native.ir.operations import reduction_identity
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, arithmetic_rules
from unified_api.core import Ints

# A short reduction is unrolled into one expression. That stays lazy, so it fuses with its users,
# and its vectors can run along another axis.
_MAX_UNROLLED_TERMS = 4
_MAX_UNROLLED_BROADCAST_TERMS = 16  # if every input is broadcast, and so is likely to be in cache
_MAX_UNROLLED_NODES = 128  # in the whole expression, to bound the compile time


def reduce_axes(s: Scheduler, combine: str, x: LazyArray, axes: Ints, shape: Ints) -> LazyArray:
    """Reduce `x` along `axes` with the operation `combine`, and give the result this `shape`."""
    terms = math.prod([x.shape[axis] for axis in axes])
    if not terms:
        return literal(reduction_identity(combine, x.dtype), x.dtype, shape)
    is_broadcast = all(x.footprint(load) < x.size for load in x.expr.loads())
    max_terms = _MAX_UNROLLED_BROADCAST_TERMS if is_broadcast else _MAX_UNROLLED_TERMS
    if terms <= max_terms and terms * x.expr.node_count <= _MAX_UNROLLED_NODES:
        return s.reshape(_unrolled(combine, x, axes), shape)
    kept_shape = tuple([1 if axis in axes else n for axis, n in enumerate(x.shape)])
    total = s.block.allocate(kept_shape, x.dtype)
    s.block.store(total.broadcast(x.shape), x, combine)
    return s.reshape(total, shape)


def _unrolled(combine: str, x: LazyArray, axes: Ints) -> LazyArray:
    """Return a reduction as one expression, such as `0 + x[0] + x[1] + x[2]`."""
    kept_axes = [axis for axis in range(len(x.shape)) if axis not in axes]
    reduced_first = x.permuted((*axes, *kept_axes))
    indices = itertools.product(*[range(x.shape[axis]) for axis in axes])
    terms = [reduced_first.sliced(index) for index in indices]
    if combine == "add":  # starting from 0 turns a total of -0.0 into 0.0, as NumPy does
        terms.insert(0, literal(0, x.dtype, terms[0].shape))
    return functools.reduce(functools.partial(pointwise, combine), terms)


def _reduction(
    combine: str, s: Scheduler, site: OpSite, x: LazyArray, axes: Ints, keepdims: bool
) -> LazyArray:
    """Lower a reduction op. `keepdims` is unused, since the output's spec already has the shape."""
    return reduce_axes(s, combine, cast(x, site.output.dtype), axes, site.output.dims)


arithmetic_rules.update(
    sum=functools.partial(_reduction, "add"),
    max=functools.partial(_reduction, "maximum"),
    min=functools.partial(_reduction, "minimum"),
    any=functools.partial(_reduction, "maximum"),
    all=functools.partial(_reduction, "minimum"),
)
