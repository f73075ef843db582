"""Estimates the noise of f from a sweep over step sizes, and the derivatives that it allows.

Seen closely enough, a computed function is a staircase: *plateaus* on which it is smooth or
constant, with *jumps* between them. A staircase has two derivatives, the slope of one plateau and
the trend across many. Which of them a backward should give depends on the cause:

- Rounding makes narrow plateaus, as when float32 is used inside float64, or a solver stops at a
  tolerance. The jumps are then noise, and the trend is the derivative.
- `floor` and its kin make wide plateaus. The jumps are then intended, and the slope of the plateau
  is the derivative.

For widths in between, both derivatives are offered, and a backward may match either.

The outputs of f are reduced to a short vector of real *components*, each of which has its own
measured derivative.
"""

import dataclasses

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.measure.richardson import DerivativeEstimates, DifferenceTable
from unified_api.gradients.checker.measure.steps import StepSequence

# Widths of a plateau, relative to x.
_MAX_ROUNDING_WIDTH = 2.0**-19  # 16 times float32's epsilon: a narrower plateau is due to rounding
_MIN_INTENDED_WIDTH = 2.0**-5.5  # 3 times bfloat16's epsilon: a wider plateau is intended

# Telling a jump from a kink, by the slope of f just beyond it.
_MAX_NUDGES = 3  # tries at measuring that slope, since one try can happen to cross the next jump
# A nudge is a small lengthening of a step. It is just long enough that, over the nudge, a kink
# would change f by this many times the noise.
_NUDGE_SIGNAL = 3
# The slopes on the two sides of a jump agree to this fraction of the jump's height per step. Noise
# widens the fraction, up to the second figure.
_SAME_SLOPE = 0.02
_SAME_SLOPE_IF_NOISY = 0.5
_CROSSED_ANOTHER_JUMP = 2  # in the same units: a kink could not change the slope by more than this

_SIGNIFICANT_ERROR_BARS = 20  # a smaller trend may be zero, like the trend of a sawtooth
_CURVED_JUMPS = 3  # a staircase that strays so many jumps from its tangent follows a smooth curve
_TREND_NOISE_MARGIN = 2  # the noise is estimated from few samples
_WHOLE_NUMBER_JUMP = 0.5  # noise this large in a whole-number output is a jump between integers
_WHOLE_NUMBER_ROUNDING = 0.25  # with coarser rounding, outputs are whole numbers by accident
_SAWTOOTH_RATIO = 4  # a sawtooth changes less than this many times as much at any larger step
_MIN_COMPONENTS_FOR_MEDIAN = 16  # fewer outputs are too small a sample of the rounding inside f

