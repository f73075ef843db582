"""Defines a row of the table of ops, and makes seeded inputs for the rows.

A sample is a tuple of arguments. Small samples are written out in a row. Large samples are made by
a function of a `Draw`, and are tested under each planting: a choice of NaNs and infinities that are
put in among their entries.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

# The shapes of large samples. XLA changes its kernels at 4,096 and at 16,384 elements, and an odd
# size leaves some elements over after a vectorized loop.
LONG = (4099,)
WIDE = (130, 131)
BLOCK = (17, 33, 31)
DEEP = (3, 3, 1, 2, 2, 8, 8, 8)

# Each planting has the values to put in, and the share of the entries that get them. Each value
# appears at least once.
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
    """The tests of one op: `function` must agree with `reference` on each sample.

    Attributes:
        name: The row's name in the ids of tests.
        function: Our function.
        reference: The same function, computed with NumPy or SciPy.
        samples: Small samples. The first is the typical case, and the others should include empty,
            0-d and broadcast arguments.
        bad: Calls that must raise, each as `(exception type, *arguments)`.
        differentiable: Whether the gradients are checked.
        options: Options for `check_gradients`, such as constraints.
        edges: More samples, at which there is a value to check but no derivative to measure.
        large: Makes samples of thousands of elements.
        plantings: The plantings under which the large samples have a single right answer.
    """

    name: str
    function: Callable
    reference: Callable
    samples: Sequence[tuple]
    bad: Sequence[tuple] = ()
    differentiable: bool = True
    options: dict = field(default_factory=dict)
    edges: Sequence[tuple] = ()
    large: Callable[["Draw"], list[tuple]] | None = None
    plantings: Sequence[str] = tuple(PLANTINGS)


class Draw:
    """Draws seeded arrays for large samples. Plantings differ only in the planted entries."""

    def __init__(self, dtype, planting="finite", seed=0):
        self.dtype = np.dtype(dtype)
        self.values, self.share = PLANTINGS[planting]
        self.numbers, self.places = np.random.default_rng(seed).spawn(2)

    def __call__(self, *shape):
        """Return an array from `finite`, with the planting applied."""
        return self.plant(self.finite(*shape))

    def finite(self, *shape):
        """Return multiples of 1/16, whose sums and dot products are exact even in float32."""
        return np.asarray(np.round(16 * self.numbers.standard_normal(shape)) / 16, self.dtype)

    def uniform(self, low, high, *shape):
        return self.plant(self.numbers.uniform(low, high, shape).astype(self.dtype))

    def complex(self, *shape):
        return self(*shape) + 1j * self.finite(*shape)

    def integers(self, low, high, *shape):
        return self.numbers.integers(low, high, shape, f"i{self.dtype.itemsize}")

    def flags(self, *shape):
        """Return random booleans."""
        return self.numbers.random(shape) < 0.5

    def plant(self, x):
        """Write the planting's values into random entries of `x`, and return it."""
        count = max(len(self.values), int(self.share * x.size))
        x.flat[self.places.choice(x.size, count, replace=False)] = np.resize(self.values, count)
        return x


def normal(*shape, dtype=np.float64, seed=0):
    """Return normal numbers, which are always the same for one shape and seed."""
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def uniform(low, high, *shape, dtype=np.float64, seed=0):
    """Return uniform numbers, which are always the same for one range, shape and seed."""
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    return np.asarray(rng.uniform(low, high, shape)).astype(dtype)
