"""Telling a tape about the ops that run outside it, in other threads, tasks and generators.

Each of those has a current context of its own, so a tape does not see their ops, and would silently
leave them out of a gradient. An immediate context therefore reports each op to every open tape that
does not enclose it, and the tape can then refuse a gradient that such an op would have changed.
"""

import weakref
from contextvars import ContextVar
from typing import Protocol

from unified_api.core.tensor import Cell, Tensor, Tensors


class Follower(Protocol):
    """A tape, a forward-mode transform or a trace, which is told of what happens outside it."""

    def _missed_op(self, inputs: Tensors, outputs: Tensors) -> None:
        """Note that an op ran outside this context."""

    def _missed_read(self, variable: Cell, value: Tensor) -> None:
        """Note that a variable was read outside this context."""

    def _missed_write(self, variable: Cell, value: Tensor) -> None:
        """Note that a variable was assigned outside this context."""

    def _would_miss(self, x: Tensor) -> bool:
        """Return whether using the values of `x` outside this context would cut a derivative."""


# The followers that are open in any thread. They are held weakly, since Ctrl-C can keep a follower
# from calling `leave`.
open_followers: set[weakref.ref[Follower]] = set()
_enclosing: ContextVar[frozenset[weakref.ref[Follower]]] = ContextVar(
    "followers", default=frozenset()
)
enclosing = _enclosing.get  # returns the followers that enclose the running code


def join(follower: Follower) -> None:
    """Start reporting to a follower whose block is being entered in this thread."""
    reference = weakref.ref(follower, open_followers.discard)
    _enclosing.set((enclosing() & open_followers) | {reference})
    open_followers.add(reference)


def leave(follower: Follower) -> None:
    """Stop reporting to a follower."""
    open_followers.discard(weakref.ref(follower))
    _enclosing.set(enclosing() & open_followers)


def outside_followers() -> list[Follower]:
    """Return the followers that are open, but do not enclose the running code."""
    return [follower for reference in open_followers - enclosing() if (follower := reference())]
