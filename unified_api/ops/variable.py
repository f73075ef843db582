"""`Variable`, the only kind of mutable state.

Every read and write goes through the current context. That is how a trace turns them into inputs
and outputs of its graph, and how a tape sees which variables a result depends on.
"""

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
    """A tensor that can be assigned new values, of a fixed shape and dtype.

    A variable can be used wherever a tensor can, and stands for its value at that moment. Tapes
    watch it without being asked. A traced function reads and assigns it afresh at each call.

    A variable that is made inside a traced function lives for that call, as it would without the
    trace. Keeping it beyond the call is an error.

    Args:
        value: The initial value, which also fixes the shape. Later changes to an array that is
            passed here do not reach the variable.
        dtype: The dtype. By default, it is the one that `asarray(value)` has.
        trainable: Whether the variable is to be trained. While this attribute is false, `grad`
            gives `None` for the variable, and optimizers leave it alone.

    Example:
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
        """The current value, as a tensor that later assignments do not change."""
        return current().read(self)

    def _tensor(self) -> Tensor:
        return current().read(self)

    def assign(self, value: Data) -> None:
        """Replace the value.

        No gradient flows from the variable back to `value`, and asking for a gradient that needs
        that path raises `GradientError`. To cut the path on purpose, assign `stop_gradient(value)`.

        Args:
            value: The new value, with exactly the variable's shape and dtype. Python numbers, and
                lists of them, take the variable's dtype, unless they are of a higher kind, as a
                float is for integers.

        Raises:
            ShapeError: If the value has another shape, even one that would broadcast.
            DTypeError: If the value has another dtype.
        """
        current().write(self, with_own_memory(self._checked("assign", value)))

    def assign_add(self, delta: Data) -> None:
        """Add `delta` to the value. Use this in place of `+=`, which raises.

        Args:
            delta: A Python number, or values with exactly the variable's shape and dtype. As in
                `assign`, no gradient can flow to it.

        Raises:
            ShapeError: If `delta` has another shape, even one that would broadcast.
            DTypeError: If `delta` has another dtype, or would change the variable's.
        """
        self._change(add, "assign_add", delta)

    def assign_sub(self, delta: Data) -> None:
        """Subtract `delta` from the value. Use this in place of `-=`, which raises.

        Args:
            delta: A Python number, or values with exactly the variable's shape and dtype. As in
                `assign`, no gradient can flow to it.

        Raises:
            ShapeError: If `delta` has another shape, even one that would broadcast.
            DTypeError: If `delta` has another dtype, or would change the variable's.
        """
        self._change(subtract, "assign_sub", delta)

    def _change(self, op: Callable[[Data, Data], Tensor], method: str, delta: Data) -> None:
        """Assign `op(value, delta)`, where `op` is `add` or `subtract`."""
        old = self.value
        if not scalar_type(delta):
            delta = self._checked(method, delta)
        if not self.spec.inexact or type(current()) is ImmediateContext:  # there is no gradient
            self.assign(op(old, delta))
        else:
            # `reassign` sends the gradient of the new value to the old value unchanged, which is
            # right here, so only a gradient for `delta` is cut. Wrapping the value in `Successor`
            # keeps a tape or a trace from adding a `reassign` of its own.
            new = op(stop_gradient_op(old), delta)
            self.assign(Successor(reassign(new, old)))

    def _checked(self, method: str, value: Any) -> Tensor:
        """Return `value` as a tensor, after checking its shape and dtype against the variable's."""
        numbers = leaves(value) if isinstance(value, list | tuple) else None
        if scalar_type(value):
            tensor = promote(method, self.dtype, value)[0]
        elif numbers is not None and all(map(scalar_type, numbers)):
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
        slots = {"trainable": self.trainable}
        return Variable, (self.value,), (None, slots)  # `None`, since there is no `__dict__`

    def __repr__(self) -> str:
        if current().tracing or isinstance(self._value._data, Placeholder):
            return f"Variable({self.spec})"
        return format_values("Variable", self.value)
