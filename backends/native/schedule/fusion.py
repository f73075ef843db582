"""Statements that share their loops. What one stores, the next takes from a register."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, final

from unified_api.backends.native.ir.lazy_arrays import Buffer, Term
from unified_api.backends.native.ir.loop_nests import Access, Instruction, Kernel, Store
from unified_api.backends.native.ir.steps import Place, Step
from unified_api.core import DType, Ints


class Location(NamedTuple):
    buffer: Buffer
    offset: int
    strides: Ints


def location(load: Term) -> Location:
    assert load.buffer
    return Location(load.buffer, load.offset, load.strides)


Value = tuple[str, DType, Ints, Location | bytes | None]  # as an `Instruction`


class Statement(NamedTuple):
    """See `Store`. `value` and `shift` are numbers of the nest's values."""

    value: int
    target: Location
    dtype: DType
    combine: str
    reduces: bool
    shift: int | None


@final
class Nest(Step):
    """Its values are numbered as they come, and equal ones are one."""

    def __init__(self, dims: Ints, position: int) -> None:
        self.dims, self.position, self.in_place = dims, position, False
        self.reads: dict[Buffer, set[Hashable]] = {}  # and where in each
        self.writes: dict[Buffer, None] = {}
        self.values: dict[Value, int] = {}
        self.statements: list[Statement] = []
        self.stored: dict[Location, int] = {}

    def has(self, load: Term) -> bool:
        """Whether it holds the value at the same index."""
        return not load.arguments and location(load) in self.stored

    def add(self, value: Term, target: Term, combine: str, reduces: bool) -> None:
        numbers: dict[Term, int] = {}
        number, where = self._number(value, numbers), location(target)
        shift = self._number(target.arguments[0], numbers) if target.arguments else None
        self.statements.append(Statement(number, where, target.dtype, combine, reduces, shift))
        self.writes[where.buffer] = None
        if not combine and shift is None:
            self.stored[where] = number

    def _number(self, term: Term, numbers: dict[Term, int]) -> int:
        if term not in numbers:
            where = location(term) if term.buffer else None
            if where in self.stored and not term.arguments:
                return self.stored[where]
            arguments = tuple([self._number(x, numbers) for x in term.arguments])
            numbers[term] = self._include((term.op, term.dtype, arguments, where or term.bytes))
        return numbers[term]

    def _include(self, value: Value) -> int:
        if isinstance(where := value[3], Location):
            self.reads.setdefault(where.buffer, set()).add((*where[1:], *value[2]))
        return self.values.setdefault(value, len(self.values))

    def keep(self, wanted: Callable[[Buffer], bool]) -> None:
        """Drop the stores to other buffers, and the values that only those needed."""
        kept = [x for x in self.statements if wanted(x.target.buffer)]
        live = {n for x in kept for n in (x.value, x.shift) if n is not None}
        values = list(self.values)
        for number in reversed(range(len(values))):
            live.update(values[number][2] if number in live else ())
        numbers: dict[int | None, int] = {old: new for new, old in enumerate(sorted(live))}
        self.values, self.reads = {}, {}
        for op, dtype, arguments, data in (values[old] for old in sorted(live)):
            self._include((op, dtype, tuple([numbers[x] for x in arguments]), data))
        self.statements = [
            x._replace(value=numbers[x.value], shift=numbers.get(x.shift)) for x in kept
        ]
        self.writes = dict.fromkeys(x.target.buffer for x in kept)

    def may_overwrite(self, old: Buffer, new: Buffer) -> bool:
        """Whether the two can be the same memory: it must read each element only to replace it."""
        if not self.dims:
            return True  # every load comes before the first store
        stores = [x for x in self.statements if x.target.buffer.root() is new]
        read = {x for buffer, places in self.reads.items() if buffer.root() is old for x in places}
        plain = len(stores) == 1 and not stores[0].combine and stores[0].shift is None
        return plain and read <= {stores[0].target[1:]}

    def kernel(self) -> tuple[Kernel, list[Place]]:
        """What it does, and the operands to which it does that."""
        operands: dict[Buffer, tuple[int, int]] = {}

        def access(where: Location) -> Access:
            operand, start = operands.setdefault(where.buffer, (len(operands), where.offset))
            return Access(operand, where.offset - start, where.strides)

        instructions = [
            Instruction(op, dtype, arguments, access(x) if isinstance(x, Location) else x)
            for op, dtype, arguments, x in self.values
        ]
        stores = [
            Store(value, access(target), dtype, instructions[value].dtype, combine, reduces, shift)
            for value, target, dtype, combine, reduces, shift in self.statements
        ]
        kernel = Kernel(self.dims, tuple(instructions), tuple(stores), len(operands), self.in_place)
        return kernel, [(buffer, start) for buffer, (_, start) in operands.items()]
