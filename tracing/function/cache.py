"""The cache of one `function`: its graphs, and the signatures for which it must run eagerly.

A call's signature is the structure of its arguments, the shapes and dtypes of the tensors among
them, and the values of the other leaves. One signature may have several graphs, since the body may
also read other Python state, such as a global. Each graph has guards, which check that this state
is what it was at the trace. Messages call a piece of state by its *label*, such as `self.rate`.

A graph that is called often gets a *shortcut*, a generated function that recognizes its calls and
runs them (shortcuts.py). All the shortcuts are dropped whenever a record changes.
"""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias, final

from unified_api.core import Backend
from unified_api.tracing.function.signature import FlatCall
from unified_api.tracing.graph import Graph, calls_back
from unified_api.tracing.guards.checks import Guards
from unified_api.tracing.guards.monitor import Uncacheable

CACHE_SIZE = 128  # signatures
_GRAPHS_PER_SIGNATURE = 4  # so that toggling a flag does not retrace
# A function may change Python state in its first calls, as when it fills a cache. If it does so in
# this many traces in a row, it is assumed to do so at every call.
_MAX_UNCACHED_TRACES = 3
# The time to write a shortcut grows with the arguments' leaves, and so does the wait for one.
_CALLS_PER_LEAF = 4
_MAX_RECENT_SHORTCUTS = 4  # each that does not match adds a little to the time of a call

# It takes `(args, kwargs)`, and returns either the call's result or `NO_MATCH`.
Shortcut: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class GuardedGraph(NamedTuple):
    """A graph, and the guards under which it is right.

    `was_observed` says that the graph may depend on state which is found only by watching the
    function run, such as what a library reads. An enclosing trace must then run the function too,
    and not reuse the graph, to get complete guards of its own.
    """

    graph: Graph
    guards: Guards
    was_observed: bool


@dataclasses.dataclass(slots=True)
class SignatureRecord:
    """What is known of the calls with one signature.

    Attributes:
        references: References to the objects whose ids are part of the signature. A weak reference
            removes this record when its object dies, and a strong one keeps that id from being
            reused.
        graphs: The cached graphs, the newest first.
        uncacheable: If this is set, a call that matches no graph runs eagerly and is not traced.
        uncached_traces: How many traces in a row could not be cached.
        last_change: The label of the state that broke a guard at the last call that found no graph.
    """

    references: list[Any]
    graphs: tuple[GuardedGraph, ...] = ()
    uncacheable: Uncacheable | None = None
    uncached_traces: int = 0
    last_change: str | None = None


