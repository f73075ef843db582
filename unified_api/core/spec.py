"""What is known of a tensor without its values: a dtype and a possibly partial shape."""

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

MAX_RANK = 64
LARGE_BYTES = 1 << 16


class UnknownShapeError(ShapeError):
    """Code needed a size that is known only at the call. `deferrable` functions catch this."""


class Unknown:
    """What a tensor shows a user in place of its spec's `None`. A spec takes it back as `None`."""


class TensorSpec:
    """A shape and a dtype. `None` stands for an unknown size or, as the shape, an unknown rank.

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
        """The shape, for code that needs every size."""
        if not self.static:
            raise UnknownShapeError(f"every size of {self} is needed; fix them with ensure_shape")
        return self.shape  # type: ignore[return-value]

    @property
    def rank(self) -> int:
        """The number of axes, for code that needs it."""
        if self.ndim is None:
            raise UnknownShapeError(f"the rank of {self} is needed; fix it with ensure_shape")
        return self.ndim

    def with_shape(self, shape: Iterable[int | None] | None) -> "TensorSpec":
        """This dtype with another shape."""
        return make_spec(as_shape(shape), self.dtype)

    def with_dtype(self, dtype: DTypeLike) -> "TensorSpec":
        """This shape with another dtype."""
        return make_spec(self.shape, dtypes.as_dtype(dtype))

    def is_compatible(self, other: "TensorSpec") -> bool:
        """Whether some tensor could fit both specs."""
        return self.dtype is other.dtype and shapes_agree(self.shape, other.shape)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a TensorSpec is immutable; use with_shape or with_dtype")

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorSpec, (self.shape, self.dtype)

    def __str__(self) -> str:
        sizes = ["*"] if self.shape is None else ["?" if n is None else str(n) for n in self.shape]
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


_interned: weakref.WeakValueDictionary[tuple[Shape, DType], TensorSpec]
_interned = weakref.WeakValueDictionary()
_lock = threading.RLock()


def make_spec(shape: Shape, dtype: DType) -> TensorSpec:
    """`TensorSpec` for a shape that is already a tuple of valid sizes."""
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
    """Check a shape that a user wrote."""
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
    """Whether two partial shapes could be the same shape."""
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(m is None or n is None or m == n for m, n in zip(a, b))


def equal_shape(*shapes: Shape) -> Shape:
    """All that is known of one shape, given several partial accounts of it."""
    known = list(dict.fromkeys(shape for shape in shapes if shape is not None))
    columns = [set(sizes) - {None} for sizes in zip(*known)]
    if len(set(map(len, known))) > 1 or any(len(sizes) > 1 for sizes in columns):
        raise ShapeError(f"all shapes must be equal, got {known}")
    return tuple([sizes.pop() if sizes else None for sizes in columns]) if known else None


def refines(spec: TensorSpec, vaguer: TensorSpec) -> bool:
    """Whether every tensor that fits the first spec fits the second."""
    return spec.dtype is vaguer.dtype and common_shape([spec.shape, vaguer.shape]) == vaguer.shape


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """What is true of every one of the shapes."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) > 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*known))


def broadcast_shape(*shapes: Shape) -> Shape:
    """The shape that all of these broadcast to."""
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
        result.append(fixed.pop() if fixed else None if sizes else 1)
    return tuple(result) if len(known) == len(shapes) else None


def broadcasts_to(shape: Sequence[int | None], target: Sequence[int | None]) -> bool:
    """Whether the first shape may be broadcast to the second, which stays as it is."""
    sizes = zip(shape[::-1], target[::-1])
    return len(shape) <= len(target) and all(m in (1, n, None) for m, n in sizes)


def broadcast_together(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether the two shapes broadcast against each other."""
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1]))
