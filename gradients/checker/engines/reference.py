"""The `reference` option: a trusted implementation, run in float64 at the same inputs as f.

The two calls have the same arguments, but each may capture parameters of its own, as two copies of
a model do. So each input of the reference is paired with the input of f that it stands for. A
*place* is an index among all the leaves of a call, and a *position* is an index among its inputs.
"""

import dataclasses
from collections.abc import Sequence

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.checked_call import CheckedCall
from unified_api.gradients.checker.engines.own_ops.engine import OwnOpsEngine
from unified_api.gradients.checker.engines.precision import Array, widen
from unified_api.gradients.checker.engines.subject_under_test import Input, Subject


def with_reference(subject: Subject, call: CheckedCall, trusted: CheckedCall) -> Subject:
    """Return the subject of `call`, with `trusted` as its reference.

    Only the inputs that the reference has too remain checked. A note names each of the others.
    """
    if isinstance(trusted.engine, OwnOpsEngine):
        # The reference may be plain NumPy, which cannot be traced.
        trusted.engine.mode = trusted.engine.eager_mode
    # An argument that reaches f as a constant must reach the reference as a constant too.
    trusted.input_values = {
        place: value
        for place, value in trusted.input_values.items()
        if place in call.input_values or place >= call.num_argument_leaves
    }
    trusted_inputs = [
        Input(trusted.names[place], widen(value)) for place, value in trusted.input_values.items()
    ]
    reference = dataclasses.replace(trusted.subject(trusted_inputs, subject.budget), wide=True)
    counterparts = [_counterpart(call, trusted, place) for place in trusted.input_values]

    paired = []
    for position in subject.checked:
        if position in counterparts:
            paired.append(position)
        else:
            call.notes.append(
                f"the reference has no {subject.inputs[position].name}, so its gradient was "
                "checked against f's own derivatives"
            )

    def evaluate_reference(arrays: Sequence[Array]) -> list[Array]:
        trusted_arrays = [
            own.value if position is None else arrays[position]
            for own, position in zip(trusted_inputs, counterparts)
        ]
        outputs = reference.evaluate(trusted_arrays)
        expected = len(subject.output_names)
        if len(outputs) != expected:
            raise ArgumentError(
                f"the reference has {len(outputs)} results to check, but f has {expected}"
            )
        return outputs

    return dataclasses.replace(subject.checking_only(paired), reference=evaluate_reference)


def _counterpart(call: CheckedCall, trusted: CheckedCall, trusted_place: int) -> int | None:
    """Return the position of the input of `call` that matches an input of `trusted`, if any.

    Captured inputs match if they are the same object, or else if their names and shapes agree.
    """
    if trusted_place < call.num_argument_leaves:
        return list(call.input_values).index(trusted_place)
    captured = [
        (position, place)
        for position, place in enumerate(call.input_values)
        if place >= call.num_argument_leaves
    ]
    for position, place in captured:
        if call.leaves[place] is trusted.leaves[trusted_place]:
            return position
    name = trusted.names[trusted_place]
    shape = trusted.input_values[trusted_place].shape
    for position, place in captured:
        if call.names[place] == name and call.input_values[place].shape == shape:
            return position
    return None
