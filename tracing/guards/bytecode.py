"""Summarizing what a function does with the values that it names, from its bytecode alone.

The bytecode is interpreted over a stack of *access paths* in place of values. An access path is a
variable with the attributes and items that are then taken from it, such as `self.config["rate"]`.

When an instruction that is not modelled here uses a path, that path *escapes*: its value may come
back anywhere, as the unknown root of another path. So a missing instruction only costs precision,
and never lets a read go unseen. That keeps the analysis sound on new versions of Python.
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

# One step of an access path: `x.key`, `x[key]` or `key in x`. A computed key is an `AccessPath`.
Access: TypeAlias = tuple[Literal[".", "[]", "in"], Any]
ANY_NAME = "*"  # stands for the name of an attribute that is computed at run time
ANY_ATTRIBUTE: Access = (".", ANY_NAME)

_NO_STACK_EFFECT = re.compile(
    "NOP|RESUME|PRECALL|PUSH_NULL|EXTENDED_ARG|COPY_FREE_VARS|MAKE_CELL|NOT_TAKEN|JUMP_FORWARD"
)
_NO_FALL_THROUGH = ("JUMP_FORWARD", "RETURN_VALUE")
_PUSHES_ONE_RESULT = re.compile("(BINARY|UNARY|COMPARE|BUILD|FORMAT|TO)_.*")
_FORMAT_FIELD = re.compile(r"\{\w*((?:\.\w+)+)")  # the attributes in a string such as "{0.rate}"
# pytest rewrites an `assert` to call these globals, only to word its failure. They include
# `locals()`, which would make the function uncacheable.
_PYTEST_GLOBALS = ("@py_builtins", "@pytest_ar")


class AccessPath(NamedTuple):
    """A root, and the attributes and items that are then taken from it.

    Attributes:
        root: What kind of thing the path starts from. A "cell" is a variable of a closure.
        name: The name of that variable, or the value itself if the root is a constant.
        steps: The accesses, in order.
    """

    root: Literal["global", "cell", "parameter", "constant", "unknown"] = "unknown"
    name: Any = None
    steps: tuple[Access, ...] = ()

    def then(self, step: Access) -> "AccessPath":
        """Return this path with one more step."""
        if self.root == "constant":
            return AccessPath(steps=(step,))
        return self._replace(steps=(*self.steps, step))


_UNKNOWN = AccessPath()


class CallSite(NamedTuple):
    """One call in the code, with an access path for the function and for each argument."""

    callee: AccessPath
    args: tuple[AccessPath, ...]
    kwargs: tuple[tuple[str, AccessPath], ...]


@dataclass
class CodeSummary:
    """How a function, and the functions that are defined inside it, use their access paths.

    Attributes:
        escaped: Paths whose values may be used in any way.
        compared: Paths that are evaluated, but not looked into, as in `x is None`.
        passed_to_super: The `self` of each use of `super`, which base classes' methods receive.
        assigned: The targets of assignments, other than local variables.
        calls: The calls, whose arguments have not escaped yet.
        imports: The name of each imported module, and its number of leading dots.
        strings: The string constants and keywords, from which an attribute's name may be computed.
        compares_identity: Whether `is` compares two values, neither of which is a constant.
    """

    escaped: list[AccessPath] = field(default_factory=list)
    compared: list[AccessPath] = field(default_factory=list)
    passed_to_super: list[AccessPath] = field(default_factory=list)
    assigned: list[AccessPath] = field(default_factory=list)
    calls: list[CallSite] = field(default_factory=list)
    imports: list[tuple[str, int]] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    compares_identity: bool = False


@functools.lru_cache(maxsize=4096)
def summarize(code: types.CodeType) -> CodeSummary:
    """Return the summary of a function's code. It is cached, so callers must not change it."""
    summary = CodeSummary()
    cells = {name: AccessPath("cell", name) for name in code.co_freevars}
    parameters = {name: AccessPath("parameter", name) for name in _parameter_names(code)}
    _BytecodeInterpreter(code, summary, cells | parameters).run()
    summary.escaped = list(dict.fromkeys(summary.escaped))
    summary.calls = list(dict.fromkeys(summary.calls))
    return summary


