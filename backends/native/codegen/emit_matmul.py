"""Emits the tiled routine for `c = a @ b`, which serves products and convolutions of any layout.

The method and its terms are those of GotoBLAS and BLIS. A *tile* of `c` stays in registers while a
*sliver* of `a` (as many rows as the tile) meets a *panel* of `b` (as many columns as the tile). The
*depth* is the summed axis. To *pack* a block is to copy it into scratch memory, sliver by sliver or
panel by panel, in the order that the tiles read it.

Arrays of offsets say where each row and column of `a` is, so `a` can also be the patches of an
image. Those arrays and all the sizes are in a *table* that the routine is given. Each *stage*, a
packing or the multiplication, is a helper function that all the products of a module share.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from unified_api.backends.native.codegen.builder import (
    INT,
    VOID,
    WORD,
    FunctionBuilder,
    IRType,
    IRValue,
    type_of,
)
from unified_api.backends.native.ir.routines import MatmulParameters, Packing, Tile, TiledMatmul
from unified_api.backends.native.ir.target import WORD_BYTES

# The arguments of `llvm.prefetch` that mean: for writing, kept in every cache, and data.
_PREFETCH_FOR_WRITE = (1, 3, 1)


class _MatmulPass(NamedTuple):
    """One pass of a task: rows `m0:m1` and columns `n0:n1` of `c`, over `depth` terms from `k0`."""

    table: IRValue
    a: IRValue  # the start of this task's matrix
    b: IRValue  # row `k0` of this task's matrix
    c: IRValue  # the start of this task's matrix
    scratch: IRValue  # this thread's scratch memory, which starts with the packed `b`
    m0: IRValue
    m1: IRValue
    n0: IRValue
    n1: IRValue
    k0: IRValue
    depth: IRValue

    def parameter(self, name: str) -> IRValue:
        return _parameter(self.table, name)


_Stage: TypeAlias = Callable[[FunctionBuilder, _MatmulPass, Tile], None]


def _parameter(table: IRValue, name: str) -> IRValue:
    """Load one field of the `MatmulParameters` that start the table."""
    return table.word(MatmulParameters._fields.index(name)).load(WORD)


def _table_entry(table: IRValue, name: str, index: IRValue) -> IRValue:
    """Load one entry from the table's array of offsets that the field `name` locates."""
    return table.offset(_parameter(table, name)).word(index).load(WORD)


def emit_matmul(f: FunctionBuilder, routine: TiledMatmul) -> None:
    """Emit one task, which computes one block of one matrix of the batch."""
    tile, packings = routine
    a, b, c, scratch, table = f.operands(5)
    get = functools.partial(_parameter, table)
    matrix = f.task // get("blocks")
    block = f.task % get("blocks")
    m0 = block % get("row_blocks") * get("block_rows")
    n0 = block // get("row_blocks") * get("block_columns")
    m1 = (m0 + get("block_rows")).at_most(get("m"))
    n1 = (n0 + get("block_columns")).at_most(get("n"))
    a = a.offset(_table_entry(table, "a_batch_offsets", matrix))
    b = b.offset(_table_entry(table, "b_batch_offsets", matrix))
    c = c.offset(matrix * get("m") * get("c_row_stride"))
    scratch = scratch.offset(f.thread * get("scratch_per_thread"))
    with f.loop(0, get("k"), get("pass_depth")) as k:
        depth = (get("k") - k.index).at_most(get("pass_depth"))
        all_columns = _MatmulPass(
            table=table,
            a=a,
            b=b.offset(k.index * get("b_row_stride")),
            c=c,
            scratch=scratch,
            m0=m0,
            m1=m1,
            n0=n0,
            n1=n1,
            k0=k.index,
            depth=depth,
        )
        if Packing.A in packings:
            _call_stage(f, _pack_a, tile, all_columns)
        with f.loop(n0, n1, get("pass_columns")) as j:
            end = (j.index + get("pass_columns")).at_most(n1)
            some_columns = all_columns._replace(n0=j.index, n1=end)
            for packing in packings:
                if packing in _B_PACKERS:
                    # These ignore the tile's rows, so tiles of every height share their code.
                    _call_stage(f, _B_PACKERS[packing], tile._replace(rows=0), some_columns)
            _call_stage(f, _multiply, tile, some_columns)


def _call_stage(f: FunctionBuilder, stage: _Stage, tile: Tile, part: _MatmulPass) -> None:
    """Call a stage as a helper function, which the module defines once for each tile."""

    def body(*fields: IRValue) -> None:
        stage(fields[0].f, _MatmulPass(*fields), tile)

    f.call_outlined(f"{stage.__name__}.{'.'.join(map(str, tile))}", body, *part)


