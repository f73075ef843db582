"""`gradient_report` and `check_gradients`, the checker's entry points.

They validate the options, wrap f in a `CheckedCall` for the library that it is written in, run the
`Procedure` that judges its gradient, and gather what that found into a report.

An *engine* is the adapter through which the gradient checker runs and differentiates the user's
function f.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from unified_api.core import Tree
from unified_api.core import trees as structure
from unified_api.errors import ArgumentError, ArgumentTypeError, GradientCheckError
from unified_api.gradients.checker.engines.call_budget import Budget, OutOfCalls
from unified_api.gradients.checker.engines.checked_call import CheckedCall, function_name
from unified_api.gradients.checker.engines.numpy import NumPyEngine
from unified_api.gradients.checker.engines.own_ops.call import OwnOpsCall
from unified_api.gradients.checker.engines.own_ops.engine import OwnOpsEngine
from unified_api.gradients.checker.engines.reference import with_reference
from unified_api.gradients.checker.engines.scipy import MatrixEngine, returning_an_array
from unified_api.gradients.checker.engines.subject_under_test import Subject
from unified_api.gradients.checker.engines.unchecked_floats import (
    reasons_not_perturbable,
    unmoved_names,
)
from unified_api.gradients.checker.explain import blame, findings, matrices
from unified_api.gradients.checker.judge.outcome import Outcome
from unified_api.gradients.checker.judge.point import CheckOptions
from unified_api.gradients.checker.judge.procedure import Procedure, quietly
from unified_api.gradients.checker.report import Finding, GradientReport, Verdict
from unified_api.tracing.function.modes import Mode, current_mode

_Function: TypeAlias = Callable[..., Any]
_MakeCall: TypeAlias = Callable[..., CheckedCall]
"""Makes the `CheckedCall` for one library from `(f, args, kwargs, outputs)`."""


def gradient_report(
    f: Callable[..., Any],
    *args: Tree,
    kwargs: Mapping[str, Any] | None = None,
    vjp: Callable[..., Any] | None = None,
    engine: str | None = None,
    mode: str | None = None,
    argnums: int | Sequence[int] | None = None,
    outputs: int | str | Sequence[int | str] | None = None,
    order: int = 1,
    probe: bool = False,
    constraints: str | Sequence[str | None] | Mapping[Any, str] | None = None,
    upcast: bool = True,
    max_calls: int | None = None,
    seed: int = 0,
    jac: Callable[..., Any] | bool | None = None,
    hess: Callable[..., Any] | None = None,
    forward: bool = False,
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
) -> GradientReport:
    """Compare the gradient of `f` at `args` with finite differences, and return a report.

    There is no step size or tolerance to choose, since both come from measuring f. A wrong gradient
    does not raise: the report says so. `check_gradients` is the same check as an assertion.

    Give at most one of `vjp`, `jac`, `engine` and `mode`, which say where the gradient comes from.
    With none of them, f is a function in our ops.

    Args:
        f: The function or the model. Its arguments and results may be nested. The parameters of a
            model are checked too, whether the model is f, is an argument, or is used by f.
        *args: The arguments at which to check. Floating-point and complex arrays are
            differentiated, and everything else is passed through. They are never changed.
        kwargs: Keyword arguments for f, and for `vjp`, `jac` and `hess`. They are not
            differentiated.
        vjp: The backward of an f in plain NumPy. `vjp(g, *args)` takes the cotangent `g`, and
            returns a gradient or None for each argument.
        engine: "torch" or "jax", for an f that is written in that library.
        mode: One of `ua.modes()`, in which to run an f in our ops. The default is the current mode.
        argnums: The positions of the arguments to check. The default is all of them.
        outputs: The positions or keys of the results to check. The default is all of them.
        order: 1, or 2 to also check the gradient of the backward, with respect to the inputs and
            the cotangent.
        probe: Whether to also check at special inputs, such as zeros, ones, ties, and tiny and huge
            values, and with the inputs in other memory layouts.
        constraints: "symmetric" or "positive", for arguments that must stay so while they are
            moved. Give one name for all arguments, a name or None for each, or a dict from
            positions or paths to names.
        upcast: Whether to take finite differences in float64, if f accepts that. The backward is
            checked in its own dtype either way.
        max_calls: A limit on the calls of f. A check that it cuts short is "inconclusive", unless
            a fault was already found.
        seed: Seeds the random steps, directions and cotangents. One seed always gives one report.
        jac: The gradient or Jacobian of an f in plain NumPy with respect to its first argument, as
            SciPy takes it. `jac(x, *args)` returns an array, a sparse matrix or a `LinearOperator`.
            True means that f returns both its value and its gradient.
        hess: The Hessian of a scalar f, in the same forms as `jac`, which it needs.
        forward: Whether to also check forward mode, for an f in our ops, PyTorch or JAX.
        reference: A trusted version of f, which is run in float64. The values of f are compared
            with its values, and the gradient of f with its finite differences.
        tolerance: An error to accept, from 0 up to 1, relative to the size of an input's gradient.

    Returns:
        A `GradientReport`, whose verdict is "pass", "fail" or "inconclusive". It is true on a pass.

    Raises:
        ArgumentError: An option is invalid, options conflict, nothing is differentiable, or f is
            not finite at `args`.
        ArgumentTypeError: An argument has the wrong type, such as a `vjp` that is no function, or
            torch tensors without `engine="torch"`.
        BackendError: There is no mode with the name `mode`.

    Example:
        >>> x = np.array([0.5, 1.0, 2.0])
        >>> report = ua.gradient_report(np.sin, x, vjp=lambda g, x: (-g * np.cos(x),))
        >>> print(report.verdict, "-", report.findings[0].diagnosis)
        fail - the sign is flipped
    """
    if jac is False:  # SciPy's way to say that there is none
        jac = None
    _validate_functions(f, vjp=vjp, jac=jac, hess=hess, reference=reference)
    _validate_source(vjp=vjp, engine=engine, mode=mode, jac=jac, hess=hess, forward=forward)
    _validate_numbers(order, max_calls, tolerance)
    options = CheckOptions(
        seed=seed,
        order=order,
        probe=probe,
        upcast=upcast,
        tolerance=tolerance or 0.0,
        forward=forward,
    )
    request = _CheckRequest(
        name=function_name(f),
        args=args,
        kwargs=kwargs,
        outputs=outputs,
        argnums=argnums,
        constraints=constraints,
        options=options,
        budget=Budget(max_calls),
    )
    with quietly(request.budget):
        if jac:
            return _report_on_jac(request, f, jac, hess, reference)
        return _report(request, f, reference, _call_maker(f, args, vjp, engine, mode))


def check_gradients(f: Callable[..., Any], *args: Tree, **options: Any) -> GradientReport:
    """Assert that the gradient of `f` at `args` matches its finite differences.

    This is `gradient_report` as an assertion, for use in tests. That function describes each option
    in full.

    Args:
        f: The function or the model. Its arguments and results may be nested. The parameters of a
            model are checked too, whether the model is f, is an argument, or is used by f.
        *args: The arguments at which to check. Floating-point and complex arrays are
            differentiated, and everything else is passed through. They are never changed.
        **options: Any of the following, by keyword.
        kwargs: Keyword arguments for f, which are not differentiated.
        vjp: The backward of an f in plain NumPy, as `vjp(g, *args)`.
        engine: "torch" or "jax", for an f that is written in that library.
        mode: One of `ua.modes()`, in which to run an f in our ops.
        argnums: The positions of the arguments to check. The default is all of them.
        outputs: The positions or keys of the results to check. The default is all of them.
        order: 2 also checks the gradient of the backward. The default is 1.
        probe: True also checks at special inputs, such as zeros, ties and huge values.
        constraints: "symmetric" or "positive", for arguments that must stay so.
        upcast: False never calls f in float64 in place of a narrower dtype.
        max_calls: A limit on the calls of f.
        seed: Seeds the random steps, directions and cotangents. The default is 0.
        jac: The gradient or Jacobian of an f in plain NumPy, as SciPy takes it.
        hess: The Hessian that goes with `jac`.
        forward: True also checks forward mode.
        reference: A trusted version of f, with whose values and derivatives to compare.
        tolerance: An error to accept, relative to the size of an input's gradient.

    Returns:
        The `GradientReport`, whose verdict is "pass".

    Raises:
        GradientCheckError: The verdict is "fail" or "inconclusive". This is an `AssertionError`
            whose message is the report's text, and whose `report` attribute is the report.
        ArgumentError, ArgumentTypeError, BackendError: The check cannot be run, for the reasons
            that `gradient_report` lists.

    Example:
        >>> x = np.array([0.5, 1.0, 2.0])
        >>> ua.check_gradients(np.sin, x, vjp=lambda g, x: (g * np.cos(x),)).verdict == "pass"
        True
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    report = gradient_report(f, *args, **options)
    if report.verdict is not Verdict.PASS:
        error = GradientCheckError(str(report))
        vars(error)["report"] = report
        raise error
    return report


