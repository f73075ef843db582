"""Discrete Fourier transforms, which users reach as `ua.fft`.

There are four ops, and each transforms one axis. The functions for several axes apply them in turn.
The spectrum of a real signal of `n` points is Hermitian: the term for each negative frequency is
the conjugate of the term for the positive one. So its first `n // 2 + 1` terms, the half spectrum,
determine it. In the private functions, `name` is the public function, for errors.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from unified_api.core import Op, Tensor, TensorSpec, dtypes, make_spec
from unified_api.core.types import Axes, Data, Device, DTypeLike, Size, Sizes
from unified_api.errors import ArgumentError, DTypeError, ShapeError
from unified_api.ops.arranging import roll
from unified_api.ops.elementwise import conj
from unified_api.ops.indexing.declarations import unslice_op
from unified_api.ops.indexing.reads import slice_axis
from unified_api.ops.inference import demand, typed, with_axes
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import widened
from unified_api.ops.shapes import as_axes, as_axis, as_int, as_sizes
from unified_api.ops.tensor.casting import asarray
from unified_api.ops.tensor.conversion import cast, promote, to_tensor

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
# For each `norm`, the one under which the transform in the other direction has the same scale.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _complex_dtype(dtype: dtypes.DType) -> dtypes.DType:
    """Return the narrowest complex dtype that holds a floating or complex one."""
    return dtypes.promote_types(dtype, dtypes.complex64)


def _transform_op(name: str, *, from_half: bool = False, to_half: bool = False) -> Op:
    """Declare a transform of `n` points along one axis, whose input already has the right size.

    With `to_half` it takes a real signal to a half spectrum, and with `from_half` the reverse.
    """

    def infer(x: TensorSpec, n: int, axis: int, norm: str) -> TensorSpec:
        typed(x, among=dtypes.WIDE - dtypes.COMPLEX if to_half else dtypes.COMPLEX)
        input_size = n // 2 + 1 if from_half else n
        output_size = n // 2 + 1 if to_half else n
        fits = n > 0 and with_axes(x, (axis,)).dims[axis] == input_size
        demand(fits, f"axis {axis} of shape {x.shape} does not fit a signal of {n} points")
        dtype = dtypes.real_dtype(x.dtype) if from_half else _complex_dtype(x.dtype)
        return make_spec((*x.dims[:axis], output_size, *x.dims[axis + 1 :]), dtype)

    attrs = {"n": int, "axis": int, "norm": Literal["backward", "ortho", "forward"]}
    return Op(name, infer, attrs=attrs, linear=True)


fft_op = _transform_op("fft")
ifft_op = _transform_op("ifft")
rfft_op = _transform_op("rfft", to_half=True)
irfft_op = _transform_op("irfft", from_half=True)


@deferrable
def fft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the discrete Fourier transform along an axis.

    The terms are in the order of `fftfreq`: frequency 0, the positive ones, then the negative ones.

    Args:
        x: The signal, which is real or complex.
        n: The number of points, to which `x` is first cut or padded with zeros. By default, the
            size of the axis.
        axis: The axis to transform along.
        norm: Which direction is divided by the number of points: "backward" (or `None`) for the
            inverse, "forward" for the forward transform, or "ortho" for its square root in both.

    Returns:
        A tensor in the shape of `x`, but with size `n` on the axis. It is complex64 if `x` has
        single or half precision, and otherwise complex128.

    Raises:
        ShapeError: If the axis is out of range, or the number of points is less than 1.
        ArgumentError: For any other `norm`.

    Example:
        >>> ua.fft.fft(np.array([1.0, 1.0]))
        Tensor([2.+0.j, 0.+0.j], dtype=complex128)
    """
    return _transform_axis("fft", fft_op, x, n, axis, norm)


