"""Convolution and pooling layers. They take channels first, with or without a batch axis."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from unified_api.core import Data, DTypeLike, Ints, Sizes, Tensor
from unified_api.errors import ArgumentError
from unified_api.modules import weights
from unified_api.modules.module import Module
from unified_api.ops.arranging import pad
from unified_api.ops.manipulation import permute_dims, stack
from unified_api.ops.nn.convolution import avg_pool, conv2d, conv_transpose2d, max_pool
from unified_api.ops.random.generator import Generator
from unified_api.ops.reductions import mean

_PADDING_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


class _OnImages(Module):
    _axes: ClassVar[int] = 2

    def _channels_last(
        self, x: Data, channels: int | None, f: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`f` takes a batch of images, of which a signal is one row."""
        axes = self._axes
        form = f"([batch,] {channels or 'channels'}, {'length' if axes == 1 else 'height, width'})"
        x = weights.checked(self, x, (axes + 1, axes + 2), -axes - 1, channels, form)
        images = x if x.ndim == axes + 2 else x[None]
        images = images if axes == 2 else images[:, :, None]
        y = permute_dims(f(permute_dims(images, (0, 2, 3, 1))), (0, 3, 1, 2))
        y = y if axes == 2 else y[:, :, 0]
        return y if x.ndim == axes + 2 else y[0]

    def _both(self, values: tuple[Any, ...], first: Any = 1) -> tuple[Any, ...]:
        """An option for the height and the width. `first` is that of a signal's one row."""
        return values if self._axes == 2 else (first, *values)


class _Convolution(_OnImages):
    def _set_up(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
    ) -> None:
        self.in_channels = weights.size(self, "in_channels", inputs)
        self.out_channels = weights.size(self, "out_channels", outputs)
        self.kernel_size = weights.sizes(self, "kernel_size", kernel_size, self._axes)
        self.stride = weights.sizes(self, "stride", stride, self._axes)
        self.dilation = weights.sizes(self, "dilation", dilation, self._axes)
        self.groups = weights.size(self, "groups", groups)
        if inputs % groups or outputs % groups:
            raise ArgumentError(
                f"{type(self).__name__}: {inputs} and {outputs} channels do not both fall into "
                f"{groups} groups"
            )

    def _draw(self, channels: Ints, bias: bool, rng: Generator, dtype: DTypeLike) -> None:
        bound = (channels[1] * math.prod(self.kernel_size)) ** -0.5
        self.weight = weights.uniform(self, rng, (*channels, *self.kernel_size), bound, dtype)
        self.bias = weights.uniform(self, rng, (self.out_channels,), bound, dtype) if bias else None

    def _apply(self, x: Data, f: Callable[..., Tensor], **options: Any) -> Tensor:
        weight = self.weight if self._axes == 2 else self.weight[:, :, None]
        filters = permute_dims(weight, (2, 3, 1, 0))
        options |= {"strides": self._both(self.stride), "dilations": self._both(self.dilation)}

        def run(images: Tensor) -> Tensor:
            y = f(images, filters, groups=self.groups, **options)
            return y if self.bias is None else y + self.bias

        return self._channels_last(x, self.in_channels, run)


