"""What the emitters of the routines in `ir/line_routines.py` share: operands, tasks and loads."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from unified_api.backends.native.codegen.builder import (
    BYTE,
    POINTER,
    WORD,
    FunctionBuilder,
    IRType,
    IRValue,
)
from unified_api.backends.native.ir.line_routines import Address

_Fields = TypeVar("_Fields")


def load_fields(words: IRValue, fields: type[_Fields]) -> _Fields:
    """Load an array of words into a named tuple whose fields are each an `Address` or a `Word`."""
    types = [POINTER if kind is Address else WORD for kind in fields.__annotations__.values()]
    return fields(*[words.word(i).load(type) for i, type in enumerate(types)])


def task_range(f: FunctionBuilder, units: IRValue, tasks: IRValue) -> tuple[IRValue, IRValue]:
    """Return the start and the stop of this task's share of the units. No share may be empty."""
    zero = f.constant(WORD, 0)
    share = lambda: [f.task * units // tasks, (f.task + 1) * units // tasks]
    start, stop = f.replace_if(tasks > 1, [zero, units], share)  # a division is slow
    return start, stop


@contextlib.contextmanager
def task_grid(
    f: FunctionBuilder, rows: IRValue, columns: IRValue, tasks: IRValue
) -> Iterator[tuple[IRValue, IRValue]]:
    """Loop over this task's share of a grid of units, and give the row and column of each unit."""
    start, stop = task_range(f, rows * columns, tasks)
    first = f.replace_if(start > 0, [start, start], lambda: [start // columns, start % columns])
    with f.loop(start, stop, carried=first) as loop:
        row, column = loop.carried
        yield row, column
        ends_row = (column + 1).equals(columns)
        loop.carried = [row + ends_row.cast(WORD), ends_row.select(0, column + 1)]


def entry(array: IRValue, index: IRValue | float, type: IRType) -> IRValue:
    """Return a pointer to one entry of an array of the scalars of `type`."""
    return array.offset(index * (type.bits // 8))


def load_lanes(pointer: IRValue, type: IRType, stride: IRValue | None = None) -> IRValue:
    """Load a vector whose lanes are `stride` bytes apart, or contiguous. Booleans become bytes."""
    if stride is None:
        value = pointer.load(type)
    else:
        scalar = type.with_lanes(1)
        lanes = [pointer.offset(stride * i).load(scalar) for i in range(type.lanes)]
        value = pointer.f.vector(lanes)
    return value.cast(BYTE) if type.kind == "b" else value


def store_lanes(pointer: IRValue, value: IRValue, stride: IRValue | None = None) -> None:
    """Store a vector with its lanes `stride` bytes apart, or contiguous."""
    if stride is None:
        pointer.store(value)
        return
    for i in range(value.type.lanes):
        pointer.offset(stride * i).store(value.lane(i))
