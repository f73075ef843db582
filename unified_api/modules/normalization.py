"""The normalization layers. Half-precision inputs are normalized in float32."""

import math
from typing import ClassVar

from unified_api.core import Data, DTypeLike, Ints, Sizes, Tensor, dtypes
from unified_api.core.spec import MAX_RANK
from unified_api.errors import ArgumentError, ShapeError
from unified_api.modules import checks, initializers
from unified_api.modules.module import Buffer, Module
from unified_api.ops.elementwise import sqrt, square
from unified_api.ops.markers import require, stop_gradient
from unified_api.ops.nn.activations import real_floats
from unified_api.ops.nn.layer_functions import layer_norm
from unified_api.ops.reductions import mean, widened
from unified_api.ops.shapes import partial_sizes
from unified_api.ops.statistics import moments
from unified_api.ops.tensor.conversion import cast, to_tensor
from unified_api.ops.tensor.dtype_info import finfo


class _Normalization(Module):
    """A layer that may scale its normalized input by a `weight`, and then add a `bias`."""

    def _make_variables(self, shape: Ints, dtype: DTypeLike, *, affine: bool, bias: bool) -> None:
        self.weight = initializers.constant(shape, 1, dtype) if affine else None
        self.bias = initializers.constant(shape, 0, dtype) if affine and bias else None

    def _promoted(self, x: Tensor) -> Tensor:
        """Return the input in the floating dtype that it and the weight promote to."""
        weights = [] if self.weight is None else [self.weight]
        x, *_ = real_floats(type(self).__name__, x, *weights)
        return x


def _inverse_root(variance: Tensor) -> Tensor:
    """Return `1 / sqrt(variance)`, but NaN for a variance that has overflowed.

    The plain formula would give 0 there, which would hide the overflow in a plausible output.
    `layer_norm` gives NaN too.
    """
    return sqrt(variance) / variance


class _LastAxesNorm(_Normalization):
    """A normalization over the input's last axes, which have the shape `normalized_shape`."""

    def _set_shape(self, shape: Sizes) -> None:
        rank = len(shape) if isinstance(shape, list | tuple) else 1
        self.normalized_shape = checks.sizes(self, "normalized_shape", shape, rank)

    def _input_and_axes(self, x: Data) -> tuple[Tensor, Ints]:
        """Return the checked input, and the axes to normalize over."""
        shape = self.normalized_shape
        expected = f"(..., {', '.join(map(str, shape))})"
        ranks = range(len(shape), MAX_RANK)
        axes = tuple(range(-len(shape), 0))
        for axis, size in zip(axes, shape):
            x = checks.input_tensor(self, x, ranks=ranks, axis=axis, size=size, expected=expected)
        return to_tensor(x), axes


class LayerNorm(_LastAxesNorm):
    """Normalizes the last axes to mean 0 and variance 1, and then scales and shifts each element.

    Args:
        normalized_shape: The sizes of the last axes, or one integer for the last axis alone.
        eps: What is added to the variance before its root is taken.
        elementwise_affine: Whether the layer has a `weight` and a `bias`.
        bias: Whether the layer has a `bias`. This matters only with `elementwise_affine`.
        dtype: The dtype of the variables, float32 by default.

    Attributes:
        weight: The scale, a variable of shape `normalized_shape` that starts as ones, or `None`.
        bias: The shift, a variable of shape `normalized_shape` that starts as zeros, or `None`.

    Example:
        >>> ua.nn.LayerNorm(2, eps=0)(np.array([[1.0, 5.0]])).tolist()
        [[-1.0, 1.0]]
    """

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        self._set_shape(normalized_shape)
        self.eps = checks.number(self, "eps", eps)
        self._make_variables(self.normalized_shape, dtype, affine=elementwise_affine, bias=bias)

    def __call__(self, x: Data) -> Tensor:
        """Normalize the input.

        Args:
            x: A tensor of shape `(..., *normalized_shape)`.

        Returns:
            A tensor of the same shape.

        Raises:
            ShapeError: The last axes of `x` have other sizes.
        """
        x, axes = self._input_and_axes(x)
        return layer_norm(x, self.weight, self.bias, axis=axes, epsilon=self.eps)


