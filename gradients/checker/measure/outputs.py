"""The outputs as a short vector of channels, and the cotangents that weigh those."""

from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker.engines import precision
from unified_api.gradients.checker.engines.precision import (
    Array,
    Precision,
    as_reals,
    from_reals,
    precision_of,
)
from unified_api.gradients.checker.measure.directions import signed_weights

_MOST_CHANNELS = 1024
_UNEVEN = 64  # with outputs so far apart in size, the small ones get a cotangent of their own
_HUGE = 4  # times the typical output, from which one is scaled down within its run


class Channels:
    """The outputs as a short vector of reals, each of which is measured on its own.

    Small outputs get a channel for every number. In large ones, a channel is a weighted sum over
    a run of numbers, so that what is kept of a call does not grow with the output.
    """

    def __init__(
        self,
        outputs: Sequence[Array],
        random: np.random.Generator | None,
        most: int = _MOST_CHANNELS,
    ) -> None:
        """Without `random`, every weight within a run is one."""
        self._outputs = outputs
        sizes = [as_reals(output).size for output in outputs]
        self._offsets = np.cumsum([0, *sizes])
        self._weights: Array | None = None
        self._starts = np.arange(sum(sizes))
        if sum(sizes) > most:
            share = max(most // len(outputs), 1)
            runs = zip(self._offsets, sizes)
            self._starts = np.concatenate([at + np.arange(0, n, n // share + 1) for at, n in runs])
            self._weights = np.concatenate([_run_weights(each, random) for each in outputs])
        self.count = self._starts.size
        self.owners = np.searchsorted(self._offsets, self._starts, side="right") - 1

    @property
    def pooled(self) -> bool:
        return self._weights is not None

    def gather(self, numbers: Array) -> Array:
        if self._weights is None:
            return numbers
        return np.add.reduceat(numbers * self._weights, self._starts)

    def norms(self, numbers: Array) -> Array:
        if self._weights is None:
            return np.abs(numbers)
        return np.hypot.reduceat(np.abs(numbers * self._weights), self._starts)

    def cotangents(self, weights: Array, outputs: Sequence[Array]) -> list[Array]:
        """The cotangents that weigh the channels by `weights`, in the dtypes of these outputs."""
        if self._weights is not None:
            lengths = np.diff(self._starts, append=self._offsets[-1])
            weights = np.repeat(weights, lengths) * self._weights
        pieces = zip(self._offsets, self._offsets[1:], outputs)
        return [from_reals(weights[start:stop].copy(), like) for start, stop, like in pieces]

    def random_weights(self, random: np.random.Generator) -> Array:
        if self.pooled:  # their products with the weights within a run must be exact
            return signed_weights(random, self.count).astype(np.float64)
        return self.rounded(random_weights(self.count, random))

    def evening(self, sizes: Array, least: Precision) -> Array | None:
        """Weights under which channels of these sizes count alike. None if they do already."""
        sizes = np.where(sizes > 0, sizes, precision.typical_size(sizes))
        if sizes.max() <= _UNEVEN * sizes.min():
            return None
        return np.maximum(precision.power_of_two(sizes.min() / sizes), least.eps)

    def rounded(self, weights: Array) -> Array:
        """The nearest weights that the dtypes of the outputs hold exactly."""
        for owner, output in enumerate(self._outputs):
            weights[self.owners == owner] = weights[self.owners == owner].astype(output.real.dtype)
        return weights

    def locate(self, channel: int) -> tuple[int, tuple[int, ...], str]:
        """The output that a channel starts in, the index there, and the part if it is complex."""
        owner = int(self.owners[channel])
        output, place = self._outputs[owner], int(self._starts[channel] - self._offsets[owner])
        part = ""
        if output.dtype.kind == "c":
            place, part = place // 2, ("real", "imaginary")[place % 2]
        return owner, tuple(map(int, np.unravel_index(place, output.shape))), part


def random_weights(size: int, random: np.random.Generator) -> Array:
    """Of both signs, about one in size, and with every bit in use."""
    weights: Array = signed_weights(random, size) * random.uniform(0.6, 1.4, size)
    return weights


def random_like(arrays: Sequence[Array], random: np.random.Generator) -> list[Array]:
    return [from_reals(random_weights(as_reals(x).size, random), x) for x in arrays]


def numbers(outputs: Sequence[Array]) -> Array:
    if len(outputs) == 1:
        return as_reals(outputs[0]).astype(np.float64, copy=False)
    return np.concatenate([as_reals(output).astype(np.float64) for output in outputs])


def moduli(output: Array) -> Array:
    """Both parts of a complex number are only as accurate as its modulus."""
    return np.repeat(np.abs(output), 2) if output.dtype.kind == "c" else output


def _run_weights(output: Array, random: np.random.Generator | None) -> Array:
    sizes = np.abs(numbers([moduli(output)]))
    if random is None:
        return np.ones(sizes.size, np.float32)
    # Huge outputs are scaled down, or their rounding would drown the rest of the run.
    least = precision_of(output.dtype).eps ** 0.5
    damping = np.clip(_HUGE * precision.typical_size(sizes) / sizes, least, 1)
    signs = random.choice(np.array([0.5, 1, 2, -0.5, -1, -2], np.float32), sizes.size)
    weights: Array = signs * precision.power_of_two(damping).astype(np.float32)
    return weights
