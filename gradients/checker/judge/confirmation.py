"""Makes sure that a mismatch between a claimed and a measured derivative is a real mistake.

A mismatch must survive two new measurements with fresh step sizes. Then it is tested for the known
ways in which rounding makes a computed f hide a derivative that its formula does have. A mismatch
that rounding could explain is marked undecided, so that it gives neither a fail nor a pass.

A *claim* is the derivative that the rule under test gives. It is *off* if it misses the measured
derivative by more than the tolerance, and the *gap* is the distance between the two. An ulp is a
unit in the last place.
"""

from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import FEW_ULPS_POWER, Array, largest
from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.measure.derivatives import quick_estimate
from unified_api.gradients.checker.measure.directions import whole_input_direction
from unified_api.gradients.checker.measure.perturbations import random_factors

_CONFIRMING_SWEEPS = 2  # one sweep over the step sizes can underestimate the noise by chance
_ONE_DIGIT = 1 / 16  # values that differ by less, relatively, have their first digit in common
_RERUNS_AT_POINT = 6  # as many as the pairs of reruns that give a claim its interval

# The test for an oscillation samples the claim at a step divided by the roots of these numbers.
# The roots have irrational ratios, so no period divides all of the distances.
_STEP_DIVISOR_SQUARES = 1, 2, 3, 5, 7, 11, 13
_OSCILLATION = 1 / 4  # times the gap: a claim that strays this far from a parabola is not smooth


def confirmed_mismatch(comparison: Comparison, indices: Array) -> int | None:
    """Return the index of a direction among `indices` whose claim is surely wrong, or None.

    Directions that are neither confirmed nor cleared are marked in `comparison.is_undecided`.
    """
    while True:
        mismatches = comparison.mismatches(indices)
        if not mismatches.size:
            return None
        worst = int(mismatches[0])
        if _survives_new_measurements(comparison, worst):
            if not _RoundingTests(comparison, worst).could_explain_mismatch():
                return worst
            comparison.is_undecided[worst] = True


def _survives_new_measurements(comparison: Comparison, index: int) -> bool:
    """Return whether a direction's claim is still off after each of the confirming sweeps."""
    was_off = comparison.assess().is_off[:, index] & comparison.point.is_dense_cotangent
    indices = np.array([index])
    for _ in range(_CONFIRMING_SWEEPS):
        comparison.sweep(indices, target_error=0)
        if not comparison.mismatches(indices).size:
            # A vaguer measurement does not clear the claim: had it not been off, a pass would have
            # stated the finer resolution of the first measurement.
            is_only_excused = comparison.is_excused_by_vague_trend()[:, index]
            comparison.is_undecided[index] = (was_off & is_only_excused).any()
            return False
    return True