class RMSNorm(_LastAxesNorm):
    """Computes `x / sqrt(mean(x**2) + eps) * weight`, with the mean taken over the last axes.

    Args:
        normalized_shape: The sizes of the last axes, or one integer for the last axis alone.
        eps: What is added to the mean square. By default it is the machine epsilon of the dtype in
            which the mean is computed.
        elementwise_affine: Whether the layer has a `weight`.
        dtype: The dtype of the weight, float32 by default.

    Attributes:
        weight: The scale, a variable of shape `normalized_shape` that starts as ones, or `None`.
    """

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        self._set_shape(normalized_shape)
        self.eps = None if eps is None else checks.number(self, "eps", eps)
        self._make_variables(self.normalized_shape, dtype, affine=elementwise_affine, bias=False)

    def __call__(self, x: Data) -> Tensor:
        """Divide the input by its root mean square, and scale it.

        Args:
            x: A tensor of shape `(..., *normalized_shape)`.

        Returns:
            A tensor of the same shape.

        Raises:
            ShapeError: The last axes of `x` have other sizes.
        """
        x, axes = self._input_and_axes(x)
        x = self._promoted(x)
        wide = widened(x)
        eps = float(finfo(wide.dtype).eps) if self.eps is None else self.eps
        y = wide * _inverse_root(mean(square(wide), axes, keepdims=True) + eps)
        if self.weight is not None:
            y = y * self.weight
        return cast(y, x.dtype)


