"""Plans a matrix product `a @ b`: tiles for the registers, blocks for caches, tasks for threads.

The method and its terms are those of GotoBLAS and BLIS. The *depth* is the axis of length `k` that
is summed. To *pack* a block is to copy it into scratch memory in the order that the tiles read it.

A *tile* is the part of the result that is accumulated in registers. A task computes one or more
*blocks* of tiles, in *passes* that each cover a range of the depth and of the columns. Only the
depth of a pass decides the order of the sums, and it does not depend on the number of threads.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from unified_api.backends.native.ir.rounding import ceil_div, round_up
from unified_api.backends.native.ir.routines import (
    MAX_PASS_DEPTH,
    MAX_PASS_ROWS,
    MatmulParameters,
    Packing,
    Tile,
    TiledMatmul,
)
from unified_api.backends.native.ir.target import MIN_TASK_CYCLES, WORD_BYTES
from unified_api.backends.shared.passes.liveness import ALIGNMENT
from unified_api.core import DType, Ints

_MAX_PASS_B_BYTES = 1 << 18  # so that the part of `b` for one pass fits the L2 cache
# Rows at least this many bytes apart crowd into few cache sets, worst of all at a multiple of it.
CACHE_CONFLICT_STRIDE = 512

# Packing a matrix whose strides are that large pays only if its depth exceeds the first number
# below. The other numbers say how many tiles must reuse the packed copy.
_MAX_UNPACKED_DEPTH = 32
_PACK_A_REUSE = 4
_PACK_B_REUSE = 16
_PACK_B_REUSE_WITH_CONFLICTS = 4

# A product *streams* if the depth is the outer axis of both operands, they are too large for the
# caches, and their rows are too short for packing. The processor cannot foresee the tiles' strided
# reads, so the routine prefetches, and keeps its passes shallow enough for the L1 cache.
_MIN_STREAMED_BYTES = 1 << 20
_MAX_STREAMED_STRIDE = 512
_STREAMED_PASS_DEPTH = 64

# The model by which block sizes are compared.
_FMAS_PER_CYCLE = 2  # multiply-adds of whole vectors
_READS_PER_CYCLE = 2  # elements
_PACK_B_READS = 2  # the cost of packing an element of `b`, as a number of reads
_STRAGGLER_TASKS = 0.1  # the part of a task that others wait for, since a thread may be held up
_MAX_PARTS_PER_THREAD = 4  # along each axis of the result; finer cuts are not tried

StridedAxes: TypeAlias = tuple[tuple[int, int], ...]  # the size and the stride of each axis


class MatmulOperands(NamedTuple):
    """The layout of `a` and `b`. The rows and columns of `a` may each span several axes."""

    dtype: DType
    a_batch: StridedAxes
    a_rows: StridedAxes
    a_columns: StridedAxes
    b_batch: StridedAxes
    b_row_stride: int
    b_column_stride: int
    n: int  # the columns of `b`


class MatmulPlan(NamedTuple):
    """A routine, the table of sizes and offsets that it reads, and what running it takes."""

    routine: TiledMatmul
    table: np.ndarray
    tasks: int
    scratch_per_thread: int  # in bytes
    cycles: int


@functools.lru_cache(maxsize=64)
def plan_matmul(operands: MatmulOperands, vector_bytes: int, threads: int) -> MatmulPlan:
    """Plan a product whose result is row-major, with its rows padded to whole tiles."""
    batch, m, k = map(_size, (operands.a_batch, operands.a_rows, operands.a_columns))
    n = operands.n
    itemsize = operands.dtype.itemsize

    tile = _choose_tile(m, n, operands.dtype, vector_bytes)
    padded_n = round_up(n, tile.width)
    cycles = batch * m * padded_n * k // (_FMAS_PER_CYCLE * tile.lanes)
    threads = max(1, min(threads, cycles // MIN_TASK_CYCLES))

    streams = _streams(operands, batch, k)
    packs_a = not streams and _should_pack_a(operands, k, tile)
    b_packings, first_element_column = _choose_b_packings(operands, m, k, tile)
    packs_b = bool(b_packings)
    packings = (Packing.A, *b_packings) if packs_a else b_packings

    block_rows, block_columns = _choose_block(
        batch, m, n, tile, threads, packs_a=packs_a, packs_b=packs_b
    )
    row_blocks = ceil_div(m, block_rows)
    blocks = row_blocks * ceil_div(n, block_columns)
    all_blocks = batch * blocks
    # Claiming a task takes as long as multiplying two small matrices.
    tasks = min(all_blocks, _MAX_PARTS_PER_THREAD * cycles // MIN_TASK_CYCLES) if threads > 1 else 1
    blocks_per_task = ceil_div(all_blocks, tasks)
    pass_depth = _even_part(k, _STREAMED_PASS_DEPTH if streams else MAX_PASS_DEPTH)
    if Packing.B_COLUMNS in packings:
        # This packing transposes whole squares, so the last pass must be as deep as a square too.
        while 0 < k % pass_depth < tile.lanes:
            pass_depth -= 1
    pass_columns = _even_part(block_columns, _max_pass_columns(tile), tile.width)

    # A thread's scratch memory holds the packed `b`, and then the packed `a`. Room for `b` is kept
    # even if only `a` is packed, since a `packed_a_offset` of 0 means that `a` is not packed.
    packed_b_bytes = pass_columns * pass_depth * itemsize if packings else 0
    packed_a_bytes = block_rows * pass_depth * itemsize if packs_a else 0
    scratch_per_thread = round_up(packed_b_bytes + packed_a_bytes, ALIGNMENT)

    _, a_column_stride = _merged(operands.a_columns)[-1]
    tiles = ceil_div(block_rows, tile.rows) * ceil_div(block_columns, tile.width)
    packed_sliver_bytes = pass_depth * tile.rows * itemsize if packs_a else 0
    arrays: dict[str, Sequence[int]] = {
        "packed_a_column_offsets": range(0, packed_sliver_bytes, tile.rows * itemsize),
        "a_batch_axes": _encoded(operands.a_batch),
        "b_batch_axes": _encoded(operands.b_batch),
        "a_row_axes": _encoded(operands.a_rows),
        "a_column_axes": _encoded(operands.a_columns),
    }
    starts = itertools.accumulate(map(len, arrays.values()), initial=len(MatmulParameters._fields))
    parameters = MatmulParameters(
        m=m,
        n=n,
        k=k,
        block_rows=block_rows,
        block_columns=block_columns,
        pass_depth=pass_depth,
        pass_columns=pass_columns,
        row_blocks=row_blocks,
        blocks=blocks,
        all_blocks=all_blocks,
        blocks_per_task=blocks_per_task,
        b_row_stride=operands.b_row_stride,
        b_column_stride=operands.b_column_stride,
        c_row_stride=padded_n * itemsize,
        packs_b=int(packs_b),
        first_element_column=first_element_column,
        packed_a_offset=packed_b_bytes if packs_a else 0,
        scratch_per_thread=scratch_per_thread,
        a_column_stride=a_column_stride,
        a_prefetch_bytes=ceil_div(pass_depth * a_column_stride, tiles),
        b_prefetch_bytes=ceil_div(pass_depth * operands.b_row_stride, tiles),
        **{name: WORD_BYTES * start for name, start in zip(arrays, starts)},
    )
    return MatmulPlan(
        routine=TiledMatmul(tile, packings, prefetches=streams),
        table=np.fromiter(itertools.chain(parameters, *arrays.values()), np.int64),
        tasks=ceil_div(all_blocks, blocks_per_task),
        scratch_per_thread=scratch_per_thread,
        cycles=cycles,
    )


def _choose_tile(m: int, n: int, dtype: DType, vector_bytes: int) -> Tile:
    """Return a tile of 8 to 12 accumulators, which with their operands fit 16 vector registers."""
    lanes = vector_bytes // dtype.itemsize
    if n <= lanes:
        return Tile(dtype, rows=8, vectors=1, lanes=lanes)
    # Tiles of six rows are faster than tiles of four, even if their padding adds a tenth more rows.
    prefers_six = round_up(m, 6) <= round_up(m, 4) + m // 10
    return Tile(dtype, rows=6 if prefers_six else 4, vectors=2, lanes=lanes)


def _streams(operands: MatmulOperands, batch: int, k: int) -> bool:
    """Return whether the product streams, as `a.mT @ b` does for tall, narrow `a` and `b`."""
    (_, a_stride), *other_axes = _merged(operands.a_columns)
    strides = a_stride, operands.b_row_stride
    if other_axes or k <= _STREAMED_PASS_DEPTH or batch * k * sum(strides) < _MIN_STREAMED_BYTES:
        return False
    itemsize = operands.dtype.itemsize
    has_rows = _has_contiguous_columns(operands) and operands.b_column_stride == itemsize
    return has_rows and all(itemsize < stride <= _MAX_STREAMED_STRIDE for stride in strides)


def _has_contiguous_columns(operands: MatmulOperands) -> bool:
    """Return whether `a` is transposed, so that its rows are neighbours in memory."""
    (size, stride), *other_axes = _merged(operands.a_rows)
    return not other_axes and (size == 1 or stride == operands.dtype.itemsize)


def _should_pack_a(operands: MatmulOperands, k: int, tile: Tile) -> bool:
    """Return whether `a` is transposed, with columns far apart, and is reused enough to pack."""
    if k <= _MAX_UNPACKED_DEPTH or operands.n < _PACK_A_REUSE * tile.width:
        return False
    _, column_stride = _merged(operands.a_columns)[-1]
    return abs(column_stride) >= CACHE_CONFLICT_STRIDE and _has_contiguous_columns(operands)


def _choose_b_packings(
    operands: MatmulOperands, m: int, k: int, tile: Tile
) -> tuple[tuple[Packing, ...], int]:
    """Return the packings of `b`, and the first column that only `B_ELEMENTS` could pack.

    There are no packings if the tiles should read `b` where it is.
    """
    n = operands.n
    row_stride = operands.b_row_stride
    itemsize = tile.dtype.itemsize
    whole_tile_columns = n - n % tile.width
    if operands.b_column_stride == itemsize:
        by_vectors = Packing.B_ROWS
        conflicts = row_stride % CACHE_CONFLICT_STRIDE == 0
        min_reuse = _PACK_B_REUSE_WITH_CONFLICTS if conflicts else _PACK_B_REUSE
        is_scattered = k > _MAX_UNPACKED_DEPTH and abs(row_stride) >= CACHE_CONFLICT_STRIDE
        repays_packing = is_scattered and m > min_reuse * tile.rows
        if whole_tile_columns == n and not repays_packing:
            return (), n
    elif row_stride == itemsize and k >= tile.lanes:
        by_vectors = Packing.B_COLUMNS
    else:
        return (Packing.B_ELEMENTS,), 0
    packings = [by_vectors] if whole_tile_columns else []
    if whole_tile_columns < n:
        packings.append(Packing.B_ELEMENTS)
    return tuple(packings), whole_tile_columns


def _choose_block(
    batch: int, m: int, n: int, tile: Tile, threads: int, *, packs_a: bool, packs_b: bool
) -> Ints:
    """Return the rows and columns of the block of the result that one task computes."""
    max_pass_columns = _max_pass_columns(tile)

    def time(block: Ints) -> float:
        """Estimate the cycles until the last thread is done, for each unit of depth."""
        rows, columns = block
        reads = rows * ceil_div(columns, max_pass_columns)
        if packs_a:
            reads += rows
        # Each block brings its columns of `b` into the cache anew, even if it does not pack them.
        reads += _PACK_B_READS * columns if packs_b else columns
        task_cycles = rows * columns / (_FMAS_PER_CYCLE * tile.lanes) + reads / _READS_PER_CYCLE
        tasks = batch * ceil_div(m, rows) * ceil_div(n, columns)
        waiting = _STRAGGLER_TASKS if threads > 1 else 0
        return task_cycles * (ceil_div(tasks, threads) + waiting)

    def candidates(total: int, limit: int, multiple: int) -> Iterable[int]:
        """Return the sizes to try for a block's side, by cutting `total` into 1, 2, ... parts."""
        counts = range(1, _MAX_PARTS_PER_THREAD * threads + 1)
        limits = [min(limit, ceil_div(total, count)) for count in counts]
        return dict.fromkeys(_even_part(total, x, multiple) for x in limits)

    heights = candidates(m, MAX_PASS_ROWS if packs_a else m, tile.rows)
    widths = candidates(n, n, tile.width)
    return min(itertools.product(heights, widths), key=time)


