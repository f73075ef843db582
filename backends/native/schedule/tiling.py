"""How a product is cut into tiles for the registers, blocks for the caches and tasks for threads.

Only the depth of a block decides the order of the sums, and that does not depend on the threads.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from unified_api.backends.native.ir.loop_nests import Tile, Tiling
from unified_api.backends.native.schedule.loop_planning import TASK_CYCLES
from unified_api.core import DType, Ints

DEPTH = 256  # terms at a time, for which a few rows of `a` fit the first cache
_BLOCK_BYTES = 1 << 18  # of `b` at a time, which fit the second
_PACKED_ROWS = 516
FAR = 512  # bytes between rows from which they crowd into a few sets of the first cache

Axes = tuple[tuple[int, int], ...]  # sizes and strides


class Product(NamedTuple):
    """What the routine is compiled for, what it is told, and what running it takes."""

    tile: Tile
    packers: tuple[str, ...]
    table: np.ndarray
    tasks: int
    scratch: int
    cycles: int


@functools.lru_cache(maxsize=64)
def tiled(
    stacks: tuple[Axes, Axes], rows: Axes, terms: Axes, n: int, b_strides: Ints, dtype: DType,
    vector_bytes: int, threads: int,
) -> Product:  # fmt: skip
    """`rows` and `terms` are the axes of a matrix of `a`. Those of `b` have `n` columns."""
    a_rows, a_columns = _offsets(rows), _offsets(terms)
    b_row, b_column = b_strides
    a_batches, b_batches = map(_offsets, stacks)
    m, k, count, item = len(a_rows), len(a_columns), len(a_batches), dtype.itemsize
    lanes = vector_bytes // item
    is_six = -m % 6 <= -m % 4 + m // 10  # six rows are faster, unless too many would be wasted
    tile = Tile(dtype, 8, 1, lanes) if n <= lanes else Tile(dtype, 6 if is_six else 4, 2, lanes)
    depth, whole = _share(k, DEPTH), n - n % tile.width

    is_far = k > 32 and abs(a_columns[1]) >= FAR and (np.diff(a_rows) == item).all()
    packs_a = bool(is_far) and n >= 4 * tile.width
    is_reused = m > (4 if not b_row % FAR else 16) * tile.rows and k > 32 and abs(b_row) >= FAR
    packs_b = b_column != item or whole < n or is_reused
    way = "rows" if b_column == item else "columns" if b_row == item and k >= lanes else ""
    unpacked = whole if way else 0
    needed = {"a": packs_a, way: packs_b and unpacked, "rest": unpacked < n}

    cycles = count * m * (n + -n % tile.width) * k // (2 * lanes)
    threads = max(1, min(threads, cycles // TASK_CYCLES))

    widest = _BLOCK_BYTES // (DEPTH * item)

    def time(block: Ints) -> float:
        height, width = block
        reads = height * (packs_a + -(-width // widest)) + 2 * width * packs_b
        each = height * width / (2 * lanes) + reads / 2
        tasks = count * -(-m // height) * -(-n // width)
        return each * (-(-tasks // threads) + 0.1 * (threads > 1))  # a thread may be held up

    def sizes(total: int, most: int, unit: int) -> Iterable[int]:
        counts = range(1, 4 * threads + 1)
        return dict.fromkeys(_share(total, min(most, -(-total // parts)), unit) for parts in counts)

    heights = sizes(m, _PACKED_ROWS if packs_a else m, tile.rows)
    height, width = min(itertools.product(heights, sizes(n, n, tile.width)), key=time)

    tables = [
        a_batches,
        b_batches,
        np.append(a_rows, [a_rows[-1]] * tile.rows),
        a_columns,
        np.arange(depth) * tile.rows * item,
    ]
    starts = 8 * np.cumsum([len(Tiling._fields), *map(len, tables[:-1])])
    panels = _share(width, widest, tile.width)
    scratch = (panels + height * packs_a) * depth * item * (packs_a or packs_b)
    scratch += -scratch % 64
    row_blocks = -(-m // height)
    blocks = row_blocks * -(-n // width)
    c_row = (n + -n % tile.width) * item
    tiling = Tiling(
        m, n, k, height, width, depth, panels, row_blocks, blocks, b_row, b_column, c_row,
        packs_b, unpacked, panels * depth * item * packs_a, scratch, *starts,
    )  # fmt: skip
    table = np.concatenate([tiling, *tables], dtype=np.int64)
    return Product(tile, tuple(filter(needed.get, needed)), table, count * blocks, scratch, cycles)


def _share(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts of at most `most`, rounded up to a multiple."""
    size = math.ceil(total / math.ceil(total / most))
    return size + -size % multiple


def _offsets(axes: Axes) -> np.ndarray:
    """Where each index on some axes is, in row-major order."""
    offsets = np.zeros(1, np.int64)
    for size, stride in axes:
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    return offsets
