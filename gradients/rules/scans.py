"""The VJP of `scan`, which is a scan in the other direction.

A `scan` has a known length, so under a tape it stacks its *residuals*, the values of the forward
pass that the backward pass reads. `gradients/residuals/` chooses them. `backward_step.py` makes the
body of the backward scan, and explains carries, fixed operands, masks, flags and forms.
"""

from collections.abc import Sequence
from typing import Any

from unified_api.core import Attrs, Program, Tensor, Tensors, flatten
from unified_api.gradients.analysis.liveness import OUTPUTS_NEEDING_MASKS, WITH_MASK
from unified_api.gradients.cotangents import Cotangent, Cotangents, Masked, flag_of, unmasked
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.forms import Form, conform, forms_of, stackable
from unified_api.gradients.residuals.selection import with_residuals
from unified_api.gradients.residuals.undo import undo
from unified_api.gradients.rules.backward_step import (
    BackwardStep,
    continued_inputs,
    flattened_vjp,
    wanted_with_needed_masks,
)
from unified_api.gradients.table import CONTINUED_INPUTS, WITH_RESIDUALS, define_joint
from unified_api.ops import reductions
from unified_api.tracing.nested.control_ops import element, scan_op
from unified_api.tracing.nested.subgraphs import traced_scan


def _scan_with_residuals(body: Program, carries: int, scanned: int, **attrs: Any) -> Attrs:
    """Return the attributes of a scan that also stacks its residuals."""
    extended = with_residuals(body, carries, scanned)
    return {"body": extended, "carries": carries, "scanned": scanned, **attrs}


def _scan_continued_inputs(body: Program, carries: int, scanned: int, **_: Any) -> set[int]:
    return continued_inputs(body, carries + scanned)


def _scan_outputs_needing_masks(
    wanted: Sequence[int], body: Program, carries: int, **_: Any
) -> list[bool]:
    in_body = wanted_with_needed_masks(body, carries, wanted)
    for_rows = linearize(body, in_body).outputs_needing_masks(in_body)[carries:]
    return [*(want == WITH_MASK for want in in_body[:carries]), *for_rows]


WITH_RESIDUALS[scan_op] = _scan_with_residuals
CONTINUED_INPUTS[scan_op] = _scan_continued_inputs
OUTPUTS_NEEDING_MASKS[scan_op] = _scan_outputs_needing_masks


@define_joint("scan", masks=True)
def _scan(
    gs: Cotangents,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[int],
    body: Program,
    totals: Cotangents,
    **attrs: Any,
) -> Cotangents:
    """Differentiate a scan by scanning the other way, over the residuals and row cotangents."""
    carries, length = attrs["carries"], attrs["length"]
    if not length:
        return [*gs[:carries], *totals[carries:]]
    from_flat_loop = flattened_vjp(scan_op, gs, xs, wanted, {"body": body, **attrs}, totals)
    if from_flat_loop is not None:
        return from_flat_loop
    fixed_start = carries + attrs["scanned"]
    scanned, fixed = xs[carries:fixed_start], xs[fixed_start:]
    stacked, stacked_gs = ys[carries:], gs[carries:]
    by_body_value = dict(zip(body.outputs[carries:], stacked))
    stacked_carries = [by_body_value.get(value) for value in body.inputs[:carries]]

    # A flag, or scalar mask, has no axis to scan over. So it is taken off, and put on each row.
    flags = list(map(flag_of, stacked_gs))
    forms: list[Form] = ["plain" if form == "flagged" else form for form in forms_of(stacked_gs)]
    stacked_gs = conform(stacked_gs, forms, [y.spec for y in stacked])

    def with_flags(row_gs: Sequence[Any]) -> Cotangents:
        return [g if flag is None else Masked(g, flag) for g, flag in zip(row_gs, flags)]

    sequences, structure = flatten((stacked_carries, scanned, stacked, stacked_gs))
    *_, row_stand_ins = structure.unflatten([Tensor(None, element(x.spec)) for x in sequences])
    row_gs = with_flags(row_stand_ins)
    backward = BackwardStep(body, wanted, gs[:carries], row_gs, fixed_start, totals[fixed_start:])
    state_size = len(backward.initial_state)
    # A carry that was not stacked has a log. If the steps read that carry, each step restores it.
    restored = [i for i, stack in enumerate(stacked_carries) if stack is None]
    if restored:
        is_read = backward.inputs_read()
        restored = [i for i in restored if is_read[i]]

    def step(state: Sequence[Tensor], slices: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        carry, x, rows, row_gs = structure.unflatten(slices)
        inputs = [*carry, *x, *fixed]
        next_carries: list[Tensor | None] = [None] * carries
        for i, array in zip(restored, state[state_size:]):
            next_carries[i] = array
            log = dict(enumerate(rows, carries))
            inputs[i] = undo(body, i, carries, array, dict(enumerate(inputs)), log)
        state, x_gs = backward(state[:state_size], inputs, with_flags(row_gs), rows, next_carries)
        return [*state, *(inputs[i] for i in restored)], list(map(stackable, x_gs))

    first = [*backward.initial_state, *(ys[i] for i in restored)]
    state, scanned_gs = traced_scan(step, first, sequences, length, not attrs["reverse"])
    carry_gs, sums = backward.state_structure.unflatten(state[:state_size])
    # At least one step has run, so the carries' cotangents can take the forms that a step gives.
    carry_gs = list(map(_in_simpler_form, carry_gs, backward.input_forms))
    # The steps' flags have been stacked into a mask. Unless that is wanted, one flag is cheaper.
    scanned_gs = [
        Masked(g.value, reductions.any(g.mask)) if form == "flagged" and want != WITH_MASK else g
        for g, form, want in zip(scanned_gs, backward.input_forms[carries:], wanted[carries:])
    ]
    return [*carry_gs, *scanned_gs, *sums]


def _in_simpler_form(g: Any, form: Form) -> Cotangent | None:
    """Return a cotangent without the mask that `conform` added, if it is really absent or plain."""
    if form == "absent":
        return None
    return unmasked(g) if form == "plain" else g
