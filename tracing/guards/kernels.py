"""Guards for a user's kernel that another library traces, such as a custom op's `jax` function.

JAX runs the kernel's Python once and caches the result, so the kernel would go on using old values
of the Python state that it reads. Here it is guarded as the body of a `ua.function` is.
"""

from collections.abc import Callable
from typing import Any

from unified_api.core import Array, Kernel
from unified_api.tracing.guards.checks import Guards
from unified_api.tracing.guards.monitor import TraceMonitor


def remade_when_stale(code: Callable[..., Any], make: Callable[[], Kernel]) -> Kernel:
    """Return a kernel that runs the result of `make()`, and calls `make` again when that is stale.

    Args:
        code: The user's function. A kernel is stale once any state that `code` reads has changed.
        make: Returns a fresh kernel, which traces `code` at its first call.
    """
    cached: tuple[Guards, Kernel] | None = None

    def run(*arrays: Array) -> Any:
        nonlocal cached
        latest = cached  # read once, since another thread may replace it
        if latest is not None:
            guards, kernel = latest
            if guards.first_failure((), {}) is None:
                return kernel(*arrays)
        monitor = TraceMonitor(code, (), {}, static_leaves=[])
        kernel = make()
        result = monitor.run(lambda: kernel(*arrays))
        verdict = monitor.verdict()
        cached = (verdict, kernel) if isinstance(verdict, Guards) else None
        return result

    return run
