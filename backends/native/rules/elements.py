"""How the ops that compute or move elements become formulas and statements."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from unified_api.backends.native.ir.lazy_arrays import Array, Term, apply, cast, literal
from unified_api.backends.native.ir.loop_nests import OPERATIONS, identity
from unified_api.backends.native.schedule.scheduler import Scheduler, Site, moves, rules
from unified_api.core import Ints, dtypes
from unified_api.ops.indexing.subscripts import Window
from unified_api.ops.nn.convolution import Slides, slid_shape

_FEW_TERMS, _MOST_TERMS, _MOST_NODES = 4, 16, 128  # of a reduction that is written out
_SHORT = 64  # elements up to which a long definition is sooner run than NumPy is called
_CHEAP_ROW, _CHEAP_ELEMENT = 12, 2  # cycles of a formula that a scatter computes as it goes
_SAME = {"fractional_pow": "pow", "logical_not": "bitwise_invert"}
_SAME |= {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")}
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_UNCHANGED = {"identity": "biuf", "positive": "biuf", "real": "biuf", "conj": "biuf", "floor": "iu"}


@rules
def elementwise(s: Scheduler, site: Site, *inputs: Array, **attrs: Any) -> Any:
    name, kind = _SAME.get(site.node.op.name, site.node.op.name), inputs[-1].dtype.kind
    if kind in _UNCHANGED.get(name, ""):
        return inputs[0]
    if name in _MIRRORED:
        name, inputs = _MIRRORED[name], inputs[::-1]
    if kind not in OPERATIONS.get(name, ("",))[0]:
        return s.expand(site, *inputs, **attrs)
    spread = {x: s.broadcast(x, site.result.dims) for x in inputs}
    if name == "pow" and inputs[1].term.bytes == literal(0.5, inputs[1].dtype).term.bytes:
        base = s.shared(spread[inputs[0]])  # a power, unlike a root, ignores the signs of 0 and inf
        lowest = apply("equal", base, -math.inf, dtype=dtypes.bool)
        return apply("where", lowest, math.inf, apply("sqrt", apply("add", base, 0)))
    return apply(name, *[spread[x] for x in inputs], dtype=site.result.dtype)


@rules
def tanh_backward(s: Scheduler, site: Site, g: Array, x: Array, y: Array) -> Array:
    g, x = (s.broadcast(each, site.result.dims) for each in (g, x))
    return apply("multiply", g, apply("tanh_slope", x))


def reduced(s: Scheduler, combine: str, x: Array, axes: Ints, shape: Ints) -> Array:
    """Combined along some axes, and then in a shape with the same elements."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    terms, start = math.prod([x.shape[i] for i in axes]), identity(combine, x.dtype)
    if not terms:
        return literal(start, x.dtype, shape)
    # Written out, a sum lets its vectors run along another axis, and its user share its loop.
    is_spread = all(x.footprint(load) < x.size for load in x.term.loads())
    if terms <= (_MOST_TERMS if is_spread else _FEW_TERMS) and terms * x.term.size <= _MOST_NODES:
        places = itertools.product(*[range(x.shape[axis]) for axis in axes])
        parts = list(map(x.permuted((*axes, *kept)).sliced, places))
        first = [literal(start, x.dtype, parts[0].shape)] if combine == "add" else []  # no -0.0
        return s.reshaped(functools.reduce(functools.partial(apply, combine), first + parts), shape)
    total = s.block.new(tuple([1 if i in axes else n for i, n in enumerate(x.shape)]), x.dtype)
    s.block.put(total.broadcast(x.shape), x, combine)
    return s.reshaped(total, shape)


def _reduce(combine: str, s: Scheduler, site: Site, x: Array, axes: Ints, keepdims: bool) -> Array:
    return reduced(s, combine, cast(x, site.result.dtype), axes, site.result.dims)


def _up_to(most: int, s: Scheduler, site: Site, *inputs: Array, **attrs: Any) -> Any:
    """The definition for so many elements, and NumPy's kernel for more."""
    return s.expand(site, *inputs, **attrs) if all(x.size <= most for x in inputs) else None


_REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum", "any": "maximum", "all": "minimum"}
rules.update({name: functools.partial(_reduce, combine) for name, combine in _REDUCTIONS.items()})
_LONG_WINDED = ("prod", "cumulative_sum", "cumulative_prod", "searchsorted")
rules.update(dict.fromkeys(_LONG_WINDED, functools.partial(_up_to, _SHORT)))
rules["gamma_quantile_slope"] = functools.partial(_up_to, 1 << 16)  # it stores 80 terms for each
_DEFINED = "argmax argmin check_index require random_bits max_pool max_pool_backward"
rules.update(dict.fromkeys(_DEFINED.split(), Scheduler.expand))
moves.update(
    reshape=lambda s, site, x, shape: s.reshaped(x, shape),
    permute_dims=lambda s, site, x, axes: x.permuted(axes),
    broadcast_to=lambda s, site, x, shape: s.broadcast(x, shape),
    slice=lambda s, site, x, window: x.sliced(window),
    unstack=lambda s, site, x: [x.sliced((i,)) for i in range(x.shape[0])],
)


@moves
def second_run(s: Scheduler, site: Site, *inputs: Array) -> list[Array]:
    outputs = [s.settled(x) for x in inputs]
    s.block.fence()
    return outputs


