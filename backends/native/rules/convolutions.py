"""Rules for convolutions, and for the ops that slide a window over images.

Images have the shape (batch, height, width, channels). Their *patches* are what each cell of the
window sees at each of its positions, with the shape (window rows, window columns, batch, positions
down, positions across, channels). Patches are only a strided view of the padded images, so a
convolution is a matrix product that never copies them, which is known as implicit im2col.

`slides` gives `(size, stride, dilation, padding before, padding after)` for each of the two axes.
"""

import functools
import itertools
import math
import operator
from typing import NamedTuple

from unified_api.backends.native.ir.lazy_arrays import LazyArray, literal
from unified_api.backends.native.ir.rounding import ceil_div
from unified_api.backends.native.rules.products import tiled_product
from unified_api.backends.native.rules.subprograms import run_traced
from unified_api.backends.native.schedule.scheduler import (
    OpSite,
    Scheduler,
    any_dtype_rules,
    arithmetic_rules,
)
from unified_api.core import DType, Ints, Tensor, Tensors
from unified_api.ops.arranging import pad
from unified_api.ops.indexing.reads import slice_axis
from unified_api.ops.manipulation import reshape
from unified_api.ops.nn.convolution import Slide, Slides, output_shape

_FIRST_POSITION_AXIS = 3  # of patches
_MAX_SUMMED_TAPS = 4  # in one expression, where each tap adds a mask
# The gradient for a convolution's images may store their patches if those are at most this many
# times as large as the images and the cotangent together.
_MAX_PATCHES_FACTOR = 4
# With strides of 1, it does so only if margins of zeros would multiply its work by more than this.
_MAX_MARGIN_FACTOR = 4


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


def _patches_of_padded(padded: LazyArray, patches_shape: Ints, slides: Slides) -> LazyArray:
    """Return the patches of images that are in memory with their margins, as a view."""
    (_, row_step, row_dilation, *_), (_, column_step, column_dilation, *_) = slides

    def reindex(strides: Ints) -> tuple[int, Ints]:
        image, row, column, channel = strides
        cell = (row * row_dilation, column * column_dilation)
        position = (row * row_step, column * column_step)
        return 0, (*cell, image, *position, channel)

    return padded.reindexed(patches_shape, reindex)


def _patches(s: Scheduler, images: LazyArray, slides: Slides) -> LazyArray:
    shape = (*[size for size, *_ in slides], *output_shape(images.shape, slides))
    return _patches_of_padded(_padded(s, images, slides), shape, slides)


@any_dtype_rules
def patches(s: Scheduler, site: OpSite, x: LazyArray, slides: Slides) -> LazyArray:
    return _patches(s, x, slides) if x.size else literal(0, x.dtype, site.output.dims)


class _WindowSplit(NamedTuple):
    """How the cells of a window divide along one axis, into *phases* that each have some *taps*.

    Cell `tap * phases + phase` at position `p` is on the same pixel as cell `phase` at position
    `p + tap * shift`. Cells of different phases never share a pixel.
    """

    phases: int
    taps: int  # the most cells that one phase has
    shift: int