@final
class _BytecodeInterpreter:
    """Runs one code object over a stack of access paths, and adds what it sees to a summary.

    `variables` has the path that each variable stands for. The stack leaves out the `NULL` that
    Python pushes for a call, whose position differs between versions.
    """

    def __init__(
        self, code: types.CodeType, summary: CodeSummary, variables: dict[str, AccessPath]
    ) -> None:
        self._code = code
        self._summary = summary
        self._variables = variables
        self._stack: list[AccessPath] = []
        self._keywords: tuple[str, ...] = ()  # of the next call, before Python 3.13
        self._binding_counts = collections.Counter(_bound_names(code))
        self._binding_counts.update(variables.keys())  # being passed in is a first binding

    def run(self) -> None:
        """Interpret the code, and then the functions that are defined inside it."""
        self._interpret_all(_instructions(self._code))
        for inner in _inner_code(self._code):
            cells = {name: self._load(name) for name in inner.co_freevars}
            parameters = dict.fromkeys(_parameter_names(inner), _UNKNOWN)
            _BytecodeInterpreter(inner, self._summary, cells | parameters).run()

    def _interpret_all(self, instructions: list[dis.Instruction]) -> None:
        """Make one pass over the instructions, and merge the stacks wherever branches meet."""
        jumps = [x for x in instructions if x.opcode in dis.hasjrel]
        loop_heads = {jump.argval for jump in jumps if jump.argval <= jump.offset}
        stacks_by_target: dict[int, list[list[AccessPath]]] = collections.defaultdict(list)
        falls_through = True
        for instruction in instructions:
            if instruction.is_jump_target:
                stacks = list(stacks_by_target[instruction.offset])
                if instruction.offset in loop_heads:
                    stacks.append([])  # nothing is known yet of the stack at the jump back
                if falls_through or not stacks:
                    stacks.insert(0, self._stack)
                self._merge(stacks)
            self._interpret(instruction)
            if instruction.opcode in dis.hasjrel:
                stacks_by_target[instruction.argval].append(list(self._stack))
            falls_through = instruction.opname not in _NO_FALL_THROUGH

    def _merge(self, stacks: list[list[AccessPath]]) -> None:
        """Keep the entries on which the stacks agree, counting from the top. The others escape."""
        from_the_top = itertools.zip_longest(*map(reversed, stacks), fillvalue=_UNKNOWN)
        merged = []
        for candidates in reversed(list(from_the_top)):
            if len(set(candidates)) == 1:
                merged.append(candidates[0])
            else:
                self._summary.escaped += candidates
                merged.append(_UNKNOWN)
        self._stack = merged

    def _interpret(self, instruction: dis.Instruction) -> None:
        """Apply one instruction to the stack, and add the paths that it uses to the summary."""
        opname, argument = instruction.opname, instruction.argval
        count = instruction.arg or 0
        summary, stack = self._summary, self._stack
        if _is_variable_instruction(instruction):
            for action, name in _variable_actions(instruction):
                if action == "LOAD":
                    self._push_variable(name, dereferences=opname.endswith("_DEREF"))
                elif action == "STORE":
                    self._store_variable(name)
        elif opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
            self._push_constant(argument)
        elif opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            stack.append(AccessPath("global", argument))
        elif opname in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(self._pop().then((".", argument)))
        elif opname == "BINARY_SUBSCR" or (opname == "BINARY_OP" and instruction.argrepr == "[]"):
            stack.append(self._pop_subscript())
        elif opname == "CONTAINS_OP":
            key, container = self._pop_many(2)
            summary.compared.append(container.then(("in", key)))
            stack.append(_UNKNOWN)
        elif opname == "STORE_GLOBAL":
            self._assign(AccessPath("global", argument))
        elif opname == "STORE_ATTR":
            self._assign(self._pop().then((".", argument)))
        elif opname == "STORE_SUBSCR":
            self._assign(self._pop_subscript())
        elif opname == "LOAD_SUPER_ATTR":
            _super, _class, instance = self._pop_many(3)
            summary.passed_to_super.append(instance)
            stack.append(_UNKNOWN.then((".", argument)))
        elif opname == "KW_NAMES":
            self._keywords = self._code.co_consts[count]
        elif opname == "CALL":
            self._call(count, self._keywords)
        elif opname == "CALL_KW":
            self._call(count, keywords=self._pop().name)
        elif opname == "COPY":
            top = self._pop_many(count)
            stack += [*top, top[0]]
        elif opname == "SWAP":
            deepest, *between, top_entry = self._pop_many(count)
            stack += [top_entry, *between, deepest]
        elif opname == "IS_OP":
            operands = self._pop_many(2)
            summary.compared += operands
            summary.compares_identity |= all(x.root != "constant" for x in operands)
            stack.append(_UNKNOWN)
        elif _PUSHES_ONE_RESULT.fullmatch(opname):
            operand_count = 1 - dis.stack_effect(instruction.opcode, instruction.arg)
            summary.escaped += self._pop_many(operand_count)
            stack.append(_UNKNOWN)
        elif opname.startswith("POP_JUMP") and opname.endswith(("TRUE", "FALSE")):
            summary.escaped.append(self._pop())  # its truth may depend on anything in it
        elif opname.startswith("POP_JUMP") or opname == "POP_TOP":
            summary.compared.append(self._pop())
        elif not _NO_STACK_EFFECT.fullmatch(opname):
            self._interpret_unmodelled(opname, argument)

    def _interpret_unmodelled(self, opname: str, argument: Any) -> None:
        """Let the whole stack escape, since the instruction's effect on it is not known."""
        summary = self._summary
        if opname == "IMPORT_NAME":
            level, _names = self._pop_many(2)
            summary.imports.append((argument, level.name or 0))
        elif opname == "IMPORT_FROM":
            summary.escaped.append(_UNKNOWN.then((".", argument)))
        elif opname == "MATCH_CLASS":
            summary.escaped.append(_UNKNOWN.then(ANY_ATTRIBUTE))
        summary.escaped += self._pop_many(len(self._stack))

    def _push_constant(self, value: Any) -> None:
        """Push a constant, and note its strings and any attributes that its format fields read."""
        self._stack.append(AccessPath("constant", value) if _can_be_key(value) else _UNKNOWN)
        items = value if isinstance(value, tuple | frozenset) else [value]
        self._summary.strings.update(x for x in items if type(x) is str)
        if type(value) is str:
            for dotted in _FORMAT_FIELD.findall(value):
                names = dotted.removeprefix(".").split(".")
                self._summary.escaped.append(AccessPath(steps=tuple((".", x) for x in names)))

    def _push_variable(self, name: str, dereferences: bool) -> None:
        is_cell = name in self._code.co_cellvars or name in self._code.co_freevars
        if is_cell and not dereferences:  # the cell itself is loaded, to make a closure
            self._stack.append(_UNKNOWN)
        else:
            self._stack.append(self._load(name))

    def _load(self, name: str) -> AccessPath:
        """Return the path that a variable stands for, which is unknown if it is bound twice."""
        first_binding = self._variables.setdefault(name, _UNKNOWN)
        if self._binding_counts[name] <= 1:
            return first_binding
        self._summary.escaped.append(first_binding)
        return _UNKNOWN

    def _store_variable(self, name: str) -> None:
        """Pop a path into a variable. The path escapes unless `name` is bound only here."""
        value = self._pop()
        if name not in self._variables and self._binding_counts[name] == 1:
            self._variables[name] = value  # from here on the variable is an alias of that path
            return
        self._summary.escaped.append(value)
        cell = AccessPath("cell", name)
        if self._variables.get(name) == cell:  # it is `nonlocal`
            self._summary.assigned.append(cell)

    def _assign(self, target: AccessPath) -> None:
        """Record that the value on top of the stack is stored in the target."""
        self._summary.assigned.append(target)
        self._summary.escaped.append(self._pop())

    def _call(self, argument_count: int, keywords: tuple[str, ...]) -> None:
        """Pop a function and its arguments, record the call, and push its unknown result."""
        callee, *arguments = self._pop_many(argument_count + 1)
        positional_count = argument_count - len(keywords)
        args = tuple(arguments[:positional_count])
        kwargs = tuple(zip(keywords, arguments[positional_count:]))
        self._keywords = ()
        if not (callee.root == "global" and callee.name in _PYTEST_GLOBALS):
            self._summary.calls.append(CallSite(callee, args, kwargs))
        self._summary.strings.update(keywords)
        self._stack.append(_UNKNOWN)
        if callee == AccessPath("global", "super") and self._code.co_argcount:
            first_parameter = self._code.co_varnames[0]
            self._summary.passed_to_super.append(self._load(first_parameter))

    def _pop_subscript(self) -> AccessPath:
        """Pop a container and a key, and return the path of `container[key]`."""
        container, key = self._pop_many(2)
        return container.then(("[]", key.name if key.root == "constant" else key))

    def _pop(self) -> AccessPath:
        return self._stack.pop() if self._stack else _UNKNOWN

    def _pop_many(self, count: int) -> list[AccessPath]:
        """Pop entries, and return the deepest first. Entries that escaped earlier are unknown."""
        return [self._pop() for _ in range(count)][::-1]


