"""Reshaping, transposing, broadcasting and joining: ops that move elements without changing them.

`expand_dims` and `squeeze` are reshapes, and every reordering of axes is one `permute_op`. Several
functions return their input when there is nothing to do, which is safe since tensors are immutable.
"""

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
    """Return the same elements, in row-major order, in another shape.

    Args:
        x: The tensor to reshape.
        shape: The new sizes. One may be -1, which stands for whatever size makes the elements fit.
        copy: Has no effect. Tensors are immutable, so a copy and a view behave alike.

    Raises:
        ShapeError: If the new shape has another number of elements, or no one size fits the -1.

    Example:
        >>> ua.reshape(ua.arange(6), (2, -1))
        Tensor([[0, 1, 2],
                [3, 4, 5]], dtype=int64)
    """
    tensor = to_tensor(x)
    sizes = as_sizes("reshape", shape)
    if -1 in sizes:
        total = math.prod(tensor.spec.dims)
        others = -math.prod(sizes)  # the product of the sizes other than the -1
        if sizes.count(-1) > 1 or others <= 0 or total % others != 0:
            raise ShapeError(
                f"reshape: no single size in place of -1 turns shape {tensor.shape} into {sizes}"
            )
        sizes = tuple([total // others if n == -1 else n for n in sizes])
    return tensor if sizes == tensor.spec.shape else reshape_op(tensor, shape=sizes)


@deferrable
def expand_dims(x: Data, /, axis: Axes = 0) -> Tensor:
    """Return `x` with new axes of size 1, like PyTorch's `unsqueeze`.

    Args:
        x: The tensor to add axes to.
        axis: The position of the new axis in the result, or a tuple of positions for several.

    Raises:
        ShapeError: If a position is out of range for the result, or is repeated.

    Example:
        >>> ua.expand_dims(ua.zeros(3), (0, -1)).shape
        (1, 3, 1)
    """
    tensor = to_tensor(x)
    added = len(axis) if isinstance(axis, list | tuple) else 1
    rank = tensor.spec.rank + added
    new_axes = as_axes("expand_dims", axis, rank)
    old_sizes = iter(tensor.spec.dims)
    return reshape(tensor, [1 if i in new_axes else next(old_sizes) for i in range(rank)])


@deferrable
def squeeze(x: Data, /, axis: Axes = None) -> Tensor:
    """Return `x` without some axes of size 1.

    Args:
        x: The tensor to remove axes from.
        axis: The axis or axes to remove. By default, every axis of size 1.

    Raises:
        ShapeError: If a given axis is out of range or repeated, or its size is not 1.
    """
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
    """Return `x` with its axes in another order.

    Args:
        x: The tensor to reorder.
        axes: Every axis of `x`, once. Axis `i` of the result is axis `axes[i]` of `x`.

    Raises:
        ShapeError: If `axes` does not name each axis once.

    Example:
        >>> ua.permute_dims(ua.zeros((2, 3, 4)), (2, 0, 1)).shape
        (4, 2, 3)
    """
    tensor = to_tensor(x)
    return permute_op(tensor, axes=as_axes("permute_dims", axes, tensor.spec.rank))


@deferrable
def transpose(x: Data, /, axes: Axes = None) -> Tensor:
    """Return `x` with its axes reversed, or in a given order, as in NumPy.

    For PyTorch's `transpose`, which exchanges two axes, use `swapaxes`. For each matrix of a stack,
    use `matrix_transpose`.

    Args:
        x: The tensor to reorder.
        axes: Every axis of `x` in its new order, as in `permute_dims`. By default, the reverse.

    Raises:
        ShapeError: If `axes` does not name each axis once.
    """
    tensor = to_tensor(x)
    if axes is None:
        axes = range(tensor.spec.rank)[::-1]
    return permute_dims(tensor, axes)


@deferrable
def swapaxes(x: Data, axis1: int, axis2: int, /) -> Tensor:
    """Return `x` with two axes exchanged.

    Args:
        x: The tensor to reorder.
        axis1: One of the axes.
        axis2: The other axis.

    Raises:
        ShapeError: If an axis is out of range.
    """
    tensor = to_tensor(x)
    axes = list(range(tensor.spec.rank))
    i = as_axis("swapaxes", axis1, len(axes))
    j = as_axis("swapaxes", axis2, len(axes))
    axes[i], axes[j] = j, i
    return permute_op(tensor, axes=tuple(axes))


@deferrable
def moveaxis(x: Data, source: Axes, destination: Axes, /) -> Tensor:
    """Return `x` with some axes moved to new positions. The other axes keep their order.

    Args:
        x: The tensor to reorder.
        source: The axis or axes to move.
        destination: The position of each of those axes in the result.

    Raises:
        ShapeError: If an axis is out of range or repeated, or the two differ in length.

    Example:
        >>> ua.moveaxis(ua.zeros((2, 3, 4)), 0, -1).shape
        (3, 4, 2)
    """
    tensor = to_tensor(x)
    rank = tensor.spec.rank
    moved = as_axes("moveaxis", source, rank)
    places = as_axes("moveaxis", destination, rank)
    if moved == places:
        return tensor
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis: {source} and {destination} must name equally many axes")
    unmoved = (axis for axis in range(rank) if axis not in moved)
    axes = tuple(moved[places.index(i)] if i in places else next(unmoved) for i in range(rank))
    return tensor if axes == tuple(range(rank)) else permute_op(tensor, axes=axes)


def _infer_broadcast(x: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    demand(min(shape, default=0) >= 0, f"sizes cannot be negative, got {shape}")
    demand(broadcasts_to(x.shape or (), shape), f"shape {x.shape} does not broadcast to {shape}")
    return x.with_shape(shape)


broadcast_op = Op("broadcast_to", _infer_broadcast, attrs={"shape": Ints}, linear=True)


@deferrable
def broadcast_to(x: Data, /, shape: Sizes) -> Tensor:
    """Return `x` repeated along new leading axes, and along its axes of size 1, to fill a shape.

    Args:
        x: The tensor to broadcast.
        shape: The shape of the result. Unlike PyTorch's `expand`, this takes no -1.

    Raises:
        ShapeError: If `x` does not broadcast to the shape.

    Example:
        >>> ua.broadcast_to([1, 2], (2, 2))
        Tensor([[1, 2],
                [1, 2]], dtype=int64)
    """
    tensor = to_tensor(x)
    sizes = as_sizes("broadcast_to", shape)
    return tensor if sizes == tensor.spec.shape else broadcast_op(tensor, shape=sizes)


def broadcast_shapes(*shapes: Sizes) -> tuple[int | None, ...]:
    """Return the shape that tensors of the given shapes would broadcast to.

    Args:
        *shapes: Each is a sequence of sizes, or one size. `None` stands for an unknown size.

    Returns:
        A tuple of sizes, with `None` for each that the known sizes do not determine.

    Raises:
        ShapeError: If the shapes do not broadcast, or a whole shape is `None`.
    """
    sequences: list[Any] = [(each,) if type(each) is int else each for each in shapes]
    shape = broadcast_shape(*map(as_shape, sequences))
    if shape is None:
        raise ShapeError(f"broadcast_shapes: every rank must be known, got {shapes}")
    return shape


@deferrable
def broadcast_arrays(*arrays: Data) -> tuple[Tensor, ...]:
    """Broadcast tensors against each other.

    Args:
        *arrays: The tensors.

    Returns:
        A tuple of tensors that all have one shape. Each keeps its own dtype.

    Raises:
        ShapeError: If the shapes do not broadcast.
    """
    tensors = [to_tensor(x) for x in arrays]
    shape = broadcast_shapes(*[x.spec.dims for x in tensors])
    return tuple([broadcast_to(x, shape) for x in tensors])


def _infer_concat(*specs: TensorSpec, axis: int) -> TensorSpec:
    ranked = [x.shape for x in specs if x.shape is not None]  # the shapes whose rank is known
    demand(all(0 <= axis < len(shape) for shape in ranked), f"{ranked} must all have axis {axis}")
    try:
        common = equal_shape(*[(*shape[:axis], None, *shape[axis + 1 :]) for shape in ranked])
    except ShapeError:
        shapes = list(dict.fromkeys(ranked))
        raise ShapeError(f"shapes {shapes} must be equal except on axis {axis}") from None
    first = typed(*specs)
    if common is None:
        return first.with_shape(None)
    sizes: list[Any] = [None if x.shape is None else x.shape[axis] for x in specs]
    total = None if None in sizes else sum(sizes)
    return first.with_shape((*common[:axis], total, *common[axis + 1 :]))


concat_op = Op("concat", _infer_concat, attrs={"axis": int}, linear=True)


@deferrable
def concat(arrays: Sequence[Data], /, axis: int | None = 0) -> Tensor:
    """Join tensors along an axis that they already have. `concatenate` is another name for this.

    Args:
        arrays: The tensors, whose shapes must be equal on the other axes.
        axis: The axis to join along, or `None` to flatten each tensor first.

    Returns:
        A tensor of their common dtype, whose size on the axis is the sum of theirs.

    Raises:
        ShapeError: If the axis is out of range, or the shapes differ on another axis.
        ArgumentError: If there are no tensors.

    Example:
        >>> ua.concat([ua.arange(2), ua.ones(1)])
        Tensor([0., 1., 1.], dtype=float64)
    """
    tensors = _promote_all("concat", arrays)
    if axis is None:
        tensors = tuple(reshape(x, -1) for x in tensors)
        axis = 0
    # Under a trace some ranks may be unknown, and any known one resolves a negative axis.
    ranked = next((x for x in tensors if x.spec.shape is not None), tensors[0])
    return concat_op(*tensors, axis=as_axis("concat", axis, ranked.spec.rank))


concatenate = concat  # NumPy's older name


@deferrable
def stack(arrays: Sequence[Data], /, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis.

    Args:
        arrays: The tensors.
        axis: The position of the new axis in the result.

    Returns:
        A tensor of their common dtype, whose size on the new axis is `len(arrays)`.

    Raises:
        ShapeError: If the shapes differ, or the axis is out of range for the result.
        ArgumentError: If there are no tensors.

    Example:
        >>> ua.stack([[1, 2], [3, 4]], axis=1)
        Tensor([[1, 3],
                [2, 4]], dtype=int64)
    """
    stacked = stack_op(*_promote_all("stack", arrays))
    return moveaxis(stacked, 0, as_axis("stack", axis, stacked.spec.rank))


def _infer_unstack(x: TensorSpec) -> list[TensorSpec]:
    count, *slice_shape = with_axes(x, (0,)).dims
    return [x.with_shape(slice_shape)] * count


unstack_op = Op("unstack", _infer_unstack, multiple=True, linear=True)


@deferrable
def unstack(x: Data, /, axis: int = 0) -> tuple[Tensor, ...]:
    """Split `x` into its slices along an axis. This is the inverse of `stack`.

    Args:
        x: The tensor to split.
        axis: The axis to split along.

    Returns:
        A tuple with a tensor for each index on the axis. The tensors lack that axis.

    Raises:
        ShapeError: If the axis is out of range, or a trace does not know its size.
    """
    tensor = to_tensor(x)
    axis = as_axis("unstack", axis, tensor.spec.rank)
    return unstack_op.apply(moveaxis(tensor, axis, 0))


def _promote_all(name: str, arrays: Sequence[Any]) -> tuple[Tensor, ...]:
    """Check that `arrays` holds at least one tensor, and return them in their common dtype."""
    if not isinstance(arrays, Iterable):
        raise ArgumentTypeError(f"{name}: a sequence of tensors is needed, got {arrays!r}")
    tensors = list(arrays)
    if not tensors:
        raise ArgumentError(f"{name}: at least one tensor is needed")
    return promote(name, *tensors)
