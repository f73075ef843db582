"""Gradients of loops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, final

from unified_api.core import Attrs, Program, Tensor, Tensors, flatten, leaves
from unified_api.errors import GradientError
from unified_api.gradients.analysis.liveness import WITH_MASK
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.cotangents import Cotangents, Masked, accumulate, flag_of, unmasked
from unified_api.gradients.engine.dependence import dependent_inputs
from unified_api.gradients.engine.linearity import is_affine, looks_affine
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.forms import Form, conform, forms_of, joined, stackable
from unified_api.gradients.table import KEEPING, define_joint
from unified_api.ops import reductions
from unified_api.ops.creation import full
from unified_api.ops.markers import require, stop_gradient_op
from unified_api.tracing.builder import subprogram
from unified_api.tracing.nested.control_ops import element, scan_op
from unified_api.tracing.nested.rewinding import (
    rewind_op,
    rewinding_program,
    steps_per_block,
    traced_rewind,
)
from unified_api.tracing.nested.subgraphs import (
    traced_cond,
    traced_scan,
    traced_while,
    traced_while_with_flag,
)


@define_joint("while_loop", masks=True)
def _while_loop(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], body: Program, **attrs: Any
) -> Cotangents:
    carries, max_steps = attrs["carries"], attrs["max_steps"]
    if max_steps == 0:
        return gs
    if not any(g is not None and on for g, on in zip(gs, _active(body, carries, wanted))):
        return ()
    fixed = xs[carries:]
    reversal = _Reversal(body, wanted, gs, [], carries)

    def step(carry: Sequence[Tensor]) -> Tensors:
        return body.without_effects.replay([*carry, *fixed])

    def step_back(state: Sequence[Tensor], carry: Sequence[Tensor]) -> list[Tensor]:
        return reversal.step(state, [*carry, *fixed], [])[0]

    state = traced_rewind(step, step_back, xs[:carries], reversal.first, max_steps)
    carried, sums = reversal.structure.unflatten(state)
    return [*carried, *_if_any_step(xs[0], sums)]


@define_joint("rewind", masks=True)
def _rewind(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], **attrs: Any
) -> Cotangents:
    """The gradient of a `while_loop`'s backward pass, which a second derivative needs."""
    forward, backward, max_steps = attrs["forward"], attrs["backward"], attrs["max_steps"]
    in_state = [spec.inexact for spec in backward.output_specs]
    if is_affine(backward.without_effects, in_state):
        return _rewind_again(gs, xs, wanted, attrs, needs_state=False)

    def by_definition(most: int | None) -> Cotangents:
        program = rewinding_program(forward, backward, most)
        return linearize(program, wanted).pull_back(gs, wanted, xs)

    # The definition runs a step once for each block that depends on it, and each run gets a share
    # of the step's cotangent. That is wrong for a user's backward that is not linear, as one that
    # clips. So such a loop uses the definition only if it fits in one block.
    block = steps_per_block(forward, max_steps)
    is_additive = not _has_users_backward(forward) or looks_affine(backward, in_state)
    if is_additive or block == max_steps:
        return by_definition(max_steps)
    specs = [x.spec for x in xs]
    forms: list[Form] = ["masked" if on else "absent" for on in wanted]

    def conformed(found: Cotangents) -> Cotangents:
        return conform([*found, *[None] * (len(xs) - len(found))], forms, specs)

    return traced_cond(  # type: ignore[no-any-return]
        _count_steps(forward, xs[len(in_state) :], max_steps) <= block,
        lambda: conformed(by_definition(block)),
        lambda: conformed(_rewind_again(gs, xs, wanted, attrs, needs_state=True)),
    )


def _has_users_backward(program: Program) -> bool:
    return any(
        node.op.name in ("custom_gradient", "custom_op")
        or any(map(_has_users_backward, node.programs))
        for node in program.nodes
    )


def _count_steps(body: Program, inputs: Tensors, max_steps: int | None) -> Tensor:
    """Return the number of steps of a `while_loop`, and check that its condition ended it."""
    carries = len(body.outputs)

    def step(values: Sequence[Tensor]) -> list[Tensor]:
        count, *carry = values
        going, *carry = body.without_effects.replay([full((), True), *carry, *inputs[carries:]])
        return [going, count + 1, *carry]

    first = [full((), 0), *map(stop_gradient_op, inputs[1:carries])]
    going, count, *_ = traced_while_with_flag(step, inputs[0], first, max_steps)
    require(
        ~going,
        GradientError,
        "while_loop: a loop that max_steps cuts short has no second derivative through a custom "
        "backward that is not linear. Count the steps in the state, and put the cap in the "
        "condition.",
    )
    return count


