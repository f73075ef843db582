"""Puts the records of a check into the words and numbers of its report.

A claimed derivative is *off* if it is outside the interval that was measured for it. A comparison's
arrays have a row for each cotangent, and a column for each direction.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from unified_api.gradients.checker.engines.call_budget import OutOfCalls
from unified_api.gradients.checker.engines.precision import DOUBLE
from unified_api.gradients.checker.explain.bisection import compare_single_entries
from unified_api.gradients.checker.explain.diagnosis import diagnose
from unified_api.gradients.checker.judge.comparison import (
    PLOTTED_COTANGENTS,
    Assessment,
    Comparison,
)
from unified_api.gradients.checker.judge.confirmation import confirmed_mismatch
from unified_api.gradients.checker.judge.outcome import (
    Fault,
    UndecidedDerivatives,
    WrongDerivative,
    describe_entries,
)
from unified_api.gradients.checker.judge.resolution import COARSEST_PASS
from unified_api.gradients.checker.plot import Evidence
from unified_api.gradients.checker.report import Finding


def to_finding(fault: Fault) -> Finding:
    """Return the finding for a fault. It may call f again, to find the entry that is wrong."""
    finding = fault.what if isinstance(fault.what, Finding) else _investigate(fault.what)
    return dataclasses.replace(finding, probe=fault.probe, inputs=fault.inputs)


def _investigate(wrong: WrongDerivative) -> Finding:
    """Return the finding for a wrong derivative, with its entry and a diagnosis if possible."""
    direction = wrong.comparison.directions[wrong.wrong_index]
    compared = [(wrong.comparison, wrong.indices)]
    finding = _describe(wrong)
    # At a kink, each entry alone is already known to fit, so there is no wrong entry to find.
    has_wrong_entry = len(direction.parts) == 1 and not direction.tests_kink
    with contextlib.suppress(OutOfCalls):
        if direction.is_dense and has_wrong_entry:
            entries = compare_single_entries(wrong.comparison, wrong.wrong_index)
            wrong_index = confirmed_mismatch(entries, entries.all_indices)
            if wrong_index is not None:
                compared.append((entries, entries.all_indices))
                finding = _describe(WrongDerivative(entries, entries.all_indices, wrong_index))
    return dataclasses.replace(finding, diagnosis=diagnose(compared))


def _describe(wrong: WrongDerivative) -> Finding:
    """Return the finding that has the numbers of this one derivative."""
    comparison, _, column = wrong
    point = comparison.point
    direction = comparison.directions[column]
    assessment = comparison.assess()
    row = _simplest_cotangent(comparison, assessment, column)
    if direction.entry is None:
        index, part = None, ""
        problem = f"the {_derivative_noun(comparison)} is off {direction.label}"
    else:
        index, part = direction.leaf.locate(direction.entry)
        problem = _count_wrong_entries(wrong, assessment, row)
    return Finding(
        argument=direction.name,
        problem=problem,
        index=index,
        part=part,
        claimed=float(comparison.claimed[row, column]),
        measured=float(assessment.measured[row, column]),
        error=float(assessment.error[row, column]),
        kink=float(assessment.kink[row, column]),
        cotangent=list(point.cotangents)[row],
        order=point.subject.order,
        forward=point.subject.forward,
    )


def _count_wrong_entries(wrong: WrongDerivative, assessment: Assessment, row: int) -> str:
    """Return a phrase such as "3 of 12 entries are off". `row` is the cotangent that is shown."""
    comparison = wrong.comparison
    leaf = comparison.directions[wrong.wrong_index].leaf
    entries = [index for index in wrong.indices if not comparison.directions[index].is_dense]
    off = int(assessment.is_off[:, entries].any(axis=0).sum())
    if len(entries) == leaf.size:
        noun = "parts" if leaf.is_complex else "entries"
        return f"{off} of {leaf.size} {noun} {_is_or_are(off)} off"
    gradient = comparison.point.claim.gradients[leaf.slot][row]
    if nonfinite := int(np.count_nonzero(~np.isfinite(gradient))):
        return f"{nonfinite} of {leaf.size} entries {_is_or_are(nonfinite)} not finite"
    return f"{off} of {len(entries)} sampled entries {_is_or_are(off)} off"


def _simplest_cotangent(comparison: Comparison, assessment: Assessment, column: int) -> int:
    """Return the row of the cotangent that is easiest to reproduce, among those that are off.

    A cotangent of all ones is the easiest, then a cotangent that selects a single output, and then
    a random cotangent.
    """
    rows = np.flatnonzero(assessment.is_off[:, column])
    first_is_all_ones = not comparison.point.components.is_pooled
    if rows[0] == 0 and first_is_all_ones:
        return 0
    nonzeros = np.count_nonzero(comparison.point.weights, axis=1)
    return int(min(rows, key=lambda row: (nonzeros[row], -assessment.excess[row, column])))


def to_reason(undecided: UndecidedDerivatives | str) -> str:
    """Return the sentences that say why something is undecided, and what to try."""
    if isinstance(undecided, str):
        return undecided
    comparison, indices, _ = undecided
    noun = _derivative_noun(comparison)
    nonfinite = indices[~np.isfinite(comparison.claimed[0, indices])]
    if nonfinite.size:
        return (
            f"the gradient is not finite in {describe_entries(comparison, nonfinite)}, and the "
            f"true {noun} may not be either. Try a point away from the singularity."
        )
    singular = indices[np.isinf(comparison.local.error[indices]).any(axis=1)]
    if singular.size:
        return (
            f"there is no {noun} to measure in {describe_entries(comparison, singular)}: f jumps "
            "there, is infinitely steep, or is undefined on both sides. Try a point nearby, or "
            "declare `constraints`."
        )
    return _too_noisy(undecided)


def _too_noisy(undecided: UndecidedDerivatives) -> str:
    """Return the reason for finite derivatives whose error bars are too wide."""
    comparison, indices, resolution = undecided
    assessment = comparison.assess()
    undetectable = comparison.undetectable_error()[0]
    column = indices[np.argmax(undetectable[indices])]
    row = int(assessment.is_off[:, column].argmax())  # the first cotangent that is off, if any is
    advice = "float64 inputs" if comparison.f.output_eps > DOUBLE.eps else "a tighter solver"
    own_rounding = np.abs(comparison.claimed - comparison.formula)[0, indices]
    if own_rounding.max() > undetectable[column]:  # the backward is noisier than f
        column = indices[own_rounding.argmax()]
        advice = "a wider dtype"
    entry = describe_entries(comparison, np.array([column]))
    text = (
        f"f is too noisy to resolve the {_derivative_noun(comparison)} in {entry}: claimed "
        f"{comparison.claimed[row, column]:.5g}, measured {assessment.measured[row, column]:.5g} "
        f"± {assessment.tolerance[row, column]:.0e}. Try {advice}, inputs of moderate size, or f "
        "without any large constant term."
    )
    if resolution < 1:
        text += (
            f" An error of {resolution:.1%} could go unseen, and a pass allows "
            f"{COARSEST_PASS:.0%}. To accept more, give a `tolerance`."
        )
    return text


def to_evidence(comparison: Comparison) -> Iterator[Evidence]:
    """Yield the data to plot, under the first cotangent that is off, or else a random one."""
    assessment = comparison.assess()
    is_off = assessment.is_off[:PLOTTED_COTANGENTS]
    # The second cotangent, if there is more than one, is always random.
    row = int(np.argmax(is_off.any(axis=1))) if is_off.any() else min(1, len(is_off) - 1)
    for column, (steps, central) in sorted(comparison.curves.items()):
        yield Evidence(
            argument=comparison.directions[column].name,
            order=comparison.point.subject.order,
            claimed=float(comparison.claimed[row, column]),
            measured=float(assessment.measured[row, column]),
            tolerance=float(assessment.tolerance[row, column] + assessment.kink[row, column]),
            off=bool(assessment.is_off[row, column]),
            steps=tuple(steps.tolist()),
            differences=tuple(central[:, row].tolist()),
        )


def _derivative_noun(comparison: Comparison) -> str:
    return "second derivative" if comparison.point.subject.order > 1 else "slope"


def _is_or_are(count: int) -> str:
    return "is" if count == 1 else "are"
