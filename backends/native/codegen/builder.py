"""A small builder that writes LLVM IR as text. llvmlite's own builder is many times slower.

Python's operators on an `IRValue` append instructions to its function, so an emitter reads like the
code that it generates. Control flow uses `with`: `with f.when(x > 0):` and `with f.loop(0, n):`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, final

import numpy as np

from unified_api.backends.native.ir.target import WORD_BYTES
from unified_api.core import DType

# Without this attribute, LLVM would split each AVX-512 vector in two.
_WIDE_VECTORS = '"prefer-vector-width"="512"'
# Marks a branch as nearly always taken, so that LLVM spills registers only on the other path.
_NEARLY_ALWAYS = ', !prof !{!"branch_weights", i32 100000, i32 1}'


class IRType(NamedTuple):
    """The type of a scalar or a vector. Unlike LLVM's types, it knows whether it is signed."""

    kind: str  # NumPy's "b", "i", "u" or "f", or else "p" for a pointer or "v" for void
    bits: int
    lanes: int = 1

    def with_lanes(self, lanes: int) -> IRType:
        return IRType(self.kind, self.bits, lanes)

    def with_kind(self, kind: str) -> IRType:
        return IRType(kind, 1 if kind == "b" else self.bits, self.lanes)

    @functools.cache  # noqa: B019
    def __str__(self) -> str:
        floating = {16: "half", 32: "float"}.get(self.bits, "double")
        name = {"f": floating, "p": "ptr", "v": "void"}.get(self.kind, f"i{self.bits}")
        return name if self.lanes == 1 else f"<{self.lanes} x {name}>"


BOOL = IRType("b", 1)
BYTE = IRType("u", 8)
INT = IRType("i", 32)
WORD = IRType("i", 64)
DOUBLE = IRType("f", 64)
POINTER = IRType("p", 64)
VOID = IRType("v", 0)

# A value, or a Python number that becomes a constant of the type of the value that it meets.
ValueOrNumber: TypeAlias = "IRValue | float"


@functools.cache
def type_of(dtype: DType) -> IRType:
    """Return a dtype's scalar type. Halves and complex numbers are held as plain bits."""
    if dtype.kind in "iu" or dtype.name in ("float32", "float64"):
        return IRType(dtype.kind, 8 * dtype.itemsize)
    return BOOL if dtype.kind == "b" else IRType("u", 8 * dtype.itemsize)


def _operator(
    floating: str = "", signed: str = "", unsigned: str = "", reflected: bool = False
) -> Callable[[IRValue, ValueOrNumber], IRValue]:
    """Return a binary method that picks its instruction by the kind of its operands.

    `unsigned` defaults to `signed`. A `reflected` method, such as `__rsub__`, swaps the operands.
    """
    by_kind = {"f": floating, "i": signed}
    is_comparison = "cmp" in signed

    def apply(self: IRValue, other: ValueOrNumber) -> IRValue:
        a, b = self.f.unify(other, self) if reflected else self.f.unify(self, other)
        instruction = by_kind.get(a.type.kind, unsigned or signed)
        type = a.type.with_kind("b") if is_comparison else a.type
        return self.f.emit(type, f"{instruction} {a}, {b.name}")

    return apply