def _rewind_again(
    gs: Cotangents, xs: Tensors, wanted: Sequence[int], attrs: Attrs, needs_state: bool
) -> Cotangents:
    """Differentiate a `rewind` by another, so that no order keeps checkpoints of checkpoints.

    The cotangent of the state travels with the loop's carry, from the first step to the last. If a
    backward step is affine in the state, that needs no value of the state. With `needs_state`, each
    step gets the state by rewinding all later steps, so the time is quadratic in the steps.
    """
    forward, backward = attrs["forward"].without_effects, attrs["backward"].without_effects
    states, carries = len(backward.outputs), len(forward.outputs)
    end = states + carries
    fixed = xs[end:]
    active = [*wanted[:states], *_active(forward, carries, wanted[states:])]
    in_state = [*_active(backward, states, active)[:states], *[0] * len(forward.inputs)]
    tangents = _Reversal(backward, in_state, gs, [], len(xs))
    first = [*xs[states:end], *tangents.first]

    def seeds(extended: Sequence[Tensor]) -> Cotangents:
        return tangents.structure.unflatten(extended[carries:])[0]  # type: ignore[no-any-return]

    def step(extended: Sequence[Tensor]) -> list[Tensor]:
        inputs = [*extended[:carries], *fixed]
        following = forward.replay(inputs)
        if needs_state:
            programs = {"forward": forward, "backward": backward, "max_steps": None}
            state = rewind_op.apply(*xs[:states], *following, *fixed, **programs)
        else:  # any state will do, if its masks leave nothing out
            state = tuple([full(x.shape, not x.spec.inexact, x.dtype) for x in xs[:states]])
        carried = tangents.step(extended[carries:], [*state, *inputs], [])[0]
        return [*following, *carried]

    of_state: Cotangents = [None] * states
    if any(wanted[:states]):
        going_on = lambda rest: step([full((), True), *rest])
        last = traced_while(going_on, first[0], first[1:], attrs["max_steps"])
        of_state = seeds([first[0], *last])
    if not any(wanted[states:]):
        return of_state

    in_loop = [*wanted[states:end], *[0] * states, *wanted[end:]]
    both = _as_scan_body(forward, backward)
    adjoints = _Reversal(both, in_loop, [None] * carries, seeds(first), end)

    def step_back(state: Sequence[Tensor], extended: Sequence[Tensor]) -> list[Tensor]:
        carry, own = extended[:carries], state[:states]
        found = adjoints.step(state[states:], [*carry, *own, *fixed], seeds(extended))[0]
        return [*backward.replay([*own, *carry, *fixed]), *found]

    start = [*xs[:states], *adjoints.first]
    state = traced_rewind(step, step_back, first, start, attrs["max_steps"])
    carried, sums = adjoints.structure.unflatten(state[states:])
    return [*of_state, *carried, *_if_any_step(first[0], sums)]


def _as_scan_body(forward: Program, backward: Program) -> Program:
    """Both steps of a `rewind`, as a step that scans over the state and stacks the next state."""
    states, carries = len(backward.outputs), len(forward.outputs)
    end, specs = states + carries, backward.input_specs

    def run(*inputs: Tensor) -> Tensors:
        state, rest = inputs[carries:end], (*inputs[:carries], *inputs[end:])
        return (*forward.replay(rest), *backward.replay([*state, *rest]))

    make = lambda: subprogram(run, (*specs[states:end], *specs[:states], *specs[end:]))
    return backward.derive((_as_scan_body, forward), make)


def _if_any_step(going: Tensor, sums: Cotangents) -> Cotangents:
    """Sums over a loop's steps, which are left out if it takes none."""
    return [Masked(g, going) if type(g) is Tensor else g for g in sums]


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
            if not (exact or op.transparent or TRAITS[op].cheap or node.programs):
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
    active = dependent_inputs(body, carries, list(map(bool, wanted)))
    return [*(WITH_MASK * on for on in active[:carries]), *wanted[carries:]]
