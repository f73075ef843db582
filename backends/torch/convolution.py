"""PyTorch's kernels for convolution, its gradients, and the gradient of max pooling.

Our images are NHWC, `(count, height, width, channels)`, and our filters HWIO. Permuted to PyTorch's
NCHW, the images are in its channels-last memory format, so they need no copy. For each of an
image's two axes, `slides` says how the window slides along it, as a tuple
`(size, stride, dilation, padding before, padding after)`.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

from unified_api.backends.torch.registry import kernel, planner
from unified_api.core import Ints, Kernel, TensorSpec, dtypes
from unified_api.ops.nn.convolution import Slide, Slides

# The permutations from our layouts to PyTorch's, and back.
_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
_TO_OIHW, _TO_HWIO = (3, 2, 0, 1), (2, 3, 1, 0)


def _padded(x: Tensor, slides: Slides, value: float = 0) -> Tensor:
    (*_, top, bottom), (*_, left, right) = slides
    widths = (0, 0, left, right, top, bottom)  # PyTorch starts from the last axis
    return functional.pad(x, widths, value=value) if any(widths) else x


def _padded_shape(shape: Ints, slides: Slides) -> Ints:
    (*_, top, bottom), (*_, left, right) = slides
    count, height, width, channels = shape
    return (count, top + height + bottom, left + width + right, channels)


def _without_padding(padded: Tensor, shape: Ints, slides: Slides) -> Tensor:
    """Return the view of padded images that has the original `shape`."""
    (*_, top, _), (*_, left, _) = slides
    _, height, width, _ = shape
    return padded.narrow(1, top, height).narrow(2, left, width)


def _window_options(slides: Slides) -> dict[str, Any]:
    _, strides, dilations, _, _ = zip(*slides)
    return {"stride": strides, "dilation": dilations}


def _symmetric_padding(slides: Slides) -> Ints | None:
    """Return PyTorch's `padding` argument, or `None` if the two sides of an axis differ."""
    *_, before, after = zip(*slides)
    return before if before == after else None


def _is_known_finite(x: Tensor) -> bool:
    """Return whether a quick sum shows that `x` is finite.

    On an accelerator the answer is always false, since reading the sum would wait for the device.
    """
    return bool(x.is_cpu and x.sum().isfinite())


def _images_and_options(x: Tensor, slides: Slides, factor: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Return images in NCHW, and the options with which to convolve them with `factor`.

    `factor` is the filters or the cotangent. PyTorch may skip the products with its own padding,
    and so lose a NaN in `factor`. So the images are padded here unless `factor` is known finite.
    """
    padding = _symmetric_padding(slides)
    if padding and _is_known_finite(factor):
        return x.permute(_TO_NCHW), _window_options(slides) | {"padding": padding}
    return _padded(x, slides).permute(_TO_NCHW), _window_options(slides)


@kernel
def conv2d(x: Tensor, filters: Tensor, slides: Slides) -> Tensor:
    images, options = _images_and_options(x, slides, filters)
    return functional.conv2d(images, filters.permute(_TO_OIHW), **options).permute(_TO_NHWC)


@kernel
def conv2d_input(g: Tensor, filters: Tensor, slides: Slides, shape: Ints) -> Tensor:
    """Return the gradient for a convolution's images, of this `shape`, from the cotangent `g`."""
    padding = _symmetric_padding(slides)
    computed_shape = shape if padding else _padded_shape(shape, slides)
    size = [computed_shape[axis] for axis in _TO_NCHW]
    weights = filters.permute(_TO_OIHW).contiguous(memory_format=torch.channels_last)
    options = _window_options(slides) | {"padding": padding or 0}
    gradient = grad.conv2d_input(size, weights, g.permute(_TO_NCHW), **options).permute(_TO_NHWC)
    return gradient if padding else _without_padding(gradient, shape, slides)


@kernel
def conv2d_filters(x: Tensor, g: Tensor, slides: Slides, shape: Ints) -> Tensor:
    """Return the gradient for a convolution's filters, of this `shape`, from the cotangent `g`."""
    images, options = _images_and_options(x, slides, g)
    size = [shape[axis] for axis in _TO_OIHW]
    return grad.conv2d_weight(images, size, g.permute(_TO_NCHW), **options).permute(_TO_HWIO)


@planner
def max_pool_backward(g: TensorSpec, x: TensorSpec, y: TensorSpec, slides: Slides) -> Kernel | None:
    """Plan the gradient for the images `x`, from the result `y` and its cotangent `g`.

    Pixels that tie for a maximum get equal shares. PyTorch's own kernel gives all to the first.
    """
    if x.dtype in dtypes.HALF:
        return None
    if all(map(_windows_tile_axis, x.dims[1:3], slides)):
        return functools.partial(_max_pool_backward_on_tiles, slides)
    return functools.partial(_max_pool_backward_on_windows, slides)


def _windows_tile_axis(length: int, slide: Slide) -> bool:
    """Return whether the windows cover an axis exactly, with no overlap, gap or padding."""
    size, stride, dilation, before, after = slide
    return (stride, dilation, before, after) == (size, 1, 0, 0) and length % size == 0


def _max_pool_backward_on_tiles(slides: Slides, g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the gradient of max pooling, for windows that cover each pixel exactly once."""
    (rows, *_), (columns, *_) = slides
    # The axes are the image, the tile's row, the row within it, the same for columns, and channels.
    tiles = x.unflatten(2, (-1, columns)).unflatten(1, (-1, rows))
    # The mask is made as floats, to be summed and multiplied without a conversion.
    is_maximum = torch.eq(tiles, y[:, :, None, :, None], out=tiles.new_empty(tiles.shape))
    ties_by_column = functools.reduce(torch.add, is_maximum.unbind(2))
    tie_counts = functools.reduce(torch.add, ties_by_column.unbind(3))
    share = (g / tie_counts)[:, :, None, :, None]
    if _is_known_finite(share):  # then a product with 0 is 0, and is quicker than `where`
        return is_maximum.mul_(share).reshape(x.shape)
    return share.where(is_maximum > 0, 0).reshape(x.shape)


def _max_pool_backward_on_windows(slides: Slides, g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the gradient of max pooling, for windows that may overlap, skip pixels or pad."""
    padded = _padded(x, slides, torch.nan)  # NaN equals no maximum
    masks = [torch.eq(view, y, out=torch.empty_like(y)) for view in _cell_views(padded, slides)]
    share = g / functools.reduce(torch.add, masks)
    is_finite = _is_known_finite(share)
    gradient = torch.zeros_like(padded)
    for view, is_maximum in zip(_cell_views(gradient, slides), masks):
        if is_finite:
            view.addcmul_(is_maximum, share)
        else:
            view.add_(share.where(is_maximum > 0, 0))
    return _without_padding(gradient, tuple(x.shape), slides)


def _cell_views(padded: Tensor, slides: Slides) -> list[Tensor]:
    """Return, for each pixel of the window, a view of the pixels that it visits as it slides."""
    for axis, (size, stride, dilation, _, _) in enumerate(slides, 1):
        padded = padded.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return [view for row in padded.unbind(-2) for view in row.unbind(-1)]
