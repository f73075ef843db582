"""From a wrong slope along a long line to the entry that is to blame."""

import numpy as np

from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.judge.confirmation import convict
from unified_api.gradients.checker.judge.point import SMALL_LEAF
from unified_api.gradients.checker.measure.directions import coordinates, restricted

_SAMPLES = 3


def find_entries(comparison: Comparison, guilty: int) -> Comparison:
    """Single entries of the leaf that line `guilty` moves, with a wrong one if it can be found."""
    point, leaf = comparison.point, comparison.lines[guilty].moves[0].leaf

    def measured(entries: list[int]) -> Comparison:
        lines = coordinates(leaf, sorted(set(entries)))
        return Comparison(point, lines, comparison.narrow).settled()

    if leaf.size <= SMALL_LEAF and not point.is_costly:
        return measured(list(range(leaf.size)))
    # Most mistakes spoil most entries, and then a few samples are cheaper than a search.
    largest = int(np.argmax(np.abs(point.claim.gradients[leaf.slot][0])))
    entries = [largest, *map(int, point.random.integers(leaf.size, size=_SAMPLES))]
    sampled = measured(entries)
    if convict(sampled, sampled.everything) is not None:
        return sampled
    return measured([*entries, _bisect(comparison, guilty)])


def _bisect(comparison: Comparison, guilty: int) -> int:
    """Follows the half in which the claim is further outside its error bar."""
    line = comparison.lines[guilty]
    moving = np.abs(comparison.local.value[guilty]) > comparison.local.error[guilty]
    steps = comparison.local.step[guilty]
    step = float(np.median(steps[moving] if moving.any() else steps))
    start, stop = 0, line.moves[0].leaf.size
    while stop - start > 1:
        middle = (start + stop) // 2
        parts = [restricted(line, start, middle), restricted(line, middle, stop)]
        halves = Comparison(comparison.point, parts, comparison.narrow)
        halves.glance(halves.everything, step)
        found = halves.assess()
        first, second = np.nan_to_num(found.excess / found.tolerance).max(axis=0)
        start, stop = (start, middle) if first >= second else (middle, stop)
    return start
