"""Writing LLVM IR as text, with Python's operators. llvmlite's own builder is many times slower."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, final

import numpy as np

from unified_api.core import DType


class Type(NamedTuple):
    """A scalar or a vector. Its kind is NumPy's letter for it, "p" for a pointer or "v"."""

    kind: str
    bits: int
    lanes: int = 1

    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    def of_kind(self, kind: str) -> Type:
        return Type(kind, 1 if kind == "b" else self.bits, self.lanes)

    @functools.cache  # noqa: B019
    def __str__(self) -> str:
        floating = "float" if self.bits == 32 else "double"
        name = {"f": floating, "p": "ptr", "v": "void"}.get(self.kind, f"i{self.bits}")
        return name if self.lanes == 1 else f"<{self.lanes} x {name}>"


BOOL, BYTE, INT, WORD = Type("b", 1), Type("u", 8), Type("i", 32), Type("i", 64)
DOUBLE, POINTER, VOID = Type("f", 64), Type("p", 64), Type("v", 0)
Operand: TypeAlias = "Value | float"


@functools.cache
def type_of(dtype: DType) -> Type:
    """Halves and complex numbers are only ever moved, so they are plain bits."""
    if dtype.kind in "iu" or dtype.name in ("float32", "float64"):
        return Type(dtype.kind, 8 * dtype.itemsize)
    return BOOL if dtype.kind == "b" else Type("u", 8 * dtype.itemsize)


def _operator(
    floating: str, signed: str, unsigned: str = "", flip: bool = False
) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = self.f.alike(*((other, self) if flip else (self, other)))
        name = {"f": floating, "i": signed}.get(a.type.kind, unsigned or signed)
        type = a.type.of_kind("b") if "cmp" in name else a.type
        return self.f.emit(type, f"{name} {a}, {b.name}")

    return apply


