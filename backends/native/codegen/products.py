"""The code of matrix products and convolutions: one routine for every size and layout.

A tile of the result stays in registers while a few rows of `a`, which are in the first cache, meet a
panel of `b` from the second. Tables say where each row and column of `a` is, so that it may as well
be the patches of an image.
"""

from typing import Any

from unified_api.backends.native.codegen.builder import WORD, Function, Type, Value, type_of
from unified_api.backends.native.kernels import Tiling
from unified_api.core import DType


def product(f: Function, dtype: DType, rows: int, vectors: int, lanes: int) -> None:
    a, b, c, scratch, table = f.operands(5)
    t: Any = Tiling(*[table.at(8 * i).load(WORD) for i in range(len(Tiling._fields))])
    vector, item, width = type_of(dtype).times(lanes), dtype.itemsize, vectors * lanes
    _, task, thread = f.parameters
    batch, block = task // t.blocks, task % t.blocks
    m0, n0 = block % t.row_blocks * t.row_block, block // t.row_blocks * t.column_block
    m1, n1 = (m0 + t.row_block).at_most(t.m), (n0 + t.column_block).at_most(t.n)
    a = a.at(_entry(table.at(t.a_batches), batch))
    b = b.at(_entry(table.at(t.b_batches), batch))
    c = c.at(batch * t.m * t.c_row)
    b_packed = scratch.at(thread * t.scratch)
    a_packed = b_packed.at(t.column_block * t.depth * item)
    packs_a, packs_b = t.packs_a.differs(0), t.packs_b.differs(0)

    with f.loop(0, t.k, t.depth) as deep:
        k0 = deep.index
        depth, columns = (t.k - k0).at_most(t.depth), table.at(t.a_columns + k0 * 8)
        b_block = b.at(k0 * t.b_row)
        with f.when(packs_b):
            _pack_b(f, t, b_block, b_packed, n0, n1, depth, vector, width)
        with f.when(packs_a), f.loop(0, depth) as k, f.loop(m0, m1, rows) as i:
            source = a.at(_entry(columns, k.index))
            target = a_packed.at(((i.index - m0) * depth + k.index * rows) * item)
            for r in range(rows):
                offset = _entry(table.at(t.a_rows + 8 * r), i.index)
                target.at(r * item).store(source.at(offset).load(vector.times(1)))
        columns = packs_a.select(table.at(t.packed_columns), columns)
        b_step = packs_b.select(width * item, t.b_row)
        with f.loop(m0, m1, rows) as i:
            sliver = a_packed.at((i.index - m0) * depth * item)
            direct = [a.at(_entry(table.at(t.a_rows + 8 * r), i.index)) for r in range(rows)]
            a_rows = [packs_a.select(sliver.at(r * item), row) for r, row in enumerate(direct)]
            # Rows past the last repeat it, and store the same numbers again.
            c_rows = [c.at((i.index + r).at_most(t.m - 1) * t.c_row) for r in range(rows)]
            with f.loop(n0, n1, width) as j:
                panel = packs_b.select(
                    b_packed.at((j.index - n0) * depth * item), b_block.at(j.index * item)
                )
                tile = _tile(f, a_rows, columns, panel, b_step, depth, vector, vectors)
                places = [
                    row.at(j.index * item).at(v * lanes * item)
                    for row in c_rows
                    for v in range(vectors)
                ]
                with f.when(k0.equals(0)):
                    for place, total in zip(places, tile):
                        place.store(total)
                with f.when(k0 > 0):
                    for place, total in zip(
                        places, [p.load(vector) + x for p, x in zip(places, tile)]
                    ):
                        place.store(total)


def _entry(table: Value, index: Value) -> Value:
    return table.at(index * 8).load(WORD)


def _tile(
    f: Function,
    rows: list[Value],
    columns: Value,
    panel: Value,
    step: Value,
    depth: Value,
    vector: Type,
    vectors: int,
) -> list[Value]:
    zeros = [f.constant(vector, 0)] * (len(rows) * vectors)
    with f.loop(0, depth, 1, panel, *zeros) as k:
        (panel, *totals), column = k.carried, _entry(columns, k.index)
        right = [panel.at(v * vector.lanes * vector.bits // 8).load(vector) for v in range(vectors)]
        k.carried, before = [panel.at(step)], iter(totals)
        for row in rows:
            left = row.at(column).load(vector.times(1)).splat(vector.lanes)
            k.carried += [f.intrinsic("fmuladd", left, x, next(before)) for x in right]
    return k.carried[1:]


def _pack_b(
    f: Function,
    t: Any,
    b: Value,
    packed: Value,
    n0: Value,
    n1: Value,
    depth: Value,
    vector: Type,
    width: int,
) -> None:
    """Copy a block into panels, each of `depth` rows. Columns past the last repeat it."""
    item, lanes = vector.bits // 8, vector.lanes

    def place(j: Value, k: Value) -> Value:
        return packed.at(((j - n0 - j % width) * depth + k * width + j % width) * item)

    whole = n1 - (n1 - n0) % width
    by_rows, by_columns = t.b_column.equals(item), t.b_row.equals(item) & (depth >= lanes)
    with f.when(by_rows & (whole > n0)), f.loop(0, depth) as k, f.loop(n0, whole, width) as j:
        source = b.at(k.index * t.b_row + j.index * item)
        packed.at(((j.index - n0) * depth + k.index * width) * item).store(
            source.load(vector.times(width))
        )
    with (
        f.when(~by_rows & by_columns & (whole > n0)),
        f.loop(n0, whole, lanes) as j,
        f.loop(0, depth, lanes) as k,
    ):
        first = k.index.at_most(depth - lanes)
        source, target = b.at(j.index * t.b_column + first * item), place(j.index, first)
        square = _transposed([source.at(t.b_column * i).load(vector) for i in range(lanes)])
        for i, row in enumerate(square):
            target.at(i * width * item).store(row)
    done = (by_rows | by_columns).select(whole, n0)
    with f.when(done < n1), f.loop(done, n1 + (n0 - n1 & width - 1)) as j:
        source, target = (
            b.at(j.index.at_most(t.n - 1) * t.b_column),
            place(j.index, f.constant(WORD, 0)),
        )
        with f.loop(0, depth) as k:
            target.at(k.index * (width * item)).store(
                source.at(k.index * t.b_row).load(vector.times(1))
            )


def _transposed(rows: list[Value]) -> list[Value]:
    """Swap the corners of each square of side 2, then 4, and so on."""
    size = len(rows)
    for side in (1 << bit for bit in range(size.bit_length() - 1)):
        for i in (i for i in range(size) if not i & side):
            low = [size + j - side if j & side else j for j in range(size)]
            upper, lower = rows[i], rows[i + side]
            rows[i], rows[i + side] = (
                upper.pick(low, lower),
                upper.pick([j + side for j in low], lower),
            )
    return rows
