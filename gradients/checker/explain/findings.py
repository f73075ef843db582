"""What the judge found, in words and numbers."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from unified_api.gradients.checker.engines.budget import OutOfCalls
from unified_api.gradients.checker.engines.precision import DOUBLE
from unified_api.gradients.checker.explain.bisection import find_entries
from unified_api.gradients.checker.explain.diagnosis import diagnose
from unified_api.gradients.checker.judge.comparison import Assessment, Comparison
from unified_api.gradients.checker.judge.confirmation import convict
from unified_api.gradients.checker.judge.point_check import Conviction, Doubt, Fault, places
from unified_api.gradients.checker.judge.resolution import COARSEST_PASS
from unified_api.gradients.checker.plot import Evidence
from unified_api.gradients.checker.report import Finding


def finding(fault: Fault) -> Finding:
    found = fault.what if isinstance(fault.what, Finding) else _investigated(fault.what)
    return dataclasses.replace(found, probe=fault.probe, inputs=fault.inputs)


def _investigated(conviction: Conviction) -> Finding:
    comparison, numbers, guilty = conviction
    line = comparison.lines[guilty]
    witnesses = [(comparison, numbers)]
    found = _stated(conviction)
    with contextlib.suppress(OutOfCalls):
        if line.entry is None and len(line.moves) == 1 and line.label.startswith("along"):
            entries = find_entries(comparison, guilty)
            if (entry := convict(entries, entries.everything)) is not None:
                witnesses.append((entries, entries.everything))
                found = _stated(Conviction(entries, entries.everything, entry))
    return dataclasses.replace(found, diagnosis=diagnose(witnesses))


def _stated(conviction: Conviction) -> Finding:
    comparison, numbers, guilty = conviction
    point, line = comparison.point, comparison.lines[guilty]
    leaf = line.moves[0].leaf
    found = comparison.assess()
    row = _simplest_cotangent(comparison, found, guilty)
    index, part = (None, "") if line.entry is None else leaf.locate(line.entry)
    entries = [number for number in numbers if comparison.lines[number].entry is not None]
    off = int(found.off[:, entries].any(axis=0).sum())
    if line.entry is None:
        problem = f"the {_noun(comparison)} is off {line.label}"
    elif len(entries) == leaf.size:
        kind = "parts" if leaf.is_complex else "entries"
        problem = f"{off} of {leaf.size} {kind} {'is' if off == 1 else 'are'} off"
    elif broken := np.count_nonzero(~np.isfinite(point.claim.gradients[leaf.slot][row])):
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
        cotangent=list(point.cotangents)[row],
        order=point.subject.order,
        forward=point.subject.forward,
    )


def _simplest_cotangent(comparison: Comparison, found: Assessment, number: int) -> int:
    """Of those under which a line is off: ones, one output, or a random one."""
    counts = np.count_nonzero(comparison.point.weights, axis=1)
    off = np.flatnonzero(found.off[:, number])
    if off[0] == 0 and not comparison.point.channels.pooled:
        return 0
    return int(min(off, key=lambda row: (counts[row], -found.excess[row, number])))


def reason(doubt: Doubt | str) -> str:
    if isinstance(doubt, str):
        return doubt
    comparison, numbers, resolution = doubt
    noun = _noun(comparison)
    if (broken := numbers[~np.isfinite(comparison.claimed[0, numbers])]).size:
        return (
            f"the gradient is not finite in {places(comparison, broken)}, and the true {noun} may "
            "not be either. Try a point away from the singularity."
        )
    if (singular := numbers[np.isinf(comparison.local.error[numbers]).any(axis=1)]).size:
        return (
            f"there is no {noun} to measure in {places(comparison, singular)}: f jumps there, is "
            "infinitely steep, or is undefined on both sides. Try a point nearby, or declare "
            "`constraints`."
        )
    found = comparison.assess()
    worst = numbers[np.argmax(comparison.blind_spot()[0, numbers])]
    row = int(found.off[:, worst].argmax())  # the first that shows a gap, if any does
    advice = "float64 inputs" if comparison.surface.output_eps > DOUBLE.eps else "a tighter solver"
    rounded_off = np.abs(comparison.claimed - comparison.formula)[0, numbers]
    if rounded_off.max() > comparison.blind_spot()[0, worst]:  # the backward is the noisy one
        worst, advice = numbers[rounded_off.argmax()], "a wider dtype"
    text = (
        f"f is too noisy to resolve the {noun} in {places(comparison, np.array([worst]))}: claimed "
        f"{comparison.claimed[row, worst]:.5g}, measured {found.measured[row, worst]:.5g} ± "
        f"{found.tolerance[row, worst]:.0e}. Try {advice}, inputs of moderate size, or f "
        "without any large constant term."
    )
    if resolution < 1:
        text += (
            f" An error of {resolution:.1%} could go unseen, and a pass allows "
            f"{COARSEST_PASS:.0%}. To accept more, give a `tolerance`."
        )
    return text


def evidence(comparison: Comparison) -> Iterator[Evidence]:
    """For a plot, under the first cotangent that shows a fault, or else a random one."""
    found = comparison.assess()
    off = found.off[:3]
    row = int(np.argmax(off.any(axis=1))) if off.any() else min(1, len(off) - 1)
    for number, (steps, central) in sorted(comparison.curves.items()):
        yield Evidence(
            argument=comparison.lines[number].name,
            order=comparison.point.subject.order,
            claimed=float(comparison.claimed[row, number]),
            measured=float(found.measured[row, number]),
            tolerance=float(found.tolerance[row, number] + found.kink[row, number]),
            off=bool(found.off[row, number]),
            steps=tuple(steps.tolist()),
            differences=tuple(central[:, row].tolist()),
        )


def _noun(comparison: Comparison) -> str:
    return "second derivative" if comparison.point.subject.order > 1 else "slope"
