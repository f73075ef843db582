"""`TensorSpec`, which is what is known of a tensor without its values, and operations on shapes.

A shape may be partial: `None` stands for an unknown size, and a shape that is itself `None` has an
unknown rank. A shape with no unknowns is "static".
"""

import math
import operator
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, TypeAlias, final

from unified_api.core import dtypes
from unified_api.core.dtypes import DType
from unified_api.core.types import DTypeLike
from unified_api.errors import ArgumentTypeError, ShapeError

Shape: TypeAlias = tuple[int | None, ...] | None

MAX_RANK = 64  # NumPy's own limit
# From this size on, it costs less to work out whether a copy can be avoided than to make it.
LARGE_BYTES = 1 << 16


class UnknownShapeError(ShapeError):
    """Code needed a size that is known only at the call. `deferrable` functions catch this."""


class Unknown:
    """The base class of what users see for an unknown size. Passed to a spec, it means `None`."""


class TensorSpec:
    """A dtype and a shape, which may have unknown sizes.

    Pass a spec to `function(f).trace` in place of a tensor. Specs are immutable and hashable.

    Args:
        shape: The size of each axis, with `None` for an unknown size. If the whole shape is
            `None`, the number of axes is unknown too.
        dtype: The type of the elements.

    Attributes:
        ndim: The number of axes, or `None` if it is unknown.
        size: The number of elements, or `None` if it is unknown.
        static: Whether every size is known.
        inexact: Whether the dtype is floating or complex, and so can have a gradient.
        large: Whether the elements are known to take at least 64 KiB.

    Raises:
        ArgumentTypeError: If `shape` is not a sequence of integers and `None`.
        ShapeError: If a size is negative, or there are more than 64 axes.
        DTypeError: If the dtype is not supported.

    Example:
        >>> print(ua.TensorSpec((None, 4), ua.float32))
        tensor<?x4xf32>
    """

    # Equal specs are one object, so the hot paths hash and compare them by identity.
    __slots__ = ("__weakref__", "dtype", "inexact", "large", "ndim", "shape", "size", "static")

    shape: Shape
    dtype: DType
    ndim: int | None
    size: int | None
    static: bool
    inexact: bool
    large: bool

    def __new__(cls, shape: Iterable[int | None] | None, dtype: DTypeLike) -> "TensorSpec":
        return make_spec(as_shape(shape), dtypes.as_dtype(dtype))

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape, for code that needs every size. It raises `ShapeError` if any is unknown."""
        if not self.static:
            raise UnknownShapeError(f"every size of {self} is needed; fix them with ensure_shape")
        return self.shape  # type: ignore[return-value]

    @property
    def rank(self) -> int:
        """The number of axes, for code that needs it. It raises `ShapeError` if that is unknown."""
        if self.ndim is None:
            raise UnknownShapeError(f"the rank of {self} is needed; fix it with ensure_shape")
        return self.ndim

    def with_shape(self, shape: Iterable[int | None] | None) -> "TensorSpec":
        """Return a spec with this dtype and another shape.

        Args:
            shape: The new shape, which may be partial.
        """
        return make_spec(as_shape(shape), self.dtype)

    def with_dtype(self, dtype: DTypeLike) -> "TensorSpec":
        """Return a spec with this shape and another dtype.

        Args:
            dtype: The new dtype.
        """
        return make_spec(self.shape, dtypes.as_dtype(dtype))

    def is_compatible(self, other: "TensorSpec") -> bool:
        """Return whether some tensor could fit both specs.

        Args:
            other: The spec to compare with. An unknown size in either spec matches any size.
        """
        return self.dtype is other.dtype and shapes_agree(self.shape, other.shape)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a TensorSpec is immutable; use with_shape or with_dtype")

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorSpec, (self.shape, self.dtype)

    def __str__(self) -> str:
        sizes = ["*"]
        if self.shape is not None:
            sizes = ["?" if n is None else str(n) for n in self.shape]
        return f"tensor<{'x'.join([*sizes, dtypes.SHORT_NAMES[self.dtype]])}>"

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {self.dtype})"


@final
class PartialSpec(TensorSpec):
    """A spec with an unknown size or rank.

    It has a class of its own so that `ops/partial/unknown_sizes.py` can intercept reads of its
    sizes without slowing those of a static spec.
    """

    __slots__ = ()


# The one spec for each shape and dtype that is in use.
_interned: weakref.WeakValueDictionary[tuple[Shape, DType], TensorSpec]
_interned = weakref.WeakValueDictionary()
_lock = threading.RLock()


def make_spec(shape: Shape, dtype: DType) -> TensorSpec:
    """Return `TensorSpec(shape, dtype)`, quickly, for a shape that is a tuple of valid sizes."""
    spec = _interned.get((shape, dtype))
    if spec is not None:
        return spec
    if shape is not None and len(shape) > MAX_RANK:
        raise ShapeError(f"rank {len(shape)} is over the limit of {MAX_RANK}")
    dtype = dtypes.as_dtype(dtype)
    size = None if shape is None or None in shape else math.prod(n or 0 for n in shape)
    fields = {
        "shape": shape,
        "dtype": dtype,
        "ndim": None if shape is None else len(shape),
        "size": size,
        "static": size is not None,
        "inexact": dtype in dtypes.INEXACT,
        "large": (size or 0) * dtype.itemsize >= LARGE_BYTES,
    }
    spec = object.__new__(TensorSpec)
    for name, value in fields.items():
        object.__setattr__(spec, name, value)
    if size is None:
        object.__setattr__(spec, "__class__", PartialSpec)
    with _lock:
        return _interned.setdefault((shape, dtype), spec)


def as_shape(shape: Any) -> Shape:
    """Check a shape that a user wrote, and return it as a tuple or `None`."""
    if isinstance(shape, Unknown | None):
        return None
    try:
        sizes = tuple([None if isinstance(n, Unknown | None) else operator.index(n) for n in shape])
    except TypeError:
        raise ArgumentTypeError(
            f"a shape is a sequence of integers or None, such as (None, 4); got {shape!r}"
        ) from None
    if any(n is not None and n < 0 for n in sizes):
        raise ShapeError(f"sizes cannot be negative, got {sizes}; write None for an unknown size")
    return sizes


def shapes_agree(a: Shape, b: Shape) -> bool:
    """Return whether two partial shapes could be the same shape."""
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(m is None or n is None or m == n for m, n in zip(a, b))


def equal_shape(*shapes: Shape) -> Shape:
    """Merge partial shapes that must be equal, keeping every size that any of them knows."""
    known = list(dict.fromkeys(shape for shape in shapes if shape is not None))
    if not known:
        return None
    sizes_by_axis = [set(sizes) - {None} for sizes in zip(*known)]
    ranks = set(map(len, known))
    if len(ranks) > 1 or any(len(sizes) > 1 for sizes in sizes_by_axis):
        raise ShapeError(f"all shapes must be equal, got {known}")
    return tuple([sizes.pop() if sizes else None for sizes in sizes_by_axis])


def refines(spec: TensorSpec, vaguer: TensorSpec) -> bool:
    """Return whether every tensor that fits `spec` also fits `vaguer`."""
    return spec.dtype is vaguer.dtype and common_shape([spec.shape, vaguer.shape]) == vaguer.shape


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """Return the most exact partial shape that all the shapes fit."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) > 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*known))


def broadcast_shape(*shapes: Shape) -> Shape:
    """Return the partial shape that the shapes broadcast to, or raise if they cannot."""
    if len(set(shapes)) == 1:
        return shapes[0]
    known = [shape for shape in shapes if shape is not None]
    result: list[int | None] = []
    for axis in range(-max(map(len, known), default=0), 0):
        sizes = {shape[axis] for shape in known if len(shape) >= -axis} - {1}
        fixed = sizes - {None}
        if len(fixed) > 1:
            listed = " and ".join(map(str, shapes))
            raise ShapeError(
                f"shapes {listed} do not broadcast: sizes on axis {axis} must be equal or 1"
            )
        if fixed:
            result.append(fixed.pop())
        else:
            result.append(None if sizes else 1)
    return tuple(result) if len(known) == len(shapes) else None


def broadcasts_to(shape: Sequence[int | None], target: Sequence[int | None]) -> bool:
    """Return whether `shape` may broadcast to `target` without changing `target`."""
    sizes = zip(shape[::-1], target[::-1])
    return len(shape) <= len(target) and all(m in (1, n, None) for m, n in sizes)


def broadcast_together(a: Sequence[int], b: Sequence[int]) -> bool:
    """Return whether two static shapes broadcast against each other."""
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1]))
