"""Finds one wrong entry in the gradient of an input.

The check of a large input shows only that a derivative is wrong along some direction, which moves
all of the input's entries at once. This file narrows that down to one entry.
"""

import numpy as np

from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.judge.confirmation import confirmed_mismatch
from unified_api.gradients.checker.judge.point import SMALL_LEAF
from unified_api.gradients.checker.measure.directions import coordinate_directions

# Most mistakes spoil most entries, so a few random entries are tried before the costly bisection.
_RANDOM_ENTRIES = 3


def compare_single_entries(comparison: Comparison, wrong_index: int) -> Comparison:
    """Compare some entries of the input that direction `wrong_index` moves, one at a time.

    The entries include a wrong one, if it can be found.
    """
    point = comparison.point
    leaf = comparison.directions[wrong_index].leaf

    def compare(entries: list[int]) -> Comparison:
        directions = coordinate_directions(leaf, sorted(set(entries)))
        return Comparison(point, directions, comparison.in_own_dtype).measure()

    if leaf.size <= SMALL_LEAF and not point.is_costly:
        return compare(list(range(leaf.size)))
    largest = int(np.argmax(np.abs(point.claim.gradients[leaf.slot][0])))
    entries = [largest, *map(int, point.random.integers(leaf.size, size=_RANDOM_ENTRIES))]
    sampled = compare(entries)
    if confirmed_mismatch(sampled, sampled.all_indices) is not None:
        return sampled
    return compare([*entries, _bisect(comparison, wrong_index)])


def _bisect(comparison: Comparison, wrong_index: int) -> int:
    """Return the entry that is reached by always keeping the half whose claim is further off."""
    direction = comparison.directions[wrong_index]
    # The halves reuse the step size that was best for the whole, which saves a search each time.
    local = comparison.local
    is_significant = np.abs(local.value[wrong_index]) > local.error[wrong_index]
    steps = local.step[wrong_index]
    step = float(np.median(steps[is_significant] if is_significant.any() else steps))
    start, stop = 0, direction.leaf.size
    while stop - start > 1:
        middle = (start + stop) // 2
        directions = [direction.restricted(start, middle), direction.restricted(middle, stop)]
        halves = Comparison(comparison.point, directions, comparison.in_own_dtype)
        halves.quick_estimate(halves.all_indices, step)
        assessment = halves.assess()
        first_gap, second_gap = np.nan_to_num(assessment.excess / assessment.tolerance).max(axis=0)
        if first_gap >= second_gap:
            stop = middle
        else:
            start = middle
    return start
