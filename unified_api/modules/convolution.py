"""The convolution layers. Unlike the function `nn.conv2d`, they take channels first."""

import math
from collections.abc import Callable
from typing import Any

from unified_api.core import Data, DTypeLike, Ints, Sizes, Tensor
from unified_api.errors import ArgumentError
from unified_api.modules import checks, initializers
from unified_api.modules.spatial import SpatialLayer
from unified_api.ops.arranging import pad
from unified_api.ops.manipulation import permute_dims
from unified_api.ops.nn.convolution import conv2d, conv_transpose2d
from unified_api.ops.random.generator import Generator

# For each of PyTorch's padding modes, the mode of `pad` that does the same.
_PADDING_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


class _ConvolutionLayer(SpatialLayer):
    """The options and variables that ordinary and transposed convolutions share."""

    def _set_options(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
    ) -> None:
        self.in_channels = checks.size(self, "in_channels", in_channels)
        self.out_channels = checks.size(self, "out_channels", out_channels)
        self.kernel_size = checks.sizes(self, "kernel_size", kernel_size, self._spatial_axes)
        self.stride = checks.sizes(self, "stride", stride, self._spatial_axes)
        self.dilation = checks.sizes(self, "dilation", dilation, self._spatial_axes)
        self.groups = checks.size(self, "groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"{type(self).__name__}: in_channels and out_channels must both divide evenly into "
                f"{groups} groups, got {in_channels} and {out_channels}"
            )

    def _make_variables(self, channels: Ints, bias: bool, rng: Generator, dtype: DTypeLike) -> None:
        """Draw the weight, whose first two axes have the sizes `channels`, and the bias."""
        fan_in = channels[1] * math.prod(self.kernel_size)
        bound = fan_in**-0.5
        self.weight = initializers.uniform(self, rng, (*channels, *self.kernel_size), bound, dtype)
        self.bias = (
            initializers.uniform(self, rng, (self.out_channels,), bound, dtype) if bias else None
        )

    def _convolve(self, convolution: Callable[..., Tensor], x: Data, **options: Any) -> Tensor:
        """Apply `convolution`, which has the signature of `conv2d`, and add the bias."""
        weight = self.weight if self._spatial_axes == 2 else self.weight[:, :, None]
        # The ops take filters with the spatial axes first, and the two channel axes reversed.
        filters = permute_dims(weight, (2, 3, 1, 0))
        options["strides"] = self._for_images(self.stride)
        options["dilations"] = self._for_images(self.dilation)

        def run(images: Tensor) -> Tensor:
            y = convolution(images, filters, groups=self.groups, **options)
            return y if self.bias is None else y + self.bias

        return self._apply_to_images(run, x, self.in_channels)


