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
# The inputs of a reduction of at most this many terms are transposed, if each element is used this
# often and the result has a last axis this long.
_MAX_SHORT_TERMS = 128
_MIN_USES_TO_TRANSPOSE = 16
_MIN_VECTOR_AXIS = 16


def reduce_axes(s: Scheduler, combine: str, x: LazyArray, axes: Ints, shape: Ints) -> LazyArray:
    """Reduce `x` along `axes` with the operation `combine`, and give the result this `shape`."""
    terms = math.prod([x.shape[axis] for axis in axes])
    if not terms:
        return literal(reduction_identity(combine, x.dtype), x.dtype, shape)
    is_broadcast = all(x.footprint(load) < x.size for load in x.expr.loads())
    if is_broadcast and _MAX_UNROLLED_TERMS < terms <= _MAX_SHORT_TERMS:
        x = _with_transposed_inputs(s, x, axes)
    max_terms = _MAX_UNROLLED_BROADCAST_TERMS if is_broadcast else _MAX_UNROLLED_TERMS
    if terms <= max_terms and terms * x.expr.node_count <= _MAX_UNROLLED_NODES:
        return s.reshape(_unrolled(combine, x, axes), shape)
    kept_shape = tuple([1 if axis in axes else n for axis, n in enumerate(x.shape)])
    total = s.block.allocate(kept_shape, x.dtype)
    s.block.store(total.broadcast(x.shape), x, combine)
    return s.reshape(total, shape)


def _with_transposed_inputs(s: Scheduler, x: LazyArray, axes: Ints) -> LazyArray:
    """Copy each much-used input of a short reduction, to be contiguous along the last kept axis.

    Vectors can then run along that axis, as in pairwise distances. Along a short reduced axis they
    would be partly empty, and each result would need the lanes of a vector combined.
    """
    kept = [axis for axis, n in enumerate(x.shape) if n > 1 and axis not in axes]
    if not kept or x.shape[kept[-1]] < _MIN_VECTOR_AXIS or x.expr.has_pieces:
        return x
    last = kept[-1]
    order = [*(axis for axis in range(len(x.shape)) if axis != last), last]
    copies = {}
    for load in dict.fromkeys(x.expr.loads()):
        is_much_used = x.footprint(load) * _MIN_USES_TO_TRANSPOSE <= x.size
        if is_much_used and load.strides[last] not in (0, load.dtype.itemsize):
            # This window takes a single entry of each axis along which the load is broadcast.
            distinct = tuple([(0, n if step else 1, 1) for n, step in zip(x.shape, load.strides)])
            transposed = LazyArray(x.shape, load).sliced(distinct).permuted(order)
            stored = s.block.materialize(transposed, any_layout=False)
            restored = stored.permuted([order.index(axis) for axis in range(len(order))])
            copies[load] = restored.broadcast(x.shape).expr
    return LazyArray(x.shape, x.expr.replacing(copies)) if copies else x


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
