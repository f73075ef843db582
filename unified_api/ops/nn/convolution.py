"""Convolution and pooling of batches of images.

Both slide a window over each image. The public functions accept two layouts and several forms of
strides and padding. The ops see only the layout NHWC, which is `(batch, height, width, channels)`,
and a `Slide` for each of the two axes of an image, in which the padding is explicit.

A *cell* is one entry of the window. The *patches* of a batch of images hold the pixel under each
cell at each position of the window. Their shape is
`(window height, window width, batch, output height, output width, channels)`.
"""

from typing import Any, TypeAlias

import numpy as np

from unified_api.core import Data, Ints, Op, Sizes, Tensor, TensorSpec, current, dtypes
from unified_api.errors import ArgumentError, ShapeError
from unified_api.ops.arranging import pad, split
from unified_api.ops.inference import demand, transposed, typed
from unified_api.ops.manipulation import concat, expand_dims, permute_op, reshape
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import sum_op, widened
from unified_api.ops.shapes import as_int
from unified_api.ops.tensor.conversion import cast, promote

# How a window slides along one axis: (size, stride, dilation, padding before, padding after).
# Saved graphs hold it as a plain tuple.
Slide: TypeAlias = tuple[int, int, int, int, int]
Slides: TypeAlias = tuple[Slide, Slide]  # down the image, and across it
Pads: TypeAlias = str | Data  # "VALID", "SAME", an integer, or pairs of integers


def _span(size: int, dilation: int) -> int:
    """Return how many pixels a window covers along an axis, with the gaps between its cells."""
    return (size - 1) * dilation + 1


