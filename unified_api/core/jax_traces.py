"""Keeping variables right inside a user's own `jax.jit`, which runs Python only once.

A variable that is read there becomes a constant of JAX's compiled function. When that variable is
next assigned, we clear JAX's caches. An assignment inside `jax.jit` would happen only once, so it
raises, unless the variable was created in the same JAX trace and does not outlive that trace.

This holds on every backend, so it is no part of the JAX backend. Nothing here imports JAX unless
the user has done so.
"""

import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from unified_api.core.source import warn
from unified_api.core.tensor import Cell, Tensor
from unified_api.errors import RetracingWarning, TraceError

_CLEARS_BEFORE_WARNING = 10  # a few are usual, as when weights are loaded
_clears = itertools.count(1)

# The values that a compiled JAX function may hold as constants. This set and the table below know a
# variable by the id of its current value, which all aliases of the variable share.
compiled_values: set[int] = set()
# For a variable that was made in a JAX trace: that trace, and whether it has been assigned since.
_created_in_trace: dict[int, tuple[object, bool]] = {}


def jax_trace() -> object:
    """Return an object that identifies the running JAX transform, or `None` if there is none."""
    if "jax" not in sys.modules:
        return None
    find, outermost = _trace_finder()
    trace = find(())
    return None if trace == outermost else trace


@functools.cache
def _trace_finder() -> tuple[Callable[[Any], object], object]:
    """Return JAX's function that finds the current trace, and its result outside all traces."""
    from jax.extend import core

    # `find_top_trace` is three times as quick, but JAX means to remove it.
    find = getattr(core, "find_top_trace", core.get_opaque_trace_state)
    with core.take_current_trace():
        return find, find(())


def _is_tracer(array: object) -> bool:
    return isinstance(array, sys.modules["jax"].core.Tracer)


def _is_staging() -> bool:
    """Return whether JAX records even ops on constants, as `jit` does and `vmap` does not."""
    return _is_tracer(sys.modules["jax"].lax.iota("int32", 1))


def involves_jax(variables: Sequence[Cell]) -> bool:
    """Return whether assigning the variables has to go through this module's `assign`."""
    if jax_trace() is not None:
        return True
    return bool(compiled_values) and any(
        id(variable._value) in compiled_values for variable in variables
    )


def note_read(variable: Cell) -> None:
    """Remember that a function which JAX is compiling may keep the variable's value."""
    value = variable._value
    is_new = (
        type(value) is Tensor
        and id(value) not in compiled_values
        and id(value) not in _created_in_trace
    )
    if is_new and _is_staging():
        compiled_values.add(id(value))
        weakref.finalize(value, compiled_values.discard, id(value))


def note_creation(variable: Cell, trace: object, is_assigned: bool = False) -> None:
    """Let the JAX trace that created a variable assign it, since each call creates a new one."""
    _created_in_trace[id(variable._value)] = trace, is_assigned
    weakref.finalize(variable._value, _created_in_trace.pop, id(variable._value))


def assign(variable: Cell, value: Tensor, trace: object) -> None:
    """Assign the variable under the JAX `trace`, or raise if later calls would skip that."""
    creating_trace, was_assigned = _created_in_trace.get(id(variable._value), (None, False))
    is_local = trace is not None and creating_trace == trace
    if not is_local and _would_be_lost(value, trace):
        raise TraceError(
            "a Variable was assigned, or a Generator drawn from, inside a JAX transform such as "
            "jax.jit, which would lose the change. Compile with ua.function(f, backend='jax') "
            "instead, or pass the state in and out with ua.export.to_jax(graph, stateful=True)."
        )
    if id(variable._value) in compiled_values:
        _clear_jax_caches()
    variable._value = value
    if is_local:
        note_creation(variable, trace, is_assigned=True)
        if not was_assigned and _is_staging():
            # JAX does not say when a trace ends, so the check runs inside the compiled function.
            check = functools.partial(_refuse_if_alive, weakref.ref(variable))
            sys.modules["jax"].debug.callback(check)


def _would_be_lost(value: Tensor, trace: object) -> bool:
    """Return whether an assignment would store a JAX tracer, or happen only while JAX compiles."""
    return _is_tracer(value._data) or (trace is not None and _is_staging())


def _refuse_if_alive(variable: weakref.ref[Cell]) -> None:
    """Raise if a variable that was created in a JAX trace still exists after that trace."""
    if variable() is not None:
        gc.collect()  # a reference cycle may be all that holds it
    if variable() is not None:
        raise TraceError(
            "a Variable or Generator that was created inside jax.jit outlives the call, so every "
            "call would reset it. Create it outside, and compile with ua.function."
        )


def _clear_jax_caches() -> None:
    """Make JAX trace everything again, since it cannot tell which functions hold an old value."""
    compiled_values.clear()
    sys.modules["jax"].clear_caches()
    if next(_clears) == _CLEARS_BEFORE_WARNING:
        warn(
            "JAX keeps compiling all its functions again, since a Variable that was read inside "
            "jax.jit keeps changing. Use ua.function(f, backend='jax') in place of that jax.jit.",
            RetracingWarning,
        )
