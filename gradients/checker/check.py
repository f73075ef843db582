"""The checker's public functions."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from unified_api.core import Tree
from unified_api.core import trees as structure
from unified_api.errors import ArgumentError, ArgumentTypeError, GradientCheckError
from unified_api.gradients.checker.engines.budget import Budget, OutOfCalls
from unified_api.gradients.checker.engines.call import Call, function_name
from unified_api.gradients.checker.engines.native import NativeCall, NativeEngine
from unified_api.gradients.checker.engines.numpy import NumPyEngine
from unified_api.gradients.checker.engines.reference import with_reference
from unified_api.gradients.checker.engines.scipy import MatrixEngine, giving_an_array
from unified_api.gradients.checker.engines.unmoved import immovable, unmoved
from unified_api.gradients.checker.explain import blame, findings, matrices
from unified_api.gradients.checker.judge.point import Options
from unified_api.gradients.checker.judge.procedure import Procedure, quietly
from unified_api.gradients.checker.report import GradientReport, Verdict
from unified_api.tracing.function.modes import Mode, current_mode

Function = Callable[..., Any]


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
    """Compares the gradient of `f` at `args` with its measured slopes, and reports.

    There is no step or tolerance to choose: both come from measuring f. Bad input raises, but a
    verdict never does.

    Args:
        f: The function or the model. Its arguments and results may be nested. The parameters of a
            model are checked too, whether it is f, an argument, or used by f.
        args: Where to check. Floating-point and complex arrays are differentiated; everything
            else is passed through. They are never changed.
        kwargs: Keyword arguments of f, and of `vjp`. They are not differentiated.
        vjp: For an f in plain NumPy, its backward: `vjp(g, *args)` returns one gradient, or None,
            per argument.
        engine: "torch" or "jax", for an f that is written in that library.
        mode: For an f in our ops, one of `ua.modes()`. The default is the current context.
        argnums: The positions of the arguments to check. The default is all.
        outputs: The positions, or keys, of the results to check. The default is all.
        order: 2 also checks the gradient of the backward, in the inputs and in the cotangent.
        probe: Also checks at special inputs: zeros, ones, ties, and tiny and huge values.
        constraints: "symmetric" or "positive", for arguments that have to stay so: one name for
            all, a name or None for each, or a dict from positions or paths to names.
        upcast: Measures slopes in float64 if f accepts that. The backward runs in the real dtype.
        max_calls: A cap on the calls of f. A check that is cut short is "inconclusive".
        seed: The same seed gives the same report.
        jac: For an f in plain NumPy, its gradient or Jacobian in the first argument, as SciPy takes
            it: `jac(x, *args)`, dense, sparse or a `LinearOperator`. True if f returns both.
        hess: The Hessian of a scalar f in the same forms. It needs `jac`.
        forward: Also checks forward mode, for a function in our ops, PyTorch's or JAX's.
        reference: A trusted f, which is run in float64. Values and slopes are compared with its.
        tolerance: An error that is accepted, relative to the size of an input's gradient.

    >>> x = np.array([0.5, 1.0, 2.0])
    >>> report = ua.gradient_report(np.sin, x, vjp=lambda g, x: (-g * np.cos(x),))
    >>> print(report.verdict, "-", report.findings[0].diagnosis)
    fail - the sign is flipped
    """
    sources = {"vjp": vjp, "engine": engine, "mode": mode, "jac": None if jac is False else jac}
    _validate(f, sources, hess, reference, forward)
    _validate_numbers(order, max_calls, tolerance)
    options = Options(seed, order, probe, upcast, tolerance or 0.0, forward)
    budget = Budget(max_calls)
    name = function_name(f)

    def report(f: Function, trusted: Function | None, make: Callable[..., Call]) -> GradientReport:
        calls = [make(each, args, kwargs, outputs) for each in (f, trusted) if each is not None]
        return _report(name, calls, argnums, constraints, options, budget)

    with quietly(budget):
        if not jac:
            return report(f, reference, _maker(f, args, vjp, engine, mode))
        if not args or list(np.ravel(argnums or 0)) != [0]:
            raise ArgumentError(
                "jac is that of the first argument of f: give one, and no `argnums`"
            )
        args = (np.asarray(args[0]) + 0.0, *args[1:])
        argnums = 0
        gradient = giving_an_array(f, 1) if jac is True else jac
        f = giving_an_array(f, 0 if jac is True else None)
        options = dataclasses.replace(options, order=1 if hess else order)
        first = report(f, reference and giving_an_array(reference), _by_matrix(gradient, "jac"))
        if hess is None or first.findings:
            return first
        second = report(giving_an_array(gradient), None, _by_matrix(hess, "hess"))
        return _joined(first, second)


def check_gradients(f: Callable[..., Any], *args: Tree, **options: Any) -> GradientReport:
    """`gradient_report`, which has the options, as an assertion. Returns the report on a pass.

    Raises:
        GradientCheckError: The verdict is "fail" or "inconclusive". This is an `AssertionError`
            whose text is the report, and whose `report` attribute is the report itself.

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


