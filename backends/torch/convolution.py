"""Convolution and pooling in PyTorch, which sees our images as channels-last ones."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

from unified_api.backends.torch.registry import kernel, planner
from unified_api.core import Ints, Kernel, TensorSpec, dtypes
from unified_api.ops.nn.convolution import Slides

_NCHW, _NHWC, _OIHW, _HWIO = (0, 3, 1, 2), (0, 2, 3, 1), (3, 2, 0, 1), (2, 3, 1, 0)


def _padded(x: Tensor, slides: Slides, value: float = 0) -> Tensor:
    widths = (0, 0, *slides[1][3:], *slides[0][3:])
    return functional.pad(x, widths, value=value) if any(widths) else x


def _padded_shape(shape: Ints, slides: Slides) -> Ints:
    return (shape[0], *(n + sum(slide[3:]) for n, slide in zip(shape[1:3], slides)), shape[3])


def _cropped(x: Tensor, shape: Ints, slides: Slides) -> Tensor:
    return x.narrow(1, slides[0][3], shape[1]).narrow(2, slides[1][3], shape[2])


def _geometry(slides: Slides) -> dict[str, Any]:
    _, strides, dilations, _, _ = zip(*slides)
    return {"stride": strides, "dilation": dilations}


def _own_padding(slides: Slides) -> Ints | None:
    """The padding as PyTorch takes it, if it is the same on both sides."""
    *_, before, after = zip(*slides)
    return before if before == after else None


def _images(x: Tensor, slides: Slides, factor: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """With the options for them. PyTorch may skip its own padding, and lose a NaN that meets it."""
    if (padding := _own_padding(slides)) and x.is_cpu and factor.sum().isfinite():
        return x.permute(_NCHW), _geometry(slides) | {"padding": padding}
    return _padded(x, slides).permute(_NCHW), _geometry(slides)


@kernel
def conv2d(x: Tensor, filters: Tensor, slides: Slides) -> Tensor:
    images, options = _images(x, slides, filters)
    return functional.conv2d(images, filters.permute(_OIHW), **options).permute(_NHWC)


@kernel
def conv2d_input(g: Tensor, filters: Tensor, slides: Slides, shape: Ints) -> Tensor:
    padding = _own_padding(slides)
    size = [(shape if padding else _padded_shape(shape, slides))[axis] for axis in _NCHW]
    weights = filters.permute(_OIHW).contiguous(memory_format=torch.channels_last)
    options = _geometry(slides) | {"padding": padding or 0}
    found = grad.conv2d_input(size, weights, g.permute(_NCHW), **options).permute(_NHWC)
    return found if padding else _cropped(found, shape, slides)


@kernel
def conv2d_filters(x: Tensor, g: Tensor, slides: Slides, shape: Ints) -> Tensor:
    images, options = _images(x, slides, g)
    size = [shape[axis] for axis in _OIHW]
    return grad.conv2d_weight(images, size, g.permute(_NCHW), **options).permute(_HWIO)


def _cells(x: Tensor, slides: Slides) -> list[Tensor]:
    """What each cell of the window sees of padded images, as views."""
    for axis, (size, stride, dilation, _, _) in enumerate(slides, 1):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return [cell for row in x.unbind(-2) for cell in row.unbind(-1)]


@planner
def max_pool_backward(g: TensorSpec, x: TensorSpec, y: TensorSpec, slides: Slides) -> Kernel | None:
    """PyTorch's own gives a tie to the first, where we share it."""
    if x.dtype in dtypes.HALF:
        return None
    sizes = x.dims[1:3]
    tiles = all(s == (s[0], s[0], 1, 0, 0) and not n % s[0] for s, n in zip(slides, sizes))
    return functools.partial(_share_in_tiles if tiles else _share_in_windows, slides)


def _share_in_tiles(slides: Slides, g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    tiles = x.unflatten(2, (-1, slides[1][0])).unflatten(1, (-1, slides[0][0]))
    chosen = torch.eq(tiles, y[:, :, None, :, None], out=tiles.new_empty(tiles.shape))
    rows = functools.reduce(torch.add, chosen.unbind(2))
    share = (g / functools.reduce(torch.add, rows.unbind(3)))[:, :, None, :, None]
    is_finite = x.is_cpu and share.sum().isfinite()  # or a product with 0 would not be 0
    return (chosen.mul_(share) if is_finite else share.where(chosen > 0, 0)).reshape(x.shape)


def _share_in_windows(slides: Slides, g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    padded = _padded(x, slides, torch.nan)
    chosen = [torch.eq(cell, y, out=torch.empty_like(y)) for cell in _cells(padded, slides)]
    share, total = g / functools.reduce(torch.add, chosen), torch.zeros_like(padded)
    is_finite = x.is_cpu and share.sum().isfinite()
    for cell, mask in zip(_cells(total, slides), chosen):
        cell.addcmul_(mask, share) if is_finite else cell.add_(share.where(mask > 0, 0))
    return _cropped(total, tuple(x.shape), slides)
