"""Max pooling and its gradient, a few images at a time, in loops that run along memory.

NumPy is slow on the strided view that one cell of the window has of an image. So the pixels are
dealt into *planes*, one for each remainder by the strides. Each cell then sees one plane, shifted,
and so a plain run of it once it is flat. The results get a margin, which is dropped.
"""

import itertools
import math
from collections.abc import Iterator
from typing import final

import numpy as np

from unified_api.backends.numpy.kernels import planner
from unified_api.core import Array, Kernel, TensorSpec, dtypes
from unified_api.ops.nn.convolution import Slide, Slides, positions, slid_shape

_PLANE_BYTES = 1 << 17  # at a time, so that all the planes stay in the cache
_MOST_CELLS = 255  # which a byte can count
_MOST_MARGIN = 3  # the size of a plane over that of the results in it


@final
class _Axis:
    """How one axis of an image is dealt."""

    def __init__(self, length: int, slide: Slide) -> None:
        size, stride, _, before, _ = slide
        self.places = positions(length, slide)
        self.length = self.places + (size - 1) // stride
        self.parts: list[tuple[slice, slice]] = []  # for each plane: where in it, and which pixels
        for remainder in range(min(size, stride)):
            first = max(-((remainder - before) // stride), 0)
            pixels = range(first * stride + remainder - before, length, stride)
            pixels = pixels[: max(self.length - first, 0)]
            inside = slice(first, first + len(pixels))
            self.parts.append((inside, slice(pixels.start, pixels.stop, stride)))
        self.covered = sum(part.stop - part.start for part, _ in self.parts) == length
        self.cells = [(i % stride, i // stride) for i in range(size)]  # a plane, and a shift


@final
class _Planes:
    """The layout of the planes for images of one shape."""

    def __init__(self, x: TensorSpec, slides: Slides) -> None:
        self._rows, self._columns = rows, columns = tuple(map(_Axis, x.dims[1:3], slides))
        self._dtype, self._count, channels = x.dtype, x.dims[0], x.dims[3]
        image = (rows.length, columns.length, channels)
        at_once = max(_PLANE_BYTES // (math.prod(image) * x.dtype.itemsize), 1)
        self._shape = (min(at_once, self._count), *image)
        self._cells = [
            (i, j, (down * columns.length + across) * channels)
            for (i, down), (j, across) in itertools.product(rows.cells, columns.cells)
        ]
        self._run = math.prod(self._shape) - self._cells[-1][2]
        self.covered = rows.covered and columns.covered  # whether each pixel is in a plane
        self.unshifted = [start == 0 for *_, start in self._cells]
        margin = rows.length * columns.length / (rows.places * columns.places)
        self.worthwhile = len(self._cells) <= _MOST_CELLS and margin <= _MOST_MARGIN

    def chunks(self) -> Iterator[slice]:
        return (slice(i, i + self._shape[0]) for i in range(0, self._count, self._shape[0]))

    def for_images(self, fill: float) -> tuple[Array, list[Array]]:
        """New planes, and the run of them that each cell sees."""
        leading = len(self._rows.parts), len(self._columns.parts)
        planes = np.full((*leading, *self._shape), fill, self._dtype)
        flat = planes.reshape(*leading, -1)
        return planes, [flat[i, j, start : start + self._run] for i, j, start in self._cells]

    def for_results(self, fill: float) -> tuple[Array, Array]:
        """Two views of a new plane: without its margin, and as the run that matches the cells'."""
        plane = np.full(self._shape, fill, self._dtype)
        return plane[:, : self._rows.places, : self._columns.places], plane.ravel()[: self._run]

    def pairs(self, planes: Array, images: Array) -> Iterator[tuple[Array, Array]]:
        """For each plane, views of the same pixels in it and in the images."""
        for i, (rows, image_rows) in enumerate(self._rows.parts):
            for j, (columns, image_columns) in enumerate(self._columns.parts):
                part = planes[i, j, : len(images), rows, columns]
                yield part, images[:, image_rows, image_columns]


def _planes(x: TensorSpec, slides: Slides) -> _Planes | None:
    """The layout, unless the op's definition would be as quick."""
    if not x.large or x.dtype not in (dtypes.float32, dtypes.float64):
        return None
    if 0 in slid_shape(x.dims, slides) or any(dilation > 1 for _, _, dilation, *_ in slides):
        return None
    layout = _Planes(x, slides)
    return layout if layout.worthwhile else None


def _copy(target: Array, source: Array) -> None:
    """Copy into the first images. A pixel moves as one item, since a few channels loop slowly."""
    target = target[: len(source)]
    if source.strides[-1] == target.strides[-1] == source.itemsize:
        pixel = f"V{source.shape[-1] * source.itemsize}"
        target, source = target.view(pixel), source.view(pixel)
    target[...] = source


@planner
def max_pool(images: TensorSpec, slides: Slides) -> Kernel | None:
    if (layout := _planes(images, slides)) is None:
        return None

    def run(x: Array) -> Array:
        y = np.empty(slid_shape(x.shape, slides), x.dtype)
        planes, cells = layout.for_images(-math.inf)
        results, peaks = layout.for_results(0)
        for chunk in layout.chunks():
            for part, pixels in layout.pairs(planes, x[chunk]):
                _copy(part, pixels)
            np.maximum(cells[0], cells[-1], out=peaks)
            for cell in cells[1:-1]:
                np.maximum(peaks, cell, out=peaks)
            _copy(y[chunk], results[: len(y[chunk])])
        return y

    return run


@planner
def max_pool_backward(
    _g: TensorSpec, images: TensorSpec, _y: TensorSpec, slides: Slides
) -> Kernel | None:
    if (layout := _planes(images, slides)) is None:
        return None
    bits = np.dtype(f"i{images.dtype.itemsize}")

    def run(g: Array, x: Array, y: Array) -> Array:
        gradient = (np.empty if layout.covered else np.zeros)(x.shape, x.dtype)
        # Nothing equals a NaN, so neither the padding nor the margin is ever chosen.
        planes, cells = layout.for_images(math.nan)
        results, peaks = layout.for_results(math.nan)
        sums, cell_sums = layout.for_images(0)
        cotangents, flat_g = layout.for_results(0)
        chosen = np.empty((len(cells), len(peaks)), bool)
        share, term = np.empty_like(peaks), np.empty_like(peaks)
        for chunk in layout.chunks():
            for part, pixels in layout.pairs(planes, x[chunk]):
                _copy(part, pixels)
            _copy(results, y[chunk])
            _copy(cotangents, g[chunk])
            for cell, mask in zip(cells, chosen):
                np.equal(cell, peaks, out=mask)
            np.divide(flat_g, chosen.view(np.uint8).sum(0, np.uint8), out=share)
            # A plane's first cell is unshifted, and sets all but its tail. The others add to it.
            sums.reshape(*sums.shape[:2], -1)[..., len(peaks) :] = 0
            for total, mask, first in zip(cell_sums, chosen, layout.unshifted):
                # Multiplying the bits makes 0 of an infinity or a NaN that is not chosen.
                np.multiply(share.view(bits), mask, out=(total if first else term).view(bits))
                if not first:
                    total += term
            for part, pixels in layout.pairs(sums, gradient[chunk]):
                _copy(pixels, part)
        return gradient

    return run
