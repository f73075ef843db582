"""Refusing Python state in code that is traced once, however often its graph then runs it.

That is a branch, a loop's step, or a user's rule in a derivative that is kept with a program.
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
from unified_api.tracing.guards.monitor import Change, Doubt, TraceMonitor


def purity_checked(f: Callable[..., R], repeats: bool = True) -> Callable[..., R]:
    """`f`, which raises if one trace cannot stand for it. A step `repeats`; a branch does not."""

    def run_once(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[R, list[Change]]:
        """The result, and the empty slots that `f` has filled."""
        watch = TraceMonitor(
            f, args, kwargs, [x for x in flatten((args, kwargs))[0] if not is_array(x)]
        )
        result = watch.run(lambda: f(*args, **kwargs))
        changes = watch.changes()
        for change in changes:
            if not _may_be_a_default(change):
                _refuse(f, change.doubt())
        if doubt := watch.consumed(repeats):
            _refuse(f, doubt)
        return result, [change for change in changes if change.slot.role != "assigned"]

    @functools.wraps(f, updated=())
    def run(*args: Any, **kwargs: Any) -> R:
        builder = current().root
        start = len(builder._nodes) if isinstance(builder, Builder) else 0
        result, filled = run_once(args, kwargs)
        if filled:  # which is harmless if the next run does the same, and fills no more
            aside = Builder()
            _, more = run_under(aside, run_once, args, kwargs)
            if more or (isinstance(builder, Builder) and _ops(builder, start) != _ops(aside, 0)):
                _refuse(f, filled[0].doubt())
        return result

    return run if current().tracing and not libraries.is_plain_function(f) else f


def _may_be_a_default(change: Change) -> bool:
    """Whether it fills a slot that the code tests, or puts a traced tensor aside.

    Such a tensor gives no wrong number, since it raises wherever it is used outside its trace.
    """
    if change.slot.role == "assigned":
        return change.holds_traced
    return change.is_first_value and change.slot.read != "len({h})" and not change.holds_traced


def _ops(builder: Builder, start: int) -> list[Any]:
    """The ops that were recorded from that node on, each with the bytes of its constant inputs."""
    constants = {index: array.tobytes() for index, array in builder._constants.items()}
    return [(node.op, *map(constants.get, node.inputs)) for node in builder._nodes[start:]]


def _refuse(f: Callable[..., Any], doubt: Doubt) -> NoReturn:
    raise TraceError(
        f"{name_of(f)!r} {doubt.reason}. But the Python of a branch, a loop's step or a compiled "
        "function's gradient runs once, when it is traced, whether the graph then runs it never or "
        f"many times. Make that state a carry or a result. Or else: {doubt.fix}"
    )