@dataclasses.dataclass(frozen=True)
class _CheckRequest:
    """What the user asked for, apart from the functions. `budget` counts the calls of f."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] | None
    outputs: Any
    argnums: Any
    constraints: Any
    options: CheckOptions
    budget: Budget


def _report(
    request: _CheckRequest, f: _Function, reference: _Function | None, make_call: _MakeCall
) -> GradientReport:
    """Run one whole check of `f`, and return its report."""
    budget = request.budget
    call = make_call(f, request.args, request.kwargs, request.outputs)
    reference_call = None
    if reference is not None:
        reference_call = make_call(reference, request.args, request.kwargs, request.outputs)
    procedure = Procedure(request.options)
    outcome = procedure.outcome
    not_moved: list[str] = []
    with contextlib.ExitStack() as sessions:  # leaving a session restores the model's state
        try:
            sessions.enter_context(call.session(budget))
            if reference_call:
                sessions.enter_context(reference_call.session(budget))
            whole = call.subject(call.inputs(request.argnums, request.constraints), budget)
            subject = with_reference(whole, call, reference_call) if reference_call else whole
            not_moved = unmoved_names(call, whole.inputs)
            outcome.undecided += reasons_not_perturbable(call, request.argnums)
            if not whole.checked and not outcome.undecided:
                raise call.nothing_to_check_error()
            # Parameters that the reference lacks are checked against f's own finite differences.
            unpaired = whole.checking_only([n for n in whole.checked if n not in subject.checked])
            for part in subject, unpaired:
                if part.checked:
                    procedure.run(part)
        except OutOfCalls:
            outcome.undecided.append(
                f"max_calls={budget.limit} ran out before the check was complete. Raise it, or "
                "check fewer arguments with `argnums`."
            )
        found = [findings.to_finding(fault) for fault in outcome.faults]
        with contextlib.suppress(OutOfCalls):  # the findings then go without their details
            if found and isinstance(call.engine, MatrixEngine):
                found = [matrices.with_row_and_column(x, subject, request.options) for x in found]
            elif found:
                found[0] = matrices.with_symmetry_hint(found[0], subject, request.options)
                found = blame.with_ops_at_fault(call, whole, found, request.options)
            elif outcome.comparisons and call.has_unchecked_ops(request.argnums):
                found = _check_ops_alone(call, whole, request.options, outcome)
    return GradientReport(
        name=request.name,
        verdict=_verdict(found, outcome),
        resolution=max(outcome.resolutions, default=math.inf),
        calls=budget.calls,
        findings=tuple(found),
        reasons=tuple(map(findings.to_reason, outcome.undecided)),
        notes=tuple(dict.fromkeys([*call.notes, *outcome.notes])),
        evidence=tuple(x for each in outcome.comparisons for x in findings.to_evidence(each)),
        unmoved=tuple(not_moved),
    )


def _check_ops_alone(
    call: CheckedCall, subject: Subject, options: CheckOptions, outcome: Outcome
) -> list[Finding]:
    """Check each custom op alone, since perturbing the model's inputs does not test them all."""
    op_options = dataclasses.replace(options, probe=False)
    search = blame.FaultyOpSearch(call, subject.arrays, subject.checked, op_options)
    outcome.undecided += search.failures
    return [fault.finding for fault in search.faults]