@deferrable
def ifft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the inverse discrete Fourier transform along an axis, which undoes `fft`.

    Args:
        x: The spectrum, in the order that `fft` gives.
        n: The number of points, to which `x` is first cut or padded with zeros. By default, the
            size of the axis.
        axis: The axis to transform along.
        norm: Which direction is divided by the number of points: "backward" (or `None`) for the
            inverse, "forward" for the forward transform, or "ortho" for its square root in both.

    Returns:
        A tensor in the shape of `x`, but with size `n` on the axis. It is complex64 if `x` has
        single or half precision, and otherwise complex128.

    Raises:
        ShapeError: If the axis is out of range, or the number of points is less than 1.
        ArgumentError: For any other `norm`.
    """
    return _transform_axis("ifft", ifft_op, x, n, axis, norm)


@deferrable
def rfft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the terms of `fft` whose frequencies are not negative, for a real signal.

    The other terms are the conjugates of these.

    Args:
        x: The real signal.
        n: The number of points, to which `x` is first cut or padded with zeros. By default, the
            size of the axis.
        axis: The axis to transform along.
        norm: Which direction is divided by the number of points: "backward" (or `None`) for the
            inverse, "forward" for the forward transform, or "ortho" for its square root in both.

    Returns:
        A tensor in the shape of `x`, but with size `n // 2 + 1` on the axis. It is complex64 if `x`
        has single or half precision, and otherwise complex128.

    Raises:
        ShapeError: If the axis is out of range, or the number of points is less than 1.
        ArgumentError: For any other `norm`.
        DTypeError: If `x` is complex.

    Example:
        >>> ua.abs(ua.fft.rfft([1.0, 0.0, -1.0, 0.0]))
        Tensor([0., 2., 0.], dtype=float64)
    """
    return _transform_axis("rfft", rfft_op, x, n, axis, norm)


@deferrable
def irfft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the real signal that has the given half spectrum. This undoes `rfft`.

    Args:
        x: The terms whose frequencies are not negative.
        n: The number of points in the result, for which `x` is first cut or padded with zeros to
            `n // 2 + 1` terms. By default, `2 * (x.shape[axis] - 1)`, so an odd `n` must be given.
        axis: The axis to transform along.
        norm: Which direction is divided by the number of points: "backward" (or `None`) for the
            inverse, "forward" for the forward transform, or "ortho" for its square root in both.

    Returns:
        A tensor in the shape of `x`, but with size `n` on the axis. It is float32 if `x` has single
        or half precision, and otherwise float64.

    Raises:
        ShapeError: If the axis is out of range, or the number of points is less than 1.
        ArgumentError: For any other `norm`.

    Example:
        >>> ua.fft.irfft(ua.fft.rfft([1.0, 2.0, 3.0]), n=3)
        Tensor([1., 2., 3.], dtype=float64)
    """
    return _transform_axis("irfft", irfft_op, x, n, axis, norm)


@deferrable
def hfft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the real-valued `fft` of a Hermitian signal, given the first half of the signal.

    Args:
        x: The first half. The second half is taken to be its mirror image, conjugated.
        n: The number of points in the result, for which `x` is first cut or padded with zeros to
            `n // 2 + 1` terms. By default, `2 * (x.shape[axis] - 1)`, so an odd `n` must be given.
        axis: The axis to transform along.
        norm: Which direction is divided by the number of points: "backward" (or `None`) for the
            inverse, "forward" for the forward transform, or "ortho" for its square root in both.

    Returns:
        A tensor in the shape of `x`, but with size `n` on the axis. It is float32 if `x` has single
        or half precision, and otherwise float64.

    Raises:
        ShapeError: If the axis is out of range, or the number of points is less than 1.
        ArgumentError: For any other `norm`.
    """
    opposite = OPPOSITE_NORM[_as_norm("hfft", norm)]
    return _transform_axis("hfft", irfft_op, conj(x), n, axis, opposite)


