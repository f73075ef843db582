"""Telling a tape of the ops that miss it: those of other threads, tasks and generators.

Each has a context of its own, so the tape does not see its ops, and would leave them out of a
gradient. An immediate context therefore shows them to every open tape that is not around it.
"""

import weakref
from contextvars import ContextVar
from typing import Protocol

from unified_api.core.tensor import Cell, Tensor, Tensors


class Follower(Protocol):
    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None: ...
    def _missed_read(self, variable: Cell, value: Tensor) -> None: ...
    def _missed_write(self, variable: Cell, value: Tensor) -> None: ...
    def _would_miss(self, x: Tensor) -> bool: ...


# They are held weakly, since Ctrl-C can keep one from leaving.
everywhere: set[weakref.ref[Follower]] = set()
_here: ContextVar[frozenset[weakref.ref[Follower]]] = ContextVar("followers", default=frozenset())
here = _here.get


def join(follower: Follower) -> None:
    reference = weakref.ref(follower, everywhere.discard)
    _here.set((here() & everywhere) | {reference})
    everywhere.add(reference)


def leave(follower: Follower) -> None:
    everywhere.discard(weakref.ref(follower))
    _here.set(here() & everywhere)


def elsewhere() -> list[Follower]:
    """Those that are open, but not around the code that is running."""
    return [follower for reference in everywhere - here() if (follower := reference())]
