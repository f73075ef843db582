"""From a claim that is off to one that is wrong. Any doubt on the way is no pass either."""

from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker.engines.precision import Array, largest
from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.measure.derivatives import glance
from unified_api.gradients.checker.measure.directions import Line, Move, random_signs

_CONFIRMATIONS = 2  # climbs, each with fresh steps
_ONE_DIGIT = 1 / 16  # values that differ by less, relatively, have their first digit in common
_WAVY = 1 / 4  # of the gap: a claim that strays so far from a parabola is not smooth
_SQUARES = 1, 2, 3, 5, 7, 11, 13  # no wave has a period that divides the roots of them all
_RESCALINGS = 6  # as many as the pairs of reruns that give a claim its interval


def convict(comparison: Comparison, numbers: Array) -> int | None:
    """A line among `numbers` whose claim is wrong beyond doubt. None if there is none."""
    while (worst := comparison.suspects(numbers)[:1]).size:
        was_off = comparison.assess().off & comparison.point.weights.all(axis=1, keepdims=True)
        for _ in range(_CONFIRMATIONS):
            comparison.climb(worst, goal=0)
            if not comparison.suspects(worst).size:
                # Had the claim not been off, a pass would have stated the earlier resolution.
                comparison.undecided[worst] = (was_off & comparison.only_blurred())[:, worst].any()
                break
        else:
            if not _Suspect(comparison, int(worst[0])).is_beyond_f():
                return int(worst[0])
            comparison.undecided[worst] = True
    return None


class _Suspect:
    """A line that is off, under the cotangent that shows it most."""

    def __init__(self, comparison: Comparison, number: int) -> None:
        self.comparison, self.point, self.number = comparison, comparison.point, number
        self.line, self.found = comparison.lines[number], comparison.assess()
        self.row = int(np.nan_to_num(self.found.excess / self.found.tolerance)[:, number].argmax())
        self.at = self.row, number
        self.claimed, self.gap = comparison.formula[self.at], self.found.excess[self.at]
        self.swing = comparison.spread[self.at] - 2 * self.found.kink[self.at]  # a few ulps away

    def is_beyond_f(self) -> bool:
        """Whether the claim may describe what rounding keeps f from showing."""
        return (
            self._is_swallowed()
            or self._is_unsteady()
            or self._is_wavy()
            or self._is_at_pole()
            or self._is_on_a_tread()
        )

    def _is_unsteady(self) -> bool:
        """Under its own rounding, a few ulps away or here: just one may be ill-conditioned."""
        count = 0 if self.point.is_costly else _RESCALINGS
        here = [self._claimed_at(self.comparison.origin.arrays) for _ in range(count)]
        return bool(np.fmax(self.swing, np.ptp([self.claimed, *here])) > _ONE_DIGIT * self.gap)

    def _is_at_pole(self) -> bool:
        """One so near that every step spans it. Then f bears the claim out over a single ulp."""
        surface, weights = self.comparison.surface, self.point.weights[self.row]
        if not _ONE_DIGIT * self.swing > abs(self.found.measured[self.at]):
            return False
        ulp = 2 * surface.step_eps(self.line) * self.line.scale
        moves = [abs(weights @ surface.change(self.line, step)) for step in (ulp, -ulp)]
        return bool(np.fmax(*moves) > _ONE_DIGIT * self.gap * ulp)

    def _is_swallowed(self) -> bool:
        """By terms that have cancelled, or by the rounding of an output that stays put."""
        point, surface, local = self.point, self.comparison.surface, self.comparison.local
        pairs = zip(point.leaves, random_signs(point.leaves, point.random))
        line = Line([Move(leaf, slice(None), signs * leaf.sizes()) for leaf, signs in pairs], 1.0)
        eps, weights = surface.step_eps(line), np.abs(point.weights[self.row])
        few_ulps = eps ** (7 / 8)
        noise = np.fmax(*(np.abs(surface.change(line, step)) for step in (few_ulps, -few_ulps)))
        lost = weights @ np.where(noise > _ONE_DIGIT * surface.sizes, noise, 0)
        # A still output shows none of its rounding, which may be that of the largest input.
        still = ((local.value == 0) & (local.kink == 0))[self.number] & (weights > 0)
        ulp = eps * max(largest(leaf.values) for leaf in point.leaves)
        unseen = ulp * np.hypot.reduce((weights / local.step[self.number])[still])
        return bool(self.gap < lost / self.line.scale + unseen)

    def _is_on_a_tread(self) -> bool:
        """All that refutes it is less than an input's ulp, and longer steps bear it out."""
        point, surface = self.point, self.comparison.surface
        weights = point.weights[self.row]
        step = self.comparison.trend.step[self.number, weights != 0].max()
        ulp = surface.step_eps(self.line) * max(largest(leaf.values) for leaf in point.leaves)
        if not self.gap * step < ulp:
            return False
        far = glance(surface, [self.line], point.random).local
        distance = abs(weights @ far.value[0] - self.claimed) + np.abs(weights) @ far.error[0]
        return bool(distance < _ONE_DIGIT * self.gap)

    def _is_wavy(self) -> bool:
        """As that of 1e20 + sin(x) is, over the shortest step that could refute it."""
        comparison, number, weights = self.comparison, self.number, self.point.weights[self.row]
        beside = comparison.beside[self.at]
        if not abs(beside - self.claimed) < abs(beside - self.found.measured[self.at]):
            return False  # it is wrong at the point, and only there
        weighed = weights != 0
        errors = comparison.trend.error[number, weighed]
        steps = comparison.trend.step[number, weighed]
        noise = np.hypot.reduce(np.abs(weights[weighed] * errors * steps))
        step = min(2 * noise / self.gap, steps.max())
        if not step > comparison.surface.precision.eps * self.line.scale or self.point.is_costly:
            return False
        # A smooth claim bends with the square of the distance, which extrapolation allows for.
        bends = [(self._claimed_around(step / n**0.5) - self.claimed) * n for n in _SQUARES]
        return bool(np.ptp(bends) > _WAVY * self.gap)

    def _claimed_around(self, step: float) -> float:
        """The mean of the claims a step to either side, of those sides that have one."""
        sides = (self.comparison.origin.moved(self.line, each) for each in (step, -step))
        ends = [slope for slope in map(self._claimed_at, sides) if np.isfinite(slope)]
        return sum(ends) / len(ends) if ends else np.nan

    def _claimed_at(self, arrays: Sequence[Array] | None) -> float:
        return float(self.comparison.claimed_at(arrays, [self.line])[self.row, 0])
