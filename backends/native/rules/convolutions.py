"""Rules for convolutions, and for the ops that slide a window over images.

Images have the shape (batch, height, width, channels). Their *patches* are what each cell of the
window sees at each of its positions, with the shape (window rows, window columns, batch, positions
down, positions across, channels). Patches are only a strided view of the padded images, so a
convolution is a matrix product that never copies them, which is known as implicit im2col.

`slides` gives `(size, stride, dilation, padding before, padding after)` for each of the two axes.
"""

import math

from unified_api.backends.native.ir.lazy_arrays import LazyArray, literal
from unified_api.backends.native.rules.products import tiled_product
from unified_api.backends.native.schedule.scheduler import (
    OpSite,
    Scheduler,
    any_dtype_rules,
    arithmetic_rules,
)
from unified_api.core import Ints
from unified_api.ops.nn.convolution import Slides, output_shape


def _padded(s: Scheduler, images: LazyArray, slides: Slides) -> LazyArray:
    """Return a view of the images with their margins of zeros."""
    (*_, top, bottom), (*_, left, right) = slides
    if not (top or bottom or left or right):
        return s.as_view(images)
    batch, height, width, channels = images.shape
    shape = (batch, top + height + bottom, left + width + right, channels)
    result = s.block.materialize(literal(0, images.dtype, shape), any_layout=False)
    s.block.store(result.sliced(((0, batch, 1), (top, height, 1), (left, width, 1))), images)
    return result


def _patches_of_padded(padded: LazyArray, unpadded_shape: Ints, slides: Slides) -> LazyArray:
    """Return the patches of images that are in memory with their margins, as a view."""
    (rows, row_step, row_dilation, *_), (columns, column_step, column_dilation, *_) = slides

    def reindex(strides: Ints) -> tuple[int, Ints]:
        image, row, column, channel = strides
        cell = (row * row_dilation, column * column_dilation)
        position = (row * row_step, column * column_step)
        return 0, (*cell, image, *position, channel)

    return padded.reindexed((rows, columns, *output_shape(unpadded_shape, slides)), reindex)


def _patches(s: Scheduler, images: LazyArray, slides: Slides) -> LazyArray:
    return _patches_of_padded(_padded(s, images, slides), images.shape, slides)


@any_dtype_rules
def patches(s: Scheduler, site: OpSite, x: LazyArray, slides: Slides) -> LazyArray:
    return _patches(s, x, slides) if x.size else literal(0, x.dtype, site.output.dims)


@arithmetic_rules
def fold(
    s: Scheduler, site: OpSite, x: LazyArray, slides: Slides, shape: Ints
) -> LazyArray | list[LazyArray] | None:
    """Lower the transpose of `patches`, as one store if windows neither overlap nor are padded."""
    for size, stride, dilation, before, after in slides:
        overlaps = stride <= (size - 1) * dilation
        if overlaps or before or after:
            return s.decompose(site, x, slides=slides, shape=shape)
    covers_every_pixel = x.size == math.prod(shape)
    if covers_every_pixel:
        result = s.block.allocate(shape, x.dtype)
    else:
        result = s.block.mutable_copy(literal(0, x.dtype, shape))
    s.block.store(_patches_of_padded(result, shape, slides), x)
    return result


def _as_matrix(s: Scheduler, x: LazyArray) -> LazyArray:
    """Return a view of filters or images, with their first three axes merged into rows."""
    *rows, channels = x.shape
    return s.as_view(s.reshape(x, (math.prod(rows), channels)))


def _convolve(s: Scheduler, images: LazyArray, filters: LazyArray, slides: Slides) -> LazyArray:
    """Return a convolution, as the matrix product of the images' patches and the filters."""
    # The rows are the batch and the positions. The window's cells and the channels are summed.
    matrix = _patches(s, images, slides).permuted((2, 3, 4, 0, 1, 5))
    return tiled_product(s, matrix, _as_matrix(s, filters), summed_axes=3, label="conv2d")


@arithmetic_rules
def conv2d(
    s: Scheduler, site: OpSite, x: LazyArray, filters: LazyArray, slides: Slides
) -> LazyArray | None:
    return _convolve(s, x, filters, slides) if x.size else None


@arithmetic_rules
def conv2d_filters(
    s: Scheduler, site: OpSite, x: LazyArray, cotangent: LazyArray, slides: Slides, shape: Ints
) -> LazyArray:
    """Lower the gradient of a convolution with respect to its filters, whose shape is `shape`."""
    if not x.size or not cotangent.size:
        return literal(0, x.dtype, shape)
    # The rows are the window's cells and the channels. The batch and the positions are summed.
    matrix = _patches(s, x, slides).permuted((0, 1, 5, 2, 3, 4))
    return tiled_product(s, matrix, _as_matrix(s, cotangent), summed_axes=3, label="conv2d")


@arithmetic_rules
def conv2d_input(
    s: Scheduler,
    site: OpSite,
    cotangent: LazyArray,
    filters: LazyArray,
    slides: Slides,
    shape: Ints,
) -> LazyArray | list[LazyArray] | None:
    """Lower the gradient of a convolution with respect to its images, whose shape is `shape`.

    With strides of 1 it is a convolution too, by the flipped filters and with the opposite padding.
    """
    reversed_slides = []
    for size, stride, dilation, before, after in slides:
        reach = (size - 1) * dilation
        if not cotangent.size or stride > 1 or max(before, after) > reach:
            return s.decompose(site, cotangent, filters, slides=slides, shape=shape)
        reversed_slides.append((size, stride, dilation, reach - before, reach - after))
    down, across = reversed_slides
    flipped = filters.sliced(tuple([(n - 1, n, -1) for n in filters.shape[:2]]))
    return _convolve(s, cotangent, flipped.transposed(), (down, across))
