"""`Variable`: the one kind of mutable state."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, final

from unified_api.core import Data, DTypeLike, Tensor, current, kept, leaves, make_spec, shapes_agree
from unified_api.core.tensor import Cell, Placeholder, format_values
from unified_api.errors import DTypeError, ShapeError
from unified_api.ops.casting import asarray
from unified_api.ops.conversion import common_dtype, promote, scalar_type, to_tensor
from unified_api.ops.elementwise import add, subtract
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.shapes import ensure_shape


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

    __slots__ = ("_alias", "trainable")  # one alias, so that a `function` need not trace for each

    def __init__(self, value: Data, dtype: DTypeLike = None, *, trainable: bool = True) -> None:
        self.trainable = trainable
        tensor = kept(asarray(value, dtype=dtype))
        self.spec = make_spec(tensor.spec.dims, tensor.dtype)
        current().declare(self, tensor)

    @property
    def value(self) -> Tensor:
        """The value now. Later assignments do not change it."""
        return current().read(self)

    def _tensor(self) -> Tensor:
        return current().read(self)

    def assign(self, value: Data) -> None:
        """Replace the value with one of the same shape and dtype. No gradient flows to it."""
        current().write(self, kept(self._checked("assign", value)))

    def assign_add(self, delta: Data) -> None:
        """Add a value of the same shape and dtype, or a Python number."""
        self._change(add, "assign_add", delta)

    def assign_sub(self, delta: Data) -> None:
        """Subtract a value of the same shape and dtype, or a Python number."""
        self._change(subtract, "assign_sub", delta)

    def _change(self, op: Callable[[Data, Data], Tensor], method: str, delta: Data) -> None:
        # Its own part has the slope 1, which the variable keeps, so only `delta`'s gradient is cut.
        old = stop_gradient_op(self.value)
        self.assign(op(old, delta if scalar_type(delta) else self._checked(method, delta)))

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

    def _aliased(self) -> "Alias":
        if not hasattr(self, "_alias"):
            self._alias = Alias(self)
        return self._alias

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.value,), (None, {"trainable": self.trainable})

    def __repr__(self) -> str:
        if current().tracing or isinstance(self._value._data, Placeholder):
            return f"Variable({self.spec})"
        return format_values("Variable", self.value)


@final
class Alias(Variable):
    """A variable under a second name, so that `grad` can tell its own argument from other uses."""

    __slots__ = ("of",)

    def __init__(self, of: Variable) -> None:
        self.of, self.spec, self.trainable = of, of.spec, True

    @property
    def _value(self) -> Tensor:
        return self.of._value

    @_value.setter
    def _value(self, value: Tensor) -> None:
        self.of._value = value


# The ids of the variables that the `grad`s around the running code were given.
differentiated: ContextVar[frozenset[int]] = ContextVar("differentiated", default=frozenset())
