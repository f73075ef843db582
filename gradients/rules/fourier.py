"""The VJPs of the Fourier transforms. Each applies the op's transpose to the cotangent `g`."""

import numpy as np

from unified_api.core import Tensor, current
from unified_api.gradients.table import define
from unified_api.ops.elementwise import conj, real, where
from unified_api.ops.fourier import OPPOSITE_NORM, fft_op, ifft_op, irfft_op, rfft_op


def _has_mirror(spectrum: Tensor, n: int, axis: int) -> np.ndarray:
    """Return which terms of a half spectrum also stand for their conjugates, shaped to broadcast.

    All of them do, except at frequency 0 and, for an even `n`, at frequency `n / 2`.
    """
    has_mirror: np.ndarray = 2 * np.arange(spectrum.shape[axis]) % n != 0
    return has_mirror.reshape(-1, *[1] * (spectrum.ndim - axis - 1))


def _rfft(g: Tensor, y: Tensor, x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    """Return the real part of the transform of `g`, by an `irfft` that counts each term once."""
    terms = where(current().constant(_has_mirror(g, n, axis)), conj(g) * 0.5, real(g))
    return irfft_op(terms, n=n, axis=axis, norm=OPPOSITE_NORM[norm])


def _irfft(g: Tensor, y: Tensor, x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    counts = current().constant(np.where(_has_mirror(x, n, axis), 2, 1).astype(x.dtype))
    return counts * conj(rfft_op(g, n=n, axis=axis, norm=OPPOSITE_NORM[norm]))


# The matrix of a complex Fourier transform is symmetric, so the transform is its own transpose.
define("fft", lambda g, y, x, **attrs: fft_op(g, **attrs))
define("ifft", lambda g, y, x, **attrs: ifft_op(g, **attrs))
define("rfft", _rfft)
define("irfft", _irfft)
