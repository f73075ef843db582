"""Plans a matrix product `a @ b`: tiles for the registers, blocks for caches, tasks for threads.

The method and its terms are those of GotoBLAS and BLIS. The *depth* is the axis of length `k` that
is summed. To *pack* a block is to copy it into scratch memory in the order that the tiles read it.

A *tile* is the part of the result that is accumulated in registers. Each task computes one *block*
of tiles, in *passes* that each cover a range of the depth and of the columns. Only the depth of a
pass decides the order of the sums, and it does not depend on the number of threads.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from unified_api.backends.native.ir.rounding import ceil_div, round_up
from unified_api.backends.native.ir.routines import MatmulParameters, Packing, Tile, TiledMatmul
from unified_api.backends.native.ir.target import MIN_TASK_CYCLES, WORD_BYTES
from unified_api.backends.shared.passes.liveness import ALIGNMENT
from unified_api.core import DType, Ints

MAX_PASS_DEPTH = 256  # so that the rows of `a` for one tile fit the L1 cache
_MAX_PASS_B_BYTES = 1 << 18  # so that the part of `b` for one pass fits the L2 cache
_MAX_PACKED_A_ROWS = 516  # bounds the scratch memory; a multiple of both 4 and 6 rows of a tile
# Rows at least this many bytes apart crowd into few cache sets, worst of all at a multiple of it.
CACHE_CONFLICT_STRIDE = 512

# Packing a matrix whose strides are that large pays only if its depth exceeds the first number
# below. The other numbers say how many tiles must reuse the packed copy.
_MAX_UNPACKED_DEPTH = 32
_PACK_A_REUSE = 4
_PACK_B_REUSE = 16
_PACK_B_REUSE_WITH_CONFLICTS = 4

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
    a_batch_offsets = _offsets(operands.a_batch)
    a_row_offsets = _offsets(operands.a_rows)
    a_column_offsets = _offsets(operands.a_columns)
    batch = len(a_batch_offsets)
    m, k, n = len(a_row_offsets), len(a_column_offsets), operands.n
    itemsize = operands.dtype.itemsize

    tile = _choose_tile(m, n, operands.dtype, vector_bytes)
    padded_n = round_up(n, tile.width)
    cycles = batch * m * padded_n * k // (_FMAS_PER_CYCLE * tile.lanes)
    threads = max(1, min(threads, cycles // MIN_TASK_CYCLES))

    packs_a = _should_pack_a(a_row_offsets, a_column_offsets, n, tile)
    b_packings, first_element_column = _choose_b_packings(operands, m, k, tile)
    packs_b = bool(b_packings)
    packings = (Packing.A, *b_packings) if packs_a else b_packings

    block_rows, block_columns = _choose_block(
        batch, m, n, tile, threads, packs_a=packs_a, packs_b=packs_b
    )
    row_blocks = ceil_div(m, block_rows)
    blocks = row_blocks * ceil_div(n, block_columns)
    pass_depth = _even_part(k, MAX_PASS_DEPTH)
    pass_columns = _even_part(block_columns, _max_pass_columns(tile), tile.width)

    # A thread's scratch memory holds the packed `b`, and then the packed `a`. Room for `b` is kept
    # even if only `a` is packed, since a `packed_a_offset` of 0 means that `a` is not packed.
    packed_b_bytes = pass_columns * pass_depth * itemsize if packings else 0
    packed_a_bytes = block_rows * pass_depth * itemsize if packs_a else 0
    scratch_per_thread = round_up(packed_b_bytes + packed_a_bytes, ALIGNMENT)

    arrays = {
        "a_batch_offsets": a_batch_offsets,
        "b_batch_offsets": _offsets(operands.b_batch),
        # The last tile may reach past the last row, and then repeats that row.
        "a_row_offsets": np.append(a_row_offsets, [a_row_offsets[-1]] * tile.rows),
        "a_column_offsets": a_column_offsets,
        "packed_a_column_offsets": np.arange(pass_depth) * tile.rows * itemsize,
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
        b_row_stride=operands.b_row_stride,
        b_column_stride=operands.b_column_stride,
        c_row_stride=padded_n * itemsize,
        packs_b=int(packs_b),
        first_element_column=first_element_column,
        packed_a_offset=packed_b_bytes if packs_a else 0,
        scratch_per_thread=scratch_per_thread,
        **{name: WORD_BYTES * start for name, start in zip(arrays, starts)},
    )
    return MatmulPlan(
        routine=TiledMatmul(tile, packings),
        table=np.concatenate([parameters, *arrays.values()], dtype=np.int64),
        tasks=batch * blocks,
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


def _should_pack_a(row_offsets: np.ndarray, column_offsets: np.ndarray, n: int, tile: Tile) -> bool:
    """Return whether `a` is transposed, with columns far apart, and is reused enough to pack."""
    if len(column_offsets) <= _MAX_UNPACKED_DEPTH or n < _PACK_A_REUSE * tile.width:
        return False
    if abs(column_offsets[1]) < CACHE_CONFLICT_STRIDE:
        return False
    return bool((np.diff(row_offsets) == tile.dtype.itemsize).all())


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
        if packs_b:
            reads += _PACK_B_READS * columns
        task_cycles = rows * columns / (_FMAS_PER_CYCLE * tile.lanes) + reads / _READS_PER_CYCLE
        tasks = batch * ceil_div(m, rows) * ceil_div(n, columns)
        waiting = _STRAGGLER_TASKS if threads > 1 else 0
        return task_cycles * (ceil_div(tasks, threads) + waiting)

    def candidates(total: int, limit: int, multiple: int) -> Iterable[int]:
        """Return the sizes to try for a block's side, by cutting `total` into 1, 2, ... parts."""
        counts = range(1, _MAX_PARTS_PER_THREAD * threads + 1)
        limits = [min(limit, ceil_div(total, count)) for count in counts]
        return dict.fromkeys(_even_part(total, x, multiple) for x in limits)

    heights = candidates(m, _MAX_PACKED_A_ROWS if packs_a else m, tile.rows)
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


def _offsets(axes: StridedAxes) -> np.ndarray:
    """Return the offset in bytes of each index on some axes, in row-major order."""
    offsets = np.zeros(1, np.int64)
    for size, stride in axes:
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    return offsets
