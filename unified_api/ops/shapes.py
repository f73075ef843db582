"""Shapes as tensors, and reading the integers, sizes and axes that users pass.

A trace may know only a partial shape, in which `None` stands for an unknown size. `shape` and
`ensure_shape` let a function work with such sizes. The `as_*` functions check an argument and
return it in the form that ops take. Their parameter `name` is the public function, for errors.
"""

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

_ONLY_INT = frozenset({int})


class AxisError(ShapeError, IndexError):
    """An axis is out of range. Like NumPy's error, this is a `ValueError` and an `IndexError`."""


def shape(x: Data, /) -> Tensor:
    """Return the sizes of `x` as a tensor, which is right even if a trace does not know them.

    The result and its elements can be passed wherever a function takes sizes, as in `reshape`.
    Where every size is known, `x.shape` is simpler.

    Args:
        x: The tensor to measure.

    Returns:
        An int64 vector with one element for each axis.

    Example:
        >>> flatten = lambda x: ua.reshape(x, (ua.shape(x)[0], 6))
        >>> graph = ua.function(flatten).trace(ua.TensorSpec((None, 2, 3), ua.float64))
        >>> graph(np.zeros((5, 2, 3))).shape
        (5, 6)
    """
    x = to_tensor(x)
    if x.spec.static:
        return current().constant(np.array(x.shape, np.int64))
    return shape_op(x)


def partial_sizes(x: Tensor) -> list[Any]:
    """Return the sizes of `x`: an `int` for each that is known, and otherwise a 0-d tensor."""
    return [shape(x)[axis] if n is None else n for axis, n in enumerate(x.shape)]


def ensure_shape(x: Data, shape: Iterable[int | None] | None, /) -> Tensor:
    """Check that `x` has a shape, and let a trace rely on that shape from here on.

    A size that the trace does not know is checked when the graph is called.

    Args:
        x: The tensor to check.
        shape: The expected sizes, with `None` for any size. `None` alone allows any rank.

    Returns:
        The values of `x`, with every size known that either `x` or `shape` gives.

    Raises:
        ShapeError: If the rank or a size differs.
    """
    tensor = to_tensor(x)
    wanted = as_shape(shape)
    if not tensor.spec.static:
        return ensure_shape_op(tensor, shape=wanted)
    ensure_shape_op.output_specs([tensor.spec], {"shape": wanted})  # raises at a mismatch
    return with_own_memory(tensor)


def _infer_ensure_shape(x: TensorSpec, shape: Shape) -> TensorSpec:
    if not shapes_agree(x.shape, shape):
        raise ShapeError(f"expected shape {shape}, got {x.shape}")
    return x.with_shape(equal_shape(x.shape, shape))


def _rebuild_ensure_shape(x: Tensor, shape: Shape) -> list[Tensor]:
    return [ensure_shape(x, shape)]


# When a graph is specialized to known sizes, `rebuild` removes both ops. `shape_op` becomes a
# constant, and `ensure_shape_op` makes its check at that moment.
shape_op = Op("shape", lambda x: make_spec((x.ndim,), dtypes.int64), rebuild=lambda x: [shape(x)])
ensure_shape_op = Op(
    "ensure_shape", _infer_ensure_shape, attrs={"shape": Shape}, rebuild=_rebuild_ensure_shape
)


def as_int(name: str, what: str, value: Any) -> int:
    """Return an integer argument as an `int`. `what` names the argument, for the error."""
    try:
        return to_size(value) if isinstance(value, Operand) else operator.index(value)
    except Error:  # some of our errors are `TypeError`s too, and already say what is wrong
        raise
    except TypeError:
        raise ArgumentTypeError(f"{name}: {what} must be an integer, got {value!r}") from None


def as_sizes(name: str, sizes: Any) -> tuple[int, ...]:
    """Return a shape argument as a tuple of `int`s, which may be negative.

    `sizes` is an integer, a sequence of integers, or a vector such as the result of `shape`.
    """
    if type(sizes) in (tuple, list) and _ONLY_INT.issuperset(map(type, sizes)):
        return tuple(sizes)
    if isinstance(sizes, Operand) and sizes.spec.rank:
        data = sizes._tensor()._data
        if isinstance(data, Placeholder):
            data = data.known
        # Values that are on the host already are read without running an op for each.
        vector = data if type(data) is np.ndarray else sizes
        sizes = [vector[i] for i in range(sizes.spec.dims[0])]
    elif not isinstance(sizes, list | tuple | range) and not getattr(sizes, "ndim", 0):
        sizes = [sizes]  # a single size
    if any(n is None for n in sizes):
        raise ShapeError(f"{name}: {tuple(sizes)} has an unknown size; take it from ua.shape(x)")
    return tuple([n if type(n) is int else as_int(name, "a size", n) for n in sizes])


def as_axis(name: str, axis: Any, rank: int) -> int:
    """Check that `axis` is in range for this rank, and return it counted from 0."""
    index = axis if type(axis) is int else as_int(name, "an axis", axis)
    if not -rank <= index < rank:
        raise AxisError(f"{name}: axis {index} is out of range for a tensor of rank {rank}")
    return index % rank


def as_axes(name: str, axes: Any, rank: int) -> tuple[int, ...]:
    """Return distinct axes counted from 0, in the order given. `None` stands for all axes."""
    if axes is None:
        return tuple(range(rank))
    if not isinstance(axes, (list, tuple, range)):
        return (as_axis(name, axes, rank),)
    found = tuple([as_axis(name, axis, rank) for axis in axes])
    if len(set(found)) < len(found):
        raise ShapeError(f"{name}: an axis is repeated in {tuple(axes)}")
    return found