@final
@dataclass(slots=True, eq=False)
class Value:
    """A register or a constant. An operator makes a vector of a scalar that meets one."""

    f: Function
    type: Type
    name: str

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", flip=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", flip=True)
    __floordiv__, __mod__ = _operator("", "sdiv", "udiv"), _operator("", "srem", "urem")  # as in C
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        return self.f.emit(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.type.kind == "f":
            return self.f.intrinsic("fabs", self)
        return (self < 0).select(-self, self)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        a, b = (x.splat(self.type.lanes) for x in self.f.alike(if_true, if_false))
        return self.f.emit(a.type, f"select {self}, {a}, {b}")

    def at_most(self, limit: Operand) -> Value:
        """The smaller of the two. A NaN stays."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> Value:
        return (self < limit).select(limit, self)

    def any(self) -> Value:
        return self.convert("bitcast", Type("u", self.type.lanes)).differs(0)

    def convert(self, how: str, type: Type) -> Value:
        return self.f.emit(type, f"{how} {self} to {type}")

    def view(self, kind: str) -> Value:
        """The same bits, as another kind of number."""
        return self.convert("bitcast", self.type.of_kind(kind))

    def cast(self, to: Type) -> Value:
        """As `astype`: a float that no integer holds saturates, and NaN becomes 0."""
        old, new = self.type, to.times(self.type.lanes)
        if old == new:
            return self
        if new.kind == "b":
            return self.differs(0)
        if old.kind == new.kind == "f":
            return self.convert("fpext" if new.bits > old.bits else "fptrunc", new)
        if old.kind == "f":
            name = f"llvm.fpto{'s' if new.kind == 'i' else 'u'}i.sat"
            return self.f.call(f"{name}.{_suffix(new)}.{_suffix(old)}", new, self)
        if new.kind == "f":
            return self.convert("sitofp" if old.kind == "i" else "uitofp", new)
        if new.bits > old.bits:
            return self.convert("sext" if old.kind == "i" else "zext", new)
        return self.convert("trunc" if new.bits < old.bits else "bitcast", new)

    def splat(self, lanes: int) -> Value:
        """A scalar in every lane. A vector stays as it is."""
        if lanes == 1 or self.type.lanes > 1:
            return self
        type = self.type.times(lanes)
        if not self.name.startswith("%"):
            return Value(self.f, type, f"splat ({self})")
        first = self.f.emit(type, f"insertelement {type} poison, {self}, i32 0")
        mask = f"<{lanes} x i32> zeroinitializer"
        return self.f.emit(type, f"shufflevector {first}, {type} poison, {mask}")

    def lane(self, index: int) -> Value:
        if self.type.lanes == 1:
            return self
        return self.f.emit(self.type.times(1), f"extractelement {self}, i32 {index}")

    def pick(self, lanes: Sequence[int], more: Value | None = None) -> Value:
        """Some lanes of this vector, which those of another may follow."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        type, mask = self.type.times(len(lanes)), self.f.constants(INT, lanes)
        return self.f.emit(type, f"shufflevector {self}, {more or self}, {mask}")

    def at(self, offset: Operand) -> Value:
        """This pointer, so many bytes on."""
        if not offset:
            return self
        distance = offset if isinstance(offset, Value) else f"i64 {offset}"
        return self.f.emit(POINTER, f"getelementptr i8, {self}, {distance}")

    def load(self, type: Type) -> Value:
        if type.kind == "b":
            return self.load(BYTE.times(type.lanes)).differs(0)
        return self.f.emit(type, f"load {type}, {self}, align 1")

    def store(self, value: Value) -> None:
        value = value.cast(BYTE) if value.type.kind == "b" else value
        self.f.lines.append(f"store {value}, {self}, align 1")


@dataclass(slots=True)
class Loop:
    """The body sets `carried` to its next values, which after the loop are the last ones."""

    index: Value
    carried: list[Value]


@final
class Function:
    """One function. `needs` has the declarations and helpers that its module must hold too."""

    def __init__(self, name: str, result: Type, parameters: Sequence[Type]) -> None:
        self.name, self._result, self._numbers = name, result, itertools.count()
        self.parameters = [Value(self, type, f"%p{i}") for i, type in enumerate(parameters)]
        self.lines: list[str] = []
        self.needs: dict[str, str] = {}
        self._stack: list[str] = []
        self._block = "entry"

    def text(self, result: Value, linkage: str = "") -> str:
        parameters = ", ".join(map(str, self.parameters))
        head = f"define {linkage} {self._result} @{self.name}({parameters}) nounwind {_WIDE} {{"
        return "\n".join([head, "entry:", *self._stack, *self.lines, f"ret {result}", "}"])

    def operands(self, count: int, type: Type = POINTER) -> list[Value]:
        """What a step was given, for a function that the driver calls."""
        return [self.parameters[0].at(8 * i).load(type) for i in range(count)]

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.lines.append(instruction if type is VOID else f"{name} = {instruction}")
        return Value(self, type, name)

    def constant(self, type: Type, number: float) -> Value:
        if type.kind == "f":
            bits = np.array(number, f"f{type.bits // 8}").view(f"u{type.bits // 8}")
            return self.from_bits(type, int(bits))
        return self.from_bits(type, int(number) % (1 << type.bits))

    def from_bits(self, type: Type, bits: int) -> Value:
        one = type.times(1)
        name = f"bitcast (i{type.bits} {bits} to {one})" if type.kind == "f" else str(bits)
        return Value(self, one, name).splat(type.lanes)

    def constants(self, type: Type, integers: Sequence[int]) -> Value:
        listed = ", ".join([f"{type} {n}" for n in integers])
        return Value(self, type.times(len(integers)), f"<{listed}>")

    def alike(self, *operands: Operand) -> list[Value]:
        """Numbers and scalars as values of the widest type among the operands."""
        type = max([x.type for x in operands if isinstance(x, Value)], key=lambda t: t.lanes)
        return [
            x.splat(type.lanes) if isinstance(x, Value) else self.constant(type, x)
            for x in operands
        ]

    def vector(self, lanes: Sequence[Value]) -> Value:
        if len(lanes) == 1:
            return lanes[0]
        result = Value(self, lanes[0].type.times(len(lanes)), "poison")
        for index, x in enumerate(lanes):
            result = self.emit(result.type, f"insertelement {result}, {x}, i32 {index}")
        return result

    def reserve(self, size: int) -> Value:
        """Bytes on the stack."""
        name = f"%v{next(self._numbers)}"
        self._stack.append(f"{name} = alloca i8, i64 {size}, align 64")
        return Value(self, POINTER, name)

    def call(self, callee: str | Value, result: Type, *arguments: Value) -> Value:
        """Call a pointer, an intrinsic or a C function of this process."""
        if isinstance(callee, str):
            types = ", ".join([str(x.type) for x in arguments])
            self.needs.setdefault(callee, f"declare {result} @{callee}({types})")
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        return self.emit(result, f"call {result} {name}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        values = self.alike(*operands)
        return self.call(f"llvm.{name}.{_suffix(values[0].type)}", values[0].type, *values)

    def outlined(self, name: str, body: Callable[..., Value | None], *arguments: Value) -> Value:
        """`body(*arguments)`, whose code the module holds once. Its type is that of the first."""
        type = arguments[0].type
        if (name := f"{name}.{_suffix(type)}") not in self.needs:
            helper = Function(name, type, [x.type for x in arguments])
            helper.needs = self.needs
            result = body(*helper.parameters) or helper.parameters[0]
            self.needs[name] = helper.text(result, "internal")
        return self.call(name, type, *arguments)

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def enter(self, label: str) -> None:
        """Go on in a new block."""
        self.lines += [f"br label %{label}", f"{label}:"]
        self._block = label

    def jump_if(self, condition: Value, label: str) -> None:
        self._block = self.label()
        self.lines += [f"br {condition}, label %{label}, label %{self._block}", f"{self._block}:"]

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        self.jump_if(~condition, after := self.label())
        yield
        self.enter(after)

    def unless(
        self, condition: Value, usual: Sequence[Value], others: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """The usual values, or on a condition others, which are computed only then."""
        before = self._block
        with self.when(condition):
            changed, inside = others(), self._block
        return [self.emit(a.type, _phi(a, before, b, inside)) for a, b in zip(usual, changed)]

    @contextlib.contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, *carried: Value
    ) -> Iterator[Loop]:
        """A loop over a range, whose body runs at least once."""
        first = [start if isinstance(start, Value) else self.constant(WORD, start), *carried]
        before, top = self._block, self.label()
        self.enter(top)
        place, phis = len(self.lines), [self.emit(x.type, "") for x in first]
        yield (loop := Loop(phis[0], phis[1:]))
        following = [loop.index + step, *loop.carried]
        again = following[0] < stop
        for line, (a, b) in enumerate(zip(first, following, strict=True), place):
            self.lines[line] += _phi(a, before, b, self._block)
        self.jump_if(again, top)


# Otherwise x86 would split the vectors of AVX-512 in two.
_WIDE = '"prefer-vector-width"="512"'


def _phi(a: Value, first: str, b: Value, second: str) -> str:
    return f"phi {a.type} [{a.name}, %{first}], [{b.name}, %{second}]"


def _suffix(type: Type) -> str:
    return f"{f'v{type.lanes}' * (type.lanes > 1)}{'f' if type.kind == 'f' else 'i'}{type.bits}"
