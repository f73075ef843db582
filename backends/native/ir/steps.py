"""What a compiled program does, in order. Each step says which buffers it reads and writes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, final

from unified_api.backends.native.ir.lazy_arrays import Array, Buffer
from unified_api.backends.native.ir.routines import Routine
from unified_api.core import Node, TensorSpec

MANY_STEPS = 1000  # that a `while_loop` is taken to have
Place: TypeAlias = tuple[Buffer | None, int]  # so many bytes into a buffer, or else just a number


@dataclass(eq=False)
class Step:
    reads: Collection[Buffer]
    writes: Collection[Buffer]

    def walk(self) -> Iterator[Step]:
        """This step and those inside it."""
        yield self


@final
@dataclass(eq=False)
class Call(Step):
    """A routine of the code generator, once for each task. `label` says what it is there for."""

    routine: Routine
    operands: Sequence[Place]
    label: str
    cycles: int = 0
    tasks: int = 1
    again: bool = False  # whether it is called for as long as it returns true


@final
@dataclass(eq=False)
class Copy(Step):
    """One whole buffer to another, which is nothing to do if the two come to share their memory."""

    source: Buffer
    target: Buffer


@final
@dataclass(eq=False)
class Host(Step):
    """An op that its NumPy kernel runs."""

    node: Node
    specs: Sequence[TensorSpec]
    inputs: Sequence[Array]
    outputs: Sequence[Array]


@final
@dataclass(eq=False)
class Branch(Step):
    flag: Array
    if_true: list[Step]
    if_false: list[Step]

    def walk(self) -> Iterator[Step]:
        yield self
        for step in (*self.if_true, *self.if_false):
            yield from step.walk()


@final
@dataclass(eq=False)
class Loop(Step):
    """A body that runs at most `length` times, and while `flag` holds. Then each row moves on."""

    body: list[Step]
    length: int
    flag: Array | None = None
    rows: list[Buffer] = field(default_factory=list)

    @property
    def likely_length(self) -> int:
        return min(self.length, MANY_STEPS) if self.flag else self.length

    def walk(self) -> Iterator[Step]:
        yield self
        for step in self.body:
            yield from step.walk()


def place(view: Array) -> Place:
    return view.buffer, view.term.offset
