"""Reads slopes, with error bars, from a table of differences. Nothing here sees the claim.

Tables have the axes (rung, line, channel), with steps growing along the first. A difference that
could not be taken is NaN.
"""

import dataclasses
import functools

import numpy as np

from unified_api.gradients.checker.engines.precision import Array

_NOISE_RUNGS = 4  # the lowest, on which truncation is far below rounding
_OVERSHOOT = 30  # a rung with so many times the least error has been overtaken by truncation
_LEVELS = 6  # of noise, one setting in after another
_DRIFT_MARGIN = 2  # the next rung's estimate is itself off
_NOISE_GAIN = 3  # of a difference and its extrapolation, over one value's noise
_KINK_MARGIN = 4  # error bars by which the two sides must differ
_OWN_ULPS = 4  # the rounding of a difference itself

# At a jump or an infinite slope, f moves by a steady power of the step on these lowest rungs.
_SINGULAR_RUNGS = 7
_SINGULAR_POWER = 0.985  # x log x has about 0.97 there
_STEADY = 0.1
_SINGULAR_ULPS = 256  # a smaller jump may be a stair of rounding


@dataclasses.dataclass(frozen=True)
class Slopes:
    """For each line and channel, the slope is `value` give or take `error`.

    At a kink, the slope is `value + turn` to the right and `value - turn` to the left. The error is
    infinite where f has a jump or an infinite slope, or is undefined on both sides.
    """

    value: Array
    error: Array
    turn: Array
    step: Array

    @property
    def kink(self) -> Array:
        size: Array = np.abs(self.turn)
        return size

    def where(self, condition: Array, other: "Slopes") -> "Slopes":
        """These slopes where `condition` holds, and `other` elsewhere."""
        pairs = zip(vars(self).values(), vars(other).values())
        return Slopes(*(np.where(condition, mine, theirs) for mine, theirs in pairs))

    def put(self, lines: Array, other: "Slopes") -> None:
        for mine, theirs in zip(vars(self).values(), vars(other).values()):
            mine[lines] = theirs

    @staticmethod
    def unknown(lines: int, channels: int) -> "Slopes":
        return Slopes(*(np.full((lines, channels), fill) for fill in (0.0, np.inf, 0.0, 0.0)))