# Terms that cancel at x leave rounding error. Their magnitude shows in how f changes farther out.
_CANCELLATION_RANGE = 8  # times x: how far out to look
_MAX_CANCELLATION = 2.0**30  # times f: a larger change means that f grows, and not that it cancels


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The derivatives along some directions. The three estimates differ only on a staircase.

    Attributes:
        on_plateau: The slope of the plateau that x is on.
        local: The same, except that it is the trend where the plateaus are surely due to rounding.
        trend: The slope across all jumps that may be due to rounding.
        table: The finite differences behind the estimates.
    """

    on_plateau: DerivativeEstimates
    local: DerivativeEstimates
    trend: DerivativeEstimates
    table: DifferenceTable


class NoiseAnalysis:
    """Interprets a `StepSequence` whose steps start at one ulp (unit in the last place) of x."""

    def __init__(self, sequence: StepSequence) -> None:
        self._sequence = sequence
        self._f = sequence.f
        self._scales = sequence.scales[:, None]
        # A jump of this many times the noise stands out from a smooth rise. Lower ones are noise.
        self._visible_jump = 4 * sequence.ratio**3
        # For a (row, column) of the table: that step size and those just beyond it, each with its
        # `f(x + step) - f(x - step)`. They are kept so that no call of f is repeated.
        self._nudged: dict[tuple[int, int], list[tuple[float, Array | float]]] = {}

    def measurement(self) -> Measurement:
        """Return the derivatives that the steps so far give. It may call f to examine a jump."""
        table = self._sequence.table()
        noise = np.maximum(table.noise_at_smallest_steps(), self._f.rounding)
        jumps = self._jump_heights(table, noise)
        noise_without_jumps = table.raised_noise(noise, self._visible_jump)
        noise_with_jumps = table.raised_noise(
            np.maximum(noise_without_jumps, jumps), self._visible_jump
        )
        on_plateau = table.best_estimates(noise)
        across_jumps = table.best_estimates(noise_with_jumps)

        # Over the width of one plateau, the trend rises by one jump more than the plateau does.
        extra_slope = np.abs(across_jumps.value - on_plateau.value)
        height = np.where(jumps > 0, jumps / 2, noise_with_jumps)  # each side may have met a jump
        width = height / (extra_slope + across_jumps.error)

        is_staircase = (table.is_flat() | (jumps > 0)) & (extra_slope > across_jumps.error)
        # However narrow their plateaus, the jumps of `floor` and of `remainder` are intended.
        is_like_floor = (noise_with_jumps >= _WHOLE_NUMBER_JUMP) & (self._f.values % 1 == 0)
        is_intended = is_like_floor | _may_be_zero(across_jumps)
        is_rounding = is_staircase & ~is_intended & (width < _MAX_ROUNDING_WIDTH * self._scales)
        local = across_jumps.where(is_rounding, on_plateau)

        intended_width = _MIN_INTENDED_WIDTH * self._sequence.scales_or_one
        deviation = table.deviation_from_tangent(on_plateau, intended_width)
        may_be_rounding = (width < intended_width) | (deviation > _CURVED_JUMPS * jumps)
        trend_noise = np.where(may_be_rounding, noise_with_jumps, noise_without_jumps)
        trend_noise = self._shared_among_components(trend_noise)
        trend_noise = np.maximum(trend_noise, self._hidden_rounding(table, local))
        trend = table.best_estimates(_TREND_NOISE_MARGIN * trend_noise)
        trend = self._with_errors_of_long_steps(trend, local, on_plateau, jumps, width)

        unknown = DerivativeEstimates.unknown(*noise.shape)
        is_singular = table.is_singular(self._f.magnitudes)
        return Measurement(
            on_plateau=unknown.where(is_singular | self._misses_the_plateau(table), on_plateau),
            local=unknown.where(is_singular, local),
            trend=unknown.where(is_singular, trend),
            table=table,
        )

    def _with_errors_of_long_steps(
        self,
        trend: DerivativeEstimates,
        local: DerivativeEstimates,
        on_plateau: DerivativeEstimates,
        jumps: Array,
        width: Array,
    ) -> DerivativeEstimates:
        """Return `trend`, corrected for what its long steps meet away from x.

        `jumps` and `width` are the height of the jumps near x and the width of their plateaus.
        """
        # The plateaus of floating point widen with x, so longer steps do not average them out.
        relative_width = np.where(jumps > 0, 2 * width / self._scales, 0)
        relative_width = np.minimum(relative_width, _MIN_INTENDED_WIDTH)
        bias = np.nan_to_num(relative_width * np.abs(trend.value - on_plateau.value))
        # A kink that only the long steps reach is not at x, unless jumps hide it from short steps.
        is_kink_elsewhere = (trend.kink > 0) & (local.kink == 0) & (jumps == 0)
        trend = local.where(is_kink_elsewhere, trend)
        # Any other kink that the short steps do not confirm goes into the error bar.
        confirmed_kink = np.where(local.kink > 0, trend.signed_kink, 0)
        error = trend.error + bias + trend.kink - np.abs(confirmed_kink)
        return dataclasses.replace(trend, error=error, signed_kink=confirmed_kink)

    def _misses_the_plateau(self, table: DifferenceTable) -> Array:
        """Return where even the smallest steps cross an intended jump, so no plateau is measured.

        What looks like noise there is a change between whole numbers, as in `x // 1e-20`, or is
        about as much as f ever changes, as in `x % 1e-20`.
        """
        sequence, rounding = self._sequence, self._f.rounding
        smallest_change = table.change_at_smallest_steps()
        changes = np.nan_to_num(np.concatenate([table.forward, table.backward]))
        is_counting = (smallest_change > 0) & (changes % 1 == 0).all(axis=0)
        is_counting &= rounding < _WHOLE_NUMBER_ROUNDING
        is_sawtooth = _SAWTOOTH_RATIO * smallest_change > table.change_within(self._scales)
        noise_floor = np.maximum(rounding, sequence.eps * sequence.scales_or_one)
        is_sawtooth &= smallest_change > self._visible_jump * noise_floor
        misses: Array = is_counting | is_sawtooth
        return misses

    def _shared_among_components(self, noise: Array) -> Array:
        """Return `noise`, raised to the median among the output components if that is coarse.

        If most outputs show coarse rounding inside f, the remaining few are taken to have it too.
        """
        if self._f.components.count < _MIN_COMPONENTS_FOR_MEDIAN:
            return noise
        median_ulps = np.median(noise / self._f.rounding, axis=1, keepdims=True)
        coarse_ulps = np.where(median_ulps > self._visible_jump, median_ulps, 0)
        shared: Array = np.fmax(noise, coarse_ulps * self._f.rounding)
        return shared

    def _hidden_rounding(self, table: DifferenceTable, estimates: DerivativeEstimates) -> Array:
        """Return the rounding error inside f that need not show as scatter among the estimates.

        An intermediate value as large as x can round the same way at every step size. And an
        output can be constant through cancellation: tanh(x) - 1 is exactly 0 all around x = 25.
        """
        sequence, magnitudes = self._sequence, self._f.magnitudes
        from_input = sequence.eps * self._scales * np.abs(estimates.value) / 2
        cancelled = table.change_within(_CANCELLATION_RANGE * sequence.scales_or_one)
        # Terms that have cancelled to exactly 0 may have been as large as the other outputs' terms.
        cancelled = np.where(magnitudes == 0, cancelled.max(axis=1, keepdims=True), cancelled)
        cancelled = np.clip(cancelled, 1, _MAX_CANCELLATION * (magnitudes + 1))
        is_constant = table.is_flat() & _may_be_zero(estimates)
        from_cancellation = np.where(is_constant, self._f.output_eps * cancelled, 0)
        hidden: Array = np.fmax(from_input, from_cancellation)
        return hidden

    def _jump_heights(self, table: DifferenceTable, noise: Array) -> Array:
        """Return the height of the jumps near x, by direction and component, or 0 if it has none.

        An abrupt change is a kink or a jump. Beyond a kink f has another slope, while beyond a jump
        it has the old slope again.
        """
        sequence = self._sequence
        is_near = sequence.steps < sequence.ratio * _MIN_INTENDED_WIDTH * sequence.scales_or_one
        changes = np.where(is_near, table.abrupt_changes(noise), 0)
        heights = np.zeros_like(noise)
        nudge_fraction = _NUDGE_SIGNAL / self._visible_jump
        for row, column in np.argwhere(changes.any(axis=2)):
            change = changes[row, column]
            allowed = _SAME_SLOPE + 2 * noise[column] / (nudge_fraction * change)
            allowed = np.minimum(allowed, _SAME_SLOPE_IF_NOISY)
            for nudge in range(_MAX_NUDGES):
                slope_beyond = self._slope_beyond(row, column, nudge_fraction, nudge)
                slope_change = np.abs(slope_beyond - table.central[row - 1, column])
                slope_change *= sequence.steps[row, column] / change
                # A central difference sees half of a jump that is on one side.
                height = np.where(slope_change < allowed, 2 * change, 0)
                heights[column] = np.maximum(heights[column], height)
                change = np.where(slope_change > _CROSSED_ANOTHER_JUMP, change, 0)
                if not change.any():
                    break
        return heights

    def _slope_beyond(self, row: int, column: int, fraction: float, nudge: int) -> Array:
        """Return the slope of f just beyond a step of the table, averaged over the two sides of x.

        The step is lengthened by `fraction` of itself, again and again, and the slope is measured
        across lengthening number `nudge`. A shortened step could cross back over a kink and find
        the old slope, which would be taken for a jump.
        """
        sequence = self._sequence
        direction = sequence.directions[column]
        steps = sequence.steps[:, column, 0]
        rise = sequence.forward[row, column] - sequence.backward[row, column]
        samples = self._nudged.setdefault((row, column), [(steps[row], rise)])
        if len(samples) < nudge + 2:
            last_step, _ = samples[-1]
            wanted = last_step + max(steps[row] * fraction, steps[0])
            step = float(direction.representable_steps(np.array(wanted), self._f.arrays))
            rise = self._f.change(direction, step) - self._f.change(direction, -step)
            samples.append((step, rise))
        inner_step, inner_rise = samples[nudge]
        outer_step, outer_rise = samples[nudge + 1]
        return np.asarray((outer_rise - inner_rise) / (2 * (outer_step - inner_step)))


def _may_be_zero(estimates: DerivativeEstimates) -> Array:
    """Return where a derivative does not stand out clearly from its error bar."""
    may_be_zero: Array = np.abs(estimates.value) < _SIGNIFICANT_ERROR_BARS * estimates.error
    return may_be_zero
