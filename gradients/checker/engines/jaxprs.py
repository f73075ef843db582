"""What the trace of a JAX function shows: its custom rules, and the dtypes that it goes through."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun, jaxprs_in_params

from unified_api.gradients.checker.engines.precision import Precision, is_inexact, passed_on, widest

_CUSTOM = ("custom_vjp_call", "custom_jvp_call")
_CALLS = ("jit", "pjit", "remat2", "checkpoint", "closed_call", "core_call")


class CustomCall(NamedTuple):
    name: str
    location: str | None
    op: Callable[..., Any]
    args: tuple[Any, ...]
    wanted: list[int]


def precision(jaxpr: Any, inputs: Sequence[Precision | None]) -> Precision | None:
    """The coarsest that any output has passed through, from inputs of these precisions."""
    known = dict(zip(jaxpr.invars, inputs))

    def of(atoms: Any) -> list[Precision | None]:
        return [None if isinstance(x, Literal) else known.get(x) for x in atoms]

    for equation in jaxpr.eqns:
        sources = of(equation.invars)
        joined = passed_on(sources, np.dtype(float))
        for inner in jaxprs_in_params(equation.params) if joined else ():
            # Loops and branches arrange their operands in ways of their own.
            given = sources if len(sources) == len(inner.invars) else [joined] * len(inner.invars)
            joined = passed_on([joined, precision(inner, given)], np.dtype(float))
        known |= {y: passed_on([joined], _dtype(y)) for y in equation.outvars}
    return passed_on(of(jaxpr.outvars), np.dtype(float))


def in_double(traced: Any, *values: Any) -> list[Any]:
    """Runs a trace with every float widened, whatever dtypes it names."""
    jaxpr = traced.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *values], strict=True))
    read = lambda atom: _as(atom.val if isinstance(atom, Literal) else known[atom], _wide(atom))
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        args = list(map(read, equation.invars))
        if name in _CUSTOM + _CALLS:
            results = in_double(_body(equation), *args)
        elif name == "bitcast_convert_type":  # as when random bits become floats
            results = _alone(jaxpr, equation)(*map(_as, args, map(_dtype, equation.invars)))
        else:
            params = {key: _widened(value) for key, value in equation.params.items()}
            results = equation.primitive.bind(*args, **params)
            results = results if equation.primitive.multiple_results else [results]
        known |= zip(equation.outvars, results)
    return list(map(read, jaxpr.outvars))


def _widened(param: Any) -> Any:
    if isinstance(param, ClosedJaxpr):
        specs = [
            jax.ShapeDtypeStruct(x.aval.shape, _wide(x) or x.aval.dtype) for x in param.jaxpr.invars
        ]
        return jax.make_jaxpr(functools.partial(in_double, param))(*specs)
    if type(param) is tuple:
        return tuple(map(_widened, param))
    return widest(param) if isinstance(param, np.dtype) and is_inexact(param) else param


def _wide(atom: Any) -> np.dtype[Any] | None:
    return widest(atom.aval.dtype) if _is_inexact(atom) else _dtype(atom)


def _as(value: Any, dtype: np.dtype[Any] | None) -> Any:
    return value if dtype is None else jax.numpy.asarray(value, dtype)


def _body(equation: Any, index: int | None = None) -> Any:
    params = equation.params
    inner = params.get("jaxpr", params.get("call_jaxpr")) or params["branches"][index]
    return inner if isinstance(inner, ClosedJaxpr) else ClosedJaxpr(inner, ())


def custom_calls(traced: Any, values: Sequence[Any], wanted: Sequence[bool]) -> list[CustomCall]:
    """Runs a trace, and lists the custom calls between the wanted inputs and the outputs."""
    calls: list[CustomCall] = []
    _run(traced.jaxpr, traced.consts, values, wanted, calls, for_results=False)
    return calls


def _has_custom(equation: Any) -> bool:
    inside = (each for inner in jaxprs_in_params(equation.params) for each in inner.eqns)
    return equation.primitive.name in _CUSTOM or any(map(_has_custom, inside))


def _run(
    jaxpr: Any,
    consts: Any,
    values: Sequence[Any],
    wanted: Sequence[bool],
    calls: list[CustomCall],
    for_results: bool = True,
) -> list[Any]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *values], strict=True))
    moving = {x for x, want in zip(jaxpr.invars, wanted) if want}
    needed = _needed(jaxpr)
    read = lambda atom: atom.val if isinstance(atom, Literal) else known[atom]
    equations = list(jaxpr.eqns)
    while equations and not for_results and not _has_custom(equations[-1]):
        equations.pop()
    for equation in equations:
        name = equation.primitive.name
        args = list(map(read, equation.invars))
        moves = [not isinstance(x, Literal) and x in moving for x in equation.invars]
        matters = any(moves) and not needed.isdisjoint(equation.outvars)
        if matters and (name in _CALLS or name == "cond"):
            inner = _body(equation, int(args[0]) if name == "cond" else None)
            first = int(name == "cond")
            results = _run(inner.jaxpr, inner.consts, args[first:], moves[first:], calls)
        else:
            op = _alone(jaxpr, equation)
            results = op(*args)
            if matters and name in _CUSTOM:
                info = equation.params["call_jaxpr"].jaxpr.debug_info
                location = info.func_filename and f"{info.func_filename}:{info.func_lineno}"
                places = [place for place, move in enumerate(moves) if move]
                calls.append(CustomCall(info.func_name, location, op, tuple(args), places))
        known |= zip(equation.outvars, results)
        if any(moves) and name != "stop_gradient":
            moving |= {y for y in equation.outvars if _is_inexact(y)}
    return list(map(read, jaxpr.outvars)) if for_results else []


def _needed(jaxpr: Any) -> set[Any]:
    """The values that a cotangent of the outputs can reach."""

    def variables(atoms: Any) -> list[Any]:
        return [x for x in atoms if not isinstance(x, Literal) and _is_inexact(x)]

    needed = set(variables(jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name != "stop_gradient" and not needed.isdisjoint(equation.outvars):
            needed.update(variables(equation.invars))
    return needed


def _alone(jaxpr: Any, equation: Any) -> Callable[..., Any]:
    """One equation as a function of its operands."""
    inputs = [Var(x.aval) for x in equation.invars]
    only = equation.replace(invars=inputs)
    info = jaxpr.debug_info.with_unknown_names()
    run = jaxpr_as_fun(ClosedJaxpr(Jaxpr((), inputs, only.outvars, [only], only.effects, info), ()))
    return lambda *args: run(*args)


def _dtype(variable: Any) -> np.dtype[Any] | None:
    dtype = getattr(variable.aval, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else None


def _is_inexact(variable: Any) -> bool:
    dtype = _dtype(variable)
    return dtype is not None and is_inexact(dtype)