def _split_window(slide: Slide) -> _WindowSplit:
    size, stride, dilation, *_ = slide
    common = math.gcd(stride, dilation)
    count = min(stride // common, size)
    return _WindowSplit(count, taps=ceil_div(size, count), shift=dilation // common)


def _new_images(
    s: Scheduler, patches_shape: Ints, slides: Slides, shape: Ints, dtype: DType, written: int
) -> tuple[LazyArray, LazyArray]:
    """Return new images of this `shape`, and their patches of `patches_shape`, to store to.

    The patches may reach past the images. The caller stores `written` elements to different pixels,
    and any other pixel is 0.
    """
    *window_shape, batch, down, across, channels = patches_shape
    lengths, crops = [], []
    for cells, positions, length, slide in zip(window_shape, (down, across), shape[1:], slides):
        _, stride, dilation, before, _ = slide
        lengths.append(max((cells - 1) * dilation + (positions - 1) * stride + 1, before + length))
        crops.append((before, length, 1))
    padded_shape = (batch, *lengths, channels)
    if written == math.prod(padded_shape):
        padded = s.block.allocate(padded_shape, dtype)
    else:
        padded = s.block.materialize(literal(0, dtype, padded_shape), any_layout=False)
    return padded.sliced(((0, batch, 1), *crops)), _patches_of_padded(padded, patches_shape, slides)


@arithmetic_rules
def fold(s: Scheduler, site: OpSite, x: LazyArray, slides: Slides, shape: Ints) -> LazyArray:
    """Lower the transpose of `patches`: add up the cells that share a pixel, and store the sums."""
    if not x.size:
        return literal(0, x.dtype, shape)
    if any(_split_window(slide).taps > 1 for slide in slides):
        (x,) = run_traced(s, _sum_overlaps, x, slides=slides)
    if all(stride == 1 for _, stride, *_ in slides):  # then each position is a pixel
        crops = [(before, n, 1) for n, (*_, before, _) in zip(shape[1:], slides)]
        return x.sliced((0, 0, (0, shape[0], 1), *crops))
    images, targets = _new_images(s, x.shape, slides, shape, x.dtype, written=x.size)
    s.block.store(targets, x)
    return images


def _sum_overlaps(patches: Tensor, slides: Slides) -> Tensors:
    """Return patches with the same fold, but one cell for each phase, and more positions.

    Each round adds up groups of neighbouring taps. So the number of ops grows with the logarithm of
    the window's size, and no array is much larger than the patches.
    """
    for cell_axis, slide in enumerate(slides):
        count, taps, shift = _split_window(slide)
        position_axis = _FIRST_POSITION_AXIS + cell_axis
        positions = patches.shape[position_axis] + (taps - 1) * shift
        while taps > 1:
            group = min(taps, _MAX_SUMMED_TAPS)
            taps = ceil_div(taps, group)
            patches = _sum_groups(patches, cell_axis, _WindowSplit(count, taps, shift), group)
            shift *= group
            # The taps that filled up the last group have added positions that hold only zeros.
            needed = min(positions, patches.shape[position_axis])
            patches = slice_axis(patches, position_axis, 0, needed)
    return (patches,)


def _sum_groups(patches: Tensor, cell_axis: int, split: _WindowSplit, group: int) -> Tensor:
    """Add up each `group` neighbouring taps along an axis, which leaves `split.taps` of them."""
    count, taps, shift = split
    before, (cells, *after) = patches.shape[:cell_axis], patches.shape[cell_axis:]
    position_axis = _FIRST_POSITION_AXIS + cell_axis

    def padded(x: Tensor, widths: dict[int, tuple[int, int]]) -> Tensor:
        return pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)])

    whole_groups = padded(patches, {cell_axis: (0, taps * group * count - cells)})
    grouped = reshape(whole_groups, (*before, taps, group, count, *after))
    terms = []
    for tap in range(group):
        term = slice_axis(grouped, cell_axis + 1, tap, tap + 1)
        term = reshape(term, (*before, taps * count, *after))
        terms.append(padded(term, {position_axis: (tap * shift, (group - 1 - tap) * shift)}))
    return functools.reduce(operator.add, terms)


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
) -> LazyArray:
    return _convolve(s, x, filters, slides) if x.size else literal(0, x.dtype, site.output.dims)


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

    Its definition is a product that gives all the patches, and their `fold`. A convolution of the
    cotangent by the flipped filters stores no patches, but also multiplies its margins of zeros.
    """
    if not cotangent.size:
        return literal(0, cotangent.dtype, shape)
    positions = cotangent.shape[1:3]
    is_plain = all(stride == 1 and max(pads) <= (n - 1) * d for n, stride, d, *pads in slides)
    lengths = shape[1:3] if is_plain else list(map(_folded_length, positions, slides))
    margin_factor = math.prod(lengths) / math.prod(positions)
    patches_size = math.prod((*filters.shape[:-1], *cotangent.shape[:-1]))
    patches_factor = patches_size / (cotangent.size + math.prod(shape))
    # Where both methods are wasteful, take the smaller waste.
    may_store_patches = patches_factor <= max(
        _MAX_PATCHES_FACTOR, margin_factor - _MAX_MARGIN_FACTOR
    )
    if may_store_patches and (margin_factor > _MAX_MARGIN_FACTOR or not is_plain):
        return s.decompose(site, cotangent, filters, slides=slides, shape=shape)
    if not is_plain:
        return _convolve_by_phases(s, cotangent, filters, slides, shape)
    down, across = (
        (size, 1, dilation, (size - 1) * dilation - before, (size - 1) * dilation - after)
        for size, _, dilation, before, after in slides
    )
    return _convolve(s, cotangent, _flipped(filters).transposed(), (down, across))


def _flipped(filters: LazyArray) -> LazyArray:
    return filters.sliced(tuple([(n - 1, n, -1) for n in filters.shape[:2]]))


def _folded_length(positions: int, slide: Slide) -> int:
    """Return how many positions one cell of each phase needs, to cover the pixels of all cells."""
    _, taps, shift = _split_window(slide)
    return positions + (taps - 1) * shift


class _PhaseRange(NamedTuple):
    """Some neighbouring phases along one axis, which all have the same number of taps."""

    first: int
    phases: int
    taps: int


def _phase_ranges(slide: Slide) -> list[_PhaseRange]:
    size, *_ = slide
    count = _split_window(slide).phases
    taps, longer = divmod(size, count)
    ranges = _PhaseRange(0, longer, taps + 1), _PhaseRange(longer, count - longer, taps)
    return [x for x in ranges if x.phases]


def _convolve_by_phases(
    s: Scheduler, cotangent: LazyArray, filters: LazyArray, slides: Slides, shape: Ints
) -> LazyArray:
    """Return `conv2d_input` by convolutions with strides of 1, whose channels are the phases."""
    batch, *positions, out_channels = cotangent.shape
    channels = shape[-1]
    down, across = map(_split_window, slides)
    lengths = map(_folded_length, positions, slides)
    patches_shape = (down.phases, across.phases, batch, *lengths, channels)
    images, targets = _new_images(s, patches_shape, slides, shape, cotangent.dtype, written=0)
    cotangent, filters = s.realize(cotangent), s.as_view(filters)
    height, width = filters.shape[:2]

    def by_phases(strides: Ints) -> tuple[int, Ints]:
        """Give filters the axes (taps, taps, output channels, phases, phases, channels)."""
        row, column, channel, out_channel = strides
        return 0, (row * down.phases, column * across.phases, out_channel, row, column, channel)

    for rows, columns in itertools.product(*map(_phase_ranges, slides)):
        phases_shape = (rows.phases, columns.phases, channels)
        part = filters.narrowed(0, rows.first, height - rows.first)
        part = part.narrowed(1, columns.first, width - columns.first)
        part = part.reindexed((rows.taps, columns.taps, out_channels, *phases_shape), by_phases)
        part = s.reshape(_flipped(part), (*part.shape[:3], math.prod(phases_shape)))
        vertical, horizontal = (
            (x.taps, 1, shift, (x.taps - 1) * shift, (x.taps - 1) * shift)
            for x, shift in ((rows, down.shift), (columns, across.shift))
        )
        result = _convolve(s, cotangent, part, (vertical, horizontal))
        result = s.reshape(result, (*result.shape[:3], *phases_shape)).permuted((3, 4, 0, 1, 2, 5))
        starts = (rows.first, columns.first, 0, 0, 0, 0)
        window = tuple([(start, n, 1) for start, n in zip(starts, result.shape)])
        s.block.store(targets.sliced(window), result)
    return images
