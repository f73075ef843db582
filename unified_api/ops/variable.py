"""`Variable`: the one kind of mutable state."""

from collections.abc import Callable
from typing import Any

from unified_api.core import (
    Data,
    DTypeLike,
    ImmediateContext,
    Tensor,
    current,
    leaves,
    make_spec,
    shapes_agree,
    with_own_memory,
)
from unified_api.core.tensor import Cell, Placeholder, Successor, format_values
from unified_api.errors import DTypeError, ShapeError
from unified_api.ops.elementwise import add, subtract
from unified_api.ops.markers import reassign, stop_gradient_op
from unified_api.ops.shapes import ensure_shape
from unified_api.ops.tensor.casting import asarray
from unified_api.ops.tensor.conversion import common_dtype, promote, scalar_type, to_tensor


class Variable(Cell):
    """A tensor that can be assigned, with a fixed shape and dtype. Tapes watch it unasked.

    One that is made inside a traced function lives for that call, as it would without the trace.
    Keeping it beyond the call is an error. While one is not `trainable`, `grad` gives `None` for
    it, and optimizers leave it alone.

    >>> v = ua.Variable([1.0, 2.0])
    >>> v.assign_add(v * 10)
    >>> v.value
    Tensor([11., 22.], dtype=float64)
    """

    __slots__ = ("trainable",)

    def __init__(self, value: Data, dtype: DTypeLike = None, *, trainable: bool = True) -> None:
        self.trainable = trainable
        tensor = with_own_memory(asarray(value, dtype=dtype))
        self.spec = make_spec(tensor.spec.dims, tensor.dtype)
        current().declare(self, tensor)

    @property
    def value(self) -> Tensor:
        """The value now. Later assignments do not change it."""
        return current().read(self)

    def _tensor(self) -> Tensor:
        return current().read(self)

    def assign(self, value: Data) -> None:
        """Replace the value with one of the same shape and dtype.

        No gradient flows through an assignment, and one that would have to raises `GradientError`.
        """
        current().write(self, with_own_memory(self._checked("assign", value)))

    def assign_add(self, delta: Data) -> None:
        """Add a value of the same shape and dtype, or a Python number."""
        self._change(add, "assign_add", delta)

    def assign_sub(self, delta: Data) -> None:
        """Subtract a value of the same shape and dtype, or a Python number."""
        self._change(subtract, "assign_sub", delta)

    def _change(self, op: Callable[[Data, Data], Tensor], method: str, delta: Data) -> None:
        old = self.value
        if not scalar_type(delta):
            delta = self._checked(method, delta)
        if not self.spec.inexact or type(current()) is ImmediateContext:  # nothing differentiates
            self.assign(op(old, delta))
        else:
            # The old value has the slope 1, which the variable keeps, so only `delta`'s is cut.
            self.assign(Successor(reassign(op(stop_gradient_op(old), delta), old)))

    def _checked(self, method: str, value: Any) -> Tensor:
        if scalar_type(value):
            tensor = promote(method, self.dtype, value)[0]
        elif isinstance(value, list | tuple) and all(map(scalar_type, numbers := leaves(value))):
            tensor = asarray(value, dtype=common_dtype([self.dtype, *numbers]))
        else:
            tensor = to_tensor(value)
        if tensor.dtype is not self.dtype:
            raise DTypeError(
                f"{method}: the variable is {self.dtype} but the value is {tensor.dtype}; "
                "convert the value with astype"
            )
        if not shapes_agree(tensor.shape, self.shape):
            raise ShapeError(
                f"{method}: the variable has shape {self.shape} but the value has {tensor.shape}; "
                "a variable keeps its shape, so reshape or broadcast the value"
            )
        return tensor if tensor.spec.static else ensure_shape(tensor, self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.value,), (None, {"trainable": self.trainable})

    def __repr__(self) -> str:
        if current().tracing or isinstance(self._value._data, Placeholder):
            return f"Variable({self.spec})"
        return format_values("Variable", self.value)
