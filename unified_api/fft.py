"""Discrete Fourier transforms, as in `numpy.fft` and the Array API standard.

`fft` transforms a complex signal. `rfft` transforms a real signal, and returns only the half of the
spectrum that determines the other half. `hfft` takes such a half and returns a real spectrum. A
leading `i` names the inverse, and a trailing `n` the transform over several axes. All of these have
gradients. `fftfreq`, `rfftfreq` and `fftshift` help to read a spectrum.
"""

from unified_api.ops.fourier import (
    fft, fftfreq, fftn, fftshift, hfft, ifft, ifftn, ifftshift, ihfft, irfft, irfftn, rfft,
    rfftfreq, rfftn,
)  # fmt: skip

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfftn", "rfft", "rfftfreq", "rfftn",
]  # fmt: skip
