"""What a function does with the values that it names, as far as its bytecode shows.

This runs the code over a stack of chains, such as `self.config["rate"]`. A chain that goes anywhere
that is not understood has *escaped*: it may come back as the unknown root of any other chain. So an
instruction that is missing here costs precision, and never lets a read go unseen.
"""

import collections
import dis
import functools
import inspect
import itertools
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, final

Step: TypeAlias = tuple[Literal[".", "[]", "in"], Any]  # the key may be a chain
ANY_ATTRIBUTE: Step = (".", "*")

_IDLE = re.compile(
    "NOP|RESUME|PRECALL|PUSH_NULL|EXTENDED_ARG|COPY_FREE_VARS|MAKE_CELL|NOT_TAKEN|JUMP_FORWARD"
)
_ENDS = ("JUMP_FORWARD", "RETURN_VALUE")  # after which the next instruction does not follow
_GIVES_ONE = re.compile("(BINARY|UNARY|COMPARE|BUILD|FORMAT|TO)_.*")
_FORMAT_FIELD = re.compile(r"\{\w*((?:\.\w+)+)")  # as in "{0.rate}"
# pytest adds calls of these to an `assert`, `locals()` among them, only to word its failure.
_PYTESTS_OWN = (("global", "@py_builtins"), ("global", "@pytest_ar"))


class Chain(NamedTuple):
    """A root, and the attributes and constant items that are then taken from it."""

    root: Literal["global", "cell", "parameter", "constant", "unknown"] = "unknown"
    name: Any = None
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> "Chain":
        if self.root == "constant":
            return Chain(steps=(step,))
        return self._replace(steps=(*self.steps, step))


class Call(NamedTuple):
    callee: Chain
    args: tuple[Chain, ...]
    kwargs: tuple[tuple[str, Chain], ...]


@dataclass
class Uses:
    """Of a function and those defined in it."""

    escaped: list[Chain] = field(default_factory=list)
    looked_at: list[Chain] = field(default_factory=list)  # as by `is`, which reads nothing inside
    shared: list[Chain] = field(default_factory=list)  # with other methods, through `super`
    assigned: list[Chain] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    imports: list[tuple[str, int]] = field(default_factory=list)  # each name, and its level
    strings: set[str] = field(default_factory=set)
    compares_identity: bool = False  # of two values, neither of which is a constant


@functools.lru_cache(maxsize=4096)
def uses_of(code: types.CodeType) -> Uses:
    uses = Uses()
    scope = {name: Chain("cell", name) for name in code.co_freevars}
    _Reader(code, uses, scope | {name: Chain("parameter", name) for name in _parameters(code)})
    uses.escaped, uses.calls = list(dict.fromkeys(uses.escaped)), list(dict.fromkeys(uses.calls))
    return uses


