"""Matrix products and convolutions: tiled if they are large, and otherwise sums like any other."""

import math
from typing import Any

import numpy as np

from unified_api.backends.native.arrays import Array, apply, literal
from unified_api.backends.native.codegen.jit import vector_bytes
from unified_api.backends.native.codegen.products import product
from unified_api.backends.native.elements import cells, padded, reduced
from unified_api.backends.native.kernels import Tiling
from unified_api.backends.native.loops import MOST_TASKS, TASK_CYCLES
from unified_api.backends.native.scheduler import Scheduler, Site, rules
from unified_api.backends.native.steps import Call, place
from unified_api.backends.native.threads import thread_count
from unified_api.core import Ints, dtypes
from unified_api.ops.convolution import Slides

_THIN = 4  # with fewer rows or columns, most of a tile would be wasted
_LEAST_WORK = 1024  # multiplications in one matrix of a stack, below which tiles are not worth it
_DEPTH = 256  # terms at a time, for which a few rows of `a` fit the first cache
_BLOCK_BYTES = 1 << 18  # of `b` at a time, which fit the second
_PACKED_ROWS = 192
_FAR = 1024  # bytes between rows from which they crowd into the same few sets of a cache


@rules
def matmul(s: Scheduler, site: Site, a: Array, b: Array, flip_a: bool, flip_b: bool) -> Array:
    *batch, m, n = shape = site.result.dims
    k = a.shape[-2 if flip_a else -1]
    is_tiled = (
        a.dtype in dtypes.FLOATING and min(m, n) >= _THIN and k > 1 and m * n * k >= _LEAST_WORK
    )
    a, b = (
        s.view(x) if is_tiled else s.settled(x) if uses > 1 else x for x, uses in ((a, n), (b, m))
    )
    a, b = a.transposed() if flip_a else a, b.transposed() if flip_b else b
    if not is_tiled:
        a = a.moved((*a.shape, 1), lambda old: (0, (*old, 0))).broadcast((*batch, m, k, n))
        b = b.moved((*b.shape[:-2], 1, k, n), lambda old: (0, (*old[:-2], 0, *old[-2:])))
        return reduced(
            s, "add", apply("multiply", a, b.broadcast(a.shape)), (len(batch) + 1,), shape
        )
    a, b = a.broadcast((*batch, m, k)), b.broadcast((*batch, k, n))
    stacked = max([axis + 1 for axis, x in enumerate(b.term.strides[:-2]) if x], default=0)
    return _tiled(s, a, b.permuted((*range(stacked), len(batch), len(batch) + 1)), 1, "matmul")


def _convolved(s: Scheduler, images: Array, shape: Ints, filters: Array, slides: Slides) -> Array:
    columns = s.view(s.reshaped(filters, (math.prod(filters.shape[:3]), filters.shape[3])))
    return _tiled(
        s, cells(images, shape, slides).permuted((2, 3, 4, 0, 1, 5)), columns, 3, "conv2d"
    )


def _with_margins(s: Scheduler, x: Array, slides: Slides) -> Array:
    return padded(s, x, [(before, 0, after) for *_, before, after in slides])


@rules
def conv2d(s: Scheduler, site: Site, x: Array, filters: Array, slides: Slides) -> Any:
    return _convolved(s, _with_margins(s, x, slides), x.shape, filters, slides) if x.size else None


@rules
def conv2d_filters(
    s: Scheduler, site: Site, x: Array, g: Array, slides: Slides, shape: Ints
) -> Array:
    if not x.size or not g.size:
        return literal(0, x.dtype, shape)
    seen = cells(_with_margins(s, x, slides), x.shape, slides).permuted((0, 1, 5, 2, 3, 4))
    return _tiled(s, seen, s.view(s.reshaped(g, (math.prod(g.shape[:3]), g.shape[3]))), 3, "conv2d")


@rules
def conv2d_input(
    s: Scheduler, site: Site, g: Array, filters: Array, slides: Slides, shape: Ints
) -> Any:
    """With strides of 1 it is a convolution too, by the filters turned round."""
    margins = [((size - 1) * gap - a, 0, (size - 1) * gap - b) for size, _, gap, a, b in slides]
    if not g.size or any(slide[1] > 1 for slide in slides) or min(map(min, margins)) < 0:
        return s.expand(site, g, filters, slides=slides, shape=shape)
    turned = filters.sliced(tuple([(n - 1, n, -1) for n in filters.shape[:2]])).permuted(
        (0, 1, 3, 2)
    )
    back: Any = tuple([(*slide[:3], a, b) for slide, (a, _, b) in zip(slides, margins)])
    return _convolved(s, padded(s, g, margins), g.shape, turned, back)


