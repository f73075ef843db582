"""`Tensor`, and the base that it shares with everything usable as one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, TypeAlias, final

import numpy as np

from unified_api.core.dtypes import DType
from unified_api.core.spec import TensorSpec
from unified_api.core.types import Axes, Data, Device, DTypeLike, Index, Sizes

Array: TypeAlias = Any  # a backend's own array


class Operand:
    """Whatever acts as a tensor. Its operators and methods are bound in `ops/tensor/methods.py`."""

    __slots__ = ()
    __hash__ = object.__hash__
    __array_priority__ = 1000  # so that `array + tensor` comes to us

    spec: TensorSpec

    def _tensor(self) -> "Tensor":
        """The plain tensor that an op should use in its place."""
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.spec.dtype

    if TYPE_CHECKING:

        def __neg__(self) -> "Tensor": ...
        def __add__(self, other: Data, /) -> "Tensor": ...
        def __eq__(self, other: object, /) -> "Tensor": ...  # type: ignore[override]
        def __ne__(self, other: object, /) -> "Tensor": ...  # type: ignore[override]
        def __getitem__(self, key: Index | tuple[Index, ...], /) -> "Tensor": ...
        def __iter__(self) -> Iterator["Tensor"]: ...
        def __len__(self) -> int: ...
        def __float__(self) -> float: ...
        def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray: ...
        def item(self) -> Any: ...
        def astype(
            self, dtype: DTypeLike, /, *, copy: bool = ..., device: Device = ...
        ) -> "Tensor": ...
        def reshape(self, *shape: Sizes) -> "Tensor": ...
        def sum(
            self, axis: Axes = ..., dtype: DTypeLike = ..., out: None = ..., keepdims: bool = ...
        ) -> "Tensor": ...
        def max(self, axis: Axes = ..., out: None = ..., keepdims: bool = ...) -> "Tensor": ...
        def argmax(
            self, axis: int | None = ..., out: None = ..., *, keepdims: bool = ...
        ) -> "Tensor": ...
        def var(
            self,
            axis: Axes = ...,
            dtype: DTypeLike = ...,
            out: None = ...,
            ddof: float = ...,
            keepdims: bool = ...,
        ) -> "Tensor": ...
        def transpose(self, *axes: Axes) -> "Tensor": ...
        def swapaxes(self, axis1: int, axis2: int, /) -> "Tensor": ...
        def flatten(self, order: Literal["C", "F"] = ...) -> "Tensor": ...
        def squeeze(self, axis: Axes = ...) -> "Tensor": ...
        def clip(
            self, min: Data | None = ..., max: Data | None = ..., out: None = ...
        ) -> "Tensor": ...
        def round(self, decimals: int = ..., out: None = ...) -> "Tensor": ...
        def __round__(self, ndigits: int | None = ..., /) -> "Tensor": ...
        def to_device(self, device: Device, /, *, stream: None = None) -> "Tensor": ...
        def __array_namespace__(self, *, api_version: str | None = None) -> Any: ...
        def __dlpack__(self, **options: Any) -> Any: ...
        def __dlpack_device__(self) -> tuple[int, int]: ...

        __pos__ = __abs__ = __invert__ = __neg__
        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __add__
        __matmul__ = __rmatmul__ = __and__ = __rand__ = __or__ = __ror__ = __xor__ = __add__
        __rxor__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__
        __index__ = __int__ = __len__
        mean = prod = sum
        min = any = all = max
        tolist, argmin, std, ravel, conj = item, argmax, var, flatten, __neg__

    shape: tuple[int, ...]
    ndim: int
    size: int
    nbytes: int
    T: "Tensor"
    mT: "Tensor"
    real: "Tensor"
    imag: "Tensor"
    at: "Indexer"
    device: Device


class Indexer(Protocol):  # `x.at`, which `ops/indexing/updates.py` implements
    def __getitem__(self, key: Index | tuple[Index, ...], /) -> "Updater": ...


class Updater(Protocol):
    def set(self, value: Data, /) -> "Tensor": ...
    def add(self, value: Data, /) -> "Tensor": ...
    def multiply(self, value: Data, /) -> "Tensor": ...
    def max(self, value: Data, /) -> "Tensor": ...
    def min(self, value: Data, /) -> "Tensor": ...


@final
class Key:
    """A tensor's identity to gradients. It outlives the tensor, so a tape need not keep values."""

    __slots__ = ("__weakref__",)


class Tensor(Operand):
    """An immutable array, either computed already or standing for a value in a trace.

    Make one with `asarray`, and read it with `np.asarray` or `item`.
    """

    __slots__ = ("__weakref__", "_borrowed", "_data", "_finite", "_key", "spec")

    def __init__(self, data: Array, spec: TensorSpec, borrowed: bool = False) -> None:
        self._data = data
        self.spec = spec
        self._borrowed = borrowed  # its memory is the user's: see `memory.py`
        self._finite = False  # whether it is known to hold no infinity, wherever its values are
        self._key: Key | None = None

    def _tensor(self) -> "Tensor":
        return self

    def __deepcopy__(self, memo: object = None) -> "Tensor":
        if not self._borrowed:
            return self
        return with_key(Tensor(np.array(self._data), self.spec), self._key)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        if isinstance(self._data, Placeholder):
            return f"Tensor({self.spec}, {self._data})"
        return format_values("Tensor", self)


Tensors: TypeAlias = tuple[Tensor, ...]


def with_key(x: Tensor, key: Key | None) -> Tensor:
    """The values of `x`, as the tensor that gradients know by that key."""
    twin = Tensor(x._data, x.spec)
    twin._key = key
    return twin


class Cell(Operand):
    """A place that holds a tensor, which only contexts read and write. `Variable` is one."""

    __slots__ = ("__weakref__", "_value", "spec")

    _value: Tensor


@final
class Successor(Tensor):
    """A variable's next value, whose gradient leads to the last one through `reassign` ops.

    A context that is given any other tensor to write adds such an op itself.
    """

    __slots__ = ()

    def __init__(self, value: Tensor) -> None:
        # Without `super`, since a compiled step makes one for each variable.
        self._data, self.spec = value._data, value.spec
        self._borrowed = self._finite = False
        self._key = value._key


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