def _verdict(found: Sequence[Finding], outcome: Outcome) -> Verdict:
    if found:
        return Verdict.FAIL
    return Verdict.INCONCLUSIVE if outcome.undecided else Verdict.PASS


def _report_on_jac(
    request: _CheckRequest,
    f: _Function,
    jac: _Function | bool,
    hess: _Function | None,
    reference: _Function | None,
) -> GradientReport:
    """Check `jac` as the derivative of `f`, and then any `hess` as the derivative of `jac`."""
    positions = list(np.ravel(request.argnums or 0))
    if not request.args or positions != [0]:
        raise ArgumentError(
            "jac is the derivative with respect to the first argument of f. Give f at least one "
            "argument, and no `argnums`."
        )
    x, *other_args = request.args
    x = np.asarray(x) + 0.0  # SciPy takes a list of integers for x too
    options = dataclasses.replace(request.options, order=1) if hess else request.options
    request = dataclasses.replace(request, args=(x, *other_args), argnums=0, options=options)
    if isinstance(jac, bool):  # f returns its value and its gradient
        value = returning_an_array(f, 0)
        gradient: _Function = returning_an_array(f, 1)
    else:
        value = returning_an_array(f)
        gradient = jac
    reference = returning_an_array(reference) if reference else None
    first_order = _report(request, value, reference, _matrix_call_maker(gradient, "jac"))
    if hess is None or first_order.findings:
        return first_order
    of_hess = _report(request, returning_an_array(gradient), None, _matrix_call_maker(hess, "hess"))
    return _merged(first_order, of_hess)


