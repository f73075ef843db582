"""Finds the custom op at fault in a model, by checking each one alone at the inputs it had."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_api.errors import Error
from unified_api.gradients.checker.engines.budget import Budget
from unified_api.gradients.checker.engines.call import Call, OpsUnknown, Use
from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.engines.subject import Subject
from unified_api.gradients.checker.explain.findings import finding
from unified_api.gradients.checker.judge.claimed import RAISES
from unified_api.gradients.checker.judge.point import Options
from unified_api.gradients.checker.judge.point_check import Fault
from unified_api.gradients.checker.judge.procedure import Procedure
from unified_api.gradients.checker.report import Finding

_MOST_CHECKED = 16  # calls of one op, evenly spaced, and as many that look wrong
_MOST_GLANCED = 1024
_MOST_FOLLOWED = 64  # inputs of the model, each of which takes a run of it


class OpFault(NamedTuple):
    """What is wrong with one argument of an op, or with the op as a whole."""

    finding: Finding
    place: int | None  # of that argument among the op's leaves
    captured: Any  # or else the parameter, if the op holds it


def blamed(
    call: Call, subject: Subject, findings: Sequence[Finding], options: Options
) -> list[Finding]:
    """The findings of a model, with the op at fault added to each."""
    found: list[Finding] = []
    for way in dict.fromkeys((each.probe, each.order, each.forward) for each in findings):
        alike = [each for each in findings if (each.probe, each.order, each.forward) == way]
        probe, order, forward = way
        inputs = alike[0].inputs
        arrays = [(inputs or {}).get(each.name, each.value) for each in subject.inputs]
        # A probe at the caller's own inputs varied the way of asking, which the op must see too.
        varied = probe is not None and all(a is b for a, b in zip(arrays, subject.arrays))
        alone = dataclasses.replace(options, order=order, forward=forward, probe=varied)
        search = Search(call, arrays, subject.checked, alone)
        call.notes += search.failures
        faults = search.faults
        if not any(RAISES in each.problem for each in alike):
            # A backward that ran in the model and raises alone misses its surroundings.
            faults = [each for each in faults if not each.finding.problem.startswith(RAISES)]
        if len({_op(each.finding) for each in faults}) == 1:
            names = [each.name for each in subject.inputs]
            found += _all_charged(search, alike, faults, names)
        else:  # with several ops at fault, there is no telling which one spoils which input
            found += [dataclasses.replace(x.finding, probe=probe, inputs=inputs) for x in faults]
            found += alike
    return found


class Search:
    """Checks each op alone. It finds `faults`, and `failures` says what it could not run."""

    def __init__(
        self, call: Call, arrays: Sequence[Array], checked: Sequence[int], options: Options
    ) -> None:
        self._call, self._arrays, self._options = call, arrays, options
        self.faults: list[OpFault] = []
        self.failures: list[str] = []
        ops: dict[tuple[Any, Any], list[Use]] = {}
        for use in self._uses(checked):
            ops.setdefault((use.name, use.location), []).append(use)
        for uses in ops.values():
            self.faults += self._faults_of(uses)

    def spoiling(self, position: int, faults: Sequence[OpFault]) -> OpFault | None:
        """The first of these faults of one op that this input of the model flows into."""
        leaf = self._call.leaves[list(self._call.values)[position]]
        for fault in faults:
            if fault.captured is leaf:
                return fault
        for use in self._uses([position]):
            for fault in faults:
                is_of_whole_op = fault.place is None and fault.captured is None
                is_reached = is_of_whole_op or fault.place in use.wanted
                if is_reached and (use.name, use.location) == _op(fault.finding):
                    return fault
        return None

    def _uses(self, checked: Sequence[int]) -> Iterator[Use]:
        try:
            yield from self._call.uses(self._arrays, checked)
        except OpsUnknown as error:
            self.failures.append(f"the op at fault is unknown: {error}")
        except Exception as error:
            self.failures.append(f"the op at fault is unknown: f raises {error!r} when run again")

    def _faults_of(self, uses: Sequence[Use]) -> list[OpFault]:
        """Those of the first call that fails, and of any that differentiate other arguments."""
        for use in _chosen(uses, self._options):
            if faults := self._faults_at(use):
                break
        else:
            return []
        examined = set(use.wanted)
        for other in uses:
            if fresh := set(other.wanted) - examined:
                faults += [each for each in self._faults_at(other) if each.place in fresh]
                examined |= fresh
        return faults

    def _faults_at(self, use: Use) -> list[OpFault]:
        try:
            with _alone(use, self._options.forward) as (call, subject):
                procedure = Procedure(self._options)
                procedure.run(subject)
                return _by_argument(use, call, procedure.outcome.faults)
        except Exception as error:
            if not isinstance(error, Error):  # a result that is not finite, which a model may mask
                self.failures.append(f"`{use.name}` was not checked alone, as it raises {error!r}")
            return []


def _op(found: Finding) -> tuple[str | None, str | None]:
    return found.op, found.location


def _by_argument(use: Use, call: Call, faults: Sequence[Fault]) -> list[OpFault]:
    """One fault for each argument of an op. A wrong slope says more than a broken contract."""
    chosen: dict[str, OpFault] = {}
    for fault in sorted(faults, key=lambda fault: isinstance(fault.what, Finding)):
        found = finding(fault)
        if found.argument in chosen or (chosen and not found.argument):
            continue
        place = call.names.index(found.argument) if found.argument in call.names else None
        captured = None
        if place is not None and place >= call.given:
            captured = call.leaves[place]
            place = None
        named = dataclasses.replace(
            found,
            argument="",
            op=use.name,
            location=use.location,
            op_argument=re.sub(r"^args\[(\d+)\]", r"\1", found.argument) or None,
            module=use.module,
        )
        chosen[found.argument] = OpFault(named, place, captured)
    return list(chosen.values())


def _all_charged(
    search: Search, findings: Sequence[Finding], faults: Sequence[OpFault], names: Sequence[str]
) -> Iterator[Finding]:
    """Each finding, with the argument of the one faulty op through which its input is spoiled."""
    first = faults[0].finding
    whole_op = dataclasses.replace(first, op_argument=None, diagnosis=None) if faults[1:] else first
    for number, found in enumerate(findings):
        is_plain = len(findings) == len(faults) == 1
        if is_plain or found.argument not in names or number >= _MOST_FOLLOWED:
            yield _charged(found, whole_op)
        elif fault := search.spoiling(names.index(found.argument), faults):
            yield _charged(found, fault.finding)
        else:
            yield found


def _charged(found: Finding, fault: Finding) -> Finding:
    diagnosis = found.diagnosis
    if fault.diagnosis and fault.diagnosis != diagnosis:
        diagnosis = f"in the op alone, {fault.diagnosis}"
    culprit = {key: getattr(fault, key) for key in ("op", "location", "op_argument", "module")}
    return dataclasses.replace(found, **culprit, diagnosis=diagnosis)


def _chosen(uses: Sequence[Use], options: Options) -> Iterator[Use]:
    """The calls that are worth a whole check. One layer of many may be the only wrong one."""

    def spaced(uses: Sequence[Use], most: int) -> list[Use]:
        return [uses[n] for n in np.unique(np.linspace(0, len(uses) - 1, most).astype(int))]

    suspects = 0
    for use in spaced(uses, _MOST_GLANCED) if len(uses) > 1 else ():
        is_suspect = False
        with contextlib.suppress(Exception), _alone(use, options.forward) as (_, subject):
            is_suspect = not Procedure(options).looks_right(subject)
        suspects += is_suspect
        if is_suspect and suspects <= _MOST_CHECKED:
            yield use
    yield from spaced(uses, _MOST_CHECKED)


@contextlib.contextmanager
def _alone(use: Use, forward: bool) -> Iterator[tuple[Call, Subject]]:
    """The op as a subject of its own."""
    call, budget = use.call(), Budget(quiet=True)
    # Python numbers reached the op as they were, and so they stay.
    call.values = {n: x for n, x in call.values.items() if not np.isscalar(call.leaves[n])}
    with call.session(budget):
        subject = call.subject(call.inputs(None, None), budget)
        wanted = [
            n for n, place in enumerate(call.values) if place in use.wanted or place >= call.given
        ]
        yield call, dataclasses.replace(subject.only(wanted), forward=forward)