def _tiled(s: Scheduler, a: Array, b: Array, summed: int, label: str) -> Array:
    """`b` is a stack of matrices. `a` has its stack, then axes of rows, then some that are `summed`."""
    *batch, k, n = b.shape
    stack, inner, item = len(batch), len(a.shape) - summed, a.dtype.itemsize
    m, lanes = math.prod(a.shape[stack:inner]), vector_bytes() // item
    if not batch and m * n <= 64 * 128 and k >= 8 * _DEPTH:  # only the terms can be shared out
        size = a.shape[inner]
        if (parts := max(d for d in range(1, 17) if size % d == 0 and k // d >= _DEPTH)) > 1:
            a = s.reshaped(a, (*a.shape[:inner], parts, size // parts, *a.shape[inner + 1 :]))
            a = a.permuted((inner, *range(inner), *range(inner + 1, len(a.shape))))
            partial = _tiled(s, a, s.reshaped(b, (parts, k // parts, n)), summed, label)
            return reduced(s, "add", partial, (0,), partial.shape[1:])
    if b.term.strides[-1] != item and s.outer and _is_steady(s, b):
        b = s.outer.block.stored(b, any_layout=False)  # once, and not at each step of a loop

    vectors = 1 if n <= lanes else 2
    rows = 8 if vectors == 1 else 4 if -m % 4 + m // 10 < -m % 6 else 6
    width, depth = vectors * lanes, _share(k, _DEPTH)
    column_block = _share(n, _BLOCK_BYTES // (_DEPTH * item), width)
    a_columns = _offsets(a, inner, len(a.shape))
    packs_a = k > 32 and n >= 4 * width and abs(int(a_columns[1])) >= _FAR // 2
    b_row, b_column = b.term.strides[-2:]
    packs_b = b_column != item or n % width or (abs(b_row) >= _FAR // 2 and m > 4 * rows and k > 32)
    cycles = math.prod(batch) * m * max(n, width) * k // (2 * lanes)
    wanted = -(-min(cycles // TASK_CYCLES or 1, MOST_TASKS // 2) // math.prod(batch))
    if n > m:
        column_block = min(column_block, _share(n, max(n // wanted, 4 * width), width))
    wanted = -(-wanted // -(-n // column_block))
    row_block = _share(
        m, min(max(-(-m // wanted), 48 if packs_b else rows), _PACKED_ROWS if packs_a else m), rows
    )
    row_blocks = -(-m // row_block)
    blocks = row_blocks * -(-n // column_block)

    a_rows = _offsets(a, stack, inner)
    tables = [
        _offsets(a, 0, stack),
        _offsets(b, 0, stack),
        np.append(a_rows, [a_rows[-1]] * rows),
        a_columns,
        np.arange(depth) * rows * item,
    ]
    starts = 8 * np.cumsum([len(Tiling._fields), *map(len, tables[:-1])])
    result = s.block.new((*a.shape[:inner], n + -n % width), a.dtype)  # whole tiles are stored
    each = (column_block + row_block * packs_a) * depth * item * bool(packs_a or packs_b)
    each += -each % 64
    tiling = Tiling(
        m, n, k, row_block, column_block, depth, row_blocks, blocks, b_row, b_column,
        result.shape[-1] * item, packs_a, bool(packs_b), each, *starts,
    )  # fmt: skip
    table = s.table(np.concatenate([tiling, *tables], dtype=np.int64))
    scratch = s.block.new((each * thread_count(),), dtypes.uint8)
    operands, tasks = list(map(place, (a, b, result, scratch, table))), math.prod(batch) * blocks
    routine = product, a.dtype, rows, vectors, lanes
    label = f"{label} {'x'.join(map(str, (*batch, m, k, n)))}"
    s.block.append(
        Call(
            [a.buffer, b.buffer],
            [result.buffer, scratch.buffer],
            routine,
            operands,
            label,
            cycles,
            tasks,
        )
    )
    return result.part(inner, 0, n)


def _is_steady(s: Scheduler, b: Array) -> bool:
    return b.buffer in s.steady and b.size * b.dtype.itemsize <= b.buffer.size


def _share(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts that are no larger than `most`, rounded up to a multiple."""
    size = -(-total // -(-total // most))
    return size + -size % multiple


def _offsets(view: Array, start: int, stop: int) -> np.ndarray:
    """Where each index on some axes is, in row-major order."""
    offsets = np.zeros(1, np.int64)
    for n, stride in zip(view.shape[start:stop], view.term.strides[start:stop]):
        offsets = (offsets[:, None] + np.arange(n) * stride).ravel()
    return offsets
