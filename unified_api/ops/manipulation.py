"""Ops that rearrange elements without changing them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from unified_api.core import Axes, Data, Ints, Op, Sizes, Tensor, TensorSpec
from unified_api.core.spec import as_shape, broadcast_shape, broadcasts_to, equal_shape
from unified_api.errors import ArgumentError, ArgumentTypeError, ShapeError
from unified_api.ops.inference import demand, typed, with_axes
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.shapes import as_axes, as_axis, as_sizes
from unified_api.ops.tensor.conversion import promote, stack_op, to_tensor


def _infer_reshape(x: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    demand(min(shape, default=0) >= 0, f"sizes cannot be negative, got {shape}")
    fits = x.size in (None, math.prod(shape))
    demand(fits, f"shape {x.shape} has {x.size} elements, which cannot fill {shape}")
    return x.with_shape(shape)


reshape_op = Op("reshape", _infer_reshape, attrs={"shape": Ints}, linear=True)


@deferrable
def reshape(x: Data, /, shape: Sizes, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape. One size may be -1, for whatever is left."""
    tensor, sizes = to_tensor(x), as_sizes("reshape", shape)
    if -1 in sizes:
        size, rest = math.prod(tensor.spec.dims), -math.prod(sizes)
        if sizes.count(-1) > 1 or rest <= 0 or size % rest:
            raise ShapeError(f"reshape: no one size for -1 turns shape {tensor.shape} into {sizes}")
        sizes = tuple([size // rest if n == -1 else n for n in sizes])
    return tensor if sizes == tensor.spec.shape else reshape_op(tensor, shape=sizes)


@deferrable
def expand_dims(x: Data, /, axis: Axes = 0) -> Tensor:
    """`x` with an axis of size 1 at each of the given positions in the result."""
    tensor = to_tensor(x)
    rank = tensor.spec.rank + (len(axis) if isinstance(axis, list | tuple) else 1)
    axes, sizes = as_axes("expand_dims", axis, rank), iter(tensor.spec.dims)
    return reshape(tensor, [1 if i in axes else next(sizes) for i in range(rank)])


@deferrable
def squeeze(x: Data, /, axis: Axes = None) -> Tensor:
    """`x` without the given axes of size 1; by default, without any."""
    tensor = to_tensor(x)
    dims = tensor.spec.dims
    axes = as_axes("squeeze", axis, len(dims))
    if axis is not None and any(dims[i] != 1 for i in axes):
        raise ShapeError(f"squeeze: axis {axis} of shape {dims} must have size 1")
    return reshape(tensor, [n for i, n in enumerate(dims) if n != 1 or i not in axes])


def _infer_permute(x: TensorSpec, axes: tuple[int, ...]) -> TensorSpec:
    if x.shape is None or sorted(axes) != list(range(x.rank)):
        raise ShapeError(f"axes {axes} must name each axis of shape {x.shape} once")
    return x.with_shape([x.shape[axis] for axis in axes])


permute_op = Op("permute_dims", _infer_permute, attrs={"axes": Ints}, linear=True)


@deferrable
def permute_dims(x: Data, /, axes: Axes) -> Tensor:
    """`x` with its axes in the given order."""
    tensor = to_tensor(x)
    return permute_op(tensor, axes=as_axes("permute_dims", axes, tensor.spec.rank))


@deferrable
def transpose(x: Data, /, axes: Axes = None) -> Tensor:
    """`x` with its axes in the given order; by default, reversed."""
    tensor = to_tensor(x)
    return permute_dims(tensor, range(tensor.spec.rank)[::-1] if axes is None else axes)


@deferrable
def swapaxes(x: Data, axis1: int, axis2: int, /) -> Tensor:
    """`x` with two axes exchanged."""
    tensor = to_tensor(x)
    axes = list(range(tensor.spec.rank))
    i, j = as_axis("swapaxes", axis1, len(axes)), as_axis("swapaxes", axis2, len(axes))
    axes[i], axes[j] = j, i
    return permute_op(tensor, axes=tuple(axes))


@deferrable
def moveaxis(x: Data, source: Axes, destination: Axes, /) -> Tensor:
    """`x` with the `source` axes at the `destination` positions, and the rest in order."""
    tensor = to_tensor(x)
    rank = tensor.spec.rank
    moved, places = as_axes("moveaxis", source, rank), as_axes("moveaxis", destination, rank)
    if moved == places:
        return tensor
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis: {source} and {destination} must name equally many axes")
    rest = (axis for axis in range(rank) if axis not in moved)
    axes = tuple(moved[places.index(i)] if i in places else next(rest) for i in range(rank))
    return tensor if axes == tuple(range(rank)) else permute_op(tensor, axes=axes)


def _infer_broadcast(x: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    demand(min(shape, default=0) >= 0, f"sizes cannot be negative, got {shape}")
    demand(broadcasts_to(x.shape or (), shape), f"shape {x.shape} does not broadcast to {shape}")
    return x.with_shape(shape)


broadcast_op = Op("broadcast_to", _infer_broadcast, attrs={"shape": Ints}, linear=True)


@deferrable
def broadcast_to(x: Data, /, shape: Sizes) -> Tensor:
    """`x` repeated along new or size-1 axes to fill the shape."""
    tensor, sizes = to_tensor(x), as_sizes("broadcast_to", shape)
    return tensor if sizes == tensor.spec.shape else broadcast_op(tensor, shape=sizes)


def broadcast_shapes(*shapes: Sizes) -> tuple[int | None, ...]:
    """The shape that all of these broadcast to. `None` stands for an unknown size."""
    shape = broadcast_shape(*[as_shape((n,) if type(n) is int else n) for n in shapes])
    if shape is None:
        raise ShapeError(f"broadcast_shapes: every rank must be known, got {shapes}")
    return shape


@deferrable
def broadcast_arrays(*arrays: Data) -> tuple[Tensor, ...]:
    """The tensors, each broadcast to the shape that they have together."""
    tensors = [to_tensor(x) for x in arrays]
    shape = broadcast_shapes(*[x.spec.dims for x in tensors])
    return tuple([broadcast_to(x, shape) for x in tensors])


def _infer_concat(*specs: TensorSpec, axis: int) -> TensorSpec:
    ranked = [x.shape for x in specs if x.shape is not None]
    demand(all(0 <= axis < len(shape) for shape in ranked), f"{ranked} must all have axis {axis}")
    try:
        others = equal_shape(*[(*shape[:axis], None, *shape[axis + 1 :]) for shape in ranked])
    except ShapeError:
        shapes = list(dict.fromkeys(ranked))
        raise ShapeError(f"shapes {shapes} must be equal except on axis {axis}") from None
    sizes: list[Any] = [x.shape and x.shape[axis] for x in specs]
    total = None if None in sizes else sum(sizes)
    return typed(*specs).with_shape(others and (*others[:axis], total, *others[axis + 1 :]))


concat_op = Op("concat", _infer_concat, attrs={"axis": int}, linear=True)


@deferrable
def concat(arrays: Sequence[Data], /, axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis that they have. With `axis=None` they are flattened."""
    tensors = _promote_all("concat", arrays)
    if axis is None:
        tensors, axis = tuple(reshape(x, -1) for x in tensors), 0
    ranked = next((x for x in tensors if x.spec.shape is not None), tensors[0])
    return concat_op(*tensors, axis=as_axis("concat", axis, ranked.spec.rank))


concatenate = concat


@deferrable
def stack(arrays: Sequence[Data], /, axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    stacked = stack_op(*_promote_all("stack", arrays))
    return moveaxis(stacked, 0, as_axis("stack", axis, stacked.spec.rank))


def _infer_unstack(x: TensorSpec) -> list[TensorSpec]:
    return [x.with_shape(x.dims[1:])] * with_axes(x, (0,)).dims[0]


unstack_op = Op("unstack", _infer_unstack, multiple=True, linear=True)


@deferrable
def unstack(x: Data, /, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis."""
    tensor = to_tensor(x)
    return unstack_op.apply(moveaxis(tensor, as_axis("unstack", axis, tensor.spec.rank), 0))


def _promote_all(name: str, arrays: Sequence[Any]) -> tuple[Tensor, ...]:
    if not isinstance(arrays, Iterable):
        raise ArgumentTypeError(f"{name}: a sequence of tensors is needed, got {arrays!r}")
    tensors = list(arrays)
    if not tensors:
        raise ArgumentError(f"{name}: at least one tensor is needed")
    return promote(name, *tensors)