class Table:
    """f(x + step) - f(x) and f(x - step) - f(x), and what extrapolation makes of them."""

    def __init__(self, steps: Array, forward: Array, backward: Array, eps: float) -> None:
        self.steps, self.forward, self.backward, self.eps = steps, forward, backward, eps
        self.central = (forward - backward) / (2 * steps)
        self.ratios = ratios = steps[1:] / steps[:-1]
        # A central difference is off by a multiple of step², a one-sided one by one of step.
        value = _extrapolate(self.central, ratios**2)
        right = _extrapolate(forward / steps, ratios)
        left = _extrapolate(-backward / steps, ratios)
        two_sided = np.isfinite(value)
        value = np.where(two_sided, value, np.where(np.isfinite(right), right, left))
        kink = np.where(two_sided, (right - left) / 2, 0)
        self.value, self.kink = value[:-1], kink[:-1]
        self.drift = np.abs(value[1:] - value[:-1]) + np.abs(kink[1:] - kink[:-1])

    @functools.cached_property
    def scatter(self) -> Array:
        """The drift in units of f. Noise keeps it level, and truncation makes it soar."""
        scatter: Array = self.drift * self.steps[:-2]
        return scatter

    @functools.cached_property
    def moved(self) -> Array:
        """How far f moves on each rung, to the side on which that is further."""
        moved: Array = np.fmax(np.abs(self.forward), np.abs(self.backward))
        return moved

    def read(self, noise: Array) -> Slopes:
        """The best rung on the way up, before one disagrees with those below or is far worse.

        The best of all rungs would not do: large steps see a fast oscillation as a flat line.
        """
        size = np.abs(self.value) + np.abs(self.kink)
        from_noise = _NOISE_GAIN * noise / self.steps[:-2]
        error = _DRIFT_MARGIN * self.drift + from_noise + 2 * self.eps * size
        usable = np.isfinite(error)
        error[~usable] = np.inf
        value, kink = np.where(usable, self.value, 0), np.where(usable, self.kink, 0)
        if len(error) > 1:
            truncated = usable & (error > _OVERSHOOT * np.minimum.accumulate(error))
            beyond = np.logical_or.accumulate(truncated)
            error[beyond | _has_left(value, error) | _has_left(kink, error)] = np.inf
        best = error.argmin(axis=0)[None]
        steps = np.broadcast_to(self.steps[:-2], error.shape)
        value, error, kink, step = (
            np.take_along_axis(column, best, axis=0)[0] for column in (value, error, kink, steps)
        )
        is_kink = np.abs(kink) > _KINK_MARGIN * error
        return Slopes(value, np.where(is_kink, error, error + np.abs(kink)), kink * is_kink, step)

    def lowest_noise(self) -> Array:
        return _largest(self.scatter[:_NOISE_RUNGS])

    def lowest_reach(self) -> Array:
        """How far f moves on the rungs that `lowest_noise` draws on."""
        return self.reach(self.steps[: _NOISE_RUNGS + 2][-1])

    def raised_noise(self, noise: Array, window: float) -> Array:
        """`noise`, raised to any level within `window` times it that the scatter rests on.

        A term that is rounded coarsely does not move on the lowest rungs, so they miss its noise.
        Many such terms set in one after another, so each level may lead on to the next.
        """
        scatter = self.scatter
        resting = scatter[1:] <= scatter[:-1] * self.ratios[2:]
        own_rounding = _OWN_ULPS * self.eps * self.moved[:-3]
        levels = np.where(resting & (scatter[:-1] > own_rounding), scatter[:-1], 0)
        for _ in range(_LEVELS):
            noise = np.maximum(noise, _largest(np.where(levels <= window * noise, levels, 0)))
        return noise

    def departures(self, noise: Array) -> Array:
        """For each rung, by how much f breaks from the rung below, if it does so abruptly."""
        breaks: Array = np.zeros_like(self.central)
        breaks[1:] = np.abs(np.diff(self.central, axis=0)) * self.steps[1:]
        # On a smooth f a break grows with the third power of the step, or at most the fifth.
        smooth = (np.fmax.accumulate(breaks[:-1]) - 2 * self.ratios * noise) * self.ratios**2
        abrupt = breaks[1:] > 2 * self.ratios**3 * np.fmax(smooth, noise)
        breaks[1:] = np.where(abrupt & np.isfinite(breaks[1:]), breaks[1:], 0)
        breaks[1] = 0
        return breaks

    def flat(self) -> Array:
        """Where f does not move at all on the lowest rungs."""
        still: Array = self.reach(self.steps[_NOISE_RUNGS - 1]) == 0
        return still

    def reach(self, step: Array) -> Array:
        """How far f moves within `step`."""
        return _largest(np.where(self.steps <= step, self.moved, 0))

    def bend(self, slopes: Slopes, step: Array) -> Array:
        """How far f strays from a line with these slopes within `step`, curvature aside."""
        strayed = np.abs(self.central - slopes.value) * 2 * self.steps
        odd = _largest(np.where(self.steps <= step, strayed, 0))
        return np.where(self.flat(), np.maximum(odd, self.reach(step)), odd)  # flat is not curved

    def singular(self, sizes: Array) -> Array:
        """Where f leaves x as a steady power of the step below one: a jump or an infinite slope."""
        found = np.zeros(self.central.shape[1:], bool)
        for side in self.forward[:_SINGULAR_RUNGS], self.backward[:_SINGULAR_RUNGS]:
            powers = np.log(side[1:] / side[:-1]) / np.log(self.ratios[: len(side) - 1])
            steady = (powers.max(axis=0) < _SINGULAR_POWER) & (np.ptp(powers, axis=0) < _STEADY)
            # One stair of rounding can stand right at x, even where f has cancelled to nothing.
            least = _SINGULAR_ULPS * self.eps * np.maximum(sizes, powers[0] < _STEADY)
            found |= steady & (np.abs(side[-1]) > least)
        return found


def _extrapolate(estimates: Array, growth: Array) -> Array:
    """Richardson's step: removes an error that is `growth` times larger on the next rung."""
    improved: Array = estimates[:-1] + (estimates[:-1] - estimates[1:]) / (growth - 1)
    return improved


def _has_left(estimates: Array, error: Array) -> Array:
    """From which rung on the intervals have no point in common."""
    floor = np.maximum.accumulate(estimates - error)
    ceiling = np.minimum.accumulate(estimates + error)
    apart: Array = floor > ceiling
    return apart


def _largest(values: Array) -> Array:
    largest: Array = np.where(np.isfinite(values), values, 0).max(axis=0, initial=0)
    return largest
