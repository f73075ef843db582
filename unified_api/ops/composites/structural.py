"""Definitions of the ops that move elements, of Fourier transforms and of random bits."""

import math
from functools import partial

import numpy as np

from unified_api.core import DType, Ints, Tensor, dtypes
from unified_api.core.context import define
from unified_api.ops.creation import arange, zeros
from unified_api.ops.cumulative import slice_along
from unified_api.ops.elementwise import conj, maximum, minimum, multiply, real
from unified_api.ops.fourier import OPPOSITE_NORM, fft_op, ifft_op, resized
from unified_api.ops.indexing.declarations import gather_op, scatter_set_op, set_slice_op
from unified_api.ops.indexing.subscripts import Window
from unified_api.ops.manipulation import concat, reshape, stack
from unified_api.ops.random.philox import random_columns
from unified_api.ops.scatter_segments import Combine, segment_scan, sort_into_segments
from unified_api.ops.tensor.conversion import cast, to_tensor


def _set_slice(x: Tensor, part: Tensor, window: Window) -> Tensor:
    ranges = [p[0] + p[2] * np.arange(p[1]) for p in window if isinstance(p, tuple)]
    mesh = iter(np.ix_(*ranges))
    indices = [to_tensor(next(mesh) if isinstance(p, tuple) else p) for p in window]
    return scatter_set_op(x, part, *indices) if window else part


def _unslice(part: Tensor, window: Window, shape: Ints) -> Tensor:
    return set_slice_op(zeros(shape, part.dtype), part, window=window)


def _scatter(combine: Combine, x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
    """A place's last update holds the total of them all, and `scatter_set` keeps the last."""
    if not updates.size:
        return x
    flat = reshape(x, (-1, *x.shape[len(indices) :]))
    values, places, _ = sort_into_segments(x, updates, indices)
    totals = combine(gather_op(flat, places), segment_scan(combine, values, places))
    return reshape(scatter_set_op(flat, totals, places), x.shape)


def _ifft(x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    return conj(fft_op(conj(x), n=n, axis=axis, norm=OPPOSITE_NORM[norm]))


def _rfft(x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    signal = cast(x, dtypes.promote_types(x.dtype, dtypes.complex64))
    return resized(fft_op(signal, n=n, axis=axis, norm=norm), axis, n // 2 + 1)


def _irfft(x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    mirror = conj(slice_along(x, axis, slice((n - 1) // 2, 0, -1)))
    return real(ifft_op(concat([x, mirror], axis), n=n, axis=axis, norm=norm))


def _random_bits(key: Tensor, shape: Ints, dtype: DType) -> Tensor:
    size = math.prod(shape)
    blocks = arange(-(-size * dtype.itemsize // 16), dtype=dtypes.uint64)
    return reshape(reshape(stack(random_columns(blocks, key, dtype), 1), -1)[:size], shape)


define("stack", lambda *xs: concat([x[None] for x in xs]))
define("unstack", lambda x: [x[i] for i in range(len(x))])
define("set_slice", _set_slice)
define("unslice", _unslice)
define("scatter_max", partial(_scatter, maximum))
define("scatter_min", partial(_scatter, minimum))
define("scatter_multiply", partial(_scatter, multiply))
define("ifft", _ifft)
define("rfft", _rfft)
define("irfft", _irfft)
define("random_bits", _random_bits)
