"""Gradients of calls and control flow. A branch or a step is computed again, without its effects.

A cotangent may be absent in one branch or step and present in another. A subgraph needs one form
for it, so there it is masked: that way an absent one still adds nothing against an infinite slope.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Literal, TypeAlias, final

from unified_api.core import Program, Tensor, Tensors, TensorSpec, dtypes, flatten, leaves
from unified_api.gradients.cotangents import (
    Cotangent,
    Cotangents,
    Masked,
    accumulate,
    flag_of,
    unmasked,
)
from unified_api.gradients.linearize import linearize
from unified_api.gradients.table import RULES, define_joint, define_no_gradient, no_gradient
from unified_api.ops import reductions
from unified_api.ops.creation import full, zeros
from unified_api.ops.indexing import gather_op
from unified_api.ops.manipulation import broadcast_to
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control import unbounded_loop_op
from unified_api.tracing.nested.subgraphs import scan_op, traced_cond, traced_scan, traced_while

Form: TypeAlias = Literal["absent", "plain", "flagged", "masked"]

_STEPS_KEPT = 256  # the most carries that one level of a `while_loop` keeps
_MOST_STEPS = 2**63 - 1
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

    if max_steps > _STEPS_KEPT:
        nested = body.derive(("nested", max_steps), lambda: _nested(body, carries, max_steps))
        return linearize(nested, wanted).pull_back(gs, xs)
    if not max_steps:
        return gs

    def step(carry: Sequence[Tensor], _: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
        advance = lambda: body.without_effects.replay([*carry, *xs[carries:]])
        return traced_cond(carry[0], advance, lambda: tuple(carry)), carry

    history = traced_scan(step, xs[:carries], (), max_steps, reverse=False)[1]
    reversal, taken = _Reversal(body, wanted, gs, carries, carries), reductions.sum(history[0])

    def step_back(state: Sequence[Tensor]) -> list[Tensor]:
        index = state[0] - 1
        carry = [gather_op(column, index) for column in history]
        return [index > 0, index, *reversal.step(state[1:], [*carry, *xs[carries:]], [])[0]]

    _, *state = traced_while(step_back, taken > 0, [taken, *reversal.first], max_steps)
    carried, sums = reversal.structure.unflatten(state)
    return [*carried, *[Masked(g, taken > 0) if type(g) is Tensor else g for g in sums]]


def _nested(body: Program, carries: int, max_steps: int) -> Program:
    """The loop as a short one around another, so that it keeps few carries and skips few steps."""
    levels = math.ceil(math.log(max_steps, _STEPS_KEPT))
    outer = math.ceil(max_steps ** (1 / max(levels, 2)))

    def loop(*inputs: Tensor) -> Sequence[Tensor]:
        def step(state: Sequence[Tensor]) -> list[Tensor]:
            count = state[0] + 1
            going, *rest = body.without_effects.replay([*state[1:], *inputs[carries:]])
            going = going & (count < min(max_steps, _MOST_STEPS))
            return [going, count, going, *rest]

        def steps(state: Sequence[Tensor]) -> list[Tensor]:
            state = traced_while(step, state[1], state, -(-max_steps // outer))
            return [state[1], *state]

        return traced_while(steps, inputs[0], [full((), 0), *inputs[:carries]], outer)[1:]

    return subprogram(loop, body.input_specs)


@define_joint("scan", masks=True)
def _scan(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], body: Program, **attrs: Any
) -> Cotangents:
    carries, length = attrs["carries"], attrs["length"]
    if not length:
        return gs[:carries]
    end, history = carries + attrs["scanned"], body.inputs[:carries]
    if body.outputs[max(carries, len(ys) - carries) :] != history:  # it has kept no carries
        keeping = replace(body.without_effects, outputs=body.outputs + history)
        ys = scan_op.apply(*xs, body=keeping, **attrs)
    reversal = _Reversal(body, wanted, gs, carries, end)
    stacked = [None if g is None else unmasked(g) for g in gs[carries:]]
    sequences, layout = flatten((ys[len(ys) - carries :], xs[carries:end], stacked))

    def step(state: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        carry, x, rows = layout.unflatten(x)
        return reversal.step(state, [*carry, *x, *xs[end:]], list(map(_like, gs[carries:], rows)))

    state, x_cotangents = traced_scan(step, reversal.first, sequences, length, not attrs["reverse"])
    carried, sums = reversal.structure.unflatten(state)
    carried = [
        None if form == "absent" else unmasked(g) if form == "plain" else g
        for g, form in zip(carried, reversal.produced)
    ]
    own = [Masked(g[0], reductions.any(g[1])) if type(g) is Masked else g for g in x_cotangents]
    return [*carried, *own, *sums]


def _like(whole: Cotangent | None, row: Tensor | None) -> Cotangent | None:
    """A row of a stacked cotangent, with the flag of the whole."""
    return row if row is None or (flag := flag_of(whole)) is None else Masked(row, flag)


@final
class _Reversal:
    """A loop's step, backwards. The body's inputs from `end` on are fixed, and have running sums.

    Its state is the leaves of the carries' cotangents and of those sums.
    """

    def __init__(
        self, body: Program, wanted: Sequence[bool], gs: Cotangents, carries: int, end: int
    ) -> None:
        active, specs = _active(body, carries, wanted), body.input_specs
        self._linear, self._specs, self._carries, self._end = (
            linearize(body, active),
            specs,
            carries,
            end,
        )
        last = [g if on else None for g, on in zip(gs[:carries], active)]
        pairs = zip(gs[carries:], body.output_specs[carries:])
        rows = [g if g is None else _like(g, Tensor(None, spec)) for g, spec in pairs]
        # Find the form in which each carry's cotangent can go round the loop.
        self._forms, before = _forms(last), None
        while self._forms != before:
            self.produced = _forms(self._linear.forms([*_conform(last, self._forms, specs), *rows]))
            self._forms, before = _joined(self._forms, self.produced[:carries]), self._forms
        self.first, self.structure = flatten(self._conformed(last, [None] * len(specs[end:])))

    def step(
        self, state: Sequence[Tensor], inputs: Sequence[Tensor], y_cotangents: Cotangents
    ) -> tuple[list[Tensor], Cotangents]:
        """The next state, and the cotangents of the step's own inputs."""
        carried, sums = self.structure.unflatten(state)
        found = self._linear.pull_back([*carried, *y_cotangents], inputs)
        pairs = zip(sums, found[self._end :])
        sums = [g if g is None or new is None else accumulate(g, new) for g, new in pairs]
        own = found[self._carries : self._end]
        own = [g.value if type(g) is Masked and g.mask.ndim else g for g in own]
        return leaves(self._conformed(found[: self._carries], sums)), own

    def _conformed(self, carried: Cotangents, sums: Cotangents) -> tuple[Cotangents, Cotangents]:
        fixed = self.produced[self._end :], self._specs[self._end :]
        return _conform(carried, self._forms, self._specs), _conform(sums, *fixed)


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
    def form(g: Any) -> Form:
        if type(g) is Masked:
            return "masked" if g.mask.ndim else "flagged"
        return "absent" if g is None else "plain"

    return list(map(form, cotangents))


def _joined(a: Sequence[Form], b: Sequence[Form]) -> list[Form]:
    return [x if x == y else "masked" if "masked" in (x, y) else "flagged" for x, y in zip(a, b)]


def _conform(
    cotangents: Cotangents, forms: Sequence[Form], specs: Sequence[TensorSpec]
) -> Cotangents:
    """The cotangents in the given forms, with every mask but a flag at full size."""
    conformed: list[Cotangent | None] = []
    for g, form, spec in zip(cotangents, forms, specs):
        if form == "absent":
            conformed.append(None)
            continue
        value = zeros(spec.shape, spec.dtype) if g is None else unmasked(g)
        if form == "plain":
            conformed.append(value)
        else:
            mask = g.mask if isinstance(g, Masked) else full((), g is not None, dtypes.bool)
            mask = mask if form == "flagged" else broadcast_to(mask, spec.shape)
            conformed.append(Masked(value, mask))
    return conformed
