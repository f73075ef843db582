"""The pooling layers. Unlike `nn.max_pool` and `nn.avg_pool`, they take channels first."""

from collections.abc import Callable

from unified_api.core import Data, Sizes, Tensor
from unified_api.errors import ArgumentError
from unified_api.modules import checks
from unified_api.modules.spatial import SpatialLayer
from unified_api.ops.arranging import pad
from unified_api.ops.manipulation import stack
from unified_api.ops.nn.convolution import avg_pool, max_pool
from unified_api.ops.reductions import mean


class _PoolingLayer(SpatialLayer):
    """The options and the padding that max pooling and average pooling share."""

    def _set_options(
        self, kernel_size: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool
    ) -> None:
        self.kernel_size = checks.sizes(self, "kernel_size", kernel_size, self._spatial_axes)
        stride = kernel_size if stride is None else stride
        self.stride = checks.sizes(self, "stride", stride, self._spatial_axes)
        self.padding = checks.sizes(self, "padding", padding, self._spatial_axes, minimum=0)
        self.ceil_mode = bool(ceil_mode)
        if any(2 * margin > size for margin, size in zip(self.padding, self.kernel_size)):
            raise ArgumentError(
                f"{type(self).__name__}: padding must be at most half of kernel_size, "
                f"got {self.padding} and {self.kernel_size}"
            )

    def _pool(
        self, pool: Callable[..., Tensor], images: Tensor, counts_padding: bool = False
    ) -> Tensor:
        """Apply `max_pool` or `avg_pool` to images that have channels last.

        Those ops ignore their own padding. So if the padding is to count as pixels, it is added to
        the images beforehand, as zeros.
        """
        window = self._for_images(self.kernel_size)
        strides = self._for_images(self.stride)
        margins = self._for_images(self.padding, for_height=0)
        pads = []
        for axis, (size, stride, margin) in enumerate(zip(window, strides, margins), start=1):
            extra = 0
            if self.ceil_mode:
                extra = _room_for_last_window(images.spec.dims[axis], size, stride, margin)
            pads.append((0, extra) if counts_padding else (margin, margin + extra))
        if counts_padding and any(margins):
            images = pad(images, [(0, 0), *[(margin, margin) for margin in margins], (0, 0)])
        return pool(images, window, strides, pads)


def _room_for_last_window(length: int, size: int, stride: int, margin: int) -> int:
    """Return how much more padding an axis needs at its end for a last, partial window.

    The axis has `length` entries, and `margin` entries of padding on each side. `size` is the
    window's size. As in PyTorch, there is no partial window if it would start in the padding.
    """
    last_full_start = length + 2 * margin - size
    extra = -last_full_start % stride
    starts_in_padding = last_full_start + extra >= margin + length
    return 0 if starts_in_padding else extra


class _MaxPoolNd(_PoolingLayer):
    """Max pooling over one or two spatial axes."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes = None,
        padding: Sizes = 0,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self._set_options(kernel_size, stride, padding, ceil_mode)

    def __call__(self, x: Data) -> Tensor:
        """Take the largest value in each window, channel by channel.

        Args:
            x: Signals of shape `(batch, channels, length)` for `MaxPool1d`, or images of shape
                `(batch, channels, height, width)` for `MaxPool2d`. The batch axis is optional.

        Returns:
            A tensor in the same layout. Without `ceil_mode`, a spatial axis of size `n` becomes
            `(n + 2 * padding - kernel_size) // stride + 1`.

        Raises:
            ShapeError: `x` has another rank.
        """
        return self._apply_to_images(lambda images: self._pool(max_pool, images), x)


class _AvgPoolNd(_PoolingLayer):
    """Average pooling over one or two spatial axes."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self._set_options(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = bool(count_include_pad)

    def __call__(self, x: Data) -> Tensor:
        """Take the mean of each window, channel by channel.

        Args:
            x: Signals of shape `(batch, channels, length)` for `AvgPool1d`, or images of shape
                `(batch, channels, height, width)` for `AvgPool2d`. The batch axis is optional.

        Returns:
            A tensor in the same layout. Without `ceil_mode`, a spatial axis of size `n` becomes
            `(n + 2 * padding - kernel_size) // stride + 1`.

        Raises:
            ShapeError: `x` has another rank.
        """
        counts_padding = self.count_include_pad
        return self._apply_to_images(lambda images: self._pool(avg_pool, images, counts_padding), x)


