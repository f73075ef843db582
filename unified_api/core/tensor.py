"""`Tensor`, and the base that it shares with everything usable as one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn, TypeAlias, final

import numpy as np

from unified_api.core.dtypes import DType
from unified_api.core.spec import TensorSpec

Array: TypeAlias = Any  # a backend's own array

_Unary: TypeAlias = Callable[[Any], "Tensor"]
_Binary: TypeAlias = Callable[[Any, Any], "Tensor"]


class Operand:
    """Whatever acts as a tensor. Its operators and methods are bound in `ops/methods.py`."""

    __slots__ = ()
    __hash__ = object.__hash__
    __array_priority__ = 1000  # so that `array + tensor` comes to us

    spec: TensorSpec

    def _tensor(self) -> "Tensor":
        """The plain tensor that an op should use in its place."""
        raise NotImplementedError

    @property
    def shape(self) -> Any:
        """A tuple of sizes. Under a partial trace, a size or the whole shape may be `None`."""
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.spec.dtype

    @property
    def ndim(self) -> Any:
        """The number of axes, or `None` if that is unknown."""
        return self.spec.ndim

    @property
    def size(self) -> Any:
        """The number of elements, or `None` if that is unknown."""
        return self.spec.size

    @property
    def nbytes(self) -> Any:
        """The bytes that the elements take, or `None` if that is unknown."""
        return None if self.spec.size is None else self.spec.size * self.spec.dtype.itemsize

    __neg__: ClassVar[_Unary]
    __pos__: ClassVar[_Unary]
    __abs__: ClassVar[_Unary]
    __invert__: ClassVar[_Unary]
    __add__: ClassVar[_Binary]
    __radd__: ClassVar[_Binary]
    __sub__: ClassVar[_Binary]
    __rsub__: ClassVar[_Binary]
    __mul__: ClassVar[_Binary]
    __rmul__: ClassVar[_Binary]
    __truediv__: ClassVar[_Binary]
    __rtruediv__: ClassVar[_Binary]
    __floordiv__: ClassVar[_Binary]
    __rfloordiv__: ClassVar[_Binary]
    __mod__: ClassVar[_Binary]
    __rmod__: ClassVar[_Binary]
    __pow__: ClassVar[_Binary]
    __rpow__: ClassVar[_Binary]
    __matmul__: ClassVar[_Binary]
    __rmatmul__: ClassVar[_Binary]
    __and__: ClassVar[_Binary]
    __rand__: ClassVar[_Binary]
    __or__: ClassVar[_Binary]
    __ror__: ClassVar[_Binary]
    __xor__: ClassVar[_Binary]
    __rxor__: ClassVar[_Binary]
    __lshift__: ClassVar[_Binary]
    __rlshift__: ClassVar[_Binary]
    __rshift__: ClassVar[_Binary]
    __rrshift__: ClassVar[_Binary]
    __eq__: ClassVar[_Binary]  # type: ignore[assignment]
    __ne__: ClassVar[_Binary]  # type: ignore[assignment]
    __lt__: ClassVar[_Binary]
    __le__: ClassVar[_Binary]
    __gt__: ClassVar[_Binary]
    __ge__: ClassVar[_Binary]
    __getitem__: ClassVar[_Binary]
    __iter__: ClassVar[Callable[[Any], Iterator["Tensor"]]]
    __len__: ClassVar[Callable[[Any], int]]
    __index__: ClassVar[Callable[[Any], int]]
    __int__: ClassVar[Callable[[Any], int]]
    __float__: ClassVar[Callable[[Any], float]]
    __array__: ClassVar[Callable[..., np.ndarray]]
    item: ClassVar[Callable[[Any], Any]]
    tolist: ClassVar[Callable[[Any], Any]]
    astype: ClassVar[Callable[..., "Tensor"]]
    reshape: ClassVar[Callable[..., "Tensor"]]
    sum: ClassVar[Callable[..., "Tensor"]]
    mean: ClassVar[Callable[..., "Tensor"]]
    to_device: ClassVar[Callable[..., "Tensor"]]
    __array_namespace__: ClassVar[Callable[..., Any]]
    __dlpack__: ClassVar[Callable[..., Any]]
    __dlpack_device__: ClassVar[Callable[[Any], tuple[int, int]]]
    T: "Tensor"
    mT: "Tensor"
    at: Any
    device: Any


class Tensor(Operand):
    """An immutable array, either computed already or standing for a value in a trace.

    Make one with `asarray`, and read it with `np.asarray` or `item`.
    """

    __slots__ = ("__weakref__", "_data", "_key", "spec")

    def __init__(self, data: Array, spec: TensorSpec) -> None:
        self._data = data
        self.spec = spec
        # Its identity on tapes. That outlives the tensor, so a tape need not keep the values.
        self._key: int | None = None

    def _tensor(self) -> "Tensor":
        return self

    def __copy__(self) -> "Tensor":
        return self

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (np.array(self._data), self.spec)

    def __repr__(self) -> str:
        if isinstance(self._data, Placeholder):
            return f"Tensor({self.spec}, {self._data})"
        return format_values("Tensor", self)


Tensors: TypeAlias = tuple[Tensor, ...]


class Cell(Operand):
    """A place that holds a tensor, which only contexts read and write. `Variable` is one."""

    __slots__ = ("__weakref__", "_value", "spec")

    _value: Tensor


@final
class WeakScalar(Tensor):
    """A Python number that is being traced or differentiated. It still promotes as a number."""

    __slots__ = ("strong",)

    def __init__(self, strong: Tensor) -> None:
        super().__init__(strong._data, strong.spec)
        self.strong = strong

    def _tensor(self) -> Tensor:
        return self.strong


class Placeholder(ABC):
    """What a tensor holds in place of an array while its values are yet to be computed."""

    __slots__ = ()

    known: np.ndarray | None  # the values, if they depend on no input
    from_shapes: bool  # whether they will be known once all shapes are

    @abstractmethod
    def refuse(self, wanted: str) -> NoReturn:
        """Raise the error for code that wants the values."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self.refuse("an op outside its trace")


def format_values(label: str, tensor: Tensor) -> str:
    """The repr of a computed tensor."""
    values = np.array2string(np.asarray(tensor._data), separator=", ", prefix=f"{label}(")
    shape = f", shape={tensor.shape}" if "..." in values or not tensor.size else ""
    return f"{label}({values}{shape}, dtype={tensor.dtype})"