class GroupNorm(_Normalization):
    """Normalizes each example's groups of channels, and then scales and shifts each channel.

    Args:
        num_groups: How many groups of consecutive channels get their own mean and variance.
        num_channels: The number of channels, which `num_groups` must divide.
        eps: What is added to the variance before its root is taken.
        affine: Whether the layer has a `weight` and a `bias`.
        dtype: The dtype of the variables, float32 by default.

    Attributes:
        weight: The scale, a variable of shape `(num_channels,)` that starts as ones, or `None`.
        bias: The shift, a variable of shape `(num_channels,)` that starts as zeros, or `None`.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        self.num_groups = checks.size(self, "num_groups", num_groups)
        self.num_channels = checks.size(self, "num_channels", num_channels)
        self.eps = checks.number(self, "eps", eps)
        if num_channels % num_groups:
            raise ArgumentError(
                f"GroupNorm: {num_channels} channels do not divide evenly into {num_groups} groups"
            )
        self._make_variables((num_channels,), dtype, affine=affine, bias=True)

    def __call__(self, x: Data) -> Tensor:
        """Normalize the input.

        Args:
            x: A tensor of shape `(batch, num_channels, ...)`.

        Returns:
            A tensor of the same shape.

        Raises:
            ShapeError: `x` has no axis 1 of `num_channels` entries.
        """
        channels = self.num_channels
        expected = f"(batch, {channels}, ...)"
        x = checks.input_tensor(
            self, x, ranks=range(2, MAX_RANK), axis=1, size=channels, expected=expected
        )
        batch, _, *spatial = partial_sizes(x)
        # With the channel axis split in two, this is a layer norm over all axes after the groups.
        grouped = (self.num_groups, channels // self.num_groups)
        per_channel = (*grouped, *[1] * len(spatial))
        weight = None if self.weight is None else self.weight.reshape(per_channel)
        bias = None if self.bias is None else self.bias.reshape(per_channel)
        axes = tuple(range(2, x.ndim + 1))
        x = x.reshape(batch, *grouped, *spatial)
        y = layer_norm(x, weight, bias, axis=axes, epsilon=self.eps)
        return y.reshape(batch, channels, *spatial)


class _BatchNorm(_Normalization):
    """Batch normalization. Its subclasses differ only in the ranks that they accept."""

    _ranks: ClassVar[Ints]
    _spatial_names: ClassVar[str]  # the axes after the channels, as an error message shows them

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1,
        affine: bool = True, track_running_stats: bool = True, *, dtype: DTypeLike = None,
    ) -> None:  # fmt: skip
        self.num_features = checks.size(self, "num_features", num_features)
        self.eps = checks.number(self, "eps", eps)
        self.momentum = None if momentum is None else checks.number(self, "momentum", momentum)
        self.track_running_stats = bool(track_running_stats)
        self._make_variables((num_features,), dtype, affine=affine, bias=True)
        if track_running_stats:
            self.running_mean = Buffer(initializers.constant((num_features,), 0, dtype))
            self.running_var = Buffer(initializers.constant((num_features,), 1, dtype))
            self.num_batches_tracked = Buffer(0, dtypes.int64)

    def __call__(self, x: Data) -> Tensor:
        """Normalize each channel and, while training, update the running statistics.

        Args:
            x: A tensor of shape `(batch, num_features)` or `(batch, num_features, length)` for
                `BatchNorm1d`, or `(batch, num_features, height, width)` for `BatchNorm2d`.

        Returns:
            A tensor of the same shape.

        Raises:
            ShapeError: `x` has another shape, or the batch's statistics are needed and a channel
                has fewer than two values.
            TraceError: The running statistics would be updated from an input that `vmap` maps.
        """
        channels = self.num_features
        expected = f"(batch, {channels}{self._spatial_names})"
        x = checks.input_tensor(
            self, x, ranks=self._ranks, axis=1, size=channels, expected=expected
        )
        x = self._promoted(x)
        wide = widened(x)
        axes = (0, *range(2, x.ndim))
        per_channel = (channels, *[1] * (x.ndim - 2))
        # As in PyTorch, turning `track_running_stats` off later only stops the updates.
        if self.training or getattr(self, "running_mean", None) is None:
            count = self._values_per_channel(x, axes)
            # The mean is `pivot + offset`, and `shifted` is `wide - pivot`. Subtracting the mean in
            # those two parts loses no digits.
            pivot, shifted, offset, variance = moments(wide, axes)
            centered = shifted - offset
            variance = variance.reshape(channels)
            if self.training and self.track_running_stats:
                batch_mean = (pivot + offset).reshape(channels)
                unbiased_variance = variance * (count / (count - 1))
                self._update_running_stats(batch_mean, unbiased_variance)
        else:
            centered = wide - self.running_mean.reshape(per_channel)
            variance = cast(self.running_var, wide.dtype)
        scale = _inverse_root(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        y = centered * scale.reshape(per_channel)
        if self.bias is not None:
            y = y + self.bias.reshape(per_channel)
        return cast(y, x.dtype)

    def _values_per_channel(self, x: Tensor, axes: Ints) -> int | Tensor:
        """Return how many values each channel has, and check that a variance can be taken."""
        count: int | Tensor = math.prod([partial_sizes(x)[axis] for axis in axes])
        message = (
            f"{type(self).__name__}: a batch of shape {x.shape} has no variance; "
            "use a larger one, or call eval()"
        )
        if isinstance(count, Tensor):  # the trace does not know the sizes
            require(count >= 2, ShapeError, message)
        elif count < 2:
            raise ShapeError(message)
        return count

    def _update_running_stats(self, batch_mean: Tensor, batch_variance: Tensor) -> None:
        self.num_batches_tracked.assign_add(1)
        rate = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        for buffer, new in ((self.running_mean, batch_mean), (self.running_var, batch_variance)):
            average = (1 - rate) * widened(buffer.value) + rate * new
            buffer.assign(stop_gradient(cast(average, buffer.dtype)))


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel of vectors or signals over the batch, and then scales and shifts it.

    In training mode it uses the batch's mean and variance, and in evaluation mode their running
    averages.

    Args:
        num_features: The number of channels.
        eps: What is added to the variance before its root is taken.
        momentum: The weight of a new batch in the running averages, or `None` for all batches to
            have the same weight.
        affine: Whether the layer has a `weight` and a `bias`.
        track_running_stats: Whether to keep the three buffers. Without them, the batch's statistics
            are used in both modes.
        dtype: The dtype of the floating-point variables, float32 by default.

    Attributes:
        weight: The scale, a variable of shape `(num_features,)` that starts as ones, or `None`.
        bias: The shift, a variable of shape `(num_features,)` that starts as zeros, or `None`.
        running_mean: A buffer of shape `(num_features,)` that starts as zeros.
        running_var: A buffer of that shape for the unbiased variance, which starts as ones.
        num_batches_tracked: An int64 buffer that counts the updates.
    """

    _ranks = (2, 3)
    _spatial_names = "[, length]"


class BatchNorm2d(_BatchNorm):
    """Normalizes each channel of images over the batch and all pixels, and scales and shifts it.

    In training mode it uses the batch's mean and variance, and in evaluation mode their running
    averages.

    Args:
        num_features: The number of channels.
        eps: What is added to the variance before its root is taken.
        momentum: The weight of a new batch in the running averages, or `None` for all batches to
            have the same weight.
        affine: Whether the layer has a `weight` and a `bias`.
        track_running_stats: Whether to keep the three buffers. Without them, the batch's statistics
            are used in both modes.
        dtype: The dtype of the floating-point variables, float32 by default.

    Attributes:
        weight: The scale, a variable of shape `(num_features,)` that starts as ones, or `None`.
        bias: The shift, a variable of shape `(num_features,)` that starts as zeros, or `None`.
        running_mean: A buffer of shape `(num_features,)` that starts as zeros.
        running_var: A buffer of that shape for the unbiased variance, which starts as ones.
        num_batches_tracked: An int64 buffer that counts the updates.
    """

    _ranks = (4,)
    _spatial_names = ", height, width"