@final
class GraphCache:
    """The records of the most recently traced signatures. Callers hold a lock to add a record.

    `recent_shortcuts` has the shortcuts that a call should try first. It is always the same list.
    """

    def __init__(self) -> None:
        self.records: dict[Hashable, SignatureRecord] = {}
        self.recent_shortcuts: list[Shortcut] = []
        self._shortcuts: dict[tuple[Graph, Backend], Shortcut | None] = {}
        self._call_counts = collections.Counter[tuple[Graph, Backend]]()

    def clear(self) -> None:
        self.records.clear()
        self._drop_shortcuts()

    def count_call(
        self,
        call: FlatCall,
        cached: GuardedGraph,
        backend: Backend,
        write_shortcut: Callable[[FlatCall, GuardedGraph], Shortcut | None],
    ) -> None:
        """Count a call that found a graph. If that is common, make the graph's shortcut recent."""
        key = cached.graph, backend
        shortcut = self._shortcuts.get(key)
        if key not in self._shortcuts:
            if len(self._call_counts) > CACHE_SIZE * _GRAPHS_PER_SIGNATURE:
                self._drop_shortcuts()  # the user keeps making new backends
            self._call_counts[key] += 1
            if self._call_counts[key] < _CALLS_PER_LEAF * (1 + len(call.leaves)):
                return
            shortcut = self._shortcuts[key] = write_shortcut(call, cached)
        recent = self.recent_shortcuts
        if shortcut and shortcut not in recent:
            recent[:] = [shortcut, *recent[: _MAX_RECENT_SHORTCUTS - 1]]
            record = self.records.get(call.key)
            if record is None or not any(x is cached for x in record.graphs):
                self._drop_shortcuts()  # another thread has just dropped this graph

    def _drop_shortcuts(self) -> None:
        self._call_counts.clear()
        self._shortcuts.clear()
        self.recent_shortcuts.clear()

    def find(
        self, call: FlatCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> GuardedGraph | None:
        """Return a graph that is right for this call, if there is one.

        The graph's guards must hold. If the function uses a gradient tape, it also matters which
        arguments are the very same tensor (*aliases*), so the call must have the same aliases as
        the trace had.
        """
        record = self.records.get(call.key)
        if record is None:
            return None
        first_change = None
        for cached in record.graphs:
            if cached.graph._has_same_aliases(call.tensors):
                change = cached.guards.first_failure(args, kwargs)
                if change is None:
                    return cached
                first_change = first_change or change
        record.last_change = first_change
        return None

    def why_eager(self, call: FlatCall) -> Uncacheable | None:
        """Return why calls with this signature are no longer traced, if that is so."""
        record = self.records.get(call.key)
        return record.uncacheable if record else None

    def last_change(self, call: FlatCall) -> str | None:
        """Return the label of the state whose change made `find` miss, if that was the cause."""
        record = self.records.get(call.key)
        return record.last_change if record else None

    def add(self, call: FlatCall, new: GuardedGraph) -> Graph:
        """Cache a graph, and return it as it was cached.

        If an earlier graph has an equal program, the new graph takes that program, which saves
        compiling it again.
        """
        record = self._touch(call)
        # Drop each graph that shares a read-only array which the user may since have changed.
        earlier = [x for x in record.graphs if not x.guards.has_stale_read_only_array()]
        program = new.graph._program
        # A custom op's rules are traced later and kept with the program, so they may be stale.
        if not calls_back(program):
            earlier_programs = [x.graph._program for x in earlier]
            program = next(filter(program.is_same, earlier_programs), program)
        graph = dataclasses.replace(new.graph, _program=program)
        record.graphs = (new._replace(graph=graph), *earlier[: _GRAPHS_PER_SIGNATURE - 1])
        record.uncached_traces = 0
        self._drop_shortcuts()
        return graph

    def add_uncacheable(self, call: FlatCall, problem: Uncacheable) -> Uncacheable:
        """Note that a trace could not be cached, and return the problem as it now stands.

        A temporary problem that keeps coming back becomes permanent, and stops further traces.
        """
        record = self._touch(call)
        record.uncached_traces += 1
        if problem.is_temporary and record.uncached_traces < _MAX_UNCACHED_TRACES:
            return problem
        record.uncacheable = problem._replace(is_temporary=False)
        return record.uncacheable

    def _touch(self, call: FlatCall) -> SignatureRecord:
        """Return the call's record, creating it if need be, and make it the last to be evicted."""
        records, key = self.records, call.key
        record = records.pop(key, None)
        if record is None:
            # The callback holds the cache weakly, since a cycle would delay freeing the graphs.
            forget = functools.partial(_forget, weakref.ref(self), key)
            references = [
                weakref.ref(x, forget) if type(x).__weakrefoffset__ else x
                for x in call.objects_keyed_by_id
            ]
            record = SignatureRecord(references)
        records[key] = record
        for oldest in list(records)[:-CACHE_SIZE]:
            self.remove(oldest)
        return record

    def remove(self, key: Hashable) -> None:
        """Drop a signature's record, if there is one."""
        self.records.pop(key, None)
        self._drop_shortcuts()


def _forget(reference: weakref.ref[GraphCache], key: Hashable, _: object) -> None:
    """Drop a record, since an object whose id is part of its key has died."""
    cache = reference()
    if cache:
        cache.remove(key)