def _merged(of_jac: GradientReport, of_hess: GradientReport) -> GradientReport:
    """Merge the report on a `jac` that has not failed with the report on its `hess`."""
    return dataclasses.replace(
        of_hess,
        verdict=of_jac.verdict if of_hess.verdict is Verdict.PASS else of_hess.verdict,
        resolution=max(of_jac.resolution, of_hess.resolution),
        findings=tuple(dataclasses.replace(each, order=2) for each in of_hess.findings),
        reasons=of_jac.reasons + of_hess.reasons,
        notes=tuple(dict.fromkeys(of_jac.notes + of_hess.notes)),
        evidence=of_jac.evidence + tuple(each._replace(order=2) for each in of_hess.evidence),
        unmoved=tuple(dict.fromkeys(of_jac.unmoved + of_hess.unmoved)),
    )


def _matrix_call_maker(matrix: _Function, name: str) -> _MakeCall:
    return functools.partial(CheckedCall, MatrixEngine(matrix, name))


def _call_maker(
    f: _Function, args: Any, vjp: Any, engine: str | None, mode: str | None
) -> _MakeCall:
    """Return what makes a `CheckedCall` for the library that these options select."""
    if vjp is not None:
        return functools.partial(CheckedCall, NumPyEngine(vjp))
    # These libraries are optional and slow to import, so they are imported only when asked for.
    if engine == "torch":
        from unified_api.gradients.checker.engines.torch.call import TorchCall

        return TorchCall
    if engine == "jax":
        from unified_api.gradients.checker.engines.jax import JaxCall

        return JaxCall
    classes = [cls for x in (f, *structure.leaves(args)) for cls in type(x).__mro__]
    if any(cls.__module__.partition(".")[0] == "torch" for cls in classes):
        raise ArgumentTypeError(
            "f or its arguments hold torch tensors, but f is checked as a function in our ops. "
            "Pass engine='torch'."
        )
    chosen_mode = current_mode() if mode is None else Mode(mode)
    return lambda *given: OwnOpsCall(OwnOpsEngine(chosen_mode), *given)


def _validate_functions(f: Any, *, vjp: Any, jac: Any, hess: Any, reference: Any) -> None:
    """Check that f is callable, and that each option that takes a function was given one."""
    if not callable(f):
        raise ArgumentTypeError(f"f must be a function, but is of type {type(f).__name__}")
    for name, parameters, value in (
        ("vjp", "g, *args", vjp),
        ("jac", "x, *args", None if jac is True else jac),
        ("hess", "x, *args", hess),
        ("reference", "*args", reference),
    ):
        if value is not None and not callable(value):
            raise ArgumentTypeError(
                f"{name} must be a function, {name}({parameters}), but is of type "
                f"{type(value).__name__}"
            )


def _validate_source(
    *, vjp: Any, engine: Any, mode: Any, jac: Any, hess: Any, forward: bool
) -> None:
    """Check that at most one source of the gradient is given, and that other options suit it."""
    if engine not in (None, "torch", "jax"):
        raise ArgumentError(
            f"engine must be 'torch' or 'jax', but is {engine!r}. Leave it out for a "
            "function in our ops, and give `vjp` or `jac` for one in plain NumPy."
        )
    sources = {"vjp": vjp, "engine": engine, "mode": mode, "jac": jac}
    given = [name for name, value in sources.items() if value is not None]
    if len(given) > 1:
        raise ArgumentError(
            f"{' and '.join(given)} each say where the gradient comes from; give one"
        )
    if hess is not None and jac is None:
        raise ArgumentError("hess is compared with finite differences of jac, so give jac too")
    if forward and (vjp or jac):
        raise ArgumentError(
            "forward=True needs a function with forward rules, and `vjp` and `jac` supply none. "
            "Leave `forward` out."
        )


def _validate_numbers(order: Any, max_calls: Any, tolerance: Any) -> None:
    if order not in (1, 2):
        raise ArgumentError(f"order must be 1 or 2, but is {order!r}")
    is_count = isinstance(max_calls, int | np.integer) and max_calls > 0
    if max_calls is not None and not is_count:
        raise ArgumentError(f"max_calls must be a positive integer or None, but is {max_calls!r}")
    is_fraction = isinstance(tolerance, int | float | np.floating) and 0 <= tolerance < 1
    if tolerance is not None and not is_fraction:
        raise ArgumentError(
            f"tolerance must be a relative error from 0 up to 1, but is {tolerance!r}"
        )
