"""Discrete Fourier transforms. Each op works on one axis, and the functions chain them."""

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


def _complex(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.promote_types(dtype, dtypes.complex64)


def _transform(name: str, *, from_half: bool = False, to_half: bool = False) -> Op:
    """`n` is the length of the signal, to which the input has been fitted."""

    def infer(x: TensorSpec, n: int, axis: int, norm: str) -> TensorSpec:
        typed(x, among=dtypes.WIDE - dtypes.COMPLEX if to_half else dtypes.COMPLEX)
        given, size = (n // 2 + 1 if half else n for half in (from_half, to_half))
        fits = n > 0 and with_axes(x, (axis,)).dims[axis] == given
        demand(fits, f"axis {axis} of shape {x.shape} does not fit a signal of {n} points")
        dtype = dtypes.real_dtype(x.dtype) if from_half else _complex(x.dtype)
        return make_spec((*x.dims[:axis], size, *x.dims[axis + 1 :]), dtype)

    attrs = {"n": int, "axis": int, "norm": Literal["backward", "ortho", "forward"]}
    return Op(name, infer, attrs=attrs, linear=True)


fft_op, ifft_op = _transform("fft"), _transform("ifft")
rfft_op, irfft_op = _transform("rfft", to_half=True), _transform("irfft", from_half=True)


@deferrable
def fft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The discrete Fourier transform along an axis, which is first cut or padded to `n` points.

    `norm` says which direction divides by `n`: "backward", "forward", or "ortho" for `sqrt(n)` in
    both.

    >>> ua.fft.fft(np.array([1.0, 1.0]))
    Tensor([2.+0.j, 0.+0.j], dtype=complex128)
    """
    return _along("fft", fft_op, x, n, axis, norm)


@deferrable
def ifft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _along("ifft", ifft_op, x, n, axis, norm)


@deferrable
def rfft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The first `n // 2 + 1` terms of the `fft` of a real signal, which determine the rest."""
    return _along("rfft", rfft_op, x, n, axis, norm)


@deferrable
def irfft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`. The result has `n` points; by default, `2 * (x.shape[axis] - 1)`."""
    return _along("irfft", irfft_op, x, n, axis, norm)


@deferrable
def hfft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real `fft` of a Hermitian signal, given its first half. `n` is as in `irfft`."""
    return _along("hfft", irfft_op, conj(x), n, axis, OPPOSITE_NORM[_as_norm("hfft", norm)])


@deferrable
def ihfft(x: Data, /, n: Size | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return conj(_along("ihfft", rfft_op, x, n, axis, OPPOSITE_NORM[_as_norm("ihfft", norm)]))


@deferrable
def fftn(x: Data, /, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """`fft` along each of the axes; by default, the last `len(s)`, or all.

    `s` has the number of points for each axis, or -1 to keep its size.
    """
    return _over("fftn", fft_op, fft_op, x, s, axes, norm)


@deferrable
def ifftn(x: Data, /, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _over("ifftn", ifft_op, ifft_op, x, s, axes, norm)


@deferrable
def rfftn(x: Data, /, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """`fftn` of a real signal, with the last of the axes halved as in `rfft`."""
    return _over("rfftn", fft_op, rfft_op, x, s, axes, norm)


@deferrable
def irfftn(x: Data, /, s: Sizes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfftn`. `s` has the sizes of the result."""
    return _over("irfftn", ifft_op, irfft_op, x, s, axes, norm)


@deferrable
def fftfreq(n: Size, /, d: Data = 1.0, *, dtype: DTypeLike = None, device: Device = None) -> Tensor:
    """The frequency of each term of `fft`, for `n` points that are `d` apart."""
    n = _as_points("fftfreq", n)
    return _frequencies("fftfreq", (np.arange(n) + n // 2) % n - n // 2, n, d, dtype, device)


@deferrable
def rfftfreq(
    n: Size, /, d: Data = 1.0, *, dtype: DTypeLike = None, device: Device = None
) -> Tensor:
    """The frequency of each term of `rfft`, for `n` points that are `d` apart."""
    n = _as_points("rfftfreq", n)
    return _frequencies("rfftfreq", np.arange(n // 2 + 1), n, d, dtype, device)


@deferrable
def fftshift(x: Data, /, axes: Axes = None) -> Tensor:
    """A spectrum rolled so that frequency 0 is in the middle of the axes; by default, of all."""
    return _half_turn("fftshift", to_tensor(x), axes, 1)


@deferrable
def ifftshift(x: Data, /, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _half_turn("ifftshift", to_tensor(x), axes, -1)


def resized(x: Tensor, axis: int, size: int) -> Tensor:
    """`x` cut, or padded with zeros, at the end of an axis."""
    dims = x.spec.dims
    if size <= dims[axis]:
        return x if size == dims[axis] else slice_axis(x, axis, 0, size)
    window = tuple((0, n, 1) for n in dims[: axis + 1])
    return unslice_op(x, window=window, shape=(*dims[:axis], size, *dims[axis + 1 :]))


def _along(name: str, op: Op, x: Any, n: Any, axis: int, norm: str | None) -> Tensor:
    (tensor,) = promote(name, x, inexact=True)
    dims = tensor.spec.dims
    axis = as_axis(name, axis, len(dims))
    if n is None:
        n = 2 * (dims[axis] - 1) if op is irfft_op else dims[axis]
    n = _as_points(name, n)
    if op is rfft_op and tensor.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name}: the signal must be real, got {tensor.dtype}; use fft or fftn")
    tensor = widened(tensor) if op is rfft_op else cast(tensor, _complex(tensor.dtype))
    tensor = resized(tensor, axis, n // 2 + 1 if op is irfft_op else n)
    return op(tensor, n=n, axis=axis, norm=_as_norm(name, norm))


def _over(name: str, op: Op, last: Op, x: Any, s: Any, axes: Any, norm: Norm) -> Tensor:
    """Apply `last` along the last of the axes, and `op` along the others."""
    (tensor,) = promote(name, x, inexact=True)
    dims = tensor.spec.dims
    sizes: Sequence[int | None] | None = None if s is None else as_sizes(name, s)
    axes = as_axes(name, range(-len(sizes), 0) if sizes and axes is None else axes, len(dims))
    sizes = [None] * len(axes) if sizes is None else sizes
    if len(sizes) != len(axes):
        raise ShapeError(f"{name}: s needs a size for each of the axes {axes}, got {sizes}")
    if not axes:
        if last is not op:
            raise ShapeError(f"{name}: at least one axis is needed, got none of shape {dims}")
        return cast(tensor, _complex(tensor.dtype))
    steps = list(zip([op] * (len(axes) - 1) + [last], sizes, axes))
    for step, n, axis in steps[::-1] if last is rfft_op else steps:
        tensor = _along(name, step, tensor, dims[axis] if n == -1 else n, axis, norm)
    return tensor


def _frequencies(name: str, cycles: np.ndarray, n: int, d: Any, dtype: Any, device: Any) -> Tensor:
    dtype = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if dtype not in dtypes.FLOATING:
        raise DTypeError(f"{name}: the dtype must be a real floating one, got {dtype}")
    return cast(asarray(cycles / n, device=device) / d, dtype)


def _half_turn(name: str, x: Tensor, axes: Any, direction: int) -> Tensor:
    dims = x.spec.dims
    for axis in as_axes(name, axes, len(dims)):
        x = roll(x, direction * (dims[axis] // 2), axis)
    return x


def _as_points(name: str, n: Any) -> int:
    points = as_int(name, "the number of points", n)
    if points < 1:
        raise ShapeError(f"{name}: the number of points must be at least 1, got {points}")
    return points


def _as_norm(name: str, norm: str | None) -> str:
    if norm not in (None, *OPPOSITE_NORM):
        raise ArgumentError(f'{name}: norm must be "backward", "ortho" or "forward", got {norm!r}')
    return norm or "backward"
