"""Descriptions of the routines, the functions of machine code that steps call.

A description is plain, hashable data that holds everything on which the code depends. So equal
descriptions share one compiled routine, and the scheduler needs nothing from the code generator.
To add a routine, describe it here and give it an emitter in `codegen/dispatch.py`.

Routines have the signature `(operands, task, thread) -> int64`, where `operands` points to an array
of words. Only the entry points among the `Builtin` routines take other parameters.
"""

import enum
from typing import NamedTuple, TypeAlias

from unified_api.backends.native.ir.factorizations import FactorizationRoutine
from unified_api.backends.native.ir.inlined_loops import InlinedLoop
from unified_api.backends.native.ir.line_routines import LineRoutine
from unified_api.backends.native.ir.loop_nests import ScheduledNest
from unified_api.core import DType


class Builtin(enum.StrEnum):
    """The routines that have no options. The emitter of each documents its operands."""

    # The copies, branches and loops of a step table.
    COPY = enum.auto()
    SET_WORD = enum.auto()
    SWAP_WORDS = enum.auto()
    JUMP_UNLESS = enum.auto()
    ADVANCE_LOOP = enum.auto()
    # The entry points, which Python or a new thread calls, and never a step.
    DRIVER = enum.auto()
    WORKER = enum.auto()


# The most terms of each sum, and the most rows of `a`, that a `TiledMatmul` takes at a time. With
# this depth, the rows of `a` for one tile fit the L1 cache. Every tile's height divides the rows.
MAX_PASS_DEPTH = 256
MAX_PASS_ROWS = 528


class Tile(NamedTuple):
    """The part of a matrix product's result that is accumulated in registers."""

    dtype: DType
    rows: int
    vectors: int  # the number of vector registers for each row
    lanes: int  # the number of elements in each vector

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class Packing(enum.StrEnum):
    """A way to copy a block of `a` or `b` into scratch memory, in the order that tiles read it."""

    A = enum.auto()  # for a transposed `a`
    B_ROWS = enum.auto()  # for a `b` whose rows are contiguous
    B_COLUMNS = enum.auto()  # for a `b` whose columns are contiguous
    B_ELEMENTS = enum.auto()  # for any other `b`, and for the last columns that fill no whole tile


class TiledMatmul(NamedTuple):
    """The routine for `c = a @ b`.

    Its operands are `a`, `b`, `c`, scratch memory, and a table that starts with `MatmulParameters`.
    Sizes and strides are in that table, so one routine serves products of all shapes.
    """

    tile: Tile
    packings: tuple[Packing, ...]
    prefetches: bool  # whether each pass fetches the operands of the next pass into the cache


class MatmulParameters(NamedTuple):
    """The first words of a `TiledMatmul`'s table. Strides and offsets are in bytes."""

    m: int  # `a` is m by k, and `b` is k by n
    n: int
    k: int
    block_rows: int  # the result is computed block by block
    block_columns: int
    pass_depth: int  # a task goes through its block in passes, over this much of k
    pass_columns: int  # and over this many of the block's columns
    row_blocks: int  # how many blocks cover the m rows
    blocks: int  # how many blocks cover one matrix of the batch
    all_blocks: int  # how many cover the whole batch
    blocks_per_task: int
    b_row_stride: int
    b_column_stride: int
    c_row_stride: int
    packs_b: int  # 1 or 0
    first_element_column: int  # where `Packing.B_ELEMENTS` takes over from the faster packings
    packed_a_offset: int  # within a thread's scratch memory, or 0 if `a` is not packed
    scratch_per_thread: int
    # If the routine prefetches: the stride of `a` along k, and how much each tile fetches.
    a_column_stride: int
    a_prefetch_bytes: int
    b_prefetch_bytes: int
    # The other fields say where something starts in the rest of the table. This is an array.
    packed_a_column_offsets: int
    # These are lists of axes: their number, and then each size and stride, from the innermost out.
    a_batch_axes: int
    b_batch_axes: int
    a_row_axes: int
    a_column_axes: int


Routine: TypeAlias = (
    ScheduledNest | InlinedLoop | TiledMatmul | LineRoutine | FactorizationRoutine | Builtin
)
