"""A trusted function, run in double precision at the inputs of the one under test."""

import dataclasses
from collections.abc import Sequence

from unified_api.errors import ArgumentError
from unified_api.gradients.checker.engines.checked_call import Call
from unified_api.gradients.checker.engines.own_ops.call import NativeEngine
from unified_api.gradients.checker.engines.precision import Array, widen
from unified_api.gradients.checker.engines.subject_under_test import Input, Subject


def with_reference(subject: Subject, call: Call, trusted: Call) -> Subject:
    """What each captures is paired by identity, or else by name, as a twin model's weights are."""
    if isinstance(trusted.engine, NativeEngine):  # so that it may well be plain NumPy
        trusted.engine.mode = trusted.engine.eager_mode
    trusted.values = {
        n: x for n, x in trusted.values.items() if n in call.values or n >= call.given
    }
    own = [Input(trusted.names[place], widen(x)) for place, x in trusted.values.items()]
    wide = dataclasses.replace(trusted.subject(own, subject.budget), wide=True)
    pairs = [_counterpart(call, trusted, place) for place in trusted.values]
    alone = [n for n in subject.checked if n not in pairs]
    for name in (subject.inputs[n].name for n in alone):
        call.notes.append(f"the reference has no {name}, so that was checked against f's slopes")

    def evaluate(arrays: Sequence[Array]) -> list[Array]:
        outputs = wide.evaluate([x.value if n is None else arrays[n] for x, n in zip(own, pairs)])
        if len(outputs) != len(subject.output_names):
            due = len(subject.output_names)
            raise ArgumentError(f"the reference has {len(outputs)} results to check, and f {due}")
        return outputs

    paired = subject.only([n for n in subject.checked if n in pairs])
    return dataclasses.replace(paired, reference=evaluate)


def _counterpart(call: Call, trusted: Call, place: int) -> int | None:
    """The position in `call` of what is at a place in `trusted`."""
    if place < call.given:
        return list(call.values).index(place)
    captured = {at: n for n, at in enumerate(call.values) if at >= call.given}
    same = [n for at, n in captured.items() if call.leaves[at] is trusted.leaves[place]]
    shape, name = trusted.values[place].shape, trusted.names[place]
    named = [
        n for at, n in captured.items() if (call.names[at], call.values[at].shape) == (name, shape)
    ]
    return next(iter(same + named), None)
