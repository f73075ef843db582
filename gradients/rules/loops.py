"""The VJPs of `scan`, `while_loop` and `rewind`.

A loop's body takes the *carries*, then for a `scan` one row of each scanned tensor, and then the
*fixed* operands. It returns the next carries, and then for a `scan` the rows to stack. The first
carry of a `while_loop` is its condition. The backward pass of a loop is another loop, which applies
the body's VJP to the steps from last to first, and so needs each step's carries:

- A `scan` has a known length, so under a tape it stacks its carries and its costly values.
  These are its *residuals*, the values of the forward pass that the backward pass reads.
- A `while_loop` has no known length. Its backward pass is a `rewind` op, which runs the loop again
  and visits the steps in reverse, by checkpointing.

`rewind` has two programs. `forward` is the loop's body. `backward` takes a *state*, which holds the
cotangents so far, and the inputs of one step, and returns the next state. The op's inputs are the
first state and then the loop's inputs. A second derivative needs the VJP of `rewind` itself.

A *mask* marks the entries of a cotangent that a selection such as `where` kept. The other entries
stay 0, even against an infinite derivative. A *flag* is a mask with no axes. A cotangent's *form*
says whether it is absent, plain, or has a flag or a full mask. A loop needs fixed specs, so
`conform` gives each cotangent one form for all steps.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, final

from unified_api.core import Attrs, Program, Tensor, Tensors, flatten, leaves
from unified_api.errors import GradientError
from unified_api.gradients.analysis.liveness import WITH_MASK
from unified_api.gradients.analysis.traits import TRAITS
from unified_api.gradients.cotangents import (
    Cotangent,
    Cotangents,
    Masked,
    accumulate,
    flag_of,
    unmasked,
)
from unified_api.gradients.engine.dependence import dependent_inputs
from unified_api.gradients.engine.linearity import is_affine, looks_affine
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.forms import Form, common_form, conform, forms_of, stackable
from unified_api.gradients.table import WITH_RESIDUALS, define_joint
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


@final
class _BackwardStep:
    """The VJP of a loop's body, as one step of the backward loop.

    The state of that loop is a flat list of tensors. It unflattens to the cotangents of the
    carries, and the running sums of the cotangents of the fixed operands.

    Args:
        body: The loop's body.
        wanted: For each of the loop's inputs, whether it needs a cotangent. `WITH_MASK` means that
            the cotangent must also keep its mask.
        carry_gs: The cotangents of the final carries.
        row_gs: The cotangents of one step's stacked rows. Only their specs are used.
        fixed_start: The position of the first fixed operand among the body's inputs.

    Attributes:
        initial_state: The state from which the backward loop starts.
        state_structure: Unflattens a state into the carries' cotangents and the sums.
        input_forms: The form in which one step gives the cotangent of each of the body's inputs.
    """

    def __init__(
        self,
        body: Program,
        wanted: Sequence[int],
        carry_gs: Cotangents,
        row_gs: Cotangents,
        fixed_start: int,
    ) -> None:
        carries = len(carry_gs)
        self._wanted = _wanted_in_body(body, carries, wanted)
        self._linearization = linearize(body, self._wanted)
        self._specs = body.input_specs
        self._fixed_start = fixed_start
        carry_gs = [g if is_wanted else None for g, is_wanted in zip(carry_gs, self._wanted)]
        # Generalize the forms of the carries' cotangents until a step leaves them as they are.
        self._carry_forms = forms_of(carry_gs)
        previous_forms = None
        while self._carry_forms != previous_forms:
            previous_forms = self._carry_forms
            seeds = [*conform(carry_gs, previous_forms, self._specs), *row_gs]
            self.input_forms = forms_of(self._linearization.cotangent_specs(seeds, self._wanted))
            self._carry_forms = list(map(common_form, previous_forms, self.input_forms))
        empty_sums = [None] * len(self._specs[fixed_start:])
        self.initial_state, self.state_structure = flatten(self._conformed(carry_gs, empty_sums))

    def __call__(
        self,
        state: Sequence[Tensor],
        inputs: Sequence[Tensor],
        row_gs: Cotangents = (),
        rows: Tensors = (),
    ) -> tuple[list[Tensor], Cotangents]:
        """Return the next state, and the cotangents of the step's scanned inputs.

        `inputs` are the body's inputs at this step. `rows` are the outputs that the step stacked,
        which include the stored residuals, and `row_gs` are their cotangents.
        """
        carry_gs, sums = self.state_structure.unflatten(state)
        carries = len(carry_gs)
        outputs = [*[None] * carries, *rows]
        gs = self._linearization.pull_back([*carry_gs, *row_gs], self._wanted, inputs, outputs)
        sums = [
            total if total is None or g is None else accumulate(total, g)
            for total, g in zip(sums, gs[self._fixed_start :])
        ]
        return leaves(self._conformed(gs[:carries], sums)), gs[carries : self._fixed_start]

    def _conformed(self, carry_gs: Cotangents, sums: Cotangents) -> tuple[Cotangents, Cotangents]:
        """Return the two parts of a state, in the forms that they have at every step."""
        fixed = slice(self._fixed_start, None)
        return (
            conform(carry_gs, self._carry_forms, self._specs),
            conform(sums, self.input_forms[fixed], self._specs[fixed]),
        )


def _wanted_in_body(body: Program, carries: int, wanted: Sequence[int]) -> list[int]:
    """Return which inputs of a loop's body need a cotangent, given which of the loop's inputs do.

    A carry needs a cotangent if it depends on a wanted input at any step. That cotangent always
    keeps its mask, since an earlier step may have an infinite derivative.
    """
    active = dependent_inputs(body, carries, list(map(bool, wanted)))
    for_carries = [WITH_MASK if is_active else False for is_active in active[:carries]]
    return [*for_carries, *wanted[carries:]]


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
    backward = _BackwardStep(body, wanted, gs[:carries], with_flags(row_stand_ins), fixed_start)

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


@define_joint("while_loop", masks=True)
def _while_loop(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], body: Program, **attrs: Any
) -> Cotangents:
    """Apply the body's VJP to the steps from last to first, in a `rewind` op."""
    carries, max_steps = attrs["carries"], attrs["max_steps"]
    if max_steps == 0:
        return gs
    in_body = _wanted_in_body(body, carries, wanted)
    if not any(g is not None and is_wanted for g, is_wanted in zip(gs, in_body)):
        return ()
    fixed = xs[carries:]
    backward = _BackwardStep(body, wanted, carry_gs=gs, row_gs=[], fixed_start=carries)

    def step(carry: Sequence[Tensor]) -> Tensors:
        return body.without_effects.replay([*carry, *fixed])

    def step_back(state: Sequence[Tensor], carry: Sequence[Tensor]) -> list[Tensor]:
        state, _ = backward(state, [*carry, *fixed])
        return state

    state = traced_rewind(step, step_back, xs[:carries], backward.initial_state, max_steps)
    carry_gs, sums = backward.state_structure.unflatten(state)
    return [*carry_gs, *_masked_if_no_step(sums, first_condition=xs[0])]


