"""Checks the numbers at one point: which lines to measure, and what their outcome means."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from unified_api.gradients.checker import lines as directions
from unified_api.gradients.checker.comparison import Assessment, Comparison
from unified_api.gradients.checker.diagnosis import diagnose
from unified_api.gradients.checker.ladder import CLIMB_CALLS, GLANCE_CALLS
from unified_api.gradients.checker.lines import Leaf, Line
from unified_api.gradients.checker.plot import Evidence
from unified_api.gradients.checker.point import SMALL_INPUT, Point
from unified_api.gradients.checker.report import Finding
from unified_api.gradients.checker.search import SMALL_LEAF, find_entries
from unified_api.gradients.checker.subject import Array

_COSTLY_INPUT = 2**22
_GROSS_ERROR = 1e-3


@dataclasses.dataclass
class Outcome:
    """What has been learned so far. It outlives a check that runs out of calls."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    doubts: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    evidence: list[Evidence] = dataclasses.field(default_factory=list)
    resolution: float = 0.0
    smooth: bool = True


class Examination:
    """Every coordinate of a small input; a few directions in each leaf of a large one."""

    def __init__(self, point: Point, outcome: Outcome) -> None:
        self.point, self.outcome = point, outcome
        self.brief = point.is_probe  # looks for gross errors, and keeps quiet if it cannot tell
        self.leaves = [leaf for leaf in point.leaves if leaf.size]
        self.needs_neighbour = False  # a kink here has left the claim much room
        self._goal = max(2e-8, 4 * point.precision.rounding, _GROSS_ERROR * self.brief)
        self._rounded_off: list[str] = []  # a deep model has dozens, and one note does for all
        self._subject = "second derivative" if point.subject.order > 1 else "slope"

    def run(self) -> None:
        comparison = self._measured([line for leaf in self.leaves for line in self._lines(leaf)])
        failed, slopes = False, comparison.local
        self.outcome.smooth &= not slopes.kink.any() and bool(np.isfinite(slopes.error).all())
        for leaf in self.leaves:
            numbers = np.flatnonzero([line.moves[0].leaf is leaf for line in comparison.lines])
            if failed and self.point.size > _COSTLY_INPUT:
                self._note_unconfirmed(comparison, numbers[0])
                break
            if self._charge(comparison, numbers):
                failed = True
            elif not self.brief:
                self._weigh(leaf, comparison, numbers)
        if names := self._rounded_off:
            others = f", like that of {len(names) - 1} more," if names[1:] else ""
            self.outcome.notes.append(
                f"the gradient of {names[0]}{others} is right in float64, and in its own dtype "
                "loses no more to rounding than f does"
            )
        if not failed and (comparison.local.kink.any() or self.point.has_ties):
            self._examine_kinks(comparison)
        if not self.brief:
            self._keep_evidence(comparison)

    def _measured(self, lines: Sequence[Line]) -> Comparison:
        comparison = Comparison(self.point, lines)
        comparison.settle(self._goal)
        return comparison

    def _lines(self, leaf: Leaf) -> list[Line]:
        point = self.point
        small = leaf.size <= SMALL_LEAF and point.size <= SMALL_INPUT and not self.brief
        if leaf.size == 1 or (small and point.subject.budget.affords(CLIMB_CALLS * point.size)):
            return directions.coordinates(leaf, range(leaf.size))
        # An infinity would swamp a whole line, so such entries are taken out and taken alone.
        broken = np.flatnonzero(~np.isfinite(point.gradients[0][leaf.slot]))
        found = directions.coordinates(leaf, list(map(int, broken[:: broken.size // 4 + 1])))
        for lift in [True] if self.brief else [True, False]:
            weights = directions.signed_weights(point.random, leaf.size)
            weights[broken] = 0
            if not lift and leaf.values.any():
                weights[leaf.values == 0] = 0  # kinks there would blur the slopes of the rest
            found.append(directions.along(leaf, weights, "along a random direction", lift=lift))
        return found

    def _charge(self, comparison: Comparison, numbers: Array) -> bool:
        """Records a finding if one of these lines, which share their leaves, is wrong."""
        guilty = comparison.convict(numbers)
        if guilty is None:
            return False
        findings = self.outcome.findings
        # Recorded at once, since the search for the entry may run out of calls.
        findings.append(self._finding(comparison, numbers, guilty))
        line = comparison.lines[guilty]
        witnesses = [(comparison, numbers)]
        if line.entry is None and len(line.moves) == 1 and line.label.startswith("along"):
            entries = find_entries(comparison, guilty, self._goal)
            guilty = entries.convict(entries.everything)
            if guilty is not None:
                witnesses.append((entries, entries.everything))
                findings[-1] = self._finding(entries, entries.everything, guilty)
        findings[-1] = dataclasses.replace(findings[-1], diagnosis=diagnose(witnesses))
        return True

    def _finding(self, comparison: Comparison, numbers: Array, guilty: int) -> Finding:
        found, line = comparison.assess(), comparison.lines[guilty]
        leaf, row = line.moves[0].leaf, comparison.shown_cotangent(found, guilty)
        index, part = (None, "") if line.entry is None else leaf.locate(line.entry)
        entries = [number for number in numbers if comparison.lines[number].entry is not None]
        off = int(found.off[:, entries].any(axis=0).sum())
        if line.entry is None:
            problem = f"the {self._subject} is off {line.label}"
        elif len(entries) == leaf.size:
            kind = "parts" if leaf.is_complex else "entries"
            problem = f"{off} of {leaf.size} {kind} {'is' if off == 1 else 'are'} off"
        elif broken := np.count_nonzero(~np.isfinite(self.point.gradients[row][leaf.slot])):
            problem = f"{broken} of {leaf.size} entries {'is' if broken == 1 else 'are'} not finite"
        else:
            problem = f"{off} of {len(entries)} sampled entries {'is' if off == 1 else 'are'} off"
        return Finding(
            argument=line.name,
            problem=problem,
            index=index,
            part=part,
            claimed=float(comparison.claimed[row, guilty]),
            measured=float(found.measured[row, guilty]),
            error=float(found.error[row, guilty]),
            kink=float(found.kink[row, guilty]),
            cotangent=list(self.point.cotangents)[row],
            order=self.point.subject.order,
        )

    def _weigh(self, leaf: Leaf, comparison: Comparison, numbers: Array) -> None:
        """Nothing in this leaf is off. Decides whether a wrong gradient would have been."""
        outcome, found = self.outcome, comparison.assess()
        by_entry = len(numbers) == leaf.size and comparison.lines[numbers[-1]].entry is not None
        resolution = self._resolution(comparison, numbers, by_entry)
        kinked = numbers[comparison.local.kink[numbers].any(axis=1)]
        switching = comparison.hidden_pieces(found) > found.error + self._goal * found.scale
        if (kinked.size or self.point.has_ties) and switching[:, numbers].any():
            # The backward switches between pieces of f here, so the pieces have to be checked.
            kinked = numbers[switching[:, numbers].any(axis=0)]
            self.needs_neighbour, resolution = True, resolution or 0.0
        # Where noise drowns every single entry, a direction that seems smooth is so by chance.
        signal = np.maximum(abs(comparison.claimed), abs(found.measured))[0, numbers]
        drowned = by_entry and resolution is None and (found.tolerance[0, numbers] > signal).all()
        if leaf.size > 1 and not drowned and (resolution is None or resolution > self._goal):
            for line in self._last_resorts(leaf):
                extra = self._measured([line])
                if self._charge(extra, extra.everything):
                    return
                if resolution is None and not (by_entry or comparison.unseen[:, numbers].any()):
                    resolution = self._resolution(extra, extra.everything, by_entry)
                if resolution is not None:
                    break
        if resolution is None or not np.isfinite(comparison.claimed[0, numbers]).all():
            outcome.doubts.append(self._doubt(leaf, comparison, numbers, found))
            return
        outcome.resolution = max(outcome.resolution, resolution)
        if kinked.size:
            place = _places(leaf, comparison, kinked)
            outcome.notes.append(f"f has a kink in {place}; any subgradient is accepted there")
            self.needs_neighbour |= not by_entry
        if comparison.rounded_off[numbers].any():
            self._rounded_off.append(leaf.name)

    def _resolution(self, comparison: Comparison, numbers: Array, by_entry: bool) -> float | None:
        """The relative error that would have shown, or None if that is too coarse for a pass."""
        found, precision = comparison.assess(), self.point.precision
        dense = np.flatnonzero(self.point.weights.all(axis=1))
        tolerance, scale = found.tolerance[dense][:, numbers], found.scale[dense][:, numbers]
        # Every entry has to be resolved, whereas one good direction covers a whole leaf.
        ratios = tolerance.max(axis=1) / scale.max(axis=1) if by_entry else tolerance / scale
        resolution = float(np.nan_to_num(ratios, nan=np.inf).min())
        unseen = comparison.unseen[dense][:, numbers].max(axis=1) / scale.max(axis=1)
        resolution = max(resolution, float(np.nan_to_num(unseen).min()))
        if resolution <= precision.coarsest_pass:
            return resolution
        # A gradient of zero, or one that has all but vanished, can only be checked absolutely:
        # f must be free of all noise but rounding, and the claim next to nothing.
        limit = 3 * max(precision.eps, 1e-11) ** 0.5
        local, size = comparison.local, comparison.surface.sizes.max()
        reach = np.array([[max(comparison.lines[number].scale, 1)] for number in numbers])
        blur = local.error[numbers] * np.maximum(local.step[numbers], reach)
        quiet = blur <= limit * np.maximum(size, reach if resolution > 0.5 else 0)
        claims_zero = (np.abs(comparison.claimed) <= comparison.residue)[dense][:, numbers]
        slight = (tolerance * reach.T <= limit * max(min(size, reach.max()), 1)) | claims_zero
        if not (quiet.all() and slight.all()):
            return None
        name = comparison.lines[numbers[0]].name
        self.outcome.notes.append(
            f"the gradient of {name} all but vanishes, and was checked to ±{tolerance.max():.0e}"
        )
        return resolution if resolution <= 0.5 else 0.0

    def _last_resorts(self, leaf: Leaf) -> list[Line]:
        """Directions for when random ones show too little."""
        claimed = np.nan_to_num(self.point.gradients[0][leaf.slot].astype(np.float32))
        values = leaf.values.astype(np.float64)
        weights = np.abs(directions.signed_weights(self.point.random, leaf.size))
        inwards = np.where(values > values.mean(), -weights, weights)
        # Along the claim, terms add up instead of cancelling, and so rise above the noise.
        # Inwards, entries on the edge of the domain can all be moved at once.
        return [
            directions.along(leaf, np.copysign(weights, claimed), "along the claimed gradient"),
            directions.along(leaf, inwards, "along a direction towards the mean"),
        ]

    def _doubt(self, leaf: Leaf, comparison: Comparison, numbers: Array, found: Assessment) -> str:
        singular = numbers[np.isinf(comparison.local.error[numbers]).any(axis=1)]
        broken = numbers[~np.isfinite(comparison.claimed[0, numbers])]
        if broken.size:
            return (
                f"the gradient is not finite in {_places(leaf, comparison, broken)}, and the true "
                f"{self._subject} may not be either. Try a point away from the singularity."
            )
        if singular.size:
            return (
                f"there is no {self._subject} to measure in {_places(leaf, comparison, singular)}: "
                "f jumps there, is infinitely steep, or is undefined on both sides. Try a point "
                "nearby, or declare `constraints`."
            )
        worst = numbers[[np.argmax(found.tolerance[0, numbers])]]
        bar = found.tolerance[0, worst[0]]
        advice = "float64 inputs" if comparison.surface.output_eps > 1e-15 else "a tighter solver"
        return (
            f"f is too noisy to resolve the {self._subject} in {_places(leaf, comparison, worst)}: "
            f"claimed {comparison.claimed[0, worst[0]]:.5g}, measured "
            f"{found.measured[0, worst[0]]:.5g} ± {bar:.0e}. Try {advice}, inputs of moderate "
            "size, or f without any large constant term."
        )

    def _examine_kinks(self, comparison: Comparison) -> None:
        """A claim can lie between the one-sided slopes of each entry and yet be no subgradient."""
        point, kinks = self.point, comparison.local.kink.any(axis=1)
        bent = {comparison.lines[n].name for n in comparison.everything[kinks]}
        leaves = [leaf for leaf in self.leaves if leaf.name in bent]
        if not all(np.isfinite(point.gradients[0][leaf.slot]).all() for leaf in self.leaves):
            return
        lines = directions.keeping_ties(leaves or self.leaves, point.random)
        for leaf in self._unlike_neighbours(leaves):
            signs = np.sign(point.gradients[0][leaf.slot].astype(np.float32))
            if leaf.size > 1 and signs.any():
                lines.append(directions.along(leaf, signs, "in the direction that it points"))
        if lines and point.subject.budget.affords(GLANCE_CALLS * len(lines)):
            together = Comparison(point, lines)
            together.settle(max(self._goal, _GROSS_ERROR))
            any(self._charge(together, np.array([number])) for number in together.everything)

    def _unlike_neighbours(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        """The leaves whose claimed gradient has another length once the ties are broken.

        The others may just select one piece of f. For a median, no line need lie in that piece.
        """
        if not leaves:
            return []
        point, precision = self.point, self.point.precision
        beside = point.displaced(precision.eps ** (7 / 8), point.tie_breaking_signs(in_order=False))
        if (nearby := point.gradients_at(beside)) is None:
            return list(leaves)
        unlike = []
        for leaf in leaves:
            here, there = (np.linalg.norm(each[0][leaf.slot]) for each in (point.gradients, nearby))
            if not abs(here - there) <= precision.rounding * here:
                unlike.append(leaf)
        return unlike

    def _note_unconfirmed(self, comparison: Comparison, first: int) -> None:
        off = np.flatnonzero(comparison.assess().off.any(axis=0))
        names = list(dict.fromkeys(comparison.lines[n].name for n in off[off >= first]))
        if names:
            self.outcome.notes.append(
                f"{len(names)} more arguments, from {names[0]} to {names[-1]}, look off as well; "
                "in so large a check only the first is confirmed"
            )

    def _keep_evidence(self, comparison: Comparison) -> None:
        found = comparison.assess()
        off = found.off[:3]
        row = int(np.argmax(off.any(axis=1))) if off.any() else min(1, len(off) - 1)
        for number, line in enumerate(comparison.lines):
            steps, central = comparison.curves[number]
            self.outcome.evidence.append(
                Evidence(
                    argument=line.name,
                    order=self.point.subject.order,
                    claimed=float(comparison.claimed[row, number]),
                    measured=float(found.measured[row, number]),
                    tolerance=float(found.tolerance[row, number] + found.kink[row, number]),
                    off=bool(found.off[row, number]),
                    steps=tuple(steps.tolist()),
                    differences=tuple(central[:, row].tolist()),
                )
            )


def _places(leaf: Leaf, comparison: Comparison, numbers: Array) -> str:
    entries = [comparison.lines[number].entry for number in numbers]
    indices = list(dict.fromkeys(leaf.locate(entry)[0] for entry in entries if entry is not None))
    if not indices or not leaf.array.ndim:
        return leaf.name
    more = f" and {len(indices) - 3} more" if len(indices) > 3 else ""
    return f"{leaf.name} at " + ", ".join(str(list(index)) for index in indices[:3]) + more
