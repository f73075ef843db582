"""Monitoring one trace, to decide whether its graph can be used again, and under which guards.

This is the entry point of the guards:

    monitor = TraceMonitor(f, args, kwargs, static_leaves)  # snapshots the state that f may read
    graph = monitor.run(trace)  # observes the calls that the trace makes
    verdict = monitor.verdict()  # the graph's `Guards`, or an `Uncacheable`

A graph is uncacheable if the trace changed state that the function reads, since the next call would
then act differently. It is also uncacheable if it depends on what no guard can check, such as the
clock or an iterator.
"""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, final

from unified_api.core.memory import borrowed_reads
from unified_api.core.trees import flatten
from unified_api.core.types import R
from unified_api.tracing.guards import libraries
from unified_api.tracing.guards.arrays import MAX_COMPARED_BYTES
from unified_api.tracing.guards.call_analysis import CallAnalysis
from unified_api.tracing.guards.checks import Guards
from unified_api.tracing.guards.external import is_compiled_reader
from unified_api.tracing.guards.lookups import (
    LENGTH,
    MISSING,
    RANDOM_STATE,
    Lookup,
    TrackedValue,
    evaluate,
    is_traced,
)
from unified_api.tracing.guards.observer import CallObserver, unobserved
from unified_api.tracing.guards.snapshot import MAX_LOOKUPS, StateSnapshot, TooMuchState

_USE_A_VARIABLE = "Keep that state in a ua.Variable, or change it outside the function."
_USE_A_GENERATOR = "Draw from a ua.random.Generator, or pass the numbers as an argument."
_PASS_IT_IN = "Pass what it needs as arguments."


class Uncacheable(NamedTuple):
    """Why a graph may be wrong for the next call.

    Attributes:
        reason: The rest of a sentence that starts with the function's name: "changes `count`".
        advice: A sentence that tells the user what to do.
        is_temporary: Whether the function may only have been initializing itself, so that its next
            trace may be cacheable.
    """

    reason: str
    advice: str
    is_temporary: bool = False


class StateChange(NamedTuple):
    """A lookup whose result the trace has changed, and the value that it gives now."""

    lookup: Lookup
    new_value: Any

    @property
    def is_initialization(self) -> bool:
        """Whether this looks like a lazy default being set, or a cache being filled."""
        lookup, new = self
        old = lookup.result.value
        parent = lookup.parent and lookup.parent.value
        if lookup.expression == LENGTH:
            return not old or (isinstance(parent, dict | set) and new > old)
        is_list_of_keys = lookup.role == "equal" and isinstance(parent, dict | set | type)
        if is_list_of_keys and isinstance(new, Sized):
            return len(new) > len(old)
        if type(old) is int and type(new) is float:  # optax's schedules convert their settings
            return old == new
        return old is None or old is MISSING

    @property
    def stores_traced_tensor(self) -> bool:
        leaves, _ = flatten(self.new_value)
        return any(map(is_traced, leaves))

    @property
    def affects_next_call(self) -> bool:
        """Whether the function may act differently at its next call because of this change."""
        stays_traced = is_traced(self.lookup.result.value) and is_traced(self.new_value)
        return self.lookup.role != "assigned" and not stays_traced

    def as_uncacheable(self, is_temporary: bool = False) -> Uncacheable:
        label = self.lookup.label
        if self.lookup.role == "random":
            return Uncacheable(f"draws from `{label}`", _USE_A_GENERATOR, is_temporary)
        action = "keeps a traced tensor in" if self.stores_traced_tensor else "changes"
        return Uncacheable(f"{action} `{label}`", _USE_A_VARIABLE, is_temporary)


