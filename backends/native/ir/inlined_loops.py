"""The IR of a loop that is compiled whole. Like a kernel, it names its memory by number."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from unified_api.backends.native.ir.loop_nests import Loops


class Slot(NamedTuple):
    """An operand. One with a size is small enough for the routine to work on a copy."""

    size: int
    is_written: bool


class At(NamedTuple):
    """So many bytes into an operand or, for a negative slot, a loop's row."""

    slot: int
    offset: int


class Run(NamedTuple):
    loops: Loops
    operands: tuple[At, ...]


class Move(NamedTuple):
    target: At
    source: At
    size: int


class Stop(NamedTuple):
    """Leave the routine if a check has failed."""

    flag: At


class Choose(NamedTuple):
    flag: At
    if_true: tuple[Part, ...]
    if_false: tuple[Part, ...]


class Repeat(NamedTuple):
    body: tuple[Part, ...]
    length: int
    flag: At | None
    rows: tuple[tuple[int, At, int], ...]  # the slot of each, where it starts, and its stride


Part: TypeAlias = Run | Move | Stop | Choose | Repeat


class InlinedLoop(NamedTuple):
    loop: Repeat
    slots: tuple[Slot, ...]
    flags: tuple[At, ...]
    burst: int
