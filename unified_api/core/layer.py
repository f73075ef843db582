"""Contexts that wrap another: a `Layer` watches ops go by, and a `Transform` owns values."""

from __future__ import annotations

import copy
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn, Self, final

import numpy as np

from unified_api.core.attributes import Attrs
from unified_api.core.context import (
    AbstractContext,
    Op,
    current_and_open,
    end,
    expand,
    push,
    revive,
    run_under,
)
from unified_api.core.dtypes import DType
from unified_api.core.program import Program, call_op
from unified_api.core.spec import TensorSpec
from unified_api.core.tensor import Cell, Placeholder, Tensor, Tensors
from unified_api.errors import TraceError


class Layer(AbstractContext):
    """A context that wraps the one that was current when it was entered, and passes all on."""

    parent: AbstractContext

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        return self.parent.execute(op, inputs, attrs)

    def constant(self, array: np.ndarray) -> Tensor:
        return self.parent.constant(array)

    def scalar(self, value: complex, dtype: DType) -> Tensor:
        return self.parent.scalar(value, dtype)

    def read(self, variable: Cell) -> Tensor:
        return self.parent.read(variable)

    def write(self, variable: Cell, value: Tensor) -> None:
        self.parent.write(variable, value)

    def declare(self, variable: Cell, value: Tensor) -> None:
        self.parent.declare(variable, value)

    def is_recording(self, tensor: Tensor) -> bool:
        return self.parent.is_recording(tensor)

    def on_backend(self, immediate: AbstractContext) -> AbstractContext:
        return self._over(self.parent.on_backend(immediate))

    def _over(self, parent: AbstractContext) -> Self:
        """The same layer over another context. It ends when this one does."""
        twin = copy.copy(self)  # shallow, so a layer keeps its state in containers
        twin.parent = parent
        if hasattr(self, "_twins"):
            self._twins.add(weakref.ref(twin, self._twins.discard))
        return twin

    @property
    def root(self) -> AbstractContext:
        return self.parent.root

    def __enter__(self) -> Self:
        self.parent = parent = current_and_open()
        revive(self)
        self.tracing = parent.tracing
        self.locates = parent.locates or type(self).locates
        self._twins: set[weakref.ref[Layer]] = set()
        push(self, self)
        return self

    def _leave(self, interrupted: bool) -> None:
        super()._leave(interrupted)
        end(self)
        for reference in tuple(self._twins):
            if (twin := reference()) is not None:
                end(twin)

    def _below(self) -> AbstractContext:
        return self.parent


@final
class Owned(Placeholder):
    """What a transform's tensor holds: whose it is, and what it stands for in the parent."""

    __slots__ = ("owner", "parts")
    known, from_shapes = None, False

    def __init__(self, owner: Transform, parts: tuple[Any, ...]) -> None:
        self.owner, self.parts = owner, parts

    def refuse(self, wanted: str) -> NoReturn:
        self.owner._refuse(wanted)

    def __str__(self) -> str:
        return f"belongs to {type(self.owner).__name__}"


class Transform(Layer):
    """A layer that gives a meaning of its own to each op on the tensors that it owns.

    Its rules run under its parent, so nested transforms never mistake each other's values.
    """

    @abstractmethod
    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Sequence[Tensor] | None:
        """The outputs of an op with an owned input, or `None` to be shown its definition."""

    def own(self, spec: TensorSpec, *parts: object) -> Tensor:
        """A new tensor of this layer's, which `parts` takes apart again."""
        return Tensor(Owned(self._original, parts), spec)

    def owns(self, x: Tensor) -> bool:
        return type(x._data) is Owned and x._data.owner is self._original

    def parts(self, x: Tensor) -> tuple[Any, ...] | None:
        """What an owned tensor was made of; `None` for any other."""
        return x._data.parts if self.owns(x) else None

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        if not any(map(self.owns, inputs)):
            return self.parent.execute(op, inputs, attrs)
        outputs = run_under(self.parent, self.apply, op, inputs, attrs)
        if outputs is not None:
            return tuple(outputs)
        if op.definition is None:
            raise TraceError(f"{op.name}: {type(self).__name__} has no rule for this op")
        return run_under(self, expand, op, inputs, attrs)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        if any(map(self.owns, inputs)):
            return self.execute(call_op, inputs, {"program": program})
        return run_under(self.parent, self.parent.call, program, inputs)

    def _refuse(self, wanted: str) -> NoReturn:
        raise TraceError(
            f"{wanted} cannot take a tensor that belongs to {type(self).__name__}; compute with "
            "ua's ops, and return the result from the transformed function"
        )

    def __enter__(self) -> Self:
        self._original = self  # the copies that `on_backend` makes own the same tensors
        return super().__enter__()
