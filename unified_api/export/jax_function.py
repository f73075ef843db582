"""A graph as a pure JAX function, whose gradients are still ours, and as StableHLO."""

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
from unified_api.export.flat_graph import flat_graph, purely
from unified_api.export.jax_transforms import Differentiable, callbacks
from unified_api.ops.markers import require
from unified_api.ops.tensor.conversion import cast, is_array
from unified_api.tracing.graph import Graph, Parameter
from unified_api.tracing.nested.custom_op import custom_vjp_op

_ENABLE_X64 = "call it inside `with jax.enable_x64(True):`"


def as_function(graph: Graph, stateful: bool) -> Callable[..., Any]:
    """See `ua.export.to_jax`."""
    flat, variables = _flat_function("to_jax", graph, stateful), _state_parameters(graph, stateful)

    def call(state: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(state) != len(variables):
            raise ArgumentError(
                f"graph {graph.name!r}: the state needs an array for each of its "
                f"{len(variables)} variables, got {len(state)}"
            )
        given = zip((*variables, *graph.parameters), (*state, *graph._match(args, kwargs)))
        outputs = flat(*[_as_array(graph, parameter, x) for parameter, x in given])
        result = graph._results.fill(outputs[: len(graph.outputs)])
        return (result, tuple(outputs[len(graph.outputs) :])) if stateful else result

    return call if stateful else lambda *args, **kwargs: call((), *args, **kwargs)


def as_stablehlo(
    graph: Graph, args: tuple[Any, ...], kwargs: dict[str, Any], stateful: bool
) -> str:
    """See `ua.export.to_stablehlo`."""
    specs = list(graph.inputs)
    if args or kwargs:
        given = zip(graph.parameters, graph._match(args, kwargs))
        specs = [_spec_of(graph, parameter, value) for parameter, value in given]
    for parameter, spec in zip(graph.parameters, specs):
        if not spec.static:
            raise ShapeError(
                f"to_stablehlo: parameter {parameter.name!r} is {spec}, but every size is needed; "
                "pass the graph's arguments too, as specs or examples"
            )
    for node in callbacks(lower(graph._program.without_effects, lambda op: True)):
        name = repr(node.attrs.get("op", node.op.name))
        what = f"custom op {name}"
        fix = "give it a kernel in jax.numpy, with custom_op(..., jax=...)"
        if node.op is custom_vjp_op:
            what = f"vjp of the {what}"
            fix = "write it in ua's ops, as custom_op(..., backward=...)"
        raise BackendError(
            f"to_stablehlo: the {what} is Python code, which StableHLO cannot hold; {fix}"
        )
    specs = [*(parameter.spec for parameter in _state_parameters(graph, stateful)), *specs]
    function = jax.jit(_flat_function("to_stablehlo", graph, stateful), keep_unused=True)
    with jax.enable_x64(True):
        # Not `lower`, which in newer JAX turns large constants into extra arguments.
        shapes = [jax.ShapeDtypeStruct(x.dims, x.dtype) for x in specs]
        text = jax.export.export(function)(*shapes).mlir_module()
    with mlir.make_ir_context():  # without its locations, which are paths on this machine
        return str(ir.Module.parse(text).operation.get_asm(enable_debug_info=False))


def _flat_function(name: str, graph: Graph, stateful: bool) -> Callable[..., list[Array]]:
    """From the state and the parameters to the results and the next state."""
    if graph._writes and not stateful:
        raise ArgumentError(
            f"{name}: graph {graph.name!r} assigns a variable or draws random numbers, which a "
            "pure function cannot; pass stateful=True to make that state an argument and a result"
        )
    frozen = [] if stateful else [variable.value for variable in graph.variables]
    count = len(graph.variables) if stateful else 0
    declared = [*(variable.spec for variable in graph.variables[:count]), *graph.inputs]
    misfit = f"graph {graph.name!r}: an integer does not fit in its parameter's dtype"
    too_wide = f"graph {graph.name!r}: a result does not fit in 32 bits; {_ENABLE_X64}"
    positions = _positions(graph)

    def run(*given: Tensor) -> list[Tensor]:
        # The casts are inside, so that JAX sees only the dtypes that its caller has enabled.
        inputs = [_fitted(x, spec.dtype, misfit) for x, spec in zip(given, declared)]
        program, arguments = graph._program.without_effects, inputs[count:]
        outputs, state = purely(graph, program, arguments, inputs[:count] or frozen)
        results = []
        for index, y in enumerate((*outputs, *state[:count])):
            narrow = jax.dtypes.canonicalize_dtype(y.dtype)
            results.append(cast(y, narrow) if index in positions else _fitted(y, narrow, too_wide))
        return results

    @functools.lru_cache(maxsize=128)
    def specialized(specs: tuple[TensorSpec, ...], x64: bool) -> Differentiable:
        return Differentiable(flat_graph(run, specs), x64)

    def main(*arrays: Array) -> list[Array]:
        x64 = jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        wide = any(spec.dtype in (dtypes.int64, dtypes.uint64) for spec in declared[:count])
        if wide and not x64:
            raise BackendError(
                f"graph {graph.name!r} has 64-bit integer state, such as a Generator's, which JAX "
                f"would truncate; {_ENABLE_X64}"
            )
        return specialized(tuple(make_spec(x.shape, x.dtype) for x in arrays), x64).call(*arrays)

    return main


def _fitted(x: Tensor, dtype: dtypes.DType, message: str) -> Tensor:
    """A cast that fails where an integer would wrap round."""
    y = cast(x, dtype)
    if x.dtype in dtypes.INTEGRAL and dtype in dtypes.INTEGRAL and not np.can_cast(x.dtype, dtype):
        require((cast(y, x.dtype) == x) & ((y < 0) == (x < 0)), ArgumentError, message)
    return y


def _positions(graph: Graph) -> set[int]:
    """The results that are positions in an array. Without x64 they fit, since its size does."""
    searches = [node for node in graph.nodes if node.op.name in ("argmax", "argmin", "argsort")]
    found = {node.outputs[0] for node in searches}
    return {i for i, y in enumerate(graph._program.outputs[: len(graph.outputs)]) if y in found}


def _state_parameters(graph: Graph, stateful: bool) -> list[Parameter]:
    variables = graph.variables if stateful else ()
    return [Parameter(f"state[{i}]", variable.spec, {}) for i, variable in enumerate(variables)]


def _as_array(graph: Graph, parameter: Parameter, value: Any) -> Array:
    """An argument as JAX's array. Without x64, the narrow dtype stands for the wide one."""
    dtype = parameter.spec.dtype
    allowed = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(value, Operand) or not is_array(value):
        with ImmediateContext("numpy"):  # JAX's backend would keep a tracer for a Python number
            value = graph._checked(parameter, value)._data
    weak = getattr(jax.typeof(value), "weak_type", False)
    if weak and dtype in dtypes.INTEGRAL and value.dtype in dtypes.INTEGRAL:
        graph._checked(parameter, Tensor(None, TensorSpec(value.shape, dtype)))
        return value  # which the graph converts, once it has seen that it fits
    if weak and dtypes.promote_types(dtype, dtypes.as_dtype(value.dtype)).kind == dtype.kind:
        value = value.astype(allowed)  # it was a Python number until `jax.jit` traced it
    found = dtype if value.dtype == allowed else value.dtype
    graph._checked(parameter, Tensor(None, TensorSpec(value.shape, found)))
    is_known = not isinstance(value, jax.core.Tracer)
    if value.dtype != allowed and is_known and not _survives(np.asarray(value), allowed):
        raise ArgumentError(
            f"graph {graph.name!r}: parameter {parameter.name!r} has a value that does not fit in "
            f"{allowed}, to which JAX narrows {dtype}; {_ENABLE_X64}"
        )
    return jnp.asarray(value, allowed)


def _survives(array: np.ndarray, dtype: dtypes.DType) -> bool:
    """Whether narrowing keeps every integer, and keeps finite floats finite."""
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if dtype in dtypes.INTEGRAL:
        return np.array_equal(narrow, array)
    return np.array_equal(np.isfinite(narrow), np.isfinite(array))


def _spec_of(graph: Graph, parameter: Parameter, value: Any) -> TensorSpec:
    if isinstance(value, TensorSpec) and not value.static:
        return value
    x = Tensor(None, value) if isinstance(value, TensorSpec) else value
    return graph._checked(parameter, x).spec
