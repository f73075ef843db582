"""The records of what a check has found, before they are put into words for the report.

They refer to a `Comparison`, which holds the claimed and the measured derivatives along some
directions, and to some of those directions by their indices.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.measure.leaves import CheckedLeaf
from unified_api.gradients.checker.report import Finding

_MAX_LISTED_ENTRIES = 3  # more would make a message hard to read


class WrongDerivative(NamedTuple):
    """A claimed derivative that is confirmed to be wrong.

    Attributes:
        comparison: The comparison that showed it.
        indices: The directions that were examined together, which all move the same inputs.
        wrong_index: The direction among them that was confirmed.
    """

    comparison: Comparison
    indices: Array
    wrong_index: int


class UndecidedDerivatives(NamedTuple):
    """Derivatives of one input that could be shown neither right nor wrong.

    Attributes:
        comparison: The comparison that has them.
        indices: Their directions.
        resolution: The relative error that could go unseen, if the trouble is that it is too large.
    """

    comparison: Comparison
    indices: Array
    resolution: float = np.inf


class Fault(NamedTuple):
    """A reason to fail the check.

    Attributes:
        what: A finished finding, or a wrong derivative that is still to be described.
        probe: A description of the inputs at which it was found. None for the user's own.
        inputs: Those inputs, by name.
    """

    what: Finding | WrongDerivative
    probe: str | None = None
    inputs: dict[str, Any] | None = None


@dataclasses.dataclass
class Outcome:
    """What has been learned so far. It is still valid if the check runs out of calls.

    Attributes:
        faults: The reasons to fail.
        undecided: The reasons to be inconclusive, as records or as finished sentences.
        notes: What was left out or let through, and why.
        comparisons: The main comparison of each rule that was checked, for the plot.
        resolutions: For each input that passed, the relative error that could have gone unseen.
        is_smooth: Whether f had no kink, jump or infinite derivative along any direction.
    """

    faults: list[Fault] = dataclasses.field(default_factory=list)
    undecided: list[UndecidedDerivatives | str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    resolutions: list[float] = dataclasses.field(default_factory=list)
    is_smooth: bool = True


def describe_entries(comparison: Comparison, indices: Array) -> str:
    """Return what these directions of one input move, as in "x" or "x at [0], [2]"."""
    leaf: CheckedLeaf = comparison.directions[indices[0]].leaf
    entries = [comparison.directions[index].entry for index in indices]
    located = [leaf.locate(entry) for entry in entries if entry is not None]
    array_indices = list(dict.fromkeys(array_index for array_index, _ in located))
    if not array_indices or not leaf.array.ndim:
        return leaf.name
    listed = ", ".join(str(list(each)) for each in array_indices[:_MAX_LISTED_ENTRIES])
    unlisted = len(array_indices) - _MAX_LISTED_ENTRIES
    return f"{leaf.name} at {listed}" + (f" and {unlisted} more" if unlisted > 0 else "")
