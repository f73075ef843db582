"""Turns a table of finite differences into derivatives with error bars.

A finite difference has two errors. Truncation error grows with the step size, and rounding error
shrinks with it. Richardson extrapolation combines the differences at two neighbouring step sizes
so that the leading truncation error cancels. What is left of that error shows as the *drift* from
one extrapolated value to the next. The error bar adds the drift and the noise of f divided by the
step, and the step size with the smallest error bar gives the derivative.

The left and right derivatives are extrapolated too. Where they differ, f has a kink.

Tables have the axes (step, direction, output component), with step sizes growing along the first.
A difference that could not be taken is NaN. An ulp is a unit in the last place.

The outputs of f are reduced to a short vector of real *components*, each of which has its own
measured derivative.
"""

import dataclasses
import functools

import numpy as np

from unified_api.gradients.checker.engines.precision import Array

_NOISE_STEPS = 4  # at this many of the smallest steps, truncation error is far below rounding error
_MAX_NOISE_RAISES = 6  # how many coarser levels of noise may set in, one after another
_DIFFERENCE_ULPS = 4  # the rounding error of a difference itself

# The error bar.
_DRIFT_MARGIN = 2  # the estimate at the next step size, which gives the drift, is itself off
_NOISE_GAIN = 3  # differencing and extrapolation amplify the noise of one value by about this
_TRUNCATED_RATIO = 30  # an error bar this many times the smallest so far is mostly truncation
_KINK_MARGIN = 4  # a kink must be larger than this many error bars

# At a jump or an infinite derivative, f changes like step ** power with a constant power below 1.
_SINGULAR_STEPS = 7  # the power is fitted at this many of the smallest steps
_MAX_SINGULAR_POWER = 0.985  # x log x, the mildest singularity, has about 0.97 at those steps
_POWER_TOLERANCE = 0.1  # powers that differ by less than this count as equal
_MIN_JUMP_ULPS = 256  # a smaller jump may come from rounding


@dataclasses.dataclass(frozen=True)
class DerivativeEstimates:
    """Measured derivatives. Each array has the axes (direction, output component).

    Attributes:
        value: The derivative. At a kink, it is the mean of the two one-sided derivatives.
        error: The error bar of `value`. It is infinite where f has a jump or an infinite
            derivative, or is undefined on both sides.
        signed_kink: Half of the right derivative minus the left one, or 0 where f is smooth. So
            the one-sided derivatives are `value ± signed_kink`.
        step: The step size at which the estimate was taken.
    """

    value: Array
    error: Array
    signed_kink: Array
    step: Array

    @property
    def kink(self) -> Array:
        """The magnitude of `signed_kink`."""
        magnitude: Array = np.abs(self.signed_kink)
        return magnitude

    def where(self, condition: Array, other: "DerivativeEstimates") -> "DerivativeEstimates":
        """Return these estimates where `condition` holds, and `other` elsewhere."""
        pairs = zip(vars(self).values(), vars(other).values())
        return DerivativeEstimates(*(np.where(condition, mine, theirs) for mine, theirs in pairs))

    def put(self, indices: Array, other: "DerivativeEstimates") -> None:
        """Overwrite the estimates for the directions at `indices` with `other`."""
        for mine, theirs in zip(vars(self).values(), vars(other).values()):
            mine[indices] = theirs

    @staticmethod
    def unknown(directions: int, components: int) -> "DerivativeEstimates":
        """Return estimates whose error bars are all infinite."""
        shape = directions, components
        return DerivativeEstimates(
            value=np.zeros(shape),
            error=np.full(shape, np.inf),
            signed_kink=np.zeros(shape),
            step=np.zeros(shape),
        )


