"""A row of the table of ops, and seeded inputs for it."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

# XLA changes its kernels at 4,096 and at 16,384 elements. Odd sizes leave a vector loop a tail.
LONG = (4099,)
WIDE = (130, 131)
BLOCK = (17, 33, 31)
DEEP = (3, 3, 1, 2, 2, 8, 8, 8)

# What goes into each large array: these values, in this share of its entries and at least once.
PLANTINGS = {
    "finite": ([], 0),
    "one NaN": ([np.nan], 0),
    "one infinity": ([np.inf], 0),
    "both infinities": ([np.inf, -np.inf], 0),
    "many": ([np.nan, np.inf, -np.inf], 0.2),
}
FINITE = ("finite",)
NO_INFINITY = ("finite", "one NaN")


@dataclass
class Row:
    """`function` must agree with `reference`, in NumPy or SciPy, on each sample of arguments."""

    name: str
    function: Callable
    reference: Callable
    samples: Sequence[tuple]  # the first is the typical one; add empty, 0-d and broadcast ones
    bad: Sequence[tuple] = ()  # (exception type, *arguments)
    differentiable: bool = True
    options: dict = field(default_factory=dict)  # for check_gradients, such as constraints
    edges: Sequence[tuple] = ()  # more samples, at which there is a value but no slope to measure
    large: Callable[["Draw"], list[tuple]] | None = None  # makes samples of thousands of elements
    plantings: Sequence[str] = tuple(PLANTINGS)  # those at which the large samples have one answer


class Draw:
    """Seeded arrays for large samples. All plantings get the same, but for what they plant."""

    def __init__(self, dtype, planting="finite", seed=0):
        self.dtype = np.dtype(dtype)
        self.values, self.share = PLANTINGS[planting]
        self.numbers, self.places = np.random.default_rng(seed).spawn(2)

    def __call__(self, *shape):
        return self.plant(self.finite(*shape))

    def finite(self, *shape):
        """Sixteenths, whose sums and dot products are exact in any order, even in float32."""
        return np.asarray(np.round(16 * self.numbers.standard_normal(shape)) / 16, self.dtype)

    def uniform(self, low, high, *shape):
        return self.plant(self.numbers.uniform(low, high, shape).astype(self.dtype))

    def complex(self, *shape):
        return self(*shape) + 1j * self.finite(*shape)

    def integers(self, low, high, *shape):
        return self.numbers.integers(low, high, shape, f"i{self.dtype.itemsize}")

    def flags(self, *shape):
        return self.numbers.random(shape) < 0.5

    def plant(self, x):
        count = max(len(self.values), int(self.share * x.size))
        x.flat[self.places.choice(x.size, count, replace=False)] = np.resize(self.values, count)
        return x


def normal(*shape, dtype=np.float64, seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def uniform(low, high, *shape, dtype=np.float64, seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    return np.asarray(rng.uniform(low, high, shape)).astype(dtype)
