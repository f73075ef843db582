"""Writes nested loops and branches that read and update arrays at traced indices.

Every array has one shape, so any array can stand for any other. Statements often go back to an old
version of an array, and carries are swapped, repeated or passed through. These are the cases in
which an update must not be done in place.

Running nested loops as they are written would take too long, so this family keeps track of the
kind of each value instead.
"""

import math
from typing import NamedTuple

from tests.fuzz.families.shifts import any_slice
from tests.fuzz.families.writer import Writer
from tests.fuzz.programs import define, weighted_choice

_DTYPES = {"float64": 14, "float32": 4, "complex128": 0.6}
_MAX_DEPTH = 3
_MAX_ITERATIONS = 24  # of an innermost body, since the reference runs each one in Python
_STATEMENT_BUDGETS = (
    2,
    2,
    3,
    3,
    4,
    7,
)  # after so many statements, each block is as short as can be


class _Index(NamedTuple):
    """An integer scalar, with the lowest and the highest value that it takes."""

    text: str
    low: int
    high: int


class _Scope(NamedTuple):
    """The values that a statement may use, each list with the oldest first."""

    arrays: list[str]
    scalars: list[str]
    indices: list[_Index]
    depth: int = 0  # how many loops and branches enclose the statement
    iterations: int = 1  # how often the statement runs

    def nested(self, length=1):
        """Return a copy for the body of a loop of this length, or for a branch."""
        lists = list(self.arrays), list(self.scalars), list(self.indices)
        return _Scope(*lists, self.depth + 1, self.iterations * max(length, 1))


def generate(seed):
    w = Writer(seed, _DTYPES)
    w.may_be_empty = False
    writer = _LoopWriter(w)
    first = w.argument(writer.shape)
    start = _Index(w.integer(0, 2), 0, 2)
    scope = _Scope([w.one_of(first, f"({first} * 2)")], [w.argument(())], [start])
    if w.chance(0.25):  # then the gradient reaches `x0` only through reads inside the loops
        scope.arrays.append(w.one_of(f"ua.ones_like({first})", w.argument(writer.shape)))
        writer.source = first
    w.lines += w.one_of(writer.scan, writer.scan, writer.scan, writer.while_loop)(scope)
    if w.chance(0.2):
        w.lines += writer.block(scope, 1)
    results = [scope.arrays[-1], *writer.stacks[-1:]]
    if w.chance(0.5):
        results.append(w.choose.choice(scope.arrays + scope.scalars))
    return w.program(results, derivative_share=0.55)