@functools.lru_cache(maxsize=64)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _is_variable_instruction(instruction: dis.Instruction) -> bool:
    """Return whether the instruction loads, stores or deletes a local or a closure's variable."""
    return "_FAST" in instruction.opname or instruction.opname.endswith("_DEREF")


def _variable_actions(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Yield pairs such as `("LOAD", "x")`. From Python 3.13, one instruction may have two."""
    names = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
    return zip(re.findall("LOAD|STORE|DELETE", instruction.opname), names)


def _bound_names(code: types.CodeType) -> Iterator[str]:
    """Yield a variable's name for each instruction that binds it, in inner functions too."""
    for instruction in filter(_is_variable_instruction, _instructions(code)):
        for action, name in _variable_actions(instruction):
            if action == "STORE":
                yield name
    for inner in _inner_code(code):
        yield from (name for name in _bound_names(inner) if name in inner.co_freevars)


def _inner_code(code: types.CodeType) -> list[types.CodeType]:
    return [x for x in code.co_consts if isinstance(x, types.CodeType)]


def _parameter_names(code: types.CodeType) -> tuple[str, ...]:
    starred_count = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred_count]


def _can_be_key(constant: object) -> bool:
    """Return whether a constant can select one item of a container, as a slice does not."""
    if type(constant) is tuple:
        return all(map(_can_be_key, constant))
    return not isinstance(constant, slice | types.CodeType)
