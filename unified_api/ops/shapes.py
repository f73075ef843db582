"""Shapes as run-time values, and the shapes and axes that users write."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from unified_api.core import (
    Data,
    Op,
    Operand,
    Tensor,
    TensorSpec,
    current,
    dtypes,
    make_spec,
    with_own_memory,
)
from unified_api.core.spec import Shape, as_shape, equal_shape, shapes_agree
from unified_api.core.tensor import Placeholder
from unified_api.errors import ArgumentTypeError, Error, ShapeError
from unified_api.ops.tensor.conversion import to_tensor
from unified_api.ops.tensor.extraction import to_size

_INT = frozenset({int})


def shape(x: Data, /) -> Tensor:
    """The sizes of `x` as an int64 vector, which is right at run time under a partial trace too.

    It and its elements can be used wherever an op takes sizes.
    """
    x = to_tensor(x)
    return current().constant(np.array(x.shape, np.int64)) if x.spec.static else shape_op(x)


def partial_sizes(x: Tensor) -> list[Any]:
    """Its sizes, with a tensor for any that a trace does not know."""
    return [shape(x)[axis] if n is None else n for axis, n in enumerate(x.shape)]


def ensure_shape(x: Data, shape: Iterable[int | None] | None, /) -> Tensor:
    """`x`, known to have this partial shape. What the trace cannot check, the call does."""
    tensor, wanted = to_tensor(x), as_shape(shape)
    if not tensor.spec.static:
        return ensure_shape_op(tensor, shape=wanted)
    ensure_shape_op.output_specs([tensor.spec], {"shape": wanted})
    return with_own_memory(tensor)


def _merge(x: TensorSpec, shape: Shape) -> TensorSpec:
    if not shapes_agree(x.shape, shape):
        raise ShapeError(f"expected shape {shape}, got {x.shape}")
    return x.with_shape(equal_shape(x.shape, shape))


def _ensure_again(x: Tensor, shape: Shape) -> list[Tensor]:
    return [ensure_shape(x, shape)]


shape_op = Op("shape", lambda x: make_spec((x.ndim,), dtypes.int64), rebuild=lambda x: [shape(x)])
ensure_shape_op = Op("ensure_shape", _merge, attrs={"shape": Shape}, rebuild=_ensure_again)


def as_int(name: str, what: str, value: Any) -> int:
    """An integer argument."""
    try:
        return to_size(value) if isinstance(value, Operand) else operator.index(value)
    except Error:
        raise
    except TypeError:
        raise ArgumentTypeError(f"{name}: {what} must be an integer, got {value!r}") from None


def as_sizes(name: str, sizes: Any) -> tuple[int, ...]:
    """A shape argument: an integer, a sequence of them, or a tensor from `shape`."""
    if type(sizes) in (tuple, list) and _INT.issuperset(map(type, sizes)):
        return tuple(sizes)
    if isinstance(sizes, Operand) and sizes.spec.rank:
        data = sizes._tensor()._data
        data = data.known if isinstance(data, Placeholder) else data
        vector = data if type(data) is np.ndarray else sizes
        sizes = [vector[i] for i in range(sizes.spec.dims[0])]
    elif not isinstance(sizes, list | tuple | range) and not getattr(sizes, "ndim", 0):
        sizes = [sizes]
    if any(n is None for n in sizes):
        raise ShapeError(f"{name}: {tuple(sizes)} has an unknown size; take it from ua.shape(x)")
    return tuple([n if type(n) is int else as_int(name, "a size", n) for n in sizes])


def as_axis(name: str, axis: Any, rank: int) -> int:
    """An axis counted from the front."""
    index = axis if type(axis) is int else as_int(name, "an axis", axis)
    if not -rank <= index < rank:
        raise AxisError(f"{name}: axis {index} is out of range for a tensor of rank {rank}")
    return index % rank


def as_axes(name: str, axes: Any, rank: int) -> tuple[int, ...]:
    """One axis, several, or `None` for all, each counted from the front, in the order given."""
    if axes is None:
        return tuple(range(rank))
    if not isinstance(axes, (list, tuple, range)):
        return (as_axis(name, axes, rank),)
    found = tuple([as_axis(name, axis, rank) for axis in axes])
    if len(set(found)) < len(found):
        raise ShapeError(f"{name}: an axis is repeated in {tuple(axes)}")
    return found


class AxisError(ShapeError, IndexError):
    """Like NumPy's, both a `ValueError` and an `IndexError`."""
