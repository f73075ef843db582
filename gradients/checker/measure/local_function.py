"""f around one point: how much each output changes for a step along a line."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import (
    DOUBLE,
    Array,
    Precision,
    coarsest,
    precision_of,
    widen,
)
from unified_api.gradients.checker.engines.subject import Subject
from unified_api.gradients.checker.measure.directions import Line
from unified_api.gradients.checker.measure.outputs import Channels, moduli, numbers

_SHAKE_ULPS = 4  # rounding inside f is taken to act as moving its inputs this far
_SHAKE_MARGIN = 8  # since one shake can happen to change little
_CANCELLED_ULPS = 16  # what is left of terms about one in size, when they should cancel


class Surface:
    """A function around `arrays`. It computes in their precision, or in `inner` if that is less."""

    def __init__(
        self,
        evaluate: Callable[[Sequence[Array]], list[Array]],
        arrays: Sequence[Array],
        outputs: Sequence[Array],
        channels: Channels,
        inner: Precision = DOUBLE,
    ) -> None:
        self.evaluate, self.arrays, self.outputs = evaluate, arrays, outputs
        self.channels = channels
        self.precision = coarsest([*arrays, *outputs]) | inner
        # An input's own rounding is no noise, since every step that is taken is exact.
        self._hidden = inner if inner.eps > coarsest(arrays).eps else DOUBLE
        self.output_eps = (coarsest(outputs) | self._hidden).eps
        self._centre = numbers(outputs)
        self.values = channels.gather(self._centre)
        self.sizes = channels.norms(numbers([moduli(output) for output in outputs]))
        limits = [precision_of(output.dtype) | self._hidden for output in outputs]
        eps, tiny = np.array([(each.eps, each.tiny) for each in limits])[channels.owners].T
        self.rounding = eps * self.sizes / 2 + tiny

    def step_eps(self, line: Line) -> float:
        return (coarsest(self.arrays[move.leaf.position] for move in line.moves) | self._hidden).eps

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
            return self.channels.gather(numbers(self.evaluate(arrays)) - self._centre)
        except Exception:
            return np.nan

    def shaken(self, eps: float, random: np.random.Generator) -> list[Array]:
        """How far each output may move if f rounds to `eps`. An ill-conditioned f moves far."""
        reach = _SHAKE_ULPS * eps
        factors = (random.uniform(1 - reach, 1 + reach, x.shape) for x in self.arrays)
        moved = self.evaluate([np.asarray(x * by, x.dtype) for x, by in zip(self.arrays, factors)])
        return [_SHAKE_MARGIN * np.abs(widen(a) - widen(b)) for a, b in zip(moved, self.outputs)]


def widened(subject: Subject, narrow: Surface, random: np.random.Generator) -> Surface | None:
    """The surface in double precision, if f accepts that and stays the same function."""
    if narrow.precision.eps <= DOUBLE.eps:
        return None
    subject, engine = dataclasses.replace(subject, wide=True), subject.engine
    wide = _in_double(subject, narrow, random)
    if wide is None and engine.records and not engine.casts:
        engine.casts = True
        wide = _in_double(subject, narrow, random)
        engine.casts = wide is not None
    return wide


def _in_double(subject: Subject, narrow: Surface, random: np.random.Generator) -> Surface | None:
    eps, arrays = narrow.precision.eps, [widen(array) for array in narrow.arrays]
    try:
        inner = subject.inner_precision(arrays)
        wide = Surface(subject.evaluate, arrays, subject.evaluate(arrays), narrow.channels, inner)
        if wide.precision.eps >= eps:
            return None  # f casts back down, so finer steps would gain nothing
        gaps = _peaks([a - widen(b) for a, b in zip(wide.outputs, narrow.outputs, strict=True)])
        allowed = 2 * eps**0.5 * _peaks(wide.outputs) + _CANCELLED_ULPS * eps  # half its digits
        if not (gaps <= allowed).all():
            allowed += _peaks(narrow.shaken(eps, random))
    except Exception:
        return None
    return wide if (gaps <= allowed).all() and np.isfinite(allowed).all() else None


def _peaks(arrays: Sequence[Array]) -> Array:
    return np.array([np.abs(numbers([array])).max(initial=0) for array in arrays])