def _masked_if_no_step(sums: Cotangents, first_condition: Tensor) -> Cotangents:
    """Return the cotangents of a loop's fixed operands, masked out if the loop takes no step."""
    return [Masked(g, first_condition) if type(g) is Tensor else g for g in sums]


@define_joint("rewind", masks=True)
def _rewind(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[int], **attrs: Any
) -> Cotangents:
    """Differentiate a `while_loop`'s backward pass, by another `rewind` or by its definition."""
    forward, backward, max_steps = attrs["forward"], attrs["backward"], attrs["max_steps"]
    state_count = len(backward.outputs)
    is_cotangent = [spec.inexact for spec in backward.output_specs]  # the others are masks
    if is_affine(backward.without_effects, is_cotangent):
        return _rewind_again(gs, xs, wanted, attrs, needs_state=False)

    def by_definition(step_limit: int | None) -> Cotangents:
        program = rewinding_program(forward, backward, step_limit)
        return linearize(program, wanted).pull_back(gs, wanted, xs)

    # The definition checkpoints blocks of steps. It runs a step once for each block that depends on
    # it, and each run gets a share of the step's cotangent. That is wrong for a user's backward
    # that is not linear, such as one that clips. So such a loop uses the definition only if it fits
    # in one block.
    block_steps = steps_per_block(forward, max_steps)
    shares_add_up = not _has_custom_backward(forward) or looks_affine(backward, is_cotangent)
    if shares_add_up or block_steps == max_steps:
        return by_definition(max_steps)
    specs = [x.spec for x in xs]
    forms: list[Form] = ["masked" if is_wanted else "absent" for is_wanted in wanted]

    def conformed(cotangents: Cotangents) -> Cotangents:
        padding = [None] * (len(xs) - len(cotangents))
        return conform([*cotangents, *padding], forms, specs)

    return traced_cond(  # type: ignore[no-any-return]
        _count_steps(forward, xs[state_count:], max_steps) <= block_steps,
        lambda: conformed(by_definition(block_steps)),
        lambda: conformed(_rewind_again(gs, xs, wanted, attrs, needs_state=True)),
    )


def _has_custom_backward(program: Program) -> bool:
    """Return whether a program has, at any depth, an op whose derivative a user supplies."""
    return any(
        node.op.name in ("custom_gradient", "custom_op")
        or any(map(_has_custom_backward, node.programs))
        for node in program.nodes
    )


def _count_steps(body: Program, inputs: Tensors, max_steps: int | None) -> Tensor:
    """Return the number of steps of a `while_loop`, and check that its condition ended it."""
    carries = len(body.outputs)
    fixed = inputs[carries:]

    def step(values: Sequence[Tensor]) -> list[Tensor]:
        count, *carry = values
        condition, *carry = body.without_effects.replay([full((), True), *carry, *fixed])
        return [condition, count + 1, *carry]

    first = [full((), 0), *map(stop_gradient_op, inputs[1:carries])]
    condition, count, *_ = traced_while_with_flag(step, inputs[0], first, max_steps)
    require(
        ~condition,
        GradientError,
        "while_loop: a loop that max_steps cuts short has no second derivative through a custom "
        "backward that is not linear. Count the steps in the state, and put the cap in the "
        "condition.",
    )
    return count


