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

from unified_api.core import Program, Tensor, Tensors, flatten, leaves
from unified_api.gradients.analysis.liveness import WITH_MASK
from unified_api.gradients.cotangents import Cotangents, accumulate
from unified_api.gradients.engine.dependence import dependent_inputs
from unified_api.gradients.engine.linearize import linearize
from unified_api.gradients.forms import common_form, conform, forms_of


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
        self._wanted = wanted_in_body(body, carries, wanted)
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


def wanted_in_body(body: Program, carries: int, wanted: Sequence[int]) -> list[int]:
    """Return which inputs of a loop's body need a cotangent, given which of the loop's inputs do.

    A carry needs a cotangent if it depends on a wanted input at any step. That cotangent always
    keeps its mask, since an earlier step may have an infinite derivative.
    """
    active = dependent_inputs(body, carries, list(map(bool, wanted)))
    for_carries = [WITH_MASK if is_active else False for is_active in active[:carries]]
    return [*for_carries, *wanted[carries:]]
