"""A run of steps being built. It fuses statements into nests, and lets buffers share memory."""

import collections
import math
from collections.abc import Collection, Iterator, Sequence
from typing import final

from unified_api.backends.native.ir.lazy_arrays import Array, Buffer, Term, whole
from unified_api.backends.native.ir.steps import Call, Copy, Host, Loop, Step, place
from unified_api.backends.native.ir.target import vector_bytes
from unified_api.backends.native.schedule.fusion import Nest
from unified_api.backends.native.schedule.loop_planning import best_order, plan
from unified_api.core import DType, Ints

_MOST_VALUES = 192  # in a nest, since LLVM's time grows faster than a block of code
_MOST_INLINED = 128  # values in a nest whose functions are not called
_REACH = 24  # steps that a statement may move up by; further, and its result would be kept for long
_HOT = 1 << 13  # elements in a call, from which inlining and unrolling repay their compile time
_SMALL = 2048  # elements for which the layout does not matter, and one more loop does


@final
class Block:
    """`repeats` says about how often its steps run in one call."""

    def __init__(self, repeats: int = 1) -> None:
        self.repeats = repeats
        self.steps: list[Step] = []
        self._open: dict[Ints, Nest] = {}  # the last nest over each box of indices
        self._written: dict[Buffer, int] = {}  # the position of the last step to write each

    def new(self, shape: Ints, dtype: DType) -> Array:
        return whole(Buffer(math.prod(shape) * dtype.itemsize, self), shape, dtype)

    def append(self, step: Step) -> None:
        self._written.update(dict.fromkeys(step.writes, len(self.steps)))
        self.steps.append(step)

    def fence(self) -> None:
        """Keep what follows from joining what has come."""
        self._open.clear()

    def put(self, target: Array, value: Array, combine: str = "", apart: bool = False) -> None:
        """Store an array. A target that is `apart` overlaps nothing else that its buffer is given.

        With `combine`, it is reduced along the axes on which the target stays in one place.
        """
        if not value.size:
            return
        target, value = target.squeezed(), value.squeezed()
        scatters, nest = not target.is_view, self._open.get(value.shape)
        if scatters or not nest or not self._joins(nest, target, value, apart):
            self.steps.append(nest := Nest(value.shape, len(self.steps)))
            if not scatters:
                self._open[value.shape] = nest
        nest.add(value.term, target.term, combine, bool(combine) and not scatters)
        self._written[target.buffer] = max(nest.position, self._written.get(target.buffer, -1))

    def _joins(self, nest: Nest, target: Array, value: Array, apart: bool) -> bool:
        position = nest.position
        related = value.size <= _SMALL or position == len(self.steps) - 1
        if len(self.steps) - position > _REACH or len(nest.values) + value.term.size > _MOST_VALUES:
            return False
        if len(nest.statements) >= _MOST_VALUES:
            return False
        for load in value.term.loads():
            assert load.buffer
            written = self._written.get(load.buffer, -1)
            if written > position or (written == position and not nest.has(load)):
                return False
            related = related or written == position or load.buffer in nest.reads
        return related and (apart or self._written.get(target.buffer, -1) < position)

    def stored(self, x: Array, any_layout: bool = True) -> Array:
        """In a new buffer, which may put last the axis that is best computed by vectors."""
        order, long = list(range(len(x.shape))), [i for i, n in enumerate(x.shape) if n > 1]
        if any_layout and x.size > _SMALL and len(long) > 1:
            order.append(order.pop(long[self._best_axis(x.squeezed())]))
        view = self.new(tuple([x.shape[axis] for axis in order]), x.dtype)
        view = view.permuted([order.index(axis) for axis in range(len(order))])
        self.put(view, x)
        return view

    def _best_axis(self, x: Array) -> int:
        """That along which its large inputs lie; if it has none, the last unless that is short."""
        if full := [load.strides for load in x.term.loads() if all(load.strides)]:
            return min(reversed(range(len(x.shape))), key=lambda i: sum([abs(s[i]) for s in full]))
        if x.shape[-1] * x.dtype.itemsize >= 8 * vector_bytes():
            return -1
        trial = Nest(x.shape, 0)
        trial.add(x.term, self.new(x.shape, x.dtype).term, "", False)
        return best_order(trial.kernel()[0]._replace(stores=()), vector_bytes())[2]

    def view(self, x: Array) -> Array:
        return x if x.is_view else self.stored(x, any_layout=False)

    def copied(self, x: Array) -> Array:
        """In a buffer that may be changed, which is the old one if nothing needs that any more."""
        if not x.is_whole:
            return self.stored(x, any_layout=False)
        copy = self.new(x.shape, x.dtype)
        self.append(_copy(x.buffer, copy.buffer))
        return copy

    def deliver(self, x: Array, target: Array) -> None:
        """Have the array end up in a whole buffer that nothing else touches."""
        if not (x.is_whole and self._move(x.buffer, target.buffer)):
            self.put(target, x)

    def _move(self, buffer: Buffer, home: Buffer) -> bool:
        """Give a buffer another's memory, if it is a temporary that has not been moved yet."""
        if is_free := buffer.block is self and not buffer.home:
            buffer.home = home
        return is_free

    def finish(
        self, replaced: Sequence[tuple[Buffer, Buffer]] = (), atomic: bool = False
    ) -> list[Step]:
        """The steps, after which the first buffer of each pair holds what the second was given.

        If that is to be `atomic`, none is written before the last step that could fail or run long.
        """
        self._drop_unread()
        last = {x: i for i, step in enumerate(self.steps) for x in (*step.reads, *step.writes)}
        for index, step in enumerate(self.steps):
            if isinstance(step, Copy) and last[step.source] == index:
                self._move(step.source, step.target)
        if replaced:
            self._overwrite(replaced, atomic)
        return [x for step in self.steps for x in self._planned(step, False)]

    def _drop_unread(self) -> None:
        read, kept = set[Buffer](), list[Step]()

        def wanted(buffer: Buffer) -> bool:
            return buffer in read or buffer.block is not self or bool(buffer.home)

        for step in reversed(self.steps):
            if isinstance(step, Nest):
                step.keep(wanted)
            elif isinstance(step, Copy) and not wanted(step.target):
                continue
            kept.append(step)
            read.update(step.reads)
        self.steps = kept[::-1]

    def _overwrite(self, replaced: Sequence[tuple[Buffer, Buffer]], atomic: bool) -> None:
        uses, safe_from = collections.defaultdict(list), 0
        for index, step in enumerate(self.steps):
            for buffer in (*step.reads, *step.writes):
                uses[buffer.root()].append(index)
            if atomic and any(isinstance(x, Host | Loop) for x in step.walk()):
                safe_from = index + 1
        for old, new in (pair for pair in replaced if uses[pair[1]]):
            first, last = uses[new][0], max(uses[old], default=-1)
            step = self.steps[first]
            if first >= safe_from and (last < first or (last == first and isinstance(step, Copy))):
                new.home = old
            elif last == first >= safe_from and type(step) is Nest and step.may_overwrite(old, new):
                new.home, step.in_place = old, True
            else:
                self.steps.append(_copy(new, old))

    def _planned(self, step: Step, last: bool) -> Iterator[Step]:
        """A nest becomes a call, and more of them if it leaves totals to be combined."""
        if not isinstance(step, Nest):
            if not (isinstance(step, Copy) and step.source.root() is step.target.root()):
                yield step
            return
        if not step.statements:
            return
        kernel, operands = step.kernel()
        is_hot = math.prod(step.dims) * self.repeats >= _HOT and len(step.values) < _MOST_INLINED
        loops, partials, cycles = plan(kernel, vector_bytes(), is_hot, last)
        totals, rest = [self.new(x.shape, x.dtype) for x in partials], Block()
        writes = [*step.writes, *(x.buffer for x in totals)]
        given = [*operands, *map(place, totals)]
        yield Call(step.reads, writes, loops, given, "loop", cycles, loops.tasks)
        for total, (shape, _, store) in zip(totals, partials):
            operand, offset, strides = store.target
            buffer, start = operands[operand]
            target = Term("load", store.dtype, (), buffer, start + offset, strides)
            rest.put(Array(shape, target), total, store.combine, apart=True)
        for nest in rest.steps:
            yield from self._planned(nest, True)


def _copy(source: Buffer, target: Buffer) -> Copy:
    return Copy([source], [target], source, target)


def touched(steps: Sequence[Step], inside: Collection[object]) -> list[Buffer]:
    """The buffers that steps use, other than the temporaries of those blocks."""
    used = dict.fromkeys(x for step in steps for x in (*step.reads, *step.writes))
    return [buffer for buffer in used if buffer.block not in inside]