class _Forward(_Convolution):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1,
        padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, bias: bool = True,
        padding_mode: str = "zeros", *, rng: Generator, dtype: DTypeLike = None,
    ) -> None:  # fmt: skip
        self._set_up(in_channels, out_channels, kernel_size, stride, dilation, groups)
        name = type(self).__name__
        self.padding: Ints | str
        if not isinstance(padding, str):
            self.padding = weights.sizes(self, "padding", padding, self._axes, 0)
        elif padding == "valid" or (padding == "same" and max(self.stride) == 1):
            self.padding = padding
        else:
            raise ArgumentError(
                f'{name}: padding is numbers, "valid" or, at stride 1, "same"; got {padding!r}'
            )
        if padding_mode not in _PADDING_MODES:
            raise ArgumentError(
                f"{name}: padding_mode is one of {[*_PADDING_MODES]}, got {padding_mode!r}"
            )
        self.padding_mode = padding_mode
        self._draw((out_channels, in_channels // groups), bias, rng, dtype)

    def __call__(self, x: Data) -> Tensor:
        if not isinstance(self.padding, str):
            spans = [2 * n for n in self.padding]
        elif self.padding == "same":
            spans = [(k - 1) * d for k, d in zip(self.kernel_size, self.dilation)]
        else:
            spans = [0] * self._axes
        pads = self._both(tuple([(n // 2, n - n // 2) for n in spans]), (0, 0))
        if self.padding_mode == "zeros":
            return self._apply(x, conv2d, padding=pads)

        def padded(images: Tensor, filters: Tensor, **options: Any) -> Tensor:
            images = pad(images, [(0, 0), *pads, (0, 0)], _PADDING_MODES[self.padding_mode])
            return conv2d(images, filters, **options)

        return self._apply(x, padded)


class Conv1d(_Forward):
    """A convolution of signals of shape `(batch, in_channels, length)`."""

    _axes = 1


class Conv2d(_Forward):
    """A convolution of images of shape `(batch, in_channels, height, width)`.

    >>> ua.nn.Conv2d(3, 8, 3, stride=2, rng=ua.random.Generator(0))(np.ones((5, 3, 9, 9))).shape
    (5, 8, 4, 4)
    """


class ConvTranspose2d(_Convolution):
    """The transpose of a `Conv2d`, so that a stride makes images larger."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1,
        padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, bias: bool = True,
        dilation: Sizes = 1, *, rng: Generator, dtype: DTypeLike = None,
    ) -> None:  # fmt: skip
        self._set_up(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = weights.sizes(self, "padding", padding, 2, 0)
        self.output_padding = weights.sizes(self, "output_padding", output_padding, 2, 0)
        self._draw((in_channels, out_channels // groups), bias, rng, dtype)

    def __call__(self, x: Data) -> Tensor:
        return self._apply(
            x, conv_transpose2d, padding=self.padding, output_padding=self.output_padding
        )


class _Pool(_OnImages):
    def _set_up(self, kernel_size: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool) -> None:
        self.kernel_size = weights.sizes(self, "kernel_size", kernel_size, self._axes)
        stride = kernel_size if stride is None else stride
        self.stride = weights.sizes(self, "stride", stride, self._axes)
        self.padding = weights.sizes(self, "padding", padding, self._axes, 0)
        self.ceil_mode = bool(ceil_mode)
        if any(2 * n > size for n, size in zip(self.padding, self.kernel_size)):
            raise ArgumentError(f"{type(self).__name__}: padding is at most half of kernel_size")

    def _pool(self, pool: Callable[..., Tensor], images: Tensor, padded: bool = False) -> Tensor:
        """If `padded`, the padding is zeros that count as pixels."""
        window = self._both(self.kernel_size)
        steps = self._both(self.stride)
        margins = self._both(self.padding, 0)
        pads = []
        for axis, (size, step, n) in enumerate(zip(window, steps, margins), 1):
            more = 0
            if self.ceil_mode:  # one more window, if that would start before the padding does
                length = images.spec.dims[axis]
                more = -(length + 2 * n - size) % step
                if length + 2 * n + more - size >= length + n:
                    more = 0
            pads.append((0, more) if padded else (n, n + more))
        if padded and any(margins):
            images = pad(images, [(0, 0), *[(n, n) for n in margins], (0, 0)])
        return pool(images, window, steps, pads)


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes = None,
        padding: Sizes = 0,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self._set_up(kernel_size, stride, padding, ceil_mode)

    def __call__(self, x: Data) -> Tensor:
        return self._channels_last(x, None, lambda images: self._pool(max_pool, images))


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self._set_up(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = bool(count_include_pad)

    def __call__(self, x: Data) -> Tensor:
        padded = self.count_include_pad
        return self._channels_last(x, None, lambda images: self._pool(avg_pool, images, padded))


class MaxPool1d(_MaxPool):
    """The largest value in each window of a signal. Ties share the gradient."""

    _axes = 1


class MaxPool2d(_MaxPool):
    """The largest pixel in each window of an image. Ties share the gradient."""


class AvgPool1d(_AvgPool):
    """The mean of each window of a signal."""

    _axes = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of an image."""


class AdaptiveAvgPool2d(_OnImages):
    """The means of windows that leave `output_size` pixels, whatever the size of the images."""

    def __init__(self, output_size: Sizes) -> None:
        self.output_size = weights.sizes(self, "output_size", output_size, 2)

    def __call__(self, x: Data) -> Tensor:
        return self._channels_last(x, None, self._means)

    def _means(self, images: Tensor) -> Tensor:
        for axis, count in enumerate(self.output_size, 1):
            if count == 1:
                images = mean(images, axis, keepdims=True)
                continue
            n = images.spec.dims[axis]
            before = (slice(None),) * axis
            windows = [slice(i * n // count, -(-(i + 1) * n // count)) for i in range(count)]
            images = stack([mean(images[(*before, window)], axis) for window in windows], axis)
        return images
