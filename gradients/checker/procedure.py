"""The order of a whole check: f itself, the contract, the slopes, the probes, the next order."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.budget import Budget
from unified_api.gradients.checker.contract import breaches, same_values
from unified_api.gradients.checker.examination import Examination, Outcome
from unified_api.gradients.checker.point import Point, all_finite, random_like
from unified_api.gradients.checker.probes import looks_right, negligible_error, probes
from unified_api.gradients.checker.report import Finding
from unified_api.gradients.checker.subject import Array, BrokenContract, NotDifferentiable, Subject

_MOST_FAILED_PROBES = 3


class Procedure:
    """Runs one check. What it learns goes to `outcome`, even if it is cut short."""

    def __init__(self, seed: int, order: int, probe: bool, upcast: bool) -> None:
        self.seed, self.order, self.probe, self.upcast = seed, order, probe, upcast
        self.outcome = Outcome()
        self.random = np.random.default_rng(seed)
        self._probe_place = self.random.random()
        self._rough_probes: set[str] = set()  # f has no second derivative at these

    def run(self, subject: Subject) -> None:
        outputs = subject.engine.first_call(subject)
        require_finite(subject.output_names, outputs)
        if self._is_random(subject, outputs, calls=1):
            return
        self._check(subject, outputs)
        if self.order == 2 and not self.outcome.findings:
            self._check_backward(subject, outputs)
        # Two calls can agree by chance, and then chance would be taken for a mistake.
        if self.outcome.findings and self._is_random(subject, outputs, calls=4):
            self.outcome.findings.clear()

    def _is_random(self, subject: Subject, outputs: Sequence[Array], calls: int) -> bool:
        if all(same_values(outputs, subject.evaluate(subject.arrays)) for _ in range(calls)):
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
            self._cannot_differentiate(subject.order + 1, error)
            return
        gradients = _finite_outputs(backward, backward.arrays)
        if gradients is None:
            self.outcome.doubts.append("the gradient is not finite, so it has no slope to check")
        else:
            self._check(backward, gradients)

    def _check(self, subject: Subject, outputs: Sequence[Array]) -> None:
        findings = self.outcome.findings
        try:
            point = self._point(subject, subject.arrays, outputs, most_alone=32)
            findings.extend(breaches(point))
            if not point.size or not point.channels.count:
                self.outcome.notes.append("there are no slopes, so only the contract was checked")
                return
            examination = Examination(point, self.outcome)
            examination.run()
        except BrokenContract as error:
            findings.append(Finding(error.argument, str(error), order=subject.order))
            return
        except NotDifferentiable as error:
            self._cannot_differentiate(subject.order, error)
            return
        if examination.needs_neighbour and not findings:
            distance = min(point.precision.eps ** (1 / 6), 0.05)
            beside = point.displaced(distance, point.random_signs())
            there = self._check_elsewhere(point, "a point beside the kink", beside, brief=False)
            if there is not None:
                self.outcome.doubts += there.doubts
                self.outcome.resolution = max(self.outcome.resolution, there.resolution)
        if self.probe and not findings:
            self._probe(point)

    def _probe(self, point: Point) -> None:
        tried = 0
        for label, arrays in probes(point.leaves, point.arrays, self._probe_place):
            if label in self._rough_probes:
                continue
            there = self._check_elsewhere(point, label, arrays, brief=True)
            tried += there is not None
            if there is None or not there.smooth:
                self._rough_probes.add(label)
            if len({finding.probe for finding in self.outcome.findings}) >= _MOST_FAILED_PROBES:
                break
        at_order = " at second order" if point.subject.order > 1 else ""
        self.outcome.notes.append(f"{tried} special inputs were probed{at_order}")
        if self.outcome.findings and not self.outcome.doubts:
            self.outcome.notes.append("the gradient is right at the point that you gave")

    def _check_elsewhere(
        self, origin: Point, label: str, arrays: Sequence[Array], brief: bool
    ) -> Outcome | None:
        """Examines other inputs, and keeps the faults that it finds. None if f rejects them."""
        subject = origin.subject
        outputs = _finite_outputs(subject, arrays)
        if outputs is None:
            return None
        outcome = Outcome()
        try:
            point = self._point(subject, arrays, outputs, most_alone=0)
            if brief:
                point.is_probe, point.negligible = True, negligible_error(point, origin)
            if point.channels.count and not (brief and looks_right(point)):
                Examination(point, outcome).run()
        except (BrokenContract, NotDifferentiable):
            return None  # a backward may refuse an input, such as a singular matrix
        finally:
            inputs = {source.name: array for source, array in zip(subject.inputs, arrays)}
            found = [dataclasses.replace(x, probe=label, inputs=inputs) for x in outcome.findings]
            self.outcome.findings.extend(found)
        return outcome

    def _point(
        self, subject: Subject, arrays: Sequence[Array], outputs: Sequence[Array], most_alone: int
    ) -> Point:
        return Point(
            subject, arrays, outputs, self.random, upcast=self.upcast, most_alone=most_alone
        )

    def _cannot_differentiate(self, order: int, error: NotDifferentiable) -> None:
        what = "f" if order == 1 else "the first order is right, but the backward"
        self.outcome.doubts.append(f"{what} cannot be differentiated: {error}")


def _finite_outputs(subject: Subject, arrays: Sequence[Array]) -> list[Array] | None:
    try:
        outputs = subject.evaluate(arrays)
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