@final
class TraceMonitor:
    """Finds what the trace of one call depends on. The constructor analyzes `f` without running it.

    Args:
        f: The function that is about to be traced.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        static_leaves: The leaves of those arguments that are not tensors or arrays.
    """

    def __init__(
        self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], static_leaves: Sequence[Any]
    ) -> None:
        self._snapshot = snapshot = StateSnapshot(set(map(id, static_leaves)))
        self._observer = CallObserver()
        strings = {x for x in static_leaves if type(x) is str}
        self._analysis = CallAnalysis(snapshot, strings, self._observer)
        self._analysis_failure: Uncacheable | None = None
        # The user's arrays that share memory with a tensor whose values the trace has taken.
        self._borrowed_arrays: list[Any] = []
        # The state of each package's global random generator before the trace.
        self._generator_states: dict[str, Lookup] = {}

        args_root = snapshot.arguments("args", args)
        kwargs_root = snapshot.arguments("kwargs", kwargs)
        with unobserved(), self._catching_failure():
            positional = tuple([snapshot.item(args_root, i, label="") for i in range(len(args))])
            keywords = tuple([(key, snapshot.item(kwargs_root, key, label=key)) for key in kwargs])
            self._analysis.analyze_call(snapshot.root(f, "self"), positional, keywords)
            if self._observer.is_needed:  # the trace may run a library's code, which may draw
                self._record_global_generators()

    def _record_global_generators(self) -> None:
        """Record the state of each global random generator, so that a draw from it shows later."""
        for package, label, generator in libraries.global_generators():
            self._generator_states[package] = Lookup(
                parent=TrackedValue(generator, label),
                expression=RANDOM_STATE,
                key=None,
                result=TrackedValue(evaluate(RANDOM_STATE, generator), label),
                label=label,
                role="random",
            )

    @contextlib.contextmanager
    def _catching_failure(self) -> Iterator[None]:
        """Turn an exception in the analysis into a reason not to cache the graph."""
        try:
            yield
        except TooMuchState:
            reason = f"can reach over {MAX_LOOKUPS:,} pieces of Python state, too many to check"
            self._analysis_failure = Uncacheable(reason, _PASS_IT_IN)
        except Exception as error:  # an object can do anything when it is inspected
            reason = f"can reach an object that cannot be looked into ({error!r})"
            self._analysis_failure = Uncacheable(reason, _PASS_IT_IN)

    def reachable_values(self) -> list[tuple[str, Any]]:
        """Return the label and value of all that the call may read, besides its arguments' leaves.

        This is for a caller that wants only the analysis, and runs no trace.
        """
        self._analysis.close()
        lookups = self._snapshot.lookups.values()
        return [(x.label, x.result.value) for x in lookups if x.role == "read"]

    # During the trace

    def run(self, trace: Callable[[], R]) -> R:
        """Return `trace()`, and note which libraries it runs and what it reads from outside."""
        outer_arrays = borrowed_reads.get()
        token = borrowed_reads.set(self._borrowed_arrays)
        try:
            return self._observer.run(trace, listener=self)
        finally:
            borrowed_reads.reset(token)
            self._analysis.close()
            if outer_arrays is not None:  # an enclosing trace depends on them too
                outer_arrays += self._borrowed_arrays

    def on_installed_call(self, frame: types.FrameType) -> None:
        """Analyze an installed package's function, which the observer has seen start."""
        if not self._analysis_failure:
            with self._catching_failure():
                self._analysis.analyze_frame(frame)

    def on_environment_read(self, environ: Any, name: Any) -> None:
        """Guard an environment variable that the observer has seen being read."""
        if not self._analysis_failure:
            with self._catching_failure():
                self._snapshot.environment(environ, name)

    # After the trace

    @property
    def was_observed(self) -> bool:
        """Whether the guards may cover state that only running the function has revealed."""
        return self._observer.is_needed or bool(self._borrowed_arrays)

    def changes(self) -> list[StateChange]:
        """Return the changes that the trace has made to the state in the snapshot."""
        lookups = [x for x in self._snapshot.lookups.values() if x.role != "unchecked"]
        for package, lookup in self._generator_states.items():
            if package in self._observer.generators_in_use:
                lookups.append(lookup)
        with unobserved():
            candidates = [StateChange(lookup, lookup.current_value()) for lookup in lookups]
        return [x for x in candidates if not x.lookup.matches(x.new_value)]

    def impure_read(self, repeats: bool) -> Uncacheable | None:
        """Return why a branch or a loop's step, traced once, is wrong even in this call, if it is.

        It is wrong if it advances an iterator. If the graph `repeats` the code, it is also wrong if
        it reads the clock or the like, since each repeat may expect a new value. Code that opens a
        file is let through, since the file reads the same each time.
        """
        for tracked in self._analysis.unguardable():
            value = tracked.value
            reads_externally = is_compiled_reader(value) or libraries.is_clock_word(value)
            if libraries.advances_when_used(value) or (repeats and reads_externally):
                return _explain_unguardable(tracked)
        if repeats and "io.open" not in self._observer.external_reads:
            return self._first_external_read()
        return None

    def verdict(self) -> Guards | Uncacheable:
        """Return the guards under which the traced graph is right, or why there are none."""
        if self._analysis_failure:
            return self._analysis_failure
        unguardable = self._analysis.unguardable()
        if unguardable:
            return _explain_unguardable(unguardable[0])
        changes = self.changes()
        return _explain_changes(changes) or self._first_external_read() or self._guards(changes)

    def _first_external_read(self) -> Uncacheable | None:
        reads = self._observer.external_reads
        if not reads:
            return None
        name, line = next(iter(reads.items()))
        reason = f"calls `{name}` (at {line}), which may give something new each time"
        return Uncacheable(reason, _PASS_IT_IN)

    def _guards(self, changes: Sequence[StateChange]) -> Guards:
        """Build the guards of a trace whose changes do not affect its next call."""
        snapshot = self._snapshot
        for array in self._borrowed_arrays:
            snapshot.array_contents(snapshot.root(array, "the memory of a tensor"))
        new_values = {change.lookup: change.new_value for change in changes}
        guarded = []
        for lookup in snapshot.lookups.values():
            if lookup.role not in ("assigned", "random"):
                guarded.append(lookup)
            elif lookup in new_values:
                # If anyone undoes this assignment, the body must run again to repeat it.
                assigned = TrackedValue(new_values[lookup], "")
                guarded.append(dataclasses.replace(lookup, result=assigned, role="read"))
        return Guards(guarded)