def _max_pass_columns(tile: Tile) -> int:
    """Return the most columns of `b` that one pass can keep in the L2 cache."""
    return _MAX_PASS_B_BYTES // (MAX_PASS_DEPTH * tile.dtype.itemsize)


def _even_part(total: int, limit: int, multiple: int = 1) -> int:
    """Cut `total` into the fewest equal parts of at most `limit`, and return their size.

    The size is then rounded up to a multiple of `multiple`.
    """
    parts = ceil_div(total, limit)
    return round_up(ceil_div(total, parts), multiple)


def _size(axes: StridedAxes) -> int:
    return math.prod([size for size, _ in axes])


def _merged(axes: StridedAxes) -> StridedAxes:
    """Return the fewest axes, but at least one, that give the same offsets in the same order."""
    merged = [(1, 0)]
    for size, stride in axes:
        if size == 1:
            continue
        outer_size, outer_stride = merged[-1]
        if outer_size == 1 or outer_stride == size * stride:
            merged[-1] = outer_size * size, stride
        else:
            merged.append((size, stride))
    return tuple(merged)


def _encoded(axes: StridedAxes) -> list[int]:
    """Return a list of axes in the form that `MatmulParameters` describes."""
    merged = _merged(axes)
    return [len(merged), *itertools.chain(*reversed(merged))]
