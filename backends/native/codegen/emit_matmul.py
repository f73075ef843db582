"""Emits the tiled routine for `c = a @ b`, which serves products and convolutions of any layout.

The method and its terms are those of GotoBLAS and BLIS. A *tile* of `c` stays in registers while a
*sliver* of `a` (as many rows as the tile) meets a *panel* of `b` (as many columns as the tile). The
*depth* is the summed axis. To *pack* a block is to copy it into scratch memory, sliver by sliver or
panel by panel, in the order that the tiles read it.

The rows of `a`, and its columns, may each span several axes, so `a` can also be the patches of an
image. Each pass first lists the offsets of its own rows and columns. The axes and all the sizes are
in a *table* that the routine is given. Each *stage*, a packing or the multiplication, is a helper
function that all the products of a module share.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from unified_api.backends.native.codegen import interrupts
from unified_api.backends.native.codegen.builder import (
    INT,
    VOID,
    WORD,
    FunctionBuilder,
    IRType,
    IRValue,
    type_of,
)
from unified_api.backends.native.codegen.interleaving import transposed_square
from unified_api.backends.native.ir.routines import (
    MAX_PASS_DEPTH,
    MAX_PASS_ROWS,
    MatmulParameters,
    Packing,
    Tile,
    TiledMatmul,
)
from unified_api.backends.native.ir.target import WORD_BYTES

# The arguments of `llvm.prefetch` that mean: for writing, kept in every cache, and data.
_PREFETCH_FOR_WRITE = (1, 3, 1)
_PREFETCH_FOR_READ = (0, 3, 1)
_CACHE_LINE_BYTES = 64
_MAX_AXES = 64  # NumPy's limit
_OFFSET_LANES = 8  # offsets are listed this many at a time, which is no less than a tile's rows


class _MatmulPass(NamedTuple):
    """One pass of a task: rows `m0:m1` and columns `n0:n1` of `c`, over `depth` terms from `k0`."""

    table: IRValue
    a: IRValue  # the start of this task's matrix
    b: IRValue  # row `k0` of this task's matrix
    c: IRValue  # the start of this task's matrix
    scratch: IRValue  # this thread's scratch memory, which starts with the packed `b`
    row_offsets: IRValue  # of the rows of `a` from `m0` on
    column_offsets: IRValue  # of the columns of `a` from `k0` on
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


def _table_part(table: IRValue, name: str) -> IRValue:
    """Return a pointer to the part of the table that the field `name` locates."""
    return table.offset(_parameter(table, name))


def _axis(axes: IRValue, position: IRValue | int) -> tuple[IRValue, IRValue]:
    """Load a size and a stride from a list of axes."""
    pair = axes.word(2 * position + 1)
    return pair.load(WORD), pair.word(1).load(WORD)


def _locate(index: IRValue, axes: IRValue, coordinates: IRValue) -> IRValue:
    """Return the offset of a row-major index on some axes, and store its coordinate on each."""
    f = index.f
    outermost = axes.load(WORD) - 1

    def split_off_inner_axes() -> list[IRValue]:
        with f.loop(0, outermost, carried=[index, f.constant(WORD, 0)]) as loop:
            rest, offset = loop.carried
            size, stride = _axis(axes, loop.index)
            coordinates.word(loop.index).store(rest % size)
            loop.carried = [rest // size, offset + rest % size * stride]
        return loop.carried

    rest, offset = f.replace_if(outermost > 0, [index, f.constant(WORD, 0)], split_off_inner_axes)
    coordinates.word(outermost).store(rest)
    _, stride = _axis(axes, outermost)
    return offset + rest * stride


def _list_offsets(offsets: IRValue, axes: IRValue, start: IRValue, count: IRValue) -> None:
    """Store the offsets of a range of indices, and then `_OFFSET_LANES` copies of the last offset.

    It goes in runs along the innermost axis. Between runs, the other axes turn like an odometer.
    """
    f = offsets.f
    coordinates = f.alloca(_MAX_AXES * WORD_BYTES)
    first_offset = f.call_outlined("locate", _locate, start, axes, coordinates)
    size, stride = _axis(axes, 0)
    lane_offsets = f.constant_vector(WORD, range(_OFFSET_LANES)) * stride
    done = f.new_label()
    initial = [f.constant(WORD, 0), first_offset, size - coordinates.load(WORD)]
    with f.endless_loop(initial) as runs:
        listed, offset, length = runs.carried
        with f.loop(0, length.at_most(count - listed), _OFFSET_LANES) as i:
            offsets.word(listed + i.index).store(lane_offsets + (offset + i.index * stride))
        f.jump_if(listed + length >= count, done)
        with f.loop(1, _MAX_AXES, carried=[offset + (length - size) * stride]) as axis:
            outer_size, outer_stride = _axis(axes, axis.index)
            coordinate = coordinates.word(axis.index).load(WORD) + 1
            wraps = coordinate.equals(outer_size)
            coordinates.word(axis.index).store(wraps.select(0, coordinate))
            axis.carried = [axis.carried[0] + wraps.select(1 - outer_size, 1) * outer_stride]
            axis.index = wraps.select(axis.index, _MAX_AXES)  # which ends the loop
        runs.carried = [listed + length, *axis.carried, size]
    f.start_block(done)
    offsets.word(count).store(offsets.word(count - 1).load(WORD).splat(_OFFSET_LANES))


def emit_matmul(f: FunctionBuilder, routine: TiledMatmul) -> None:
    """Emit one task, which computes some blocks. A block is part of one matrix of the batch."""
    a, b, c, scratch, table = f.operands(5)
    get = functools.partial(_parameter, table)
    scratch = scratch.offset(f.thread * get("scratch_per_thread"))
    row_offsets = f.alloca((MAX_PASS_ROWS + _OFFSET_LANES) * WORD_BYTES)
    column_offsets = f.alloca((MAX_PASS_DEPTH + _OFFSET_LANES) * WORD_BYTES)
    coordinates = f.alloca(_MAX_AXES * WORD_BYTES)
    first_block = f.task * get("blocks_per_task")
    end = (first_block + get("blocks_per_task")).at_most(get("all_blocks"))
    with f.loop(first_block, end) as blocks:
        matrix = blocks.index // get("blocks")
        block = blocks.index % get("blocks")
        m0 = block % get("row_blocks") * get("block_rows")
        n0 = block // get("row_blocks") * get("block_columns")
        a_offset, b_offset = (
            f.call_outlined("locate", _locate, matrix, _table_part(table, axes), coordinates)
            for axes in ("a_batch_axes", "b_batch_axes")
        )
        with f.loop(0, get("k"), get("pass_depth")) as k:
            all_columns = _MatmulPass(
                table=table,
                a=a.offset(a_offset),
                b=b.offset(b_offset + k.index * get("b_row_stride")),
                c=c.offset(matrix * get("m") * get("c_row_stride")),
                scratch=scratch,
                row_offsets=row_offsets,
                column_offsets=column_offsets,
                m0=m0,
                m1=(m0 + get("block_rows")).at_most(get("m")),
                n0=n0,
                n1=(n0 + get("block_columns")).at_most(get("n")),
                k0=k.index,
                depth=(get("k") - k.index).at_most(get("pass_depth")),
            )
            _emit_passes(f, routine, all_columns)


def _emit_passes(f: FunctionBuilder, routine: TiledMatmul, block: _MatmulPass) -> None:
    """Emit the passes over one range of the depth, for all the rows and columns of a block."""
    tile, packings, prefetches = routine

    def list_offsets(offsets: IRValue, name: str, start: IRValue, count: IRValue) -> None:
        axes = _table_part(block.table, name)
        f.call_outlined("list_offsets", _list_offsets, offsets, axes, start, count)

    list_offsets(block.column_offsets, "a_column_axes", block.k0, block.depth)
    if Packing.A in packings:  # then the block has at most `MAX_PASS_ROWS` rows
        list_offsets(block.row_offsets, "a_row_axes", block.m0, f.constant(WORD, 1))
        _call_stage(f, _pack_a, tile, block)
    with f.loop(block.n0, block.n1, block.parameter("pass_columns")) as j:
        end = (j.index + block.parameter("pass_columns")).at_most(block.n1)
        some_columns = block._replace(n0=j.index, n1=end)
        for packing in packings:
            if packing in _B_PACKERS:
                # These ignore the tile's rows, so tiles of every height share their code.
                _call_stage(f, _B_PACKERS[packing], tile._replace(rows=0), some_columns)
        with f.loop(block.m0, block.m1, MAX_PASS_ROWS) as i:
            rows = (block.m1 - i.index).at_most(MAX_PASS_ROWS)
            interrupts.spend(f, rows * block.depth)
            list_offsets(block.row_offsets, "a_row_axes", i.index, rows)
            some_rows = some_columns._replace(m0=i.index, m1=i.index + rows)
            _call_stage(f, _multiply_and_prefetch if prefetches else _multiply, tile, some_rows)


def _call_stage(f: FunctionBuilder, stage: _Stage, tile: Tile, part: _MatmulPass) -> None:
    """Call a stage as a helper function, which the module defines once for each tile."""

    def body(*fields: IRValue) -> None:
        stage(fields[0].f, _MatmulPass(*fields), tile)

    f.call_outlined(f"{stage.__name__}.{'.'.join(map(str, tile))}", body, *part)


def _prefetch(address: IRValue, hints: tuple[int, int, int]) -> None:
    f = address.f
    f.call("llvm.prefetch.p0", VOID, address, *[f.constant(INT, n) for n in hints])


def _multiply_and_prefetch(f: FunctionBuilder, part: _MatmulPass, tile: Tile) -> None:
    """Like `_multiply`. Before each tile, fetch a share of the memory that the next pass reads."""
    next_a = part.a.offset((part.k0 + part.depth) * part.parameter("a_column_stride"))
    next_b = part.b.offset(part.depth * part.parameter("b_row_stride"))
    tiles_done = f.local_variable("tiles_done", f.constant(WORD, 0))

    def fetch_share() -> None:
        index = tiles_done.load(WORD)
        tiles_done.store(index + 1)
        for start, name in ((next_a, "a_prefetch_bytes"), (next_b, "b_prefetch_bytes")):
            size = part.parameter(name)
            with f.loop(index * size, (index + 1) * size, _CACHE_LINE_BYTES) as line:
                _prefetch(start.offset(line.index), _PREFETCH_FOR_READ)

    _multiply(f, part, tile, before_tile=fetch_share)


def _multiply(
    f: FunctionBuilder,
    part: _MatmulPass,
    tile: Tile,
    before_tile: Callable[[], None] = lambda: None,
) -> None:
    """Compute every tile of a pass. Whether `a` and `b` are packed is decided at run time."""
    itemsize = tile.dtype.itemsize
    vector = type_of(tile.dtype).with_lanes(tile.lanes)
    rows = range(tile.rows)
    packs_a = part.parameter("packed_a_offset").differs(0)
    packs_b = part.parameter("packs_b").differs(0)
    packed_columns = _table_part(part.table, "packed_a_column_offsets")
    column_offsets = packs_a.select(packed_columns, part.column_offsets)
    first_panel = packs_b.select(part.scratch, part.b.offset(part.n0 * itemsize))
    panel_stride = packs_b.select(part.depth, 1) * (tile.width * itemsize)
    b_row_stride = packs_b.select(tile.width * itemsize, part.parameter("b_row_stride"))
    c_row_stride = part.parameter("c_row_stride")
    last_row = part.parameter("m") - 1
    first_sliver = part.scratch.offset(part.parameter("packed_a_offset"))

    with f.loop(part.m0, part.m1, tile.rows, [first_sliver]) as i:
        (sliver,) = i.carried
        offsets = part.row_offsets.word(i.index - part.m0)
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
                _prefetch(row, _PREFETCH_FOR_WRITE)
            before_tile()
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
    first_row = part.a.offset(part.row_offsets.load(WORD))
    rows = part.m1 - part.m0
    last_start = rows - tile.rows  # the last row at which a whole sliver fits
    with f.loop(0, part.depth) as k:
        source = first_row.offset(part.column_offsets.word(k.index).load(WORD))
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
        for i, row in enumerate(transposed_square(columns)):
            target.offset(i * tile.width * itemsize).store(row)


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
