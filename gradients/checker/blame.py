"""Finds the custom op at fault in a model, by checking each one alone at the inputs it had."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unified_api.core import Tensor
from unified_api.errors import Error
from unified_api.gradients.checker.arguments import Call
from unified_api.gradients.checker.budget import Budget
from unified_api.gradients.checker.engine_native import NativeCall, NativeEngine, Spy, custom
from unified_api.gradients.checker.procedure import Procedure
from unified_api.gradients.checker.report import Finding
from unified_api.gradients.checker.subject import Array, Subject
from unified_api.gradients.tape import GradientTape
from unified_api.ops.markers import identity
from unified_api.tracing.debug.sandbox import Sandbox
from unified_api.tracing.function.modes import Mode, entered

_MOST_CALLS_PER_OP = 16


class _Use(NamedTuple):
    """One call of a custom op. `wanted` says which inexact arguments need a gradient."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    wanted: list[bool]


def blame(call: NativeCall, subject: Subject, procedure: Procedure) -> None:
    """Adds the op at fault to each finding of a model."""
    findings, blamed = procedure.outcome.findings, []
    held, call.surrogates = call.surrogates, []  # from here on, gradients flow as they really do
    for probe, order in dict.fromkeys((each.probe, each.order) for each in findings):
        alike = [each for each in findings if (each.probe, each.order) == (probe, order)]
        inputs = alike[0].inputs or {}
        arrays = [inputs.get(each.name, each.value) for each in subject.inputs]
        faults = _faults(call, arrays, subject, procedure, order)
        faults = [dataclasses.replace(each, probe=probe, inputs=alike[0].inputs) for each in faults]
        # With several faults, there is no telling which one spoils which argument.
        blamed += (
            [_charged(each, faults[0]) for each in alike] if len(faults) == 1 else faults + alike
        )
    if held and not findings:  # the ops before a surrogate have not been checked yet
        blamed = _faults(call, subject.arrays, subject, procedure, procedure.order)
    findings[:] = blamed


def _charged(finding: Finding, fault: Finding) -> Finding:
    diagnosis = finding.diagnosis
    if fault.diagnosis and fault.diagnosis != diagnosis:
        diagnosis = f"in the op alone, {fault.diagnosis}"
    culprit: Any = {"op": fault.op, "location": fault.location, "op_argument": fault.op_argument}
    return dataclasses.replace(finding, **culprit, diagnosis=diagnosis)


def _faults(
    call: NativeCall, arrays: Sequence[Array], subject: Subject, model: Procedure, order: int
) -> list[Finding]:
    """The first finding of each op that fails alone."""
    mode = Mode(f"{call.engine.mode.backend}-eager")
    uses: dict[Any, list[_Use]] = {}
    for use in _uses(call, arrays, subject.checked, mode):
        uses.setdefault((use.op.name, use.op.location), []).append(use)
    faults = []
    for calls in uses.values():
        spaced = np.unique(np.linspace(0, len(calls) - 1, _MOST_CALLS_PER_OP).astype(int))
        found = (
            _fault(calls[number], mode, Procedure(model.seed, order, False, model.upcast))
            for number in spaced
        )
        if fault := next(filter(None, found), None):
            faults.append(fault)
    return faults


def _uses(
    call: NativeCall, arrays: Sequence[Array], checked: Sequence[int], mode: Mode
) -> Iterator[_Use]:
    """The calls of custom ops whose backward takes part in the gradient."""
    with entered(mode), Sandbox():
        values = [identity(each) for each in call.engine.tensors(arrays)]
        with GradientTape() as tape, Spy() as spy:
            tape.watch([values[position] for position in checked])
            try:
                outputs = call(values)
            except Error:  # f cannot be differentiated at all, and its finding says why
                return
            followed = [[tape.is_recording(x) for x in inputs] for _, inputs, _, _ in spy.calls]
        results = [each[-1] for each in spy.calls]
        try:
            reached = tape.gradient(outputs, results)
        except Exception:  # a backward is broken, and any of them may be the one
            reached = results
    for (op, inputs, attrs, _), wanted, cotangents in zip(spy.calls, followed, reached):
        user_op = custom(op, attrs)
        # One from a file is no function, so it cannot be checked by itself.
        if user_op.surrogate or not callable(user_op) or all(g is None for g in cotangents):
            continue
        if op.name == "custom_op":
            part, fill, kwargs = slice(None), tuple, attrs["options"].fill()
        else:
            part = slice(attrs["results"], attrs["results"] + attrs["arguments"])
            fill, kwargs = attrs["backward"].arguments.fill, attrs["backward"].kwargs
        wanted = [want for x, want in zip(inputs[part], wanted[part]) if x.spec.inexact]
        if any(wanted) and getattr(user_op, "vjp", True) is not None:
            yield _Use(user_op, fill(inputs[part]), kwargs, wanted)


def _fault(use: _Use, mode: Mode, alone: Procedure) -> Finding | None:
    call = Call(NativeEngine(mode), use.op, use.args, use.kwargs)
    # Python numbers reached the op as they were, and so they stay.
    call.values = {p: x for p, x in call.values.items() if isinstance(call.leaves[p], Tensor)}
    pairs = zip(call.inputs(None, None), use.wanted)
    inputs = [dataclasses.replace(each, checked=wanted) for each, wanted in pairs]
    try:
        alone.run(Subject(call.engine, call, inputs, call.output_names, Budget(quiet=True)))
    except Error:  # such as a result that is not finite, which the model goes on to mask
        return None
    if not alone.outcome.findings:
        return None
    finding = min(alone.outcome.findings, key=lambda each: each.claimed is None)
    named = finding.argument.removeprefix("args[").replace("]", "", finding.argument[:5] == "args[")
    location = str(use.op.location) if use.op.location else None
    culprit: Any = {"op": use.op.name, "location": location, "op_argument": named or None}
    return dataclasses.replace(finding, **culprit, argument="")
