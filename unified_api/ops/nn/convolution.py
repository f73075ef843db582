"""Convolution and pooling of images. The ops see NHWC only, with the padding spelled out."""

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
Slide: TypeAlias = tuple[int, int, int, int, int]
Slides: TypeAlias = tuple[Slide, Slide]
Pads: TypeAlias = str | Data  # "VALID", "SAME", an integer or pairs of them


def output_length(length: int, slide: Slide) -> int:
    """How many places the window takes on an axis of this length."""
    size, stride, dilation, before, after = slide
    return max((length + before + after - (size - 1) * dilation - 1) // stride + 1, 0)


def output_shape(shape: tuple[int, ...], slides: Slides) -> tuple[int, ...]:
    """An NHWC shape with one pixel for each place of the window."""
    return (shape[0], *map(output_length, shape[1:3], slides), shape[3])


def _infer_pool(x: TensorSpec, slides: Slides) -> TensorSpec:
    # NumPy's kernels make strides of these, so a negative one would reach outside the array.
    fits = x.rank == 4 and all(min(slide[:3]) > 0 and min(slide[3:]) >= 0 for slide in slides)
    demand(fits, f"a window cannot slide over shape {x.shape} by {slides}")
    return x.with_shape(output_shape(x.dims, slides))


def _infer_patches(x: TensorSpec, slides: Slides) -> TensorSpec:
    return x.with_shape((slides[0][0], slides[1][0], *_infer_pool(x, slides).dims))


def _infer_conv(x: TensorSpec, filters: TensorSpec, slides: Slides) -> TensorSpec:
    *window, count, height, width, channels = _infer_patches(x, slides).dims
    demand(filters.dims[:-1] == (*window, channels), f"{filters} does not fit {x} and {slides}")
    return typed(x, filters, among=dtypes.WIDE).with_shape((count, height, width, filters.dims[3]))


def _infer_conv_input(
    g: TensorSpec, filters: TensorSpec, slides: Slides, shape: Ints
) -> TensorSpec:
    return transposed(g, shape, lambda x: _infer_conv(x, filters, slides))


def _infer_conv_filters(x: TensorSpec, g: TensorSpec, slides: Slides, shape: Ints) -> TensorSpec:
    return transposed(g, shape, lambda filters: _infer_conv(x, filters, slides))


def _infer_fold(patches: TensorSpec, slides: Slides, shape: Ints) -> TensorSpec:
    typed(patches, among=dtypes.NUMERIC)
    return transposed(patches, shape, lambda x: _infer_patches(x, slides))


def _infer_pool_backward(g: TensorSpec, x: TensorSpec, y: TensorSpec, slides: Slides) -> TensorSpec:
    demand(g.dims == y.dims == _infer_pool(x, slides).dims, f"{g} and {y} are not pooled from {x}")
    return typed(x, g, y, among=dtypes.FLOATING)


_FORTH, _BACK = {"slides": Slides}, {"slides": Slides, "shape": Ints}
# A convolution, and its transposes in each input. The gradients of any one are the other two.
conv_op = Op("conv2d", _infer_conv, attrs=_FORTH, bilinear=True)
conv_input_op = Op("conv2d_input", _infer_conv_input, attrs=_BACK, bilinear=True)
conv_filters_op = Op("conv2d_filters", _infer_conv_filters, attrs=_BACK, bilinear=True)
# What each cell of the window sees, on two new leading axes. Padding is 0. `fold` is its transpose.
patches_op = Op("patches", _infer_patches, attrs=_FORTH, linear=True)
fold_op = Op("fold", _infer_fold, attrs=_BACK, linear=True)
max_pool_op = Op(
    "max_pool", lambda x, slides: _infer_pool(typed(x, among=dtypes.REAL), slides), attrs=_FORTH
)
# The gradient of `y = max_pool(x)`, from `(g, x, y)`. It is linear in `g`, and flat in the others.
max_pool_backward_op = Op("max_pool_backward", _infer_pool_backward, attrs=_FORTH)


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
    """Slide filters of shape `(height, width, in_channels, out_channels)` over a batch of images.

    As in other libraries for neural networks, the filters are not flipped. `strides` and
    `dilations` are an integer, `(height, width)`, or four integers in the order of `data_format`,
    which is "NHWC" or "NCHW". `padding` is "VALID" for none, "SAME" for `ceil(size / stride)`
    outputs with any odd pixel at the end, an integer, or `((top, bottom), (left, right))`.
    With `groups`, the channels fall into so many convolutions, and `in_channels` is that of one.

    >>> ua.nn.conv2d(np.ones((8, 28, 28, 1)), np.ones((3, 3, 1, 16)), 2, "SAME").shape
    (8, 14, 14, 16)
    """
    x, filters = promote("conv2d", x, filters, inexact=True)
    images = _to_nhwc("conv2d", x, data_format)
    dims = filters.spec.dims
    channels = _per_group("conv2d", images.shape[3], groups)
    if len(dims) != 4 or dims[2] != channels or 0 in dims[:2] or dims[3] % groups:
        grouped = f"; out_channels is a multiple of the {groups} groups" if groups > 1 else ""
        raise ShapeError(
            f"conv2d: {data_format} images of shape {x.shape} need filters of shape "
            f"(height, width, {channels}, out_channels), got {dims}{grouped}"
        )
    slides = _slides("conv2d", images, dims[:2], strides, dilations, padding, data_format)
    images, filters = widened(images), widened(filters)
    if groups > 1 and channels == 1:  # each channel by itself, which is no product of matrices
        weights = reshape(filters, (*dims[:2], 1, 1, 1, groups, dims[3] // groups))
        terms = expand_dims(patches_op(images, slides=slides), -1) * weights
        y = reshape(sum_op(terms, axes=(0, 1), keepdims=False), (*terms.shape[2:5], dims[3]))
    else:
        y = _by_groups(conv_op, images, filters, groups, slides=slides)
    return _from_nhwc(cast(y, x.dtype), data_format)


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
    """The transpose of `conv2d` with the same filters and options, so that strides enlarge images.

    The filters have shape `(height, width, out_channels // groups, in_channels)`. `padding` is cut
    from the result, and `output_padding` is added below and to the right of it.

    >>> ua.nn.conv_transpose2d(np.ones((8, 14, 14, 16)), np.ones((4, 4, 3, 16)), 2, 1).shape
    (8, 28, 28, 3)
    """
    name = "conv_transpose2d"
    x, filters = promote(name, x, filters, inexact=True)
    images = _to_nhwc(name, x, data_format)
    dims = filters.spec.dims
    _per_group(name, images.shape[3], groups)
    if len(dims) != 4 or dims[3] != images.shape[3] or 0 in (*dims[:2], *images.shape[1:3]):
        raise ShapeError(
            f"{name}: {data_format} images of shape {x.shape} need pixels, and filters of shape "
            f"(height, width, out_channels // groups, {images.shape[3]}); got {dims}"
        )
    steps = _pair(name, "strides", strides, data_format)
    gaps = _pair(name, "dilations", dilations, data_format)
    slides = tuple([(size, step, gap, 0, 0) for size, step, gap in zip(dims, steps, gaps)])
    spans = [(size - 1) * gap + 1 for size, gap in zip(dims, gaps)]
    full = [(n - 1) * step + span for n, step, span in zip(images.shape[1:], steps, spans)]
    extra = _pair(name, "output_padding", output_padding, data_format, least=0)
    pads = _explicit_padding(name, padding, '"VALID"')
    kept = [slice(before, n + more - after) for n, more, (before, after) in zip(full, extra, pads)]
    if any(part.stop <= part.start for part in kept):
        raise ShapeError(f"{name}: padding {padding!r} leaves nothing of {tuple(full)} pixels")
    shape = (images.shape[0], *full, dims[2])
    images, filters = widened(images), widened(filters)
    y = _by_groups(conv_input_op, images, filters, groups, slides=slides, shape=shape)
    y = pad(y, [(0, 0), (0, extra[0]), (0, extra[1]), (0, 0)]) if any(extra) else y
    return _from_nhwc(cast(y[:, kept[0], kept[1]], x.dtype), data_format)


def _per_group(name: str, channels: int, groups: int) -> int:
    if as_int(name, "groups", groups) < 1 or channels % groups:
        raise ArgumentError(f"{name}: {channels} channels do not fall into {groups} groups")
    return channels // groups


def _by_groups(op: Op, images: Tensor, filters: Tensor, groups: int, **attrs: Any) -> Tensor:
    if groups == 1:
        return op(images, filters, **attrs)
    pairs = zip(split(images, groups, 3), split(filters, groups, 3))
    return concat([op(*pair, **attrs) for pair in pairs], 3)


@deferrable
def avg_pool(
    x: Data, ksize: Sizes, strides: Sizes = None, padding: Pads = "VALID", data_format: str = "NHWC"
) -> Tensor:
    """The mean of each window of `ksize` pixels. Padding does not count toward it.

    `strides` defaults to `ksize`. The arguments take the same forms as those of `conv2d`.
    """
    (x,) = promote("avg_pool", x, inexact=True)
    images = widened(_to_nhwc("avg_pool", x, data_format))
    slides = _pool_slides("avg_pool", images, ksize, strides, padding, data_format)
    totals = sum_op(patches_op(images, slides=slides), axes=(0, 1), keepdims=False)
    rows, columns = (_inside(n, slide).sum(0) for n, slide in zip(images.shape[1:3], slides))
    counts = current().constant(np.outer(rows, columns)[:, :, None].astype(images.dtype))
    return _from_nhwc(cast(totals / counts, x.dtype), data_format)


@deferrable
def max_pool(
    x: Data, ksize: Sizes, strides: Sizes = None, padding: Pads = "VALID", data_format: str = "NHWC"
) -> Tensor:
    """The largest pixel of each window. Ties share the gradient evenly, and padding never wins.

    `strides` defaults to `ksize`. The arguments take the same forms as those of `conv2d`.
    """
    (x,) = promote("max_pool", x)
    images = widened(_to_nhwc("max_pool", x, data_format))
    slides = _pool_slides("max_pool", images, ksize, strides, padding, data_format)
    return _from_nhwc(cast(max_pool_op(images, slides=slides), x.dtype), data_format)


def inside_image(shape: tuple[int, ...], slides: Slides) -> Tensor:
    """A mask that broadcasts to the patches of images of this shape, and is false on padding."""
    rows, columns = map(_inside, shape[1:3], slides)
    return current().constant(rows[:, None, None, :, None, None] & columns[:, None, None, :, None])


def _inside(length: int, slide: Slide) -> np.ndarray:
    """For each cell of the window and each of its places, whether that is a pixel."""
    size, stride, dilation, before, _ = slide
    at = (
        np.arange(size)[:, None] * dilation
        + np.arange(output_length(length, slide)) * stride
        - before
    )
    return (at >= 0) & (at < length)


def _to_nhwc(name: str, x: Tensor, data_format: str) -> Tensor:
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


def _pool_slides(
    name: str, images: Tensor, ksize: Any, strides: Any, padding: Any, data_format: str
) -> Slides:
    sizes = _pair(name, "ksize", ksize, data_format)
    strides = sizes if strides is None else strides
    slides = _slides(name, images, sizes, strides, 1, padding, data_format)
    if not all(_inside(n, slide).any(0).all() for n, slide in zip(images.shape[1:3], slides)):
        raise ArgumentError(
            f"{name}: with padding {padding!r}, a window of {sizes} would hold no pixel; pad less"
        )
    return slides


def _slides(
    name: str, images: Tensor, sizes: Ints, strides: Any, dilations: Any, padding: Any, layout: str
) -> Slides:
    strides = _pair(name, "strides", strides, layout)
    dilations = _pair(name, "dilations", dilations, layout)
    lengths = images.spec.dims[1:3]
    spans = tuple((size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations))
    if isinstance(padding, str) and padding.upper() == "SAME":
        needs = [max(span - 1 - (n - 1) % s, 0) for n, span, s in zip(lengths, spans, strides)]
        pads = [(need // 2, need - need // 2) for need in needs]
    else:
        pads = _explicit_padding(name, padding)
        if any(span > n + sum(both) for span, n, both in zip(spans, lengths, pads)):
            raise ShapeError(
                f"{name}: a window of {spans} pixels does not fit in {layout} images of "
                f'{lengths} with padding {padding!r}; use a smaller one or padding="SAME"'
            )
    rows, columns = ((sizes[i], strides[i], dilations[i], *pads[i]) for i in range(2))
    return rows, columns


def _pair(name: str, what: str, value: Any, data_format: str, least: int = 1) -> tuple[int, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    numbers = tuple([as_int(name, what, n) for n in given])
    if len(numbers) == 4 and numbers[0] == numbers[data_format.index("C")] == 1:
        numbers = numbers[data_format.index("H") :][:2]
    if len(numbers) not in (1, 2) or min(numbers) < least:
        raise ArgumentError(
            f"{name}: {what} must be {'a positive integer' if least else 'a count'}, "
            f"(height, width), or four in the order {data_format} with 1 for N and C; "
            f"got {value!r}"
        )
    return numbers[0], numbers[-1]


def _explicit_padding(
    name: str, padding: Any, words: str = '"VALID", "SAME"'
) -> list[tuple[int, int]]:
    def both(value: Any) -> Any:
        return value if isinstance(value, list | tuple) else (value, value)

    amounts = 0 if isinstance(padding, str) and padding.upper() == "VALID" else padding
    if not isinstance(amounts, str):
        pads = [[as_int(name, "padding", n) for n in both(each)] for each in both(amounts)]
        if len(pads) == 2 and all(len(each) == 2 and min(each) >= 0 for each in pads):
            return [(before, after) for before, after in pads]
    raise ArgumentError(
        f"{name}: padding must be {words}, an integer or ((top, bottom), (left, right)), "
        f"with none negative; got {padding!r}"
    )
