"""Watching a function as it is traced: what its trace depends on, and what it would not repeat."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence, Sized
from contextvars import ContextVar
from typing import Any, TypeAlias, final

from unified_api.core.context import contained, current
from unified_api.core.source import warn
from unified_api.core.trees import flatten, flatten_above, paths
from unified_api.core.types import R
from unified_api.errors import TraceWarning
from unified_api.ops.conversion import is_array
from unified_api.tracing.callables import name_of, positional_names
from unified_api.tracing.guards import libraries
from unified_api.tracing.guards.heap import MOST_SLOTS, Heap, TooMuchState
from unified_api.tracing.guards.outside import noting_calls
from unified_api.tracing.guards.slots import MISSING, PLAIN, Guards, Place, Slot, is_traced
from unified_api.tracing.guards.walk import Walk

# One message for each slot. Nested traces add to the outermost one's, so that it warns once.
Findings: TypeAlias = dict[Hashable, str]
findings: ContextVar[Findings | None] = ContextVar("findings", default=None)

_ONCE = "but its Python runs only while it is traced"
_USE_A_VARIABLE = "Keep that state in a ua.Variable, or change it outside the function."
_USE_A_GENERATOR = "Draw from a ua.random.Generator, or pass the numbers as an argument."


@final
class Watch:
    """The state that a call may read, as it was before the call. `static` are its static leaves."""

    def __init__(
        self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], static: Sequence[Any]
    ) -> None:
        self._name = repr(name_of(f))
        self._heap = heap = Heap(set(map(id, static)))
        self._stopped = ""  # why the walk did not finish
        self._called: set[str] = set()  # the readers of the outside that the trace has called
        given, named = heap.given(args, "", "args"), heap.given(kwargs, "", "kwargs")
        self._walk = Walk(heap, {x for x in static if type(x) is str})
        try:
            # Library code can draw from these, but so can any other thread.
            for label, x in libraries.global_generators() if threading.active_count() == 1 else ():
                heap.read(heap.given(x, label), "dumps({h})", None, label, "random")
            positional = tuple([heap.item(given, i, "") for i in range(len(args))])
            keywords = tuple([(name, heap.item(named, name, name)) for name in kwargs])
            self._walk.run(heap.given(f, "self"), positional, keywords)
        except TooMuchState:
            self._stopped = f"can reach over {MOST_SLOTS:,} pieces of Python state"
        except Exception as error:  # an object can do anything when it is looked at
            self._stopped = f"can reach an object that cannot be looked into ({error!r})"

    def values(self) -> list[tuple[str, Any]]:
        """All that the call may read besides its arguments' leaves, and how its code names each."""
        slots = self._heap.slots.values()
        return [(slot.label, slot.place.value) for slot in slots if slot.role == "read"]

    def run(self, trace: Callable[[], R]) -> R:
        """`trace()`, noting what it reads from outside Python."""
        return noting_calls(trace, [place.value for place in self._walk.outside], self._called)

    def guards(self) -> Guards | str:
        """After the trace: its guards, or the slot for which the next call must trace again.

        It must if the function has filled a slot, as a lazy default does, since it may act
        otherwise from now on. A slot that it would go on changing is reported, and then let go.
        """
        if self._stopped:
            fix = "so some changes will not be seen. Pass it what it needs as arguments."
            _report(self._stopped, f"{self._name} {self._stopped}, {fix}")
        changes = dict(self._changes())
        read = [slot for slot in changes if slot.role != "assigned"]
        filled = [x for x in read if _is_filled(x, changes[x]) or type(changes[x]) is bool]
        unsettled = filled[0].label if filled else ""
        outside = [x for x in self._walk.outside if x.value.__name__ in self._called and not filled]
        for place in self._walk.unwatched + outside:
            _report(id(place.value), f"{self._name} {_why_unwatched(place)}")
        slots = []
        for slot in self._heap.slots.values():
            now = changes.get(slot, slot.place.value)
            if slot not in changes or (is_traced(now) and is_traced(slot.place.value)):
                slots += [slot] if slot.role not in ("assigned", "random") else []
            elif slot.role == "assigned":  # if anyone undoes it, the function must do it again
                again = Slot(slot.holder, slot.read, slot.key, Place(now, ""), slot.label, "read")
                slots += [again] if isinstance(now, PLAIN) else []
            elif _holds_traced(now):  # the next trace raises if it uses that tensor
                self._report_change(slot, now)
                unsettled = slot.label
            elif not filled:  # or else it may be part of the same first step
                self._report_change(slot, now)
        return unsettled or Guards(slots)

    def report_changes(self) -> None:
        """After the trace of a branch or a loop's body, which might run any number of times."""
        for slot, now in self._changes():
            if slot.read == "len({h})" or not _is_filled(slot, now):
                self._report_change(slot, now)

    def _changes(self) -> Iterator[tuple[Slot, Any]]:
        for slot in self._heap.slots.values():
            if slot.role != "given" and not slot.holds(now := slot.now()):
                yield slot, now

    def _report_change(self, slot: Slot, now: Any) -> None:
        if slot.role == "random":
            message = f"draws from `{slot.label}`, {_ONCE}, so draws repeat. {_USE_A_GENERATOR}"
        else:
            action = "keeps a traced tensor in" if _holds_traced(now) else "changes"
            message = f"{action} `{slot.label}`, {_ONCE}. {_USE_A_VARIABLE}"
        holder: Any = slot.holder and slot.holder.value
        key: Hashable
        if "__closure__" in slot.read:  # a cell, which several functions may share
            key = id(holder.__closure__[slot.key])
        else:  # a sequence is named once, however many of its items have moved
            key = id(holder) if isinstance(holder, Sequence) else (id(holder), slot.key)
        _report(key, f"{self._name} {message}")


