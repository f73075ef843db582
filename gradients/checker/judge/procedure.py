"""The order of a whole check: f itself, the contract, the slopes, the probes, the next order."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.budget import Budget
from unified_api.gradients.checker.engines.precision import (
    Array,
    all_finite,
    coarsest,
    largest,
    widen,
)
from unified_api.gradients.checker.engines.subject import (
    BrokenContract,
    Flat,
    MissingRule,
    NotDifferentiable,
    Subject,
)
from unified_api.gradients.checker.judge.claimed import RAISES, Claim
from unified_api.gradients.checker.judge.contract import (
    breaches,
    other_layouts,
    other_values,
    same_values,
    unlike_reference,
    variations,
)
from unified_api.gradients.checker.judge.point import Options, Point
from unified_api.gradients.checker.judge.point_check import Examination, Fault, Outcome
from unified_api.gradients.checker.measure.directions import (
    Line,
    Move,
    displaced,
    random_signs,
    signed_weights,
)
from unified_api.gradients.checker.measure.outputs import random_like
from unified_api.gradients.checker.measure.probes import probes
from unified_api.gradients.checker.report import Finding

_MOST_FAILED_PROBES = 3
_REPEAT_ULPS = 64  # by which two calls of f may differ, through the order of their sums
_REPEATS = 4  # before a fault stands: two calls can agree by chance
_FARTHEST_NEIGHBOUR = 0.05
_QUICK_TOLERANCE = 1e-6  # what a single central difference can show in float64
_MARGIN = 16  # over an estimate of rounding or truncation that has not been measured


class Procedure:
    """Runs one check. What it learns goes to `outcome`, even if it is cut short."""

    def __init__(self, options: Options) -> None:
        self.options, self.outcome = options, Outcome()
        self.random = np.random.default_rng(options.seed)
        self._probe_place = self.random.random()
        self._rough_probes: set[str] = set()  # f has no second derivative at these

    def run(self, subject: Subject) -> None:
        faults = self.outcome.faults
        outputs = subject.evaluate(subject.arrays)
        require_finite(subject.output_names, outputs)
        if self._is_random(subject, outputs, calls=1):
            return
        forward = dataclasses.replace(subject, forward=True)
        if missing := self._check(subject, outputs):
            if subject.forward or self._check(forward, outputs):
                self._lacks_a_rule(subject, missing)
            else:
                self.outcome.notes.append("f has no reverse rule, so its forward rule was checked")
        elif self.options.forward and not (faults or subject.forward):
            self._lacks_a_rule(forward, self._check(forward, outputs))
        if self.options.order == 2 and not faults:
            self._check_backward(subject, outputs)
        if faults and self._is_random(subject, outputs, calls=_REPEATS):
            faults.clear()

    def looks_right(self, subject: Subject) -> bool:
        """A guess from a few calls, for choosing what to check first."""
        with contextlib.suppress(BrokenContract, NotDifferentiable):
            outputs = _finite_outputs(subject.evaluate, subject.arrays)
            point = outputs and self._point(subject, subject.arrays, outputs)
            return not point or not (point.size and point.channels.count) or _looks_right(point)
        return False

    def _is_random(self, subject: Subject, outputs: Sequence[Array], calls: int) -> bool:
        relative = _REPEAT_ULPS * coarsest(outputs).eps
        if all(
            a.shape == b.shape
            and np.abs(widen(a) - widen(b)).max(initial=0) <= relative * largest(widen(a))
            for _ in range(calls)
            for a, b in zip(outputs, subject.evaluate(subject.arrays))
        ):
            return False
        self.outcome.doubts.append(
            "f is random or keeps state: two calls with the same inputs gave different results. "
            "Seed its generator inside f, or pass the random numbers in as an argument."
        )
        return True

    def _check_backward(self, subject: Subject, outputs: Sequence[Array]) -> None:
        try:
            backward = subject.differentiated(random_like(outputs, self.random))
        except NotDifferentiable as error:
            return self._cannot_differentiate(subject.order + 1, error)
        if (gradients := _finite_outputs(backward.evaluate, backward.arrays)) is None:
            self.outcome.doubts.append("the gradient is not finite, so it has no slope to check")
        else:
            self._lacks_a_rule(backward, self._check(backward, gradients))

    def _check(self, subject: Subject, outputs: Sequence[Array]) -> MissingRule | None:
        """Checks one rule, or gives the error that says that there is none."""
        outcome = self.outcome
        point = self._point(subject, subject.arrays, outputs)
        try:
            if self._record(subject, unlike_reference(point)):
                return None
            if not subject.forward:
                self._record(subject, breaches(point))
            if not point.size or not point.channels.count:
                outcome.notes.append("there are no slopes, so only the contract was checked")
                return None
            if subject.forward:
                self._record(subject, other_values(point))
            examination = Examination(point, outcome)
            examination.run()
        except MissingRule as error:
            return error
        except BrokenContract as error:
            self._record(subject, [Finding(error.argument, str(error))])
            return None
        except NotDifferentiable as error:
            self._cannot_differentiate(subject.order, error)
            return None
        if examination.needs_neighbour and not outcome.faults:
            # Far enough that steps of the usual length stay on one side of the kink.
            distance = min(point.precision.eps ** (1 / 6), _FARTHEST_NEIGHBOUR)
            signs = random_signs(point.leaves, self.random)
            beside = displaced(point.arrays, point.leaves, distance, signs)
            there = self._check_elsewhere(point, "a point beside the kink", beside, is_probe=False)
            if there is None:
                outcome.doubts.append("f has a kink here, and fails beside it")
            else:
                outcome.doubts += there.doubts
                outcome.resolutions += there.resolutions
        if self.options.probe and not outcome.faults:
            self._probe(point)
        return None

    def _probe(self, point: Point) -> None:
        outcome, subject = self.outcome, point.subject
        if not subject.forward and subject.order == 1:
            for label, finding in variations(point):
                self._record(subject, [finding], label, point.arrays)
            # Such an f is another function in each layout, so each has its own slopes to check.
            for label, laid_out in other_layouts(point) if subject.engine.draws_by_layout else ():
                self._check_elsewhere(point, label, point.arrays, is_probe=True, subject=laid_out)
        tried = 0
        for label, arrays in probes(point.leaves, point.arrays, self._probe_place):
            if len({fault.probe for fault in outcome.faults}) >= _MOST_FAILED_PROBES:
                break
            if label not in self._rough_probes:
                there = self._check_elsewhere(point, label, arrays, is_probe=True)
                tried += there is not None
                if there is None or not there.smooth:
                    self._rough_probes.add(label)
        at_order = " at second order" if subject.order > 1 else ""
        outcome.notes.append(f"{tried} special inputs were probed{at_order}")
        if outcome.faults and not outcome.doubts:
            outcome.notes.append("the gradient is right at the point that you gave")

    def _check_elsewhere(
        self,
        origin: Point,
        label: str,
        arrays: Sequence[Array],
        is_probe: bool,
        subject: Subject | None = None,
    ) -> Outcome | None:
        """Examines other inputs, and keeps the faults that it finds. None if f rejects them."""
        subject, there = subject or origin.subject, Outcome()
        outputs = _finite_outputs(subject.evaluate, arrays)
        if subject.reference:
            due = _finite_outputs(subject.reference, list(map(widen, arrays)))
            if due is None or max(map(largest, due)) > origin.precision.largest:
                return None
            if outputs is None:
                finding = Finding("", "f has no finite value, although the reference has one")
                self._record(subject, [finding], label, arrays)
        if outputs is None:
            return None
        try:
            point = self._point(subject, arrays, outputs, is_probe)
            if is_probe:
                # Far out, 1 - sigmoid(x) has no correct digit, but no sum that it enters can tell.
                growth = max(float(leaf.sizes().max(initial=1)) for leaf in point.leaves)
                point.negligible = _MARGIN * point.precision.eps * origin.steepest * growth
            is_off = self._record(subject, unlike_reference(point), label, arrays)
            if point.channels.count and not is_off and not (is_probe and _looks_right(point)):
                self._record(subject, other_values(point), label, arrays)
                examination = Examination(point, there)
                examination.run()
                there.doubts += examination.deferred
        except (BrokenContract, NotDifferentiable):
            return None  # a backward may refuse an input, such as a singular matrix
        finally:
            for fault in there.faults:
                self.outcome.faults.append(Fault(fault.what, label, _named(subject, arrays)))
        return there

    def _point(
        self,
        subject: Subject,
        arrays: Sequence[Array],
        outputs: Sequence[Array],
        is_probe: bool = False,
    ) -> Point:
        return Point(subject, arrays, outputs, self.random, self.options, is_probe)

    def _record(
        self,
        subject: Subject,
        findings: Iterable[Finding],
        probe: str | None = None,
        arrays: Sequence[Array] = (),
    ) -> bool:
        before = len(self.outcome.faults)
        for finding in findings:
            finding = dataclasses.replace(finding, order=subject.order, forward=subject.forward)
            self.outcome.faults.append(Fault(finding, probe, _named(subject, arrays) or None))
        return len(self.outcome.faults) > before

    def _lacks_a_rule(self, subject: Subject, error: MissingRule | None) -> None:
        if error and subject.forward:
            self.outcome.doubts.append(f"f has no forward rule to check: {error}")
        elif error and subject.order > 1:
            self._cannot_differentiate(subject.order, error)
        elif error:
            self._record(subject, [Finding("", f"{RAISES} {error}")])

    def _cannot_differentiate(self, order: int, error: NotDifferentiable) -> None:
        what = "f" if order == 1 else "the first order is right, but the backward"
        self.outcome.doubts.append(f"{what} cannot be differentiated: {error}")


def _looks_right(point: Point) -> bool:
    """Whether one pair of calls, through all leaves at once, finds f smooth and the claim right.

    Most probes are harmless, and this spares them an examination.
    """
    surface = point.surface
    leaves = [leaf for leaf in point.leaves if leaf.size]
    weights = point.telling_weights()
    small = [False] * len(point.leaves)  # so that a forward rule is run only along the one line
    claim = Claim(point.subject, point.arrays, point.leaves, small, point.channels, weights[None])
    signs = [signed_weights(point.random, leaf.size) for leaf in leaves]
    step = surface.precision.eps ** (1 / 3)
    tolerance = max(_QUICK_TOLERANCE, point.precision.rounding, _MARGIN * step**2)
    for least in 0, 1:  # tiny values may need steps of ordinary size
        sizes = [np.maximum(leaf.sizes(), max(leaf.typical, least)) for leaf in leaves]
        moves = [Move(x, slice(None), s * size) for x, s, size in zip(leaves, signs, sizes)]
        line = Line(moves, 1.0)
        claimed, size = (each.item() for each in claim.along([line]))
        if not same_values(point, claim.outputs):
            return False
        right, left = (np.sum(weights * surface.change(line, h)) / h for h in (step, -step))
        noise = 4 * float(np.abs(weights) @ surface.rounding) / step  # of both sides, doubled
        allowed = tolerance * max(size, abs(claimed)) + least * noise + point.negligible
        if abs(claimed - (right + left) / 2) <= allowed < np.inf:
            reach = max(float(each.max()) for each in sizes)
            return bool(abs(right - left) <= step**0.5 * (size + reach) + noise)
    return False


def _named(subject: Subject, arrays: Sequence[Array]) -> dict[str, Array]:
    return {source.name: array for source, array in zip(subject.inputs, arrays)}


def _finite_outputs(evaluate: Flat, arrays: Sequence[Array]) -> list[Array] | None:
    try:
        outputs = evaluate(arrays)
    except Exception:
        return None
    return outputs if all_finite(outputs) else None


def require_finite(names: Sequence[str], outputs: Sequence[Array]) -> None:
    for name, output in zip(names, outputs):
        for index in np.argwhere(~np.isfinite(output))[:1].tolist():
            raise ArgumentError(
                f"f is not finite at this point: {name}{index or ''} is {output[tuple(index)]}. "
                "Check it at inputs where it is, or leave that result out with `outputs`."
            )


@contextlib.contextmanager
def quietly(budget: Budget) -> Iterator[None]:
    """Mutes warnings, since steps and probes leave the domain of f on purpose. Ends the bar too."""
    with contextlib.closing(budget), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield
