"""Convolution on NumPy, as matrix products over the patches of a few images at a time (im2col).

Images have the shape `(count, height, width, channels)`, and filters `(rows, columns, in, out)`.
For each of an image's two axes, `slides` says how the window slides along it, as a tuple
`(size, stride, dilation, padding before, padding after)`. A *patch* is what the window covers at
one position, and a *cell* is one pixel of the window.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from unified_api.backends.numpy.kernels import planner
from unified_api.core import Array, Ints, Kernel, TensorSpec
from unified_api.ops.nn.convolution import Slides, output_shape

_CHUNK_BYTES = 1 << 20  # the size of the patches made at a time, so that BLAS finds them in cache


def _padded(x: Array, slides: Slides) -> Array:
    (*_, top, bottom), (*_, left, right) = slides
    if not (top or bottom or left or right):
        return x
    count, height, width, channels = x.shape
    padded = np.zeros((count, top + height + bottom, left + width + right, channels), x.dtype)
    padded[:, top : top + height, left : left + width] = x
    return padded


def _patch_view(padded: Array, shape: Ints, slides: Slides, writeable: bool = False) -> Array:
    """Return a view of all the patches of images, whose shape was `shape` before their padding.

    Its axes are the cell's row and column, the image, the window's row and column, and the channel.
    """
    (rows, row_stride, row_dilation, *_), (columns, column_stride, column_dilation, *_) = slides
    image_bytes, row_bytes, column_bytes, channel_bytes = padded.strides
    cell_strides = (row_bytes * row_dilation, column_bytes * column_dilation)
    window_strides = (row_bytes * row_stride, column_bytes * column_stride)
    strides = (*cell_strides, image_bytes, *window_strides, channel_bytes)
    sizes = (rows, columns, *output_shape(shape, slides))
    return as_strided(padded, sizes, strides, writeable=writeable)


def _patches(x: Array, slides: Slides) -> Array:
    return _patch_view(_padded(x, slides), x.shape, slides)


def _fold(patches: Array, slides: Slides, shape: Ints) -> Array:
    """Return images of the given shape, in which each patch is added to the pixels it covers."""
    (*_, top, bottom), (*_, left, right) = slides
    count, height, width, channels = shape
    padded = np.zeros((count, top + height + bottom, left + width + right, channels), patches.dtype)
    targets = _patch_view(padded, shape, slides, writeable=True)
    if all(stride > (size - 1) * dilation for size, stride, dilation, *_ in slides):
        targets[...] = patches  # no two windows overlap
    else:
        for cell in np.ndindex(targets.shape[:2]):
            target = targets[cell]
            target += patches[cell]
    return padded[:, top : top + height, left : left + width]


def _patch_matrix(x: Array, slides: Slides) -> Array:
    """Return a matrix that has the flattened patch of each position of the window as a row."""
    patches = _patches(x, slides)
    rows, columns, count, height, width, channels = patches.shape
    position_count = count * height * width
    patch_size = rows * columns * channels
    if columns * channels < width:
        # A copy is fastest along its longest run, which here is a row of the image.
        return patches.transpose(0, 1, 5, 2, 3, 4).reshape(patch_size, position_count).T
    return patches.transpose(2, 3, 4, 0, 1, 5).reshape(position_count, patch_size)


def _as_matrix(x: Array) -> Array:
    """Flatten all axes but the last."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _chunks(shape: Ints, slides: Slides, itemsize: int) -> Iterator[slice]:
    """Split a batch of images of this shape into slices whose patches fit in the cache."""
    (rows, *_), (columns, *_) = slides
    bytes_per_image = math.prod(output_shape(shape, slides)[1:]) * rows * columns * itemsize
    step = max(_CHUNK_BYTES // max(bytes_per_image, 1), 1)
    return (slice(start, start + step) for start in range(0, shape[0], step))


@planner
def conv2d(x_spec: TensorSpec, filters_spec: TensorSpec, slides: Slides) -> Kernel:
    shape = (*output_shape(x_spec.dims, slides)[:-1], filters_spec.dims[-1])

    def run(x: Array, filters: Array) -> Array:
        y = np.empty(shape, x.dtype)
        weights = _as_matrix(filters)
        for chunk in _chunks(x.shape, slides, x.itemsize):
            np.matmul(_patch_matrix(x[chunk], slides), weights, out=_as_matrix(y[chunk]))
        return y

    return run


@planner
def conv2d_input(*_: TensorSpec, slides: Slides, shape: Ints) -> Kernel:
    """Plan the gradient for a convolution's images, of this `shape`, from the cotangent `g`."""

    def run(g: Array, filters: Array) -> Array:
        x = np.empty(shape, g.dtype)
        for chunk in _chunks(shape, slides, g.itemsize):
            patches = _as_matrix(g[chunk]) @ filters.mT
            patches = patches.reshape(*filters.shape[:2], *g[chunk].shape[:-1], shape[-1])
            x[chunk] = _fold(patches, slides, x[chunk].shape)
        return x

    return run


@planner
def conv2d_filters(*_: TensorSpec, slides: Slides, shape: Ints) -> Kernel:
    """Plan the gradient for a convolution's filters, of this `shape`, from the cotangent `g`."""

    def run(x: Array, g: Array) -> Array:
        filters = np.zeros(shape, g.dtype)
        total = _as_matrix(filters)
        for chunk in _chunks(x.shape, slides, x.itemsize):
            total += _patch_matrix(x[chunk], slides).T @ _as_matrix(g[chunk])
        return filters

    return run


@planner
def patches(x: TensorSpec, slides: Slides) -> Kernel:
    """Plan a copy of all the patches of the images, with the axes of `_patch_view`."""
    return lambda x: np.ascontiguousarray(_patches(x, slides))


@planner
def fold(patches: TensorSpec, slides: Slides, shape: Ints) -> Kernel:
    """Plan the transpose of `patches`, which adds each patch to the pixels that it covers."""
    return functools.partial(_fold, slides=slides, shape=shape)
