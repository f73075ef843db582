"""`Tensor`, its special subclasses, and `Operand`, the base that it shares with variables.

A tensor is a spec and some data. The data is a backend's array if the values have been computed,
and a `Placeholder` if they have not, as in a trace. The classes here have no arithmetic, since that
is made of ops, which are built on the core.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, TypeAlias, final

import numpy as np

from unified_api.core.dtypes import DType
from unified_api.core.spec import TensorSpec
from unified_api.core.types import Axes, Data, Device, DTypeLike, Index, Sizes

Array: TypeAlias = Any  # a backend's own array


class Operand:
    """Anything that ops accept as a tensor: a `Tensor`, or a `Variable`.

    `ops/tensor/methods.py` binds its operators and methods. The stubs here are for type checkers.
    """

    __slots__ = ()
    __hash__ = object.__hash__
    __array_priority__ = 1000  # so that NumPy leaves `array + tensor` to our `__radd__`

    spec: TensorSpec

    def _tensor(self) -> "Tensor":
        """Return the plain tensor that an op should use in place of this operand."""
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


class Indexer(Protocol):
    """The type of `x.at`, which `ops/indexing/updates.py` implements."""

    def __getitem__(self, key: Index | tuple[Index, ...], /) -> "Updater": ...


class Updater(Protocol):
    """The type of `x.at[key]`."""

    def set(self, value: Data, /) -> "Tensor": ...
    def add(self, value: Data, /) -> "Tensor": ...
    def multiply(self, value: Data, /) -> "Tensor": ...
    def max(self, value: Data, /) -> "Tensor": ...
    def min(self, value: Data, /) -> "Tensor": ...


@final
class Key:
    """A tensor's identity for gradients. A tape holds keys, not tensors, so values can be freed."""

    __slots__ = ("__weakref__",)


class Tensor(Operand):
    """An immutable array, whose values have been computed or, in a trace, will be later.

    Make a tensor with `ua.asarray`, and read it with `np.asarray` or `item`. It has Python's
    operators, NumPy's indexing and NumPy's usual methods. `x.at[key].set(value)` returns a changed
    copy. Only a context calls the constructor.

    Args:
        data: A backend's array, or a placeholder for values that are not known yet.
        spec: The shape and the dtype.
        borrowed: Whether `data` shares memory with an array that the user could change.

    Example:
        >>> x = ua.asarray([[1.0, 2.0], [3.0, 4.0]])
        >>> (x @ x)[0].tolist(), x.shape, x.sum().item()
        ([7.0, 10.0], (2, 2), 10.0)
    """

    __slots__ = ("__weakref__", "_borrowed", "_data", "_finite", "_key", "spec")

    def __init__(self, data: Array, spec: TensorSpec, borrowed: bool = False) -> None:
        self._data = data
        self.spec = spec
        self._borrowed = borrowed  # see memory.py
        self._finite = False  # whether the values are known to be finite, without looking at them
        self._key: Key | None = None  # made when a gradient first needs it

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


def key_of(x: Tensor) -> Key:
    """Return the key that identifies a tensor to transforms, giving the tensor one if need be."""
    if x._key is None:
        x._key = Key()
    return x._key


def with_key(x: Tensor, key: Key | None) -> Tensor:
    """Return a new tensor with the values of `x`, which gradients identify by `key`."""
    y = Tensor(x._data, x.spec)
    y._key = key
    return y


class Cell(Operand):
    """The base of `Variable`: a mutable holder of a tensor, which only contexts read and write."""

    __slots__ = ("__weakref__", "_value", "spec")

    _value: Tensor


@final
class Successor(Tensor):
    """A variable's next value, which a `reassign` op already links to the value before it.

    `reassign(new, old)` has the values of `new`, and sends its gradient to `old`. That is how a
    gradient passes an assignment. When a plain tensor is assigned, a tape or a trace adds the
    `reassign` op itself.
    """

    __slots__ = ()

    def __init__(self, value: Tensor) -> None:
        # This avoids the call of `super`, since a compiled step makes one for each variable.
        self._data = value._data
        self.spec = value.spec
        self._borrowed = self._finite = False
        self._key = value._key


@final
class WeakScalar(Tensor):
    """A Python number that is being traced or differentiated.

    It is weakly typed: like the number, it takes the dtype of a tensor that it is combined with.
    `strong` is the same value as an ordinary tensor.
    """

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
    from_shapes: bool  # whether the values will be known as soon as all shapes are

    @abstractmethod
    def refuse(self, wanted: str) -> NoReturn:
        """Raise the error for code that wants the values. `wanted` names that code."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self.refuse("an op outside its trace")


def format_values(label: str, tensor: Tensor) -> str:
    """Return the repr of a tensor that has values, with `label` as the name of its class."""
    values = np.array2string(np.asarray(tensor._data), separator=", ", prefix=f"{label}(")
    shape = f", shape={tensor.shape}" if "..." in values or not tensor.size else ""
    return f"{label}({values}{shape}, dtype={tensor.dtype})"
