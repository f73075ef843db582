"""Derivatives of a fixed point, each of which is the fixed point of a linear map."""

from collections.abc import Sequence
from typing import Any

from unified_api.core import Program, Tensor, Tensors
from unified_api.gradients.cotangents import Cotangents, filled
from unified_api.gradients.engine.forward import PUSHES, Tangent, program_jvp
from unified_api.gradients.engine.reverse import Recorder, backpropagate, descendants, seeded
from unified_api.gradients.table import define_joint
from unified_api.ops.markers import identity
from unified_api.tracing.builder import Flat
from unified_api.tracing.nested.fixed_point import MAX_STEPS, fixed_point_op, solve


def _filled(found: Cotangents, ys: Tensors) -> list[Tensor]:
    return list(map(filled, found, ys))


def _series(first: Sequence[Tensor], linear: Flat, max_steps: int, **attrs: Any) -> Tensors:
    """The solution of `u == first + linear(u)`. It has no warm start, so it may need more steps."""
    step = lambda *us: [a + b for a, b in zip(first, linear(*us))]
    return solve(step, first, "the derivative", max_steps=max(max_steps, MAX_STEPS), **attrs)


@define_joint("fixed_point")
def _pull_back(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], step: Program, **attrs: Any
) -> Cotangents:
    count = len(ys)
    if not any(wanted[count:]):
        return ()
    with Recorder() as tape:
        inputs = list(map(identity, [*ys, *xs[count:]]))
        for x in [*inputs[:count], *(x for x, on in zip(inputs[count:], wanted[count:]) if on)]:
            tape._follow(x)
        outputs = step.replay(inputs)

    def pull_back(us: Sequence[Tensor], sources: Sequence[Tensor]) -> Cotangents:
        keys = {x._key for x in sources} & tape._tracked
        live = descendants(tape._entries, keys)
        found = seeded(outputs, us, live)
        backpropagate(list(tape._entries), found, live, keys)
        return [found.get(x._key) if x._key in keys else None for x in sources]

    us = _series(_filled(gs, ys), lambda *us: _filled(pull_back(us, inputs[:count]), ys), **attrs)
    return [*[None] * count, *pull_back(us, inputs[count:])]


def _push(ts: Cotangents, ys: Tensors, xs: Tensors, step: Program, **attrs: Any) -> Cotangents:
    def push(given: Cotangents) -> list[Tensor]:
        tangents = program_jvp(step, [*ys, *xs[len(ys) :]], list(map(Tangent, given)))[1]
        return _filled([t.value_or_raise() for t in tangents], ys)

    return _series(push(ts), lambda *us: push(us), **attrs)


PUSHES[fixed_point_op] = _push
