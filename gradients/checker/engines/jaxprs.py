"""Interpreters for a jaxpr, the trace of a JAX function, that let the checker look inside f.

`lowest_precision` finds the narrowest dtype that f computes in. `run_in_double` runs f in float64
whatever dtypes it names. `custom_rule_calls` lists its calls of `custom_vjp` and `custom_jvp`.

In JAX's terms, a jaxpr is a list of *equations*, each of which applies one primitive. An operand is
an *atom*: a variable or a literal. A *closed* jaxpr comes with the values of its constants.

A *checked* input is an input of f whose gradient is under test.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun, jaxprs_in_params

from unified_api.gradients.checker.engines.precision import (
    Precision,
    is_checkable_dtype,
    lowest_known,
    result_precision,
    widest,
)

_CUSTOM_RULE_PRIMITIVES = ("custom_vjp_call", "custom_jvp_call")
# The primitives that only call a nested jaxpr on their operands.
_CALL_PRIMITIVES = ("jit", "pjit", "remat2", "checkpoint", "closed_call", "core_call")


def lowest_precision(jaxpr: Any, inputs: Sequence[Precision | None]) -> Precision | None:
    """Return the lowest precision on any path from the jaxpr's inputs to an output.

    `inputs` has the precision of each input. None stands for a value that depends on no input of f.
    """
    known = dict(zip(jaxpr.invars, inputs))

    def precisions_of(atoms: Any) -> list[Precision | None]:
        return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

    for equation in jaxpr.eqns:
        operands = precisions_of(equation.invars)
        lowest = lowest_known(operands)
        if lowest is not None:
            for nested in jaxprs_in_params(equation.params):
                # A loop or a branch rearranges its operands, so assume the lowest for each.
                count = len(nested.invars)
                nested_inputs = operands if len(operands) == count else [lowest] * count
                lowest = lowest_known([lowest, lowest_precision(nested, nested_inputs)])
        for output in equation.outvars:
            known[output] = result_precision([lowest], _dtype(output))
    return lowest_known(precisions_of(jaxpr.outvars))


def run_in_double(closed: Any, *values: Any) -> list[Any]:
    """Run a closed jaxpr with every float widened to 64 bits, whatever dtypes it names."""
    jaxpr = closed.jaxpr
    known = _initial_values(closed, values)

    def read_wide(atom: Any) -> Any:
        return _cast(_read(atom, known), _wide_dtype(atom))

    for equation in jaxpr.eqns:
        primitive = equation.primitive
        args = [read_wide(atom) for atom in equation.invars]
        if primitive.name in _CUSTOM_RULE_PRIMITIVES + _CALL_PRIMITIVES:
            results = run_in_double(_called_jaxpr(equation), *args)
        elif primitive.name == "bitcast_convert_type":
            # Reinterpreting bits, as when random bits become floats, needs the original width.
            narrow_args = [_cast(arg, _dtype(atom)) for arg, atom in zip(args, equation.invars)]
            results = _as_function(equation, jaxpr)(*narrow_args)
        else:
            params = {key: _widen_param(value) for key, value in equation.params.items()}
            results = primitive.bind(*args, **params)
            if not primitive.multiple_results:
                results = [results]
        known.update(zip(equation.outvars, results))
    return [read_wide(atom) for atom in jaxpr.outvars]


def _widen_param(param: Any) -> Any:
    """Return a parameter of an equation, with any float dtype or nested jaxpr in it widened."""
    if isinstance(param, ClosedJaxpr):
        specs = [
            jax.ShapeDtypeStruct(x.aval.shape, _wide_dtype(x) or x.aval.dtype)
            for x in param.jaxpr.invars
        ]
        return jax.make_jaxpr(functools.partial(run_in_double, param))(*specs)
    if type(param) is tuple:
        return tuple(map(_widen_param, param))
    if isinstance(param, np.dtype) and is_checkable_dtype(param):
        return widest(param)
    return param


def _wide_dtype(atom: Any) -> np.dtype[Any] | None:
    """Return the dtype that `run_in_double` gives an atom. Only inexact dtypes widen."""
    return widest(atom.aval.dtype) if _is_inexact(atom) else _dtype(atom)


def _cast(value: Any, dtype: np.dtype[Any] | None) -> Any:
    return value if dtype is None else jax.numpy.asarray(value, dtype)


class CustomRuleCall(NamedTuple):
    """One call of a function that has a `custom_vjp` or a `custom_jvp`.

    Attributes:
        name: The name of the function.
        location: The file and line of its definition, if they are known.
        function: The function, with its rule, on flat arguments.
        args: The values of those arguments in this call.
        differentiated_args: The indices of the arguments that depend on a checked input.
    """

    name: str
    location: str | None
    function: Callable[..., Any]
    args: tuple[Any, ...]
    differentiated_args: list[int]


def custom_rule_calls(
    closed: Any, values: Sequence[Any], is_checked: Sequence[bool]
) -> list[CustomRuleCall]:
    """Run a closed jaxpr, and list the custom rules between its checked inputs and its outputs."""
    equations = list(closed.jaxpr.eqns)
    # The outputs are not needed, so nothing has to run after the last custom rule.
    while equations and not _contains_custom_rule(equations[-1]):
        equations.pop()
    calls: list[CustomRuleCall] = []
    _run_listing_calls(closed, equations, values, is_checked, calls)
    return calls


def _contains_custom_rule(equation: Any) -> bool:
    if equation.primitive.name in _CUSTOM_RULE_PRIMITIVES:
        return True
    nested = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return any(map(_contains_custom_rule, nested))


def _run_listing_calls(
    closed: Any,
    equations: Sequence[Any],
    values: Sequence[Any],
    is_checked: Sequence[bool],
    calls: list[CustomRuleCall],
) -> dict[Any, Any]:
    """Run these equations of a closed jaxpr, appending to `calls`. Return each variable's value."""
    jaxpr = closed.jaxpr
    known = _initial_values(closed, values)
    # A variable is active if it depends differentiably on a checked input.
    active = {variable for variable, checked in zip(jaxpr.invars, is_checked) if checked}
    with_cotangents = _reached_by_cotangents(jaxpr)
    for equation in equations:
        name = equation.primitive.name
        args = [_read(atom, known) for atom in equation.invars]
        is_active = [not isinstance(atom, Literal) and atom in active for atom in equation.invars]
        affects_gradient = any(is_active) and not with_cotangents.isdisjoint(equation.outvars)
        if affects_gradient and name in _CALL_PRIMITIVES:
            results = _run_nested(_called_jaxpr(equation), args, is_active, calls)
        elif affects_gradient and name == "cond":
            branch_index, *operands = args
            branch = equation.params["branches"][int(branch_index)]
            results = _run_nested(_closed(branch), operands, is_active[1:], calls)
        else:
            function = _as_function(equation, jaxpr)
            results = function(*args)
            if affects_gradient and name in _CUSTOM_RULE_PRIMITIVES:
                calls.append(_describe_call(equation, function, args, is_active))
        known.update(zip(equation.outvars, results))
        if any(is_active) and name != "stop_gradient":
            active.update(filter(_is_inexact, equation.outvars))
    return known