@deferrable
def ihfft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Return the first half of the Hermitian signal that has a real spectrum. This undoes `hfft`.

    Args:
        x: The real spectrum.
        n: The number of points, to which `x` is first cut or padded with zeros. By default, the
            size of the axis.
        axis: The axis to transform along.
        norm: Which direction is divided by the number of points: "backward" (or `None`) for the
            inverse, "forward" for the forward transform, or "ortho" for its square root in both.

    Returns:
        A tensor in the shape of `x`, but with size `n // 2 + 1` on the axis. It is complex64 if `x`
        has single or half precision, and otherwise complex128.

    Raises:
        ShapeError: If the axis is out of range, or the number of points is less than 1.
        ArgumentError: For any other `norm`.
        DTypeError: If `x` is complex.
    """
    opposite = OPPOSITE_NORM[_as_norm("ihfft", norm)]
    return conj(_transform_axis("ihfft", rfft_op, x, n, axis, opposite))


@deferrable
def fftn(x: Data, /, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """Return the discrete Fourier transform along several axes.

    For NumPy's `fft2`, pass `axes=(-2, -1)`.

    Args:
        x: The signal, which is real or complex.
        s: The number of points for each of the axes, to which `x` is first cut or padded with
            zeros. By default, and for a -1, the size of the axis.
        axes: The axes to transform along. By default, the last `len(s)`, or all if `s` is `None`.
        norm: Which direction is divided by the number of points: "backward" (or `None`) for the
            inverse, "forward" for the forward transform, or "ortho" for its square root in both.

    Returns:
        A tensor with the sizes `s` on the axes. It is complex64 if `x` has single or half
        precision, and otherwise complex128.

    Raises:
        ShapeError: If an axis is out of range or repeated, if `s` and `axes` differ in length, or
            if a number of points is less than 1.
        ArgumentError: For any other `norm`.
    """
    return _transform_axes("fftn", fft_op, fft_op, x, s, axes, norm)


@deferrable
def ifftn(x: Data, /, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """Return the inverse discrete Fourier transform along several axes, which undoes `fftn`.

    Args:
        x: The spectrum, in the order that `fftn` gives.
        s: The number of points for each of the axes, to which `x` is first cut or padded with
            zeros. By default, and for a -1, the size of the axis.
        axes: The axes to transform along. By default, the last `len(s)`, or all if `s` is `None`.
        norm: Which direction is divided by the number of points: "backward" (or `None`) for the
            inverse, "forward" for the forward transform, or "ortho" for its square root in both.

    Returns:
        A tensor with the sizes `s` on the axes. It is complex64 if `x` has single or half
        precision, and otherwise complex128.

    Raises:
        ShapeError: If an axis is out of range or repeated, if `s` and `axes` differ in length, or
            if a number of points is less than 1.
        ArgumentError: For any other `norm`.
    """
    return _transform_axes("ifftn", ifft_op, ifft_op, x, s, axes, norm)


@deferrable
def rfftn(x: Data, /, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """Return the `fftn` of a real signal, with only a half spectrum on the last of the axes.

    Args:
        x: The real signal.
        s: The number of points for each of the axes, to which `x` is first cut or padded with
            zeros. By default, and for a -1, the size of the axis.
        axes: The axes to transform along. By default, the last `len(s)`, or all if `s` is `None`.
        norm: Which direction is divided by the number of points: "backward" (or `None`) for the
            inverse, "forward" for the forward transform, or "ortho" for its square root in both.

    Returns:
        A tensor with the sizes `s` on the axes, but `s[-1] // 2 + 1` on the last of them. It is
        complex64 if `x` has single or half precision, and otherwise complex128.

    Raises:
        ShapeError: If an axis is out of range or repeated, if `s` and `axes` differ in length, or
            if a number of points is less than 1.
        ArgumentError: For any other `norm`.
        DTypeError: If `x` is complex.

    Example:
        >>> ua.fft.rfftn(ua.ones((4, 6))).shape
        (4, 4)
    """
    return _transform_axes("rfftn", fft_op, rfft_op, x, s, axes, norm)


@deferrable
def irfftn(x: Data, /, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """Return the real signal that has the given spectrum over several axes. This undoes `rfftn`.

    Args:
        x: The spectrum, which is a half spectrum on the last of the axes.
        s: The size of the result on each of the axes, or -1 for the size that `x` has. By default,
            the sizes of `x`, except that a size `m` on the last of the axes gives `2 * (m - 1)`.
        axes: The axes to transform along. By default, the last `len(s)`, or all if `s` is `None`.
        norm: Which direction is divided by the number of points: "backward" (or `None`) for the
            inverse, "forward" for the forward transform, or "ortho" for its square root in both.

    Returns:
        A tensor with the sizes `s` on the axes. It is float32 if `x` has single or half precision,
        and otherwise float64.

    Raises:
        ShapeError: If an axis is out of range or repeated, if `s` and `axes` differ in length, or
            if a number of points is less than 1.
        ArgumentError: For any other `norm`.
    """
    return _transform_axes("irfftn", ifft_op, irfft_op, x, s, axes, norm)


@deferrable
def fftfreq(n: Size, /, d: Data = 1.0, *, dtype: DTypeLike = None, device: Device = None) -> Tensor:
    """Return the frequency of each term that `fft` gives, in cycles per unit of `d`.

    Args:
        n: The number of points in the signal.
        d: The distance between neighbouring points.
        dtype: The real floating dtype of the result. By default, float64.
        device: The device to put the result on, as in `Tensor.to_device`.

    Returns:
        A vector of `n` multiples of `1 / (n * d)`: 0, the positive ones, then the negative ones.

    Raises:
        ShapeError: If `n` is less than 1.
        DTypeError: If `dtype` is not a real floating one.

    Example:
        >>> ua.fft.fftfreq(4, d=0.5)
        Tensor([ 0. ,  0.5, -1. , -0.5], dtype=float64)
    """
    n = _as_points("fftfreq", n)
    cycles = (np.arange(n) + n // 2) % n - n // 2  # 0, 1, 2, ..., and then ..., -2, -1
    return _frequencies("fftfreq", cycles, n, d, dtype, device)


@deferrable
def rfftfreq(
    n: Size, /, d: Data = 1.0, *, dtype: DTypeLike = None, device: Device = None
) -> Tensor:
    """Return the frequency of each term that `rfft` gives, in cycles per unit of `d`.

    Args:
        n: The number of points in the signal.
        d: The distance between neighbouring points.
        dtype: The real floating dtype of the result. By default, float64.
        device: The device to put the result on, as in `Tensor.to_device`.

    Returns:
        The vector `[0, 1, ..., n // 2] / (n * d)`.

    Raises:
        ShapeError: If `n` is less than 1.
        DTypeError: If `dtype` is not a real floating one.
    """
    n = _as_points("rfftfreq", n)
    return _frequencies("rfftfreq", np.arange(n // 2 + 1), n, d, dtype, device)


@deferrable
def fftshift(x: Data, /, axes: Axes = None) -> Tensor:
    """Roll a spectrum so that its frequencies increase, with frequency 0 in the middle.

    Args:
        x: A spectrum or its frequencies, in the order that `fft` gives.
        axes: The axis or axes to roll. By default, all of them.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        ShapeError: If an axis is out of range or repeated.

    Example:
        >>> ua.fft.fftshift([0, 1, 2, -2, -1])
        Tensor([-2, -1,  0,  1,  2], dtype=int64)
    """
    return _roll_by_half("fftshift", to_tensor(x), axes, direction=1)


@deferrable
def ifftshift(x: Data, /, axes: Axes = None) -> Tensor:
    """Undo `fftshift`, so that frequency 0 is first again. The two differ for odd sizes.

    Args:
        x: A spectrum or its frequencies, with frequency 0 in the middle.
        axes: The axis or axes to roll. By default, all of them.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        ShapeError: If an axis is out of range or repeated.
    """
    return _roll_by_half("ifftshift", to_tensor(x), axes, direction=-1)


def resized(x: Tensor, axis: int, size: int) -> Tensor:
    """Return `x` cut, or padded with zeros, at the end of an axis so that the axis has `size`."""
    dims = x.spec.dims
    if size == dims[axis]:
        return x
    if size < dims[axis]:
        return slice_axis(x, axis, 0, size)
    window = tuple((0, n, 1) for n in dims[: axis + 1])  # a (start, count, step) for each axis
    return unslice_op(x, window=window, shape=(*dims[:axis], size, *dims[axis + 1 :]))


def _transform_axis(name: str, op: Op, x: Any, n: Any, axis: int, norm: str | None) -> Tensor:
    """Give `x` the dtype and the size that a transform op takes, and apply the op."""
    (tensor,) = promote(name, x, inexact=True)
    dims = tensor.spec.dims
    axis = as_axis(name, axis, len(dims))
    if n is None:
        n = 2 * (dims[axis] - 1) if op is irfft_op else dims[axis]
    n = _as_points(name, n)
    if op is rfft_op and tensor.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name}: the signal must be real, got {tensor.dtype}; use fft or fftn")
    tensor = widened(tensor) if op is rfft_op else cast(tensor, _complex_dtype(tensor.dtype))
    tensor = resized(tensor, axis, n // 2 + 1 if op is irfft_op else n)
    return op(tensor, n=n, axis=axis, norm=_as_norm(name, norm))


def _transform_axes(
    name: str, op: Op, last_op: Op, x: Any, s: Any, axes: Any, norm: Norm
) -> Tensor:
    """Apply `last_op` along the last of the axes, and `op` along each of the others."""
    (tensor,) = promote(name, x, inexact=True)
    dims = tensor.spec.dims
    sizes: Sequence[int | None] | None = None if s is None else as_sizes(name, s)
    if axes is None and sizes:
        axes = range(-len(sizes), 0)
    axes = as_axes(name, axes, len(dims))
    if sizes is None:
        sizes = [None] * len(axes)
    if len(sizes) != len(axes):
        raise ShapeError(f"{name}: s needs a size for each of the axes {axes}, got {sizes}")
    if not axes:
        if last_op is not op:
            raise ShapeError(f"{name}: at least one axis is needed, got none of shape {dims}")
        return cast(tensor, _complex_dtype(tensor.dtype))
    ops = [op] * (len(axes) - 1) + [last_op]
    steps = list(zip(ops, sizes, axes))
    if last_op is rfft_op:  # it must run first, while the signal is still real
        steps.reverse()
    for step, n, axis in steps:
        tensor = _transform_axis(name, step, tensor, dims[axis] if n == -1 else n, axis, norm)
    return tensor


def _frequencies(name: str, cycles: np.ndarray, n: int, d: Any, dtype: Any, device: Any) -> Tensor:
    """Return the frequencies of waves that complete these numbers of cycles in `n` points."""
    dtype = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if dtype not in dtypes.FLOATING:
        raise DTypeError(f"{name}: the dtype must be a real floating one, got {dtype}")
    return cast(asarray(cycles / n, device=device) / d, dtype)


def _roll_by_half(name: str, x: Tensor, axes: Any, direction: int) -> Tensor:
    """Roll each of the axes by half its size, rounded down. `direction` is 1 or -1."""
    dims = x.spec.dims
    for axis in as_axes(name, axes, len(dims)):
        x = roll(x, direction * (dims[axis] // 2), axis)
    return x


def _as_points(name: str, n: Any) -> int:
    """Check that a number of points is a positive integer, and return it."""
    points = as_int(name, "the number of points", n)
    if points < 1:
        raise ShapeError(f"{name}: the number of points must be at least 1, got {points}")
    return points


def _as_norm(name: str, norm: str | None) -> str:
    """Check `norm`, and return it with `None` spelled as "backward"."""
    if norm not in (None, *OPPOSITE_NORM):
        raise ArgumentError(f'{name}: norm must be "backward", "ortho" or "forward", got {norm!r}')
    return norm or "backward"
