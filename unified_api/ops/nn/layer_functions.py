"""The stateless parts of common network layers: adding a bias, one-hot encoding and layer norm.

They are written in other ops, and have none of their own.
"""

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
    """Return `x + bias`, after checking that there is one bias for each feature.

    Args:
        x: A tensor of shape `(..., features)`.
        bias: A vector of shape `(features,)`. Unlike `+`, this function stretches no size of 1.

    Raises:
        ShapeError: `bias` is not a vector as long as the last axis of `x`.
    """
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
    """Encode each index as a vector that is 1 at that index and 0 elsewhere.

    Args:
        indices: Integers from 0 to `num_classes - 1`, in any shape.
        num_classes: The length of each vector. Unlike PyTorch's, it is never inferred.
        dtype: The dtype of the result. The default is float64, whereas PyTorch gives int64.
        axis: Where in the result the new axis of classes goes.

    Returns:
        A tensor with the shape of `indices`, and a new axis of size `num_classes`.

    Raises:
        IndexingError: The indices are not integers, or an index is negative or too large, for
            which JAX would give zeros. A graph checks the range when it runs.
        ArgumentError: `num_classes` is negative.
        ShapeError: `axis` is out of range.

    Example:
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
    is_hot = equal(expand_dims(index, axis), classes)
    return cast(is_hot, dtypes.float64 if dtype is None else dtypes.as_dtype(dtype))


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
    """Return `(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics over `axis`.

    The variance divides by the number of elements, with no correction. Half precision is normalized
    in float32. PyTorch's `layer_norm(x, (m, n), weight, bias, eps)` is written
    `layer_norm(x, weight, bias, axis=(-2, -1), epsilon=eps)` here.

    Args:
        x: The real tensor to normalize.
        scale: Factors that broadcast to the shape of `x`, or `None` for no scaling.
        bias: Offsets that broadcast to the shape of `x`, or `None` for no offset.
        axis: The axis or axes over which the mean and the variance are taken, or `None` for all.
        epsilon: The number added to the variance, so that constant input does not divide by 0.

    Returns:
        A tensor with the shape of `x`, in the common floating dtype of `x`, `scale` and `bias`.

    Raises:
        ShapeError: `scale` or `bias` does not broadcast to `x`, or an axis is out of range.
        ArgumentError: `scale` is a list or tuple of integers that equals the last sizes of `x`, and
            so looks like PyTorch's `normalized_shape`.
        DTypeError: An operand is complex.

    Example:
        >>> ua.nn.layer_norm(np.array([1.0, 5.0]), epsilon=0.0)
        Tensor([-1.,  1.], dtype=float64)
    """
    _check_scale_is_not_a_shape(x, scale)
    parameters = [parameter for parameter in (scale, bias) if parameter is not None]
    tensor, *_ = real_floats("layer_norm", x, *parameters)
    axes = as_axes("layer_norm", axis, tensor.spec.rank)
    for argument, parameter in (("scale", scale), ("bias", bias)):
        if parameter is not None:
            check_broadcasts("layer_norm", argument, to_tensor(parameter), tensor.spec.dims)
    # `shifted` is `x` less an estimate of its mean, and `offset` is the error of that estimate.
    _, shifted, offset, variance = moments(widened(tensor), axes)
    variance = variance + epsilon
    # A product has a cheaper gradient than a quotient, and the factor has few elements. If the
    # variance overflows, this factor is NaN, whereas `1 / sqrt(variance)` would silently give 0.
    y = (shifted - offset) * (sqrt(variance) / variance)
    if scale is not None:
        y = y * scale
    if bias is not None:
        y = y + bias
    return cast(y, tensor.dtype)


def _check_scale_is_not_a_shape(x: Data, scale: object) -> None:
    """Refuse PyTorch's second argument, the normalized shape, which would multiply the result."""
    if not isinstance(scale, tuple | list) or not all(isinstance(n, int) for n in scale):
        return
    if scale and tuple(scale) == to_tensor(x).spec.dims[-len(scale) :]:
        raise ArgumentError(
            f"layer_norm: its second argument is the scale, but {scale!r} looks like PyTorch's "
            "normalized_shape; write layer_norm(x, weight, bias, axis=...), or give a scale as "
            "floats"
        )


def check_broadcasts(name: str, argument: str, x: Tensor, shape: tuple[int, ...]) -> None:
    """Check that `x`, which is an `argument` of the function `name`, broadcasts to `shape`."""
    dims = x.spec.dims
    if not broadcasts_to(dims, shape):
        raise ShapeError(f"{name}: the {argument} must broadcast to shape {shape}, got {dims}")