def output_length(length: int, slide: Slide) -> int:
    """Return how many positions the window takes along an axis of this length."""
    size, stride, dilation, before, after = slide
    return max((before + length + after - _span(size, dilation)) // stride + 1, 0)


def output_shape(shape: tuple[int, ...], slides: Slides) -> tuple[int, ...]:
    """Return the NHWC shape that has one pixel for each position of the window over `shape`."""
    batch, *lengths, channels = shape
    return (batch, *map(output_length, lengths, slides), channels)


def _is_valid(slide: Slide) -> bool:
    # NumPy's kernels compute memory strides from these, so a negative number would reach outside
    # the array.
    size, stride, dilation, before, after = slide
    return min(size, stride, dilation) > 0 and min(before, after) >= 0


def _infer_pool(x: TensorSpec, slides: Slides) -> TensorSpec:
    fits = x.rank == 4 and all(map(_is_valid, slides))
    demand(fits, f"a window cannot slide over shape {x.shape} by {slides}")
    return x.with_shape(output_shape(x.dims, slides))


def _infer_max_pool(x: TensorSpec, slides: Slides) -> TensorSpec:
    return _infer_pool(typed(x, among=dtypes.REAL), slides)


def _infer_max_pool_backward(
    g: TensorSpec, x: TensorSpec, y: TensorSpec, slides: Slides
) -> TensorSpec:
    demand(g.dims == y.dims == _infer_pool(x, slides).dims, f"{g} and {y} are not pooled from {x}")
    return typed(x, g, y, among=dtypes.FLOATING)


def _infer_patches(x: TensorSpec, slides: Slides) -> TensorSpec:
    window_shape = [size for size, *_ in slides]
    return x.with_shape((*window_shape, *_infer_pool(x, slides).dims))


def _infer_fold(patches: TensorSpec, slides: Slides, shape: Ints) -> TensorSpec:
    typed(patches, among=dtypes.NUMERIC)
    return transposed(patches, shape, lambda x: _infer_patches(x, slides))


def _infer_conv(x: TensorSpec, filters: TensorSpec, slides: Slides) -> TensorSpec:
    *window_shape, batch, height, width, in_channels = _infer_patches(x, slides).dims
    fits = filters.dims[:-1] == (*window_shape, in_channels)
    demand(fits, f"{filters} does not fit {x} and {slides}")
    out_channels = filters.dims[-1]
    return typed(x, filters, among=dtypes.WIDE).with_shape((batch, height, width, out_channels))


def _infer_conv_input(
    g: TensorSpec, filters: TensorSpec, slides: Slides, shape: Ints
) -> TensorSpec:
    return transposed(g, shape, lambda x: _infer_conv(x, filters, slides))


def _infer_conv_filters(x: TensorSpec, g: TensorSpec, slides: Slides, shape: Ints) -> TensorSpec:
    return transposed(g, shape, lambda filters: _infer_conv(x, filters, slides))


_ATTRS = {"slides": Slides}
# A transpose is told the shape of its result, since with a stride, images of several sizes give
# outputs of the same size.
_TRANSPOSE_ATTRS = {"slides": Slides, "shape": Ints}

# `conv2d(x, filters)`, and its transposes in `x` and in `filters`, where `g` has the shape of the
# convolution's result. The gradients of each of the three ops are the other two.
conv_op = Op("conv2d", _infer_conv, attrs=_ATTRS, bilinear=True)
conv_input_op = Op("conv2d_input", _infer_conv_input, attrs=_TRANSPOSE_ATTRS, bilinear=True)
conv_filters_op = Op("conv2d_filters", _infer_conv_filters, attrs=_TRANSPOSE_ATTRS, bilinear=True)
# `patches(x)` gives the patches, with 0 for padding. Its transpose `fold` adds them into images.
patches_op = Op("patches", _infer_patches, attrs=_ATTRS, linear=True)
fold_op = Op("fold", _infer_fold, attrs=_TRANSPOSE_ATTRS, linear=True)
max_pool_op = Op("max_pool", _infer_max_pool, attrs=_ATTRS)
# `max_pool_backward(g, x, y)` is the cotangent of `x`, for the cotangent `g` of `y = max_pool(x)`.
# It is linear in `g`, and piecewise constant in `x` and `y`.
max_pool_backward_op = Op("max_pool_backward", _infer_max_pool_backward, attrs=_ATTRS)


@deferrable
def conv2d(
    x: Data,
    filters: Data,
    strides: Sizes = 1,
    padding: Pads = "VALID",
    data_format: str = "NHWC",
    dilations: Sizes = 1,
    *,
    groups: int = 1,
) -> Tensor:
    """Convolve a batch of images with a bank of filters.

    As in other libraries for neural networks, the filters are not flipped. The layouts differ from
    PyTorch's: pass its images with `data_format="NCHW"`, and its weight as
    `ua.permute_dims(weight, (2, 3, 1, 0))`. Add any bias to the result yourself.

    Args:
        x: Images of shape `(batch, height, width, channels)`, or for "NCHW" of shape
            `(batch, channels, height, width)`.
        filters: A tensor of shape `(height, width, channels // groups, out_channels)`, for either
            layout of the images.
        strides: The step between positions of the window. It is an integer, `(height, width)`, or
            four integers in the order of `data_format`, with 1 for the batch and the channels.
        padding: The zeros to put around each image. "VALID" is none. "SAME" is enough to give
            `ceil(size / stride)` outputs, with any odd pixel at the bottom or the right. Otherwise
            it is an integer, `(height, width)` or `((top, bottom), (left, right))`.
        data_format: "NHWC" or "NCHW", the layout of `x` and of the result.
        dilations: The step between the pixels that a filter reads, in the forms of `strides`.
        groups: The number of independent convolutions that the input and output channels are split
            among. With one group for each input channel, the convolution is depthwise.

    Returns:
        Images with `out_channels` channels, in the operands' common dtype, or float64 for integers.
        An axis of `n` pixels, padding included, gives
        `(n - dilation * (filter_size - 1) - 1) // stride + 1` pixels.

    Raises:
        ShapeError: An operand does not have four axes, the filters do not fit the channels, or a
            filter is larger than the padded image.
        ArgumentError: An option is malformed, or `groups` does not divide the channels of `x`.

    Example:
        >>> ua.nn.conv2d(np.ones((8, 28, 28, 1)), np.ones((3, 3, 1, 16)), 2, "SAME").shape
        (8, 14, 14, 16)
    """
    x, filters = promote("conv2d", x, filters, inexact=True)
    images = _to_nhwc("conv2d", x, data_format)
    dims = filters.spec.dims
    group_channels = _channels_per_group("conv2d", images.shape[-1], groups)
    if not _are_filters(dims) or dims[-2] != group_channels or dims[-1] % groups:
        rule = f"; out_channels must be a multiple of the {groups} groups" if groups > 1 else ""
        raise ShapeError(
            f"conv2d: {data_format} images of shape {x.shape} need filters of shape "
            f"(height, width, {group_channels}, out_channels), got {dims}{rule}"
        )
    window_shape = dims[:2]
    slides = _make_slides("conv2d", images, window_shape, strides, dilations, padding, data_format)
    images, filters = widened(images), widened(filters)
    if groups > 1 and group_channels == 1:
        y = _depthwise_conv(images, filters, groups, slides)
    else:
        y = _apply_by_group(conv_op, images, filters, groups, slides=slides)
    return _from_nhwc(cast(y, x.dtype), data_format)


def _depthwise_conv(images: Tensor, filters: Tensor, groups: int, slides: Slides) -> Tensor:
    """Convolve each channel by itself, which needs only an elementwise product and a sum."""
    *window_shape, _, out_channels = filters.shape
    # The three axes of size 1 broadcast over the batch and the positions of the window.
    weights = reshape(filters, (*window_shape, 1, 1, 1, groups, out_channels // groups))
    terms = expand_dims(patches_op(images, slides=slides), -1) * weights
    totals = sum_op(terms, axes=(0, 1), keepdims=False)
    return reshape(totals, (*totals.shape[:-2], out_channels))


@deferrable
def conv_transpose2d(
    x: Data,
    filters: Data,
    strides: Sizes = 1,
    padding: Pads = 0,
    data_format: str = "NHWC",
    dilations: Sizes = 1,
    *,
    groups: int = 1,
    output_padding: Sizes = 0,
) -> Tensor:
    """Apply the transpose of `conv2d` with the same filters and options, which enlarges images.

    Each pixel of `x` adds a scaled copy of the filters to the result. The layouts differ from
    PyTorch's: pass its images with `data_format="NCHW"`, and its weight as
    `ua.permute_dims(weight, (2, 3, 1, 0))`.

    Args:
        x: Images of shape `(batch, height, width, channels)`, or for "NCHW" of shape
            `(batch, channels, height, width)`.
        filters: A tensor of shape `(height, width, out_channels // groups, channels)`.
        strides: The step in the result between the copies of the filters. It is an integer,
            `(height, width)`, or four integers in the order of `data_format`, with 1 for the batch
            and the channels.
        padding: The pixels to cut from the edges of the result. It is an integer,
            `(height, width)`, `((top, bottom), (left, right))`, or "VALID" for none. "SAME" is not
            accepted.
        data_format: "NHWC" or "NCHW", the layout of `x` and of the result.
        dilations: The step between the pixels that a filter writes, in the forms of `strides`.
        groups: The number of independent convolutions that the channels are split among.
        output_padding: How many more pixels the result has at the bottom and at the right, as an
            integer or `(height, width)`. It chooses among the sizes that a strided `conv2d` maps to
            the size of `x`.

    Returns:
        Images with `out_channels` channels, in the operands' common dtype, or float64 for integers.
        An axis of `n` pixels gives `(n - 1) * stride + dilation * (filter_size - 1) + 1` pixels,
        less the padding of both edges, plus `output_padding`.

    Raises:
        ShapeError: An operand does not have four axes, the filters do not fit the channels, the
            images have no pixels, or the padding would leave none.
        ArgumentError: An option is malformed, or `groups` does not divide the channels of `x`.

    Example:
        >>> ua.nn.conv_transpose2d(np.ones((8, 14, 14, 16)), np.ones((4, 4, 3, 16)), 2, 1).shape
        (8, 28, 28, 3)
    """
    name = "conv_transpose2d"
    x, filters = promote(name, x, filters, inexact=True)
    images = _to_nhwc(name, x, data_format)
    batch, *lengths, channels = images.shape
    dims = filters.spec.dims
    _channels_per_group(name, channels, groups)  # only as a check
    if not _are_filters(dims) or dims[-1] != channels or 0 in lengths:
        raise ShapeError(
            f"{name}: {data_format} images of shape {x.shape} need at least one pixel, and filters "
            f"of shape (height, width, out_channels // groups, {channels}); got {dims}"
        )
    *window_shape, group_out_channels, _ = dims
    stride_pair = _as_pair(name, "strides", strides, data_format)
    dilation_pair = _as_pair(name, "dilations", dilations, data_format)
    extra_pair = _as_pair(name, "output_padding", output_padding, data_format, minimum=0)
    pads = _explicit_padding(name, padding, accepted_words='"VALID"')

    # Transpose a convolution that has no padding, and then crop its full result.
    slides, full_lengths, crops = [], [], []
    for axis, (before, after) in enumerate(pads):
        size, stride, dilation = window_shape[axis], stride_pair[axis], dilation_pair[axis]
        full_length = (lengths[axis] - 1) * stride + _span(size, dilation)
        slides.append((size, stride, dilation, 0, 0))
        full_lengths.append(full_length)
        crops.append(slice(before, full_length + extra_pair[axis] - after))
    if any(crop.stop <= crop.start for crop in crops):
        raise ShapeError(
            f"{name}: padding {padding!r} leaves nothing of {tuple(full_lengths)} pixels; pad less"
        )
    shape = (batch, *full_lengths, group_out_channels)
    images, filters = widened(images), widened(filters)
    y = _apply_by_group(conv_input_op, images, filters, groups, slides=tuple(slides), shape=shape)
    if any(extra_pair):
        extra_rows, extra_columns = extra_pair
        y = pad(y, [(0, 0), (0, extra_rows), (0, extra_columns), (0, 0)])
    rows, columns = crops
    return _from_nhwc(cast(y[:, rows, columns], x.dtype), data_format)


def _are_filters(dims: Ints) -> bool:
    """Return whether a shape has the four axes of filters, and a window that is not empty."""
    return len(dims) == 4 and 0 not in dims[:2]


def _channels_per_group(name: str, channels: int, groups: int) -> int:
    """Return `channels // groups`, after checking that the groups divide the channels."""
    if as_int(name, "groups", groups) < 1 or channels % groups:
        raise ArgumentError(f"{name}: {channels} channels cannot be split into {groups} groups")
    return channels // groups


def _apply_by_group(op: Op, images: Tensor, filters: Tensor, groups: int, **attrs: Any) -> Tensor:
    """Split both operands along their last axes, apply `op` to each pair, and join the results."""
    if groups == 1:
        return op(images, filters, **attrs)
    pairs = zip(split(images, groups, axis=3), split(filters, groups, axis=3))
    return concat([op(*pair, **attrs) for pair in pairs], axis=3)


@deferrable
def avg_pool(
    x: Data, ksize: Sizes, strides: Sizes = None, padding: Pads = "VALID", data_format: str = "NHWC"
) -> Tensor:
    """Return the mean of each window of pixels, for each channel of a batch of images.

    Padding does not count toward a mean. PyTorch does that only with `count_include_pad=False`.

    Args:
        x: Images of shape `(batch, height, width, channels)`, or for "NCHW" of shape
            `(batch, channels, height, width)`. Integers become float64.
        ksize: The size of the window. It is an integer, `(height, width)`, or four integers in the
            order of `data_format`, with 1 for the batch and the channels.
        strides: The step between positions of the window, in the same forms. The default is
            `ksize`, so that the windows do not overlap.
        padding: How far a window may reach outside the image. "VALID" is not at all. "SAME" is
            enough to give `ceil(size / stride)` outputs, with any odd pixel at the bottom or the
            right. It may also be an integer, `(height, width)` or `((top, bottom), (left, right))`.
        data_format: "NHWC" or "NCHW", the layout of `x` and of the result.

    Returns:
        Images in which an axis of `n` pixels, padding included, has `(n - ksize) // stride + 1`.

    Raises:
        ShapeError: `x` does not have four axes, or the window is larger than the padded image.
        ArgumentError: An option is malformed, or a window would hold nothing but padding.

    Example:
        >>> ua.nn.avg_pool(np.arange(8.0).reshape(1, 2, 4, 1), 2)[0, :, :, 0]
        Tensor([[2.5, 4.5]], dtype=float64)
    """
    (x,) = promote("avg_pool", x, inexact=True)
    images = widened(_to_nhwc("avg_pool", x, data_format))
    slides = _make_pool_slides("avg_pool", images, ksize, strides, padding, data_format)
    totals = sum_op(patches_op(images, slides=slides), axes=(0, 1), keepdims=False)
    rows_inside, columns_inside = _cells_inside_by_axis(images.shape, slides)
    pixel_counts = np.outer(rows_inside.sum(0), columns_inside.sum(0))
    divisors = current().constant(pixel_counts[:, :, None].astype(images.dtype))
    return _from_nhwc(cast(totals / divisors, x.dtype), data_format)


@deferrable
def max_pool(
    x: Data, ksize: Sizes, strides: Sizes = None, padding: Pads = "VALID", data_format: str = "NHWC"
) -> Tensor:
    """Return the largest value in each window of pixels, for each channel of a batch of images.

    Padding never wins, and a NaN always does. Tied pixels share the gradient evenly, whereas
    PyTorch gives all of it to one pixel.

    Args:
        x: Images of shape `(batch, height, width, channels)`, or for "NCHW" of shape
            `(batch, channels, height, width)`. The result has their dtype.
        ksize: The size of the window. It is an integer, `(height, width)`, or four integers in the
            order of `data_format`, with 1 for the batch and the channels.
        strides: The step between positions of the window, in the same forms. The default is
            `ksize`, so that the windows do not overlap.
        padding: How far a window may reach outside the image. "VALID" is not at all. "SAME" is
            enough to give `ceil(size / stride)` outputs, with any odd pixel at the bottom or the
            right. It may also be an integer, `(height, width)` or `((top, bottom), (left, right))`.
        data_format: "NHWC" or "NCHW", the layout of `x` and of the result.

    Returns:
        Images in which an axis of `n` pixels, padding included, has `(n - ksize) // stride + 1`.

    Raises:
        ShapeError: `x` does not have four axes, or the window is larger than the padded image.
        ArgumentError: An option is malformed, or a window would hold nothing but padding.
        DTypeError: `x` is boolean or complex.

    Example:
        >>> ua.nn.max_pool(np.arange(8).reshape(1, 2, 4, 1), 2)[0, :, :, 0]
        Tensor([[5, 7]], dtype=int64)
    """
    (x,) = promote("max_pool", x)
    images = widened(_to_nhwc("max_pool", x, data_format))
    slides = _make_pool_slides("max_pool", images, ksize, strides, padding, data_format)
    return _from_nhwc(cast(max_pool_op(images, slides=slides), x.dtype), data_format)


def inside_image(shape: tuple[int, ...], slides: Slides) -> Tensor:
    """Return a mask that is false on padding, for the patches of NHWC images of this shape."""
    rows, columns = _cells_inside_by_axis(shape, slides)
    return current().constant(rows[:, None, None, :, None, None] & columns[:, None, None, :, None])


def _cells_inside_by_axis(shape: tuple[int, ...], slides: Slides) -> list[np.ndarray]:
    """Return a mask for the height and a mask for the width of NHWC images of this shape.

    In each mask, the entry `[cell, position]` says whether that cell of the window is on a pixel,
    and not on padding, when the window is at that position.
    """
    _, *lengths, _ = shape
    masks = []
    for length, slide in zip(lengths, slides):
        size, stride, dilation, before, _ = slide
        window_starts = np.arange(output_length(length, slide)) * stride - before
        pixels = np.arange(size)[:, None] * dilation + window_starts
        masks.append((pixels >= 0) & (pixels < length))
    return masks


def _to_nhwc(name: str, x: Tensor, data_format: str) -> Tensor:
    """Return the images in the layout NHWC, after checking their rank and `data_format`."""
    if data_format not in ("NHWC", "NCHW"):
        raise ArgumentError(f'{name}: data_format must be "NHWC" or "NCHW", got {data_format!r}')
    if len(x.spec.dims) != 4:
        raise ShapeError(
            f"{name}: {data_format} images have 4 axes, got shape {x.shape}; add the batch or "
            "channel axis with expand_dims"
        )
    return x if data_format == "NHWC" else permute_op(x, axes=(0, 2, 3, 1))


def _from_nhwc(y: Tensor, data_format: str) -> Tensor:
    return y if data_format == "NHWC" else permute_op(y, axes=(0, 3, 1, 2))


def _make_pool_slides(
    name: str, images: Tensor, ksize: Any, strides: Any, padding: Any, data_format: str
) -> Slides:
    """Return the slides for a pooling's options, after checking that every window holds a pixel."""
    window_shape = _as_pair(name, "ksize", ksize, data_format)
    strides = window_shape if strides is None else strides
    slides = _make_slides(
        name, images, window_shape, strides, dilations=1, padding=padding, data_format=data_format
    )
    for is_inside in _cells_inside_by_axis(images.shape, slides):
        if not is_inside.any(axis=0).all():
            raise ArgumentError(
                f"{name}: with padding {padding!r}, a window of {window_shape} would hold no "
                "pixel; pad less"
            )
    return slides


def _make_slides(
    name: str,
    images: Tensor,
    window_shape: Ints,
    strides: Any,
    dilations: Any,
    padding: Any,
    data_format: str,
) -> Slides:
    """Return the slides for a user's options, which follow `data_format`. `images` are NHWC."""
    strides = _as_pair(name, "strides", strides, data_format)
    dilations = _as_pair(name, "dilations", dilations, data_format)
    lengths = images.spec.dims[1:3]
    spans = tuple(map(_span, window_shape, dilations))
    if isinstance(padding, str) and padding.upper() == "SAME":
        pads = list(map(_same_padding, lengths, spans, strides))
    else:
        pads = _explicit_padding(name, padding, accepted_words='"VALID", "SAME"')
        if any(span > length + sum(pair) for span, length, pair in zip(spans, lengths, pads)):
            raise ShapeError(
                f"{name}: a window of {spans} pixels does not fit in {data_format} images of "
                f'{lengths} with padding {padding!r}; use a smaller window or padding="SAME"'
            )
    down, across = ((window_shape[i], strides[i], dilations[i], *pads[i]) for i in range(2))
    return down, across


def _same_padding(length: int, span: int, stride: int) -> tuple[int, int]:
    """Return the padding before and after an axis that gives `ceil(length / stride)` outputs."""
    pixels_in_last_stride = (length - 1) % stride + 1
    total = max(span - pixels_in_last_stride, 0)
    before = total // 2
    return before, total - before


def _as_pair(
    name: str, argument: str, value: Any, data_format: str, minimum: int = 1
) -> tuple[int, int]:
    """Return an option such as `strides` as `(height, width)`, from one, two or four integers."""
    given = value if isinstance(value, list | tuple) else [value]
    numbers = [as_int(name, argument, n) for n in given]
    if len(numbers) == 4:
        by_axis = dict(zip(data_format, numbers))
        if by_axis["N"] == by_axis["C"] == 1:
            numbers = [by_axis["H"], by_axis["W"]]
    if len(numbers) not in (1, 2) or min(numbers) < minimum:
        kind = "a positive integer" if minimum > 0 else "an integer that is not negative"
        raise ArgumentError(
            f"{name}: {argument} must be {kind}, (height, width), or four integers in the order "
            f"{data_format} with 1 for N and C; got {value!r}"
        )
    return numbers[0], numbers[-1]


def _explicit_padding(name: str, padding: Any, accepted_words: str) -> list[tuple[int, int]]:
    """Return any padding but "SAME" as `[(top, bottom), (left, right)]`.

    `accepted_words` lists the strings that the caller accepts, for the error message.
    """

    def twice_if_single(value: Any) -> Any:
        return value if isinstance(value, list | tuple) else (value, value)

    if not isinstance(padding, str):
        pads = [
            [as_int(name, "padding", n) for n in twice_if_single(axis_padding)]
            for axis_padding in twice_if_single(padding)
        ]
        if len(pads) == 2 and all(len(pair) == 2 and min(pair) >= 0 for pair in pads):
            return [(before, after) for before, after in pads]
    elif padding.upper() == "VALID":
        return [(0, 0), (0, 0)]
    raise ArgumentError(
        f"{name}: padding must be {accepted_words}, an integer or ((top, bottom), (left, right)), "
        f"with no negative number; got {padding!r}"
    )
