"""The precision of each floating-point dtype, and small helpers for arrays of floats.

The checker derives its step sizes and tolerances from a `Precision`. *Inexact* means floating-point
or complex, and to *widen* is to convert to float64 or complex128. An ulp is a unit in the last
place.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

FEW_ULPS_POWER = 7 / 8  # a relative step of eps to this power changes little but the rounding
_FINEST_ROUNDING = 1e-8  # finite differences in float64 seldom resolve a smaller relative error
_HALF_PRECISION_EPS = 2.0**-16  # between the eps of float32 and that of float16
_MEDIAN_SAMPLE_SIZE = 4096  # a larger array's median is estimated from about this many entries


@dataclasses.dataclass(frozen=True)
class Precision:
    """The limits of a floating-point dtype, or of a computation that passes through several.

    Attributes:
        eps: The distance from 1 to the next larger number.
        tiny: The smallest positive number that is never flushed to zero.
        largest: The largest finite number.
    """

    eps: float
    tiny: float
    largest: float

    @property
    def rounding(self) -> float:
        """The relative error allowed to a correct backward, which may lose a third of its bits."""
        return max(_FINEST_ROUNDING, float(self.eps ** (2 / 3)))

    @property
    def few_ulps(self) -> float:
        """A relative step that changes every rounding error, but hardly a smooth derivative."""
        return float(self.eps**FEW_ULPS_POWER)

    @property
    def underflow(self) -> float:
        """The absolute error allowed for underflow.

        It is well above `tiny`, since a value may underflow before a large factor multiplies it.
        """
        return float(self.tiny / self.eps**0.5)

    @property
    def is_half(self) -> bool:
        """Whether this is half precision: float16 or bfloat16."""
        return self.eps > _HALF_PRECISION_EPS

    def __or__(self, other: "Precision") -> "Precision":
        """Return the precision of a computation that passes through both: the worse of each."""
        return Precision(
            eps=max(self.eps, other.eps),
            tiny=max(self.tiny, other.tiny),
            largest=min(self.largest, other.largest),
        )


def is_checkable_dtype(dtype: np.dtype[Any]) -> bool:
    """Return whether a dtype is inexact, with enough digits for finite differences: not float8."""
    return (dtype.kind in "fc" and dtype.itemsize > 1) or dtype.name == "bfloat16"


@functools.cache
def precision_of(dtype: np.dtype[Any]) -> Precision:
    if dtype.name == "bfloat16":  # which `np.finfo` does not know
        return Precision(eps=2.0**-7, tiny=2.0**-126, largest=2.0**127)
    limits = np.finfo(dtype)
    if limits.bits > 64:  # differences are taken in float64, so more bits gain nothing
        limits = np.finfo(np.float64)
    # XLA flushes subnormals to zero, except those of float16, which it widens first.
    tiny = limits.smallest_subnormal if dtype == np.float16 else limits.tiny
    return Precision(eps=float(limits.eps), tiny=float(tiny), largest=float(limits.max))


DOUBLE = precision_of(np.dtype(float))


def coarsest(arrays: Iterable[Array]) -> Precision:
    """Return the lowest precision among the arrays, or `DOUBLE` if there are none."""
    dtypes = {array.dtype for array in arrays}
    return functools.reduce(Precision.__or__, map(precision_of, dtypes), DOUBLE)


def lowest_known(precisions: Iterable[Precision | None]) -> Precision | None:
    """Return the lowest of the precisions that are not None, or None if they all are None."""
    known = [each for each in precisions if each is not None]
    return functools.reduce(Precision.__or__, known, DOUBLE) if known else None


def result_precision(
    inputs: Iterable[Precision | None], dtype: np.dtype[Any] | None
) -> Precision | None:
    """Return the precision of an op's result of this dtype, given the precisions of its inputs.

    None stands for a value that is not inexact or depends on no input of f. Its rounding is the
    same at every step, so it does not limit finite differences.
    """
    lowest = lowest_known(inputs)
    if lowest is None or dtype is None or not is_checkable_dtype(dtype):
        return None
    return lowest | precision_of(dtype)


def widest(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return complex128 for a complex dtype, and float64 for any other."""
    return np.dtype(complex if dtype.kind == "c" else float)


def widen(array: Array) -> Array:
    """Return the array in float64 or complex128, without a copy if it is so already."""
    return array.astype(widest(array.dtype), copy=False)


def as_reals(array: Array) -> Array:
    """Return the array as a vector of reals, in which a complex number takes two entries."""
    flat = array.ravel()
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def from_reals(reals: Array, like: Array) -> Array:
    """Undo `as_reals`, giving an array with the shape and the dtype of `like`."""
    if like.dtype.kind == "c":
        return reals.astype(like.real.dtype, copy=False).view(like.dtype).reshape(like.shape)
    return reals.astype(like.dtype, copy=False).reshape(like.shape)


def power_of_two(values: Any) -> Array:
    """Round each of the positive `values` down to a power of two."""
    _, exponents = np.frexp(values)
    powers: Array = np.ldexp(0.5, exponents)
    return powers


def typical_size(values: Array) -> float:
    """Return the median magnitude of a vector's finite, nonzero entries, or 1 if it has none."""
    stride = values.size // _MEDIAN_SAMPLE_SIZE + 1
    sample = np.abs(values[::stride].astype(np.float64))
    sample = np.sort(sample[(sample > 0) & (sample < np.inf)])
    return float(sample[sample.size // 2]) if sample.size else 1.0


def largest(values: Array) -> float:
    """Return the largest magnitude among the finite values, or 0 if there are none."""
    magnitudes = np.abs(values)
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def all_finite(arrays: Iterable[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def unchanged(before: Array, after: Array) -> bool:
    """Return whether two arrays have the same shape and bits, so that a NaN equals itself."""
    return before.shape == after.shape and before.tobytes() == after.tobytes()
