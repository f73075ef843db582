"""The steps of a compiled program, which run one after another.

A step calls a routine (a function of machine code), copies a buffer, runs a NumPy kernel, branches
or loops. A `LazyArray` is a formula for the element at an index. A *view* is a `LazyArray` whose
elements are already in memory, at some strides in a buffer.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, final

from unified_api.backends.native.ir.lazy_arrays import LazyArray, MemoryBuffer
from unified_api.backends.native.ir.routines import Routine
from unified_api.backends.shared.passes.rewinds import SELDOM_REPEATS
from unified_api.core import Node, TensorSpec

# The iterations that a `while_loop` is assumed to run, when deciding what is worth optimizing.
ASSUMED_WHILE_LENGTH = 1000
COPY_BYTES_PER_CYCLE = 8  # for estimating the cost of a `CopyStep`

# What a routine is given: a buffer and an offset in bytes, or `None` and a plain integer.
StepOperand: TypeAlias = tuple[MemoryBuffer | None, int]


def likely_while_length(length: int) -> int:
    """Return the iterations to assume for a `while_loop` that may run at most `length`."""
    return 1 if length == SELDOM_REPEATS else min(length, ASSUMED_WHILE_LENGTH)


def address_of(view: LazyArray) -> StepOperand:
    """Return the operand that points to a view's first element."""
    return view.buffer, view.expr.offset


@dataclass(eq=False)
class ProgramStep:
    """The base of all steps. Fusion and memory planning go by the buffers that a step lists."""

    reads: Collection[MemoryBuffer]
    writes: Collection[MemoryBuffer]

    def walk(self) -> Iterator[ProgramStep]:
        """Yield this step, and then every step that is nested in it."""
        yield self


@final
@dataclass(eq=False)
class CallStep(ProgramStep):
    """Calls a routine once for each *task*, a share of the work that may run on its own thread."""

    routine: Routine
    operands: Sequence[StepOperand]
    label: str = ""  # what the fusion report calls it, unless it is a loop nest
    cycles: int = 0  # the estimated cost of all the tasks together
    tasks: int = 1


@final
@dataclass(eq=False)
class CopyStep(ProgramStep):
    """Copies a whole buffer into another. It is dropped if the source comes to live there."""

    source: MemoryBuffer
    target: MemoryBuffer
    offset: int = 0  # within the target

    @staticmethod
    def between(source: MemoryBuffer, target: MemoryBuffer, offset: int = 0) -> CopyStep:
        return CopyStep([source], [target], source=source, target=target, offset=offset)

    @property
    def is_needless(self) -> bool:
        """Whether the source already is the memory that it would be copied to."""
        source, target = self.source, self.target
        return source.root() is target.root() and source.start() == target.start() + self.offset


@final
@dataclass(eq=False)
class FallbackStep(ProgramStep):
    """Returns to Python, to run a node with its NumPy kernel. The inputs and outputs are views."""

    node: Node
    input_specs: Sequence[TensorSpec]
    inputs: Sequence[LazyArray]
    outputs: Sequence[LazyArray]


@final
@dataclass(eq=False)
class BranchStep(ProgramStep):
    """Runs one of two lists of steps. `flag` is a view of a boolean."""

    flag: LazyArray
    if_true: list[ProgramStep]
    if_false: list[ProgramStep]

    def walk(self) -> Iterator[ProgramStep]:
        yield self
        for step in (*self.if_true, *self.if_false):
            yield from step.walk()


@final
@dataclass(eq=False)
class LoopStep(ProgramStep):
    """Runs `body` up to `length` times. If `flag` views a boolean, stops once that is false.

    Each buffer in `rows` stands for one row of an array, and moves to the next row after an
    iteration. At the same time, each pointer in one of the `rotations` takes over the memory of the
    pointer after it, and the last takes that of the first. The `epilogue` copies from those
    pointers once the loop has ended. If `is_parallel`, no iteration depends on another.
    """

    body: list[ProgramStep]
    length: int
    flag: LazyArray | None = None
    rows: list[MemoryBuffer] = field(default_factory=list)
    rotations: list[list[MemoryBuffer]] = field(default_factory=list)
    epilogue: list[CopyStep] = field(default_factory=list)
    is_parallel: bool = False

    @property
    def likely_length(self) -> int:
        """The number of iterations to assume in estimates of cost."""
        return likely_while_length(self.length) if self.flag else self.length

    def walk(self) -> Iterator[ProgramStep]:
        yield self
        for step in self.body:
            yield from step.walk()