def _rewind_again(
    gs: Cotangents, xs: Tensors, wanted: Sequence[int], attrs: Attrs, needs_state: bool
) -> Cotangents:
    """Differentiate a `rewind` with another `rewind`, so that checkpoints do not nest.

    The state passes from the last step to the first, so its cotangent passes from the first step to
    the last. That cotangent is therefore added to the loop's carries, to make an *extended* loop.
    Running the extended loop gives the cotangent of the first state. Rewinding it gives the
    cotangents of the carries and the fixed operands.

    If a backward step is affine in the state, the state's cotangent does not depend on the state.
    Otherwise `needs_state` must be set. Each step then finds the state by rewinding all the later
    steps, so the time is quadratic in the number of steps.
    """
    forward = attrs["forward"].without_effects
    backward = attrs["backward"].without_effects
    max_steps = attrs["max_steps"]
    states, carries = len(backward.outputs), len(forward.outputs)
    fixed_start = states + carries
    first_state, first_carry, fixed = xs[:states], xs[states:fixed_start], xs[fixed_start:]

    # The VJP of one backward step, with respect to its state alone.
    active = [*wanted[:states], *_wanted_in_body(forward, carries, wanted[states:])]
    active_state = _wanted_in_body(backward, states, active)[:states]
    only_state = [*active_state, *[False] * len(forward.inputs)]
    state_vjp = _BackwardStep(backward, only_state, carry_gs=gs, row_gs=[], fixed_start=len(xs))
    first_extended = [*first_carry, *state_vjp.initial_state]
    first_condition = first_carry[0]

    def state_gs_in(extended: Sequence[Tensor]) -> Cotangents:
        state_gs: Cotangents
        state_gs, _ = state_vjp.state_structure.unflatten(extended[carries:])
        return state_gs

    def extended_step(extended: Sequence[Tensor]) -> list[Tensor]:
        inputs = [*extended[:carries], *fixed]
        next_carry = forward.replay(inputs)
        if needs_state:
            programs = {"forward": forward, "backward": backward, "max_steps": None}
            state = rewind_op.apply(*first_state, *next_carry, *fixed, **programs)
        else:  # any values will do, so take zeros, with masks that leave nothing out
            state = tuple([full(x.shape, not x.spec.inexact, x.dtype) for x in first_state])
        next_gs, _ = state_vjp(extended[carries:], [*state, *inputs])
        return [*next_carry, *next_gs]

    first_state_gs: Cotangents = [None] * states
    if any(wanted[:states]):
        # `traced_while` keeps the condition apart from the other carries.
        step = lambda others: extended_step([full((), True), *others])
        last = traced_while(step, first_condition, first_extended[1:], max_steps)
        first_state_gs = state_gs_in([first_condition, *last])
    if not any(wanted[states:]):
        return first_state_gs

    # The VJP of a forward and a backward step together, with respect to the loop's own inputs.
    both_steps = _as_scan_body(forward, backward)
    without_state = [*wanted[states:fixed_start], *[False] * states, *wanted[fixed_start:]]
    loop_vjp = _BackwardStep(
        both_steps,
        without_state,
        carry_gs=[None] * carries,
        row_gs=state_gs_in(first_extended),
        fixed_start=fixed_start,
    )

    def step_back(both_states: Sequence[Tensor], extended: Sequence[Tensor]) -> list[Tensor]:
        """Advance the original state, and beside it the state of `loop_vjp`."""
        state, vjp_state = both_states[:states], both_states[states:]
        carry = extended[:carries]
        vjp_state, _ = loop_vjp(vjp_state, [*carry, *state, *fixed], state_gs_in(extended))
        return [*backward.replay([*state, *carry, *fixed]), *vjp_state]

    start = [*first_state, *loop_vjp.initial_state]
    final_states = traced_rewind(extended_step, step_back, first_extended, start, max_steps)
    carry_gs, sums = loop_vjp.state_structure.unflatten(final_states[states:])
    return [*first_state_gs, *carry_gs, *_masked_if_no_step(sums, first_condition)]


def _as_scan_body(forward: Program, backward: Program) -> Program:
    """Return both programs of a `rewind` as the body of one scan, whose scanned rows are the state.

    It takes the carries, the state and the fixed operands. It returns the next carries and state.
    """
    states, carries = len(backward.outputs), len(forward.outputs)
    fixed_start = states + carries

    def run(*inputs: Tensor) -> Tensors:
        state = inputs[carries:fixed_start]
        loop_inputs = (*inputs[:carries], *inputs[fixed_start:])
        return (*forward.replay(loop_inputs), *backward.replay([*state, *loop_inputs]))

    specs = backward.input_specs
    reordered = (*specs[states:fixed_start], *specs[:states], *specs[fixed_start:])
    return backward.derive((_as_scan_body, forward), lambda: subprogram(run, reordered))
