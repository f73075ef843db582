"""Running a stateful program twice, eagerly and traced, through the same history of changes."""

import contextlib
import enum
import warnings

import numpy as np

import unified_api as ua


class Verdict(enum.StrEnum):
    SAME = "same values"
    WARNED = "same values, by running eagerly"
    REFUSED = "a side effect that a trace refuses"
    DIFFERENT = "different"


def compare(program):
    """The verdict, and what differed. Only a planted side effect may warn or be refused."""
    expected, _, fault = _history(program, ua.eager)
    actual, warned, other_fault = _history(program, contextlib.nullcontext)
    if program.has_side_effects and "TraceError" in other_fault and not fault:
        return Verdict.REFUSED, ""
    if fault or other_fault or len(warned) > program.has_side_effects:
        return Verdict.DIFFERENT, fault or other_fault or f"warnings: {warned}"
    for (change, a), (_, b) in zip(actual, expected, strict=True):
        if not all(np.allclose(*pair, rtol=1e-12) for pair in zip(a, b, strict=True)):
            return Verdict.DIFFERENT, f"after `{change}`: got {a}, expected {b}"
    return Verdict.WARNED if warned else Verdict.SAME, ""


def _history(program, block):
    """Each change with the values after it, the warnings, and any fault that shows by itself."""
    exec(program.source, world := {"__name__": "world"})
    buffer, history, kept = np.array([1.0, 2.0]), [], []
    values = lambda tree: [np.array(y) for y in ua.tree.leaves(tree)]
    loss = lambda x: ua.sum(ua.tree.leaves(world["call"](x))[0] ** 2)
    with warnings.catch_warnings(record=True) as caught, block():
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ua.errors.RetracingWarning)
        try:
            for step, change in enumerate(["pass", *program.changes]):
                exec(change, world)
                buffer[1] = step + 2
                results = world["call"](buffer)
                _, pullback = ua.vjp(loss, buffer)
                again = lambda y=results, f=pullback: (y, f(1.0))
                kept.append((again, values(again())))
                history.append((change, kept[-1][1]))
            fault = _stale(kept, values) or _retraces(world, buffer)
        except Exception as error:
            fault = f"it raised {error!r}"
    return history, [str(warning.message) for warning in caught], fault


def _stale(kept, values):
    for again, then in kept:
        if not all(map(np.array_equal, now := values(again()), then)):
            return f"a result or a pullback has followed a change: it was {then}, and is {now}"
    return ""


def _retraces(world, buffer):
    world["call"](buffer)
    before = world["compiled"].trace_count
    world["call"](buffer)
    return "it traces again though nothing changed" * (world["compiled"].trace_count > before)
