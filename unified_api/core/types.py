"""Type annotations for the arguments that users pass."""

from collections.abc import Hashable, Sequence
from types import EllipsisType
from typing import Any, ParamSpec, Protocol, SupportsIndex, TypeAlias, TypeVar

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")


class ArrayLike(Protocol):
    """A tensor, a variable, or an array or a scalar of any library."""

    def __array__(self) -> np.ndarray: ...


class Nested(Protocol):
    """Nested lists or tuples. A string does not fit, since its `__contains__` takes only `str`."""

    def __getitem__(self, index: int, /) -> "Data": ...
    def __contains__(self, item: object, /) -> bool: ...


Data: TypeAlias = ArrayLike | Nested | complex | float | int  # what an op accepts as a tensor
DTypeLike: TypeAlias = np.dtype[Any] | type | str | None  # what `np.dtype` accepts
Size: TypeAlias = SupportsIndex  # an integer, which may be a tensor
# A shape. `None` is allowed so that type checkers accept `spec.shape`, which may be partial.
Sizes: TypeAlias = Size | Sequence[Size | None] | ArrayLike | None
Axes: TypeAlias = Size | Sequence[Size] | None
Index: TypeAlias = Data | slice | EllipsisType | None
Device: TypeAlias = Hashable  # a name such as "cpu", a backend's own object, or `None`
Tree: TypeAlias = object  # any value is a tree, since a value that is no container is a leaf