def collecting(trace: Callable[[], R], warned: set[str]) -> R:
    """`trace()`, and a warning for each of its findings that is not yet among those `warned`."""
    if findings.get() is not None:
        return trace()
    found: Findings = {}

    def collect() -> R:
        token = findings.set(found)
        result = trace()
        findings.reset(token)
        return result

    result = contained(collect)
    for message in found.values():
        if message not in warned:
            warn(message, TraceWarning)
            warned.add(message)
    return result


def watched(f: Callable[..., R]) -> Callable[..., R]:
    """A branch or a loop's body, which reports it if tracing it changes any Python state."""

    @functools.wraps(f, updated=())
    def run(*args: Any, **kwargs: Any) -> R:
        watch = Watch(f, args, kwargs, [x for x in flatten((args, kwargs))[0] if not is_array(x)])
        result = f(*args, **kwargs)
        watch.report_changes()
        return result

    return run if current().tracing and not libraries.is_plain_function(f) else f


def call_on_copies(f: Callable[..., R], args: Sequence[Any], kwargs: dict[str, Any]) -> R:
    """Call it on copies of a caller's trees, and report a change to one that it does not return."""
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    trees = {key: x for key, x in given.items() if not is_array(x)}
    before = {key: flatten(x) for key, x in trees.items()}
    result = f(*args, **kwargs)
    for key, tree in trees.items():
        (old, structure), (new, now) = before[key], flatten(tree)
        changed = [i for i, (a, b) in enumerate(zip(old, new)) if a is not b]
        if (changed or now != structure) and not _is_within(tree, result):
            root = _parameter(f, key)
            label = paths(tree, root)[changed[0]] if now == structure else root
            _report(
                (id(f), label),
                f"{name_of(f)!r} changes `{label}` in its own copy of that argument, so the "
                "caller sees no change. Return the new value, or keep it in a ua.Variable.",
            )
    return result


def _report(key: Hashable, message: str) -> None:
    if (found := findings.get()) is None:
        warn(message, TraceWarning)
    else:
        found.setdefault(key, message)


def _why_unwatched(place: Place) -> str:
    if libraries.is_any_array(place.value):
        return (
            f"reads the array `{place.label}`, which cannot be compared at each call (the limit is "
            f"{libraries.COMPARED_BYTES >> 20} MiB), so a change in place will not be seen. Pass "
            "it as an argument, wrap it in ua.asarray outside the function, or make it read-only."
        )
    unseeded = libraries.makes_a_generator(place.value)
    fix = _USE_A_GENERATOR if unseeded else "Pass it as an argument."
    return f"uses `{place.label}`, which may give something new each time, {_ONCE}. {fix}"


def _is_filled(slot: Slot, now: Any) -> bool:
    """Whether it was empty, is the keys of a cache that has grown, or is an int made a float."""
    then, holder = slot.place.value, slot.holder and slot.holder.value
    if slot.read == "len({h})":
        return not then or (isinstance(holder, dict | set) and now > then)
    if slot.role == "equal" and isinstance(holder, dict | set | type) and isinstance(now, Sized):
        return len(now) > len(then)
    if type(then) is int and type(now) is float:  # as optax's schedules do
        return then == now
    return then is None or then is MISSING


def _holds_traced(value: Any) -> bool:
    return any(map(is_traced, flatten(value)[0]))


def _is_within(tree: Any, result: Any) -> bool:
    return any(x is tree for x in flatten_above(result, lambda x: x is tree)[0])


def _parameter(f: Any, key: int | str) -> str:
    names = positional_names(f)
    return key if isinstance(key, str) else names[key] if key < len(names) else f"args[{key}]"
