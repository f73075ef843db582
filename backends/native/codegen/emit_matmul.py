"""The code of matrix products and convolutions, which serves every size and layout.

A tile of the result stays in registers while a few rows of `a`, which are in the first cache, meet
a panel of `b` from the second. Tables say where each row and column of `a` is, so it may as well be
the patches of an image. Each part is a function of its own, which products of all kinds share.
"""

import functools
from typing import Any, NamedTuple

from unified_api.backends.native.codegen.builder import (
    INT,
    VOID,
    WORD,
    Function,
    Type,
    Value,
    type_of,
)
from unified_api.backends.native.ir.loop_nests import Tile, Tiling


class _Block(NamedTuple):
    """A task's part of a product, for some of its terms. `packed` is where the copy of `b` goes."""

    table: Value
    a: Value
    b: Value
    c: Value
    packed: Value
    m0: Value
    m1: Value
    n0: Value
    n1: Value
    k0: Value
    depth: Value

    def field(self, name: str) -> Value:
        return _field(self.table, name)

    def entry(self, name: str, index: Value) -> Value:
        return _entry(self.table.at(self.field(name)), index)


def _field(table: Value, name: str) -> Value:
    return table.at(8 * Tiling._fields.index(name)).load(WORD)


def _entry(table: Value, index: Value) -> Value:
    return table.at(index * 8).load(WORD)


def product(f: Function, tile: Tile, packers: tuple[str, ...]) -> None:
    """`packers` name the ways in which blocks are first copied: "a", and those of `_PACKERS`."""
    a, b, c, scratch, table = f.operands(5)
    _, task, thread = f.parameters
    t = functools.partial(_field, table)
    batch, block = task // t("blocks"), task % t("blocks")
    m0, n0 = block % t("row_blocks") * t("row_block"), block // t("row_blocks") * t("column_block")
    m1, n1 = (m0 + t("row_block")).at_most(t("m")), (n0 + t("column_block")).at_most(t("n"))
    a = a.at(_entry(table.at(t("a_batches")), batch))
    b = b.at(_entry(table.at(t("b_batches")), batch))
    c, packed = c.at(batch * t("m") * t("c_row")), scratch.at(thread * t("scratch"))
    with f.loop(0, t("k"), t("depth")) as k:
        depth = (t("k") - k.index).at_most(t("depth"))
        b_rows = b.at(k.index * t("b_row"))
        rows = _Block(table, a, b_rows, c, packed, m0, m1, n0, n1, k.index, depth)
        if "a" in packers:
            _call(_pack_a, tile, rows)
        with f.loop(n0, n1, t("width")) as j:
            part = rows._replace(n0=j.index, n1=(j.index + t("width")).at_most(n1))
            for emit in (*[_PACKERS[name] for name in packers if name != "a"], _multiply):
                _call(emit, tile, part)


def _call(emit: Any, tile: Tile, block: _Block) -> None:
    shape = tile if emit in (_pack_a, _multiply) else tile._replace(rows=0)
    name = f"{emit.__name__}.{'.'.join(map(str, shape))}"
    block.table.f.outlined(name, functools.partial(_part, emit, tile), *block)


def _part(emit: Any, tile: Tile, *fields: Value) -> None:
    emit(fields[0].f, _Block(*fields), tile)


def _vector(tile: Tile) -> Type:
    return type_of(tile.dtype).times(tile.lanes)


def _multiply(f: Function, x: _Block, tile: Tile) -> None:
    vector, item, rows = _vector(tile), tile.dtype.itemsize, range(tile.rows)
    packs_a, packs_b = x.field("a_packed").differs(0), x.field("packs_b").differs(0)
    # Packed, `a` has a table of its own, and `b` has all the rows of one panel together.
    columns = x.table.at(packs_a.select(x.field("packed_columns"), x.field("a_columns") + x.k0 * 8))
    first_panel = packs_b.select(x.packed, x.b.at(x.n0 * item))
    next_panel = packs_b.select(x.depth, 1) * (tile.width * item)
    next_row = packs_b.select(tile.width * item, x.field("b_row"))
    c_row, last, a_rows = x.field("c_row"), x.field("m") - 1, x.table.at(x.field("a_rows"))
    with f.loop(x.m0, x.m1, tile.rows, x.packed.at(x.field("a_packed"))) as i:
        (sliver,), offsets = i.carried, a_rows.at(i.index * 8)
        a = [
            packs_a.select(sliver.at(r * item), x.a.at(offsets.at(8 * r).load(WORD))) for r in rows
        ]
        i.carried = [sliver.at(x.depth * (tile.rows * item))]
        with f.loop(x.n0, x.n1, tile.width, first_panel) as j:
            # Rows past the last repeat it, and store the same numbers again.
            c = [x.c.at((i.index + r).at_most(last) * c_row + j.index * item) for r in rows]
            for row in c:  # to be written, and kept in every cache
                f.call("llvm.prefetch.p0", VOID, row, *[f.constant(INT, n) for n in (1, 3, 1)])
            totals = _tile(f, a, columns, j.carried[0], next_row, x.depth, tile)
            j.carried = [j.carried[0].at(next_panel)]
            places = [row.at(v * tile.lanes * item) for row in c for v in range(tile.vectors)]
            totals = f.unless(
                x.k0 > 0, totals, lambda: [p.load(vector) + y for p, y in zip(places, totals)]
            )
            for place, total in zip(places, totals):
                place.store(total)