class _ConvNd(_ConvolutionLayer):
    """An ordinary convolution, over one or two spatial axes."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1,
        padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, bias: bool = True,
        padding_mode: str = "zeros", *, rng: Generator, dtype: DTypeLike = None,
    ) -> None:  # fmt: skip
        self._set_options(in_channels, out_channels, kernel_size, stride, dilation, groups)
        name = type(self).__name__
        self.padding: Ints | str
        if not isinstance(padding, str):
            self.padding = checks.sizes(self, "padding", padding, self._spatial_axes, minimum=0)
        elif padding == "valid" or (padding == "same" and max(self.stride) == 1):
            self.padding = padding
        else:
            raise ArgumentError(
                f'{name}: padding must be integers, "valid", or "same" with a stride of 1; '
                f"got {padding!r}"
            )
        if padding_mode not in _PADDING_MODES:
            raise ArgumentError(
                f"{name}: padding_mode must be one of {[*_PADDING_MODES]}, got {padding_mode!r}"
            )
        self.padding_mode = padding_mode
        self._make_variables((out_channels, in_channels // groups), bias, rng, dtype)

    def __call__(self, x: Data) -> Tensor:
        """Convolve the input.

        Args:
            x: Signals of shape `(batch, in_channels, length)` for `Conv1d`, or images of shape
                `(batch, in_channels, height, width)` for `Conv2d`. The batch axis is optional.

        Returns:
            A tensor in the same layout, with `out_channels` channels. A spatial axis of size `n`
            becomes `(n + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

        Raises:
            ShapeError: `x` has another rank, or another number of channels.
        """
        if not isinstance(self.padding, str):
            totals = [2 * n for n in self.padding]
        elif self.padding == "same":
            totals = [(size - 1) * step for size, step in zip(self.kernel_size, self.dilation)]
        else:
            totals = [0] * self._spatial_axes
        before_and_after = tuple([(total // 2, total - total // 2) for total in totals])
        pads = self._for_images(before_and_after, for_height=(0, 0))
        if self.padding_mode == "zeros":
            return self._convolve(conv2d, x, padding=pads)

        def pad_and_convolve(images: Tensor, filters: Tensor, **options: Any) -> Tensor:
            images = pad(images, [(0, 0), *pads, (0, 0)], _PADDING_MODES[self.padding_mode])
            return conv2d(images, filters, **options)

        return self._convolve(pad_and_convolve, x)


class Conv1d(_ConvNd):
    """A convolution of signals of shape `(batch, in_channels, length)`.

    Args:
        in_channels: The number of channels in the input.
        out_channels: The number of channels in the output.
        kernel_size: The length of each filter.
        stride: The distance between the starts of neighbouring windows.
        padding: How many samples to add at each end, `"valid"` for none, or `"same"` to keep the
            length, which needs a stride of 1.
        dilation: The distance between the samples that a filter reads.
        groups: How many separate convolutions the channels are divided among.
        bias: Whether to add a bias to each output channel.
        padding_mode: What fills the padding: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        rng: The generator that draws the initial weight and bias.
        dtype: The dtype of the variables, float32 by default.

    Attributes:
        weight: A variable of shape `(out_channels, in_channels // groups, kernel_size)`.
        bias: A variable of shape `(out_channels,)`, or `None`.
    """

    _spatial_axes = 1


class Conv2d(_ConvNd):
    """A convolution of images of shape `(batch, in_channels, height, width)`.

    Each spatial option is one integer, or a pair for the height and the width.

    Args:
        in_channels: The number of channels in the input.
        out_channels: The number of channels in the output.
        kernel_size: The size of each filter.
        stride: The distance between the corners of neighbouring windows.
        padding: How many pixels to add on each side, `"valid"` for none, or `"same"` to keep the
            size, which needs a stride of 1.
        dilation: The distance between the pixels that a filter reads.
        groups: How many separate convolutions the channels are divided among.
        bias: Whether to add a bias to each output channel.
        padding_mode: What fills the padding: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        rng: The generator that draws the initial weight and bias.
        dtype: The dtype of the variables, float32 by default.

    Attributes:
        weight: A variable of shape `(out_channels, in_channels // groups, *kernel_size)`.
        bias: A variable of shape `(out_channels,)`, or `None`.

    Example:
        >>> layer = ua.nn.Conv2d(3, 8, 3, stride=2, rng=ua.random.Generator(0))
        >>> layer(np.ones((5, 3, 9, 9))).shape
        (5, 8, 4, 4)
    """


class ConvTranspose2d(_ConvolutionLayer):
    """The transpose of a `Conv2d`, in which a stride makes images larger.

    Each spatial option is one integer, or a pair for the height and the width.

    Args:
        in_channels: The number of channels in the input.
        out_channels: The number of channels in the output.
        kernel_size: The size of each filter.
        stride: The distance in the output between the filters of neighbouring input pixels.
        padding: How many pixels to remove from each side of the output.
        output_padding: How many pixels to add at the bottom and the right of the output.
        groups: How many separate convolutions the channels are divided among.
        bias: Whether to add a bias to each output channel.
        dilation: The distance between the pixels that a filter writes.
        rng: The generator that draws the initial weight and bias.
        dtype: The dtype of the variables, float32 by default.

    Attributes:
        weight: A variable of shape `(in_channels, out_channels // groups, *kernel_size)`.
        bias: A variable of shape `(out_channels,)`, or `None`.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1,
        padding: Sizes = 0, output_padding: Sizes = 0, groups: int = 1, bias: bool = True,
        dilation: Sizes = 1, *, rng: Generator, dtype: DTypeLike = None,
    ) -> None:  # fmt: skip
        self._set_options(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = checks.sizes(self, "padding", padding, 2, minimum=0)
        self.output_padding = checks.sizes(self, "output_padding", output_padding, 2, minimum=0)
        self._make_variables((in_channels, out_channels // groups), bias, rng, dtype)

    def __call__(self, x: Data) -> Tensor:
        """Apply the transposed convolution.

        Args:
            x: Images of shape `(batch, in_channels, height, width)`. The batch axis is optional.

        Returns:
            Images with `out_channels` channels. A spatial axis of size `n` becomes
            `(n - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1`.

        Raises:
            ShapeError: `x` has another rank, or another number of channels.
        """
        return self._convolve(
            conv_transpose2d, x, padding=self.padding, output_padding=self.output_padding
        )
