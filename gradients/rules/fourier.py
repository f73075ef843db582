"""The VJPs of the Fourier transforms. Each applies the op's transpose to the cotangent `g`."""

import numpy as np

from unified_api.core import Tensor, current
from unified_api.gradients.table import define
from unified_api.ops.elementwise import conj
from unified_api.ops.fourier import OPPOSITE_NORM, fft_op, ifft_op, rfft_op


def _irfft(g: Tensor, y: Tensor, x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    # Each coefficient counts twice, for itself and for its conjugate at the negative frequency. The
    # exceptions are frequency 0 and, for an even `n`, frequency `n / 2`.
    counts = np.where(2 * np.arange(x.shape[axis]) % n, 2, 1).astype(x.dtype)
    weights = current().constant(counts.reshape(-1, *[1] * (x.ndim - axis - 1)))
    return weights * conj(rfft_op(g, n=n, axis=axis, norm=OPPOSITE_NORM[norm]))


# The matrix of a complex Fourier transform is symmetric, so the transform is its own transpose.
define("fft", lambda g, y, x, **attrs: fft_op(g, **attrs))
define("ifft", lambda g, y, x, **attrs: ifft_op(g, **attrs))
define("irfft", _irfft)
