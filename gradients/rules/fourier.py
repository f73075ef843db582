"""Gradients of Fourier transforms. The matrix of a full transform is its own transpose."""

import numpy as np

from unified_api.core import Tensor, current
from unified_api.gradients.table import define
from unified_api.ops.elementwise import conj
from unified_api.ops.fourier import OPPOSITE, fft_op, ifft_op, resized, rfft_op


def _rfft(g: Tensor, y: Tensor, x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    return fft_op(resized(g, axis, n), n=n, axis=axis, norm=norm)


def _irfft(g: Tensor, y: Tensor, x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    # A term stands for its mirror image too, unless it is its own.
    counts = np.where(2 * np.arange(x.shape[axis]) % n, 2, 1).astype(x.dtype)
    weights = current().constant(counts.reshape(-1, *[1] * (x.ndim - axis - 1)))
    return weights * conj(rfft_op(g, n=n, axis=axis, norm=OPPOSITE[norm]))


define("fft", lambda g, y, x, **attrs: fft_op(g, **attrs))
define("ifft", lambda g, y, x, **attrs: ifft_op(g, **attrs))
define("rfft", _rfft)
define("irfft", _irfft)
