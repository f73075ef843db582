"""The definitions of the activations, the softmax, convolution and pooling.

Images have the shape `(batch, height, width, channels)`. A `Slide` says how a window moves along
one of their axes, as `(size, stride, dilation, padding before, padding after)`. A *cell* is one
entry of that window. The *patches* hold the pixel under each cell at each position of the window,
with the window's two axes in front, so a convolution is a product of the patches with the filters.
In the ops that compute gradients, `g` is the result's cotangent.

Windows are handled one axis at a time, so that a program grows with the side of the window, and not
with its area.
"""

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

# These count from the end, so they hold while the window's axes are stacked in front.
_HEIGHT_AXIS = -3
_WIDTH_AXIS = -2


def _clamp_below(x: Tensor) -> Tensor:
    """Return `x` with a finite lower bound, so that `-inf` times a factor of 0 gives 0, not NaN.

    `silu` and `gelu` multiply `x` by a factor that is exactly 0 below that bound.
    """
    return maximum(x, -SATURATION)


def _times_sigmoid(x: Tensor, exponent: Tensor) -> Tensor:
    """Return `x * sigmoid(-exponent)`."""
    return _clamp_below(x) / (1 + exp(exponent))


def _approximate_gelu(x: Tensor) -> Tensor:
    return _times_sigmoid(x, x * (x * x * -GELU_CUBIC - GELU_LINEAR))


def _subtract_max(x: Tensor, axes: Ints) -> Tensor:
    """Return `x` less its maximum, so that `exp` cannot overflow. An empty `x` has no maximum."""
    return x - reductions.max(x, axes, keepdims=True) if x.size else x


def _softmax(x: Tensor, axes: Ints) -> Tensor:
    weights = exp(_subtract_max(x, axes))
    return weights / weights.sum(axes, keepdims=True)


def _log_softmax(x: Tensor, axes: Ints) -> Tensor:
    """Return `shifted - log(sum(exp(shifted)))`, where `shifted` is `x` less its maximum.

    The largest term of the sum is 1, and tiny terms would be lost beside it. So that term is left
    out of the sum, and `log1p` adds it back.
    """
    shifted = _subtract_max(x, axes)
    largest_terms = cast(shifted == 0, x.dtype)
    smaller_total = (exp(shifted) - largest_terms).sum(axes, keepdims=True)
    tie_count = largest_terms.sum(axes, keepdims=True) - 1
    return shifted - log1p(smaller_total + tie_count)


def _cell_slices(shape: Ints, axis: int, length: int, slide: Slide) -> Iterator[Window]:
    """Return, for each cell of the window, the slice of a padded axis that the cell passes over.

    `length` is the size of that axis before padding. `shape` gives the sizes of the earlier axes.
    """
    size, stride, dilation, _, _ = slide
    whole_axes = [(0, n, 1) for n in shape[:axis]]
    count = output_length(length, slide)
    return ((*whole_axes, (cell * dilation, count, stride)) for cell in range(size))


def _cell_views(x: Tensor, axis: int, slide: Slide, fill: float = 0) -> list[Tensor]:
    """Return what each cell of the window passes over along one axis, with `fill` as padding."""
    *_, before, after = slide
    padded = x
    if before or after:
        widths = [(0, 0)] * x.ndim
        widths[axis] = (before, after)
        padded = pad(x, widths, constant_values=fill)
    slices = _cell_slices(x.shape, axis, x.shape[axis], slide)
    return [slice_op(padded, window=cell_slice) for cell_slice in slices]


def _patches(x: Tensor, slides: Slides) -> Tensor:
    down, across = slides
    by_column = stack(_cell_views(x, _WIDTH_AXIS, across))
    return stack(_cell_views(by_column, _HEIGHT_AXIS, down))


def _fold(patches: Tensor, slides: Slides, shape: Ints) -> Tensor:
    """Transpose `_patches`: add each cell's values to the pixels they came from, and crop."""
    result = patches
    for axis, slide in zip((_HEIGHT_AXIS, _WIDTH_AXIS), slides):
        *_, before, after = slide
        length = shape[axis]
        cells = unstack(result)
        cell_shape = cells[0].shape
        padded_shape = (*cell_shape[:axis], before + length + after, *cell_shape[axis + 1 :])
        terms = [
            unslice_op(cell, window=cell_slice, shape=padded_shape)
            for cell, cell_slice in zip(cells, _cell_slices(padded_shape, axis, length, slide))
        ]
        total = functools.reduce(add, terms)
        result = slice_axis(total, total.ndim + axis, before, before + length)
    return result


def _max_pool(x: Tensor, slides: Slides) -> Tensor:
    lowest = -np.inf if x.spec.inexact else np.iinfo(x.dtype).min
    for axis, slide in zip((_HEIGHT_AXIS, _WIDTH_AXIS), slides):
        x = functools.reduce(maximum, _cell_views(x, axis, slide, fill=lowest))
    return x


def _max_pool_backward(g: Tensor, x: Tensor, y: Tensor, slides: Slides) -> Tensor:
    """Share each entry of `g` evenly among the pixels of its window that equal the maximum `y`."""
    is_largest = equal(patches_op(x, slides=slides), y)
    if any(before or after for *_, before, after in slides):
        # The patches are padded with 0, which must not tie with a maximum of 0.
        is_largest = is_largest & inside_image(x.shape, slides)
    share = g / reductions.sum_op(cast(is_largest, g.dtype), axes=(0, 1), keepdims=False)
    return fold_op(where(is_largest, share, 0), slides=slides, shape=x.shape)


# In the subscripts, `ij` is the cell, `n` the image, `hw` the position of the window, `c` the input
# channel and `o` the output channel.


def _conv(x: Tensor, filters: Tensor, slides: Slides) -> Tensor:
    return einsum("ijnhwc,ijco->nhwo", patches_op(x, slides=slides), filters)


def _conv_input(g: Tensor, filters: Tensor, slides: Slides, shape: Ints) -> Tensor:
    """Return the cotangent of a convolution's images, which have the given shape."""
    return fold_op(einsum("nhwo,ijco->ijnhwc", g, filters), slides=slides, shape=shape)


def _conv_filters(x: Tensor, g: Tensor, slides: Slides, shape: Ints) -> Tensor:
    """Return the cotangent of a convolution's filters, which have the given shape."""
    return einsum("ijnhwc,nhwo->ijco", patches_op(x, slides=slides), g)


define("relu", lambda x: maximum(x, 0))
define("sigmoid", lambda x: 1 / (1 + exp(-x)))
define("softplus", lambda x: maximum(x, 0) + log1p(exp(-abs(x))))  # so that `exp` cannot overflow
define("silu", lambda x: _times_sigmoid(x, -x))
define("gelu", lambda x: _clamp_below(x) * normal_cdf_op(x))
define("approximate_gelu", _approximate_gelu)
define("softmax", _softmax)
define("log_softmax", _log_softmax)
define("patches", _patches)
define("fold", _fold)
define("max_pool", _max_pool)
define("max_pool_backward", _max_pool_backward)
define("conv2d", _conv)
define("conv2d_input", _conv_input)
define("conv2d_filters", _conv_filters)
