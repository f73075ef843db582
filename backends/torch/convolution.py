"""Convolution and pooling in PyTorch, which sees our images as channels-last ones."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

from unified_api.backends.torch.elementwise import kernel, planner
from unified_api.core import Ints, Kernel, TensorSpec, dtypes
from unified_api.ops.convolution import Slides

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


# PyTorch may skip padding of its own, and then a NaN that meets it is lost.
@kernel
def conv2d(x: Tensor, filters: Tensor, slides: Slides) -> Tensor:
    images = _padded(x, slides).permute(_NCHW)
    return functional.conv2d(images, filters.permute(_OIHW), **_geometry(slides)).permute(_NHWC)


@kernel
def conv2d_input(g: Tensor, filters: Tensor, slides: Slides, shape: Ints) -> Tensor:
    size = [_padded_shape(shape, slides)[axis] for axis in _NCHW]
    weights = filters.permute(_OIHW).contiguous(memory_format=torch.channels_last)
    found = grad.conv2d_input(size, weights, g.permute(_NCHW), **_geometry(slides))
    return _cropped(found.permute(_NHWC), shape, slides)


@kernel
def conv2d_filters(x: Tensor, g: Tensor, slides: Slides, shape: Ints) -> Tensor:
    images, size = _padded(x, slides).permute(_NCHW), [shape[axis] for axis in _OIHW]
    return grad.conv2d_weight(images, size, g.permute(_NCHW), **_geometry(slides)).permute(_HWIO)


def _cells(x: Tensor, slides: Slides) -> list[Tensor]:
    """What each cell of the window sees of padded images, as views."""
    for axis, (size, stride, dilation, _, _) in enumerate(slides, 1):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return [cell for row in x.unbind(-2) for cell in row.unbind(-1)]


@planner
def max_pool_backward(g: TensorSpec, x: TensorSpec, y: TensorSpec, slides: Slides) -> Kernel | None:
    """PyTorch's own gives a tie to the first, where we share it."""
    shape = x.dims

    def run(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
        x = _padded(x, slides, torch.nan)
        chosen = [torch.eq(cell, y, out=torch.empty_like(y)) for cell in _cells(x, slides)]
        count = chosen[0].clone()
        for mask in chosen[1:]:
            count += mask
        share, total = g / count, torch.zeros_like(x)
        is_finite = share.sum().isfinite()  # or a product with 0 would not be 0
        for cell, mask in zip(_cells(total, slides), chosen):
            cell.addcmul_(mask, share) if is_finite else cell.add_(share.where(mask > 0, 0))
        return _cropped(total, shape, slides)

    return None if x.dtype in dtypes.HALF else run
