"""What each floating-point dtype can hold, and so what can be asked of a gradient in it."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

_FINEST_ROUNDING = 1e-8  # finite differences in float64 seldom resolve much less
_HALF_PRECISION = 2.0**-16  # an eps between those of float32 and float16
_SAMPLE = 4096  # entries, of which the median stands for that of all


@dataclasses.dataclass(frozen=True)
class Precision:
    eps: float
    tiny: float
    largest: float

    @property
    def rounding(self) -> float:
        """The relative error that a correct backward may gather: a third of its digits."""
        return max(_FINEST_ROUNDING, float(self.eps ** (2 / 3)))

    @property
    def few_ulps(self) -> float:
        """A relative change that leaves a smooth slope alone, and draws all rounding afresh."""
        return float(self.eps ** (7 / 8))

    @property
    def underflow(self) -> float:
        """What a backward may lose to underflow, which can strike before a large factor does."""
        return float(self.tiny / self.eps**0.5)

    @property
    def is_half(self) -> bool:
        """Whether it has too few digits for any allowance to be cut."""
        return self.eps > _HALF_PRECISION

    def __or__(self, other: "Precision") -> "Precision":
        """That of a computation which goes through both."""
        return Precision(
            max(self.eps, other.eps), max(self.tiny, other.tiny), min(self.largest, other.largest)
        )


def is_inexact(dtype: np.dtype[Any]) -> bool:
    """Whether it is a float or a complex type that has digits enough for a slope."""
    return (dtype.kind in "fc" and dtype.itemsize > 1) or dtype.name == "bfloat16"


@functools.cache
def precision_of(dtype: np.dtype[Any]) -> Precision:
    if dtype.name == "bfloat16":
        return Precision(2.0**-7, 2.0**-126, 2.0**127)
    # Differences are taken in float64, so a longer type counts as that.
    limits = np.finfo(dtype) if np.finfo(dtype).bits <= 64 else np.finfo(np.float64)
    # XLA flushes subnormals to zero, except those of float16, which it widens first.
    tiny = limits.smallest_subnormal if dtype == np.float16 else limits.tiny
    return Precision(float(limits.eps), float(tiny), float(limits.max))


DOUBLE = precision_of(np.dtype(float))


def coarsest(arrays: Iterable[Array]) -> Precision:
    dtypes = {array.dtype for array in arrays}
    return functools.reduce(Precision.__or__, map(precision_of, dtypes), DOUBLE)


def passed_on(inputs: Iterable[Precision | None], dtype: np.dtype[Any] | None) -> Precision | None:
    """The precision of an op's result. `None` is that of a value which no checked input moves."""
    known = [each for each in inputs if each]
    if not known or dtype is None or not is_inexact(dtype):
        return None
    return functools.reduce(Precision.__or__, known, precision_of(dtype))


def widest(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(complex if dtype.kind == "c" else float)


def widen(array: Array) -> Array:
    return array.astype(widest(array.dtype), copy=False)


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
    sample = np.abs(values[:: values.size // _SAMPLE + 1].astype(np.float64))
    sample = np.sort(sample[(sample > 0) & (sample < np.inf)])
    return float(sample[sample.size // 2]) if sample.size else 1.0


def largest(values: Array) -> float:
    """The largest size among the finite values, or 0."""
    sizes = np.abs(values)
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def all_finite(arrays: Iterable[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def unchanged(before: Array, after: Array) -> bool:
    """Whether two arrays hold the same values, NaN included."""
    return before.shape == after.shape and before.tobytes() == after.tobytes()
