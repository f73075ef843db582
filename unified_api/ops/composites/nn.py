"""Definitions of activations, convolution and pooling."""

import functools
from collections.abc import Iterator

import numpy as np

from unified_api.core import Ints, Tensor
from unified_api.core.context import define
from unified_api.ops import reductions
from unified_api.ops.arranging import pad
from unified_api.ops.einsum import einsum
from unified_api.ops.elementwise import add, equal, exp, log1p, maximum, where
from unified_api.ops.indexing.declarations import slice_op, unslice_op
from unified_api.ops.indexing.reads import slice_axis
from unified_api.ops.indexing.subscripts import Window
from unified_api.ops.manipulation import stack, unstack
from unified_api.ops.nn.activations import GELU_CUBIC, GELU_LINEAR, SATURATION, normal_cdf_op
from unified_api.ops.nn.convolution import (
    Slide,
    Slides,
    fold_op,
    inside_image,
    output_length,
    patches_op,
)
from unified_api.ops.tensor.conversion import cast


def _gated(x: Tensor, exponent: Tensor) -> Tensor:
    """`x * sigmoid(-exponent)`, which is 0 and not NaN at `-inf`."""
    return maximum(x, -SATURATION) / (1 + exp(exponent))


def _below_peak(x: Tensor, axes: Ints) -> Tensor:
    return x - reductions.max(x, axes, keepdims=True) if x.size else x


def _softmax(x: Tensor, axes: Ints) -> Tensor:
    weights = exp(_below_peak(x, axes))
    return weights / weights.sum(axes, keepdims=True)


def _log_softmax(x: Tensor, axes: Ints) -> Tensor:
    # The largest term is 1. Summing the rest apart from it keeps the digits of a confident row.
    shifted = _below_peak(x, axes)
    peaks = cast(shifted == 0, x.dtype)
    rest = (exp(shifted) - peaks).sum(axes, keepdims=True)
    return shifted - log1p(rest + (peaks.sum(axes, keepdims=True) - 1))


def _windows(shape: Ints, axis: int, length: int, slide: Slide) -> Iterator[Window]:
    """What each cell of a window sees of a padded axis, which had that length before."""
    size, stride, dilation, _, _ = slide
    whole = [(0, n, 1) for n in shape[:axis]]
    return ((*whole, (i * dilation, output_length(length, slide), stride)) for i in range(size))


def _views(x: Tensor, axis: int, slide: Slide, fill: float = 0) -> list[Tensor]:
    widths = [slide[3:] if i == x.ndim + axis else (0, 0) for i in range(x.ndim)]
    padded = pad(x, widths, constant_values=fill) if any(slide[3:]) else x
    return [slice_op(padded, window=w) for w in _windows(x.shape, axis, x.shape[axis], slide)]


# These take one axis at a time, so that a program grows with the window's side and not its area.
def _patches(x: Tensor, slides: Slides) -> Tensor:
    return stack(_views(stack(_views(x, -2, slides[1])), -3, slides[0]))


def _fold(patches: Tensor, slides: Slides, shape: Ints) -> Tensor:
    for axis, slide in zip((-3, -2), slides):
        before, after = slide[3:]
        length = shape[axis]
        cells = unstack(patches)
        padded = (*cells[0].shape[:axis], before + length + after, *cells[0].shape[axis + 1 :])
        places = zip(cells, _windows(padded, axis, length, slide))
        total = functools.reduce(add, [unslice_op(x, window=w, shape=padded) for x, w in places])
        patches = slice_axis(total, total.ndim + axis, before, before + length)
    return patches


def _max_pool(x: Tensor, slides: Slides) -> Tensor:
    lowest = -np.inf if x.spec.inexact else np.iinfo(x.dtype).min
    for axis, slide in zip((-3, -2), slides):
        x = functools.reduce(maximum, _views(x, axis, slide, lowest))
    return x


def _max_pool_backward(g: Tensor, x: Tensor, y: Tensor, slides: Slides) -> Tensor:
    chosen = equal(patches_op(x, slides=slides), y)
    if any(before or after for *_, before, after in slides):
        chosen = chosen & inside_image(x.shape, slides)
    share = g / reductions.sum_op(cast(chosen, g.dtype), axes=(0, 1), keepdims=False)
    return fold_op(where(chosen, share, 0), slides=slides, shape=x.shape)


def _conv(x: Tensor, filters: Tensor, slides: Slides) -> Tensor:
    return einsum("ijnhwc,ijco->nhwo", patches_op(x, slides=slides), filters)


def _conv_input(g: Tensor, filters: Tensor, slides: Slides, shape: Ints) -> Tensor:
    return fold_op(einsum("nhwo,ijco->ijnhwc", g, filters), slides=slides, shape=shape)


def _conv_filters(x: Tensor, g: Tensor, slides: Slides, shape: Ints) -> Tensor:
    return einsum("ijnhwc,nhwo->ijco", patches_op(x, slides=slides), g)


define("relu", lambda x: maximum(x, 0))
define("sigmoid", lambda x: 1 / (1 + exp(-x)))
define("softplus", lambda x: maximum(x, 0) + log1p(exp(-abs(x))))
define("silu", lambda x: _gated(x, -x))
define("gelu", lambda x: maximum(x, -SATURATION) * normal_cdf_op(x))
define("approximate_gelu", lambda x: _gated(x, x * (x * x * -GELU_CUBIC - GELU_LINEAR)))
define("softmax", _softmax)
define("log_softmax", _log_softmax)
define("patches", _patches)
define("fold", _fold)
define("max_pool", _max_pool)
define("max_pool_backward", _max_pool_backward)
define("conv2d", _conv)
define("conv2d_input", _conv_input)
define("conv2d_filters", _conv_filters)
