"""Refusing side effects in code that is traced once, but that the graph runs any number of times.

Such code is a branch of a `cond`, a loop's step, or a user's gradient rule in a compiled function.
If its Python counted, drew random numbers or advanced an iterator, even the first call would differ
from eager mode. Declining to cache the graph would not help, so these raise.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from unified_api.core import current
from unified_api.core.context import run_under
from unified_api.core.trees import flatten
from unified_api.core.types import R
from unified_api.errors import TraceError
from unified_api.ops.tensor.conversion import is_array
from unified_api.tracing.builder import Builder
from unified_api.tracing.callables import name_of
from unified_api.tracing.guards import libraries
from unified_api.tracing.guards.lookups import LENGTH
from unified_api.tracing.guards.monitor import StateChange, TraceMonitor, Uncacheable


def purity_checked(f: Callable[..., R], repeats: bool = True) -> Callable[..., R]:
    """Wrap `f` so that it raises `TraceError` if it has a side effect. Eagerly, return `f` itself.

    Setting a lazy default, such as an attribute that was `None`, is allowed. To tell that from real
    state, `f` is then traced a second time, and must record the same ops and set nothing more.

    Args:
        f: The branch, step or rule.
        repeats: Whether the graph may run `f` more than once in a call, as it does a step.
    """
    if not current().tracing or libraries.is_pure_library_code(f):
        return f

    @functools.wraps(f, updated=())
    def checked(*args: Any, **kwargs: Any) -> R:
        builder = current().root
        first_node = len(builder._nodes) if isinstance(builder, Builder) else 0
        result, defaults_set = _run_monitored(f, args, kwargs, repeats)
        if defaults_set:
            scratch = Builder()
            _, set_again = run_under(scratch, _run_monitored, f, args, kwargs, repeats)
            is_different = bool(set_again)
            if isinstance(builder, Builder):
                is_different |= _recorded_ops(builder, first_node) != _recorded_ops(scratch, 0)
            if is_different:
                _refuse(f, defaults_set[0].as_uncacheable())
        return result

    return checked


def _run_monitored(
    f: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any], repeats: bool
) -> tuple[R, list[StateChange]]:
    """Call `f`, and raise for a clear side effect. Return its result and the defaults it set."""
    leaves, _ = flatten((args, kwargs))
    monitor = TraceMonitor(f, args, kwargs, static_leaves=[x for x in leaves if not is_array(x)])
    result = monitor.run(lambda: f(*args, **kwargs))
    changes = monitor.changes()
    for change in changes:
        if not _may_be_harmless(change):
            _refuse(f, change.as_uncacheable())
    impure_read = monitor.impure_read(repeats)
    if impure_read:
        _refuse(f, impure_read)
    return result, [change for change in changes if change.lookup.role != "assigned"]


def _may_be_harmless(change: StateChange) -> bool:
    """Return whether the change sets a lazy default, or stores a traced tensor and never reads it.

    A stored tensor gives no wrong number, since it raises wherever it is used outside its trace.
    """
    if change.lookup.role == "assigned":
        return change.stores_traced_tensor
    if change.lookup.expression == LENGTH or change.stores_traced_tensor:
        return False
    return change.is_initialization


def _recorded_ops(builder: Builder, first_node: int) -> list[Any]:
    """Return the builder's ops from `first_node` on, each with the bytes of its constant inputs."""
    constants = {index: array.tobytes() for index, array in builder._constants.items()}
    return [(node.op, *map(constants.get, node.inputs)) for node in builder._nodes[first_node:]]


def _refuse(f: Callable[..., Any], problem: Uncacheable) -> NoReturn:
    raise TraceError(
        f"{name_of(f)!r} {problem.reason}. But the Python of a branch, a loop's step or a compiled "
        "function's gradient runs once, when it is traced, whether the graph then runs it never or "
        f"many times. Make that state a carry or a result. Or else: {problem.advice}"
    )