class DifferenceTable:
    """Finite differences at a sequence of step sizes, and their Richardson extrapolations.

    Each extrapolated row takes three consecutive step sizes: two for its value, and one more for
    its drift. So it belongs to the smallest of the three, and the last two steps have no row.

    Args:
        steps: The step sizes, with an axis of length 1 for the components.
        forward: `f(x + step) - f(x)`.
        backward: `f(x - step) - f(x)`.
        eps: The relative rounding error of f's outputs.

    Attributes:
        central: The central differences.
        ratios: Each step size divided by the one before it.
    """

    def __init__(self, steps: Array, forward: Array, backward: Array, eps: float) -> None:
        self.steps = steps
        self.forward = forward
        self.backward = backward
        self.eps = eps
        self.central = (forward - backward) / (2 * steps)
        self.ratios = steps[1:] / steps[:-1]
        # Truncation error grows like step² in a central difference, and like step in a one-sided.
        value = _extrapolate(self.central, self.ratios**2)
        right = _extrapolate(forward / steps, self.ratios)
        left = _extrapolate(-backward / steps, self.ratios)
        is_two_sided = np.isfinite(value)
        one_sided = np.where(np.isfinite(right), right, left)  # for the edge of f's domain
        value = np.where(is_two_sided, value, one_sided)
        kink = np.where(is_two_sided, (right - left) / 2, 0)
        self._value = value[:-1]
        self._kink = kink[:-1]
        self._drift = np.abs(value[1:] - value[:-1]) + np.abs(kink[1:] - kink[:-1])

    @functools.cached_property
    def _scatter(self) -> Array:
        """The drift in the units of f. Noise keeps it level, and truncation makes it grow fast."""
        scatter: Array = self._drift * self.steps[:-2]
        return scatter

    @functools.cached_property
    def _change(self) -> Array:
        """How much f changes at each step size, on the side where it changes more."""
        change: Array = np.fmax(np.abs(self.forward), np.abs(self.backward))
        return change

    def best_estimates(self, noise: Array) -> DerivativeEstimates:
        """Return the estimates with the smallest error bars, if f has this absolute `noise`.

        The search runs from small steps to large. It stops at the first estimate that contradicts
        the earlier ones or is far worse, because large steps see a fast oscillation as a flat line
        with a small error bar.
        """
        steps = self.steps[:-2]
        magnitude = np.abs(self._value) + np.abs(self._kink)
        error_from_noise = _NOISE_GAIN * noise / steps
        error = _DRIFT_MARGIN * self._drift + error_from_noise + 2 * self.eps * magnitude
        is_usable = np.isfinite(error)
        error[~is_usable] = np.inf
        value = np.where(is_usable, self._value, 0)
        kink = np.where(is_usable, self._kink, 0)
        if len(error) > 1:
            is_truncated = is_usable & (error > _TRUNCATED_RATIO * np.minimum.accumulate(error))
            is_too_large = np.logical_or.accumulate(is_truncated)
            is_too_large |= _is_inconsistent(value, error) | _is_inconsistent(kink, error)
            error[is_too_large] = np.inf
        best = error.argmin(axis=0)[None]

        def at_best_step(table: Array) -> Array:
            row: Array = np.take_along_axis(table, best, axis=0)[0]
            return row

        best_error = at_best_step(error)
        best_kink = at_best_step(kink)
        is_kink = np.abs(best_kink) > _KINK_MARGIN * best_error
        return DerivativeEstimates(
            value=at_best_step(value),
            # A difference between the sides that is too small to be a kink counts as error.
            error=np.where(is_kink, best_error, best_error + np.abs(best_kink)),
            signed_kink=np.where(is_kink, best_kink, 0.0),
            step=at_best_step(np.broadcast_to(steps, error.shape)),
        )

    def noise_at_smallest_steps(self) -> Array:
        """Return the absolute noise of f, from how the estimates scatter at the smallest steps."""
        return _finite_max(self._scatter[:_NOISE_STEPS])

    def change_at_smallest_steps(self) -> Array:
        """Return how much f changes over the steps that `noise_at_smallest_steps` draws on."""
        return self.change_within(self.steps[: _NOISE_STEPS + 2][-1])

    def raised_noise(self, noise: Array, max_ratio: float) -> Array:
        """Return `noise`, raised to any higher level at which the scatter stops growing.

        A term of f that is rounded coarsely does not change at the smallest steps, so they miss
        its noise. Several such terms set in one after another, so the noise is raised repeatedly,
        each time by a factor of at most `max_ratio`.
        """
        scatter = self._scatter
        # Scatter that grows no faster than the step is not truncation error.
        is_resting = scatter[1:] <= scatter[:-1] * self.ratios[2:]
        rounding_of_difference = _DIFFERENCE_ULPS * self.eps * self._change[:-3]
        levels = np.where(is_resting & (scatter[:-1] > rounding_of_difference), scatter[:-1], 0)
        for _ in range(_MAX_NOISE_RAISES):
            within_reach = np.where(levels <= max_ratio * noise, levels, 0)
            noise = np.maximum(noise, _finite_max(within_reach))
        return noise

    def abrupt_changes(self, noise: Array) -> Array:
        """Return by how much f departs, at each step size, from what the smaller steps predict.

        The result is in the units of f. It is 0 where curvature or `noise` explains the departure,
        so what remains is a jump or a kink that this step size is the first to cross.
        """
        departures: Array = np.zeros_like(self.central)
        departures[1:] = np.abs(np.diff(self.central, axis=0)) * self.steps[1:]
        # For a smooth f the departure grows like step³, or at most like step⁵. The part that stands
        # above the noise may grow by ratio² * ratio³, and the noise by ratio³.
        above_noise = np.fmax.accumulate(departures[:-1]) - 2 * self.ratios * noise
        smooth_limit = 2 * self.ratios**3 * np.fmax(above_noise * self.ratios**2, noise)
        is_abrupt = (departures[1:] > smooth_limit) & np.isfinite(departures[1:])
        departures[1:] = np.where(is_abrupt, departures[1:], 0)
        departures[1] = 0  # the first departure has no earlier one to be compared with
        return departures

    def is_flat(self) -> Array:
        """Return where f does not change at all at the smallest steps."""
        is_flat: Array = self.change_within(self.steps[_NOISE_STEPS - 1]) == 0
        return is_flat

    def change_within(self, step: Array) -> Array:
        """Return the largest change of f at any step size up to `step`."""
        return _finite_max(np.where(self.steps <= step, self._change, 0))

    def deviation_from_tangent(self, estimates: DerivativeEstimates, step: Array) -> Array:
        """Return how far f strays from the tangent line that `estimates` give, up to `step`.

        Curvature does not count, since it cancels in a central difference.
        """
        deviations = np.abs(self.central - estimates.value) * 2 * self.steps
        odd_part = _finite_max(np.where(self.steps <= step, deviations, 0))
        # Where f is flat it has no curvature, so any change counts.
        return np.where(self.is_flat(), np.maximum(odd_part, self.change_within(step)), odd_part)

    def is_singular(self, magnitudes: Array) -> Array:
        """Return where f has a jump or an infinite derivative, given its outputs' `magnitudes`."""
        is_singular = np.zeros(self.central.shape[1:], bool)
        for changes in self.forward[:_SINGULAR_STEPS], self.backward[:_SINGULAR_STEPS]:
            powers = np.log(changes[1:] / changes[:-1]) / np.log(self.ratios[: len(changes) - 1])
            is_sublinear = powers.max(axis=0) < _MAX_SINGULAR_POWER
            is_constant = np.ptp(powers, axis=0) < _POWER_TOLERANCE
            # A jump that is due to rounding can stand right at x, even where terms of magnitude 1
            # have cancelled to nothing.
            is_jump = powers[0] < _POWER_TOLERANCE
            scale = np.where(is_jump, np.maximum(magnitudes, 1), magnitudes)
            exceeds_rounding = np.abs(changes[-1]) > _MIN_JUMP_ULPS * self.eps * scale
            is_singular |= is_sublinear & is_constant & exceeds_rounding
        return is_singular


def _extrapolate(estimates: Array, growth: Array) -> Array:
    """Take one Richardson step: cancel an error that is `growth` times larger in the next row."""
    improved: Array = estimates[:-1] + (estimates[:-1] - estimates[1:]) / (growth - 1)
    return improved


def _is_inconsistent(estimates: Array, error: Array) -> Array:
    """Return, for each row, whether the intervals up to that row have no point in common."""
    highest_lower_bound = np.maximum.accumulate(estimates - error)
    lowest_upper_bound = np.minimum.accumulate(estimates + error)
    is_inconsistent: Array = highest_lower_bound > lowest_upper_bound
    return is_inconsistent


def _finite_max(values: Array) -> Array:
    """Return the largest finite value along the axis of steps, and at least 0."""
    largest: Array = np.where(np.isfinite(values), values, 0).max(axis=0, initial=0)
    return largest