def _run_nested(
    closed: Any, values: Sequence[Any], is_active: Sequence[bool], calls: list[CustomRuleCall]
) -> list[Any]:
    """Run a whole nested jaxpr, appending to `calls`, and return its outputs."""
    known = _run_listing_calls(closed, closed.jaxpr.eqns, values, is_active, calls)
    return [_read(atom, known) for atom in closed.jaxpr.outvars]


def _describe_call(
    equation: Any, function: Callable[..., Any], args: Sequence[Any], is_active: Sequence[bool]
) -> CustomRuleCall:
    info = equation.params["call_jaxpr"].jaxpr.debug_info
    return CustomRuleCall(
        name=info.func_name,
        location=info.func_filename and f"{info.func_filename}:{info.func_lineno}",
        function=function,
        args=tuple(args),
        differentiated_args=[index for index, active in enumerate(is_active) if active],
    )


def _reached_by_cotangents(jaxpr: Any) -> set[Any]:
    """Return the variables that a cotangent of the outputs can reach."""

    def inexact_variables(atoms: Any) -> list[Any]:
        return [atom for atom in atoms if not isinstance(atom, Literal) and _is_inexact(atom)]

    reached = set(inexact_variables(jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name != "stop_gradient" and not reached.isdisjoint(equation.outvars):
            reached.update(inexact_variables(equation.invars))
    return reached


def _initial_values(closed: Any, inputs: Sequence[Any]) -> dict[Any, Any]:
    """Return the values of a closed jaxpr's constants and inputs, by variable."""
    variables = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    return dict(zip(variables, [*closed.consts, *inputs], strict=True))


def _read(atom: Any, known: Mapping[Any, Any]) -> Any:
    return atom.val if isinstance(atom, Literal) else known[atom]


def _called_jaxpr(equation: Any) -> Any:
    """Return the closed jaxpr that a call primitive or a custom rule's primitive runs."""
    params = equation.params
    return _closed(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"])


def _closed(jaxpr: Any) -> Any:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def _as_function(equation: Any, jaxpr: Any) -> Callable[..., Any]:
    """Return one equation of a jaxpr as a function of its operands."""
    inputs = [Var(atom.aval) for atom in equation.invars]
    equation = equation.replace(invars=inputs)
    single = Jaxpr(
        constvars=(),
        invars=inputs,
        outvars=equation.outvars,
        eqns=[equation],
        effects=equation.effects,
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    run = jaxpr_as_fun(_closed(single))
    return lambda *args: run(*args)  # this signature makes reports call the operands `args[i]`


def _dtype(atom: Any) -> np.dtype[Any] | None:
    """Return the NumPy dtype of an atom, or None for an atom such as a random key."""
    dtype = getattr(atom.aval, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else None


def _is_inexact(atom: Any) -> bool:
    dtype = _dtype(atom)
    return dtype is not None and is_checkable_dtype(dtype)