def _report(
    name: str,
    calls: Sequence[Call],
    argnums: Any,
    constraints: Any,
    options: Options,
    budget: Budget,
) -> GradientReport:
    """`calls` has that of f, and then that of its reference if there is one."""
    call = calls[0]
    procedure = Procedure(options)
    outcome = procedure.outcome
    not_moved: list[str] = []
    with contextlib.ExitStack() as sessions:
        try:
            for each in calls:
                sessions.enter_context(each.session(budget))
            subject = whole = call.subject(call.inputs(argnums, constraints), budget)
            if len(calls) > 1:
                subject = with_reference(whole, *calls)
            not_moved = unmoved(call, whole.inputs)
            outcome.doubts += immovable(call, argnums)
            if not whole.checked and not outcome.doubts:
                raise call.nothing_to_check()
            unpaired = whole.only([n for n in whole.checked if n not in subject.checked])
            for part in subject, unpaired:
                if part.checked:
                    procedure.run(part)
        except OutOfCalls:
            outcome.doubts.append(
                f"max_calls={budget.limit} ran out before the check was complete. Raise it, or "
                "check fewer arguments with `argnums`."
            )
        found = [findings.finding(fault) for fault in outcome.faults]
        with contextlib.suppress(OutOfCalls):
            if isinstance(call.engine, MatrixEngine):
                found = [matrices.with_its_row(each, subject, options) for each in found]
            elif found:
                found[0] = matrices.with_a_hint(found[0], subject, options)
                found = blame.blamed(call, whole, found, options)
            elif outcome.comparisons and call.has_unchecked_ops(argnums):
                alone = dataclasses.replace(options, probe=False)
                search = blame.Search(call, whole.arrays, whole.checked, alone)
                found = [fault.finding for fault in search.faults]
                outcome.doubts += search.failures
    return GradientReport(
        name=name,
        verdict=Verdict.FAIL if found else Verdict.INCONCLUSIVE if outcome.doubts else Verdict.PASS,
        resolution=max(outcome.resolutions, default=math.inf),
        calls=budget.calls,
        findings=tuple(found),
        reasons=tuple(map(findings.reason, outcome.doubts)),
        notes=tuple(dict.fromkeys([*call.notes, *outcome.notes])),
        evidence=tuple(x for each in outcome.comparisons for x in findings.evidence(each)),
        unmoved=tuple(not_moved),
    )


def _joined(first: GradientReport, second: GradientReport) -> GradientReport:
    """The report on a `jac` that has not failed, and that on its `hess`."""
    return dataclasses.replace(
        second,
        verdict=first.verdict if second else second.verdict,
        resolution=max(first.resolution, second.resolution),
        findings=tuple(dataclasses.replace(each, order=2) for each in second.findings),
        reasons=first.reasons + second.reasons,
        notes=tuple(dict.fromkeys(first.notes + second.notes)),
        evidence=first.evidence + tuple(each._replace(order=2) for each in second.evidence),
        unmoved=tuple(dict.fromkeys(first.unmoved + second.unmoved)),
    )


def _by_matrix(matrix: Function, name: str) -> Callable[..., Call]:
    return functools.partial(Call, MatrixEngine(matrix, name))


def _maker(
    f: Function, args: Any, vjp: Any, engine: str | None, mode: str | None
) -> Callable[..., Call]:
    """What makes a `Call` of `(f, args, kwargs, outputs)`."""
    if vjp is not None:
        return functools.partial(Call, NumPyEngine(vjp))
    if engine == "torch":
        from unified_api.gradients.checker.engines.torch.call import TorchCall

        return TorchCall
    if engine == "jax":
        from unified_api.gradients.checker.engines.jax import JaxCall

        return JaxCall
    kinds = [cls for x in (f, *structure.leaves(args)) for cls in type(x).__mro__]
    if any(cls.__module__.partition(".")[0] == "torch" for cls in kinds):
        raise ArgumentTypeError(
            "f or its arguments hold torch tensors, but f is checked as a function in our ops. "
            "Pass engine='torch'."
        )
    chosen = current_mode() if mode is None else Mode(mode)
    return lambda *given: NativeCall(NativeEngine(chosen), *given)


def _validate(f: Any, sources: dict[str, Any], hess: Any, reference: Any, forward: bool) -> None:
    jac = None if sources["jac"] is True else sources["jac"]
    if not callable(f):
        raise ArgumentTypeError(f"f must be a function, but is of type {type(f).__name__}")
    forms = {
        "vjp(g, *args)": sources["vjp"],
        "jac(x, *args)": jac,
        "hess(x, *args)": hess,
        "reference(*args)": reference,
    }
    for form, given in forms.items():
        if given is not None and not callable(given):
            name, kind = form.partition("(")[0], type(given).__name__
            raise ArgumentTypeError(f"{name} must be a function, {form}, but is of type {kind}")
    if sources["engine"] not in (None, "torch", "jax"):
        raise ArgumentError(
            f"engine must be 'torch' or 'jax', but is {sources['engine']!r}. Leave it out for a "
            "function in our ops, and give `vjp` or `jac` for one in plain NumPy."
        )
    given = [name for name, value in sources.items() if value is not None]
    if len(given) > 1:
        raise ArgumentError(
            f"{' and '.join(given)} each say where the gradient comes from; give one"
        )
    if hess is not None and sources["jac"] is None:
        raise ArgumentError("hess is compared with the slopes of jac, so give that too")
    if forward and (sources["vjp"] or sources["jac"]):
        raise ArgumentError(
            "forward=True needs a function with forward rules; `vjp` and `jac` are none"
        )


def _validate_numbers(order: Any, max_calls: Any, tolerance: Any) -> None:
    if order not in (1, 2):
        raise ArgumentError(f"order must be 1 or 2, but is {order!r}")
    if max_calls is not None and not (isinstance(max_calls, int | np.integer) and max_calls > 0):
        raise ArgumentError(f"max_calls must be a positive integer or None, but is {max_calls!r}")
    is_fraction = isinstance(tolerance, int | float | np.floating) and 0 <= tolerance < 1
    if tolerance is not None and not is_fraction:
        raise ArgumentError(
            f"tolerance must be a relative error from 0 up to 1, but is {tolerance!r}"
        )
