"""`fixed_point`, which solves `x == f(x)` by iteration and differentiates it implicitly.

The search, in `convergence.py`, runs with every gradient cut. Then `f` runs once more, and its ops
are recorded as a program. The solution passes through one `fixed_point` node, which holds that
program. The op is transparent: it returns its first inputs unchanged, and matters only to
derivatives. Its rules, in `gradients/rules/implicit.py`, differentiate the equation.
"""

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
from unified_api.tracing.nested.convergence import coarsest_eps, default_tolerance, iterate
from unified_api.tracing.nested.local_variables import LocalVariablesLayer
from unified_api.tracing.nested.transcript import Transcript

MAX_STEPS = 1000


def fixed_point(
    f: Callable[[Any], R], x0: Tree, tol: float | None = None, max_steps: int = MAX_STEPS
) -> R:
    """Repeat `x = f(x)` from `x0` until every entry has converged, and return that solution.

    Derivatives, in both directions and to any order, are those of the equation `x == f(x)`. They
    reach whatever `f` captures, do not depend on `x0`, and need no memory for the steps. Each is
    found by a similar iteration, with the same `tol` and a limit of at least 1,000 steps.

    Args:
        f: A pure function that is a contraction near the solution. It must keep the structure,
            shapes and dtypes of `x`.
        x0: The start, a tree of floating-point or complex tensors and numbers.
        tol: The error that each entry may have, relative to its own size, as estimated from the
            rate of convergence. By default it is `eps ** 0.75`, for the least precise dtype in
            `x0`. An entry that stalls at rounding noise has converged too.
        max_steps: The most steps to take. After them, an entry that is shrinking to 0 has converged
            if it is below `tol` times its own largest size.

    Returns:
        The solution, a tree of tensors like `x0`.

    Raises:
        NumericsError: If `x`, or a derivative of it, does not converge or does not stay finite.
        DTypeError: If `x0` is empty or has an integer or boolean leaf, or `f` changes a dtype.
        ShapeError: If `f` changes a shape.
        ArgumentTypeError: If a leaf is not a tensor or a number, or `f` changes the structure.
        ArgumentError: If `tol` is negative, or `max_steps` is less than 1.
        TraceError: If `f` assigns an outer variable or draws from an outer generator, or is traced
            and has a Python side effect.

    Example:
        >>> root = lambda a: ua.fixed_point(lambda x: (x + a / x) / 2, 1.0)
        >>> ua.value_and_grad(root)(4.0)
        (Tensor(2., dtype=float64), Tensor(0.25, dtype=float64))
    """
    carry: Carry[R] = Carry("fixed_point", "x", x0)
    if not carry.first or not all(x.spec.inexact for x in carry.first):
        raise DTypeError("fixed_point: x0 must hold floats or complex numbers; write 1.0 for 1")
    if tol is None:
        tol = default_tolerance(coarsest_eps(carry.first))
    max_steps = as_int("fixed_point", "max_steps", max_steps)
    if max_steps < 1:
        raise ArgumentError(f"fixed_point: max_steps must be at least 1, got {max_steps}")
    if not tol >= 0:  # NaN fails this too.
        raise ArgumentError(f"fixed_point: tol cannot be negative or NaN, got {tol}")
    f = purity_checked(f)

    def step(*leaves: Tensor) -> list[Tensor]:
        return carry.leaves(f(carry.tree(leaves)))

    solution = solve(step, carry.first, "f", tol=float(tol), max_steps=max_steps, batch_axes=0)
    return carry.tree(solution)


def solve(
    step: Flat, first: Sequence[Tensor], what: str, tol: float, max_steps: int, batch_axes: int
) -> Tensors:
    """Return the differentiable solution of `x == step(*x)`, for a flat list of tensors.

    Args:
        step: The function to iterate.
        first: The start.
        what: The name of the iteration, for the error if it does not converge.
        tol: The relative error that each entry may have.
        max_steps: The most steps to take.
        batch_axes: How many leading axes of each tensor index separate problems, as under `vmap`.
    """
    with _NoGradients():
        solution, converged = iterate(step, first, tol, max_steps, batch_axes)
        require(
            converged,
            NumericsError,
            f"fixed_point: {what} did not converge in {max_steps} steps, to within {tol:.2g} of "
            "each entry's own size. f must contract near the solution, and stay finite: damp it, "
            "start nearer, or raise max_steps or tol",
        )
        # Each leaf must be a tensor of its own, even if `step` returned a capture or a repeat.
        solution = list(map(identity, solution))
    with Transcript(solution) as last_step, _NoAssignments():
        results = step(*solution)
    program = prune(last_step.program(results))
    captures = list(last_step.outside.values())[len(solution) :]
    return fixed_point_op.apply(
        *results, *captures, step=program, tol=tol, max_steps=max_steps, batch_axes=batch_axes
    )


class _NoAssignments(LocalVariablesLayer):
    """Refuses an assignment to any variable that was not created under this context layer."""

    def write(self, variable: Cell, value: Tensor) -> None:
        if variable not in self.local_variables:
            raise TraceError(
                "fixed_point: f must be the same function at every step, so it cannot assign a "
                "variable or draw random numbers; do that outside, and let f capture the result"
            )
        self.parent.write(variable, value)


@final
class _NoGradients(_NoAssignments):
    """Also stops the gradient of every op's inputs, so that no tape grows with the steps."""

    def execute(self, op: Op, inputs: Tensors, attrs: Attrs) -> Tensors:
        return self.parent.execute(op, self._stopped(inputs), attrs)

    def call(self, program: Program, inputs: Tensors) -> Tensors:
        return run_under(self.parent, self.parent.call, program, self._stopped(inputs))

    def _stopped(self, inputs: Tensors) -> Tensors:
        """Return the inputs, with `stop_gradient` applied to each that could get a gradient."""

        def stopped(x: Tensor) -> Tensor:
            # A graph may be differentiated later, so in a trace every inexact tensor is stopped.
            if x.spec.inexact and (self.tracing or self.parent.is_recording(x)):
                (x,) = self.parent.execute(stop_gradient_op, (x,), {})
            return x

        return tuple(map(stopped, inputs))


def _infer(*specs: TensorSpec, step: Program, batch_axes: int, **_: object) -> Sequence[TensorSpec]:
    check_inputs(step, specs)
    demand(batch_axes >= 0, f"batch_axes cannot be negative, got {batch_axes}")
    solution = specs[: len(step.outputs)]
    misfit = "the outputs of its step do not fit its solution"
    demand(len(solution) == len(step.outputs), misfit)
    demand(all(map(TensorSpec.is_compatible, solution, step.output_specs)), misfit)
    return solution


def _rebuild(*inputs: Tensor, step: Program, **attrs: Any) -> Tensors:
    """Apply the op again, with its step specialized to the shapes of these inputs."""
    return fixed_point_op.apply(*inputs, step=specialize(step, (), inputs), **attrs)


# Inputs: the solution, then the tensors that the step captures. The step takes both groups. The
# other attributes are those of `solve`, with which the derivatives are found.
fixed_point_op = Op(
    "fixed_point",
    _infer,
    attrs={"step": Program, "tol": float, "max_steps": int, "batch_axes": int},
    multiple=True,
    transparent=True,
    rebuild=_rebuild,
)
