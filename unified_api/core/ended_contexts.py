"""Making a context layer or a trace pass everything on once its `with` block has ended.

A thread or a task inherits the context that is current when it starts, and may outlive that
context's block. Nothing outside the thread can change which context is current in it, so an ended
tape would go on recording for ever. Testing a flag would slow every op, so `end` changes the
context's class instead, to one whose methods all delegate to the context below.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from unified_api.core.attributes import Attrs
from unified_api.core.context import AbstractContext, Op, current
from unified_api.core.dtypes import DType
from unified_api.core.tensor import Cell, Tensor, Tensors


class _Ended:
    """The methods of an ended context, which replace those of its own class."""

    _live_class: type
    _below: Callable[[], AbstractContext]

    tracing = property(lambda self: self._below().tracing)
    locates = property(lambda self: self._below().locates)
    root = property(lambda self: self._below().root)

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        return self._below().execute(op, inputs, attrs)

    def constant(self, array: np.ndarray) -> Tensor:
        return self._below().constant(array)

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        return self._below().scalar(value, dtype)

    def call(self, program: Any, inputs: Tensors) -> Tensors:
        return self._below().call(program, inputs)

    def read(self, variable: Cell) -> Tensor:
        return self._below().read(variable)

    def write(self, variable: Cell, value: Tensor) -> None:
        self._below().write(variable, value)

    def declare(self, variable: Cell, value: Tensor) -> None:
        self._below().declare(variable, value)

    def is_recording(self, tensor: Tensor) -> bool:
        return self._below().is_recording(tensor)

    def on_backend(self, immediate: AbstractContext) -> AbstractContext:
        return self._below().on_backend(immediate)


@functools.cache
def _ended_class(live: type) -> type:
    """Return the subclass of a context's class that has the methods of `_Ended`."""
    members = {name: x for name, x in vars(_Ended).items() if not name.startswith("__")}
    names = {"__module__": live.__module__, "__qualname__": live.__qualname__}
    # The live class is the first base, since `__class__` can change only between equal layouts.
    return type(live.__name__, (live, _Ended), {**members, **names, "_live_class": live})


def end(context: Any) -> None:
    """Make the context delegate everything to `context._below()`."""
    if not isinstance(context, _Ended):
        live: type = type(context)
        context.__class__ = _ended_class(live)


def revive(context: Any) -> None:
    """Undo `end`, for a context that is entered again."""
    if isinstance(context, _Ended):
        context.__class__ = context._live_class


def current_and_open() -> AbstractContext:
    """Return the current context or, if that has ended, the first open context below it."""
    context = current()
    while isinstance(context, _Ended):
        context = context._below()
    return context
