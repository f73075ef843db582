"""The checker's public functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from unified_api.core import Tree
from unified_api.core import trees as structure
from unified_api.errors import ArgumentError, ArgumentTypeError, GradientCheckError
from unified_api.gradients.checker.arguments import Call, function_name
from unified_api.gradients.checker.blame import blame
from unified_api.gradients.checker.budget import Budget, OutOfCalls
from unified_api.gradients.checker.engine_native import NativeCall, NativeEngine
from unified_api.gradients.checker.engine_numpy import NumPyEngine
from unified_api.gradients.checker.procedure import Procedure, quietly
from unified_api.gradients.checker.report import GradientReport, Verdict
from unified_api.gradients.checker.subject import Engine, Subject
from unified_api.tracing.function.modes import Mode, current_mode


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
) -> GradientReport:
    """Compares the gradient of `f` at `args` with its measured slopes, and reports.

    There is no step or tolerance to choose: both come from measuring f. Bad input raises, but a
    verdict never does.

    Args:
        f: The function. Its arguments and results may be nested.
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

    >>> x = np.array([0.5, 1.0, 2.0])
    >>> report = ua.gradient_report(np.sin, x, vjp=lambda g, x: (-g * np.cos(x),))
    >>> print(report.verdict, "-", report.findings[0].diagnosis)
    fail - the sign is flipped
    """
    _validate(f, vjp, engine, mode, order, max_calls)
    budget, procedure = Budget(max_calls), Procedure(seed, order, probe, upcast)
    outcome = procedure.outcome
    with quietly(budget):
        if vjp is None and engine is None:
            _refuse_torch_tensors(args)
            native = NativeEngine(current_mode() if mode is None else Mode(mode))
            call: Call = NativeCall(native, f, args, kwargs, outputs)
        else:
            call = Call(_foreign_engine(args, vjp, engine), f, args, kwargs, outputs)
        try:
            call.warm_up(budget)
            inputs = call.inputs(argnums, constraints)
            subject = Subject(call.engine, call, inputs, call.output_names, budget)
            procedure.run(subject)
            if isinstance(call, NativeCall):
                blame(call, subject, procedure)
        except OutOfCalls:
            outcome.doubts.append(
                f"max_calls={max_calls} ran out before the check was complete. Raise it, or check "
                "fewer arguments with `argnums`."
            )
    undecided = Verdict.INCONCLUSIVE if outcome.doubts else Verdict.PASS
    return GradientReport(
        name=function_name(f),
        verdict=Verdict.FAIL if outcome.findings else undecided,
        resolution=outcome.resolution,
        calls=budget.calls,
        findings=tuple(outcome.findings),
        reasons=tuple(outcome.doubts),
        notes=tuple(dict.fromkeys([*call.notes, *outcome.notes])),
        evidence=tuple(outcome.evidence),
    )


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


def _validate(f: Any, vjp: Any, engine: Any, mode: Any, order: Any, max_calls: Any) -> None:
    if not callable(f):
        raise ArgumentTypeError(f"f must be a function, but is of type {type(f).__name__}")
    if vjp is not None and not callable(vjp):
        raise ArgumentTypeError(
            f"vjp must be a function, vjp(g, *args), but is of type {type(vjp).__name__}"
        )
    if engine not in (None, "torch", "jax"):
        raise ArgumentError(
            f"engine must be 'torch' or 'jax', but is {engine!r}. Leave it out for a function in "
            "our ops, and give `vjp` for one in plain NumPy."
        )
    sources = {"vjp": vjp, "engine": engine, "mode": mode}
    given = [name for name, value in sources.items() if value is not None]
    if len(given) > 1:
        raise ArgumentError(
            f"{' and '.join(given)} each say where the gradient comes from; give one"
        )
    if order not in (1, 2):
        raise ArgumentError(f"order must be 1 or 2, but is {order!r}")
    if max_calls is not None and not (isinstance(max_calls, int | np.integer) and max_calls > 0):
        raise ArgumentError(f"max_calls must be a positive integer or None, but is {max_calls!r}")


def _refuse_torch_tensors(args: tuple[Any, ...]) -> None:
    if any(type(leaf).__module__.split(".")[0] == "torch" for leaf in structure.flatten(args)[0]):
        raise ArgumentTypeError(
            "the arguments hold torch tensors, but f is checked as a function in our ops. "
            "Pass engine='torch'."
        )


def _foreign_engine(args: tuple[Any, ...], vjp: Any, engine: str | None) -> Engine:
    if vjp is not None:
        return NumPyEngine(vjp)
    if engine == "torch":
        from unified_api.gradients.checker.engine_torch import TorchEngine

        return TorchEngine(args)
    from unified_api.gradients.checker.engine_jax import JaxEngine

    return JaxEngine(args)