@final
@dataclass(slots=True, eq=False)
class IRValue:
    """A register or a constant in the function `f`. A scalar that meets a vector is broadcast."""

    f: FunctionBuilder
    type: IRType
    name: str

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", reflected=True)
    __truediv__ = _operator("fdiv")
    __rtruediv__ = _operator("fdiv", reflected=True)
    # These two truncate toward zero as in C, and unlike Python.
    __floordiv__ = _operator(signed="sdiv", unsigned="udiv")
    __mod__ = _operator(signed="srem", unsigned="urem")
    __and__ = _operator(signed="and")
    __or__ = _operator(signed="or")
    __xor__ = _operator(signed="xor")
    __lshift__ = _operator(signed="shl")
    __rshift__ = _operator(signed="ashr", unsigned="lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    equals = _operator("fcmp oeq", "icmp eq")
    differs = _operator("fcmp une", "icmp ne")

    def __neg__(self) -> IRValue:
        return self.f.emit(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __invert__(self) -> IRValue:
        return self ^ -1

    def __abs__(self) -> IRValue:
        if self.type.kind == "f":
            return self.f.intrinsic("fabs", self)
        return (self < 0).select(-self, self)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def select(self, if_true: ValueOrNumber, if_false: ValueOrNumber) -> IRValue:
        """Choose between two values by this boolean, lane by lane."""
        a, b = (x.splat(self.type.lanes) for x in self.f.unify(if_true, if_false))
        return self.f.emit(a.type, f"select {self}, {a}, {b}")

    def rarely_select(self, if_true: ValueOrNumber, if_false: ValueOrNumber) -> IRValue:
        """Like `select`, for a boolean that is nearly always false.

        LLVM then makes a scalar choice a branch, which unlike a selection adds no latency.
        """
        a, b = (x.splat(self.type.lanes) for x in self.f.unify(if_false, if_true))
        hint = _NEARLY_ALWAYS if self.type.lanes == 1 else ""
        return self.f.emit(a.type, f"select {~self}, {a}, {b}{hint}")

    def at_most(self, limit: ValueOrNumber) -> IRValue:
        """Return the smaller of this value and `limit`. A NaN stays NaN."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: ValueOrNumber) -> IRValue:
        """Return the larger of this value and `limit`. A NaN stays NaN."""
        return (self < limit).select(limit, self)

    def any(self) -> IRValue:
        """Return whether any lane of this boolean is true."""
        return self._convert("bitcast", IRType("u", self.type.lanes)).differs(0)

    def _convert(self, instruction: str, type: IRType) -> IRValue:
        """Apply one of LLVM's conversion instructions, such as "bitcast", to get `type`."""
        return self.f.emit(type, f"{instruction} {self} to {type}")

    def to_pointer(self) -> IRValue:
        return self._convert("inttoptr", POINTER)

    def to_word(self) -> IRValue:
        return self._convert("ptrtoint", WORD)

    def bitcast(self, kind: str) -> IRValue:
        """Return the same bits as another kind of number: "f", "i" or "u"."""
        return self._convert("bitcast", self.type.with_kind(kind))

    def cast(self, to: IRType) -> IRValue:
        """Convert each lane, like `astype`. From float to integer it saturates, and NaN gives 0."""
        old = self.type
        new = to.with_lanes(old.lanes)
        if old == new:
            return self
        if new.kind == "b":
            return self.differs(0)
        if old.kind == new.kind == "f":
            return self._convert("fpext" if new.bits > old.bits else "fptrunc", new)
        if old.kind == "f":
            name = "llvm.fptosi.sat" if new.kind == "i" else "llvm.fptoui.sat"
            return self.f.call(f"{name}.{_type_suffix(new)}.{_type_suffix(old)}", new, self)
        if new.kind == "f":
            return self._convert("sitofp" if old.kind == "i" else "uitofp", new)
        if new.bits > old.bits:
            return self._convert("sext" if old.kind == "i" else "zext", new)
        return self._convert("trunc" if new.bits < old.bits else "bitcast", new)

    def splat(self, lanes: int) -> IRValue:
        """Return a vector with this scalar in every lane. A vector is returned as it is."""
        if lanes == 1 or self.type.lanes > 1:
            return self
        type = self.type.with_lanes(lanes)
        is_constant = not self.name.startswith("%")
        if is_constant:
            return IRValue(self.f, type, f"splat ({self})")
        first = self.f.emit(type, f"insertelement {type} poison, {self}, i32 0")
        mask = f"<{lanes} x i32> zeroinitializer"
        return self.f.emit(type, f"shufflevector {first}, {type} poison, {mask}")

    def lane(self, index: int) -> IRValue:
        """Return one lane of this vector. A scalar is returned as it is."""
        if self.type.lanes == 1:
            return self
        return self.f.emit(self.type.with_lanes(1), f"extractelement {self}, i32 {index}")

    def shuffle(self, lanes: Sequence[int], second: IRValue | None = None) -> IRValue:
        """Return the given lanes. The lanes of `second` are numbered after those of this vector."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        type = self.type.with_lanes(len(lanes))
        mask = self.f.constant_vector(INT, lanes)
        return self.f.emit(type, f"shufflevector {self}, {second or self}, {mask}")

    def offset(self, distance: ValueOrNumber) -> IRValue:
        """Return this pointer advanced by a number of bytes."""
        if not distance:
            return self
        text = distance if isinstance(distance, IRValue) else f"i64 {distance}"
        return self.f.emit(POINTER, f"getelementptr i8, {self}, {text}")

    def word(self, index: IRValue | int) -> IRValue:
        """Return a pointer to one entry of the array of words that this pointer points to."""
        return self.offset(index * WORD_BYTES)

    def load(self, type: IRType) -> IRValue:
        """Load from this pointer, which need not be aligned. A boolean is a byte in memory."""
        if type.kind == "b":
            return self.load(BYTE.with_lanes(type.lanes)).differs(0)
        return self.f.emit(type, f"load {type}, {self}, align 1")

    def load_if(self, mask: IRValue, type: IRType) -> IRValue:
        """Load the lanes where `mask` is true, and give 0 in the others, with no access to them."""
        if mask.type.lanes == 1:
            nothing = self.f.zeros(type.lanes * max(type.bits // 8, 1))
            return mask.select(self, nothing).load(type)
        if type.kind == "b":
            return self.load_if(mask, BYTE.with_lanes(type.lanes)).differs(0)
        name = f"llvm.masked.load.{_type_suffix(type)}.p0"
        alignment = self.f.constant(INT, 1)
        return self.f.call(name, type, self, alignment, mask, self.f.constant(type, 0))

    def store(self, value: IRValue, is_volatile: bool = False) -> None:
        """Store to this pointer, which need not be aligned. LLVM never merges a volatile store."""
        value = value.cast(BYTE) if value.type.kind == "b" else value
        instruction = "store volatile" if is_volatile else "store"
        self.f.lines.append(f"{instruction} {value}, {self}, align 1")


@dataclass(slots=True)
class LoopVariables:
    """The variables of `FunctionBuilder.loop`.

    The body assigns the next values to `carried`. After the loop, `carried` has the final values.
    """

    index: IRValue
    carried: list[IRValue]


@final
class FunctionBuilder:
    """Collects the instructions of one function.

    `module_globals` holds, by name, the text of the declarations and helper functions that it uses.
    All the functions of a module share that dictionary.
    """

    def __init__(
        self,
        name: str,
        result: IRType,
        parameters: Sequence[IRType],
        module_globals: dict[str, str],
    ) -> None:
        self.parameters = [IRValue(self, type, f"%p{i}") for i, type in enumerate(parameters)]
        self.lines: list[str] = []
        self._name = name
        self._result = result
        self._module_globals = module_globals
        self._numbers = itertools.count()  # for the names of registers and labels
        self._allocas: list[str] = []
        self._local_variables: dict[str, IRValue] = {}
        self._current_block = "entry"

    def text(self, result: IRValue, linkage: str = "") -> str:
        """Return the definition of the function, which ends by returning `result`."""
        parameters = ", ".join(map(str, self.parameters))
        signature = f"{self._result} @{self._name}({parameters})"
        head = f"define {linkage} {signature} nounwind {_WIDE_VECTORS} {{"
        return "\n".join([head, "entry:", *self._allocas, *self.lines, f"ret {result}", "}"])

    # The next three members serve the routines that a compiled program calls. Such a routine takes
    # a pointer to an array of operands, the number of its task, and the number of its thread.

    def operands(self, count: int, type: IRType = POINTER) -> list[IRValue]:
        """Load the routine's first `count` operands, each as a `type`."""
        return [self.parameters[0].word(i).load(type) for i in range(count)]

    @property
    def task(self) -> IRValue:
        return self.parameters[1]

    @property
    def thread(self) -> IRValue:
        return self.parameters[2]

    def emit(self, type: IRType, instruction: str) -> IRValue:
        """Append an instruction, and return its result."""
        name = f"%v{next(self._numbers)}"
        self.lines.append(instruction if type is VOID else f"{name} = {instruction}")
        return IRValue(self, type, name)

    def constant(self, type: IRType, number: float) -> IRValue:
        if type.kind == "f":
            size = type.bits // 8
            return self.constant_from_bits(type, int(np.array(number, f"f{size}").view(f"u{size}")))
        return self.constant_from_bits(type, int(number) % (1 << type.bits))

    def constant_from_bits(self, type: IRType, bits: int) -> IRValue:
        """Return the constant that has the bit pattern `bits` in every lane."""
        scalar = type.with_lanes(1)
        name = f"bitcast (i{type.bits} {bits} to {scalar})" if type.kind == "f" else str(bits)
        return IRValue(self, scalar, name).splat(type.lanes)

    def constant_vector(self, type: IRType, integers: Sequence[int]) -> IRValue:
        listed = ", ".join([f"{type} {n}" for n in integers])
        return IRValue(self, type.with_lanes(len(integers)), f"<{listed}>")

    def unify(self, *operands: ValueOrNumber) -> list[IRValue]:
        """Give numbers and scalars the type of the operand that has the most lanes."""
        type = max([x.type for x in operands if isinstance(x, IRValue)], key=lambda t: t.lanes)
        return [
            x.splat(type.lanes) if isinstance(x, IRValue) else self.constant(type, x)
            for x in operands
        ]

    def vector(self, lanes: Sequence[IRValue]) -> IRValue:
        """Return the vector of some scalars, or the scalar itself if there is only one."""
        if len(lanes) == 1:
            return lanes[0]
        result = IRValue(self, lanes[0].type.with_lanes(len(lanes)), "poison")
        for index, x in enumerate(lanes):
            result = self.emit(result.type, f"insertelement {result}, {x}, i32 {index}")
        return result

    def alloca(self, size: int) -> IRValue:
        """Return a pointer to `size` bytes on the stack."""
        name = f"%v{next(self._numbers)}"
        self._allocas.append(f"{name} = alloca i8, i64 {size}, align 64")
        return IRValue(self, POINTER, name)

    def zeros(self, size: int) -> IRValue:
        """Return a pointer to `size` bytes that are always 0."""
        name = f"zeros{size}"
        self._module_globals[name] = f"@{name} = private constant [{size} x i8] zeroinitializer"
        return IRValue(self, POINTER, f"@{name}")

    def local_variable(self, name: str, initial: IRValue) -> IRValue:
        """Return a pointer to the scalar of this name, which is a constant on entry."""
        if name not in self._local_variables:
            pointer = self._local_variables[name] = self.alloca(WORD_BYTES)
            self._allocas.append(f"store {initial}, {pointer}")
        return self._local_variables[name]

    def call(self, callee: str | IRValue, result: IRType, *arguments: IRValue) -> IRValue:
        """Call a function pointer, or by name an intrinsic or a C function of this process."""
        if isinstance(callee, str):
            types = ", ".join([str(x.type) for x in arguments])
            self._module_globals.setdefault(callee, f"declare {result} @{callee}({types})")
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        return self.emit(result, f"call {result} {name}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, *operands: ValueOrNumber) -> IRValue:
        """Call an LLVM intrinsic whose operands and result all have one type, such as "sqrt"."""
        values = self.unify(*operands)
        type = values[0].type
        return self.call(f"llvm.{name}.{_type_suffix(type)}", type, *values)

    def call_outlined(
        self, name: str, body: Callable[..., IRValue | None], *arguments: IRValue
    ) -> IRValue:
        """Call `body(*arguments)` as a helper function, which the module defines only once.

        The result has the type of the first argument. The helper is found by that type and `name`,
        so the name must say everything else that its code depends on.
        """
        type = arguments[0].type
        helper = self.outline(
            f"{name}.{_type_suffix(type)}", type, [x.type for x in arguments], body
        )
        return self.call(helper, type, *arguments)

    def outline(
        self,
        name: str,
        result: IRType,
        parameters: Sequence[IRType],
        body: Callable[..., IRValue | None],
    ) -> IRValue:
        """Return a pointer to the helper function `name`, which `body` emits if it is new."""
        if name not in self._module_globals:
            helper = FunctionBuilder(name, result, parameters, self._module_globals)
            returned = body(*helper.parameters) or helper.parameters[0]
            self._module_globals[name] = helper.text(returned, "internal")
        return IRValue(self, POINTER, f"@{name}")

    def new_label(self) -> str:
        return f"b{next(self._numbers)}"

    def start_block(self, label: str) -> None:
        """Fall through into a new basic block, which jumps to `label` reach too."""
        self.lines += [f"br label %{label}", f"{label}:"]
        self._current_block = label

    def jump_if(self, condition: IRValue, label: str, is_likely: bool = False) -> None:
        """Jump to `label` if the condition is true, and otherwise go on in a new basic block."""
        otherwise = self.new_label()
        hint = _NEARLY_ALWAYS if is_likely else ""
        self.lines += [f"br {condition}, label %{label}, label %{otherwise}{hint}", f"{otherwise}:"]
        self._current_block = otherwise

    def return_if(self, condition: IRValue) -> None:
        """Return zero from the function if the condition, which is rarely true, holds."""
        with self.when(condition, is_rare=True):
            self.lines += [f"ret {self._result} zeroinitializer", f"{self.new_label()}:"]

    @contextlib.contextmanager
    def when(self, condition: IRValue, is_rare: bool = False) -> Iterator[None]:
        """Run the code that the `with` block emits only if the condition is true."""
        skips = ~condition
        after = self.new_label()
        self.jump_if(skips, after, is_likely=is_rare)
        yield
        self.start_block(after)

    def replace_if(
        self,
        condition: IRValue,
        values: Sequence[IRValue],
        replacements: Callable[[], Sequence[IRValue]],
    ) -> list[IRValue]:
        """Return `values`, or if the condition is true `replacements()`, which runs only then."""
        before = self._current_block
        with self.when(condition):
            replaced = replacements()
            inside = self._current_block
        return [self.emit(a.type, _phi(a, before, b, inside)) for a, b in zip(values, replaced)]

    def if_else(
        self,
        condition: IRValue,
        if_true: Callable[[], Sequence[IRValue]],
        if_false: Callable[[], Sequence[IRValue]],
    ) -> list[IRValue]:
        """Run the code that one of two functions emits, and return that function's values."""
        first = self.new_label()
        after = self.new_label()
        self.jump_if(condition, first)
        false_values = if_false()
        false_block = self._current_block
        self.lines += [f"br label %{after}", f"{first}:"]
        self._current_block = first
        true_values = if_true()
        true_block = self._current_block
        self.start_block(after)
        pairs = zip(true_values, false_values, strict=True)
        return [self.emit(a.type, _phi(a, true_block, b, false_block)) for a, b in pairs]

    @contextlib.contextmanager
    def loop(
        self,
        start: ValueOrNumber,
        stop: ValueOrNumber,
        step: ValueOrNumber = 1,
        carried: Sequence[IRValue] = (),
    ) -> Iterator[LoopVariables]:
        """Repeat the code that the `with` block emits over a range, and always at least once.

        `carried` has the initial values of the variables that pass from one iteration to the next.
        """
        initial = [start if isinstance(start, IRValue) else self.constant(WORD, start), *carried]
        before = self._current_block
        top = self.new_label()
        self.start_block(top)
        # The phi instructions are left blank until the body has given their next values.
        first_phi_line = len(self.lines)
        index, *variables = [self.emit(x.type, "") for x in initial]
        loop = LoopVariables(index, variables)
        yield loop
        next_index = loop.index + step
        goes_on = next_index < stop
        pairs = zip(initial, [next_index, *loop.carried], strict=True)
        for line, (first, following) in enumerate(pairs, first_phi_line):
            self.lines[line] += _phi(first, before, following, self._current_block)
        self.jump_if(goes_on, top)

    def endless_loop(
        self, carried: Sequence[IRValue] = ()
    ) -> contextlib.AbstractContextManager[LoopVariables]:
        """Like `loop`, but only a jump leaves it."""
        return self.loop(0, 1, step=0, carried=carried)


def _phi(a: IRValue, a_block: str, b: IRValue, b_block: str) -> str:
    """Return the instruction that gives `a` after a jump from `a_block`, or `b` from `b_block`."""
    return f"phi {a.type} [{a.name}, %{a_block}], [{b.name}, %{b_block}]"


def _type_suffix(type: IRType) -> str:
    """Return a type as the names of intrinsics spell it, such as `v8f32`."""
    scalar = f"f{type.bits}" if type.kind == "f" else f"i{type.bits}"
    return f"v{type.lanes}{scalar}" if type.lanes > 1 else scalar
