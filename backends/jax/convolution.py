"""Convolution and pooling in XLA."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from unified_api.backends.jax.kernels import override
from unified_api.backends.shared.structural import Axes
from unified_api.core.tensor import Array
from unified_api.ops.convolution import Slide, Slides, positions, slid_shape


def _convolve(a: Array, b: Array, layouts: str, shape: Axes, **geometry: Any) -> Array:
    if 0 in (a.size, b.size, *shape):
        return jnp.zeros(shape, a.dtype)
    left, right, result = layouts.split()
    return lax.conv_general_dilated(
        a, b, dimension_numbers=(left, right, result), precision=lax.Precision.HIGHEST, **geometry
    )


def _unseen(length: int, slide: Slide) -> int:
    """How many pixels at the end of a padded axis no window reaches."""
    size, stride, dilation, before, after = slide
    reached = (positions(length, slide) - 1) * stride + (size - 1) * dilation + 1
    return before + length + after - reached


@override
def conv2d(x: Array, filters: Array, slides: Slides) -> Array:
    _, strides, dilations, before, after = zip(*slides)
    return _convolve(
        x,
        filters,
        "NHWC HWIO NHWC",
        (*slid_shape(x.shape, slides)[:3], filters.shape[3]),
        window_strides=strides,
        padding=list(zip(before, after)),
        rhs_dilation=dilations,
    )


@override
def conv2d_input(g: Array, filters: Array, slides: Slides, shape: Axes) -> Array:
    _, strides, dilations, _, _ = zip(*slides)
    padding = []
    for length, slide in zip(shape[1:3], slides):
        size, _, dilation, before, after = slide
        reach = (size - 1) * dilation
        padding.append((reach - before, reach - after + _unseen(length, slide)))
    return _convolve(
        g,
        filters[::-1, ::-1],
        "NHWC HWOI NHWC",
        shape,
        window_strides=(1, 1),
        padding=padding,
        lhs_dilation=strides,
        rhs_dilation=dilations,
    )


@override
def conv2d_filters(x: Array, g: Array, slides: Slides, shape: Axes) -> Array:
    _, strides, dilations, before, after = zip(*slides)
    unseen = map(_unseen, x.shape[1:3], slides)
    return _convolve(
        x,
        g,
        "CHWN IHWO HWNC",
        shape,
        window_strides=dilations,
        padding=[(low, high - extra) for low, high, extra in zip(before, after, unseen)],
        rhs_dilation=strides,
    )


def _views(x: Array, axis: int, slide: Slide, fill: float) -> list[Array]:
    """What each cell of the window sees as it slides along one axis."""
    size, stride, dilation, before, after = slide
    count = positions(x.shape[axis], slide)
    widths = [(0, 0)] * x.ndim
    widths[axis] = (before, after)
    padded = jnp.pad(x, widths, constant_values=x.dtype.type(fill))
    rest = (slice(None),) * (-axis - 1)
    starts = range(0, size * dilation, dilation)
    return [padded[..., slice(i, i + count * stride, stride), *rest] for i in starts]


@override
def patches(x: Array, slides: Slides) -> Array:
    # One axis at a time, so that the program grows with the window's side and not its area.
    for axis, slide in ((-2, slides[1]), (-3, slides[0])):
        x = jnp.stack(_views(x, axis, slide, 0))
    return x


@override
def fold(patches: Array, slides: Slides, shape: Axes) -> Array:
    if not patches.size:
        return jnp.zeros(shape, patches.dtype)
    for axis, (_, stride, dilation, before, _) in zip((-3, -2), slides):
        span, spread = (patches.shape[axis] - 1) * stride + 1, []
        for cell, seen in enumerate(patches):
            start = cell * dilation - before
            widths = [(0, 0, 0)] * seen.ndim
            widths[axis] = (start, shape[axis] - start - span, stride - 1)
            spread.append(lax.pad(seen, jnp.zeros((), seen.dtype), widths))
        patches = functools.reduce(jnp.add, spread)
    return patches


@override
def max_pool(x: Array, slides: Slides) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    for axis, slide in zip((-3, -2), slides):
        x = functools.reduce(jnp.maximum, _views(x, axis, slide, lowest))
    return x
