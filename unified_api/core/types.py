"""The types of the arguments that users pass."""

from collections.abc import Hashable, Sequence
from types import EllipsisType
from typing import Any, ParamSpec, Protocol, SupportsIndex, TypeAlias, TypeVar

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")


class ArrayLike(Protocol):  # a tensor, a variable, or an array or scalar of any library
    def __array__(self) -> np.ndarray: ...


class Nested(Protocol):  # `Sequence` would let a string through, which `__contains__` does not
    def __getitem__(self, index: int, /) -> "Data": ...
    def __contains__(self, item: object, /) -> bool: ...


Data: TypeAlias = ArrayLike | Nested | complex | float | int  # whatever an op takes as a tensor
DTypeLike: TypeAlias = np.dtype[Any] | type | str | None  # a dtype, or what NumPy makes one of
Size: TypeAlias = SupportsIndex  # an integer, which may be a tensor
Sizes: TypeAlias = Size | Sequence[Size | None] | ArrayLike | None  # so that `spec.shape` fits
Axes: TypeAlias = Size | Sequence[Size] | None
Index: TypeAlias = Data | slice | EllipsisType | None
Device: TypeAlias = Hashable  # a name such as "cpu", a backend's own object, or `None`
Tree: TypeAlias = object  # whatever is no container is a leaf
