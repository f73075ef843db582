"""Judges a program from stateful.py, by running it eagerly and traced through the same changes.

A history is the list of changes to the program's state, each with the values of the next call.
"""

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
    """Return the verdict, and what differed. Only a planted side effect may warn or be refused."""
    expected, _, eager_fault = _history(program, ua.eager)
    actual, warned, traced_fault = _history(program, contextlib.nullcontext)
    if program.has_side_effects and "TraceError" in traced_fault and not eager_fault:
        return Verdict.REFUSED, ""
    if eager_fault or traced_fault:
        return Verdict.DIFFERENT, eager_fault or traced_fault
    allowed_warnings = 1 if program.has_side_effects else 0
    if len(warned) > allowed_warnings:
        return Verdict.DIFFERENT, f"warnings: {warned}"
    for (change, a), (_, b) in zip(actual, expected, strict=True):
        if not all(np.allclose(*pair, rtol=1e-12) for pair in zip(a, b, strict=True)):
            return Verdict.DIFFERENT, f"after `{change}`: got {a}, expected {b}"
    return Verdict.WARNED if warned else Verdict.SAME, ""


def _history(program, context):
    """Run the program inside `context()`, and return its history, its warnings and its fault.

    The fault describes whatever is wrong without a second run to compare with, or is "".
    """
    namespace = {"__name__": "world"}
    exec(program.source, namespace)
    buffer = np.array([1.0, 2.0])  # the argument, which is refilled in place for each call
    history = []
    earlier_calls = []

    def loss(x):
        first_result = ua.tree.leaves(namespace["call"](x))[0]
        return ua.sum(first_result**2)

    with warnings.catch_warnings(record=True) as caught, context():
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ua.errors.RetracingWarning)
        try:
            for step, change in enumerate(["pass", *program.changes]):
                exec(change, namespace)
                buffer[1] = step + 2
                results = namespace["call"](buffer)
                _, pullback = ua.vjp(loss, buffer)
                values = _values(results, pullback)
                earlier_calls.append((results, pullback, values))
                history.append((change, values))
            fault = _changed_result(earlier_calls) or _needless_retrace(namespace, buffer)
        except Exception as error:
            fault = f"it raised {error!r}"
    return history, [str(warning.message) for warning in caught], fault


def _values(results, pullback):
    """Return copies of a call's results and of its gradient."""
    return [np.array(y) for y in ua.tree.leaves((results, pullback(1.0)))]


def _changed_result(earlier_calls):
    """Describe a result or a gradient that has changed since its call, or return ""."""
    for results, pullback, then in earlier_calls:
        now = _values(results, pullback)
        if not all(map(np.array_equal, now, then)):
            return f"a result or a pullback has followed a change: it was {then}, and is {now}"
    return ""


def _needless_retrace(namespace, buffer):
    """Return a fault if the second of two equal calls is traced again, or else ""."""
    namespace["call"](buffer)
    before = namespace["compiled"].trace_count
    namespace["call"](buffer)
    if namespace["compiled"].trace_count > before:
        return "it traces again though nothing changed"
    return ""
