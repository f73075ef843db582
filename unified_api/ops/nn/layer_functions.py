"""The stateless parts of common layers, composed of other ops."""

from unified_api.core import Axes, Data, DTypeLike, Size, Tensor, dtypes
from unified_api.core.spec import broadcasts_to
from unified_api.errors import ArgumentError, ShapeError
from unified_api.ops.creation import arange
from unified_api.ops.elementwise import equal, sqrt
from unified_api.ops.indexing.reads import checked_index
from unified_api.ops.manipulation import expand_dims, reshape
from unified_api.ops.nn.activations import real_floats
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_axes, as_axis, as_int
from unified_api.ops.statistics import moments
from unified_api.ops.tensor.conversion import cast, promote, to_tensor


@deferrable
def bias_add(x: Data, bias: Data, /) -> Tensor:
    """`x + bias`, for a vector `bias` as long as the last axis of `x`."""
    x, bias = promote("bias_add", x, bias)
    if bias.spec.rank != 1 or x.spec.dims[-1:] != bias.spec.dims:
        raise ShapeError(
            f"bias_add: the bias must be a vector as long as the last axis of {x.shape}, "
            f"got shape {bias.shape}"
        )
    return x + bias


@deferrable
def one_hot(
    indices: Data, /, num_classes: Size, *, dtype: DTypeLike = None, axis: int = -1
) -> Tensor:
    """A new axis with 1 at each index and 0 elsewhere, float64 by default.

    An index outside `range(num_classes)` raises.

    >>> ua.nn.one_hot(np.array([2, 0]), 3, dtype=ua.int32)
    Tensor([[0, 0, 1],
            [1, 0, 0]], dtype=int32)
    """
    count = as_int("one_hot", "num_classes", num_classes)
    if count < 0:
        raise ArgumentError(f"one_hot: num_classes cannot be negative, got {count}")
    index = checked_index("one_hot", indices, count, negative=False)
    rank = index.spec.rank + 1
    axis = as_axis("one_hot", axis, rank)
    classes = reshape(arange(count), [count if i == axis else 1 for i in range(rank)])
    hot = equal(expand_dims(index, axis), classes)
    return cast(hot, dtypes.float64 if dtype is None else dtypes.as_dtype(dtype))


@deferrable
def layer_norm(
    x: Data,
    /,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    axis: Axes = -1,
    epsilon: Data = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics over the axes.

    `scale` and `bias` broadcast to the shape of `x`. Half precision is normalized in float32.
    """
    _refuse_a_shape_as_scale(x, scale)
    tensor = real_floats("layer_norm", x, *[p for p in (scale, bias) if p is not None])[0]
    axes = as_axes("layer_norm", axis, tensor.spec.rank)
    for what, parameter in (("scale", scale), ("bias", bias)):
        if parameter is not None:
            check_broadcasts("layer_norm", what, to_tensor(parameter), tensor.spec.dims)
    _, shifted, offset, variance = moments(widened(tensor), axes)
    variance = variance + epsilon
    # A product has a cheaper gradient than a quotient, and the factor is small. If the variance
    # overflows it is NaN, where `1 / sqrt(variance)` would pass for a result of 0.
    y = (shifted - offset) * (sqrt(variance) / variance)
    y = y if scale is None else y * scale
    return cast(y if bias is None else y + bias, tensor.dtype)


def _refuse_a_shape_as_scale(x: Data, scale: object) -> None:
    """PyTorch's second argument is the normalized shape, which here would multiply the result."""
    if not (isinstance(scale, tuple | list) and all(isinstance(n, int) for n in scale)):
        return
    if scale and tuple(scale) == to_tensor(x).spec.dims[-len(scale) :]:
        raise ArgumentError(
            f"layer_norm: its second argument is the scale, but {scale!r} looks like PyTorch's "
            "normalized_shape; write layer_norm(x, weight, bias, axis=...), or give a scale as "
            "floats"
        )


def check_broadcasts(name: str, what: str, x: Tensor, shape: tuple[int, ...]) -> None:
    dims = x.spec.dims
    if not broadcasts_to(dims, shape):
        raise ShapeError(f"{name}: the {what} must broadcast to shape {shape}, got {dims}")
