"""Matrix products and convolutions: tiled if they are large, and otherwise sums like any other."""

import math
from typing import Any

from unified_api.backends.native.ir.lazy_arrays import Array, apply, in_memory, literal
from unified_api.backends.native.ir.routines import TiledMatmul
from unified_api.backends.native.ir.steps import Call, place
from unified_api.backends.native.ir.target import thread_count, vector_bytes
from unified_api.backends.native.rules.elements import padded_cells, reduced
from unified_api.backends.native.schedule.scheduler import Scheduler, Site, rules
from unified_api.backends.native.schedule.tiling import DEPTH, FAR, tiled
from unified_api.backends.shared.passes.liveness import ALIGNMENT
from unified_api.core import Ints, dtypes
from unified_api.ops.nn.convolution import Slides

_THIN = 4  # with fewer rows or columns, most of a tile would be wasted
_LEAST_WORK = 1024  # multiplications in one matrix of a stack, below which tiles are not worth it
_LEAST_THIN_WORK = 1 << 17
_FEW_RESULTS = 1 << 13


@rules
def matmul(s: Scheduler, site: Site, a: Array, b: Array, flip_a: bool, flip_b: bool) -> Array:
    *batch, m, n = shape = site.result.dims
    k = a.shape[-2 if flip_a else -1]
    height = m * (math.prod(batch) if math.prod(b.shape[:-2]) == 1 else 1)  # one `b` serves a stack
    least = _LEAST_WORK if min(height, n) >= _THIN else _LEAST_THIN_WORK if k > _THIN else math.inf
    is_tiled = min(height, n, k) > 1 and height * n * k >= least and a.dtype in dtypes.FLOATING
    if is_tiled:
        a, b = s.view(a), s.view(b)
    a, b = (s.settled(x) if x.size < math.prod(shape) * k else x for x in (a, b))  # if it is reused
    a = a.transposed() if flip_a else a
    b = b.transposed() if flip_b else b
    if not is_tiled:
        a = a.moved((*a.shape, 1), lambda old: (0, (*old, 0))).broadcast((*batch, m, k, n))
        b = b.moved((*b.shape[:-2], 1, k, n), lambda old: (0, (*old[:-2], 0, *old[-2:])))
        terms = apply("multiply", a, b.broadcast(a.shape))
        return reduced(s, "add", terms, (len(batch) + 1,), shape)
    a, b = a.broadcast((*batch, m, k)), b.broadcast((*batch, k, n))
    stacked = max([axis + 1 for axis, x in enumerate(b.term.strides[:-2]) if x], default=0)
    return _tiled(s, a, b.permuted((*range(stacked), len(batch), len(batch) + 1)), 1, "matmul")


def _convolved(s: Scheduler, images: Array, filters: Array, slides: Slides) -> Array:
    seen = padded_cells(s, images, slides).permuted((2, 3, 4, 0, 1, 5))
    return _tiled(s, seen, _as_matrix(s, filters), 3, "conv2d")


def _as_matrix(s: Scheduler, x: Array) -> Array:
    """In memory, with a column for each channel."""
    return s.view(s.reshaped(x, (math.prod(x.shape[:3]), x.shape[3])))


@rules
def conv2d(s: Scheduler, site: Site, x: Array, filters: Array, slides: Slides) -> Any:
    return _convolved(s, x, filters, slides) if x.size else None


@rules
def conv2d_filters(
    s: Scheduler, site: Site, x: Array, g: Array, slides: Slides, shape: Ints
) -> Array:
    if not x.size or not g.size:
        return literal(0, x.dtype, shape)
    seen = padded_cells(s, x, slides).permuted((0, 1, 5, 2, 3, 4))
    return _tiled(s, seen, _as_matrix(s, g), 3, "conv2d")


@rules
def conv2d_input(
    s: Scheduler, site: Site, g: Array, filters: Array, slides: Slides, shape: Ints
) -> Any:
    """With strides of 1 it is a convolution too, by the filters turned round."""
    margins = [((size - 1) * gap - a, (size - 1) * gap - b) for size, _, gap, a, b in slides]
    if not g.size or any(slide[1] > 1 for slide in slides) or min(map(min, margins)) < 0:
        return s.expand(site, g, filters, slides=slides, shape=shape)
    turned = filters.sliced(tuple([(n - 1, n, -1) for n in filters.shape[:2]]))
    back: Any = tuple([(*slide[:3], *margin) for slide, margin in zip(slides, margins)])
    return _convolved(s, g, turned.transposed(), back)


def _tiled(s: Scheduler, a: Array, b: Array, summed: int, label: str) -> Array:
    """`b` is a stack of matrices. `a` has that stack, axes of rows, and some that are `summed`."""
    *batch, k, n = b.shape
    stack, inner, item = len(batch), len(a.shape) - summed, a.dtype.itemsize
    m, size = math.prod(a.shape[stack:inner]), a.shape[inner]
    if not batch and m * n <= _FEW_RESULTS and k >= 8 * DEPTH:  # only the terms can be shared out
        parts = max(d for d in range(1, 17) if size % d == 0 and k // d >= DEPTH)
        a = s.reshaped(a, (*a.shape[:inner], parts, size // parts, *a.shape[inner + 1 :]))
        a = a.permuted((inner, *range(inner), *range(inner + 1, len(a.shape))))
        partial = _tiled(s, a, s.reshaped(b, (parts, k // parts, n)), summed, label)
        return reduced(s, "add", partial, (0,), partial.shape[1:])
    is_steady = b.buffer in s.steady and b.size * item <= b.buffer.size
    if s.outer and is_steady and (b.term.strides[-1] != item or not b.term.strides[-2] % FAR):
        # Laid out once, and not at each step of a loop, with rows that spread over the cache.
        width = n + (ALIGNMENT - n * item) % (2 * ALIGNMENT) // item
        copy = s.outer.block.new((*batch, k, width), a.dtype).part(stack + 1, 0, n)
        s.outer.block.put(copy, b)
        b = copy

    a_axes, b_axes = (tuple(zip(x.shape, x.term.strides)) for x in (a, b))
    axes = (a_axes[:stack], b_axes[:stack]), a_axes[stack:inner], a_axes[inner:]
    found = tiled(*axes, n, b.term.strides[-2:], a.dtype, vector_bytes(), thread_count())
    tile, packers, table, tasks, each, cycles = found
    result = s.block.new((*a.shape[:inner], n + -n % tile.width), a.dtype)  # whole tiles are stored
    scratch = s.block.new((each * thread_count(),), dtypes.uint8)
    operands = list(map(place, (a, b, result, scratch, in_memory(table))))
    reads, writes = [a.buffer, b.buffer], [result.buffer, scratch.buffer]
    label = f"{label} {'x'.join(map(str, (*batch, m, k, n)))}"
    s.block.append(Call(reads, writes, TiledMatmul(tile, packers), operands, label, cycles, tasks))
    return result.part(inner, 0, n)
