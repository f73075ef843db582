"""Convolution and its two gradients on JAX, each as one of XLA's general convolutions.

Images have the shape `(count, height, width, channels)`, and filters `(rows, columns, in, out)`.
For each of an image's two axes, `slides` says how the window slides along it, as a tuple
`(size, stride, dilation, padding before, padding after)`.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from unified_api.backends.jax.kernels import kernel
from unified_api.core import Array, Ints
from unified_api.ops.nn.convolution import Slide, Slides, output_length, output_shape


def _convolve(lhs: Array, rhs: Array, layouts: str, shape: Ints, **geometry: Any) -> Array:
    """Call `lax.conv_general_dilated` in full precision, for a result of the given shape.

    `layouts` names the axes of `lhs`, `rhs` and the result, in XLA's letters.
    """
    if 0 in (lhs.size, rhs.size, *shape):
        return jnp.zeros(shape, lhs.dtype)
    axes: Any = tuple(layouts.split())
    return lax.conv_general_dilated(
        lhs, rhs, dimension_numbers=axes, precision=lax.Precision.HIGHEST, **geometry
    )


def _padded(x: Array, slides: Slides) -> Array:
    """Pad images with real zeros. XLA may skip its own padding, and so lose a NaN that meets it."""
    return jnp.pad(x, [(0, 0), *((before, after) for *_, before, after in slides), (0, 0)])


def _unreached_pixels(length: int, slide: Slide) -> int:
    """Return how many pixels at the end of a padded axis no window reaches."""
    size, stride, dilation, before, after = slide
    reached = (output_length(length, slide) - 1) * stride + (size - 1) * dilation + 1
    return before + length + after - reached


@kernel
def conv2d(x: Array, filters: Array, slides: Slides) -> Array:
    _, strides, dilations, _, _ = zip(*slides)
    return _convolve(
        _padded(x, slides),
        filters,
        layouts="NHWC HWIO NHWC",
        shape=(*output_shape(x.shape, slides)[:-1], filters.shape[-1]),
        window_strides=strides,
        padding="VALID",
        rhs_dilation=dilations,
    )


@kernel
def conv2d_input(g: Array, filters: Array, slides: Slides, shape: Ints) -> Array:
    """Return the gradient for the images: the cotangent `g`, convolved with the flipped filters."""
    _, strides, dilations, _, _ = zip(*slides)
    padding = []
    for length, slide in zip(shape[1:3], slides):
        size, _, dilation, before, after = slide
        reach = (size - 1) * dilation
        padding.append((reach - before, reach - after + _unreached_pixels(length, slide)))
    return _convolve(
        g,
        filters[::-1, ::-1],
        layouts="NHWC HWOI NHWC",
        shape=shape,
        window_strides=(1, 1),
        padding=padding,
        lhs_dilation=strides,
        rhs_dilation=dilations,
    )


@kernel
def conv2d_filters(x: Array, g: Array, slides: Slides, shape: Ints) -> Array:
    """Return the gradient for the filters: the images, convolved with the cotangent `g`.

    The sum runs over the batch, so the batch and the channels swap roles, as do the strides and
    the dilations.
    """
    _, strides, dilations, _, _ = zip(*slides)
    crop = [(0, -extra) for extra in map(_unreached_pixels, x.shape[1:3], slides)]
    return _convolve(
        _padded(x, slides),
        g,
        layouts="CHWN IHWO HWNC",
        shape=shape,
        window_strides=dilations,
        padding=crop,
        rhs_dilation=strides,
    )
