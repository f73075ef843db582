"""Variables inside a user's own `jax.jit`, which runs Python once and keeps the values it saw.

That holds on every backend, so this is apart from JAX's. Nothing here runs until JAX is imported.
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

_CLEARS_BEFORE_WARNING = 10
_clears = itertools.count(1)

# Both are by the id of a variable's current value, which its aliases share.
compiled_values: set[int] = set()
# For a variable that was made in a JAX trace: that trace, and whether it has been assigned since.
_homes: dict[int, tuple[object, bool]] = {}


def jax_trace() -> object:
    """What stands for the JAX transform that is running, or `None`."""
    if "jax" not in sys.modules:
        return None
    find, outermost = _finder()
    trace = find(())
    return None if trace == outermost else trace


@functools.cache
def _finder() -> tuple[Callable[[Any], object], object]:
    from jax.extend import core

    # The first is three times as quick, but JAX means to remove it.
    find = getattr(core, "find_top_trace", core.get_opaque_trace_state)
    with core.take_current_trace():
        return find, find(())


def _is_tracer(array: object) -> bool:
    return isinstance(array, sys.modules["jax"].core.Tracer)


def _is_staging() -> bool:
    """Whether JAX records even an op on constants, as `jit` and `scan` do and `vmap` does not."""
    return _is_tracer(sys.modules["jax"].lax.iota("int32", 1))


def involves_jax(variables: Sequence[Cell]) -> bool:
    """Whether assigning the variables has to go through `assign`."""
    if jax_trace() is not None:
        return True
    return bool(compiled_values) and any(
        id(variable._value) in compiled_values for variable in variables
    )


def note_read(variable: Cell) -> None:
    """Remember that JAX may keep the variable's value."""
    value = variable._value
    is_new = type(value) is Tensor and id(value) not in compiled_values and id(value) not in _homes
    if is_new and _is_staging():
        compiled_values.add(id(value))
        weakref.finalize(value, compiled_values.discard, id(value))


def note_creation(variable: Cell, trace: object, is_assigned: bool = False) -> None:
    """Let the variable be assigned in the trace that made it, since each call makes it anew."""
    _homes[id(variable._value)] = trace, is_assigned
    weakref.finalize(variable._value, _homes.pop, id(variable._value))


def assign(variable: Cell, value: Tensor, trace: object) -> None:
    """Assign the variable, unless JAX would repeat the call without the assignment."""
    home, was_assigned = _homes.get(id(variable._value), (None, False))
    is_local = trace is not None and home == trace
    if not is_local and (_is_tracer(value._data) or (trace is not None and _is_staging())):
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
            # JAX does not say when a trace ends, so the compiled function has to look.
            check = functools.partial(_refuse_if_kept, weakref.ref(variable))
            sys.modules["jax"].debug.callback(check)


def _refuse_if_kept(variable: weakref.ref[Cell]) -> None:
    if variable() is not None:
        gc.collect()
    if variable() is not None:
        raise TraceError(
            "a Variable or Generator that was created inside jax.jit outlives the call, so every "
            "call would reset it. Create it outside, and compile with ua.function."
        )


def _clear_jax_caches() -> None:
    """Make JAX trace again. It cannot tell which of its functions hold the old value."""
    compiled_values.clear()
    sys.modules["jax"].clear_caches()
    if next(_clears) == _CLEARS_BEFORE_WARNING:
        warn(
            "JAX keeps compiling all its functions again, since a Variable that was read inside "
            "jax.jit keeps changing. Use ua.function(f, backend='jax') in place of that jax.jit.",
            RetracingWarning,
        )
