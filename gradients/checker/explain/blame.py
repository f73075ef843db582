"""Finds the custom op at fault in a model, by checking each op alone at the inputs that it had.

A `CheckedCall` is a function with its arguments, flattened into a list of leaves, and a `Subject`
is that call as the checker runs it. A `CustomOpCall`, or *use*, is one call of a custom op
within the model.
"""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_api.errors import Error
from unified_api.gradients.checker.engines.call_budget import Budget
from unified_api.gradients.checker.engines.checked_call import (
    CheckedCall,
    CustomOpCall,
    CustomOpsUnknown,
)
from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.engines.subject_under_test import Subject
from unified_api.gradients.checker.explain.findings import to_finding
from unified_api.gradients.checker.judge.claimed import RULE_RAISES
from unified_api.gradients.checker.judge.outcome import Fault
from unified_api.gradients.checker.judge.point import CheckOptions
from unified_api.gradients.checker.judge.procedure import Procedure
from unified_api.gradients.checker.report import Finding

# Limits on the cost of the search.
_MAX_SCREENED_USES = 1024  # calls of one op that get a quick look
_MAX_CHECKED_USES = 16  # calls that look wrong and get a full check, and as many evenly spaced
_MAX_TRACED_INPUTS = 64  # inputs that are followed to the op, each by another run of the model


class OpFault(NamedTuple):
    """What is wrong with one argument of a custom op, or with the op as a whole.

    Attributes:
        finding: What the check of the op alone found.
        place: The index of that argument among the op's leaves, if it was passed to the op.
        captured: The parameter itself, if the op holds it instead of being passed it.
    """

    finding: Finding
    place: int | None
    captured: Any


def with_ops_at_fault(
    call: CheckedCall, subject: Subject, findings: Sequence[Finding], options: CheckOptions
) -> list[Finding]:
    """Return the findings of a model, with the op at fault added wherever it can be found."""
    groups: dict[tuple[str | None, int, bool], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.probe, finding.order, finding.forward), []).append(finding)
    blamed: list[Finding] = []
    for group in groups.values():
        blamed += _blame_group(call, subject, group, options)
    return blamed


def _blame_group(
    call: CheckedCall, subject: Subject, findings: Sequence[Finding], options: CheckOptions
) -> list[Finding]:
    """Add the op at fault to findings that share their inputs, their order and their rule."""
    first = findings[0]
    arrays = [(first.inputs or {}).get(each.name, each.value) for each in subject.inputs]
    # A probe that kept the user's values asked for the gradient in another way, such as in another
    # memory layout. The op shows its fault only if it is probed too.
    kept_values = all(a is b for a, b in zip(arrays, subject.arrays))
    probe = first.probe is not None and kept_values
    op_options = dataclasses.replace(options, order=first.order, forward=first.forward, probe=probe)
    search = FaultyOpSearch(call, arrays, subject.checked, op_options)
    call.notes += search.failures
    faults = search.faults
    if not any(RULE_RAISES in each.problem for each in findings):
        # A backward that ran in the model but raises alone only lacks its surroundings.
        faults = [each for each in faults if not each.finding.problem.startswith(RULE_RAISES)]
    if len({_op_key(each.finding) for each in faults}) == 1:
        input_names = [each.name for each in subject.inputs]
        return list(_blame_one_op(search, findings, faults, input_names))
    # With several ops at fault there is no telling which spoils which input, so all are listed.
    op_findings = [
        dataclasses.replace(each.finding, probe=first.probe, inputs=first.inputs) for each in faults
    ]
    return [*op_findings, *findings]


class FaultyOpSearch:
    """Checks alone each custom op that a model calls. Constructing it runs the search.

    Args:
        call: The model.
        arrays: The inputs at which it is run.
        checked: The positions of the inputs whose gradients are wanted.
        options: The options for checking each op.

    Attributes:
        faults: What is wrong with the ops.
        failures: A sentence for each part of the search that could not be run.
    """

    def __init__(
        self,
        call: CheckedCall,
        arrays: Sequence[Array],
        checked: Sequence[int],
        options: CheckOptions,
    ) -> None:
        self._call = call
        self._arrays = arrays
        self._options = options
        self.faults: list[OpFault] = []
        self.failures: list[str] = []
        uses_by_op: dict[tuple[str, str | None], list[CustomOpCall]] = {}
        for use in self._uses(checked):
            uses_by_op.setdefault((use.name, use.location), []).append(use)
        for uses in uses_by_op.values():
            self.faults += self._faults_of_op(uses)

    def fault_reached_by(self, position: int, faults: Sequence[OpFault]) -> OpFault | None:
        """Return the first of one op's `faults` that the model's input at `position` flows into."""
        leaf = self._call.leaves[list(self._call.input_values)[position]]
        for fault in faults:
            if fault.captured is leaf:
                return fault
        for use in self._uses([position]):
            for fault in faults:
                is_of_whole_op = fault.place is None and fault.captured is None
                is_reached = is_of_whole_op or fault.place in use.differentiated_places
                if is_reached and (use.name, use.location) == _op_key(fault.finding):
                    return fault
        return None

    def _uses(self, checked: Sequence[int]) -> Iterator[CustomOpCall]:
        """Run the model, and yield the calls of custom ops that these inputs' gradients pass."""
        try:
            yield from self._call.custom_op_calls(self._arrays, checked)
        except CustomOpsUnknown as error:
            self.failures.append(f"the op at fault is unknown: {error}")
        except Exception as error:
            self.failures.append(f"the op at fault is unknown: f raises {error!r} when run again")

    def _faults_of_op(self, uses: Sequence[CustomOpCall]) -> list[OpFault]:
        """Return the faults of an op's first failing call, and of arguments that it left out."""
        for use in _uses_worth_checking(uses, self._options):
            if faults := self._faults_of_use(use):
                break
        else:
            return []
        # Another call may differentiate arguments that were constants in the call just checked.
        checked_places = set(use.differentiated_places)
        for other in uses:
            if new_places := set(other.differentiated_places) - checked_places:
                faults += [each for each in self._faults_of_use(other) if each.place in new_places]
                checked_places |= new_places
        return faults

    def _faults_of_use(self, use: CustomOpCall) -> list[OpFault]:
        """Check one call of a custom op by itself, and return at most one fault per argument."""
        try:
            with _in_isolation(use, self._options.forward) as (call, subject):
                procedure = Procedure(self._options)
                procedure.run(subject)
                return _one_fault_per_argument(use, call, procedure.outcome.faults)
        except Error:  # such as a result that is not finite, which the model may mask
            return []
        except Exception as error:
            self.failures.append(f"`{use.name}` was not checked alone, as it raises {error!r}")
            return []