class MaxPool1d(_MaxPoolNd):
    """Takes the largest value in each window of a signal.

    Tied maxima share the gradient, where PyTorch gives it all to the first. There is no `dilation`.

    Args:
        kernel_size: The length of a window.
        stride: The distance between the starts of neighbouring windows, by default `kernel_size`.
        padding: How far windows reach beyond each end, at most half of `kernel_size`.
        ceil_mode: Whether to keep a last window that does not fit whole.
    """

    _spatial_axes = 1


class MaxPool2d(_MaxPoolNd):
    """Takes the largest pixel in each window of an image.

    Tied maxima share the gradient, where PyTorch gives it all to the first. There is no `dilation`.
    Each size is one integer, or a pair for the height and the width.

    Args:
        kernel_size: The size of a window.
        stride: The distance between the corners of neighbouring windows, by default `kernel_size`.
        padding: How far windows reach beyond each side, at most half of `kernel_size`.
        ceil_mode: Whether to keep a last row and column of windows that do not fit whole.

    Example:
        >>> ua.nn.MaxPool2d(2)(np.arange(8.0).reshape(1, 2, 4)).tolist()
        [[[5.0, 7.0]]]
    """


class AvgPool1d(_AvgPoolNd):
    """Takes the mean of each window of a signal.

    Args:
        kernel_size: The length of a window.
        stride: The distance between the starts of neighbouring windows, by default `kernel_size`.
        padding: How far windows reach beyond each end, at most half of `kernel_size`.
        ceil_mode: Whether to keep a last window that does not fit whole.
        count_include_pad: Whether the padding counts in a mean, as zeros.
    """

    _spatial_axes = 1


class AvgPool2d(_AvgPoolNd):
    """Takes the mean of each window of an image.

    Each size is one integer, or a pair for the height and the width.

    Args:
        kernel_size: The size of a window.
        stride: The distance between the corners of neighbouring windows, by default `kernel_size`.
        padding: How far windows reach beyond each side, at most half of `kernel_size`.
        ceil_mode: Whether to keep a last row and column of windows that do not fit whole.
        count_include_pad: Whether the padding counts in a mean, as zeros.
    """


class AdaptiveAvgPool2d(SpatialLayer):
    """Averages images of any size down to a fixed size.

    Args:
        output_size: The output's height and width, as a pair or as one integer for both.
    """

    def __init__(self, output_size: Sizes) -> None:
        self.output_size = checks.sizes(self, "output_size", output_size, 2)

    def __call__(self, x: Data) -> Tensor:
        """Take the means of evenly spaced windows, which overlap where the sizes do not divide.

        Args:
            x: Images of shape `(batch, channels, height, width)`. The batch axis is optional.

        Returns:
            Images of shape `(batch, channels, *output_size)`.

        Raises:
            ShapeError: `x` has another rank.
        """
        return self._apply_to_images(self._window_means, x)

    def _window_means(self, images: Tensor) -> Tensor:
        """Pool images that have channels last, first along the height and then along the width."""
        for axis, count in enumerate(self.output_size, start=1):
            if count == 1:  # this case needs no known size
                images = mean(images, axis, keepdims=True)
                continue
            length = images.spec.dims[axis]
            earlier_axes = (slice(None),) * axis
            means = []
            for index in range(count):
                start = index * length // count
                stop = ((index + 1) * length + count - 1) // count  # rounded up
                means.append(mean(images[(*earlier_axes, slice(start, stop))], axis))
            images = stack(means, axis)
        return images
