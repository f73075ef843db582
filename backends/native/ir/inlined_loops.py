"""The IR of a `scan` or `while_loop` that is compiled, with its whole body, into one routine.

It mirrors the steps of `steps.py`, but refers to memory by number, so that equal loops are equal
tuples and share their machine code.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from unified_api.backends.native.ir.loop_nests import ScheduledNest


class InlinedBuffer(NamedTuple):
    """A buffer that the routine uses."""

    local_size: int  # its bytes if the routine keeps it on the stack, and otherwise 0
    is_written: bool
    is_operand: bool  # false for a temporary of the loop's own, which exists only on the stack
    task_stride: int = 0  # if each task has its own part of the operand, the bytes in a part


class InlinedAddress(NamedTuple):
    """An address, as `offset` bytes past a base.

    A `base` of 0 or more is an index into the routine's buffers. A negative `base` names an
    `InlinedRow` or an `InlinedPointer`.
    """

    base: int
    offset: int


class InlinedRow(NamedTuple):
    """The row of an array that belongs to a loop's current iteration."""

    base: int  # the negative number by which addresses refer to this row
    first: InlinedAddress  # the row of the first iteration
    stride: int  # the bytes from one iteration's row to the next


class InlinedPointer(NamedTuple):
    """One of the pointers through which a loop rotates its carries."""

    base: int  # the negative number by which addresses refer to this pointer
    first: InlinedAddress  # where it points in the first iteration
    source: int  # the base of the pointer whose address it takes over after each iteration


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
    """Leaves the routine if the boolean at `flag` is true, which means that a check has failed.

    It first reports the check's `number`, counting from 0, and the int64 at `detail`.
    """

    flag: InlinedAddress
    detail: InlinedAddress
    number: int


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
    pointers: tuple[InlinedPointer, ...]
    epilogue: tuple[InlinedStatement, ...]  # runs after the loop, and may use its pointers
    polling_cycles: int  # an iteration's cost if the loop polls for Ctrl-C, and otherwise 0


InlinedStatement: TypeAlias = RunNest | CopyBytes | ExitIf | IfElse | ForLoop


class InlinedLoop(NamedTuple):
    """A routine that runs `loop`. If it has several tasks, each runs a share of the iterations.

    Its operands are the number of tasks, a *report* for a failed check, and then those `buffers`
    that are operands. The report starts as zeros.
    """

    loop: ForLoop
    buffers: tuple[InlinedBuffer, ...]
    is_parallel: bool  # whether it may have several tasks
    unrolls: bool  # whether it runs often enough to repay writing out its nests' short loops


# The offsets in a report: of the failed check's detail, of a flag for any check, and of the first
# of the flags for each check.
REPORT_DETAIL = 0
REPORT_ANY_FAILED = 8
REPORT_FLAGS = 9
