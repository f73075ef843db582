"""`fixed_point`: a search that no gradient sees, and then one node that stands for its equation."""

from collections.abc import Callable, Sequence
from typing import Any, final

from unified_api.core import Attrs, Cell, Op, Program, Tensor, Tensors, TensorSpec
from unified_api.core.context import run_under
from unified_api.core.lowering import prune
from unified_api.core.program import check_inputs
from unified_api.core.types import R, Tree
from unified_api.errors import ArgumentError, DTypeError, NumericsError, TraceError
from unified_api.ops.inference import demand
from unified_api.ops.markers import identity, require, stop_gradient_op
from unified_api.ops.shapes import as_int
from unified_api.tracing.builder import Flat, specialize
from unified_api.tracing.guards.purity import purity_checked
from unified_api.tracing.nested.control import Carry
from unified_api.tracing.nested.convergence import default_tolerance, iterate, precision
from unified_api.tracing.nested.local_variables import LocalVariablesLayer
from unified_api.tracing.nested.transcript import Transcript

MAX_STEPS = 1000


def fixed_point(
    f: Callable[[Any], R], x0: Tree, tol: float | None = None, max_steps: int = MAX_STEPS
) -> R:
    """Repeat `x = f(x)` from `x0` until every entry has converged.

    Derivatives, of any order, are those of the equation `x == f(x)`: they reach what `f` captures,
    and keep none of the steps.

    Args:
        f: A pure function that contracts near the solution.
        x0: The start, a tree of floats or complex numbers.
        tol: The error that each entry may have, relative to its own size, as estimated from the
            rate of convergence. By default it is `eps ** 0.75` of the dtype. An entry that stalls
            at rounding noise has converged too.
        max_steps: The most steps to take. After them, an entry that is shrinking to 0 has converged
            if it is below `tol` times its own largest size.

    Raises:
        NumericsError: If `x`, or a derivative of it, does not converge.

    >>> root = lambda a: ua.fixed_point(lambda x: (x + a / x) / 2, 1.0)
    >>> ua.value_and_grad(root)(4.0)
    (Tensor(2., dtype=float64), Tensor(0.25, dtype=float64))
    """
    carry: Carry[R] = Carry("fixed_point", "x", x0)
    if not carry.first or not all(x.spec.inexact for x in carry.first):
        raise DTypeError("fixed_point: x0 must hold floats or complex numbers; write 1.0 for 1")
    if tol is None:
        tol = default_tolerance(precision(carry.first))
    if (max_steps := as_int("fixed_point", "max_steps", max_steps)) < 1 or not tol >= 0:
        raise ArgumentError(
            f"fixed_point: tol cannot be negative, nor max_steps under 1; got {tol} and {max_steps}"
        )
    f = purity_checked(f)
    step = lambda *leaves: carry.leaves(f(carry.tree(leaves)))
    return carry.tree(solve(step, carry.first, "f", float(tol), max_steps, 0))


def solve(
    step: Flat, first: Sequence[Tensor], what: str, tol: float, max_steps: int, batch_axes: int
) -> Tensors:
    """`fixed_point` for flat tensors, whose first axes may count separate problems."""
    with _Search():
        found, converged = iterate(step, first, tol, max_steps, batch_axes)
        require(
            converged,
            NumericsError,
            f"fixed_point: {what} did not converge in {max_steps} steps, to within {tol:.2g} of "
            "each entry's own size. f must contract near the solution, and stay finite: damp it, "
            "start nearer, or raise max_steps or tol",
        )
        found = list(map(identity, found))
    with Transcript(found) as last, _Pure():
        results = step(*found)
    program = prune(last.program(results))
    captures = list(last.outside.values())[len(found) :]
    attrs = {"step": program, "tol": tol, "max_steps": max_steps, "batch_axes": batch_axes}
    return fixed_point_op.apply(*results, *captures, **attrs)


class _Pure(LocalVariablesLayer):
    """Refuses an assignment to any variable that was not made under it."""

    def write(self, variable: Cell, value: Tensor) -> None:
        if variable not in self.local_variables:
            raise TraceError(
                "fixed_point: f must be one function at every step, so it cannot assign a variable "
                "or draw random numbers; do that outside, and let f capture the result"
            )
        self.parent.write(variable, value)


@final
class _Search(_Pure):
    """Cuts every gradient at once, so that no tape grows with the steps."""

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        return self.parent.execute(op, self._cut(inputs), attrs)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        return run_under(self.parent, self.parent.call, program, self._cut(inputs))

    def _cut(self, inputs: Tensors) -> Tensors:
        def cut(x: Tensor) -> Tensor:
            followed = x.spec.inexact and (self.tracing or self.parent.is_recording(x))
            return self.parent.execute(stop_gradient_op, (x,), {})[0] if followed else x

        return tuple(map(cut, inputs))


def _infer(*specs: TensorSpec, step: Program, batch_axes: int, **_: object) -> Sequence[TensorSpec]:
    check_inputs(step, specs)
    found = specs[: len(step.outputs)]
    fits = all(map(TensorSpec.is_compatible, found, step.output_specs))
    demand(fits and len(found) == len(step.outputs) and batch_axes >= 0, "its step does not fit")
    return found


def _rebuild(*inputs: Tensor, step: Program, **attrs: Any) -> Tensors:
    return fixed_point_op.apply(*inputs, step=specialize(step, (), inputs), **attrs)


# Inputs: the solution, then what the step captures. The step takes both.
_ATTRS = {"step": Program, "tol": float, "max_steps": int, "batch_axes": int}
fixed_point_op = Op(
    "fixed_point", _infer, attrs=_ATTRS, multiple=True, transparent=True, rebuild=_rebuild
)
