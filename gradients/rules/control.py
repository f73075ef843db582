"""Gradients of control flow. Each is control flow too, which recomputes the body without effects.

A cotangent may be absent in one branch or step and present in another. A subgraph needs one form
for it, so there it is masked: that way an absent one still adds nothing against an infinite slope.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from unified_api.core import dtypes
from unified_api.core.context import Tensors
from unified_api.core.program import Program
from unified_api.core.spec import TensorSpec
from unified_api.core.tensor import Tensor
from unified_api.core.trees import flatten, leaves
from unified_api.gradients.backward import (
    RULES,
    define_joint,
    define_no_gradient,
    no_gradient,
)
from unified_api.gradients.cotangents import Cotangent, Masked, accumulate, unmasked
from unified_api.gradients.tape import pull_back
from unified_api.ops.creation import full, zeros
from unified_api.ops.manipulation import broadcast_to
from unified_api.tracing.builder import trace
from unified_api.tracing.nested.control import unbounded_loop_op
from unified_api.tracing.nested.subgraphs import traced_cond, traced_scan

Cotangents: TypeAlias = Sequence[Cotangent | None]
Form: TypeAlias = type  # NoneType, Tensor or Masked

_ABSENT: Form = type(None)
_NEEDS_BOUND = "the backward pass must know how many steps to keep; pass `max_steps` to while_loop"

define_no_gradient(unbounded_loop_op.name, _NEEDS_BOUND)


@define_joint("cond", masks=True)
def _cond(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], **branches: Program
) -> Cotangents:
    pred, *operands = xs

    def backward(branch: Program) -> Callable[[], Cotangents]:
        return lambda: pull_back(branch.without_effects.replay, operands, wanted[1:], gs)

    graphs = [trace(backward(branches[name])) for name in ("if_true", "if_false")]
    forms = _joined(*[_forms(graph._results.fill(graph.outputs)) for graph in graphs])
    specs = [x.spec for x in operands]
    if_true, if_false = (lambda g=graph: _conform(g._run(()), forms, specs) for graph in graphs)
    return [None, *traced_cond(pred, if_true, if_false)]


@define_joint("while_loop", masks=True)
def _while_loop(
    gs: Cotangents,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[bool],
    body: Program,
    carries: int,
    max_steps: int | None,
) -> Cotangents:
    if max_steps is None:
        if any(g is not None and on for g, on in zip(gs, _active(body, carries, wanted))):
            raise no_gradient("while_loop", _NEEDS_BOUND)
        return ()

    def as_scan(inputs: Tensors) -> Sequence[Tensor]:
        def step(carry: Sequence[Tensor], _: Sequence[Tensor]) -> tuple[Sequence[Tensor], None]:
            advance = lambda: body.without_effects.replay([*carry, *inputs[carries:]])
            return traced_cond(carry[0], advance, lambda: tuple(carry)), None

        return traced_scan(step, inputs[:carries], (), max_steps, reverse=False)[0]

    return pull_back(as_scan, xs, wanted, gs)


@define_joint("scan", masks=True)
def _scan(
    gs: Cotangents,
    ys: Tensors,
    xs: Tensors,
    wanted: Sequence[bool],
    body: Program,
    carries: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> Cotangents:
    if not length:
        return gs[:carries]
    end, active = carries + scanned, _active(body, carries, wanted)
    specs = body.input_specs
    last = [g if on else None for g, on in zip(gs[:carries], active)]
    stacked = [None if g is None else unmasked(g) for g in gs[carries:]]
    sequences, layout = flatten((ys[len(ys) - carries :], xs[carries:end], stacked))

    def backward(carried: Cotangents, elements: Sequence[Tensor]) -> Cotangents:
        carry, x, y_cotangents = layout.unflatten(elements)
        inputs = (*carry, *x, *xs[end:])
        return pull_back(body.without_effects.replay, inputs, active, [*carried, *y_cotangents])

    # Find the form in which each carry's cotangent can go round the loop.
    forms, elements = _forms(last), [x.spec.with_shape(x.shape[1:]) for x in sequences]
    while True:
        graph = trace(lambda *x, forms=forms: backward(_conform(last, forms, specs), x), elements)
        produced = _forms(graph._results.fill(graph.outputs))
        forms, before = _joined(forms, produced[:carries]), forms
        if forms == before:
            break
    sum_forms, sum_specs = produced[end:], specs[end:]
    sums = _conform([None] * len(sum_forms), sum_forms, sum_specs)
    first, structure = flatten((_conform(last, forms, specs), sums))

    def step(state: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        carried, sums = structure.unflatten(state)
        found = backward(carried, x)
        pairs = zip(sums, found[end:])
        sums = [g if g is None or new is None else accumulate(g, new) for g, new in pairs]
        state = leaves(
            (_conform(found[:carries], forms, specs), _conform(sums, sum_forms, sum_specs))
        )
        return state, [g if g is None else unmasked(g) for g in found[carries:end]]

    state, x_cotangents = traced_scan(step, first, sequences, length, not reverse)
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
            rules = RULES.get(op, [True] * len(inputs))
            if any(rule is not None and value in live for value, rule in zip(inputs, rules)):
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
