"""Normalization layers. Half precision is normalized in float32."""

import math
from typing import ClassVar

from unified_api.core import Data, DTypeLike, Ints, Sizes, Tensor, dtypes
from unified_api.core.spec import MAX_RANK
from unified_api.errors import ArgumentError, ShapeError
from unified_api.modules import weights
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


class _Scaled(Module):
    def _set_up(self, shape: Ints, weight: bool, bias: bool, dtype: DTypeLike) -> None:
        self.weight = weights.filled(shape, 1, dtype) if weight else None
        self.bias = weights.filled(shape, 0, dtype) if weight and bias else None

    def _floats(self, x: Tensor) -> Tensor:
        others = [] if self.weight is None else [self.weight]
        return real_floats(type(self).__name__, x, *others)[0]


def _inverse_root(variance: Tensor) -> Tensor:
    """As in `layer_norm`: a variance that has overflowed gives NaN, and does not pass for 0."""
    return sqrt(variance) / variance


class _OverLastAxes(_Scaled):
    def _set_shape(self, shape: Sizes) -> None:
        count = len(shape) if isinstance(shape, list | tuple) else 1
        self.normalized_shape = weights.sizes(self, "normalized_shape", shape, count)

    def _checked(self, x: Data) -> tuple[Tensor, Ints]:
        shape = self.normalized_shape
        form = f"(..., {', '.join(map(str, shape))})"
        axes = tuple(range(-len(shape), 0))
        for axis in axes:
            x = weights.checked(self, x, range(len(shape), MAX_RANK), axis, shape[axis], form)
        return to_tensor(x), axes


class LayerNorm(_OverLastAxes):
    """To mean 0 and variance 1 over the last axes, and then `* weight + bias`."""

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
        self.eps = weights.number(self, "eps", eps)
        self._set_up(self.normalized_shape, elementwise_affine, bias, dtype)

    def __call__(self, x: Data) -> Tensor:
        x, axes = self._checked(x)
        return layer_norm(x, self.weight, self.bias, axis=axes, epsilon=self.eps)


class RMSNorm(_OverLastAxes):
    """`x / sqrt(mean(x**2) + eps) * weight`. By default `eps` is that of the dtype it works in."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        self._set_shape(normalized_shape)
        self.eps = None if eps is None else weights.number(self, "eps", eps)
        self._set_up(self.normalized_shape, elementwise_affine, False, dtype)

    def __call__(self, x: Data) -> Tensor:
        x, axes = self._checked(x)
        x = self._floats(x)
        wide = widened(x)
        eps = float(finfo(wide.dtype).eps) if self.eps is None else self.eps
        y = wide * _inverse_root(mean(square(wide), axes, keepdims=True) + eps)
        return cast(y if self.weight is None else y * self.weight, x.dtype)


class GroupNorm(_Scaled):
    """To mean 0 and variance 1 over each example's group of channels, and then by channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        dtype: DTypeLike = None,
    ) -> None:
        self.num_groups = weights.size(self, "num_groups", num_groups)
        self.num_channels = weights.size(self, "num_channels", num_channels)
        self.eps = weights.number(self, "eps", eps)
        if num_channels % num_groups:
            raise ArgumentError(
                f"GroupNorm: {num_channels} channels do not fall into {num_groups} groups"
            )
        self._set_up((num_channels,), affine, True, dtype)

    def __call__(self, x: Data) -> Tensor:
        count = self.num_channels
        x = weights.checked(self, x, range(2, MAX_RANK), 1, count, f"(batch, {count}, ...)")
        batch, _, *rest = partial_sizes(x)
        split = self.num_groups, count // self.num_groups
        affine = [
            None if p is None else p.reshape(*split, *[1] * len(rest))
            for p in (self.weight, self.bias)
        ]
        axes = tuple(range(2, x.ndim + 1))
        y = layer_norm(x.reshape(batch, *split, *rest), *affine, axis=axes, epsilon=self.eps)
        return y.reshape(batch, count, *rest)


class _BatchNorm(_Scaled):
    _ranks: ClassVar[Ints]
    _rest: ClassVar[str]  # the axes after the channels, as an error names them

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1,
        affine: bool = True, track_running_stats: bool = True, *, dtype: DTypeLike = None,
    ) -> None:  # fmt: skip
        self.num_features = weights.size(self, "num_features", num_features)
        self.eps = weights.number(self, "eps", eps)
        self.momentum = None if momentum is None else weights.number(self, "momentum", momentum)
        self.track_running_stats = bool(track_running_stats)
        self._set_up((num_features,), affine, True, dtype)
        if track_running_stats:
            self.running_mean = Buffer(weights.filled((num_features,), 0, dtype))
            self.running_var = Buffer(weights.filled((num_features,), 1, dtype))
            self.num_batches_tracked = Buffer(0, dtypes.int64)

    def __call__(self, x: Data) -> Tensor:
        count = self.num_features
        form = f"(batch, {count}{self._rest})"
        x = self._floats(weights.checked(self, x, self._ranks, 1, count, form))
        wide = widened(x)
        axes = (0, *range(2, x.ndim))
        column = (count, *[1] * (x.ndim - 2))
        # As in PyTorch, turning `track_running_stats` off later only holds the averages still.
        if self.training or getattr(self, "running_mean", None) is None:
            terms = self._terms(x, axes)
            pivot, shifted, offset, variance = moments(wide, axes)
            centered = shifted - offset
            variance = variance.reshape(count)
            if self.training and self.track_running_stats:
                self._track((pivot + offset).reshape(count), variance * (terms / (terms - 1)))
        else:
            centered = wide - self.running_mean.reshape(column)
            variance = cast(self.running_var, wide.dtype)
        factor = _inverse_root(variance + self.eps)
        y = centered * (factor if self.weight is None else factor * self.weight).reshape(column)
        return cast(y if self.bias is None else y + self.bias.reshape(column), x.dtype)

    def _terms(self, x: Tensor, axes: Ints) -> int | Tensor:
        """How many values each channel has. A variance needs two."""
        terms: int | Tensor = math.prod([partial_sizes(x)[axis] for axis in axes])
        message = (
            f"{type(self).__name__}: a batch of shape {x.shape} has no variance; "
            "use a larger one, or call eval()"
        )
        if isinstance(terms, Tensor):
            require(terms >= 2, ShapeError, message)
        elif terms < 2:
            raise ShapeError(message)
        return terms

    def _track(self, center: Tensor, variance: Tensor) -> None:
        self.num_batches_tracked.assign_add(1)
        rate = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        for buffer, new in ((self.running_mean, center), (self.running_var, variance)):
            average = (1 - rate) * widened(buffer.value) + rate * new
            buffer.assign(stop_gradient(cast(average, buffer.dtype)))


class BatchNorm1d(_BatchNorm):
    """Each channel to mean 0 and variance 1: by the batch in training, else by running averages."""

    _ranks = (2, 3)
    _rest = "[, length]"


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for images of shape `(batch, channels, height, width)`."""

    _ranks = (4,)
    _rest = ", height, width"
