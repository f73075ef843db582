"""The implementation of `to_jax` and `to_stablehlo`.

This file checks the arguments, converts dtypes, and passes the *state*, which is the values of the
graph's variables. `jax_transforms.py` runs and differentiates the graph.

Unless the caller has enabled "x64", JAX narrows 64-bit dtypes to 32 bits. The graph still computes
in its own dtypes, so values are converted on the way in and out, and an integer that does not fit
fails a run-time check.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from unified_api.core import Array, ImmediateContext, Operand, Tensor, dtypes
from unified_api.core.lowering import lower
from unified_api.core.spec import TensorSpec, make_spec
from unified_api.errors import ArgumentError, BackendError, ShapeError
from unified_api.export.flat_graph import run_with_state, trace_flat
from unified_api.export.jax_transforms import DifferentiableGraph, python_callbacks
from unified_api.ops.markers import require
from unified_api.ops.tensor.conversion import cast, is_array
from unified_api.tracing.graph import Graph, Parameter
from unified_api.tracing.nested.custom_op import custom_vjp_op

_ENABLE_X64 = "call it inside `with jax.enable_x64(True):`"


def as_function(graph: Graph, stateful: bool) -> Callable[..., Any]:
    """Return the function that `ua.export.to_jax` describes."""
    flat = _flat_function("to_jax", graph, stateful)
    variables = _state_parameters(graph, stateful)

    def call(state: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(state) != len(variables):
            raise ArgumentError(
                f"graph {graph.name!r}: the state needs an array for each of its "
                f"{len(variables)} variables, got {len(state)}"
            )
        arguments = graph._match_arguments(args, kwargs)
        given = zip((*variables, *graph.parameters), (*state, *arguments))
        outputs = flat(*[_as_array(graph, parameter, x) for parameter, x in given])
        result_count = len(graph.outputs)
        result = graph._results.fill(outputs[:result_count])
        return (result, tuple(outputs[result_count:])) if stateful else result

    return call if stateful else lambda *args, **kwargs: call((), *args, **kwargs)


def as_stablehlo(
    graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any], stateful: bool
) -> str:
    """Return the text that `ua.export.to_stablehlo` describes."""
    specs = list(graph.inputs)
    if args or kwargs:
        given = zip(graph.parameters, graph._match_arguments(args, kwargs))
        specs = [_spec_of(graph, parameter, value) for parameter, value in given]
    for parameter, spec in zip(graph.parameters, specs):
        if not spec.static:
            raise ShapeError(
                f"to_stablehlo: parameter {parameter.name!r} is {spec}, but every size is needed; "
                "pass the graph's arguments too, as specs or examples"
            )
    _refuse_python_callbacks(graph)
    specs = [*(parameter.spec for parameter in _state_parameters(graph, stateful)), *specs]
    function = jax.jit(_flat_function("to_stablehlo", graph, stateful), keep_unused=True)
    with jax.enable_x64(True):
        # We avoid `function.lower`, which in newer JAX turns large constants into extra arguments.
        shapes = [jax.ShapeDtypeStruct(x.dims, x.dtype) for x in specs]
        text = jax.export.export(function)(*shapes).mlir_module()
    with mlir.make_ir_context():  # to drop the source locations, which are the user's own paths
        return str(ir.Module.parse(text).operation.get_asm(enable_debug_info=False))


def _refuse_python_callbacks(graph: Graph) -> None:
    """Raise if the graph has a custom op, or a custom VJP, that only Python can run."""
    program = lower(graph._program.without_effects, lambda op: True)
    node = next(python_callbacks(program), None)
    if node is None:
        return
    name = repr(node.attrs.get("op", node.op.name))
    if node.op is custom_vjp_op:
        what = f"vjp of the custom op {name}"
        fix = "write it in ua's ops, as custom_op(..., backward=...)"
    else:
        what = f"custom op {name}"
        fix = "give it a kernel in jax.numpy, with custom_op(..., jax=...)"
    raise BackendError(
        f"to_stablehlo: the {what} is Python code, which StableHLO cannot hold; {fix}"
    )


def _flat_function(caller: str, graph: Graph, stateful: bool) -> Callable[..., list[Array]]:
    """Return the JAX function from the state and the parameters to the results and the next state.

    `caller` is the public function's name, for errors. Unless `stateful`, the state is empty.
    """
    if graph._writes and not stateful:
        raise ArgumentError(
            f"{caller}: graph {graph.name!r} assigns a variable or draws random numbers, which a "
            "pure function cannot; pass stateful=True to make that state an argument and a result"
        )
    fixed_state = [] if stateful else [variable.value for variable in graph.variables]
    state_specs = [variable.spec for variable in graph.variables] if stateful else []
    state_count = len(state_specs)
    input_specs = [*state_specs, *graph.inputs]
    has_wide_state = any(spec.dtype in (dtypes.int64, dtypes.uint64) for spec in state_specs)
    input_error = f"graph {graph.name!r}: an integer does not fit in its parameter's dtype"
    result_error = f"graph {graph.name!r}: a result does not fit in 32 bits; {_ENABLE_X64}"
    index_results = _results_that_are_indices(graph)

    def run(*given: Tensor) -> list[Tensor]:
        # The casts are part of the graph, so that JAX sees only the dtypes that are enabled.
        inputs = [_checked_cast(x, spec.dtype, input_error) for x, spec in zip(given, input_specs)]
        state = inputs[:state_count] if stateful else fixed_state
        program = graph._program.without_effects
        outputs, next_state = run_with_state(graph, program, inputs[state_count:], state)
        results = []
        for position, y in enumerate((*outputs, *next_state[:state_count])):
            dtype = jax.dtypes.canonicalize_dtype(y.dtype)
            if position in index_results:
                results.append(cast(y, dtype))
            else:
                results.append(_checked_cast(y, dtype, result_error))
        return results

    @functools.lru_cache(maxsize=128)
    def specialized(specs: tuple[TensorSpec, ...], x64: bool) -> DifferentiableGraph:
        return DifferentiableGraph(trace_flat(run, specs), x64)

    def main(*arrays: Array) -> list[Array]:
        x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        if has_wide_state and not x64:
            raise BackendError(
                f"graph {graph.name!r} has 64-bit integer state, such as a Generator's, which JAX "
                f"would truncate; {_ENABLE_X64}"
            )
        specs = tuple(make_spec(x.shape, x.dtype) for x in arrays)
        return specialized(specs, x64).call(*arrays)

    return main


def _checked_cast(x: Tensor, dtype: dtypes.DType, message: str) -> Tensor:
    """Return `x` in a dtype, with a check that fails with `message` if an integer wraps round."""
    y = cast(x, dtype)
    are_integers = x.dtype in dtypes.INTEGRAL and dtype in dtypes.INTEGRAL
    if are_integers and not np.can_cast(x.dtype, dtype):
        require((cast(y, x.dtype) == x) & ((y < 0) == (x < 0)), ArgumentError, message)
    return y


def _results_that_are_indices(graph: Graph) -> set[int]:
    """Return the positions of the results that come straight from `argmax`, `argmin` or `argsort`.

    They need no check: without x64 an array's size fits in 32 bits, and so does an index into it.
    """
    searches = [node for node in graph.nodes if node.op.name in ("argmax", "argmin", "argsort")]
    indices = {node.outputs[0] for node in searches}
    results = graph._program.outputs[: len(graph.outputs)]
    return {position for position, y in enumerate(results) if y in indices}


def _state_parameters(graph: Graph, stateful: bool) -> list[Parameter]:
    """Return a parameter for each entry of the state, so that it is checked as arguments are."""
    variables = graph.variables if stateful else ()
    return [Parameter(f"state[{i}]", variable.spec, {}) for i, variable in enumerate(variables)]


def _as_array(graph: Graph, parameter: Parameter, value: Any) -> Array:
    """Check an argument against its parameter, and return it as a JAX array.

    Without x64, a 32-bit argument is accepted for a parameter of the 64-bit dtype.
    """
    dtype = parameter.spec.dtype
    allowed = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(value, Operand) or not is_array(value):
        with ImmediateContext("numpy"):  # JAX's backend would keep a tracer for a Python number
            value = graph._checked_argument(parameter, value)._data
    # A weakly typed array was a Python number until `jax.jit` traced it.
    is_weak = getattr(jax.typeof(value), "weak_type", False)
    if is_weak and dtype in dtypes.INTEGRAL and value.dtype in dtypes.INTEGRAL:
        graph._checked_argument(parameter, Tensor(None, TensorSpec(value.shape, dtype)))
        return value  # the graph converts it, after checking that it fits
    if is_weak and dtypes.promote_types(dtype, dtypes.as_dtype(value.dtype)).kind == dtype.kind:
        value = value.astype(allowed)
    counts_as = dtype if value.dtype == allowed else value.dtype
    graph._checked_argument(parameter, Tensor(None, TensorSpec(value.shape, counts_as)))
    can_be_checked = value.dtype != allowed and not isinstance(value, jax.core.Tracer)
    if can_be_checked and not _survives_narrowing(np.asarray(value), allowed):
        raise ArgumentError(
            f"graph {graph.name!r}: parameter {parameter.name!r} has a value that does not fit in "
            f"{allowed}, to which JAX narrows {dtype}; {_ENABLE_X64}"
        )
    return jnp.asarray(value, allowed)


def _survives_narrowing(array: np.ndarray, dtype: dtypes.DType) -> bool:
    """Return whether a cast to `dtype` keeps every integer, and keeps finite floats finite."""
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if dtype in dtypes.INTEGRAL:
        return np.array_equal(narrow, array)
    return np.array_equal(np.isfinite(narrow), np.isfinite(array))


def _spec_of(graph: Graph, parameter: Parameter, value: Any) -> TensorSpec:
    """Return the spec of an argument that is given as a spec or an example, after checking it."""
    if isinstance(value, TensorSpec) and not value.static:
        return value
    x = Tensor(None, value) if isinstance(value, TensorSpec) else value
    return graph._checked_argument(parameter, x).spec
