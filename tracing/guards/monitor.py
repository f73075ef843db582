"""Watching a function as it is traced: what its trace depends on, and what it would not repeat."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, final

from unified_api.core.memory import borrowed_reads
from unified_api.core.trees import flatten
from unified_api.core.types import R
from unified_api.tracing.guards import libraries
from unified_api.tracing.guards.arrays import MOST_BYTES
from unified_api.tracing.guards.call_analysis import CallAnalysis
from unified_api.tracing.guards.lookups import MISSING, Guards, Place, Slot, is_traced, look
from unified_api.tracing.guards.observer import (
    Observer,
    is_compiled_reader,
    reads_environment,
    unobserved,
)
from unified_api.tracing.guards.snapshot import MOST_SLOTS, Heap, TooMuchState

_USE_A_VARIABLE = "Keep that state in a ua.Variable, or change it outside the function."
_USE_A_GENERATOR = "Draw from a ua.random.Generator, or pass the numbers as an argument."
_PASS_IT_IN = "Pass what it needs as arguments."


class Doubt(NamedTuple):
    """Why a graph may not stand for the next call, as the rest of a sentence, and what to do."""

    reason: str
    fix: str
    may_pass: bool = False  # the function has only set itself up, so the next trace may be sound


class Change(NamedTuple):
    """A slot that the trace has changed, and its new value."""

    slot: Slot
    now: Any

    @property
    def is_first_value(self) -> bool:
        """Whether the slot was empty, is the keys of a cache that grew, or is an int made float."""
        slot, now = self
        then, holder = slot.place.value, slot.holder and slot.holder.value
        if slot.read == "len({h})":
            return not then or (isinstance(holder, dict | set) and now > then)
        is_table = isinstance(holder, dict | set | type)
        if slot.role == "equal" and is_table and isinstance(now, Sized):
            return len(now) > len(then)
        if type(then) is int and type(now) is float:  # as optax's schedules do
            return then == now
        return then is None or then is MISSING

    @property
    def holds_traced(self) -> bool:
        return any(map(is_traced, flatten(self.now)[0]))

    def doubt(self, may_pass: bool = False) -> Doubt:
        if self.slot.role == "random":
            return Doubt(f"draws from `{self.slot.label}`", _USE_A_GENERATOR, may_pass)
        action = "keeps a traced tensor in" if self.holds_traced else "changes"
        return Doubt(f"{action} `{self.slot.label}`", _USE_A_VARIABLE, may_pass)


@final
class TraceMonitor:
    """The state that a call may read, as it was before the call. `static` are its static leaves."""

    def __init__(
        self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], static: Sequence[Any]
    ) -> None:
        self._heap = heap = Heap(set(map(id, static)))
        self._observer = Observer()
        self._walk = CallAnalysis(heap, {x for x in static if type(x) is str}, self._observer)
        self._borrowed: list[Any] = []  # the arrays of tensors whose values the trace has taken
        self._stopped: Doubt | None = None  # why the walk did not finish
        self._generators: dict[str, Slot] = {}
        given, named = heap.given(args, "", "args"), heap.given(kwargs, "", "kwargs")
        with unobserved(), self._walking():
            positional = tuple([heap.item(given, i, "") for i in range(len(args))])
            keywords = tuple([(name, heap.item(named, name, name)) for name in kwargs])
            self._walk.run(heap.given(f, "self"), positional, keywords)
            if self._observer.is_needed:  # so it may run a library's code, which can draw
                for package, label, generator in libraries.global_generators():
                    holder = Place(generator, label)
                    state = Place(look("dumps({h})", holder, None), label)
                    slot = Slot(holder, "dumps({h})", None, state, label, "random")
                    self._generators[package] = slot

    @contextlib.contextmanager
    def _walking(self) -> Iterator[None]:
        try:
            yield
        except TooMuchState:
            reason = f"can reach over {MOST_SLOTS:,} pieces of Python state, too many to check"
            self._stopped = Doubt(reason, _PASS_IT_IN)
        except Exception as error:  # an object can do anything when it is looked at
            reason = f"can reach an object that cannot be looked into ({error!r})"
            self._stopped = Doubt(reason, _PASS_IT_IN)

    def reachable_values(self) -> list[tuple[str, Any]]:
        """All that the call may read besides its arguments' leaves, and how its code names each."""
        self._walk.close()
        slots = self._heap.slots.values()
        return [(slot.label, slot.place.value) for slot in slots if slot.role == "read"]

    def run(self, trace: Callable[[], R]) -> R:
        """`trace()`, noting which libraries it runs and what it reads from outside Python."""
        outer, borrowed = borrowed_reads.get(), self._borrowed
        token = borrowed_reads.set(borrowed)
        try:
            return self._observer.run(trace, self._enter_running)
        finally:
            borrowed_reads.reset(token)
            self._walk.close()
            if outer is not None:
                outer += borrowed

    def _enter_running(self, frame: types.FrameType) -> None:
        if not self._stopped:
            with self._walking():
                if reads_environment(frame):
                    self._heap.environment(frame.f_locals["self"], frame.f_locals.get("key"))
                else:
                    self._walk.enter_running(frame)

    @property
    def was_observed(self) -> bool:
        """Whether its guards may hold state that only running the function has revealed."""
        return self._observer.is_needed or bool(self._borrowed)

    def changes(self) -> list[Change]:
        """After the trace: what it has changed."""
        slots = [slot for slot in self._heap.slots.values() if slot.role != "given"]
        usable = self._observer.usable_generators
        slots += [slot for package, slot in self._generators.items() if package in usable]
        with unobserved():
            found = [Change(slot, slot.now()) for slot in slots]
        return [change for change in found if not change.slot.holds(change.now)]

    def consumed(self, repeats: bool) -> Doubt | None:
        """After the trace: what it has used up, as an iterator's item, if it is run only once.

        Code that `repeats` may also have relied on a new answer from outside each time. A file that
        it opens for itself reads the same each time, and so does an array.
        """
        for place in self._walk.unwatched:
            is_clock = is_compiled_reader(place.value) or libraries.is_clock_word(place.value)
            if libraries.is_used_up(place.value) or (repeats and is_clock):
                return _why_unwatched(place)
        return self._reader() if repeats and "io.open" not in self._observer.readers else None

    def _reader(self) -> Doubt | None:
        """The first call by which the trace has read from outside Python."""
        for name, line in self._observer.readers.items():
            reason = f"calls `{name}` (at {line}), which may give something new each time"
            return Doubt(reason, _PASS_IT_IN)
        return None

    def verdict(self) -> Guards | Doubt:
        """After the trace: the guards under which its graph holds, or why there are none."""
        if doubt := self._stopped or next(map(_why_unwatched, self._walk.unwatched), None):
            return doubt
        changes = {change.slot: change for change in self.changes()}
        felt = [change for change in changes.values() if _is_felt(change)]
        for change in felt:
            # After a lazy default or a flag, the rest may well be part of the same first step.
            # A tensor that is only put aside does no harm, and the next trace raises if it is used.
            if change.is_first_value or type(change.now) is bool or change.holds_traced:
                return change.doubt(may_pass=True)
        if felt:
            return felt[0].doubt()
        if doubt := self._reader():
            return doubt
        for array in self._borrowed:
            self._heap.contents(self._heap.given(array, "the memory of a tensor"))
        slots = []
        for slot in self._heap.slots.values():
            if slot.role not in ("assigned", "random"):
                slots.append(slot)
            elif slot in changes:  # if anyone undoes the assignment, it must be made again
                now = Place(changes[slot].now, "")
                slots.append(Slot(slot.holder, slot.read, slot.key, now, slot.label, "read"))
        return Guards(slots)


def is_watched() -> bool:
    """Whether a trace around the running code will have guards."""
    return borrowed_reads.get() is not None


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """What a trace does inside this block leaves no mark on the guards of those around it."""
    token = borrowed_reads.set(None)
    try:
        with unobserved():
            yield
    finally:
        borrowed_reads.reset(token)


def _is_felt(change: Change) -> bool:
    """Whether the next call could act otherwise for it."""
    stays_traced = is_traced(change.slot.place.value) and is_traced(change.now)
    return change.slot.role != "assigned" and not stays_traced


def _why_unwatched(place: Place) -> Doubt:
    if libraries.is_any_array(place.value):
        return Doubt(
            f"reads the array `{place.label}`, which cannot be compared at each call (that takes "
            f"plain values, and at most {MOST_BYTES >> 30} GiB of them)",
            "Pass it as an argument, or wrap it in ua.asarray outside the function.",
        )
    return Doubt(f"uses `{place.label}`, which may give something new each time", _PASS_IT_IN)