@final
class _Reader:
    """The stack leaves out the `NULL`s of calls, whose places differ between Python versions."""

    def __init__(self, code: types.CodeType, uses: Uses, scope: dict[str, Chain]) -> None:
        self._code, self._uses, self._scope = code, uses, scope
        self._stack: list[Chain] = []
        self._keywords: tuple[str, ...] = ()
        self._stores = collections.Counter(_stored_names(code))
        self._stores.update(scope.keys())  # being passed in is a first binding
        self._read_all(_instructions(code))
        for inner in _inner_code(code):
            free = {name: self._variable(name) for name in inner.co_freevars}
            _Reader(inner, uses, free | dict.fromkeys(_parameters(inner), Chain()))

    def _read_all(self, instructions: list[dis.Instruction]) -> None:
        """Where ways join, as after `a if c else b`, the stack keeps what they agree on."""
        jumps = [x for x in instructions if x.opcode in dis.hasjrel]
        loops = {x.argval for x in jumps if x.argval <= x.offset}
        arriving: dict[int, list[list[Chain]]] = collections.defaultdict(list)
        for before, instruction in zip([instructions[0], *instructions], instructions):
            if instruction.is_jump_target:
                ways = arriving[instruction.offset] + [[]] * (instruction.offset in loops)
                self._join(ways if before.opname in _ENDS and ways else [self._stack, *ways])
            self._read(instruction)
            if instruction.opcode in dis.hasjrel:
                arriving[instruction.argval].append(list(self._stack))

    def _join(self, stacks: list[list[Chain]]) -> None:
        columns = list(itertools.zip_longest(*map(reversed, stacks), fillvalue=Chain()))[::-1]
        self._uses.escaped += [x for column in columns if len(set(column)) > 1 for x in column]
        self._stack = [column[0] if len(set(column)) == 1 else Chain() for column in columns]

    def _read(self, instruction: dis.Instruction) -> None:
        kind, value, count = instruction.opname, instruction.argval, instruction.arg or 0
        uses, stack, pop = self._uses, self._stack, self._pop
        if "_FAST" in kind or kind.endswith("_DEREF"):
            for action, name in _variable_actions(instruction):
                self._use_variable(action, name, is_cell=kind.endswith("_DEREF"))
        elif kind in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
            stack.append(Chain("constant", value) if _is_key(value) else Chain())
            constants = value if isinstance(value, tuple | frozenset) else [value]
            uses.strings.update(x for x in constants if type(x) is str)
            for path in _FORMAT_FIELD.findall(value) if type(value) is str else ():
                uses.escaped.append(Chain(steps=tuple((".", x) for x in path.split(".")[1:])))
        elif kind in ("LOAD_GLOBAL", "LOAD_NAME"):
            stack.append(Chain("global", value))
        elif kind in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(pop(1)[0].then((".", value)))
        elif kind == "BINARY_SUBSCR" or (kind, instruction.argrepr) == ("BINARY_OP", "[]"):
            stack.append(self._item(*pop(2)))
        elif kind == "CONTAINS_OP":
            key, container = pop(2)
            uses.looked_at.append(container.then(("in", key)))
            stack.append(Chain())
        elif kind in ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL"):
            if kind == "STORE_GLOBAL":
                uses.assigned.append(Chain("global", value))
            elif kind == "STORE_ATTR":
                uses.assigned.append(pop(1)[0].then((".", value)))
            else:
                uses.assigned.append(self._item(*pop(2)))
            uses.escaped += pop(1)
        elif kind == "LOAD_SUPER_ATTR":
            uses.shared.append(pop(3)[-1])
            stack.append(Chain().then((".", value)))
        elif kind == "KW_NAMES":
            self._keywords = self._code.co_consts[count]
        elif kind in ("CALL", "CALL_KW"):
            self._call(count, pop(1)[0].name if kind == "CALL_KW" else self._keywords)
        elif kind in ("COPY", "SWAP"):
            top = pop(count)
            stack += [*top, top[0]] if kind == "COPY" else [top[-1], *top[1:-1], top[0]]
        elif kind == "IS_OP":
            uses.looked_at += (pair := pop(2))
            uses.compares_identity |= all(x.root != "constant" for x in pair)
            stack.append(Chain())
        elif _GIVES_ONE.fullmatch(kind):
            uses.escaped += pop(1 - dis.stack_effect(instruction.opcode, instruction.arg))
            stack.append(Chain())
        elif kind == "POP_TOP" or kind.startswith("POP_JUMP"):
            (uses.escaped if kind.endswith(("TRUE", "FALSE")) else uses.looked_at).extend(pop(1))
        elif not _IDLE.fullmatch(kind):
            self._read_other(kind, value)

    def _read_other(self, kind: str, value: Any) -> None:
        if kind == "IMPORT_NAME":
            self._uses.imports.append((value, self._pop(2)[0].name or 0))
        elif kind == "IMPORT_FROM":
            self._uses.escaped.append(Chain(steps=((".", value),)))
        elif kind == "MATCH_CLASS":
            self._uses.escaped.append(Chain(steps=(ANY_ATTRIBUTE,)))
        self._forget()

    def _use_variable(self, action: str, name: str, is_cell: bool) -> None:
        if action == "LOAD":
            # Any other load of a cell is of the cell itself, to make a closure.
            shared = name in self._code.co_cellvars or name in self._code.co_freevars
            self._stack.append(self._variable(name) if is_cell or not shared else Chain())
        elif action == "STORE":
            (value,) = self._pop(1)
            if name not in self._scope and self._stores[name] == 1:
                self._scope[name] = value  # from here on it is another name for that chain
                return
            self._uses.escaped.append(value)
            if self._scope.get(name) == Chain("cell", name):
                self._uses.assigned.append(Chain("cell", name))

    def _variable(self, name: str) -> Chain:
        first = self._scope.setdefault(name, Chain())
        if self._stores[name] <= 1:
            return first
        self._uses.escaped.append(first)
        return Chain()

    def _item(self, container: Chain, key: Chain) -> Chain:
        return container.then(("[]", key.name if key.root == "constant" else key))

    def _call(self, count: int, keywords: tuple[str, ...]) -> None:
        callee, *given = self._pop(count + 1)
        positional = count - len(keywords)
        args, kwargs = tuple(given[:positional]), tuple(zip(keywords, given[positional:]))
        self._keywords = ()
        if callee[:2] not in _PYTESTS_OWN:
            self._uses.calls.append(Call(callee, args, kwargs))
        self._uses.strings.update(keywords)
        self._stack.append(Chain())
        if callee == Chain("global", "super") and self._code.co_argcount:
            self._uses.shared.append(self._variable(self._code.co_varnames[0]))

    def _pop(self, count: int) -> list[Chain]:
        """The top of the stack, in order. What has been forgotten is unknown."""
        start = max(len(self._stack) - count, 0)
        top, self._stack[start:] = self._stack[start:], []
        return [Chain()] * (count - len(top)) + top

    def _forget(self) -> None:
        self._uses.escaped += self._pop(len(self._stack))


@functools.lru_cache(maxsize=64)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _variable_actions(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """From Python 3.13, one instruction may load or store two variables."""
    names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
    return zip(re.findall("LOAD|STORE|DELETE", instruction.opname), names)


def _stored_names(code: types.CodeType) -> Iterator[str]:
    """A name for each place that binds one of the code's variables, in inner functions too."""
    for instruction in _instructions(code):
        if "_FAST" in instruction.opname or instruction.opname.endswith("_DEREF"):
            for action, name in _variable_actions(instruction):
                if action == "STORE":
                    yield name
    for inner in _inner_code(code):
        yield from (name for name in _stored_names(inner) if name in inner.co_freevars)


def _inner_code(code: types.CodeType) -> list[types.CodeType]:
    return [x for x in code.co_consts if isinstance(x, types.CodeType)]


def _parameters(code: types.CodeType) -> tuple[str, ...]:
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def _is_key(constant: object) -> bool:
    return not isinstance(constant, slice | types.CodeType) and (
        type(constant) is not tuple or all(map(_is_key, constant))
    )