def _op_key(finding: Finding) -> tuple[str | None, str | None]:
    return finding.op, finding.location


def _one_fault_per_argument(
    use: CustomOpCall, call: CheckedCall, faults: Sequence[Fault]
) -> list[OpFault]:
    """Return the most telling fault of each argument of an op that was checked alone as `call`."""
    by_argument: dict[str, OpFault] = {}
    # Wrong derivatives come first, since they say more than the findings that have no numbers.
    for fault in sorted(faults, key=lambda fault: isinstance(fault.what, Finding)):
        finding = to_finding(fault)
        argument = finding.argument
        if argument in by_argument or (by_argument and not argument):
            continue
        place = call.names.index(argument) if argument in call.names else None
        captured = None
        if place is not None and place >= call.num_argument_leaves:
            captured = call.leaves[place]
            place = None
        finding = dataclasses.replace(
            finding,
            argument="",
            op=use.name,
            location=use.location,
            op_argument=re.sub(r"^args\[(\d+)\]", r"\1", argument) or None,
            module=use.module,
        )
        by_argument[argument] = OpFault(finding, place, captured)
    return list(by_argument.values())


def _blame_one_op(
    search: FaultyOpSearch,
    findings: Sequence[Finding],
    faults: Sequence[OpFault],
    input_names: Sequence[str],
) -> Iterator[Finding]:
    """Yield each finding with the one faulty op, and the argument that its input flows into."""
    op_finding = faults[0].finding
    if len(faults) > 1:  # several arguments are wrong, so name none by default
        op_finding = dataclasses.replace(op_finding, op_argument=None, diagnosis=None)
    is_unambiguous = len(findings) == len(faults) == 1
    for number, finding in enumerate(findings):
        if is_unambiguous or finding.argument not in input_names or number >= _MAX_TRACED_INPUTS:
            yield _with_op(finding, op_finding)
        elif fault := search.fault_reached_by(input_names.index(finding.argument), faults):
            yield _with_op(finding, fault.finding)
        else:
            yield finding


def _with_op(finding: Finding, op_finding: Finding) -> Finding:
    """Return a model's finding with the op, and any diagnosis, of a finding on that op alone."""
    diagnosis = finding.diagnosis
    if op_finding.diagnosis and op_finding.diagnosis != diagnosis:
        diagnosis = f"in the op alone, {op_finding.diagnosis}"
    return dataclasses.replace(
        finding,
        op=op_finding.op,
        location=op_finding.location,
        op_argument=op_finding.op_argument,
        module=op_finding.module,
        diagnosis=diagnosis,
    )


def _uses_worth_checking(
    uses: Sequence[CustomOpCall], options: CheckOptions
) -> Iterator[CustomOpCall]:
    """Yield the calls of an op that look wrong at a quick look, and then an even sample of all.

    In a deep model, the op may go wrong in just one of its many calls.
    """
    if len(uses) > 1:
        screened = _evenly_spaced(uses, _MAX_SCREENED_USES)
        suspicious = (use for use in screened if _looks_wrong(use, options))
        yield from itertools.islice(suspicious, _MAX_CHECKED_USES)
    yield from _evenly_spaced(uses, _MAX_CHECKED_USES)


def _looks_wrong(use: CustomOpCall, options: CheckOptions) -> bool:
    """Return whether a quick check of this call fails. A call that raises does not count."""
    with contextlib.suppress(Exception), _in_isolation(use, options.forward) as (_, subject):
        return not Procedure(options).looks_right(subject)
    return False


def _evenly_spaced(uses: Sequence[CustomOpCall], at_most: int) -> list[CustomOpCall]:
    return [uses[n] for n in np.unique(np.linspace(0, len(uses) - 1, at_most).astype(int))]


@contextlib.contextmanager
def _in_isolation(use: CustomOpCall, forward: bool) -> Iterator[tuple[CheckedCall, Subject]]:
    """Set up one call of an op to be checked alone. Its calls do not count towards `max_calls`."""
    call = use.make_call()
    budget = Budget(quiet=True)
    # Python numbers reached the op as constants, so they are not moved.
    call.input_values = {
        n: x for n, x in call.input_values.items() if not np.isscalar(call.leaves[n])
    }
    with call.session(budget):
        subject = call.subject(call.inputs(None, None), budget)
        wanted = [
            position
            for position, place in enumerate(call.input_values)
            # The leaves after the arguments' leaves are captured parameters.
            if place in use.differentiated_places or place >= call.num_argument_leaves
        ]
        yield call, dataclasses.replace(subject.checking_only(wanted), forward=forward)
