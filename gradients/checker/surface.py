"""f around one point: how much each output changes for a step along a line."""

from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker import precision
from unified_api.gradients.checker.lines import Line
from unified_api.gradients.checker.precision import as_reals, coarsest, precision_of, widen
from unified_api.gradients.checker.subject import Array, Subject

_MOST_CHANNELS = 1024


class Channels:
    """The outputs as a short vector of reals, each of which is measured on its own.

    Small outputs get a channel for every number. In large ones, a channel is a weighted sum over
    a run of numbers, so that what is kept of a call does not grow with the output.
    """

    def __init__(self, outputs: Sequence[Array], random: np.random.Generator | None) -> None:
        """Without `random`, every weight is one."""
        self._outputs = outputs
        sizes = [as_reals(output).size for output in outputs]
        self._offsets = np.cumsum([0, *sizes])
        self._weights: Array | None = None
        self._starts = np.arange(sum(sizes))
        if sum(sizes) > _MOST_CHANNELS:
            share = max(_MOST_CHANNELS // len(outputs), 1)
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

    def cotangents(self, weights: Array) -> list[Array]:
        """The cotangents that weigh the channels by `weights`."""
        if self._weights is not None:
            lengths = np.diff(self._starts, append=self._offsets[-1])
            weights = np.repeat(weights, lengths) * self._weights
        pieces = zip(self._offsets, self._offsets[1:], self._outputs)
        return [
            precision.from_reals(weights[start:stop].copy(), like) for start, stop, like in pieces
        ]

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


class Surface:
    """f around `arrays`, in their precision."""

    def __init__(
        self,
        subject: Subject,
        arrays: Sequence[Array],
        outputs: Sequence[Array],
        channels: Channels,
    ) -> None:
        self.subject = subject
        self.arrays = arrays
        self.channels = channels
        self.output_eps = coarsest(outputs).eps
        self._centre = _numbers(outputs)
        self.values = channels.gather(self._centre)
        self.sizes = channels.norms(_numbers([_moduli(output) for output in outputs]))
        limits = [precision_of(output.dtype) for output in outputs]
        eps, tiny = np.array([(each.eps, each.tiny) for each in limits])[channels.owners].T
        self.rounding = eps * self.sizes / 2 + tiny

    def step_eps(self, line: Line) -> float:
        return coarsest(self.arrays[move.leaf.position] for move in line.moves).eps

    def moved(self, line: Line, step: float) -> list[Array] | None:
        """The inputs after a step, or None if it breaks a constraint."""
        arrays = list(self.arrays)
        for leaf, support, direction in line.moves:
            offsets = np.multiply(direction, step, dtype=np.float64)
            arrays[leaf.position] = leaf.moved(arrays[leaf.position], support, offsets)
            if leaf.positive and not (arrays[leaf.position] > 0).all():
                return None
        return arrays

    def change(self, line: Line, step: float) -> Array | float:
        """How much each channel changes. NaN where the step leaves the domain of f."""
        arrays = self.moved(line, step)
        if arrays is None:
            return np.nan
        try:
            # Subtracting before summing lets outputs that stay put cancel exactly.
            return self.channels.gather(_numbers(self.subject.evaluate(arrays)) - self._centre)
        except Exception:
            return np.nan


def widened(
    surface: Surface, outputs: Sequence[Array], random: np.random.Generator
) -> Surface | None:
    """The surface in double precision, if f accepts that and stays the same function."""
    eps = coarsest(surface.arrays).eps
    if eps <= np.finfo(float).eps:
        return None
    arrays, evaluate = [widen(array) for array in surface.arrays], surface.subject.evaluate
    try:
        wide = evaluate(arrays)
        if coarsest(wide).eps >= eps and coarsest(outputs).eps >= eps:
            return None  # f casts back down, so finer steps would gain nothing
        # The second term is for outputs that are all rounding error, such as a sum that cancels.
        allowed = 2 * eps**0.5 * _distances(wide, [0 * y for y in wide]) + 16 * eps
        if not (_distances(wide, outputs) <= allowed).all():
            # If f is ill-conditioned, rounding its inputs changes it as much as the dtype does.
            shaken = [x * random.uniform(1 - 4 * eps, 1 + 4 * eps, x.shape) for x in arrays]
            allowed += 8 * _distances(wide, evaluate(list(map(np.asarray, shaken))))
        same = (_distances(wide, outputs) <= allowed).all() and np.isfinite(allowed).all()
    except Exception:
        return None
    return Surface(surface.subject, arrays, wide, surface.channels) if same else None


def _distances(first: Sequence[Array], second: Sequence[Array]) -> Array:
    pairs = zip(first, second, strict=True)
    return np.array([np.abs(_numbers([a]) - _numbers([b])).max(initial=0) for a, b in pairs])


def _numbers(outputs: Sequence[Array]) -> Array:
    if len(outputs) == 1:
        return as_reals(outputs[0]).astype(np.float64, copy=False)
    return np.concatenate([as_reals(output).astype(np.float64) for output in outputs])


def _moduli(output: Array) -> Array:
    """Both parts of a complex number are only as accurate as its modulus."""
    return np.repeat(np.abs(output), 2) if output.dtype.kind == "c" else output


def _run_weights(output: Array, random: np.random.Generator | None) -> Array:
    sizes = np.abs(_numbers([_moduli(output)]))
    if random is None:
        return np.ones(sizes.size, np.float32)
    # Huge outputs are scaled down, or their rounding would drown the rest of the run.
    least = precision_of(output.dtype).eps ** 0.5
    damping = np.clip(4 * precision.typical_size(sizes) / sizes, least, 1)
    signs = random.choice(np.array([0.5, 1, 2, -0.5, -1, -2], np.float32), sizes.size)
    weights: Array = signs * precision.power_of_two(damping).astype(np.float32)
    return weights