class _RoundingTests:
    """Tests one direction that is off, under the cotangent that shows the mismatch most clearly."""

    def __init__(self, comparison: Comparison, index: int) -> None:
        self._comparison = comparison
        self._point = comparison.point
        self._f = comparison.f
        self._index = index
        self._direction = comparison.directions[index]
        assessment = comparison.assess()
        row = int(np.nan_to_num(assessment.excess / assessment.tolerance)[:, index].argmax())
        self._row = row
        self._weights = comparison.point.weights[row]
        self._claimed = comparison.formula[row, index]
        self._measured = assessment.measured[row, index]
        self._gap = assessment.excess[row, index]
        # How much the claim varies a few ulps away, beyond what a kink explains.
        self._spread = comparison.spread[row, index] - 2 * assessment.kink[row, index]

    def could_explain_mismatch(self) -> bool:
        """Return whether the claim may be a true derivative that rounding keeps f from showing."""
        return (
            self._is_lost_in_rounding_of_f()
            or self._is_claim_ill_conditioned()
            or self._is_claim_oscillating()
            or self._is_at_pole()
            or self._is_on_rounding_plateau()
        )

    def _is_lost_in_rounding_of_f(self) -> bool:
        """Return whether outputs that are mostly noise, or never changed, can explain the gap."""
        point, f, local = self._point, self._f, self._comparison.local
        weights = np.abs(self._weights)
        factors = random_factors(point.leaves, point.random)
        vectors = [factor * leaf.magnitudes() for leaf, factor in zip(point.leaves, factors)]
        everywhere = whole_input_direction(point.leaves, vectors)
        eps = f.step_eps(everywhere)
        step = eps**FEW_ULPS_POWER
        noise = np.fmax(np.abs(f.change(everywhere, step)), np.abs(f.change(everywhere, -step)))
        # An output whose first digit changes over a few ulps is what is left of terms that cancel.
        cancelled = weights @ np.where(noise > _ONE_DIGIT * f.magnitudes, noise, 0)
        # A constant output shows none of its rounding, which may be an ulp of the largest input.
        is_constant = ((local.value == 0) & (local.kink == 0))[self._index] & (weights > 0)
        ulp = eps * self._largest_input()
        unseen = ulp * np.hypot.reduce((weights / local.step[self._index])[is_constant])
        return bool(self._gap < cancelled / self._direction.scale + unseen)

    def _is_claim_ill_conditioned(self) -> bool:
        """Return whether the claim's own rounding error is a fair part of the gap.

        The rule is rerun at the point itself too, as it may be ill-conditioned only there.
        """
        reruns = 0 if self._point.is_costly else _RERUNS_AT_POINT
        at_point = [self._claimed_at(self._comparison.rerun_f.arrays) for _ in range(reruns)]
        spread = np.fmax(self._spread, np.ptp([self._claimed, *at_point]))
        return bool(spread > _ONE_DIGIT * self._gap)

    def _is_claim_oscillating(self) -> bool:
        """Return whether the claim oscillates within the shortest step that could refute it.

        The derivative of 1e20 + sin(x) does: a step that changes that f spans many periods.
        """
        comparison = self._comparison
        nearby = comparison.nearby_claim[self._row, self._index]
        if not abs(nearby - self._claimed) < abs(nearby - self._measured):
            return False  # the claim is wrong at the point, and only there
        is_weighted = self._weights != 0
        errors = comparison.trend.error[self._index, is_weighted]
        steps = comparison.trend.step[self._index, is_weighted]
        noise = np.hypot.reduce(np.abs(self._weights[is_weighted] * errors * steps))
        step = min(2 * noise / self._gap, steps.max())
        ulp = self._f.precision.eps * self._direction.scale
        if not step > ulp or self._point.is_costly:
            return False
        # The mean of a smooth claim changes with the square of the distance, so these are equal.
        curvatures = [
            (self._mean_claim_at_distance(step / square**0.5) - self._claimed) * square
            for square in _STEP_DIVISOR_SQUARES
        ]
        return bool(np.ptp(curvatures) > _OSCILLATION * self._gap)

    def _is_at_pole(self) -> bool:
        """Return whether a pole is so near that every step spans it.

        The claim then varies wildly nearby, and f changes about as fast as claimed over one ulp.
        """
        if not _ONE_DIGIT * self._spread > abs(self._measured):
            return False
        ulp = 2 * self._f.step_eps(self._direction) * self._direction.scale
        right = abs(self._weights @ self._f.change(self._direction, ulp))
        left = abs(self._weights @ self._f.change(self._direction, -ulp))
        return bool(np.fmax(right, left) > _ONE_DIGIT * self._gap * ulp)

    def _is_on_rounding_plateau(self) -> bool:
        """Return whether the steps were too short to show the claim, and longer steps confirm it.

        A step is too short if, over it, the gap would change f by less than an ulp of an input.
        """
        step = self._comparison.trend.step[self._index, self._weights != 0].max()
        ulp = self._f.step_eps(self._direction) * self._largest_input()
        if not self._gap * step < ulp:
            return False
        at_long_steps = quick_estimate(self._f, [self._direction], self._point.random).local
        distance = abs(self._weights @ at_long_steps.value[0] - self._claimed)
        error = np.abs(self._weights) @ at_long_steps.error[0]
        return bool(distance + error < _ONE_DIGIT * self._gap)

    def _largest_input(self) -> float:
        return max(largest(leaf.values) for leaf in self._point.leaves)

    def _mean_claim_at_distance(self, step: float) -> float:
        """Return the mean of the finite claims at a step to either side, or NaN if it has none."""
        f = self._comparison.rerun_f
        claims = [self._claimed_at(f.inputs_after(self._direction, x)) for x in (step, -step)]
        finite = [claim for claim in claims if np.isfinite(claim)]
        return sum(finite) / len(finite) if finite else np.nan

    def _claimed_at(self, arrays: Sequence[Array] | None) -> float:
        return float(self._comparison.claimed_at(arrays, [self._direction])[self._row, 0])
