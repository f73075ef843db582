"""Convolution as matrix products over the patches of a few images at a time."""

import functools
import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from unified_api.backends.numpy.kernels import planner
from unified_api.core import Array, Ints, Kernel, TensorSpec
from unified_api.ops.nn.convolution import Slides, slid_shape

_CHUNK_BYTES = 1 << 20  # of patches at a time, so that BLAS reads them from the cache


def _padded(x: Array, slides: Slides) -> Array:
    (*_, top, bottom), (*_, left, right) = slides
    if not (top or bottom or left or right):
        return x
    count, height, width, channels = x.shape
    padded = np.zeros((count, top + height + bottom, left + width + right, channels), x.dtype)
    padded[:, top : top + height, left : left + width] = x
    return padded


def _cells(padded: Array, shape: Ints, slides: Slides, writeable: bool = False) -> Array:
    """A view of the patches of padded images, whose shape was `shape` before the padding."""
    (rows, down, row_gap, *_), (columns, across, column_gap, *_) = slides
    n, h, w, c = padded.strides
    strides = (h * row_gap, w * column_gap, n, h * down, w * across, c)
    sizes = (rows, columns, *slid_shape(shape, slides))
    return as_strided(padded, sizes, strides, writeable=writeable)


def _patches(x: Array, slides: Slides) -> Array:
    return _cells(_padded(x, slides), x.shape, slides)


def _fold(patches: Array, slides: Slides, shape: Ints) -> Array:
    (*_, top, bottom), (*_, left, right) = slides
    count, height, width, channels = shape
    padded = np.zeros((count, top + height + bottom, left + width + right, channels), patches.dtype)
    cells = _cells(padded, shape, slides, writeable=True)
    if all(stride > (size - 1) * dilation for size, stride, dilation, *_ in slides):
        cells[...] = patches  # no two windows overlap
    else:
        for cell in np.ndindex(cells.shape[:2]):
            view = cells[cell]
            view += patches[cell]
    return padded[:, top : top + height, left : left + width]


def _matrix(x: Array, slides: Slides) -> Array:
    """One row for each place of the window, holding all that it sees."""
    cells = _patches(x, slides)
    rows, columns, *places, channels = cells.shape
    size = (math.prod(places), rows * columns * channels)
    if columns * channels < places[-1]:
        # A copy is fastest along its longest run, which here is a row of the image.
        return cells.transpose(0, 1, 5, 2, 3, 4).reshape(size[::-1]).T
    return cells.transpose(2, 3, 4, 0, 1, 5).reshape(size)


def _rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _chunks(images: Ints, slides: Slides, itemsize: int) -> Iterator[slice]:
    each = math.prod(slid_shape(images, slides)[1:]) * slides[0][0] * slides[1][0] * itemsize
    step = max(_CHUNK_BYTES // max(each, 1), 1)
    return (slice(start, start + step) for start in range(0, images[0], step))


@planner
def conv2d(images: TensorSpec, bank: TensorSpec, slides: Slides) -> Kernel:
    shape = (*slid_shape(images.dims, slides)[:3], bank.dims[3])

    def run(x: Array, filters: Array) -> Array:
        y, weights = np.empty(shape, x.dtype), _rows(filters)
        for chunk in _chunks(x.shape, slides, x.itemsize):
            np.matmul(_matrix(x[chunk], slides), weights, out=_rows(y[chunk]))
        return y

    return run


@planner
def conv2d_input(*_: TensorSpec, slides: Slides, shape: Ints) -> Kernel:
    def run(g: Array, filters: Array) -> Array:
        x = np.empty(shape, g.dtype)
        for chunk in _chunks(shape, slides, g.itemsize):
            patches = _rows(g[chunk]) @ filters.mT
            patches = patches.reshape(*filters.shape[:2], *g[chunk].shape[:3], shape[3])
            x[chunk] = _fold(patches, slides, x[chunk].shape)
        return x

    return run


@planner
def conv2d_filters(*_: TensorSpec, slides: Slides, shape: Ints) -> Kernel:
    def run(x: Array, g: Array) -> Array:
        filters = np.zeros(shape, g.dtype)
        total = _rows(filters)
        for chunk in _chunks(x.shape, slides, x.itemsize):
            total += _matrix(x[chunk], slides).T @ _rows(g[chunk])
        return filters

    return run


@planner
def patches(x: TensorSpec, slides: Slides) -> Kernel:
    return lambda x: np.ascontiguousarray(_patches(x, slides))


@planner
def fold(patches: TensorSpec, slides: Slides, shape: Ints) -> Kernel:
    return functools.partial(_fold, slides=slides, shape=shape)