def _tile(
    f: Function, a: list[Value], columns: Value, panel: Value, step: Value, depth: Value, tile: Tile
) -> list[Value]:
    vector, size = _vector(tile), tile.lanes * tile.dtype.itemsize
    with f.loop(0, depth, 1, panel, *[f.constant(vector, 0)] * (tile.rows * tile.vectors)) as k:
        (panel, *totals), column = k.carried, _entry(columns, k.index)
        right = [panel.at(v * size).load(vector) for v in range(tile.vectors)]
        k.carried, before = [panel.at(step)], iter(totals)
        for row in a:
            left = row.at(column).load(vector.times(1)).splat(tile.lanes)
            k.carried += [f.intrinsic("fmuladd", left, y, next(before)) for y in right]
    return k.carried[1:]


def _pack_a(f: Function, x: _Block, tile: Tile) -> None:
    """From a transposed matrix, whose rows are next to each other. It has whole slivers of them."""
    item, packed = tile.dtype.itemsize, x.packed.at(x.field("a_packed"))
    first, columns = x.a.at(x.entry("a_rows", x.m0)), x.table.at(x.field("a_columns") + x.k0 * 8)
    count, most = x.m1 - x.m0, x.m1 - x.m0 - tile.rows
    with f.loop(0, x.depth) as k:
        source, target = first.at(_entry(columns, k.index)), packed.at(k.index * (tile.rows * item))
        with f.when(most >= 0), f.loop(0, most + 1, tile.rows) as i:
            sliver = source.at(i.index * item).load(_vector(tile).times(tile.rows))
            target.at(i.index * x.depth * item).store(sliver)
        whole = count - count % tile.rows
        with f.when(whole < count), f.loop(0, tile.rows) as r:
            value = source.at((whole + r.index).at_most(count - 1) * item).load(type_of(tile.dtype))
            target.at((whole * x.depth + r.index) * item).store(value)


def _whole_panels(x: _Block, tile: Tile) -> Value:
    return x.n1 - (x.n1 - x.n0 & tile.width - 1)


def _packed(x: _Block, tile: Tile, column: Value) -> Value:
    inside = column & tile.width - 1
    return x.packed.at(((column - x.n0 - inside) * x.depth + inside) * tile.dtype.itemsize)


def _pack_rows(f: Function, x: _Block, tile: Tile) -> None:
    item, whole, b_row = tile.dtype.itemsize, _whole_panels(x, tile), x.field("b_row")
    with f.when(whole > x.n0), f.loop(0, x.depth) as k, f.loop(x.n0, whole, tile.width) as j:
        row = x.b.at(k.index * b_row + j.index * item).load(_vector(tile).times(tile.width))
        x.packed.at(((j.index - x.n0) * x.depth + k.index * tile.width) * item).store(row)


def _pack_columns(f: Function, x: _Block, tile: Tile) -> None:
    item, whole, lanes = tile.dtype.itemsize, _whole_panels(x, tile), tile.lanes
    b_column = x.field("b_column")
    with f.when(whole > x.n0), f.loop(x.n0, whole, lanes) as j, f.loop(0, x.depth, lanes) as k:
        first = k.index.at_most(x.depth - lanes)
        source = x.b.at(j.index * b_column + first * item)
        target = _packed(x, tile, j.index).at(first * (tile.width * item))
        square = _transposed([source.at(b_column * i).load(_vector(tile)) for i in range(lanes)])
        for i, row in enumerate(square):
            target.at(i * tile.width * item).store(row)


def _transposed(rows: list[Value]) -> list[Value]:
    """Swap the corners of each square of side 2, then 4, and so on."""
    size = len(rows)
    for side in (1 << bit for bit in range(size.bit_length() - 1)):
        low = [size + j - side if j & side else j for j in range(size)]
        for i in (i for i in range(size) if not i & side):
            upper, lower = rows[i], rows[i + side]
            rows[i] = upper.pick(low, lower)
            rows[i + side] = upper.pick([j + side for j in low], lower)
    return rows


def _pack_rest(f: Function, x: _Block, tile: Tile) -> None:
    """One element at a time, from where the other ways stop. Columns past the last repeat it."""
    first, b_row = x.field("unpacked").at_least(x.n0), x.field("b_row")
    with f.when(first < x.n1), f.loop(first, x.n1 + (x.n0 - x.n1 & tile.width - 1)) as j:
        source = x.b.at(j.index.at_most(x.n1 - 1) * x.field("b_column"))
        target = _packed(x, tile, j.index)
        with f.loop(0, x.depth) as k:
            value = source.at(k.index * b_row).load(type_of(tile.dtype))
            target.at(k.index * (tile.width * tile.dtype.itemsize)).store(value)


_PACKERS = {"rows": _pack_rows, "columns": _pack_columns, "rest": _pack_rest}
