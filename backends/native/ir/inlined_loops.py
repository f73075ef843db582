"""The IR of a `scan` or `while_loop` that is compiled, with its whole body, into one routine.

It mirrors the steps of `steps.py`, but refers to memory by number, so that equal loops are equal
tuples and share their machine code.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from unified_api.backends.native.ir.loop_nests import ScheduledNest


class InlinedBuffer(NamedTuple):
    """A buffer that the routine is given."""

    local_size: int  # its bytes if the routine works on a copy on the stack, and otherwise 0
    is_written: bool


class InlinedAddress(NamedTuple):
    """An address, as `offset` bytes past a base.

    A `base` of 0 or more is an index into the routine's buffers. A negative `base` names an
    `InlinedRow`.
    """

    base: int
    offset: int


class InlinedRow(NamedTuple):
    """The row of an array that belongs to a loop's current iteration."""

    base: int  # the negative number by which addresses refer to this row
    first: InlinedAddress  # the row of the first iteration
    stride: int  # the bytes from one iteration's row to the next


class RunNest(NamedTuple):
    """Runs a loop nest on the given operands."""

    scheduled: ScheduledNest
    operands: tuple[InlinedAddress, ...]


class CopyBytes(NamedTuple):
    """Copies `size` bytes between two buffers."""

    target: InlinedAddress
    source: InlinedAddress
    size: int


class ExitIf(NamedTuple):
    """Leaves the routine if the boolean at `flag` is true, which means that a check has failed."""

    flag: InlinedAddress


class IfElse(NamedTuple):
    """Branches on the boolean at `flag`."""

    flag: InlinedAddress
    if_true: tuple[InlinedStatement, ...]
    if_false: tuple[InlinedStatement, ...]


class ForLoop(NamedTuple):
    """Runs `body` `length` times, or until the boolean at `flag`, if there is one, is false."""

    body: tuple[InlinedStatement, ...]
    length: int
    flag: InlinedAddress | None
    rows: tuple[InlinedRow, ...]


InlinedStatement: TypeAlias = RunNest | CopyBytes | ExitIf | IfElse | ForLoop


class InlinedLoop(NamedTuple):
    """A routine that runs up to `burst` iterations of `loop`, and returns whether more remain.

    Its operands are a word that counts the iterations done so far, and then the `buffers`.
    """

    loop: ForLoop
    buffers: tuple[InlinedBuffer, ...]
    check_flags: tuple[InlinedAddress, ...]  # the flag of every `ExitIf`
    burst: int  # the most iterations in one call
