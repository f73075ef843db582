"""The graphs that one `function` keeps, and the signatures for which it can keep none."""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, final

from unified_api.tracing.function.signature import Call
from unified_api.tracing.graph import Graph, calls_back
from unified_api.tracing.guards.lookups import Guards
from unified_api.tracing.guards.monitor import Doubt

CACHE_SIZE = 128
_GRAPHS_PER_SIGNATURE = 4  # so that toggling a flag does not retrace
TRACES_TO_SETTLE = 3  # a function that is still setting itself up after so many never stops


class Entry(NamedTuple):
    """A graph, and the guards under which it holds."""

    graph: Graph
    guards: Guards
    was_observed: bool  # so that a trace around it must see its body run


@dataclasses.dataclass(slots=True)
class Signature:
    """What is known of the calls with one key. With a `doubt`, any that fits no entry is eager."""

    anchors: list[Any]  # to the objects whose ids are in the key
    entries: tuple[Entry, ...] = ()  # the newest first
    doubt: Doubt | None = None
    unsettled_traces: int = 0  # in a row


@final
class Cache:
    """The `signatures` that were traced last. The caller holds a lock while it adds to them."""

    def __init__(self) -> None:
        self.signatures: dict[Hashable, Signature] = {}

    def keep(self, call: Call, entry: Entry) -> Entry:
        """Add a graph. It takes over an equal program, which may have been compiled."""
        signature, program = self._renewed(call), entry.graph._program
        signature.entries = tuple(x for x in signature.entries if not x.guards.has_reopened_array())
        earlier = [each.graph._program for each in signature.entries]
        # A custom op's rules are traced later and kept with the program, so they may be stale.
        if not calls_back(program):
            program = next(filter(program.is_same, earlier), program)
        entry = entry._replace(graph=dataclasses.replace(entry.graph, _program=program))
        signature.entries = (entry, *signature.entries[: _GRAPHS_PER_SIGNATURE - 1])
        signature.unsettled_traces = 0
        return entry

    def doubt(self, call: Call, doubt: Doubt) -> Doubt:
        """Note that a graph was not kept. Unless the result `may_pass`, no more are traced."""
        signature = self._renewed(call)
        signature.unsettled_traces += 1
        if doubt.may_pass and signature.unsettled_traces < TRACES_TO_SETTLE:
            return doubt
        signature.doubt = doubt._replace(may_pass=False)
        return signature.doubt

    def _renewed(self, call: Call) -> Signature:
        """The call's signature, moved to the end of the queue."""
        signatures, key = self.signatures, call.key
        if (signature := signatures.pop(key, None)) is None:
            forget = lambda _: signatures.pop(key, None)
            anchors = [
                weakref.ref(x, forget) if type(x).__weakrefoffset__ else x for x in call.identified
            ]
            signature = Signature(anchors)
        signatures[key] = signature
        for oldest in list(signatures)[:-CACHE_SIZE]:
            signatures.pop(oldest, None)
        return signature
