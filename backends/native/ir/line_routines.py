"""Descriptions of the routines that work on whole lines: folds, sorts and Fourier transforms.

A *line* is the elements along one axis of an array, at a fixed index on every other axis. Each
routine has a description, which holds all that its code depends on, and a tuple of operands. Sizes
and strides are operands, so a few routines serve arrays of all shapes. Strides are in bytes.
"""

import enum
from typing import Annotated, Any, NamedTuple, TypeAlias

from unified_api.core import DType

# The two kinds of operand. A rule gives a view or an integer, and an emitter gets an IR value.
Address: TypeAlias = Annotated[Any, "address"]
Word: TypeAlias = Annotated[Any, "word"]

MAX_BLOCK_LINES = 2048  # the most lines whose states `Walk.BLOCKS` keeps on the stack
MAX_RANKED_LENGTH = 256  # the longest line whose keys a sort by rank keeps on the stack
NETWORK_VECTORS = 8  # a quicksort ends with a sorting network on this many vectors
UNROLLED_RADICES = (2, 3, 4, 5, 7, 8)
ANY_ODD_RADIX = 0  # stands for all the other radices, which share one loop
MAX_RADIX = 100  # beyond this, Bluestein's algorithm is faster than that loop


class Walk(enum.StrEnum):
    """The order in which a fold goes through its elements."""

    CHAINS = enum.auto()  # a few lines at a time, each from end to end in a lane of a register
    BLOCKS = enum.auto()  # one step at a time for many lines, which lie side by side in memory
    VECTORS = enum.auto()  # one contiguous line, a vector at a time; only for `argmax` and `argmin`


class Fold(NamedTuple):
    """The routine that combines the elements of each line from first to last."""

    combine: str  # "add", "multiply", "argmax" or "argmin"
    dtype: DType
    state_dtype: DType  # the real dtype of a running total, or the dtype of an index
    keeps_all: bool  # whether to store every running total, or only the last
    walk: Walk
    lanes: int


class FoldOperands(NamedTuple):
    """The operands of a `Fold`. Source and target have the shape `(outer, length, lines)`."""

    source: Address
    target: Address
    tasks: Word
    outer: Word
    length: Word  # at least 2
    lines: Word
    block_lines: Word  # how many of the `lines` are folded together
    source_outer_stride: Word
    source_step: Word
    source_line_stride: Word
    target_outer_stride: Word
    target_step: Word
    target_line_stride: Word


class SortMethod(enum.StrEnum):
    """The algorithms that `codegen/emit_sorting.py` describes."""

    RANKS = enum.auto()  # for short lines
    QUICKSORT = enum.auto()  # for wide values that need no indices
    RADIX = enum.auto()  # or merges, if a line turns out to have few runs


class Sort(NamedTuple):
    """The routine that sorts contiguous lines in place, stably and with NaN last."""

    dtype: DType
    with_indices: bool  # whether it also gives each element's original position
    method: SortMethod
    lanes: int  # how many ranks to count at a time, or how many values to partition


class SortOperands(NamedTuple):
    """The operands of a `Sort`."""

    values: Address
    indices: Address
    spare_values: Address  # scratch memory, with `spare_length` entries for each task
    spare_indices: Address
    permutations: Address  # for a quicksort
    tasks: Word
    lines: Word
    length: Word
    spare_length: Word  # one line, or for a quicksort two lines and two networks


class TopK(NamedTuple):
    """The routine that finds the positions of the `k` largest elements of contiguous lines."""

    dtype: DType
    lanes: int  # how many elements to test at a time
    candidate_sort: Sort


class TopKOperands(NamedTuple):
    """The operands of a `TopK`."""

    source: Address
    target: Address
    keys: Address  # scratch memory, with twice `capacity + lanes` entries for each task
    indices: Address  # likewise
    tasks: Word
    lines: Word
    length: Word
    line_stride: Word
    k: Word
    capacity: Word  # how many candidates to collect before sorting them


class TableSearch(NamedTuple):
    """The routine for `searchsorted`, which runs `lanes` binary searches at a time."""

    dtype: DType
    side: str
    lanes: int


class TableSearchOperands(NamedTuple):
    """The operands of a `TableSearch`. The three arrays are contiguous and not empty."""

    table: Address
    queries: Address
    target: Address
    tasks: Word
    table_length: Word
    query_count: Word


class SignalLayout(enum.StrEnum):
    """What is contiguous in a batch of complex lines.

    In the layouts with *pairs*, the two parts of each number are neighbours, in either order.
    """

    ACROSS = enum.auto()  # the same element of successive lines
    ACROSS_PAIRS = enum.auto()
    ALONG = enum.auto()  # successive elements of one line
    ALONG_PAIRS = enum.auto()


class FourierBatch(NamedTuple):
    """The routine for the forward Fourier transform of each line, with a line in each lane."""

    dtype: DType  # of the real and imaginary parts
    lanes: int
    source_layout: SignalLayout
    target_layout: SignalLayout
    radices: tuple[int, ...]  # the different radices of all the passes but the last
    last_radix: int
    has_factors: bool  # whether each result has a factor of its own, in place of the one scale


class FourierOperands(NamedTuple):
    """The operands of a `FourierBatch`. Source and target have the shape `(outer, length, lines)`.

    A *group* is the lines that are transformed together, which fill `width` vectors.
    """

    source_real: Address
    source_imag: Address
    target_real: Address
    target_imag: Address
    scratch: Address  # two buffers for each thread, or just two if there is one task
    passes: Address  # a `FourierPass` for each pass
    twiddles: Address
    factors: Address  # the scale, or for each group its factors, laid out like a buffer
    tasks: Word
    outer: Word
    length: Word
    lines: Word
    groups: Word  # how many groups cover the `lines`
    width: Word
    buffer_bytes: Word
    source_outer_stride: Word
    source_stride: Word  # between lines or between points, whichever are not contiguous
    target_outer_stride: Word
    target_stride: Word


class FourierPass(NamedTuple):
    """A pass that turns each transform of `radix * remaining` points into `radix` shorter ones."""

    radix: Word
    remaining: Word  # 1 in the last pass
    run_bytes: Word  # the size of the consecutive points of a buffer that share their twiddles
    twiddle_offset: Word


LineRoutine: TypeAlias = Fold | Sort | TopK | TableSearch | FourierBatch