@moves
def concat(s: Scheduler, site: Site, *parts: Array, axis: int) -> Array:
    result, start = s.block.new(site.result.dims, site.result.dtype), 0
    for x in parts:
        s.block.put(result.part(axis, start, x.shape[axis]), x, apart=True)
        start += x.shape[axis]
    return result


@moves
def stack(s: Scheduler, site: Site, *parts: Array) -> Array:
    return concat(s, site, *[s.reshaped(x, (1, *x.shape)) for x in parts], axis=0)


@moves
def set_slice(s: Scheduler, site: Site, x: Array, part: Array, window: Window) -> Array:
    part = _before_update(s, x, part)
    result = s.block.copied(x)
    s.block.put(result.sliced(window), part)
    return result


@moves
def unslice(s: Scheduler, site: Site, part: Array, window: Window, shape: Ints) -> Array:
    return set_slice(s, site, literal(0, part.dtype, shape), part, window)


def _before_update(s: Scheduler, x: Array, operand: Array) -> Array:
    """What an update takes from the old array is read first, so that it can then be overwritten."""
    reads_it = x.is_view and any(load.buffer is x.buffer for load in operand.term.loads())
    return s.block.stored(operand) if reads_it else operand


def _indexed(s: Scheduler, x: Array, indices: Sequence[Array], shape: Ints) -> Array:
    """The elements of a view at some indices on its first axes."""
    rest, term = x.shape[len(indices) :], x.term
    outer, offsets = shape[: len(shape) - len(rest)], []
    for index, size, stride in zip(indices, x.shape, term.strides):
        spread = s.broadcast(index, outer).moved(shape, lambda old: (0, old + (0,) * len(rest)))
        offsets.append(apply("multiply", apply("clamp", spread, size), stride))
    offset = functools.reduce(functools.partial(apply, "add"), offsets).term
    strides = (0,) * len(outer) + term.strides[len(indices) :]
    return Array(shape, Term("load", x.dtype, [offset], term.buffer, term.offset, strides))


@moves
def gather(s: Scheduler, site: Site, x: Array, *indices: Array) -> Array:
    if x.term.bytes is not None:
        return Array(site.result.dims, x.term)
    found = _indexed(s, s.settled(x), indices, site.result.dims)
    return s.block.stored(found) if found.size * 8 <= x.size else found  # `x` may be updated next


def _scatter(
    combine: str, s: Scheduler, site: Site, x: Array, updates: Array, *indices: Array
) -> Array:
    if not updates.size:
        return x
    updates, *places = [_before_update(s, x, operand) for operand in (updates, *indices)]
    if updates.term.cycles > (_CHEAP_ROW if len(indices) < len(x.shape) else _CHEAP_ELEMENT):
        updates = s.settled(updates)  # by vectors and threads
    result = s.block.copied(x)
    combine = "maximum" if combine == "add" and x.dtype is dtypes.bool else combine
    s.block.put(_indexed(s, result, places, updates.shape), updates, combine)
    return result


moves["scatter_set"] = functools.partial(_scatter, "")
_SCATTERS = {"add": "add", "multiply": "multiply", "max": "maximum", "min": "minimum"}
rules.update({f"scatter_{k}": functools.partial(_scatter, x) for k, x in _SCATTERS.items()})


def padded_cells(s: Scheduler, x: Array, slides: Slides) -> Array:
    """What each cell of a window sees of some images, as a view of memory."""
    return _cells(_padded(s, x, slides), x.shape, slides)


def _padded(s: Scheduler, x: Array, slides: Slides) -> Array:
    """Images with their margins of zeros, in memory."""
    (*_, top, bottom), (*_, left, right) = slides
    if not (top or bottom or left or right):
        return s.view(x)
    count, height, width, channels = x.shape
    shape = count, top + height + bottom, left + width + right, channels
    result = s.block.stored(literal(0, x.dtype, shape), any_layout=False)
    s.block.put(result.sliced(((0, count, 1), (top, height, 1), (left, width, 1))), x)
    return result


def _cells(images: Array, shape: Ints, slides: Slides) -> Array:
    """What each cell of a window sees of padded images, whose shape was `shape` before."""
    (rows, down, row_gap, *_), (columns, across, column_gap, *_) = slides

    def move(strides: Ints) -> tuple[int, Ints]:
        n, h, w, c = strides
        return 0, (h * row_gap, w * column_gap, n, h * down, w * across, c)

    return images.moved((rows, columns, *slid_shape(shape, slides)), move)


@moves
def patches(s: Scheduler, site: Site, x: Array, slides: Slides) -> Array:
    if not x.size:
        return literal(0, x.dtype, site.result.dims)
    return padded_cells(s, x, slides)


@rules
def fold(s: Scheduler, site: Site, x: Array, slides: Slides, shape: Ints) -> Any:
    if any(a or b or stride <= (size - 1) * gap for size, stride, gap, a, b in slides):
        return s.expand(site, x, slides=slides, shape=shape)  # windows overlap, or leave the image
    zeros = literal(0, x.dtype, shape)
    result = s.block.new(shape, x.dtype) if x.size == zeros.size else s.block.copied(zeros)
    s.block.put(_cells(result, shape, slides), x)
    return result
