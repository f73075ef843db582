"""Convolution in XLA."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from unified_api.backends.jax.kernels import kernel
from unified_api.core import Array, Ints
from unified_api.ops.nn.convolution import Slide, Slides, positions, slid_shape


def _convolve(a: Array, b: Array, layouts: str, shape: Ints, *geometry: Any) -> Array:
    """`geometry` is the strides, the padding, and the dilations of `a` and of `b`."""
    if 0 in (a.size, b.size, *shape):
        return jnp.zeros(shape, a.dtype)
    options: Any = {"dimension_numbers": tuple(layouts.split()), "precision": lax.Precision.HIGHEST}
    return lax.conv_general_dilated(a, b, *geometry, **options)


def _padded(x: Array, slides: Slides) -> Array:
    """XLA may skip padding of its own, and then a NaN that meets it is lost."""
    return jnp.pad(x, [(0, 0), *(slide[3:] for slide in slides), (0, 0)])


def _unseen(length: int, slide: Slide) -> int:
    """How many pixels at the end of a padded axis no window reaches."""
    size, stride, dilation, before, after = slide
    reached = (positions(length, slide) - 1) * stride + (size - 1) * dilation + 1
    return before + length + after - reached


@kernel
def conv2d(x: Array, filters: Array, slides: Slides) -> Array:
    _, strides, dilations, _, _ = zip(*slides)
    shape, x = (*slid_shape(x.shape, slides)[:3], filters.shape[3]), _padded(x, slides)
    return _convolve(x, filters, "NHWC HWIO NHWC", shape, strides, "VALID", None, dilations)


@kernel
def conv2d_input(g: Array, filters: Array, slides: Slides, shape: Ints) -> Array:
    _, strides, dilations, _, _ = zip(*slides)
    flipped, padding = filters[::-1, ::-1], []
    for length, slide in zip(shape[1:3], slides):
        size, _, dilation, before, after = slide
        reach = (size - 1) * dilation
        padding.append((reach - before, reach - after + _unseen(length, slide)))
    return _convolve(g, flipped, "NHWC HWOI NHWC", shape, (1, 1), padding, strides, dilations)


@kernel
def conv2d_filters(x: Array, g: Array, slides: Slides, shape: Ints) -> Array:
    _, strides, dilations, _, _ = zip(*slides)
    crop = [(0, -extra) for extra in map(_unseen, x.shape[1:3], slides)]
    return _convolve(_padded(x, slides), g, "CHWN IHWO HWNC", shape, dilations, crop, None, strides)
