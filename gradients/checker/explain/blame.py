"""Finds the custom op at fault in a model, by checking each one alone at the inputs it had."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unified_api.errors import Error
from unified_api.gradients.checker.engines.budget import Budget
from unified_api.gradients.checker.engines.call import Call, OpsUnknown, Use
from unified_api.gradients.checker.engines.precision import Array
from unified_api.gradients.checker.engines.subject import Subject
from unified_api.gradients.checker.explain.findings import finding
from unified_api.gradients.checker.judge.point import Options
from unified_api.gradients.checker.judge.procedure import Procedure
from unified_api.gradients.checker.report import Finding

_MOST_CHECKED = 16  # calls of one op, evenly spaced, and as many that look wrong
_MOST_GLANCED = 1024


def blamed(
    call: Call, subject: Subject, findings: Sequence[Finding], options: Options
) -> list[Finding]:
    """The findings of a model, with the op at fault added to each."""
    found = []
    for way in dict.fromkeys((each.probe, each.order, each.forward) for each in findings):
        alike = [each for each in findings if (each.probe, each.order, each.forward) == way]
        probe, order, forward = way
        inputs = alike[0].inputs
        arrays = [(inputs or {}).get(each.name, each.value) for each in subject.inputs]
        # A probe at the caller's own inputs varied the way of asking, which the op must see too.
        varied = probe is not None and all(a is b for a, b in zip(arrays, subject.arrays))
        alone = dataclasses.replace(options, order=order, forward=forward, probe=varied)
        faults = faulty_ops(call, arrays, subject.checked, alone)
        faults = [dataclasses.replace(each, probe=probe, inputs=inputs) for each in faults]
        # With several faults, there is no telling which one spoils which argument.
        found += [_charged(x, faults[0]) for x in alike] if len(faults) == 1 else faults + alike
    return found


def faulty_ops(
    call: Call, arrays: Sequence[Array], checked: Sequence[int], options: Options
) -> list[Finding]:
    """The first finding of each op that fails alone."""
    ops: dict[Any, list[Use]] = {}
    try:
        for use in call.uses(arrays, checked):
            ops.setdefault((use.name, use.location), []).append(use)
    except OpsUnknown as error:
        call.notes.append(f"the op at fault is unknown: {error}")
    faults = [
        next(filter(None, (_fault(x, options) for x in _chosen(uses, options))), None)
        for uses in ops.values()
    ]
    return [fault for fault in faults if fault]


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
        with _alone(use, options.forward) as subject:
            is_suspect = not Procedure(options).looks_right(subject)
        suspects += is_suspect
        if is_suspect and suspects <= _MOST_CHECKED:
            yield use
    yield from spaced(uses, _MOST_CHECKED)


def _fault(use: Use, options: Options) -> Finding | None:
    with _alone(use, options.forward) as subject:
        procedure = Procedure(options)
        procedure.run(subject)
        if faults := procedure.outcome.faults:
            found = finding(min(faults, key=lambda fault: isinstance(fault.what, Finding)))
            named = re.sub(r"^args\[(\d+)\]", r"\1", found.argument) or None
            return dataclasses.replace(
                found,
                argument="",
                op=use.name,
                location=use.location,
                op_argument=named,
                module=use.module,
            )
    return None


@contextlib.contextmanager
def _alone(use: Use, forward: bool) -> Iterator[Subject]:
    """The op as a subject. It is let off if its result is not finite, which a model may mask."""
    call, budget = use.call(), Budget(quiet=True)
    # Python numbers reached the op as they were, and so they stay.
    call.values = {n: x for n, x in call.values.items() if not np.isscalar(call.leaves[n])}
    with call.session(budget), contextlib.suppress(Error):
        subject = call.subject(call.inputs(None, None), budget)
        wanted = [
            n for n, place in enumerate(call.values) if place in use.wanted or place >= call.given
        ]
        yield dataclasses.replace(subject.only(wanted), forward=forward)
