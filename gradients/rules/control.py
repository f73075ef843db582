"""Gradients of calls and control flow. What is not kept is computed again, without effects."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, final

from unified_api.core import Attrs, Program, Tensor, Tensors, flatten, leaves
from unified_api.gradients.cotangents import Cotangents, Masked, accumulate, flag_of, unmasked
from unified_api.gradients.forms import Form, conform, forms_of, joined, stackable
from unified_api.gradients.forward import PUSHES
from unified_api.gradients.linearize import linearize
from unified_api.gradients.masks import MOVES, WITH_MASK
from unified_api.gradients.table import (
    KEEPING,
    RULES,
    define_joint,
    define_no_gradient,
    no_gradient,
)
from unified_api.ops import reductions
from unified_api.ops.creation import full
from unified_api.ops.indexing import gather_op
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control import unbounded_loop_op
from unified_api.tracing.nested.remat import second_run_op
from unified_api.tracing.nested.subgraphs import (
    element,
    scan_op,
    traced_cond,
    traced_scan,
    traced_while,
)

_STEPS_KEPT = 256  # the most carries that one level of a `while_loop` keeps
_CHEAP = MOVES - {"sort"} | {
    *("add", "subtract", "multiply", "negative", "positive", "square", "abs", "sign", "astype"),
    *("where", "maximum", "minimum", "relu", "real", "imag", "conj", "integer_pow", "norm_term"),
}
_MOST_STEPS = 2**63 - 1
_NEEDS_BOUND = "the backward pass must know how many steps to keep; pass `max_steps` to while_loop"

define_no_gradient(unbounded_loop_op.name, _NEEDS_BOUND)
PUSHES[unbounded_loop_op] = lambda ts, ys, xs: ts


@define_joint("call", masks=True)
def _call(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], program: Program
) -> Cotangents:
    return linearize(program, wanted).pull_back(gs, wanted, xs, ys)


@define_joint("remat", masks=True)
def _remat(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], program: Program
) -> Cotangents:
    found, structure = flatten((xs, gs))
    xs, gs = structure.unflatten(second_run_op.apply(*found))
    return linearize(program, wanted).pull_back(gs, wanted, xs)


@define_joint("second_run", masks=True)
def _second_run(gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int]) -> Cotangents:
    return gs


@define_joint("cond", masks=True)
def _cond(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], **programs: Program
) -> Cotangents:
    pred, *operands = xs
    specs = [x.spec for x in operands]
    branches = [linearize(programs[name], wanted[1:]) for name in ("if_true", "if_false")]
    forms = joined(*[forms_of(branch.forms(gs, wanted[1:])) for branch in branches])
    pulls = [
        lambda b=b: conform(b.pull_back(gs, wanted[1:], operands), forms, specs) for b in branches
    ]
    return [None, *traced_cond(pred, *pulls)]


@define_joint("while_loop", masks=True)
def _while_loop(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], body: Program, **attrs: Any
) -> Cotangents:
    carries, max_steps = attrs["carries"], attrs["max_steps"]
    if max_steps is None:
        if any(g is not None and on for g, on in zip(gs, _active(body, carries, wanted))):
            raise no_gradient("while_loop", _NEEDS_BOUND)
        return ()

    if max_steps > _STEPS_KEPT:
        nested = body.derive(("nested", max_steps), lambda: _nested(body, carries, max_steps))
        return linearize(nested, wanted).pull_back(gs, wanted, xs)
    if not max_steps:
        return gs

    def step(carry: Sequence[Tensor], _: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
        advance = lambda: body.without_effects.replay([*carry, *xs[carries:]])
        return traced_cond(carry[0], advance, lambda: tuple(carry)), carry

    history = traced_scan(step, xs[:carries], (), max_steps, reverse=False)[1]
    reversal = _Reversal(body, wanted, gs, [], carries)
    taken = reductions.sum(history[0])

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


def _worth_keeping(body: Program, carries: int, scanned: int) -> list[int]:
    """The values of a step that its backward would take long to compute again."""
    varying = set(body.inputs[: carries + scanned])
    costly: list[int] = []
    products: set[int] = set()
    for node in body.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            op = node.op
            exact = op.elementwise and not body.specs[node.outputs[0]].inexact
            if not (exact or op.transparent or op.name in _CHEAP or node.programs):
                costly += node.outputs
            # No rule reads the terms of a sum of matrix products, so one value does for them all.
            terms = [x in products for x in node.inputs] if op.name in ("add", "subtract") else []
            if op.name == "matmul" or any(terms):
                products.update(node.outputs)
            if terms and all(terms):
                costly += node.outputs
    return costly


def _keeping(body: Program, carries: int, scanned: int, **attrs: Any) -> Attrs:
    """A scan that also stacks its carries and costly values. Lowering trims what is not read."""

    def extended() -> Program:
        kept = [*body.inputs[:carries], *_worth_keeping(body, carries, scanned)]
        stacked = set(body.outputs[carries:])
        return replace(body, outputs=(*body.outputs, *(x for x in kept if x not in stacked)))

    body = body.derive((_keeping, carries, scanned), extended)
    return {"body": body, "carries": carries, "scanned": scanned, **attrs}


KEEPING[scan_op] = _keeping


@define_joint("scan", masks=True)
def _scan(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], body: Program, **attrs: Any
) -> Cotangents:
    carries, length = attrs["carries"], attrs["length"]
    if not length:
        return gs[:carries]
    end = carries + attrs["scanned"]
    columns = dict(zip(body.outputs[carries:], ys[carries:]))
    flags = list(map(flag_of, gs[carries:]))
    forms: list[Form] = ["plain" if f == "flagged" else f for f in forms_of(gs[carries:])]
    stacked = conform(gs[carries:], forms, [y.spec for y in ys[carries:]])
    history = [columns[x] for x in body.inputs[:carries]]
    sequences, layout = flatten((history, xs[carries:end], ys[carries:], stacked))

    def seeds(rows: Cotangents) -> Cotangents:
        return [g if flag is None else Masked(g, flag) for g, flag in zip(rows, flags)]  # type: ignore[arg-type]

    likes = layout.unflatten([Tensor(None, element(x.spec)) for x in sequences])[3]
    reversal = _Reversal(body, wanted, gs[:carries], seeds(likes), end)

    def step(state: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        carry, x, kept, rows = layout.unflatten(x)
        state, own = reversal.step(state, [*carry, *x, *xs[end:]], seeds(rows), kept)
        return state, list(map(stackable, own))

    state, own = traced_scan(step, reversal.first, sequences, length, not attrs["reverse"])
    carried, sums = reversal.structure.unflatten(state)
    carried = [
        None if form == "absent" else unmasked(g) if form == "plain" else g
        for g, form in zip(carried, reversal.produced)
    ]
    own = [
        Masked(g.value, reductions.any(g.mask)) if form == "flagged" and want != WITH_MASK else g
        for g, form, want in zip(own, reversal.produced[carries:], wanted[carries:])
    ]
    return [*carried, *own, *sums]


@final
class _Reversal:
    """A loop's step, backwards. The body's inputs from `end` on are fixed, and have running sums.

    Its state is the leaves of the carries' cotangents and of those sums.
    """

    def __init__(
        self, body: Program, wanted: Sequence[int], last: Cotangents, rows: Cotangents, end: int
    ) -> None:
        carries, specs = len(last), body.input_specs
        self._wanted = active = _active(body, carries, wanted)
        self._linear = linearize(body, active)
        self._specs, self._end = specs, end
        last = [g if on else None for g, on in zip(last, active)]
        # Find the form in which each carry's cotangent can go round the loop.
        self._forms, before = forms_of(last), None
        while self._forms != before:
            seeds = [*conform(last, self._forms, specs), *rows]
            self.produced = forms_of(self._linear.forms(seeds, active))
            self._forms, before = joined(self._forms, self.produced[:carries]), self._forms
        self.first, self.structure = flatten(self._conformed(last, [None] * len(specs[end:])))

    def step(
        self,
        state: Sequence[Tensor],
        inputs: Sequence[Tensor],
        rows: Cotangents,
        kept: Tensors = (),
    ) -> tuple[list[Tensor], Cotangents]:
        """The next state, and the cotangents of the step's own inputs."""
        carried, sums = self.structure.unflatten(state)
        carries = len(carried)
        outputs = [*[None] * carries, *kept]
        found = self._linear.pull_back([*carried, *rows], self._wanted, inputs, outputs)
        pairs = zip(sums, found[self._end :])
        sums = [g if g is None or new is None else accumulate(g, new) for g, new in pairs]
        return leaves(self._conformed(found[:carries], sums)), found[carries : self._end]

    def _conformed(self, carried: Cotangents, sums: Cotangents) -> tuple[Cotangents, Cotangents]:
        fixed = self.produced[self._end :], self._specs[self._end :]
        return conform(carried, self._forms, self._specs), conform(sums, *fixed)


def _active(body: Program, carries: int, wanted: Sequence[int]) -> list[int]:
    """Which inputs of a loop's body depend on the wanted ones at some step."""
    active = list(wanted)
    while True:
        live = {value for value, on in zip(body.inputs, active) if on}
        for op, inputs, _, outputs, _ in body.nodes:
            reaches = RULES[op].reaches if op in RULES else None
            if not live.isdisjoint(inputs if reaches is None else compress(inputs, reaches)):
                live.update(value for value in outputs if body.specs[value].inexact)
        pairs = zip(active, body.outputs[:carries])
        grown = [WITH_MASK * bool(on or value in live) for on, value in pairs]
        if grown == active[:carries]:
            return active
        active[:carries] = grown
