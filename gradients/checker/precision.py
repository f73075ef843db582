"""What each floating-point dtype can hold, and so what can be asked of a gradient in it."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from unified_api.gradients.checker.subject import Array


@dataclasses.dataclass(frozen=True)
class Precision:
    eps: float
    tiny: float
    largest: float

    @property
    def rounding(self) -> float:
        """The relative error that a correct backward may have gathered on its way."""
        return max(1e-8, float(self.eps ** (2 / 3)))

    @property
    def coarsest_pass(self) -> float:
        """A check that would miss relative errors of this size proves too little to pass."""
        return max(0.03, 32 * self.eps)


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype.name == "bfloat16"


@functools.cache
def precision_of(dtype: np.dtype[Any]) -> Precision:
    if dtype.name == "bfloat16":
        return Precision(2.0**-7, 2.0**-126, 2.0**127)
    # Differences are taken in float64, so a longer type counts as that.
    limits = np.finfo(dtype) if np.finfo(dtype).bits <= 64 else np.finfo(np.float64)
    # XLA flushes subnormals to zero, except those of float16, which it widens first.
    tiny = limits.smallest_subnormal if dtype == np.float16 else limits.tiny
    return Precision(float(limits.eps), float(tiny), float(limits.max))


def coarsest(arrays: Iterable[Array]) -> Precision:
    found = [precision_of(array.dtype) for array in arrays] or [precision_of(np.dtype(float))]
    return Precision(
        max(each.eps for each in found),
        max(each.tiny for each in found),
        min(each.largest for each in found),
    )


def widen(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def as_reals(array: Array) -> Array:
    """The array as a vector of reals, in which a complex number takes two places."""
    flat = array.ravel()
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def from_reals(reals: Array, like: Array) -> Array:
    """The inverse of `as_reals`, rounded to the dtype of `like`."""
    if like.dtype.kind == "c":
        return reals.astype(like.real.dtype, copy=False).view(like.dtype).reshape(like.shape)
    return reals.astype(like.dtype, copy=False).reshape(like.shape)


def power_of_two(values: Any) -> Array:
    """The largest power of two that is at most each of the positive `values`."""
    powers: Array = np.ldexp(0.5, np.frexp(values)[1])
    return powers


def typical_size(values: Array) -> float:
    """The median size of the finite values other than zero, or 1 if there are none."""
    sample = np.abs(values[:: values.size // 4096 + 1].astype(np.float64))
    sample = np.sort(sample[(sample > 0) & (sample < np.inf)])
    return float(sample[sample.size // 2]) if sample.size else 1.0
