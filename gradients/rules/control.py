"""Gradients of calls and control flow. A branch or a step is computed again, without its effects.

A cotangent may be absent in one branch or step and present in another. A subgraph needs one form
for it, so there it is masked: that way an absent one still adds nothing against an infinite slope.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, TypeAlias

from unified_api.core import Program, Tensor, Tensors, TensorSpec, dtypes, flatten, leaves
from unified_api.gradients.cotangents import Cotangent, Cotangents, Masked, accumulate, unmasked
from unified_api.gradients.linearize import linearize
from unified_api.gradients.table import RULES, define_joint, define_no_gradient, no_gradient
from unified_api.ops.creation import full, zeros
from unified_api.ops.manipulation import broadcast_to
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control import unbounded_loop_op
from unified_api.tracing.nested.subgraphs import scan_op, traced_cond, traced_scan

Form: TypeAlias = type  # NoneType, Tensor or Masked

_ABSENT: Form = type(None)
_NEEDS_BOUND = "the backward pass must know how many steps to keep; pass `max_steps` to while_loop"

define_no_gradient(unbounded_loop_op.name, _NEEDS_BOUND)


@define_joint("call", masks=True)
def _call(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], program: Program
) -> Cotangents:
    return linearize(program, wanted).pull_back(gs, xs, ys)


@define_joint("cond", masks=True)
def _cond(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], **programs: Program
) -> Cotangents:
    (pred, *operands), specs = xs, [x.spec for x in xs[1:]]
    branches = [linearize(programs[name], wanted[1:]) for name in ("if_true", "if_false")]
    forms = _joined(*[_forms(branch.forms(gs)) for branch in branches])
    pulls = [lambda b=b: _conform(b.pull_back(gs, operands), forms, specs) for b in branches]
    return [None, *traced_cond(pred, *pulls)]


@define_joint("while_loop", masks=True)
def _while_loop(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], body: Program, **attrs: Any
) -> Cotangents:
    carries, max_steps = attrs["carries"], attrs["max_steps"]
    if max_steps is None:
        if any(g is not None and on for g, on in zip(gs, _active(body, carries, wanted))):
            raise no_gradient("while_loop", _NEEDS_BOUND)
        return ()

    def as_scan(*inputs: Tensor) -> Sequence[Tensor]:
        def step(carry: Sequence[Tensor], _: Sequence[Tensor]) -> tuple[Sequence[Tensor], None]:
            advance = lambda: body.without_effects.replay([*carry, *inputs[carries:]])
            return traced_cond(carry[0], advance, lambda: tuple(carry)), None

        return traced_scan(step, inputs[:carries], (), max_steps, reverse=False)[0]

    bounded = body.derive(("scan", max_steps), lambda: subprogram(as_scan, body.input_specs))
    return linearize(bounded, wanted).pull_back(gs, xs)


@define_joint("scan", masks=True)
def _scan(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], body: Program, **attrs: Any
) -> Cotangents:
    carries, length = attrs["carries"], attrs["length"]
    if not length:
        return gs[:carries]
    end, specs = carries + attrs["scanned"], body.input_specs
    active = _active(body, carries, wanted)
    linear, history = linearize(body, active), body.inputs[:carries]
    if body.outputs[max(carries, len(ys) - carries) :] != history:  # it has kept no carries
        keeping = replace(body.without_effects, outputs=body.outputs + history)
        ys = scan_op.apply(*xs, body=keeping, **attrs)
    last = [g if on else None for g, on in zip(gs[:carries], active)]
    stacked = [None if g is None else unmasked(g) for g in gs[carries:]]
    sequences, layout = flatten((ys[len(ys) - carries :], xs[carries:end], stacked))

    # Find the form in which each carry's cotangent can go round the loop.
    row_specs = body.output_specs[carries:]
    rows = [g if g is None else Tensor(None, spec) for g, spec in zip(stacked, row_specs)]
    forms, before = _forms(last), None
    while forms != before:
        produced = _forms(linear.forms([*_conform(last, forms, specs), *rows]))
        forms, before = _joined(forms, produced[:carries]), forms
    sum_forms, sum_specs = produced[end:], specs[end:]
    sums = _conform([None] * len(sum_forms), sum_forms, sum_specs)
    first, structure = flatten((_conform(last, forms, specs), sums))

    def step(state: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        carried, sums = structure.unflatten(state)
        carry, x, y_cotangents = layout.unflatten(x)
        found = linear.pull_back([*carried, *y_cotangents], [*carry, *x, *xs[end:]])
        pairs = zip(sums, found[end:])
        sums = [g if g is None or new is None else accumulate(g, new) for g, new in pairs]
        carried = _conform(found[:carries], forms, specs)
        state = leaves((carried, _conform(sums, sum_forms, sum_specs)))
        return state, [g if g is None else unmasked(g) for g in found[carries:end]]

    state, x_cotangents = traced_scan(step, first, sequences, length, not attrs["reverse"])
    carried, sums = structure.unflatten(state)
    carried = [
        None if form is _ABSENT else unmasked(g) if form is Tensor else g
        for g, form in zip(carried, produced)
    ]
    return [*carried, *x_cotangents, *sums]


def _active(body: Program, carries: int, wanted: Sequence[bool]) -> list[bool]:
    """Which inputs of a loop's body depend on the wanted ones at some step."""
    active = list(wanted)
    while True:
        live = {value for value, on in zip(body.inputs, active) if on}
        for op, inputs, _, outputs, _ in body.nodes:
            reaches = RULES[op].reaches if op in RULES else None
            if not live.isdisjoint(inputs if reaches is None else compress(inputs, reaches)):
                live.update(value for value in outputs if body.specs[value].inexact)
        grown = [on or value in live for on, value in zip(active, body.outputs[:carries])]
        if grown == active[:carries]:
            return active
        active[:carries] = grown


def _forms(cotangents: Sequence[Any]) -> list[Form]:
    return [type(g) if g is None or type(g) is Masked else Tensor for g in cotangents]


def _joined(a: Sequence[Form], b: Sequence[Form]) -> list[Form]:
    return [one if one is other else Masked for one, other in zip(a, b)]


def _conform(
    cotangents: Cotangents, forms: Sequence[Form], specs: Sequence[TensorSpec]
) -> Cotangents:
    """The cotangents in the given forms, with every mask at full size."""
    conformed: list[Cotangent | None] = []
    for g, form, spec in zip(cotangents, forms, specs):
        if form is _ABSENT:
            conformed.append(None)
            continue
        value = zeros(spec.shape, spec.dtype) if g is None else unmasked(g)
        if form is Masked:
            mask = g.mask if isinstance(g, Masked) else full((), g is not None, dtypes.bool)
            conformed.append(Masked(value, broadcast_to(mask, spec.shape)))
        else:
            conformed.append(value)
    return conformed
