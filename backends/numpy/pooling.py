"""Max pooling and its gradient on NumPy, a few images at a time, in loops over contiguous memory.

Images have the shape `(count, height, width, channels)`. A *cell* is one pixel of the window. As
the window slides, a cell sees a strided view of the images, and NumPy is slow on such views.

So the pixels are first copied into *planes*. With strides of 2, for example, the four planes are
`padded[:, i::2, j::2]` for `i` and `j` of 0 and 1. Each cell then sees a single plane at some
shift, which is a contiguous *run* of that plane once it is flattened. A maximum over the cells'
runs pools all the images at once. It also computes a *margin* of meaningless results at the end of
each row and image, which is dropped.

`slides` gives `(size, stride, dilation, padding before, padding after)` for each of the two axes.
"""

import itertools
import math
from collections.abc import Iterator
from typing import final

import numpy as np

from unified_api.backends.numpy.kernels import planner
from unified_api.core import Array, Kernel, TensorSpec, dtypes
from unified_api.ops.nn.convolution import Slide, Slides, output_length, output_shape

_PLANE_BYTES = 1 << 17  # for each plane of one chunk of images, so that all stay in the cache
_MAX_CELLS = 255  # the gradient counts the tied cells of a window in one byte
# If a plane is more than this many times the size of its results, the margin wastes the gain.
_MAX_PLANE_RATIO = 3