def _multiply(f: FunctionBuilder, part: _MatmulPass, tile: Tile) -> None:
    """Compute every tile of a pass. Whether `a` and `b` are packed is decided at run time."""
    itemsize = tile.dtype.itemsize
    vector = type_of(tile.dtype).with_lanes(tile.lanes)
    rows = range(tile.rows)
    packs_a = part.parameter("packed_a_offset").differs(0)
    packs_b = part.parameter("packs_b").differs(0)
    packed_columns = part.parameter("packed_a_column_offsets")
    unpacked_columns = part.parameter("a_column_offsets") + part.k0 * WORD_BYTES
    column_offsets = part.table.offset(packs_a.select(packed_columns, unpacked_columns))
    first_panel = packs_b.select(part.scratch, part.b.offset(part.n0 * itemsize))
    panel_stride = packs_b.select(part.depth, 1) * (tile.width * itemsize)
    b_row_stride = packs_b.select(tile.width * itemsize, part.parameter("b_row_stride"))
    c_row_stride = part.parameter("c_row_stride")
    last_row = part.parameter("m") - 1
    row_offsets = part.table.offset(part.parameter("a_row_offsets"))
    first_sliver = part.scratch.offset(part.parameter("packed_a_offset"))

    with f.loop(part.m0, part.m1, tile.rows, [first_sliver]) as i:
        (sliver,) = i.carried
        offsets = row_offsets.word(i.index)
        a_rows = []
        for r in rows:
            packed = sliver.offset(r * itemsize)
            unpacked = part.a.offset(offsets.word(r).load(WORD))
            a_rows.append(packs_a.select(packed, unpacked))
        i.carried = [sliver.offset(part.depth * (tile.rows * itemsize))]

        with f.loop(part.n0, part.n1, tile.width, [first_panel]) as j:
            (panel,) = j.carried
            c_rows = []
            for r in rows:  # a row past the last repeats it, and stores the same numbers again
                row = (i.index + r).at_most(last_row)
                c_rows.append(part.c.offset(row * c_row_stride + j.index * itemsize))
            for row in c_rows:
                hints = [f.constant(INT, n) for n in _PREFETCH_FOR_WRITE]
                f.call("llvm.prefetch.p0", VOID, row, *hints)
            totals = _microkernel(f, a_rows, column_offsets, panel, b_row_stride, part.depth, tile)
            j.carried = [panel.offset(panel_stride)]
            vector_offsets = [v * tile.lanes * itemsize for v in range(tile.vectors)]
            targets = [row.offset(offset) for row in c_rows for offset in vector_offsets]
            _store_tile(f, targets, totals, vector, adds=part.k0 > 0)


def _store_tile(
    f: FunctionBuilder, targets: list[IRValue], totals: list[IRValue], vector: IRType, adds: IRValue
) -> None:
    """Store a tile's vectors. If `adds` is true, add what the earlier passes have stored."""
    added = lambda: [target.load(vector) + total for target, total in zip(targets, totals)]
    for target, total in zip(targets, f.replace_if(adds, totals, added)):
        target.store(total)


def _microkernel(
    f: FunctionBuilder,
    a_rows: list[IRValue],
    column_offsets: IRValue,
    panel: IRValue,
    b_row_stride: IRValue,
    depth: IRValue,
    tile: Tile,
) -> list[IRValue]:
    """Multiply a sliver by a panel, and return the vectors of the tile, row by row."""
    scalar = type_of(tile.dtype)
    vector = scalar.with_lanes(tile.lanes)
    vector_bytes = tile.lanes * tile.dtype.itemsize
    zeros = [f.constant(vector, 0)] * (tile.rows * tile.vectors)
    with f.loop(0, depth, carried=[panel, *zeros]) as k:
        b_row, *totals = k.carried
        column = column_offsets.word(k.index).load(WORD)
        b_vectors = [b_row.offset(v * vector_bytes).load(vector) for v in range(tile.vectors)]
        next_b_row = b_row.offset(b_row_stride)
        old_totals = iter(totals)
        totals = []
        for a_row in a_rows:
            element = a_row.offset(column).load(scalar).splat(tile.lanes)
            totals += [f.intrinsic("fmuladd", element, b, next(old_totals)) for b in b_vectors]
        k.carried = [next_b_row, *totals]
    return totals


def _pack_a(f: FunctionBuilder, part: _MatmulPass, tile: Tile) -> None:
    """Pack a transposed `a`, in which one column of a sliver is contiguous."""
    itemsize = tile.dtype.itemsize
    scalar = type_of(tile.dtype)
    packed = part.scratch.offset(part.parameter("packed_a_offset"))
    first_row = part.a.offset(_table_entry(part.table, "a_row_offsets", part.m0))
    column_offsets = part.table.offset(part.parameter("a_column_offsets") + part.k0 * WORD_BYTES)
    rows = part.m1 - part.m0
    last_start = rows - tile.rows  # the last row at which a whole sliver fits
    with f.loop(0, part.depth) as k:
        source = first_row.offset(column_offsets.word(k.index).load(WORD))
        target = packed.offset(k.index * (tile.rows * itemsize))
        with f.when(last_start >= 0), f.loop(0, last_start + 1, tile.rows) as i:
            column = source.offset(i.index * itemsize).load(scalar.with_lanes(tile.rows))
            target.offset(i.index * part.depth * itemsize).store(column)
        # The leftover rows fill a last sliver, in which the last row is repeated.
        done = rows - rows % tile.rows
        with f.when(done < rows), f.loop(0, tile.rows) as r:
            row = (done + r.index).at_most(rows - 1)
            element = source.offset(row * itemsize).load(scalar)
            target.offset((done * part.depth + r.index) * itemsize).store(element)


