"""The derivatives of `fixed_point`, by the implicit function theorem.

Suppose that `y = step(y, p)`, and that `A` and `B` are the Jacobians of `step` in `y` and `p`. Then
the tangent of `y` solves `u = B @ t + A @ u`. The cotangent of `p` is `B.T @ u`, where `u` solves
`u = g + A.T @ u`. Each of these is the fixed point of a linear map, so it is found by the same
iteration as `y` was, and no derivative passes through the steps of that search.

The op's inputs are the solution `y` and then the tensors `p` that the step captures.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from unified_api.core import Program, Tensor, Tensors
from unified_api.gradients.cotangents import Cotangents, filled
from unified_api.gradients.engine.forward import JVP_RULES, Tangent, program_jvp
from unified_api.gradients.engine.reverse import (
    Recorder,
    backpropagate,
    descendants,
    initial_cotangents,
)
from unified_api.gradients.table import define_joint
from unified_api.ops.markers import identity
from unified_api.tracing.builder import Flat
from unified_api.tracing.nested.fixed_point import MAX_STEPS, fixed_point_op, solve


def _all_filled(cotangents: Cotangents, ys: Tensors) -> list[Tensor]:
    """Return the values of the cotangents or tangents of `ys`, with zeros where absent."""
    return list(map(filled, cotangents, ys))


def _solve_linear(offset: Sequence[Tensor], linear: Flat, max_steps: int, **attrs: Any) -> Tensors:
    """Return the solution of `u == offset + linear(u)`."""
    step = lambda *us: [a + b for a, b in zip(offset, linear(*us))]
    # The user's `max_steps` may count on a good first guess, which this iteration does not have.
    return solve(step, offset, "the derivative", max_steps=max(max_steps, MAX_STEPS), **attrs)


@define_joint("fixed_point")
def _fixed_point_vjp(
    gs: Cotangents, ys: Tensors, xs: Tensors, wanted: Sequence[bool], step: Program, **attrs: Any
) -> Cotangents:
    count = len(ys)
    if not any(wanted[count:]):
        return ()
    # One step is recorded at the solution, and every iteration backpropagates through that tape.
    with Recorder() as tape:
        solution = list(map(identity, ys))
        captures = list(map(identity, xs[count:]))
        for x in [*solution, *itertools.compress(captures, wanted[count:])]:
            tape._track(x)
        outputs = step.replay([*solution, *captures])

    def step_vjp(us: Sequence[Tensor], sources: Sequence[Tensor]) -> Cotangents:
        keys = {x._key for x in sources} & tape._tracked
        live = descendants(tape._entries, keys)
        cotangents = initial_cotangents(outputs, us, live)
        backpropagate(list(tape._entries), cotangents, live, keys)
        return [cotangents.get(x._key) if x._key in keys else None for x in sources]

    def through_solution(*us: Tensor) -> list[Tensor]:
        return _all_filled(step_vjp(us, solution), ys)

    adjoint = _solve_linear(_all_filled(gs, ys), through_solution, **attrs)
    return [*[None] * count, *step_vjp(adjoint, captures)]


def _fixed_point_jvp(
    ts: Cotangents, ys: Tensors, xs: Tensors, step: Program, **attrs: Any
) -> Cotangents:
    def step_jvp(leading_ts: Cotangents) -> list[Tensor]:
        _, tangents = program_jvp(step, [*ys, *xs[len(ys) :]], list(map(Tangent, leading_ts)))
        return _all_filled([t.value_or_raise() for t in tangents], ys)

    # `ts` has tangents only for the captured tensors, and `us` only for the solution.
    return _solve_linear(step_jvp(ts), lambda *us: step_jvp(us), **attrs)


JVP_RULES[fixed_point_op] = _fixed_point_jvp
