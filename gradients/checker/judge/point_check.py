"""The verdict on the numbers at one point.

A leaf fails if a claim and a measurement are apart. It passes if an error of a stated size would
have set them apart. Otherwise it is in doubt.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.judge.comparison import Comparison
from unified_api.gradients.checker.judge.confirmation import convict
from unified_api.gradients.checker.judge.point import COSTLY_INPUT, GROSS_ERROR, Point
from unified_api.gradients.checker.judge.resolution import (
    COARSEST_PASS,
    Resolution,
    Witness,
    all_but_vanishes,
    only_rounding_hides,
    resolution,
)
from unified_api.gradients.checker.measure import directions
from unified_api.gradients.checker.measure.derivatives import CLIMB_CALLS, GLANCE_CALLS
from unified_api.gradients.checker.measure.directions import Leaf, Line
from unified_api.gradients.checker.report import Finding

_MOST_BROKEN = 4  # entries with no finite claim that are measured alone
_MOST_NAMED = 3  # entries in a message
_BLUNT = 16  # times the goal: a resolution at which further directions are tried
_RESIDUE_ULPS = 64  # of the steepest slope: what rounding leaves of a gradient that is zero


class Conviction(NamedTuple):
    """Line `guilty` is wrong. It is among `numbers`, which move the same leaves."""

    comparison: Comparison
    numbers: Array
    guilty: int


class Doubt(NamedTuple):
    """These lines of a leaf neither convict nor clear it."""

    comparison: Comparison
    numbers: Array
    resolution: float = np.inf  # that was reached, if the doubt is that it is too coarse


class Fault(NamedTuple):
    what: Finding | Conviction
    probe: str | None = None
    inputs: dict[str, Any] | None = None


@dataclasses.dataclass
class Outcome:
    """What has been learned so far. It outlives a check that runs out of calls."""

    faults: list[Fault] = dataclasses.field(default_factory=list)
    doubts: list[Doubt | str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    resolutions: list[float] = dataclasses.field(default_factory=list)
    smooth: bool = True


class Examination:
    """Every coordinate of a small input; a few directions in each leaf of a large one."""

    def __init__(self, point: Point, outcome: Outcome) -> None:
        self.point, self.outcome = point, outcome
        self.leaves = [leaf for leaf in point.leaves if leaf.size]
        self.needs_neighbour = False  # a kink here has left the claim much room
        self.deferred: list[Doubt] = []  # on which the point beside the kink has the last word
        self._coarsest = COARSEST_PASS + _BLUNT * point.options.tolerance
        self._of_zeros: list[float] = []  # the resolutions of leaves whose gradient is zero
        self._rounded_off: list[str] = []  # a deep model has dozens, and one note does for all

    def run(self) -> None:
        point, outcome = self.point, self.outcome
        before = len(outcome.faults)
        comparison = Comparison(point, [line for leaf in self.leaves for line in self._lines(leaf)])
        outcome.comparisons.append(comparison)
        if not point.is_costly:
            comparison.settled()
        # Moving a huge leaf takes longer than f does, and most faults spoil a small one too.
        for count, leaf in enumerate(sorted(self.leaves, key=lambda x: x.size > COSTLY_INPUT)):
            if (len(outcome.faults) - before) * point.size > COSTLY_INPUT:
                left = len(self.leaves) - count
                outcome.notes.append(f"so large a check stops here, with {left} inputs still to do")
                break
            numbers = np.flatnonzero([line.moves[0].leaf is leaf for line in comparison.lines])
            if point.is_costly:
                comparison.settled(numbers)
            if self._clears(comparison, numbers) and not point.is_probe:
                self._weigh(leaf, comparison, numbers)
        # The steepest slope is no yardstick if it is only what rounding leaves of a zero.
        found, slopes = comparison.assess(), comparison.local
        is_real = (np.abs(found.measured) > found.tolerance).any()
        outcome.resolutions += [self._stated(x) if is_real else np.inf for x in self._of_zeros]
        outcome.smooth &= not slopes.kink.any() and bool(np.isfinite(slopes.error).all())
        if names := self._rounded_off:
            others = f", like that of {len(names) - 1} more," if names[1:] else ""
            outcome.notes.append(
                f"the gradient of {names[0]}{others} is right in float64, and in its own dtype "
                "loses no more to rounding than f does"
            )
        if len(outcome.faults) == before and (slopes.kink.any() or point.has_ties):
            self._examine_kinks(comparison)

    def _lines(self, leaf: Leaf) -> list[Line]:
        point = self.point
        affordable = point.subject.budget.affords(CLIMB_CALLS * point.size) and not point.is_probe
        if leaf.size == 1 or (point.small[leaf.slot] and affordable):
            return directions.coordinates(leaf, range(leaf.size))
        # An infinity would swamp a whole line, so such entries are taken out and taken alone.
        broken = np.flatnonzero(~np.isfinite(point.claim.gradients[leaf.slot][0]))
        found = directions.coordinates(leaf, broken[:: broken.size // _MOST_BROKEN + 1].tolist())
        for lift in [True] if point.is_probe else [True, False]:
            weights = directions.signed_weights(point.random, leaf.size)
            weights[broken] = 0
            if not lift and leaf.values.any():
                weights[leaf.values == 0] = 0  # kinks there would blur the slopes of the rest
            found.append(directions.along(leaf, weights, "along a random direction", lift=lift))
        return found

    def _clears(self, comparison: Comparison, numbers: Array) -> bool:
        """Whether these lines are right, also in their own dtype. If not, it records why."""
        if (guilty := convict(comparison, numbers)) is not None:
            self.outcome.faults.append(Fault(Conviction(comparison, numbers, guilty)))
            return False
        rounded, rough = comparison.lost_to_rounding(numbers)
        if rough.size:
            narrow = Comparison(self.point, [comparison.lines[n] for n in rough], narrow=True)
            narrow.in_double = comparison.assess().measured[:, rough]
            if not self._clears(narrow.settled(), narrow.everything):
                return False
        if (undecided := numbers[comparison.undecided[numbers]]).size:
            self.outcome.doubts.append(Doubt(comparison, undecided))
        elif rounded.size and comparison.lines[rounded[0]].name not in self._rounded_off:
            self._rounded_off.append(comparison.lines[rounded[0]].name)
        return not undecided.size

    def _weigh(self, leaf: Leaf, comparison: Comparison, numbers: Array) -> None:
        """No line of this leaf is off: would one have been?"""
        point, outcome = self.point, self.outcome
        comparison.gauge()
        is_blurred = self._note_kinks(leaf, comparison, numbers)
        self.needs_neighbour |= is_blurred
        witnesses: list[Witness] = [(comparison, numbers)]
        found = resolution(leaf, witnesses)
        for line in self._last_resorts(leaf, comparison, numbers):
            if found.relative <= _BLUNT * point.goal + point.options.tolerance or not found.size:
                break
            extra = Comparison(point, [line]).settled()
            if not self._clears(extra, extra.everything):
                return
            if comparison.lines[numbers[-1]].entry is None:
                extra.gauge()
                witnesses.append((extra, extra.everything))
                found = resolution(leaf, witnesses)
        found = resolution(leaf, witnesses, stated=True)
        if found.relative > self._coarsest:
            # Only a large error would have failed, so a pass must show that there is none smaller.
            bound = resolution(leaf, witnesses, strict=True).relative
            found = found._replace(relative=max(bound, self._coarsest))
        doubt = Doubt(comparison, numbers, found.relative)
        if not np.isfinite(comparison.claimed[0, numbers]).all():
            outcome.doubts.append(doubt)
        elif found.relative <= self._coarsest:
            outcome.resolutions.append(found.relative)
        elif is_blurred:
            self.deferred.append(doubt)
        elif self._vanishes(found, comparison, numbers):
            outcome.notes.append(
                f"the gradient of {leaf.name} all but vanishes, and was checked to "
                f"±{found.absolute:.0e}"
            )
            if self._is_zero(found):
                self._of_zeros.append(found.absolute / point.steepest)
            else:
                outcome.resolutions.append(np.inf)
        else:
            outcome.doubts.append(doubt)

    def _vanishes(self, found: Resolution, comparison: Comparison, numbers: Array) -> bool:
        """A small slope that drowns in the noise of a solver is unresolved, not vanishing."""
        if not all_but_vanishes(comparison, numbers):
            return False
        return self._is_zero(found) or only_rounding_hides(comparison, numbers)

    def _is_zero(self, found: Resolution) -> bool:
        point = self.point
        eps = (point.surface if point.wide_claim else point.native).precision.eps
        return found.size < _RESIDUE_ULPS * eps * point.steepest

    def _stated(self, relative: float) -> float:
        return relative if relative <= self._coarsest else np.inf

    def _note_kinks(self, leaf: Leaf, comparison: Comparison, numbers: Array) -> bool:
        """True if they are many on one line, or between pieces of f that no line reaches."""
        found = comparison.assess()
        kinked = comparison.local.kink[numbers].any(axis=1)
        hidden = (comparison.hidden_pieces(found.kink, found.turn) - found.error)[:, numbers]
        slight = self.point.goal * found.scale[:, numbers].max(axis=1, keepdims=True)
        switching = (hidden > slight).any(axis=0) & (self.point.has_ties or kinked.any())
        chosen = numbers[kinked | switching]
        if not chosen.size:
            return False
        place = places(comparison, chosen)
        self.outcome.notes.append(f"f has a kink in {place}; any subgradient is accepted there")
        return comparison.lines[chosen[-1]].entry is None or bool(switching.any())

    def _last_resorts(self, leaf: Leaf, comparison: Comparison, numbers: Array) -> Iterator[Line]:
        """Directions for when the first show too little."""
        found = comparison.assess()
        by_entry = comparison.lines[numbers[-1]].entry is not None
        signal = np.maximum(abs(comparison.claimed), abs(found.measured))[0, numbers]
        # Where noise drowns every single entry, a direction that seems smooth is so by chance.
        if leaf.size == 1 or (by_entry and (found.tolerance[0, numbers] > signal).all()):
            return
        claimed = np.nan_to_num(self.point.claim.gradients[leaf.slot][0].astype(np.float32))
        weights = np.abs(directions.signed_weights(self.point.random, leaf.size))
        # Along the claim, terms add up instead of cancelling, and so rise above the noise. So
        # would the choices among subgradients, while the kinks that allow them might cancel.
        if not comparison.local.kink[numbers].any():
            along = np.copysign(weights, claimed)
            yield directions.along(leaf, along, "along the claimed gradient")
        # Inwards, entries on the edge of the domain can all be moved at once.
        values = leaf.values.astype(np.float64)
        inwards = np.where(values > values.mean(), -weights, weights)
        yield directions.along(leaf, inwards, "along a direction towards the mean")

    def _examine_kinks(self, comparison: Comparison) -> None:
        """A claim can lie between the one-sided slopes of each entry and yet be no subgradient."""
        point, gradients = self.point, self.point.claim.gradients
        if not all(np.isfinite(each[0]).all() for each in gradients):
            return
        kinked = np.flatnonzero(comparison.local.kink.any(axis=1))
        bent = {comparison.lines[number].name for number in kinked.tolist()}
        leaves = [leaf for leaf in self.leaves if leaf.name in bent]
        lines = directions.keeping_ties(leaves or self.leaves, point.random)
        if leaves:
            distance = point.precision.few_ulps
            beside = directions.displaced(point.arrays, point.leaves, distance, point.signs())
            nearby = point.claim_at(beside, wide=False)
        for leaf in (each for each in leaves if point.small[each.slot]):
            # One as long as its neighbour's may just select a piece, in which no line need lie.
            here = np.linalg.norm(gradients[leaf.slot][0])
            there = np.linalg.norm(nearby.gradients[leaf.slot][0]) if nearby else np.nan
            if leaf.size > 1 and here and not abs(here - there) <= point.precision.rounding * here:
                signs = np.sign(gradients[leaf.slot][0].astype(np.float32))
                lines.append(directions.along(leaf, signs, "in the direction that it points"))
        if lines and point.subject.budget.affords(GLANCE_CALLS * len(lines)):
            together = Comparison(point, lines).settled(goal=GROSS_ERROR)
            for number in together.everything:
                if not self._clears(together, np.array([number])):
                    break


def places(comparison: Comparison, numbers: Array) -> str:
    """The leaf that these lines move, and the first few entries if they move single ones."""
    leaf: Leaf = comparison.lines[numbers[0]].moves[0].leaf
    entries = [comparison.lines[number].entry for number in numbers]
    indices = list(dict.fromkeys(leaf.locate(entry)[0] for entry in entries if entry is not None))
    if not indices or not leaf.array.ndim:
        return leaf.name
    listed = ", ".join(str(list(index)) for index in indices[:_MOST_NAMED])
    hidden = len(indices) - _MOST_NAMED
    return f"{leaf.name} at {listed}" + (f" and {hidden} more" if hidden > 0 else "")
