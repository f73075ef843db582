"""The VJP of `scan`, which is a scan in the other direction.

A `scan` has a known length, so under a tape it stacks its carries and its costly values. These are
its *residuals*, the values of the forward pass that the backward pass reads. `backward_step.py`
makes the body of the backward scan, and explains carries, fixed operands, masks, flags and forms.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unified_api.core import Attrs, Program, Tensor, Tensors, flatten
from unified_api.gradients.analysis.liveness import WITH_MASK
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.cotangents import Cotangent, Cotangents, Masked, flag_of, unmasked
from unified_api.gradients.forms import Form, conform, forms_of, stackable
from unified_api.gradients.rules.backward_step import BackwardStep
from unified_api.gradients.table import WITH_RESIDUALS, define_joint
from unified_api.ops import reductions
from unified_api.tracing.nested.control_ops import element, scan_op
from unified_api.tracing.nested.subgraphs import traced_scan


def _scan_with_residuals(body: Program, carries: int, scanned: int, **attrs: Any) -> Attrs:
    """Return the attributes of a scan that also stacks its carries and its costly values.

    Lowering later trims the stacked values that the backward pass does not read.
    """

    def extended_body() -> Program:
        residuals = [*body.inputs[:carries], *_costly_values(body, carries, scanned)]
        stacked = set(body.outputs[carries:])
        return replace(body, outputs=(*body.outputs, *(x for x in residuals if x not in stacked)))

    extended = body.derive((_scan_with_residuals, carries, scanned), extended_body)
    return {"body": extended, "carries": carries, "scanned": scanned, **attrs}


WITH_RESIDUALS[scan_op] = _scan_with_residuals


def _costly_values(body: Program, carries: int, scanned: int) -> list[int]:
    """Return the values that differ between steps, and are quicker to store than to recompute."""
    varying = set(body.inputs[: carries + scanned])
    costly: list[int] = []
    products: set[int] = set()  # the results of `matmul`, and the sums that include one
    for node in body.nodes:
        if varying.isdisjoint(node.inputs):
            continue
        varying.update(node.outputs)
        op = node.op
        is_exact_elementwise = op.elementwise and not body.specs[node.outputs[0]].inexact
        if not (is_exact_elementwise or op.transparent or TRAITS[op].cheap or node.programs):
            costly += node.outputs
        if op.name == "matmul":
            products.update(node.outputs)
        elif op.name in ("add", "subtract") and not products.isdisjoint(node.inputs):
            products.update(node.outputs)
            # No rule reads the terms of a sum, so storing `a @ b + c @ d` spares storing both.
            if products.issuperset(node.inputs):
                costly += node.outputs
    return costly


@define_joint("scan", masks=True)
def _scan(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], body: Program, **attrs: Any
) -> Cotangents:
    """Differentiate a scan by scanning the other way, over the residuals and row cotangents."""
    carries, length = attrs["carries"], attrs["length"]
    if not length:
        return gs[:carries]
    fixed_start = carries + attrs["scanned"]
    scanned, fixed = xs[carries:fixed_start], xs[fixed_start:]
    stacked, stacked_gs = ys[carries:], gs[carries:]
    by_body_value = dict(zip(body.outputs[carries:], stacked))
    stacked_carries = [by_body_value[value] for value in body.inputs[:carries]]

    # A flag, or scalar mask, has no axis to scan over. So it is taken off, and put on each row.
    flags = list(map(flag_of, stacked_gs))
    forms: list[Form] = ["plain" if form == "flagged" else form for form in forms_of(stacked_gs)]
    stacked_gs = conform(stacked_gs, forms, [y.spec for y in stacked])

    def with_flags(row_gs: Sequence[Any]) -> Cotangents:
        return [g if flag is None else Masked(g, flag) for g, flag in zip(row_gs, flags)]

    sequences, structure = flatten((stacked_carries, scanned, stacked, stacked_gs))
    *_, row_stand_ins = structure.unflatten([Tensor(None, element(x.spec)) for x in sequences])
    backward = BackwardStep(body, wanted, gs[:carries], with_flags(row_stand_ins), fixed_start)

    def step(state: Sequence[Tensor], slices: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        carry, x, rows, row_gs = structure.unflatten(slices)
        state, x_gs = backward(state, [*carry, *x, *fixed], with_flags(row_gs), rows)
        return state, list(map(stackable, x_gs))

    reverse = not attrs["reverse"]
    state, scanned_gs = traced_scan(step, backward.initial_state, sequences, length, reverse)
    carry_gs, sums = backward.state_structure.unflatten(state)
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