def _modulo_width(columns: IRValue, tile: Tile) -> IRValue:
    """Return the non-negative remainder by the tile's width, which is a power of two."""
    return columns & (tile.width - 1)


def _end_of_whole_panels(part: _MatmulPass, tile: Tile) -> IRValue:
    """Return the column of `b` just past the last panel that this pass fills completely."""
    return part.n1 - _modulo_width(part.n1 - part.n0, tile)


def _packed_column(part: _MatmulPass, tile: Tile, column: IRValue) -> IRValue:
    """Return a pointer to the first element of a column in the packed `b`."""
    within_panel = _modulo_width(column, tile)
    panel_start = (column - part.n0 - within_panel) * part.depth
    return part.scratch.offset((panel_start + within_panel) * tile.dtype.itemsize)


def _pack_b_rows(f: FunctionBuilder, part: _MatmulPass, tile: Tile) -> None:
    """Pack the whole panels of a `b` whose rows are contiguous."""
    itemsize = tile.dtype.itemsize
    panel_row = type_of(tile.dtype).with_lanes(tile.width)
    end = _end_of_whole_panels(part, tile)
    row_stride = part.parameter("b_row_stride")
    with f.when(end > part.n0), f.loop(0, part.depth) as k, f.loop(part.n0, end, tile.width) as j:
        row = part.b.offset(k.index * row_stride + j.index * itemsize).load(panel_row)
        position = (j.index - part.n0) * part.depth + k.index * tile.width
        part.scratch.offset(position * itemsize).store(row)


def _pack_b_columns(f: FunctionBuilder, part: _MatmulPass, tile: Tile) -> None:
    """Pack the whole panels of a `b` whose columns are contiguous, by transposing squares."""
    itemsize = tile.dtype.itemsize
    lanes = tile.lanes
    vector = type_of(tile.dtype).with_lanes(lanes)
    end = _end_of_whole_panels(part, tile)
    column_stride = part.parameter("b_column_stride")
    with f.when(end > part.n0), f.loop(part.n0, end, lanes) as j, f.loop(0, part.depth, lanes) as k:
        first_row = k.index.at_most(part.depth - lanes)  # the last square may overlap another
        source = part.b.offset(j.index * column_stride + first_row * itemsize)
        target = _packed_column(part, tile, j.index).offset(first_row * (tile.width * itemsize))
        columns = [source.offset(column_stride * i).load(vector) for i in range(lanes)]
        for i, row in enumerate(_transposed(columns)):
            target.offset(i * tile.width * itemsize).store(row)


def _transposed(rows: list[IRValue]) -> list[IRValue]:
    """Transpose a square of vectors, by swapping the off-diagonal blocks of side 1, 2, 4, ..."""
    rows = list(rows)
    size = len(rows)
    side = 1
    while side < size:
        upper_lanes = [size + j - side if j & side else j for j in range(size)]
        lower_lanes = [j + side for j in upper_lanes]
        for i in range(size):
            if not i & side:
                upper, lower = rows[i], rows[i + side]
                rows[i] = upper.shuffle(upper_lanes, lower)
                rows[i + side] = upper.shuffle(lower_lanes, lower)
        side *= 2
    return rows


def _pack_b_elements(f: FunctionBuilder, part: _MatmulPass, tile: Tile) -> None:
    """Pack, element by element, the columns of `b` that the faster packings leave.

    The last column is repeated to fill its panel.
    """
    first = part.parameter("first_element_column").at_least(part.n0)
    row_stride = part.parameter("b_row_stride")
    with f.when(first < part.n1):
        padded_end = part.n1 + _modulo_width(part.n0 - part.n1, tile)
        with f.loop(first, padded_end) as j:
            column = j.index.at_most(part.n1 - 1)
            source = part.b.offset(column * part.parameter("b_column_stride"))
            target = _packed_column(part, tile, j.index)
            with f.loop(0, part.depth) as k:
                element = source.offset(k.index * row_stride).load(type_of(tile.dtype))
                target.offset(k.index * (tile.width * tile.dtype.itemsize)).store(element)


_B_PACKERS: dict[Packing, _Stage] = {
    Packing.B_ROWS: _pack_b_rows,
    Packing.B_COLUMNS: _pack_b_columns,
    Packing.B_ELEMENTS: _pack_b_elements,
}
