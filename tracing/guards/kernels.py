"""Guards for a user's kernel that another library traces, such as a custom op's `jax`."""

from collections.abc import Callable
from typing import Any

from unified_api.core import Array, Kernel
from unified_api.tracing.guards.lookups import Guards
from unified_api.tracing.guards.monitor import TraceMonitor


def remade_when_stale(code: Callable[..., Any], make: Callable[[], Kernel]) -> Kernel:
    """The kernel from `make`, which traces `code` at its first call, made anew after a change."""
    made: list[tuple[Guards, Kernel]] = []

    def run(*arrays: Array) -> Any:
        for guards, kernel in made:
            if guards.broken((), {}) is None:
                return kernel(*arrays)
        watch, kernel = TraceMonitor(code, (), {}, []), make()
        result = watch.run(lambda: kernel(*arrays))
        verdict = watch.verdict()
        made[:] = [(verdict, kernel)] if isinstance(verdict, Guards) else []
        return result

    return run
