"""Context layers: contexts that wrap another context, and so stack up as transforms are nested.

A plain `Layer` sees each op on its way down to its parent, which is enough to log or to check ops.
A `Transform` also owns some tensors, and gives the ops on those tensors a meaning of its own, as
`vmap` does.
"""

from __future__ import annotations

import copy
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn, Self, final

import numpy as np

from unified_api.core.attributes import Attrs
from unified_api.core.context import AbstractContext, Op, expand, push, run_under
from unified_api.core.dtypes import DType
from unified_api.core.ended_contexts import current_and_open, end, revive
from unified_api.core.program import Program, call_op
from unified_api.core.spec import TensorSpec
from unified_api.core.tensor import Cell, Placeholder, Tensor, Tensors
from unified_api.errors import TraceError


class Layer(AbstractContext):
    """A context that passes everything on to its parent. A subclass overrides what it wants to see.

    Attributes:
        parent: The context that was current when this one was entered.
    """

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
        """Return a copy of this context layer over another parent, which ends when this one does.

        The copy is shallow, so a subclass must keep its state in containers that the two share.
        """
        layer = copy.copy(self)
        layer.parent = parent
        if hasattr(self, "_copies"):  # otherwise it has never been entered
            self._copies.add(weakref.ref(layer, self._copies.discard))
        return layer

    @property
    def root(self) -> AbstractContext:
        return self.parent.root

    def __enter__(self) -> Self:
        self.parent = parent = current_and_open()
        revive(self)
        self.tracing = parent.tracing
        self.locates = parent.locates or type(self).locates
        self._copies: set[weakref.ref[Layer]] = set()
        push(self, self)
        return self

    def _leave(self, interrupted: bool) -> None:
        super()._leave(interrupted)
        end(self)
        for reference in tuple(self._copies):
            if (layer := reference()) is not None:
                end(layer)

    def _below(self) -> AbstractContext:
        """Return the context that takes over once this one has ended."""
        return self.parent


@final
class Owned(Placeholder):
    """What a transform's tensor holds in place of an array.

    `owner` is the transform, and `parts` are what it passed to `Transform.own`.
    """

    __slots__ = ("owner", "parts")
    known = None
    from_shapes = False

    def __init__(self, owner: Transform, parts: tuple[Any, ...]) -> None:
        self.owner = owner
        self.parts = parts

    def refuse(self, wanted: str) -> NoReturn:
        self.owner._refuse(wanted)

    def __str__(self) -> str:
        return f"belongs to {type(self.owner).__name__}"


class Transform(Layer):
    """A context layer that gives a meaning of its own to each op on the tensors that it owns.

    A subclass writes `apply`. That runs with the parent context current, so the ops that it uses go
    to the enclosing tape, trace or transform, and nested transforms never confuse their tensors.
    """

    @abstractmethod
    def apply(self, op: Op, inputs: Tensors, attrs: Attrs) -> Sequence[Tensor] | None:
        """Run an op that has at least one input which this transform owns.

        Args:
            op: The op.
            inputs: A tuple of its input tensors, not all of which need be owned.
            attrs: Its attributes, by name.

        Returns:
            The outputs, or `None` to be sent the ops of its definition instead.
        """

    def own(self, spec: TensorSpec, *parts: object) -> Tensor:
        """Return a new tensor that this transform owns. No other context can read its values.

        Args:
            spec: The shape and dtype that the transformed function sees.
            parts: What the tensor stands for, such as a value and its tangent.
        """
        return Tensor(Owned(self._original, parts), spec)

    def owns(self, x: Tensor) -> bool:
        """Return whether the ops on a tensor are this transform's to handle.

        Args:
            x: Any tensor.
        """
        return type(x._data) is Owned and x._data.owner is self._original

    def parts(self, x: Tensor) -> tuple[Any, ...] | None:
        """Return the parts that `own` was given for a tensor, or `None` if it is not owned.

        Args:
            x: Any tensor.
        """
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
        """Raise the error for code that wants an owned tensor's values. `wanted` names the code."""
        raise TraceError(
            f"{wanted} cannot take a tensor that belongs to {type(self).__name__}; compute with "
            "ua's ops, and return the result from the transformed function"
        )

    def __enter__(self) -> Self:
        self._original = self  # the copies that `on_backend` makes own the same tensors
        return super().__enter__()
