"""`Variable`: the one kind of mutable state."""

from typing import Any, final

from unified_api.core import Data, DTypeLike, Tensor, current, leaves, make_spec, shapes_agree
from unified_api.core.tensor import Cell, Placeholder, format_values
from unified_api.errors import DTypeError, ShapeError
from unified_api.ops.casting import asarray
from unified_api.ops.conversion import common_dtype, promote, scalar_type, to_tensor
from unified_api.ops.shapes import ensure_shape


@final
class Variable(Cell):
    """A tensor that can be assigned, with a fixed shape and dtype. Tapes watch it unasked.

    One that is made inside a traced function lives for that call, as it would without the trace.
    Keeping it beyond the call is an error.

    >>> v = ua.Variable([1.0, 2.0])
    >>> v.assign_add(v * 10)
    >>> v.value
    Tensor([11., 22.], dtype=float64)
    """

    __slots__ = ()

    def __init__(self, value: Data, dtype: DTypeLike = None) -> None:
        tensor = _storable(asarray(value, dtype=dtype))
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
        current().write(self, _storable(self._checked("assign", value)))

    def assign_add(self, delta: Data) -> None:
        """Add a value of the same shape and dtype, or a Python number."""
        self.assign(self + (delta if scalar_type(delta) else self._checked("assign_add", delta)))

    def assign_sub(self, delta: Data) -> None:
        """Subtract a value of the same shape and dtype, or a Python number."""
        self.assign(self - (delta if scalar_type(delta) else self._checked("assign_sub", delta)))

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
        return Variable, (self.value,)

    def __repr__(self) -> str:
        if current().tracing or isinstance(self._value._data, Placeholder):
            return f"Variable({self.spec})"
        return format_values("Variable", self.value)


def _storable(x: Tensor) -> Tensor:
    """No op runs on a value that is stored immediately, so none would notice a traced one."""
    if isinstance(x._data, Placeholder) and not current().tracing:
        x._data.refuse("a Variable outside the trace")
    return x
