"""Pauses Python's garbage collector while the library builds a great many objects that stay alive.

Each full collection visits every object in the process, which can take a third of a compile's time.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_is_paused = False  # by this module, and not by the user


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Run a block without automatic collections. If blocks overlap, the first to begin decides."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


if hasattr(os, "register_at_fork"):  # the thread that would end the block does not survive a fork
    os.register_at_fork(after_in_child=_resume)
