"""The two ways to measure directional derivatives, which differ in the step sizes that they try.

`quick_estimate` tries three step sizes near the textbook optimum, which is enough for most
functions. `sweep` tries every step size from one ulp (unit in the last place) upwards. It measures
the noise of f instead of assuming it, so it also copes with kinks, jumps and cancellation.

Here f is the function under test, and x is its input. The outputs of f are reduced to a short
vector of real *components*, each of which gets its own derivative.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.measure.directions import Direction
from unified_api.gradients.checker.measure.local_function import LocalFunction
from unified_api.gradients.checker.measure.noise import Measurement, NoiseAnalysis
from unified_api.gradients.checker.measure.richardson import DerivativeEstimates
from unified_api.gradients.checker.measure.steps import StepSequence

_QUICK_STEPS = 3  # the fewest that give one extrapolated value with an error bar

# The calls of f for each direction.
QUICK_ESTIMATE_CALLS = 2 * _QUICK_STEPS
SWEEP_CALLS = 50  # roughly

_MAX_BATCH_CELLS = 4096  # directions times output components, which bounds the memory of a table
_MIN_SWEEP_STEPS = 5  # gives three extrapolated values, also in half precision
_FIRST_ROUND_LIMIT = 0.3  # times x: a sweep starts with the steps that leave the sign of x alone
_STEPS_PER_ROUND = 4  # then it adds this many at a time, and checks whether to go on

# Steps larger than x help only if f is linear far out, and a large constant term hides its
# derivative.
_MAX_STEP = 2.0**24  # times x
# Such steps are seldom of use, so they are tried only while the error exceeds both of these.
_POOR_RELATIVE_ERROR = 1e-4
_POOR_ABSOLUTE_ERROR = 1e-6


def batches(indices: Array, components: int) -> Iterator[Array]:
    """Split the indices of directions into groups that are small enough to measure together.

    `components` is the number of output components that each direction has derivatives for.
    """
    size = max(_MAX_BATCH_CELLS // components, 1)
    return (indices[start : start + size] for start in range(0, len(indices), size))


def quick_estimate(
    f: LocalFunction,
    directions: Sequence[Direction],
    random: np.random.Generator,
    step: float | None = None,
) -> Measurement:
    """Measure derivatives from three step sizes, of which `step` is the smallest if it is given.

    It assumes that f has no noise but the rounding of its outputs, so an error bar can be too
    narrow. That is safe, because a mismatch is always confirmed by sweeps.
    """
    sequence = StepSequence(f, directions, skip_if_flat=True)
    # The cube root balances rounding error against the truncation error of a central difference.
    relative_step = max(sequence.eps, f.output_eps) ** (1 / 3) * random.uniform(0.5, 0.7)
    smallest = sequence.scales * relative_step if step is None else np.full(len(directions), step)
    growth = sequence.ratio ** np.arange(_QUICK_STEPS)[:, None]
    sequence.extend(smallest * growth, is_active=np.ones(len(directions), bool))
    table = sequence.table()
    estimates = table.best_estimates(f.rounding)
    # An output may be constant through cancellation, which hides a derivative up to this size.
    hidden = np.where(estimates.value == 0, f.output_eps / sequence.scales_or_one, 0)
    trend = dataclasses.replace(estimates, error=estimates.error + hidden)
    return Measurement(on_plateau=estimates, local=estimates, trend=trend, table=table)


def sweep(
    f: LocalFunction,
    directions: Sequence[Direction],
    random: np.random.Generator,
    target_error: float,
) -> Measurement:
    """Measure derivatives at growing step sizes, until their relative error is below the target.

    With a `target_error` of 0, it skips no step size that could help.
    """
    sequence = StepSequence(f, directions, skip_if_flat=target_error > 0)
    analysis = NoiseAnalysis(sequence)
    smallest = sequence.eps * random.uniform(1, 1.5)  # so that no two sweeps share a step size
    count = int(np.log(_FIRST_ROUND_LIMIT / smallest) / np.log(sequence.ratio)) + 1
    growth = sequence.ratio ** np.arange(max(count, _MIN_SWEEP_STEPS))[:, None]
    is_active = np.ones(len(directions), bool)
    sequence.extend(sequence.scales * smallest * growth, is_active)
    while True:
        measurement = analysis.measurement()
        is_active &= _needs_larger_steps(sequence, measurement.trend, target_error)
        if not is_active.any():
            return measurement
        growth = sequence.ratio ** np.arange(1, _STEPS_PER_ROUND + 1)[:, None]
        sequence.extend(sequence.steps[-1, :, 0] * growth, is_active)


def _needs_larger_steps(
    sequence: StepSequence, estimates: DerivativeEstimates, target_error: float
) -> Array:
    """Return, for each direction, whether larger steps could improve any of its estimates."""
    scales = sequence.scales_or_one
    largest_step = sequence.steps[-1]
    error = estimates.error
    is_known = np.isfinite(error)
    magnitude = (np.abs(estimates.value) + estimates.kink).max(axis=1, keepdims=True)
    misses_target = is_known & (error >= target_error * magnitude)

    is_improving = is_known & (estimates.step >= sequence.steps[-_STEPS_PER_ROUND])
    is_poor = (error > _POOR_RELATIVE_ERROR * magnitude) & (error * scales > _POOR_ABSOLUTE_ERROR)
    may_exceed_x = is_improving & is_poor & (largest_step < _MAX_STEP * scales)
    needs: Array = np.where(largest_step < scales, misses_target, may_exceed_x).any(axis=1)
    return needs
