"""From a wrong slope along a long line to the entry that is to blame."""

import numpy as np

from unified_api.gradients.checker.comparison import Comparison
from unified_api.gradients.checker.lines import coordinates, restricted

SMALL_LEAF = 128
_SAMPLES = 3


def find_entries(comparison: Comparison, guilty: int, goal: float) -> Comparison:
    """Single entries of the leaf that line `guilty` moves, with a wrong one if it can be found."""
    point, leaf = comparison.point, comparison.lines[guilty].moves[0].leaf

    def measured(entries: list[int]) -> Comparison:
        found = Comparison(point, coordinates(leaf, sorted(set(entries))), comparison.surface)
        found.settle(goal)
        return found

    if leaf.size <= SMALL_LEAF:
        return measured(list(range(leaf.size)))
    # Most mistakes spoil most entries, and then a few samples are cheaper than a search.
    largest = int(np.argmax(np.abs(point.gradients[0][leaf.slot])))
    entries = [largest, *map(int, point.random.integers(leaf.size, size=_SAMPLES))]
    sampled = measured(entries)
    if sampled.convict(sampled.everything) is not None:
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
        halves = Comparison(comparison.point, parts, comparison.surface)
        halves.glance(halves.everything, step)
        found = halves.assess()
        first, second = np.nan_to_num(found.excess / found.tolerance).max(axis=0)
        start, stop = (start, middle) if first >= second else (middle, stop)
    return start
