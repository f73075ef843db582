"""One step of a loop's backward pass, which the VJPs of `scan` and `while_loop` share.

A loop's body takes the *carries*, then for a `scan` one row of each scanned tensor, and then the
*fixed* operands. It returns the next carries, and then for a `scan` the rows to stack. The backward
pass of a loop is another loop, which applies the body's VJP to the steps from last to first.

A *mask* marks the entries of a cotangent that a selection such as `where` kept. The other entries
stay 0, even against an infinite derivative. A *flag* is a mask with no axes. A cotangent's *form*
says whether it is absent, plain, or has a flag or a full mask. A loop needs fixed specs, so
`conform` gives each cotangent one form for all steps.
"""

from collections.abc import Sequence
from typing import final

from unified_api.core import Attrs, Op, Program, Tensor, Tensors, flatten, leaves
from unified_api.gradients.analysis.liveness import WITH_MASK
from unified_api.gradients.cotangents import Cotangent, Cotangents, accumulate, unmasked
from unified_api.gradients.engine.dependence import dependent_inputs, partly_read_inputs
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.forms import Form, common_form, conform, form_of, forms_of
from unified_api.gradients.residuals.flattening import flattened


@final
class BackwardStep:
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
        totals: The cotangents that the fixed operands have already, which their sums continue. Only
            the operands in `continued_inputs` may have one.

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
        totals: Cotangents = (),
    ) -> None:
        carries = len(carry_gs)
        self._wanted = wanted_with_needed_masks(body, carries, wanted)
        self._linearization = linearize(body, self._wanted)
        self._specs = body.input_specs
        self._fixed_start = fixed_start
        carry_gs = list(map(_as_wanted, carry_gs, self._wanted))
        # Generalize the forms of the carries' cotangents until a step leaves them as they are.
        self._carry_forms = forms_of(carry_gs)
        previous_forms = None
        while self._carry_forms != previous_forms:
            previous_forms = self._carry_forms
            seeds = [*conform(carry_gs, previous_forms, self._specs), *row_gs]
            self.input_forms = forms_of(self._linearization.cotangent_specs(seeds, self._wanted))
            self._carry_forms = list(map(common_form, previous_forms, self.input_forms))
        self._seeds = seeds
        totals = totals or [None] * len(self._specs[fixed_start:])
        self._sum_forms = list(map(_form_of_sum, forms_of(totals), self.input_forms[fixed_start:]))
        self._continued = continued_inputs(body, fixed_start)
        self.initial_state, self.state_structure = flatten(self._conformed(carry_gs, totals))

    def inputs_read(self) -> list[bool]:
        """Return whether a step that is given all its `rows` reads each of the body's inputs."""
        carry_gs, sums = self.state_structure.unflatten(self.initial_state)
        totals = self._totals(sums)
        return self._linearization.inputs_read(self._seeds, self._wanted, totals, len(carry_gs))

    def __call__(
        self,
        state: Sequence[Tensor],
        inputs: Sequence[Tensor | None],
        row_gs: Cotangents = (),
        rows: Tensors = (),
        next_carries: Sequence[Tensor | None] = (),
    ) -> tuple[list[Tensor], Cotangents]:
        """Return the next state, and the cotangents of the step's scanned inputs.

        `inputs` are the body's inputs at this step. `rows` are the outputs that the step stacked,
        which include the stored residuals, and `row_gs` are their cotangents. `next_carries` has
        those of the step's resulting carries that are at hand, and so need not be recomputed.
        """
        carry_gs, sums = self.state_structure.unflatten(state)
        carries = len(carry_gs)
        outputs = [*(next_carries or [None] * carries), *rows]
        gs = self._linearization.pull_back(
            [*carry_gs, *row_gs], self._wanted, inputs, outputs, totals=self._totals(sums)
        )
        next_sums = []
        for position, total in enumerate(sums, self._fixed_start):
            g = gs[position]
            if total is None or g is None:
                next_sums.append(total)
            else:
                next_sums.append(g if position in self._continued else accumulate(total, g))
        return leaves(self._conformed(gs[:carries], next_sums)), gs[carries : self._fixed_start]

    def _totals(self, sums: Cotangents) -> Cotangents:
        """Return, for each of the body's inputs, the sum that the VJP adds to, or `None`."""
        every_input = [*[None] * self._fixed_start, *sums]
        return [g if i in self._continued else None for i, g in enumerate(every_input)]

    def _conformed(self, carry_gs: Cotangents, sums: Cotangents) -> tuple[Cotangents, Cotangents]:
        """Return the two parts of a state, in the forms that they have at every step."""
        fixed = slice(self._fixed_start, None)
        return (
            conform(carry_gs, self._carry_forms, self._specs),
            conform(sums, self._sum_forms, self._specs[fixed]),
        )


def flattened_vjp(
    op: Op, gs: Cotangents, xs: Tensors, wanted: Sequence[int], attrs: Attrs, totals: Cotangents
) -> Cotangents | None:
    """Return the cotangents of a nest of loops from its flat form, if that form is worthwhile."""
    used = [i for i, g in enumerate(gs) if g is not None]
    flat = flattened(op, xs, attrs, used)
    if flat is None:
        return None
    return linearize(flat, wanted).pull_back([gs[i] for i in used], wanted, xs, totals=totals)


def continued_inputs(body: Program, fixed_start: int) -> set[int]:
    """Return the positions of the fixed operands whose sums a step updates, entry by entry."""
    return {i for i in partly_read_inputs(body) if i >= fixed_start}


def _as_wanted(g: Cotangent | None, want: int) -> Cotangent | None:
    """Return a cotangent if it is wanted, and without its mask unless that is wanted or a flag."""
    if g is None or not want:
        return None
    return unmasked(g) if want != WITH_MASK and form_of(g) == "masked" else g


def _form_of_sum(a: Form, b: Form) -> Form:
    """Return the form of the sum of two cotangents with these forms."""
    if "absent" in (a, b):
        return b if a == "absent" else a
    return "plain" if "plain" in (a, b) else common_form(a, b)


def wanted_with_needed_masks(body: Program, carries: int, wanted: Sequence[int]) -> list[int]:
    """Return `wanted_in_body`, without the masks of the carries that nothing would read.

    A carry keeps its mask if the caller wants that, or if an earlier step could use it.
    """
    in_body = wanted_in_body(body, carries, wanted)
    linearization = linearize(body, in_body)
    masked = [want == WITH_MASK for want in wanted[:carries]]
    while True:
        for i in range(carries):
            if in_body[i]:
                in_body[i] = WITH_MASK if masked[i] else True
        needed = linearization.outputs_needing_masks(in_body)
        grown = [a or b for a, b in zip(masked, needed)]
        if grown == masked:
            return in_body
        masked = grown


def wanted_in_body(body: Program, carries: int, wanted: Sequence[int]) -> list[int]:
    """Return which inputs of a loop's body need a cotangent, given which of the loop's inputs do.

    A carry needs a cotangent if it depends on a wanted input at any step. That cotangent always
    keeps its mask, since an earlier step may have an infinite derivative.
    """
    active = dependent_inputs(body, carries, list(map(bool, wanted)))
    for_carries = [WITH_MASK if is_active else False for is_active in active[:carries]]
    return [*for_carries, *wanted[carries:]]