@final
class _PlaneAxis:
    """How the pixels along one axis of an image are divided among the planes.

    Attributes:
        result_length: The number of positions of the window.
        plane_length: The length of a plane, which is that of the results and their margin.
        slices: For each plane, a slice of the plane and the slice of the image that it holds. The
            remainder of the plane stands for padding.
        covers_image: Whether every pixel is in some plane.
        cells: For each cell, the index of the plane that it sees, and its shift in that plane.
    """

    def __init__(self, length: int, slide: Slide) -> None:
        size, stride, _, padding_before, _ = slide
        self.result_length = output_length(length, slide)
        self.plane_length = self.result_length + (size - 1) // stride
        self.slices: list[tuple[slice, slice]] = []
        for remainder in range(min(size, stride)):
            # Element `i` of this plane is pixel `i * stride + offset`, if that is in the image.
            offset = remainder - padding_before
            first = max(-(offset // stride), 0)
            pixels = range(first * stride + offset, length, stride)
            pixels = pixels[: max(self.plane_length - first, 0)]
            in_plane = slice(first, first + len(pixels))
            self.slices.append((in_plane, slice(pixels.start, pixels.stop, stride)))
        self.covers_image = sum(part.stop - part.start for part, _ in self.slices) == length
        self.cells = [(i % stride, i // stride) for i in range(size)]


@final
class _PlaneLayout:
    """The layout of the planes for images of one shape.

    Attributes:
        covers_images: Whether every pixel is in some plane.
        is_unshifted: For each cell, whether its run starts at the start of its plane.
        is_worthwhile: Whether this method applies, and should be quicker than the op's definition.
    """

    def __init__(self, x: TensorSpec, slides: Slides) -> None:
        self._image_count, height, width, channels = x.dims
        self._dtype = x.dtype
        self._rows = rows = _PlaneAxis(height, slides[0])
        self._columns = columns = _PlaneAxis(width, slides[1])

        image_shape = (rows.plane_length, columns.plane_length, channels)
        images_that_fit = max(_PLANE_BYTES // (math.prod(image_shape) * x.dtype.itemsize), 1)
        self._chunk_size = min(images_that_fit, self._image_count)
        self._plane_shape = (self._chunk_size, *image_shape)
        # For each cell, the two indices of its plane, and where its run starts in that plane.
        self._cells = [
            (i, j, (down * columns.plane_length + across) * channels)
            for (i, down), (j, across) in itertools.product(rows.cells, columns.cells)
        ]
        starts = [start for _, _, start in self._cells]
        self._run_length = math.prod(self._plane_shape) - max(starts)

        self.covers_images = rows.covers_image and columns.covers_image
        self.is_unshifted = [start == 0 for start in starts]
        plane_area = rows.plane_length * columns.plane_length
        plane_ratio = plane_area / (rows.result_length * columns.result_length)
        self.is_worthwhile = len(self._cells) <= _MAX_CELLS and plane_ratio <= _MAX_PLANE_RATIO

    def chunks(self) -> Iterator[slice]:
        """Split the batch into slices of as many images as the planes hold."""
        step = self._chunk_size
        return (slice(start, start + step) for start in range(0, self._image_count, step))

    def new_image_planes(self, fill: float) -> tuple[Array, list[Array]]:
        """Return new planes for a chunk of images, and the run of them that each cell sees."""
        plane_counts = len(self._rows.slices), len(self._columns.slices)
        planes = np.full((*plane_counts, *self._plane_shape), fill, self._dtype)
        flat = planes.reshape(*plane_counts, -1)
        return planes, [flat[i, j, start : start + self._run_length] for i, j, start in self._cells]

    def new_result_plane(self, fill: float) -> tuple[Array, Array]:
        """Return two views of a new plane: the results without their margin, and its run."""
        plane = np.full(self._plane_shape, fill, self._dtype)
        results = plane[:, : self._rows.result_length, : self._columns.result_length]
        return results, plane.ravel()[: self._run_length]

    def matching_views(self, planes: Array, images: Array) -> Iterator[tuple[Array, Array]]:
        """For each plane, yield a view of it and a view of the same pixels in the images."""
        for i, (rows, image_rows) in enumerate(self._rows.slices):
            for j, (columns, image_columns) in enumerate(self._columns.slices):
                in_plane = planes[i, j, : len(images), rows, columns]
                yield in_plane, images[:, image_rows, image_columns]


def _plan_layout(x: TensorSpec, slides: Slides) -> _PlaneLayout | None:
    """Return the layout of the planes, or `None` if the op should run as its definition."""
    if not x.large or x.dtype not in (dtypes.float32, dtypes.float64):
        return None
    if 0 in output_shape(x.dims, slides) or any(dilation > 1 for _, _, dilation, *_ in slides):
        return None
    layout = _PlaneLayout(x, slides)
    return layout if layout.is_worthwhile else None


def _copy_images(target: Array, source: Array) -> None:
    """Copy the source's images over the first images of the target."""
    target = target[: len(source)]
    if source.strides[-1] == target.strides[-1] == source.itemsize:
        # Each pixel moves as one item, since NumPy's inner loop is slow over a few channels.
        pixel = f"V{source.shape[-1] * source.itemsize}"
        target, source = target.view(pixel), source.view(pixel)
    target[...] = source


@planner
def max_pool(x_spec: TensorSpec, slides: Slides) -> Kernel | None:
    layout = _plan_layout(x_spec, slides)
    if layout is None:
        return None

    def run(x: Array) -> Array:
        y = np.empty(output_shape(x.shape, slides), x.dtype)
        planes, cell_runs = layout.new_image_planes(-math.inf)
        results, maxima = layout.new_result_plane(0)
        for chunk in layout.chunks():
            for in_plane, pixels in layout.matching_views(planes, x[chunk]):
                _copy_images(in_plane, pixels)
            np.maximum(cell_runs[0], cell_runs[-1], out=maxima)
            for cell_run in cell_runs[1:-1]:
                np.maximum(maxima, cell_run, out=maxima)
            _copy_images(y[chunk], results[: len(y[chunk])])
        return y

    return run


@planner
def max_pool_backward(
    g_spec: TensorSpec, x_spec: TensorSpec, y_spec: TensorSpec, slides: Slides
) -> Kernel | None:
    """Plan the gradient for the images `x`, from the result `y` and its cotangent `g`.

    The cells that tie for a window's maximum get equal shares of its cotangent.
    """
    layout = _plan_layout(x_spec, slides)
    if layout is None:
        return None
    bits = np.dtype(f"i{x_spec.dtype.itemsize}")
    allocate = np.empty if layout.covers_images else np.zeros

    def run(g: Array, x: Array, y: Array) -> Array:
        gradient = allocate(x.shape, x.dtype)
        # Nothing equals a NaN, so neither the padding nor the margin is ever taken for a maximum.
        planes, cell_runs = layout.new_image_planes(math.nan)
        results, maxima = layout.new_result_plane(math.nan)
        gradient_planes, gradient_runs = layout.new_image_planes(0)
        cotangents, cotangent_run = layout.new_result_plane(0)
        is_maximum = np.empty((len(cell_runs), len(maxima)), bool)
        share, term = np.empty_like(maxima), np.empty_like(maxima)
        for chunk in layout.chunks():
            for in_plane, pixels in layout.matching_views(planes, x[chunk]):
                _copy_images(in_plane, pixels)
            _copy_images(results, y[chunk])
            _copy_images(cotangents, g[chunk])
            for cell_run, mask in zip(cell_runs, is_maximum):
                np.equal(cell_run, maxima, out=mask)
            tie_counts = is_maximum.view(np.uint8).sum(0, np.uint8)
            np.divide(cotangent_run, tie_counts, out=share)
            # Each plane's first cell is unshifted, and overwrites all of it but this tail.
            gradient_planes.reshape(*gradient_planes.shape[:2], -1)[..., len(maxima) :] = 0
            for total, mask, is_first in zip(gradient_runs, is_maximum, layout.is_unshifted):
                # Multiplying the bits by the mask gives 0 even for a share that is not finite.
                np.multiply(share.view(bits), mask, out=(total if is_first else term).view(bits))
                if not is_first:
                    total += term
            for in_plane, pixels in layout.matching_views(gradient_planes, gradient[chunk]):
                _copy_images(pixels, in_plane)
        return gradient

    return run