def is_monitored() -> bool:
    """Return whether the running code is inside a trace that will have guards."""
    return borrowed_reads.get() is not None


@contextlib.contextmanager
def unmonitored() -> Iterator[None]:
    """Hide what happens inside this block from the monitors of the enclosing traces."""
    token = borrowed_reads.set(None)
    try:
        with unobserved():
            yield
    finally:
        borrowed_reads.reset(token)


def _explain_changes(changes: Sequence[StateChange]) -> Uncacheable | None:
    """Return why these changes make the graph uncacheable, or `None` if they do not."""
    relevant = [change for change in changes if change.affects_next_call]
    for change in relevant:
        # If the trace set a lazy default or a flag, its other changes may be part of the same
        # set-up. A traced tensor that is only stored is harmless: a trace that uses it raises.
        sets_a_flag = type(change.new_value) is bool
        if change.is_initialization or sets_a_flag or change.stores_traced_tensor:
            return change.as_uncacheable(is_temporary=True)
    return relevant[0].as_uncacheable() if relevant else None


def _explain_unguardable(tracked: TrackedValue) -> Uncacheable:
    """Return why a graph is uncacheable, given a value that it uses and that no guard can check."""
    if libraries.is_any_array(tracked.value):
        return Uncacheable(
            f"reads the array `{tracked.label}`, which cannot be compared at each call (it must "
            f"hold plain values, and at most {MAX_COMPARED_BYTES >> 30} GiB of them)",
            "Pass it as an argument, or wrap it in ua.asarray outside the function.",
        )
    reason = f"uses `{tracked.label}`, which may give something new each time"
    return Uncacheable(reason, _PASS_IT_IN)
