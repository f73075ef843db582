"""The definitions of the inverse and the real Fourier transforms, in terms of the op `fft`.

A backend that has no kernel for one of these ops runs its definition. `n` is the length of the
signal along `axis`, and `norm` names the scaling, as in NumPy.
"""

from unified_api.core import Tensor, dtypes
from unified_api.core.context import define
from unified_api.ops.cumulative import slice_along
from unified_api.ops.elementwise import conj, real
from unified_api.ops.fourier import OPPOSITE_NORM, fft_op, ifft_op, resized
from unified_api.ops.manipulation import concat
from unified_api.ops.tensor.conversion import cast


def _ifft(x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    """Return the inverse transform as `conj(fft(conj(x)))`, with the scaling of the inverse."""
    return conj(fft_op(conj(x), n=n, axis=axis, norm=OPPOSITE_NORM[norm]))


def _rfft(x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    """Take the complex transform, and keep the frequencies that are not negative."""
    signal = cast(x, dtypes.promote_types(x.dtype, dtypes.complex64))
    return resized(fft_op(signal, n=n, axis=axis, norm=norm), axis, n // 2 + 1)


def _irfft(x: Tensor, n: int, axis: int, norm: str) -> Tensor:
    """Return the real signal whose spectrum has the terms `x` at the frequencies from 0 up.

    The term at each negative frequency is the conjugate of the term at the positive frequency.
    """
    negative_frequencies = conj(slice_along(x, axis, slice((n - 1) // 2, 0, -1)))
    spectrum = concat([x, negative_frequencies], axis)
    return real(ifft_op(spectrum, n=n, axis=axis, norm=norm))


define("ifft", _ifft)
define("rfft", _rfft)
define("irfft", _irfft)