class _LoopWriter:
    """Writes statements. The methods that return lines also add the names they bind to `scope`."""

    def __init__(self, w):
        self.w = w
        self.shape = w.shape()
        self.source = None  # an array that every update reads, if there is one
        self.stacks = []  # the stacked outputs of the outermost scans
        self._reversed_axes = tuple(reversed(range(len(self.shape))))
        self._budget = w.choose.choice(_STATEMENT_BUDGETS)
        self._may_overrun = w.chance(0.03)  # whether an index may be out of range

    def block(self, scope, count):
        """Return the lines of `count` random statements."""
        lines = []
        for _ in range(count):
            self._budget -= 1
            kinds = {self.update: 7, self.respelled: 1.5, self.read: 1.2, self.whole_array: 0.6}
            if scope.depth < _MAX_DEPTH and self._budget > 0:
                nested = {self.scan: 2.5, self.while_loop: 1, self.cond: 2.5, self.switch: 0.8}
                kinds |= {kind: weight / (scope.depth or 1) for kind, weight in nested.items()}
            lines += weighted_choice(self.w.choose, kinds)(scope)
            if self._budget <= 0:
                break
        return lines

    def _recent(self, values):
        """Return the newest value, or sometimes an older one."""
        return values[-1] if self.w.chance(0.7) else self.w.choose.choice(values)

    def _position(self, scope, n, room=0):
        """Return a traced index into an axis of size `n`, with `room` more entries after it."""
        w = self.w
        i, j = self._recent(scope.indices), w.choose.choice(scope.indices)
        shift = w.one_of(1, 1, 2, -1, -1, -2)
        index = w.one_of(
            i,
            i,
            _Index(f"{i.text} + {shift}", i.low + shift, i.high + shift),
            _Index(f"{i.text} + {shift}", i.low + shift, i.high + shift),
            _Index(f"{n - 1} - {i.text}", n - 1 - i.high, n - 1 - i.low),
            _Index(f"2 * {i.text}", 2 * i.low, 2 * i.high),
            _Index(f"{i.text} // 2", i.low // 2, i.high // 2),
            _Index(f"{i.text} - {j.text}", i.low - j.high, i.high - j.low),
        )
        if self._may_overrun or (-n <= index.low and index.high + room < n):
            return index.text
        return f"({index.text}) % {n - room}"

    def _layout(self):
        """Draw how a key treats each axis. Two keys of one layout select the same shape.

        An entry is None for a single position, the text of a slice, or a window's length.
        """
        w = self.w
        layout = [w.one_of(None, None, None, ":", ":", any_slice(w, n)) for n in self.shape]
        axis = w.choose.randrange(len(self.shape))
        layout[axis] = min(w.one_of(2, 3, 5), self.shape[axis]) if w.chance(0.25) else None
        return layout

    def _key(self, scope, layout=None):
        """Return the text of a key with this layout. By default it selects one entry."""
        w = self.w
        parts = []
        for n, entry in zip(self.shape, layout or [None] * len(self.shape)):
            if isinstance(entry, str):
                parts.append(entry)
            elif entry is None:
                is_static = w.chance(0.2)
                parts.append(
                    str(w.choose.randrange(-n, n)) if is_static else self._position(scope, n)
                )
            elif w.chance(0.7):
                parts.append(f"{self._position(scope, n, entry - 1)} + ua.arange({entry})")
            else:  # any indices, which may repeat
                parts.append(w.integer(-n, n - 1, (entry,)))
        return ", ".join(parts)

    def _bind(self, names, expression):
        names.append(self.w.new_name())
        return [f"{names[-1]} = {expression}"]

    def update(self, scope):
        w = self.w
        layout = self._layout()
        target = self._recent(scope.arrays)
        key = self._key(scope, layout)
        near = f"{w.one_of(target, self._recent(scope.arrays))}[{self._key(scope, layout)}]"
        other = f"{self.source or w.choose.choice(scope.arrays)}[{self._key(scope, layout)}]"
        s = self._recent(scope.scalars)
        forms = [f"squash({near}) * {other}", f"{near} * 0.5 + {other}", other]
        if not self.source:
            forms += [f"squash({near} + {s})", f"squash({target}[{key}]) * {s}", s]
        how = w.one_of(*["set"] * 7, *["add"] * 4, "multiply", "max")
        if how == "max" and "complex" in w.dtype:
            how = "add"
        value = w.choose.choice(forms)
        value = f"squash({value})" if how == "multiply" else value
        return self._bind(scope.arrays, f"{target}.at[{key}].{how}({value})")

    def respelled(self, scope):
        """Return a small update that is written in one of the less direct ways."""
        w = self.w
        x = self._recent(scope.arrays)
        source = self.source or self._recent(scope.arrays)
        first, last = (self._position(scope, n) for n in (self.shape[0], self.shape[-1]))
        flat = self._position(scope, math.prod(self.shape))
        entry = w.one_of(
            source + "".join(f"[{self._position(scope, n)}]" for n in self.shape),
            f"ua.take({source}, {flat})",
            f"ua.sum(ua.take({source}, {last}, axis=-1))",
            f"ua.sum(ua.permute_dims({source}, {self._reversed_axes})[{last}])",
        )
        value = f"squash({entry})"
        transposed = f"ua.permute_dims({x}, {self._reversed_axes})"
        forms = [
            f"{x}.reshape(-1).at[{flat}].set({value}).reshape({self.shape})",
            f"ua.permute_dims({transposed}.at[{last}].add({value}), {self._reversed_axes})",
            f"{x}.at[{first}].set({x}[{first}] + {value})",
            f"{x}.at[{first}].set(ua.where({self._condition(scope)}, {value}, {x}[{first}]))",
            f"ua.where({self._condition(scope)}, {x}.at[{first}].set({value}), {x})",
            f"ua.where(ua.arange({self.shape[-1]}) == {last}, {value}, {x})",
            f"{x} + ua.zeros_like({x}).at[{first}].set({value})",
        ]
        if len(self.shape) > 1:
            forms += [f"{x}.at[{first}].set({x}[{first}].at[..., {last}].set({value}))"] * 2
        return self._bind(scope.arrays, w.choose.choice(forms))

    def read(self, scope):
        w = self.w
        x = w.choose.choice(scope.arrays)
        s = self._recent(scope.scalars)
        entry = f"{x}[{self._key(scope)}]"
        part = f"ua.mean({x}[{self._key(scope, self._layout())}])"
        forms = [
            entry,
            f"squash({s}) * {entry}",
            f"{s} + {entry}",
            f"{s} - {part}",
            f"ua.mean({x})",
        ]
        return self._bind(scope.scalars, w.choose.choice(forms))

    def whole_array(self, scope):
        w = self.w
        x, y = self._recent(scope.arrays), w.choose.choice(scope.arrays)
        s = self._recent(scope.scalars)
        forms = [f"{x} * squash({s})", f"({x} + {y}) / 2", f"ua.flip({x})", f"ua.roll({x}, 1, -1)"]
        forms.append(f"ua.where({self._condition(scope)}, {x}, {y})")
        return self._bind(scope.arrays, w.choose.choice(forms))

    def _condition(self, scope):
        i = self._recent(scope.indices)
        entry = f"ua.real({self._recent(scope.arrays)}[{self._key(scope)}])"
        middle = (i.low + i.high + 1) // 2
        return self.w.one_of(f"{i.text} % 2 == 0", f"{i.text} < {middle}", f"{entry} > 0.01")

    def _carried(self, scope):
        """Return the arrays that enter a loop or a branch. Two may be the same array."""
        others = self.w.choose.choices(scope.arrays, k=self.w.one_of(0, 0, 0, 1, 1, 2))
        return [*others, self._recent(scope.arrays)]

    def _body(self, inner, count):
        """Return the parameters, the lines and the results of a function of carried values.

        It takes and returns `count` arrays and then a scalar.
        """
        w = self.w
        arrays = [w.new_name("p") for _ in range(count)]
        scalar = w.new_name("p")
        inner.arrays.extend(arrays)
        inner.scalars.append(scalar)
        first_inner = len(inner.arrays) - count
        lines = self.block(inner, w.one_of(1, 1, 2, 2, 3))
        local = inner.arrays[first_inner:]
        results = [
            w.one_of(x, x, w.choose.choice(local), self._recent(inner.arrays)) for x in arrays
        ]
        results[-1] = inner.arrays[-1]
        if w.chance(0.2):
            w.choose.shuffle(results)
        return [*arrays, scalar], lines, [*results, inner.scalars[-1]]

    def _unpacked(self, scope, count):
        """Return new names for the results of a loop or a branch, as the text of a tuple."""
        names = [self.w.new_name() for _ in range(count + 1)]
        scope.arrays.extend(names[:-1])
        scope.scalars.append(names[-1])
        return _tuple(names)

    def _length(self, scope):
        length = self.w.one_of(2, 3, 3, 4, 4, 5, 6, 9, 17, self.w.one_of(0, 1, 2))
        return min(length, max(_MAX_ITERATIONS // scope.iterations, 2))

    def scan(self, scope):
        w = self.w
        length = self._length(scope)
        start = w.one_of(0, 0, 0, 1, -1)
        indices = f"ua.arange({start}, {start + length})"
        if w.chance(0.25):
            indices = w.integer(start, start + length - 1, (length,)) if length else indices
        carried = self._carried(scope)
        inner = scope.nested(length)
        f, i, element = w.new_name("f"), w.new_name("p"), w.new_name("p")
        inner.indices.append(_Index(i, start, start + max(length - 1, 0)))
        inner.scalars.append(element)
        parameters, lines, results = self._body(inner, len(carried))
        x = w.choose.choice(inner.arrays)
        output = w.one_of("None", "None", f"{x}[{self._key(inner, self._layout())}]", x)
        lines = [f"{_tuple(parameters)}, ({i}, {element}) = carry, xs", *lines]
        step = define(f, ["carry", "xs"], [*lines, f"return {_tuple(results)}, {output}"])
        first = _tuple([*carried, self._recent(scope.scalars)])
        xs = f"({indices}, {w.argument((length,))})"
        call = f"ua.scan({f}, {first}, {xs}{w.one_of('', '', ', reverse=True')})"
        stack = w.new_name()
        if output != "None" and not scope.depth:
            self.stacks.append(stack)
        elif output == x and length:  # a stacked version of an array is used again
            scope.arrays.insert(0, f"{stack}[{w.choose.randrange(length)}]")
        return [step, f"{self._unpacked(scope, len(carried))}, {stack} = {call}"]

    def while_loop(self, scope):
        w = self.w
        length = self._length(scope)
        carried = self._carried(scope)
        # The number of steps is static, an input, or the index of an outer loop.
        outer = self._recent(scope.indices).text
        limit = w.one_of(
            length, w.integer(length // 2, length), f"ua.minimum({outer} + 1, {length})"
        )
        inner = scope.nested(length)
        f, i = w.new_name("f"), w.new_name("p")
        inner.indices.append(_Index(i, 0, max(length - 1, 0)))
        parameters, lines, results = self._body(inner, len(carried))
        lines = [f"{i}, {_tuple(parameters)} = state", *lines]
        body = define(f, ["state"], [*lines, f"return {i} + 1, {_tuple(results)}"])
        first = _tuple([*carried, self._recent(scope.scalars)])
        bound = w.one_of("", "", f", max_steps={length}", ", max_steps=100")
        call = f"ua.while_loop(lambda s: s[0] < {limit}, {f}, (0, {first}){bound})[1]"
        return [body, f"{self._unpacked(scope, len(carried))} = {call}"]

    def _branches(self, scope, count):
        """Return the definitions of some branches, their names, and their operands."""
        w = self.w
        operands = [*self._carried(scope), self._recent(scope.scalars)]
        definitions = []
        names = []
        unchanged = w.choose.randrange(2 * count - 1)  # this branch, if it exists, does nothing
        for index in range(count):
            if index == unchanged:
                names.append("lambda *operands: operands")
                continue
            parameters, lines, results = self._body(scope.nested(), len(operands) - 1)
            names.append(w.new_name("f"))
            definitions.append(define(names[-1], parameters, [*lines, f"return {_tuple(results)}"]))
        return definitions, ", ".join(names), operands

    def cond(self, scope):
        definitions, branches, operands = self._branches(scope, 2)
        call = f"ua.cond({self._condition(scope)}, {branches}, {', '.join(operands)})"
        return [*definitions, f"{self._unpacked(scope, len(operands) - 1)} = {call}"]

    def switch(self, scope):
        count = self.w.one_of(1, 2, 3, 3, 4)
        definitions, branches, operands = self._branches(scope, count)
        index = f"{self._recent(scope.indices).text} % {count} - {self.w.one_of(0, 0, count)}"
        call = f"ua.switch({index}, [{branches}], {', '.join(operands)})"
        return [*definitions, f"{self._unpacked(scope, len(operands) - 1)} = {call}"]


def _tuple(names):
    return f"({', '.join(names)})"
